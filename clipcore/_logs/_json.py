"""Reads JSON Lines and JSON documents, such as Hugging Face's `trainer_state.json` or a notebook.

Nested objects are flattened, so `{"train": {"grad_norm": 1}}` has the field `train/grad_norm`.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest
from typing import Any

from clipcore._logs._column import Fields, Record, Records, describe_cut_line
from clipcore._logs._files import LogError, decode, last_filled_line, split_lines
from clipcore._logs._names import UNNAMED, is_norm
from clipcore._logs._tables import first_lines

MAX_DEPTH = 50

_TOO_DEEP = f"the JSON is nested more than {MAX_DEPTH} levels deep, which no log is"
_DECODER = json.JSONDecoder(parse_int=float)  # `int` refuses very long numbers.
_OPENING = re.compile(r"""^[ \t]*+(?:\{\s*+["}]|\[\s*+(?:[\[\]{"]|[-\d.e+]++\s*+,))""", re.M)


def parse_json(text: str, start: int = 0) -> tuple[Any, str]:
    """Return the JSON value at `start` or after the spaces there, and the text that follows it."""
    try:
        value, end = _DECODER.raw_decode(text, len(text) - len(text[start:].lstrip()))
    except RecursionError:
        raise LogError(_TOO_DEEP) from None
    return value, text[end:]


def describe_json_error(error: json.JSONDecodeError) -> str:
    return f"line {error.lineno:,}, column {error.colno:,}: {error.msg}"


def read_json(text: str, column: str | None) -> Records | str | None:
    """Return the records, the text that a notebook has printed, or None if this is not JSON."""
    damage = None
    # A document may stand between a title and a closing line. But if there is more data around
    # it, the log has only printed its settings as JSON.
    if opening := _OPENING.search(text, 0, 4096):
        before = text[: opening.start()]
        try:
            document, after = parse_json(text, opening.start())
            if not (re.search(r"\{|norm\W*+\d", before, re.I) or re.search(r"[{\d]", after)):
                if isinstance(document, dict) and "nbformat" in document and "cells" in document:
                    return _read_notebook(document)
                return _read_document(document, column)
        except json.JSONDecodeError as error:
            damage = None if before.strip() else error

    lines = split_lines(text)
    head = first_lines(lines)
    if sum(_is_object(line) for _, line in head) >= max(len(head) / 2, 1):
        notes: list[str] = []
        return Records("JSON Lines", _read_lines(lines, notes), lines=lines, notes=notes)
    if damage is None:
        return None
    state = "cut short or damaged" if damage.lineno >= last_filled_line(lines) else "damaged"
    raise LogError(f"the JSON is {state} at {describe_json_error(damage)}")


def _parse_line(line: str) -> Any:
    """Parse one of JSON Lines. A comma or a bracket may follow, as in the lines of a JSON list."""
    value, rest = parse_json(line)
    if rest.strip(" \t,]"):
        raise json.JSONDecodeError("Extra data", line, len(line) - len(rest))
    return value


def _is_object(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and isinstance(_parse_line(line), dict)
    except json.JSONDecodeError:
        return False


def _read_lines(lines: list[str], notes: list[str]) -> Iterator[Record]:
    has_started = False
    for number, line in enumerate(lines, 1):
        # Other output may be mixed in, but a line that could hide a norm is never skipped.
        if not line.lstrip().startswith("{") and not (has_started and "norm" in line.lower()):
            continue
        has_started = True
        try:
            yield number, _to_fields(_parse_line(line))
        except json.JSONDecodeError as error:
            is_closed = line.rstrip().endswith("}") and error.pos < len(line.strip())
            if number != last_filled_line(lines) or is_closed or error.msg == "Extra data":
                raise LogError(f"line {number:,} is not valid JSON: {error.msg}") from None
            notes.append(describe_cut_line(line))


def _read_notebook(notebook: dict[str, Any]) -> str:
    """Return what the cells printed. A setting in their source could pass for a norm."""
    printed = []
    try:
        for cell in notebook["cells"]:
            # A line can be split between two outputs of one cell.
            text = "".join("".join(output.get("text", "")) for output in cell.get("outputs", ()))
            if text:
                printed.append(text.removesuffix("\n") + "\n")
    except (AttributeError, TypeError):
        raise LogError("the notebook is damaged: its cells are not as Jupyter saves them") from None
    if not any(map(str.strip, printed)):
        raise LogError("the notebook was saved without output; run it, and save it again")
    return decode("".join(printed).encode(errors="replace"))


def _read_document(document: Any, column: str | None) -> Records:
    if not isinstance(document, dict):
        return Records("JSON", _read_list(document), "entry")
    if isinstance(history := document.get("log_history"), list):
        return Records("Hugging Face trainer state", _read_list(history), "entry")

    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    tables = [value for value in lists.values() if isinstance(value[0], dict)]
    norms = [key for key in lists if is_norm(key, column)]
    rows: Iterable[Record]
    if metrics := _find_sacred_metrics(document, column):
        # The first record has no values. It only lets messages and notes list every name.
        rows = chain([(1, dict.fromkeys(document).items())], *map(_read_columns, metrics))
    elif len(tables) == 1 and not norms:
        rows = _read_list(tables[0])
    elif norms or (lists and not any(map(is_norm, document))):
        # The document has a list for each column, as Keras's `History` does.
        length = len(lists[norms[0]]) if norms else max(map(len, lists.values()))
        rows = _read_columns({k: v for k, v in lists.items() if len(v) == length or k in norms})
    else:
        rows = _read_list([document])
    return Records("JSON", rows, "entry")


def _find_sacred_metrics(document: dict[str, Any], column: str | None) -> list[dict[str, Any]]:
    """Return the columns of each norm, if some have steps in one of the layouts of Sacred.

    Sacred writes a metric's steps as `NAME_T` beside `NAME`, or as `steps` beside `values`.
    """
    metrics: list[dict[str, Any]] = []
    for key, value in document.items():
        values, steps = value, document.get(f"{key}_T")
        if isinstance(value, dict):
            values, steps = value.get("values"), value.get("steps")
        holds_steps = column is None and key.endswith("_T") and key[:-2] in document
        if is_norm(key, column) and isinstance(values, list) and not holds_steps:
            has_steps = isinstance(steps, list) and len(steps) == len(values)
            metrics.append({key: values, "step": steps} if has_steps else {key: values})
    return metrics if any("step" in columns for columns in metrics) else []


def _read_list(entries: Iterable[Any]) -> Iterator[Record]:
    return enumerate(map(_to_fields, entries), 1)


def _read_columns(columns: dict[str, Any]) -> Iterator[Record]:
    rows = zip_longest(*columns.values())
    return _read_list(dict(zip(columns, row, strict=True)) for row in rows)


def _to_fields(entry: Any) -> Fields:
    if isinstance(entry, list) and len(entry) == 3:  # TensorBoard downloads [time, step, value].
        entry = {"step": entry[1], UNNAMED: entry[2]}
    return _flatten(entry if isinstance(entry, dict) else {UNNAMED: entry}, "", 1)


def _flatten(entry: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, object]]:
    if depth > MAX_DEPTH:
        raise LogError(_TOO_DEEP)
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}/", depth + 1)
        elif isinstance(value, list):
            _check_depth(value, depth + 1)
            yield prefix + key, value[0] if len(value) == 1 else "[...]"
        else:
            yield prefix + key, value


def _check_depth(value: Iterable[Any], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise LogError(_TOO_DEEP)
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict | list):
            _check_depth(item, depth + 1)
