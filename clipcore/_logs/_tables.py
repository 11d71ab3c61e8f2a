"""Reads tables with a header, MLflow's metric files, and files with one number a line.

A table's cells can be separated by tabs, semicolons, commas, bars or spaces, and titles, comments
and empty rows can stand above its header. `csv.Sniffer` copes with none of those extra lines, so
`find_header` tries each separator on the first lines.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from clipcore._logs._column import Record, Records
from clipcore._logs._files import LogError, quote
from clipcore._logs._names import UNNAMED, is_norm, names_other_quantity
from clipcore._logs._numbers import decimal_marks, is_missing, parse_number

_FORMATS = {
    "\t": "TSV",
    ";": "CSV with semicolons",
    ",": "CSV",
    "|": "table with bars",
    " ": "table with spaces",
}
_FILLER = re.compile(r"\s*+#.*|[-=+:|,;\"\s]*+")  # This matches comments, rulers and empty rows.
_LABELLED_NUMBER = re.compile(r"[a-z][\"']?\s*+[:=]\s*+[\"']?\d", re.IGNORECASE)
_MLFLOW_LINE = re.compile(r"\s*+\d{13} \S++ \d++(?!\S)")


class TableHeader(NamedTuple):
    """A table's header, with its line's `number` and the decimal mark of the rows below it."""

    number: int
    separator: str
    names: list[str]
    has_decimal_comma: bool


def first_lines(lines: list[str]) -> list[tuple[int, str]]:
    """Return the first 200 lines with content, and their numbers. They decide the format."""
    return list(islice(_content_lines(lines), 200))


def _content_lines(lines: list[str]) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(lines, 1) if not _FILLER.fullmatch(line))


def find_header(lines: list[str], column: str | None) -> TableHeader | None:
    """Find a row of names above a row of numbers, and prefer one that names the norm."""
    head = first_lines(lines)
    above = head[0][0] - 1 if head else 0
    if above and lines[above - 1].startswith("#"):  # numpy.savetxt writes its header as a comment.
        head.insert(0, (above, lines[above - 1].lstrip("# ")))
    headers = []
    for index, ((number, line), (_, below)) in enumerate(pairwise(head)):
        for separator in _FORMATS:
            names = _split_line(line, separator)
            if _is_header(names) and _is_row(_split_line(below, separator), names, separator):
                rows = head[index + 1 : index + 21]
                cells = (cell for _, row in rows for cell in _split_line(row, separator))
                marks = decimal_marks(filter(parse_number, cells))
                has_decimal_comma = marks == {","} if marks else separator == ";"
                headers.append(TableHeader(number, separator, names, has_decimal_comma))
                break
    # A header with a single name is more likely a title that a spreadsheet has padded with cells.
    headers.sort(key=lambda header: sum(map(bool, header.names)) < 2)
    with_norm = [each for each in headers if any(is_norm(name, column) for name in each.names)]
    return next(iter(with_norm or headers), None)


def _split_line(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]
    except csv.Error:
        return []


def _is_header(names: Sequence[str]) -> bool:
    numbers = (parse_number(name) is not None or _LABELLED_NUMBER.search(name) for name in names)
    return len(names) > 1 and any(names) and not any(numbers)


def _is_row(cells: Sequence[str], names: Sequence[str], separator: str) -> bool:
    numbers = sum(parse_number(cell) is not None for cell in cells)
    if separator == " ":  # Any prose has spaces, so this needs more evidence.
        return len(cells) == len(names) and numbers > len(cells) / 2
    return len(cells) > 1 and numbers > 0


def read_table(lines: list[str], header: TableHeader) -> Records:
    name, rows = _FORMATS[header.separator], _read_rows(lines, header)
    return Records(name, rows, lines=lines, has_decimal_comma=header.has_decimal_comma)


def _read_rows(lines: list[str], header: TableHeader) -> Iterator[Record]:
    names = _number_duplicates(header.names)
    known = {name.lower() for name in header.names if name}
    for number, cells in _split_rows(lines, header):
        if not cells:
            continue
        # A resumed run writes its header again, and not always the same one.
        if any(cell.strip().lower() in known for cell in cells[:3]) and _is_header(cells):
            names = _number_duplicates([cell.strip() for cell in cells])
            continue
        is_short = len(cells) < len(names)
        if is_short and number == len(lines):
            cells.pop()  # The line was cut short, perhaps inside this cell.
        elif any(map(str.strip, cells[len(names) :])) or (is_short and header.separator == " "):
            message = f"line {number:,} has {len(cells)} cells, but the header has {len(names)}"
            if header.separator == ",":
                message += (
                    "; if numbers have decimal commas, quote them or separate cells by semicolons"
                )
            raise LogError(message)
        yield number, zip(names, cells, strict=False)


def _split_rows(lines: list[str], header: TableHeader) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each row below the header, with the number of the row's first line."""
    number = header.number + 1
    body = ("" if _FILLER.fullmatch(line) else line for line in lines[header.number :])
    if header.separator == " ":
        yield from enumerate(map(str.split, body), number)
        return
    reader = csv.reader(body, delimiter=header.separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield number, cells
            number = header.number + reader.line_num + 1
    except csv.Error as error:
        if number < len(lines):  # The last line may be cut short inside its quotes.
            message = f"line {number:,} is not valid CSV ({error}); check its quotes"
            raise LogError(message) from None


def _number_duplicates(names: Sequence[str]) -> list[str]:
    """Rename the second `grad_norm` to `grad_norm (2)`, and so on."""
    counts: Counter[str] = Counter()
    distinct = []
    for name in names:
        counts[name.lower()] += 1
        count = counts[name.lower()]
        distinct.append(f"{name} ({count})" if name and count > 1 else name)
    return distinct


def read_mlflow_metric(lines: list[str]) -> Records | None:
    """Read lines of a time, a value and a step, or return None if the log has other lines."""
    head = [line for _, line in first_lines(lines)]
    if not head or not all(map(_MLFLOW_LINE.match, head[:-1] or head)):  # The last may be cut.
        return None
    rows = (
        (number, [("step", cells[2]), (UNNAMED, cells[1])])
        for number, line in _content_lines(lines)
        if len(cells := line.split()) > 2
    )
    return Records("an MLflow metric", rows, lines=lines)


def read_numbers(lines: list[str]) -> Records | None:
    """Read one number a line, perhaps below a title, or return None if the log is not that."""
    head = [(number, line.strip()) for number, line in first_lines(lines)]
    numeric = {number: line for number, line in head if parse_number(line.rstrip(",;")) is not None}
    if not numeric:
        return None
    first = min(numeric)
    titles = [line.strip("\"',;") for number, line in head if number < first]
    is_prose = len(titles) > len(numeric) and any(re.search(r"\d", title) for title in titles)
    if is_prose or len(numeric) <= (len(head) - len(titles)) / 2:
        return None
    if len(numeric) > 2 and all(line[:-1].count(",") == 1 for line in numeric.values()):
        whole_parts = [parse_number(line.partition(",")[0]) or 0 for line in numeric.values()]
        if all(before < after for before, after in pairwise(whole_parts)):
            raise LogError(
                f"line {first:,}: {quote(numeric[first])} may be one number with a decimal comma, "
                "or a step and a norm; use decimal points, or add a header such as 'step,grad_norm'"
            )
    heading = titles[-1] if titles else UNNAMED
    is_title = " " in heading and "norm" not in heading.lower()
    name = UNNAMED if is_title and not names_other_quantity(heading) else heading
    values = ((number, line.strip().rstrip(",;")) for number, line in _content_lines(lines))
    rows = (
        (number, [(name, value)])
        for number, value in values
        if number >= first and not is_missing(value) and value != heading
    )
    return Records("one number a line", rows, lines=lines)
