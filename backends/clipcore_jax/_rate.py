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
            rates += [self._schedules[0](count) for count in counts[:1]]
        rate = jnp.asarray([*rates, *self._constants, 1.0][0], jnp.float32)
        return jax.lax.stop_gradient(jnp.abs(rate).mean())


def _is_a_schedules(node: object) -> bool:
    return isinstance(node, optax.ScaleByScheduleState)


def _nodes(state: optax.OptState) -> list[Any]:
    return jax.tree.leaves(
        state, lambda node: _is_a_schedules(node) or hasattr(node, "hyperparams")
    )
