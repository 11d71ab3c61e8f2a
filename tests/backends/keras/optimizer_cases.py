"""`ClippedOptimizer` on whichever back end Keras has. test_back_ends.py runs this on each."""

import contextlib
import importlib.util
import os

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import clipcore
import clipcore_keras
from clipcore_keras import ClipMetrics, ClippedOptimizer
from formulas import unclipped
from keras_ import by_hand
from keras_.by_hand import BATCH, RULES, SPIKE, STEPS, X, Y, assert_same, poisoned
from keras_.models import (
    BACKEND,
    compiled,
    decay,
    fit,
    only_on,
    push,
    sgd,
    values,
)

IS_OLDEST_KERAS = keras.__version__.startswith("3.10.")
optimizers = keras.optimizers


def nonfinite_step_warning():
    """Expect a warning on PyTorch, where alone `fit` shows the host each decision."""
    if BACKEND == "torch":
        return pytest.warns(UserWarning, match="NaN or inf")
    return contextlib.nullcontext()


def test_no_other_framework_is_installed():
    present = [
        name for name in ("tensorflow", "jax", "torch", "optax") if importlib.util.find_spec(name)
    ]
    assert present == [os.environ["KERAS_BACKEND"]] == [BACKEND]


@pytest.mark.parametrize("name", RULES)
def test_each_rule_equals_a_hand_written_loop(name):
    model = fit(compiled(ClippedOptimizer(sgd(), [RULES[name]])))
    expected, norms = by_hand.train(by_hand.reference(name))
    assert_same(model.get_weights(), expected)
    assert by_hand.distance(expected, by_hand.train(unclipped)[0]) > 0.1
    metrics = model.optimizer.gradient_transformers[0].metrics()
    assert metrics["steps"] == len(norms) == STEPS
    assert metrics["skipped_steps"] == (name in by_hand.SKIPPING)
    assert int(model.optimizer.iterations.numpy()) == STEPS - metrics["skipped_steps"]


# JAX compiles by default, and its eager steps are covered by the cases that call `push`.
MODES = [{"jit_compile": True}, {"run_eagerly": True}]
if IS_OLDEST_KERAS and BACKEND == "torch":  # torch.compile fails in its own loss code.
    MODES = MODES[1:]


@pytest.mark.parametrize("mode", MODES[:1] if BACKEND == "jax" else MODES, ids=str)
def test_a_nan_is_survived_in_each_mode(mode):
    clip, stance = clipcore_keras.autoclip(50), contextlib.nullcontext()
    if BACKEND == "torch":
        import torch

        stance = torch.compiler.set_stance(force_backend="aot_eager")  # Needs no C++ compiler.
    warns = (
        pytest.warns(UserWarning, match="skipped")
        if "run_eagerly" in mode
        else nonfinite_step_warning()
    )
    with stance, warns:
        model = fit(compiled(ClippedOptimizer(sgd(), [clip]), **mode), y=poisoned(3))
    expected, norms = by_hand.train(by_hand.median_clip(), poisoned(3))
    assert_same(model.get_weights(), expected)
    assert_allclose(clip.state_dict()["history"]["norms"], [norms[:3] + norms[4:]], rtol=1e-4)
    assert [clip.metrics()[key] for key in ("nonfinite_steps", "skipped_steps")] == [1, 1]


def test_averages_take_in_the_bounded_weights_with_accumulation_and_a_loss_scale():
    options = {"gradient_accumulation_steps": 2, "loss_scale_factor": 4.0}
    inner = optimizers.SGD(1e3, use_ema=True, ema_momentum=0.5, **options)
    clip = clipcore_keras.clip_update(0.5)
    assert_allclose(
        push(ClippedOptimizer(inner, [clip]), keras.Variable([8.0]), 4, 4, 4, 4), 2, 1e-6
    )
    # Each micro-batch adds to the average: 8, 4, 4 and then 2.
    assert_allclose(values(inner._model_variables_moving_average), 3, 1e-6)
    assert_allclose(clip.metrics()["update_ratio"], 250, 1e-6)


