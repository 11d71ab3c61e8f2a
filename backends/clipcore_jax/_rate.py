"""Finds the learning rate and the momentum of an optax optimizer.

The guard needs the learning rate, or a restart of the schedule would look like damage to the run.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from clipcore._guard._settings import sets_momentum
from clipcore_jax._internals import find_arguments, list_closures


class RateReader:
    """Reads the learning rate from an optimizer's state. Users' pickles name this class.

    If there are several learning rates, the first stands for all. If none is found, it counts as 1.
    """

    def __init__(self, optimizer: optax.GradientTransformation) -> None:
        self._schedules = find_arguments(optimizer, "scale_by_schedule", "step_size_fn")
        # A constant learning rate is a negative scale, since updates are added to the weights.
        scales = find_arguments(optimizer, "scale", "step_size")
        self._constants = [scale for scale in scales if isinstance(scale, float) and scale < 0]

    def read(self, old_state: optax.OptState, new_state: optax.OptState) -> jax.Array:
        """Return the learning rate of the step between these two states."""
        candidates = [
            node.hyperparams["learning_rate"]
            for node in _list_nodes(new_state)
            if "learning_rate" in getattr(node, "hyperparams", ())
        ]
        if self._schedules:
            counts = [node.count for node in _list_nodes(old_state) if _is_schedule_state(node)]
            candidates += [self._evaluate_schedule(count) for count in counts[:1]]
        candidates += [-scale for scale in self._constants]
        lr = jnp.asarray(candidates[0] if candidates else 1.0, jnp.float32)
        return jax.lax.stop_gradient(lr.mean())

    def _evaluate_schedule(self, count: jax.Array) -> jax.Array:
        """Return the schedule's value, which is negative only if its sign has turned.

        A schedule may include the minus sign of descent, so its first two values give its sign.
        """
        schedule = self._schedules[0]
        lr, early = schedule(count), schedule(0 * count) + schedule(0 * count + 1)
        return jnp.where(lr * jnp.sign(early) < 0, -jnp.abs(lr), jnp.abs(lr))


def may_have_momentum(optimizer: optax.GradientTransformation) -> bool:
    """Return False if all of an optimizer's parts are optax's own, and none has momentum."""
    parts = list_closures(optimizer)
    return not parts or any(_part_may_have_momentum(*part) for part in parts)


def _part_may_have_momentum(function: Any, closure: dict[str, Any]) -> bool:
    if not _is_from_optax(function):
        # A user's schedule takes one argument. Anything else may be a user's own update.
        return bool(function.__code__.co_argcount > 1 or sets_momentum(closure))
    if "numeric_hps" in closure:
        # `inject_hyperparams` builds its optimizer anew at each step, so one is built here to look
        # at. Each schedule is replaced by 1, so that a scheduled momentum counts as a high one.
        factory, scheduled = closure["inner_factory"], dict.fromkeys(closure["sched_hps"], 1.0)
        arguments = closure["numeric_hps"] | closure["other_hps"] | scheduled
        return not _is_from_optax(factory) or may_have_momentum(factory(**arguments))
    if function.__qualname__.startswith(("trace.", "ema.")):  # These call their momentum `decay`.
        return sets_momentum({"momentum": closure.get("decay")})
    return sets_momentum(closure)


def _is_from_optax(function: object) -> bool:
    return str(function.__module__).startswith("optax.")


def _is_schedule_state(node: object) -> bool:
    return isinstance(node, optax.ScaleByScheduleState)


def _list_nodes(state: optax.OptState) -> list[Any]:
    """Flatten a state down to the states of schedules and of `inject_hyperparams`."""
    return jax.tree.leaves(
        state, lambda node: _is_schedule_state(node) or hasattr(node, "hyperparams")
    )
