"""Gradients that a GradScaler has multiplied, and has not yet divided again."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from clipcore_torch._attach import _internals
from clipcore_torch._attach._optimizers import params_of
from clipcore_torch._compute._ops import ops_for
from clipcore_torch._params._sharding import own_part

NO_CHANGE = contextlib.nullcontext()


@torch.no_grad()
def scale_gradients(params: Iterable[Tensor], factor: Tensor) -> None:
    by_device: dict[torch.device, list[Tensor]] = {}
    for param in params:
        if (grad := param.grad) is not None:
            by_device.setdefault(grad.device, []).append(own_part(grad))
    for device, grads in by_device.items():
        ops_for(device).kernels.scale(grads, factor.to(device).reshape(1))


def unscaled(
    waiting: Sequence[Optimizer], *, zeroes_bad_steps: bool
) -> contextlib.AbstractContextManager[None]:
    """Divide, for a while, the gradients of optimizers that a GradScaler has not yet come to."""
    scaler = _internals.stepping_scaler() if waiting else None
    if scaler is None or not scaler.is_enabled():
        return NO_CHANGE
    scaled = [o for o in waiting if not _internals.unscaled_already(scaler, o)]
    if scaled and zeroes_bad_steps:
        raise ValueError(
            "nonfinite='zero' would hide the other optimizers' overflows from the GradScaler: "
            "call scaler.unscale_ on each optimizer before the first step"
        )
    params = params_of(*scaled).params
    return _divided(params, scaler) if params else NO_CHANGE


@contextlib.contextmanager
def _divided(params: Sequence[Tensor], scaler: Any) -> Iterator[None]:
    scale = scaler.scale(torch.ones((), device=params[0].device))
    scale_gradients(params, scale.reciprocal())
    try:
        yield
    finally:
        scale_gradients(params, scale)


class ScalerProbe:
    """Notices the steps that a GradScaler drops without ever calling the optimizer.

    The scaler's one sign of each step is that it asks whether the optimizer unscales by itself.
    This stands in for the answer, which is no.
    """

    def __init__(self, on_dropped_step: Callable[[], None], on_step: Callable[[Any], None]) -> None:
        self.is_waiting = False
        """Whether a scaler has asked, and the optimizer has not stepped since."""
        self._on_dropped_step = on_dropped_step
        self._on_step = on_step

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __bool__(self) -> bool:
        if (scaler := _internals.stepping_scaler()) is not None:  # Lightning asks too.
            self._on_step(scaler)
            if self.is_waiting:
                self._on_dropped_step()
            self.is_waiting = True
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()


def forget_loss_scale(optimizer: Optimizer) -> None:
    """A GradScaler removes its attributes only if the step returns, and reuses a stale scale."""
    if {"grad_scale", "found_inf"} <= vars(optimizer).keys():
        del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
