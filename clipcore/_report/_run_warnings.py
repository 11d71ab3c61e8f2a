"""The warnings and errors that a clipper gives while a run goes on.

Adapters bring numbers to the host now and then. Each clipper's `Reporter` warns of non-finite steps
itself, and passes the rest to its `Diagnosis`. That turns the numbers into evidence, and warns of
the findings that follow from it. An optax state can hold neither object, so `OptaxRuns` keeps a
diagnosis for each run. docs/report.md says which adapter sees what.
"""

import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from clipcore._engine._diagnostics import STEPS_PER_CHECK, NormWarnings, WarnsOnce
from clipcore._engine._layout import Layout, strip_wrappers
from clipcore._engine._step import (
    MAX_SKIPPED_IN_A_ROW,
    NONFINITE_MESSAGE,
    NONFINITE_UPDATE_MESSAGE,
    NonfinitePolicy,
)
from clipcore._guard._log import GuardLog
from clipcore._guard._record import Fault
from clipcore._guard._run_checks import LossScaleCheck
from clipcore._report._evidence import LOST_STEPS_WINDOW, Evidence, LossSeries, LostStepCause
from clipcore._report._findings import make_warnings

Counters: TypeAlias = Mapping[str, int]
"""The counters are a clipper's integer metrics, such as `steps` and `skipped_steps`."""

_STEPS_PER_MOMENT_CHECK = 500
"""An optimizer's moments are as large as the model, and an inf in them stays."""
_STEPS_PER_QUICK_CHECK = 10
"""A huge value soon fades from batch norm's variances, and float16 moments overflow easily."""
_FIRST_STEPS = 50
"""In this many first steps, a rule may not yet recognize a spike."""
_EARLY_SPIKE_FACTOR = 300
_VARIANCE_JUMP = 1000
_VARIANCE_FALL = 100
_MIN_EQUAL_FALLS = 3
_FALL_TOLERANCE = 0.05
_MAX_OPTAX_RUNS = 64
_FEW_LOST_STEPS = 10

_NONFINITE_OUTCOMES = {
    "keep": "the gradients were left as they came",
    "zero": "all gradients were zeroed",
    "skip": "the step was skipped",
}


class Reporter:
    """Warns of a clipper's first non-finite step, and raises where training cannot go on.

    Attributes:
        max_skipped: This many skipped steps in a row raise `FloatingPointError`, unless it is None.
        sees_every_step: True once the adapter reports single steps, and not only their counts.
        norm_warnings: Warns of norms which show that the clipper is set up wrongly.
        diagnosis: Warns of the findings.
    """

    def __init__(self, max_skipped: int | None = MAX_SKIPPED_IN_A_ROW) -> None:
        self.max_skipped = max_skipped
        self.skipped_in_a_row = 0
        self.sees_every_step = False
        self.norm_warnings = NormWarnings()
        self.diagnosis = Diagnosis()
        self._peak: float | None = None
        self._steps_since_peak = 0

    def report(
        self,
        policy: NonfinitePolicy,
        norm: float,
        *,
        skipped: bool = False,
        is_missing: bool = False,
    ) -> None:
        """Record one step. `is_missing` is True if every gradient was None."""
        self.sees_every_step = True
        self._steps_since_peak += 1
        is_finite = math.isfinite(norm)
        if is_finite and (self._peak is None or norm > self._peak):
            self._peak = norm
            self._steps_since_peak = 0
        self.norm_warnings.observe(
            norm, is_missing=is_missing, near_zero_advice=policy.near_zero_advice
        )
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        self._warn_or_raise(policy, not is_finite)
        cause: LostStepCause = "spike" if is_finite else "nonfinite"
        self.diagnosis.count_steps(1, {cause: 1} if skipped or not is_finite else {})

    def report_counts(
        self, policy: NonfinitePolicy, *, steps: int, nonfinite: int, skipped: int
    ) -> None:
        """Record some steps that ran in compiled code, of which only the counts are known."""
        if steps > 0 and not self.sees_every_step:
            # Counts show that steps were skipped in a row only if all of them were skipped.
            self.skipped_in_a_row = self.skipped_in_a_row + steps if skipped == steps else 0
            self._warn_or_raise(policy, nonfinite > 0)

    def report_update(self, policy: NonfinitePolicy, is_nonfinite: float) -> None:
        """Warn or raise if the optimizer's update held NaN or inf."""
        if not is_nonfinite:
            return
        if policy.raises:
            raise FloatingPointError(
                f"{NONFINITE_UPDATE_MESSAGE}, and the rule has nonfinite='raise'"
            )
        self.norm_warnings.warn_once(
            "update",
            f"{NONFINITE_UPDATE_MESSAGE}. If the optimizer's own state holds them, those tensors "
            "no longer train: check its eps and learning rate, above all with 16-bit weights. A "
            "weight that holds inf on purpose, such as a mask, has the same effect: exclude that "
            "tensor. Further such steps are only counted, in metrics()['nonfinite_steps']",
        )

    def take_peak(self, last_step: int) -> tuple[float, int] | None:
        """Return the largest finite norm that was reported since the last call, and its step."""
        peak, self._peak = self._peak, None
        return None if peak is None else (peak, last_step - self._steps_since_peak)

    def _warn_or_raise(self, policy: NonfinitePolicy, is_nonfinite: bool) -> None:
        if is_nonfinite and policy.raises:
            raise FloatingPointError(f"{NONFINITE_MESSAGE}, and the rule has nonfinite='raise'")
        if is_nonfinite:
            self.norm_warnings.warn_once(
                "nonfinite",
                f"{NONFINITE_MESSAGE}: {_NONFINITE_OUTCOMES[policy.on_nonfinite]}. Further such "
                "steps are only counted, in metrics()['nonfinite_steps']",
            )
        if self.max_skipped is not None and self.skipped_in_a_row >= self.max_skipped:
            cause = NONFINITE_MESSAGE if is_nonfinite else "it is a spike"
            raise FloatingPointError(
                f"{self.max_skipped} steps in a row were skipped, the last because {cause}: "
                "training has stopped making progress. The attribute max_skipped_steps of the "
                "guard or the clipper sets this number"
            )


