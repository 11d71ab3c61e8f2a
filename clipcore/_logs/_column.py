"""From a log's records to the one column that holds the gradient norm."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from clipcore._logs import _choice, _names, _numbers
from clipcore._logs._records import SUMMARY, TAGS, UNNAMED, LogError, Records, listed, quoted
from clipcore._logs._samples import Samples
from clipcore._logs._series import Entry, SeriesBuilder

_MOST_NAMES = 20_000
"""Console text can bring a new name on every line, such as that of a sample."""


class Column(NamedTuple):
    name: str
    entries: SeriesBuilder
    notes: list[str]
    beside: dict[str, Samples]
    """The samples of the "rate" and the "loss"."""


class _Role(NamedTuple):
    """What a field holds, to judge by its name: a norm, a step, an epoch, a rate or a loss."""

    key: str
    kept: bool
    step_rank: int | None
    is_epoch: bool
    quantity: str | None


@dataclass
class _Candidate:
    """A column that might hold the norms."""

    name: str
    first: Entry
    count: int = 0
    last_position: int = 0
    has_number: bool = False


class _Survey:
    """Counts every column that might be the one, and keeps the entries of the best so far."""

    def __init__(self, column: str | None, steps_above: bool) -> None:
        self.spellings: dict[str, str] = {}
        self.candidates: dict[str, _Candidate] = {}
        self.best: _Candidate | None = None
        self.entries = SeriesBuilder()
        self.beside = {"rate": Samples(), "loss": Samples()}
        self.has_named_numbers = False
        self._column = column
        self._steps_above = steps_above
        self._roles: dict[str, _Role] = {}
        self._above: tuple[int, object] = (0, None)

    def read(self, position: int, fields: Iterable[tuple[str, object]]) -> None:
        step = epoch = tag = None
        rank = math.inf
        found = []
        is_summary = False
        for name, value in fields:
            if name is SUMMARY:
                is_summary = True
                continue
            role = self._roles.get(name) or self._new_role(name)
            if role.kept:
                found.append((role.key, value))
            elif role.step_rank is not None:
                if role.step_rank < rank and not _numbers.is_missing(value):
                    step = value
                    rank = role.step_rank
            elif role.is_epoch:
                epoch = value
            elif role.quantity:
                self.beside[role.quantity].add(role.key, position, value)
            elif role.key in TAGS and isinstance(value, str):
                tag = value.strip()
        if self._steps_above and step is not None and _names.is_heading(int(rank)):
            self._above = position, step
        for key, value in found:
            if key == UNNAMED and tag:  # A long table: a row for each metric and step.
                role = self._roles.get(tag) or self._new_role(tag)
                if role.quantity:
                    self.beside[role.quantity].add(role.key, position, value)
                if not role.kept:
                    continue
                key = role.key
            if not _numbers.is_missing(value):
                self._add(key, Entry(position, value, step, epoch, False, is_summary))

    def _new_role(self, name: str) -> _Role:
        key = name.strip().lower()
        kept = key == UNNAMED or _names.is_wanted(name, self._column)
        role = _Role(
            key, kept, _names.step_rank(name), _names.is_epoch(name), _names.quantity(name)
        )
        if len(self._roles) >= _MOST_NAMES:
            self._roles.clear()
        if kept or len(self.spellings) < _MOST_NAMES:
            self.spellings.setdefault(key, name.strip())
        if role.step_rank is None and not role.is_epoch:
            self.has_named_numbers |= key not in (UNNAMED, "wall time", "wall_time", "")
        self._roles[name] = role
        return role

    def _add(self, key: str, entry: Entry) -> None:
        if (candidate := self.candidates.get(key)) is None:
            candidate = self.candidates[key] = _Candidate(self.spellings[key], entry)
        if not candidate.has_number and _numbers.number(entry.value) is not None:
            candidate.has_number = True
            if self.best is None or self._merit(candidate) > self._merit(self.best):
                self.best = candidate
                self.entries = SeriesBuilder()
                if candidate.count:  # Text came before the numbers, and is an error.
                    self.entries.add(candidate.first)
        if candidate is self.best:
            # A step serves one norm below it. A second would look like a resume.
            if entry.step is None and self._above[0] > candidate.last_position:
                entry = entry._replace(step=self._above[1], is_step_above=True)
            self.entries.add(entry)
        candidate.count += 1
        candidate.last_position = entry.position

    def _merit(self, candidate: _Candidate) -> tuple[bool, _choice.Merit]:
        name = candidate.name
        return _names.is_wanted(name, self._column), _choice.merit(name, self._column)


def find_column(records: Records, column: str | None, label: str) -> Column:
    """`label`, the file's name, is all that tells what unnamed numbers are."""
    survey = _Survey(column, records.steps_above)
    for position, fields in records.rows:
        survey.read(position, fields)
    if column is None and survey.best and not survey.has_named_numbers:
        return _unnamed(survey.best.name, survey.entries, label)

    every = [name for name in survey.spellings.values() if name]
    wanted = [name for name in every if _names.is_wanted(name, column)]
    if not wanted:
        raise _choice.none_fits(every, column)
    if survey.best is None or survey.best.name not in wanted:
        held = ""
        if text := survey.candidates.get(wanted[0].lower()):
            held = f"; {records.unit} {text.first.position:,} has {quoted(text.first.value)}"
        raise LogError(
            f"the column {quoted(wanted[0])} holds no numbers{held}. Name another with --column"
        )
    name = survey.best.name
    numeric = (c for c in survey.candidates.values() if c.has_number)
    counts = {c.name: c.count for c in numeric if _names.is_wanted(c.name, column)}
    _choice.check_rivals(name, counts, column)
    alike = [other for other in every if column is None and _names.looks_like(other, name)]
    notes = [f"Also in the log, and not read: {listed(alike, 5)}."] if alike else []
    return Column(name, survey.entries, notes, survey.beside)


def _unnamed(name: str, entries: SeriesBuilder, label: str) -> Column:
    if _names.names_something_else(label):
        raise LogError(
            "its name suggests that the file holds no gradient norms; if it does, pass "
            f"--column {name}"
        )
    note = "The log does not name its numbers. They are taken to be gradient norms."
    return Column(
        name, entries, [] if _names.fit(label) else [note], {"rate": Samples(), "loss": Samples()}
    )
