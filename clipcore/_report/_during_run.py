"""Warning of findings while a run goes on. docs/warnings.md says which adapter sees what.

Adapters bring numbers to the host now and then. The checks here turn those into evidence, and the
one list of findings says what follows from it.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from clipcore._engine._layout import Layout, unwrapped
from clipcore._engine._notices import STEPS_PER_CHECK, WarnsOnce
from clipcore._guard._checks import LossScaleCheck
from clipcore._guard._log import GuardLog
from clipcore._guard._record import Fault
from clipcore._report._evidence import LOST_STEPS_WINDOW, Cause, Evidence, LostSteps
from clipcore._report._findings import warnings_on
from clipcore._report._losses import LossHistory

STEPS_PER_MOMENT_CHECK = 500
"""An optimizer's moments are as large as the model, and an inf in them stays."""
_STEPS_PER_QUICK_CHECK = 10
"""A huge value soon fades from batch norm's variances, and float16 moments overflow easily."""
_FIRST_STEPS = 50
"""Among these, a rule may not yet have known a spike for one."""
_SPIKE_SIZE = 300
_VARIANCE_JUMP = 1000
_VARIANCE_FALL = 100
_FEWEST_FALLS = 3
_FALLS_AGREE_WITHIN = 0.05


class DueChecks(NamedTuple):
    """What to check at a step, in an adapter that runs on the host at every one."""

    first_step: bool
    variances: bool
    moments: bool
    float16_moments: bool
    bound: bool

    @staticmethod
    def at(step: int) -> "DueChecks | None":
        """Steps count from 1. Moments are first checked soon, as a checkpoint may have bad ones."""
        if step > _FIRST_STEPS and step % _STEPS_PER_QUICK_CHECK > 1:
            return None
        return DueChecks(
            first_step=step <= _FIRST_STEPS,
            variances=step % _STEPS_PER_QUICK_CHECK == 1,
            moments=step % STEPS_PER_MOMENT_CHECK == _STEPS_PER_QUICK_CHECK,
            float16_moments=step % _STEPS_PER_QUICK_CHECK == 0,
            bound=step % STEPS_PER_CHECK == 0,
        )


class _Variance:
    """One batch norm's running variance, from look to look."""

    def __init__(self, first: float) -> None:
        self._highest = first
        self._last = first
        self._fell_from = first
        self._falls = 0
        self._first_fall = 0.0

    def is_ruined_at(self, size: float) -> bool:
        if not math.isfinite(size) or size > _VARIANCE_JUMP * max(self._highest, 1.0):
            return True
        self._highest = max(self._highest, size)
        return self._is_fading_at(size)

    def _is_fading_at(self, size: float) -> bool:
        """A huge first batch shows no jump, and unscaled inputs are rightly as large.

        But a running mean that dwarfs all later batches loses the same share at every look.
        One that follows the weights as they learn does not.
        """
        fall = math.log(self._last / size) if 0 < size < self._last else 0.0
        if not (fall and math.isclose(fall, self._first_fall, rel_tol=_FALLS_AGREE_WITHIN)):
            self._fell_from = self._last
            self._first_fall = fall
            self._falls = 0
        self._falls += 1
        self._last = size
        is_far = self._fell_from > max(_VARIANCE_FALL * size, _VARIANCE_JUMP)
        return is_far and self._falls >= _FEWEST_FALLS


