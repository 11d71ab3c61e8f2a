"""Reads what a training script printed, with fields such as `norm:0.28` or `'grad_norm': '0.5'`.

A record is one line, or one *box* of `| key | value |` rows, as guided-diffusion and
stable-baselines3 print them. Steps also come from progress bars and from counters with no name.
"""

import re
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import TypeAlias

from clipcore._logs._column import SUMMARY, Record, Records
from clipcore._logs._files import last_filled_line
from clipcore._logs._names import classify

_TextFields: TypeAlias = list[tuple[str, str]]

_SPECIAL = r"(?:nan|inf(?:inity)?|none|null|n/a)\b"
_WORD = rf"(?!{_SPECIAL}|(?:info|debug)\b)[a-z_][\w./-]*+"
# Letters after the digits belong to the value, so that `1.2k` is refused and not read as 1.2.
_VALUE = (
    r"[-+\N{MINUS SIGN}]?"
    rf"(?:\.?\d++(?:[.,]\d++)*+\.?(?:e[-+]\d*+)?\w*+|{_SPECIAL}|\N{{INFINITY}})"
)
# A field is a name of up to four words, and then a number or, after `:` or `=`, any other text.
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
_PROGRESS_BAR = re.compile(r"(?:^|\|)\s*+(\d++)/\d++ [-\[\u2500-\u259f]")
_OUT_OF = r"(?P<step>\d++) ?/ ?\d++"
# These counters are no `name: value` fields. The first pattern that matches is used.
_COUNTERS = [
    rf"\[ *+(?P<epoch>\d++)(?:/\d++)?\] *+\[ *+{_OUT_OF}\]",  # [2/5][10/40]
    r"\b(?P<epoch>\d++)epoch:train:\d++-(?P<step>\d++)batch",  # 2epoch:train:1-10batch
    rf"\b(?:epoch|train):? *+(?P<epoch>\d++)(?:/\d++)?[:,]? ++\[? *+{_OUT_OF}(?![/.]\d)",
    rf"\b(?:iter|iteration|step|batch|train)(?:\(train\))?:? *+\[ *+{_OUT_OF}",  # Iter [10/40]
]
# A bare `[1200]` stands first in its line, or after a logger's prefix that ends in `]` or `-`.
_BARE_COUNTER = re.compile(
    r"(?:[ \t]*+|(?:[^\[\n]{0,120}+\[(?! *+\d++ *+\])){0,3}+[^\[\n]{0,120}+(?<=[]-] ))"
    r"\[ *+(\d++) *+\]"
)
# icefall prints five numbers, from the least norm to the largest.
_QUARTILES = re.compile(
    rf"(norms?)[ _-]quartiles[:=]?(?:[ ,\[]++{_VALUE}){{4}}[ ,]++({_VALUE})", re.IGNORECASE
)
_EPOCH = re.compile(r"\bepoch(?:\(train\) *+)?\[ *+(\d++)|\b(\d++)epoch\b", re.IGNORECASE)
_EPOCH_SUMMARY = re.compile(
    r"epoch[\W\d_]{0,16}(?:results?|summary|stats|done|finished|ended|completed?|average)\b"
    r"|\b(?:end of|finished) epoch|\baveraged stats|\bepoch \d++ \|",
    re.IGNORECASE,
)
_BARS = "|\N{BOX DRAWINGS LIGHT VERTICAL}"
# A row of a box may have a prefix, such as the rank. The groups are the indent, key and value.
_BOX_ROW = re.compile(
    rf"(?![^{_BARS}]*?(?:norm|grdn))[^{_BARS}]*+"
    rf"[{_BARS}]( *+)([a-z_][^{_BARS}:=]*+)"
    rf"[{_BARS}] *+([^\s{_BARS}:=]*+) *+[{_BARS}]\s*+",
    re.IGNORECASE,
)
_RULER = re.compile("[-=\N{BOX DRAWINGS LIGHT HORIZONTAL}]{3}")


def read_console(lines: list[str], column: str | None) -> Records:
    notes: list[str] = []
    rows = _read_records(lines, column, notes)
    return Records("console text", rows, lines=lines, notes=notes, has_steps_above=True)


