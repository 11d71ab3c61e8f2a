"""The interfaces in NumPy, where values are free to read and the number of calls sets the cost.

To save calls, a criterion with one group runs on scalars, through `SCALARS` or `FLOATS`.
"""

import math
import operator
import sys
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from clipcore._criteria._criterion import Criterion, step_criterion
from clipcore._numerics import NUMPY
from clipcore._ops import Ops
from clipcore._ops._arrays import Arrays
from clipcore._ops._kernels import Kernels, Storage
from clipcore._ops._ranks import Ranks
from clipcore._types import Array, History, Namespace


def _where(flag: bool, if_set: float, if_clear: float) -> float:
    value = if_set if flag else if_clear
    return np.float64(value) if type(value) is float else value


_SCALAR_FUNCTIONS = {
    # Like NumPy's, these two keep the type of `a` and carry its NaN along.
    "minimum": lambda a, b: a if a <= b or a != a else type(a)(b),
    "maximum": lambda a, b: a if a >= b or a != a else type(a)(b),
    "where": _where,
    "astype": lambda x, dtype: dtype.type(x),
    "asarray": lambda x, dtype: dtype.type(x),
    "full_like": lambda x, value: x.dtype.type(value),
    "isfinite": math.isfinite,
    "isnan": math.isnan,
}
SCALARS = cast(Namespace, SimpleNamespace(**(vars(np) | _SCALAR_FUNCTIONS)))
"""The `xp` for NumPy's scalars, which round as its arrays do, at a tenth of the cost per call."""

_LARGEST_EXPONENT = math.log(sys.float_info.max)
FLOATS: Any = SimpleNamespace(
    # On some processors, the last bit of these two differs between `math` and NumPy's arrays.
    log=lambda x: float(np.log(x)),
    exp=lambda x: float(np.exp(x)) if x < _LARGEST_EXPONENT else math.inf,
    sqrt=math.sqrt,
    minimum=min,
    maximum=max,
    where=lambda flag, if_set, if_clear: if_set if flag else if_clear,
    logical_not=operator.not_,
    astype=lambda x, dtype: float(x),
    zeros_like=lambda x: 0,
    ones_like=lambda x: 1,
    full_like=lambda x, value: value,
    finfo=np.finfo,
)
"""The `xp` for Python's floats, which are quicker still. No formula may give it NaN."""


def step_on_scalar(criterion: Criterion, history: Any, x: Any) -> tuple[Any, Any, History]:
    """Run a criterion that `_runs_on_scalars` on a NumPy scalar, and return scalars too."""
    if criterion._runs_on_floats() and type(x) is np.float64:
        floats = {key: array.item() for key, array in history.items()}
        return criterion.step(FLOATS, floats, cast(Any, x))
    return step_criterion(criterion, SCALARS, {key: array[0] for key, array in history.items()}, x)


class NumPyArrays(Arrays):
    """Reads values to skip whatever work would change nothing."""

    def may_be_any(self, flags: Any) -> bool:
        return bool(flags if flags.size == 1 else np.count_nonzero(flags))

    def may_hold_zero(self, values: Any) -> bool:
        return 0 in values.tolist()

    def any(self, flags: Array) -> Array:
        return flags if flags.shape == (1,) else np.array([self.may_be_any(flags)])

    def total(self, norms: Any, p: float) -> Array:
        # The usual case takes one call, where the general form takes twenty.
        if p == 2 and 1e-200 < (squares := norms.dot(norms)) < 1e200:
            return np.array([math.sqrt(squares)])
        return super().total(norms, p)

    def with_codes(self, values: Any, *, nan: float, inf: float) -> Array:
        is_finite = math.isfinite(sum(values.ravel().tolist()))
        return cast(Array, values) if is_finite else super().with_codes(values, nan=nan, inf=inf)

    def observe(
        self, criterion: Criterion, history: History, x: Array, last_limit: Array | float
    ) -> tuple[Array, Array, History]:
        if x.shape != (1,) or x[0] == 0 or not criterion._runs_on_scalars():
            return super().observe(criterion, history, x, last_limit)
        limit, target, scalars = step_on_scalar(criterion, history, x[0])
        learned: Any = {key: np.array([new], history[key].dtype) for key, new in scalars.items()}
        return np.array([limit], x.dtype), np.array([target], x.dtype), learned


class _Float64Storage(Storage):
    def widened(self, values: Array) -> Array:
        return np.asarray(values, np.complex128 if values.dtype.kind == "c" else np.float64)


NUMPY_ARRAYS = NumPyArrays(NUMPY, np.float64)
NUMPY_OPS = Ops(NUMPY_ARRAYS, Kernels(NUMPY_ARRAYS, _Float64Storage(NUMPY, np.float64)), Ranks())
