"""The network of `by_hand` in Keras 3, a user's own criterion, and helpers for the cases."""

import keras
import numpy as np
import pytest

import clipcore
from keras_.by_hand import BATCH, MOMENTUM, RATE, START, STEPS, X, Y

BACKEND = keras.backend.backend()


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"only on {' and '.join(backends)}")


def push(optimizer, weight, *grads):
    """Take a step for each gradient of a one-element weight, and return the weight."""
    for grad in grads:
        optimizer.apply([keras.ops.full(tuple(weight.shape), float(grad))], [weight])
    return weight.numpy().item()


def decay():
    return keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)


def sgd(**options):
    return keras.optimizers.SGD(RATE, MOMENTUM, **options)


def compiled(optimizer, **options):
    layers = [keras.layers.Dense(4, "tanh", name="body"), keras.layers.Dense(2, name="head")]
    model = keras.Sequential([keras.Input((2,)), *layers])
    model.set_weights(START)
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, start=0, stop=STEPS, y=Y, **options):
    rows = slice(start * BATCH, stop * BATCH)
    model.fit(X[rows], y[rows], batch_size=BATCH, shuffle=False, verbose=0, **options)
    return model


def values(variables):
    return [np.array(keras.ops.convert_to_numpy(variable.value)) for variable in variables]


@keras.saving.register_keras_serializable("tests")
class TimesTheLast(clipcore.Criterion):
    def __init__(self, factor):
        self.factor = factor

    def get_config(self):
        return {"factor": self.factor}

    def init(self, xp, groups):
        return {"last": xp.zeros(groups), "ready": xp.zeros(groups, dtype=xp.bool)}

    def step(self, xp, state, x):
        boundary = xp.where(state["ready"], self.factor * state["last"], xp.inf)
        return boundary, boundary, {"last": xp.minimum(x, boundary), "ready": x > 0}


@keras.saving.register_keras_serializable("tests")
def halfway(score, threshold):
    return (score + threshold) / 2
