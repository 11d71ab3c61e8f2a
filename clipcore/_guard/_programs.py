"""What a guard runs on the device around a compiled step.

Each program uses only the functions that jax.numpy, torch and keras.ops share.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from clipcore._guard._settings import RATE_THRESHOLDS
from clipcore._guard._writes import (
    FIRST_HABIT,
    FIRST_JUMP_COUNT,
    HABITUAL,
    is_buffer_ruined,
    next_habit,
)
from clipcore._types import Tensor

COUNTED = ("steps", "skipped_steps", "bounded_steps", "nonfinite_steps")


def vector_of_norms(xp: Any, tensors: Sequence[Tensor], one: Tensor) -> Tensor:
    """The 2-norms, with inf for NaN. `one` is a float32 vector that holds the number 1."""
    norms = []
    for tensor in tensors:
        flat = xp.reshape(tensor, (-1,))
        if "float8" in str(flat.dtype):  # Only JAX has such tensors, and it promotes none of them.
            flat = flat.astype("float32")
        elif "float16" in str(flat.dtype):
            flat = xp.multiply(flat, one)
        norms.append(xp.reshape(xp.linalg.norm(flat), (1,)))
    joined = xp.concatenate([one[:0], *norms])
    # TensorFlow's optimizer turns `not a < b` into `a >= b`, which a NaN would pass.
    return xp.where(xp.isnan(joined), one * math.inf, joined)


def factor_of_step(xp: Any, factor: Tensor, last_rate: Tensor) -> Tensor:
    """Make a run's first step a small one. The host cannot, since one call may hold many steps."""
    return xp.where(last_rate == 0, factor * RATE_THRESHOLDS.probe_factor, factor)


def fingerprinted(shapes: Mapping[int, Sequence[int]]) -> list[int]:
    """Of an optimizer's float arrays, the keys of a few of the smallest, but no single numbers."""
    sizes = {key: math.prod(shape) for key, shape in shapes.items() if shape and all(shape)}
    smallest = min(sizes.values(), default=0)
    keys = [key for key, size in sizes.items() if size == smallest]
    return keys if len(keys) <= 4 else [*keys[:2], *keys[-2:]]


def fingerprint(xp: Any, arrays: Sequence[Tensor]) -> Tensor | int:
    """A count of the signs in some of an optimizer's state, which a reset or a load changes."""
    if not arrays:
        return 0
    joined = xp.concatenate([xp.reshape(array, (-1,)) for array in arrays])
    return xp.sum(xp.where(joined > 0, 1, 0) + xp.where(joined < 0, 2, 0))


@dataclass(frozen=True)
class MeasureNorms:
    """Returns the negated norms of some tensors, so that processes agree on the largest."""

    positions: tuple[int, ...]
    rate: int

    @property
    def reads(self) -> Sequence[int]:
        return [*self.positions, self.rate]

    def __call__(
        self, xp: Any, values: Mapping[int, Tensor], given: Any
    ) -> tuple[dict[int, Tensor], Any]:
        one = xp.reshape(xp.ones_like(values[self.rate]), (1,))
        return {}, -vector_of_norms(xp, [values[position] for position in self.positions], one)


@dataclass(frozen=True)
class TakeSamples:
    """Returns evenly spaced elements of each tensor, at the given strides, as float32."""

    positions: tuple[int, ...]
    strides: tuple[int, ...]
    rate: int

    @property
    def reads(self) -> Sequence[int]:
        return [*self.positions, self.rate]

    def __call__(
        self, xp: Any, values: Mapping[int, Tensor], given: Any
    ) -> tuple[dict[int, Tensor], Any]:
        one = xp.reshape(xp.ones_like(values[self.rate]), (1,))
        pairs = zip(self.positions, self.strides, strict=True)
        return {}, [xp.multiply(xp.reshape(values[i], (-1,))[::stride], one) for i, stride in pairs]


@dataclass(frozen=True)
class ClearNonfinite:
    """Sets NaN and inf to 0."""

    reads: tuple[int, ...]

    def __call__(
        self, xp: Any, values: Mapping[int, Tensor], given: Any
    ) -> tuple[dict[int, Tensor], Any]:
        return {i: xp.where(xp.isfinite(v), v, xp.zeros_like(v)) for i, v in values.items()}, None


@dataclass(frozen=True)
class FindNonfinite:
    """Returns which tensors hold NaN, and which hold inf."""

    reads: tuple[int, ...]

    def __call__(
        self, xp: Any, values: Mapping[int, Tensor], given: Any
    ) -> tuple[dict[int, Tensor], Any]:
        tests = (xp.isnan, xp.isinf)
        return {}, [xp.stack([xp.any(test(values[i])) for i in self.reads]) for test in tests]


class Counts(NamedTuple):
    """The integers that `AfterCall` returns. The first four count since the call before."""

    steps: int
    skipped_steps: int
    bounded_steps: int
    nonfinite_steps: int
    last_step: int
    stamp: int
    is_another_run: int
    has_ruined_buffers: int
    fingerprint: int
    """It stays the same as long as only the optimizer writes to its state."""


class Readings(NamedTuple):
    """The floats that `AfterCall` returns before its norms. NaN and inf are negative codes."""

    loss_total: float
    loss_count: float
    rate: float
    loss_scale: float
    predicted_fall: float
    share_far_over: float
    norm: float
    update_ratio: float


