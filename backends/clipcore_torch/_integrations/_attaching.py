"""Attaching to whatever steps the model: optimizers, or a DeepSpeed engine."""

from torch import nn

from clipcore_torch._attach import attach_to_optimizers
from clipcore_torch._attach._attachment import Attachment
from clipcore_torch._integrations._deepspeed._engine import Saveable, attach_to_engine
from clipcore_torch._params._misuse import find_engine
from clipcore_torch._runtime._base import BaseClipper
from clipcore_torch._runtime._runtime import OnEvent


def attach(
    clipper: BaseClipper,
    optimizer: object,
    model: nn.Module | None,
    on_event: OnEvent | None,
    *,
    saved_by: Saveable | None,
) -> Attachment:
    """An engine's checkpoints save and restore `saved_by`. A trainer's callback passes None."""
    if (engine := find_engine(optimizer, model)) is not None:
        return attach_to_engine(clipper, engine, on_event, saved_by)
    return attach_to_optimizers(clipper, optimizer, model, on_event)
