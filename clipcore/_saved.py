"""The saved form of a clipper's state: plain JSON data. docs/state.md describes it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from clipcore._criterion import parse_array, require_keys
from clipcore._errors import StateError
from clipcore._layout import Layout
from clipcore._rule import Rule
from clipcore._state import COUNTS, READINGS, State, encoded, initial_state, metrics

FORMAT = 1
_KEYS = {"format", "criterion", "scope", "norm_type", "names", "shapes", "metrics", "history"}


class Snapshot(NamedTuple):
    """State in NumPy, with the tensors that its groups belong to if it is per tensor."""

    state: State
    layout: Layout = Layout(())


def fresh(rule: Rule) -> Snapshot:
    return Snapshot(initial_state(rule, 0))


def _json_number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def identity(rule: Rule) -> dict[str, Any]:
    """What must be the same for a history to mean the same."""
    criterion = rule._name if rule._criterion is None else type(rule._criterion).__name__
    return {
        "criterion": criterion,
        "scope": rule._scope,
        "norm_type": _json_number(rule._norm_type),
    }


def dump(rule: Rule, snapshot: Snapshot) -> dict[str, Any]:
    state, layout = snapshot
    names = layout.saved_names() if rule._per_tensor else None
    shapes = [None if shape is None else list(shape) for shape in layout.shapes]
    found = metrics(np, state.counts, state.readings)
    return {
        "format": FORMAT,
        **identity(rule),
        "names": None if names is None else list(names),
        "shapes": shapes if rule._per_tensor else None,
        "metrics": {name: _json_number(value.item()) for name, value in found.items()},
        "history": {} if rule._criterion is None else rule._criterion._to_saved(state.history),
    }


def parse(rule: Rule, saved: object) -> Snapshot:
    """Check everything that can be checked without the tensors."""
    if not isinstance(saved, Mapping) or "format" not in saved:
        found = f"keys {list(saved)[:8]}" if isinstance(saved, Mapping) else type(saved).__name__
        raise StateError(f"not clipcore state: expected a dict with a 'format', got {found}")
    version = saved["format"]
    if type(version) is not int or version < 1:
        raise StateError(f"damaged state: 'format' must be a positive integer, got {version!r}")
    if version > FORMAT:
        raise StateError(
            f"the state has format {version}, newer than this clipcore's {FORMAT}: upgrade clipcore"
        )
    require_keys("the state", saved, _KEYS)
    for key, own in identity(rule).items():
        if saved[key] != own:
            raise StateError(f"the state has {key} {saved[key]!r}, but this rule has {own!r}")

    layout = _parse_layout(saved["shapes"], saved["names"]) if rule._per_tensor else Layout(())
    if rule._criterion is None:
        require_keys("history", saved["history"], set())
        history = {}
    else:
        groups = len(layout.shapes) if rule._per_tensor else 1
        history = rule._criterion._from_saved(saved["history"], groups)
    return Snapshot(State(*_parse_metrics(rule, saved["metrics"]), history), layout)


def _parse_metrics(rule: Rule, saved: Any) -> tuple[Any, Any]:
    names = READINGS if rule._has_limit else READINGS[:2]
    require_keys("metrics", saved, {*COUNTS, *names})

    def number(name: str, kind: str) -> Any:
        if kind == "f" and isinstance(saved[name], str) and saved[name] in ("inf", "nan"):
            return float(saved[name])
        value = parse_array(name, saved[name], (), kind)
        if value < 0:
            raise StateError(f"damaged state: {name!r} is negative")
        return value

    counts = np.array([number(name, "i") for name in COUNTS], np.int32)
    if counts.max() > counts[0]:
        raise StateError("damaged state: 'steps' is smaller than another counter")
    return counts, encoded(np, np.array([number(name, "f") for name in names]))


def _parse_layout(shapes: Any, names: Any) -> Layout:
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


def aligned(rule: Rule, snapshot: Snapshot, layout: Layout) -> State:
    """The snapshot's state, with per-tensor histories in the order of `layout`."""
    state, own = snapshot
    if not rule._per_tensor:
        return state
    if state.counts[0] == 0:
        return initial_state(rule, len(layout.shapes))
    names, own_names = layout.saved_names(), own.saved_names()
    if names is not None and own_names is not None:
        if set(names) != set(own_names):
            raise _other_tensors(
                f"it lacks {sorted(set(names) - set(own_names))[:5]} and has "
                f"{sorted(set(own_names) - set(names))[:5]} besides"
            )
        positions = {name: i for i, name in enumerate(own_names)}
        order = [positions[name] for name in names]
    elif len(own.shapes) != len(layout.shapes):
        raise _other_tensors(f"it has {len(own.shapes)} tensors, not {len(layout.shapes)}")
    else:
        order = list(range(len(own.shapes)))
    for position, source in enumerate(order):
        was, now = own.shapes[source], layout.shapes[position]
        if was is not None and now is not None and was != now:
            raise _other_tensors(f"{layout.describe(position)} has shape {was} in it, not {now}")
    return state._replace(history={key: array[order] for key, array in state.history.items()})


def _other_tensors(difference: str) -> StateError:
    return StateError(f"the per-tensor state belongs to another set of tensors: {difference}")
