"""The computations that the guard of a compiled run does on the device.

The first few functions run inside the optimizer's step. The others run between two calls, and the
main one is `AfterCall`. All use only the functions that `jax.numpy`, `torch` and `keras.ops`
share. Those have no common way to make a tensor on the right device, so constants are derived
from a tensor at hand: `one` is always a float32 vector that holds the single number 1.

The *fingerprint* is a cheap checksum of a few of the optimizer's arrays. The optimizer sums up how
its own steps change it, so any other change shows that the user has reset or loaded the state.
The norms of the weights serve in the same way to find the user's writes to the weights.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from clipcore._guard._compiled._tensors import StatPositions
from clipcore._guard._settings import LR_THRESHOLDS
from clipcore._guard._writes import (
    INITIAL_JUMP_COUNT,
    INITIAL_WRITE_FREQUENCY,
    ROUTINE_WRITE_FREQUENCY,
    is_buffer_ruined,
    update_write_frequency,
)
from clipcore._types import Tensor

LossSum: TypeAlias = tuple[Tensor, Tensor]
"""A loss as a total and a count, so that the losses of several calls can be averaged."""

STEP_COUNTERS = ("steps", "skipped_steps", "bounded_steps", "nonfinite_steps")
"""The clipper's counters that `AfterCall` reads."""
STEP_GAUGES = ("norm", "update_ratio")
"""The clipper's gauges that `AfterCall` reads."""


def compute_lr_factor(xp: Any, factor: Tensor, last_lr: Tensor) -> Tensor:
    """Return the factor on this step's learning rate, which is small on a run's first step.

    The host cannot lower it for only that step, since one call may hold many steps.
    """
    return xp.where(last_lr == 0, factor * LR_THRESHOLDS.probe_factor, factor)


def compute_norms(xp: Any, tensors: Sequence[Tensor], one: Tensor) -> Tensor:
    """Return the tensors' 2-norms as one vector, with inf in place of NaN."""
    norms = []
    for tensor in tensors:
        flat = xp.reshape(tensor, (-1,))
        if "float8" in str(flat.dtype):  # Only JAX has such tensors, and it promotes none of them.
            flat = flat.astype("float32")
        elif "float16" in str(flat.dtype):
            flat = xp.multiply(flat, one)
        norms.append(xp.reshape(xp.linalg.norm(flat), (1,)))
    vector = xp.concatenate([one[:0], *norms])
    # TensorFlow's graph optimizer turns `not a < b` into `a >= b`, which a NaN would get past.
    return xp.where(xp.isnan(vector), one * math.inf, vector)


def compute_norm_changes(
    xp: Any, old_weights: Sequence[Tensor], new_weights: Sequence[Tensor], one: Tensor
) -> Tensor:
    """Return what a step has added to each weight's norm, or 0 where that is not finite."""
    changes = compute_norms(xp, new_weights, one) - compute_norms(xp, old_weights, one)
    return xp.where(xp.isfinite(changes), changes, 0.0)


def choose_fingerprint_inputs(shapes: Mapping[int, Sequence[int]]) -> tuple[int, ...]:
    """Return the keys of up to four of the smallest arrays, leaving out scalars and empty ones."""
    sizes = {key: math.prod(shape) for key, shape in shapes.items() if shape and all(shape)}
    smallest = min(sizes.values(), default=0)
    keys = tuple(key for key, size in sizes.items() if size == smallest)
    return keys if len(keys) <= 4 else keys[:2] + keys[-2:]


def compute_fingerprint(xp: Any, arrays: Sequence[Tensor]) -> Tensor | int:
    """Return a weighted count of the positive and the negative elements."""
    if not arrays:
        return 0
    elements = xp.concatenate([xp.reshape(array, (-1,)) for array in arrays])
    return xp.sum(xp.where(elements > 0, 1, 0) + xp.where(elements < 0, 2, 0))


# The next four functions are for `TensorList.compute` and `TensorList.update`.


def measure_norms(xp: Any, inputs: Sequence[Tensor]) -> Tensor:
    """Return the 2-norms of all inputs but the first, which is any float32 scalar."""
    one, tensors = _split_off_one(xp, inputs)
    return compute_norms(xp, tensors, one)


def take_samples(xp: Any, inputs: Sequence[Tensor], strides: Sequence[int]) -> list[Tensor]:
    """Return evenly spaced elements, as float32, of all inputs but the first float32 scalar."""
    one, tensors = _split_off_one(xp, inputs)
    pairs = zip(tensors, strides, strict=True)
    return [xp.multiply(xp.reshape(tensor, (-1,))[::stride], one) for tensor, stride in pairs]


