"""The losses of one step, from which a rule gets the mean over all micro-batches and ranks."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from clipcore import Array
from clipcore_torch._compute import all_reduce
from clipcore_torch._params._sharding import is_distributed
from clipcore_torch._params._tensors import StepTensors, tensor_to_statistic

_NO_LOSS = (
    "the rule needs the loss, and this step has none: call clip.observe_loss(loss) for each "
    "micro-batch, or pass step a closure that returns it"
)


class ScriptStep(NamedTuple):
    """What `clipcore run` has seen of a script's step. Whatever it does not know is None.

    Attributes:
        loss: The sum of the unscaled losses whose gradients the optimizer holds.
        objective: The number against which to measure the step's predicted fall.
        clip_factor: The factor by which the script's own clipping has scaled the gradients.
    """

    loss: Tensor | None
    objective: Tensor | None
    clip_factor: Tensor | None


class StepLosses:
    """Collects this rank's losses since the last step, without waiting for the device.

    Attributes:
        values: A 0-d copy of each micro-batch's loss. `clear` starts a new list.
        source: Under `clipcore run`, the function that describes each step as it begins.
        clip_factor: The `ScriptStep.clip_factor` of the step that is under way.
    """

    def __init__(self) -> None:
        self.source: Callable[[], ScriptStep] | None = None
        self.clip_factor: Tensor | None = None
        self._has_taken_a_mean = False
        self.clear()

    def clear(self) -> None:
        self.values: list[Tensor] = []
        self._weights: list[float | None] = []
        self._objective: Tensor | None = None

    def add_script_step(self, step: ScriptStep) -> None:
        """Take a script's own loss in place of any other."""
        if step.loss is not None:
            self.clear()
            self.add(step.loss)
            self._objective = step.objective
        self.clip_factor = step.clip_factor

    def add(self, loss: object, weight: float | None = None) -> None:
        """Keep a copy of a loss, since the caller may go on to divide it in place.

        Args:
            weight: The factor with which the loss enters the gradients, if a trainer knows it.
        """
        if type(loss) is Tensor and loss.dtype is torch.float32 and not loss.ndim:
            value = loss.detach().clone()  # This is the usual case, at half the cost.
        elif isinstance(loss, int | float) or getattr(loss, "shape", None) in ((), (1,)):
            value = torch.as_tensor(loss).detach()
            value = value.full_tensor() if hasattr(value, "full_tensor") else value
            value = value.reshape(()).to(torch.promote_types(value.dtype, torch.float32), copy=True)
        else:
            raise TypeError(f"the loss must be one number, got {loss!r}")
        self.values.append(value)
        self._weights.append(weight)

    def add_if_empty(self, loss: object, weight: float | None = None) -> None:
        if not self.values and loss is not None:
            self.add(loss, weight)

    def total(self) -> Tensor | float:
        return functools.reduce(torch.add, self.values) if self.values else 0.0

    def weighted_total(self) -> Tensor | float | None:
        """Return the number whose gradient the step applies, or None if a weight is unknown."""
        if self._objective is not None:
            return self._objective
        pairs = zip(self.values, self._weights, strict=True)
        terms = [loss * weight for loss, weight in pairs if weight is not None]
        return sum(terms) if terms and len(terms) == len(self.values) else None

    def take_mean(self, tensors: StepTensors, closure_loss: object) -> Array:
        """Return the mean over all micro-batches and ranks, and clear the losses."""
        self.add_if_empty(closure_loss)
        values = self.values
        self.clear()
        has_stages = tensors.ops.ranks.has_stages
        xp = tensors.ops.xp
        if not (values or has_stages):  # Among pipeline stages, only the last has a loss.
            raise ValueError(_NO_LOSS)
        total = tensor_to_statistic(tensors, torch.stack(values).sum()) if values else xp.zeros(1)
        total_and_count = xp.concat([total, xp.full_like(total, len(values))])
        if is_distributed():
            total_and_count = all_reduce(total_and_count, dist.group.WORLD, "sum")
        # Reading the count makes the host wait, so only the first step does it. A later step
        # without a loss has a mean of NaN, and is skipped.
        if has_stages and not self._has_taken_a_mean and total_and_count[1] == 0:
            raise ValueError(_NO_LOSS)
        self._has_taken_a_mean = True
        return total_and_count[:1] / total_and_count[1:]
