"""Distinguishes the user's writes to a model from the optimizer's, and both from corruption.

A guard undoes only what the optimizer did, so no rollback may cross a load or a reset. But a small
write on most steps, such as a clamp, is *routine*: it is part of training, and must not keep
recovery off. A tensor's *write frequency* is a moving average of how often it is written to.

Tensors are compared by their norms, since a write through `.data` leaves no other trace. Backends
measure the norms, and use the formulas here.
"""

import math
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clipcore._guard._stats import TensorFlags
from clipcore._types import Array

Norms: TypeAlias = NDArray[np.float64]
Outcome: TypeAlias = Literal["moved", "non-finite", "no step"]

MAX_REPAIRED_BUFFER_SIZE = 2**18
"""Buffers with more elements are mostly masks and tables. Only a rollback restores them."""
ROUTINE_WRITE_FREQUENCY = 0.15
"""Writes can be routine only at a frequency above this."""
INITIAL_WRITE_FREQUENCY = 0.16
"""A buffer starts here, so it counts as written by every forward pass until a step leaves it."""
INITIAL_JUMP_COUNT = 10**6
"""The count of jumps in a row starts so high that the first step's buffers are accepted."""

_DECAY = 0.9
_MAX_QUEUED_UPDATES = 32
_ROUTINE_SIZE = 5
"""A routine write to a weight is at most this many times the size of recent writes or updates."""
_CLAMP_SIZE = 2
_CORRUPT_GROWTH = 1e4
_MIN_NORM = 0.1
_BUFFER_JUMP = 100
_JUMPS_UNTIL_ACCEPTED = 10
_FIRST_FROZEN_CHECKS = 4


def update_write_frequency(frequency: Any, was_written: Any) -> Any:
    """Return the next write frequency. `was_written` is 0 or 1, in any framework's arrays."""
    return _DECAY * frequency + (1 - _DECAY) * was_written


def is_buffer_ruined(before: Array, now: Array, jumps_in_a_row: Array) -> Array:
    """Flag the buffers whose norm turned non-finite or jumped in a step, in any framework's arrays.

    A jump that keeps coming back is accepted, as it shows the true scale of the data.
    """
    turned_nonfinite = (before < math.inf) & ~(now < math.inf)
    is_jump_new = jumps_in_a_row < _JUMPS_UNTIL_ACCEPTED
    is_ruined: Array = turned_nonfinite | (has_jumped(before, now) & is_jump_new)
    return is_ruined


def has_jumped(before: Any, now: Any) -> Any:
    """Compare a buffer's norms, as numbers or in any framework's arrays."""
    return now > _BUFFER_JUMP * (before + 1)


def is_corrupt(before: Norms, now: Norms) -> NDArray[np.bool_]:
    """Flag the tensors whose norm has turned non-finite, or has grown 10,000-fold."""
    with np.errstate(all="ignore"):
        return np.isfinite(before) & ~(now < _CORRUPT_GROWTH * np.maximum(before, _MIN_NORM))


