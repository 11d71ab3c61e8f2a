"""The limit on the learning rate in JAX. The module too_fast works out the expected values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from numpy.testing import assert_allclose

import clipcore_jax
from clipcore_jax._guarded import read_fall
from too_fast import AFTER_FIRST_STEP, FIRST_FACTOR, LOWEST_LOSS, RATE, START, X, Y


def step(optimizer, tree, scale=1.0):
    params, state = tree
    loss, grads = jax.value_and_grad(lambda w: scale * jnp.mean((X @ w - Y) ** 2))(params)
    updates, state = optimizer.update(grads, state, params)
    return (optax.apply_updates(params, updates), state), loss


class Run:
    def __init__(self, optimizer=None, **options):
        self.guard = clipcore_jax.Guard(optimizer or optax.sgd(RATE), "no_op", **options)
        self.tree = jnp.array(START), self.guard.optimizer.init(jnp.array(START))
        self.step = jax.jit(functools.partial(step, self.guard.optimizer))

    def train(self, steps, scale=1.0):
        for _ in range(steps):
            self.tree, self.loss = self.step(self.tree, scale)
            self.tree = self.guard.check(self.tree, self.loss)
        return self.guard.metrics()["rate_factor"]


@pytest.mark.parametrize("checks_first", [False, True])
def test_a_small_first_step_sets_the_factor_and_the_run_converges(checks_first, caplog):
    run = Run()
    if checks_first:
        run.tree = run.guard.check(run.tree)
    assert run.train(1) == pytest.approx(FIRST_FACTOR, rel=1e-4)
    assert_allclose(run.tree[0], AFTER_FIRST_STEP, rtol=1e-5)
    run.train(150)
    assert run.loss == pytest.approx(LOWEST_LOSS, rel=0.02)
    (line,) = caplog.messages
    assert "instead of 5. " in line


@pytest.mark.parametrize("start", ["skipped", "a learning rate of 0"])
def test_the_small_step_is_the_first_that_moves_the_weights(start):
    lr = RATE if start == "skipped" else optax.linear_schedule(0, RATE, 1)
    run = Run(optax.sgd(lr))
    run.train(1, jnp.nan if start == "skipped" else 1.0)
    assert run.train(1) == pytest.approx(FIRST_FACTOR, rel=1e-4)
    assert_allclose(run.tree[0], AFTER_FIRST_STEP, rtol=1e-5)


def test_only_one_step_is_small_if_no_check_follows():
    run = Run(optax.sgd(0.01))
    tree, _ = run.step(run.tree)
    gradient = 2 * X.T @ (X @ tree[0] - Y) / len(X)
    assert_allclose(run.step(tree)[0][0], tree[0] - 0.01 * gradient, rtol=1e-5)


@pytest.mark.parametrize(("gain", "is_limited"), [(1.0, False), (0.9, True)])
def test_a_deep_normalised_network_is_limited_only_if_it_has_been_trained(gain, is_limited):
    guard, params = clipcore_jax.Guard(optax.sgd(0.01), "no_op"), [jnp.full(4, gain)] * 8
    state = guard.optimizer.init(params)
    updates, state = jax.jit(guard.optimizer.update)(params, state, params)
    guard.check((optax.apply_updates(params, updates), state), 0.1)
    assert (guard.metrics()["rate_factor"] < 1) == is_limited


def test_a_resumed_run_continues_with_its_factor():
    run, resumed = Run(), Run()
    factor = run.train(30)
    resumed.tree = serialization.from_bytes(resumed.tree, serialization.to_bytes(run.tree))
    assert resumed.train(2) == pytest.approx(factor, rel=0.05)
    assert factor < 0.1


def test_a_large_arrays_fall_is_estimated_from_a_sample_and_is_zero_while_it_accumulates():
    rng = np.random.default_rng(0)
    params, grads = (jnp.asarray(rng.normal(size=(300, 300)), "f") for _ in range(2))
    optimizer = clipcore_jax.Guard(optax.MultiSteps(optax.sgd(0.01), 2)).optimizer
    update = jax.jit(optimizer.update)
    _, state = update(grads, optimizer.init(params), params)
    assert (read_fall(state.guard_notes), state.guard_rate) == (0, 0)
    _, state = update(grads, state, params)
    assert read_fall(state.guard_notes) == pytest.approx(0.01 * np.square(grads).sum(), rel=0.1)
