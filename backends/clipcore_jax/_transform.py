"""A rule as an optax transformation."""

from dataclasses import dataclass
from typing import Any

import jax
import optax

from clipcore._errors import StateError
from clipcore._rule import Plan, Rule
from clipcore._stateful import checked_rule
from clipcore._step import Outcome, clip_step, resolve_policy
from clipcore._types import Policy
from clipcore_jax._backend import JaxBackend
from clipcore_jax._state import ClipcoreState, initial, packed, unpacked
from clipcore_jax._trees import as_gradient, is_none, layout_of

_WAY_TO_SKIP = "use clipcore_jax.wrap(optimizer, rule) instead of optax.chain"


@dataclass(frozen=True)
class Clipping:
    """Its bound methods are the transformation's functions. Unlike closures, they pickle."""

    rule: Rule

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
        plan = rule._plan(layout_of(updates)) if rule._needs_layout and leaves else Plan()
        weights = None
        if params is not None and rule._needs_layout:
            weights = structure.flatten_up_to(params) or [None]

        ops = JaxBackend(state.clip_readings.dtype)
        outcome = clip_step(ops, rule, plan, policy, before, grads, weights)
        clipped = [leaf if g is None else g for leaf, g in zip(leaves, outcome.grads, strict=False)]
        return structure.unflatten(clipped), packed(rule, outcome.state, state.clip_shapes), outcome


def transform(rule: Rule) -> optax.GradientTransformationExtraArgs:
    """A rule as an optax transformation over any pytree. Chain it before the optimizer.

    >>> import jax.numpy as jnp
    >>> import clipcore, clipcore_jax
    >>> tx = clipcore_jax.transform(clipcore.clip_norm(2.5))
    >>> grads = {"w": jnp.array([3.0, 4.0])}
    >>> updates, state = tx.update(grads, tx.init(grads))
    >>> updates["w"].tolist(), float(clipcore_jax.metrics(state)["norm"])
    ([1.5, 2.0], 5.0)
    """
    clipping = Clipping(rule)
    return optax.GradientTransformationExtraArgs(clipping.init, clipping.update)
