"""The optax state, and reading and writing it from outside."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote, unquote

import jax
import jax.numpy as jnp
import numpy as np
import optax

from clipcore import Rule, StateError
from clipcore._engine._layout import UNKNOWN, Layout
from clipcore._engine._metrics import MetricNames
from clipcore._engine._metrics import metrics as read_metrics
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import State, cast_state
from clipcore._report._optax_runs import Run, Runs
from clipcore._rules._rule import checked_rule, resolve
from clipcore_jax._moments import nonfinite_moments
from clipcore_jax._stacks import Leaves

_PAST_RANK = -1
_MISSING = -2
_WHICH_PARAMS = (
    "pass the tree that the clipper's init got, which must be laid out like the gradients. With "
    "lookahead that is params.fast, and wrap goes inside it; in nnx it is the trained state alone; "
    "under masked or multi_transform, pass only the clipper's own part. With stacked, pass the "
    "transformation in place of its rule"
)
_OWN_METRICS: dict[tuple[int, int], tuple[tuple[str, ...], tuple[str, ...]]] = {
    (4, 2): ((), ()),
    (4, 3): ((), ("limit",)),
    (5, 3): (("bounded_steps",), ("update_ratio",)),
    (5, 4): (("bounded_steps",), ("limit", "update_ratio")),
}
"""By how many counts and readings a state has, those that its rule has declared."""
_RUNS: defaultdict[Hashable, Runs] = defaultdict(Runs)
"""By the form of their state, which itself has no room for a window or for what was said."""


class ClipcoreState(NamedTuple):
    """Its structure is part of the saved format: orbax and flax checkpoints depend on it.

    Names are chosen not to collide with those that `optax.tree_utils.tree_get` is asked for.
    """

    clip_counts: jax.Array
    clip_readings: jax.Array
    clip_history: dict[str, jax.Array]
    clip_shapes: jax.Array | None
    """With a history for each tensor, a row for each: its shape, padded with -1."""


class NestedState(NamedTuple):
    """The state of a rule with parts. Its structure is part of the saved format too."""

    clip_own: ClipcoreState
    clip_parts: dict[str, "ClipState"]


ClipState: TypeAlias = ClipcoreState | NestedState


def _history_prefix(bound: ResolvedRule) -> str:
    """Keys name the criterion and scope, so that a checkpoint of another does not restore."""
    return f"{type(bound.memory).__name__}_{bound.scope}_"


def _part_key(name: str) -> str:
    """Checkpoints make paths of keys, and read one that is all digits as an index."""
    return "part_" + quote(name, safe="").replace(".", "%2E")


def _split(state: ClipState) -> tuple[ClipcoreState, dict[str, ClipState]]:
    """A rule's own state, and its parts' by their names."""
    if isinstance(state, ClipcoreState):
        return state, {}
    parts = state.clip_parts.items()
    return state.clip_own, {unquote(key.removeprefix("part_")): part for key, part in parts}


def repacked(bound: ResolvedRule, state: State, old: ClipState | None) -> ClipState:
    """The optax form of `state`, with the table of shapes that `old` has."""
    old_own, old_parts = (None, {}) if old is None else _split(old)
    arrays: Any = state
    own = ClipcoreState(
        arrays.counts,
        arrays.readings,
        {_history_prefix(bound) + key: array for key, array in arrays.history.items()},
        _table_of(state.tensors) if old_own is None else old_own.clip_shapes,
    )
    parts = {
        _part_key(name): repacked(part, state.parts[name], old_parts.get(name))
        for name, part in bound.parts.items()
    }
    return NestedState(own, parts) if parts else own


def initial(bound: ResolvedRule) -> ClipState:
    packed = repacked(bound, cast_state(bound.init(), jnp.result_type(float)).map(jnp.array), None)
    _runs_like(packed).expect_new_run()
    return packed


def steps_in(packed: ClipState) -> jax.Array:
    return _split(packed)[0].clip_counts[MetricNames().counts.index("steps")]


def _runs_like(packed: ClipState) -> Runs:
    return _RUNS[jax.tree.structure(packed), _split(packed)[0].clip_counts.shape]


def _run_of(packed: ClipState, names: MetricNames) -> Run:
    """It warns if the run is losing its steps."""
    counts = _split(packed)[0].clip_counts.tolist()
    return _runs_like(packed).read(dict(zip(names.counts, counts, strict=True)))


def unpacked(rule: Rule, bound: ResolvedRule, state: ClipState) -> State:
    """The core's view of `state`, which must be what `rule` makes."""
    if not _is_ours(state):
        raise StateError(f"expected the state from this transformation's init, got {state!r}")
    own, parts = _split(state)
    groups = 1 if own.clip_shapes is None else len(own.clip_shapes)
    prefix = _history_prefix(bound)
    found = {key: array.shape for key, array in own.clip_history.items()}
    expected = {prefix + key: (groups, *shape) for key, shape in bound.row_shapes().items()}
    names = bound.metric_names
    found.update(counts=own.clip_counts.shape, readings=own.clip_readings.shape)
    expected.update(counts=(len(names.counts),), readings=(len(names.readings),))
    if found != expected or set(parts) != set(bound.parts):
        raise StateError(
            f"the state was not made by {rule!r}: it has the arrays {found} and the parts "
            f"{list(parts)}, not {expected} and {list(bound.parts)}. state_dict and "
            "load_state_dict carry a history over to other settings"
        )
    if bound.tensors is not None and len(bound.tensors.shapes) not in (0, groups):
        raise StateError(
            f"the per-tensor state is for {groups} tensors, not {len(bound.tensors.shapes)}: "
            + _WHICH_PARAMS
        )
    return State(
        own.clip_counts,
        own.clip_readings,
        {key.removeprefix(prefix): array for key, array in own.clip_history.items()},
        {name: unpacked(rule, part, parts[name]) for name, part in bound.parts.items()},
    )


