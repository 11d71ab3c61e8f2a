"""Following the loss after the data has made it jump, in case that data ruins the model."""

import math
from dataclasses import dataclass
from typing import Literal

from clipcore._guard._loss_history import LossHistory
from clipcore._guard._settings import THRESHOLDS as T


@dataclass
class DataJump:
    """While it is followed, the snapshot from before the jump stays the trusted one.

    Attributes:
        first_loss: The loss of the untrained model.
        level: The level of the loss before the jump.
        norm: The usual gradient norm before the jump.
        cause: Why a rollback is due, once one is.
    """

    first_loss: float
    level: float
    norm: float
    cause: Literal["collapse", "dead"] | None = None
    _has_collapsed: bool = False
    _dead_losses: int = 0
    _level_at_last_snapshot: float = math.inf

    def observe(self, losses: LossHistory) -> None:
        """Call it after each loss."""
        level = losses.level()
        is_low = losses.stays_under(T.collapse * self.level)
        self._has_collapsed |= is_low
        if not losses.has_level():
            return
        norm = losses.norm_level()
        if self._has_collapsed and not is_low and self._share_lost(level) > T.lost_after_collapse:
            self.cause = "collapse"
        if self._is_as_if_untrained(level):
            # In a model that can learn, the gradient norm grows with the root of the loss.
            self._dead_losses += norm < T.dead_norm * self.norm * math.sqrt(level / self.level)
        else:
            self._dead_losses = 0
        if self._dead_losses >= T.dead_losses:
            self.cause = "dead"

    def is_over(self, level: float) -> bool:
        """Whether the model is learning the new data as any other. Ask once for each snapshot."""
        is_falling_fast = level < self._level_at_last_snapshot / 2
        self._level_at_last_snapshot = level
        return not (self._has_collapsed or is_falling_fast or self._is_as_if_untrained(level))

    def _share_lost(self, level: float) -> float:
        return (level - self.level) / (self.first_loss - self.level)

    def _is_as_if_untrained(self, level: float) -> bool:
        return level > 0 and abs(self._share_lost(level) - 1) < T.untrained_band
