"""Each line in the README's tables, as written there, on a run with one spike."""

import functools
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

README = (Path(__file__).parents[1] / "README.md").read_text()
X, Y = np.ones((6, 4), "float32"), np.array([[9], [9], [9], [9], [9000], [9]], "float32")


def code_for(framework):
    return re.findall(r"`(.*?)`", re.search(rf"^\| \[{framework}\].*", README, re.M)[0])


def run(framework, module, **names):
    """The names that the row's code leaves behind."""
    import_module(module)
    package = module.partition(".")[0]
    names[package] = import_module(package)
    exec("\n".join(code_for(framework)), names)
    return names


def assert_the_spike_is_recorded(events):
    assert [(event["step"], event["action"]) for event in events] == [(5, "clipped")]


def batches():
    import torch

    return torch.tensor(np.hstack([X, Y])).unsqueeze(1).repeat(1, 4, 1)


def test_lightning(tmp_path):
    from trainer_runs import lightning_run

    callbacks = run("Lightning", "clipcore_torch.lightning")["callbacks"]
    lightning_run(tmp_path, batches(), callbacks=callbacks)
    assert_the_spike_is_recorded(callbacks[0].events())


def test_hugging_face(tmp_path):
    from trainer_runs import hugging_face_trainer

    callbacks = run("Hugging Face", "clipcore_torch.transformers")["callbacks"]
    guard = callbacks[0]
    hugging_face_trainer(tmp_path, batches(), max_grad_norm=1.0, callbacks=callbacks).train()
    assert_the_spike_is_recorded(guard.events())


def test_optax():
    import jax
    import optax

    import clipcore_jax

    make, optimizer, check = code_for("optax")
    names = {"clipcore_jax": clipcore_jax, "optimizer": optax.adam(1e-3), "loss": 1.0}
    exec(make, names)
    tx = eval(optimizer, names)
    params = jax.numpy.ones(4)
    names["tree"] = params, tx.init(params)
    for grad in X * Y:
        params, state = names["tree"]
        updates, state = jax.jit(tx.update)(grad, state, params)
        names["tree"] = optax.apply_updates(params, updates), state
        exec(check, names)
    assert_the_spike_is_recorded(names["guard"].events())


def test_keras():
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.fit = functools.partial(model.fit, batch_size=1, shuffle=False, verbose=0)
    given = {"model": model, "optimizer": keras.optimizers.Adam(), "x": X, "y": Y}
    assert_the_spike_is_recorded(run("Keras 3", "clipcore_keras", **given)["guard"].events())


def test_a_rule_alone_in_pytorch():
    import torch

    weight = torch.ones(4, requires_grad=True)
    weight.grad = torch.ones(4)
    clip = run("PyTorch", "clipcore_torch", parameters=[weight])["clip"]
    weight.grad = torch.full([4], 101.0)
    clip([weight])
    assert weight.grad.tolist() == pytest.approx([11] * 4)  # A tenth of the way from 1 to 101.


def test_a_rule_alone_in_an_optax_chain():
    import optax

    import clipcore_jax

    tx = eval(*code_for("An optax chain"), {"optax": optax, "clipcore_jax": clipcore_jax})
    state = tx.init(X[0])
    for grad in X * Y:
        _, state = tx.update(grad, state)
    assert clipcore_jax.metrics(state)["clipped_steps"] == 1


def test_a_rule_alone_in_tf_keras():
    import tf_keras

    import clipcore_tensorflow

    names = {"legacy": tf_keras.optimizers.legacy, "clipcore_tensorflow": clipcore_tensorflow}
    optimizer = eval(*code_for("tf_keras"), names)
    model = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    model.fit(X, Y, batch_size=1, shuffle=False, verbose=0)
    assert optimizer.gradient_transformers[0].metrics()["clipped_steps"] == 1
