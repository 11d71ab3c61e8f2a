"""What a run's loss usually is, and whether it has left that."""

import math
import statistics
from collections import deque
from typing import NamedTuple

import numpy as np

RECENT = 7
"""The median of this many losses is the present level, which three bad batches do not move."""
_STRETCH = 20
_REMEMBERED = 100
_NOISE = 1.3
"""Times the 90th percentile of the changes from step to step, it is 3 standard deviations. Unlike
those, it ignores a trend and a few outliers, and still covers a long tail."""
_NOISE_GROWTH = 1.5
_SHARE_OF_PROGRESS = 0.1
"""A loss near 0 has next to no noise, and any wobble would look like a rise."""
_SHARE_OF_LEVEL = 0.02
_SHARE_OF_FIRST_LOSS = 0.5
_STRETCHES_TO_IMPROVE = 5


class Band(NamedTuple):
    """A loss above `level + margin` has risen."""

    level: float
    margin: float

    def is_exceeded_by(self, loss: float, share_of_margin: float = 1.0) -> bool:
        return loss > self.level + share_of_margin * self.margin


class LossHistory:
    """The finite losses of the weights that are being trained."""

    def __init__(self, first: float | None) -> None:
        self.first = first
        """Of the whole run, also if it was resumed."""
        self._losses: deque[float] = deque(maxlen=_REMEMBERED)
        self._count = 0
        self._progress = 0.0
        self._means: deque[float] = deque(maxlen=2 * _STRETCHES_TO_IMPROVE)
        """Of the last stretches. Unlike medians, they show a tail that grows."""
        self._most_noise = math.inf
        """A run that is failing grows noisy, which must not pass for its usual noise."""
        self._best = Band(math.inf, 0.0)
        self._octaves: deque[float] = deque([-math.inf], maxlen=_STRETCH)
        """Of the learning rates, since those within a factor of 2 count as one."""
        self._octave_of_best: float = math.inf
        self._level_by_octave: dict[float, float] = {}

    def observe(self, loss: float, rate: float) -> None:
        self.first = loss if self.first is None else self.first
        self._octaves.append(math.floor(math.log2(rate)) if 0 < rate < math.inf else -math.inf)
        self._losses.append(loss)
        self._count += 1
        if self._count == RECENT and self._best.level == math.inf:
            # Too few to know the noise, and a run that explodes at once must not set the level.
            noise = 3 * float(np.median(np.abs(np.diff(self._losses))))
            start = self._losses[0]
            self._best = Band(start, max(noise, _SHARE_OF_FIRST_LOSS * abs(start)))
        elif self._count % _STRETCH == 0 and not self.has_risen():
            self._learn_from_stretch()

    def band(self) -> Band:
        """A rate that is back up, as in a cyclic schedule, may bring back the loss that it had."""
        best = self._best
        if (highest := max(self._octaves)) > self._octave_of_best:
            known = [octave for octave in self._level_by_octave if octave >= highest - 1]
            levels = [self._level_by_octave[octave] for octave in sorted(known)[:2]]
            return Band(max([best.level, *levels]), best.margin)
        return best

    def level(self, count: int = RECENT) -> float:
        return statistics.median(list(self._losses)[-count:] or [-math.inf])

    def has_risen(self) -> bool:
        return len(self._losses) >= RECENT and self.band().is_exceeded_by(self.level())

    def has_stopped_falling(self) -> bool:
        if len(self._means) < 2 * _STRETCHES_TO_IMPROVE:
            return False
        means = list(self._means)
        return sum(means[_STRETCHES_TO_IMPROVE:]) >= sum(means[:_STRETCHES_TO_IMPROVE])

    def is_near_its_best(self) -> bool:
        return not self.band().is_exceeded_by(self.level(_STRETCH), 0.5)

    def start_again(self, band: Band | None = None) -> None:
        """The losses so far no longer count. A `band` is the usual one from now on."""
        self._losses.clear()
        self._count = 0
        self._means.clear()
        if band is not None:
            self._best = band
            self._level_by_octave = {}

    def accept_harder_data(self, band: Band) -> None:
        self.start_again(band)

    def note_false_alarm(self) -> None:
        self._most_noise = _NOISE_GROWTH * max(self._most_noise, self._best.margin)
        self.start_again()

    def _learn_from_stretch(self) -> None:
        assert self.first is not None
        self._means.append(statistics.fmean(list(self._losses)[-_STRETCH:]))
        level = self.level(_STRETCH)
        octave = statistics.median_low(self._octaves)
        self._level_by_octave[octave] = level
        noise = _NOISE * float(np.percentile(np.abs(np.diff(self._losses)), 90))
        if level < self._best.level:
            self._octave_of_best = octave
            self._most_noise = _NOISE_GROWTH * noise
        best = min(level, self._best.level)
        noise = min(noise, self._most_noise)
        self._progress = max(self._progress, self.first - best)
        margin = max(noise, _SHARE_OF_PROGRESS * self._progress, _SHARE_OF_LEVEL * abs(best))
        self._best = Band(best, margin)