def test_an_update_under_the_bound_is_the_stock_optimizers():
    def adamw():
        return optimizers.AdamW(0.05, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=5)

    guarded = ClippedOptimizer(adamw(), [clipcore.clip_update(9)])
    actual = fit(compiled(guarded, jit_compile=BACKEND != "torch")).get_weights()
    assert_same(actual, fit(compiled(adamw())).get_weights(), atol=1e-6)


def test_an_embeddings_update_is_bounded_in_mixed_precision():
    table = keras.layers.Embedding(4, 1, "ones", dtype="mixed_bfloat16")
    model = keras.Sequential([keras.Input((), dtype="int32"), table])
    model.compile(ClippedOptimizer(optimizers.SGD(1e3), [clipcore.step_guard(0.001)]), "mse")
    model.train_on_batch(np.array([2, 2]), np.zeros((2, 1)))
    assert_allclose(model.get_weights()[0].ravel(), [1, 1, 0.998, 1], rtol=1e-6)


def test_a_skipped_step_changes_nothing():
    inner = optimizers.AdamW(0.05, weight_decay=0.1, use_ema=True)
    model = compiled(ClippedOptimizer(inner, [RULES["skip_spikes"]]))

    def changes_anything(step, y):
        before = values([*model.weights, *inner.variables])
        model.train_on_batch(*(a[step * BATCH : (step + 1) * BATCH] for a in (X, y)))
        pairs = zip(before, values([*model.weights, *inner.variables]), strict=True)
        return any(a.tobytes() != b.tobytes() for a, b in pairs)

    model.optimizer.build(model.trainable_variables)
    with nonfinite_step_warning():
        skipped = [step for step in range(STEPS) if not changes_anything(step, poisoned(2))]
    assert skipped == [2, SPIKE]


@only_on("jax")
def test_on_a_gpu_a_step_is_skipped_without_a_branch(monkeypatch):
    import jax

    from lowered import slow_on_a_gpu

    optimizer = ClippedOptimizer(optimizers.SGD(1.0, momentum=0.5), [clipcore.clip_norm(2)])
    optimizer.build([keras.Variable([0.0])])
    state, weights = [variable.value for variable in optimizer.variables], [np.zeros(1, "f")]
    assert slow_on_a_gpu(optimizer.stateless_apply, state, weights, weights) == []

    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cuda, **others: cuda())
    step = jax.jit(lambda *arguments: optimizer.stateless_apply(*arguments))
    for grad, expected in [(8, -2), (np.nan, -2), (1, -4)]:
        weights, state = step(state, [np.full(1, grad, "f")], weights)
        assert weights[0] == expected


@pytest.mark.parametrize("scale", [None, 1024.0])
def test_the_rule_sees_the_unscaled_mean_of_the_micro_batches(scale):
    clip = clipcore_keras.autoclip(50)
    inner = sgd(gradient_accumulation_steps=2, loss_scale_factor=scale)
    with nonfinite_step_warning():
        model = fit(compiled(ClippedOptimizer(inner, [clip])), y=poisoned(2))
    expected, norms = by_hand.train(by_hand.median_clip(), poisoned(2), batch=2 * BATCH)
    assert_same(model.get_weights(), expected)
    assert_allclose(clip.state_dict()["history"]["norms"], [norms[:1] + norms[2:]], rtol=1e-4)
    assert (clip.metrics()["steps"], int(model.optimizer.iterations.numpy())) == (6, 5)


def test_opposite_micro_batches_cancel_before_clipping():
    clip = clipcore_keras.clip_norm(1.0)
    optimizer = ClippedOptimizer(optimizers.SGD(1.0, gradient_accumulation_steps=2), [clip])
    assert push(optimizer, keras.Variable([0.0]), 10, -9) == -0.5
    assert clip.metrics()["steps"] == 1


