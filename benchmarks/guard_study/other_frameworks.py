"""The study's transformer and batch-norm network, under the guards of JAX and Keras.

Run `python -m guard_study.other_frameworks jax`, or `keras`. Both train the same Keras models: the
first as pure functions with optax, and the second through `fit`, on the back end of KERAS_BACKEND.
"""

import argparse
import functools
import itertools
import json
import logging
import math
import os
import warnings
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np
import torch
from keras import layers

import clipcore
from guard_study.__main__ import table
from guard_study.runs import TROUBLES
from guard_study.tasks import TASKS
from study.__main__ import finished
from study.data import CONTEXT, SYMBOLS

_ANYWHERE = ["healthy", "rate x30", "rate jumps x100", "garbage", "late garbage"]
_HARMS = {"NaN weight": math.nan, "huge weight": 1e6, "NaN moment": math.nan}
CELLS = [
    *itertools.product(["transformer", "batch norm"], [*_ANYWHERE, *_HARMS]),
    *itertools.product(["batch norm"], ["NaN batch", "huge batch"]),
    ("cyclic rate", "healthy"),
    ("long transformer", "rate x100"),
]
PLAIN = {
    "no clipping": clipcore.no_op(nonfinite="keep"),
    "fixed 1.0": clipcore.clip_norm(1.0, nonfinite="keep"),
}
_WEIGHT_DECAY = 0.01
_loss = functools.partial(keras.losses.sparse_categorical_crossentropy, from_logits=True)


def _as_in_pytorch():
    """With the same shapes and first weights, the rates that were tuned there carry over."""
    return {"kernel_initializer": keras.initializers.VarianceScaling(1 / 3, distribution="uniform")}


class _Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape[1:], keras.initializers.RandomNormal(stddev=1))

    def call(self, x):
        return x + self.table


