"""Measuring and scaling gradients, for any framework whose arrays `xp` can handle.

An adapter subclasses `Backend`. It overrides the first few methods to say how its tensors hold
their values, and any of the rest where its framework has a faster way.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from clipcore._criterion import Criterion, guarded_step
from clipcore._numerics import filled_like, narrowed, root, shrink_factors, vector_norm
from clipcore._types import Array, Axes, History, Namespace, Tensor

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


def doubtful(xp: Namespace, quick: Array) -> Array:
    """Where float32 squares may have overflowed or vanished on the way to these 2-norms."""
    # A zero beside ordinary norms is believed, or one idle tensor would slow every step.
    faint = (quick < 1e-15) & ((quick > 0) | (xp.max(quick) == 0))
    return faint | ~(quick < 1e19)


class Backend:
    """Lists of gradients keep a place for every tensor, with None where there is nothing to do."""

    joins_units = True
    """Whether AGC takes the units of all tensors as one vector, which saves small operations."""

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

    def step(
        self, criterion: Criterion, history: History, x: Array
    ) -> tuple[Array, Array, History]:
        return guarded_step(criterion, self.xp, history, x)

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

    def pieces(self, values: Array) -> Sequence[Array]:
        """Views that cover `values`, where working on them in turn saves memory."""
        return [values]

    def any(self, flags: Array) -> Array:
        return self.xp.any(flags, keepdims=True)

    def total(self, norms: Array, p: Any) -> Array:
        """The global norm, of shape (1,)."""
        return vector_norm(self.xp, norms, p, self.dtype)

    def norms(self, grads: Sequence[Tensor], p: Any) -> Array:
        """Each tensor's p-norm: non-finite if an element is, and 0 for None."""
        xp = self.xp
        arrays = [None if grad is None else self.stored(grad) for grad in grads]

        def each(norm: Callable[[int, Array], Array]) -> Array:
            zero, pairs = xp.zeros((), dtype=self.dtype), enumerate(arrays)
            return xp.stack([zero if is_void(a) else self._scalar(norm(i, a)) for i, a in pairs])

        if not (isinstance(p, float) and p == 2):
            return each(lambda _, a: self.careful_norm(self.pieces(a), p))
        quick = root(xp, each(lambda _, a: self._sum_of_squares(a)), p)

        def rescaled() -> Array:
            # Powers of two that bring the squares back into the range of their dtype.
            is_double = xp.finfo(self.dtype).bits > 32
            steps = [2.0**600 if is_double and self._is_double(a) else 2.0**90 for a in arrays]
            step = xp.asarray(steps, dtype=self.dtype)
            faint, huge = quick < step**-0.55, ~(quick < step**0.7)
            factors = xp.where(faint, step, xp.where(huge, 1 / step, 1.0))
            sums = each(
                lambda i, a: self._sum_of_squares(self._product(self.widened(a), factors[i]))
            )
            norms = xp.minimum(root(xp, sums, p) / factors, float(xp.finfo(self.dtype).max))
            return xp.where(xp.isfinite(sums), norms, sums)

        return self.branch(xp.any(doubtful(xp, quick)), rescaled, lambda: quick)

    def careful_norm(self, pieces: Iterable[Array], p: Any) -> Array:
        """The p-norm of all the pieces together, at any magnitude."""
        xp, dtype = self.xp, self.dtype
        norms = [self._scalar(vector_norm(xp, self.widened(a), p, dtype)) for a in pieces]
        return norms[0] if len(norms) == 1 else vector_norm(xp, xp.stack(norms), p, dtype)[0]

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
        sizes = [0 if is_void(grad) else math.prod(self.stored(grad).shape) for grad in grads]
        arrays = [self.stored(g) if n else xp.zeros(1) for g, n in zip(grads, sizes, strict=True)]
        # Measured from one of the elements, a constant tensor's deviations are exactly 0.
        origins = self.together([self.widened(self.some_element(array)) for array in arrays])

        def around(centers: Sequence[Array], i: int) -> Iterable[Array]:
            return (self.widened(piece) - centers[i] for piece in self.pieces(arrays[i]))

        means = self.together(
            [
                origins[i] + xp.sum(xp.stack([xp.sum(a / max(n, 1)) for a in around(origins, i)]))
                for i, n in enumerate(sizes)
            ]
        )
        deviations = [self.careful_norm(around(means, i), 2.0) for i in range(len(grads))]
        counts = [xp.full((), float(size), dtype=self.dtype) for size in sizes]
        return means, xp.stack(deviations), xp.stack(counts)

    def together(self, results: list[Array]) -> list[Array]:
        """Marks results that a compiler should finish as one batch, to merge their collectives."""
        return results

    def some_element(self, values: Array) -> Array:
        return values[(0,) * len(values.shape)]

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
        present = [i for i, grad in enumerate(grads) if not is_void(grad)]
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
        return self.flattened(norms)

    def flattened(self, norms: Array) -> Array:
        return self.xp.reshape(norms, (-1,))

    def after_units(
        self, grads: Sequence[Tensor], norms: Array, over: Array
    ) -> tuple[Array, Array]:
        """The global norm and whether anything changed, given each unit's after scaling."""
        return self.total(norms, 2.0), self.any(over)

    def scale_units(
        self, grads: Sequence[Tensor], reduced: Sequence[Axes], factors: Array
    ) -> list[Tensor]:
        """Multiply by factors that are laid out as `units` lays out the norms."""
        scaled, start = list(grads), 0
        for i, grad in enumerate(grads):
            if not is_void(grad):
                shape = unit_shape(grad.shape, reduced[i])
                stop = start + math.prod(shape)
                own = self.at_stored(grad, self.xp.reshape(factors[start:stop], shape))
                scaled[i], start = self._multiplied(grad, own), stop
        return scaled

    def _is_double(self, values: Array | None) -> bool:
        return values is not None and bool(self.xp.finfo(self.widened(values).dtype).bits > 32)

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
            if not is_void(grad) and self.may_be_any(entry(active, i)):
                values = formula(i, self.widened(self.stored(grad)))
                rewritten[i] = self._replaced(grad, entry(active, i), values)
        return rewritten

    def _replaced(self, grad: Tensor, flags: Array, values: Array) -> Tensor:
        old = self.stored(grad)
        return self.with_stored(grad, self.xp.where(flags, self.xp.astype(values, old.dtype), old))


def is_void(tensor: Tensor) -> bool:
    return tensor is None or any(length == 0 for length in tensor.shape)
