"""The places in a step at which a guard has a say."""

import abc
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from clipcore_torch._attach._patching import Undo
from clipcore_torch._params._tensors import StepTensors


class Supervisor(abc.ABC):
    """A list's optimizers share one `begin` and one `end`."""

    @abc.abstractmethod
    def begin(self, tensors: StepTensors | None, closure_loss: object) -> bool:
        """Before clipping. Returns whether to skip the step, and to let no rule learn from it.

        `tensors` is None for a step that a GradScaler has dropped.
        """

    @abc.abstractmethod
    def around_update(self, optimizers: Sequence[Optimizer], undos: list[Undo]) -> None:
        """Before these step. Whatever it adds to `undos` is called once they have."""

    @abc.abstractmethod
    def end(self, skip: bool | Tensor, *, was_clipped: bool) -> None:
        """After the update is bounded. It is called again if it raises, and between steps."""
