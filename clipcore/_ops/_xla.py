"""The interfaces for JAX's compiler.

The optax and Keras adapters hand in `jax` itself. This is not in `clipcore_jax` because Keras on
JAX must work without optax.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

from clipcore._numerics import is_same, root
from clipcore._ops import Ops
from clipcore._ops._arrays import Arrays
from clipcore._ops._kernels import Kernels
from clipcore._ops._ranks import Ranks
from clipcore._ops._storage import Storage, product
from clipcore._types import Array, DType, Namespace, Tensor

T = TypeVar("T")


def xla_ops(jax: ModuleType, dtype: DType) -> Ops:
    kernels = _XlaKernels(jax, dtype)
    return Ops(kernels.arrays, kernels, _CompilerRanks(jax.numpy))


class _XlaArrays(Arrays):
    def __init__(self, jax: ModuleType, dtype: DType) -> None:
        super().__init__(jax.numpy, dtype)
        self._jax = jax

    def branch(self, flag: Array, if_set: Callable[[], T], if_clear: Callable[[], T]) -> T:
        if not isinstance(flag, self._jax.core.Tracer):
            # Outside jit, lax.cond would compile both branches anew at every step.
            return if_set() if flag else if_clear()
        chosen: T = self._jax.lax.cond(flag, if_set, if_clear)
        return chosen


class _XlaKernels(Kernels):
    def __init__(self, jax: ModuleType, dtype: DType) -> None:
        super().__init__(_XlaArrays(jax, dtype), _XlaStorage(jax, dtype))
        self._jax = jax

    def norms(self, grads: Sequence[Tensor], p: float) -> Array:
        with_a_branch = functools.partial(super().norms, grads, p)
        if not is_same(p, 2.0):
            return with_a_branch()
        # A branch can make the host wait for a GPU. On a CPU, the way without is far slower.
        without = functools.partial(self.storage.norms_in_one_read, grads)
        norms: Array = self._jax.lax.platform_dependent(
            cuda=without, rocm=without, default=with_a_branch
        )
        return norms

    def _rescaled(self, stored: Sequence[Tensor], rough: Array) -> Array:
        # XLA compiles equal kernels once, and would tell them apart by the index of each tensor's
        # own factor. So a loop shifts all tensors up, and then all down.
        if not isinstance(rough, self._jax.core.Tracer):
            return super()._rescaled(stored, rough)
        storage = self.storage
        xp = self.storage.xp
        lax = self._jax.lax
        each = [storage.range_shift(values) for values in stored]
        shifts = storage.range_shifts(stored)
        (is_tiny, is_huge) = storage.out_of_range(stored, rough)

        def shifted_sums(is_up: Array) -> Array:
            factors = {shift: xp.where(is_up, shift, 1 / shift) for shift in dict.fromkeys(each)}
            # If tensors of one shape shared their factor, XLA would store it at that shape.
            own = lax.optimization_barrier([factors[shift] for shift in each])
            return self._each(
                stored,
                lambda i, a: self._sum_of_squares(product(storage, storage.widened(a), own[i])),
            )

        def if_needed(is_up: Array) -> Array:
            is_needed = xp.any(xp.where(is_up, is_tiny, is_huge))
            # Any values do otherwise. Inside shard_map, these also vary as the sums do.
            return self.arrays.branch(is_needed, lambda: shifted_sums(is_up), lambda: rough)

        up, down = lax.map(if_needed, xp.asarray([True, False], dtype=xp.bool))
        sums = xp.where(is_tiny, up, xp.where(is_huge, down, 0.0))
        norms = storage.shifted_back(sums, xp.where(is_tiny, 1 / shifts, shifts))
        return xp.where(is_tiny | is_huge, norms, rough)

    def dot_products(
        self, grads: Sequence[Tensor], weights: Sequence[Tensor], wanted: Array
    ) -> Array:
        of_all = functools.partial(super().dot_products, grads, weights, wanted)
        if not self._is_on_one_cpu():
            return of_all()
        xp = self.storage.xp
        zeros = functools.partial(xp.zeros, len(grads), dtype=self.storage.dtype)
        with_a_branch = functools.partial(self.arrays.branch, xp.any(wanted), of_all, zeros)
        products: Array = self._jax.lax.platform_dependent(cpu=with_a_branch, default=of_all)
        return products

    def _is_on_one_cpu(self) -> bool:
        return bool(self._jax.default_backend() == "cpu" and self._jax.device_count() == 1)

    def norms_of_temporaries(self, tensors: Sequence[Tensor]) -> Array:
        if not self._is_on_one_cpu():
            return super().norms_of_temporaries(tensors)
        # On a CPU, XLA stores all of them before it sums any. Making each large one wait for the
        # one before lets them share a buffer. With shards it would cost a collective for each.
        xp = self.storage.xp
        last = list[Array]()

        def sum_of_squares(_: int, values: Array) -> Array:
            if math.prod(values.shape) < 2**16:
                return self._sum_of_squares(values)
            sizes = xp.abs(self.storage.widened(values))
            waits_for = last[-1] if last else sizes[(0,) * len(sizes.shape)]
            last.append(xp.sum(xp.where(waits_for < 0, 0, sizes * sizes)))
            return last[-1]

        return root(xp, self._each(tensors, sum_of_squares), 2.0)


class _XlaStorage(Storage):
    def __init__(self, jax: ModuleType, dtype: DType) -> None:
        super().__init__(jax.numpy, dtype)
        self._jax = jax

    def some_element(self, values: Any) -> Array:
        # Indexing could gather a sharded array.
        return self.xp.astype(self.xp.max(values.real), values.dtype)

    def reused(self, function: Callable[[Array], T]) -> Callable[[Array], T]:
        # Outside jit, it would be compiled anew at every step.
        jitted = self._jax.jit(function)
        tracer = self._jax.core.Tracer
        return lambda values: (jitted if isinstance(values, tracer) else function)(values)

    def collected(self, norms: Any) -> Array:
        # Under explicit sharding, JAX cannot flatten several axes if one of them is sharded.
        jax = self._jax
        sharding = getattr(jax.typeof(norms), "sharding", None) if hasattr(jax, "typeof") else None
        if sharding is not None and any(sharding.spec) and max(norms.shape) < norms.size:
            whole = jax.sharding.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec())
            norms = jax.sharding.reshard(norms, whole)
        return super().collected(norms)


class _CompilerRanks(Ranks):
    """Arrays that are sharded under `jit` look whole, and XLA inserts the collectives."""

    can_join_units = False  # Joining would gather the units of each sharded tensor.

    def __init__(self, xp: Namespace) -> None:
        self._xp = xp

    def merge_collectives(self, results: list[Array]) -> list[Array]:
        # XLA drops a barrier before it merges collectives, but not a dependence on all results.
        # This one changes no value.
        xp = self._xp
        if not results:
            return results
        has_nan = xp.any(xp.stack([xp.any(xp.isnan(result)) for result in results]))
        return [xp.where(has_nan & xp.isnan(result), xp.nan, result) for result in results]
