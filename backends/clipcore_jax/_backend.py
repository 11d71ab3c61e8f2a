"""JAX's back end: `jax.numpy` is already the namespace that the core needs."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from clipcore._backend import Backend

T = TypeVar("T")


class JaxBackend(Backend):
    joins_units = False  # Joining would gather the units of each sharded tensor.

    def __init__(self, dtype: Any) -> None:
        super().__init__(jnp, dtype)

    def branch(self, flag: Any, if_set: Callable[[], T], if_clear: Callable[[], T]) -> T:
        if isinstance(flag, jax.core.Tracer):
            result: T = jax.lax.cond(flag, if_set, if_clear)
            return result
        # Outside jit, lax.cond would compile both branches anew at every step.
        return if_set() if flag else if_clear()

    def together(self, results: list[Any]) -> list[Any]:
        # XLA drops a barrier before it merges collectives, but not a dependence on all results.
        # This one changes no value.
        anchor = jnp.stack([jnp.isnan(result).any() for result in results]).any()
        return [jnp.where(anchor & jnp.isnan(result), jnp.nan, result) for result in results]

    def some_element(self, values: Any) -> Any:
        return jnp.max(values.real).astype(values.dtype)  # Indexing could gather a sharded array.

    def flattened(self, norms: Any) -> Any:
        # Under explicit sharding, JAX cannot flatten several axes if one of them is sharded.
        sharding = getattr(jax.typeof(norms), "sharding", None) if hasattr(jax, "typeof") else None
        if sharding is not None and any(sharding.spec) and max(norms.shape) < norms.size:
            norms = jax.sharding.reshard(norms, sharding.update(spec=jax.P()))
        return super().flattened(norms)
