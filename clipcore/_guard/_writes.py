"""Telling the user's changes to a model from the optimizer's, and both from corruption.

Tensors are compared by their norms, since a write through `.data` leaves no other trace.
"""

import math
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clipcore._guard._step_stats import Findings
from clipcore._types import Array

Norms: TypeAlias = NDArray[np.float64]
Outcome: TypeAlias = Literal["moved", "non-finite", "no step"]

LARGEST_REPAIRED_BUFFER = 2**18
"""Larger buffers are mostly masks and tables. Only a rollback restores them."""
HABITUAL = 0.15
"""A tensor is written habitually if the moving average of how often that happens is above this."""
FIRST_HABIT = 0.16
"""A buffer counts as written by every forward pass until one step has left it alone."""
FIRST_JUMP_COUNT = 10**6
"""The initial count of jumps in a row, so high that the first step's buffers are accepted."""

_FADING = 0.9
_PLAIN_STEPS_IN_A_BLOCK = 32
_ROUTINE_SIZE = 5
_CLAMPED_SIZE = 2
_CORRUPT_GROWTH = 1e4
_SMALLEST_NORM = 0.1
_BUFFER_JUMP = 100
_JUMPS_UNTIL_BELIEVED = 10
_FIRST_FROZEN_CHECKS = 4


def next_habit(habit: Any, was_written: Any) -> Any:
    """Update the moving average. `was_written` is 0 or 1, in any framework's arrays."""
    return _FADING * habit + (1 - _FADING) * was_written


def is_buffer_ruined(before: Array, now: Array, jumps_in_a_row: Array) -> Array:
    """Judge buffers by their norms around one step, in any framework's arrays.

    A jump that keeps coming back is the true scale of the data.
    """
    is_lost = (before < math.inf) & ~(now < math.inf)
    has_jumped = now > _BUFFER_JUMP * (before + 1)
    is_ruined: Array = is_lost | (has_jumped & (jumps_in_a_row < _JUMPS_UNTIL_BELIEVED))
    return is_ruined


def is_corrupt(before: Norms, now: Norms) -> NDArray[np.bool_]:
    """Whether each tensor has become non-finite, or has grown 10,000-fold."""
    with np.errstate(all="ignore"):
        return np.isfinite(before) & ~(now < _CORRUPT_GROWTH * np.maximum(before, _SMALLEST_NORM))