class DueChecks(NamedTuple):
    """Which checks of a `Diagnosis` are due, in an adapter that runs on the host at every step."""

    first_step: bool
    variances: bool
    moments: bool
    float16_moments: bool
    bound: bool

    @staticmethod
    def at(step: int) -> "DueChecks | None":
        """Return the checks for a step, counted from 1, or None on most steps."""
        if step > _FIRST_STEPS and step % _STEPS_PER_QUICK_CHECK > 1:
            return None
        return DueChecks(
            first_step=step <= _FIRST_STEPS,
            variances=step % _STEPS_PER_QUICK_CHECK == 1,
            # The first check comes soon, as a checkpoint may hold non-finite moments.
            moments=step % _STEPS_PER_MOMENT_CHECK == _STEPS_PER_QUICK_CHECK,
            float16_moments=step % _STEPS_PER_QUICK_CHECK == 0,
            bound=step % STEPS_PER_CHECK == 0,
        )


class _VarianceCheck:
    """Follows the size of one batch norm's running variance from check to check."""

    def __init__(self, size: float) -> None:
        self._highest = self._last = self._size_before_falls = size
        self._equal_falls = 0
        self._first_fall = 0.0

    def is_ruined(self, size: float) -> bool:
        """Record the size, and return True if a batch has ruined the variance."""
        if not math.isfinite(size) or size > _VARIANCE_JUMP * max(self._highest, 1.0):
            return True
        self._highest = max(self._highest, size)
        # A huge first batch shows no jump, and unscaled inputs are rightly as large. But a running
        # mean that dwarfs all later batches loses the same share at every check, unlike one that
        # follows the weights as they learn.
        fall = math.log(self._last / size) if 0 < size < self._last else 0.0
        if not (fall and math.isclose(fall, self._first_fall, rel_tol=_FALL_TOLERANCE)):
            self._size_before_falls, self._first_fall, self._equal_falls = self._last, fall, 0
        self._equal_falls += 1
        self._last = size
        has_fallen_far = self._size_before_falls > max(_VARIANCE_FALL * size, _VARIANCE_JUMP)
        return has_fallen_far and self._equal_falls >= _MIN_EQUAL_FALLS


