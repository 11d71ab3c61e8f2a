"""Everything a clipper remembers, and the metrics read from it."""

import math
from typing import Any, NamedTuple

import numpy as np

from clipcore._rule import Rule
from clipcore._types import Array, History, Namespace

COUNTS = ("steps", "clipped_steps", "nonfinite_steps", "skipped_steps")
READINGS = ("norm", "clipped_norm", "limit")

# Readings are never negative, so negative codes can keep NaN and inf out of the state.
_NAN, _INF = -1.0, -2.0


class State(NamedTuple):
    counts: Array
    """Integers, in the order of `COUNTS`."""
    readings: Array
    """The last step's `READINGS`, encoded. Only a rule with a single limit has the third."""
    history: History

    def arrays(self) -> list[Array]:
        return [self.counts, self.readings, *(self.history[key] for key in sorted(self.history))]

    def map(self, function: Any) -> "State":
        history = {key: function(array) for key, array in self.history.items()}
        return State(function(self.counts), function(self.readings), history)


def encoded(xp: Namespace, readings: Array) -> Array:
    return xp.where(xp.isnan(readings), _NAN, xp.where(readings == math.inf, _INF, readings))


def decoded(xp: Namespace, readings: Array) -> Array:
    return xp.where(readings == _NAN, math.nan, xp.where(readings == _INF, math.inf, readings))


def initial_state(rule: Rule, tensors: int) -> State:
    """The state before any step, in NumPy."""
    history: History = {}
    if rule._criterion is not None:
        history = rule._criterion.init(np, tensors if rule._per_tensor else 1)
    readings = [0.0, 0.0, _INF] if rule._has_limit else [0.0, 0.0]
    return cast_state(State(np.zeros(len(COUNTS), np.int32), np.array(readings), history))


def cast_state(state: State, dtype: Any = np.float64) -> State:
    """A NumPy copy with `dtype` floats and int32 counters, in which nothing becomes 0 or inf."""
    limits = np.finfo(dtype)

    def cast(array: Array) -> Array:
        array = np.asarray(array)
        if array.dtype.kind != "f":
            return array.astype(bool if array.dtype.kind == "b" else np.int32)
        if array.dtype.itemsize <= limits.dtype.itemsize:
            return array.astype(dtype)
        sizes = np.clip(np.abs(array), limits.smallest_normal, limits.max)
        return (np.sign(array) * sizes).astype(dtype)

    return state.map(cast)


def metrics(xp: Namespace, counts: Array, readings: Array) -> dict[str, Array]:
    values = decoded(xp, readings)
    found = {name: values[..., i] for i, name in enumerate(READINGS[: values.shape[-1]])}
    return {**found, **{name: counts[..., i] for i, name in enumerate(COUNTS)}}
