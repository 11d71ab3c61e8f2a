"""`Storage`: how a framework's tensors hold their elements, which is all that `Kernels` asks.

This module also has the helpers for units. A unit is what `agc` clips on its own: the elements
that share their indices on all axes but the `reduced` ones.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from clipcore._numerics import safe_root, saturating_cast, vector_norm
from clipcore._types import Array, Axes, DType, Namespace, Tensor

T = TypeVar("T")


class Storage:
    """Access to a tensor's elements. This class is for dense, immutable arrays on one device.

    Attributes:
        xp: The namespace of the elements, which need not be that of the statistics.
        dtype: The float type of norms in that namespace.
    """

    def __init__(self, xp: Namespace, dtype: DType) -> None:
        self.xp = xp
        self.dtype = dtype

    def is_sparse(self, tensor: Tensor) -> bool:
        return False

    def stored(self, tensor: Tensor) -> Array:
        """Return the elements that a tensor stores, with a sparse one's repeated rows summed."""
        values: Array = tensor
        return values

    def with_stored(self, tensor: Tensor, values: Array) -> Tensor:
        """Return `tensor` with `values` as its stored elements."""
        return values

    def dense(self, tensor: Tensor) -> Array:
        return self.stored(tensor)

    def at_stored(self, tensor: Tensor, factors: Array) -> Array:
        """Turn factors that broadcast against `dense` into ones that do against `stored`."""
        return factors

    def widened(self, values: Array) -> Array:
        """Return the values in float32 or a wider type."""
        is_narrow = self.xp.finfo(values.dtype).bits < 32
        return self.xp.astype(values, self.xp.float32) if is_narrow else values

    def dot(self, first: Array, second: Array) -> Array:
        """Return the dot product, in which a complex number counts as two real ones."""
        a: Any = self.widened(first)
        b: Any = self.widened(second)
        return self.xp.sum((a.conj() * b).real)

    def pieces(self, values: Array) -> Sequence[Array]:
        """Return views that cover `values`, where working on them in turn saves memory."""
        return [values]

    def some_element(self, values: Array) -> Array:
        return values[(0,) * len(values.shape)]

    def beside(self, statistic: Array, values: Array) -> Array:
        """Move a factor or a flag to the device of `values`."""
        return statistic

    def collected(self, norms: Array) -> Array:
        """Move one tensor's norms to the device of the statistics, as a flat vector."""
        return self.xp.reshape(norms, (-1,))

    def scalar(self, norm: Array) -> Array:
        """Move one tensor's norm to the device of the statistics, as a scalar."""
        return saturating_cast(self.xp, self.xp.reshape(norm, ()), self.dtype)

    def reused(self, function: Callable[[Array], T]) -> Callable[[Array], T]:
        """Wrap `function` so that a compiler traces it once for all tensors that are alike."""
        return function

    def range_shift(self, values: Tensor) -> float:
        """Return a power of two that brings squares into range, if they overflow or vanish."""
        dtypes = [] if values is None else [self.dtype, values.dtype]
        is_double = dtypes and all(self.xp.finfo(dtype).bits > 32 for dtype in dtypes)
        return 2.0**600 if is_double else 2.0**80

    def range_shifts(self, stored: Sequence[Tensor]) -> Array:
        return self.xp.asarray([self.range_shift(values) for values in stored], dtype=self.dtype)

    def out_of_range(self, stored: Sequence[Tensor], rough: Array) -> tuple[Array, Array]:
        """Return which 2-norms came from squares that may have vanished, and which overflowed."""
        shifts = self.range_shifts(stored)
        return rough < shifts**-0.55, ~(rough < shifts**0.7)

    def norms_in_one_read(self, stored: Sequence[Tensor]) -> Array:
        """Return each tensor's 2-norm at any magnitude, without a branch, for a fusing compiler.

        Small, medium and large elements have a sum of squares each, at a scale of its own
        (Blue 1978, "A portable Fortran program to find the Euclidean norm of a vector").
        """
        xp = self.xp

        def three_sums(values: Array) -> list[Array]:
            sizes = xp.abs(self.widened(values))
            shift = self.range_shift(values)
            is_small = sizes < shift**-0.5
            is_large = sizes > shift**0.5
            # XLA would multiply the two shifts of a square first, but not across a `where`.
            parts = [
                xp.where(is_small, sizes * shift, 0.0),
                xp.where(is_small | is_large, 0.0, sizes),
                xp.where(is_large, sizes * (1 / shift), 0.0),
            ]
            return [self.scalar(xp.sum(part * part)) for part in parts]

        measure = self.reused(three_sums)
        zeros = [xp.zeros((), dtype=self.dtype)] * 3
        by_tensor = [zeros if is_empty(values) else measure(values) for values in stored]
        small, medium, large = (xp.stack(sums) for sums in zip(*by_tensor, strict=True))
        shifts = self.range_shifts(stored)
        has_large, has_medium = large != 0, medium != 0

        def select(if_large: Array, if_medium: Array | float, if_small: Array | float) -> Array:
            return xp.where(has_large, if_large, xp.where(has_medium, if_medium, if_small))

        # The largest elements set the scale, and only those of the next size still count.
        rest = select(safe_root(xp, medium, 2.0) / shifts, safe_root(xp, small, 2.0) / shifts, 0.0)
        sums = select(large, medium, small) + rest * rest
        return self.shifted_back(sums, select(shifts, 1.0, 1 / shifts))

    def shifted_back(self, sums: Array, shifts: Array) -> Array:
        """Return norms from sums of shifted squares. A norm that is too large saturates."""
        xp = self.xp
        norms = xp.minimum(safe_root(xp, sums, 2.0) * shifts, float(xp.finfo(self.dtype).max))
        return xp.where(xp.isfinite(sums), norms, sums)


def multiply(storage: Storage, values: Array, factors: Array) -> Array:
    """Multiply elements by factors, which may have another device and dtype."""
    return values * storage.xp.astype(storage.beside(factors, values), values.dtype)


def safe_norm(storage: Storage, pieces: Iterable[Array], p: float) -> Array:
    """Return the p-norm of all the pieces together, without overflow or underflow."""
    xp, dtype = storage.xp, storage.dtype
    norms = [storage.scalar(vector_norm(xp, storage.widened(piece), p, dtype)) for piece in pieces]
    return norms[0] if len(norms) == 1 else vector_norm(xp, xp.stack(norms), p, dtype)[0]


def is_empty(tensor: Tensor) -> bool:
    """Return whether a tensor is missing or has no elements."""
    return tensor is None or 0 in tensor.shape


def unit_shape(shape: Sequence[int], reduced: Axes) -> tuple[int, ...]:
    """Return the shape of an array with one entry for each unit, which broadcasts to `shape`."""
    return tuple(1 if axis in reduced else length for axis, length in enumerate(shape))


def unit_count(shape: Sequence[int], reduced: Axes) -> int:
    return math.prod(unit_shape(shape, reduced))


def split_units(
    xp: Namespace, values: Array, shapes: Sequence[Sequence[int]], reduced: Sequence[Axes]
) -> list[Array]:
    """Split a vector with an entry for each unit into one array for each of these tensors."""
    parts = []
    start = 0
    for shape in map(unit_shape, shapes, reduced):
        stop = start + math.prod(shape)
        parts.append(xp.reshape(values[start:stop], shape))
        start = stop
    return parts


careful_norm = safe_norm  # FORWARD
product = multiply  # FORWARD
