"""Gradients that a GradScaler has multiplied, and has not yet divided again."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from clipcore_torch._ops import ops_for
from clipcore_torch._sharding import is_dtensor


@torch.no_grad()
def rescale(params: Iterable[Tensor], factor: Tensor) -> None:
    by_device: dict[torch.device, list[Tensor]] = {}
    for param in params:
        grad: Any = param.grad
        if grad is not None:
            local = grad.to_local() if is_dtensor(grad) else grad
            by_device.setdefault(grad.device, []).append(local)
    for device, grads in by_device.items():
        ops_for(device).kernels.scale(grads, factor.to(device).reshape(1))


def forget_loss_scale(optimizer: Optimizer) -> None:
    """A GradScaler removes its attributes only if the step returns, and reuses a stale scale."""
    if {"grad_scale", "found_inf"} <= vars(optimizer).keys():
        del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
