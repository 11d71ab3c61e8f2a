"""The evidence on which a run is diagnosed, and the patterns to be found in its losses and norms.

A guard, a monitor, a log file and a live run each supply a part of the evidence. docs/reference.md
gives the thresholds.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from clipcore._engine._diagnostics import Recording
from clipcore._errors import MAX_LISTED, join_names
from clipcore._guard._log import GuardLog
from clipcore._guard._settings import THRESHOLDS

Floats: TypeAlias = NDArray[np.float64]
LostStepCause: TypeAlias = Literal["nonfinite", "spike", "loss scale"]

LOST_STEPS_WINDOW = 200

_MAX_POINTS = 200
_MIN_POINTS = 20
_LEVEL_POINTS = 10
_MIN_FALL = 0.02
_NOISE_MARGIN = 5
_JUMP_FACTOR = 1.5
_SHARE_OF_PROGRESS = 0.2
_LEARNED_SHARE = 0.2
_STEADY_RISE_FACTOR = 2
_COLLAPSE_FACTOR = 30

RECENT_NORMS = 50
"""A spike is measured against the median of this many norms before it."""
SPIKE_FACTOR = 3
BIG_SPIKE_FACTOR = 10
NORM_BINS = 20
_MIN_NORMS_PER_BIN = 3
_SHARE_OF_HIGHEST = 0.2
_TIMES_THE_HIGHEST = 2.5


class LossJump(NamedTuple):
    """A sudden rise of the loss from the level `before` to `peak`, at the point `position`."""

    position: int
    before: float
    peak: float


class LossSeries:
    """A run's finite losses, averaged into up to 200 points.

    Args:
        step_name: Names the step of a loss from its index, as in "step 12".
        first_loss: The run's very first loss, if the given losses are already averages.

    Attributes:
        values: The points.
        step_name: Names the step at which a point begins.
        is_known: True if there are enough points to judge by.
        has_scale: False if the loss began at zero or was ever negative, as in policy gradients.
            Such a loss may not measure progress.
        first: The level at the start.
        last: The level at the end.
        best: The lowest level.
        noise: The usual change from one point to the next.
    """

    def __init__(
        self, losses: Floats, step_name: Callable[[int], str], first_loss: float | None = None
    ) -> None:
        finite = np.flatnonzero(np.abs(losses) < 1e100)
        edges = np.linspace(0, len(finite), min(len(finite), _MAX_POINTS) + 1).astype(int)
        self.values = np.add.reduceat(losses[finite], edges[:-1]) / np.diff(edges)
        self.step_name: Callable[[int], str] = lambda position: step_name(
            int(finite[edges[position]])
        )
        self.is_known = len(self.values) >= _MIN_POINTS
        points = self.values if self.is_known else np.zeros(_MIN_POINTS)
        parts = np.array_split(points, _LEVEL_POINTS)
        self._levels: list[float] = [median(part.tolist()) for part in parts]
        self.first: float = median(points[:3].tolist())
        self.last, self.best = self._levels[-1], min(self._levels)
        self.noise: float = median(np.abs(np.diff(points)).tolist())
        self.has_scale = self.is_known and points.min() >= 0 and points[0] > 0 and first_loss != 0

    @staticmethod
    def from_guard(log: GuardLog) -> "LossSeries":
        """Return the losses of a guard's curve, without the steps that were rolled back."""
        curve = log.curve.means()
        bin_length = np.diff(curve.step[:2], append=0).max(initial=1)
        starts = np.maximum(curve.step - bin_length + 1, 1)
        # An event shows at which step within a bin the loss rose.
        for event in log.record.find_events("loss_rose"):
            onset = event["step"] - THRESHOLDS.level_losses // 2
            starts[(starts <= onset) & (onset <= curve.step)] = onset
        losses = curve.loss.copy()
        for event in log.record.standing_rollbacks():
            losses[(event["to_step"] < curve.step) & (starts <= event["step"])] = np.nan
        return LossSeries(losses, lambda i: f"step {starts[i]:,.0f}", log.record.first_loss)

    def has_fallen(self) -> bool:
        return self.first - self.best > max(_MIN_FALL * abs(self.first), 2 * self.noise)

    def has_learned(self) -> bool:
        """Return True if the loss has fallen so far that nothing can be badly wrong."""
        return self.has_scale and self.last < _LEARNED_SHARE * self.first

    def has_risen(self) -> bool:
        """Return True if the loss ends well above its best, by over half of what it ever fell."""
        min_rise = max((self.first - self.best) / 2, self.best / 4, _NOISE_MARGIN * self.noise)
        return self.has_scale and self.last - self.best > min_rise

    def has_worsened(self) -> bool:
        """Return True if a rise means harm, unlike in a GAN, whose losses dip and then wander."""
        if not self.has_risen():
            return False
        if self.has_fallen():
            is_early_dip = self._levels.index(self.best) < _LEVEL_POINTS // 5
            return self.last > _JUMP_FACTOR * self.first or not is_early_dip
        is_steady = self._levels == sorted(self._levels)
        return is_steady and self.last > _STEADY_RISE_FACTOR * self.first

    def find_jumps(self) -> list[LossJump]:
        """Find the points at which the loss left its level at once, and stayed away for a while."""
        if not self.has_scale:
            return []
        jumps: list[LossJump] = []
        values = self.values
        for i in range(2, len(values) - 2):
            earlier = values[max(i - _LEVEL_POINTS, 0) : i]
            before, after = float(np.median(earlier)), float(np.median(values[i : i + 3]))
            noise = max(float(np.median(np.abs(np.diff(earlier)))), self.noise)
            min_rise = max(_NOISE_MARGIN * noise, _SHARE_OF_PROGRESS * (self.first - before))
            is_high = min(after, values[i]) > max(before + min_rise, _JUMP_FACTOR * before)
            is_sudden = values[i : i + 2].max() - values[i - 1] > (after - before) / 2
            if is_high and is_sudden and not (jumps and i - jumps[-1].position <= _LEVEL_POINTS):
                jumps.append(LossJump(i, before, float(values[i : i + 3].max())))
        return jumps

    def has_stayed_up(self, jump: LossJump) -> bool:
        """Return True unless the loss came most of the way back, as it does on new data."""
        later = self.values[jump.position :]
        parts = np.array_split(later, max(len(later) // _LEVEL_POINTS, 1))
        levels = [float(np.median(part)) for part in parts]
        excess, progress = levels[-1] - jump.before, self.first - jump.before
        is_learning = excess < (jump.peak - jump.before) / 2 and levels[-1] < 1.25 * min(levels)
        # On the scale of the first losses, it must also regain half of its earlier progress.
        if self.first > max(_JUMP_FACTOR * jump.before, levels[-1] / 2):
            is_learning &= excess < progress / 2
        min_excess = max(_SHARE_OF_PROGRESS * progress, _NOISE_MARGIN * self.noise, jump.before / 2)
        is_up = min(levels) > jump.before and excess > min_excess
        return len(later) >= _LEVEL_POINTS and is_up and not is_learning

    def has_collapsed_after(self, jump: LossJump) -> bool:
        """Return True if the loss then fell far below its earlier level.

        Degenerate data, such as one label on every row, is far easier than the real data. But a
        fall after an early jump is ordinary learning if the loss had not reached a level yet.
        """
        is_early = jump.position < len(self.values) / _LEVEL_POINTS
        was_falling = (
            self.values[jump.position // 2] > _JUMP_FACTOR * self.values[jump.position - 1]
        )
        if is_early and (was_falling or _JUMP_FACTOR * jump.before > self.first):
            return False
        return float(np.median(self.values[-5:])) < jump.before / 10


class NormSeries:
    """A run's gradient norms.

    Attributes:
        step_name: Names the step of a norm from its index, as in "step 12".
        usual: The usual level before each norm. It is NaN for the first, and for 0, NaN and inf.
        levels: The medians of up to 20 equal bins of the run.
        min_spike: A norm under this is no spike, however low the norms before it were.
    """

    def __init__(self, values: Floats, step_name: Callable[[int], str]) -> None:
        self.values = values
        self.step_name = step_name
        self.is_finite = np.isfinite(values)
        is_positive = self.is_finite & (values > 0)
        positive = values[is_positive]
        self.usual = np.full(len(values), np.nan)
        self.usual[is_positive] = _compute_recent_medians(positive)
        count = min(NORM_BINS, len(positive) // _MIN_NORMS_PER_BIN)
        bins = np.array_split(positive, count) if count else []
        self.levels = [_quantile(norms, 0.5) for norms in bins]
        # Once a loss is near 0, the least error gives a norm of many times the usual one. So a
        # spike also has to be high beside the first half of the run.
        highs = [_quantile(norms, 0.9) for norms in bins[: max(count // 2, 1)]] or [0.0]
        self.min_spike = max(_quantile(np.array(highs), 0.5), _SHARE_OF_HIGHEST * max(highs))
        self._min_big_spike = _TIMES_THE_HIGHEST * max(highs)

    def list_steps(self, indices: NDArray[np.intp]) -> str:
        """Name the steps at these indices, as in "step 3, 8 and 12"."""
        names = [self.step_name(index) for index in indices[:MAX_LISTED]]
        return join_names(shorten_step_names(names), len(indices))

    def is_big(self, norms: Floats, usual: Floats) -> NDArray[np.bool_]:
        """Flag the norms that are far above both their usual level and the run's usual highs."""
        is_high = (norms / BIG_SPIKE_FACTOR > usual) & (norms > self._min_big_spike)
        return is_high & (usual > 0) & np.isfinite(norms)

    def find_big_spikes(self) -> NDArray[np.intp]:
        """Find the big norms whose neighbours are far lower, unlike on new data or in a climb."""
        indices = np.flatnonzero(self.is_big(self.values, self.usual))
        around = indices[:, None] + np.array([-2, -1, 1, 2, 3, 4])
        neighbours = self.values[np.clip(around, 0, len(self.values) - 1)]
        middle = np.sort(np.nan_to_num(neighbours, nan=0, posinf=0), axis=1)[:, 3]
        is_near_end = indices >= len(self.values) - 2
        return indices[is_near_end | (self.values[indices] / SPIKE_FACTOR > middle)]


@dataclass
class Evidence:
    """All that is known of a run. What is not known stays empty, and no finding rests on it.

    Attributes:
        steps: The number of the last step.
        log: A guard's log. Without a guard it holds only the faults that checks have found.
        recording: A monitor's recording, which has the events and each tensor's norm in them.
        recent_tries: How many recent steps, including dropped ones, `lost_steps` covers.
        lost_steps: How many of those steps each cause has cost.
        far_over: By tensor, on which share of the recent steps it was far over its bound.
        lrs: The learning rate at evenly spaced points of a log file.
        nonfinite_steps: How many steps a monitor has counted that had NaN or inf in the gradients.
    """

    steps: int = 0
    log: GuardLog = field(default_factory=GuardLog)
    norms: NormSeries = field(default_factory=lambda: NormSeries(np.empty(0), str))
    losses: LossSeries = field(default_factory=lambda: LossSeries(np.empty(0), str))
    recording: Recording | None = None
    recent_tries: int = 0
    lost_steps: Mapping[LostStepCause, int] = field(default_factory=dict)
    far_over: Mapping[str, float] = field(default_factory=dict)
    lrs: Floats = field(default_factory=lambda: np.empty(0))
    nonfinite_steps: int = 0


def find_collapse(values: Floats, min_after: int) -> tuple[int, float, float] | None:
    """Find where positive values fell at once to a small part of their level, and stayed there.

    Args:
        min_after: At least this many values must follow the fall.

    Returns:
        The first low index, the level before it, and the level afterwards.
    """
    if len(values) < _LEVEL_POINTS + min_after:
        return None
    highest_later = np.maximum.accumulate(values[::-1])[::-1]
    # Only an index at which the highest later value falls can be the first low one.
    falls = np.flatnonzero(np.diff(highest_later[: len(values) - min_after + 1]) < 0) + 1
    for i in falls[falls >= _LEVEL_POINTS - 2][-1000:].tolist():
        before = float(np.median(values[max(i - _LEVEL_POINTS, 0) : i]))
        is_sudden = np.median(values[i - 5 : i - 2]) > before / 2  # Convergence is gradual.
        if is_sudden and highest_later[i] < min(before, values[i - 3 : i].max()) / _COLLAPSE_FACTOR:
            return i, before, float(np.median(values[i:]))
    return None


def shorten_step_names(names: Sequence[str]) -> list[str]:
    """Prepare names for a list: only the first says "step", and no commas mark thousands."""
    first, *rest = (name.replace(",", "") for name in names)
    return [first, *(name.removeprefix("step ") for name in rest)]


@np.errstate(over="ignore")
def _compute_recent_medians(norms: Floats) -> Floats:
    """Return the median of the `RECENT_NORMS` norms before each one."""
    medians = np.full(len(norms), np.nan)
    for i in range(1, min(RECENT_NORMS, len(norms))):
        medians[i] = np.median(norms[:i])
    block = 10_000  # The median copies its windows, so it gets them in blocks.
    for start in range(RECENT_NORMS, len(norms), block):
        before = norms[start - RECENT_NORMS : min(start + block, len(norms)) - 1]
        windows = sliding_window_view(before, RECENT_NORMS)
        medians[start : start + block] = np.median(windows, axis=1)
    return medians


def _quantile(norms: Floats, share: float) -> float:
    return float(np.quantile(norms, share, method="lower"))
