"""A rule on each example's gradient, before they are summed."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from clipcore import Rule
from clipcore._engine._layout import UNKNOWN
from clipcore._rules._rule import resolve
from clipcore._rules._schedules import at_step
from clipcore_jax._gradients import as_gradient, is_none, layout_of
from clipcore_jax._state import ClipState
from clipcore_jax._transform import Clipping


class PerExampleState(NamedTuple):
    """Its structure is part of users' checkpoints."""

    clip_state: ClipState
    """Each example is one of its steps."""
    clip_batches: jax.Array
    """What a schedule goes by."""


@dataclass(frozen=True)
class _PerExample:
    """Its bound methods are the functions of `per_example`. Users' pickles name it."""

    rule: Rule

    def init(self, params: optax.Params) -> PerExampleState:
        return PerExampleState(Clipping(self.rule).start(params), jnp.zeros((), jnp.int32))

    def update(
        self,
        updates: optax.Updates,
        state: PerExampleState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, PerExampleState]:
        size = _batch_size(updates, params)
        xp: Any = jnp
        clipping = Clipping(at_step(self.rule, xp, lambda: state.clip_batches))
        policy = clipping.policy(None)

        def clip(before: ClipState, example: optax.Updates) -> tuple[ClipState, optax.Updates]:
            clipped, after, outcome = clipping.clip(policy, example, before, params)
            return after, jax.tree.map(lambda grad: xp.where(outcome.skip[0], 0, grad), clipped)

        grads = jax.tree.map(as_gradient, updates)
        if resolve(self.rule, UNKNOWN).has_history or size == 0:
            clip_state, clipped = jax.lax.scan(clip, state.clip_state, grads)
        else:
            each, clipped = jax.vmap(clip, (None, 0))(state.clip_state, grads)
            clip_state = jax.tree.map(_after_all, state.clip_state, each)
        sums = jax.tree.map(_summed, updates, clipped, is_leaf=is_none)
        return sums, PerExampleState(clip_state, optax.safe_increment(state.clip_batches))


def _batch_size(updates: optax.Updates, params: optax.Params | None) -> int:
    layout = layout_of(updates)
    shapes = {i: shape for i, shape in enumerate(layout.shapes) if shape is not None}
    if not shapes:
        raise ValueError(
            "per_example got no gradient: pass a tree of arrays with a first axis of examples"
        )
    batch = next(iter(shapes.values()))[:1]
    structure: Any = jax.tree.structure(updates, is_leaf=is_none)
    weights = None if params is None else structure.flatten_up_to(params)
    for i, shape in shapes.items():
        own = shape[1:] if weights is None else jnp.shape(weights[i])
        if not batch or shape != (*batch, *own):
            raise ValueError(
                "per_example needs each gradient with the same first axis of examples, as from "
                f"jax.vmap(jax.grad(loss)), but {layout.describe(i)} has shape {shape}"
            )
    return batch[0]


def _after_all(before: jax.Array, each: jax.Array) -> jax.Array:
    """Without a history, a state is the counts of all examples and the readings of the last."""
    if not jnp.issubdtype(before.dtype, jnp.integer):
        return each[-1]
    added = jnp.sum(each - before, axis=0, dtype=before.dtype)
    return before + jnp.minimum(added, np.iinfo(before.dtype).max - before)


def _summed(given: Any, clipped: jax.Array | None) -> Any:
    if clipped is not None:
        return jnp.sum(clipped, axis=0)
    return None if given is None else np.zeros(given.shape[1:], jax.dtypes.float0)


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
    needs = resolve(Clipping(rule).rule, UNKNOWN).needs
    if asking := needs.update or needs.loss:
        raise ValueError(
            f"{asking} needs the whole step, and cannot act on one example: chain "
            "per_example(rule) and then wrap(optimizer, that rule)"
        )
    clipping = _PerExample(rule)
    return optax.GradientTransformationExtraArgs(clipping.init, clipping.update)
