"""From a log's records to the one column that holds the gradient norm."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from clipcore._logs import _names, _numbers
from clipcore._logs._records import UNNAMED, LogError, Records, listed, quoted

_TAGS = ("tag", "key", "metric")


class Entry(NamedTuple):
    position: int
    value: object
    step: object
    epoch: object


class Column(NamedTuple):
    name: str
    entries: list[Entry]
    notes: list[str]


class _Role(NamedTuple):
    key: str
    kept: bool
    step_rank: int | None
    is_epoch: bool


def find_column(records: Records, column: str | None, label: str) -> Column:
    """`label`, the file's name, is all that tells what unnamed numbers are."""
    roles: dict[str, _Role] = {}
    spellings: dict[str, str] = {}
    columns: dict[str, list[Entry]] = {}
    for position, fields in records.rows:
        step = epoch = tag = None
        rank, found = math.inf, []
        for name, value in fields:
            if (role := roles.get(name)) is None:
                role = roles[name] = _role(name, column)
                spellings.setdefault(role.key, name.strip())
            if role.kept:
                found.append((role.key, value))
            elif role.step_rank is not None:
                if role.step_rank < rank and not _numbers.is_missing(value):
                    step, rank = value, role.step_rank
            elif role.is_epoch:
                epoch = value
            elif role.key in _TAGS and isinstance(value, str):
                tag = value.strip()
        for key, value in found:
            if key == UNNAMED and tag:  # A long table: a row for each metric and step.
                spellings.setdefault(key := tag.lower(), tag)
            if not _numbers.is_missing(value):
                columns.setdefault(key, []).append(Entry(position, value, step, epoch))

    numeric = [
        spellings[key]
        for key, entries in columns.items()
        if any(_numbers.number(entry.value) is not None for entry in entries)
    ]
    wanted = [name for name in numeric if _names.is_wanted(name, column)]
    others = {role.key for role in roles.values() if role.step_rank is None and not role.is_epoch}
    if column is None and others - {"wall time", "wall_time", ""} == {UNNAMED} and numeric:
        if _names.names_something_else(label):
            raise LogError(
                "its name suggests that the file holds no gradient norms; if it does, pass "
                f"--column {numeric[0]}"
            )
        note = "The log does not name its numbers. They are taken to be gradient norms."
        return Column(numeric[0], columns[UNNAMED], [] if _names.fit(label) else [note])
    every = [name for name in spellings.values() if name]
    if not wanted and (empty := [name for name in every if _names.is_wanted(name, column)]):
        first = columns.get(empty[0].lower())
        held = (
            f"; {records.unit} {first[0].position:,} has {quoted(first[0].value)}" if first else ""
        )
        raise LogError(f"the column {quoted(empty[0])} holds no numbers{held}")
    name = _names.choose(wanted, every, column)
    alike = [other for other in every if column is None and _names.looks_like(other, name)]
    notes = [f"Also in the log, and not read: {listed(alike, 5)}."] if alike else []
    return Column(name, columns[name.lower()], notes)


def _role(name: str, column: str | None) -> _Role:
    key = name.strip().lower()
    kept = key == UNNAMED or _names.is_wanted(name, column)
    return _Role(key, kept, _names.step_rank(name), _names.is_epoch(name))


def is_cut_short(entries: list[Entry], last_line: str) -> bool | None:
    """Whether the last entry, on a line with no line end, is incomplete. None if it may be."""
    *earlier, last = entries[-1000:]
    if not earlier:
        return False
    if (before := _numbers.number(earlier[-1].step, grouped=True)) is not None:
        step = _numbers.number(last.step, grouped=True)
        if step is None or (step < before and last_line.endswith(str(last.step))):
            return True
    if not isinstance(last.value, str) or not last_line.endswith(last.value):
        return False
    value = _numbers.number(last.value)
    if value is None or last.value.endswith("."):
        return True
    texts = [e.value for e in earlier if isinstance(e.value, str) and re.search(r"\d", e.value)]
    decimals = [_decimals(text) for text in texts]
    if not math.isfinite(value):
        return False
    if len(texts) < 10:  # A handful of numbers does not show how many digits to expect.
        return None
    if _decimals(last.value) >= max(decimals):
        return False
    shortest = _decimals(last.value) < min(decimals) and len(last.value) < min(map(len, texts))
    return True if shortest else None


def _decimals(text: str) -> int:
    return len(text.replace(",", ".").partition(".")[2])


def norms_of(column: Column, records: Records) -> Iterator[float]:
    marks = _numbers.decimal_marks(entry.value for entry in column.entries)
    marks = marks or ({","} if records.decimal_comma else set())
    for entry in column.entries:
        mark, problem = _numbers.doubtful_mark(entry.value), None
        norm = _numbers.number(entry.value, grouped=mark == "," and marks == {"."})
        if norm is None:
            problem = "is not a number"
        elif -math.inf < norm < 0:
            problem = "is negative, which a norm cannot be"
        elif (mark == "," and len(marks) != 1) or (mark == "." and marks == {","}):
            problem = (
                f"is ambiguous: {mark!r} may mark decimals or thousands. Write the column with "
                "decimal points and no thousands separators"
            )
        if problem or norm is None:
            place = f"{records.unit} {entry.position:,}"
            raise LogError(f"{place}: {quoted(entry.value)} under {quoted(column.name)} {problem}")
        yield abs(norm)
