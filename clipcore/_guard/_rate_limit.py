"""The limit on the learning rate. docs/guard.md describes it.

To first order, a step lowers the loss by minus the product of the gradient and the weights' change.
This *predicted fall* is a few percent of the loss in a tuned run, and more than all of it at ten
times the learning rate, whatever the scale of the weights.
"""

import math
from dataclasses import dataclass

from clipcore._guard._settings import RATE_THRESHOLDS as T
from clipcore._guard._settings import THRESHOLDS
from clipcore._guard._step_stats import WRITTEN, StepStats


def holds_ones(norm: float, size: int) -> bool:
    """Whether a vector is still as a normalisation layer starts, up to one small step."""
    return abs(norm / math.sqrt(size) - 1) < T.tolerance_of_ones


@dataclass
class RateLimit:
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
        is_settled: Whether the factor has stopped climbing quickly.
        steps_under_half: For how many steps in a row the factor has been under a half.
        uses_fall: It is False for good if the loss has no scale, or the model nothing to forget.
    """

    factor: float = 1.0
    rate: float = 0.0
    peak: float = 0.0
    fall_per_rate: float = 0.0
    first_loss: float = 0.0
    loss: float = 0.0
    losses: int = 0
    steps: int = 0
    measured_until: int = T.steps_measured_in_a_row
    lowered_at: int = 0
    loss_when_lowered: float = 0.0
    is_settled: bool = False
    steps_under_half: int = 0
    uses_fall: bool = True

    @staticmethod
    def in_mid_run(first_loss: float | None) -> "RateLimit":
        """The limit for a checkpoint that has none, and knows at most the run's first loss."""
        limit = RateLimit(steps=1)
        if first_loss is not None:
            limit._observe_loss(first_loss)
            limit.losses = T.first_losses
        return limit

    def is_probing(self) -> bool:
        """Whether nothing is known yet, so that the next step has to be a small one."""
        return self.steps == 0

    def wants_the_fall(self) -> bool:
        """Whether the next step should measure its predicted fall."""
        is_due = self.steps < self.measured_until or self.steps % T.steps_per_measurement == 0
        return self.uses_fall and is_due

    def is_holding_back(self) -> bool:
        """Whether the factor has been under a half for more than a few steps."""
        return self.steps_under_half > T.unreported_steps

    def follow_schedule(self, rate: float, *, is_resumed: bool = False) -> None:
        """Take note of a scheduled learning rate, if possible before the step that uses it."""
        if not 0 < rate < math.inf:
            return
        last_rate, self.rate = self.rate, rate
        allowed = self.factor * self.peak
        # A step in the schedule keeps its size. A drop that reaches the limit, or one at a resume,
        # is the user's correction, and takes the factor's place.
        is_drop = last_rate > THRESHOLDS.abrupt_drop * rate
        is_near = rate <= T.near_the_limit * self.factor * last_rate
        if is_drop and (is_resumed or (is_near and last_rate > T.end_of_decay * self.peak)):
            self.factor = min(self.factor * last_rate / rate, 1.0)
            self.peak *= rate / last_rate
        elif self.factor == 1:
            self.peak = rate
        elif rate > self.peak:
            self.factor, self.peak = max(allowed / rate, T.lowest_factor), rate
        self._lower_if_too_high()

    def observe(self, stats: StepStats) -> None:
        """Learn from a step, whose learning rate `follow_schedule` has been given."""
        if stats.loss is not None and math.isfinite(stats.loss):
            self._observe_loss(stats.loss)
        if stats.vectors_of_ones >= max(T.untrained_layers, T.untrained_share * stats.vectors):
            self._stop_predicting()
        # Loaded or unfrozen layers may need another learning rate.
        if stats.findings and stats.findings & WRITTEN:
            self.fall_per_rate = 0.0
            self._measure_each_step()
        if not (stats.has_moved_weights() and 0 < stats.rate < math.inf):
            return
        self.steps += 1
        fall = stats.predicted_fall
        if fall and math.isfinite(fall) and self.uses_fall and self.first_loss > 0:
            # Data that is harder than the first must not be held to that.
            usual_loss = max(self.first_loss, self.loss, stats.loss or 0.0)
            self._observe_fall(fall / usual_loss / stats.rate, stats.rate)
        self._lower_if_too_high()
        if stats.share_far_over > (T.keeps_sinking if self.factor < 1 else T.starts_sinking):
            self.factor = max(self.factor * T.sinking**stats.steps, T.lowest_factor)
            self.is_settled = True
        elif self.factor < 1 and stats.share_far_over < T.idle_bound:
            self._climb(stats.steps)
        self.steps_under_half = self.steps_under_half + stats.steps if self.factor < 0.5 else 0

    def _observe_loss(self, loss: float) -> None:
        if self.uses_fall and (loss < 0 or loss == self.losses == 0):
            self._stop_predicting()
        self.losses += 1
        self.loss += (loss - self.loss) / min(self.losses, T.first_losses)
        if self.losses <= T.first_losses:
            self.first_loss = self.loss
        if self.factor < 1 and 0 < self.loss_when_lowered < self.loss / T.harder_data:
            self._start_climbing()

    def _observe_fall(self, fall_per_rate: float, rate: float) -> None:
        if fall_per_rate * rate * self.factor > T.too_large_fall:
            self._measure_each_step()
        if self.fall_per_rate == 0:
            self.fall_per_rate = fall_per_rate
            return
        most = T.largest_measured_fall / (rate * self.factor)  # So that one bad batch does little.
        self.fall_per_rate += T.smoothing * (min(fall_per_rate, most) - self.fall_per_rate)

    def _lower_if_too_high(self) -> None:
        fall = self.fall_per_rate * self.rate
        if fall * self.factor <= T.too_large_fall:
            return
        if T.target_fall / fall < T.lowest_factor and self.losses <= T.first_losses:
            self._stop_predicting()  # No learning rate is that wrong, so the loss starts near zero.
            return
        self.factor = max(T.target_fall / fall, T.lowest_factor)
        self._start_climbing()

    def _start_climbing(self) -> None:
        self.lowered_at = self.steps
        self.loss_when_lowered = self.loss
        self.is_settled = False
        self._measure_each_step()

    def _measure_each_step(self) -> None:
        self.measured_until = self.steps + T.steps_measured_in_a_row

    def _climb(self, steps: int) -> None:
        """Give back what the predicted fall leaves room for.

        An optimizer's first steps predict far more than its later ones, so the factor at first
        climbs as a warm-up does. It must not go on once the data has been learned, when any
        learning rate predicts little, nor while the schedule decays, which it would cancel.
        """
        if self.rate < T.decayed * self.peak:
            return
        if self.factor < T.clear_excess and self.loss < T.learned * self.loss_when_lowered:
            self.is_settled = True
        age = self.steps - self.lowered_at
        growth = T.slow_climb**steps if self.is_settled else 1 + T.quick_climb / (age + 1)
        fall = self.fall_per_rate * self.peak
        room = 1.0
        if fall > T.plausible_fall:  # The square leads smoothly from there to the target.
            room = max(T.target_fall / fall, (T.plausible_fall / fall) ** 2)
        self.factor = max(self.factor, min(self.factor * growth, room))

    def _stop_predicting(self) -> None:
        self.uses_fall = False
        self.fall_per_rate = self.loss_when_lowered = 0.0
        self.factor = 1.0
