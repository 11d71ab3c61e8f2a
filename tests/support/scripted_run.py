"""The same run, with given losses and gradient norms, under each framework's guard.

The model is two weights. The first gets the script's gradient. The second is added to the script's
loss, and is damaged now and then, so that only a rollback brings the loss down.
"""

import math
from typing import NamedTuple

import numpy as np

STEPS = 330
START = np.float32([3, 0])
LRS = np.float32([0.002 if step < 150 else 0.0005 for step in range(STEPS)])
HIGH_LR_STEPS = slice(50, 53)
"""These steps have 100 times the learning rate, and a gradient for the second weight."""
LRS[HIGH_LR_STEPS] *= 100
DAMAGE_BY_STEP = {190: math.nan, 250: 1e6}
"""The second weight is set to these values after so many steps."""
DECISIONS = [
    (15, "clipped"),
    (30, "skipped"),
    (55, "rolled_back", 20, "loss"),
    (191, "skipped"),
    (191, "rolled_back", 160, "nonfinite"),
    (251, "rolled_back", 220, "state"),
    (294, "loss_rose"),
]
"""A rise shows with its fourth loss. The harder data from step 291 on is not rolled back."""


def batches():
    """Return a row for each step, with its loss and the gradients of the two weights."""
    generator = np.random.default_rng(0)
    losses = 1 + np.exp(-np.arange(STEPS) / 20) + 0.02 * generator.normal(size=STEPS)
    losses[290:] += 1
    norms = generator.uniform(0.9, 1.1, STEPS) * (-1) ** np.arange(STEPS).clip(0, 40)
    norms[14] = 500
    losses[29] = norms[29] = math.nan
    second_gradients = np.zeros(STEPS)
    second_gradients[HIGH_LR_STEPS] = -0.3
    return np.stack([losses, norms, second_gradients], 1).astype("f")


def loss_of(weights, batch, stop_gradient):
    """Return a loss with the batch's value and gradients, plus 100 times the second weight."""
    damage = stop_gradient(weights[1])
    slope = batch[1] + 0 * damage  # A NaN weight gives a NaN gradient, as in any network.
    change = weights - stop_gradient(weights)
    return batch[0] + 100 * damage + slope * change[0] + batch[2] * change[1]


class Outcome(NamedTuple):
    decisions: list
    metrics: dict
    weights: np.ndarray


def _outcome(guard, weights):
    keys = ("step", "action", "to_step", "cause")
    decisions = [tuple(event[key] for key in keys if key in event) for event in guard.events()]
    return Outcome(decisions, guard.metrics(), np.array(weights))


def in_pytorch():
    import torch

    import clipcore_torch

    model = torch.nn.ParameterList([torch.tensor(START)])
    optimizer = torch.optim.SGD(model.parameters())
    guard = clipcore_torch.Guard(optimizer, model)
    for step, batch in enumerate(torch.tensor(batches())):
        if step in DAMAGE_BY_STEP:
            model[0].data[1] = DAMAGE_BY_STEP[step]
        optimizer.param_groups[0]["lr"] = float(LRS[step])
        optimizer.zero_grad()
        loss = loss_of(model[0], batch, torch.Tensor.detach)
        guard.observe_loss(loss)
        loss.backward()
        optimizer.step()
    return _outcome(guard, model[0].detach().numpy())


def in_jax(on_event=None):
    import jax
    import optax

    import clipcore_jax

    guard = clipcore_jax.Guard(optax.inject_hyperparams(optax.sgd)(0.0), on_event=on_event)

    @jax.jit
    def train(weights, state, batch, lr):
        state.inner_state.hyperparams["learning_rate"] = lr
        loss, grads = jax.value_and_grad(loss_of)(weights, batch, jax.lax.stop_gradient)
        updates, state = guard.optimizer.update(grads, state, weights)
        return (weights + updates, state), loss

    weights, state = guard.check((jax.numpy.array(START), guard.optimizer.init(START)))
    for step, batch in enumerate(batches()):
        if step in DAMAGE_BY_STEP:
            weights = weights.at[1].set(DAMAGE_BY_STEP[step])
        weights, state = guard.check(*train(weights, state, batch, LRS[step]))
    return _outcome(guard, weights)


def in_keras(on_event=None):
    import keras

    import clipcore_keras

    class Scripted(keras.layers.Layer):
        def build(self, shape):
            self.both = self.add_weight((2,), keras.initializers.Constant(START))

        def call(self, rows):
            both = keras.ops.convert_to_tensor(self.both)
            return keras.ops.reshape(loss_of(both, rows[0], keras.ops.stop_gradient), (1, 1))

    class Script(keras.callbacks.Callback):
        def on_train_batch_begin(self, step, logs=None):
            self.model.optimizer.learning_rate = float(LRS[step])
            if step in DAMAGE_BY_STEP:
                self.model.set_weights(
                    [np.float32([model.get_weights()[0][0], DAMAGE_BY_STEP[step]])]
                )

    model = keras.Sequential([keras.Input((3,)), Scripted()])
    guard = clipcore_keras.Guard(keras.optimizers.SGD(), on_event=on_event)
    model.compile(guard.optimizer, lambda _, output: output)
    model.fit(batches(), np.zeros(STEPS), 1, 1, 0, [guard, Script()], shuffle=False)
    return _outcome(guard, model.get_weights()[0])
