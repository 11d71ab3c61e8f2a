"""The first interface: where the statistics are computed, and what control flow is possible."""

import math
from collections.abc import Callable
from typing import TypeVar

from clipcore._criteria._criterion import Criterion, guarded_step
from clipcore._numerics import vector_norm
from clipcore._types import Array, DType, History, Namespace

T = TypeVar("T")


class Arrays:
    """Works on norms, flags and histories. As it stands it reads no value, so it can be traced."""

    def __init__(self, xp: Namespace, dtype: DType) -> None:
        self.xp = xp
        self.dtype = dtype
        """The float type of norms and state."""

    def may_be_any(self, flags: Array) -> bool:
        """False only where the flags are free to read, and none is set. It saves work."""
        return True

    def may_hold_zero(self, values: Array) -> bool:
        """As `may_be_any(values == 0)`, without the cost of a comparison that cannot be read."""
        return True

    def branch(self, flag: Array, if_set: Callable[[], T], if_clear: Callable[[], T]) -> T:
        """`if_set()` must give the right result either way; `if_clear()` is a shortcut."""
        return if_set() if self.may_be_any(flag) else if_clear()

    def constant(self, values: tuple[float, ...], dtype: DType) -> Array:
        """A mask or a list of numbers that is the same at every step."""
        return self.xp.asarray(values, dtype=dtype)

    def flags_like(self, flags: Array, value: bool) -> Array:
        # Made from the data, this has the right device, sharding and length in every framework.
        same: Array = flags == flags if value else flags != flags
        return same

    def zeros_like(self, values: Array) -> Array:
        """They are only going to be read."""
        return self.xp.zeros_like(values)

    def any(self, flags: Array) -> Array:
        return flags if flags.shape == (1,) else self.xp.any(flags, keepdims=True)

    def total(self, norms: Array, p: float) -> Array:
        return vector_norm(self.xp, norms, p, self.dtype)

    def with_codes(self, values: Array, *, nan: float, inf: float) -> Array:
        """`values`, with these numbers in place of NaN and of positive inf."""
        xp = self.xp
        return xp.where(xp.isnan(values), nan, xp.where(values == math.inf, inf, values))

    def observe(
        self, criterion: Criterion, history: History, x: Array, last_limit: Array | float
    ) -> tuple[Array, Array, History]:
        """`criterion.step`, except that a group with a norm of 0 keeps its history and limit."""
        xp = self.xp
        idle = x == 0
        if not self.may_be_any(idle):
            return guarded_step(criterion, xp, history, x)
        boundary, target, learned = guarded_step(criterion, xp, history, xp.where(idle, 1.0, x))
        masked = {
            key: xp.where(xp.reshape(idle, (-1,) + (1,) * (len(old.shape) - 1)), old, learned[key])
            for key, old in history.items()
        }
        return xp.where(idle, last_limit, boundary), target, masked
