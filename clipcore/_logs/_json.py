"""JSON documents, Hugging Face's `trainer_state.json` among them, and JSON Lines."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from clipcore._logs._names import fit
from clipcore._logs._records import UNNAMED, LogError, Record, Records, cut_short
from clipcore._logs._table import sample

MAX_DEPTH = 50

_TOO_DEEP = f"the JSON is nested more than {MAX_DEPTH} levels deep, which no log is"
_OPENING = re.compile(r"""^[ \t]*+(?:\{\s*+["}]|\[\s*+(?:[\[\]{"]|[-\d.e+]++\s*+,))""", re.M)
_MORE_DATA = re.compile(r"\{|norm\W*+\d", re.I)
_DECODER = json.JSONDecoder(parse_int=float)  # `int` refuses very long numbers.


def _parse(text: str, start: int = 0) -> tuple[Any, str]:
    """The value that follows `start`, and the text after it."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        return value, text[end:]
    except RecursionError:
        raise LogError(_TOO_DEEP) from None


def _object(line: str) -> Any:
    value, rest = _parse(line.lstrip())
    if rest.strip(" \t,]"):
        raise json.JSONDecodeError("Extra data", line, len(line) - len(rest))
    return value


def _is_object(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and isinstance(_object(line), dict)
    except json.JSONDecodeError:
        return False


def read_json(text: str, lines: Sequence[str]) -> Records | None:
    """None if the text is neither JSON nor JSON Lines."""
    problem = None
    # A document may stand between a title and a closing line, but a log with norms of its own
    # has only printed its settings.
    if opening := _OPENING.search(text, 0, 4096):
        before = text[: opening.start()]
        try:
            document, after = _parse(text, text.index(opening[0].lstrip()[0], opening.start()))
            if not _MORE_DATA.search(before + after) and not re.search(r"\d", after):
                return _document(document)
        except json.JSONDecodeError as error:
            problem = None if before.strip() else error
    head = sample(lines)
    if sum(_is_object(line) for _, line in head) >= max(len(head) / 2, 1):
        notes: list[str] = []
        return Records("JSON Lines", _lines(lines, notes), notes=notes)
    if problem is None:
        return None
    cut = problem.lineno >= text.rstrip().count("\n") + 1
    raise LogError(
        f"the JSON is {'cut short or damaged' if cut else 'damaged'} at line {problem.lineno:,}, "
        f"column {problem.colno:,}: {problem.msg}"
    )


def _lines(lines: Sequence[str], notes: list[str]) -> Iterator[Record]:
    last = next(i for i in range(len(lines), 0, -1) if lines[i - 1].strip())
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
            if position != last or closed or error.msg == "Extra data":
                raise LogError(f"line {position:,} is not valid JSON: {error.msg}") from None
            notes.append(cut_short(line))


def _document(document: Any) -> Records:
    form, entries = "JSON", document
    if isinstance(document, dict):
        lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
        tables = [key for key, value in lists.items() if isinstance(value[0], dict)]
        named = [key for key in lists if fit(key)]
        if isinstance(history := document.get("log_history"), list):
            form, entries = "Hugging Face trainer state", history
        elif len(tables) == 1 and not named:
            entries = lists[tables[0]]
        elif named or (lists and not any(map(fit, document))):
            # A list for each column, as in Keras's `History`.
            length = len(lists[named[0]]) if named else max(map(len, lists.values()))
            columns = {k: v for k, v in lists.items() if len(v) == length or k in named}
            longest = max(map(len, columns.values()))
            entries = ({k: v[i] for k, v in columns.items() if i < len(v)} for i in range(longest))
        else:
            entries = [document]
    return Records(form, enumerate(map(_fields, entries), 1), unit="entry")


def _fields(entry: Any) -> list[tuple[str, object]]:
    if isinstance(entry, dict):
        return list(_flattened(entry, "", 1))
    if isinstance(entry, list) and len(entry) == 3:  # TensorBoard's download: time, step, value.
        entry = {"step": entry[1], UNNAMED: entry[2]}
        return _fields(entry)
    return _fields({UNNAMED: entry})


def _flattened(entry: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, object]]:
    if depth > MAX_DEPTH:
        raise LogError(_TOO_DEEP)
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}/", depth + 1)
        elif isinstance(value, list):
            _check_depth(value, depth + 1)
            yield prefix + key, value[0] if len(value) == 1 else "[...]"
        else:
            yield prefix + key, value


def _check_depth(value: dict[str, Any] | list[Any], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise LogError(_TOO_DEEP)
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict | list):
            _check_depth(item, depth + 1)
