"""A guard's tensors that are far below their bound go unchecked, and are checked again in time."""

import math

import pytest
import torch
from torch import nn

import clipcore_torch

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


class Run:
    """SGD with a gradient of ones, so that a step moves each weight by the learning rate."""

    def __init__(self, rate=1e-4, rule="step_guard()", **options):
        self.model = nn.ParameterDict({"a": torch.ones(30, 40), "b": torch.ones(30, 40)})
        self.optimizer = torch.optim.SGD(self.model.parameters(), rate)
        self.guard = clipcore_torch.Guard(self.optimizer, self.model, rule, **options)

    def train(self, steps=1, a=1.0, b=1.0):
        """Return the share by which the last step moved each tensor."""
        for _ in range(steps):
            before = [param.detach().clone() for param in self.model.values()]
            for param, size in zip(self.model.values(), (a, b), strict=True):
                param.grad = None if size is None else torch.full_like(param, size)
            self.guard.observe_loss(1.0)
            self.optimizer.step()
        pairs = zip(self.model.values(), before, strict=True)
        return [((new - old).norm() / old.norm()).item() for new, old in pairs]

    def is_unchecked(self):
        return self.guard.metrics()["update_ratio"] == 0


def test_updates_go_unchecked_from_the_ninth_step_and_no_weight_changes():
    run = Run()
    assert [run.train() and run.is_unchecked() for _ in range(12)] == [False] * 8 + [True] * 4
    run.train(88)
    assert run.model["a"][0, 0].item() == pytest.approx(1 - 100 * 1e-4, abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"rate": 0.01},
        {"recover": False},
        {"rule": "step_guard(adaptive=False)"},
        {"rule": "clip_update(adaptive=True)"},
    ],
    ids=["near the bound", "no way back", "fixed bound", "no limit on gradients"],
)
def test_some_settings_have_every_update_checked(options):
    run = Run(**options)
    assert not any(run.train() and run.is_unchecked() for _ in range(20))


@pytest.mark.parametrize("before", [1e-4, 1e-12, 0])
def test_a_learning_rate_that_jumps_is_bounded_at_once(before):
    run = Run(before)
    run.train(20)
    run.optimizer.param_groups[0]["lr"] = 0.5
    assert run.train() == pytest.approx([0.02, 0.02], rel=1e-3)


def test_a_learning_rate_that_creeps_up_is_bounded_on_every_step():
    run = Run()
    for step in range(120):
        run.optimizer.param_groups[0]["lr"] = 1e-4 * 1.06**step
        assert max(run.train(a=(-1) ** step, b=(-1) ** step)) <= 0.02 * 1.001


@pytest.mark.parametrize("size", [100, math.nan])
def test_a_spike_or_a_nan_has_all_updates_checked_again(size):
    run = Run()
    run.train(20)
    run.train(1, a=size)
    run.train(2)
    assert not run.is_unchecked()


def test_a_tensor_that_gets_its_first_gradient_late_is_bounded_at_once():
    run = Run(0.1)
    run.model["b"].data.fill_(0.02)
    run.train(20, a=0.01, b=None)
    assert run.is_unchecked()
    assert run.train(a=0.0, b=0.01)[1] == pytest.approx(0.02, rel=1e-3)


@pytest.mark.parametrize("setting", [{"weight_decay": 500.0}, {"momentum": 0.5, "dampening": -500}])
def test_a_new_setting_of_the_optimizer_is_bounded_at_once(setting):
    run = Run()
    run.train(20)
    assert run.is_unchecked()
    run.optimizer.param_groups[0].update(setting)
    assert next(
        step for step in (run.train()[0] for _ in range(3)) if step > 0.015
    ) == pytest.approx(0.02, rel=0.02)


def test_a_write_to_the_weights_has_all_updates_checked_again():
    run = Run()
    run.train(20)
    run.model["a"].data.mul_(0.5)
    run.train(2)
    assert not run.is_unchecked()


def test_a_change_that_nothing_announces_is_found_by_a_sample():
    run = Run()
    run.train(20)
    run.optimizer.register_step_pre_hook(lambda *_: [run.model["a"].data.mul_(0.95), None][1])
    moves = [run.train()[0] for _ in range(14)]
    assert moves[:13] == pytest.approx([0.05] * 13, rel=0.01)
    assert moves[13] == pytest.approx(0.02, rel=0.01)
