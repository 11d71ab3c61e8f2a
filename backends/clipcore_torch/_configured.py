"""A guard for Hugging Face's `Trainer`, from the plain data of a trainer's YAML."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from clipcore import Recovery
from clipcore_torch.transformers import GuardCallback


def configured_guard(settings: object, source: str) -> GuardCallback:
    """`settings` are its arguments, or None. `source` says where the user wrote them."""
    try:
        arguments = _arguments_for(GuardCallback, {} if settings is None else settings)
        if isinstance(recover := arguments.get("recover"), Mapping):
            arguments["recover"] = Recovery(**_arguments_for(Recovery, recover))
        return GuardCallback(**arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(f"in {source}: {error}") from None


def _arguments_for(build: Callable[..., object], settings: object) -> dict[str, Any]:
    known = [name for name in inspect.signature(build).parameters if name != "on_event"]
    if not isinstance(settings, Mapping):
        raise ValueError(f"expected a mapping with any of the keys {known}, got {settings!r}")
    if unknown := [key for key in settings if key not in known]:
        raise ValueError(f"unknown key {unknown[0]!r}; the keys are {known}")
    return dict(settings)
