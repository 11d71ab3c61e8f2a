"""The places in a step at which a guard has a say."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from clipcore_torch._attach._patching import Undo
from clipcore_torch._params._tensors import StepTensors


class Supervisor:
    """Follows an attachment's steps. A list's optimizers share one `begin` and one `end`."""

    def begin(self, tensors: StepTensors | None, closure_loss: object) -> None:
        """Called before clipping. `tensors` is None for a step that a GradScaler has dropped."""

    def around_update(self, optimizers: Sequence[Optimizer], undos: list[Undo]) -> None:
        """Called before the optimizers step. What it adds to `undos` is called once they have."""

    def end(self, skip: bool | Tensor, *, was_clipped: bool) -> None:
        """Called after the update is bounded, again if it raises, and between steps."""

    def note_scaler(self, scaler: object) -> None:
        """Called with the GradScaler that is about to step the optimizer."""

    def before_saving(self) -> None:
        """Called on all ranks before the model is saved or evaluated."""
