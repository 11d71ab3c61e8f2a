"""The loop over a log's positive, finite norms, with two ways around NumPy's cost for each call.

It calls the rule as `clip_step` does, whose counting would cost more than the rule itself.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from clipcore._numpy import NumPyBackend
from clipcore._rule import Measured, Plan, Rule
from clipcore._scalars import SCALAR_XP, runs_on_scalars
from clipcore._skip_spikes import SpikeWindow
from clipcore._state import initial_state
from clipcore._types import Array, History, Tensor
from clipcore._windowed import Percentile, Windowed

Progress: TypeAlias = Callable[[float], None]
"""Is told the share of the work that is done."""

_SHORTEST_LANE = 100
_CELLS_IN_CACHE = 100_000


class _LoggedNorm(NumPyBackend):
    """The only gradient is the logged norm, which is its own p-norm."""

    def norms(self, grads: Sequence[Tensor], p: Any) -> Array:
        return grads[0]

    def total(self, norms: Array, p: Any) -> Array:
        return norms

    def scale(self, grads: Sequence[Tensor], factors: Array) -> list[Tensor]:
        return [grads[0] * factors]


class _OneNumber(_LoggedNorm):
    def __init__(self) -> None:
        super().__init__()
        self.xp = SCALAR_XP

    def may_be_any(self, flags: Array) -> bool:
        return bool(flags)


def observe(
    rule: Rule, plan: Plan, norms: Array, progress: Progress
) -> tuple[Array, Array, Array, History]:
    """The limits, the norms after and the spikes, and the last history."""
    rows, history = _lanes(rule, norms)
    ops = _LoggedNorm()
    active: Array = np.ones(1, bool)
    if (rule._criterion is None or runs_on_scalars(rule._criterion)) and plan.warmup is None:
        ops, rows, active = _OneNumber(), norms, np.True_
        history = {key: array[0] for key, array in history.items()}

    limit = np.full(rows.shape[1:], math.inf)
    limits, after = np.full(rows.shape, math.inf), np.zeros(rows.shape)
    spikes = np.zeros(rows.shape, bool)
    for i, x in enumerate(rows):
        if i % 256 == 0:
            progress(i / len(rows))
        applied = rule._apply(ops, plan, Measured([x], None, x, x, active), history, limit)
        after[i] = applied.total
        if applied.history is not None:
            history = applied.history
        if applied.limit is not None:
            limits[i] = limit = applied.limit
        if applied.spike is not None:
            spikes[i] = applied.spike
    limits, after, spikes = (array.T.ravel()[: len(norms)] for array in (limits, after, spikes))
    return limits, after, spikes, {key: np.atleast_1d(array)[-1:] for key, array in history.items()}


def _lanes(rule: Rule, norms: Array) -> tuple[Array, History]:
    """The norms cut into stretches, a column each, and the history that each starts from.

    A window of raw norms is known at any step without running up to it. So stretches run side by
    side as the criterion's groups, and share the cost of each NumPy call.
    """
    criterion = rule._criterion
    if type(criterion) not in (Percentile, SpikeWindow) or len(norms) < 2 * _SHORTEST_LANE:
        return norms[:, None], initial_state(rule, 1).history
    assert isinstance(criterion, Windowed)
    count = max(1, min(len(norms) // _SHORTEST_LANE, _CELLS_IN_CACHE // criterion.window))
    length = -(-len(norms) // count)
    starts = range(0, len(norms), length)
    windows = [norms[max(start - criterion.window, 0) : start].tolist() for start in starts]
    history = criterion._from_saved({"seen": list(starts), "norms": windows}, len(starts))
    # Zeros fill the last stretch, and are no observations.
    padded = np.pad(norms, (0, len(starts) * length - len(norms)))
    return np.ascontiguousarray(padded.reshape(-1, length).T), history
