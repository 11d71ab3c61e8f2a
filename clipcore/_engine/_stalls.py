"""Signs that a run has stopped learning, while its loss curve may look calm.

Each is judged over a window of steps, since one good step among many bad ones proves nothing, and
is named once, with its cure. Adapters only bring the numbers to the host, and not all have each:

- Lost steps, and the bound: every adapter. Compiled steps show them when their counts are read.
- Steps that a loss scaler drops: PyTorch's `attach` counts them, and `ClipMetrics` sees the scale.
- Moments: `attach`, `ClipMetrics`, and optax's `state_dict` and `events`.
- Batch norm: PyTorch if it has the model, but for a direct call in compiled code; `ClipMetrics`.
- A spike among the first steps: `attach` alone, which has both the optimizer and each step's norm.

docs/warnings.md says what users need of that. The thresholds are the constants below.
"""

import math
import threading
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from clipcore._engine._layout import Layout
from clipcore._engine._notices import STEPS_PER_CHECK, WarnsOnce
from clipcore._errors import listed

WINDOW = 200
"""Of this many steps, over half must be lost."""
_FIRST_STEPS = 50
"""Among these, a rule may not yet have known a spike for one."""
_STEPS_PER_LOOK_AT_VARIANCES = 10
"""They are small, and a huge value in them fades within a few hundred steps."""
_STEPS_PER_LOOK_AT_MOMENTS = 500
"""They are as large as the model, and an inf in them stays."""
_FIRST_LOOK_AT_MOMENTS = 10
"""Soon, for a checkpoint that came with bad ones, but after an optimizer has made its own."""
_SPIKE_SIZE = 300
_HELD_SHARE = 0.95
_VARIANCE_JUMP = 1000
_VARIANCE_FALL = 100
_FEWEST_FALLS = 3
_FALLS_AGREE_WITHIN = 0.05
_DEAD_LOSS_SCALE = 2.0**-24
_MOST_RUNS = 64
_FEW_LOST_STEPS = 10

SCHEDULE_FREE_MESSAGE = (
    "a schedule-free optimizer keeps its own copy of the weights, which the bound on updates does "
    "not reach. Wherever the bound acts, the weights for evaluation go wrong: use spike_guard()"
)

Cause: TypeAlias = Literal["nonfinite", "spike", "loss scale"]
_CURES: dict[Cause, str] = {
    "nonfinite": "the gradients held NaN or inf. Look for bad data, a weight that is no longer "
    "finite, or float16 overflow; monitor(rule) records in which tensors",
    "spike": "the rule skipped them as spikes. Its limit is under the run's ordinary norm: raise "
    "it, or use a rule that clips",
    "loss scale": "the loss scaler found NaN or inf and dropped them, however far it lowered its "
    "scale. So it is no overflow of the gradients: look for bad data, or a loss that is not finite",
}


class Looks(NamedTuple):
    """What is due at a step, for an adapter that runs on the host at every one."""

    first_step: bool
    variances: bool
    moments: bool
    bound: bool


