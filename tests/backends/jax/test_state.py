"""Reading, saving and loading the optax state."""

import math
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose

import clipcore
import clipcore_jax
from jax_steps import PARAMS, feed

FORMAT_1 = Path(__file__).parents[2] / "data/format_1"


def test_every_leaf_of_the_state_is_finite():
    _, state = feed(clipcore_jax.zclip(max_norm=None), [1, math.nan])
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    assert jnp.isnan(clipcore_jax.metrics(state)["norm"])


@pytest.mark.parametrize(
    "rule", [clipcore.autoclip(50, scope="tensor"), clipcore.clip_norm(3)], ids=str
)
def test_a_state_survives_an_orbax_round_trip(rule, tmp_path):
    tx = clipcore_jax.transform(rule)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", feed(tx, [1, 3])[1])
        checkpointer.wait_until_finished()
        out, state = feed(tx, [27], checkpointer.restore(tmp_path / "state", tx.init(PARAMS)))
    assert_allclose(out, 3, rtol=1e-6)
    assert clipcore_jax.metrics(state)["steps"] == 3


def test_format_1_in_flaxs_own_serialization_still_loads():
    """The file was saved after norms of 1 and 3."""
    tx = optax.chain(
        clipcore_jax.autoclip(100, window=4),
        clipcore_jax.ema_clip(r_thresh=13.5, warmup_steps=2),
        clipcore_jax.zclip(max_norm=None, warmup_steps=2, scope="tensor"),
    )
    saved = (FORMAT_1 / "optax_state.msgpack").read_bytes()
    out, _ = feed(tx, [27], flax.serialization.from_bytes(tx.init(PARAMS), saved))
    assert_allclose(out, 2.25, rtol=1e-5)


def test_another_transformation_continues_a_combinations_state():
    def build(percentile):
        return clipcore_jax.chain(clipcore_jax.no_op(), clipcore_jax.autoclip(percentile))

    _, state = feed(optax.chain(build(0), optax.identity()), [1, 3])
    assert feed(optax.chain(build(50), optax.identity()), [8], state)[0] == [3]
    with pytest.raises(clipcore.StateError, match=r"the parts \['0', '1'\]"):
        feed(clipcore_jax.chain(clipcore.clip_norm(1)), [1], build(0).init(PARAMS))
    with pytest.raises(ValueError, match="a part has no axis_name"):
        clipcore.chain(clipcore_jax.transform(clipcore.no_op(), "x"))


def test_a_state_that_was_cast_to_bfloat16_saves_its_values():
    tx, grads = clipcore_jax.spike_guard(), jnp.full(4, 0.25, jnp.bfloat16)
    state = jax.tree.map(
        lambda a: a.astype(grads.dtype) if a.dtype == "float32" else a, tx.init(grads)
    )
    saved = clipcore_jax.state_dict(tx, tx.update(grads, state)[1])
    assert_allclose(saved["history"]["log_mean"], math.log(0.5), rtol=1e-2)
    loaded = clipcore_jax.load_state_dict(tx, state, saved)
    assert clipcore_jax.state_dict(tx, loaded) == saved
    assert loaded.clip_readings.dtype == jnp.bfloat16


@pytest.mark.sweep
def test_a_history_moves_to_a_model_with_other_layers():
    tx, old = clipcore_jax.autoclip(0, scope="tensor"), {"a": jnp.ones(1), "b": jnp.full(1, 2.0)}
    saved = clipcore_jax.state_dict(tx, tx.update(old, tx.init(old))[1], old)
    new = dict.fromkeys("bcd", jnp.full(1, 8.0))
    with pytest.warns(UserWarning, match="of which 1 are among the 3"):
        state = clipcore_jax.load_state_dict(tx, tx.init(new), saved, new)
    assert tx.update(new, state)[0] == {"b": 2, "c": 8, "d": 8}


def test_a_window_of_another_size_is_caught_at_the_next_update():
    saved = flax.serialization.to_bytes(clipcore_jax.autoclip(window=4).init(PARAMS))
    tx = clipcore_jax.autoclip(window=8)
    with pytest.raises(clipcore.StateError, match="load_state_dict"):
        feed(tx, [1], flax.serialization.from_bytes(tx.init(PARAMS), saved))


def test_without_params_per_tensor_state_matches_by_position_and_shape():
    tx = clipcore_jax.autoclip(0, scope="tensor")
    saved = clipcore_jax.state_dict(tx, feed(tx, [2])[1])
    assert (saved["names"], saved["shapes"]) == (None, [[1]])
    assert feed(tx, [8], clipcore_jax.load_state_dict(tx, tx.init(PARAMS), saved))[0] == [2]
    with pytest.raises(clipcore.StateError, match="shape"):
        clipcore_jax.load_state_dict(tx, tx.init(np.zeros(2)), saved)
    with pytest.raises(clipcore.StateError, match="own part"):
        clipcore_jax.state_dict(tx, tx.init(PARAMS), [PARAMS, PARAMS])


def test_a_tensor_that_the_bound_holds_back_is_named_when_the_state_is_read():
    tx, params = clipcore_jax.wrap(optax.sgd(1), clipcore.clip_update()), {"bias": jnp.ones(1)}
    state = jax.lax.fori_loop(0, 200, lambda _, s: tx.update(params, s, params)[1], tx.init(params))
    with pytest.warns(UserWarning, match="holds back bias on"):
        clipcore_jax.state_dict(tx, state, params)


def test_lookaheads_params_get_an_error_that_says_what_to_pass():
    rule = clipcore.monitor(clipcore.spike_guard())
    both = optax.LookaheadParams.init_synced({"w": jnp.ones(3)})
    state = optax.lookahead(clipcore_jax.wrap(optax.sgd(1), rule), 5, 0.5).init(both)
    assert clipcore_jax.events(rule, state, both.fast) == []
    with pytest.raises(clipcore.StateError, match=r"With lookahead that is params\.fast"):
        clipcore_jax.events(rule, state, both)
