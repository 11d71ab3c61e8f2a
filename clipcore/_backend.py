"""Measuring and scaling gradients, for any framework whose arrays `xp` can handle.

An adapter subclasses `Backend`. It overrides the first few methods to say how its tensors hold
their values, and any of the rest where its framework has a faster way.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from clipcore._numerics import filled_like, narrowed, root, shrink_factors, vector_norm
from clipcore._types import Array, Axes, Namespace, Tensor

T = TypeVar("T")


class Units(NamedTuple):
    """One entry for each unit of each tensor that has a gradient."""

    grad_norms: Array
    weight_norms: Array
    active: Array


def entry(vector: Array, position: int) -> Array:
    """A tensor's entry in a vector that has one for each tensor, or one for all."""
    return vector[0 if vector.shape[0] == 1 else position]


def unit_shape(shape: Sequence[int], reduced: Axes) -> tuple[int, ...]:
    return tuple(1 if axis in reduced else length for axis, length in enumerate(shape))


class Backend:
    """Lists of gradients keep a place for every tensor, with None where there is nothing to do."""

    def __init__(self, xp: Namespace, dtype: Any) -> None:
        self.xp = xp
        self.dtype = dtype
        """The float type of norms and state."""

    def may_be_any(self, flags: Array) -> bool:
        """False only where the flags are free to read, and none is set. It saves work."""
        return True

    def branch(self, flag: Array, if_set: Callable[[], T], if_clear: Callable[[], T]) -> T:
        """`if_set()` must give the right result either way; `if_clear()` is a shortcut."""
        return if_set() if self.may_be_any(flag) else if_clear()

    def is_sparse(self, tensor: Tensor) -> bool:
        return False

    def stored(self, tensor: Tensor) -> Array:
        """The elements that a tensor stores, with a sparse one's repeated rows summed."""
        return tensor

    def with_stored(self, tensor: Tensor, values: Array) -> Tensor:
        return values

    def dense(self, tensor: Tensor) -> Array:
        return tensor

    def at_stored(self, tensor: Tensor, factors: Array) -> Array:
        """Turn factors that broadcast against `dense` into ones that do against `stored`."""
        return factors

    def widened(self, values: Array) -> Array:
        """The values in float32 or better."""
        narrow = self.xp.finfo(values.dtype).bits < 32
        return self.xp.astype(values, self.xp.float32) if narrow else values

    def any(self, flags: Array) -> Array:
        return self.xp.any(flags, keepdims=True)

    def total(self, norms: Array, p: Any) -> Array:
        """The global norm, of shape (1,)."""
        return vector_norm(self.xp, norms, p, self.dtype)

    def norms(self, grads: Sequence[Tensor], p: Any) -> Array:
        """Each tensor's p-norm: non-finite if an element is, and 0 for None."""
        xp = self.xp
        arrays = [None if grad is None else self.stored(grad) for grad in grads]

        def each(norm: Callable[[Array], Array]) -> Array:
            zero = xp.zeros((), dtype=self.dtype)
            return xp.stack([zero if _is_void(a) else self._scalar(norm(a)) for a in arrays])

        def careful() -> Array:
            return each(lambda a: vector_norm(xp, self.widened(a), p, self.dtype))

        if not (isinstance(p, float) and p == 2):
            return careful()
        quick = root(xp, each(self._sum_of_squares), p)
        return self.branch(self.any_doubtful(quick), careful, lambda: quick)

    def any_doubtful(self, quick: Array) -> Array:
        """Whether float32 squares may have overflowed or vanished on the way to these 2-norms."""
        xp = self.xp
        # A zero beside ordinary norms is believed, or one idle tensor would slow every step.
        faint = (quick < 1e-15) & ((quick > 0) | (xp.max(quick) == 0))
        return xp.any(faint | ~(quick < 1e19))

    def scale(self, grads: Sequence[Tensor], factors: Array) -> list[Tensor]:
        """Multiply by one factor, or by one for each tensor."""
        return [
            None if grad is None else self._multiplied(grad, entry(factors, i))
            for i, grad in enumerate(grads)
        ]

    def zero(self, grads: Sequence[Tensor], flag: Array) -> list[Tensor]:
        return self._rewrite(grads, flag, lambda _, values: self.xp.zeros_like(values))

    def clamp(self, grads: Sequence[Tensor], limit: Any, active: Array) -> list[Tensor]:
        """Hold every element's magnitude to `limit`."""
        xp = self.xp

        def clamped(_: int, values: Array) -> Array:
            sizes = xp.abs(values)
            bound = filled_like(xp, sizes, limit)
            if sizes.dtype == values.dtype:
                return xp.where(sizes > bound, xp.sign(values) * bound, values)
            return values * xp.astype(shrink_factors(xp, sizes, bound, sizes > bound), values.dtype)

        return self._rewrite(grads, active, clamped)

    def moments(self, grads: Sequence[Tensor]) -> tuple[list[Array], Array, Array]:
        """Each tensor's mean, the 2-norm of its deviations from that, and its size."""
        xp = self.xp
        means, deviations, sizes = [], [], []
        for grad in grads:
            values = xp.zeros(1) if _is_void(grad) else self.widened(self.stored(grad))
            size = math.prod(values.shape)
            # Measured from one of the elements, a constant tensor's deviations are exactly 0.
            origin = values[(0,) * len(values.shape)]
            means.append(origin + xp.sum((values - origin) / size))
            deviations.append(self._scalar(vector_norm(xp, values - means[-1], 2.0, self.dtype)))
            sizes.append(xp.full((), float(size), dtype=self.dtype))
        return means, xp.stack(deviations), xp.stack(sizes)

    def center_and_scale(
        self, grads: Sequence[Tensor], means: Sequence[Array], factors: Array, active: Array
    ) -> list[Tensor]:
        return self._rewrite(
            grads, active, lambda i, values: self._product(values - means[i], factors[i])
        )

    def units(
        self,
        grads: Sequence[Tensor],
        params: Sequence[Tensor],
        reduced: Sequence[Axes],
        active: Array,
    ) -> Units:
        xp = self.xp
        present = [i for i, grad in enumerate(grads) if not _is_void(grad)]
        if not present:
            nothing = xp.zeros(1, dtype=self.dtype)
            return Units(nothing, nothing, nothing > 0)
        grad_norms = [self.unit_norms(self.dense(grads[i]), reduced[i]) for i in present]
        weight_norms = [self.unit_norms(self.dense(params[i]), reduced[i]) for i in present]
        if active.shape[0] > 1:
            lengths = zip(present, grad_norms, strict=True)
            active = xp.concat([xp.broadcast_to(active[i], norms.shape) for i, norms in lengths])
        return Units(xp.concat(grad_norms), xp.concat(weight_norms), active)

    def unit_norms(self, values: Array, reduced: Axes) -> Array:
        """The 2-norms over the `reduced` axes, as a flat vector."""
        norms = vector_norm(self.xp, self.widened(values), 2.0, self.dtype, reduced)
        return self.xp.reshape(norms, (-1,))

    def scale_units(
        self, grads: Sequence[Tensor], reduced: Sequence[Axes], factors: Array
    ) -> list[Tensor]:
        """Multiply by factors that are laid out as `units` lays out the norms."""
        scaled, start = list(grads), 0
        for i, grad in enumerate(grads):
            if not _is_void(grad):
                shape = unit_shape(grad.shape, reduced[i])
                stop = start + math.prod(shape)
                own = self.at_stored(grad, self.xp.reshape(factors[start:stop], shape))
                scaled[i], start = self._multiplied(grad, own), stop
        return scaled

    def _sum_of_squares(self, values: Array) -> Array:
        sizes = self.xp.abs(self.widened(values))
        return self.xp.sum(sizes * sizes)

    def _scalar(self, norm: Array) -> Array:
        return narrowed(self.xp, self.xp.reshape(norm, ()), self.dtype)

    def _product(self, values: Array, factors: Array) -> Array:
        return values * self.xp.astype(factors, values.dtype)

    def _multiplied(self, grad: Tensor, factors: Array) -> Tensor:
        product = self._product(self.widened(self.stored(grad)), factors)
        # Multiplying by 1 is not enough to leave a gradient alone: XLA flushes subnormals.
        return self._replaced(grad, factors != 1, product)

    def _rewrite(
        self, grads: Sequence[Tensor], active: Array, formula: Callable[[int, Array], Array]
    ) -> list[Tensor]:
        rewritten = list(grads)
        for i, grad in enumerate(grads):
            if not _is_void(grad) and self.may_be_any(entry(active, i)):
                values = formula(i, self.widened(self.stored(grad)))
                rewritten[i] = self._replaced(grad, entry(active, i), values)
        return rewritten

    def _replaced(self, grad: Tensor, flags: Array, values: Array) -> Tensor:
        old = self.stored(grad)
        return self.with_stored(grad, self.xp.where(flags, self.xp.astype(values, old.dtype), old))


def _is_void(tensor: Tensor) -> bool:
    return tensor is None or any(length == 0 for length in tensor.shape)
