"""`Kernels`, which makes every pass over the gradients' elements, and the `Storage` that it asks.

The formulas here work in any framework. An adapter subclasses `Storage` to say how its tensors hold
their elements, and `Kernels` to replace the formulas that it can do faster.

A unit is what `agc` clips on its own: the elements that share their indices on all axes but the
`reduced` ones.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from clipcore._numerics import (
    NUMPY,
    filled_like,
    is_known_equal,
    safe_root,
    saturating_cast,
    shrink_factors,
    vector_norm,
)
from clipcore._ops._arrays import Arrays
from clipcore._types import Array, Axes, DType, Namespace, Tensor

T = TypeVar("T")
Formula: TypeAlias = Callable[[int, Array], Array]
"""A formula takes a tensor's position and some of its elements, and returns their new values."""

# A 2-norm between these came from squares that fit float32.
_SMALLEST_SAFE = 1e-15
_LARGEST_SAFE = 1e19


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

    def to_device_of(self, statistic: Array, values: Array) -> Array:
        """Move a factor or a flag to the device of `values`."""
        return statistic

    def gather_vector(self, norms: Array) -> Array:
        """Move one tensor's norms to the device of the statistics, as a flat vector."""
        return self.xp.reshape(norms, (-1,))

    def gather_scalar(self, norm: Array) -> Array:
        """Move one tensor's norm to the device of the statistics, as a scalar."""
        return saturating_cast(self.xp, self.xp.reshape(norm, ()), self.dtype)

    def trace_once(self, function: Callable[[Array], T]) -> Callable[[Array], T]:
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
            return [self.gather_scalar(xp.sum(part * part)) for part in parts]

        measure = self.trace_once(three_sums)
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
    return values * storage.xp.astype(storage.to_device_of(factors, values), values.dtype)


def safe_norm(storage: Storage, pieces: Iterable[Array], p: float) -> Array:
    """Return the p-norm of all the pieces together, without overflow or underflow."""
    xp, dtype = storage.xp, storage.dtype
    norms = [
        storage.gather_scalar(vector_norm(xp, storage.widened(piece), p, dtype)) for piece in pieces
    ]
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


def entry(vector: Array, position: int) -> Array:
    """Return a tensor's entry in a vector that has one for each tensor, or one for all."""
    return vector[0 if vector.shape[0] == 1 else position]


def is_unsafe(xp: Namespace, norms: Array) -> Array:
    """Flag the 2-norms whose float32 squares may have overflowed or vanished."""
    # A zero beside ordinary norms is trusted, or one unused tensor would slow every step.
    is_tiny: Array = (norms < _SMALLEST_SAFE) & ((norms > 0) | (xp.max(norms) == 0))
    is_huge: Array = ~(norms < _LARGEST_SAFE)
    return is_tiny | is_huge


def unsafe_positions(norms: NDArray[Any]) -> list[int]:
    """Return the positions that `is_unsafe` flags, for kernels that can read the norms."""
    if norms.min() > _SMALLEST_SAFE and norms.max() < _LARGEST_SAFE:
        return []
    return np.flatnonzero(np.asarray(is_unsafe(NUMPY, norms))).tolist()


