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
_FIELDS = {"clip_counts", "clip_readings", "clip_history", "clip_shapes"}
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
    parts = [(*place, *part) for place in places for part in (_OWN, _BY_TENSOR)]
    wanted = {keys for keys in shapes for part in parts if keys[: len(part)] == part}
    arrays = read_arrays(folder, wanted)
    # flax NNX keeps each array inside a variable.
    is_nnx = any(keys[-1] == _NNX_VARIABLE for keys in wanted)
    arrays = {_unwrapped(keys, is_nnx): array for keys, array in arrays.items()}
    others = {_unwrapped(keys, is_nnx): shape for keys, shape in shapes.items()}
    return {"/".join(filter(None, place)): _saved(place, arrays, others) for place in places}


def _unwrapped(keys: Keys, is_nnx: bool) -> Keys:
    return keys[:-1] if is_nnx and keys[-1] == _NNX_VARIABLE else keys


def _saved(place: Keys, arrays: Mapping[Keys, Any], shapes: Mapping[Keys, Shape]) -> dict[str, Any]:
    """The rule inside is left out: the arrays do not say which it was."""
    try:
        own = _state_at((*place, *_OWN), _OWN_HISTORY, arrays)
        if len(own.counts.shape) != 1:
            raise LogError(
                "the monitor's state has an axis more, as under pmap or vmap: save one copy of it"
            )
        rows = arrays[*place, *_BY_TENSOR, "clip_shapes"].tolist()
        table = tuple(None if _MISSING in row else tuple(n for n in row if n >= 0) for row in rows)
        by_tensor = _state_at((*place, *_BY_TENSOR), _TENSOR_HISTORY, arrays)
        tensors = Layout(table, _names(table, shapes), stable_names=False)
        state = own._replace(parts={TENSORS: by_tensor._replace(tensors=tensors)})
        counts = (*MetricNames().counts, "bounded_steps")[: own.counts.shape[0]]
        saved = dumped(MetricNames(counts), cast_state(state))
    except (KeyError, IndexError) as error:
        raise LogError(f"damaged state: the monitor's arrays do not add up: {error}") from None
    return {**HEADER, "norm_type": None, **saved, "parts": {}}


def _state_at(start: Keys, prefix: str, arrays: Mapping[Keys, Any]) -> State:
    history = {
        keys[-1].removeprefix(prefix): array
        for keys, array in arrays.items()
        if keys[:-1] == (*start, "clip_history")
    }
    return State(arrays[*start, "clip_counts"], arrays[*start, "clip_readings"], history)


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
        root
        for root, leaves in trees.items()
        if [shapes[keys] for keys in leaves] == present and all(map(_FIELDS.isdisjoint, leaves))
    }
    found = [
        [keys[len(root) :] for keys in trees[root]] for root in fitting if root[:-1] not in fitting
    ]
    if not found:
        return None
    # The others have a name in front, such as that of the only field of an optimizer's state.
    shortest = min(found, key=lambda paths: len(paths[0]))
    for paths in found:
        if any(path[-len(end) :] != end for path, end in zip(paths, shortest, strict=True)):
            return None
    names = map(".".join, shortest)
    return tuple(str(i) if shape is None else next(names) for i, shape in enumerate(table))
