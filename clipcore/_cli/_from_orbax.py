"""From an Orbax checkpoint, where a monitor is the arrays of an optax state, to its saved form."""

import io
import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from clipcore._engine._layout import Layout, Shape
from clipcore._engine._metrics import MetricNames
from clipcore._engine._saved import dump_tensors
from clipcore._engine._stacks import slice_names
from clipcore._engine._state import State, cast_state
from clipcore._logs import LogError
from clipcore._logs._orbax import Keys, array_shapes, json_items, read_arrays
from clipcore._logs._source import Source, opened
from clipcore._rules._monitor_state import HEADER, TENSORS, dumped

# These names are those of `clipcore_jax._state`, and part of the saved format.
_OWN = ("clip_own",)
_BY_TENSOR = ("clip_parts", f"part_{TENSORS}")
_OWN_HISTORY = "StepRecords_global_"
_TENSOR_HISTORY = "TensorRecords_tensor_"
_MARK = f"{_OWN_HISTORY}recorded"
_GUARD = "guard_notes"
_FIELDS = {"clip_counts", "clip_readings", "clip_history", "clip_shapes", _GUARD}
_FAR_OVER = "Moves_tensor_far_over"
_MISSING = -2
_NNX_VARIABLE = "value"


def opened_as_saved(path: Path | None) -> AbstractContextManager[Source]:
    """`opened`, but that a folder is an Orbax checkpoint, and reads as a JSON document."""
    if path is None or not path.is_dir():
        return opened(path)
    data = json.dumps({**json_items(path), **_monitors(path)}).encode()
    return nullcontext(Source(io.BytesIO(data), len(data)))


def _monitors(folder: Path) -> dict[str, Any]:
    shapes = array_shapes(folder)
    places = [keys[: keys.index(_MARK) - 2] for keys in shapes if _MARK in keys]
    starts = [*places, *((*place[:-1], _GUARD) for place in places)]
    wanted = {keys for keys in shapes for start in starts if keys[: len(start)] == start}
    arrays = read_arrays(folder, {keys for keys in wanted if not _FIELDS.isdisjoint(keys)})
    # flax NNX keeps each array inside a variable.
    is_nnx = any(keys[-1] == _NNX_VARIABLE for keys in arrays)
    arrays = {_unwrapped(keys, is_nnx): array for keys, array in arrays.items()}
    others = {_unwrapped(keys, is_nnx): shape for keys, shape in shapes.items()}
    found = {place: _saved(place, arrays, others) for place in places}
    found.update({keys: _guard_in(array) for keys, array in arrays.items() if keys[-1] == _GUARD})
    return {"/".join(filter(None, place)): state for place, state in found.items()}


def _guard_in(notes: Any) -> Any:
    try:
        return json.loads(notes.tobytes()[:-4])["saved"]  # The last four bytes hold a number.
    except (ValueError, TypeError, KeyError) as error:
        raise LogError(f"damaged state: {_GUARD!r} cannot be read: {error}") from None


def _unwrapped(keys: Keys, is_nnx: bool) -> Keys:
    return keys[:-1] if is_nnx and keys[-1] == _NNX_VARIABLE else keys


def _saved(place: Keys, arrays: Mapping[Keys, Any], shapes: Mapping[Keys, Shape]) -> dict[str, Any]:
    """Of the rule inside it has only what a report takes: the arrays do not say which it was."""
    try:
        own = _state_at((*place, *_OWN), _OWN_HISTORY, arrays)
        if len(own.counts.shape) != 1:
            raise LogError(
                "the monitor's state has an axis more, as under pmap or vmap: save one copy of it"
            )
        by_tensor = _state_at((*place, *_BY_TENSOR), _TENSOR_HISTORY, arrays)
        table = _table_at((*place, *_BY_TENSOR), arrays)
        tensors = Layout(table, _names(table, shapes), stable_names=False)
        state = own._replace(parts={TENSORS: by_tensor._replace(tensors=tensors)})
        saved = dumped(_metric_names(own), cast_state(state))
        bounds = {
            "/".join(keys): {
                **dump_tensors(Layout(_table_at(keys[:-2], arrays))),
                "history": {"far_over": array.tolist()},
            }
            for keys, array in arrays.items()
            if keys[: len(place)] == place and keys[-1].endswith(_FAR_OVER)
        }
    except (KeyError, IndexError) as error:
        raise LogError(f"damaged state: the monitor's arrays do not add up: {error}") from None
    return {**HEADER, "norm_type": None, **saved, "parts": bounds}


def _metric_names(own: State) -> MetricNames:
    """A bound on updates adds the last count and the last reading."""
    common = MetricNames()
    if own.counts.shape[0] == len(common.counts):
        return common
    limit = ("limit",) * (own.readings.shape[0] - len(common.readings) - 1)
    readings = (*common.readings, *limit, "update_ratio")
    return MetricNames((*common.counts, "bounded_steps"), readings)


def _table_at(start: Keys, arrays: Mapping[Keys, Any]) -> tuple[Shape, ...]:
    rows = arrays[*start, "clip_shapes"].tolist()
    return tuple(None if _MISSING in row else tuple(n for n in row if n >= 0) for row in rows)


def _state_at(start: Keys, prefix: str, arrays: Mapping[Keys, Any]) -> State:
    history = {
        keys[-1].removeprefix(prefix): array
        for keys, array in arrays.items()
        if keys[:-1] == (*start, "clip_history")
    }
    return State(arrays[*start, "clip_counts"], arrays[*start, "clip_readings"], history)


def _paths(table: list[tuple[int, ...]], leaves: Mapping[Keys, Shape]) -> list[Keys]:
    """One for each row of the table, if the leaves fit it, whole or as stacks of its rows."""
    paths: list[Keys] = []
    for keys, shape in leaves.items():
        rest = table[len(paths) :]
        if rest[:1] == [shape]:
            paths.append(keys)
        elif shape and 0 < shape[0] <= len(rest) and set(rest[: shape[0]]) == {shape[1:]}:
            paths += [(*keys[:-1], name) for name in slice_names(keys[-1], shape[0])]
        else:
            return []
    return paths if len(paths) == len(table) else []


def _names(table: tuple[Shape, ...], shapes: Mapping[Keys, Shape]) -> tuple[str, ...] | None:
    """An optax state holds no names, but the weights and the moments are trees of the same shapes.

    None if there is no such tree, or if two disagree.
    """
    trees: defaultdict[Keys, list[Keys]] = defaultdict(list)
    for keys in shapes:
        for depth in range(1, len(keys)):
            trees[keys[:depth]].append(keys)
    present = [shape for shape in table if shape is not None]
    fitting = {
        root: paths
        for root, leaves in trees.items()
        if all(map(_FIELDS.isdisjoint, leaves))
        and (paths := _paths(present, {keys[len(root) :]: shapes[keys] for keys in leaves}))
    }
    found = [paths for root, paths in fitting.items() if root[:-1] not in fitting]
    if not found:
        return None
    # The others have a name in front, such as that of the only field of an optimizer's state.
    shortest = min(found, key=lambda paths: len(paths[0]))
    for paths in found:
        if any(path[-len(end) :] != end for path, end in zip(paths, shortest, strict=True)):
            return None
    names = map(".".join, shortest)
    return tuple(str(i) if shape is None else next(names) for i, shape in enumerate(table))
