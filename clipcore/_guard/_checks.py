"""What a guard checks for the report alone: whether the weights move, and the loss scale.

Each check notes a `Fault` in the guard's record, and removes it when it no longer holds.
`_report/_findings.py` turns the faults into sentences.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipcore._guard._log import GuardLog
from clipcore._guard._record import Fault
from clipcore._guard._step_stats import StepStats

SAMPLE_SIZE = 256
"""About this many elements of each 16-bit weight show whether its updates round away."""

_FIRST_CHECKS = (1, 20, 50)
_STEPS_PER_CHECK = 100
_STEPS_WITHOUT_UPDATES = 40
_STEPS_OF_ROUNDING = 40
_STEPS_WITHOUT_GRADIENT = 90
"""It is long, since tasks that take turns leave some weights idle for a while."""
_SHARE_NEVER_REACHED = 0.1
"""Many healthy models have a small unused part, such as BERT's pooler."""
_SHARE_NO_LONGER_REACHED = 0.5
_STEPS_AT_ZERO_RATE = 20
_STEPS_BEFORE_FIRST_RATE = 100
"""optax shows no learning rate while it accumulates the gradients of the first update."""
_STEPS_AT_NEGATIVE_RATE = 2
_DRAINED = 16
_LOSSES_AFTER_RESUME = 5


class WeightStats(NamedTuple):
    """What a backend knows of one weight that is not frozen.

    Attributes:
        activity: A number that is 0 until the weight has had a gradient other than zeros, and that
            changes with each further one. It is NaN for a weight that the rule excludes.
        has_gradient: False if the gradient is None, as opposed to zeros.
        keeps_gradient_since: The step from which the gradient was never cleared, or 0.
        rate: The learning rate of the weight's group.
        norm_outside: The weight's norm, if it has a gradient and is not in the optimizer.
        sample: Some of the elements, if the weight has 16 bits and the checks want samples.
    """

    name: str
    shape: tuple[int, ...]
    activity: float = math.nan
    has_gradient: bool = True
    keeps_gradient_since: int = 0
    rate: float = 1.0
    norm_outside: float | None = None
    sample: NDArray[np.float64] | None = None


class _Since(NamedTuple):
    """A value, with the step and the count of updates at the first check that saw it."""

    value: object
    step: int
    updates: int


class LossScaleCheck:
    """A healthy loss scale finds its level and stays near it. NaN from elsewhere drains it."""

    def __init__(self, highest: float = 0.0) -> None:
        self._highest = self._last = highest
        self._falling_since: int | None = None

    def observe(self, step: int, scale: float) -> Fault | None:
        """Take the scale of a step that was not dropped."""
        if scale > self._last:
            self._falling_since = None
        elif scale < self._last and self._falling_since is None:
            self._falling_since = step
        self._highest, self._last = max(self._highest, scale), scale
        if scale < min(1, self._highest / _DRAINED):
            return Fault(self._falling_since or step, values=(self._highest, scale))
        return None


