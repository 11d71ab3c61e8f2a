"""A rule as an optax transformation."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from clipcore import Array, Rule
from clipcore._engine._layout import UNKNOWN
from clipcore._engine._policy import Policy
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._stacks import NO_STACKED_PART, checked_stacked
from clipcore._engine._state import State
from clipcore._engine._step import Outcome, clip_step
from clipcore._engine._update import Update
from clipcore._ops import Ops
from clipcore._rules._rule import checked_rule, policy_of, resolve
from clipcore._rules._schedules import at_step
from clipcore_jax._gradients import (
    as_gradient,
    is_float,
    is_none,
    layout_of_shards,
    ops_for,
    sharding_of,
)
from clipcore_jax._stacks import Leaves
from clipcore_jax._state import ClipState, initial, repacked, steps_in, unpacked

AxisName: TypeAlias = Hashable | Sequence[Hashable] | None

_WAY_TO_SKIP = "use clipcore_jax.wrap(optimizer, rule) instead of optax.chain"


class _StepTensors(NamedTuple):
    """One call's leaves, with the bound rule and the state in the core's form."""

    ops: Ops
    rule: ResolvedRule
    state: State
    tensors: list[jax.Array | None]
    weights: list[Any] | None
    leaves: Leaves


def _with_leaves(tree: optax.Updates, new: Sequence[jax.Array | None]) -> optax.Updates:
    """Where `new` has None, the leaf stays."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_none)
    pairs = zip(leaves, new, strict=False)
    return jax.tree.unflatten(structure, [old if leaf is None else leaf for old, leaf in pairs])


