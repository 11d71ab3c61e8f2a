"""What the course of the loss says of a run. docs/report.md gives the thresholds."""

from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipcore._guard._log import GuardLog
from clipcore._guard._settings import THRESHOLDS

_MOST_POINTS = 200
_FEWEST_POINTS = 20
_LEVEL_POINTS = 10
_LEAST_FALL = 0.02
_NOISE_MARGIN = 5
_JUMP_FACTOR = 1.5
_SHARE_OF_PROGRESS = 0.2
_COLLAPSE = 30
_LEARNED = 0.2
_STEADY_RISE = 2


class Jump(NamedTuple):
    """A sudden rise of the loss from the level `before` to `peak`, at the point `position`."""

    position: int
    before: float
    peak: float


class LossHistory:
    """A run's finite losses, as the means of up to 200 bins.

    Attributes:
        name_of: Names the step at which a point's bin begins, as in "step 12".
        is_known: Whether there are enough points to judge by.
        has_scale: It is False if the loss began at zero or was negative, as in policy gradients.
        first: The level at the start.
        last: The level at the end.
        best: The lowest level.
        noise: The usual change from one point to the next.
    """

    def __init__(
        self, values: NDArray[np.float64], name_of: Callable[[int], str], first: float | None = None
    ) -> None:
        finite = np.flatnonzero(np.abs(values) < 1e100)
        edges = np.linspace(0, len(finite), min(len(finite), _MOST_POINTS) + 1).astype(int)
        self.values = np.add.reduceat(values[finite], edges[:-1]) / np.diff(edges)
        self.name_of: Callable[[int], str] = lambda position: name_of(int(finite[edges[position]]))
        self.is_known = len(self.values) >= _FEWEST_POINTS
        known = self.values if self.is_known else np.zeros(_FEWEST_POINTS)
        self._levels: list[float] = [
            median(part.tolist()) for part in np.array_split(known, _LEVEL_POINTS)
        ]
        self.first: float = median(known[:3].tolist())
        self.last, self.best = self._levels[-1], min(self._levels)
        self.noise: float = median(np.abs(np.diff(known)).tolist())
        self.has_scale = self.is_known and known.min() >= 0 and known[0] > 0 and first != 0

    @staticmethod
    def empty() -> "LossHistory":
        return LossHistory(np.empty(0), str)

    @staticmethod
    def of_guard(log: GuardLog) -> "LossHistory":
        curve = log.curve.means()
        starts = np.maximum(curve.step - np.diff(curve.step[:2], append=0).max(initial=1) + 1, 1)
        for event in log.record.events_of("loss_rose"):  # It knows the step within a bin.
            onset = event["step"] - THRESHOLDS.level_losses // 2
            starts[(starts <= onset) & (onset <= curve.step)] = onset
        losses = curve.loss.copy()
        for event in log.record.standing_rollbacks():  # Those steps have left no trace.
            losses[(event["to_step"] < curve.step) & (starts <= event["step"])] = np.nan
        return LossHistory(losses, lambda i: f"step {starts[i]:,.0f}", log.record.first_loss)

    def has_fallen(self) -> bool:
        return self.first - self.best > max(_LEAST_FALL * abs(self.first), 2 * self.noise)

    def has_learned(self) -> bool:
        """Whether it has fallen so far that nothing can be badly wrong."""
        return self.has_scale and self.last < _LEARNED * self.first

    def has_risen(self) -> bool:
        """Whether it ends well above its best, by more than half of what it ever fell."""
        rise = self.last - self.best
        least = max((self.first - self.best) / 2, self.best / 4, _NOISE_MARGIN * self.noise)
        return self.has_scale and rise > least

    def has_worsened(self) -> bool:
        """Whether a rise means harm, unlike a GAN's losses, which dip early and then wander."""
        if self.has_fallen():
            is_early_dip = self._levels.index(self.best) < _LEVEL_POINTS // 5
            return self.has_risen() and (self.last > _JUMP_FACTOR * self.first or not is_early_dip)
        is_steady = self._levels == sorted(self._levels)
        return self.has_risen() and is_steady and self.last > _STEADY_RISE * self.first

    def jumps(self) -> list[Jump]:
        """Find the points at which the loss left its level at once, and stayed away for a while."""
        found: list[Jump] = []
        values = self.values
        for i in range(2, len(values) - 2) if self.has_scale else ():
            earlier = values[max(i - _LEVEL_POINTS, 0) : i]
            before, after = float(np.median(earlier)), float(np.median(values[i : i + 3]))
            noise = max(float(np.median(np.abs(np.diff(earlier)))), self.noise)
            least = max(_NOISE_MARGIN * noise, _SHARE_OF_PROGRESS * (self.first - before))
            is_jump = min(after, values[i]) > max(before + least, _JUMP_FACTOR * before)
            is_sudden = values[i : i + 2].max() - values[i - 1] > (after - before) / 2
            if is_jump and is_sudden and not (found and i - found[-1].position <= _LEVEL_POINTS):
                found.append(Jump(i, before, float(values[i : i + 3].max())))
        return found

    def has_stayed_up(self, jump: Jump) -> bool:
        """A model that learns new data brings the loss most of the way back, and keeps it there."""
        later = self.values[jump.position :]
        parts = np.array_split(later, max(len(later) // _LEVEL_POINTS, 1))
        levels = [float(np.median(part)) for part in parts]
        excess = levels[-1] - jump.before
        is_learning = excess < (jump.peak - jump.before) / 2 and levels[-1] < 1.25 * min(levels)
        # On the scale of the first losses, it must also regain half of its earlier progress.
        if self.first > max(_JUMP_FACTOR * jump.before, levels[-1] / 2):
            is_learning &= excess < (self.first - jump.before) / 2
        least = max(_SHARE_OF_PROGRESS * (self.first - jump.before), _NOISE_MARGIN * self.noise)
        is_up = min(levels) > jump.before and excess > max(least, jump.before / 2)
        return len(later) >= _LEVEL_POINTS and is_up and not is_learning

    def has_collapsed_after(self, jump: Jump) -> bool:
        """Degenerate data, such as one label on every row, is far easier than the real data.

        A fall after a jump at the very start is ordinary learning, as no level had been reached.
        """
        is_early = jump.position < len(self.values) / _LEVEL_POINTS
        if is_early and _JUMP_FACTOR * jump.before > self.first:
            return False
        return float(np.median(self.values[-5:])) < jump.before / 10


def collapse_in(values: NDArray[np.float64], least_after: int) -> tuple[int, float, float] | None:
    """Find where positive values fell at once to a small part of their level, and stayed there.

    Returns:
        The first low position, the level before it, and the level afterwards.
    """
    if len(values) < _LEVEL_POINTS + least_after:
        return None
    highest_later = np.maximum.accumulate(values[::-1])[::-1]
    # Only the positions at which the highest later value falls can be the first low one.
    falls = np.flatnonzero(np.diff(highest_later[: len(values) - least_after + 1]) < 0) + 1
    for i in falls[falls >= _LEVEL_POINTS - 2][-1000:].tolist():
        before = float(np.median(values[max(i - _LEVEL_POINTS, 0) : i]))
        is_sudden = np.median(values[i - 5 : i - 2]) > before / 2  # Convergence is gradual.
        if is_sudden and highest_later[i] < min(before, values[i - 3 : i].max()) / _COLLAPSE:
            return i, before, float(np.median(values[i:]))
    return None
