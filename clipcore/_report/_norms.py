"""What the gradient norms alone say of a run. docs/report.md gives the thresholds."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from clipcore._errors import MOST_LISTED, listed

RECENT = 50
"""A spike is measured against the median of this many norms before it."""
SPIKE = 3
BIG_SPIKE = 10

_BLOCKS = 20
_LEAST_BLOCK = 3
_SHARE_OF_HIGHEST = 0.2
_OVER_HIGHEST = 2.5
_GROWTH = 10
_FEWEST_IN_A_CROWD = 5
_CROWD_OVER_REST = 8
"""A crowd is this many times as dense as the other spikes. Those that fall at random rarely are."""


def recent_medians(norms: NDArray[np.float64]) -> NDArray[np.float64]:
    """The usual level before each norm. It is NaN for the first, and for 0, NaN and inf."""
    seen = np.isfinite(norms) & (norms > 0)
    values = norms[seen]
    medians = np.full(len(values), np.nan)
    with np.errstate(over="ignore"):
        for i in range(1, min(RECENT, len(values))):
            medians[i] = np.median(values[:i])
        # The median copies its windows, so it takes them in blocks.
        for start in range(RECENT, len(values), block := 10_000):
            before = values[start - RECENT : min(start + block, len(values)) - 1]
            medians[start : start + block] = np.median(sliding_window_view(before, RECENT), axis=1)
    usual = np.full(len(norms), np.nan)
    usual[seen] = medians
    return usual


def for_a_list(steps: Sequence[str]) -> list[str]:
    """Let only the first name say "step", and drop the commas that mark thousands."""
    first, *rest = (name.replace(",", "") for name in steps)
    return [first, *(name.removeprefix("step ") for name in rest)]


def _quantile(norms: NDArray[np.float64], share: float) -> float:
    return float(np.quantile(norms, share, method="lower"))


class Growth(NamedTuple):
    """A lasting rise of the norm. The last two fields are shares of the run."""

    low: float
    high: float
    lowest_at: float
    onset_at: float


class Norms:
    """A run's gradient norms.

    Attributes:
        name_of: Names the step at a position, as in "step 12".
        usual: The `recent_medians`.
        levels: The medians of up to 20 equal parts of the run.
        least_spike: A norm under this is no spike, however low the norms before it were.
    """

    def __init__(self, values: NDArray[np.float64], name_of: Callable[[int], str]) -> None:
        self.values = values
        self.name_of = name_of
        self.usual = recent_medians(values)
        self.is_finite = np.isfinite(values)
        positive = values[self.is_finite & (values > 0)]
        count = min(_BLOCKS, len(positive) // _LEAST_BLOCK)
        blocks = np.array_split(positive, count) if count else []
        self.levels = [_quantile(block, 0.5) for block in blocks]
        # Once a loss is near 0, the least error gives a norm of many times the usual one.
        highs = [_quantile(block, 0.9) for block in blocks[: max(count // 2, 1)]] or [0.0]
        self.least_spike = max(_quantile(np.array(highs), 0.5), _SHARE_OF_HIGHEST * max(highs))
        self._least_big_spike = _OVER_HIGHEST * max(highs)

    @staticmethod
    def empty() -> "Norms":
        return Norms(np.empty(0), str)

    def steps(self, positions: NDArray[np.intp]) -> str:
        names = [self.name_of(position) for position in positions[:MOST_LISTED]]
        return listed(for_a_list(names), len(positions))

    def is_big(self, norms: NDArray[np.float64], usual: NDArray[np.float64]) -> NDArray[np.bool_]:
        is_high = (norms / BIG_SPIKE > usual) & (norms > self._least_big_spike)
        return is_high & (usual > 0) & np.isfinite(norms)

    def big_spikes(self) -> NDArray[np.intp]:
        """Find the spikes whose neighbours are far lower, unlike on new data or in a climb."""
        positions = np.flatnonzero(self.is_big(self.values, self.usual))
        around = positions[:, None] + np.array([-2, -1, 1, 2, 3, 4])
        norms = self.values[np.clip(around, 0, len(self.values) - 1)]
        middle = np.sort(np.nan_to_num(norms, nan=0, posinf=0), axis=1)[:, 3]
        is_near_the_end = positions >= len(self.values) - 2
        return positions[is_near_the_end | (self.values[positions] / SPIKE > middle)]

    def growth(self) -> Growth | None:
        levels = self.levels
        if len(levels) < _BLOCKS // 2:
            return None
        settled = levels[len(levels) // 5 : -1]  # A healthy norm may rise at first, as LoRA's does.
        low = min(settled)
        if levels[-1] / _GROWTH < low or levels[-1] / SPIKE < max(levels[0], settled[0]):
            return None
        last_calm = max(i for i, level in enumerate(levels) if level / SPIKE <= low)
        lowest_at, onset_at = ((i + 0.5) / len(levels) for i in (levels.index(low), last_calm))
        return Growth(low, levels[-1], lowest_at, onset_at)

    def crowd_of_spikes(self) -> tuple[NDArray[np.intp], int] | None:
        """Find the spikes in the densest tenth of the run, and count those of the whole run."""
        count, width = len(self.values), len(self.values) // 10
        with np.errstate(all="ignore"):
            is_spike = self.is_finite & (self.values > SPIKE * self.usual)
        starts = np.flatnonzero(np.diff(is_spike.astype(np.int8), prepend=0) > 0)
        # Many healthy runs begin roughly.
        starts = starts[(starts > count // 20) & (self.values[starts] > self.least_spike)]
        if len(starts) < _FEWEST_IN_A_CROWD:
            return None
        within = np.searchsorted(starts, starts + width) - np.arange(len(starts))
        first, most = int(within.argmax()), int(within.max())
        expected = (len(starts) - most + 1) * width / (count - width)
        is_crowd = most >= max(_FEWEST_IN_A_CROWD, _CROWD_OVER_REST * expected)
        is_near_zero = self.levels[-1] < self.least_spike / BIG_SPIKE  # The loss has converged.
        return (
            (starts[first : first + most], len(starts)) if is_crowd and not is_near_zero else None
        )
