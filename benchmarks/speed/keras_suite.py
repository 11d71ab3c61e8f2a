"""Keras 3: steps of `fit`, on the back end that KERAS_BACKEND names."""

import time

import keras
import numpy as np

import clipcore_keras
from speed.harness import compare, wanted

STEPS = 20


class Stopwatch(keras.callbacks.Callback):
    """Times the training alone.

    After it, on TensorFlow, `fit` may wait for tf.data's autotuning thread to wake from a sleep
    that doubles each time. With any optimizer, that rounds the whole call up to 0.7 s or 1.3 s.
    """

    def on_train_begin(self, logs=None):
        self.start = time.perf_counter()

    def on_train_end(self, logs=None):
        self.seconds = time.perf_counter() - self.start


def fitter(optimizer):
    hidden = [keras.layers.Dense(768, "relu") for _ in range(8)]
    model = keras.Sequential([keras.Input((768,)), *hidden, keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    x = np.random.default_rng(0).standard_normal((32 * STEPS, 769), np.float32)
    watch = Stopwatch()

    def seconds_to_fit():
        model.fit(x[:, 1:], x[:, :1], batch_size=32, shuffle=False, verbose=0, callbacks=[watch])
        return watch.seconds

    return seconds_to_fit


if wanted(title := f"Keras on {keras.backend.backend()}, {STEPS} fit steps on 4.7M parameters"):
    clipped = clipcore_keras.ClippedOptimizer(
        keras.optimizers.Adam(), gradient_transformers=[clipcore_keras.autoclip()]
    )
    entries = {
        "clipcore autoclip": fitter(clipped),
        "global_clipnorm": fitter(keras.optimizers.Adam(global_clipnorm=1.0)),
    }
    compare(title, entries, 15, clock=lambda fit: fit(), warm_up=2)
