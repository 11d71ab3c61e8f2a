"""Picks the column of gradient norms out of a log's records, and turns its text into numbers.

Each format's reader returns `Records`. `find_column` goes through them once and collects the
entries of the best column, and `parse_entries` makes a `Series` of arrays from those.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clipcore._logs import _names, _numbers
from clipcore._logs._files import LogError, quote, quote_all
from clipcore._logs._numbers import is_missing, parse_number, parse_step

Fields: TypeAlias = Iterable[tuple[str, object]]
Record: TypeAlias = tuple[int, Fields]
"""A position in the log, counted from 1, and the names and values of the fields there."""

Samples: TypeAlias = tuple[NDArray[np.intp], NDArray[np.float64]]
"""The places of some learning rates or losses, and their values. A place is a position in the
log at first, and in a finished `Log` the index of the nearest norm."""

NO_SAMPLES: Samples = np.empty(0, np.intp), np.empty(0)
SUMMARY = "(summary)"
"""A reader adds a field of this name to a record that reads like the summary of an epoch."""

_MAX_SAMPLES = 4096
_MAX_SAMPLED_COLUMNS = 8  # A log can have a learning rate for each of many parameter groups.


class Records(NamedTuple):
    """A log as rows of named fields, whatever its format.

    Attributes:
        format: The kind of log, such as "CSV".
        rows: The records. They can be iterated only once.
        unit: What a record's position counts: a "line", an "entry" or an "event".
        lines: The log's lines, if it is read line by line. The last is empty after a line end.
        notes: What the reader has left out. The list is complete once `rows` is exhausted.
        has_decimal_comma: True if the file as a whole suggests that 1,234 is a little over 1.
        has_steps_above: True if a norm's step may stand in an earlier record.
    """

    format: str
    rows: Iterable[Record]
    unit: str = "line"
    lines: Sequence[str] = ("",)
    notes: Sequence[str] = ()
    has_decimal_comma: bool = False
    has_steps_above: bool = False


class Entry(NamedTuple):
    """One norm with its step and epoch, as the log spells them.

    Attributes:
        is_summary: True if the record reads like the summary of an epoch.
        is_step_above: True if the step was taken from an earlier record.
    """

    position: int
    value: object
    step: object
    epoch: object
    is_summary: bool
    is_step_above: bool = False


class Column(NamedTuple):
    """The column of norms, with the learning rates and losses that the log has beside it."""

    name: str
    entries: list[Entry]
    notes: list[str]
    learning_rates: Samples
    losses: Samples


class Series(NamedTuple):
    """A column's entries as arrays, in the order of the file.

    Attributes:
        unit: What the positions count, such as "line".
        steps: NaN where an entry has no step, and inf where something else stands in its place.
        step_texts: The steps as the log spells them, for messages.
        lost_digits: How many of each step's last digits the log has rounded away.
        epochs: NaN where an entry has no epoch.
        is_summary: True where the entry's line reads like the summary of an epoch.
    """

    unit: str
    positions: NDArray[np.intp]
    norms: NDArray[np.float64]
    steps: NDArray[np.float64]
    step_texts: NDArray[np.object_]
    lost_digits: NDArray[np.float64]
    epochs: NDArray[np.float64]
    is_summary: NDArray[np.bool_]

    def select(self, mask: NDArray[np.bool_]) -> "Series":
        arrays: Sequence[NDArray[Any]] = self[1:]
        return Series(self.unit, *(array[mask] for array in arrays))

    def locate(self, index: int | np.intp) -> str:
        """Say where an entry stands, as in "line 12"."""
        return f"{self.unit} {self.positions[index]:,}"


class _ColumnScan:
    """One pass over the records, which counts the values of every candidate for the norms.

    Only the entries of the best candidate so far are stored, since a log can have a norm for each
    of hundreds of layers.

    Attributes:
        names: The first spelling of each field's name, by its lower-case form.
        counts: The number of values of each candidate.
        first_entries: The first entry of each candidate.
        numeric: The candidates that have at least one number.
        best: The numeric candidate with the highest priority, or "" while there is none.
        entries: The entries of `best`.
        sampled: The positions and values of the columns of learning rates and of losses.
    """

    def __init__(self, records: Records, column: str | None) -> None:
        self.names: dict[str, str] = {}
        self.counts: Counter[str] = Counter()
        self.first_entries: dict[str, Entry] = {}
        self.numeric: set[str] = set()
        self.best = ""
        self.entries: list[Entry] = []
        self.sampled: dict[str, dict[str, list[tuple[int, object]]]] = {"lr": {}, "loss": {}}
        self._column = column
        self._roles: dict[str, tuple[str, str]] = {SUMMARY: (SUMMARY, "summary")}
        self._has_steps_above = records.has_steps_above
        self._step_above: tuple[int, object] = (0, None)
        for position, fields in records.rows:
            self._read_record(position, fields)

    def _register(self, spelling: str) -> tuple[str, str]:
        """Return a field's name and role. Spellings that differ in letter case share a name."""
        name = self.names.setdefault(spelling.strip().lower(), spelling.strip())
        return self._roles.setdefault(spelling, (name, _names.classify(spelling, self._column)))

    def _read_record(self, position: int, fields: Fields) -> None:
        """Find the record's best step counter and its epoch, and then store its values."""
        values = []
        context: dict[str, object] = {}
        step, step_rank = None, math.inf
        for spelling, value in fields:
            name, role = self._roles.get(spelling) or self._register(spelling)
            if role == "other":
                continue
            if role in ("epoch", "tag", "summary"):
                context[role] = value
            elif role != "step":
                values.append((name, role, value))
            elif (rank := _names.step_rank(spelling) or 0) < step_rank and not is_missing(value):
                step, step_rank = value, rank
        if self._has_steps_above and step is not None and step_rank != _names.VAGUE_STEP_RANK:
            self._step_above = position, step

        tag = context.get("tag")
        for name, role, value in values:
            if isinstance(tag, str) and tag.strip() and name.lower() == _names.UNNAMED:
                name, role = self._register(tag)  # The table has a row for each metric and step.
            if is_missing(value):
                continue
            if role in ("norm", "unnamed"):
                entry = Entry(position, value, step, context.get("epoch"), "summary" in context)
                self._add_entry(name, entry)
            elif role in self.sampled:
                columns = self.sampled[role]
                if name in columns or len(columns) < _MAX_SAMPLED_COLUMNS:
                    columns.setdefault(name, []).append((position, value))

    def _add_entry(self, name: str, entry: Entry) -> None:
        """Count a candidate's entry. A candidate competes for `best` from its first number on."""
        self.counts[name] += 1
        first = self.first_entries.setdefault(name, entry)
        if name not in self.numeric and parse_number(entry.value) is not None:
            self.numeric.add(name)
            priority = _names.norm_priority(name, self._column)
            if not self.best or priority > _names.norm_priority(self.best, self._column):
                self.best = name
                # Any text that came before the first number is stored, so that it is refused later.
                self.entries = [] if first is entry else [first]
        if name == self.best:
            position, step = self._step_above
            # A step serves only one norm below it, since a second would look like a resume.
            if entry.step is None and position > (self.entries[-1].position if self.entries else 0):
                entry = entry._replace(step=step, is_step_above=True)
            self.entries.append(entry)


