"""Telling damage from harder data: the trusted weights and the present ones take turns."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from clipcore._recovery._losses import Band

Symptom = Literal["loss", "nonfinite", "earlier shift"]


class Moment(NamedTuple):
    """What the policy knows of a snapshot."""

    step: int
    level: float
    rate: float


_TURNS = (True, False, False, True, True, False)
"""Whether each step is the old weights'. Neither a trend in the data, nor the end of a burst, nor
two kinds of batch that alternate, favours one side."""


@dataclass
class Trial:
    """A bad step counts as a loss of inf."""

    symptom: Symptom
    old: Moment
    band: Band
    first_level: float
    """That of the present weights, before the trial."""
    old_losses: list[float] = field(default_factory=list)
    present_losses: list[float] = field(default_factory=list)
    _turns_given: int = 0

    def next_turn_is_the_old_weights(self) -> bool:
        self._turns_given += 1
        return self._turns_given <= len(_TURNS) and _TURNS[self._turns_given - 1]

    def observe(self, loss: float, *, of_old_weights: bool) -> None:
        (self.old_losses if of_old_weights else self.present_losses).append(loss)

    def is_over(self) -> bool:
        """Each turn of the old weights costs a step, so it ends once they have no chance."""
        if self.old_losses and self.old_losses[0] >= self.first_level - self.band.margin / 2:
            return True
        return len(self.old_losses) + len(self.present_losses) >= len(_TURNS)

    def present_level(self) -> float:
        return statistics.median(self.present_losses or [self.first_level])

    def is_still_high(self) -> bool:
        """The losses that began the trial were picked for being high, so only fresh ones count."""
        level = self.present_level()
        return level == math.inf or self.band.is_exceeded_by(level, 2 / 3)

    def old_weights_win(self) -> bool:
        if not (self.old_losses and self.present_losses and self.is_still_high()):
            return False
        gain = self.present_level() - statistics.median(self.old_losses)
        return max(self.old_losses) < min(self.present_losses) and gain > self.band.margin / 2
