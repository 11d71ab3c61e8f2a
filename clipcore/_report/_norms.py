"""What the gradient norms alone say of a run. Each finding is a few sentences, or None."""

from collections.abc import Callable, Sequence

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
"""So many times as dense. Spikes that fall at random hardly ever are."""
_RATE_ROSE = 1.2
_LASTING = 3


def recent_medians(norms: NDArray[np.float64]) -> NDArray[np.float64]:
    """NaN for the first positive, finite norm, and for those that are not both."""
    seen = np.isfinite(norms) & (norms > 0)
    values = norms[seen]
    medians = np.full(len(values), np.nan)
    with np.errstate(over="ignore"):
        for i in range(1, min(RECENT, len(values))):
            medians[i] = np.median(values[:i])
        # In blocks, since the median copies its windows.
        for start in range(RECENT, len(values), block := 10_000):
            before = values[start - RECENT : min(start + block, len(values)) - 1]
            medians[start : start + block] = np.median(sliding_window_view(before, RECENT), axis=1)
    usual = np.full(len(norms), np.nan)
    usual[seen] = medians
    return usual


def for_a_list(steps: Sequence[str]) -> list[str]:
    """Only the first says "step". Commas set them off, and so cannot set off thousands."""
    first, *rest = (name.replace(",", "") for name in steps)
    return [first, *(name.removeprefix("step ") for name in rest)]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def _quantile(norms: NDArray[np.float64], share: float) -> float:
    return float(np.quantile(norms, share, method="lower"))


class Norms:
    """`usual` are their `recent_medians`, and `name_of` gives a position's step, as "step 12"."""

    def __init__(
        self, norms: NDArray[np.float64], usual: NDArray[np.float64], name_of: Callable[[int], str]
    ) -> None:
        self.name_of = name_of
        self._norms = norms
        self._usual = usual
        self._is_finite = np.isfinite(norms)
        values = norms[self._is_finite & (norms > 0)]
        count = min(_BLOCKS, len(values) // _LEAST_BLOCK)
        blocks = np.array_split(values, count) if count else []
        self._levels = [_quantile(block, 0.5) for block in blocks]
        # Once a loss is near 0, the least error gives a norm of many times the usual one.
        highs = [_quantile(block, 0.9) for block in blocks[: max(count // 2, 1)]] or [0.0]
        self.least_spike = max(_quantile(np.array(highs), 0.5), _SHARE_OF_HIGHEST * max(highs))
        self._least_big_spike = _OVER_HIGHEST * max(highs)
        with np.errstate(all="ignore"):
            is_spike = self._is_finite & (norms > SPIKE * usual)
            self._starts = np.flatnonzero(np.diff(is_spike.astype(np.int8), prepend=0) > 0)
            big = np.flatnonzero(self.is_big(norms, usual) & self._is_finite)
        self._big = big[self.pass_quickly(big)]

    def is_big(self, norms: NDArray[np.float64], usual: NDArray[np.float64]) -> NDArray[np.bool_]:
        return (norms / BIG_SPIKE > usual) & (usual > 0) & (norms > self._least_big_spike)

    def pass_quickly(self, positions: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Whether the norms around them are far lower, unlike on new data or in a climb."""
        around = positions[:, None] + np.array([-2, -1, 1, 2, 3, 4])
        norms = self._norms[np.clip(around, 0, len(self._norms) - 1)]
        middle = np.sort(np.nan_to_num(norms, nan=0, posinf=0), axis=1)[:, 3]
        is_near_the_end = positions >= len(self._norms) - 2
        return is_near_the_end | (self._norms[positions] / SPIKE > middle)

    def nonfinite(self) -> str | None:
        bad = np.flatnonzero(~self._is_finite)
        if not len(bad):
            return None
        last_good = int(np.flatnonzero(self._is_finite).max(initial=-1))
        if len(self._norms) - 1 - last_good >= _LASTING:
            first = f", after a first one at {self.name_of(bad[0])}" * bool(bad[0] < last_good)
            return (
                f"The norm is NaN or inf from {self.name_of(last_good + 1)} to the end{first}. The "
                "weights are probably ruined: resume from before that, under a Guard."
            )
        return (
            f"The norm was NaN or inf at {self.steps(bad)}, and the run went on. Under a float16 "
            "loss scale that is normal. Otherwise look at the data there, or let a Guard trace it."
        )

    def growth(self, rates: Sequence[float] | NDArray[np.float64] = ()) -> str | None:
        """`rates` are the learning rate's at evenly spaced points, if those are known."""
        levels = self._levels
        if len(levels) < _BLOCKS // 2:
            return None
        # A healthy norm may rise at first, as LoRA's does.
        settled = levels[len(levels) // 5 : -1]
        if levels[-1] / _GROWTH < min(settled) or levels[-1] / SPIKE < max(levels[0], settled[0]):
            return None
        low = min(settled)
        grew = f"The norm grew from {low:.3g} to {levels[-1]:.3g} and did not come back"
        cure = "which no clipping cures: lower its peak, or bound the updates with a Guard"
        harmless = "While the loss keeps falling, it may be harmless."
        if not len(rates):
            return (
                f"{grew}. If the learning rate or the loss rose with it, the rate is too high, "
                f"{cure}. {harmless}"
            )
        last_calm = max(i for i, level in enumerate(levels) if level / SPIKE <= low)
        shares = (np.array([levels.index(low), last_calm, len(levels) - 1]) + 0.5) / len(levels)
        at_low, at_onset, at_end = np.asarray(rates)[(shares * len(rates)).astype(int)]
        if max(at_onset, at_end) > _RATE_ROSE * at_low:
            return (
                f"{grew}. It grew with the learning rate, once that had passed about "
                f"{at_onset:.2g}. The rate is too high, {cure}."
            )
        return f"{grew}, though the learning rate did not rise. {harmless} If not, lower the rate."

    def crowded_spikes(self) -> str | None:
        count = len(self._norms)
        width = count // 10
        starts = self._starts[self._starts > count // 20]  # Many healthy runs begin roughly.
        starts = starts[self._norms[starts] > self.least_spike]
        if len(starts) < _FEWEST_IN_A_CROWD:
            return None
        within = np.searchsorted(starts, starts + width) - np.arange(len(starts))
        first = int(within.argmax())
        most = int(within[first])
        expected = (len(starts) - most + 1) * width / (count - width)
        if most < max(_FEWEST_IN_A_CROWD, _CROWD_OVER_REST * expected):
            return None
        if self._levels[-1] < self.least_spike / BIG_SPIKE:  # A loss on its way to 0 does that too.
            return None
        return (
            f"Spikes crowd together: {most:,} of {len(starts):,} came from "
            f"{self.name_of(starts[first])} to {self.name_of(starts[first + most - 1])}. That is a "
            "sign of an unstable run rather than of single batches: lower the learning rate, "
            "unless the data changes there."
        )

    def single_spikes(self) -> str | None:
        if not len(self._big) or self.growth():
            return None
        with np.errstate(over="ignore"):
            worst = (self._norms[self._big] / self._usual[self._big]).max()
        return spikes_at(self.steps(self._big), worst, "A rule that clips spikes limits the harm")

    def steps(self, positions: NDArray[np.intp]) -> str:
        names = [self.name_of(position) for position in positions[:MOST_LISTED]]
        return listed(for_a_list(names), len(positions))


def spikes_at(steps: str, worst: float, outcome: str) -> str:
    return (
        f"The norm spiked at {steps}, to at most {worst:.3g} times its usual level, as it does on "
        f"a bad batch. {outcome}; look at the data there."
    )
