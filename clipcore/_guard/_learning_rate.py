"""The two factors by which a guard lowers the learning rate. docs/guard.md describes both.

The *limit* prevents harm. To first order, a step lowers the loss by minus the product of the
gradient and the weights' change. This *predicted fall* is a few percent of the loss in a tuned run,
and more than all of it at ten times the learning rate, whatever the scale of the weights.

The *cut* follows harm: the policy sets it when it rolls back. A step's learning rate is the
scheduled one times both factors. Checkpoints hold the fields of both classes by name.
"""

import math
from dataclasses import dataclass, replace

from clipcore._guard._settings import LR_THRESHOLDS, THRESHOLDS
from clipcore._guard._stats import WRITTEN, StepStats


def is_vector_of_ones(norm: float, size: int) -> bool:
    """Return True if a vector is still as a normalisation layer starts, up to one small step."""
    return abs(norm / math.sqrt(size) - 1) < LR_THRESHOLDS.tolerance_of_ones


@dataclass
class LearningRateLimit:
    """Lowers a learning rate that predicts too large a fall, or that only the bound keeps in check.

    Attributes:
        factor: Multiplies the scheduled learning rate.
        rate: The last scheduled learning rate.
        peak: The highest scheduled learning rate since the factor was last 1.
        fall_per_rate: The predicted fall at a learning rate of 1, as a share of the loss.
        first_loss: The mean of the first losses.
        loss: A moving average of the losses.
        losses: How many losses there have been.
        steps: How many steps with a learning rate above 0 have moved the weights.
        measured_until: Up to this value of `steps`, every step measures its predicted fall.
        lowered_at: The value of `steps` when the predicted fall last lowered the factor.
        loss_when_lowered: The value of `loss` at that time.
        is_settled: True once the factor has stopped climbing quickly.
        steps_under_half: For how many steps in a row the factor has been under a half.
        uses_fall: False for good if the loss has no scale, or the model has nothing to forget.
    """

    factor: float = 1.0
    rate: float = 0.0
    peak: float = 0.0
    fall_per_rate: float = 0.0
    first_loss: float = 0.0
    loss: float = 0.0
    losses: int = 0
    steps: int = 0
    measured_until: int = LR_THRESHOLDS.steps_measured_in_a_row
    lowered_at: int = 0
    loss_when_lowered: float = 0.0
    is_settled: bool = False
    steps_under_half: int = 0
    uses_fall: bool = True

    @staticmethod
    def start_mid_run(first_loss: float | None = None) -> "LearningRateLimit":
        """Return a limit for a run that is under way, and so needs no small first step."""
        limit = LearningRateLimit(steps=1)
        if first_loss is not None:
            limit._observe_loss(first_loss)
            limit.losses = LR_THRESHOLDS.first_losses
        return limit

    def is_probing(self) -> bool:
        """Return True if nothing is known yet, so that the next step has to be a small one."""
        return self.steps == 0

    def is_measurement_due(self) -> bool:
        """Return True if the next step should measure its predicted fall."""
        is_periodic = self.steps % LR_THRESHOLDS.steps_per_measurement == 0
        return self.uses_fall and (is_periodic or self.steps < self.measured_until)

    def is_worth_reporting(self) -> bool:
        """Return True if the factor has been under a half for more than a few steps."""
        return self.steps_under_half > LR_THRESHOLDS.unreported_steps

    def follow_schedule(self, lr: float, *, is_resumed: bool = False) -> None:
        """Adjust the factor to a scheduled learning rate, if possible before a step uses it."""
        if not 0 < lr < math.inf:
            return
        last_lr, self.rate = self.rate, lr
        # An ordinary step down in the schedule keeps its size. But a drop that reaches the limit,
        # or one at a resume, is the user's correction and takes the factor's place.
        is_drop = last_lr > THRESHOLDS.abrupt_drop * lr
        is_near_limit = lr <= LR_THRESHOLDS.near_limit * self.factor * last_lr
        is_before_end = last_lr > LR_THRESHOLDS.end_of_decay * self.peak
        if is_drop and (is_resumed or (is_near_limit and is_before_end)):
            self.factor = min(self.factor * last_lr / lr, 1.0)
            self.peak *= lr / last_lr
        elif self.factor == 1:
            self.peak = lr
        elif lr > self.peak:  # A warm-up ends at the limit.
            self.factor = max(self.factor * self.peak / lr, LR_THRESHOLDS.min_factor)
            self.peak = lr
        self._lower_if_too_high()

    def observe(self, stats: StepStats) -> None:
        """Learn from a step, after `follow_schedule` has been given its learning rate."""
        if stats.loss is not None and math.isfinite(stats.loss):
            self._observe_loss(stats.loss)
        min_ones = LR_THRESHOLDS.untrained_share * stats.vectors
        if stats.vectors_of_ones >= max(LR_THRESHOLDS.untrained_layers, min_ones):
            self._stop_using_fall()
        # Loaded or unfrozen layers may need another learning rate.
        if stats.flags and stats.flags & WRITTEN:
            self.fall_per_rate = 0.0
            self._measure_next_steps()
        if not (stats.has_moved_weights() and 0 < stats.lr < math.inf):
            return

        self.steps += 1
        fall = stats.predicted_fall
        if fall and math.isfinite(fall) and self.uses_fall and self.first_loss > 0:
            # Data that is harder than the first batches is measured against its own loss.
            usual_loss = max(self.first_loss, self.loss, stats.loss or 0.0)
            self._observe_fall(fall / usual_loss / stats.lr, stats.lr)
        self._lower_if_too_high()

        max_share = LR_THRESHOLDS.keeps_sinking if self.factor < 1 else LR_THRESHOLDS.starts_sinking
        if stats.share_far_over > max_share:
            sunk = self.factor * LR_THRESHOLDS.sinking**stats.steps
            self.factor = max(sunk, LR_THRESHOLDS.min_factor)
            self.is_settled = True
        elif self.factor < 1 and stats.share_far_over < LR_THRESHOLDS.idle_bound:
            self._climb(stats.steps)
        self.steps_under_half = self.steps_under_half + stats.steps if self.factor < 0.5 else 0

    def _observe_loss(self, loss: float) -> None:
        # A loss that is negative or begins at zero has no scale, as in policy gradients.
        if self.uses_fall and (loss < 0 or (loss == 0 and self.losses == 0)):
            self._stop_using_fall()
        self.losses += 1
        self.loss += (loss - self.loss) / min(self.losses, LR_THRESHOLDS.first_losses)
        if self.losses <= LR_THRESHOLDS.first_losses:
            self.first_loss = self.loss
        if self.factor < 1 and 0 < self.loss_when_lowered < self.loss / LR_THRESHOLDS.harder_data:
            self._start_quick_climb()

    def _observe_fall(self, fall_per_lr: float, lr: float) -> None:
        if not math.isfinite(fall_per_lr):  # An overflow here could not be saved and loaded.
            return
        if fall_per_lr * lr * self.factor > LR_THRESHOLDS.too_large_fall:
            self._measure_next_steps()
        if self.fall_per_rate == 0:
            self.fall_per_rate = fall_per_lr
        else:
            capped = min(fall_per_lr, LR_THRESHOLDS.max_measured_fall / (lr * self.factor))
            self.fall_per_rate += LR_THRESHOLDS.smoothing * (capped - self.fall_per_rate)

    def _lower_if_too_high(self) -> None:
        fall = self.fall_per_rate * self.rate
        if fall * self.factor <= LR_THRESHOLDS.too_large_fall:
            return
        factor = LR_THRESHOLDS.target_fall / fall
        if factor < LR_THRESHOLDS.min_factor and self.losses <= LR_THRESHOLDS.first_losses:
            self._stop_using_fall()  # No learning rate is that wrong, so the loss starts near zero.
        else:
            self.factor = max(factor, LR_THRESHOLDS.min_factor)
            self._start_quick_climb()

    def _climb(self, steps: int) -> None:
        """Raise the factor as far as the predicted fall allows.

        An optimizer's first steps predict far more than its later ones, so the factor at first
        climbs as a warm-up does. It must not go on once the data has been learned, when any
        learning rate predicts little, nor while the schedule decays, which it would cancel.
        """
        if self.rate < LR_THRESHOLDS.decayed * self.peak:
            return
        has_learned = self.loss < LR_THRESHOLDS.learned * self.loss_when_lowered
        if has_learned and self.factor < LR_THRESHOLDS.clear_excess:
            self.is_settled = True
        if self.is_settled:
            growth = LR_THRESHOLDS.slow_climb**steps
        else:
            growth = 1 + LR_THRESHOLDS.quick_climb / (self.steps - self.lowered_at + 1)
        fall, plausible = self.fall_per_rate * self.peak, LR_THRESHOLDS.plausible_fall
        max_factor = 1.0
        if fall > plausible:  # The square leads smoothly from there to the target.
            max_factor = max(LR_THRESHOLDS.target_fall / fall, (plausible / fall) ** 2)
        self.factor = max(self.factor, min(self.factor * growth, max_factor))

    def _start_quick_climb(self) -> None:
        self.lowered_at = self.steps
        self.loss_when_lowered = self.loss
        self.is_settled = False
        self._measure_next_steps()

    def _measure_next_steps(self) -> None:
        self.measured_until = self.steps + LR_THRESHOLDS.steps_measured_in_a_row

    def _stop_using_fall(self) -> None:
        self.uses_fall = False
        self.fall_per_rate = self.loss_when_lowered = 0.0
        self.factor = 1.0