class Memory(NamedTuple):
    """What one run of `AfterCall` leaves on the device for the next."""

    counts: Tensor
    buffers: list[Tensor]
    habits: Tensor
    jumps_in_a_row: Tensor


@dataclass(frozen=True)
class AfterCall:
    """Repairs the buffers after a call of the step, and gathers what the host needs to know.

    It is given a `Memory` and the loss's total and count. Without a memory it writes nothing. It
    returns the `Counts`, the `Readings` with the negated norms of `measured` and the optimizer's
    changes of the norms after them, and the next memory. Each field holds positions.
    """

    repaired: tuple[int, ...]
    measured: tuple[int, ...]
    fingerprinted: tuple[int, ...]
    counts: int
    counted: tuple[int | None, ...]
    """The entries of `counts` for `COUNTED`. A rule without a bound lacks one of them."""
    readings: int
    norm_and_ratio: tuple[int | None, ...]
    shares_far_over: tuple[int, ...]
    rate: int
    norm_changes: int
    fingerprint_changes: int
    stamp: int | None
    loss_scale: int | None
    fall: int
    read_fall: Callable[[Tensor], Tensor] | None

    @property
    def reads(self) -> Sequence[int]:
        own = [self.counts, self.readings, self.rate, self.norm_changes, self.fingerprint_changes]
        own += [i for i in (self.fall, self.stamp, self.loss_scale) if i is not None]
        return [*self.repaired, *self.measured, *self.fingerprinted, *self.shares_far_over, *own]

    def __call__(
        self, xp: Any, values: Mapping[int, Tensor], given: Any
    ) -> tuple[dict[int, Tensor], Any]:
        def vector(*numbers: Tensor) -> Tensor:
            return xp.concatenate([xp.reshape(number, (1,)) for number in numbers])

        def picked(position: int, entries: Sequence[int | None]) -> list[Tensor]:
            whole = values[position]
            return [xp.zeros_like(whole[0]) if i is None else whole[i] for i in entries]

        memory, loss = given
        zero, nothing = (xp.zeros_like(values[i]) for i in (self.fingerprint_changes, self.rate))
        one = vector(nothing + 1)
        stamp = zero if self.stamp is None else values[self.stamp]
        counts = vector(*picked(self.counts, self.counted), stamp)
        since = counts - (counts if memory is None else memory.counts)
        is_another_run = (since[0] < 0) | xp.not_equal(since[-1], 0)

        buffers = [values[position] for position in self.repaired]
        written = {}
        is_ruined = zero > 0
        if memory is None:
            habits = xp.concatenate([one[:0], *(one * FIRST_HABIT for _ in buffers)])
            # A product, so that the memory gets arrays of its own.
            memory = Memory(counts, [each * 1 for each in buffers], habits, zero + FIRST_JUMP_COUNT)
        elif buffers:
            memory, is_ruined = _repair(xp, memory, buffers, since, ~is_another_run, one)
            written = dict(zip(self.repaired, memory.buffers, strict=True))

        flags = [xp.where(flag, zero + 1, zero) for flag in (is_another_run, is_ruined)]
        mark = fingerprint(xp, [values[i] for i in self.fingerprinted])
        mark = -xp.subtract(values[self.fingerprint_changes], mark)  # Their dtypes may differ.
        integers = xp.concatenate([since[:-1], counts[:1], vector(stamp, *flags, mark)])
        shares = [values[position] for position in self.shares_far_over]
        share = xp.mean(xp.concatenate(shares)) if shares else nothing
        readings = picked(self.readings, self.norm_and_ratio)
        fall = values[self.fall] if self.read_fall is None else self.read_fall(values[self.fall])
        scale = nothing if self.loss_scale is None else values[self.loss_scale]
        settings = values[self.rate], scale
        numbers = vector(*(loss or (nothing, nothing)), *settings, fall, share, *readings)
        norms = vector_of_norms(xp, [written.get(i, values[i]) for i in self.measured], one)
        floats = xp.concatenate([numbers, -norms, values[self.norm_changes]])
        return written, (integers, floats, memory._replace(counts=counts))


def _repair(
    xp: Any, memory: Memory, buffers: list[Tensor], since: Tensor, is_same_run: Tensor, one: Tensor
) -> tuple[Memory, Tensor]:
    """Put back the buffers that every forward pass writes, if the call has to leave no trace.

    Returns the next memory, and whether a call that was not skipped had ruined them.
    """
    before, now = (vector_of_norms(xp, each, one) for each in (memory.buffers, buffers))
    is_habit = memory.habits > HABITUAL
    is_skipped = (since[0] > 0) & (since[1] >= since[0]) & is_same_run
    is_ruined = (
        xp.any(is_buffer_ruined(before, now, memory.jumps_in_a_row) & is_habit) & is_same_run
    )
    goes_back = is_habit & (is_ruined | is_skipped)
    pairs = enumerate(zip(memory.buffers, buffers, strict=True))
    good = [xp.where(goes_back[i], old, new) for i, (old, new) in pairs]
    habits = next_habit(memory.habits, xp.where(xp.not_equal(before, now), one, one * 0))
    jumps = xp.where(is_ruined, memory.jumps_in_a_row + 1, memory.jumps_in_a_row * 0)
    jumps = xp.where(is_skipped, memory.jumps_in_a_row, jumps)
    return Memory(memory.counts, good, habits, jumps), is_ruined & ~is_skipped
