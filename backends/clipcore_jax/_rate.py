"""The learning rate of an optax optimizer. Without it, a restart of the rate looks like damage."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from clipcore_jax._internals import settings_in


class RateReader:
    """One schedule stands for all. A learning rate that is not found counts as 1."""

    def __init__(self, optimizer: optax.GradientTransformation) -> None:
        self._schedules = settings_in(optimizer, "scale_by_schedule", "step_size_fn")
        # A constant learning rate is a negative scale, since updates are added to the weights.
        scales = settings_in(optimizer, "scale", "step_size")
        self._constants = [each for each in scales if isinstance(each, float) and each < 0]

    def rate(self, before: optax.OptState, after: optax.OptState) -> jax.Array:
        """Of the step between these two states."""
        injected = [node.hyperparams for node in _nodes(after) if hasattr(node, "hyperparams")]
        rates = [each["learning_rate"] for each in injected if "learning_rate" in each]
        if self._schedules:
            counts = [node.count for node in _nodes(before) if _is_a_schedules(node)]
            rates += [self._scheduled(count) for count in counts[:1]]
        constants = [-scale for scale in self._constants]
        rate = jnp.asarray([*rates, *constants, 1.0][0], jnp.float32)
        return jax.lax.stop_gradient(rate.mean())

    def _scheduled(self, count: jax.Array) -> jax.Array:
        """A schedule may hold the minus sign of descent, so it is negative if its sign turns."""
        schedule = self._schedules[0]
        rate, early = schedule(count), schedule(0 * count) + schedule(0 * count + 1)
        return jnp.where(rate * jnp.sign(early) < 0, -jnp.abs(rate), jnp.abs(rate))


def _is_a_schedules(node: object) -> bool:
    return isinstance(node, optax.ScaleByScheduleState)


def _nodes(state: optax.OptState) -> list[Any]:
    return jax.tree.leaves(
        state, lambda node: _is_a_schedules(node) or hasattr(node, "hyperparams")
    )
