"""`ClipMetrics` on whichever back end Keras has. test_back_ends.py runs this on each."""

import csv

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import clipcore
import clipcore_keras
from clipcore_keras import ClipMetrics, ClippedOptimizer
from keras_ import by_hand
from keras_.by_hand import BATCH, SPIKE, STEPS, X, Y, assert_same, poisoned
from keras_.models import BACKEND, compiled, fit, only_on, sgd

optimizers = keras.optimizers


@pytest.mark.filterwarnings("ignore:a gradient holds")
def test_a_monitors_peak_and_events_reach_the_logs_and_the_keras_file(tmp_path, caplog):
    rule = clipcore.monitor(clipcore.spike_guard())
    model = compiled(ClippedOptimizer(sgd(), [rule]))
    options = {"batch_size": BATCH, "shuffle": False, "verbose": 0}
    logs = model.fit(X, poisoned(2), callbacks=[ClipMetrics()], **options).history
    norms = by_hand.train(by_hand.reference("spike_guard"), poisoned(2))[1]
    assert logs["clip/peak_step"] == [SPIKE + 1]
    assert_allclose(logs["clip/peak_norm"], norms[SPIKE], rtol=1e-4)
    nonfinite, spike = (r.getMessage() for r in caplog.records if r.name == "clipcore")
    assert nonfinite.startswith("clip: step 3 skipped: NaN or inf")
    assert spike.startswith(f"clip: step {SPIKE + 1} clipped")
    assert "body.kernel" in spike
    model.save(tmp_path / "model.keras")
    (loaded,) = keras.saving.load_model(tmp_path / "model.keras").optimizer.gradient_transformers
    assert (loaded.rule, [event["step"] for event in loaded.events()]) == (rule, [3, SPIKE + 1])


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
    assert [warning.filename for warning in caught if "draining" in str(warning.message)] == [
        __file__
    ]
