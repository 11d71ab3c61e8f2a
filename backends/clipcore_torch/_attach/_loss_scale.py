"""Gradients that a GradScaler has multiplied, and has not yet divided again."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from clipcore._adapter import Policy
from clipcore_torch._attach import _internals
from clipcore_torch._attach._optimizers import params_of
from clipcore_torch._compute._ops import ops_for
from clipcore_torch._params._sharding import is_dtensor


@torch.no_grad()
def scale_gradients(params: Iterable[Tensor], factor: Tensor) -> None:
    by_device: dict[torch.device, list[Tensor]] = {}
    for param in params:
        grad: Any = param.grad
        if grad is not None:
            local = grad.to_local() if is_dtensor(grad) else grad
            by_device.setdefault(grad.device, []).append(local)
    for device, grads in by_device.items():
        ops_for(device).kernels.scale(grads, factor.to(device).reshape(1))


@contextlib.contextmanager
def unscaled(waiting: Sequence[Optimizer], policy: Policy) -> Iterator[None]:
    """Divide, for a while, the gradients of optimizers that a GradScaler has not yet come to."""
    scaler: Any = _internals.stepping_scaler() if waiting else None
    is_scaling = scaler is not None and scaler.is_enabled()
    scaled = [o for o in waiting if is_scaling and not _internals.unscaled_already(scaler, o)]
    if scaled and policy.on_bad_step == "zero":
        raise ValueError(
            "nonfinite='zero' would hide the other optimizers' overflows from the GradScaler: "
            "call scaler.unscale_ on each optimizer before the first step"
        )
    params = params_of(*scaled).params if scaled else []
    if not params:
        yield
        return
    scale = scaler.scale(torch.ones((), device=params[0].device))
    scale_gradients(params, scale.reciprocal())
    try:
        yield
    finally:
        scale_gradients(params, scale)


def forget_loss_scale(optimizer: Optimizer) -> None:
    """A GradScaler removes its attributes only if the step returns, and reuses a stale scale."""
    if {"grad_scale", "found_inf"} <= vars(optimizer).keys():
        del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