@dataclass(frozen=True)
class LearningRateCut:
    """How far rollbacks have lowered the learning rate. Its methods return a new cut.

    Attributes:
        factor: Multiplies the scheduled learning rate.
        ceiling: The highest learning rate that is allowed, after a rise of it caused a rollback.
        last_rate: The last scheduled learning rate. It is recorded only while there is a cut.
    """

    factor: float = 1.0
    ceiling: float | None = None
    last_rate: float | None = None

    def follow_schedule(self, lr: float, limit_factor: float) -> "LearningRateCut":
        """Hold a rising learning rate at the ceiling, and let a slow decay keep its shape.

        An abrupt drop gives back as much of the factor, because the user or the schedule has then
        made the correction that the factor stood in for.
        """
        if not 0 < lr < math.inf or (self.factor == 1 and self.ceiling is None):
            return self
        if self.last_rate is not None and (drop := self.last_rate / lr) > THRESHOLDS.abrupt_drop:
            return LearningRateCut(min(self.factor * drop, 1.0), None, lr)
        max_factor = (self.ceiling or math.inf) / (lr * limit_factor)
        return LearningRateCut(min(self.factor, max_factor), self.ceiling, lr)

    def climb(self, rate_cut: float) -> "LearningRateCut":
        """Give back a part of one cut by `Recovery.rate_cut`, after a healthy interval."""
        if rate_cut == 1:  # A run that was cut may resume with settings that never cut.
            rate_cut = self.factor or 1.0
        growth = rate_cut ** (-1 / THRESHOLDS.snapshots_to_undo_cut)
        return replace(self, factor=min(self.factor * growth, 1.0))
