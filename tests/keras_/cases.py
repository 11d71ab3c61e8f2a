"""`ClippedOptimizer` on whichever back end Keras has. test_back_ends.py runs this on each."""

import contextlib
import copy
import csv
import importlib.util
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import clipcore
import clipcore_keras
from clipcore_keras import ClipMetrics, ClippedOptimizer
from compatibility import runs, scenarios
from compatibility.check import check_resumes
from formulas import unclipped
from keras_ import by_hand
from keras_.by_hand import BATCH, RULES, SPIKE, STEPS, X, Y, assert_same, poisoned
from keras_.models import TimesTheLast, compiled, fit, halfway, sgd, values

BACKEND = keras.backend.backend()
IS_OLDEST_KERAS = keras.__version__.startswith("3.10.")
FORMAT_1 = Path(__file__).parents[1] / "data/format_1"
optimizers = keras.optimizers


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"only on {' and '.join(backends)}")


def bad_step_warning():
    """Only PyTorch's fit shows the host each decision."""
    if BACKEND == "torch":
        return pytest.warns(UserWarning, match="NaN or inf")
    return contextlib.nullcontext()


def push(optimizer, weight, *grads):
    for grad in grads:
        optimizer.apply([keras.ops.full(tuple(weight.shape), float(grad))], [weight])
    return weight.numpy().item()


def test_no_other_framework_is_installed():
    present = [
        name for name in ("tensorflow", "jax", "torch", "optax") if importlib.util.find_spec(name)
    ]
    assert present == [os.environ["KERAS_BACKEND"]] == [BACKEND]


# Training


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
        pytest.warns(UserWarning, match="skipped") if "run_eagerly" in mode else bad_step_warning()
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


@pytest.mark.filterwarnings("ignore:a gradient holds")
def test_a_monitors_peak_and_events_reach_the_logs_and_the_keras_file(tmp_path, caplog):
    rule = clipcore.monitor(clipcore.spike_guard())
    model = compiled(ClippedOptimizer(sgd(), [rule]))
    options = {"batch_size": BATCH, "shuffle": False, "verbose": 0}
    logs = model.fit(X, poisoned(2), callbacks=[ClipMetrics()], **options).history
    norms = by_hand.train(by_hand.reference("spike_guard"), poisoned(2))[1]
    assert logs["clip/peak_step"] == [SPIKE + 1]
    assert_allclose(logs["clip/peak_norm"], norms[SPIKE], rtol=1e-4)
    bad, spike = (r.getMessage() for r in caplog.records if r.name == "clipcore")
    assert bad.startswith("clip: step 3 skipped: NaN or inf")
    assert spike.startswith(f"clip: step {SPIKE + 1} clipped")
    assert "body.kernel" in spike
    model.save(tmp_path / "model.keras")
    (loaded,) = keras.saving.load_model(tmp_path / "model.keras").optimizer.gradient_transformers
    assert (loaded.rule, [event["step"] for event in loaded.events()]) == (rule, [3, SPIKE + 1])


def test_an_update_under_the_bound_is_the_stock_optimizers():
    def adamw():
        return optimizers.AdamW(0.05, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=5)

    guarded = ClippedOptimizer(adamw(), [clipcore.clip_update(9)])
    found = fit(compiled(guarded, jit_compile=BACKEND != "torch")).get_weights()
    assert_same(found, fit(compiled(adamw())).get_weights(), atol=1e-6)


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
    with bad_step_warning():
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
    with bad_step_warning():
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


def decay():
    return optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)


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
def test_an_embedding_with_repeated_rows(rule):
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
        found = trained(ClippedOptimizer(optimizers.SGD(1.0), [rule]))
        assert_same(found, [[[0], [0.06], [0.08], [0]]], 1e-7)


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
def test_policies(policy, expected):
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


def test_some_of_the_variables_in_any_order():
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


def test_exclude_from_weight_decay():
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


# Logs


