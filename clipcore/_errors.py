"""The project's own error and warning, and help with the wording of messages."""

import importlib.util
import inspect
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

MOST_LISTED = 4
_PACKAGES = ("clipcore", "clipcore_torch", "clipcore_jax", "clipcore_tensorflow", "clipcore_keras")
_CALLERS = ("torch", "deepspeed", "keras", "contextlib")
"""Their frames lie between the user's line and a step that is attached or wrapped."""


class StateError(ValueError):
    """Saved state is damaged, or does not belong to this rule or these tensors."""

    if not TYPE_CHECKING:
        # TensorFlow's AutoGraph keeps an error's type only if this is its constructor.
        __init__ = Exception.__init__


class ClipWarning(RuntimeWarning, UserWarning):
    """Clipping is probably not doing what was meant."""


def warn(message: str) -> None:
    """Warn, pointing at the nearest line of the caller's own code."""
    # Before Python 3.12's skip_file_prefixes, only a walk up the stack can find that line.
    frame = inspect.currentframe()
    level = 1
    passed_over = _PACKAGES + _CALLERS
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] in passed_over:
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, ClipWarning, stacklevel=level)


def listed(names: Sequence[str], total: int | None = None) -> str:
    """Such as "a, b and c". `total` is how many there are, if `names` are only the first."""
    shown = list(names[:MOST_LISTED])
    if more := (len(names) if total is None else total) - len(shown):
        shown.append(f"{more:,} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def printable(text: str) -> str:
    """Text from outside, with escapes for what a terminal or an SVG file would not just show."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def require(adapter: str, extra: str, *frameworks: str) -> None:
    for framework in frameworks:
        if importlib.util.find_spec(framework) is None:
            raise ModuleNotFoundError(
                f"{adapter} needs {framework}. Install the extra clipcore[{extra}]: in a checkout "
                f'of clipcore, pip install ".[{extra}]"',
                name=framework,
            )
