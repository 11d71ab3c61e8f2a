"""Lets the command read the monitors and the guards in an Orbax checkpoint, without its weights.

In such a checkpoint a monitor is only some arrays of an optax state. This module finds those, and
converts them to the JSON form that every other kind of checkpoint holds.
"""

import io
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from clipcore._engine._layout import Layout, Shape, slice_names
from clipcore._engine._optax_state import (
    FALL_BYTES,
    GUARD_RECORD_FIELD,
    NNX_VALUE_KEY,
    decode_shapes,
    decode_state,
)
from clipcore._engine._saved import dump_tensors
from clipcore._engine._state import cast_state
from clipcore._logs import LogError
from clipcore._logs._files import InputFile, open_input
from clipcore._logs._orbax import KeyPath, read_arrays, read_json_items, read_shapes
from clipcore._rules._monitor_state import HEADER, TENSORS, dump_record

# These are names in an optax state.
_STATE_FIELDS = {"clip_counts", "clip_readings", "clip_history", "clip_shapes", GUARD_RECORD_FIELD}
_STEP_HISTORY_PREFIX = "StepRecords_global_"
_TENSOR_HISTORY_PREFIX = "TensorRecords_tensor_"
_MONITOR_KEY = f"{_STEP_HISTORY_PREFIX}recorded"
_FAR_OVER_SUFFIX = "Moves_tensor_far_over"


def open_file_or_orbax(path: Path | None) -> AbstractContextManager[InputFile]:
    """Open a file as `open_input` does, or an Orbax checkpoint's folder as one JSON document."""
    if path is None or not path.is_dir():
        return open_input(path)
    document = json.dumps({**read_json_items(path), **_read_states(path)}).encode()
    return nullcontext(InputFile(io.BytesIO(document), len(document)))


def _read_states(folder: Path) -> dict[str, Any]:
    """Return the saved form of each monitor and each guard, by its path in the checkpoint."""
    shapes = read_shapes(folder)
    # A monitor's key is in `clip_own.clip_history`, and a guard's record is beside the monitor.
    roots = [path[: path.index(_MONITOR_KEY) - 2] for path in shapes if _MONITOR_KEY in path]
    prefixes = [*roots, *((*root[:-1], GUARD_RECORD_FIELD) for root in roots)]
    nearby = [path for path in shapes if any(_is_under(path, prefix) for prefix in prefixes)]
    arrays = read_arrays(folder, {path for path in nearby if _STATE_FIELDS.intersection(path)})
    if any(path[-1] == NNX_VALUE_KEY for path in arrays):
        arrays, shapes = _without_nnx_keys(arrays), _without_nnx_keys(shapes)
    states = {root: _convert_monitor(root, arrays, shapes) for root in roots}
    for path, array in arrays.items():
        if path[-1] == GUARD_RECORD_FIELD:
            states[path] = _convert_guard(array)
    return {"/".join(filter(None, path)): state for path, state in states.items()}


def _is_under(path: KeyPath, prefix: KeyPath) -> bool:
    return path[: len(prefix)] == prefix


def _without_nnx_keys(by_path: Mapping[KeyPath, Any]) -> dict[KeyPath, Any]:
    return {
        path[:-1] if path[-1] == NNX_VALUE_KEY else path: value for path, value in by_path.items()
    }


def _convert_guard(record: Any) -> Any:
    try:
        return json.loads(record.tobytes()[:-FALL_BYTES])["saved"]
    except (ValueError, TypeError, KeyError) as error:
        raise LogError(f"damaged state: {GUARD_RECORD_FIELD!r} cannot be read: {error}") from None


def _convert_monitor(
    root: KeyPath, arrays: Mapping[KeyPath, Any], shapes: Mapping[KeyPath, Shape]
) -> dict[str, Any]:
    """Return the saved form of the monitor at `root`.

    The arrays do not say which rule the monitor wraps. So of that rule, the result has only what a
    report needs: which tensors were far over their bound.
    """
    tree: dict[str, Any] = {}
    bounds = {}
    try:
        for path, array in arrays.items():
            if _is_under(path, root):
                node = tree
                for key in path[len(root) : -1]:
                    node = node.setdefault(key, {})
                node[path[-1]] = array
        monitor = decode_state(tree)
        if monitor.counters.ndim != 1:
            raise LogError(
                "the monitor's state has an axis more, as under pmap or vmap: save one copy of it"
            )
        per_tensor = monitor.parts[TENSORS]
        table = decode_shapes(per_tensor.shape_table)
        layout = Layout(table, _infer_names(table, shapes), stable_names=False)
        part = per_tensor.to_state(_TENSOR_HISTORY_PREFIX, {})._replace(tensors=layout)
        state = monitor.to_state(_STEP_HISTORY_PREFIX, {TENSORS: part})
        saved = dump_record(monitor._replace(parts={}).infer_metric_names(), cast_state(state))
        for path, array in arrays.items():
            if _is_under(path, root) and path[-1].endswith(_FAR_OVER_SUFFIX):
                tensors = dump_tensors(Layout(decode_shapes(arrays[*path[:-2], "clip_shapes"])))
                bounds["/".join(path)] = {**tensors, "history": {"far_over": array.tolist()}}
    except (KeyError, IndexError, TypeError) as error:
        raise LogError(f"damaged state: the monitor's arrays do not add up: {error}") from None
    return {**HEADER, "norm_type": None, **saved, "parts": bounds}


def _infer_names(table: Sequence[Shape], shapes: Mapping[KeyPath, Shape]) -> tuple[str, ...] | None:
    """Name the tensors in a table of shapes, or return None if that cannot be done.

    An optax state holds no names. But the weights and the moments are subtrees of the checkpoint
    with the same shapes, so their keys give the names, provided that all such subtrees agree.
    """
    subtrees: defaultdict[KeyPath, dict[KeyPath, Shape]] = defaultdict(dict)
    for path, shape in shapes.items():
        for depth in range(1, len(path)):
            subtrees[path[:depth]][path[depth:]] = shape
    present = [shape for shape in table if shape is not None]
    matches = {
        root: paths
        for root, leaves in subtrees.items()
        if all(map(_STATE_FIELDS.isdisjoint, [root, *leaves]))
        and (paths := _match_leaves(present, leaves))
    }
    outermost = [paths for root, paths in matches.items() if root[:-1] not in matches]
    if not outermost:
        return None
    # Longer paths have a key in front, such as that of the only field of an optimizer's state.
    shortest = min(outermost, key=lambda paths: len(paths[0]))
    for paths in outermost:
        if any(path[-len(end) :] != end for path, end in zip(paths, shortest, strict=True)):
            return None
    names = map(".".join, shortest)
    return tuple(str(i) if shape is None else next(names) for i, shape in enumerate(table))


def _match_leaves(table: list[tuple[int, ...]], leaves: Mapping[KeyPath, Shape]) -> list[KeyPath]:
    """Return a path for each row of the table, or no path at all if the leaves do not fit it.

    A leaf stands for one row of its own shape, or is a stack of several rows.
    """
    paths: list[KeyPath] = []
    for path, shape in leaves.items():
        rest = table[len(paths) :]
        if rest[:1] == [shape]:
            paths.append(path)
        elif shape and 0 < shape[0] <= len(rest) and set(rest[: shape[0]]) == {shape[1:]}:
            paths += [(*path[:-1], name) for name in slice_names(path[-1], shape[0])]
        else:
            return []
    return paths if len(paths) == len(table) else []
