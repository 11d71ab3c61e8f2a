"""The guard warns of faults that raise no error, and reports them. Healthy runs get no warning."""

import copy
import json
import math
import warnings

import pytest
import torch
from torch import nn

import clipcore_torch

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))


def loss_of(model, size=64):
    x = torch.randn(size, 16)
    dtype = next(model.parameters()).dtype
    return nn.functional.cross_entropy(model(x.to(dtype)).float(), x[:, :8].argmax(1))


def adam(params, lr=3e-3, **options):
    return torch.optim.Adam(params, lr, **options)


class Run:
    def __init__(self, model=None, optimizer=None, **options):
        self.model = model or classifier()
        self.optimizer = optimizer or adam(self.model.parameters())
        self.guard = clipcore_torch.Guard(self.optimizer, self.model, **options)
        self.warnings = []

    def step(self, loss_of):
        loss = loss_of(self.model)
        self.optimizer.zero_grad()
        self.guard.observe_loss(loss)
        loss.backward()
        self.optimizer.step()

    def train(self, steps, loss_of=loss_of):
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(steps):
                self.step(loss_of)
        messages = [str(each.message) for each in caught if each.category.__name__ == "ClipWarning"]
        self.warnings += [
            message for message in messages if not message.startswith("a gradient holds")
        ]
        return self

    def verdict(self):
        return " ".join(self.guard.report().partition("\n\n")[0].split())

    def assert_reported(self, words):
        """Assert that the report starts with the finding, and the only warning says the same."""
        assert words in self.verdict()
        (message,) = self.warnings
        assert words.lower() in message.lower()
        assert self.verdict()[1:25] == message[1:25]

    def assert_healthy(self):
        assert self.verdict().startswith("Healthy")
        assert self.warnings == []


def test_a_layer_that_was_replaced_after_the_optimizer_was_built_is_reported():
    model = classifier()
    optimizer = adam(model.parameters())
    model[2] = nn.Linear(32, 8)
    words = "2.weight and 2.bias. Since step 1 they have had a gradient, but they are not in the"
    Run(model, optimizer).train(120).assert_reported(words)


def test_an_unfrozen_layer_that_was_left_out_of_the_optimizer_is_reported():
    model = classifier()
    model[0].requires_grad_(False)
    run = Run(model, adam(model[2].parameters())).train(150)
    run.assert_healthy()
    model[0].requires_grad_(True)
    run.train(150).assert_reported(
        "0.weight and 0.bias. Since step 200 they have had a gradient, but"
    )


def test_layers_that_another_optimizer_steps_are_no_fault():
    model = classifier()
    other = adam(model[0].parameters())
    run = Run(model, adam(model[2].parameters()))
    run.optimizer.register_step_post_hook(lambda *_: (other.step(), None)[1])
    model.register_forward_pre_hook(lambda *_: other.zero_grad())
    run.train(220).assert_healthy()


def test_detached_layers_are_reported():
    model = classifier()
    model[1].register_forward_hook(lambda module, inputs, output: output.detach())
    words = "0.weight and 0.bias. Since step 1 they have had no gradient"
    Run(model).train(120).assert_reported(words)


def test_a_finding_is_withdrawn_once_the_gradient_comes():
    model = classifier()
    hook = model[1].register_forward_hook(lambda module, inputs, output: output.detach())
    run = Run(model).train(120)
    hook.remove()
    assert run.train(100).verdict().startswith("Healthy")


def test_activations_that_die_in_mid_run_are_reported():
    run = Run().train(150)
    run.model[0].bias.data.fill_(-100)
    run.train(160)
    words = "0.weight, 0.bias and 2.weight. Since step 200 they have had a gradient of exactly zero"
    assert words in run.verdict()
    assert [words in message for message in run.warnings] == [True]


