"""The arrays that a `monitor` keeps, and their saved form.

The saved `history` has the last steps' `norms` and `limits`, the `level` (an `UpperLogZStat`), each
tensor's `labels` and `usual` norm, and `events`, with a list for each field of `Events`. Events are
saved oldest first and without empty slots, so a state loads under any `keep` and `window`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clipcore._criteria._criterion import HostHistory, Memory, parse_array, require_keys
from clipcore._criteria._moving import UpperLogZStat
from clipcore._engine import _saved
from clipcore._engine._diagnostics import ACTIONS, Events, Recording
from clipcore._engine._state import INF_CODE, NAN_CODE, MetricNames, State, decode_gauges
from clipcore._errors import StateError
from clipcore._numerics import NUMPY
from clipcore._types import History, Namespace

HEADER = {"format": 2, "rule": "monitor", "criterion": None, "scope": "global"}
TENSORS = "tensors"
"""The name of the monitor's part that has a row for each tensor."""

LEVEL = UpperLogZStat(0.95, 2.5, drops_young_level=True)
"""This criterion's mean is the usual norm. It follows lasting changes, but not spikes or zeros."""
LEVEL_KEYS = tuple(LEVEL._init_on_host(1))

_INT_FIELDS = ("step", "number", "action")
_FLOAT_FIELDS = ("norm", "usual", "limit", "priority")
_ENCODED_FIELDS = ("norm", "limit", "tensor_norms")
"""The fields of `Events` that may be NaN or inf, and so are encoded like gauges."""
_CODES = {"nan": NAN_CODE, "inf": INF_CODE}


@dataclass(frozen=True)
class StepRecords(Memory):
    """A monitor's history, which has one row.

    - `level_*` is the history of `LEVEL`.
    - `norms` and `limits` are those of the last `window` steps, of which `recorded` were written.
    - `event_*` has `keep` slots for a field of `Events`. An empty slot has the number 0.
    """

    keep: int
    window: int

    def init(self, xp: Namespace, groups: int) -> History:
        slots = (groups, self.keep)
        return {
            **{f"level_{key}": array for key, array in LEVEL.init(xp, groups).items()},
            "recorded": xp.zeros(groups, dtype=xp.int32),
            **{key: xp.zeros((groups, self.window)) for key in ("norms", "limits")},
            **{f"event_{key}": xp.zeros(slots, dtype=xp.int32) for key in _INT_FIELDS},
            **{f"event_{key}": xp.zeros(slots) for key in _FLOAT_FIELDS},
        }


@dataclass(frozen=True)
class TensorRecords(Memory):
    """Each tensor's `usual` norm, and its norm and usual norm in each slot of `StepRecords`."""

    keep: int

    def init(self, xp: Namespace, groups: int) -> History:
        events = {f"event_{key}": xp.zeros((groups, self.keep)) for key in ("norms", "usual")}
        return {"usual": xp.zeros(groups), **events}