def _table_of(tensors: Layout | None) -> jax.Array | None:
    if tensors is None:
        return None
    rows = [(_MISSING,) if shape is None else shape for shape in tensors.shapes]
    width = max(1, *map(len, rows))
    return jnp.array([[*row, *[_PAST_RANK] * (width - len(row))] for row in rows], jnp.int32)


def _with_tensors(bound: ResolvedRule, state: State, packed: ClipState) -> State:
    """`state` with the tensors of its table, which have names if `bound` has seen the params."""
    own, parts = _split(packed)
    named = {n: _with_tensors(part, state.parts[n], parts[n]) for n, part in bound.parts.items()}
    if own.clip_shapes is None or bound.tensors is None:
        return state._replace(parts=named)
    rows = np.asarray(own.clip_shapes).tolist()
    shapes = tuple(None if _MISSING in row else tuple(n for n in row if n >= 0) for row in rows)
    if bound.tensors.shapes not in ((), shapes):
        raise StateError(
            f"params have other shapes than those that this state was made for: {_WHICH_PARAMS}"
        )
    tensors = bound.tensors if bound.tensors.shapes else Layout(shapes)
    return state._replace(parts=named, tensors=tensors)


def _is_ours(node: object) -> bool:
    return isinstance(node, (ClipcoreState, NestedState))


def _is_ours_as_dict(node: object) -> bool:
    """A checkpoint that is restored without a target has a dict for each named tuple."""
    return isinstance(node, Mapping) and ("clip_counts" in node or "clip_own" in node)


def _from_dicts(node: Mapping[str, Any]) -> ClipState:
    """Of an NNX state, each array is in a dict of its own, and fields without one are gone."""
    if "clip_own" in node:
        own: Any = _from_dicts(node["clip_own"])
        return NestedState(own, {k: _from_dicts(part) for k, part in node["clip_parts"].items()})

    def array(saved: Any) -> Any:
        return saved["value"] if isinstance(saved, Mapping) else saved

    return ClipcoreState(
        array(node["clip_counts"]),
        array(node["clip_readings"]),
        {key: array(saved) for key, saved in (node.get("clip_history") or {}).items()},
        array(node.get("clip_shapes")),
    )


def _find(opt_state: optax.OptState) -> ClipState:
    def is_clipper(node: object) -> bool:
        return _is_ours(node) or _is_ours_as_dict(node)

    nodes = jax.tree_util.tree_leaves_with_path(opt_state, is_leaf=is_clipper)
    found = {jax.tree_util.keystr(path): node for path, node in nodes if is_clipper(node)}
    if not found:
        raise ValueError(
            "this optimizer state holds no clipcore transformation"
            ": pass the state from the init of wrap, transform or guard.optimizer"
        )
    if len(found) > 1:
        parts = " or ".join(f"opt_state{path}" for path in found)
        raise ValueError(f"this state holds {len(found)} clippers: pass the part meant, {parts}")
    (state,) = found.values()
    if _is_ours_as_dict(state):
        state = _from_dicts(state)
    # flax NNX keeps each array inside a variable.
    arrays = jax.tree.leaves(state)
    plain = jax.tree.structure(state, is_leaf=lambda node: hasattr(node, "shape"))
    unwrapped: ClipState = jax.tree.unflatten(plain, arrays)
    return unwrapped


