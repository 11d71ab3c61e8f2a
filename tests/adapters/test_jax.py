import math
import pickle
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import clipcore
import clipcore_jax
from updates import ByHand

PARAMS = {"w": jnp.zeros(1)}
FORMAT_1 = Path(__file__).parents[1] / "data/format_1"


def feed(tx, norms, state=None):
    """Run one-element gradients through `tx` in a jitted scan, with the state donated."""

    def step(state, norm):
        updates, state = tx.update({"w": norm[None]}, state, PARAMS)
        return state, updates["w"][0]

    scan = jax.jit(lambda state, norms: jax.lax.scan(step, state, norms), donate_argnums=0)
    state, out = scan(tx.init(PARAMS) if state is None else state, jnp.array(norms, jnp.float32))
    return out.tolist(), state


def test_chained_with_adam_it_equals_adam_on_clipped_gradients():
    out, state = feed(optax.chain(clipcore_jax.autoclip(50), optax.adam(0.1)), [1, 3, 100])
    assert_allclose(out, feed(optax.adam(0.1), [1, 2, 3])[0], rtol=1e-6)
    assert optax.tree_utils.tree_get(state, "count") == 3
    assert jax.jit(clipcore_jax.metrics)(state)["limit"] == 3


def test_it_is_a_picklable_transformation_that_takes_extra_arguments():
    tx = pickle.loads(pickle.dumps(clipcore_jax.clip_norm(1)))
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    assert tx.update({"w": jnp.array([4.0])}, tx.init(PARAMS), value=1)[0]["w"] == 1


def test_every_leaf_of_the_state_is_finite():
    _, state = feed(clipcore_jax.zclip(max_norm=None), [1, math.nan])
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    assert jnp.isnan(clipcore_jax.metrics(state)["norm"])


def test_masked_and_multi_transform():
    grads = {"a": jnp.array([3.0]), "b": jnp.array([4.0])}
    masked = optax.masked(
        clipcore_jax.autoclip(scope="tensor", max_norm=1), {"a": True, "b": False}
    )
    assert jax.jit(masked.update)(grads, masked.init(grads))[0] == {"a": 1, "b": 4}

    unused = clipcore_jax.zclip(scope="tensor")
    parts = {"x": clipcore_jax.clip_norm(1.5), "y": clipcore_jax.clip_value(2), "z": unused}
    tx = optax.multi_transform(parts, {"a": "x", "b": "y"})
    updates, state = jax.jit(tx.update)(grads, tx.init(grads))
    assert updates == {"a": 1.5, "b": 2}
    with pytest.raises(ValueError, match=r"3 clippers.*opt_state\.inner_states\['x'\]"):
        clipcore_jax.metrics(state)
    assert clipcore_jax.metrics(state.inner_states["y"])["norm"] == 4
    with pytest.raises(ValueError, match="no clipcore"):
        clipcore_jax.metrics(optax.adam(1).init(grads))


def test_multi_steps_observes_the_average_once():
    rule = clipcore.autoclip(max_norm=1)
    out, state = feed(optax.MultiSteps(clipcore_jax.transform(rule), 2), [10, -9])
    assert out == [0, 0.5]
    assert clipcore_jax.state_dict(rule, state)["history"]["norms"] == [[0.5]]


def test_apply_if_finite_still_sees_the_overflow():
    inside = optax.apply_if_finite(clipcore_jax.autoclip(0), 5)
    before = optax.chain(clipcore_jax.autoclip(0), optax.apply_if_finite(optax.identity(), 5))
    for tx in (inside, before):
        out, state = feed(tx, [1, math.inf, 8])
        assert out == [1, 0, 1]
        assert optax.tree_utils.tree_get(state, "total_notfinite") == 1


@pytest.mark.parametrize(
    ("name", "settings", "static"),
    [
        ("clip_norm", {"limit": 2.0}, ()),
        ("clip_norm", {"limit": 2.0, "norm_type": math.inf}, ()),
        ("autoclip", {"percentile": 50.0}, "window"),
        ("ema_clip", {"warmup_steps": 2, "warmup_clip": 2.0}, ()),
        ("zclip", {"warmup_steps": 2, "max_norm": 50.0}, ()),
        ("agc", {}, ()),
        ("adagc", {"warmup_steps": 2, "warmup_clip": 2.0}, ()),
        ("clip_value", {"limit": 2}, ()),
    ],
)
def test_injected_hyperparameters_give_the_same_numbers(name, settings, static):
    build, norms = getattr(clipcore_jax, name), [1, 3, 27, 2]
    injected = optax.inject_hyperparams(build, static_args=static)(**settings)
    assert_allclose(feed(injected, norms)[0], feed(build(**settings), norms)[0], rtol=1e-5)