def count_newest(keep: int) -> int:
    """Return how many of the `keep` events are kept for being the newest, and not the worst."""
    return max(keep // 2, 1)


def read_recording(state: State) -> Recording:
    """Return what is recorded in a monitor's NumPy state."""
    history = {key: np.asarray(array)[0] for key, array in state.history.items()}
    part = state.parts[TENSORS]
    assert part.tensors is not None
    numbers = history["event_number"]
    slots = np.argsort(numbers)[np.count_nonzero(numbers == 0) :]
    columns = {key: history[f"event_{key}"][slots] for key in (*_INT_FIELDS, *_FLOAT_FIELDS)}
    for key in ("norms", "usual"):
        columns[f"tensor_{key}"] = np.asarray(part.history[f"event_{key}"])[:, slots].T
    columns.update({key: _decode(columns[key]) for key in _ENCODED_FIELDS})
    start = max(len(history["norms"]) - int(history["recorded"]), 0)
    norms, limits = (_decode(history[key][start:]) for key in ("norms", "limits"))
    positions = tuple(map(str, range(len(part.tensors.shapes))))
    names = part.tensors.saved_names() or part.tensors.names or positions
    last_step = np.asarray(MetricNames().get_counter(state, "steps")).item()
    return Recording(last_step, norms, limits, names, Events(**columns))


def parse_recording(saved: object) -> Recording:
    """Return the recording in a monitor's saved state, whatever its rule, or raise `StateError`."""
    if not _saved.is_monitor_state(saved):
        raise StateError("this is not the state of a monitor: wrap the rule in clipcore.monitor")
    history, tensors = parse_record(saved)
    return read_recording(State(tensors.counts, tensors.gauges, history, {TENSORS: tensors}))


def dump_record(names: MetricNames, state: State) -> dict[str, Any]:
    """Return a monitor's saved state, without the header and the wrapped rule's state."""
    recording = read_recording(state)
    part = state.parts[TENSORS]
    events = {key: _to_json(column) for key, column in recording.event_table._asdict().items()}
    history = {
        "level": {key: np.asarray(state.history[f"level_{key}"]).tolist() for key in LEVEL_KEYS},
        "norms": _to_json(recording.norms),
        "limits": _to_json(recording.limits),
        "labels": list(recording.names),
        "usual": np.asarray(part.history["usual"]).tolist(),
        "events": {**events, "action": [ACTIONS[code] for code in events["action"]]},
    }
    metrics = _saved.dump_metrics(names, state)
    return {**_saved.dump_tensors(part.tensors), "metrics": metrics, "history": history}


def parse_record(
    data: Mapping[str, Any], keep: int | None = None, window: int | None = None
) -> tuple[History, State]:
    """Return a monitor's history and the state of its part `TENSORS`, from its saved state.

    Without `keep` and `window`, the arrays are just large enough for what was saved.
    """
    saved = _saved.check_header(data, {**HEADER, "norm_type": data.get("norm_type")})
    record = saved["history"]
    tensors = _saved.parse_tensors(saved)
    require_keys("history", record, {"level", "norms", "limits", "labels", "usual", "events"})
    labels, count = record["labels"], len(tensors.shapes)
    if not isinstance(labels, list) or [type(label) for label in labels] != [str] * count:
        raise StateError("damaged state: 'labels' must be a name for each tensor")
    if tensors.names is None:
        tensors = tensors._replace(names=tuple(labels), stable_names=False)
    norms = _parse_floats("norms", record["norms"], (_list_length("norms", record["norms"]),))
    limits = _parse_floats("limits", record["limits"], norms.shape)
    events = _parse_events(record["events"], count)
    metrics = saved["metrics"] if isinstance(saved["metrics"], Mapping) else {}
    steps = parse_array("steps", metrics.get("steps"), (), "i")
    if steps < max(len(norms), events["step"].max(initial=0)):
        raise StateError("damaged state: 'steps' is smaller than what was recorded")

    keep = keep or max(len(events["step"]), 1)
    window = window or max(len(norms), 1)
    history = StepRecords(keep, window)._init_on_host(1)
    history.update({f"level_{k}": a for k, a in LEVEL._from_saved(record["level"], 1).items()})
    history["recorded"][0] = recorded = min(len(norms), window)
    for key, values in [("norms", norms), ("limits", limits)]:
        history[key][0, window - recorded :] = values[len(values) - recorded :]

    # If there are too many events, the newest stay, and then those with the highest priority.
    ranks = events["priority"].copy()
    ranks[-count_newest(keep) :] = math.inf
    rows = np.sort(np.argsort(-ranks, kind="stable")[:keep])
    for key in (*_INT_FIELDS, *_FLOAT_FIELDS):
        history[f"event_{key}"][0, : len(rows)] = events[key][rows]
    by_tensor = TensorRecords(keep)._init_on_host(count)
    by_tensor["usual"] = _parse_floats("usual", record["usual"], (count,), is_finite=True)
    for key in ("norms", "usual"):
        by_tensor[f"event_{key}"][:, : len(rows)] = events[f"tensor_{key}"][rows].T

    counts, gauges = MetricNames().initial()
    np.asarray(counts)[MetricNames().counts.index("steps")] = steps
    return dict(history), State(counts, gauges, dict(by_tensor), {}, tensors)


def _parse_events(saved: Any, tensor_count: int) -> HostHistory:
    require_keys("events", saved, set(Events._fields))
    count = _list_length("step", saved["step"])
    actions = saved["action"]
    if _list_length("action", actions) != count or not all(name in ACTIONS for name in actions):
        raise StateError(f"damaged state: each event's 'action' must be one of {ACTIONS}")
    events = {"action": np.array([ACTIONS.index(name) for name in actions], np.int32)}
    for key in ("step", "number"):
        events[key] = parse_array(key, saved[key], (count,), "i")
        if (np.diff(events[key], prepend=0) <= 0).any():
            raise StateError(f"damaged state: the events' {key!r} must rise from 1 or above")
    for key in (*_FLOAT_FIELDS, "tensor_norms", "tensor_usual"):
        shape = (count,) if key in _FLOAT_FIELDS else (count, tensor_count)
        events[key] = _parse_floats(key, saved[key], shape, is_finite=key not in _ENCODED_FIELDS)
    return events


def _list_length(name: str, saved: object) -> int:
    if not isinstance(saved, list):
        raise StateError(f"damaged state: {name!r} must be a list")
    return len(saved)


def _parse_floats(
    name: str, saved: Any, shape: tuple[int, ...], *, is_finite: bool = False
) -> NDArray[Any]:
    """Undo `_to_json`, with codes in place of "nan" and "inf" unless those are not allowed."""

    def encode(item: Any, depth: int) -> Any:
        if isinstance(item, list) and depth:
            return [encode(inner, depth - 1) for inner in item]
        if isinstance(item, (int, float)) and item < 0:
            raise StateError(f"damaged state: {name!r} is negative")
        return _CODES.get(item, item) if isinstance(item, str) and not is_finite else item

    return parse_array(name, encode(saved, len(shape)), shape, "f")


def _decode(values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(decode_gauges(NUMPY, values))


def _to_json(values: NDArray[Any]) -> Any:
    """Return nested lists, with "nan" and "inf" as text, since JSON has no such numbers."""
    cells = values.astype(object)
    is_nonfinite = ~np.isfinite(values)
    cells[is_nonfinite] = values[is_nonfinite].astype(str).tolist()
    return cells.tolist()
