"""A rule on each example's gradient, before the gradients are summed."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _clipcore_xla import XP
from clipcore import Rule
from clipcore._rules._rule import evaluate_schedules, resolve_rule
from clipcore_jax._state import ClipState
from clipcore_jax._transform import Clipping
from clipcore_jax._trees import as_gradient, is_none, make_layout


class PerExampleState(NamedTuple):
    """The state of `per_example`. Users' checkpoints depend on its structure.

    Attributes:
        clip_state: The rule's state, in which each example counts as a step.
        clip_batches: The number of batches so far, which is what a schedule gets.
    """

    clip_state: ClipState
    clip_batches: jax.Array


@dataclass(frozen=True)
class _PerExample:
    """The object whose methods are the functions of `per_example`. Users' pickles name it."""

    rule: Rule

    def init(self, params: optax.Params) -> PerExampleState:
        return PerExampleState(Clipping(self.rule).make_state(params), jnp.zeros((), jnp.int32))

    def update(
        self,
        updates: optax.Updates,
        state: PerExampleState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, PerExampleState]:
        batch_size = _find_batch_size(updates, params)
        clipping = Clipping(evaluate_schedules(self.rule, XP, lambda: state.clip_batches))
        policy = clipping.choose_policy()

        def clip_example(old: ClipState, example: optax.Updates) -> tuple[ClipState, optax.Updates]:
            clipped, new, outcome = clipping.clip(policy, example, old, params)
            return new, jax.tree.map(lambda grad: XP.where(outcome.skip[0], 0, grad), clipped)

        grads = jax.tree.map(as_gradient, updates)
        if resolve_rule(self.rule).has_history or batch_size == 0:
            clip_state, clipped = jax.lax.scan(clip_example, state.clip_state, grads)
        else:
            states, clipped = jax.vmap(clip_example, (None, 0))(state.clip_state, grads)
            clip_state = jax.tree.map(_merge_states, state.clip_state, states)
        sums = jax.tree.map(_sum_examples, updates, clipped, is_leaf=is_none)
        return sums, PerExampleState(clip_state, optax.safe_increment(state.clip_batches))


def _find_batch_size(grads: optax.Updates, params: optax.Params | None) -> int:
    """Return the length of the first axis, and raise if the gradients do not all have it."""
    layout = make_layout(grads)
    shapes = {i: shape for i, shape in enumerate(layout.shapes) if shape is not None}
    if not shapes:
        raise ValueError(
            "per_example got no gradient: pass a tree of arrays with a first axis of examples"
        )
    batch_shape = next(iter(shapes.values()))[:1]
    structure: Any = jax.tree.structure(grads, is_leaf=is_none)
    weights = None if params is None else structure.flatten_up_to(params)
    for i, shape in shapes.items():
        example_shape = shape[1:] if weights is None else jnp.shape(weights[i])
        if not batch_shape or shape != (*batch_shape, *example_shape):
            raise ValueError(
                "per_example needs each gradient with the same first axis of examples, as from "
                f"jax.vmap(jax.grad(loss)), but {layout.describe(i)} has shape {shape}"
            )
    return batch_shape[0]


def _merge_states(old: jax.Array, per_example: jax.Array) -> jax.Array:
    """Merge one array of the states that `vmap` returns for a rule without a history.

    The counters add up, without overflowing. The gauges are those of the last example.
    """
    if not jnp.issubdtype(old.dtype, jnp.integer):
        return per_example[-1]
    added = jnp.sum(per_example - old, axis=0, dtype=old.dtype)
    return old + jnp.minimum(added, np.iinfo(old.dtype).max - old)


def _sum_examples(original: Any, clipped: jax.Array | None) -> Any:
    if clipped is not None:
        return jnp.sum(clipped, axis=0)
    # The gradient is missing, or it belongs to an integer parameter.
    return None if original is None else np.zeros(original.shape[1:], jax.dtypes.float0)


def per_example(rule: Rule) -> optax.GradientTransformationExtraArgs:
    """Run a rule on each example's gradient, and sum them. Chain it before the optimizer.

    Each gradient has a first axis of examples. To the rule, an example is a step: it is counted as
    one, and left out of the sum if it is skipped, as one with a NaN or inf is by default. A rule
    with a history takes the examples one after another. A schedule goes by batches.

    It adds no noise, and a limit that is learned from the data gives no privacy guarantee.

    Args:
        rule: A rule from `clipcore` that needs neither the loss nor the optimizer's update.

    >>> import jax.numpy as jnp
    >>> import clipcore, clipcore_jax
    >>> tx = clipcore_jax.per_example(clipcore.clip_norm(2.5))
    >>> grads = jnp.array([[3.0, 4.0], [1.0, 0.0], [jnp.nan, 1.0]])
    >>> total, state = tx.update(grads, tx.init(jnp.zeros(2)))
    >>> total.tolist(), int(clipcore_jax.metrics(state)["skipped_steps"])
    ([2.5, 2.0], 1)
    """
    needs = resolve_rule(Clipping(rule).rule).needs
    if rule_name := needs.update or needs.loss:
        raise ValueError(
            f"{rule_name} needs the whole step, and cannot act on one example: chain "
            "per_example(rule) and then wrap(optimizer, that rule)"
        )
    clipping = _PerExample(rule)
    return optax.GradientTransformationExtraArgs(clipping.init, clipping.update)
