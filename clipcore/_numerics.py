"""Small numerical helpers that hold over the whole float range, under any `xp`."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np

from clipcore._types import Array, Axes, DType, Namespace

NUMPY = cast(Namespace, np)

MAX_COUNT = 2**31 - 1
"""Counters stop here in every framework: JAX has no wider integer by default."""


def is_same(a: float, b: float) -> bool:
    """Whether two settings are sure to be equal. JAX may trace one, which then has no value."""
    return a == b if isinstance(a, float) and isinstance(b, float) else a is b


def count_up(xp: Namespace, count: Array) -> Array:
    return xp.minimum(count, MAX_COUNT - 1) + 1


def filled_like(xp: Namespace, like: Array, value: float) -> Array:
    """A setting as an array shaped like `like`. One beyond the dtype's range is inf."""
    if isinstance(value, float) and value > 1e38 and value > float(xp.finfo(like.dtype).max):
        value = math.inf
    return xp.full_like(like, value)


def narrowed(xp: Namespace, values: Array, dtype: DType) -> Array:
    """Cast non-negative `values`, keeping finite ones finite."""
    if values.dtype == dtype:
        return values
    largest = float(xp.finfo(dtype).max)
    if float(xp.finfo(values.dtype).max) > largest:
        values = xp.where(values < math.inf, xp.minimum(values, largest), values)
    return xp.astype(values, dtype)


def shrink_factors(xp: Namespace, norms: Array, ceilings: Array, over: Array) -> Array:
    """`ceilings / norms` where `over`, and exactly 1 elsewhere."""
    # A saturated norm is only a lower bound, so no factor but 0 is sure to be small enough.
    allowed = xp.where(norms < float(xp.finfo(norms.dtype).max), ceilings, 0.0)
    return xp.where(over, allowed, 1.0) / xp.where(over, norms, 1.0)


def root(xp: Namespace, sums: Array, p: float) -> Array:
    """`sums ** (1 / p)`, with a finite derivative at 0."""
    zero = sums == 0
    safe = xp.where(zero, 1.0, sums)
    return xp.where(zero, 0.0, xp.sqrt(safe) if is_same(p, 2.0) else safe ** (1 / p))


def vector_norm(xp: Namespace, x: Array, p: float, dtype: DType, axes: Axes | None = None) -> Array:
    """The p-norm over `axes`, with those axes kept. It is non-finite only where `x` is.

    Elements are divided by the largest first, so their powers neither overflow nor vanish. A norm
    too large for `dtype` saturates.
    """
    sizes = xp.abs(x)
    peak = xp.max(sizes, axis=axes, keepdims=True)
    if is_same(p, math.inf):
        # Not every back end's max carries a NaN along.
        has_nan = xp.any(xp.isnan(sizes), axis=axes, keepdims=True)
        return narrowed(xp, xp.where(has_nan, math.nan, peak), dtype)
    return norm_from_peak(xp, sizes, peak, p, dtype, lambda a: xp.sum(a, axis=axes, keepdims=True))


def norm_from_peak(
    xp: Namespace,
    sizes: Array,
    peak: Array,
    p: float,
    dtype: DType,
    summed: Callable[[Array], Array],
) -> Array:
    """`summed(sizes ** p) ** (1 / p)`, given the largest of the sizes in each sum."""
    is_max = None
    if not isinstance(p, float):  # A traced p may turn out to be inf.
        is_max = p == math.inf
        p = xp.astype(xp.where(is_max, 1, p), sizes.dtype)
    tiny = float(xp.finfo(sizes.dtype).smallest_normal)
    # XLA divides by multiplying with the reciprocal, which therefore has to be a normal number.
    unit = xp.where(peak > 0, xp.minimum(xp.maximum(peak, tiny), 1 / tiny), 1.0)
    sums = narrowed(xp, summed((sizes / unit) ** p), dtype)
    norms = narrowed(xp, unit, dtype) * root(xp, sums, p)
    if is_max is not None:
        norms = xp.where(is_max, peak, norms)
    return xp.where(xp.isfinite(sums), xp.minimum(norms, float(xp.finfo(dtype).max)), sums)
