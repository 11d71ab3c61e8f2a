"""Boxes of `| key | value |` rows, as guided-diffusion and stable-baselines3 print them."""

import re
from collections.abc import Iterator

from clipcore._logs._text import Text

_BARS = "|\N{BOX DRAWINGS LIGHT VERTICAL}"
_ROW = re.compile(
    rf"(?![^{_BARS}]*?(?:norm|grdn))[^{_BARS}]*+"  # A prefix, such as the rank.
    rf"[{_BARS}]( *+)([a-z_][^{_BARS}:=]*+)"
    rf"[{_BARS}] *+([^\s{_BARS}:=]*+) *+[{_BARS}]\s*+",
    re.IGNORECASE,
)
_FIELD_OF_A_LINE = re.compile(r" [-+]?\d")  # As in `| norm 1.2 | saved |`.
_RULER = re.compile("[-=\N{BOX DRAWINGS LIGHT HORIZONTAL}]{3}")


def gather_boxes(
    lines: Text, notes: list[str]
) -> Iterator[tuple[int, str | list[tuple[str, str]]]]:
    """Each line with its number, but for a box its first line's number and its fields."""
    box: dict[str, str] = {}
    start = rows_before = section_indent = 0
    section = ""
    for position, line in enumerate(lines, 1):
        row = _ROW.fullmatch(line)
        if row and not _FIELD_OF_A_LINE.search(row[2]):
            indent = len(row[1])
            key = row[2].strip()
            value = row[3]
            if key.endswith("/") and not value:  # The keys indented below belong to it.
                section = key
                section_indent = indent
                continue
            key = section + key if indent > section_indent else key
            if key in box:
                yield start, list(box.items())
                box, rows_before = {}, len(box)
            start = start if box else position
            box[key] = value
            continue
        if box:
            is_last = position >= lines.ending.last_filled
            if is_last and len(box) < rows_before and not _RULER.search(line):
                break
            yield start, list(box.items())
            box, rows_before, section = {}, len(box), ""
        yield position, line
    if len(box) >= max(rows_before, 1):
        yield start, list(box.items())
    elif box:
        notes.append(f"The last box, from line {start:,}, is cut short, and is left out.")