class Diagnosis(WarnsOnce):
    """Gathers the evidence on one run, and warns once of each finding.

    Attributes:
        step: The last step that has been counted.
    """

    def __init__(self) -> None:
        super().__init__()
        self.step = 0
        self._log = GuardLog()
        self._far_over: dict[str, float] = {}
        self._window: deque[tuple[int, Mapping[LostStepCause, int]]] = deque()
        """This holds the last calls of `count_steps`, and the next two fields are their sums."""
        self._tries = 0
        self._lost: Counter[LostStepCause] = Counter()
        self._first_norms: list[float] = []
        self._variances: dict[str, _VarianceCheck] = {}
        self._loss_scale: LossScaleCheck | None = None

    def follow(self, log: GuardLog) -> Callable[[], None]:
        """Use a guard's log for evidence and faults. Return the function that warns of findings."""
        self._log = log
        return self._warn_of_findings

    def count_steps(self, tries: int, lost: Mapping[LostStepCause, int]) -> None:
        """Record some more steps, including dropped ones, and how many each cause has cost."""
        self.step += tries - lost.get("loss scale", 0)
        self._window.append((tries, lost))
        self._tries += tries
        if lost:
            self._lost.update(lost)
        while self._tries - self._window[0][0] >= LOST_STEPS_WINDOW:
            old_tries, old_lost = self._window.popleft()
            self._tries -= old_tries
            if old_lost:
                self._lost.subtract(old_lost)
        if lost:
            self._warn_if_mostly_lost(self._tries, self._lost)

    def count_from_metrics(self, before: Counters, now: Counters) -> None:
        """Record the steps between two reads of the metrics, where compiled code hides each one."""
        steps, lost = _count_steps_between(before, now)
        if steps > 0:
            self.step = now["steps"] - steps
            self.count_steps(steps, lost)

    def check_loss_scale(self, initial: float, scale: float) -> None:
        """Check a loss scaler that no guard follows step by step."""
        self._loss_scale = self._loss_scale or LossScaleCheck(initial)
        self._set_fault("loss scale", self._loss_scale.observe(self.step, scale))

    def check_bound(self, tensors: Layout, shares: Sequence[float]) -> None:
        """Check on which share of the recent steps each tensor was far over its bound."""
        names = strip_wrappers(tensors.names or [f"tensor {i}" for i in range(len(shares))])
        self._far_over |= zip(names, shares, strict=False)
        self._warn_of_findings()

    def check_moments(self, nonfinite_names: Sequence[str], *, is_float16: bool) -> None:
        """Record which parts of the optimizer's state hold NaN or inf, if any do."""
        kind = "float16 state" if is_float16 else "state"
        if not nonfinite_names:
            self._set_fault("state", None)
        elif kind not in self._log.record.faults:
            self._set_fault(kind, Fault.in_tensors(self.step, nonfinite_names))

    def observe_first_step(self, clipped_norm: float) -> None:
        """Record one of the first steps of an optimizer that divides by a mean of squares."""
        self._first_norms.append(clipped_norm if math.isfinite(clipped_norm) else 0.0)
        if len(self._first_norms) != _FIRST_STEPS:
            return
        usual, highest = float(np.percentile(self._first_norms, 90)), max(self._first_norms)
        if 0 < _EARLY_SPIKE_FACTOR * usual < highest:
            step = max(self.step - _FIRST_STEPS, 0) + self._first_norms.index(highest) + 1
            self._set_fault("first steps", Fault(step, values=(min(highest / usual, 1e300),)))

    def check_running_variances(self, names: Sequence[str], sizes: Sequence[float]) -> None:
        """Check the sizes of batch norm's running variances, which only evaluation depends on."""
        ruined = [
            name
            for name, size in zip(names, sizes, strict=True)
            if self._variances.setdefault(name, _VarianceCheck(size)).is_ruined(size)
        ]
        if ruined and "variances" not in self._log.record.faults:
            self._set_fault("variances", Fault.in_tensors(self.step, ruined))

    def _set_fault(self, kind: str, fault: Fault | None) -> None:
        self._log.set_fault(kind, fault)
        if fault is not None:
            self._warn_of_findings()

    def _warn_if_mostly_lost(self, tries: int, lost: Counter[LostStepCause]) -> None:
        # A burst of lost steps at the start may pass, so they must fill half of a whole window.
        if lost.total() > max(tries, LOST_STEPS_WINDOW) / 2 and "lost steps" not in self._given:
            self._warn_of_findings(tries, lost)

    def _warn_of_findings(self, tries: int = 0, lost: Counter[LostStepCause] | None = None) -> None:
        losses = LossSeries.from_guard(self._log)
        run = Evidence(self.step, self._log, losses=losses, far_over=self._far_over)
        run.recent_tries, run.lost_steps = tries, lost or {}
        for kind, message in make_warnings(run).items():
            self.warn_once(kind, message)


