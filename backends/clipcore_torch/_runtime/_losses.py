"""The loss that a rule sees: the mean over one step's micro-batches and over all ranks."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor

from clipcore import Array
from clipcore_torch._compute._ops import all_reduce
from clipcore_torch._params._tensors import StepTensors, as_statistic

_NO_LOSS = (
    "the rule needs the loss, and this step has none: call clip.observe_loss(loss) for each "
    "micro-batch, or pass step a closure that returns it"
)


class Losses:
    """Collects the losses of one step's micro-batches, without a wait for the device."""

    def __init__(self) -> None:
        self._observed: list[Tensor] = []
        self._weights: list[float | None] = []
        self._has_had_one = False

    def observe(self, loss: object, weight: float | None = None) -> None:
        """`weight` is the factor with which the loss enters the gradients, if a trainer says so."""
        if type(loss) is Tensor and loss.dtype is torch.float32 and not loss.ndim:
            self._observed.append(loss.detach().clone())  # The usual case, at half the cost.
            self._weights.append(weight)
            return
        if not (isinstance(loss, (int, float)) or getattr(loss, "shape", None) in ((), (1,))):
            raise TypeError(f"the loss must be one number, got {loss!r}")
        tensor = torch.as_tensor(loss).detach()
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        # A copy, since the caller may go on to divide it in place.
        wide = torch.promote_types(tensor.dtype, torch.float32)
        self._observed.append(tensor.reshape(()).to(wide, copy=True))
        self._weights.append(weight)

    def observe_if_none(self, loss: object, weight: float | None = None) -> None:
        if not self._observed and loss is not None:
            self.observe(loss, weight)

    def forget(self) -> None:
        self._observed, self._weights = [], []

    def weighted_total(self) -> Tensor | float | None:
        """The number whose gradient the step applies, or None unless all weights are known."""
        pairs = zip(self._observed, self._weights, strict=True)
        terms = [loss * weight for loss, weight in pairs if weight is not None]
        return sum(terms) if terms and len(terms) == len(self._observed) else None

    def observed(self) -> list[Tensor]:
        return list(self._observed)

    def total_and_count(self) -> tuple[Tensor | float, int]:
        """Of this rank's micro-batches. They stay for a rule to take."""
        observed = self._observed
        return (functools.reduce(torch.add, observed) if observed else 0.0), len(observed)

    def take_mean(self, tensors: StepTensors, from_closure: object) -> Array:
        self.observe_if_none(from_closure)
        observed = self._observed
        self.forget()
        has_stages = tensors.ops.ranks.has_stages
        xp = tensors.ops.xp
        if not (observed or has_stages):  # Of pipeline stages, only the last has one.
            raise ValueError(_NO_LOSS)
        total = as_statistic(tensors, torch.stack(observed).sum()) if observed else xp.zeros(1)
        pair = xp.concat([total, xp.full_like(total, len(observed))])
        if dist.is_available() and dist.is_initialized():
            pair = all_reduce(pair, dist.group.WORLD, "sum")
        # Only once, since the host has to wait for it. Later the mean is NaN, and the step skipped.
        if has_stages and not self._has_had_one and pair[1] == 0:
            raise ValueError(_NO_LOSS)
        self._has_had_one = True
        return pair[:1] / pair[1:]
