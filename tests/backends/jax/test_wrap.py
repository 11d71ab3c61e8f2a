"""`wrap`, which skips steps and bounds updates around an optimizer."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import clipcore
import clipcore_jax
from updates import ByHand

DATA = np.random.default_rng(0).normal(size=(12, 4, 3)).astype("f")
DATA[3::4, :, -1] *= 30
START = {"w": jnp.array([0.5, -0.5]), "unused": jnp.array([-0.0])}
ADAMW = optax.adamw(optax.linear_schedule(0.1, 0.01, 12))


def gradient(params, batch):
    return jax.grad(lambda p: jnp.mean((batch[:, :-1] @ p["w"] - batch[:, -1]) ** 2))(params)


def train(tx, data, carry=None):
    def step(carry, batch):
        params, state = carry
        updates, state = tx.update(gradient(params, batch), state, params, unused_extra=1)
        return (optax.apply_updates(params, updates), state), None

    return jax.jit(lambda c: jax.lax.scan(step, c, data)[0])(carry or (START, tx.init(START)))


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


def test_wrap_equals_a_hand_written_loop_survives_a_nan_and_resumes():
    data = DATA.copy()
    data[5, 0, 0] = np.nan
    params, state, norms = START, ADAMW.init(START), []
    for batch in np.delete(data, 5, axis=0):
        grads = gradient(params, batch)
        norms.append(float(jnp.linalg.norm(grads["w"])))
        grads, _ = optax.clip_by_global_norm(np.percentile(norms, 30)).update(grads, ())
        updates, state = ADAMW.update(grads, state, params)
        params = optax.apply_updates(params, updates)

    tx = clipcore_jax.wrap(ADAMW, clipcore_jax.autoclip(30))
    trained, state = train(tx, data)
    assert_allclose(trained["w"], params["w"], rtol=1e-5)
    assert not np.allclose(trained["w"], train(ADAMW, DATA)[0]["w"], rtol=1e-2)
    assert_allclose(clipcore_jax.state_dict(tx, state)["history"]["norms"], [norms], rtol=1e-5)
    saved = flax.serialization.to_state_dict(train(tx, data[:6]))
    assert set(saved["1"]) == {"clip_state", "inner_state"}  # Users' checkpoints have these keys.
    restored = flax.serialization.from_state_dict((START, tx.init(START)), saved)
    assert bits(train(tx, data[6:], restored)) == bits((trained, state))


def test_no_op_equals_the_stock_optimizer():
    wrapped = train(clipcore_jax.wrap(ADAMW, clipcore.no_op()), DATA)[0]
    assert_allclose(wrapped["w"], train(ADAMW, DATA)[0]["w"], rtol=1e-6)


@pytest.mark.parametrize("factor", [np.nan, 1e4])
def test_a_skipped_step_changes_no_bit(factor):
    tx = clipcore_jax.wrap(ADAMW, clipcore.skip_spikes(warmup_steps=3))
    params, state = train(tx, DATA[:3])
    params = {**params, "unused": START["unused"]}
    after, new_state = train(tx, DATA[4:5] * factor, (params, state))
    assert bits((after, new_state.inner_state)) == bits((params, state.inner_state))
    metrics = clipcore_jax.metrics(new_state)
    assert (metrics["skipped_steps"], metrics["clipped_norm"]) == (1, 0)


def test_errors_about_wrap_name_their_fix():
    with pytest.raises(ValueError, match=r"clipcore_jax\.wrap"):
        optax.chain(clipcore_jax.skip_spikes(), ADAMW).init(START)
    with pytest.raises(TypeError, match="and then a rule"):
        clipcore_jax.wrap(clipcore.no_op(), ADAMW)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(0.1, mu_dtype=jnp.bfloat16),
        optax.sgd(0.1, momentum=0.9, nesterov=True),
        optax.MultiSteps(optax.lion(0.1), 2).gradient_transformation(),
        optax.inject_hyperparams(optax.adafactor, "min_dim_size_to_factor")(0.1),
        optax.chain(optax.add_noise(0.1, 0.5, 0), optax.contrib.muon(0.1)),
    ],
    ids=["adamw", "sgd", "MultiSteps", "adafactor", "noisy muon"],
)
def test_a_compiled_wrap_takes_the_optimizers_own_steps_and_bounds_them(optimizer):
    rng, by_hand = np.random.default_rng(0), ByHand()
    shapes = {"large": (256, 256), "larger": (256, 300), "bias": (3,)}
    params = {name: jnp.asarray(rng.normal(size=shape)) for name, shape in shapes.items()}
    tx = clipcore_jax.wrap(optimizer, clipcore.clip_update())
    state, inner = tx.init(params), optimizer.init(params)
    update, plain = jax.jit(tx.update), jax.jit(optimizer.update)
    for step in range(5):
        grads = {name: jnp.asarray(rng.normal(size=shape)) for name, shape in shapes.items()}
        expected = params
        if step == 2:
            grads["bias"] *= np.nan
        else:
            changes, inner = plain(grads, inner, params)
            expected = by_hand(params, optax.apply_updates(params, changes))
        changes, state = update(grads, state, params)
        params = optax.apply_updates(params, changes)
        for name in shapes:
            assert_allclose(params[name], expected[name], atol=2e-5)


def test_a_compiled_wrap_runs_side_effects_once_and_can_be_batched_and_differentiated():
    calls, params = [], jnp.ones(2)
    with_side_effect = optax.stateless(
        lambda u, _: jax.debug.callback(lambda: calls.append(1)) or u
    )

    def first_update(lr, *more):
        tx = clipcore_jax.wrap(optax.chain(optax.adam(lr), *more), clipcore.step_guard(0.5))
        return tx.update(params, tx.init(params), params)[0][0]

    jax.jit(lambda: first_update(1.0, with_side_effect))()
    jax.effects_barrier()
    assert calls == [1]
    result = jax.jit(jax.vmap(jax.value_and_grad(first_update)))(jnp.array([0.1, 9.0]))
    assert_allclose(result, [[-0.1, -0.5], [-1, 0]], atol=1e-4)


def test_a_schedule_free_optimizer_is_named_only_under_a_bound():
    optimizer = optax.contrib.schedule_free_adamw(0.1)
    clipcore_jax.wrap(optimizer, clipcore.spike_guard()).init(jnp.ones(1))
    with pytest.warns(UserWarning, match="keeps its own copy of the weights"):
        clipcore_jax.wrap(optax.chain(optimizer), clipcore.step_guard()).init(jnp.ones(1))
