"""Saved state: writing and checking its JSON form, and matching its rows to the present tensors.

docs/state.md lists the top-level keys. `history` has a list for each of these keys, with an entry
for each group:

- `Percentile`, `SpikeWindow`: `seen`, and the window's `norms`, oldest first, or its `losses`.
- `EMA`, `adagc`: `seen`, `mean`. `ZStat` adds `std`.
- `LogZStat`: `seen`, `log_mean`, `log_std`. `UpperLogZStat` adds `lows_in_a_row`, `recent_highs`
  and `log_high`.
- `clip_update`: `was_zero`, `far_over`. If adaptive, also `slack`, `cut_to`, `norm_before` and
  `outward_pull`.
- A user's criterion: the arrays of its `init`.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from clipcore._criteria._criterion import parse_array, require_keys
from clipcore._engine._layout import Layout, Shape
from clipcore._engine._state import MetricNames, State, encode_gauges, state_metrics
from clipcore._errors import StateError
from clipcore._numerics import NUMPY
from clipcore._ops._numpy import NUMPY_ARRAYS
from clipcore._types import Array

NEWEST_FORMAT = 4


def json_number(value: float) -> float | str:
    """Return NaN and inf as text, since JSON has no such numbers."""
    return value if math.isfinite(value) else str(value)


def is_monitor_state(saved: object) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(saved, Mapping) and saved.get("rule") == "monitor"


def unwrap_monitor_state(saved: object) -> object:
    """Return the saved state of the rule inside, if `saved` is a monitor's, and else `saved`."""
    if not is_monitor_state(saved):
        return saved
    require_keys("parts", saved.get("parts"), {"rule"})
    return saved["parts"]["rule"]


def check_format(saved: object) -> Mapping[str, Any]:
    """Return `saved`, or raise `StateError` if it is not state in a format of this release."""
    if not isinstance(saved, Mapping) or "format" not in saved:
        got = f"keys {list(saved)[:8]}" if isinstance(saved, Mapping) else type(saved).__name__
        raise StateError(f"not clipcore state: expected a dict with a 'format', got {got}")
    version = saved["format"]
    if type(version) is not int or version < 1:
        raise StateError(f"damaged state: 'format' must be a positive integer, got {version!r}")
    if version > NEWEST_FORMAT:
        raise StateError(
            f"the state has format {version}, newer than this clipcore's {NEWEST_FORMAT}: "
            "upgrade clipcore"
        )
    return saved


