"""Train on digits with a faulty schedule in Keras 3, with a fixed limit and with a guard.

KERAS_BACKEND picks tensorflow, jax or torch.
"""

import keras
import numpy as np

import clipcore_keras
from digits import RATE, compare, rate_factor


class EachBatch(keras.callbacks.Callback):
    """Follows the schedule, and notes each batch's own loss."""

    def on_train_begin(self, logs=None):
        self.losses = []
        self.total = 0.0

    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.learning_rate = RATE * rate_factor(batch)

    def on_train_batch_end(self, batch, logs=None):
        total = logs["loss"] * (batch + 1)  # The logs have the mean so far.
        self.losses.append(total - self.total)
        self.total = total


def train(is_guarded, batches, test_x):
    keras.utils.set_random_seed(0)
    layers = [keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
    model = keras.Sequential(layers)
    optimizer = keras.optimizers.SGD(RATE, 0.9, global_clipnorm=None if is_guarded else 1.0)
    guard = clipcore_keras.Guard(optimizer) if is_guarded else None
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(guard.optimizer if guard else optimizer, loss)

    x, y = map(np.concatenate, zip(*batches, strict=True))
    each = EachBatch()
    model.fit(x, y, 64, shuffle=False, verbose=0, callbacks=[each, guard] if guard else [each])
    return model.predict(test_x, verbose=0), each.losses, guard


if __name__ == "__main__":
    compare("keras", train)