SETTINGS = {
    "schedule": lambda: optimizers.Adam(decay(), use_ema=True, ema_overwrite_frequency=5),
    "accumulation": lambda: optimizers.Adam(
        decay(), gradient_accumulation_steps=3, use_ema=True, ema_momentum=0.7
    ),
    "overwriting": lambda: sgd(
        gradient_accumulation_steps=2, use_ema=True, ema_momentum=0.7, ema_overwrite_frequency=4
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_no_op_equals_the_stock_optimizer(name):
    wrapped = fit(compiled(ClippedOptimizer(SETTINGS[name](), [clipcore.no_op()])))
    assert_same(wrapped.get_weights(), fit(compiled(SETTINGS[name]())).get_weights(), 2e-6)


def test_every_stock_optimizer_gets_the_clipped_gradient():
    kinds = [getattr(optimizers, name) for name in dir(optimizers)]
    wrappers = ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
    kinds = [k for k in kinds if isinstance(k, type) and issubclass(k, optimizers.Optimizer)]
    kinds = [kind for kind in kinds if kind.__name__ not in wrappers]
    if IS_OLDEST_KERAS and BACKEND == "tensorflow":  # Its Muon fails there without clipcore too.
        kinds.remove(optimizers.Muon)
    assert len(kinds) >= 12
    grad = keras.ops.array([[2.0, -2.0], [2.0, 2.0]])
    for kind in kinds:
        ours, stock = (keras.Variable([[1.0, 2.0], [3.0, 5.0]], name="w") for _ in range(2))
        wrapped, plain = ClippedOptimizer(kind(0.1), [clipcore.clip_norm(1.0)]), kind(0.1)
        for size in (1.0, 0.125):
            wrapped.apply([grad * size], [ours])
            plain.apply([grad * min(size, 0.25)], [stock])
        assert ours.numpy().tolist() == stock.numpy().tolist(), kind


@pytest.mark.parametrize("rule", [None, clipcore.clip_norm(0.1)], ids=["no_op", "clip_norm"])
def test_repeated_rows_of_an_embedding_are_summed_before_clipping(rule):
    def trained(optimizer):
        model = keras.Sequential([keras.Input((3,)), keras.layers.Embedding(4, 1)])
        model.set_weights([np.zeros((4, 1))])
        model.compile(optimizer, "mse")
        model.fit(np.array([[1, 1, 2]]), np.array([[[3.0], [1.5], [6.0]]]), verbose=0)
        return model.get_weights()

    if rule is None:
        wrapped = ClippedOptimizer(optimizers.Adam(0.1), [clipcore.no_op()])
        assert_same(trained(wrapped), trained(optimizers.Adam(0.1)), 0)
    else:  # The rows' gradients are -3 and -4.
        actual = trained(ClippedOptimizer(optimizers.SGD(1.0), [rule]))
        assert_same(actual, [[[0], [0.06], [0.08], [0]]], 1e-7)


@pytest.fixture
def float16():
    keras.config.set_dtype_policy("mixed_float16")
    yield
    keras.config.set_dtype_policy("float32")


def test_mixed_float16_unscales_first_and_backs_off(float16, tmp_path):
    clip = clipcore_keras.autoclip(50)
    wrapped = ClippedOptimizer(sgd(), [clip])
    assert compiled(wrapped).optimizer.inner_optimizer is wrapped
    model = fit(compiled(optimizers.LossScaleOptimizer(wrapped, 256.0)), y=poisoned(3))
    expected, norms = by_hand.train(by_hand.median_clip(), poisoned(3))
    assert_same(model.get_weights(), expected, 0.01)
    assert_allclose(clip.state_dict()["history"]["norms"], [norms[:3] + norms[4:]], rtol=0.02)
    assert float(model.optimizer.scale_loss(1.0)) == 128

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert loaded.inner_optimizer.gradient_transformers[0].state_dict() == clip.state_dict()
    assert_same(values(loaded.variables), values(model.optimizer.variables), 0)


@pytest.mark.parametrize("scaled", [False, True])
def test_callbacks_reach_the_stock_optimizer(scaled):
    def run(wrap):
        optimizer = wrap(sgd(use_ema=True, ema_momentum=0.5))
        model = compiled(optimizers.LossScaleOptimizer(optimizer, 4.0) if scaled else optimizer)
        plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=1e9)
        callbacks = [plateau, keras.callbacks.SwapEMAWeights(swap_on_epoch=True)]
        fit(model, stop=3, epochs=3, callbacks=callbacks)
        assert_allclose(model.history.history["learning_rate"], [0.05, 0.05, 0.005], rtol=1e-6)
        return model.get_weights()

    wrapped = run(lambda inner: ClippedOptimizer(inner, [clipcore.no_op()]))
    assert_same(wrapped, run(lambda inner: inner), 1e-6)


def test_rules_run_in_order_and_any_may_skip():
    first, second = clipcore_keras.clip_value(4, nonfinite="keep"), clipcore_keras.clip_norm(3)
    optimizer, weight = (
        ClippedOptimizer(optimizers.SGD(1.0), [first, second]),
        keras.Variable([0.0]),
    )
    assert push(optimizer, weight, 9) == -3
    assert (first.metrics()["norm"], second.metrics()["norm"]) == (9, 4)
    with pytest.warns(UserWarning, match="NaN or inf"):
        assert push(optimizer, weight, "inf") == -3


@pytest.mark.parametrize(("policy", "expected"), [("zero", -1.5), ("keep", np.nan), ("skip", -1)])
def test_each_nonfinite_policy_is_honoured(policy, expected):
    optimizer = ClippedOptimizer(optimizers.SGD(1.0, 0.5), [clipcore.no_op(nonfinite=policy)])
    with pytest.warns(UserWarning, match="NaN or inf"):
        assert_allclose(push(optimizer, keras.Variable([0.0]), 1, "nan"), expected)


def test_finite_gradients_whose_squares_overflow_are_clipped():
    clip = clipcore_keras.clip_norm(1.0)
    model = fit(compiled(ClippedOptimizer(sgd(), [clip])), stop=1, y=Y * 1e25)
    expected, norms = by_hand.train(lambda g, _: [a / by_hand.norm(g) for a in g], Y[:BATCH] * 1e25)
    assert_same(model.get_weights(), expected)
    assert_allclose(clip.metrics()["norm"], norms[0], rtol=1e-5)


def test_raise_stops_before_the_update_or_is_refused():
    rule = clipcore.autoclip(nonfinite="raise")
    if BACKEND == "jax":
        with pytest.raises(ValueError, match="cannot be honoured"):
            ClippedOptimizer(sgd(), [rule])
        return
    model = compiled(ClippedOptimizer(sgd(), [rule]), jit_compile=False)
    with pytest.raises(Exception, match="a gradient holds NaN or inf"):
        fit(model, y=poisoned(0))
    assert_same(model.get_weights(), by_hand.START, 0)
    if BACKEND == "tensorflow":
        with pytest.raises(ValueError, match="jit_compile=True"):
            fit(compiled(ClippedOptimizer(sgd(), [rule]), jit_compile=True))


def test_a_step_may_pass_some_of_the_variables_in_any_order():
    a, b, c = (keras.Variable([0.0], name=name) for name in "abc")
    optimizer = ClippedOptimizer(optimizers.SGD(1.0), [clipcore.autoclip(0, scope="tensor")])
    optimizer.build([a, b, c])
    one, two, nine = (keras.ops.array([size]) for size in (1.0, 2.0, 9.0))
    optimizer.apply([two, one, one], [b, a, a])
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        optimizer.apply([nine, nine, None])
    assert [v.numpy().item() for v in (a, b, c)] == [-2, -4, 0]
    assert float(nine[0]) == 9
    with pytest.raises(ValueError, match="two gradients"):
        optimizer.apply([one, two], [a, a])


@pytest.mark.parametrize("steps", [None, 2])
def test_a_float8_scale_is_no_gradient(steps):
    weight, scale = keras.Variable([0.0]), keras.Variable([1.0])
    scale.overwrite_with_gradient = True
    inner = optimizers.SGD(1.0, gradient_accumulation_steps=steps)
    optimizer = ClippedOptimizer(inner, [clipcore.clip_norm(2.0)])
    for new_scale in [70.0, 50.0][: steps or 1]:
        optimizer.apply([keras.ops.array([4.0]), keras.ops.array([new_scale])], [weight, scale])
    assert (weight.numpy().item(), scale.numpy().item()) == (-2, 70)


def test_exclude_from_weight_decay_reaches_the_stock_optimizer():
    optimizer = ClippedOptimizer(optimizers.SGD(1.0, weight_decay=0.5), [clipcore.no_op()])
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    weights = [keras.Variable([4.0], name=name) for name in ("kernel", "bias")]
    optimizer.apply([keras.ops.ones(1)] * 2, weights)
    assert [weight.numpy().item() for weight in weights] == [1, 3]


@pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="only on newer releases")
def test_a_multi_optimizer_shares_one_norm():
    def parts(other):
        mapping = optimizers.OptimizerMap(optimizers.SGD(1.0), {"b": other})
        return ClippedOptimizer(optimizers.MultiOptimizer(mapping), [clipcore.clip_norm(2.5)])

    a, b = keras.Variable([0.0], name="a"), keras.Variable([0.0], name="b")
    optimizer = parts(optimizers.SGD(2.0))
    optimizer.apply([keras.ops.array([3.0]), keras.ops.array([4.0])], [a, b])
    assert (a.numpy().item(), b.numpy().item(), len(optimizer.optimizers)) == (-1.5, -4, 2)
    with pytest.raises(ValueError, match="after clipping"):
        parts(sgd(gradient_accumulation_steps=2))


