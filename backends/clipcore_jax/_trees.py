"""Pytrees as lists in which None keeps its place."""

from typing import Any

import jax
import jax.numpy as jnp

from clipcore._layout import Layout


def is_none(node: object) -> bool:
    return node is None


def _key_name(key: Any) -> str:
    for attribute in ("key", "name", "idx"):
        if hasattr(key, attribute):
            return str(getattr(key, attribute))
    return str(key)


def _name(path: tuple[Any, ...]) -> str:
    # A flax variable wraps its array in an attribute that is no part of the parameter's name.
    if len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return ".".join(map(_key_name, path))


def layout_of(tree: Any) -> Layout:
    leaves = jax.tree_util.tree_leaves_with_path(tree, is_leaf=is_none)
    positional = (jax.tree_util.SequenceKey, jax.tree_util.FlattenedIndexKey)
    return Layout(
        tuple(None if leaf is None else tuple(jnp.shape(leaf)) for _, leaf in leaves),
        tuple(_name(path) for path, _ in leaves),
        stable_names=any(not isinstance(key, positional) for path, _ in leaves for key in path),
    )


def as_gradient(leaf: Any) -> Any:
    """The leaf as an array, or None if it is missing or the float0 of an integer parameter."""
    if leaf is None or getattr(leaf, "dtype", None) == jax.dtypes.float0:
        return None
    array = jnp.asarray(leaf)
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        raise TypeError(f"a gradient must be a float or complex array, got {array.dtype}")
    return array