def find_column(records: Records, column: str | None, file_name: str = "") -> Column:
    """Return the column of norms. The file's name is the only clue to what unnamed numbers are."""
    scan = _ColumnScan(records, column)
    names = [name for name in scan.names.values() if name]
    is_unnamed = all(
        _names.classify(name, None) in ("unnamed", "step", "epoch")
        or name.lower() in ("wall time", "wall_time")
        for name in names
    )
    notes = []
    if column is None and scan.best and is_unnamed:
        if _names.names_other_quantity(file_name):
            raise LogError(
                "its name suggests that the file holds no gradient norms; if it does, pass "
                f"--column {scan.best}"
            )
        if not _names.is_norm(file_name):
            notes.append("The log does not name its numbers. They are taken to be gradient norms.")
    else:
        _check_choice(scan, names, column, records.unit)
        similar = [name for name in names if _names.is_similar(name, scan.best)]
        if similar and column is None:
            notes.append(f"Also in the log, and not read: {quote_all(similar, 5)}.")
    last_line_notes = _drop_cut_entry(scan.entries, records.lines)
    notes += records.notes or last_line_notes  # A reader's note on a cut is the more exact one.
    learning_rates, losses = (_sample(scan.sampled[role].values()) for role in ("lr", "loss"))
    return Column(scan.best, scan.entries, notes, learning_rates, losses)


def _check_choice(scan: _ColumnScan, names: list[str], column: str | None, unit: str) -> None:
    """Raise unless the scan has ended with one clear column of numbers that are named as norms."""
    if not names:
        raise LogError(
            "found no gradient norms: expected a header with rows of numbers below it, JSON, "
            "fields such as 'grad_norm: 1.3', or one number a line"
        )
    candidates = [name for name in names if _names.is_norm(name, column)]
    if not candidates:
        listing = quote_all(sorted(names, key=lambda name: "norm" not in name.lower()))
        if column is not None:
            raise LogError(f"found no numbers under {quote(column)}. The log has {listing}")
        raise LogError(
            f"found no column of gradient norms among {listing}. If one of them holds the norm "
            "before clipping, name it with --column"
        )
    if scan.best not in candidates:
        entry = scan.first_entries.get(candidates[0])
        example = f"; {unit} {entry.position:,} has {quote(entry.value)}" if entry else ""
        raise LogError(
            f"the column {quote(candidates[0])} holds no numbers{example}. "
            "Name another with --column"
        )
    numeric = scan.numeric.intersection(candidates)
    counts = {name: count for name, count in scan.counts.items() if name in numeric}
    _names.check_no_tie(scan.best, counts, column)