def zero_nonfinite(xp: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [xp.where(xp.isfinite(tensor), tensor, xp.zeros_like(tensor)) for tensor in tensors]


def find_nonfinite(xp: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return two vectors of flags: which tensors hold NaN, and which hold inf."""
    return [xp.stack([xp.any(test(tensor)) for tensor in tensors]) for test in (xp.isnan, xp.isinf)]


def _split_off_one(xp: Any, inputs: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
    return xp.reshape(xp.ones_like(inputs[0]), (1,)), inputs[1:]


class CallCounters(NamedTuple):
    """The integers that `AfterCall` returns. The first four count only the steps of one call.

    Attributes:
        last_step: How many steps the whole run has counted.
        is_state_replaced: 1 if the step count has fallen, or the stamp has changed.
        has_ruined_buffers: 1 if a call that was not skipped left NaN, inf or huge values in them.
        fingerprint: The fingerprint, less the optimizer's own changes to it. It therefore stays
            the same as long as only the optimizer writes to its state.
    """

    steps: int
    skipped_steps: int
    bounded_steps: int
    nonfinite_steps: int
    last_step: int
    stamp: int
    is_state_replaced: int
    has_ruined_buffers: int
    fingerprint: int


class CallGauges(NamedTuple):
    """The floats that `AfterCall` returns. In the last two, NaN and inf are negative codes."""

    loss_total: float
    loss_count: float
    lr: float
    loss_scale: float
    predicted_fall: float
    share_far_over: float
    norm: float
    update_ratio: float


class CarriedState(NamedTuple):
    """The tensors that one run of `AfterCall` leaves on the device for the next.

    Attributes:
        counters: The values of `STEP_COUNTERS`, and then the stamp.
        buffers: The last healthy values of the buffers that can be repaired.
        write_frequencies: For each of those buffers, how regularly the forward pass writes it.
        jumps_in_a_row: How many calls in a row have ruined the buffers.
    """

    counters: Tensor
    buffers: list[Tensor]
    write_frequencies: Tensor
    jumps_in_a_row: Tensor


@dataclass(frozen=True)
class AfterCall:
    """The program that repairs the buffers after a call, and gathers all that the host needs.

    Its argument is the last `CarriedState` and the call's `LossSum`, and either may be None.
    Without a carried state it writes nothing. Its result has three parts:

    1. a vector of the `CallCounters`;
    2. a vector of the `CallGauges`, then the negated norms of `measured`, then the norm changes;
    3. the next `CarriedState`.

    In those vectors a fault shows as a higher integer or a lower float, so that processes can
    agree on it through one maximum and one minimum.

    Attributes:
        repaired: The positions of the buffers to put back after a call that ruined them.
        measured: The positions of the weights and buffers whose norms the host follows.
        counters: The position of the clipper's vector of counters.
        counter_indices: Where that vector has `STEP_COUNTERS`. None stands for one that it lacks.
        gauges: The position of the clipper's vector of gauges.
        gauge_indices: Where that vector has `STEP_GAUGES`. None stands for one that it lacks.
        shares_far_over: The positions of the vectors behind `StepStats.share_far_over`.
    """

    repaired: tuple[int, ...]
    measured: tuple[int, ...]
    counters: int
    counter_indices: tuple[int | None, ...]
    gauges: int
    gauge_indices: tuple[int | None, ...]
    shares_far_over: tuple[int, ...]
    stats: StatPositions

    @property
    def reads(self) -> Sequence[int]:
        stats = self.stats
        small = [self.counters, self.gauges, stats.lr, stats.predicted_fall]
        small += [stats.norm_changes, stats.fingerprint_changes, *stats.fingerprint_inputs]
        small += [position for position in (stats.stamp, stats.loss_scale) if position is not None]
        return [*self.repaired, *self.measured, *self.shares_far_over, *small]

    def __call__(
        self, xp: Any, values: Mapping[int, Tensor], argument: Any
    ) -> tuple[dict[int, Tensor], Any]:
        carried, loss = argument
        stats = self.stats
        int_zero = xp.zeros_like(values[stats.fingerprint_changes])
        float_zero = xp.zeros_like(values[stats.lr])
        one = _to_vector(xp, float_zero + 1)

        stamp = int_zero if stats.stamp is None else values[stats.stamp]
        counters = _to_vector(xp, *_select(xp, values[self.counters], self.counter_indices), stamp)
        increments = counters - (counters if carried is None else carried.counters)
        is_replaced = (increments[0] < 0) | xp.not_equal(increments[-1], 0)

        buffers = [values[position] for position in self.repaired]
        written = {}
        is_ruined = int_zero > 0
        if carried is None:
            frequencies = xp.concatenate(
                [one[:0], *(one * INITIAL_WRITE_FREQUENCY for _ in buffers)]
            )
            copies = [buffer * 1 for buffer in buffers]  # The next call may donate the originals.
            carried = CarriedState(counters, copies, frequencies, int_zero + INITIAL_JUMP_COUNT)
        elif buffers:
            carried, is_ruined = _repair(xp, carried, buffers, increments, ~is_replaced, one)
            written = dict(zip(self.repaired, carried.buffers, strict=True))

        flags = [xp.where(flag, int_zero + 1, int_zero) for flag in (is_replaced, is_ruined)]
        fingerprint = compute_fingerprint(xp, [values[i] for i in stats.fingerprint_inputs])
        # Unlike the operator, `subtract` accepts two different dtypes in every framework.
        fingerprint = -xp.subtract(values[stats.fingerprint_changes], fingerprint)
        others = _to_vector(xp, stamp, *flags, fingerprint)
        integers = xp.concatenate([increments[:-1], counters[:1], others])

        gauges = self._gather_gauges(xp, values, loss, float_zero)
        norms = compute_norms(xp, [written.get(i, values[i]) for i in self.measured], one)
        floats = xp.concatenate([gauges, -norms, values[stats.norm_changes]])
        return written, (integers, floats, carried._replace(counters=counters))

    def _gather_gauges(
        self, xp: Any, values: Mapping[int, Tensor], loss: LossSum | None, zero: Tensor
    ) -> Tensor:
        stats = self.stats
        total, count = loss or (zero, zero)
        scale = zero if stats.loss_scale is None else values[stats.loss_scale]
        fall = values[stats.predicted_fall]
        if stats.decode_fall is not None:
            fall = stats.decode_fall(fall)
        shares = [values[position] for position in self.shares_far_over]
        share = xp.mean(xp.concatenate(shares)) if shares else zero
        norm, ratio = _select(xp, values[self.gauges], self.gauge_indices)
        return _to_vector(xp, total, count, values[stats.lr], scale, fall, share, norm, ratio)


def _to_vector(xp: Any, *scalars: Tensor) -> Tensor:
    return xp.concatenate([xp.reshape(scalar, (1,)) for scalar in scalars])


def _select(xp: Any, vector: Tensor, indices: Sequence[int | None]) -> list[Tensor]:
    """Return the elements at these indices, with 0 where an index is None."""
    return [xp.zeros_like(vector[0]) if i is None else vector[i] for i in indices]


def _repair(
    xp: Any,
    carried: CarriedState,
    buffers: list[Tensor],
    increments: Tensor,
    is_same_run: Tensor,
    one: Tensor,
) -> tuple[CarriedState, Tensor]:
    """Put back the buffers that every forward pass writes, if the call ruined them or was skipped.

    Returns:
        The next carried state, whose buffers are the repaired ones, and a flag that is set if a
        call that was not skipped had ruined them.
    """
    old_norms = compute_norms(xp, carried.buffers, one)
    new_norms = compute_norms(xp, buffers, one)
    jumps = carried.jumps_in_a_row
    steps, skipped_steps = increments[0], increments[1]
    is_regular = carried.write_frequencies > ROUTINE_WRITE_FREQUENCY
    is_skipped = (steps > 0) & (skipped_steps >= steps) & is_same_run
    is_ruined = xp.any(is_buffer_ruined(old_norms, new_norms, jumps) & is_regular) & is_same_run

    keeps_old = is_regular & (is_ruined | is_skipped)
    pairs = enumerate(zip(carried.buffers, buffers, strict=True))
    repaired = [xp.where(keeps_old[i], old, new) for i, (old, new) in pairs]
    was_written = xp.where(xp.not_equal(old_norms, new_norms), one, one * 0)
    frequencies = update_write_frequency(carried.write_frequencies, was_written)
    jumps = xp.where(is_skipped, jumps, xp.where(is_ruined, jumps + 1, jumps * 0))
    return CarriedState(carried.counters, repaired, frequencies, jumps), is_ruined & ~is_skipped