def test_a_scheduled_limit():
    tx = optax.inject_hyperparams(clipcore_jax.clip_norm)(optax.linear_schedule(1, 3, 2))
    assert_allclose(feed(tx, [8, 8, 8])[0], [1, 2, 3], rtol=1e-6)


def test_inject_hyperparams_mistakes_name_their_fix():
    with pytest.raises(ValueError, match=r"static_args=\('window',\)"):
        feed(optax.inject_hyperparams(clipcore_jax.autoclip)(), [1])
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        optax.inject_hyperparams(clipcore_jax.zclip)(0.999).init(jnp.zeros(1, jnp.bfloat16))


@pytest.mark.parametrize(
    "rule",
    [clipcore.clip_norm(1), clipcore.zclip(), clipcore.autoclip(scope="tensor"), clipcore.agc()],
    ids=str,
)
@pytest.mark.sweep
def test_meta_gradients_are_finite_at_zero(rule):
    tx = clipcore_jax.transform(rule)

    def total(w):
        return tx.update({"w": w}, tx.init(PARAMS), PARAMS)[0]["w"].sum()

    assert jax.jit(jax.grad(total))(jnp.zeros(1)) == 1


def test_the_limit_has_a_derivative():
    def total(limit):
        tx = clipcore_jax.clip_norm(limit)
        return tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))[0].sum()

    assert_allclose(jax.grad(total)(1.0), 1.4, rtol=1e-6)


def test_vmap_keeps_runs_apart():
    tx, grads = clipcore_jax.clip_norm(2), {"w": jnp.array([[1.0], [4.0]])}
    updates, state = jax.vmap(tx.update)(grads, jax.vmap(tx.init)(grads))
    assert updates["w"].tolist() == [[1], [2]]
    assert clipcore_jax.metrics(state)["clipped_steps"].tolist() == [0, 1]


def test_integer_parameters_pass_through_and_integer_gradients_do_not():
    params, tx = {"n": jnp.array(1), "w": jnp.ones(1)}, clipcore_jax.clip_norm(1)
    grads = jax.grad(lambda p: 4 * p["w"].sum(), allow_int=True)(params)
    assert tx.update(grads, tx.init(params))[0]["w"] == 1
    with pytest.raises(TypeError, match="int32"):
        tx.update(params, tx.init(params))


def test_x64():
    enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
    with enable_x64(True):
        tx, grads = clipcore_jax.zclip(), [jnp.array([3e200, 4e200]), jnp.ones(1, jnp.float32)]
        updates, _ = jax.jit(tx.update)(grads, tx.init(grads))
        assert_allclose(updates[0], [0.6, 0.8], rtol=1e-14)
        assert updates[1].dtype == jnp.float32


def test_an_nnx_optimizer():
    rule = clipcore.autoclip(0, scope="tensor", exclude="bias")

    def build():
        model = nnx.Linear(1, 1, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        tx = optax.chain(clipcore_jax.transform(rule), optax.sgd(1))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, scale):
        optimizer.update(model, nnx.grad(lambda m: scale * m(jnp.ones(1)).sum())(model))

    model, optimizer = build()
    for scale in (1.0, 8.0):
        step(model, optimizer, scale)
    assert (model.kernel[...].item(), model.bias[...].item()) == (-2, -9)
    assert clipcore_jax.metrics(optimizer.opt_state)["clipped_steps"] == 1

    saved = clipcore_jax.state_dict(rule, optimizer.opt_state, nnx.state(model, nnx.Param))
    assert saved["names"] == ["bias", "kernel"]
    model, optimizer = build()
    optimizer.opt_state = clipcore_jax.load_state_dict(rule, optimizer.opt_state, saved)
    step(model, optimizer, 8.0)
    assert model.kernel[...].item() == -1


@pytest.mark.parametrize(
    "rule", [clipcore.autoclip(50, scope="tensor"), clipcore.clip_norm(3)], ids=str
)
def test_an_orbax_round_trip(rule, tmp_path):
    tx = clipcore_jax.transform(rule)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", feed(tx, [1, 3])[1])
        checkpointer.wait_until_finished()
        out, state = feed(tx, [27], checkpointer.restore(tmp_path / "state", tx.init(PARAMS)))
    assert_allclose(out, 3, rtol=1e-6)
    assert clipcore_jax.metrics(state)["steps"] == 3


def test_format_1_in_flaxs_own_serialization_still_loads():
    """Saved after norms of 1 and 3."""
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


