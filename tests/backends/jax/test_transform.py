"""`transform`, alone and inside optax's own combinators."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import clipcore
import clipcore_jax
from jax_steps import PARAMS, feed


def test_a_clipper_chained_with_adam_equals_adam_on_clipped_gradients():
    out, state = feed(optax.chain(clipcore_jax.autoclip(50), optax.adam(0.1)), [1, 3, 100])
    assert_allclose(out, feed(optax.adam(0.1), [1, 2, 3])[0], rtol=1e-6)
    assert optax.tree_utils.tree_get(state, "count") == 3
    assert jax.jit(clipcore_jax.metrics)(state)["limit"] == 3


def test_a_transformation_can_be_pickled_and_takes_extra_arguments():
    tx = pickle.loads(pickle.dumps(clipcore_jax.clip_norm(1)))
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    assert tx.update({"w": jnp.array([4.0])}, tx.init(PARAMS), value=1)[0]["w"] == 1


def test_a_clipper_works_under_masked_and_multi_transform():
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


def test_an_injected_limit_follows_its_schedule():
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


def test_x64_keeps_the_range_of_float64_and_each_gradients_dtype():
    enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
    with enable_x64(True):
        tx, grads = clipcore_jax.zclip(), [jnp.array([3e200, 4e200]), jnp.ones(1, jnp.float32)]
        updates, _ = jax.jit(tx.update)(grads, tx.init(grads))
        assert_allclose(updates[0], [0.6, 0.8], rtol=1e-14)
        assert updates[1].dtype == jnp.float32


def test_an_nnx_optimizer_clips_saves_and_loads():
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


def test_a_combination_works_in_an_nnx_optimizer_and_on_an_empty_tree():
    tx = clipcore_jax.partition({"bias": clipcore.adagc()}, clipcore.clip_norm(2))
    model = nnx.Linear(1, 1, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.chain(tx, optax.sgd(1)), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda m: 8 * m(jnp.ones(1)).sum())(model))
    assert (model.kernel[...].item(), model.bias[...].item()) == (-2, -1)
    assert clipcore_jax.metrics(optimizer.opt_state)["bias/norm"] == 8
    assert clipcore_jax.metrics(tx.update({}, tx.init({}))[1])["default/steps"] == 1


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
        result = clipcore_jax.metrics(state)
        assert (result["bounded_steps"], result["nonfinite_steps"]) == (1, not last)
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
