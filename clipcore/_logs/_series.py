"""One column's entries, packed as they are read into 30 bytes each."""

import math
from array import array
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipcore._logs import _numbers
from clipcore._logs._counters import epoch_of, step_of
from clipcore._logs._records import LogError, Records, quoted

RECENT = 1000
"""At least this many of the last entries are also kept as the log spells them."""

STEP_ABOVE = 1
SUMMARY = 2
_DOUBTFUL_COMMA = 4


class Entry(NamedTuple):
    """One norm with its step, as the log spells them."""

    position: int
    value: object
    step: object
    epoch: object
    is_step_above: bool
    is_summary: bool


class Series(NamedTuple):
    """All entries, as an array for each field."""

    positions: NDArray[np.uint32]
    norms: NDArray[np.float64]
    steps: NDArray[np.float64]
    """NaN where there is none, and inf where something else stands in its place."""
    lost_digits: NDArray[np.uint8]
    """Of steps that the log rounds."""
    epochs: NDArray[np.float64]
    """NaN where there is none."""
    flags: NDArray[np.uint8]

    def keep(self, kept: NDArray[np.bool_]) -> "Series":
        """In place, since a copy of all the arrays would double the memory."""
        count = int(kept.sum())
        columns: list[NDArray[Any]] = list(self)
        for column in columns:
            column[:count] = column[kept]
        return Series(*(column[:count] for column in columns))


class SeriesBuilder:
    """Turns entries into numbers in batches. What a comma means is settled only at the end."""

    def __init__(self) -> None:
        self.recent: list[Entry] = []
        """The entries that are yet to be packed."""
        self.no_step: Entry | None = None
        """The first entry with something else in the place of its step."""
        self._positions = array("I")
        self._lost_digits = array("B")
        self._flags = array("B")
        self._norms = array("d")
        self._steps = array("d")
        self._epochs = array("d")
        self._decimal_steps: array[float] | None = array("d")
        """While all steps end in `.000`: what they are if that is no mark of thousands."""
        self._marks: set[str] = set()
        self._doubtful: dict[str, Entry] = {}
        self._wrong: tuple[Entry, str] | None = None

    def add(self, entry: Entry) -> None:
        self.recent.append(entry)
        if len(self.recent) >= 2 * RECENT:
            self._pack(RECENT)

    def finish(self, name: str, records: Records) -> Series:
        self._pack(len(self.recent))
        marks = self._marks or ({","} if records.decimal_comma else set())
        self._check(marks, name, records.unit)
        steps = self._steps if self._decimal_steps is None else self._decimal_steps
        packed = self._positions, self._norms, steps, self._lost_digits, self._epochs, self._flags
        series = Series(*(np.frombuffer(column, column.typecode) for column in packed))
        if marks == {"."}:
            grouped = np.flatnonzero(series.flags & _DOUBTFUL_COMMA)
            series.norms[grouped] = np.round(series.norms[grouped] * 1000)
        return series

    def _pack(self, count: int) -> None:
        entries = self.recent[:count]
        self.recent = self.recent[count:]
        self._marks |= _numbers.decimal_marks(entry.value for entry in entries)
        for entry in entries:
            flags = entry.is_step_above * STEP_ABOVE | entry.is_summary * SUMMARY
            if mark := _numbers.doubtful_mark(entry.value):
                self._doubtful.setdefault(mark, entry)
                flags |= _DOUBTFUL_COMMA * (mark == ",")
            epoch = None if entry.epoch is None else epoch_of(entry.epoch)
            self._positions.append(entry.position)
            self._norms.append(self._norm(entry))
            self._epochs.append(math.nan if epoch is None else epoch)
            self._flags.append(flags)
            self._pack_step(entry)

    def _norm(self, entry: Entry) -> float:
        norm = _numbers.number(entry.value)
        if norm is None:
            self._wrong = self._wrong or (entry, "is not a number")
            return math.nan
        if -math.inf < norm < 0:
            self._wrong = self._wrong or (entry, "is negative, which a norm cannot be")
        return abs(norm)

    def _pack_step(self, entry: Entry) -> None:
        step = math.nan
        lost_digits = 0
        if entry.step is not None:
            step, lost_digits = step_of(entry.step) or (math.inf, 0)
            if step == math.inf and not entry.is_step_above:
                self.no_step = self.no_step or entry
        self._steps.append(step)
        self._lost_digits.append(lost_digits)
        if self._decimal_steps is not None:
            plain = step_of(_numbers.number(entry.step))
            if plain and str(entry.step).endswith(".000"):
                self._decimal_steps.append(plain[0])
            else:
                self._decimal_steps = None

    def _check(self, marks: set[str], name: str, unit: str) -> None:
        problems = [self._wrong] if self._wrong else []
        for mark, entry in self._doubtful.items():
            if len(marks) != 1 if mark == "," else marks == {","}:
                problem = (
                    f"is ambiguous: {mark!r} may mark decimals or thousands. Write the column "
                    "with decimal points and no thousands separators"
                )
                problems.append((entry, problem))
        if problems:
            entry, problem = min(problems, key=lambda found: found[0].position)
            place = f"{unit} {entry.position:,}"
            raise LogError(f"{place}: {quoted(entry.value)} under {quoted(name)} {problem}")
