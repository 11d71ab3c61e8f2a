"""The clipper's optax state, and the public functions that read and write it from outside a step.

A step converts the optax state to the core's `State` with `unpack_state`, and back with
`pack_state`. The core's `_optax_state` describes the layout, and decodes it.

A pure step cannot warn. So the public functions here also check whether the run has stalled.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _clipcore_xla import XP
from clipcore import Rule, StateError
from clipcore._engine._layout import Layout
from clipcore._engine._optax_state import (
    OptaxArrays,
    decode_shapes,
    decode_state,
    encode_part_name,
    encode_shapes,
    is_state_as_dict,
)
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import MetricNames, State, cast_state
from clipcore._engine._state import state_metrics as read_metrics
from clipcore._report._run_warnings import OptaxRun, OptaxRuns
from clipcore._rules._rule import check_rule, resolve_rule
from clipcore_jax._internals import leave_mesh
from clipcore_jax._stacks import LeafSlicer

MOMENT_FIELDS = {"mu", "nu", "trace", "sum_of_squares", "e_g", "e_x", "v", "v_row", "v_col"}
"""The fields in which optax keeps moments.

Other fields may rightly hold inf or NaN, such as a schedule's best loss or a sum of gradients.
"""
_PARAMS_ADVICE = (
    "pass the tree that the clipper's init got, which must be laid out like the gradients. With "
    "lookahead that is params.fast, and wrap goes inside it; in nnx it is the trained state alone; "
    "under masked or multi_transform, pass only the clipper's own part. With stacked, pass the "
    "transformation in place of its rule"
)
_RUNS: defaultdict[Hashable, OptaxRuns] = defaultdict(OptaxRuns)
"""The runs that the checks for a stall have read, keyed by the structure of their state.

The state itself has no place for the checks' windows, or for the warnings already given.
"""


class ClipcoreState(NamedTuple):
    """The state of a rule without parts. Orbax and Flax checkpoints depend on its structure.

    The fields have a prefix, so that they do not collide with the names that users ask
    `optax.tree_utils.tree_get` for.

    Attributes:
        clip_counts: The rule's counters.
        clip_readings: The rule's gauges, with negative codes for NaN and inf.
        clip_history: What the rule remembers of earlier steps.
        clip_shapes: If each tensor has a history, a table of the tensors' shapes.
    """

    clip_counts: jax.Array
    clip_readings: jax.Array
    clip_history: dict[str, jax.Array]
    clip_shapes: jax.Array | None


class NestedState(NamedTuple):
    """The state of a rule with parts. Checkpoints depend on its structure too."""

    clip_own: ClipcoreState
    clip_parts: dict[str, "ClipState"]


ClipState: TypeAlias = ClipcoreState | NestedState


def init_state(resolved: ResolvedRule) -> ClipState:
    state = cast_state(resolved.init(), jnp.result_type(float)).map(jnp.array)
    packed = pack_state(resolved, state, None)
    _get_similar_runs(decode_state(packed)).expect_new_run()
    return packed


def pack_state(resolved: ResolvedRule, state: State, old: OptaxArrays | None) -> ClipState:
    """Return the optax form of a state. It shares the tables of shapes in `old`, if given."""
    if old is not None:
        table = old.shape_table
    elif state.tensors is not None:
        table = jnp.array(encode_shapes(state.tensors.shapes), jnp.int32)
    else:
        table = None
    arrays: Any = state
    history = {_history_prefix(resolved) + key: array for key, array in arrays.history.items()}
    packed = ClipcoreState(arrays.counts, arrays.gauges, history, table)
    parts = {
        encode_part_name(name): pack_state(part, state.parts[name], old and old.parts[name])
        for name, part in resolved.parts.items()
    }
    return NestedState(packed, parts) if parts else packed


def decode_step_state(state: object) -> OptaxArrays:
    """Decode the state that was passed to a transformation's `update`."""
    if not _is_clip_state(state):
        raise StateError(f"expected the state from this transformation's init, got {state!r}")
    return decode_state(state)


def unpack_state(rule: Rule, resolved: ResolvedRule, arrays: OptaxArrays) -> State:
    """Return the core's form of a state, and raise `StateError` if `rule` has not made it."""
    rows = 1 if arrays.shape_table is None else len(arrays.shape_table)
    prefix = _history_prefix(resolved)
    names = resolved.metric_names
    actual = {key: array.shape for key, array in arrays.history.items()}
    actual.update(counts=arrays.counters.shape, gauges=arrays.gauges.shape)
    expected = {prefix + key: (rows, *shape) for key, shape in resolved.row_shapes().items()}
    expected.update(counts=(len(names.counts),), gauges=(len(names.gauges),))
    if actual != expected or set(arrays.parts) != set(resolved.parts):
        raise StateError(
            f"the state was not made by {rule!r}: it has the arrays {actual} and the parts "
            f"{list(arrays.parts)}, not {expected} and {list(resolved.parts)}. state_dict and "
            "load_state_dict carry a history over to other settings"
        )
    if resolved.tensors is not None and len(resolved.tensors.shapes) not in (0, rows):
        raise StateError(
            f"the per-tensor state is for {rows} tensors, not {len(resolved.tensors.shapes)}: "
            + _PARAMS_ADVICE
        )
    parts = {n: unpack_state(rule, part, arrays.parts[n]) for n, part in resolved.parts.items()}
    return arrays.to_state(prefix, parts)