def test_a_rule_set_between_epochs_acts_once_the_step_is_made_anew():
    class Tighten(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.optimizer.gradient_transformers[0].rule = clipcore.clip_norm(0.25)
            self.model.make_train_function(force=True)

    clip, warns = (
        clipcore_keras.clip_norm(9),
        pytest.warns(UserWarning, match="make_train_function"),
    )
    with contextlib.nullcontext() if BACKEND == "torch" else warns:
        fit(compiled(ClippedOptimizer(sgd(), [clip])), stop=2, epochs=2, callbacks=[Tighten()])
    assert (clip.metrics()["clipped_norm"], clip.metrics()["steps"]) == (0.25, 4)


def test_invalid_optimizers_and_rules_are_refused_at_setup():
    rule, used = clipcore.autoclip(), clipcore_keras.autoclip()
    wrapped, built = ClippedOptimizer(sgd(), [used]), sgd(gradient_accumulation_steps=2)
    built.build([keras.Variable([0.0])])
    for inner, rules, reason in [
        ("adam", [rule], "must be a Keras 3 optimizer"),
        (optimizers.LossScaleOptimizer(sgd()), [rule], "scaled gradients"),
        (wrapped, [rule], "in one ClippedOptimizer"),
        (built, [rule], "before it is built"),
        (sgd(), [], "must be a list"),
        (sgd(), rule, "must be a list"),
        (sgd(), [lambda pairs: pairs], "expected a rule"),
        (sgd(), [used], "in use already"),
    ]:
        with pytest.raises((TypeError, ValueError), match=reason):
            ClippedOptimizer(inner, rules)
    with pytest.warns(UserWarning, match=r"global_clipnorm=1\.0"):
        ClippedOptimizer(sgd(global_clipnorm=1.0), [rule])
    with pytest.raises(ValueError, match=r"'haed' matches no tensor.*head"):
        fit(compiled(ClippedOptimizer(sgd(), [clipcore.autoclip(exclude="haed")])))
    with pytest.raises(ValueError, match="nothing is being clipped"):
        fit(compiled(sgd()), callbacks=[ClipMetrics()])


def test_a_run_that_loses_every_step_warns_by_the_end_of_fit_without_a_callback():
    clip = clipcore_keras.spike_guard()
    clip.max_skipped_steps = None
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(ClippedOptimizer(optimizers.SGD(), [clip]), "mse")
    with pytest.warns(UserWarning, match="steps are lost|a gradient holds") as caught:
        model.fit(np.full((120, 1), np.nan), np.ones((120, 1)), batch_size=1, verbose=0)
    assert any("over half of its steps are lost" in str(warning.message) for warning in caught)
