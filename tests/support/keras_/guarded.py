"""A small regression through batch norm in Keras, and ways to damage it."""

import keras
import numpy as np

from clipcore_keras import Guard
from keras_.models import values

BATCH = 32


def network():
    keras.utils.set_random_seed(0)
    body = keras.layers.Dense(8, use_bias=False, name="body")
    # Keras would number a layer without a name by the models that the process has made.
    norm = keras.layers.BatchNormalization(momentum=0.9, name="batch_normalization")
    middle = [norm, keras.layers.Activation("tanh")]
    layers = [keras.Input((4,)), body, *middle, keras.layers.Dense(1, name="head")]
    return keras.Sequential(layers, name="network")


def guarded(optimizer=None, steps_per_execution=1, **options):
    """Return a compiled model and its guard, which gets the `options`."""
    model = network()
    guard = Guard(optimizer or keras.optimizers.Adam(0.01), **options)
    model.compile(guard.optimizer, "mse", steps_per_execution=steps_per_execution)
    return model, guard


def rows(steps):
    x = np.random.default_rng(0).normal(size=(steps * BATCH, 4)).astype("f")
    return x, x[:, :1] - 0.5 * x[:, 1:2]


def fit(model, steps, callbacks, spoil=(), **options):
    """Train, and return the history. `spoil` maps some steps to a factor on their inputs."""
    x, y = rows(steps)
    for step, factor in dict(spoil).items():
        x[(step - 1) * BATCH : step * BATCH] *= factor
    return model.fit(x, y, BATCH, shuffle=False, verbose=0, callbacks=callbacks, **options).history


def rollbacks_of(guard):
    return [event for event in guard.events() if event["action"] == "rolled_back"]


def trained_part(model):
    """Return the bytes of all that a snapshot must hold."""
    moments = [v for v in model.optimizer.variables if v.name.endswith(("momentum", "velocity"))]
    return [value.tobytes() for value in values([*model.weights, *moments])]


class Harm(keras.callbacks.Callback):
    """After `step` batches, sets the first element of the variable whose path has this ending."""

    def __init__(self, step, ending, value):
        super().__init__()
        self.step = step
        self.ending = ending
        self.value = value

    def on_train_batch_end(self, batch, logs=None):
        # Keras 3.10 passes the first batch of an execution, and later releases pass the last.
        size = self.model.steps_per_execution
        if batch // size == (self.step - 1) // size:
            variables = [*self.model.weights, *self.model.optimizer.variables]
            variable = [each for each in variables if each.path.endswith(self.ending)][-1]
            (array,) = values([variable])
            array.flat[0] = self.value
            variable.assign(array)


class TooFast(keras.callbacks.Callback):
    """After `step` batches, takes `count` steps at 300 times the learning rate.

    Only a bound on updates keeps them from ruining the model.
    """

    def __init__(self, step, count=2):
        super().__init__()
        self.factors = {step: 300, step + count: 1 / 300}

    def on_train_batch_begin(self, batch, logs=None):
        if batch in self.factors:
            optimizer = self.model.optimizer
            optimizer.learning_rate = optimizer.learning_rate * self.factors[batch]


class Recorder(keras.callbacks.Callback):
    """Records what a checkpoint would hold after each batch."""

    def __init__(self):
        super().__init__()
        self.at = {}
        self.statistics = {}
        self.losses = []

    def on_train_batch_end(self, batch, logs=None):
        size = self.model.steps_per_execution
        step = (batch // size + 1) * size  # `Harm` says why `batch` alone does not give this.
        self.at[step] = trained_part(self.model)
        self.statistics[step] = self.at[step][3:5]
        self.losses.append(logs["loss"])