def _history_prefix(resolved: ResolvedRule) -> str:
    """Name the criterion and the scope, so that a checkpoint of another rule does not restore."""
    return f"{type(resolved.memory).__name__}_{resolved.scope}_"


def _is_clip_state(node: object) -> bool:
    return isinstance(node, (ClipcoreState, NestedState))


def metrics(opt_state: optax.OptState) -> dict[str, jax.Array]:
    """Return the last step's `norm`, `clipped_norm` and `limit`, and the counts of steps.

    It also works under `jit`.
    """
    arrays = _find_clipper(opt_state)
    names = arrays.infer_metric_names()
    if _is_ready(arrays.counters):
        _check_progress(arrays, names)
    return read_metrics(XP, names, arrays.without_history())


def state_dict(
    rule: Rule | optax.GradientTransformation,
    opt_state: optax.OptState,
    params: optax.Params | None = None,
) -> dict[str, Any]:
    """Return the clipper's state as plain JSON data that every adapter can load.

    Args:
        rule: The rule, or the transformation built from it.
        opt_state: An optax state with one clipper somewhere in it, or a checkpoint of one that
            Orbax has restored without a target.
        params: The model's own tree, which gives per-tensor histories their names. Without it,
            they match by position.
    """
    resolved, state = _read_and_check(rule, opt_state, params, is_checkpoint=True)
    return resolved.dump(state)


def events(
    rule: Rule | optax.GradientTransformation,
    opt_state: optax.OptState,
    params: optax.Params | None = None,
) -> list[dict[str, Any]]:
    """Return the events of the rule's `monitor`, oldest first.

    The arguments are those of `state_dict`. Without `params`, the tensors are numbered.
    """
    resolved, state = _read_and_check(rule, opt_state, params, is_checkpoint=False)
    return resolved.recording(state).events()


def load_state_dict(
    rule: Rule | optax.GradientTransformation,
    opt_state: optax.OptState,
    saved: Mapping[str, Any],
    params: optax.Params | None = None,
) -> optax.OptState:
    """Return a copy of `opt_state` whose clipper continues from `saved`.

    The other arguments are those of `state_dict`.
    """
    old = _find_clipper(opt_state)
    if not any(map(_is_clip_state, jax.tree.leaves(opt_state, is_leaf=_is_clip_state))):
        raise ValueError(
            "this optimizer state was restored without a target, and no optimizer can continue "
            "from it: load into the state from init"
        )
    resolved, current = _resolve_and_unpack(rule, old, params)
    state = cast_state(resolved.fit(resolved.load(saved), like=current), current.gauges.dtype)
    new_leaves = jax.tree.leaves(pack_state(resolved, state, old))

    def replace_clipper(node: object) -> object:
        if not _is_clip_state(node):
            return node
        old_leaves, structure = jax.tree.flatten(node)
        return jax.tree.unflatten(structure, map(_copy_like, new_leaves, old_leaves))

    return jax.tree.map(replace_clipper, opt_state, is_leaf=_is_clip_state)


def _copy_like(array: jax.Array, old: jax.Array) -> jax.Array:
    """Copy an array to the devices of `old`. It is a copy, since both states may be donated."""
    copy: jax.Array = jnp.array(np.array(array))
    return jax.device_put(copy, old.sharding) if getattr(old, "committed", False) else copy


def _find_clipper(opt_state: optax.OptState) -> OptaxArrays:
    def is_clipper(node: object) -> bool:
        return _is_clip_state(node) or is_state_as_dict(node)

    nodes = jax.tree.leaves_with_path(opt_state, is_leaf=is_clipper)
    clippers = {jax.tree_util.keystr(path): node for path, node in nodes if is_clipper(node)}
    if not clippers:
        raise ValueError(
            "this optimizer state holds no clipcore transformation"
            ": pass the state from the init of wrap, transform or guard.optimizer"
        )
    if len(clippers) > 1:
        paths = " or ".join(f"opt_state{path}" for path in clippers)
        raise ValueError(f"this state holds {len(clippers)} clippers: pass the part meant, {paths}")
    arrays = decode_state(*clippers.values())
    # Flax NNX keeps each array inside a variable, which has a shape too. This takes them out.
    structure = jax.tree.structure(arrays, is_leaf=lambda node: hasattr(node, "shape"))
    unwrapped: OptaxArrays = jax.tree.unflatten(structure, jax.tree.leaves(arrays))
    return unwrapped