def test_metrics_reach_the_loggers(tmp_path):
    batches = []
    callbacks = [
        ClipMetrics(per_batch=True),
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: batches.append({**logs})),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    if BACKEND == "tensorflow":  # Keras's TensorBoard callback needs TensorFlow.
        callbacks.append(keras.callbacks.TensorBoard(tmp_path, write_graph=False))
    optimizer = ClippedOptimizer(sgd(), [clipcore.autoclip(50), clipcore.no_op()])
    history = fit(compiled(optimizer), epochs=2, callbacks=callbacks).history.history

    norms = by_hand.train(by_hand.median_clip())[1]
    assert_allclose([logs["clip/norm"] for logs in batches[:STEPS]], norms, rtol=1e-4)
    assert_allclose(history["clip/limit"][0], np.median(norms), rtol=1e-4)
    assert history["clip/steps"] == history["clip_2/steps"] == [STEPS, 2 * STEPS]
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [float(row["clip/norm"]) for row in rows] == history["clip/norm"]
    if BACKEND == "tensorflow":
        written = b"".join(path.read_bytes() for path in tmp_path.glob("train/events*"))
        assert written.count(b"epoch_clip/norm") == 2


@pytest.mark.filterwarnings("ignore:the run has nearly stopped learning")
def test_the_callback_reports_a_run_that_makes_no_progress():
    model = compiled(ClippedOptimizer(sgd(), [clipcore.autoclip()]))
    with (
        pytest.warns(UserWarning, match="the step was skipped"),
        pytest.raises(FloatingPointError, match="100 steps in a row"),
    ):
        fit(model, y=Y * np.nan, epochs=9, callbacks=[ClipMetrics()])
    assert_same(model.get_weights(), by_hand.START, 0)


@only_on("jax")
def test_reading_stale_metrics_says_what_to_do():
    clip = clipcore_keras.no_op()
    peek = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: clip.metrics())
    with pytest.raises(RuntimeError, match=r"self\.model\.optimizer"):
        fit(compiled(ClippedOptimizer(sgd(), [clip])), callbacks=[peek])


# Saving


def elaborate():
    rules = [
        clipcore.clip_norm(TimesTheLast(2.0), scope="tensor", exclude="head.bias"),
        clipcore.zclip(warmup_steps=2, response=halfway, max_norm=np.inf),
        clipcore.chain(clipcore.autoclip(70, window=4), RULES["combined"]),
    ]
    inner = optimizers.Adam(decay(), gradient_accumulation_steps=2, loss_scale_factor=8.0)
    return compiled(ClippedOptimizer(inner, rules))


def everything(model):
    states = [clip.state_dict() for clip in model.optimizer.gradient_transformers]
    return [repr(model.optimizer), states, [weight.tolist() for weight in model.get_weights()]]


RESUME = """
import json, os, sys
from launch import hide
hide(os.environ["NOT_INSTALLED"].split())
import keras, clipcore_keras
from keras_.models import fit
model = fit(keras.saving.load_model(sys.argv[1]), start=7)
states = [clip.state_dict() for clip in model.optimizer.gradient_transformers]
print(json.dumps([states, [weight.tolist() for weight in model.get_weights()]]))
"""


