"""JAX's back end: `jax.numpy` is already the namespace that the core needs."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from clipcore._backend import Backend

T = TypeVar("T")


class JaxBackend(Backend):
    def branch(self, flag: Any, if_set: Callable[[], T], if_clear: Callable[[], T]) -> T:
        if isinstance(flag, jax.core.Tracer):
            result: T = jax.lax.cond(flag, if_set, if_clear)
            return result
        # Outside jit, lax.cond would compile both branches anew at every step.
        return if_set() if flag else if_clear()

    def __init__(self, dtype: Any) -> None:
        super().__init__(jnp, dtype)
