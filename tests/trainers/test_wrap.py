import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import clipcore
import clipcore_jax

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


def test_it_equals_a_hand_written_loop_survives_a_nan_and_resumes():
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
    found, state = train(tx, data)
    assert_allclose(found["w"], params["w"], rtol=1e-5)
    assert not np.allclose(found["w"], train(ADAMW, DATA)[0]["w"], rtol=1e-2)
    assert_allclose(clipcore_jax.state_dict(tx, state)["history"]["norms"], [norms], rtol=1e-5)
    saved = flax.serialization.to_state_dict(train(tx, data[:6]))
    assert set(saved["1"]) == {"clip_state", "inner_state"}  # Users' checkpoints have these keys.
    restored = flax.serialization.from_state_dict((START, tx.init(START)), saved)
    assert bits(train(tx, data[6:], restored)) == bits((found, state))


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


def test_mistakes_name_their_fix():
    with pytest.raises(ValueError, match=r"clipcore_jax\.wrap"):
        optax.chain(clipcore_jax.skip_spikes(), ADAMW).init(START)
    with pytest.raises(TypeError, match="and then a rule"):
        clipcore_jax.wrap(clipcore.no_op(), ADAMW)
