"""What suits JAX's compiler. The optax and Keras adapters hand in `jax` itself."""

from collections.abc import Callable
from typing import Any, TypeVar

from clipcore._backend import Backend
from clipcore._types import Array

T = TypeVar("T")


def cond(jax: Any, flag: Array, if_set: Callable[[], T], if_clear: Callable[[], T]) -> T:
    if not isinstance(flag, jax.core.Tracer):
        # Outside jit, lax.cond would compile both branches anew at every step.
        return if_set() if flag else if_clear()
    chosen: T = jax.lax.cond(flag, if_set, if_clear)
    return chosen


class XlaBackend(Backend):
    joins_units = False  # Joining would gather the units of each sharded tensor.

    def __init__(self, jax: Any, dtype: Any) -> None:
        super().__init__(jax.numpy, dtype)
        self._jax = jax

    def branch(self, flag: Array, if_set: Callable[[], T], if_clear: Callable[[], T]) -> T:
        return cond(self._jax, flag, if_set, if_clear)

    def together(self, results: list[Array]) -> list[Array]:
        # XLA drops a barrier before it merges collectives, but not a dependence on all results.
        # This one changes no value.
        xp = self.xp
        anchor = xp.stack([xp.isnan(result).any() for result in results]).any()
        return [xp.where(anchor & xp.isnan(result), xp.nan, result) for result in results]

    def some_element(self, values: Array) -> Array:
        return values.real.max().astype(values.dtype)  # Indexing could gather a sharded array.

    def flattened(self, norms: Array) -> Array:
        # Under explicit sharding, JAX cannot flatten several axes if one of them is sharded.
        jax = self._jax
        sharding = getattr(jax.typeof(norms), "sharding", None) if hasattr(jax, "typeof") else None
        if sharding is not None and any(sharding.spec) and max(norms.shape) < norms.size:
            whole = jax.sharding.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec())
            norms = jax.sharding.reshard(norms, whole)
        return super().flattened(norms)
