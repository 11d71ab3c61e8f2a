"""A rule around an optimizer, so that a step can be skipped whole and its update bounded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from clipcore import Rule
from clipcore._engine._layout import check_stacked
from clipcore._engine._step import SCHEDULE_FREE_MESSAGE
from clipcore._errors import warn
from clipcore_jax._internals import step_with_state_replaced
from clipcore_jax._state import ClipState
from clipcore_jax._transform import AxisName, Clipping
from clipcore_jax._trees import is_float


class WrappedState(NamedTuple):
    """The state of `wrap`. Users' checkpoints depend on its structure.

    Attributes:
        clip_state: The rule's state.
        inner_state: The optimizer's own state.
    """

    clip_state: ClipState
    inner_state: optax.OptState


@dataclass(frozen=True)
class _Wrapping:
    """The object whose methods are the functions of `wrap`. Users' pickles name it."""

    clipping: Clipping
    optimizer: optax.GradientTransformation

    @property
    def rule(self) -> Rule:
        return self.clipping.rule

    def init(self, params: optax.Params) -> WrappedState:
        return init_wrapped(self.clipping, self.optimizer, params)

    def update(
        self,
        updates: optax.Updates,
        state: WrappedState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, WrappedState]:
        return update_wrapped(self.clipping, self.optimizer, updates, state, params, extra_args)


def init_wrapped(
    clipping: Clipping, optimizer: optax.GradientTransformation, params: optax.Params
) -> WrappedState:
    def is_schedule_free(node: object) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    inner_state = optimizer.init(params)
    nodes = jax.tree.leaves(inner_state, is_leaf=is_schedule_free)
    if clipping.bounds_updates() and any(map(is_schedule_free, nodes)):
        warn(SCHEDULE_FREE_MESSAGE)
    return WrappedState(clipping.make_state(params), inner_state)


def update_wrapped(
    clipping: Clipping,
    optimizer: optax.GradientTransformation,
    grads: optax.Updates,
    state: WrappedState,
    params: optax.Params | None,
    extra_args: Mapping[str, object],
    lr_factor: jax.Array | None = None,
) -> tuple[optax.Updates, WrappedState]:
    """Clip the gradients, run the optimizer, scale its updates by `lr_factor`, and bound them.

    The optimizer also runs on a skipped step, and its results are then discarded.
    """
    policy = clipping.choose_policy()
    grads, clip_state, outcome = clipping.clip(
        policy, grads, state.clip_state, params, extra_args.get("value")
    )
    inner_update = optax.with_extra_args_support(optimizer).update
    skip = jnp.asarray(outcome.skip[0])

    def run_optimizer() -> tuple[optax.Updates, optax.OptState]:
        updates, new_state = inner_update(grads, state.inner_state, params, **extra_args)
        if lr_factor is not None:
            updates = jax.tree.map(lambda update: _scale(update, lr_factor), updates)
        return updates, new_state

    def keep_old_if_skipped(new_state: optax.OptState) -> optax.OptState:
        if not policy.may_skip:
            return new_state
        return jax.tree.map(
            lambda old, new: jnp.where(skip, old, new), state.inner_state, new_state
        )

    has_bound = clipping.bounds_updates()
    if isinstance(skip, jax.core.Tracer) and (policy.may_skip or has_bound):
        updates, inner_state, recomputed = step_with_state_replaced(
            run_optimizer, keep_old_if_skipped, recompute=has_bound
        )
    else:
        updates, inner_state = run_optimizer()
        inner_state, recomputed = keep_old_if_skipped(inner_state), None
    updates, clip_state = clipping.bound(updates, recomputed, clip_state, params, skip)
    if policy.may_skip:
        updates = jax.tree.map(lambda update: _zero_if(skip, update), updates)
    return updates, WrappedState(clip_state, inner_state)


def _scale(update: jax.Array, factor: jax.Array) -> jax.Array:
    return update * factor.astype(update.dtype) if is_float(update) else update


def _zero_if(flag: jax.Array, update: jax.Array) -> jax.Array:
    if update.dtype == jax.dtypes.float0:
        return update
    # Adding -0.0 changes no bit of a weight. Adding 0.0 would turn -0.0 into 0.0.
    return jnp.where(flag, -jnp.zeros((), update.dtype), update)


def wrap(
    optimizer: optax.GradientTransformation,
    rule: Rule | optax.GradientTransformation,
    axis_name: AxisName = None,
    *,
    stacked: str | Sequence[str] = (),
) -> optax.GradientTransformationExtraArgs:
    """Run a rule before `optimizer`, as `optax.chain` would, but with the power to skip a step.

    On a skipped step the updates are zero and the optimizer's state stays as it was. Here
    `nonfinite="auto"` skips NaN or inf, and rules that skip spikes or bound the update work.

    The state has two fields: `clip_state`, and `inner_state`, which is the optimizer's own.

    Args:
        optimizer: Any optax transformation.
        rule: A rule from `clipcore`, or a transformation from this package.
        axis_name: See `transform`.
        stacked: See `transform`.

    >>> import jax.numpy as jnp, optax
    >>> import clipcore, clipcore_jax
    >>> tx = clipcore_jax.wrap(optax.adam(1e-3), clipcore.spike_guard())
    >>> updates, state = tx.update(jnp.array([jnp.nan]), tx.init(jnp.zeros(1)))
    >>> bool(updates == 0), int(clipcore_jax.metrics(state)["skipped_steps"])
    (True, 1)
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"wrap takes an optax optimizer and then a rule, got {optimizer!r} first")
    clipping = getattr(getattr(rule, "update", None), "__self__", None)
    if isinstance(clipping, Clipping):
        rule = clipping.rule
        axis_name = clipping.axis_name if axis_name is None else axis_name
        stacked = stacked or clipping.stacked
    wrapping = _Wrapping(Clipping(rule, axis_name, check_stacked(stacked)), optimizer)
    return optax.GradientTransformationExtraArgs(wrapping.init, wrapping.update)
