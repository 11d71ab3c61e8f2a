"""A rule as an optax transformation.

`Clipping` runs the two halves of a step on pytrees: it clips the gradients, and it bounds the
updates. `transform` runs them alone. `wrap`, `per_example` and the guard build on them.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from _clipcore_xla import XP, make_xla_ops
from clipcore import Array, Rule
from clipcore._engine._layout import NO_STACKED_PART, check_stacked
from clipcore._engine._optax_state import OptaxArrays
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import MetricNames, State
from clipcore._engine._step import NonfinitePolicy, Outcome, Update, clip_step
from clipcore._ops import Ops
from clipcore._rules._rule import check_rule, choose_policy, evaluate_schedules, resolve_rule
from clipcore_jax._stacks import LeafSlicer
from clipcore_jax._state import ClipState, decode_step_state, init_state, pack_state, unpack_state
from clipcore_jax._trees import (
    as_gradient,
    is_float,
    is_none,
    make_sharded_layout,
    make_sharded_ops,
    make_sharding,
)

AxisName: TypeAlias = Hashable | Sequence[Hashable] | None

_WAY_TO_SKIP = "use clipcore_jax.wrap(optimizer, rule) instead of optax.chain"
_STEPS_INDEX = MetricNames().counts.index("steps")


class _FlatStep(NamedTuple):
    """The arguments of one half of a step, in the forms that the core takes.

    Attributes:
        packed: The arrays of the optax state, from which `state` was unpacked.
        leaves: The gradients or the updates, with stacks still whole.
        weights: The parameters that go with them, if the rule needs those.
    """

    ops: Ops
    rule: ResolvedRule
    packed: OptaxArrays
    state: State
    leaves: list[jax.Array | None]
    weights: list[Any] | None
    slicer: LeafSlicer

    def unflatten(self, like: optax.Updates, tensors: Sequence[Any]) -> optax.Updates:
        """Return `like` with these tensors for its leaves. Where one is None, the leaf stays."""
        leaves, structure = jax.tree.flatten(like, is_leaf=is_none)
        pairs = zip(leaves, self.slicer.join(tensors), strict=False)
        return jax.tree.unflatten(structure, [old if new is None else new for old, new in pairs])


@dataclass(frozen=True)
class Clipping:
    """A rule with the settings of `transform`.

    Its `init` and `update` are the transformation's functions. They are methods because closures
    cannot be pickled, so users' pickles name this class and its fields.
    """

    rule: Rule
    axis_name: AxisName = None
    stacked: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_rule(self.rule)
        if self.stacked and self.axis_name is not None:
            raise ValueError(
                "stacked cannot tell which layers a shard holds under an axis_name: clip outside "
                "shard_map, where jit shards the arrays"
            )
        if self.choose_policy().raises:
            raise ValueError(
                "nonfinite='raise' cannot be honoured under jax.jit: use 'keep', and raise when "
                "clipcore_jax.metrics(opt_state)['nonfinite_steps'] is above 0"
            )

    def init(self, params: optax.Params) -> ClipState:
        self._choose_chained_policy()  # This refuses a rule that has to skip steps.
        return self.make_state(params)

    def update(
        self,
        updates: optax.Updates,
        state: ClipState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, ClipState]:
        clipped, state, _ = self.clip(self._choose_chained_policy(), updates, state, params)
        return self.bound(clipped, None, state, params, is_skipped=False)

    def choose_policy(self) -> NonfinitePolicy:
        """Return the policy for NaN and inf, for a caller that is able to skip a step."""
        return choose_policy(self.rule, resolve_rule(self.rule).needs, None)

    def bounds_updates(self) -> bool:
        return bool(resolve_rule(self.rule).needs.update)

    def make_state(self, params: optax.Params) -> ClipState:
        return init_state(resolve_rule(self.rule, LeafSlicer(params, self.stacked).make_layout()))

    def clip(
        self,
        policy: NonfinitePolicy,
        grads: optax.Updates,
        state: ClipState,
        params: optax.Params | None,
        value: Any = None,
    ) -> tuple[optax.Updates, ClipState, Outcome]:
        """Run the first half of a step. `value` is the loss, as in optax."""
        step = self._flatten(grads, state, params, is_step_counted=False)
        loss = self._prepare_loss(step, value) if step.rule.needs.loss else None
        tensors = step.slicer.split(step.leaves)
        weights = None if step.weights is None else step.slicer.split(step.weights)
        outcome = clip_step(step.ops, step.rule, policy, step.state, tensors, weights, loss)
        clipped = step.unflatten(grads, outcome.gradients.written())
        return clipped, pack_state(step.rule, outcome.state, step.packed), outcome

    def bound(
        self,
        updates: optax.Updates,
        recomputed_updates: optax.Updates | None,
        state: ClipState,
        params: optax.Params | None,
        is_skipped: Any,
    ) -> tuple[optax.Updates, ClipState]:
        """Run the second half of a step, which bounds the optimizer's updates.

        If `recomputed_updates` are given, `updates` are only measured and those are scaled. XLA
        then need not store either; see `step_with_state_replaced`.
        """
        if not self.bounds_updates():
            return updates, state
        step = self._flatten(updates, state, params, is_step_counted=True)
        assert step.weights is not None
        pairs = zip(step.weights, step.leaves, strict=True)
        weights = [w if change is not None and is_float(w) else None for w, change in pairs]
        update = Update(step.ops, step.rule, step.state, step.slicer.split(weights))

        def split_changes(leaves: Sequence[Any]) -> list[jax.Array | None]:
            pairs = zip(weights, leaves, strict=False)
            return step.slicer.split([None if w is None else as_gradient(a) for w, a in pairs])

        changes, measured = split_changes(step.leaves), None
        if recomputed_updates is not None:
            measured = changes
            changes = split_changes(jax.tree.leaves(recomputed_updates, is_none) or [None])
        bounded = step.unflatten(updates, update.scale(changes, measured, is_skipped))
        return bounded, pack_state(step.rule, update.finish().state, step.packed)

    def _choose_chained_policy(self) -> NonfinitePolicy:
        """Return the policy for a part of an `optax.chain`, which cannot skip a step."""
        resolved = resolve_rule(self.rule)
        needs = resolved.needs
        if resolved.is_only_for_updates:  # It is chained after the optimizer, and gets the update.
            needs = needs._replace(update="")
        return choose_policy(self.rule, needs, _WAY_TO_SKIP)

    def _flatten(
        self,
        tree: optax.Updates,
        state: ClipState,
        params: optax.Params | None,
        *,
        is_step_counted: bool,
    ) -> _FlatStep:
        """Convert a step's arguments. Set `is_step_counted` if `state` has counted this step."""
        packed = decode_step_state(state)
        rule = evaluate_schedules(
            self.rule, XP, lambda: packed.counters[_STEPS_INDEX] - is_step_counted
        )
        structure: Any
        raw_leaves, structure = jax.tree.flatten(tree, is_leaf=is_none)
        # `multi_transform` can pass an empty tree, which is treated as one missing gradient.
        leaves = [as_gradient(leaf) for leaf in raw_leaves] or [None]
        sharding = None if self.axis_name is None else make_sharding(leaves, self._list_axes())
        slicer = LeafSlicer(tree, self.stacked)

        resolved = resolve_rule(rule)
        if resolved.needs.layout:
            layout = slicer.make_layout()
            resolved = resolve_rule(
                rule, make_sharded_layout(layout, sharding) if sharding else layout
            )
        unpacked = unpack_state(self.rule, resolved, packed)
        weights = None
        if params is not None and resolved.needs.weights:
            weights = structure.flatten_up_to(params) or [None]
        ops = make_xla_ops(packed.gauges.dtype)
        if sharding is not None:
            ops = make_sharded_ops(ops, sharding)
        return _FlatStep(slicer.adapt_ops(ops), resolved, packed, unpacked, leaves, weights, slicer)

    def _prepare_loss(self, step: _FlatStep, value: Any) -> Array:
        if value is None:
            raise ValueError(f"{step.rule.needs.loss} needs the loss: pass value=loss to update")
        if jnp.size(value) != 1:
            raise ValueError(f"value must be one number, got shape {jnp.shape(value)}")
        loss: Array = jax.lax.stop_gradient(XP.asarray(value, step.ops.arrays.dtype)).reshape(1)
        if self.axis_name is not None:
            loss = jax.lax.pmean(loss, tuple(self._list_axes()))
        return loss

    def _list_axes(self) -> Sequence[Hashable]:
        return self.axis_name if isinstance(self.axis_name, (tuple, list)) else [self.axis_name]


