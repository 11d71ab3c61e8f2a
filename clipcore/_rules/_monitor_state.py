"""The arrays that a `monitor` keeps, and their saved form.

Its `history` has the last steps' `norms` and `limits`, the `level` (an `UpperLogZStat`), each
tensor's `labels` and `usual`, and `events`, with a list for each field of `Events`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clipcore._criteria._criterion import HostHistory, Memory, parse_array, require_keys
from clipcore._criteria._log_norms import UpperLogZStat
from clipcore._engine import _saved
from clipcore._engine._metrics import MetricNames, decoded, encoded
from clipcore._engine._recording import ACTIONS, Events, Recording
from clipcore._engine._state import State
from clipcore._errors import StateError
from clipcore._numerics import NUMPY
from clipcore._ops._numpy import NUMPY_ARRAYS
from clipcore._types import Array, History, Namespace

MOST_EVENTS = 10_000
HEADER = {"format": 2, "rule": "monitor", "criterion": None, "scope": "global"}
TENSORS = "tensors"
"""The part that has a row for each tensor."""


class _Level(UpperLogZStat):
    """The criterion whose mean is a monitor's usual norm."""

    def _lows_of_a_fall(self, xp: Namespace, state: History) -> Array | int:
        # A level that a burst of spikes has set up is given up as quickly.
        most = super()._lows_of_a_fall(xp, state)
        return xp.minimum(xp.minimum(state["seen"], most) + 2, most)


LEVEL = _Level(0.95, 2.5)
"""Its mean is the usual norm. It follows lasting changes, but neither spikes nor idle steps."""
LEVEL_KEYS = tuple(LEVEL._start(1))

_COUNTERS = ("step", "number", "action")
_SIZES = ("norm", "usual", "limit", "priority")
_MAY_BE_NONFINITE = ("norm", "limit", "tensor_norms")


@dataclass(frozen=True)
class StepRecords(Memory):
    """A slot with an `event_number` of 0 is empty. optax's state has this class's name."""

    keep: int
    window: int

    def init(self, xp: Namespace, groups: int) -> History:
        return {
            **{f"level_{key}": array for key, array in LEVEL.init(xp, groups).items()},
            "recorded": xp.zeros(groups, dtype=xp.int32),
            **{key: xp.zeros((groups, self.window)) for key in ("norms", "limits")},
            **{f"event_{key}": xp.zeros((groups, self.keep), dtype=xp.int32) for key in _COUNTERS},
            **{f"event_{key}": xp.zeros((groups, self.keep)) for key in _SIZES},
        }


@dataclass(frozen=True)
class TensorRecords(Memory):
    """The columns are the slots of `StepRecords`. optax's state has this class's name."""

    keep: int

    def init(self, xp: Namespace, groups: int) -> History:
        events = {f"event_{key}": xp.zeros((groups, self.keep)) for key in ("norms", "usual")}
        return {"usual": xp.zeros(groups), **events}


