"""A rule as an optax transformation."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import optax

from clipcore._backend import Backend
from clipcore._errors import StateError
from clipcore._layout import Layout
from clipcore._rule import Plan, Rule
from clipcore._sharded import refuse_unknown_units
from clipcore._stateful import checked_rule
from clipcore._step import Outcome, clip_step, resolve_policy
from clipcore._types import Policy
from clipcore._xla import XlaBackend
from clipcore_jax._sharded import NamedAxesBackend, sharding_of
from clipcore_jax._state import ClipcoreState, initial, packed, unpacked
from clipcore_jax._trees import as_gradient, is_none, layout_of

AxisName: TypeAlias = Hashable | Sequence[Hashable] | None

_WAY_TO_SKIP = "use clipcore_jax.wrap(optimizer, rule) instead of optax.chain"


@dataclass(frozen=True)
class Clipping:
    """Its bound methods are the transformation's functions. Unlike closures, they pickle."""

    rule: Rule
    axis_name: AxisName = None

    def __post_init__(self) -> None:
        if checked_rule(self.rule).nonfinite == "raise":
            raise ValueError(
                "nonfinite='raise' cannot be honoured under jax.jit: use 'keep', and raise when "
                "clipcore_jax.metrics(opt_state)['nonfinite_steps'] is above 0"
            )

    def init(self, params: Any) -> ClipcoreState:
        resolve_policy(self.rule, _WAY_TO_SKIP)
        return self.start(params)

    def update(
        self, updates: Any, state: ClipcoreState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, ClipcoreState]:
        return self.clip(resolve_policy(self.rule, _WAY_TO_SKIP), updates, state, params)[:2]

    def start(self, params: Any) -> ClipcoreState:
        layout = layout_of(params)
        self.rule._plan(layout)  # A pattern that matches nothing should fail now.
        return initial(self.rule, layout)

    def clip(
        self, policy: Policy, updates: Any, state: ClipcoreState, params: Any
    ) -> tuple[Any, ClipcoreState, Outcome]:
        rule = self.rule
        structure: Any
        leaves, structure = jax.tree.flatten(updates, is_leaf=is_none)
        # An empty tree, which multi_transform can hand over, is one missing gradient.
        grads = [as_gradient(leaf) for leaf in leaves] or [None]
        before = unpacked(rule, state)
        if state.clip_shapes is not None and len(state.clip_shapes) != len(grads):
            raise StateError(
                f"the per-tensor state is for {len(state.clip_shapes)} tensors, not {len(grads)}"
            )
        layout = layout_of(updates) if rule._needs_layout and leaves else None
        ops, plan = self._prepare(state.clip_readings.dtype, grads, layout)
        weights = None
        if params is not None and rule._needs_layout:
            weights = structure.flatten_up_to(params) or [None]

        outcome = clip_step(ops, rule, plan, policy, before, grads, weights)
        clipped = [leaf if g is None else g for leaf, g in zip(leaves, outcome.grads, strict=False)]
        return structure.unflatten(clipped), packed(rule, outcome.state, state.clip_shapes), outcome

    def _prepare(self, dtype: Any, grads: list[Any], layout: Layout | None) -> tuple[Backend, Plan]:
        if self.axis_name is None:
            return XlaBackend(jax, dtype), Plan() if layout is None else self.rule._plan(layout)
        is_several = isinstance(self.axis_name, (tuple, list))
        sharding = sharding_of(grads, self.axis_name if is_several else [self.axis_name])  # type: ignore[arg-type]
        plan = Plan()
        if layout is not None:
            # An axis of length 1 in a shard may be longer in the whole tensor.
            pairs = zip(layout.shapes, sharding.splits, strict=True)
            shapes = (
                shape and tuple(max(n, 2) for n in shape) if split else shape
                for shape, split in pairs
            )
            layout = layout._replace(shapes=tuple(shapes))
            plan = self.rule._plan(layout)
            why = (
                "from a shard, which does not say along which axis it was cut: clip outside "
                "shard_map, under jit, or use unit_axis=None"
            )
            refuse_unknown_units(plan, layout, sharding, why)
        return NamedAxesBackend(dtype, sharding), plan


def transform(rule: Rule, axis_name: AxisName = None) -> optax.GradientTransformationExtraArgs:
    """A rule as an optax transformation over any pytree. Chain it before the optimizer.

    Args:
        rule: A rule from `clipcore`.
        axis_name: Inside `shard_map` or `pmap`, the axis or axes along which the gradients are
            sharded. Gradients that were averaged, and arrays sharded under `jit`, need none.

    >>> import jax.numpy as jnp
    >>> import clipcore, clipcore_jax
    >>> tx = clipcore_jax.transform(clipcore.clip_norm(2.5))
    >>> grads = {"w": jnp.array([3.0, 4.0])}
    >>> updates, state = tx.update(grads, tx.init(grads))
    >>> updates["w"].tolist(), float(clipcore_jax.metrics(state)["norm"])
    ([1.5, 2.0], 5.0)
    """
    clipping = Clipping(rule, axis_name)
    return optax.GradientTransformationExtraArgs(clipping.init, clipping.update)
