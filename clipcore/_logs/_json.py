"""JSON documents, Hugging Face's `trainer_state.json` among them, and JSON Lines."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, zip_longest
from typing import Any

from clipcore._logs import _names
from clipcore._logs._notebooks import is_notebook, printed_by
from clipcore._logs._records import UNNAMED, LogError, Record, Records, cut_short
from clipcore._logs._table import sample
from clipcore._logs._text import Text

MAX_DEPTH = 50
TOO_DEEP = f"the JSON is nested more than {MAX_DEPTH} levels deep, which no log is"

_DECODER = json.JSONDecoder(parse_int=float)  # `int` refuses very long numbers.
_HEAD = 4096
_OPENING = re.compile(r"""^[ \t]*+(?:\{\s*+["}]|\[\s*+(?:[\[\]{"]|[-\d.e+]++\s*+,))""", re.M)
_MORE_DATA = re.compile(r"\{|norm\W*+\d", re.I)


def _decode(text: str, start: int) -> tuple[Any, int]:
    """The first value from `start` on, and where it ends."""
    try:
        return _DECODER.raw_decode(text, len(text) - len(text[start:].lstrip()))
    except RecursionError:
        raise LogError(TOO_DEEP) from None


def read_document(head: str, pieces: Iterator[str], start: int) -> tuple[Any, Iterator[str]]:
    """The value at `start` in a text's first piece, and the text after it.

    The other pieces are loaded only if the value runs on into them, so JSON Lines are not.
    """
    try:
        document, end = _decode(head, start)
    except json.JSONDecodeError as error:
        if head[error.pos :].strip():
            raise
        head = "".join([head, *pieces])
        document, end = _decode(head, start)
    return document, chain([head[end:]], pieces)


def _object(line: str) -> Any:
    value, end = _decode(line, 0)
    if line[end:].strip(" \t,]"):
        raise json.JSONDecodeError("Extra data", line, end)
    return value


def _is_object(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and isinstance(_object(line), dict)
    except json.JSONDecodeError:
        return False


def read_json(text: Text, column: str | None) -> Records | Text | None:
    """None if the text is neither JSON nor JSON Lines. A notebook gives the text it printed."""
    problem = None
    pieces = text.pieces()
    start = next(pieces, "")
    # A document may stand between a title and a closing line, but a log with norms of its own
    # has only printed its settings.
    if opening := _OPENING.search(start, 0, _HEAD):
        before = start[: opening.start()]
        try:
            document, rest = read_document(start, pieces, opening.start())
            has_more = any(re.search(r"[{\d]", piece) for piece in rest)
            if not (has_more or _MORE_DATA.search(before)):
                return (
                    printed_by(document) if is_notebook(document) else _document(document, column)
                )
        except json.JSONDecodeError as error:
            problem = None if before.strip() else error
    head = sample(text)
    if sum(_is_object(line) for _, line in head) >= max(len(head) / 2, 1):
        notes: list[str] = []
        return Records("JSON Lines", _lines(text, notes), notes=notes)
    if problem is None:
        return None
    state = "cut short or damaged" if problem.lineno >= text.ending.last_filled else "damaged"
    raise LogError(f"the JSON is {state} at {describe_error(problem)}")


def describe_error(error: json.JSONDecodeError) -> str:
    return f"line {error.lineno:,}, column {error.colno:,}: {error.msg}"


def _lines(lines: Text, notes: list[str]) -> Iterator[Record]:
    started = False
    for position, line in enumerate(lines, 1):
        # Other output may be mixed in, but a line that could hide a norm is not passed over.
        if not line.lstrip().startswith("{") and not (started and "norm" in line.lower()):
            continue
        started = True
        try:
            yield position, _fields(_object(line))
        except json.JSONDecodeError as error:
            closed = line.rstrip().endswith("}") and error.pos < len(line.strip())
            if position != lines.ending.last_filled or closed or error.msg == "Extra data":
                raise LogError(f"line {position:,} is not valid JSON: {error.msg}") from None
            notes.append(cut_short(line))


def _document(document: Any, column: str | None) -> Records:
    form = "JSON"
    rows: Iterable[Record] | None = None
    if isinstance(document, dict):
        lists = {k: v for k, v in document.items() if isinstance(v, list) and v}
        tables = [key for key, value in lists.items() if isinstance(value[0], dict)]
        named = [key for key in lists if _names.is_wanted(key, column)]
        if isinstance(history := document.get("log_history"), list):
            form = "Hugging Face trainer state"
            document = history
        elif stepped := _with_own_steps(document, column):
            rows = chain([(1, [(key, None) for key in document])], *map(_columns, stepped))
        elif len(tables) == 1 and not named:
            document = lists[tables[0]]
        elif named or (lists and not any(map(_names.fit, document))):
            # A list for each column, as in Keras's `History`.
            length = len(lists[named[0]]) if named else max(map(len, lists.values()))
            rows = _columns({k: v for k, v in lists.items() if len(v) == length or k in named})
        else:
            document = [document]
    return Records(form, rows or enumerate(map(_fields, document), 1), unit="entry")


def _with_own_steps(document: dict[str, Any], column: str | None) -> list[dict[str, Any]]:
    """Sacred gives each metric its steps: as `NAME_T` beside it, or as `steps` beside `values`."""
    found: list[dict[str, Any]] = []
    for key, value in document.items():
        values = value
        steps = document.get(f"{key}_T")
        if isinstance(value, dict):
            values = value.get("values")
            steps = value.get("steps")
        is_steps = column is None and key.endswith("_T") and key[:-2] in document
        if _names.is_wanted(key, column) and isinstance(values, list) and not is_steps:
            is_paired = isinstance(steps, list) and len(steps) == len(values)
            found.append({key: values, "step": steps} if is_paired else {key: values})
    return found if any("step" in columns for columns in found) else []


def _columns(columns: Mapping[str, Iterable[Any]]) -> Iterator[Record]:
    for position, values in enumerate(zip_longest(*columns.values()), 1):
        yield position, _fields(dict(zip(columns, values, strict=True)))


def _fields(entry: Any) -> list[tuple[str, object]]:
    if isinstance(entry, dict):
        return list(_flattened(entry, "", 1))
    if isinstance(entry, list) and len(entry) == 3:  # TensorBoard's download: time, step, value.
        entry = {"step": entry[1], UNNAMED: entry[2]}
        return _fields(entry)
    return _fields({UNNAMED: entry})


def _flattened(entry: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, object]]:
    if depth > MAX_DEPTH:
        raise LogError(TOO_DEEP)
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}/", depth + 1)
        elif isinstance(value, list):
            _check_depth(value, depth + 1)
            yield prefix + key, value[0] if len(value) == 1 else "[...]"
        else:
            yield prefix + key, value


def _check_depth(value: Iterable[Any], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise LogError(TOO_DEEP)
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict | list):
            _check_depth(item, depth + 1)
