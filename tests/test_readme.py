"""Each line in the README's table of frameworks, as written there, on a run with one spike."""

import re
from importlib import import_module
from pathlib import Path

import numpy as np

import clipcore

README = (Path(__file__).parents[1] / "README.md").read_text()
RULE = eval(re.search(r"^rule = (.*)", README, re.M)[1], {"clipcore": clipcore})
X, Y = np.ones((6, 4), "float32"), np.array([[9], [9], [9], [9], [9000], [9]], "float32")


def keywords_for(framework, module, **names):
    row = re.search(rf"^\| \[{framework}\].*", README, re.M)[0]
    import_module(module)
    package = module.partition(".")[0]
    keywords = ", ".join(re.findall(r"`(\w+=.*?)`", row))
    return eval(f"dict({keywords})", {package: import_module(package), "rule": RULE, **names})


def assert_the_spike_is_recorded(events):
    assert [(event["step"], event["action"]) for event in events] == [(5, "clipped")]


def batches():
    import torch

    return torch.tensor(np.hstack([X, Y])).unsqueeze(1).repeat(1, 4, 1)


def test_lightning(tmp_path):
    from trainer_runs import lightning_run

    keywords = keywords_for("Lightning", "clipcore_torch.lightning")
    lightning_run(tmp_path, batches(), **keywords)
    assert_the_spike_is_recorded(keywords["callbacks"][0].events())


def test_hugging_face(tmp_path):
    from trainer_runs import hugging_face_trainer

    keywords = keywords_for("Hugging Face", "clipcore_torch.transformers")
    callback = keywords["callbacks"][0]
    hugging_face_trainer(tmp_path, batches(), max_grad_norm=1.0, **keywords).train()
    assert_the_spike_is_recorded(callback.events())


def test_optax():
    import jax
    import optax

    import clipcore_jax

    tx = keywords_for("optax", "clipcore_jax", optimizer=optax.adam(1e-3))["optimizer"]
    state, update = tx.init(X[0]), jax.jit(tx.update)
    for grad in X * Y:
        _, state = update(grad, state, X[0])
    assert_the_spike_is_recorded(clipcore_jax.events(RULE, state))


def fit(keras, optimizer):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    model.fit(X, Y, batch_size=1, shuffle=False, verbose=0)


def test_keras():
    import keras

    keywords = keywords_for("Keras 3", "clipcore_keras", optimizer=keras.optimizers.Adam())
    fit(keras, **keywords)
    assert_the_spike_is_recorded(keywords["optimizer"].gradient_transformers[0].events())


def test_tf_keras():
    import tf_keras

    keywords = keywords_for("tf_keras", "clipcore_tensorflow")
    fit(tf_keras, tf_keras.optimizers.legacy.Adam(**keywords))
    assert keywords["gradient_transformers"][0].metrics()["clipped_steps"] == 1
