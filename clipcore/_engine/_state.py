"""Everything a clipper remembers, and the metrics read from it."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from clipcore._engine._layout import Layout
from clipcore._numerics import count_up
from clipcore._ops._arrays import Arrays
from clipcore._types import Array, History, Namespace

COUNTS = ("steps", "clipped_steps", "nonfinite_steps", "skipped_steps")
WRAPPED = ""
"""The name of a part that stands for the whole, and has its metrics. No pattern is empty."""

# Readings are never negative, so negative codes can keep NaN and inf out of the state.
_NAN, _INF = -1.0, -2.0


class MetricNames(NamedTuple):
    """What the entries of a state's counts and readings are."""

    counts: tuple[str, ...]
    readings: tuple[str, ...]

    @staticmethod
    def of(*, has_limit: bool, has_update: bool) -> "MetricNames":
        readings = ("norm", "clipped_norm", "limit") if has_limit else ("norm", "clipped_norm")
        if has_update:
            return MetricNames((*COUNTS, "bounded_steps"), (*readings, "update_ratio"))
        return MetricNames(COUNTS, readings)

    def initial(self) -> tuple[Array, Array]:
        readings = [_INF if name == "limit" else 0.0 for name in self.readings]
        return np.zeros(len(self.counts), np.int32), np.array(readings)


class State(NamedTuple):
    """One rule's state. It nests as the rules do."""

    counts: Array
    """Integers, in the order of `MetricNames`."""
    readings: Array
    """The last step's, encoded."""
    history: History
    parts: Mapping[str, "State"] = {}
    tensors: Layout | None = None
    """With a history for each tensor, the tensors that its rows belong to."""

    def has_update(self) -> bool:
        """Whether it has the metrics of a rule that bounds updates."""
        return self.counts.shape[-1] > len(COUNTS)

    def arrays(self) -> list[Any]:
        """In an order that Keras's variables, and so users' checkpoints, depend on."""
        own = [self.counts, self.readings, *[self.history[key] for key in sorted(self.history)]]
        for name in sorted(self.parts):
            own += self.parts[name].arrays()
        return own

    def map(self, function: Callable[[Any], Any]) -> "State":
        """Apply `function` to each array, in the order of `arrays`."""
        return State(
            function(self.counts),
            function(self.readings),
            {key: function(self.history[key]) for key in sorted(self.history)},
            {name: self.parts[name].map(function) for name in sorted(self.parts)},
            self.tensors,
        )


def encoded(arrays: Arrays, readings: Array) -> Array:
    return arrays.with_codes(readings, nan=_NAN, inf=_INF)


def decoded(xp: Namespace, readings: Array) -> Array:
    return xp.where(readings == _NAN, math.nan, xp.where(readings == _INF, math.inf, readings))


def decoded_limit(xp: Namespace, limit: Array) -> Array:
    """`decoded` in half the operations, for a reading that is never NaN."""
    return xp.where(limit <= _NAN, math.inf, limit)


def counted(xp: Namespace, counts: Array, flags: Array) -> Array:
    """`counts`, with one more where a flag is set."""
    return xp.where(flags, count_up(xp, counts), counts)


def cast_state(state: State, dtype: DTypeLike = np.float64) -> State:
    """A NumPy copy with `dtype` floats and int32 counters, in which nothing becomes 0 or inf."""
    # NumPy knows no limits of bfloat16, which has the range of float32.
    limits = np.finfo(np.dtype(dtype).name.replace("bfloat16", "float32"))

    def cast(given: Array) -> NDArray[Any]:
        array = np.asarray(given)
        if array.dtype.kind in "biu":
            return array.astype(bool if array.dtype.kind == "b" else np.int32)
        if array.dtype.itemsize > limits.dtype.itemsize:
            array = np.sign(array) * np.clip(np.abs(array), limits.smallest_normal, limits.max)
        return array.astype(dtype)

    return state.map(cast)


def metrics(
    xp: Namespace, state: State, read: Callable[[Any], Array] = lambda array: array
) -> dict[str, Any]:
    """The readings and counts, and each part's under its name. `read` fetches an array."""
    state = state.parts.get(WRAPPED, state)
    counts, readings = read(state.counts), decoded(xp, read(state.readings))
    has_update = counts.shape[-1] > len(COUNTS)
    names = MetricNames.of(has_limit=readings.shape[-1] - has_update > 2, has_update=has_update)
    found = {name: readings[..., i] for i, name in enumerate(names.readings)}
    found.update({name: counts[..., i] for i, name in enumerate(names.counts)})
    for prefix, part in state.parts.items():
        found.update({f"{prefix}/{name}": value for name, value in metrics(xp, part, read).items()})
    return found