@pytest.mark.sweep
def test_a_run_resumes_exactly_from_the_middle_of_an_accumulation(tmp_path):
    model = fit(elaborate(), stop=7)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    straight = everything(fit(model, start=7))
    assert all(state["metrics"]["steps"] == 6 for state in straight[1])

    command = [sys.executable, "-c", RESUME, tmp_path / "model.keras"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == straight[1:]

    resumed = elaborate()
    resumed.optimizer.build(resumed.trainable_variables)
    resumed.load_weights(tmp_path / "model.weights.h5")
    assert everything(fit(resumed, start=7)) == straight
    assert everything(pickle.loads(pickle.dumps(resumed))) == straight


@only_on("tensorflow")
def test_a_tensorflow_checkpoint_carries_the_history(tmp_path):
    import tensorflow as tf

    first, second = (ClippedOptimizer(optimizers.SGD(1.0), [clipcore.autoclip(0)]) for _ in "12")
    push(first, trained := keras.Variable([0.0]), 2)
    second.build([weight := keras.Variable([0.0])])
    path = tf.train.Checkpoint(optimizer=first, weight=trained).write(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(optimizer=second, weight=weight).read(path).assert_consumed()
    assert (push(second, weight, 8), int(second.iterations.numpy())) == (-2 - 2, 2)


def test_format_1_in_a_keras_file_still_loads():
    """One weight, SGD at a rate of 1 with 2 micro-batches, after means of 1 and 3 and then a 20."""
    model = keras.saving.load_model(FORMAT_1 / "model.keras")
    first, *others = model.optimizer.gradient_transformers
    assert repr(first) == repr(clipcore_keras.autoclip(50, window=4, max_norm=np.inf))
    assert [clip.metrics()["steps"] for clip in others] == [2, 2, 2]
    assert push(model.optimizer, model.weights[0], 34) == -(1 + 2 + 3)
    assert first.metrics()["norm"] == 27


@pytest.mark.filterwarnings("ignore:a gradient holds")
@pytest.mark.parametrize(
    ("kind", "version"),
    [(k, v) for v in runs.FORMATS for k in scenarios.of_format(v) if k in scenarios.KERAS],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_releases_files_resume_on_this_back_end(kind, version):
    check_resumes(kind, version)


def test_a_rule_set_between_epochs_acts_once_the_step_is_made_anew():
    class Tighten(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.optimizer.gradient_transformers[0].rule = clipcore.clip_norm(0.25)
            self.model.make_train_function(force=True)

    clip, told = clipcore_keras.clip_norm(9), pytest.warns(UserWarning, match="make_train_function")
    with contextlib.nullcontext() if BACKEND == "torch" else told:
        fit(compiled(ClippedOptimizer(sgd(), [clip])), stop=2, epochs=2, callbacks=[Tighten()])
    assert (clip.metrics()["clipped_norm"], clip.metrics()["steps"]) == (0.25, 4)


def frozen_after_training(rule, **options):
    model = fit(compiled(ClippedOptimizer(sgd(**options), [rule])), stop=4)
    model.get_layer("body").trainable = False
    return model


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2}], ids=str)
@pytest.mark.sweep
def test_a_model_saved_with_a_frozen_layer_loads_with_the_other_layers_history(tmp_path, options):
    model = frozen_after_training(clipcore.autoclip(scope="tensor", exclude="body.bias"), **options)
    model.optimizer.gradient_transformers[0].max_skipped_steps = 7
    model.save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="'body.bias' matches no tensor"):
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    before, after = (m.optimizer.gradient_transformers[0] for m in (model, loaded))
    assert after.state_dict()["history"]["norms"] == before.state_dict()["history"]["norms"][2:]
    assert after.max_skipped_steps == 7
    assert fit(loaded, start=4).optimizer.gradient_transformers[0].metrics()["steps"] > 4


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_a_model_saved_with_every_layer_frozen_loads(tmp_path):
    model = frozen_after_training(clipcore.partition({"head": clipcore.adagc()}))
    model.trainable = False
    model.save(tmp_path / "model.keras")
    assert_same(
        keras.saving.load_model(tmp_path / "model.keras").get_weights(), model.get_weights(), 0
    )


def test_a_copy_of_a_clipper_follows_the_layers_into_a_new_optimizer():
    model = frozen_after_training(clipcore.autoclip(scope="tensor"))
    for trainable, seen in [(False, [6, 6]), (True, [2, 2, 8, 8])]:
        model.get_layer("body").trainable = trainable
        clip = copy.copy(model.optimizer.gradient_transformers[0])
        model.compile(ClippedOptimizer(sgd(), [clip]), "mse")
        fit(model, stop=2)
        assert clip.state_dict()["history"]["seen"] == seen


def test_every_rule_survives_its_config():
    rules = [*RULES.values(), clipcore.no_op(nonfinite="zero")]
    rules.append(clipcore.ema_clip(response=clipcore.mean_clipping))
    config = keras.saving.serialize_keras_object(ClippedOptimizer(sgd(), rules))
    loaded = keras.saving.deserialize_keras_object(json.loads(json.dumps(config, allow_nan=False)))
    assert [clip.rule for clip in loaded.gradient_transformers] == rules