class Experts(nn.Module):
    """One branch and most of the table's rows are never used, and neither is a small head."""

    def __init__(self, calls_every_branch):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(16, 8) for _ in range(3))
        self.table = nn.Embedding(500, 8)
        self.pooler = nn.Linear(8, 8)
        self.frozen = nn.Linear(64, 64).requires_grad_(False)
        self.calls_every_branch = calls_every_branch

    def forward(self, x):
        idle = self.branches[0](x[:0]).sum() if self.calls_every_branch else 0
        return self.branches[1](x) + self.branches[2](x) + self.table(torch.tensor(3)) + idle


@pytest.mark.parametrize("calls_every_branch", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_unused_experts_rows_and_small_heads_are_no_fault(calls_every_branch, dtype):
    torch.manual_seed(0)
    model = Experts(calls_every_branch).to(dtype)
    run = Run(model, adam(model.parameters(), 0.01)).train(220)
    run.assert_healthy()
    assert run.verdict().endswith("No gradient has reached pooler.weight and pooler.bias.")


def test_heads_that_take_turns_are_no_fault():
    torch.manual_seed(0)
    model = nn.ModuleDict({"odd": nn.Linear(16, 8), "even": nn.Linear(16, 8)})
    names = iter(["odd", "even"] * 110)
    Run(model).train(220, lambda model: loss_of(model[next(names)])).assert_healthy()


@pytest.mark.parametrize(
    ("factor", "words"),
    [
        (lambda step: step < 10, "since step 11 the learning rate has been 0"),
        (lambda step: 1 - step / 59.5, "The learning rate has been negative since step 61"),
    ],
)
def test_a_schedule_that_stays_at_zero_or_turns_negative_is_reported(factor, words):
    run = Run()
    schedule = torch.optim.lr_scheduler.LambdaLR(run.optimizer, factor)
    run.optimizer.register_step_post_hook(lambda *_: schedule.step())
    run.train(80).assert_reported(words)


def test_a_schedule_that_starts_and_ends_at_zero_is_no_fault():
    run = Run()
    schedule = torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda n: min(n / 50, 2 - n / 50))
    run.optimizer.register_step_post_hook(lambda *_: schedule.step())
    run.train(101).assert_healthy()


def test_one_group_with_a_learning_rate_of_zero_is_reported():
    model = classifier()
    groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[2].parameters()}]
    words = "0.weight and 0.bias. Since step 1 they have had a learning rate of 0"
    Run(model, adam(groups)).train(60).assert_reported(words)


@pytest.mark.parametrize(
    ("lr", "warm_up", "is_reported"), [(5e-5, 1, True), (3e-3, 1, False), (3e-3, 3000, False)]
)
def test_updates_that_round_away_in_bfloat16_are_reported(lr, warm_up, is_reported):
    model = classifier().bfloat16()
    run = Run(model, adam(model.parameters(), lr))
    schedule = torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda n: min((n + 1) / warm_up, 1))
    run.optimizer.register_step_post_hook(lambda *_: schedule.step())
    run.train(110)
    if is_reported:
        run.assert_reported("Since step 1 they have had most of their updates round away")
    else:
        assert run.warnings == []


def clear_as_in_a_gan(run):
    """Add to the old gradients in another backward pass, and only then clear them."""
    loss_of(run.model).backward()
    run.optimizer.zero_grad(set_to_none=False)


CLEARING = {
    "never": lambda run: None,
    "in place": lambda run: run.optimizer.zero_grad(set_to_none=False),
    "through data": lambda run: [p.grad.data.zero_() for p in run.model.parameters()],
    "as in a GAN": clear_as_in_a_gan,
}


@pytest.mark.parametrize("way", CLEARING)
def test_gradients_that_are_never_cleared_are_reported(way):
    class AccumulatingRun(Run):
        def step(self, loss_of):
            for _ in range(2):
                self.guard.observe_loss(loss := loss_of(self.model))
                loss.backward()
            self.optimizer.step()
            CLEARING[way](self)

    run = AccumulatingRun().train(60)
    if way == "never":
        run.assert_reported("Gradients are never cleared: since step 1,")
    else:
        run.assert_healthy()
    run.guard.remove()
    assert not any(param._backward_hooks for param in run.model.parameters())


