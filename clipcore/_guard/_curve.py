"""The loss curve of a whole run, in a record that stays small, for the verdict and the plot."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipcore._criteria._criterion import parse_array, require_keys
from clipcore._errors import StateError

_MOST_BINS = 200
_LARGEST_LOSS = 1e100


class LossCurve(NamedTuple):
    """Each array has an entry for each bin of steps. Shares are of its `tries`."""

    step: NDArray[np.float64]
    """The bin's last step."""
    tries: NDArray[np.float64]
    """The bin's steps, and those that a loss scaler dropped, which have no number of their own."""
    loss: NDArray[np.float64]
    """The mean of the finite losses, or NaN."""
    share_lost: NDArray[np.float64]
    share_bounded: NDArray[np.float64]
    share_far_over: NDArray[np.float64]
    """The mean share of the tensors whose updates were far over their bound."""
    update_ratio: NDArray[np.float64]
    """The geometric mean of `StepStats.update_ratio`, or NaN."""

    def finite_losses(self) -> NDArray[np.float64]:
        return self.loss[np.isfinite(self.loss)]


class _Sums(NamedTuple):
    """The sums over the steps of one bin."""

    tries: float
    losses: float
    loss: float
    lost: float
    bounded: float
    far_over: float
    ratios: float
    log_ratio: float

    def plus(self, other: "_Sums") -> "_Sums":
        return _Sums._make(map(operator.add, self, other))


class CurveBins:
    """Sums over bins of steps. Whenever there are 200 bins, they are merged in pairs."""

    def __init__(self) -> None:
        self._length = 1
        self._by_last_step: dict[int, _Sums] = {}

    def add(
        self,
        step: int,
        loss: float | None,
        *,
        is_lost: bool,
        is_bounded: bool,
        share_far_over: float,
        update_ratio: float,
    ) -> None:
        has_loss = loss is not None and abs(loss) < _LARGEST_LOSS
        has_ratio = 0 < update_ratio < math.inf
        sums = _Sums(
            tries=1,
            losses=int(has_loss),
            loss=(loss or 0.0) if has_loss else 0.0,
            lost=int(is_lost),
            bounded=int(is_bounded),
            far_over=share_far_over,
            ratios=int(has_ratio),
            log_ratio=math.log(update_ratio) if has_ratio else 0.0,
        )
        _add_to(self._by_last_step, self._length, step, sums)
        if len(self._by_last_step) >= _MOST_BINS:
            merged: dict[int, _Sums] = {}
            for last_step, own in self._by_last_step.items():
                _add_to(merged, 2 * self._length, last_step, own)
            self._by_last_step = merged
            self._length *= 2

    def means(self) -> LossCurve:
        rows = np.array(list(self._by_last_step.values()), float).reshape(-1, len(_Sums._fields))
        tries, losses, loss, lost, bounded, far_over, ratios, log_ratio = rows.T
        with np.errstate(all="ignore"):
            shares = [count / tries for count in (lost, bounded, far_over)]
            steps = np.array(list(self._by_last_step), float)
            ratio = np.exp(log_ratio / ratios)
            return LossCurve._make([steps, tries, loss / losses, *shares, ratio])

    def dump(self) -> dict[str, Any]:
        bins = self._by_last_step
        sums = {key: [getattr(own, key) for own in bins.values()] for key in _Sums._fields}
        return {"length": self._length, "step": list(bins), **sums}

    @staticmethod
    def load(saved: Any) -> "CurveBins":
        require_keys("curve", saved, {"length", "step", *_Sums._fields})
        shape = (len(saved["step"]) if isinstance(saved["step"], list) else 0,)
        steps = parse_array("step", saved["step"], shape, "i").tolist()
        columns = [parse_array(key, saved[key], shape, "f").tolist() for key in _Sums._fields]
        curve = CurveBins()
        curve._length = int(parse_array("length", saved["length"], (), "i"))
        curve._by_last_step = dict(zip(steps, map(_Sums, *columns), strict=True))
        if min([curve._length, *saved["tries"]]) < 1:
            raise StateError("damaged state: the curve's 'length' and 'tries' must be at least 1")
        return curve


def _add_to(bins: dict[int, _Sums], length: int, step: int, sums: _Sums) -> None:
    last_step = -(-step // length) * length
    earlier = bins.get(last_step)
    bins[last_step] = sums if earlier is None else earlier.plus(sums)