def _sample(columns: Iterable[list[tuple[int, object]]]) -> Samples:
    """Return evenly spaced finite values from the longest column that has any."""
    for column in sorted(columns, key=len, reverse=True):
        positions = np.array([position for position, _ in column])
        values = np.array([parse_number(value) for _, value in column], float)
        finite = np.flatnonzero(np.isfinite(values))
        if len(finite):
            stride = 2 ** (len(finite) // _MAX_SAMPLES).bit_length()
            chosen = finite[stride - 1 :: stride]
            return positions[chosen], values[chosen]
    return NO_SAMPLES


def describe_cut_line(line: str) -> str:
    return f"The last line is cut short, and is left out: {quote(line)}."


def _drop_cut_entry(entries: list[Entry], lines: Sequence[str]) -> list[str]:
    """Remove the last entry if the job was stopped while writing it, and return notes on that."""
    last, line = entries[-1], lines[-1]
    if not line.strip():
        return []
    if last.position == len(lines) - 1:
        return [f"The last line has no line end and no whole norm: {quote(line)}."]
    is_cut = last.position == len(lines) and _is_cut_short(entries[-1000:], line)
    if is_cut:
        entries.pop()
        return [describe_cut_line(line)]
    if is_cut is None:
        return [f"The last line has no line end, so {quote(last.value)} may be cut short."]
    return []


def _is_cut_short(entries: list[Entry], line: str) -> bool | None:
    """Judge by the earlier entries if the last, on `line`, is incomplete. None means unsure."""
    *earlier, last = entries
    if not earlier or last.is_summary:
        return False
    step, step_before = parse_step(last.step)[0], parse_step(earlier[-1].step)[0]
    if math.isfinite(step_before) and not earlier[-1].is_step_above:
        has_lost_digits = step < step_before and line.endswith(str(last.step))
        if has_lost_digits or not math.isfinite(step):
            return True
    if not isinstance(last.value, str) or not line.endswith(last.value):
        return False
    norm = parse_number(last.value)
    if norm is None or last.value.endswith("."):
        return True
    if not math.isfinite(norm):
        return False
    texts = [e.value for e in earlier if isinstance(e.value, str) and re.search(r"\d", e.value)]
    if len(texts) < 10:  # A handful of numbers does not show how many digits to expect.
        return None
    *decimals, last_decimals = (
        len(text.replace(",", ".").partition(".")[2]) for text in [*texts, last.value]
    )
    if last_decimals >= max(decimals):
        return False
    is_shortest = last_decimals < min(decimals) and len(last.value) < min(map(len, texts))
    return True if is_shortest else None


def parse_entries(column: Column, records: Records) -> Series:
    """Turn a column's text into numbers. Raise at the first value that cannot be a norm."""
    entries = column.entries
    step_texts = [entry.step for entry in entries]
    if all(str(text).endswith(".000") for text in step_texts):  # These zeros are decimals.
        step_texts = [parse_number(text) for text in step_texts]
    steps, lost_digits = np.array([parse_step(text) for text in step_texts]).T

    # A step on a line above its norm counts only if the log gives most of its steps that way.
    # Where steps stand below their norms, the first norm has got a setting, such as their total.
    is_above = np.array([entry.is_step_above for entry in entries])
    are_below = len(steps) > 1 and is_above[0] and steps[0] > steps[1]
    are_stray = are_below or np.isfinite(steps[is_above]).sum() <= len(steps) / 2
    is_ignored = is_above if are_stray else is_above & np.isinf(steps)
    steps[is_ignored] = np.nan
    lost_digits[is_ignored] = 0

    return Series(
        records.unit,
        positions=np.array([entry.position for entry in entries]),
        norms=np.array(_parse_norms(column, records)),
        steps=steps,
        step_texts=np.array(step_texts, object),
        lost_digits=lost_digits,
        epochs=np.array([_numbers.parse_epoch(entry.epoch) for entry in entries], float),
        is_summary=np.array([entry.is_summary for entry in entries]),
    )


def _parse_norms(column: Column, records: Records) -> list[float]:
    """Parse the norms. The rest of the column, or else of the file, decides what 1,234 means."""
    marks = _numbers.decimal_marks(entry.value for entry in column.entries)
    if not marks and records.has_decimal_comma:
        marks = {","}
    norms = []
    for entry in column.entries:
        mark = _numbers.ambiguous_mark(entry.value)
        norm = parse_number(entry.value, grouped=mark == "," and marks == {"."})
        if norm is None:
            problem = "is not a number"
        elif -math.inf < norm < 0:
            problem = "is negative, which a norm cannot be"
        elif (mark == "," and len(marks) != 1) or (mark == "." and marks == {","}):
            problem = (
                f"is ambiguous: {mark!r} may mark decimals or thousands. Write the column with "
                "decimal points and no thousands separators"
            )
        else:
            norms.append(abs(norm))
            continue
        place = f"{records.unit} {entry.position:,}"
        raise LogError(f"{place}: {quote(entry.value)} under {quote(column.name)} {problem}")
    return norms
