"""How a framework's tensors hold their elements, which is all that the kernels' formulas ask."""

import math
from collections.abc import Iterable, Sequence

from clipcore._numerics import narrowed, vector_norm
from clipcore._types import Array, Axes, DType, Namespace, Tensor


class Storage:
    """As it stands, for dense arrays on one device that are never changed in place."""

    def __init__(self, xp: Namespace, dtype: DType) -> None:
        self.xp = xp
        """The namespace of the elements, which need not be that of the statistics."""
        self.dtype = dtype
        """The float type of norms, in this namespace."""

    def is_sparse(self, tensor: Tensor) -> bool:
        return False

    def stored(self, tensor: Tensor) -> Array:
        """The elements that a tensor stores, with a sparse one's repeated rows summed."""
        values: Array = tensor
        return values

    def with_stored(self, tensor: Tensor, values: Array) -> Tensor:
        return values

    def dense(self, tensor: Tensor) -> Array:
        return self.stored(tensor)

    def at_stored(self, tensor: Tensor, factors: Array) -> Array:
        """Turn factors that broadcast against `dense` into ones that do against `stored`."""
        return factors

    def widened(self, values: Array) -> Array:
        """The values in float32 or better."""
        is_narrow = self.xp.finfo(values.dtype).bits < 32
        return self.xp.astype(values, self.xp.float32) if is_narrow else values

    def pieces(self, values: Array) -> Sequence[Array]:
        """Views that cover `values`, where working on them in turn saves memory."""
        return [values]

    def some_element(self, values: Array) -> Array:
        return values[(0,) * len(values.shape)]

    def beside(self, statistic: Array, values: Array) -> Array:
        """A factor or a flag, moved to where `values` are."""
        return statistic

    def collected(self, norms: Array) -> Array:
        """One tensor's norms as a flat vector, moved to where the statistics are."""
        return self.xp.reshape(norms, (-1,))

    def scalar(self, norm: Array) -> Array:
        """One tensor's norm without axes, moved to where the statistics are."""
        return narrowed(self.xp, self.xp.reshape(norm, ()), self.dtype)


def product(storage: Storage, values: Array, factors: Array) -> Array:
    return values * storage.xp.astype(storage.beside(factors, values), values.dtype)


def careful_norm(storage: Storage, pieces: Iterable[Array], p: float) -> Array:
    """The p-norm of all the pieces together, at any magnitude."""
    xp, dtype = storage.xp, storage.dtype
    norms = [storage.scalar(vector_norm(xp, storage.widened(piece), p, dtype)) for piece in pieces]
    return norms[0] if len(norms) == 1 else vector_norm(xp, xp.stack(norms), p, dtype)[0]


def is_empty(tensor: Tensor) -> bool:
    """Whether a tensor is missing, or has no elements."""
    return tensor is None or 0 in tensor.shape


def unit_shape(shape: Sequence[int], reduced: Axes) -> tuple[int, ...]:
    return tuple(1 if axis in reduced else length for axis, length in enumerate(shape))


def unit_count(shape: Sequence[int], reduced: Axes) -> int:
    return math.prod(unit_shape(shape, reduced))


def split_units(
    xp: Namespace, values: Array, shapes: Sequence[Sequence[int]], reduced: Sequence[Axes]
) -> list[Array]:
    """From one entry for each unit of these tensors, to an array that broadcasts against each."""
    parts, start = [], 0
    for shape in map(unit_shape, shapes, reduced):
        stop = start + math.prod(shape)
        parts.append(xp.reshape(values[start:stop], shape))
        start = stop
    return parts