def _resolve_and_unpack(
    rule_or_transformation: object, arrays: OptaxArrays, params: optax.Params
) -> tuple[ResolvedRule, State]:
    # The `update` of this package's transformations is a method of an object with the settings.
    owner = getattr(getattr(rule_or_transformation, "update", None), "__self__", None)
    rule = check_rule(getattr(owner, "rule", rule_or_transformation))
    resolved = resolve_rule(rule)
    if params is not None and resolved.has_tensor_histories:
        stacked = getattr(getattr(owner, "clipping", owner), "stacked", ())
        resolved = resolve_rule(rule, LeafSlicer(params, stacked).make_layout())
    return resolved, _add_layouts(resolved, unpack_state(rule, resolved, arrays), arrays)


def _add_layouts(resolved: ResolvedRule, state: State, arrays: OptaxArrays) -> State:
    """Fill in `State.tensors` from the tables of shapes, with names if `resolved` has those."""
    parts = {
        name: _add_layouts(part, state.parts[name], arrays.parts[name])
        for name, part in resolved.parts.items()
    }
    if arrays.shape_table is None or resolved.tensors is None:
        return state._replace(parts=parts)
    shapes = decode_shapes(arrays.shape_table)
    if resolved.tensors.shapes not in ((), shapes):
        raise StateError(
            f"params have other shapes than those that this state was made for: {_PARAMS_ADVICE}"
        )
    layout = resolved.tensors if resolved.tensors.shapes else Layout(shapes)
    return state._replace(parts=parts, tensors=layout)


def _read_and_check(
    rule: object, opt_state: optax.OptState, params: Any, *, is_checkpoint: bool
) -> tuple[ResolvedRule, State]:
    """Copy the clipper's state to the host, and warn if the run has stalled."""
    arrays = _find_clipper(opt_state)
    resolved, device_state = _resolve_and_unpack(rule, arrays, params)
    state = cast_state(device_state)
    run = _check_progress(arrays, resolved.metric_names)
    for tensors, shares in resolved.shares_far_over(state):
        run.check_bound(tensors, np.asarray(shares).tolist())
    if run.claim_moment_check() or is_checkpoint:
        dtypes = _find_nonfinite_moments(opt_state)
        run.check_moments(list(dtypes), is_float16=jnp.float16 in dtypes.values())
    return resolved, state


def _get_similar_runs(arrays: OptaxArrays) -> OptaxRuns:
    return _RUNS[jax.tree.structure(arrays), arrays.counters.shape]


def _check_progress(arrays: OptaxArrays, names: MetricNames) -> OptaxRun:
    """Return the run that this state belongs to, and warn if it is losing its steps."""
    counters = dict(zip(names.counts, arrays.counters.tolist(), strict=True))
    return _get_similar_runs(arrays).read(counters)


def _is_ready(counters: Any) -> bool:
    """Return False under `jit` or `vmap`, and while the step that computes them is running."""
    if isinstance(counters, jax.core.Tracer) or counters.ndim != 1:
        return False
    if isinstance(counters, np.ndarray):
        return True
    return bool(counters.is_fully_replicated and counters.is_ready())


def _find_nonfinite_moments(opt_state: optax.OptState) -> dict[str, Any]:
    """Return the dtypes of the moments that hold NaN or inf, by path. This waits for the device."""
    flags = [
        (jax.tree_util.keystr(path), shard.dtype, _is_finite(shard))
        for path, leaf in jax.tree.leaves_with_path(opt_state)
        if any(getattr(key, "name", None) in MOMENT_FIELDS for key in path)
        for shard in _list_local_shards(leaf)
        if jnp.issubdtype(shard.dtype, jnp.floating)
    ]
    return {f"opt_state{path}": dtype for path, dtype, is_finite in flags if not is_finite}


def _is_finite(shard: Any) -> Any:
    xp = np if isinstance(shard, np.ndarray) else XP
    with leave_mesh():
        return xp.isfinite(shard).all()


def _list_local_shards(leaf: Any) -> Iterator[Any]:
    """Yield single shards, since a collective would hang if only one process reads the state."""
    if isinstance(leaf, np.ndarray):
        yield leaf
    elif isinstance(leaf, jax.Array) and not leaf.is_deleted():
        yield from (shard.data for shard in leaf.addressable_shards if shard.replica_id == 0)
