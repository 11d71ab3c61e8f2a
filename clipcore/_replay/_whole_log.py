"""The interfaces for a block of logged global norms, which passes through `clip_step` as one step.

Every vector then has an entry for each logged step. Only a criterion has to take them in turn.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clipcore._criteria._criterion import Criterion, guarded_step
from clipcore._numerics import NUMPY
from clipcore._ops import Ops
from clipcore._ops._arrays import Arrays
from clipcore._ops._kernels import Kernels
from clipcore._ops._numpy import NUMPY_ARRAYS, SCALARS
from clipcore._ops._ranks import Ranks
from clipcore._ops._storage import Storage
from clipcore._types import Array, History, Tensor

Progress: TypeAlias = Callable[[float], None]
"""Is told the share of a criterion's work that is done."""

_Floats: TypeAlias = NDArray[np.float64]

_SHORTEST_STRETCH = 100
_CELLS_IN_CACHE = 100_000


def whole_log_ops(progress: Progress) -> Ops:
    arrays = _LogArrays(progress)
    return Ops(arrays, _LogKernels(arrays, Storage(NUMPY, np.float64)), Ranks())


class _LogKernels(Kernels):
    """The only gradient is the log, and each of its entries is its own p-norm."""

    def norms(self, grads: Sequence[Tensor], p: float) -> Array:
        return self.storage.stored(grads[0])

    def scale(self, grads: Sequence[Tensor], factors: Array) -> list[Tensor]:
        return [grads[0] * factors]

    def zero(self, grads: Sequence[Tensor], flag: Array) -> list[Tensor]:
        return [NUMPY.where(flag, 0.0, grads[0])]


class _LogArrays(Arrays):
    def __init__(self, progress: Progress) -> None:
        super().__init__(NUMPY, np.float64)
        self._progress = progress

    def may_be_any(self, flags: Array) -> bool:
        return NUMPY_ARRAYS.may_be_any(flags)

    def any(self, flags: Array) -> Array:
        return flags

    def total(self, norms: Array, p: float) -> Array:
        return norms

    def observe(
        self, criterion: Criterion, history: History, x: Array, last_limit: Array | float
    ) -> tuple[Array, Array, History]:
        is_observed = np.asarray(x > 0)
        norms = np.asarray(x)[is_observed]
        window = criterion._raw_window()
        if window is not None and len(norms) >= 2 * _SHORTEST_STRETCH:
            boundary, target, history = self._side_by_side(criterion, window, history, norms)
        elif criterion._runs_on_scalars():
            history = {key: array[0] for key, array in history.items()}
            boundary, target, history = self._in_turn(
                lambda state, norm: guarded_step(criterion, SCALARS, state, norm), history, norms
            )
            history = {key: value[None] for key, value in history.items()}
        else:
            boundary, target, history = self._in_groups(criterion, history, norms[:, None])
        # A step without an observation repeats the last limit.
        last = np.cumsum(is_observed)
        first = np.asarray(last_limit)
        return np.append(first, boundary)[last], np.append(first, target)[last], history

    def _side_by_side(
        self, criterion: Criterion, window: int, history: History, norms: _Floats
    ) -> tuple[_Floats, _Floats, History]:
        """Run stretches of the log as the criterion's groups, to share the cost of each call.

        That is possible because a window of raw norms is known without running up to it.
        """
        count = max(1, min(len(norms) // _SHORTEST_STRETCH, _CELLS_IN_CACHE // window))
        length = -(-len(norms) // count)
        starts = range(0, len(norms), length)
        before = criterion._to_saved({key: np.asarray(array) for key, array in history.items()})
        (seen,) = before["seen"]
        (earlier,) = before["norms"]
        known = np.append(earlier, norms)
        windows = [known[: len(earlier) + start][-window:].tolist() for start in starts]
        saved = criterion._from_saved(
            {"seen": [seen + start for start in starts], "norms": windows}, len(starts)
        )
        # Zeros fill the last stretch, and are no observations.
        padded = np.pad(norms, (0, len(starts) * length - len(norms)))
        rows = np.ascontiguousarray(padded.reshape(-1, length).T)
        boundary, target, history = self._in_groups(criterion, dict(saved), rows)
        last = {key: array[-1:] for key, array in history.items()}
        return boundary.T.ravel()[: len(norms)], target.T.ravel()[: len(norms)], last

    def _in_groups(
        self, criterion: Criterion, history: History, rows: _Floats
    ) -> tuple[_Floats, _Floats, History]:
        return self._in_turn(
            lambda state, row: NUMPY_ARRAYS.observe(criterion, state, row, math.inf), history, rows
        )

    def _in_turn(
        self,
        step: Callable[[History, Any], tuple[Any, Any, History]],
        history: History,
        rows: _Floats,
    ) -> tuple[_Floats, _Floats, History]:
        boundary = np.empty(rows.shape)
        target = np.empty(rows.shape)
        for i, row in enumerate(rows):
            if i % 256 == 0:
                self._progress(i / len(rows))
            boundary[i], target[i], history = step(history, row)
        return boundary, target, history
