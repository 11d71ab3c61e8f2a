"""`Arrays`: where the statistics are computed, and whether their values can be read."""

import math
from collections.abc import Callable
from typing import TypeVar

from clipcore._criteria._criterion import Criterion, step_criterion
from clipcore._numerics import vector_norm
from clipcore._types import Array, DType, History, Namespace

T = TypeVar("T")


class Arrays:
    """Operations on norms, flags and histories. This class reads no value, so it can be traced.

    Attributes:
        xp: The namespace of the statistics.
        dtype: The float type of norms and state.
    """

    def __init__(self, xp: Namespace, dtype: DType) -> None:
        self.xp = xp
        self.dtype = dtype

    def may_be_any(self, flags: Array) -> bool:
        """Return False only if the flags are free to read and none is set, which saves work."""
        return True

    def may_hold_zero(self, values: Array) -> bool:
        """Return `may_be_any(values == 0)`, without a comparison whose result cannot be read."""
        return True

    def branch(self, flag: Array, if_set: Callable[[], T], if_clear: Callable[[], T]) -> T:
        """Call `if_set`, or the shortcut `if_clear`. `if_set` must be right for either flag."""
        return if_set() if self.may_be_any(flag) else if_clear()

    def constant(self, values: tuple[float, ...], dtype: DType) -> Array:
        """Return an array of values that are the same at every step, which a subclass may cache."""
        return self.xp.asarray(values, dtype=dtype)

    def flags_like(self, flags: Array, value: bool) -> Array:
        # Made from the data, this has the right device, sharding and length in every framework.
        constant: Array = flags == flags if value else flags != flags
        return constant

    def zeros_like(self, values: Array) -> Array:
        """Return zeros that the caller will only read, so a subclass may reuse them."""
        return self.xp.zeros_like(values)

    def any(self, flags: Array) -> Array:
        return flags if flags.shape == (1,) else self.xp.any(flags, keepdims=True)

    def total(self, norms: Array, p: float) -> Array:
        return vector_norm(self.xp, norms, p, self.dtype)

    def with_codes(self, values: Array, *, nan: float, inf: float) -> Array:
        """Return `values` with these numbers in place of NaN and of positive inf."""
        xp = self.xp
        return xp.where(xp.isnan(values), nan, xp.where(values == math.inf, inf, values))

    def observe(
        self, criterion: Criterion, history: History, x: Array, last_limit: Array | float
    ) -> tuple[Array, Array, History]:
        """Run `criterion.step`. A group whose norm is 0 keeps its history and its last limit."""
        xp = self.xp
        idle = x == 0
        if not self.may_be_any(idle):
            return step_criterion(criterion, xp, history, x)
        limit, target, learned = step_criterion(criterion, xp, history, xp.where(idle, 1.0, x))
        masked = {}
        for key, old in history.items():
            by_row = xp.reshape(idle, (-1,) + (1,) * (len(old.shape) - 1))
            masked[key] = xp.where(by_row, old, learned[key])
        return xp.where(idle, last_limit, limit), target, masked