class Diagnosis(WarnsOnce):
    """Gathers the evidence on one run, and warns once of each finding.

    Attributes:
        step: The last step that it has heard of.
    """

    def __init__(self) -> None:
        super().__init__()
        self.step = 0
        self._log = GuardLog()
        self._far_over: dict[str, float] = {}
        self._recent: deque[tuple[int, Mapping[Cause, int]]] = deque()
        self._tries = 0
        self._lost: Counter[Cause] = Counter()
        self._first_norms: list[float] = []
        self._variances: dict[str, _Variance] = {}
        self._loss_scale: LossScaleCheck | None = None

    def follow(self, log: GuardLog) -> Callable[[], None]:
        """Draw on a guard's log, and keep the faults there. Returns what warns of its findings."""
        self._log = log
        return self._warn

    def count_steps(self, tries: int, lost: Mapping[Cause, int]) -> None:
        """Take note of some more steps, and of how many of them each cause has cost."""
        self.step += tries - lost.get("loss scale", 0)
        self._recent.append((tries, lost))
        self._tries += tries
        if lost:
            self._lost.update(lost)
        while self._tries - self._recent[0][0] >= LOST_STEPS_WINDOW:
            old_tries, old_lost = self._recent.popleft()
            self._tries -= old_tries
            if old_lost:
                self._lost.subtract(old_lost)
        if lost:
            self._warn_if_mostly_lost(self._tries, self._lost)

    def count_from_metrics(self, before: Mapping[str, int], now: Mapping[str, int]) -> None:
        """Count the steps between two readings, where compiled code hides single steps."""
        steps, lost = steps_between(before, now)
        if steps > 0:
            self.step = now["steps"] - steps
            self.count_steps(steps, lost)

    def check_loss_scale(self, initial: float, scale: float) -> None:
        """Check a loss scaler that no guard follows step by step."""
        self._loss_scale = self._loss_scale or LossScaleCheck(initial)
        self._note("loss scale", self._loss_scale.observe(self.step, scale))

    def check_bound(self, tensors: Layout, shares: Sequence[float]) -> None:
        """`shares` say for each tensor on how many of the last steps it was far over its bound."""
        names = unwrapped(tensors.names or [f"tensor {i}" for i in range(len(shares))])
        self._far_over |= zip(names, shares, strict=False)
        self._warn()

    def check_moments(self, bad: Sequence[str], *, is_float16: bool) -> None:
        """`bad` names the parts of the optimizer's state that are not finite, if there are any."""
        kind = "float16 state" if is_float16 else "state"
        if not bad:
            self._note("state", None)
        elif kind not in self._log.record.faults:
            self._note(kind, Fault.in_tensors(self.step, bad))

    def observe_first_step(self, clipped_norm: float) -> None:
        """Call it for each of the first steps, if the optimizer divides by a mean of squares."""
        self._first_norms.append(clipped_norm if math.isfinite(clipped_norm) else 0.0)
        if len(self._first_norms) == _FIRST_STEPS:
            norms = np.array(self._first_norms)
            if 0 < _SPIKE_SIZE * (usual := float(np.percentile(norms, 90))) < norms.max():
                step = max(self.step - _FIRST_STEPS, 0) + int(norms.argmax()) + 1
                size = min(float(norms.max()) / usual, 1e300)
                self._note("first steps", Fault(step, values=(size,)))

    def check_running_variances(self, names: Sequence[str], norms: Sequence[float]) -> None:
        """`norms` are those of batch norm's variances, which only evaluation depends on."""
        ruined = []
        for name, norm in zip(names, norms, strict=True):
            if name not in self._variances:
                self._variances[name] = _Variance(norm)
            if self._variances[name].is_ruined_at(norm):
                ruined.append(name)
        if ruined and "variances" not in self._log.record.faults:
            self._note("variances", Fault.in_tensors(self.step, ruined))

    def _note(self, kind: str, fault: Fault | None) -> None:
        self._log.note(kind, fault)
        if fault is not None:
            self._warn()

    def _warn_if_mostly_lost(self, tries: int, lost: Counter[Cause]) -> None:
        """A burst of lost steps at the start may pass, so this waits for a whole window."""
        if lost.total() > max(tries, LOST_STEPS_WINDOW) / 2 and "lost steps" not in self._given:
            self._warn(LostSteps(tries, lost))

    def _warn(self, lost: LostSteps | None = None) -> None:
        evidence = Evidence(
            self.step,
            self._log,
            losses=LossHistory.of_guard(self._log),
            lost=lost or LostSteps(),
            far_over=self._far_over,
        )
        for kind, message in warnings_on(evidence).items():
            self.warn_once(kind, message)


def steps_between(before: Mapping[str, int], now: Mapping[str, int]) -> tuple[int, Counter[Cause]]:
    """How many steps lie between two readings, and how many of them each cause has cost."""
    steps, bad, skipped = (
        now[key] - before.get(key, 0) for key in ("steps", "nonfinite_steps", "skipped_steps")
    )
    return steps, Counter[Cause]({"nonfinite": bad, "spike": max(skipped - bad, 0)})
