"""Checks for faults that no rollback can cure, such as weights that do not move.

Each check sets a `Fault` in the guard's log, and withdraws it when it no longer holds. The faults
change no decision of the guard. `_report/_findings.py` turns them into warnings and sentences.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from clipcore._guard._log import GuardLog
from clipcore._guard._record import Fault
from clipcore._guard._stats import StepStats, WeightStats

SAMPLE_SIZE = 256
"""About this many elements of each 16-bit weight show whether its updates round away."""

_FIRST_CHECKS = (1, 20, 50)
_STEPS_PER_CHECK = 100
_STEPS_WITHOUT_UPDATES = 40
_STEPS_OF_ROUNDING = 40
_STEPS_WITHOUT_GRADIENT = 90
"""This is long, since tasks that take turns leave some weights idle for a while."""
_SHARE_NEVER_REACHED = 0.1
"""Many healthy models have a small part that no gradient reaches, such as BERT's pooler."""
_SHARE_NO_LONGER_REACHED = 0.5
_STEPS_AT_ZERO_LR = 20
_STEPS_BEFORE_FIRST_LR = 100
"""optax shows no learning rate while it accumulates the gradients of the first update."""
_STEPS_AT_NEGATIVE_LR = 2
_MAX_LOSS_SCALE_DROP = 16
_LOSSES_AFTER_RESUME = 5


class LossScaleCheck:
    """Finds a loss scale that keeps falling.

    A healthy scale finds its level and stays near it. A NaN that is no overflow drains it.
    """

    def __init__(self, highest: float = 0.0) -> None:
        self._highest = self._last = highest
        self._falling_since: int | None = None

    def observe(self, step: int, scale: float) -> Fault | None:
        """Record the scale of a step that was not dropped, and return a fault if it is too low."""
        if scale > self._last:
            self._falling_since = None
        elif scale < self._last and self._falling_since is None:
            self._falling_since = step
        self._highest, self._last = max(self._highest, scale), scale
        if scale < min(1, self._highest / _MAX_LOSS_SCALE_DROP):
            return Fault(self._falling_since or step, values=(self._highest, scale))
        return None


