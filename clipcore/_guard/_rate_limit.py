"""The factor by which a guard multiplies the scheduled learning rate."""

import math
from dataclasses import dataclass, replace

from clipcore._guard._settings import THRESHOLDS as T


@dataclass(frozen=True)
class RateLimit:
    """The factor has two parts, which climb back at different speeds.

    Attributes:
        cut: What rollbacks have taken off.
        limit: What was taken off because the bound had to hold back most updates.
        ceiling: The highest learning rate that is allowed, after a rise of it caused a rollback.
        last_rate: The last scheduled learning rate. It is kept only while the factor is under 1.
    """

    cut: float = 1.0
    limit: float = 1.0
    ceiling: float | None = None
    last_rate: float | None = None

    @property
    def factor(self) -> float:
        return self.cut * self.limit

    def following_schedule(self, rate: float) -> "RateLimit":
        """Hold a rising learning rate at the ceiling, and let a slow decay keep its shape.

        An abrupt drop gives back as much of the factor, because the user or the schedule has then
        made the correction that the factor stood in for.
        """
        if not 0 < rate < math.inf or (self.factor == 1 and self.ceiling is None):
            return self
        cut, limit = self.cut, self.limit
        if self.last_rate is not None and (drop := self.last_rate / rate) > T.abrupt_drop:
            if self.ceiling is not None:
                return RateLimit(min(cut * drop, 1.0), limit, None, rate)
            limit = min(limit * drop, 1.0)
            cut = min(cut * drop * self.limit / limit, 1.0)
        if self.ceiling is not None:
            cut = min(cut, self.ceiling / (rate * limit))
        return RateLimit(cut, limit, self.ceiling, rate)

    def sunk(self, steps: int) -> "RateLimit":
        return replace(self, limit=max(self.limit * T.sinking**steps, T.lowest_limit))

    def climbed(self, rate_cut: float, recent_rollbacks: int, steps: int) -> "RateLimit":
        """Give back a little after `steps` calm steps. Each further rollback slows the climb."""
        climbs = T.climbs_for_a_cut * max(recent_rollbacks - 1, 1)
        # A run may resume with settings that never cut.
        growth = (rate_cut if rate_cut < 1 else self.cut) ** (-1 / climbs) if self.cut else 1.0
        limit = self.limit * T.climbing**steps
        return replace(self, cut=min(self.cut * growth, 1.0), limit=min(limit, 1.0))