class Kernels:
    """Measures and rewrites lists of tensors.

    A list has a place for every tensor, with None where there is nothing to do. A method that
    changes gradients returns them, and may have changed them in place.
    """

    def __init__(self, arrays: Arrays, storage: Storage) -> None:
        self.arrays = arrays
        self.storage = storage

    # Measuring gradients

    def norms(self, grads: Sequence[Tensor], p: float) -> Array:
        """Return each tensor's p-norm. It is non-finite if an element is, and 0 for None."""
        storage = self.storage
        stored = [None if grad is None else storage.stored(grad) for grad in grads]
        if not is_known_equal(p, 2.0):
            return self._map_to_vector(
                stored, lambda _, a: safe_norm(storage, storage.pieces(a), p)
            )
        norms = self.rough_norms(stored)
        flag = storage.xp.any(is_unsafe(storage.xp, norms))
        return self.arrays.branch(flag, lambda: self._rescaled_norms(stored, norms), lambda: norms)

    def rough_norms(self, tensors: Sequence[Tensor]) -> Array:
        """Return the 2-norms of dense tensors, which may be inf above 1e19 and 0 below 1e-19.

        Unlike `norms` this never reads twice, so a compiler need not keep the tensors in memory.
        """
        sums = self._map_to_vector(tensors, lambda _, values: self._sum_of_squares(values))
        return safe_root(self.storage.xp, sums, 2.0)

    def unit_norms(self, tensors: Sequence[Tensor], reduced: Sequence[Axes]) -> Array:
        """Return the 2-norms over each tensor's `reduced` axes, all in one flat vector.

        There is at least one tensor, and each has elements. Its units are in row-major order.
        """
        pairs = zip(tensors, reduced, strict=True)
        return self.arrays.xp.concat([self._tensor_unit_norms(*pair) for pair in pairs])

    def norms_with_units(
        self, tensors: Sequence[Tensor], reduced: Sequence[Axes]
    ) -> tuple[Array, Array] | None:
        """Return the 2-norms and the non-empty tensors' `unit_norms`, if one read gives both."""
        return None

    def dot_products(
        self, grads: Sequence[Tensor], weights: Sequence[Tensor], wanted: Array
    ) -> Array:
        """Return each gradient's dot product with its dense weights, or maybe 0 if not `wanted`."""
        storage = self.storage
        may_be_any = self.arrays.may_be_any
        stored = [
            storage.stored(grad) if grad is not None and may_be_any(entry(wanted, i)) else None
            for i, grad in enumerate(grads)
        ]
        return self._map_to_vector(
            stored, lambda i, values: storage.dot(values, storage.at_stored(grads[i], weights[i]))
        )

    def measure_each(self, measure: Callable[[Sequence[Tensor]], T], grads: Sequence[Tensor]) -> T:
        """Return `measure(grads)`, where `measure` is a rule's formula with an entry per tensor."""
        return measure(grads)

    def batches(self, tensors: Sequence[Tensor], kinds: dict[int, Hashable]) -> list[list[int]]:
        """Group the positions in `kinds` that are of one kind and lie in one array."""
        return [[position] for position in kinds]

    def vector(self, scalars: Sequence[Array]) -> Array:
        """Stack numbers that were computed on the elements into a vector for the statistics."""
        return self.storage.xp.stack(scalars)

    # Changing gradients

    def scale(self, grads: Sequence[Tensor], factors: Array) -> list[Tensor]:
        """Multiply by one factor, or by one for each tensor."""
        return [
            None if grad is None else self._scale_one(grad, entry(factors, position))
            for position, grad in enumerate(grads)
        ]

    def scale_units(
        self, grads: Sequence[Tensor], reduced: Sequence[Axes], factors: Array
    ) -> list[Tensor]:
        """Multiply each unit by its factor. The arguments are laid out as for `unit_norms`."""
        by_tensor = split_units(self.arrays.xp, factors, [grad.shape for grad in grads], reduced)
        return [self._scale_tensor_units(*pair) for pair in zip(grads, by_tensor, strict=True)]

    def rewrite(self, grads: Sequence[Tensor], active: Array, formula: Formula) -> list[Tensor]:
        """Apply `formula` to the elements of the `active` tensors."""
        storage = self.storage
        rewritten = list(grads)
        for position, grad in enumerate(grads):
            if not is_empty(grad) and self.arrays.may_be_any(entry(active, position)):
                values = formula(position, storage.widened(storage.stored(grad)))
                rewritten[position] = self._replace_where(grad, entry(active, position), values)
        return rewritten

    def zero(self, grads: Sequence[Tensor], flag: Array) -> list[Tensor]:
        return self.rewrite(grads, flag, lambda _, values: self.storage.xp.zeros_like(values))

    def clamp(self, grads: Sequence[Tensor], limit: float, active: Array) -> list[Tensor]:
        """Clip every element's magnitude to `limit`. A complex element keeps its phase."""
        xp = self.storage.xp

        def clamp_values(_: int, values: Array) -> Array:
            sizes = xp.abs(values)
            limits = filled_like(xp, sizes, limit)
            over = sizes > limits
            if sizes.dtype == values.dtype:
                return xp.where(over, xp.sign(values) * limits, values)
            return values * xp.astype(shrink_factors(xp, sizes, limits, over), values.dtype)

        return self.rewrite(grads, active, clamp_values)

    # Bounding updates

    def norms_of_temporaries(self, tensors: Sequence[Tensor]) -> Array:
        """Return `rough_norms` of tensors that are computed only to be measured."""
        return self.rough_norms(tensors)

    def change_norms(self, new: Sequence[Tensor], old: Sequence[Tensor]) -> Array:
        """Return the 2-norm of how far each dense tensor has moved, and 0 where `old` has None."""
        widen = self.storage.widened
        pairs = zip(new, old, strict=True)
        changes = [None if b is None else widen(a) - widen(b) for a, b in pairs]
        return self.norms_of_temporaries(changes)

    def shrink_changes(
        self, new: Sequence[Tensor], old: Sequence[Tensor], factors: Array
    ) -> list[Tensor]:
        """Keep a share of each tensor's move. A factor of 1 or 0 gives `new` or `old` exactly."""
        storage = self.storage
        result = list(new)
        for position, tensor in enumerate(old):
            if not is_empty(tensor):
                factor = entry(factors, position)
                start = storage.widened(tensor)
                moved = start + multiply(storage, storage.widened(new[position]) - start, factor)
                values = storage.xp.where(factor > 0, moved, start)
                result[position] = self._replace_where(new[position], factor != 1, values)
        return result

    def scale_changes(self, changes: Sequence[Tensor], factors: Array) -> list[Tensor]:
        """Scale each change, reading it only once. Unlike in `scale`, a factor of 0 clears NaN."""
        storage, xp = self.storage, self.storage.xp

        def scale(change: Array, factor: Array) -> Array:
            scaled = multiply(storage, storage.widened(change), factor)
            # Adding -0.0 changes no bit of a weight.
            return xp.astype(xp.where(factor > 0, scaled, -xp.zeros_like(scaled)), change.dtype)

        return [None if a is None else scale(a, entry(factors, i)) for i, a in enumerate(changes)]

    # The parts of the formulas above, which subclasses call and override too

    def _tensor_unit_norms(self, tensor: Tensor, reduced: Axes) -> Array:
        """Return one tensor's part of `unit_norms`."""
        storage = self.storage
        values = storage.widened(storage.dense(tensor))
        return storage.gather_vector(vector_norm(storage.xp, values, 2.0, storage.dtype, reduced))

    def _scale_tensor_units(self, grad: Tensor, factors: Array) -> Tensor:
        """Multiply one gradient by factors that broadcast against its dense form."""
        return self._scale_one(grad, self.storage.at_stored(grad, factors))

    def _map_to_vector(self, stored: Sequence[Tensor], measure: Formula) -> Array:
        """Return a vector with `measure` of each tensor, and 0 for the empty ones."""
        storage = self.storage
        zero = storage.xp.zeros((), dtype=storage.dtype)
        return self.vector(
            [
                zero if is_empty(a) else storage.gather_scalar(measure(i, a))
                for i, a in enumerate(stored)
            ]
        )

    def _sum_of_squares(self, values: Array) -> Array:
        sizes = self.storage.xp.abs(self.storage.widened(values))
        return self.storage.xp.sum(sizes * sizes)

    def _rescaled_norms(self, stored: Sequence[Tensor], rough: Array) -> Array:
        """Take the 2-norms again, after a power of two has brought the squares into range."""
        storage, xp = self.storage, self.storage.xp
        info = xp.finfo(storage.dtype)

        def is_double(values: Tensor) -> bool:
            return values is not None and xp.finfo(storage.widened(values).dtype).bits > 32

        powers = [2.0**600 if info.bits > 32 and is_double(a) else 2.0**90 for a in stored]
        power = xp.asarray(powers, dtype=storage.dtype)
        is_tiny = rough < power**-0.55
        is_huge = ~(rough < power**0.7)
        factors = xp.where(is_tiny, power, xp.where(is_huge, 1 / power, 1.0))
        sums = self._map_to_vector(
            stored,
            lambda i, a: self._sum_of_squares(multiply(storage, storage.widened(a), factors[i])),
        )
        norms = xp.minimum(safe_root(xp, sums, 2.0) / factors, float(info.max))
        return xp.where(xp.isfinite(sums), norms, sums)

    def _scale_one(self, grad: Tensor, factors: Array) -> Tensor:
        values = multiply(self.storage, self.storage.widened(self.storage.stored(grad)), factors)
        # Multiplying by 1 is not enough to leave a gradient alone: XLA flushes subnormals.
        return self._replace_where(grad, factors != 1, values)

    def _replace_where(self, grad: Tensor, flags: Array, values: Array) -> Tensor:
        storage, xp = self.storage, self.storage.xp
        old = storage.stored(grad)
        new = xp.where(storage.to_device_of(flags, old), xp.astype(values, old.dtype), old)
        return storage.with_stored(grad, new)
