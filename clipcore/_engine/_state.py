"""Everything a clipper remembers."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from clipcore._engine._layout import Layout
from clipcore._types import Array, History

WRAPPED = ""
"""The name of a part that stands for the whole, and has its metrics. No pattern is empty."""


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


def with_record_of(recorded: State, state: State) -> State:
    """A monitor's `state`, with all that it has recorded taken from another."""
    parts = {**recorded.parts, WRAPPED: state.parts[WRAPPED]}
    return state._replace(history=recorded.history, parts=parts)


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