@pytest.mark.parametrize("loads_weights", [True, False])
def test_a_resume_without_the_weights_is_reported(loads_weights):
    first = Run().train(250)
    run = Run()
    if loads_weights:
        run.model.load_state_dict(first.model.state_dict())
    run.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    run.guard.load_state_dict(first.guard.state_dict())
    run.train(100)
    if loads_weights:
        run.assert_healthy()
    else:
        run.assert_reported("at step 251, which is most of the way back to its first value")


def test_labels_that_are_all_masked_from_some_step_on_are_reported():
    run = Run().train(60).train(100, lambda model: 0 * loss_of(model))
    assert "to 0 near step 61, so the run has had next to no gradient" in run.verdict()


def test_labels_that_turn_random_for_good_are_reported():
    def on_random_labels(model):
        return nn.functional.cross_entropy(model(torch.randn(64, 16)), torch.randint(8, (64,)))

    run = Run().train(200).train(150, on_random_labels)
    assert "near step 201, and stayed up" in run.verdict()


@pytest.mark.parametrize(("lr", "is_reported"), [(1e-6, True), (1e-3, False)])
def test_a_learning_rate_that_is_too_low_is_reported(lr, is_reported):
    model = classifier()
    verdict = Run(model, adam(model.parameters(), lr)).train(150).verdict()
    assert verdict.startswith("The learning rate may be too low" if is_reported else "Healthy")


@pytest.mark.parametrize("has_nan", [True, False])
def test_a_loss_scale_that_drains_is_reported(has_nan):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**16 if has_nan else 2.0**127)

    class ScaledRun(Run):
        tries = 0

        def step(self, loss_of):
            self.tries += 1
            self.optimizer.zero_grad()
            self.guard.observe_loss(loss := 100 * loss_of(self.model))
            scaler.scale(loss).backward()
            if has_nan and self.tries % 5 == 0:
                self.model[0].bias.grad[0] = math.nan
            scaler.step(self.optimizer)
            scaler.update()

    run = ScaledRun().train(120)
    if has_nan:
        run.assert_reported(
            "The loss scale is draining: since step 5 it has fallen from 6.55e+04 to"
        )
    else:
        run.assert_healthy()


@pytest.mark.parametrize("recover", [True, False])
def test_an_optimizers_state_that_overflows_in_float16_is_reported(recover):
    model = nn.Linear(4, 4, bias=False).half()
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-3, eps=1e-3)
    run = Run(model, optimizer, recover=recover, limit_rate=False)
    run.train(45, lambda model: (model.weight.float() * (600 + 60 * torch.randn(4, 4))).sum())
    assert "had overflowed or underflowed in float16" in run.verdict()
    assert sum("in float16" in message for message in run.warnings) == 1


def test_counts_are_exact_beyond_the_events_that_are_kept():
    factors = iter([1, 1, math.nan] * 130)
    run = Run().train(390, lambda model: loss_of(model, 8) * next(factors))
    assert run.verdict().count("Step ") == 1
    assert run.verdict().endswith("In all, 130 steps had NaN or inf, the last at 390.")


def test_findings_survive_a_checkpoint():
    model = classifier()
    run = Run(model, adam(model[2].parameters())).train(60)
    loaded = Run()
    loaded.guard.load_state_dict(json.loads(json.dumps(run.guard.state_dict())))
    assert loaded.verdict() == run.verdict()
    assert "not in the optimizer" in loaded.verdict()
    assert "not in the optimizer" not in loaded.train(5).verdict()


def test_a_guard_raises_after_max_skipped_steps():
    run = Run(recover=False)
    assert run.guard.max_skipped_steps == 100
    run.guard.max_skipped_steps = 3
    with pytest.raises(FloatingPointError, match="3 steps in a row were skipped"):
        run.train(3, lambda model: loss_of(model) * math.nan)
