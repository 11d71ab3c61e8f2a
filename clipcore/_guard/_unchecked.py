"""Leaving updates unchecked while they are far below their bound. docs/guard.md gives the limits.

A tensor's *use* is its change as a share of what the bound allows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._guard._step_stats import StepStats

_LOW_USE = 1 / 3
_FADING = 0.8
_USE_ON_RECHECK = 1.5
"""A tensor that is checked again starts at this use, and needs seven steps to sink to a low one."""
_STEPS_PER_SAMPLE = 32
_RATE_JUMP = 3
_SPIKE = 3
"""A step was a spike if clipping or skipping left its norm this many times smaller."""


class Checklist(NamedTuple):
    """What is done with each tensor in one step. Those that are in neither list are left alone."""

    checked: tuple[bool, ...]
    """Their changes are measured and bounded."""
    sampled: tuple[bool, ...]
    """A few of their elements show whether they should be checked again."""
    rates: Sequence[float]


def may_leave_unchecked(rule: ResolvedRule) -> bool:
    """A fixed bound promises to hold on every step, and without a limit any step may be a spike."""
    return rule.has_limit and rule.gives_way


class UpdateChecks:
    """Chooses the tensors to check. All ranks that share tensors must make the same calls."""

    def __init__(self) -> None:
        self._uses = np.empty(0)
        """For each tensor, the highest recent use, as it would be at the last step's rates."""
        self._is_due = np.empty(0, bool)
        """A tensor without a gradient owes its sample until it next steps."""
        self._low_uses: object = None
        """The last `_uses` that left nothing to check, and no sample owed."""
        self._rates: Sequence[float] = ()
        self._steps = 0

    def check_all(self) -> None:
        self._uses = np.full_like(self._uses, _USE_ON_RECHECK)

    def observe_stats(self, stats: StepStats) -> None:
        if stats.has_bad_gradients or stats.norm > _SPIKE * stats.clipped_norm:
            self.check_all()

    def checklist(self, rates: Sequence[float], is_stepped: Sequence[bool]) -> Checklist:
        """Call it before each step, with the learning rate of each of the optimizer's groups."""
        if len(is_stepped) != len(self._uses):
            self._uses = np.full(len(is_stepped), _USE_ON_RECHECK)
            self._is_due = np.zeros(len(is_stepped), bool)
        if rates != self._rates:
            self._uses = _grown(self._uses, self._rates, rates)
        self._rates = rates
        self._steps += 1
        if self._uses is self._low_uses and self._steps % _STEPS_PER_SAMPLE:
            nothing = (False,) * len(is_stepped)
            return Checklist(nothing, nothing, rates)
        stepped = np.array(is_stepped, bool)
        is_high = self._uses > _LOW_USE
        is_due = self._is_due | (self._steps % _STEPS_PER_SAMPLE == 0)
        self._is_due = is_due & ~stepped
        self._low_uses = None if is_high.any() or self._is_due.any() else self._uses
        sampled = stepped & ~is_high & is_due
        return Checklist(tuple((stepped & is_high).tolist()), tuple(sampled.tolist()), rates)

    def observe(self, listed: Checklist, uses: NDArray[np.float64]) -> None:
        """Take note of what an earlier step's checklist found."""
        if len(uses) == len(self._uses):
            found = _grown(np.fmin(uses, _USE_ON_RECHECK), listed.rates, self._rates)
            is_known = np.logical_or(listed.checked, listed.sampled)
            self._uses = np.where(is_known, np.maximum(found, _FADING * self._uses), self._uses)


def _grown(
    uses: NDArray[np.float64], before: Sequence[float], now: Sequence[float]
) -> NDArray[np.float64]:
    """Uses rise with the learning rate at once, and fall only as they are measured."""
    if len(before) != len(now):
        return np.full_like(uses, _USE_ON_RECHECK)
    rises = [
        new / old if old else math.inf for old, new in zip(before, now, strict=True) if new > old
    ]
    if not rises:
        return uses
    if max(rises) > _RATE_JUMP:  # A change that rounded away says nothing of such a rate.
        return np.full_like(uses, _USE_ON_RECHECK)
    return np.minimum(uses * max(rises), _USE_ON_RECHECK)
