"""Console text, with fields such as `norm:0.28`, `| norm 1.02` or `'grad_norm': '0.5'`."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice, pairwise
from typing import TypeAlias

from clipcore._logs._boxes import gather_boxes
from clipcore._logs._names import is_epoch, is_wanted, step_rank
from clipcore._logs._records import SUMMARY, Record, Records
from clipcore._logs._text import Text

_Part: TypeAlias = str | list[tuple[str, str]]
"""A line, or the fields of a box."""

_SPECIAL = r"(?:nan|inf(?:inity)?|none|null|n/a)\b"
_WORD = rf"(?!{_SPECIAL}|(?:info|debug)\b)[a-z_][\w./-]*+"
# Letters after the digits belong to the value, so that `1.2k` is refused and not read as 1.2.
_VALUE = (
    r"[-+\N{MINUS SIGN}]?"
    rf"(?:\.?\d++(?:[.,]\d++)*+\.?(?:e[-+]\d*+)?\w*+|{_SPECIAL}|\N{{INFINITY}})"
)
_FIELD = re.compile(
    rf"""(?<![\w./-])
    (?P<name> {_WORD} (?:[ ]{_WORD}){{0,3}}+ (?:[ ]?\([a-z][\w -]{{0,20}}\))? )
    (?:
        (?:["']?\s*+[:=]|\s) \s*+ (?:["']|\[\s*+)?
        (?:(?:tensor|array|np\.float\d+)\(\[?)? ({_VALUE})
        | ["']?\s*+[:=] \s*+ (?=([^\s,|]{{0,40}}))
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_BAR = re.compile(r"(?:^|\|)\s*+(\d++)/\d++ [-\[\u2500-\u259f]")
_OUT_OF = r"(?P<step>\d++) ?/ ?\d++"
# Counters that have no name of their own. The first that matches counts.
_COUNTERS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"\[ *+(?P<epoch>\d++)(?:/\d++)?\] *+\[ *+{_OUT_OF}\]",  # [2/5][10/40]
        r"\b(?P<epoch>\d++)epoch:train:\d++-(?P<step>\d++)batch",
        rf"\b(?:epoch|train):? *+(?P<epoch>\d++)(?:/\d++)?[:,]? ++\[? *+{_OUT_OF}(?![/.]\d)",
        rf"\b(?:iter|iteration|step|batch|train)(?:\(train\))?:? *+\[ *+{_OUT_OF}",
    )
]
# It stands first in its line, or after a logger's prefix that ends in a bracket or a dash.
_BARE_COUNTER = re.compile(
    r"^(?:[ \t]*+|(?:[^\[\n]{0,120}+\[(?! *+\d++ *+\])){0,3}+[^\[\n]{0,120}+(?<=[]-] ))"
    r"\[ *+(\d++) *+\]",
    re.MULTILINE,
)
# Five numbers from the least to the largest, as icefall prints them.
_QUARTILES = re.compile(
    rf"(norms?)[ _-]quartiles[:=]?(?:[ ,\[]++{_VALUE}){{4}}[ ,]++({_VALUE})", re.IGNORECASE
)
_QUARTILES_NOTE = (
    "The log gives quartiles of the norm over many steps. The largest of each is read."
)
_EPOCH = re.compile(r"\bepoch(?:\(train\) *+)?\[ *+(\d++)|\b(\d++)epoch\b", re.IGNORECASE)
_SUMMARY = re.compile(
    r"epoch[\W\d_]{0,16}(?:results?|summary|stats|done|finished|ended|completed?|average)\b"
    r"|\b(?:end of|finished) epoch|\baveraged stats|\bepoch \d++ \|",
    re.IGNORECASE,
)


def read_console(lines: Text, column: str | None) -> Records:
    notes: list[str] = []
    parts = (_largest_quartile(*part, notes) for part in gather_boxes(lines, notes))
    rows = _rows(parts, column, has_bare_counter=_has_bare_counter(lines))
    return Records("console text", rows, notes=notes, steps_above=True)


def _largest_quartile(position: int, part: _Part, notes: list[str]) -> tuple[int, _Part]:
    if isinstance(part, str) and "quartiles" in part.lower():
        part, count = _QUARTILES.subn(r"\1: \2", part)
        if count and _QUARTILES_NOTE not in notes:
            notes.append(_QUARTILES_NOTE)
    return position, part


def _has_bare_counter(lines: Text) -> bool:
    """Whether lines start with a step such as `[1200]`. A rank does not keep rising."""
    matches = (match for piece in lines.pieces() for match in _BARE_COUNTER.finditer(piece))
    numbers = [float(match[1]) for match in islice(matches, 200)]
    changes = [after > before for before, after in pairwise(numbers) if after != before]
    return len(set(numbers)) > len(changes) / 2 > 0 and sum(changes) >= 0.8 * len(changes)


@lru_cache(maxsize=4096)
def _role(name: str, column: str | None) -> str:
    if is_wanted(name, column):
        return "norm"
    return "step" if step_rank(name) is not None else "epoch" * is_epoch(name)


def _fields(line: str) -> list[tuple[str, str]]:
    fields = [(name, value or other) for name, value, other in _FIELD.findall(line)]
    if "/" in line or "epoch" in line.lower():
        if epoch := _EPOCH.search(line):
            fields.append(("epoch", epoch[1] or epoch[2]))
        if counter := next(filter(None, (pattern.search(line) for pattern in _COUNTERS)), None):
            fields += counter.groupdict().items()
    return fields


def _rows(
    parts: Iterable[tuple[int, _Part]], column: str | None, *, has_bare_counter: bool
) -> Iterator[Record]:
    epoch: list[tuple[str, str]] = []
    drawn: dict[object, Record] = {}
    for position, part in parts:
        line, fields = (part, _fields(part)) if isinstance(part, str) else ("", part)
        roles = {_role(name, column): value for name, value in fields}
        if has_bare_counter and "step" not in roles and (counter := _BARE_COUNTER.match(line)):
            fields.append(("step", counter[1]))
            roles["step"] = counter[1]
        if "epoch" in roles:  # It is often printed once, above its steps.
            epoch = [("epoch", roles["epoch"])]
        if "norm" in roles and "step" not in roles and (bar := _BAR.search(line)):
            # A progress bar is drawn several times a step. The last drawing counts.
            key = (*epoch, bar[1])
            if key not in drawn:
                yield from drawn.values()
            drawn = {key: (position, [*epoch, ("step", bar[1]), *fields])}
        elif fields:
            yield from drawn.values()
            drawn = {}
            if "norm" in roles and _SUMMARY.search(line):
                fields.append((SUMMARY, ""))
            yield position, [*epoch, *fields]
    yield from drawn.values()