class WriteDetector:
    """Follows the norms of a fixed list of tensors: first the weights, and then the buffers.

    Args:
        norms: The tensors' norms at the start.
        weight_count: How many of the tensors are weights.
        tolerance: The relative error with which the norms are measured.

    Attributes:
        norms: The last healthy norms. A corrupt tensor keeps its old one, and so is found again.
    """

    def __init__(self, norms: Norms, weight_count: int, tolerance: float) -> None:
        self.norms = norms
        self._tolerance = tolerance
        self._weight_count = weight_count
        self._is_buffer = np.arange(len(norms)) >= weight_count
        self._frequencies = np.where(self._is_buffer, INITIAL_WRITE_FREQUENCY, 0.0)
        self._state_frequency = 0.0
        self._usual_writes = np.zeros(len(norms))
        self._usual_updates = np.zeros(len(norms))
        self._is_first_step = True
        """The first norms may come after a forward pass, whose writes then go unseen."""
        self._queued_updates: tuple[Norms, ...] = ()
        """The updates of steps without a write are learned from in blocks, to save time."""

    def observe_plain_step(self, before: Norms, after: Norms) -> float | None:
        """Record a step at little cost, if only the optimizer and forward passes have written.

        Returns:
            How far the step moved the vector of norms, or None if the step needs `observe`.
        """
        count = self._weight_count
        if self._is_first_step or before[:count].tobytes() != self.norms[:count].tobytes():
            return None
        updates = after - before
        if not math.isfinite(distance := math.sqrt(updates.dot(updates))):
            return None
        if count < len(after):
            last, now, frequencies = self.norms[count:], after[count:], self._frequencies[count:]
            if not math.isfinite(last.dot(now)):
                return None
            is_written = np.abs(now - last) > self._tolerance * np.maximum(last, now)
            if (frequencies[is_written] <= ROUTINE_WRITE_FREQUENCY).any():
                return None
            frequencies[:] = update_write_frequency(frequencies, is_written)
        self.norms, self._queued_updates = after, (*self._queued_updates, updates)
        if len(self._queued_updates) == _MAX_QUEUED_UPDATES:
            self._learn_from_queue()
        return distance

    @np.errstate(all="ignore")
    def observe(
        self, norms: Norms, updates: Norms, outcome: Outcome, *, was_state_written: bool
    ) -> TensorFlags:
        """Compare the norms with the last ones. `updates` is what the optimizer added to each."""
        if self._queued_updates:
            self._learn_from_queue()
        last = self.norms
        has_moved = outcome == "moved"
        updates = np.where(np.isfinite(updates), updates, norms - last)
        writes = norms - updates - last
        is_finite, was_finite = np.isfinite(norms), np.isfinite(last)
        is_frequent = self._frequencies > ROUTINE_WRITE_FREQUENCY
        flags = TensorFlags.NONE

        # First find corruption. A table of scores may hold inf by design, so a buffer that forward
        # passes leave alone is corrupt only if the step was non-finite too.
        turned_nonfinite = was_finite & ~is_finite
        is_harmless = self._is_buffer & ~is_frequent & (outcome != "non-finite")
        is_huge = is_finite & ~self._is_buffer & is_corrupt(last, np.minimum(norms, last + writes))
        if (turned_nonfinite & ~is_harmless).any():
            flags |= TensorFlags.NONFINITE_WEIGHTS
        if is_huge.any():
            flags |= TensorFlags.HUGE_VALUES
        keeps_old_norm = is_huge | (turned_nonfinite & ~(is_harmless & has_moved))

        # Then find the writes that are not routine.
        is_compared = is_finite & was_finite & ~keeps_old_norm
        sizes = np.where(is_compared, np.abs(writes), 0.0)
        is_written = sizes > self._tolerance * np.where(is_compared, np.maximum(last, norms), 0.0)
        recent = np.maximum(self._usual_updates, np.where(is_compared, np.abs(updates), 0.0))
        max_routine = _ROUTINE_SIZE * np.maximum(self._usual_writes, recent.max(initial=0.0))
        is_routine = is_frequent & (self._is_buffer | (sizes <= max_routine))
        # A clamp takes back a part of the last update, on whichever steps that goes too far.
        is_routine |= (writes < 0) & (sizes <= _CLAMP_SIZE * recent)
        if (is_written & ~is_routine).any() or ((is_finite != was_finite) & ~keeps_old_norm).any():
            flags |= TensorFlags.WEIGHTS_WRITTEN
        if was_state_written and self._state_frequency <= ROUTINE_WRITE_FREQUENCY:
            flags |= TensorFlags.STATE_WRITTEN

        # Last, update the moving averages. They decay only on a step that moved the weights.
        frequencies = update_write_frequency(self._frequencies, is_written)
        is_whole_step = has_moved and not self._is_first_step
        self._frequencies = np.where(is_written | is_whole_step, frequencies, self._frequencies)
        self._is_first_step &= not has_moved
        if was_state_written or has_moved:
            self._state_frequency = update_write_frequency(self._state_frequency, was_state_written)
        decay = _DECAY if has_moved else 1.0
        self._usual_writes = np.maximum(decay * self._usual_writes, sizes)
        self._usual_updates = decay * recent
        self.norms = np.where(keeps_old_norm, last, norms)
        return flags

    def _learn_from_queue(self) -> None:
        """Update the moving averages as if `observe` had been called for each queued step."""
        updates, self._queued_updates = self._queued_updates, ()
        decays = _DECAY ** np.arange(len(updates), 0, -1)
        largest = (np.abs(updates) * decays[:, None]).max(axis=0)
        self._usual_updates = np.maximum(decays[0] * self._usual_updates, largest)
        self._usual_writes = decays[0] * self._usual_writes
        self._frequencies[: self._weight_count] *= decays[0]  # The buffers' are up to date.
        self._state_frequency *= decays[0]


class FrozenWeights:
    """Finds the frozen weights that keep changing, as those of an EMA teacher do.

    Only those go into snapshots, so that a large frozen model costs no memory. A backend measures
    the frozen weights in the first steps, and then at each snapshot.

    Attributes:
        changing: The keys of the weights that have changed in two measurements in a row.
    """

    def __init__(self) -> None:
        self.changing: set[int] = set()
        self._norms: dict[int, float] = {}
        self._changed_last_time: set[int] = set()
        self._checks = 0

    def is_starting(self) -> bool:
        """Return True while the weights should be measured at every step."""
        return self._checks < _FIRST_FROZEN_CHECKS

    def observe(self, norms: dict[int, float]) -> bool:
        """Record the norms, under any keys, and return True if `changing` has grown."""
        changed = {key for key, norm in norms.items() if abs(norm - self._norms.get(key, norm)) > 0}
        new = (changed & self._changed_last_time) - self.changing
        self.changing |= new
        self._norms, self._changed_last_time = norms, changed
        self._checks += 1
        return bool(new)
