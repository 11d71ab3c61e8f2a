"""Clipping around an optimizer, which lets a step be skipped whole."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from clipcore import Rule
from clipcore._adapter import SCHEDULE_FREE_MESSAGE, warn
from clipcore_jax._internals import step_with_state_replaced
from clipcore_jax._state import ClipState
from clipcore_jax._transform import AxisName, Clipping


class WrappedState(NamedTuple):
    """Like `ClipcoreState`, its structure is part of users' checkpoints."""

    clip_state: ClipState
    inner_state: optax.OptState


@dataclass(frozen=True)
class _Wrapping:
    """Its bound methods are the functions of `wrap`. Users' pickles name it."""

    clipping: Clipping
    optimizer: optax.GradientTransformation

    @property
    def rule(self) -> Rule:
        return self.clipping.rule

    def init(self, params: optax.Params) -> WrappedState:
        inner = self.optimizer.init(params)
        nodes = jax.tree.leaves(inner, is_leaf=_is_schedule_free)
        if self.clipping.bounds_updates() and any(map(_is_schedule_free, nodes)):
            warn(SCHEDULE_FREE_MESSAGE)
        return WrappedState(self.clipping.start(params), inner)

    def update(
        self,
        updates: optax.Updates,
        state: WrappedState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, WrappedState]:
        policy = self.clipping.policy(None)
        grads, clip_state, outcome = self.clipping.clip(
            policy, updates, state.clip_state, params, extra_args.get("value")
        )
        optimizer = optax.with_extra_args_support(self.optimizer)
        step = functools.partial(optimizer.update, grads, state.inner_state, params, **extra_args)
        skip = jnp.asarray(outcome.skip[0])

        def unless_skipped(new: optax.OptState) -> optax.OptState:
            if not policy.may_skip:
                return new
            return jax.tree.map(functools.partial(jnp.where, skip), state.inner_state, new)

        twice = self.clipping.bounds_updates()
        if isinstance(skip, jax.core.Tracer) and (policy.may_skip or twice):
            updates, inner, again = step_with_state_replaced(step, unless_skipped, twice=twice)
        else:
            updates, inner = step()
            inner = unless_skipped(inner)
            again = None
        updates, clip_state = self.clipping.bound(updates, again, clip_state, params, skip)
        if policy.may_skip:
            updates = jax.tree.map(functools.partial(_unless, skip), updates)
        return updates, WrappedState(clip_state, inner)


def _is_schedule_free(node: object) -> bool:
    return isinstance(node, optax.contrib.ScheduleFreeState)


def _unless(skip: jax.Array, update: jax.Array) -> jax.Array:
    if update.dtype == jax.dtypes.float0:
        return update
    # Adding -0.0 changes no bit of a weight. Adding 0.0 would turn -0.0 into 0.0.
    return jnp.where(skip, -jnp.zeros((), update.dtype), update)


def wrap(
    optimizer: optax.GradientTransformation,
    rule: Rule | optax.GradientTransformation,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Like chaining the rule before `optimizer`, but able to skip a step.

    On a skipped step the updates are zero and the optimizer's state stays as it was. Here
    `nonfinite="auto"` skips a bad step, and rules that skip spikes or bound the update work.

    Args:
        optimizer: Any optax transformation.
        rule: A rule from `clipcore`, or a transformation from this package.
        axis_name: As in `transform`.

    >>> import jax.numpy as jnp, optax
    >>> import clipcore, clipcore_jax
    >>> tx = clipcore_jax.wrap(optax.adam(1e-3), clipcore.spike_guard())
    >>> updates, state = tx.update(jnp.array([jnp.nan]), tx.init(jnp.zeros(1)))
    >>> bool(updates == 0), int(clipcore_jax.metrics(state)["skipped_steps"])
    (True, 1)
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"wrap takes an optax optimizer and then a rule, got {optimizer!r} first")
    given = getattr(getattr(rule, "update", None), "__self__", None)
    if isinstance(given, Clipping):
        rule = given.rule
        axis_name = given.axis_name if axis_name is None else axis_name
    wrapping = _Wrapping(Clipping(rule, axis_name), optimizer)
    return optax.GradientTransformationExtraArgs(wrapping.init, wrapping.update)
