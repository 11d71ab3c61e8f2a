"""Finding an optimizer's moments in an optax state."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from clipcore_jax._internals import outside_any_mesh

MOMENT_FIELDS = {"mu", "nu", "trace", "sum_of_squares", "e_g", "e_x", "v", "v_row", "v_col"}
"""Others may rightly hold inf or NaN: a schedule's best loss, or gradients being summed."""


def nonfinite_moments(opt_state: optax.OptState) -> dict[str, Any]:
    """Their dtypes, by their paths. It waits for the device."""
    flags = [
        (jax.tree_util.keystr(path), part.dtype, _is_finite(part))
        for path, leaf in jax.tree_util.tree_leaves_with_path(opt_state)
        if any(getattr(key, "name", None) in MOMENT_FIELDS for key in path)
        for part in _own_parts(leaf)
        if jnp.issubdtype(part.dtype, jnp.floating)
    ]
    return {f"opt_state{path}": dtype for path, dtype, is_finite in flags if not is_finite}


def _is_finite(part: Any) -> Any:
    xp: Any = np if isinstance(part, np.ndarray) else jnp
    with outside_any_mesh():
        return xp.isfinite(part).all()


def _own_parts(leaf: Any) -> Iterator[Any]:
    """Shard by shard, since a collective would hang where only one process reads the state."""
    if isinstance(leaf, np.ndarray):
        yield leaf
    elif isinstance(leaf, jax.Array) and not leaf.is_deleted():
        yield from (shard.data for shard in leaf.addressable_shards if shard.replica_id == 0)
