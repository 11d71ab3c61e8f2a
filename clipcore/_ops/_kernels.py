"""`Kernels`: every pass over the gradients' elements.

The formulas here work in any framework. A subclass replaces those that it can do faster.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from clipcore._numerics import (
    NUMPY,
    filled_like,
    is_known_equal,
    safe_root,
    shrink_factors,
    vector_norm,
)
from clipcore._ops._arrays import Arrays
from clipcore._ops._storage import Storage, is_empty, multiply, safe_norm, split_units
from clipcore._types import Array, Axes, Namespace, Tensor

T = TypeVar("T")
Formula: TypeAlias = Callable[[int, Array], Array]
"""A formula takes a tensor's position and some of its elements, and returns their new values."""

# A 2-norm between these came from squares that fit float32.
_SMALLEST_SAFE = 1e-15
_LARGEST_SAFE = 1e19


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
            return self._each(stored, lambda _, a: safe_norm(storage, storage.pieces(a), p))
        norms = self.rough_norms(stored)
        flag = storage.xp.any(is_unsafe(storage.xp, norms))
        return self.arrays.branch(flag, lambda: self._rescaled(stored, norms), lambda: norms)

    def rough_norms(self, tensors: Sequence[Tensor]) -> Array:
        """Return the 2-norms of dense tensors, which may be inf above 1e19 and 0 below 1e-19.

        Unlike `norms` this never reads twice, so a compiler need not keep the tensors in memory.
        """
        sums = self._each(tensors, lambda _, values: self._sum_of_squares(values))
        return safe_root(self.storage.xp, sums, 2.0)

    def unit_norms(self, tensors: Sequence[Tensor], reduced: Sequence[Axes]) -> Array:
        """Return the 2-norms over each tensor's `reduced` axes, all in one flat vector.

        There is at least one tensor, and each has elements. Its units are in row-major order.
        """
        pairs = zip(tensors, reduced, strict=True)
        return self.arrays.xp.concat([self._unit_norms_of(*pair) for pair in pairs])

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
        return self._each(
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
        return [self._scale_units_of(*pair) for pair in zip(grads, by_tensor, strict=True)]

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

    def shares_of(self, changes: Sequence[Tensor], factors: Array) -> list[Tensor]:
        """Scale each change, reading it only once. Unlike in `scale`, a factor of 0 clears NaN."""
        storage, xp = self.storage, self.storage.xp

        def scale(change: Array, factor: Array) -> Array:
            scaled = multiply(storage, storage.widened(change), factor)
            # Adding -0.0 changes no bit of a weight.
            return xp.astype(xp.where(factor > 0, scaled, -xp.zeros_like(scaled)), change.dtype)

        return [None if a is None else scale(a, entry(factors, i)) for i, a in enumerate(changes)]

    # The parts of the formulas above, which subclasses call and override too

    def _unit_norms_of(self, tensor: Tensor, reduced: Axes) -> Array:
        storage = self.storage
        values = storage.widened(storage.dense(tensor))
        return storage.collected(vector_norm(storage.xp, values, 2.0, storage.dtype, reduced))

    def _scale_units_of(self, grad: Tensor, factors: Array) -> Tensor:
        """Multiply one gradient by factors that broadcast against its dense form."""
        return self._scale_one(grad, self.storage.at_stored(grad, factors))

    def _each(self, stored: Sequence[Tensor], measure: Formula) -> Array:
        """Return a vector with `measure` of each tensor, and 0 for the empty ones."""
        storage = self.storage
        zero = storage.xp.zeros((), dtype=storage.dtype)
        return self.vector(
            [zero if is_empty(a) else storage.scalar(measure(i, a)) for i, a in enumerate(stored)]
        )

    def _sum_of_squares(self, values: Array) -> Array:
        sizes = self.storage.xp.abs(self.storage.widened(values))
        return self.storage.xp.sum(sizes * sizes)

    def _rescaled(self, stored: Sequence[Tensor], rough: Array) -> Array:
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
        sums = self._each(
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
        new = xp.where(storage.beside(flags, old), xp.astype(values, old.dtype), old)
        return storage.with_stored(grad, new)
