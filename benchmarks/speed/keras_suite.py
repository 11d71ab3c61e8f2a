"""Keras 3: steps of `fit`, on the back end that KERAS_BACKEND names."""

import keras
import numpy as np

import clipcore_keras
from speed.harness import compare, wanted

STEPS = 20


def fitter(optimizer):
    hidden = [keras.layers.Dense(768, "relu") for _ in range(8)]
    model = keras.Sequential([keras.Input((768,)), *hidden, keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    x = np.random.default_rng(0).standard_normal((32 * STEPS, 769), np.float32)
    return lambda: model.fit(x[:, 1:], x[:, :1], batch_size=32, shuffle=False, verbose=0)


if wanted(title := f"Keras on {keras.backend.backend()}, {STEPS} fit steps on 4.7M parameters"):
    clipped = clipcore_keras.ClippedOptimizer(
        keras.optimizers.Adam(), gradient_transformers=[clipcore_keras.autoclip()]
    )
    entries = {
        "clipcore autoclip": fitter(clipped),
        "global_clipnorm": fitter(keras.optimizers.Adam(global_clipnorm=1.0)),
    }
    compare(title, entries, 15, warm_up=2)
