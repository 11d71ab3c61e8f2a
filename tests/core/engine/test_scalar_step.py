"""The fast paths in Python's own numbers give the results of the general step."""

import math

import numpy as np
import pytest
import torch

import clipcore
import clipcore_torch
from clipcore._engine._scalar_step import ScalarStep
from clipcore._rules._rule import resolve_rule
from compatibility.check import assert_close

RULES = [
    clipcore.clip_norm(1.5),
    clipcore.spike_guard(max_norm=3, warmup_clip=0.5),
    clipcore.monitor(clipcore.spike_guard(near_zero_steps=True), keep=4, window=50),
    clipcore.monitor(clipcore.zclip(warmup_steps=5), window=7),
]


def gradients():
    rng = np.random.default_rng(0)
    sizes = rng.choice([1, 1, 1, 1, 1, 1, 1, 2, 40, 1e-3, 0, math.nan], 260)
    return [[size * rng.normal(size=shape).astype("f") for shape in (3, 1)] for size in sizes]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_pytorch_on_a_cpu_clips_and_records_as_numpy_does(rule):
    assert ScalarStep.fits(resolve_rule(rule))
    general, quick = clipcore.Clipper(rule), clipcore_torch.Clipper(rule)
    params = [torch.zeros(size, requires_grad=True) for size in (3, 1)]
    for grads in gradients():
        for param, grad in zip(params, grads, strict=True):
            param.grad = torch.tensor(grad, dtype=torch.float32)
        quick(params)
        for param, expected in zip(params, general(grads), strict=True):
            np.testing.assert_allclose(param.grad, expected, rtol=1e-5)
        assert_close(quick.metrics(), general.metrics())
    assert_close(quick.state_dict(), general.state_dict())


def test_a_guard_takes_the_same_steps_with_and_without_the_fast_paths():
    """Passing `on_event` makes every step a general one, which is recorded at once."""

    def guarded(on_event):
        model = torch.nn.ParameterList([torch.ones(3), torch.ones(1)])
        optimizer = torch.optim.Adam(model.parameters(), 0.003)
        guard = clipcore_torch.Guard(optimizer, model, on_event=on_event)
        for step, grads in enumerate(gradients()):
            optimizer.param_groups[0]["lr"] = 0.1 if 100 < step < 120 else 0.003
            for param, grad in zip(model, grads, strict=True):
                param.grad = torch.tensor(grad, dtype=torch.float32)
            guard.observe_loss(1.0)
            optimizer.step()
        return [param.tolist() for param in model], guard.state_dict()

    with pytest.warns(UserWarning, match="a gradient holds"):
        quick, general = guarded(None), guarded(lambda event: None)
    assert quick[1]["clipper"]["metrics"]["bounded_steps"] > 0
    assert quick == general


@pytest.mark.parametrize(
    "rule",
    [
        clipcore.autoclip(),
        clipcore.spike_guard(scope="tensor"),
        clipcore.spike_guard(norm_type=1),
        clipcore.spike_guard(exclude="bias"),
        clipcore.chain(clipcore.spike_guard(), clipcore.clip_norm(1)),
        clipcore.chain(clipcore.skip_above(9), clipcore.clip_norm(1)),
    ],
    ids=repr,
)
def test_rules_without_a_single_global_limit_take_the_general_step(rule):
    assert not ScalarStep.fits(resolve_rule(rule))