def newest_of(keep: int) -> int:
    """How many of the kept events are the newest, rather than the worst."""
    return max(keep // 2, 1)


def recording_of(state: State) -> Recording:
    """`state` is in NumPy."""
    own = {key: np.asarray(array)[0] for key, array in state.history.items()}
    part = state.parts[TENSORS]
    numbers = own["event_number"]
    slots = np.argsort(numbers)[np.count_nonzero(numbers == 0) :]
    columns = {key: own[f"event_{key}"][slots] for key in (*_COUNTERS, *_SIZES)}
    for key in ("norms", "usual"):
        columns[f"tensor_{key}"] = np.asarray(part.history[f"event_{key}"])[:, slots].T
    columns.update({key: _decoded(columns[key]) for key in _MAY_BE_NONFINITE})
    start = max(len(own["norms"]) - int(own["recorded"]), 0)
    assert part.tensors is not None
    names = part.tensors.saved_names() or part.tensors.names
    return Recording(
        np.asarray(MetricNames().count_of(state, "steps")).item(),
        _decoded(own["norms"][start:]),
        _decoded(own["limits"][start:]),
        names or tuple(map(str, range(len(part.tensors.shapes)))),
        Events(**columns),
    )


def recording_in(saved: object) -> Recording:
    """From a monitor's saved state, whatever the rule inside. It raises `StateError`."""
    if not _saved.is_a_monitors(saved):
        raise StateError("this is not the state of a monitor: wrap the rule in clipcore.monitor")
    history, tensors = parsed(saved)
    return recording_of(State(tensors.counts, tensors.readings, history, {TENSORS: tensors}))


def dumped(names: MetricNames, state: State) -> dict[str, Any]:
    recording = recording_of(state)
    part = state.parts[TENSORS]
    events = {key: _listed(column) for key, column in recording.kept._asdict().items()}
    history = {
        "level": {key: np.asarray(state.history[f"level_{key}"]).tolist() for key in LEVEL_KEYS},
        "norms": _listed(recording.norms),
        "limits": _listed(recording.limits),
        "labels": list(recording.names),
        "usual": np.asarray(part.history["usual"]).tolist(),
        "events": {**events, "action": [ACTIONS[code] for code in events["action"]]},
    }
    metrics = _saved.dump_metrics(names, state)
    return {**_saved.dump_tensors(part.tensors), "metrics": metrics, "history": history}


def parsed(
    given: Mapping[str, Any], keep: int | None = None, window: int | None = None
) -> tuple[History, State]:
    """The monitor's own history and its part `TENSORS`: of the saved sizes, unless given."""
    saved = _saved.checked_header(given, {**HEADER, "norm_type": given.get("norm_type")})
    own = saved["history"]
    tensors = _saved.parse_tensors(saved)
    require_keys("history", own, {"level", "norms", "limits", "labels", "usual", "events"})
    labels = own["labels"]
    count = len(tensors.shapes)
    if not isinstance(labels, list) or [type(label) for label in labels] != [str] * count:
        raise StateError("damaged state: 'labels' must be a name for each tensor")
    if tensors.names is None:
        tensors = tensors._replace(names=tuple(labels), stable_names=False)
    norms = _numbers("norms", own["norms"], (_length("norms", own["norms"]),))
    limits = _numbers("limits", own["limits"], norms.shape)
    events = _events(own["events"], count)
    metrics = saved["metrics"] if isinstance(saved["metrics"], Mapping) else {}
    steps = parse_array("steps", metrics.get("steps"), (), "i")
    if steps < max(len(norms), events["step"].max(initial=0)):
        raise StateError("damaged state: 'steps' is smaller than what was recorded")

    keep = keep or max(len(events["step"]), 1)
    window = window or max(len(norms), 1)
    history = StepRecords(keep, window)._start(1)
    history.update({f"level_{k}": a for k, a in LEVEL._from_saved(own["level"], 1).items()})
    history["recorded"][0] = recorded = min(len(norms), window)
    for key, values in [("norms", norms), ("limits", limits)]:
        history[key][0, window - recorded :] = values[len(values) - recorded :]
    by_tensor = TensorRecords(keep)._start(count)
    rows = _rows_to_keep(events["priority"], keep)
    by_tensor["usual"] = _numbers("usual", own["usual"], (count,), is_finite=True)
    for key, column in events.items():
        if key.startswith("tensor_"):
            by_tensor[key.replace("tensor", "event")][:, : len(rows)] = column[rows].T
        else:
            history[f"event_{key}"][0, : len(rows)] = column[rows]
    names = MetricNames()
    counts, readings = names.initial()
    np.asarray(counts)[names.counts.index("steps")] = steps
    return dict(history), State(counts, readings, dict(by_tensor), {}, tensors)


def _events(saved: Any, tensors: int) -> HostHistory:
    require_keys("events", saved, set(Events._fields))
    count = _length("step", saved["step"])
    actions = saved["action"]
    if _length("action", actions) != count or not all(action in ACTIONS for action in actions):
        raise StateError(f"damaged state: each event's 'action' must be one of {ACTIONS}")
    events = {"action": np.array([ACTIONS.index(action) for action in actions], np.int32)}
    for key in ("step", "number"):
        events[key] = parse_array(key, saved[key], (count,), "i")
        if (np.diff(events[key], prepend=0) <= 0).any():
            raise StateError(f"damaged state: the events' {key!r} must rise from 1 or above")
    for key in Events._fields[len(_COUNTERS) :]:
        shape = (count, tensors) if key.startswith("tensor_") else (count,)
        events[key] = _numbers(key, saved[key], shape, is_finite=key not in _MAY_BE_NONFINITE)
    return events


def _rows_to_keep(priorities: NDArray[Any], keep: int) -> NDArray[np.intp]:
    ranks = priorities.copy()
    ranks[-newest_of(keep) :] = math.inf
    return np.sort(np.argsort(-ranks, kind="stable")[:keep])


def _length(name: str, saved: object) -> int:
    if not isinstance(saved, list):
        raise StateError(f"damaged state: {name!r} must be a list")
    return len(saved)


def _numbers(
    name: str, saved: Any, shape: tuple[int, ...], *, is_finite: bool = False
) -> NDArray[Any]:
    """Encoded, from the lists of `_listed`."""

    def plain(item: Any, depth: int) -> Any:
        if isinstance(item, list) and depth:
            return [plain(each, depth - 1) for each in item]
        if isinstance(item, (int, float)) and item < 0:
            raise StateError(f"damaged state: {name!r} is negative")
        return _CODES.get(item, item) if isinstance(item, str) and not is_finite else item

    return parse_array(name, plain(saved, len(shape)), shape, "f").reshape(shape)


_CODES = {
    text: np.asarray(encoded(NUMPY_ARRAYS, np.array(float(text)))).item() for text in ("nan", "inf")
}


def _decoded(values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(decoded(NUMPY, values))


def _listed(values: NDArray[Any]) -> Any:
    """With "nan" and "inf" as text, which JSON lacks."""
    cells = values.astype(object)
    odd = ~np.isfinite(values)
    cells[odd] = values[odd].astype(str).tolist()
    return cells.tolist()
