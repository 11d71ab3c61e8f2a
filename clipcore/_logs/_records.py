"""What every reader hands on, whatever the form of the log."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

UNNAMED = "value"
"""The column of a log that does not say what its numbers are."""

TAGS = ("tag", "key", "metric")
"""The columns that say it row by row."""

SUMMARY = "(summary)"
"""A field by which a reader marks a record that looks like the summary of an epoch."""

Record: TypeAlias = tuple[int, Iterable[tuple[str, object]]]
"""A position in the log, from 1, and the fields there: names with their text or number."""


class LogError(ValueError):
    """A log cannot be read without guessing. The message says why."""


class Records(NamedTuple):
    """A log as rows of named fields."""

    form: str
    rows: Iterable[Record]
    """It can be gone through once."""
    unit: str = "line"
    """What positions count."""
    decimal_comma: bool = False
    """Whether the file as a whole suggests that 1,234 is a little over 1."""
    notes: Sequence[str] = ()
    """What the reader left out. It is complete once `rows` is spent."""
    steps_above: bool = False
    """Whether a norm's step may stand in an earlier record."""


def quoted(value: object, most: int = 60) -> str:
    text = str(value)
    return repr(text if len(text) <= most else text[:most] + "...")


def cut_short(line: str) -> str:
    return f"The last line is cut short, and is left out: {quoted(line)}."


def listed(names: Iterable[object], most: int = 20) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(quoted(name, 200) for name in names[:most]) + more
