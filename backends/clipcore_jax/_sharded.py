"""Gradients that are sharded along named axes, inside `shard_map` or `pmap`."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from clipcore._backend import Units
from clipcore._sharded import ShardedBackend, Sharding, Split
from clipcore._xla import XlaBackend


def varying_axes(array: Any) -> frozenset[Hashable]:
    """The mesh axes along which JAX knows an array to differ. Empty where it keeps no track."""
    aval = jax.typeof(array) if hasattr(jax, "typeof") else None
    if hasattr(aval, "manual_axis_type"):
        return frozenset(getattr(aval, "manual_axis_type").varying)  # noqa: B009
    return frozenset(getattr(aval, "vma", ()))


def sharding_of(grads: Sequence[Any], axes: Sequence[Hashable]) -> Sharding:
    # Where JAX tracks which arrays vary, one that does not is a copy, and counts once.
    tracked = {axis for axis in axes if axis in varying_axes(jax.lax.axis_index(axis))}

    def split(grad: Any) -> Split:
        copied = set() if grad is None else tracked - varying_axes(grad)
        return dict.fromkeys(axis for axis in axes if axis not in copied)

    return Sharding([split(grad) for grad in grads], axes)


class NamedAxesBackend(ShardedBackend):
    def __init__(self, dtype: Any, sharding: Sharding) -> None:
        super().__init__(XlaBackend(jax, dtype), sharding, squares_fit=False)

    def flags(self, mask: tuple[bool, ...]) -> jax.Array:
        return jnp.array(mask)

    def all_reduce(self, values: jax.Array, group: Any, op: Literal["sum", "max"]) -> Any:
        if op == "sum":
            return jax.lax.psum(values, group)
        # pmax has no derivative. Here it only picks a scale.
        return jax.lax.pmax(jax.lax.stop_gradient(values), group)

    def units(
        self, grads: Sequence[Any], params: Sequence[Any], reduced: Sequence[Any], active: Any
    ) -> Units:
        # Sharded tensors are whole units here, so every device has the same norms.
        found = super().units(grads, params, reduced, active)
        return Units(self._agreed(found.grad_norms), self._agreed(found.weight_norms), found.active)

    def _agreed(self, values: jax.Array) -> Any:
        # Copies are equal already. The mean shows that to JAX, whose types have lost track of it.
        axes = tuple(axis for axis in self._sharding.groups if axis in varying_axes(values))
        return jax.lax.psum(values / jax.lax.psum(1, axes), axes) if axes else values
