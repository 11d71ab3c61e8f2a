"""The usual level of a run's loss, whether the loss has left it, and what came before that."""

import itertools
import math
import statistics
from collections import deque
from typing import Literal, NamedTuple

from clipcore._guard._settings import THRESHOLDS as T

Cause = Literal["steps", "new rate", "wild rate"]

_REMEMBERED = 100


class _Row(NamedTuple):
    """One loss and its gradient norm, with the largest values of the steps that led to it."""

    loss: float
    norm: float
    weight_change: float
    rate: float


class LossHistory:
    """The recent finite losses of a run.

    Attributes:
        start: The level from which the loss's fall is measured.
        best: The lowest median of a window of losses, or inf until a window is full.
        margin: The loss has risen when its level is this far above `best`.
        count: How many losses there have been.
    """

    def __init__(self, start: float | None) -> None:
        self.start = start
        self.best = math.inf
        self.margin = 0.0
        self.count = 0
        self._rows: deque[_Row] = deque(maxlen=_REMEMBERED)
        self._count_at_restart = 0
        self._weight_change = self._rate = 0.0
        """The largest since the last loss."""
        self._unconfirmed: _Row | None = None
        """The last calm window, which may already hold the cause of a rise that is yet to come."""
        self._usual: _Row | None = None
        self._highest: _Row | None = None
        """The last confirmed calm window, and the highest values among all of those."""

    @property
    def calm_rate(self) -> float:
        """The highest learning rate at which the run was calm, or 0."""
        return 0.0 if self._highest is None else self._highest.rate

    @property
    def usual_norm(self) -> float:
        return 0.0 if self._usual is None else self._usual.norm

    def observe_loss(self, loss: float, norm: float) -> None:
        self.start = loss if self.start is None else self.start
        self._rows.append(_Row(loss, norm, self._weight_change, self._rate))
        self._weight_change = self._rate = 0.0
        self.count += 1
        if (self.count - self._count_at_restart) % T.window == 0 and not self.has_risen():
            self._learn_from_window()

    def observe_update(self, weight_change: float, rate: float) -> None:
        """Call it after `observe_loss`, since a step's update comes after its loss."""
        if math.isfinite(weight_change):
            self._weight_change = max(self._weight_change, weight_change)
        self._rate = max(self._rate, rate)

    def level(self, count: int = T.level_losses) -> float:
        """The median of the last losses, or -inf if there are none."""
        recent = itertools.islice(reversed(self._rows), count)
        return statistics.median([row.loss for row in recent] or [-math.inf])

    def stays_under(self, limit: float) -> bool:
        """Whether the last few losses all lie from 0 to `limit`."""
        recent = list(self._rows)[-T.collapsed_losses :]
        return len(recent) == T.collapsed_losses and all(0 <= row.loss < limit for row in recent)

    def norm_level(self) -> float:
        return statistics.median(row.norm for row in list(self._rows)[-T.level_losses :])

    def has_level(self) -> bool:
        return len(self._rows) >= T.level_losses

    def is_high(self, loss: float, share_of_margin: float = 1.0) -> bool:
        return loss > self.best + share_of_margin * self.margin

    def has_risen(self) -> bool:
        return self.has_level() and self.is_high(self.level())

    def is_near_its_best(self) -> bool:
        return not self.is_high(self.level(T.window // 2), 0.5)

    def progress(self) -> float:
        return 0.0 if self.start is None else self.start - self.best

    def cause_of_rise(self) -> Cause | None:
        """What the optimizer did before the loss rose. None if the rise needs no rollback.

        A loss that has never fallen says nothing about progress, so its rises have no cause.
        """
        if self.progress() <= self.margin:
            return None
        rows = list(self._rows)
        recent = range(len(rows) - T.level_losses, len(rows))
        onset = next(i for i in recent if self.is_high(rows[i].loss))
        return self._cause_in(rows[max(onset - T.steps_before_rise, 0) : onset + 1])

    def cause_of_nonfinite_steps(self) -> Cause | None:
        lost = _Row(math.inf, math.inf, self._weight_change, self._rate)
        return self._cause_in([*list(self._rows)[-T.steps_before_rise :], lost])

    def restart(self, best: float = math.inf) -> None:
        """Forget the recent losses. Without `best`, the next window sets the level."""
        self._rows.clear()
        self._count_at_restart = self.count
        self._weight_change = self._rate = 0.0
        self._unconfirmed = None
        self.best = best

    def _cause_in(self, rows: list[_Row]) -> Cause | None:
        """The last row is the first bad one. Its gradient norm is a symptom and not a cause."""
        usual, highest = self._usual, self._highest
        if usual is None or highest is None:
            return None
        rate = max(row.rate for row in rows)
        if rate > T.new_rate * highest.rate > 0:
            return "wild rate" if rate > T.wild_rate * highest.rate else "new rate"
        change = max(row.weight_change for row in rows)
        norm = statistics.median([row.norm for row in rows[-T.level_losses : -1]] or [0.0])
        is_abnormal = change > max(T.abnormal * usual.weight_change, highest.weight_change)
        is_growing = norm > max(T.abnormal * usual.norm, highest.norm)
        # Ordinary updates cannot take the loss from its best to far above it in one step.
        is_jump = (
            len(rows) > 1 and rows[-2].loss <= self.best and self.is_high(rows[-1].loss, T.jump)
        )
        return "steps" if is_abnormal or (is_growing and not is_jump) else None

    def _learn_from_window(self) -> None:
        losses, norms, changes, rates = zip(*list(self._rows)[-T.window :], strict=True)
        level = statistics.median(losses)
        if not self.is_high(level, 0.5):
            norm, rate = statistics.median(norms), statistics.median(rates)
            self._confirm(_Row(level, norm, max(changes), rate))

        steps = [abs(b.loss - a.loss) for a, b in itertools.pairwise(self._rows)]
        noise = T.noise_margin * statistics.quantiles(steps, n=10, method="inclusive")[-1]
        self.best = min(self.best, level)
        self.margin = max(noise, T.progress_margin * self.progress())

    def _confirm(self, window: _Row) -> None:
        """A calm window proves the one before it healthy. A run's first is taken on trust."""
        confirmed = window if self._usual is None else self._unconfirmed
        self._unconfirmed = window
        if confirmed is not None:
            self._usual = confirmed
            self._highest = _Row(*map(max, confirmed, self._highest or confirmed))
