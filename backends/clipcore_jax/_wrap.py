"""Clipping around an optimizer, which lets a step be skipped whole."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from clipcore import Rule
from clipcore._engine._policy import SCHEDULE_FREE_MESSAGE
from clipcore._engine._stacks import checked_stacked
from clipcore._errors import warn
from clipcore_jax._gradients import is_float
from clipcore_jax._internals import step_with_state_replaced
from clipcore_jax._state import ClipState
from clipcore_jax._transform import AxisName, Clipping


class WrappedState(NamedTuple):
    """Like `ClipcoreState`, its structure is part of users' checkpoints."""

    clip_state: ClipState
    inner_state: optax.OptState

    @staticmethod
    def start(
        clipping: Clipping, optimizer: optax.GradientTransformation, params: optax.Params
    ) -> "WrappedState":
        inner = optimizer.init(params)
        nodes = jax.tree.leaves(inner, is_leaf=_is_schedule_free)
        if clipping.bounds_updates() and any(map(_is_schedule_free, nodes)):
            warn(SCHEDULE_FREE_MESSAGE)
        return WrappedState(clipping.start(params), inner)


@dataclass(frozen=True)
class _Wrapping:
    """Its bound methods are the functions of `wrap`. Users' pickles name it."""

    clipping: Clipping
    optimizer: optax.GradientTransformation

    @property
    def rule(self) -> Rule:
        return self.clipping.rule

    def init(self, params: optax.Params) -> WrappedState:
        return WrappedState.start(self.clipping, self.optimizer, params)

    def update(
        self,
        updates: optax.Updates,
        state: WrappedState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, WrappedState]:
        return step_around(self.clipping, self.optimizer, updates, state, params, extra_args)


def step_around(
    clipping: Clipping,
    optimizer: optax.GradientTransformation,
    grads: optax.Updates,
    state: WrappedState,
    params: optax.Params | None,
    extra_args: Mapping[str, object],
    rate_factor: jax.Array | None = None,
) -> tuple[optax.Updates, WrappedState]:
    """Clip, run the optimizer, and bound. `rate_factor` scales the optimizer's updates."""
    policy = clipping.policy(None)
    grads, clip_state, outcome = clipping.clip(
        policy, grads, state.clip_state, params, extra_args.get("value")
    )
    update = optax.with_extra_args_support(optimizer).update
    skip = jnp.asarray(outcome.skip[0])

    def step() -> tuple[optax.Updates, optax.OptState]:
        updates, inner = update(grads, state.inner_state, params, **extra_args)
        if rate_factor is not None:
            updates = jax.tree.map(functools.partial(_times, rate_factor), updates)
        return updates, inner

    def unless_skipped(new: optax.OptState) -> optax.OptState:
        if not policy.may_skip:
            return new
        return jax.tree.map(functools.partial(jnp.where, skip), state.inner_state, new)

    twice = clipping.bounds_updates()
    if isinstance(skip, jax.core.Tracer) and (policy.may_skip or twice):
        updates, inner, again = step_with_state_replaced(step, unless_skipped, twice=twice)
    else:
        updates, inner = step()
        inner = unless_skipped(inner)
        again = None
    updates, clip_state = clipping.bound(updates, again, clip_state, params, skip)
    if policy.may_skip:
        updates = jax.tree.map(functools.partial(_unless, skip), updates)
    return updates, WrappedState(clip_state, inner)


def _times(factor: jax.Array, update: jax.Array) -> jax.Array:
    return update * factor.astype(update.dtype) if is_float(update) else update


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
    *,
    stacked: str | Sequence[str] = (),
) -> optax.GradientTransformationExtraArgs:
    """Like chaining the rule before `optimizer`, but able to skip a step.

    On a skipped step the updates are zero and the optimizer's state stays as it was. Here
    `nonfinite="auto"` skips NaN or inf, and rules that skip spikes or bound the update work.

    The state has two fields: `clip_state`, and `inner_state`, which is the optimizer's own.

    Args:
        optimizer: Any optax transformation.
        rule: A rule from `clipcore`, or a transformation from this package.
        axis_name: As in `transform`.
        stacked: As in `transform`.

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
        stacked = stacked or given.stacked
    wrapping = _Wrapping(Clipping(rule, axis_name, checked_stacked(stacked)), optimizer)
    return optax.GradientTransformationExtraArgs(wrapping.init, wrapping.update)
