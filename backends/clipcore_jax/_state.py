"""The optax state, and reading and writing it from outside."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from clipcore import _saved
from clipcore import _state as core
from clipcore._errors import StateError
from clipcore._layout import Layout
from clipcore._rule import Rule
from clipcore._stateful import checked_rule
from clipcore_jax._trees import layout_of

_PAST_RANK, _UNKNOWN = -1, -2


class ClipcoreState(NamedTuple):
    """Its structure is part of the saved format: orbax and flax checkpoints depend on it.

    Names are chosen not to collide with those that `optax.tree_utils.tree_get` is asked for.
    """

    clip_counts: jax.Array
    clip_readings: jax.Array
    clip_history: dict[str, jax.Array]
    clip_shapes: jax.Array | None
    """With a history for each tensor, a row for each: its shape, padded with -1."""


def _prefix(rule: Rule) -> str:
    """Keys name the criterion and scope, so that a checkpoint of another does not restore."""
    return f"{type(rule._criterion).__name__}_{rule._scope}_"


def packed(rule: Rule, state: core.State, shapes: Any) -> ClipcoreState:
    history = {_prefix(rule) + key: array for key, array in state.history.items()}
    return ClipcoreState(state.counts, state.readings, history, shapes)


def unpacked(rule: Rule, state: ClipcoreState) -> core.State:
    """The core's view of `state`, which must be what `rule` makes."""
    if not isinstance(state, ClipcoreState):
        raise StateError(f"expected the state from this transformation's init, got {state!r}")
    groups = 1 if state.clip_shapes is None else len(state.clip_shapes)
    own = packed(rule, core.initial_state(rule, 1), None)
    found = {key: array.shape for key, array in state.clip_history.items()}
    expected = {key: (groups, *array.shape[1:]) for key, array in own.clip_history.items()}
    found["readings"], expected["readings"] = state.clip_readings.shape, own.clip_readings.shape
    if found != expected:
        raise StateError(
            f"the state was not made by {rule!r}: it has the arrays {found}, not {expected}. "
            "state_dict and load_state_dict carry a history over to other settings"
        )
    history = {key.removeprefix(_prefix(rule)): a for key, a in state.clip_history.items()}
    return core.State(state.clip_counts, state.clip_readings, history)


def initial(rule: Rule, layout: Layout) -> ClipcoreState:
    # orbax refuses arrays of size 0, so an empty tree gets one idle group.
    shapes = layout.shapes or (None,)
    state = core.cast_state(core.initial_state(rule, len(shapes)), jnp.result_type(float))
    table = None
    if rule._per_tensor:
        rows = [(_UNKNOWN,) if shape is None else shape for shape in shapes]
        width = max(1, *map(len, rows))
        table = jnp.array([[*row, *[_PAST_RANK] * (width - len(row))] for row in rows], jnp.int32)
    return packed(rule, state.map(jnp.array), table)


def _is_ours(node: object) -> bool:
    return isinstance(node, ClipcoreState)


def _find(opt_state: Any) -> ClipcoreState:
    nodes = jax.tree_util.tree_leaves_with_path(opt_state, is_leaf=_is_ours)
    found = {jax.tree_util.keystr(path): node for path, node in nodes if _is_ours(node)}
    if not found:
        raise ValueError("this optimizer state holds no clipcore transformation")
    if len(found) > 1:
        parts = " or ".join(f"opt_state{path}" for path in found)
        raise ValueError(f"this state holds {len(found)} clippers: pass the part meant, {parts}")
    (state,) = found.values()
    # flax NNX keeps each array inside a variable.
    arrays = jax.tree.leaves(state)
    plain = jax.tree.structure(state, is_leaf=lambda node: hasattr(node, "shape"))
    unwrapped: ClipcoreState = jax.tree.unflatten(plain, arrays)
    return unwrapped


def _layout(state: ClipcoreState, params: Any) -> Layout:
    if state.clip_shapes is None:
        return Layout(())
    rows = np.asarray(state.clip_shapes).tolist()
    shapes = tuple(None if _UNKNOWN in row else tuple(n for n in row if n >= 0) for row in rows)
    if params is None:
        return Layout(shapes)
    layout = layout_of(params)
    if layout.shapes != shapes:
        raise StateError(
            f"params ({len(layout.shapes)} tensors) are not those that this state was made for "
            f"({len(shapes)}): under masked or multi_transform, pass only the clipper's own part"
        )
    return layout


def rule_of(source: Any) -> Rule:
    """A rule, or the one behind a transformation from this package."""
    owner = getattr(getattr(source, "update", None), "__self__", None)
    return checked_rule(getattr(owner, "rule", source))


def metrics(opt_state: Any) -> dict[str, jax.Array]:
    """The last step's `norm`, `clipped_norm` and `limit`, and the counts. Works under `jit`."""
    state = _find(opt_state)
    return core.metrics(jnp, state.clip_counts, state.clip_readings)


def state_dict(rule: Any, opt_state: Any, params: Any = None) -> dict[str, Any]:
    """The clipper's state as plain JSON data that every adapter can load.

    Args:
        rule: The rule, or the transformation built from it.
        opt_state: An optax state with one clipper somewhere in it.
        params: Gives per-tensor histories their names. Without, they match by position.
    """
    rule, state = rule_of(rule), _find(opt_state)
    snapshot = _saved.Snapshot(core.cast_state(unpacked(rule, state)), _layout(state, params))
    return _saved.dump(rule, snapshot)


def load_state_dict(rule: Any, opt_state: Any, saved: Mapping[str, Any], params: Any = None) -> Any:
    """A copy of `opt_state` whose clipper continues from `saved`. Arguments as in `state_dict`."""
    rule, old = rule_of(rule), _find(opt_state)
    unpacked(rule, old)
    state = _saved.aligned(rule, _saved.parse(rule, saved), _layout(old, params))
    shapes = None if old.clip_shapes is None else np.array(old.clip_shapes)
    new = packed(rule, core.cast_state(state, old.clip_readings.dtype), shapes)
    arrays = jax.tree.leaves(jax.tree.map(_placed_like, new, old))

    def swap(node: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(node), arrays) if _is_ours(node) else node

    return jax.tree.map(swap, opt_state, is_leaf=_is_ours)


def _placed_like(array: Any, old: Any) -> jax.Array:
    placed: jax.Array = jnp.array(array)
    return jax.device_put(placed, old.sharding) if getattr(old, "committed", False) else placed