class WriteDetector:
    """Follows the norms of a fixed list of tensors: first the weights, and then the buffers.

    Args:
        norms: The tensors' norms at the start.
        weight_count: How many of the tensors are weights.
        tolerance: The relative error with which the norms are measured.
    """

    def __init__(self, norms: Norms, weight_count: int, tolerance: float) -> None:
        self.norms = norms
        """The last sound norms. A corrupt tensor keeps its old one, and so is found again."""
        self._tolerance = tolerance
        self._is_buffer = np.arange(len(norms)) >= weight_count
        self._habits = np.where(self._is_buffer, FIRST_HABIT, 0.0)
        self._usual_writes = np.zeros(len(norms))
        self._usual_updates = np.zeros(len(norms))
        self._state_habit = 0.0
        self._is_first_step = True
        """The first norms may come after a forward pass, whose writes then go unseen."""
        self._plain_updates: tuple[Norms, ...] = ()

    def observe_plain_step(self, before: Norms, after: Norms) -> float | None:
        """Take a step at little cost, if only the optimizer has written since the last one.

        Returns:
            How far the step moved the vector of norms, or None if it needs `observe`.
        """
        if self._is_first_step or before.tobytes() != self.norms.tobytes():
            return None
        updates = after - before
        if not math.isfinite(distance := math.sqrt(updates.dot(updates))):
            return None
        self.norms, self._plain_updates = after, (*self._plain_updates, updates)
        if len(self._plain_updates) == _PLAIN_STEPS_IN_A_BLOCK:
            self._learn_from_plain_steps()
        return distance

    def _learn_from_plain_steps(self) -> None:
        updates, self._plain_updates = self._plain_updates, ()
        fading = _FADING ** np.arange(len(updates), 0, -1)
        latest = (np.abs(updates) * fading[:, None]).max(axis=0)
        self._usual_updates = np.maximum(fading[0] * self._usual_updates, latest)
        self._usual_writes = fading[0] * self._usual_writes
        self._habits = fading[0] * self._habits
        self._state_habit *= fading[0]

    @np.errstate(all="ignore")
    def observe(
        self, norms: Norms, updates: Norms, outcome: Outcome, *, was_state_written: bool
    ) -> Findings:
        """Compare the norms with the last ones. `updates` is what the optimizer added to each."""
        if self._plain_updates:
            self._learn_from_plain_steps()
        last = self.norms
        has_moved = outcome == "moved"
        updates = np.where(np.isfinite(updates), updates, norms - last)
        writes = norms - updates - last
        is_finite, was_finite = np.isfinite(norms), np.isfinite(last)
        is_habit = self._habits > HABITUAL

        # A table of scores may hold inf by design, so a buffer has to show that it does harm.
        is_lost = was_finite & ~is_finite
        is_harmless = self._is_buffer & ~is_habit & (outcome != "non-finite")
        is_huge = is_finite & ~self._is_buffer & is_corrupt(last, np.minimum(norms, last + writes))
        found = Findings.NONFINITE_WEIGHTS if (is_lost & ~is_harmless).any() else Findings.NONE
        if is_huge.any():
            found |= Findings.HUGE_VALUES
        is_kept = is_huge | (is_lost & ~(is_harmless & has_moved))

        is_compared = is_finite & was_finite & ~is_kept
        sizes = np.where(is_compared, np.abs(writes), 0.0)
        is_written = sizes > self._tolerance * np.where(is_compared, np.maximum(last, norms), 0.0)
        recent = np.maximum(self._usual_updates, np.where(is_compared, np.abs(updates), 0.0))
        largest_routine = _ROUTINE_SIZE * np.maximum(self._usual_writes, recent.max(initial=0.0))
        is_routine = is_habit & (self._is_buffer | (sizes <= largest_routine))
        # A clamp takes back a part of the last update, on whichever steps that goes too far.
        is_routine |= (writes < 0) & (sizes <= _CLAMPED_SIZE * recent)
        if (is_written & ~is_routine).any() or ((is_finite != was_finite) & ~is_kept).any():
            found |= Findings.WEIGHTS_WRITTEN
        if was_state_written and self._state_habit <= HABITUAL:
            found |= Findings.STATE_WRITTEN

        fading = _FADING if has_moved else 1.0
        habits = next_habit(self._habits, is_written)
        is_left_alone = has_moved and not self._is_first_step
        self._habits = np.where(is_written | is_left_alone, habits, self._habits)
        self._is_first_step &= not has_moved
        if was_state_written or has_moved:
            self._state_habit = next_habit(self._state_habit, was_state_written)
        self._usual_writes = np.maximum(fading * self._usual_writes, sizes)
        self._usual_updates = fading * recent
        self.norms = np.where(is_kept, last, norms)
        return found


class FrozenWeights:
    """Finds the frozen weights that keep changing, as those of an EMA teacher do.

    Only they go into snapshots, so that a large frozen model costs no memory. They are measured
    in the first steps, and then at each snapshot.
    """

    def __init__(self) -> None:
        self.changing: set[int] = set()
        self._norms: dict[int, float] = {}
        self._changed_last_time: set[int] = set()
        self._checks = 0

    def is_starting(self) -> bool:
        return self._checks < _FIRST_FROZEN_CHECKS

    def observe(self, norms: dict[int, float]) -> bool:
        """Take the norms by any key. Returns whether `changing` has grown."""
        changed = {key for key, norm in norms.items() if abs(norm - self._norms.get(key, norm)) > 0}
        new = (changed & self._changed_last_time) - self.changing
        self.changing |= new
        self._norms, self._changed_last_time = norms, changed
        self._checks += 1
        return bool(new)
