"""Tables with a header, whatever separates their cells, and bare columns of numbers."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from clipcore._logs import _names
from clipcore._logs._numbers import decimal_marks, is_missing, number
from clipcore._logs._records import UNNAMED, LogError, Record, Records, quoted
from clipcore._logs._text import Text

_SEPARATORS = {
    "\t": "TSV",
    ";": "CSV with semicolons",
    ",": "CSV",
    "|": "table with bars",
    " ": "table with spaces",
}
_SAMPLE = 200
_FILLER = re.compile(r"\s*+#.*|[-=+:|,;\"\s]*+")
_LABELLED_NUMBER = re.compile(r"[a-z][\"']?\s*+[:=]\s*+[\"']?\d", re.IGNORECASE)
_MLFLOW_LINE = re.compile(r"\s*+\d{13} \S++ \d++(?!\S)")


class Header(NamedTuple):
    line: int
    """Counted from 0."""
    separator: str
    names: list[str]
    decimal_comma: bool


def sample(lines: Text) -> list[tuple[int, str]]:
    """The first lines that are not empty, comments or rulers, with their indices."""
    return list(islice(_contents(lines), _SAMPLE))


def _contents(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    return ((i, line) for i, line in enumerate(lines) if not _FILLER.fullmatch(line))


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    try:
        return [cell.strip() for cell in next(csv.reader([line], "excel", delimiter=separator))]
    except csv.Error:
        return []


def find_header(lines: Text, column: str | None) -> Header | None:
    """A row of names above a row of numbers. One that names the norm comes first."""
    head = sample(lines)
    found = []
    comment = next(islice(lines, head[0][0] - 1, None)) if head and head[0][0] else ""
    if comment.startswith("#"):
        head.insert(0, (head[0][0] - 1, comment.lstrip("# ")))  # As numpy.savetxt writes it.
    for place, ((index, line), (_, below)) in enumerate(pairwise(head)):
        for separator in _SEPARATORS:
            names = _cells(line, separator)
            cells = _cells(below, separator)
            if _is_header(names) and _is_row(cells, names, separator):
                rows = head[place + 1 : place + 21]
                seen = [c for _, row in rows for c in _cells(row, separator) if number(c)]
                marks = decimal_marks(seen) or {"," if separator == ";" else "."}
                found.append(Header(index, separator, names, marks == {","}))
                break
    found.sort(key=lambda header: sum(map(bool, header.names)) < 2)  # A title, padded with cells.
    fitting = (h for h in found if any(_names.is_wanted(name, column) for name in h.names))
    return next(fitting, found[0] if found else None)


def _is_header(names: Sequence[str]) -> bool:
    numbers = (number(name) is not None or _LABELLED_NUMBER.search(name) for name in names)
    return len(names) > 1 and any(names) and not any(numbers)


def _is_row(cells: Sequence[str], names: Sequence[str], separator: str) -> bool:
    numbers = sum(number(cell) is not None for cell in cells)
    if separator == " ":  # Any prose has spaces.
        return len(cells) == len(names) and numbers > len(cells) / 2
    return len(cells) > 1 and numbers > 0


def read_table(lines: Text, header: Header) -> Records:
    form = _SEPARATORS[header.separator]
    return Records(form, _rows(lines, header), decimal_comma=header.decimal_comma)


def _split(lines: Text, header: Header) -> Iterator[tuple[int, list[str]]]:
    done = header.line + 1
    body = ("" if _FILLER.fullmatch(line) else line for line in islice(lines, done, None))
    if header.separator == " ":
        yield from enumerate(map(str.split, body), done + 1)
        return
    reader = csv.reader(body, delimiter=header.separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield done + 1, cells
            done = header.line + 1 + reader.line_num
    except csv.Error as error:
        if done + 1 < lines.ending.lines:  # The last line may be cut short inside its quotes.
            raise LogError(
                f"line {done + 1:,} is not valid CSV ({error}); check its quotes"
            ) from None


def _rows(lines: Text, header: Header) -> Iterator[Record]:
    names = _distinct(header.names)
    known = {name.lower() for name in header.names if name}
    for position, cells in _split(lines, header):
        if not cells:
            continue
        # A resumed run writes its header again, not always the same one.
        if any(cell.strip().lower() in known for cell in cells[:3]) and _is_header(cells):
            names = _distinct([cell.strip() for cell in cells])
            continue
        if len(cells) < len(names) and position == lines.ending.lines:
            cells.pop()  # The line was cut short, perhaps inside this cell.
        elif any(map(str.strip, cells[len(names) :])) or (
            header.separator == " " and len(cells) < len(names)
        ):
            hint = "; if numbers have decimal commas, quote them or separate cells by semicolons"
            raise LogError(
                f"line {position:,} has {len(cells)} cells, but the header has {len(names)}"
                + hint * (header.separator == ",")
            )
        yield position, zip(names, cells, strict=False)


def _distinct(names: Sequence[str]) -> list[str]:
    counts: Counter[str] = Counter()
    distinct = []
    for name in names:
        counts[key := name.lower()] += 1
        distinct.append(name if counts[key] == 1 or not name else f"{name} ({counts[key]})")
    return distinct


def read_mlflow_metric(lines: Text) -> Records | None:
    """A metric in MLflow's file store, with a time, a value and a step in each line."""
    head = [line for _, line in sample(lines)]
    # The last line may be cut short.
    if not head or not all(map(_MLFLOW_LINE.match, head[:-1] or head)):
        return None
    cells = ((i + 1, line.split()) for i, line in _contents(lines))
    rows = ((i, [("step", own[2]), (UNNAMED, own[1])]) for i, own in cells if len(own) > 2)
    return Records("an MLflow metric", rows)


def read_numbers(lines: Text) -> Records | None:
    """One number a line, perhaps below a title or a heading. None if the log is not that."""
    head = [(i, line.strip()) for i, line in sample(lines)]
    numeric = [(i, line) for i, line in head if number(line.rstrip(",;")) is not None]
    if not numeric:
        return None
    first = numeric[0][0]
    titles = [line.strip("\"',;") for i, line in head if i < first]
    prose = len(titles) > len(numeric) and any(re.search(r"\d", title) for title in titles)
    if prose or len(numeric) <= (len(head) - len(titles)) / 2:
        return None
    wholes = [number(line.partition(",")[0]) for _, line in numeric if line[:-1].count(",") == 1]
    if len(wholes) == len(numeric) > 2 and all((a or 0) < (b or 0) for a, b in pairwise(wholes)):
        raise LogError(
            f"line {first + 1:,}: {quoted(numeric[0][1])} may be one number with a decimal comma, "
            "or a step and a norm; use decimal points, or add a header such as 'step,grad_norm'"
        )
    name = heading = titles[-1] if titles else UNNAMED
    if " " in heading and "norm" not in heading.lower():
        name = heading if _names.names_something_else(heading) else UNNAMED
    rows = (
        (i + 1, [(name, value)])
        for i, line in _contents(lines)
        if i >= first and not is_missing(value := line.strip().rstrip(",;")) and value != heading
    )
    return Records("one number a line", rows)
