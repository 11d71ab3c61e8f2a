"""Describes a pytree of gradients to the core: its names, its shapes and how it is sharded.

Arrays that are sharded under `jit` look whole, and need no help. The last part of this module is
for `shard_map` and `pmap`, where each device sees only its shard and the user names the axes.
"""

import math
import operator
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from clipcore._engine._layout import Layout
from clipcore._engine._optax_state import NNX_VALUE_KEY
from clipcore._ops import Ops
from clipcore._ops._ranks import Reduction, ShardedRanks, Sharding, Split
from clipcore_jax._internals import get_varying_axes


def is_none(node: object) -> bool:
    """Serve as `is_leaf`, so that a missing gradient keeps its place in the list of leaves."""
    return node is None


def is_float(leaf: Any) -> bool:
    """Return whether a leaf holds real or complex floating-point numbers."""
    return leaf is not None and bool(jnp.issubdtype(jnp.result_type(leaf), jnp.inexact))


def as_gradient(leaf: Any) -> jax.Array | None:
    """Return the leaf as an array, or None if it is missing or belongs to an integer parameter."""
    if leaf is None or getattr(leaf, "dtype", None) == jax.dtypes.float0:
        return None
    array = jnp.asarray(leaf)
    if not is_float(array):
        raise TypeError(f"a gradient must be a float or complex array, got {array.dtype}")
    return array


def path_to_names(path: tuple[object, ...]) -> tuple[str, ...]:
    # A Flax variable keeps its array in an attribute that is no part of the parameter's name.
    if len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey(NNX_VALUE_KEY):
        path = path[:-1]
    return tuple(map(_key_to_name, path))


def _key_to_name(key: object) -> str:
    for attribute in ("key", "name", "idx"):
        if hasattr(key, attribute):
            return str(getattr(key, attribute))
    return str(key)


def make_layout(tree: Any) -> Layout:
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_none)
    positional = (jax.tree_util.SequenceKey, jax.tree_util.FlattenedIndexKey)
    return Layout(
        tuple(None if leaf is None else tuple(jnp.shape(leaf)) for _, leaf in leaves),
        tuple(".".join(path_to_names(path)) for path, _ in leaves),
        stable_names=any(not isinstance(key, positional) for path, _ in leaves for key in path),
        output_axes=_find_equinox_output_axes(tree),
    )


def _find_equinox_output_axes(tree: Any) -> tuple[int | None, ...] | None:
    """Return each leaf's output axis where it is known, or None if the tree has no Equinox module.

    Equinox stores weights as (out, in), unlike Flax, so `agc` could not guess the axis.
    """
    equinox = sys.modules.get("equinox")  # A tree can hold a module only once that is imported.
    if equinox is None:
        return None

    def is_module(node: object) -> bool:
        return isinstance(node, equinox.Module)

    def list_nodes(parent: Any) -> list[Any]:
        return jax.tree.leaves(parent, is_leaf=lambda node: node is None or is_module(node))

    def walk(node: Any, axis: int | None) -> Iterator[int | None]:
        if not is_module(node):
            yield axis
            return
        for (key,), field in jax.tree.leaves_with_path(node, is_leaf=lambda n: n is not node):
            field_axis = _get_output_axis(equinox.nn, node, _key_to_name(key))
            for child in list_nodes(field):
                yield from walk(child, field_axis)

    top_nodes = list_nodes(tree)
    if not any(map(is_module, top_nodes)):
        return None
    return tuple(axis for node in top_nodes for axis in walk(node, None))


def _get_output_axis(nn: Any, module: Any, field: str) -> int | None:
    """Return a negative axis, because layers that are stacked for a scan have more axes first."""
    if field not in ("weight", "weight_ih", "weight_hh", "bias", "bias_n"):
        return None
    axis = -2 if field.startswith("weight") else -1
    if isinstance(module, (nn.Linear, nn.Embedding, nn.GRUCell, nn.LSTMCell)):
        return axis
    if isinstance(module, (nn.Conv, nn.ConvTranspose)):
        return axis - int(module.num_spatial_dims)
    if isinstance(module, (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.BatchNorm)):
        return -1
    return None


def make_sharding(grads: Sequence[jax.Array | None], axes: Sequence[Hashable]) -> Sharding:
    """Describe gradients inside `shard_map` or `pmap` that are sharded along these named axes."""
    # Where JAX tracks which arrays vary, one that does not is replicated, and must count once.
    tracked = {axis for axis in axes if axis in get_varying_axes(jax.lax.axis_index(axis))}

    def make_split(grad: jax.Array | None) -> Split:
        replicated = set() if grad is None else tracked - get_varying_axes(grad)
        return dict.fromkeys(axis for axis in axes if axis not in replicated)

    return Sharding([make_split(grad) for grad in grads], axes)


def make_sharded_layout(layout: Layout, sharding: Sharding) -> Layout:
    """Turn the layout of one device's shards into what is known of the whole tensors."""
    # An axis of length 1 in a shard may be longer in the whole tensor.
    shapes = tuple(
        tuple(max(length, 2) for length in shape) if shape and split else shape
        for shape, split in zip(layout.shapes, sharding.splits, strict=True)
    )
    shard_counts = [math.prod(jax.lax.psum(1, axis) for axis in split) for split in sharding.splits]
    return layout._replace(
        shapes=shapes,
        whole_counts=tuple(map(operator.mul, layout.counts(), shard_counts)),
        opaque_shards=sharding.cut_along_unknown_axis(),
        opaque_reason="from a shard, which does not say along which axis it was cut: clip outside "
        "shard_map, under jit, or use unit_axis=None",
    )


def make_sharded_ops(ops: Ops, sharding: Sharding) -> Ops:
    """Add the collectives over the named axes to `ops`."""

    def mark_equal(values: Any) -> Any:
        # The replicas are equal already. The mean shows that to JAX, whose types have lost track.
        axes = tuple(axis for axis in sharding.groups if axis in get_varying_axes(values))
        return jax.lax.psum(values / jax.lax.psum(1, axes), axes) if axes else values

    ranks = ShardedRanks(ops.arrays, sharding, _all_reduce, mark_equal=mark_equal)
    return Ops(ops.arrays, ops.kernels, ranks)


def _all_reduce(values: Any, axis: Hashable, reduction: Reduction) -> Any:
    if reduction == "sum":
        return jax.lax.psum(values, axis)
    # pmax has no derivative. It needs none, since the maximum only picks a scale.
    return jax.lax.pmax(jax.lax.stop_gradient(values), axis)
