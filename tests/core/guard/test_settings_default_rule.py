"""A guard's default bound is 2% under an optimizer with momentum, and 10% under one without."""

import keras
import numpy as np
import optax
import pytest
import torch
from torch import nn

import clipcore
import clipcore_jax
import clipcore_keras
import clipcore_torch

TIGHT, LOOSE = (repr(clipcore.monitor(clipcore.step_guard(ratio))) for ratio in ("auto", 0.1))


class Unknown(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "inertia": 0.9})


@pytest.mark.parametrize(
    ("kind", "settings", "rule"),
    [
        (torch.optim.SGD, {}, LOOSE),
        (torch.optim.SGD, {"momentum": 0.9}, TIGHT),
        (torch.optim.RMSprop, {}, LOOSE),
        (torch.optim.RMSprop, {"momentum": 0.9}, TIGHT),
        (torch.optim.Adagrad, {}, LOOSE),
        (torch.optim.Adafactor, {}, LOOSE),
        (torch.optim.AdamW, {}, TIGHT),
        (torch.optim.Adam, {"betas": (0.5, 0.999)}, LOOSE),
        (Unknown, {}, TIGHT),
    ],
)
def test_pytorchs_default_follows_the_momentum(kind, settings, rule):
    model = nn.Linear(1, 1)
    guard = clipcore_torch.Guard(kind(model.parameters(), **settings), model)
    assert guard.state_dict()["guard"] == rule


def test_one_optimizer_with_momentum_decides_for_all_of_a_guards():
    model = nn.Linear(1, 1)
    optimizers = [torch.optim.SGD([model.bias]), torch.optim.AdamW([model.weight])]
    assert clipcore_torch.Guard(optimizers, model).state_dict()["guard"] == TIGHT


@pytest.mark.parametrize(
    ("optimizer", "rule"),
    [
        (optax.sgd(lambda step: 0.1), LOOSE),
        (optax.sgd(0.1, 0.9), TIGHT),
        (optax.chain(optax.clip_by_global_norm(1.0), optax.rmsprop(0.1)), LOOSE),
        (optax.adafactor(0.1), LOOSE),
        (optax.adafactor(0.1, momentum=0.9), TIGHT),
        (optax.MultiSteps(optax.adamw(0.1), 2), TIGHT),
        (optax.contrib.muon(0.1), TIGHT),
        (optax.inject_hyperparams(optax.sgd)(0.1), LOOSE),
        (optax.inject_hyperparams(optax.adagrad)(lambda step: 0.1), LOOSE),
        (optax.inject_hyperparams(optax.sgd)(0.1, lambda step: 0.0), TIGHT),
        (optax.inject_hyperparams(optax.fromage)(0.1), LOOSE),
        (optax.inject_hyperparams(optax.adam)(0.1), TIGHT),
        (optax.inject_hyperparams(lambda learning_rate: optax.adam(learning_rate))(0.1), TIGHT),
        (optax.GradientTransformation(lambda _: (), lambda grads, state, _: (grads, state)), TIGHT),
    ],
)
def test_optaxs_default_follows_the_momentum(optimizer, rule):
    assert repr(clipcore_jax.Guard(optimizer)).startswith(f"Guard({rule}, ")


@pytest.mark.skipif(not hasattr(optax.contrib, "galore"), reason="this optax has no GaLore")
def test_an_injected_optimizer_may_have_momentum_that_no_argument_shows():
    optimizer = optax.inject_hyperparams(optax.contrib.galore)(0.1)  # It runs Adam inside.
    assert repr(clipcore_jax.Guard(optimizer)).startswith(f"Guard({TIGHT}, ")


@pytest.mark.parametrize(
    ("name", "settings", "rule"),
    [
        ("SGD", {}, LOOSE),
        ("SGD", {"momentum": 0.9}, TIGHT),
        ("RMSprop", {}, LOOSE),
        ("Adadelta", {}, LOOSE),
        ("AdamW", {}, TIGHT),
    ],
)
def test_kerass_default_follows_the_momentum(name, settings, rule):
    guard = clipcore_keras.Guard(getattr(keras.optimizers, name)(**settings))
    assert repr(guard.optimizer.gradient_transformers[0].rule) == rule


@pytest.mark.parametrize(("rule", "expected"), [(None, 0.9), ("step_guard()", 0.98)])
def test_plain_sgd_moves_a_weight_by_a_tenth_unless_it_is_given_a_rule(rule, expected):
    model = nn.ParameterDict({"weight": torch.ones(1)})
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    guard = clipcore_torch.Guard(optimizer, model, rule)
    model.weight.grad = torch.ones(1)
    optimizer.step()
    assert model.weight.item() == pytest.approx(expected)

    resumed = clipcore_torch.Guard(torch.optim.SGD(model.parameters(), 1.0), model)
    resumed.load_state_dict(guard.state_dict())
    assert repr(resumed) == repr(guard)


@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize(("rule", "kept"), [(None, 0.98), ("step_guard(0.1)", 0.9)])
def test_the_default_follows_a_schedule_that_brings_momentum(steps_before, rule, kept):
    model = nn.ParameterDict({"weight": torch.ones(1)})
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    guard = clipcore_torch.Guard(optimizer, model, rule, limit_rate=False)
    model.weight.grad = torch.ones(1)
    for _ in range(steps_before):
        optimizer.step()
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 25.0, total_steps=100)  # It starts at 1.
    optimizer.step()
    assert model.weight.item() == pytest.approx(kept, rel=1e-4)
    assert guard.metrics()["steps"] == steps_before + 1


def test_keras_weights_of_the_other_default_rule_resume(tmp_path):
    def compiled(rule):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="a")], name="model")
        guard = clipcore_keras.Guard(keras.optimizers.SGD(0.01), rule)
        model.compile(guard.optimizer, "mse")
        model.optimizer.build(model.trainable_variables)
        return model, guard

    model, _ = compiled("step_guard()")
    model.optimizer.apply([*map(keras.ops.ones_like, model.weights)], model.weights)
    model.save_weights(tmp_path / "model.weights.h5")
    model, guard = compiled(None)
    model.load_weights(tmp_path / "model.weights.h5")
    assert guard.metrics()["steps"] == 1


def test_an_optax_state_of_the_other_default_rule_resumes():
    params = np.ones(3, "f")
    saved = clipcore_jax.Guard(optax.sgd(0.01), "step_guard()").optimizer
    _, state = saved.update(params, saved.init(params), params)
    guard = clipcore_jax.Guard(optax.sgd(0.01))
    guard.optimizer.init(params)
    guard.check((params, state))
    assert guard.metrics()["steps"] == 1
