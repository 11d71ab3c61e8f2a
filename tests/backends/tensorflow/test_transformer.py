"""`clipcore_tensorflow.GradientTransformer` in training loops and checkpoints."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from numpy.testing import assert_allclose

import clipcore
import clipcore_tensorflow

FORMAT_1 = Path(__file__).parents[2] / "data/format_1"


def clipped(clip, norm):
    return float(clip([(tf.constant([float(norm)]), tf.Variable([0.0]))])[0][0][0])


def embedding_model():
    tf_keras.utils.set_random_seed(0)
    layers = tf_keras.layers
    return tf_keras.Sequential(
        [layers.Embedding(6, 3, input_length=4), layers.Flatten(), layers.Dense(1)]
    )


@pytest.mark.parametrize("mode", [{"run_eagerly": True}, {}, {"jit_compile": True}], ids=str)
def test_fit_equals_a_hand_written_loop(mode):
    rng = np.random.default_rng(0)
    x, y = rng.integers(6, size=(24, 4)), rng.lognormal(sigma=2, size=(24, 1)).astype("f")
    clip = clipcore_tensorflow.autoclip(10)
    model = embedding_model()
    optimizer = tf_keras.optimizers.legacy.Adam(0.1, gradient_transformers=[clip])
    model.compile(optimizer, "mse", **mode)
    model.fit(x, y, batch_size=4, shuffle=False, verbose=0)

    by_hand, optimizer, norms = embedding_model(), tf_keras.optimizers.legacy.Adam(0.1), []
    for start in range(0, 24, 4):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((by_hand(x[start : start + 4]) - y[start : start + 4]) ** 2)
        grads = [tf.convert_to_tensor(g) for g in tape.gradient(loss, by_hand.trainable_weights)]
        norms.append(float(tf.linalg.global_norm(grads)))
        grads, _ = tf.clip_by_global_norm(grads, float(np.percentile(norms, 10)))
        optimizer.apply_gradients(zip(grads, by_hand.trainable_weights, strict=True))

    assert_allclose(clip.state_dict()["history"]["norms"], [norms], rtol=1e-4)
    assert clip.metrics()["clipped_steps"] > 0
    for actual, expected in zip(model.get_weights(), by_hand.get_weights(), strict=True):
        assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_custom_loop_with_keras_3_is_not_retraced(jit_compile):
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="head")])
    optimizer = keras.optimizers.SGD(1.0)
    optimizer.build(model.trainable_variables)
    clip = clipcore_tensorflow.autoclip(0, scope="tensor", exclude="*head.bias")
    kernel = model.get_weights()[0]

    @tf.function(jit_compile=jit_compile)
    def step(scale):
        with tf.GradientTape() as tape:
            loss = scale * tf.reduce_sum(model(tf.ones((1, 1))))
        grads = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(clip(zip(grads, model.trainable_variables, strict=True)))
        return clip.metrics()["norm"]

    assert step(tf.constant(1.0)) == 1
    traces = step.experimental_get_tracing_count()
    assert step(tf.constant(8.0)) == 8
    assert step.experimental_get_tracing_count() == traces
    assert_allclose([w.item() for w in model.get_weights()], [kernel.item() - 2, -9], rtol=1e-6)


def test_a_variable_listed_twice_counts_once_but_a_shared_gradient_twice():
    grad, a, b = tf.constant([3.0]), tf.Variable([0.0]), tf.Variable([0.0])
    clip = clipcore_tensorflow.clip_norm(1.5)
    assert [float(g[0]) for g, _ in clip([(grad, a), (grad, a)])] == [1.5, 1.5]
    clip([(grad, a), (grad, b)])
    assert_allclose(clip.metrics()["norm"], 18**0.5, rtol=1e-6)


def test_a_used_up_zip_warns():
    with pytest.warns(UserWarning, match="used up"):
        assert clipcore_tensorflow.no_op()(iter([])) == []


@pytest.mark.parametrize("scope", ["global", "tensor"])
@pytest.mark.parametrize("is_running", [False, True])
def test_a_history_survives_a_checkpoint_round_trip(tmp_path, scope, is_running):
    first = clipcore_tensorflow.autoclip(0, scope=scope)
    clipped(first, 2)
    path = tf.train.Checkpoint(clipper=first).save(tmp_path / "ckpt")
    second = clipcore_tensorflow.autoclip(0, scope=scope, window=5)
    if is_running:
        clipped(second, 1)
    tf.train.Checkpoint(clipper=second).restore(path).assert_consumed()
    assert second.state_dict() == first.state_dict()
    assert clipped(second, 8) == 2
    with pytest.raises(clipcore.StateError, match="criterion 'Percentile'"):
        tf.train.Checkpoint(clipper=clipcore_tensorflow.zclip()).restore(path)


def test_a_clipper_made_after_the_restore_still_gets_its_state(tmp_path):
    first = tf.Module()
    first.clipper = clipcore_tensorflow.autoclip(0)
    clipped(first.clipper, 2)
    second = tf.Module()
    tf.train.Checkpoint(second).read(tf.train.Checkpoint(first).write(str(tmp_path / "ckpt")))
    second.clipper = clipcore_tensorflow.autoclip(0)
    assert clipped(second.clipper, 8) == 2


def test_format_1_in_a_checkpoint_still_loads():
    """The checkpoint was saved after norms of 1 and 3."""
    clip = clipcore_tensorflow.autoclip(50)
    tf.train.Checkpoint(clipper=clip).read(str(FORMAT_1 / "tensorflow")).assert_consumed()
    assert_allclose(clipped(clip, 27), 3, rtol=1e-6)


def test_a_clipper_is_a_module_that_a_saved_model_can_hold(tmp_path):
    trainer = tf.Module()
    trainer.weight, trainer.clip = tf.Variable([0.0]), clipcore_tensorflow.autoclip(0)
    trainer.step = tf.function(lambda grad: trainer.clip([(grad, trainer.weight)])[0][0])
    trainer.step(tf.constant([2.0]))
    assert trainer.clip.variables
    assert not trainer.clip.trainable_variables
    assert all(variable.dtype != tf.int32 for variable in trainer.clip.variables)
    tf.saved_model.save(trainer, str(tmp_path))
    assert tf.saved_model.load(str(tmp_path)).step(tf.constant([8.0])) == 2


@pytest.mark.parametrize("compiled", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_numerics_checks_object_to_the_users_code_alone(compiled):
    clip, weight = clipcore_tensorflow.spike_guard(max_norm=1), tf.Variable([0.0])
    step = compiled(lambda grad: (clip([(grad, weight)])[0][0], clip.metrics()["limit"]))
    tf.debugging.enable_check_numerics()
    try:
        assert step(tf.constant([8.0]))[0] == 1
        with pytest.raises(tf.errors.InvalidArgumentError, match="Detected Infinity"):
            compiled(lambda grad: 1 / (step(grad)[0] * 0))(tf.constant([8.0]))
    finally:
        tf.debugging.disable_check_numerics()


class Crash(tf_keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise InterruptedError


@pytest.mark.sweep
def test_backup_and_restore_resumes_the_history(tmp_path):
    def fit(folder, *callbacks, rule=clipcore.autoclip(scope="tensor")):  # noqa: B008
        clip, model = clipcore_tensorflow.GradientTransformer(rule), embedding_model()
        model.compile(tf_keras.optimizers.legacy.Adam(0.1, gradient_transformers=[clip]), "mse")
        callbacks = [tf_keras.callbacks.BackupAndRestore(str(tmp_path / folder)), *callbacks]
        x, y = np.arange(32).reshape(8, 4) % 6, np.arange(8.0)
        model.fit(x, y, batch_size=4, epochs=3, shuffle=False, verbose=0, callbacks=callbacks)
        return clip.state_dict(), model

    for folder in ("same", "other"):
        with pytest.raises(InterruptedError):
            fit(folder, Crash())
    resumed, model = fit("same")
    assert resumed == fit("straight")[0]
    assert fit("other", rule=clipcore.zclip())[0]["metrics"]["steps"] == 2
    model.save(tmp_path / "saved")
    loaded = tf_keras.models.load_model(tmp_path / "saved")
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
