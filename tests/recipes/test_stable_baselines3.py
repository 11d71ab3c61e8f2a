import itertools
import math

import pytest
import torch
from stable_baselines3 import PPO

import clipcore_torch
from recipes import page, scripted

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds NaN")

SETTINGS = {
    "n_steps": 8,
    "batch_size": 8,
    "n_epochs": 1,
    "learning_rate": 1e-2,
    "policy_kwargs": {"optimizer_class": torch.optim.SGD, "net_arch": [4]},
    "seed": 0,
}


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return page.run("stable-baselines3")


def learn(model, norms, monkeypatch):
    """The norms that reach SGD, when PPO's own clipping is handed gradients of these norms."""
    params, own_clipping = list(model.policy.parameters()), torch.nn.utils.clip_grad_norm_
    weights = [scripted.flat(params)]

    def scripted_clipping(parameters, max_norm):
        scripted.rescale(params, norms[len(weights) - 1])
        return own_clipping(parameters, max_norm)

    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.utils, "clip_grad_norm_", scripted_clipping)
        for _ in norms:
            model.learn(8, reset_num_timesteps=False)
            weights.append(scripted.flat(params))
    return [(new - old).norm().item() / 1e-2 for old, new in itertools.pairwise(weights)]


@pytest.mark.parametrize("is_plain", [False, True])
def test_the_recipe_clips_skips_and_resumes_with_its_history(recipe, monkeypatch, is_plain):
    clipper = clipcore_torch.Clipper(scripted.RULE)
    model = recipe.ClippedPPO("MlpPolicy", "CartPole-v1", clipper=clipper, **SETTINGS)
    applied = learn(model, scripted.NORMS[: scripted.SAVED_AFTER], monkeypatch)
    model.save("scripted")

    model = (PPO if is_plain else recipe.ClippedPPO).load("scripted", model.get_env())
    assert model.clipper is not clipper
    if is_plain:
        assert model.max_grad_norm == 0.5
        model.max_grad_norm = math.inf
        model.clipper.attach(model.policy.optimizer, model.policy)
    applied += learn(model, scripted.NORMS[scripted.SAVED_AFTER :], monkeypatch)
    scripted.assert_applied(applied, scripted.APPLIED)


def test_the_recipe_takes_over_a_model_that_plain_ppo_saved(recipe):
    plain = PPO("MlpPolicy", "CartPole-v1", **SETTINGS)
    plain.save("plain")
    model = recipe.ClippedPPO.load("plain", plain.get_env()).learn(8)
    assert (model.max_grad_norm, model.clipper.metrics()["steps"]) == (math.inf, 1)