class RunChecks:
    """Checks one run, from its start or from a resume.

    Attributes:
        wants_samples: It is False once the weights' updates have proved not to round away.
    """

    def __init__(self, log: GuardLog) -> None:
        self.wants_samples = True
        self._log = log
        self._updates = 0
        self._last = StepStats(0)
        self._loss_scale = LossScaleCheck()
        self._has_had_a_rate = False
        self._steps_without_a_rate = 0
        self._unchanged: dict[str, dict[str, _Since]] = {}
        self._first_samples: dict[str, tuple[NDArray[np.float64], _Since]] = {}
        self._rate_at_last_check = 0.0
        self._losses_before_resume = log.curve.means().finite_losses()
        self._first_losses: list[tuple[int, float]] = []

    @staticmethod
    def is_due(step: int) -> bool:
        """Whether to check the weights. Steps count from 1, from the start or the resume."""
        return step in _FIRST_CHECKS or step % _STEPS_PER_CHECK == 0

    def observe(self, stats: StepStats) -> None:
        if not stats.has_moved_weights():
            return
        self._last = stats
        self._updates += stats.steps - stats.skipped_steps
        self._check_rate(stats)
        if stats.loss_scale:
            self._log.note("loss scale", self._loss_scale.observe(stats.step, stats.loss_scale))
        if stats.loss is not None and len(self._first_losses) < _LOSSES_AFTER_RESUME:
            self._first_losses.append((stats.step, stats.loss))
            if len(self._first_losses) == _LOSSES_AFTER_RESUME:
                self._check_resume()

    def observe_weights(self, step: int, weights: Sequence[WeightStats]) -> None:
        outside = {
            each.name: each.norm_outside for each in weights if each.norm_outside is not None
        }
        rates = {each.name: True for each in weights if each.rate <= 0}
        for kind, values in (("not in optimizer", outside), ("group rate", rates)):
            still = self._unchanged_for(_STEPS_WITHOUT_UPDATES, kind, step, values)
            self._log.note(kind, _fault_of(still))
        kept = [each.keeps_gradient_since for each in weights if each.keeps_gradient_since]
        self._log.note("uncleared", Fault(kept[0]) if kept else None)
        trained = [each for each in weights if each.norm_outside is None]
        self._check_gradients(step, trained)
        if self.wants_samples:
            self._check_rounding(step, trained)

    def _check_rate(self, stats: StepStats) -> None:
        if stats.rate > 0 or stats.norm == 0:
            self._has_had_a_rate |= stats.rate > 0
            self._steps_without_a_rate = 0
            self._log.note("zero rate", None)
            self._log.note("negative rate", None)
            return
        self._steps_without_a_rate += stats.steps
        patience = _STEPS_AT_ZERO_RATE if self._has_had_a_rate else _STEPS_BEFORE_FIRST_RATE
        if self._steps_without_a_rate >= (_STEPS_AT_NEGATIVE_RATE if stats.rate else patience):
            since = stats.step - self._steps_without_a_rate + 1
            self._log.note("negative rate" if stats.rate else "zero rate", Fault(since))

    def _check_resume(self) -> None:
        """Weights that were not loaded take the loss most of the way back to its first value."""
        earlier = self._losses_before_resume
        if len(earlier) < 2 * _LOSSES_AFTER_RESUME or earlier.min() < 0:
            return
        steps, losses = zip(*self._first_losses, strict=True)
        first = max(float(np.median(earlier[:3])), self._log.record.first_loss or 0.0)
        recent = earlier[-2 * _LOSSES_AFTER_RESUME :]
        before, now = float(np.median(recent)), float(np.median(losses))
        is_clear = now - before > 4 * max(np.std(recent), np.std(losses))
        if is_clear and math.isfinite(now) and now > (first + before) / 2 > before:
            self._log.note("resume", Fault(steps[0], values=(before, now)))

    def _check_gradients(self, step: int, weights: Sequence[WeightStats]) -> None:
        activity = {each.name: each.activity for each in weights}
        idle = self._unchanged_for(_STEPS_WITHOUT_GRADIENT, "gradient", step, activity)
        never = [each for each in weights if each.name in idle and each.activity == 0]
        # A gradient that has turned None belongs to a part that this phase of the run leaves out.
        # If all have stopped, the norm has collapsed, which is a finding of its own.
        stopped = [each for each in weights if each.name in idle and each.has_gradient]
        stopped = stopped if len(idle) < len(weights) else []
        active = [each for each in weights if each.name not in idle]
        size = _size_of(weights)
        if _size_of(_without_experts(stopped, active)) > _SHARE_NO_LONGER_REACHED * size:
            found = {"zero gradient": stopped}
        elif _size_of(_without_experts(never, active)) > _SHARE_NEVER_REACHED * size:
            found = {"zero gradient" if never[0].has_gradient else "no gradient": never}
        else:
            found = {"unused": _without_experts(never, active)}
        for kind in ("zero gradient", "no gradient", "unused"):
            self._log.note(kind, _fault_of({w.name: idle[w.name] for w in found.get(kind, ())}))

    def _check_rounding(self, step: int, weights: Sequence[WeightStats]) -> None:
        """Rounding stops a tensor's large elements, and not its small ones.

        That tells it from an embedding's unused rows, and from a tensor that is frozen.
        """
        is_warming_up = self._last.rate > self._rate_at_last_check
        self._rate_at_last_check = self._last.rate
        rounded, moved, has_evidence = {}, [], False
        for weight in weights:
            if weight.sample is None:
                moved.append(weight)
                continue
            new = weight.sample, _Since(None, step, self._updates)
            first, since = self._first_samples.setdefault(weight.name, new)
            if self._updates - since.updates < _STEPS_OF_ROUNDING or len(first) != len(new[0]):
                continue
            has_evidence = True
            has_changed = (first != weight.sample)[np.argsort(np.abs(first))]
            if has_changed.any():
                moved.append(weight)
                small, large = has_changed[: len(first) // 4 + 1], has_changed[len(first) // 2 :]
                if large.mean() < small.mean() / 3:
                    rounded[weight.name] = since.step
        if has_evidence and not is_warming_up:
            stuck = [each for each in moved if each.name in rounded]
            self.wants_samples = _size_of(stuck) > _size_of(moved) / 2
            self._log.note("rounding", _fault_of(rounded) if self.wants_samples else None)
        elif not self._first_samples:  # The run may have resumed in a wider dtype.
            self._log.note("rounding", None)

    def _unchanged_for(
        self, updates: int, kind: str, step: int, values: Mapping[str, object]
    ) -> dict[str, int]:
        """Find the values that have stayed the same for so many updates, and since which step."""
        own = {}
        for name, value in values.items():
            last = self._unchanged.get(kind, {}).get(name)
            own[name] = last if last and last.value == value else _Since(value, step, self._updates)
        self._unchanged[kind] = own
        return {name: s.step for name, s in own.items() if self._updates - s.updates >= updates}


def _fault_of(steps: Mapping[str, int]) -> Fault | None:
    return Fault.in_tensors(min(steps.values()), list(steps)) if steps else None


def _size_of(weights: Sequence[WeightStats]) -> int:
    return sum(math.prod(each.shape) for each in weights)


def _without_experts(
    idle: Sequence[WeightStats], active: Sequence[WeightStats]
) -> list[WeightStats]:
    """Leave out the idle weights that are one of several alternatives, such as experts or heads.

    Such a weight has the shape of an active one, and its name but for one part in the middle.
    """

    def families(weight: WeightStats) -> set[object]:
        parts = weight.name.replace("/", ".").split(".")
        return {(weight.shape, *parts[:i], "", *parts[i + 1 :]) for i in range(1, len(parts) - 1)}

    known = set[object]().union(*map(families, active)) if idle else set()
    return [
        each
        for each in idle
        if "expert" not in each.name.lower()
        and not each.name.endswith("]")  # It is a slice of a stacked tensor.
        and known.isdisjoint(families(each))
    ]
