"""Damage that no loss shows, such as an inf in Adam's moments, which makes every update 0."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from clipcore._types import Array

LARGEST_WATCHED_BUFFER = 2**18
"""Larger buffers are mostly masks and tables. They go back only with a snapshot."""

_HUGE_RISE = 1e12
"""That of a second moment whose gradients have grown a millionfold."""
_WEIGHT_JUMP = 30
_BUFFER_JUMP = 100
_JUMPS_UNTIL_BELIEVED = 10


def have_weights_leapt(before: Array, now: Array) -> Array:
    """From their norms at two steps in a row, which are 0 if not taken. No bounded update does it.

    A huge weight may show in the loss of only a few batches.
    """
    has_leapt: Array = (before > 0) & (now > _WEIGHT_JUMP * (before + 1))
    return has_leapt


def is_buffer_ruined(before: Array, now: Array, times_in_a_row: Array | None) -> Array:
    """From buffers' norms around one step. Each framework's arrays have these operators.

    A jump that keeps coming back is the data's true scale, and so is that of the first step, which
    has no `times_in_a_row`.
    """
    is_lost: Array = (before < math.inf) & ~(now < math.inf)
    if times_in_a_row is None:
        return is_lost
    has_jumped = now > _BUFFER_JUMP * (before + 1)
    is_ruined: Array = is_lost | (has_jumped & (times_in_a_row < _JUMPS_UNTIL_BELIEVED))
    return is_ruined


class Extent(NamedTuple):
    """Of a snapshot's weights, or of its optimizer's state."""

    nonfinite_tensors: int
    largest: float

    @staticmethod
    def of(peaks: Sequence[float]) -> "Extent":
        """From each tensor's largest magnitude, or its norm."""
        finite = [peak for peak in peaks if math.isfinite(peak)]
        return Extent(len(peaks) - len(finite), max(finite, default=0.0))

    def is_damaged_since(self, trusted: "Extent") -> bool:
        """A mask may hold inf from the start, and an optimizer has no state before it steps."""
        if self.nonfinite_tensors > trusted.nonfinite_tensors:
            return True
        return trusted.largest > 0 and self.largest > _HUGE_RISE * max(trusted.largest, 1.0)
