"""A summary of the sizes of a run's tensors, by which a snapshot is checked for damage."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from clipcore._guard._step_stats import Findings

_HUGE_RISE = 1e12
"""A second moment rises this many times when the gradients grow a millionfold."""


class Extent(NamedTuple):
    """A summary of some tensors' sizes. It shows damage that no loss does.

    An inf in Adam's second moment, for example, makes every update 0.
    """

    nonfinite_tensors: int
    largest: float

    @staticmethod
    def of(norms: Sequence[float]) -> "Extent":
        finite = [norm for norm in norms if math.isfinite(norm)]
        return Extent(len(norms) - len(finite), max(finite, default=0.0))


class Extents(NamedTuple):
    weights: Extent
    state: Extent

    def damage_since(self, trusted: "Extents") -> Findings:
        """A mask may hold inf from the start, and an optimizer has no state before it steps."""
        found = Findings.NONE
        kinds = Findings.NONFINITE_WEIGHTS, Findings.NONFINITE_STATE
        for now, before, kind in zip(self, trusted, kinds, strict=True):
            if now.nonfinite_tensors > before.nonfinite_tensors:
                found |= kind
            if before.largest > 0 and now.largest > _HUGE_RISE * max(before.largest, 1.0):
                found |= Findings.HUGE_VALUES
        return found
