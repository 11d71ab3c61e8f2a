"""Chooses the tensors whose updates a guard leaves unchecked, as they are far below their bound.

Bounding an update costs a copy of the weights, which a healthy run rarely needs. A tensor's *usage*
is its update as a share of what the bound allows. While that is low, the tensor is only sampled now
and then. docs/guard.md says what this can miss.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._guard._stats import StepStats

_LOW_USAGE = 1 / 3
_DECAY = 0.8
_INITIAL_USAGE = 1.5
"""A tensor that is checked again starts at this usage, and needs seven steps to reach a low one."""
_STEPS_PER_SAMPLE = 32
_LR_JUMP = 3
_SPIKE_FACTOR = 3
"""A step was a spike if clipping or skipping left its norm this many times smaller."""


class UpdateSelection(NamedTuple):
    """What is done with each tensor in one step. A tensor with neither flag is left alone.

    Attributes:
        checked: True for each tensor whose update is measured and bounded.
        sampled: True for each tensor of which a few elements are measured, to learn its usage.
        lrs: The learning rate of each of the optimizer's groups in that step.
    """

    checked: tuple[bool, ...]
    sampled: tuple[bool, ...]
    lrs: Sequence[float]


def may_leave_unchecked(rule: ResolvedRule) -> bool:
    """Return True if the rule allows unchecked updates.

    A fixed bound promises to hold on every step, and without a limit any step may be a spike.
    """
    return rule.has_limit and rule.is_adaptive


class UpdateSelector:
    """Chooses the tensors to check. All ranks that share tensors must make the same calls."""

    def __init__(self) -> None:
        self._usages = np.empty(0)
        """This is each tensor's highest recent usage, scaled to the last step's learning rates."""
        self._owes_sample = np.empty(0, bool)
        """A tensor that has no gradient when a sample is due is sampled at its next step."""
        self._idle_usages: object = None
        """While `_usages` is this very array, no tensor needs a check or owes a sample."""
        self._lrs: Sequence[float] = ()
        self._steps = 0

    def check_all(self) -> None:
        self._usages = np.full_like(self._usages, _INITIAL_USAGE)

    def observe_stats(self, stats: StepStats) -> None:
        """Check all tensors again after a non-finite step or a spike."""
        if stats.has_nonfinite_gradients or stats.norm > _SPIKE_FACTOR * stats.clipped_norm:
            self.check_all()

    def select(self, lrs: Sequence[float], is_stepped: Sequence[bool]) -> UpdateSelection:
        """Choose the tensors for the next step, given each optimizer group's learning rate."""
        if len(is_stepped) != len(self._usages):
            self._usages = np.full(len(is_stepped), _INITIAL_USAGE)
            self._owes_sample = np.zeros(len(is_stepped), bool)
        if lrs != self._lrs:
            self._usages = _scale_usages(self._usages, self._lrs, lrs)
        self._lrs = lrs
        self._steps += 1
        is_sampling_step = self._steps % _STEPS_PER_SAMPLE == 0
        if self._usages is self._idle_usages and not is_sampling_step:
            nothing = (False,) * len(is_stepped)
            return UpdateSelection(nothing, nothing, lrs)

        stepped = np.array(is_stepped, bool)
        is_high = self._usages > _LOW_USAGE
        needs_sample = self._owes_sample | is_sampling_step
        self._owes_sample = needs_sample & ~stepped
        self._idle_usages = None if is_high.any() or self._owes_sample.any() else self._usages
        checked, sampled = stepped & is_high, stepped & ~is_high & needs_sample
        return UpdateSelection(tuple(checked.tolist()), tuple(sampled.tolist()), lrs)

    def observe(self, selection: UpdateSelection, usages: NDArray[np.float64]) -> None:
        """Record the usages that were measured under an earlier step's selection."""
        if len(usages) == len(self._usages):
            measured = _scale_usages(np.fmin(usages, _INITIAL_USAGE), selection.lrs, self._lrs)
            recent = np.maximum(measured, _DECAY * self._usages)
            is_measured = np.logical_or(selection.checked, selection.sampled)
            self._usages = np.where(is_measured, recent, self._usages)


def _scale_usages(
    usages: NDArray[np.float64], old_lrs: Sequence[float], new_lrs: Sequence[float]
) -> NDArray[np.float64]:
    """Raise the usages along with the learning rates. They fall only when they are measured."""
    if len(old_lrs) != len(new_lrs):
        return np.full_like(usages, _INITIAL_USAGE)
    pairs = zip(old_lrs, new_lrs, strict=True)
    rises = [new / old if old else math.inf for old, new in pairs if new > old]
    if not rises:
        return usages
    # An update that rounded away says nothing about a far higher learning rate.
    if max(rises) > _LR_JUMP:
        return np.full_like(usages, _INITIAL_USAGE)
    return np.minimum(usages * max(rises), _INITIAL_USAGE)
