"""The layout of a clipper's state in an optax state, and the one decoder of that layout.

`clipcore_jax` decodes live states with it, and the command decodes Orbax checkpoints. It needs no
JAX, since it only moves arrays about. Every name here is part of users' checkpoints.

A rule without parts has the fields `clip_counts`, `clip_readings`, `clip_history` and
`clip_shapes`. A rule with parts has those under `clip_own`, and its parts under `clip_parts`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import numpy as np

from clipcore._engine._layout import Shape
from clipcore._engine._state import MetricNames, State

GUARD_RECORD_FIELD = "guard_notes"
"""The field of a guard's state that holds its log, as JSON in a vector of bytes."""
FALL_BYTES = 4
"""The last bytes of that vector are not JSON. They hold the last step's predicted fall."""
NNX_VALUE_KEY = "value"
"""Flax NNX keeps each array inside a variable, under this key."""

_PADDING = -1
_MISSING_TENSOR = -2
# An optax state holds no names, so the numbers of its counters and gauges have to identify those
# that its rule has declared beyond the common ones.
_EXTRA_METRICS: dict[tuple[int, int], tuple[tuple[str, ...], tuple[str, ...]]] = {
    (4, 2): ((), ()),
    (4, 3): ((), ("limit",)),
    (5, 3): (("bounded_steps",), ("update_ratio",)),
    (5, 4): (("bounded_steps",), ("limit", "update_ratio")),
}


class OptaxArrays(NamedTuple):
    """One rule's arrays, as an optax state stores them.

    Attributes:
        history: Each key starts with a prefix that names the criterion and the scope.
        shape_table: If each tensor has a history, the result of `encode_shapes`.
        parts: The arrays of the rule's parts, by the parts' own names.
    """

    counters: Any
    gauges: Any
    history: Mapping[str, Any]
    shape_table: Any
    parts: Mapping[str, "OptaxArrays"]

    def to_state(self, history_prefix: str, parts: Mapping[str, State]) -> State:
        history = {key.removeprefix(history_prefix): array for key, array in self.history.items()}
        return State(self.counters, self.gauges, history, parts)

    def without_history(self) -> State:
        """Return a state from which only the metrics can be read."""
        parts = {name: part.without_history() for name, part in self.parts.items()}
        return State(self.counters, self.gauges, {}, parts)

    def infer_metric_names(self) -> MetricNames:
        counters, gauges = _EXTRA_METRICS[self.counters.shape[-1], self.gauges.shape[-1]]
        common = MetricNames()
        parts = {name: part.infer_metric_names() for name, part in self.parts.items()}
        return MetricNames(common.counts + counters, common.gauges + gauges, parts)


def is_state_as_dict(node: object) -> bool:
    """Return whether this is a clipper's state from a checkpoint restored without a target."""
    return isinstance(node, Mapping) and ("clip_counts" in node or "clip_own" in node)


def decode_state(node: Any) -> OptaxArrays:
    """Decode a clipper's state, which is made of named tuples or, in a checkpoint, of dicts."""
    fields = node if isinstance(node, Mapping) else node._asdict()
    if "clip_own" in fields:
        parts = {
            unquote(key.removeprefix("part_")): decode_state(part)
            for key, part in fields["clip_parts"].items()
        }
        return decode_state(fields["clip_own"])._replace(parts=parts)
    # A checkpoint of an NNX state lacks the fields that hold no array.
    history = fields.get("clip_history") or {}
    return OptaxArrays(
        _unwrap(fields["clip_counts"]),
        _unwrap(fields["clip_readings"]),
        {key: _unwrap(array) for key, array in history.items()},
        _unwrap(fields.get("clip_shapes")),
        {},
    )


def _unwrap(saved: Any) -> Any:
    return saved[NNX_VALUE_KEY] if isinstance(saved, Mapping) else saved


def encode_part_name(name: str) -> str:
    """Return a part's key. Checkpoints make paths of keys, and read one of digits as an index."""
    return "part_" + quote(name, safe="").replace(".", "%2E")


def encode_shapes(shapes: Sequence[Shape]) -> list[list[int]]:
    """Return a table with a row for each tensor: its shape, padded with negative numbers."""
    rows = [(_MISSING_TENSOR,) if shape is None else shape for shape in shapes]
    width = max(1, *map(len, rows))
    return [[*row, *[_PADDING] * (width - len(row))] for row in rows]


def decode_shapes(table: Any) -> tuple[Shape, ...]:
    return tuple(
        None if _MISSING_TENSOR in row else tuple(length for length in row if length >= 0)
        for row in np.asarray(table).tolist()
    )
