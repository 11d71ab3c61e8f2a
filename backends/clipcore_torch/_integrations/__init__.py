"""Working with DeepSpeed's engine and with DDP's `join`, and the private parts of Lightning."""

from torch import nn

from clipcore_torch._attach import attach_to_optimizers
from clipcore_torch._attach._attachment import Attachment
from clipcore_torch._integrations._deepspeed import attach_to_engine
from clipcore_torch._params._setup_checks import find_engine
from clipcore_torch._runtime import OnEvent


def attach(
    clipper: object,
    optimizer: object,
    model: nn.Module | None,
    on_event: OnEvent | None,
    *,
    saved_by: object,
) -> Attachment:
    """Attach a clipper to whatever steps the model: optimizers, or a DeepSpeed engine.

    Args:
        saved_by: The clipper or the guard whose state an engine's checkpoints save and restore. A
            trainer's callback passes None, since it restores its state itself.
    """
    if (engine := find_engine(optimizer, model)) is not None:
        return attach_to_engine(clipper, engine, on_event, saved_by)
    return attach_to_optimizers(clipper, optimizer, model, on_event)
