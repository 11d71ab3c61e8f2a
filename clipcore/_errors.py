"""The project's error and warning classes, and helpers for the wording of messages."""

import importlib.util
import inspect
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

MAX_LISTED = 4
"""The most names that a message lists before it counts the rest."""

_PACKAGES = (
    "clipcore",
    "clipcore_torch",
    "clipcore_jax",
    "clipcore_tensorflow",
    "clipcore_keras",
    "_clipcore_run",
)
_LIBRARIES = (*_PACKAGES, "torch", "deepspeed", "keras", "contextlib")
"""The packages whose frames lie between the user's line and an attached or wrapped step."""


class StateError(ValueError):
    """Saved state is damaged, or does not belong to this rule or these tensors."""

    if not TYPE_CHECKING:
        # TensorFlow's AutoGraph keeps an error's type only if this is its constructor.
        __init__ = Exception.__init__


class ClipWarning(RuntimeWarning, UserWarning):
    """Clipping is probably not doing what was meant."""


def warn(message: str) -> None:
    """Issue a `ClipWarning` that points at the nearest line of the user's code."""
    # Before Python 3.12's skip_file_prefixes, only a walk up the stack can find that line.
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame = frame.f_back
        level += 1
    warnings.warn(message, ClipWarning, stacklevel=level)


def join_names(names: Sequence[str], total: int | None = None) -> str:
    """Return text such as "a, b and c". Pass `total` if `names` are only the first of more."""
    shown = list(names[:MAX_LISTED])
    if more := (len(names) if total is None else total) - len(shown):
        shown.append(f"{more:,} more")
    *first, last = shown
    return f"{', '.join(first)} and {last}" if first else last


def pluralize(count: int, noun: str) -> str:
    """Return text such as "1 step" or "2,000 steps"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def escape_unprintable(text: str) -> str:
    """Escape the characters of outside text that a terminal or an SVG file would act on."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def require_installed(adapter: str, extra: str, *frameworks: str) -> None:
    """Raise an error that names the extra to install, if one of `frameworks` is missing."""
    for framework in frameworks:
        if importlib.util.find_spec(framework) is None:
            raise ModuleNotFoundError(
                f"{adapter} needs {framework}. Install the extra clipcore[{extra}]: in a checkout "
                f'of clipcore, pip install ".[{extra}]"',
                name=framework,
            )