def _opened(source: object, packed: ClipState, params: optax.Params) -> tuple[ResolvedRule, State]:
    """`source` is a rule, or a transformation from this package."""
    owner = getattr(getattr(source, "update", None), "__self__", None)
    rule = checked_rule(getattr(owner, "rule", source))
    bound = resolve(rule, UNKNOWN)
    if params is not None and bound.has_tensor_histories:
        stacked = getattr(getattr(owner, "clipping", owner), "stacked", ())
        bound = resolve(rule, Leaves(params, stacked).layout())
    return bound, _with_tensors(bound, unpacked(rule, bound, packed), packed)


def _on_host(
    source: object, opt_state: optax.OptState, params: Any, *, is_checkpoint: bool
) -> tuple[ResolvedRule, State]:
    """A pure step can warn of nothing, so each reading from outside looks for a stalled run."""
    packed = _find(opt_state)
    bound, native = _opened(source, packed, params)
    state = cast_state(native)
    run = _run_of(packed, bound.metric_names)
    for tensors, shares in bound.shares_far_over(state):
        run.check_bound(tensors, np.asarray(shares).tolist())
    if run.take_look_at_moments() or is_checkpoint:
        bad = nonfinite_moments(opt_state)
        run.check_moments(list(bad), is_float16=jnp.float16 in bad.values())
    return bound, state


def metrics(opt_state: optax.OptState) -> dict[str, jax.Array]:
    """The last step's `norm`, `clipped_norm` and `limit`, and the counts. Works under `jit`."""

    def without_history(packed: ClipState) -> State:
        own, parts = _split(packed)
        inner = {name: without_history(part) for name, part in parts.items()}
        return State(own.clip_counts, own.clip_readings, {}, inner)

    xp: Any = jnp
    packed = _find(opt_state)
    names = _metric_names(packed)
    if _can_be_read_at_once(_split(packed)[0].clip_counts):
        _run_of(packed, names)
    return read_metrics(xp, names, without_history(packed))


def _can_be_read_at_once(counts: Any) -> bool:
    """Not under `jit` or `vmap`, and not while the step that computes them is still running."""
    if isinstance(counts, jax.core.Tracer) or counts.ndim != 1:
        return False
    return isinstance(counts, np.ndarray) or bool(counts.is_fully_replicated and counts.is_ready())


def _metric_names(packed: ClipState) -> MetricNames:
    """The optax state holds no names, so the lengths of its vectors have to tell them."""
    own, parts = _split(packed)
    counts, readings = _OWN_METRICS[own.clip_counts.shape[-1], own.clip_readings.shape[-1]]
    common = MetricNames()
    inner = {name: _metric_names(part) for name, part in parts.items()}
    return MetricNames(common.counts + counts, common.readings + readings, inner)


def state_dict(
    rule: Rule | optax.GradientTransformation,
    opt_state: optax.OptState,
    params: optax.Params | None = None,
) -> dict[str, Any]:
    """The clipper's state as plain JSON data that every adapter can load.

    Args:
        rule: The rule, or the transformation built from it.
        opt_state: An optax state with one clipper somewhere in it, or a checkpoint of one that
            Orbax has restored without a target.
        params: The model's own tree, which gives per-tensor histories their names. Without, they
            match by position.
    """
    bound, state = _on_host(rule, opt_state, params, is_checkpoint=True)
    return bound.dump(state)


def events(
    rule: Rule | optax.GradientTransformation,
    opt_state: optax.OptState,
    params: optax.Params | None = None,
) -> list[dict[str, Any]]:
    """What the rule's `monitor` has kept, oldest first. Without `params`, tensors are numbered."""
    bound, state = _on_host(rule, opt_state, params, is_checkpoint=False)
    return bound.recording(state).events()


def load_state_dict(
    rule: Rule | optax.GradientTransformation,
    opt_state: optax.OptState,
    saved: Mapping[str, Any],
    params: optax.Params | None = None,
) -> optax.OptState:
    """A copy of `opt_state` whose clipper continues from `saved`. Arguments as in `state_dict`."""
    old = _find(opt_state)
    if not any(map(_is_ours, jax.tree.leaves(opt_state, is_leaf=_is_ours))):
        raise ValueError(
            "this optimizer state was restored without a target, and no optimizer can continue "
            "from it: load into the state from init"
        )
    bound, current = _opened(rule, old, params)
    state = cast_state(bound.fit(bound.load(saved), like=current), current.readings.dtype)
    arrays = jax.tree.leaves(jax.tree.map(_placed_like, repacked(bound, state, old), old))

    def swap(node: object) -> object:
        return jax.tree.unflatten(jax.tree.structure(node), arrays) if _is_ours(node) else node

    return jax.tree.map(swap, opt_state, is_leaf=_is_ours)


def _placed_like(array: jax.Array, old: jax.Array) -> jax.Array:
    placed: jax.Array = jnp.array(np.array(array))  # A copy, as both states may be donated.
    return jax.device_put(placed, old.sharding) if getattr(old, "committed", False) else placed