class OptaxRun(Diagnosis):
    """The diagnosis of a run that is known only by the counters in its optax states.

    Attributes:
        counters: The counters of the last state that was read.
        is_new: True if the run is known to have begun afresh, and so is not another run's past.
        is_losing_steps: True while the run loses most of its steps, ever since it lost many.
        muted: The warnings that were given to runs of which this may be an older state.
    """

    def __init__(self, counters: Counters, *, is_new: bool) -> None:
        super().__init__()
        self.counters = counters
        self.is_new = is_new
        self.is_losing_steps = False
        self.muted: set[str] = set()
        self._next_moment_check = 0

    def advance_to(self, counters: Counters) -> None:
        steps, lost = _count_steps_between(self.counters, counters)
        self.counters = counters
        if steps:
            is_mostly_lost = lost.total() > steps / 2
            is_leap = is_mostly_lost and not self.is_losing_steps and lost.total() > _FEW_LOST_STEPS
            self.is_losing_steps = is_mostly_lost and (self.is_losing_steps or is_leap)
            # One leap in the counters may be another run's first state. A second one is not.
            if not is_leap:
                self.count_steps(steps, lost)
        self.step = counters["steps"]
        self._warn_if_mostly_lost(*_count_steps_between({}, counters))

    def claim_moment_check(self) -> bool:
        """Return True if a check of the optimizer's state is due, and if so schedule the next."""
        is_due = self.counters["steps"] >= self._next_moment_check
        if is_due:
            self._next_moment_check = self.counters["steps"] + _STEPS_PER_MOMENT_CHECK
        return is_due

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self.muted:
            super().warn_once(kind, message)


class OptaxRuns:
    """Matches optax states to runs, as a state is a plain value that does not name its run.

    A state continues the nearest earlier one whose counters could have grown into its own.
    """

    def __init__(self) -> None:
        self._runs: deque[OptaxRun] = deque(maxlen=_MAX_OPTAX_RUNS)
        self._expects_new_run = False
        self._lock = threading.Lock()

    def expect_new_run(self) -> None:
        """Record that a state was made afresh. Its run is warned even if it fails like another."""
        self._expects_new_run = True

    def read(self, counters: Counters) -> OptaxRun:
        """Record a state's counters, and return the run that the state seems to belong to."""
        with self._lock:
            run = self._find_continued_run(counters)
            if run is None:
                run = OptaxRun(counters, is_new=self._expects_new_run)
                self._expects_new_run = False
            else:
                self._runs.remove(run)
            if not run.is_new:
                later = (each for each in self._runs if _may_grow_into(counters, each.counters))
                run.muted = {kind for each in later for kind in each._given}
            self._runs.append(run)
        run.advance_to(counters)
        return run

    def _find_continued_run(self, counters: Counters) -> OptaxRun | None:
        earlier = [run for run in self._runs if _may_grow_into(run.counters, counters)]
        nearest = max(earlier, key=lambda run: tuple(run.counters.values()), default=None)
        if nearest is None or not nearest._given:
            return nearest
        # The nearest run has had a warning. A new run that fails in the same way needs its own.
        if self._expects_new_run:
            return None
        unwarned = (run for run in earlier if run.is_new and run.is_losing_steps and not run._given)
        return next(unwarned, nearest)


def _count_steps_between(before: Counters, now: Counters) -> tuple[int, Counter[LostStepCause]]:
    """Return how many steps lie between two sets of counters, and how many each cause has cost."""
    keys = "steps", "nonfinite_steps", "skipped_steps"
    steps, nonfinite, skipped = (now[key] - before.get(key, 0) for key in keys)
    return steps, Counter({"nonfinite": nonfinite, "spike": max(skipped - nonfinite, 0)})


def _may_grow_into(before: Counters, now: Counters) -> bool:
    steps = now["steps"] - before["steps"]
    return steps >= 0 and all(0 <= now[name] - count <= steps for name, count in before.items())