@dataclass(frozen=True)
class Clipping:
    """Its bound methods are the transformation's functions. Unlike closures, they pickle."""

    rule: Rule
    axis_name: AxisName = None
    stacked: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        checked_rule(self.rule)
        if self.stacked and self.axis_name is not None:
            raise ValueError(
                "stacked cannot tell which layers a shard holds under an axis_name: clip outside "
                "shard_map, where jit shards the arrays"
            )
        if self.policy(None).raises:
            raise ValueError(
                "nonfinite='raise' cannot be honoured under jax.jit: use 'keep', and raise when "
                "clipcore_jax.metrics(opt_state)['nonfinite_steps'] is above 0"
            )

    def init(self, params: optax.Params) -> ClipState:
        self._policy_without_optimizer()
        return self.start(params)

    def update(
        self,
        updates: optax.Updates,
        state: ClipState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, ClipState]:
        clipped, state, _ = self.clip(self._policy_without_optimizer(), updates, state, params)
        return self.bound(clipped, None, state, params, is_skipped=False)[:2]

    def policy(self, way_to_skip: str | None) -> Policy:
        return policy_of(self.rule, resolve(self.rule, UNKNOWN).needs, way_to_skip)

    def start(self, params: optax.Params) -> ClipState:
        return initial(resolve(self.rule, Leaves(params, self.stacked).layout()))

    def clip(
        self,
        policy: Policy,
        grads: optax.Updates,
        state: ClipState,
        params: optax.Params | None,
        value: Any = None,
    ) -> tuple[optax.Updates, ClipState, Outcome]:
        step = self._tensors_of(grads, state, params)
        loss = self._loss(step, value) if step.rule.needs.loss else None
        leaves = step.leaves
        tensors = leaves.sliced(step.tensors)
        weights = step.weights and leaves.sliced(step.weights)
        outcome = clip_step(step.ops, step.rule, policy, step.state, tensors, weights, loss)
        clipped = _with_leaves(grads, leaves.joined(outcome.gradients.written()))
        return clipped, repacked(step.rule, outcome.state, state), outcome

    def bounds_updates(self) -> bool:
        return bool(resolve(self.rule, UNKNOWN).needs.update)

    def bound(
        self,
        updates: optax.Updates,
        updates_again: optax.Updates | None,
        state: ClipState,
        params: optax.Params | None,
        is_skipped: Any,
    ) -> tuple[optax.Updates, ClipState]:
        """The second half of a step. `updates_again` is as in `Stepped`."""
        if not self.bounds_updates():
            return updates, state
        step = self._tensors_of(updates, state, params, is_counted=True)
        assert step.weights is not None
        pairs = zip(step.weights, step.tensors, strict=True)
        weights = [w if u is not None and is_float(w) else None for w, u in pairs]
        update = Update(step.ops, step.rule, step.state, step.leaves.sliced(weights))

        def own(leaves: Sequence[Any]) -> list[jax.Array | None]:
            pairs = zip(weights, leaves, strict=False)
            return step.leaves.sliced([None if w is None else as_gradient(a) for w, a in pairs])

        changes = own(step.tensors)
        measured = None
        if updates_again is not None:
            changes, measured = own(jax.tree.leaves(updates_again, is_none) or [None]), changes
        scaled = update.scale(changes, measured, is_skipped)
        bounded = _with_leaves(updates, step.leaves.joined(scaled))
        return bounded, repacked(step.rule, update.finish().state, state)

    def _policy_without_optimizer(self) -> Policy:
        bound = resolve(self.rule, UNKNOWN)
        # Such a rule is chained after the optimizer, and is handed the update.
        needs = bound.needs._replace(update="") if bound.is_only_for_updates else bound.needs
        return policy_of(self.rule, needs, _WAY_TO_SKIP)

    def _tensors_of(
        self,
        tree: optax.Updates,
        state: ClipState,
        params: optax.Params | None,
        is_counted: bool = False,
    ) -> _StepTensors:
        """`is_counted` says that `state` has counted this step already."""
        xp: Any = jnp
        rule = at_step(self.rule, xp, lambda: steps_in(state) - is_counted)
        structure: Any
        leaves, structure = jax.tree.flatten(tree, is_leaf=is_none)
        # An empty tree, which multi_transform can hand over, is one missing gradient.
        tensors = [as_gradient(leaf) for leaf in leaves] or [None]
        sharding = None if self.axis_name is None else sharding_of(tensors, self._axes())
        bound = resolve(rule, UNKNOWN)
        own = Leaves(tree, self.stacked)
        if bound.needs.layout:
            layout = own.layout()
            bound = resolve(rule, layout_of_shards(layout, sharding) if sharding else layout)
        before = unpacked(self.rule, bound, state)
        weights = None
        if params is not None and bound.needs.weights:
            weights = structure.flatten_up_to(params) or [None]
        ops = own.ops(ops_for(before.readings.dtype, sharding))
        return _StepTensors(ops, bound, before, tensors, weights, own)

    def _loss(self, step: _StepTensors, value: Any) -> Array:
        if value is None:
            raise ValueError(f"{step.rule.needs.loss} needs the loss: pass value=loss to update")
        if jnp.size(value) != 1:
            raise ValueError(f"value must be one number, got shape {jnp.shape(value)}")
        loss = jax.lax.stop_gradient(jnp.asarray(value, step.ops.arrays.dtype)).reshape(1)
        mean: Array = loss if self.axis_name is None else jax.lax.pmean(loss, tuple(self._axes()))
        return mean

    def _axes(self) -> Sequence[Hashable]:
        return self.axis_name if isinstance(self.axis_name, (tuple, list)) else [self.axis_name]


class _Transformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """It can stand for its rule in `chain` and `partition`."""

    def _rule_alone(self) -> Rule:
        clipping: Clipping = self.update.__self__
        if clipping.axis_name is not None:
            raise ValueError("a part has no axis_name: give it to transform(whole_rule, axis_name)")
        if clipping.stacked:
            raise ValueError(NO_STACKED_PART)
        return clipping.rule


def transform(
    rule: Rule, axis_name: AxisName = None, *, stacked: str | Sequence[str] = ()
) -> optax.GradientTransformationExtraArgs:
    """A rule as an optax transformation over any pytree. Chain it before the optimizer.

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
    clipping = Clipping(rule, axis_name, checked_stacked(stacked))
    return _Transformation(clipping.init, clipping.update)