def test_code_is_never_saved_and_unknown_names_are_never_imported():
    def config(response):
        return ClippedOptimizer(sgd(), [clipcore.zclip(response=response)]).get_config()

    def unregistered(score, threshold):
        return threshold

    with pytest.raises(TypeError, match="cannot be saved"):
        config(lambda score, threshold: threshold)
    with pytest.raises(ValueError, match="needs 'unregistered'"):
        ClippedOptimizer.from_config(config(unregistered))
    loaded = ClippedOptimizer.from_config(config(unregistered), {"unregistered": unregistered})
    assert loaded.gradient_transformers[0].rule == clipcore.zclip(response=unregistered)


def test_weights_of_another_rule_are_refused(tmp_path):
    compiled(ClippedOptimizer(sgd(), [clipcore.autoclip()])).save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="criterion 'Percentile'"):
        compiled(ClippedOptimizer(sgd(), [clipcore.zclip()])).load_weights(tmp_path / "model.keras")


def test_a_clippers_state():
    source = clipcore.Clipper(clipcore.autoclip(0))
    source([np.array([2.0])])
    clip = clipcore_keras.autoclip(0)
    clip.load_state_dict(source.state_dict())
    optimizer, weight = ClippedOptimizer(optimizers.SGD(1.0), [clip]), keras.Variable([0.0])
    assert push(optimizer, weight, 8) == -2
    saved, variables = clip.state_dict(), values(optimizer.variables)
    assert saved["history"]["norms"] == [[2, 8]]
    assert pickle.loads(pickle.dumps(clip)).state_dict() == saved
    assert push(ClippedOptimizer(optimizers.SGD(1.0), [copy.copy(clip)]), weight, 8) == -4

    clip.reset()
    assert push(optimizer, weight, 8) == -12
    optimizer.set_weights(variables)
    assert (clip.state_dict(), int(optimizer.iterations.numpy())) == (saved, 1)
    clip.load_state_dict(source.state_dict())
    assert clip.metrics() == source.metrics()


# Refusals


def test_what_cannot_work_is_refused_at_setup():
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


def test_a_run_that_loses_every_step_is_told_by_the_end_of_fit_without_a_callback():
    clip = clipcore_keras.spike_guard()
    clip.max_skipped_steps = None
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(ClippedOptimizer(optimizers.SGD(), [clip]), "mse")
    with pytest.warns(UserWarning, match="steps are lost|a gradient holds") as caught:
        model.fit(np.full((120, 1), np.nan), np.ones((120, 1)), batch_size=1, verbose=0)
    assert any("over half of its steps are lost" in str(each.message) for each in caught)


@pytest.mark.filterwarnings("ignore:a gradient holds")
def test_the_callback_names_statistics_and_moments_that_are_not_finite():
    layers = [keras.layers.BatchNormalization(name="norm"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((1,)), *layers])
    model.compile(ClippedOptimizer(inner := optimizers.Adam(), [clipcore.no_op()]), "mse")
    x = np.arange(8.0)[:, None]
    options = {"batch_size": 4, "verbose": 0, "callbacks": [clipcore_keras.ClipMetrics()]}
    model.fit(x, x, **options)
    with pytest.warns(UserWarning, match="norm/moving_variance"):
        model.fit(np.where(x == 3, np.nan, x), x, **options)
    layers[0].moving_variance.assign([1.0])
    inner.variables[-1].assign([np.inf])
    with pytest.warns(UserWarning, match="the optimizer's state holds NaN or inf, in .*bias"):
        model.fit(x, x, **options)


def test_the_callback_names_a_loss_scaler_that_drops_every_step_but_not_its_first_overflows():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    wrapped = ClippedOptimizer(optimizers.SGD(), [clip := clipcore_keras.spike_guard()])
    model.compile(optimizers.LossScaleOptimizer(wrapped, 2.0**127), "mse")
    x = np.linspace(1, 2, 80)[:, None]
    options = {"batch_size": 1, "verbose": 0, "callbacks": [ClipMetrics()]}
    model.fit(x, 100 * x, **options)
    assert 0 < clip.metrics()["steps"] < len(x)
    with pytest.warns(UserWarning, match="the loss scale is draining") as caught:
        model.fit(x * np.nan, x, epochs=3, **options)
    assert [each.filename for each in caught if "draining" in str(each.message)] == [__file__]
