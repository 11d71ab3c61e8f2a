"""The policy's view of the loss: its usual level, whether it has risen, and why.

`LossTracker` observes every finite loss. When the loss rises, the steps before the rise show who
caused it. If it was the optimizer, a `LossRise` waits to see whether the loss heals by itself. If
it was the data, a `DataJump` watches for the two cases in which data ruins the model.
"""

import itertools
import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

from clipcore._guard._settings import THRESHOLDS

RiseCause = Literal["abnormal steps", "high lr", "extreme lr"]

_MAX_POINTS = 100


class LossPoint(NamedTuple):
    """A loss and its gradient norm, with the largest values among the updates that led to it."""

    loss: float
    norm: float
    weight_change: float
    lr: float


class LossTracker:
    """Follows the recent finite losses of a run.

    Attributes:
        first_loss: The loss from which progress is measured.
        best: The lowest median of a window of losses, or inf until a window is full.
        margin: The loss has risen when its level is this far above `best`.
        count: How many losses there have been.
        usual: The values of the last window that has proved healthy.
        highest: The highest values among all windows that have proved healthy.
    """

    def __init__(self, first_loss: float | None) -> None:
        self.first_loss = first_loss
        self.best = math.inf
        self.margin = 0.0
        self.count = 0
        self.usual: LossPoint | None = None
        self.highest: LossPoint | None = None
        self._unconfirmed: LossPoint | None = None
        """The newest healthy window waits here, as it may hold the cause of a later rise."""
        self._points: deque[LossPoint] = deque(maxlen=_MAX_POINTS)
        self._count_at_restart = 0
        self._weight_change = self._lr = 0.0
        """These are the largest values among the updates since the last loss."""

    def observe_loss(self, loss: float, norm: float) -> None:
        if self.first_loss is None:
            self.first_loss = loss
        self._points.append(LossPoint(loss, norm, self._weight_change, self._lr))
        self._weight_change = self._lr = 0.0
        self.count += 1
        if (self.count - self._count_at_restart) % THRESHOLDS.window == 0 and not self.has_risen():
            self._learn_from_window()

    def observe_update(self, weight_change: float, lr: float) -> None:
        """Record a step's update. Call this after `observe_loss`, as the update came later."""
        if math.isfinite(weight_change):
            self._weight_change = max(self._weight_change, weight_change)
        self._lr = max(self._lr, lr)

    def restart(self, best: float = math.inf) -> None:
        """Forget the recent losses. Unless `best` is given, the next window sets the level."""
        self._points = deque(maxlen=self._points.maxlen)  # A copy may share the old deque.
        self._count_at_restart = self.count
        self._weight_change = self._lr = 0.0
        self._unconfirmed = None
        self.best = best

    def last_points(self, count: int) -> list[LossPoint]:
        return list(self._points)[-count:]

    def level(self, count: int = THRESHOLDS.level_losses) -> float:
        """Return the median of the last losses, or -inf if there are none."""
        recent = itertools.islice(reversed(self._points), count)
        return statistics.median([point.loss for point in recent] or [-math.inf])

    def has_level(self) -> bool:
        return len(self._points) >= THRESHOLDS.level_losses

    def is_high(self, loss: float, margins: float = 1.0) -> bool:
        return loss > self.best + margins * self.margin

    def has_risen(self) -> bool:
        return self.has_level() and self.is_high(self.level())

    def is_near_best(self) -> bool:
        return not self.is_high(self.level(THRESHOLDS.window // 2), 0.5)

    def progress(self) -> float:
        return 0.0 if self.first_loss is None else self.first_loss - self.best

    def explain_rise(self) -> RiseCause | None:
        """Return what the optimizer did before the loss rose, or None if it is not to blame."""
        # A loss that has never fallen does not measure progress, so its rises mean nothing.
        if self.progress() <= self.margin:
            return None
        points = list(self._points)
        recent = range(len(points) - THRESHOLDS.level_losses, len(points))
        onset = next(i for i in recent if self.is_high(points[i].loss))
        return self._find_cause(points[max(onset - THRESHOLDS.steps_before_rise, 0) : onset + 1])

    def explain_nonfinite_steps(self) -> RiseCause | None:
        """Return what the optimizer did before the steps turned non-finite, or None."""
        nonfinite = LossPoint(math.inf, math.inf, self._weight_change, self._lr)
        return self._find_cause([*self.last_points(THRESHOLDS.steps_before_rise), nonfinite])

    def _find_cause(self, points: list[LossPoint]) -> RiseCause | None:
        """Compare the points that lead up to the first high loss with the healthy windows."""
        usual, highest = self.usual, self.highest
        if usual is None or highest is None:
            return None
        lr = max(point.lr for point in points)
        if lr > THRESHOLDS.high_lr * highest.lr > 0:
            return "extreme lr" if lr > THRESHOLDS.extreme_lr * highest.lr else "high lr"
        change = max(point.weight_change for point in points)
        if change > max(THRESHOLDS.abnormal * usual.weight_change, highest.weight_change):
            return "abnormal steps"
        # The gradient norm of the high loss itself is a symptom, and so is left out.
        norms = [point.norm for point in points[-THRESHOLDS.level_losses : -1]] or [0.0]
        is_growing = statistics.median(norms) > max(THRESHOLDS.abnormal * usual.norm, highest.norm)
        # Ordinary updates cannot take the loss from its best to far above it in one step.
        was_at_best = len(points) > 1 and points[-2].loss <= self.best
        is_jump = was_at_best and self.is_high(points[-1].loss, THRESHOLDS.jump_margins)
        return "abnormal steps" if is_growing and not is_jump else None

    def _learn_from_window(self) -> None:
        losses, norms, changes, lrs = zip(*self.last_points(THRESHOLDS.window), strict=True)
        level = statistics.median(losses)
        if not self.is_high(level, 0.5):
            # A healthy window proves the one before it healthy. A run's first is taken on trust.
            norm, lr = statistics.median(norms), statistics.median(lrs)
            window = LossPoint(level, norm, max(changes), lr)
            confirmed = window if self.usual is None else self._unconfirmed
            self._unconfirmed = window
            if confirmed is not None:
                self.usual = confirmed
                self.highest = LossPoint(*map(max, confirmed, self.highest or confirmed))

        moves = [abs(b.loss - a.loss) for a, b in itertools.pairwise(self._points)]
        noise = THRESHOLDS.noise_margin * statistics.quantiles(moves, n=10, method="inclusive")[-1]
        self.best = min(self.best, level)
        self.margin = max(noise, THRESHOLDS.progress_margin * self.progress())


@dataclass
class LossRise:
    """A rise of the loss that the optimizer caused, and that may still heal.

    Attributes:
        height: How far the level has been above its best. It has to halve at regular intervals.
        needs_rollback: True once it has failed to do so, and at once for an extreme learning rate.
    """

    height: float
    needs_rollback: bool
    _loss_count: int = 0

    def observe(self, height: float) -> None:
        self._loss_count += 1
        if self._loss_count % THRESHOLDS.healing_losses:
            self.height = max(self.height, height)
        elif height < self.height / 2:
            self.height = height
        else:
            self.needs_rollback = True


@dataclass
class DataJump:
    """A rise of the loss that the data caused. The model usually just learns the new data.

    While the policy follows a jump, the snapshot from before it stays the trusted one.

    Attributes:
        first_loss: The loss of the untrained model.
        level: The level of the loss before the jump.
        norm: The usual gradient norm before the jump.
        rollback_cause: None until the data has ruined the model. It is `"collapse"` if the loss
            fell to almost nothing and jumped again, and `"dead"` if the model no longer learns.
    """

    first_loss: float
    level: float
    norm: float
    rollback_cause: Literal["collapse", "dead"] | None = None
    _has_collapsed: bool = False
    _dead_losses: int = 0
    _level_at_last_snapshot: float = math.inf

    def observe(self, losses: LossTracker) -> None:
        """Judge the model again, after `losses` has observed a new loss."""
        last = losses.last_points(THRESHOLDS.collapsed_losses)
        low_count = sum(0 <= point.loss < THRESHOLDS.collapse * self.level for point in last)
        is_low = low_count == THRESHOLDS.collapsed_losses
        self._has_collapsed |= is_low
        if not losses.has_level():
            return
        level = losses.level()
        is_after_collapse = self._has_collapsed and not is_low
        if is_after_collapse and self._share_lost(level) > THRESHOLDS.lost_after_collapse:
            self.rollback_cause = "collapse"
        if self._is_like_untrained(level):
            # In a model that can learn, the gradient norm grows with the root of the loss.
            norms = [point.norm for point in losses.last_points(THRESHOLDS.level_losses)]
            min_norm = THRESHOLDS.dead_norm * self.norm * math.sqrt(level / self.level)
            self._dead_losses += statistics.median(norms) < min_norm
        else:
            self._dead_losses = 0
        if self._dead_losses >= THRESHOLDS.dead_losses:
            self.rollback_cause = "dead"

    def is_over(self, level: float) -> bool:
        """Return True if the model learns the new data like any other. Call once per snapshot."""
        is_falling_fast = level < self._level_at_last_snapshot / 2
        self._level_at_last_snapshot = level
        return not (self._has_collapsed or is_falling_fast or self._is_like_untrained(level))

    def _share_lost(self, level: float) -> float:
        """Return which share of the progress before the jump is lost at this level."""
        return (level - self.level) / (self.first_loss - self.level)

    def _is_like_untrained(self, level: float) -> bool:
        return level > 0 and abs(self._share_lost(level) - 1) < THRESHOLDS.untrained_band
