"""Working out which of a script's backward passes belong to each optimizer's step.

A script does not say which loss is for which optimizer, but its gradients do. A backward pass
counts for an optimizer if it changed that optimizer's gradients, until those are cleared. That
covers accumulation, a GAN's two losses, and a backward pass that only serves an attack or a plot.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from clipcore_torch._attach._internals import versions
from clipcore_torch._runtime._losses import ScriptStep


class BackwardTracker:
    """The losses behind one optimizer's gradients. It does not keep the optimizer alive.

    Attributes:
        passes: The number of the first backward pass that the gradients hold, and how many they
            hold. Optimizers that share their backward passes have equal values.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._last_gradients: object = None
        self._start_step()

    def _start_step(self) -> None:
        self.passes = 0, 0
        self._loss: Tensor | None = None
        # The objective also counts losses whose gradients were cleared, since a script may have
        # saved those and added them back. Too large an objective only makes the limit come later.
        self._objective: Tensor | None = None
        self._is_known = True
        self._loss_scale: Tensor | float = 1.0
        self._clip_factor: Tensor | None = None

    def params(self) -> list[Tensor]:
        """Return the optimizer's parameters, or none once it has been collected."""
        groups = getattr(self._optimizer(), "param_groups", ())
        return [param for group in groups for param in group["params"]]

    def forget_cleared_losses(self) -> None:
        """Drop the losses so far if the script has written to the gradients since they came."""
        if self.have_gradients_changed():
            self._loss, self.passes = None, (0, 0)

    def have_gradients_changed(self) -> bool:
        """Return whether any gradient has been written to or replaced since the last call."""
        grads = [param.grad for param in self.params()]
        last, self._last_gradients = self._last_gradients, ([*map(id, grads)], versions(grads))
        return self._last_gradients != last

    def add_loss(self, loss: Tensor | None, pass_number: int) -> None:
        """Count a backward pass. Its loss is None if it did not start from a single number."""
        first, count = self.passes
        self.passes = first or pass_number, count + 1
        if loss is None:
            self._is_known = False
            return
        self._loss = _add(self._loss, loss)
        self._objective = _add(self._objective, loss.abs())

    def record_clipping(self, factor: Tensor | None, clipped: set[int]) -> None:
        """Take note that the script has scaled the gradients of the parameters with these ids."""
        with_gradients = {id(param) for param in self.params() if param.grad is not None}
        if with_gradients & clipped:
            self.have_gradients_changed()  # This write has not cleared them.
        # Where layers are clipped one by one, no single factor describes the step.
        if factor is not None and with_gradients and with_gradients <= clipped:
            self._clip_factor = factor

    def is_clipped(self) -> bool:
        """Return whether the script has clipped all of the gradients for the coming step."""
        return self._clip_factor is not None

    def record_scaler(self, scaler: Any) -> None:
        """Read the loss scale before the step, since the scaler's update may change it."""
        if self._objective is not None and scaler.is_enabled():
            self._loss_scale = scaler.scale(torch.ones((), device=self._objective.device))

    def take_step(self) -> ScriptStep:
        """Return what is known of the step that begins, and start collecting for the next."""
        loss, objective, scale = self._loss, self._objective, self._loss_scale
        step = ScriptStep(None, None, self._clip_factor)
        if self._is_known and loss is not None and objective is not None:
            step = ScriptStep(loss / scale, objective / scale, self._clip_factor)
        self._start_step()
        return step


def compute_loss(tensors: Any, grad_tensors: Any = None, *_: object, **__: object) -> Tensor | None:
    """Return the number that `torch.autograd.backward` differentiates, given its arguments."""
    outputs = _as_list(tensors)
    weights = [None] * len(outputs) if grad_tensors is None else _as_list(grad_tensors)
    total: Tensor | None = None
    for output, weight in zip(outputs, weights, strict=True):
        # A gradient for more than one element comes from further on, as in a pipeline.
        if not (isinstance(output, Tensor) and output.is_floating_point() and output.numel() == 1):
            return None
        term = _as_plain_number(output)
        if weight is not None:
            term = term * _as_plain_number(weight)
        total = _add(total, term)
    return total


def compute_clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """Return the factor by which `clip_grad_norm_` has scaled gradients that had this norm."""
    factor = (max_norm / (_as_plain_number(norm) + 1e-6)).clamp(max=1)
    return factor.where(factor > 0, 1.0)  # After a norm of NaN or inf, the step is skipped anyway.


def _as_list(value: Any) -> list[Any]:
    return [*value] if isinstance(value, list | tuple) else [value]


def _as_plain_number(tensor: Any) -> Tensor:
    tensor = tensor.detach()
    whole: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole.reshape(()).to(torch.float32, copy=True)


def _add(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total + term.to(total.device)
