"""`xp` for NumPy's scalars, which round as its arrays do, at a tenth of the cost for each call."""

import math
from types import SimpleNamespace

import numpy as np

from clipcore._criterion import Criterion
from clipcore._moving import EMA, ZStat
from clipcore._spike_guard import LogZStat
from clipcore._types import Array


def _where(flag: Array, if_set: Array, if_clear: Array) -> Array:
    chosen = if_set if flag else if_clear
    return np.float64(chosen) if type(chosen) is float else chosen


_QUICK = {
    "where": _where,
    "astype": lambda x, dtype: dtype.type(x),
    "asarray": lambda x, dtype: dtype.type(x),
    "full_like": lambda x, value: x.dtype.type(value),
    "isfinite": math.isfinite,
    "isnan": math.isnan,
}
SCALAR_XP = SimpleNamespace(**(vars(np) | _QUICK))


def runs_on_scalars(criterion: Criterion) -> bool:
    """These work element by element. A user's criterion or response may need the group axis."""
    is_builtin = type(criterion) in (EMA, ZStat, LogZStat)
    return is_builtin and isinstance(getattr(criterion, "response", ""), str)
