"""Finding the *objective*: the number whose gradient a step applies.

It is the observed loss only up to a factor, which accumulation, sums and loss scales all change.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

_STEEPEST_OUTPUTS = 3.0
"""For the usual losses, the 1-norm of the gradient at the outputs is under 2 * max(loss, 1)."""


class Objective:
    """Reads the factor from the gradients that reach the losses. It never waits for the device.

    Attributes:
        is_wanted: Whether the next step measures its predicted fall. If not, no hook is set.
    """

    def __init__(self) -> None:
        self.is_wanted = False
        self._of_given_losses: list[list[Tensor]] = []
        self._of_output_losses: list[Tensor] = []
        self._norms_at_outputs: list[Tensor] = []

    def forget(self) -> None:
        self._of_given_losses, self._of_output_losses, self._norms_at_outputs = [], [], []

    def watch_loss(self, loss: object) -> None:
        """Take note of a loss that the user has given."""
        if self.is_wanted:
            self._of_given_losses.append([])
            _collect_terms(loss, self._of_given_losses[-1])

    def watch_output(self, output: object, loss: object) -> None:
        """Take note of what the model has returned, and of the loss in that, if it has one."""
        if not self.is_wanted:
            return
        _collect_terms(loss, self._of_output_losses)
        parts = output.values() if isinstance(output, Mapping) else output
        parts = parts if isinstance(output, Mapping | tuple | list) else [output]
        tracked = [part for part in parts if _is_tracked(part)]  # type: ignore[attr-defined]
        if tracked:
            norms = self._norms_at_outputs

            def collect(grad: Tensor | None) -> None:
                if type(grad) is Tensor and grad.layout == torch.strided:
                    norms.append(torch.linalg.vector_norm(grad.detach(), 1).float())

            logits = next((part for part in tracked if part.ndim), tracked[0])
            logits.register_hook(unserializable_hook(collect))

    def total(self, losses: Sequence[Tensor], loss_scale: Any) -> Tensor | float:
        """This rank's objective, or 0 if that is not known.

        No gradient reaches a loss that was given as a number, or after the backward pass, and the
        model's own loss may be only one of the objective's terms. Then the losses' sum stands in,
        unless the gradient at the model's outputs is too large to have come from it.
        """
        given = self._of_given_losses
        if given and all(given):
            return _sum([term for terms in given for term in terms], loss_scale)
        if not (losses and self._norms_at_outputs):
            return 0.0
        total = _sum(losses)
        if self._of_output_losses:
            total = torch.maximum(total, _sum(self._of_output_losses, loss_scale).to(total))
        norm = _sum(self._norms_at_outputs, loss_scale).to(total)
        return total * (norm <= _STEEPEST_OUTPUTS * total.clamp(min=len(losses)))


def _is_tracked(value: object) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None and value.is_floating_point()


def _collect_terms(loss: Any, terms: list[Tensor]) -> None:
    """Have each backward pass append the loss times the gradient that reaches it."""
    if not _is_tracked(loss) or hasattr(loss, "full_tensor"):
        return
    value = loss.detach().to(torch.float32, copy=True)  # The caller may divide it in place.

    def collect(grad: Tensor | None) -> None:
        if grad is not None:
            terms.append((value * grad.detach()).sum().float())

    loss.register_hook(unserializable_hook(collect))


def _sum(terms: Sequence[Tensor], loss_scale: Any = None) -> Tensor:
    total = sum((term.to(terms[0]) for term in terms[1:]), terms[0])
    return total if loss_scale is None else total / loss_scale
