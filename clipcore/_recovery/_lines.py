"""A list of records is saved as lines of JSON.

torch.distributed.checkpoint would give each dict in a list keys of its own, and loads only the keys
that a new guard has already.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from clipcore._errors import StateError


def as_lines(records: Iterable[Mapping[str, Any]]) -> list[str]:
    return [json.dumps(record, separators=(",", ":")) for record in records]


def records_in(name: str, saved: Any) -> list[Any]:
    """It also takes the records themselves."""
    if not isinstance(saved, list):
        raise StateError(f"damaged state: {name!r} must be a list")
    try:
        return [json.loads(each) if isinstance(each, str) else each for each in saved]
    except ValueError:
        raise StateError(f"damaged state: {name!r} holds text that is not JSON") from None