def _read_records(lines: list[str], column: str | None, notes: list[str]) -> Iterator[Record]:
    has_bare_counter = _has_bare_counter(lines)
    epoch: _TextFields = []  # The epoch is often printed once, above its steps.
    # A progress bar is drawn several times a step, so its record waits for the next step.
    pending: dict[object, Record] = {}
    for number, line, box in _group_boxes(lines, notes):
        fields = box or _parse_fields(line, notes)
        by_role = {classify(name, column): value for name, value in fields}
        if has_bare_counter and "step" not in by_role and (counter := _BARE_COUNTER.match(line)):
            fields.append(("step", counter[1]))
            by_role["step"] = counter[1]
        if "epoch" in by_role:
            epoch = [("epoch", by_role["epoch"])]
        if "norm" in by_role and "step" not in by_role and (bar := _PROGRESS_BAR.search(line)):
            key = (*epoch, bar[1])
            if key not in pending:
                yield from pending.values()
            pending = {key: (number, [*epoch, ("step", bar[1]), *fields])}
        elif fields:
            yield from pending.values()
            pending = {}
            if "norm" in by_role and _EPOCH_SUMMARY.search(line):
                fields.append((SUMMARY, ""))
            yield number, [*epoch, *fields]
    yield from pending.values()


def _has_bare_counter(lines: list[str]) -> bool:
    """Return True if lines start with a step such as `[1200]`. Unlike a rank, it keeps rising."""
    matches = filter(None, map(_BARE_COUNTER.match, lines))
    numbers = [float(match[1]) for match in islice(matches, 200)]
    rises = [after > before for before, after in pairwise(numbers) if after != before]
    return len(set(numbers)) > len(rises) / 2 > 0 and sum(rises) >= 0.8 * len(rises)


def _parse_fields(line: str, notes: list[str]) -> _TextFields:
    if "quartiles" in line.lower():
        line, count = _QUARTILES.subn(r"\1: \2", line)
        note = "The log gives quartiles of the norm over many steps. The largest of each is read."
        if count and note not in notes:
            notes.append(note)
    fields = [(name, number or text) for name, number, text in _FIELD.findall(line)]
    if "/" in line or "epoch" in line.lower():
        if epoch := _EPOCH.search(line):
            fields.append(("epoch", epoch[1] or epoch[2]))
        for pattern in _COUNTERS:
            if counter := re.search(pattern, line, re.IGNORECASE):
                return [*fields, *counter.groupdict().items()]
    return fields


def _group_boxes(lines: list[str], notes: list[str]) -> Iterator[tuple[int, str, _TextFields]]:
    """Yield `(number, line, [])` for an ordinary line, and `(first number, "", fields)` for a box.

    A box ends at any other line, or where a key repeats. A last box with fewer rows than the one
    before it, and with no ruler below it, is cut short and is left out with a note.
    """
    last_number = last_filled_line(lines)
    box: dict[str, str] = {}
    start = previous_size = section_indent = 0
    section = ""
    for number, line in enumerate(lines, 1):
        row = _BOX_ROW.fullmatch(line)
        if row and not re.search(r" [-+]?\d", row[2]):  # `| norm 1.2 | saved |` is not a box.
            indent, key, value = len(row[1]), row[2].strip(), row[3]
            if key.endswith("/") and not value:  # The keys that are indented below belong to it.
                section, section_indent = key, indent
                continue
            if indent > section_indent:
                key = section + key
            if key in box:
                yield start, "", list(box.items())
                box, previous_size = {}, len(box)
            if not box:
                start = number
            box[key] = value
            continue
        if box:
            if number >= last_number and len(box) < previous_size and not _RULER.search(line):
                break
            yield start, "", list(box.items())
            box, previous_size, section = {}, len(box), ""
        yield number, line, []
    if len(box) >= max(previous_size, 1):
        yield start, "", list(box.items())
    elif box:
        notes.append(f"The last box, from line {start:,}, is cut short, and is left out.")
