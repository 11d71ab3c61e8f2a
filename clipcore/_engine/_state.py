"""A rule's state, and the metrics in it.

The metrics are two vectors: integer counters, which add up over the run, and float gauges, which
describe the last step. `MetricNames` says which entry is which. The state is always finite, so a
gauge holds a negative code in place of NaN or inf. No gauge is negative otherwise.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from clipcore._engine._layout import Layout
from clipcore._numerics import increment
from clipcore._ops._arrays import Arrays
from clipcore._types import Array, History, Namespace

NAN_CODE = -1.0
INF_CODE = -2.0

WRAPPED = ""
"""The name of the part that a monitor wraps, and whose metrics it shows. No pattern is empty."""


class State(NamedTuple):
    """Everything that one rule remembers. States nest as the rules do.

    Attributes:
        counts: The counters, in the order of the rule's `MetricNames`.
        gauges: The gauges in that order, with codes for NaN and inf.
        history: What the rule has learned.
        parts: The states of the rules inside, by name.
        tensors: The tensors that the history's rows belong to, if it has a row for each.
    """

    counts: Array
    gauges: Array
    history: History
    parts: Mapping[str, "State"] = {}
    tensors: Layout | None = None

    def arrays(self) -> list[Any]:
        """Return all arrays. Keras's variables, and so users' checkpoints, depend on the order."""
        arrays = [self.counts, self.gauges, *[self.history[key] for key in sorted(self.history)]]
        for name in sorted(self.parts):
            arrays += self.parts[name].arrays()
        return arrays

    def map(self, function: Callable[[Any], Any]) -> "State":
        """Apply `function` to each array, in the order of `arrays`."""
        return State(
            function(self.counts),
            function(self.gauges),
            {key: function(self.history[key]) for key in sorted(self.history)},
            {name: self.parts[name].map(function) for name in sorted(self.parts)},
            self.tensors,
        )


def with_record_of(source: State, state: State) -> State:
    """Return a monitor's `state`, with everything that it has recorded taken from `source`."""
    parts = {**source.parts, WRAPPED: state.parts[WRAPPED]}
    return state._replace(history=source.history, parts=parts)


def cast_state(state: State, dtype: DTypeLike = np.float64) -> State:
    """Copy a state to NumPy, with `dtype` floats and int32 counters. Nothing becomes 0 or inf."""
    # NumPy knows no limits of bfloat16, which has the range of float32.
    info = np.finfo(np.dtype(dtype).name.replace("bfloat16", "float32"))

    def cast(values: Array) -> NDArray[Any]:
        array = np.asarray(values)
        if array.dtype.kind in "biu":
            return array.astype(bool if array.dtype.kind == "b" else np.int32)
        if array.dtype.itemsize > info.dtype.itemsize:
            array = np.sign(array) * np.clip(np.abs(array), info.smallest_normal, info.max)
        return array.astype(dtype)

    return state.map(cast)


class MetricNames(NamedTuple):
    """The names of a state's counters and gauges, in their order, which is part of the format.

    Every rule's names start with the defaults.
    """

    counts: tuple[str, ...] = ("steps", "clipped_steps", "nonfinite_steps", "skipped_steps")
    gauges: tuple[str, ...] = ("norm", "clipped_norm")
    parts: Mapping[str, "MetricNames"] = {}

    def initial(self) -> tuple[Array, Array]:
        """Return the counters and the gauges before the first step."""
        gauges = [INF_CODE if name == "limit" else 0.0 for name in self.gauges]
        return np.zeros(len(self.counts), np.int32), np.array(gauges)

    def get_counter(self, state: State, name: str) -> Array:
        """Return one counter, with shape (1,)."""
        position = self.counts.index(name)
        return state.counts[position : position + 1]

    def get_gauge(self, state: State, name: str) -> Array:
        """Return one gauge, with shape (1,) and still encoded."""
        position = self.gauges.index(name)
        return state.gauges[position : position + 1]

    def replace_gauge(self, xp: Namespace, state: State, name: str, value: Array) -> Array:
        """Return the state's gauges with `value` in place of one."""
        position = self.gauges.index(name)
        later = [state.gauges[position + 1 :]] if position + 1 < len(self.gauges) else []
        return xp.concat([state.gauges[:position], value, *later])


def encode_gauges(arrays: Arrays, gauges: Array) -> Array:
    return arrays.with_codes(gauges, nan=NAN_CODE, inf=INF_CODE)


def decode_gauges(xp: Namespace, gauges: Array) -> Array:
    return xp.where(gauges == NAN_CODE, math.nan, xp.where(gauges == INF_CODE, math.inf, gauges))


def increment_where(xp: Namespace, flags: Array, counts: Array) -> Array:
    return xp.where(flags, increment(xp, counts), counts)


def state_metrics(
    xp: Namespace,
    names: MetricNames,
    state: State,
    read: Callable[[Any], Array] = lambda array: array,
) -> dict[str, Any]:
    """Return the gauges and counters by name, and each part's as in `0/norm`.

    `read` turns one of the state's arrays into an array of `xp`.
    """
    if WRAPPED in state.parts:
        return state_metrics(xp, names.parts[WRAPPED], state.parts[WRAPPED], read)
    counts = read(state.counts)
    gauges = decode_gauges(xp, read(state.gauges))
    metrics = {name: gauges[..., i] for i, name in enumerate(names.gauges)}
    metrics.update({name: counts[..., i] for i, name in enumerate(names.counts)})
    for prefix, part in state.parts.items():
        for name, value in state_metrics(xp, names.parts[prefix], part, read).items():
            metrics[f"{prefix}/{name}"] = value
    return metrics
