"""The factor by which rollbacks have lowered the learning rate."""

import math
from dataclasses import dataclass, replace

from clipcore._guard._settings import THRESHOLDS as T


@dataclass(frozen=True)
class RateCut:
    """It multiplies the learning rate together with the factor of the `RateLimit`.

    Attributes:
        ceiling: The highest learning rate that is allowed, after a rise of it caused a rollback.
        last_rate: The last scheduled learning rate. It is kept only while there is a cut.
    """

    factor: float = 1.0
    ceiling: float | None = None
    last_rate: float | None = None

    def following_schedule(self, rate: float, limit: float) -> "RateCut":
        """Hold a rising learning rate at the ceiling, and let a slow decay keep its shape.

        An abrupt drop gives back as much of the factor, because the user or the schedule has then
        made the correction that the factor stood in for. `limit` is the limit's factor.
        """
        if not 0 < rate < math.inf or (self.factor == 1 and self.ceiling is None):
            return self
        if self.last_rate is not None and (drop := self.last_rate / rate) > T.abrupt_drop:
            return RateCut(min(self.factor * drop, 1.0), None, rate)
        highest = (self.ceiling or math.inf) / (rate * limit)
        return RateCut(min(self.factor, highest), self.ceiling, rate)

    def climbed(self, rate_cut: float) -> "RateCut":
        """Give back a little after a calm interval."""
        # A run may resume with settings that never cut.
        growth = (rate_cut if rate_cut < 1 else self.factor or 1.0) ** (-1 / T.climbs_for_a_cut)
        return replace(self, factor=min(self.factor * growth, 1.0))
