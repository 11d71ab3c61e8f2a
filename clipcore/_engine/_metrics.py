"""A rule's counters and readings: two vectors in its state, which are addressed by name."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from clipcore._engine._state import WRAPPED, State
from clipcore._numerics import count_up
from clipcore._ops._arrays import Arrays
from clipcore._types import Array, Namespace

# Readings are never negative, so negative codes can keep NaN and inf out of the state.
NAN_CODE = -1.0
INF_CODE = -2.0


class MetricNames(NamedTuple):
    """The names of a state's counts and readings, in their order, which is part of the format.

    The defaults are those that every rule has.
    """

    counts: tuple[str, ...] = ("steps", "clipped_steps", "nonfinite_steps", "skipped_steps")
    readings: tuple[str, ...] = ("norm", "clipped_norm")
    parts: Mapping[str, "MetricNames"] = {}

    def initial(self) -> tuple[Array, Array]:
        """The counts and readings before the first step."""
        readings = [INF_CODE if name == "limit" else 0.0 for name in self.readings]
        return np.zeros(len(self.counts), np.int32), np.array(readings)

    def count_of(self, state: State, name: str) -> Array:
        """One count, with shape (1,)."""
        position = self.counts.index(name)
        return state.counts[position : position + 1]

    def reading_of(self, state: State, name: str) -> Array:
        """One reading, with shape (1,). It is encoded."""
        position = self.readings.index(name)
        return state.readings[position : position + 1]

    def readings_with(self, xp: Namespace, state: State, name: str, value: Array) -> Array:
        """All of the state's readings, with `value` in place of one."""
        position = self.readings.index(name)
        later = [state.readings[position + 1 :]] if position + 1 < len(self.readings) else []
        return xp.concat([state.readings[:position], value, *later])


def encoded(arrays: Arrays, readings: Array) -> Array:
    return arrays.with_codes(readings, nan=NAN_CODE, inf=INF_CODE)


def decoded(xp: Namespace, readings: Array) -> Array:
    return xp.where(
        readings == NAN_CODE, math.nan, xp.where(readings == INF_CODE, math.inf, readings)
    )


def decoded_limit(xp: Namespace, limit: Array) -> Array:
    """`decoded` in half the operations, for a reading that is never NaN."""
    return xp.where(limit <= NAN_CODE, math.inf, limit)


def counted(xp: Namespace, counts: Array, flags: Array) -> Array:
    """`counts`, with one more where a flag is set."""
    return xp.where(flags, count_up(xp, counts), counts)


def metrics(
    xp: Namespace,
    names: MetricNames,
    state: State,
    read: Callable[[Any], Array] = lambda array: array,
) -> dict[str, Any]:
    """The readings and counts, and each part's under its name. `read` fetches an array."""
    if WRAPPED in state.parts:
        return metrics(xp, names.parts[WRAPPED], state.parts[WRAPPED], read)
    counts = read(state.counts)
    readings = decoded(xp, read(state.readings))
    found = {name: readings[..., i] for i, name in enumerate(names.readings)}
    found.update({name: counts[..., i] for i, name in enumerate(names.counts)})
    for prefix, part in state.parts.items():
        for name, value in metrics(xp, names.parts[prefix], part, read).items():
            found[f"{prefix}/{name}"] = value
    return found
