"""Finding the dicts of one kind, wherever a JSON document or a checkpoint holds them."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from clipcore._logs._checkpoints import is_checkpoint, read_checkpoint
from clipcore._logs._json import MAX_DEPTH, describe_error, read_document
from clipcore._logs._pickles import Stub
from clipcore._logs._records import LogError
from clipcore._logs._source import Source, check_size
from clipcore._logs._text import Text

_CONTAINERS = (dict, list, tuple, set, frozenset)
_OVERLAP = 256
_NOT_SEARCHED = "log_history"
"""It can have millions of entries, and Hugging Face keeps no state there."""
_UNKNOWN = "this is neither JSON nor a file from torch.save or Keras"


class NotJson(LogError):
    """The file is no checkpoint, nor one whole JSON document."""


class Found(NamedTuple):
    place: str
    """The keys that lead to it."""
    data: dict[str, Any]


def mentions(source: Source, key: str, value: str) -> bool:
    """Whether `find_dicts` can find anything. It takes a fraction of the time of parsing."""
    if is_checkpoint(source):
        return True
    try:
        check_size(source.size)
        pieces = Text(source).pieces()
    except LogError:
        return False
    pair = re.compile(rf'"{re.escape(key)}"\s*:\s*"{re.escape(value)}"')
    text = ""
    return any(pair.search(text := text[-_OVERLAP:] + piece) for piece in pieces)


def find_dicts(source: Source, key: str, *values: str) -> list[Found]:
    """The outermost with one of `values` under `key`, as plain data, in the order of the file."""
    document = read_checkpoint(source) if is_checkpoint(source) else _json_document(source)
    found = []
    seen: set[int] = set()
    # Without recursion, since a pickle can be nested to any depth.
    names = [""]
    levels = [iter([("", document)])]
    while levels:
        if (child := next(levels[-1], None)) is None:
            del names[-1], levels[-1]
            continue
        names[-1], node = child
        if not isinstance(node, _CONTAINERS) or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, dict) and node.get(key) in values:
            found.append(Found("/".join(filter(None, names)), _plain(node, {}, 1)))
        else:
            names.append("")
            levels.append(_children(node))
    return found


def _json_document(source: Source) -> Any:
    check_size(source.size)
    try:
        text = Text(source)
    except LogError:
        raise NotJson(_UNKNOWN) from None
    start = next(filter(None, map(str.lstrip, text.pieces())), "")
    if not start.startswith(("{", "[")):
        raise NotJson(_UNKNOWN if start else "the file is empty")
    pieces = text.pieces()
    try:
        document, rest = read_document(next(pieces), pieces, 0)
    except json.JSONDecodeError as error:
        raise NotJson(f"the JSON is cut short or damaged at {describe_error(error)}") from None
    if any(map(str.strip, rest)):
        raise NotJson("more text follows the first JSON document")
    return document


def _children(node: Any) -> Iterator[tuple[str, Any]]:
    for name, child in node.items() if isinstance(node, dict) else enumerate(node):
        if name != _NOT_SEARCHED and isinstance(child, _CONTAINERS):
            yield str(name) if isinstance(name, str | int | float) else "#", child
    if isinstance(node, Stub):
        yield from (("", part) for part in node.parts)


def _plain(node: Any, seen: dict[int, object], depth: int) -> Any:
    if isinstance(node, float) and node.is_integer() and abs(node) < 2**53:
        return int(node)  # Every number in JSON is read as a float.
    if not isinstance(node, _CONTAINERS):
        return node
    # A short pickle can repeat a list within itself until it fills any memory.
    if depth > MAX_DEPTH or (id(node) in seen and len(node)):
        raise LogError("damaged state: it is nested too deeply, or repeats its own parts")
    seen[id(node)] = node
    if isinstance(node, dict):
        return {key: _plain(value, seen, depth + 1) for key, value in node.items()}
    return [_plain(item, seen, depth + 1) for item in node]
