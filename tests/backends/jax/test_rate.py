"""Finding the learning rate of an optax optimizer."""

import jax
import jax.numpy as jnp
import optax
import pytest

import clipcore_jax


def test_the_learning_rate_is_found_in_schedules_and_injected_settings():
    schedule = optax.linear_schedule(0.5, 0, 5)
    parts = {"a": optax.adamw(schedule), "b": optax.set_to_zero()}
    for optimizer in [
        optax.chain(optax.zero_nans(), optax.partition(parts, {"x": "a", "y": "b"})),
        optax.inject_hyperparams(optax.sgd)(schedule),
    ]:
        guarded = clipcore_jax.Guard(optimizer, "no_op").optimizer
        params = {"x": jnp.ones(2), "y": jnp.ones(2)}
        update = jax.jit(guarded.update)
        state = update(params, update(params, guarded.init(params), params)[1], params)[1]
        assert state.guard_rate == pytest.approx(0.4)