class RunChecks:
    """Checks one run, from its start or from a resume.

    Attributes:
        wants_samples: False once the weights' updates have proved not to round away.
    """

    def __init__(self, log: GuardLog) -> None:
        self.wants_samples = True
        self._log = log
        self._updates = 0
        self._loss_scale = LossScaleCheck()
        self._lr = self._lr_at_last_check = 0.0
        self._has_had_positive_lr = False
        self._steps_without_positive_lr = 0
        self._last_changes: dict[str, dict[str, tuple[object, int, int]]] = {}
        """This holds each check's value for each weight, and its first step and update count."""
        self._first_samples: dict[str, tuple[NDArray[np.float64], int, int]] = {}
        """This holds each weight's first sample, and the step and update count at that time."""
        losses = log.curve.means().loss
        self._losses_before_resume = losses[np.isfinite(losses)]
        self._first_losses: list[tuple[int, float]] = []

    @staticmethod
    def is_due(step: int) -> bool:
        """Return True if the weights should be checked. Steps count from 1, also after a resume."""
        return step in _FIRST_CHECKS or step % _STEPS_PER_CHECK == 0

    def observe(self, stats: StepStats) -> None:
        """Run the checks that need only the stats of each step."""
        if not stats.has_moved_weights():
            return
        self._lr = stats.lr
        self._updates += stats.steps - stats.skipped_steps
        self._check_lr(stats)
        if stats.loss_scale:
            fault = self._loss_scale.observe(stats.step, stats.loss_scale)
            self._log.set_fault("loss scale", fault)
        if stats.loss is not None and len(self._first_losses) < _LOSSES_AFTER_RESUME:
            self._first_losses.append((stats.step, stats.loss))
            if len(self._first_losses) == _LOSSES_AFTER_RESUME:
                self._check_resume()

    def observe_weights(self, step: int, weights: Sequence[WeightStats]) -> None:
        """Run the checks that need the stats of each weight."""
        outside = {w.name: w.norm_outside for w in weights if w.norm_outside is not None}
        without_lr = {w.name: True for w in weights if w.lr <= 0}
        for kind, values in (("not in optimizer", outside), ("group rate", without_lr)):
            self._set_fault(kind, self._find_unchanged(kind, step, values, _STEPS_WITHOUT_UPDATES))
        uncleared = [w.uncleared_since for w in weights if w.uncleared_since]
        self._log.set_fault("uncleared", Fault(uncleared[0]) if uncleared else None)
        trained = [w for w in weights if w.norm_outside is None]
        self._check_gradients(step, trained)
        if self.wants_samples:
            self._check_rounding(step, trained)

    def _check_lr(self, stats: StepStats) -> None:
        if stats.lr > 0 or stats.norm == 0:
            self._has_had_positive_lr |= stats.lr > 0
            self._steps_without_positive_lr = 0
            self._log.set_fault("zero rate", None)
            self._log.set_fault("negative rate", None)
            return
        self._steps_without_positive_lr += stats.steps
        kind, patience = "negative rate", _STEPS_AT_NEGATIVE_LR
        if stats.lr == 0:
            kind = "zero rate"
            patience = _STEPS_AT_ZERO_LR if self._has_had_positive_lr else _STEPS_BEFORE_FIRST_LR
        if self._steps_without_positive_lr >= patience:
            self._log.set_fault(kind, Fault(stats.step - self._steps_without_positive_lr + 1))

    def _check_resume(self) -> None:
        """Find a resume without the weights, which takes the loss most of the way to its start."""
        earlier = self._losses_before_resume
        if len(earlier) < 2 * _LOSSES_AFTER_RESUME or earlier.min() < 0:
            return
        steps, losses = zip(*self._first_losses, strict=True)
        first = max(float(np.median(earlier[:3])), self._log.record.first_loss or 0.0)
        recent = earlier[-2 * _LOSSES_AFTER_RESUME :]
        before, now = float(np.median(recent)), float(np.median(losses))
        is_beyond_noise = now - before > 4 * max(np.std(recent), np.std(losses))
        if is_beyond_noise and math.isfinite(now) and now > (first + before) / 2 > before:
            self._log.set_fault("resume", Fault(steps[0], values=(before, now)))

    def _check_gradients(self, step: int, weights: Sequence[WeightStats]) -> None:
        """Find the weights that get no gradient, or only zeros."""
        activity = {w.name: w.activity for w in weights}
        idle_since = self._find_unchanged("gradient", step, activity, _STEPS_WITHOUT_GRADIENT)
        idle = [w for w in weights if w.name in idle_since]
        active = [w for w in weights if w.name not in idle_since]
        never_reached = [w for w in idle if w.activity == 0]
        # A gradient that has turned None belongs to a part that this phase of the run leaves out.
        # If all have stopped, the norm has collapsed, which is a finding of its own.
        stopped = [w for w in idle if w.has_gradient] if active else []
        size, unused = _count_elements(weights), _drop_experts(never_reached, active)
        if _count_elements(_drop_experts(stopped, active)) > _SHARE_NO_LONGER_REACHED * size:
            fault_kind, faulty = "zero gradient", stopped
        elif _count_elements(unused) > _SHARE_NEVER_REACHED * size:
            fault_kind = "zero gradient" if never_reached[0].has_gradient else "no gradient"
            faulty = never_reached
        else:
            fault_kind, faulty = "unused", unused
        first_steps = {w.name: idle_since[w.name] for w in faulty}
        for kind in ("zero gradient", "no gradient", "unused"):
            self._set_fault(kind, first_steps if kind == fault_kind else {})

    def _check_rounding(self, step: int, weights: Sequence[WeightStats]) -> None:
        """Find 16-bit weights whose updates round away.

        Rounding stops a tensor's large elements, and not its small ones. That distinguishes it from
        an embedding's unused rows, and from a tensor that is frozen.
        """
        is_warming_up = self._lr > self._lr_at_last_check
        self._lr_at_last_check = self._lr
        rounded_since, moving, has_evidence = {}, [], False
        for weight in weights:
            if weight.sample is None:
                moving.append(weight)
                continue
            now = weight.sample, step, self._updates
            first, first_step, first_updates = self._first_samples.setdefault(weight.name, now)
            is_too_early = self._updates - first_updates < _STEPS_OF_ROUNDING
            if is_too_early or len(first) != len(weight.sample):
                continue
            has_evidence = True
            has_changed = (first != weight.sample)[np.argsort(np.abs(first))]
            if has_changed.any():
                moving.append(weight)
                small, large = has_changed[: len(first) // 4 + 1], has_changed[len(first) // 2 :]
                if large.mean() < small.mean() / 3:
                    rounded_since[weight.name] = first_step
        if has_evidence and not is_warming_up:
            rounded = [w for w in moving if w.name in rounded_since]
            self.wants_samples = _count_elements(rounded) > _count_elements(moving) / 2
            self._set_fault("rounding", rounded_since if self.wants_samples else {})
        elif not self._first_samples:  # The run may have resumed in a wider dtype.
            self._log.set_fault("rounding", None)

    def _find_unchanged(
        self, check: str, step: int, values: Mapping[str, object], min_updates: int
    ) -> dict[str, int]:
        """Return the weights whose value has lasted `min_updates`, each with its first step."""
        earlier, changes, unchanged = self._last_changes.get(check, {}), {}, {}
        for name, value in values.items():
            is_same = name in earlier and earlier[name][0] == value
            changes[name] = earlier[name] if is_same else (value, step, self._updates)
            _, first_step, first_updates = changes[name]
            if self._updates - first_updates >= min_updates:
                unchanged[name] = first_step
        self._last_changes[check] = changes
        return unchanged

    def _set_fault(self, kind: str, steps: Mapping[str, int]) -> None:
        """Set a fault in the named weights, from the earliest of their steps, or withdraw it."""
        fault = Fault.in_tensors(min(steps.values()), list(steps)) if steps else None
        self._log.set_fault(kind, fault)


def _count_elements(weights: Sequence[WeightStats]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def _drop_experts(idle: Sequence[WeightStats], active: Sequence[WeightStats]) -> list[WeightStats]:
    """Leave out the idle weights that are one of several alternatives, such as experts or heads.

    Such a weight has the shape of an active one, and the same name but for one part in the middle.
    """

    def name_patterns(weight: WeightStats) -> set[object]:
        parts = weight.name.replace("/", ".").split(".")
        return {(weight.shape, *parts[:i], "", *parts[i + 1 :]) for i in range(1, len(parts) - 1)}

    if not idle:
        return []
    active_patterns = {pattern for weight in active for pattern in name_patterns(weight)}
    return [
        weight
        for weight in idle
        if "expert" not in weight.name.lower()
        and not weight.name.endswith("]")  # Such a name belongs to a slice of a stacked tensor.
        and active_patterns.isdisjoint(name_patterns(weight))
    ]