class _Transformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """The result of `transform`, which can stand for its rule in `chain` and `partition`."""

    def _rule_as_part(self) -> Rule:
        clipping: Clipping = self.update.__self__
        if clipping.axis_name is not None:
            raise ValueError("a part has no axis_name: give it to transform(whole_rule, axis_name)")
        if clipping.stacked:
            raise ValueError(NO_STACKED_PART)
        return clipping.rule


def transform(
    rule: Rule, axis_name: AxisName = None, *, stacked: str | Sequence[str] = ()
) -> optax.GradientTransformationExtraArgs:
    """Make a rule an optax transformation over any pytree. Chain it before the optimizer.

    `clip_update` is the exception: chain it after the optimizer, or pass it to `wrap`.

    Args:
        rule: A rule from `clipcore`.
        axis_name: Inside `shard_map` or `pmap`, the axis or axes along which the gradients are
            sharded. Gradients that were averaged, and arrays sharded under `jit`, need none.
        stacked: Name patterns of arrays whose first axis counts layers or experts, as under
            `scan`. Each slice is then a tensor of its own, named as in `layers.w[3]`.

    >>> import jax.numpy as jnp
    >>> import clipcore, clipcore_jax
    >>> tx = clipcore_jax.transform(clipcore.clip_norm(2.5))
    >>> grads = {"w": jnp.array([3.0, 4.0])}
    >>> updates, state = tx.update(grads, tx.init(grads))
    >>> updates["w"].tolist(), float(clipcore_jax.metrics(state)["norm"])
    ([1.5, 2.0], 5.0)
    """
    clipping = Clipping(rule, axis_name, check_stacked(stacked))
    return _Transformation(clipping.init, clipping.update)
