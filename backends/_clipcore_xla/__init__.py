"""The JAX code that `clipcore_jax` and Keras's JAX back end share. Nothing here is public.

It is a package of its own because `clipcore_jax` needs optax, and Keras on JAX must work without.
This module implements the core's three interfaces for the XLA compiler, and `_tensors` gives the
guard its access to JAX arrays.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from clipcore._numerics import is_known_equal, safe_root
from clipcore._ops import Ops
from clipcore._ops._arrays import Arrays
from clipcore._ops._kernels import Kernels, Storage, multiply
from clipcore._ops._ranks import Ranks
from clipcore._types import Array, DType, Tensor

T = TypeVar("T")

XP: Any = jnp
"""`jax.numpy` as the core's `xp` namespace, without the types that JAX gives it."""

_LARGE_TENSOR_SIZE = 2**16


def make_xla_ops(dtype: DType) -> Ops:
    """Return the interfaces for statistics in `dtype`."""
    kernels = _XlaKernels(_XlaArrays(XP, dtype), _XlaStorage(XP, dtype))
    return Ops(kernels.arrays, kernels, _XlaRanks())


def get_explicit_axes(array: Any) -> tuple[Any, ...]:
    """Return, for each axis of an array, the explicit mesh axis that shards it, or None."""
    sharding = getattr(jax.typeof(array), "sharding", None) if hasattr(jax, "typeof") else None
    return () if sharding is None else tuple(sharding.spec)


def reshard(arrays: Any, like: Any, axes: tuple[Any, ...] = ()) -> Any:
    """Shard arrays along these axes of the explicit mesh of `like`. Without axes, replicate."""
    mesh = jax.typeof(like).sharding.mesh
    spec = jax.sharding.PartitionSpec(*axes)
    return jax.sharding.reshard(arrays, jax.sharding.NamedSharding(mesh, spec))


def _is_on_one_cpu() -> bool:
    return jax.default_backend() == "cpu" and jax.device_count() == 1


class _XlaArrays(Arrays):
    def branch(self, flag: Array, if_set: Callable[[], T], if_clear: Callable[[], T]) -> T:
        if not isinstance(flag, jax.core.Tracer):
            # Outside jit, lax.cond would compile both branches again at every step.
            return if_set() if flag else if_clear()
        result: T = jax.lax.cond(flag, if_set, if_clear)
        return result


class _XlaKernels(Kernels):
    def norms(self, grads: Sequence[Tensor], p: float) -> Array:
        with_branch = functools.partial(super().norms, grads, p)
        if not is_known_equal(p, 2.0):
            return with_branch()
        # A branch can make the host wait for a GPU. On a CPU, the branchless way is far slower.
        branchless = functools.partial(self.storage.norms_in_one_read, grads)
        norms: Array = jax.lax.platform_dependent(
            cuda=branchless, rocm=branchless, default=with_branch
        )
        return norms

    def _rescaled_norms(self, stored: Sequence[Tensor], rough: Array) -> Array:
        # XLA compiles equal kernels only once, but an index into a vector of factors would make
        # each tensor's kernel different. So a loop scales all tensors up, and then all down.
        if not isinstance(rough, jax.core.Tracer):
            return super()._rescaled_norms(stored, rough)
        storage, xp = self.storage, self.storage.xp
        shifts = [storage.range_shift(values) for values in stored]
        shift_vector = storage.range_shifts(stored)
        is_tiny, is_huge = storage.out_of_range(stored, rough)

        def sum_scaled_squares(is_up: Array) -> Array:
            by_shift = {shift: xp.where(is_up, shift, 1 / shift) for shift in dict.fromkeys(shifts)}
            # If tensors of one shape shared their factor, XLA would store it at that shape.
            factors = jax.lax.optimization_barrier([by_shift[shift] for shift in shifts])
            return self._map_to_vector(
                stored,
                lambda i, a: self._sum_of_squares(
                    multiply(storage, storage.widened(a), factors[i])
                ),
            )

        def sum_if_needed(is_up: Array) -> Array:
            is_needed = xp.any(xp.where(is_up, is_tiny, is_huge))
            # The other branch may return anything. Inside shard_map, `rough` has the right type,
            # since it varies along the same mesh axes as the sums.
            return self.arrays.branch(is_needed, lambda: sum_scaled_squares(is_up), lambda: rough)

        scaled_up, scaled_down = jax.lax.map(sum_if_needed, jnp.asarray([True, False]))
        sums = xp.where(is_tiny, scaled_up, xp.where(is_huge, scaled_down, 0.0))
        norms = storage.shifted_back(sums, xp.where(is_tiny, 1 / shift_vector, shift_vector))
        return xp.where(is_tiny | is_huge, norms, rough)

    def dot_products(
        self, grads: Sequence[Tensor], weights: Sequence[Tensor], wanted: Array
    ) -> Array:
        compute_all = functools.partial(super().dot_products, grads, weights, wanted)
        if not _is_on_one_cpu():
            return compute_all()
        xp = self.storage.xp
        zeros = functools.partial(xp.zeros, len(grads), dtype=self.storage.dtype)
        with_branch = functools.partial(self.arrays.branch, xp.any(wanted), compute_all, zeros)
        products: Array = jax.lax.platform_dependent(cpu=with_branch, default=compute_all)
        return products

    def norms_of_temporaries(self, tensors: Sequence[Tensor]) -> Array:
        if not _is_on_one_cpu():
            return super().norms_of_temporaries(tensors)
        # On a CPU, XLA stores all temporaries before it sums any. If each large one depends on the
        # sum before it, they can share a buffer. With shards, each would cost a collective.
        xp = self.storage.xp
        large_sums: list[Array] = []

        def sum_squares(_: int, values: Array) -> Array:
            if math.prod(values.shape) < _LARGE_TENSOR_SIZE:
                return self._sum_of_squares(values)
            sizes = xp.abs(self.storage.widened(values))
            dependency = large_sums[-1] if large_sums else sizes[(0,) * len(sizes.shape)]
            large_sums.append(xp.sum(xp.where(dependency < 0, 0, sizes * sizes)))
            return large_sums[-1]

        return safe_root(xp, self._map_to_vector(tensors, sum_squares), 2.0)


class _XlaStorage(Storage):
    def some_element(self, values: Any) -> Array:
        # Indexing could gather a sharded array.
        return self.xp.astype(self.xp.max(values.real), values.dtype)

    def trace_once(self, function: Callable[[Array], T]) -> Callable[[Array], T]:
        # Outside jit, the jitted function would be compiled again at every step.
        jitted = jax.jit(function)
        return lambda values: (jitted if isinstance(values, jax.core.Tracer) else function)(values)

    def gather_vector(self, norms: Any) -> Array:
        # Under explicit sharding, JAX cannot flatten several axes if one of them is sharded.
        if any(get_explicit_axes(norms)) and max(norms.shape) < norms.size:
            norms = reshard(norms, like=norms)
        return super().gather_vector(norms)


class _XlaRanks(Ranks):
    """Arrays that are sharded under `jit` look whole, and XLA inserts the collectives."""

    can_join_units = False  # Joining would gather the units of each sharded tensor.

    def merge_collectives(self, results: list[Array]) -> list[Array]:
        # XLA drops a barrier before it merges collectives, but it keeps a dependence on all
        # results. The dependence below changes no value.
        if not results:
            return results
        has_nan = XP.any(XP.stack([XP.any(XP.isnan(result)) for result in results]))
        return [XP.where(has_nan & XP.isnan(result), XP.nan, result) for result in results]
