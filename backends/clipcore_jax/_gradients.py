"""Pytrees of gradients as the core takes them: lists, a layout, and how they are sharded."""

import math
import operator
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from clipcore._engine._layout import Layout
from clipcore._ops import Ops
from clipcore._ops._ranks import Reduction, ShardedRanks, Sharding, Split
from clipcore._ops._xla import xla_ops
from clipcore._types import DType
from clipcore_jax._internals import varying_axes


def is_none(node: object) -> bool:
    return node is None


def _key_name(key: object) -> str:
    for attribute in ("key", "name", "idx"):
        if hasattr(key, attribute):
            return str(getattr(key, attribute))
    return str(key)


def path_names(path: tuple[object, ...]) -> tuple[str, ...]:
    # A flax variable wraps its array in an attribute that is no part of the parameter's name.
    if len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return tuple(map(_key_name, path))


def layout_of(tree: Any) -> Layout:
    leaves = jax.tree_util.tree_leaves_with_path(tree, is_leaf=is_none)
    positional = (jax.tree_util.SequenceKey, jax.tree_util.FlattenedIndexKey)
    return Layout(
        tuple(None if leaf is None else tuple(jnp.shape(leaf)) for _, leaf in leaves),
        tuple(".".join(path_names(path)) for path, _ in leaves),
        stable_names=any(not isinstance(key, positional) for path, _ in leaves for key in path),
        output_axes=_equinox_output_axes(tree),
    )


def _equinox_output_axes(tree: Any) -> tuple[int | None, ...] | None:
    """Each leaf's output axis, where that is known. None, if the tree has no Equinox module."""
    equinox = sys.modules.get("equinox")  # A tree can hold a module only once that is imported.
    if equinox is None:
        return None

    def is_module(node: object) -> bool:
        return isinstance(node, equinox.Module)

    def nodes(parent: Any) -> list[Any]:
        return jax.tree.leaves(parent, is_leaf=lambda node: node is None or is_module(node))

    def axes(node: Any) -> Iterator[int | None]:
        if not is_module(node):
            yield None
            return
        fields = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        for (key,), field in fields:
            own = _layers_output_axis(equinox.nn, node, _key_name(key))
            for child in nodes(field):
                yield from axes(child) if is_module(child) else [own]

    top = nodes(tree)
    return tuple(axis for node in top for axis in axes(node)) if any(map(is_module, top)) else None


def _layers_output_axis(nn: Any, module: Any, field: str) -> int | None:
    """It counts from the end, because layers that are stacked for a scan have more axes first."""
    if field not in ("weight", "weight_ih", "weight_hh", "bias", "bias_n"):
        return None
    is_weight = field.startswith("weight")
    if isinstance(module, (nn.Linear, nn.Embedding, nn.GRUCell, nn.LSTMCell)):
        return -2 if is_weight else -1
    if isinstance(module, (nn.Conv, nn.ConvTranspose)):
        return (-2 if is_weight else -1) - int(module.num_spatial_dims)
    if isinstance(module, (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.BatchNorm)):
        return -1
    return None


def is_float(leaf: Any) -> bool:
    return leaf is not None and bool(jnp.issubdtype(jnp.result_type(leaf), jnp.inexact))


def as_gradient(leaf: Any) -> jax.Array | None:
    """The leaf as an array, or None if it is missing or the float0 of an integer parameter."""
    if leaf is None or getattr(leaf, "dtype", None) == jax.dtypes.float0:
        return None
    array = jnp.asarray(leaf)
    if not is_float(array):
        raise TypeError(f"a gradient must be a float or complex array, got {array.dtype}")
    return array


def sharding_of(grads: Sequence[jax.Array | None], axes: Sequence[Hashable]) -> Sharding:
    """For gradients inside `shard_map` or `pmap`, which are cut along these named axes."""
    # Where JAX tracks which arrays vary, one that does not is a copy, and counts once.
    tracked = {axis for axis in axes if axis in varying_axes(jax.lax.axis_index(axis))}

    def split(grad: jax.Array | None) -> Split:
        copied = set() if grad is None else tracked - varying_axes(grad)
        return dict.fromkeys(axis for axis in axes if axis not in copied)

    return Sharding([split(grad) for grad in grads], axes)


def layout_of_shards(layout: Layout, sharding: Sharding) -> Layout:
    # An axis of length 1 in a shard may be longer in the whole tensor.
    pairs = zip(layout.shapes, sharding.splits, strict=True)
    shapes = (shape and tuple(max(n, 2) for n in shape) if cut else shape for shape, cut in pairs)
    shards = [math.prod(jax.lax.psum(1, axis) for axis in split) for split in sharding.splits]
    return layout._replace(
        shapes=tuple(shapes),
        whole_counts=tuple(map(operator.mul, layout.counts(), shards)),
        opaque_shards=sharding.cut_along_unknown_axis(),
        opaque_reason="from a shard, which does not say along which axis it was cut: clip outside "
        "shard_map, under jit, or use unit_axis=None",
    )


def ops_for(dtype: DType, sharding: Sharding | None) -> Ops:
    ops = xla_ops(jax, dtype)
    if sharding is None:
        return ops

    def mark_equal(values: Any) -> Any:
        # Copies are equal already. The mean shows that to JAX, whose types have lost track of it.
        axes = tuple(axis for axis in sharding.groups if axis in varying_axes(values))
        return jax.lax.psum(values / jax.lax.psum(1, axes), axes) if axes else values

    ranks = ShardedRanks(ops.arrays, sharding, _all_reduce, mark_equal=mark_equal)
    return Ops(ops.arrays, ops.kernels, ranks)


def _all_reduce(values: Any, axis: Hashable, reduction: Reduction) -> Any:
    if reduction == "sum":
        return jax.lax.psum(values, axis)
    # pmax has no derivative. Here it only picks a scale.
    return jax.lax.pmax(jax.lax.stop_gradient(values), axis)