def transformer(width=48):
    x = keras.Input((CONTEXT,), dtype="int32")
    hidden = _Positions()(
        layers.Embedding(SYMBOLS, width, keras.initializers.RandomNormal(0, 1))(x)
    )
    for _ in range(2):
        normed = layers.LayerNormalization(epsilon=1e-5)(hidden)
        hidden += layers.MultiHeadAttention(2, width // 2)(normed, normed, use_causal_mask=True)
        normed = layers.LayerNormalization(epsilon=1e-5)(hidden)
        wide = layers.Dense(2 * width, "relu", **_as_in_pytorch())(normed)
        hidden += layers.Dense(width, **_as_in_pytorch())(wide)
    normed = layers.LayerNormalization(epsilon=1e-5)(hidden)
    return keras.Model(x, layers.Dense(SYMBOLS, **_as_in_pytorch())(normed))


def with_batch_norm():
    x = keras.Input((1, 8, 8))
    hidden = layers.Reshape((8, 8, 1))(x)
    for channels, stride, padding in [(16, 1, "same"), (32, 2, "valid")]:
        hidden = layers.Conv2D(channels, 3, stride, padding, **_as_in_pytorch())(hidden)
        hidden = layers.ReLU()(layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(hidden))
    return keras.Model(x, layers.Dense(10, **_as_in_pytorch())(layers.Flatten()(hidden)))


class Plan:
    """One run's batches and rates, and the step before which it is harmed."""

    def __init__(self, task, trouble_name, seed):
        trouble = TROUBLES[trouble_name]
        generator = torch.Generator().manual_seed(seed)
        self.start = start = round(trouble.at * task.steps)
        self.harm = trouble_name if trouble.harm else None
        garbage = range(start, start + math.ceil(trouble.garbage * task.steps))
        batches = [task.data().batch(generator, step in garbage) for step in range(task.steps)]
        self.x, self.y = (torch.stack(each).numpy() for each in zip(*batches, strict=True))
        if trouble.input_factor is not None:
            self.x[start] *= trouble.input_factor
        shares = [task.schedule((step + 1) / task.steps) for step in range(task.steps)]
        self.rates = task.rate * trouble.rate * np.float32(shares)
        self.rates[start:] *= trouble.later_rate

    def harmed(self, array):
        array = np.array(array)
        array.flat[: 1 if self.harm == "NaN moment" else 8] = _HARMS[self.harm]
        return array

    def __call__(self, step):
        return keras.ops.take(self.rates, step)


def train_with_optax(model, plan, method):
    import jax
    import optax

    import clipcore_jax

    inner = optax.adamw(plan, weight_decay=_WEIGHT_DECAY)
    guard = clipcore_jax.Guard(inner) if method == "Guard" else None
    optimizer = guard.optimizer if guard else clipcore_jax.wrap(inner, PLAIN[method])

    @functools.partial(jax.jit, donate_argnums=0)
    def step(tree, x, y):
        def loss_of(params):
            output, buffers = model.stateless_call(params, tree["buffers"], x, training=True)
            return _loss(y, output).mean(), buffers

        (loss, buffers), grads = jax.value_and_grad(loss_of, has_aux=True)(tree["params"])
        updates, state = optimizer.update(grads, tree["state"], tree["params"])
        params = optax.apply_updates(tree["params"], updates)
        return {"params": params, "buffers": buffers, "state": state}, loss

    variables = {"params": model.trainable_variables, "buffers": model.non_trainable_variables}
    tree = {name: [jax.numpy.array(v.value) for v in each] for name, each in variables.items()}
    tree["state"] = optimizer.init(tree["params"])
    tree = guard.check(tree) if guard else tree
    for number, batch in enumerate(zip(plan.x, plan.y, strict=True)):
        if number == plan.start and plan.harm == "NaN moment":
            moments = tree["state"].inner_state[0].mu
            moments[:] = map(plan.harmed, moments)
        elif number == plan.start and plan.harm:
            tree["params"][-2] = plan.harmed(tree["params"][-2])
        tree, loss = step(tree, *batch)
        tree = guard.check(tree, loss) if guard else tree
    tree = guard.for_saving(tree) if guard else tree
    for name, each in variables.items():
        for variable, value in zip(each, tree[name], strict=True):
            variable.assign(value)
    return guard


def train_with_fit(model, plan, method):
    import clipcore_keras

    class Schedule(keras.optimizers.schedules.LearningRateSchedule):
        __call__ = staticmethod(plan)

    class Harm(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == plan.start and plan.harm:
                moments = [v for v in self.model.optimizer.variables if "momentum" in v.name]
                for variable in moments if plan.harm == "NaN moment" else [model.weights[-2]]:
                    variable.assign(plan.harmed(variable.numpy()))

    inner = keras.optimizers.AdamW(Schedule(), _WEIGHT_DECAY, epsilon=1e-8)
    guard = clipcore_keras.Guard(inner) if method == "Guard" else None
    optimizer = (
        guard.optimizer if guard else clipcore_keras.ClippedOptimizer(inner, [PLAIN[method]])
    )
    model.compile(optimizer, _loss)
    callbacks = [Harm(), *([guard] if guard else [])]
    rows = plan.x.shape[1]
    model.fit(*map(np.concatenate, (plan.x, plan.y)), rows, 1, 0, callbacks, shuffle=False)
    return guard


def run(train, task_name, trouble, method, seed):
    def held_out_error():
        x, y = (each.numpy() for each in task.data().held_out)
        error = float(keras.ops.mean(_loss(y, model.predict_on_batch(x))))
        return error if math.isfinite(error) else math.inf

    task = TASKS[task_name]
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    model = with_batch_norm() if task_name == "batch norm" else transformer()
    before = held_out_error()
    try:
        guard = train(model, Plan(task, trouble, seed), method)
    except FloatingPointError:
        return {"before": before, "error": math.inf, "rollbacks": 0}
    rollbacks = guard.metrics()["rollbacks"] if guard else 0
    return {"before": before, "error": held_out_error(), "rollbacks": rollbacks}


def main():
    parser = argparse.ArgumentParser(prog="guard_study.other_frameworks", description=__doc__)
    parser.add_argument("framework", choices=["jax", "keras"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", nargs="+", choices=dict(CELLS), default=dict(CELLS))
    parser.add_argument("--folder", type=Path, default=Path("build/guard_study"))
    options = parser.parse_args()
    train = train_with_optax if options.framework == "jax" else train_with_fit
    output = options.folder / f"{options.framework}_on_{keras.backend.backend()}.jsonl"
    options.folder.mkdir(parents=True, exist_ok=True)
    logging.disable()
    warnings.simplefilter("ignore")

    cells = [cell for cell in CELLS if cell[0] in options.tasks]
    references = [(task, "healthy", method) for task, _ in cells for method in PLAIN]
    keys = dict.fromkeys([*references, *((*cell, "Guard") for cell in cells)])
    jobs = [(*key, seed) for seed in options.seeds for key in keys]
    results = finished(output)
    for job in (job for job in jobs if job not in results):
        results[job] = run(train, *job)
        with output.open("a") as log:
            print(json.dumps([job, results[job]]), file=log)
    print(table({job: results[job] for job in jobs}, cells, ["Guard"]))


if __name__ == "__main__":
    main()