def check_header(data: object, header: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `data`, or raise `StateError` if it is not the kind of state that `header` names."""
    saved = check_format(data)
    version = saved["format"]
    if "guard" in saved:
        raise StateError("the state is that of a guard, whose clipper's is under 'clipper'")
    if version != header["format"]:
        theirs, ours = (keys.get("rule", keys.get("criterion")) for keys in (saved, header))
        hint = "; each part's own state is under 'parts'" if saved.get("parts") else ""
        raise StateError(
            f"the state is that of {theirs!r} (format {version}), but this rule's is that of "
            f"{ours!r} (format {header['format']}){hint}"
        )
    body = ["names", "shapes", "metrics", "history", *(["parts"] if version > 1 else [])]
    require_keys("the state", saved, {*header, *body})
    for key, expected in header.items():
        if saved[key] != expected:
            raise StateError(f"the state has {key} {saved[key]!r}, but this rule has {expected!r}")
    return saved


def dump_metrics(names: MetricNames, state: State) -> dict[str, float | str]:
    """Return the rule's metrics, without those of its parts, as JSON data."""
    metrics = state_metrics(NUMPY, names, State(state.counts, state.gauges, {}))
    return {name: json_number(value.item()) for name, value in metrics.items()}


def parse_metrics(saved: Any, names: MetricNames) -> tuple[Array, Array]:
    """Return the counters and the gauges from the result of `dump_metrics`."""
    require_keys("metrics", saved, {*names.counts, *names.gauges})

    def parse(name: str, kind: str) -> float:
        if kind == "f" and isinstance(saved[name], str) and saved[name] in ("inf", "nan"):
            return float(saved[name])
        value: float = parse_array(name, saved[name], (), kind).item()
        if value < 0:
            raise StateError(f"damaged state: {name!r} is negative")
        return value

    counts = np.array([parse(name, "i") for name in names.counts], np.int32)
    if counts.max() > parse("steps", "i"):
        raise StateError("damaged state: 'steps' is smaller than another counter")
    gauges = np.array([parse(name, "f") for name in names.gauges])
    return counts, encode_gauges(NUMPY_ARRAYS, gauges)


def dump_tensors(tensors: Layout | None) -> dict[str, Any]:
    if tensors is None:
        return {"names": None, "shapes": None}
    names = tensors.saved_names()
    shapes = [None if shape is None else list(shape) for shape in tensors.shapes]
    return {"names": None if names is None else list(names), "shapes": shapes}


def parse_tensors(saved: Mapping[str, Any]) -> Layout:
    shapes = saved["shapes"]
    names = saved["names"]
    if not isinstance(shapes, list) or not all(isinstance(s, list | None) for s in shapes):
        raise StateError("damaged state: 'shapes' must be a list with a shape for each tensor")
    parsed = tuple(
        None if s is None else tuple(parse_array("shapes", s, (len(s),), "i").tolist())
        for s in shapes
    )
    if names is None:
        return Layout(parsed)
    if not (
        isinstance(names, list)
        and all(isinstance(name, str) for name in names)
        and len(names) == len(set(names)) == len(shapes)
    ):
        raise StateError("damaged state: 'names' must be a distinct name for each shape")
    return Layout(parsed, tuple(names))


def match_rows(old: Layout, new: Layout) -> list[int | None]:
    """Return each new tensor's row in a history of the old ones, or None if it has no row.

    Tensors are matched by name, or else by identity, or else by position. If none matches, and the
    shapes rule out a match by position, this raises `StateError`.
    """
    old_keys, new_keys = _comparable_keys(old, new)
    row_of = {key: row for row, key in enumerate(old_keys)}
    rows = [
        row_of[key] if key in row_of and _shapes_fit(old.shapes[row_of[key]], shape) else None
        for key, shape in zip(new_keys, new.shapes, strict=False)
    ]
    if any(row is not None for row in rows):
        return rows
    has_names = old.saved_names() is not None and new.saved_names() is not None
    if has_names and set(new_keys) != set(old_keys):
        added = sorted(map(str, set(new_keys) - set(old_keys)))
        removed = sorted(map(str, set(old_keys) - set(new_keys)))
        raise _mismatch(f"it lacks {added[:5]} and has {removed[:5]} besides")
    if len(old.shapes) != len(new.shapes):
        raise _mismatch(f"it has {len(old.shapes)} tensors, not {len(new.shapes)}")
    order = [row_of[key] for key in new_keys] if has_names else range(len(new.shapes))
    for position, row in enumerate(order):
        saved, shape = old.shapes[row], new.shapes[position]
        if not _shapes_fit(saved, shape):
            raise _mismatch(f"{new.describe(position)} has shape {saved} in it, not {shape}")
    return list(order)


def add_absent_rows(state: State, earlier: State | None) -> State:
    """Return `state` plus the rows that `earlier` has for tensors that have since left the run."""
    if earlier is None or earlier.parts.keys() != state.parts.keys():
        return state
    parts = {name: add_absent_rows(part, earlier.parts[name]) for name, part in state.parts.items()}
    state = state._replace(parts=parts)
    old, new = earlier.tensors, state.tensors
    if old is None or new is None:
        return state
    old_keys, new_keys = _comparable_keys(old, new)
    present = set(new_keys)
    absent = [row for row, key in enumerate(old_keys) if key not in present]
    if len(absent) in (0, len(old_keys)):  # With none in common, they were matched by position.
        return state

    def extend(field: str) -> Any:
        new_items, old_items = getattr(new, field), getattr(old, field)
        return new_items and old_items and (*new_items, *(old_items[row] for row in absent))

    tensors = new._replace(**{field: extend(field) for field in ("shapes", "names", "identities")})
    history = {
        key: np.concatenate([np.asarray(array), np.asarray(earlier.history[key])[absent]])
        for key, array in state.history.items()
    }
    return state._replace(history=dict(history), tensors=tensors)


def _comparable_keys(old: Layout, new: Layout) -> tuple[Sequence[Hashable], Sequence[Hashable]]:
    """Return both layouts' names, or else their identities, or else no keys."""
    for a, b in [(old.saved_names(), new.saved_names()), (old.identities, new.identities)]:
        if a is not None and b is not None:
            return a, b
    return (), ()


def _shapes_fit(old: Shape, new: Shape) -> bool:
    return old is None or new is None or old == new


def _mismatch(difference: str) -> StateError:
    return StateError(
        f"the per-tensor state belongs to another set of tensors: {difference}"
        ". To start afresh, call reset(), or load nothing"
    )
