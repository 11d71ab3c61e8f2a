"""The pieces of the saved form, which is plain JSON data. docs/state.md has its keys.

`history` has a list for each of these keys, with an entry for each group:

- `Percentile`, `SpikeWindow`: `seen`, and the window's `norms`, oldest first, or its `losses`.
- `EMA`, `adagc`: `seen`, `mean`. `ZStat` adds `std`.
- `LogZStat`: `seen`, `log_mean`, `log_std`. `UpperLogZStat` adds `lows_in_a_row`, `recent_highs`
  and `log_high`.
- `clip_update`: `was_zero`, `far_over`. If adaptive, also `slack`, `cut_to`, `norm_before` and
  `outward_pull`.
- A user's criterion: the arrays of its `init`.
"""

import math
from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np

from clipcore._criteria._criterion import parse_array, require_keys
from clipcore._engine._layout import Layout
from clipcore._engine._metrics import MetricNames, encoded, metrics
from clipcore._engine._state import State
from clipcore._errors import StateError
from clipcore._numerics import NUMPY
from clipcore._ops._numpy import NUMPY_ARRAYS
from clipcore._types import Array

NEWEST_FORMAT = 4


def json_number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def is_a_monitors(saved: object) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(saved, Mapping) and saved.get("rule") == "monitor"


def without_monitor(saved: object) -> object:
    """The state of the rule inside, if `saved` is a monitor's."""
    if not is_a_monitors(saved):
        return saved
    require_keys("parts", saved.get("parts"), {"rule"})
    return saved["parts"]["rule"]


def checked_version(saved: object) -> Mapping[str, Any]:
    """`saved`, if it is state in a format that this release knows."""
    if not isinstance(saved, Mapping) or "format" not in saved:
        found = f"keys {list(saved)[:8]}" if isinstance(saved, Mapping) else type(saved).__name__
        raise StateError(f"not clipcore state: expected a dict with a 'format', got {found}")
    version = saved["format"]
    if type(version) is not int or version < 1:
        raise StateError(f"damaged state: 'format' must be a positive integer, got {version!r}")
    if version > NEWEST_FORMAT:
        raise StateError(
            f"the state has format {version}, newer than this clipcore's {NEWEST_FORMAT}: "
            "upgrade clipcore"
        )
    return saved


def checked_header(given: object, header: Mapping[str, Any]) -> Mapping[str, Any]:
    """`given`, if it is state of the kind that `header` describes."""
    saved = checked_version(given)
    version = saved["format"]
    if "guard" in saved:
        raise StateError("the state is that of a guard, whose clipper's is under 'clipper'")
    if version != header["format"]:
        theirs, ours = (each.get("rule", each.get("criterion")) for each in (saved, header))
        hint = "; each part's own state is under 'parts'" if saved.get("parts") else ""
        raise StateError(
            f"the state is that of {theirs!r} (format {version}), but this rule's is that of "
            f"{ours!r} (format {header['format']}){hint}"
        )
    body = ["names", "shapes", "metrics", "history", *(["parts"] if version > 1 else [])]
    require_keys("the state", saved, {*header, *body})
    for key, own in header.items():
        if saved[key] != own:
            raise StateError(f"the state has {key} {saved[key]!r}, but this rule has {own!r}")
    return saved


def dump_metrics(names: MetricNames, state: State) -> dict[str, float | str]:
    found = metrics(NUMPY, names, State(state.counts, state.readings, {}))
    return {name: json_number(value.item()) for name, value in found.items()}


def parse_metrics(saved: Any, names: MetricNames) -> tuple[Array, Array]:
    """The counts and the readings."""
    require_keys("metrics", saved, {*names.counts, *names.readings})

    def number(name: str, kind: str) -> float:
        if kind == "f" and isinstance(saved[name], str) and saved[name] in ("inf", "nan"):
            return float(saved[name])
        value: float = parse_array(name, saved[name], (), kind).item()
        if value < 0:
            raise StateError(f"damaged state: {name!r} is negative")
        return value

    counts = np.array([number(name, "i") for name in names.counts], np.int32)
    if counts.max() > number("steps", "i"):
        raise StateError("damaged state: 'steps' is smaller than another counter")
    return counts, encoded(NUMPY_ARRAYS, np.array([number(name, "f") for name in names.readings]))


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