def looks_at(step: int) -> Looks:
    """Steps count from 1."""
    return Looks(
        first_step=step <= _FIRST_STEPS,
        variances=step % _STEPS_PER_LOOK_AT_VARIANCES == 1,
        moments=step % _STEPS_PER_LOOK_AT_MOMENTS == _FIRST_LOOK_AT_MOMENTS,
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


class Stalls(WarnsOnce):
    """The signs of one run."""

    def __init__(self) -> None:
        super().__init__()
        self._stretches: deque[tuple[int, Mapping[Cause, int]]] = deque()
        self._steps = 0
        self._lost: Counter[Cause] = Counter()
        self._first_norms: list[float] = []
        self._variances: dict[str, _Variance] = {}

    def count_steps(self, steps: int, lost: Mapping[Cause, int]) -> None:
        """Take note of one more stretch of steps, and of how many of them each cause has cost."""
        self._stretches.append((steps, lost))
        self._steps += steps
        if lost:
            self._lost.update(lost)
        while self._steps - self._stretches[0][0] >= WINDOW:
            old_steps, old_lost = self._stretches.popleft()
            self._steps -= old_steps
            if old_lost:
                self._lost.subtract(old_lost)
        if lost:
            self._check_share(self._steps, self._lost)

    def check_loss_scale(self, scale: float) -> None:
        """For a scaler whose dropped steps cannot be counted. Each of them halves its scale."""
        if scale < _DEAD_LOSS_SCALE:
            self._warn_of_lost_steps("loss scale")

    def count_from_metrics(self, before: Mapping[str, int], now: Mapping[str, int]) -> None:
        """The same from two readings of the counts, where compiled code hides single steps."""
        steps, lost = _stretch_between(before, now)
        if steps > 0:
            self.count_steps(steps, lost)

    def check_bound(self, tensors: Layout, shares: Sequence[float]) -> None:
        """`shares` say for each tensor on how many of the last steps it was far over its bound."""
        if held := [tensors.describe(i) for i, share in enumerate(shares) if share > _HELD_SHARE]:
            self.warn_once(
                "held",
                f"the bound holds back {listed(held)} on nearly every step, to a small part of "
                "the optimizer's update. If the loss is unstable without the bound, lower the "
                "learning rate. If the tensor has far to go, as a bias toward unscaled targets "
                "has, the bound keeps it from learning: exclude it, or raise the ratio",
            )

    def check_moments(self, names: Sequence[str], norms: Sequence[float]) -> None:
        """`norms` are those of the optimizer's state, and `names` say which each is."""
        pairs = zip(names, norms, strict=True)
        self.report_moments([name for name, norm in pairs if not math.isfinite(norm)])

    def report_moments(self, bad: Sequence[str]) -> None:
        """`bad` names those that are not finite, if there are any."""
        if bad:
            self.warn_once(
                "moments",
                f"the optimizer's state holds NaN or inf, in {listed(bad)}, so those weights no "
                "longer learn: load an earlier checkpoint, or start with a new optimizer",
            )

    def observe_first_step(self, clipped_norm: float) -> None:
        """For each of the first steps, if the optimizer divides by a mean of squares."""
        self._first_norms.append(clipped_norm if math.isfinite(clipped_norm) else 0.0)
        if len(self._first_norms) == _FIRST_STEPS:
            norms = np.array(self._first_norms)
            if 0 < _SPIKE_SIZE * (usual := np.percentile(norms, 90)) < norms.max():
                self.warn_once(
                    "first steps",
                    f"step {norms.argmax() + 1} was a spike, {norms.max() / usual:.0f} times the "
                    "norm of the others, and was not clipped. It has filled the optimizer's "
                    "moments, which shrinks its updates for thousands of steps: start again with a "
                    "rule that has a max_norm or warmup_clip, or with another first batch",
                )

    def check_running_variances(self, names: Sequence[str], norms: Sequence[float]) -> None:
        """`norms` are those of batch norm's variances, which only evaluation depends on."""
        ruined = []
        for name, norm in zip(names, norms, strict=True):
            if name not in self._variances:
                self._variances[name] = _Variance(norm)
            if self._variances[name].is_ruined_at(norm):
                ruined.append(repr(name))
        if ruined:
            self.warn_once(
                "variances",
                f"a bad batch has left NaN, inf or huge values in {listed(ruined)}, which "
                "skipping or clipping its step does not undo. Training looks well, but evaluation "
                "is wrong: reset those layers' running statistics, or load an earlier checkpoint",
            )

    def _check_share(self, steps: int, lost: Counter[Cause]) -> None:
        if lost.total() > max(steps, WINDOW) / 2:
            ((cause, _),) = lost.most_common(1)
            self._warn_of_lost_steps(cause)

    def _warn_of_lost_steps(self, cause: Cause) -> None:
        self.warn_once(
            "lost",
            "the run has nearly stopped learning: over half of its steps are lost, because "
            + _CURES[cause],
        )


class Run(Stalls):
    """The signs of a run that is known only by readings of its counts."""

    def __init__(self, counts: Mapping[str, int], *, is_new: bool) -> None:
        super().__init__()
        self.counts = counts
        self.is_new = is_new
        """Whether it is known to have begun afresh, and so is not another run's past."""
        self.is_losing = False
        self.told_later: set[str] = set()
        """The warnings that runs have had of which this may be an older state."""
        self._last_look_at_moments: int | None = None

    @property
    def told(self) -> set[str]:
        return self._given

    def advance_to(self, counts: Mapping[str, int]) -> None:
        steps, lost = _stretch_between(self.counts, counts)
        self.counts = counts
        if steps:
            is_mostly_lost = lost.total() > steps / 2
            is_sudden = is_mostly_lost and not self.is_losing and lost.total() > _FEW_LOST_STEPS
            self.is_losing = is_mostly_lost and (self.is_losing or is_sudden)
            # One leap in the counts may be another run's first reading. A second one is not.
            if not is_sudden:
                self.count_steps(steps, lost)
        self._check_share(*_stretch_between({}, counts))

    def take_look_at_moments(self) -> bool:
        """Whether one is due. If so, the next is counted from here."""
        last = self._last_look_at_moments
        if last is not None and self.counts["steps"] < last + _STEPS_PER_LOOK_AT_MOMENTS:
            return False
        self._last_look_at_moments = self.counts["steps"]
        return True

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self.told_later:
            super().warn_once(kind, message)


class Runs:
    """Gives a window to states that are plain values, and so do not say which run they are of.

    A reading continues the nearest earlier one whose counts could have grown into its own.
    """

    def __init__(self) -> None:
        self._runs: deque[Run] = deque(maxlen=_MOST_RUNS)
        self._expects_new_run = False
        self._lock = threading.Lock()

    def expect_new_run(self) -> None:
        """A state was made afresh. Its run must be told, even if it fails just as another did."""
        self._expects_new_run = True

    def read(self, counts: Mapping[str, int]) -> Run:
        """Take note of a reading, and return the run that it seems to be of."""
        with self._lock:
            run = self._continued_by(counts)
            if run is None:
                run = Run(counts, is_new=self._expects_new_run)
                self._expects_new_run = False
            else:
                self._runs.remove(run)
            if not run.is_new:
                later = (each for each in self._runs if _may_grow_into(counts, each.counts))
                run.told_later = {kind for each in later for kind in each.told}
            self._runs.append(run)
        run.advance_to(counts)
        return run

    def _continued_by(self, counts: Mapping[str, int]) -> Run | None:
        earlier = [run for run in self._runs if _may_grow_into(run.counts, counts)]
        nearest = max(earlier, key=lambda run: tuple(run.counts.values()), default=None)
        if nearest is None or not nearest.told:
            return nearest
        if self._expects_new_run:
            return None
        catching_up = (run for run in earlier if run.is_new and run.is_losing and not run.told)
        return next(catching_up, nearest)


def _may_grow_into(before: Mapping[str, int], now: Mapping[str, int]) -> bool:
    steps = now["steps"] - before["steps"]
    return steps >= 0 and all(0 <= now[name] - count <= steps for name, count in before.items())


def _stretch_between(
    before: Mapping[str, int], now: Mapping[str, int]
) -> tuple[int, Counter[Cause]]:
    """How many steps lie between two readings, and how many of them each cause has cost."""
    steps, bad, skipped = (
        now[key] - before.get(key, 0) for key in ("steps", "nonfinite_steps", "skipped_steps")
    )
    return steps, Counter[Cause]({"nonfinite": bad, "spike": max(skipped - bad, 0)})