def test_a_combination_in_an_nnx_optimizer_and_on_an_empty_tree():
    tx = clipcore_jax.partition({"bias": clipcore.adagc()}, clipcore.clip_norm(2))
    model = nnx.Linear(1, 1, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.chain(tx, optax.sgd(1)), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda m: 8 * m(jnp.ones(1)).sum())(model))
    assert (model.kernel[...].item(), model.bias[...].item()) == (-2, -1)
    assert clipcore_jax.metrics(optimizer.opt_state)["bias/norm"] == 8
    assert clipcore_jax.metrics(tx.update({}, tx.init({}))[1])["default/steps"] == 1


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


def test_the_compiled_step_has_no_sort_and_no_callback():
    tx = clipcore_jax.autoclip()
    program = jax.jit(tx.update).lower(PARAMS, tx.init(PARAMS)).as_text()
    assert "stablehlo.sort" not in program
    assert "callback" not in program


def test_clip_update_can_be_chained_after_the_optimizer():
    rule = clipcore.partition({"a": clipcore.clip_update(0.1)}, clipcore.clip_update(0.5))
    params = {"a": jnp.ones(1), "b": jnp.ones(1), "nan": jnp.ones(1), "none": None}
    tx = optax.chain(optax.adamw(7.0), clipcore_jax.transform(rule))
    for nan, last in [(1, -0.5), (np.nan, 0)]:
        grads = {**params, "nan": nan * params["nan"]}
        updates, state = jax.jit(tx.update)(grads, tx.init(params), params)
        assert_allclose(np.ravel(jax.tree.leaves(updates)), [-0.1, -0.5, last], rtol=1e-6)
        found = clipcore_jax.metrics(state)
        assert (found["bounded_steps"], found["nonfinite_steps"]) == (1, not last)
    with pytest.raises(ValueError, match="pass params"):
        clipcore_jax.clip_update().update(params, clipcore_jax.clip_update().init(params))


def test_a_bound_takes_a_scheduled_ratio_and_integer_parameters():
    # The oldest optax would cast the ratio to the first parameter's dtype.
    scheduled = optax.inject_hyperparams(clipcore_jax.clip_update, hyperparam_dtype=jnp.float32)
    tx = scheduled(optax.linear_schedule(0.5, 0.25, 1))
    params = {"w": jnp.ones(1), "count": jnp.ones(1, int)}
    state, changes = tx.init(params), {"w": jnp.ones(1), "count": np.zeros(1, jax.dtypes.float0)}
    for expected in (0.5, 0.25):
        updates, state = jax.jit(tx.update)(changes, state, params)
        assert updates["w"] == expected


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
    noting = optax.stateless(lambda u, _: jax.debug.callback(lambda: calls.append(1)) or u)

    def first_update(rate, *more):
        tx = clipcore_jax.wrap(optax.chain(optax.adam(rate), *more), clipcore.step_guard(0.5))
        return tx.update(params, tx.init(params), params)[0][0]

    jax.jit(lambda: first_update(1.0, noting))()
    jax.effects_barrier()
    assert calls == [1]
    found = jax.jit(jax.vmap(jax.value_and_grad(first_update)))(jnp.array([0.1, 9.0]))
    assert_allclose(found, [[-0.1, -0.5], [-1, 0]], atol=1e-4)


def test_a_tensor_that_the_bound_holds_back_is_named_when_the_state_is_read():
    tx, params = clipcore_jax.wrap(optax.sgd(1), clipcore.clip_update()), {"bias": jnp.ones(1)}
    state = jax.lax.fori_loop(0, 200, lambda _, s: tx.update(params, s, params)[1], tx.init(params))
    with pytest.warns(UserWarning, match="holds back bias on"):
        clipcore_jax.state_dict(tx, state, params)


def test_a_schedule_free_optimizer_is_named_only_under_a_bound():
    optimizer = optax.contrib.schedule_free_adamw(0.1)
    clipcore_jax.wrap(optimizer, clipcore.spike_guard()).init(jnp.ones(1))
    with pytest.warns(UserWarning, match="keeps its own copy of the weights"):
        clipcore_jax.wrap(optax.chain(optimizer), clipcore.step_guard()).init(jnp.ones(1))


def test_lookaheads_params_get_an_error_that_says_what_to_pass():
    rule = clipcore.monitor(clipcore.spike_guard())
    both = optax.LookaheadParams.init_synced({"w": jnp.ones(3)})
    state = optax.lookahead(clipcore_jax.wrap(optax.sgd(1), rule), 5, 0.5).init(both)
    assert clipcore_jax.events(rule, state, both.fast) == []
    with pytest.raises(clipcore.StateError, match=r"With lookahead that is params\.fast"):
        clipcore_jax.events(rule, state, both)
