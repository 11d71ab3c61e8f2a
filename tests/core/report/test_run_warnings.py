"""A clipper without a guard warns once of a run that stops learning, and never of a healthy one."""

import math
import warnings

import pytest
import schedulefree
import torch
from torch import nn

import clipcore
import clipcore_torch
from clipcore._engine._diagnostics import NormWarnings

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


def record_warnings(run, *args, **options):
    """Call the function and return clipcore's warnings, except that of a non-finite gradient."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        run(*args, **options)
    messages = [str(each.message) for each in caught if each.category.__name__ == "ClipWarning"]
    return [message for message in messages if not message.startswith("a gradient holds")]


def regression(model=None, make_optimizer=None):
    torch.manual_seed(0)
    model = model or nn.ModuleDict({"head": nn.Linear(4, 1)})
    return model, (make_optimizer or torch.optim.AdamW)(model.parameters())


def train(model, optimizer, steps, *, factor=None, offset=0.0, scaler=None, inputs=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(1, steps + 1):
        x = torch.randn(32, 4)
        y = 0.3 * x[:, :1] + 0.1 * torch.randn(32, 1) + offset
        x = x * (inputs(step) if inputs else 1)
        optimizer.zero_grad()
        loss = (nn.Sequential(*model.values())(x) - y).square().mean()
        scaler.scale(loss * (factor(step) if factor else 1)).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_drops_every_step_is_named(fused):
    model, optimizer = regression(None, lambda p: torch.optim.AdamW(p, fused=fused))
    clip = clipcore_torch.spike_guard()
    clip.max_skipped_steps = None
    clip.attach(optimizer)
    scaler = torch.amp.GradScaler("cpu")
    (message,) = record_warnings(
        train, model, optimizer, 150, factor=lambda _: math.nan, scaler=scaler
    )
    assert ("the gradients held NaN" if fused else "the loss scaler found NaN") in message


def test_a_tensor_with_far_to_go_is_named():
    model, optimizer = regression(None, lambda p: torch.optim.SGD(p, 0.1))
    clipcore_torch.step_guard(adaptive=False, exclude="head.weight").attach(optimizer, model)
    (message,) = record_warnings(train, model, optimizer, 310, offset=300)
    assert "holds back head.bias on nearly every step" in message


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_moment_that_is_not_finite_is_named(value):
    model, optimizer = regression()
    train(model, optimizer, 1)
    optimizer.state[model.head.bias]["exp_avg_sq"].fill_(value)
    clipcore_torch.spike_guard(exclude="head.weight").attach(optimizer, model)
    (message,) = record_warnings(train, model, optimizer, 20)
    assert "exp_avg_sq of tensor 'head.bias'" in message


@pytest.mark.parametrize(
    ("rule", "spike_step", "is_reported"),
    [
        (clipcore.spike_guard(), 1, True),
        (clipcore.ema_clip(warmup_steps=20), 7, True),
        (clipcore.spike_guard(), 5, False),
        (clipcore.spike_guard(warmup_clip=2), 1, False),
    ],
    ids=str,
)
def test_a_spike_before_the_rule_has_a_limit_is_named(rule, spike_step, is_reported):
    model, optimizer = regression()
    clipcore_torch.Clipper(rule).attach(optimizer)
    messages = record_warnings(
        train, model, optimizer, 60, factor=lambda step: 1e5 if step == spike_step else 1
    )
    matches = [f"step {spike_step} was a spike" in message for message in messages]
    assert matches == ([True] if is_reported else [])


def with_batch_norm():
    layers = {"body": nn.Linear(4, 8), "norm": nn.BatchNorm1d(8), "head": nn.Linear(8, 1)}
    return nn.ModuleDict(layers)


@pytest.mark.parametrize("size", [math.nan, math.inf, 1e6])
def test_batch_norms_statistics_that_a_batch_has_ruined_are_named(size):
    model, optimizer = regression(with_batch_norm())
    clipcore_torch.spike_guard().attach(optimizer, model)
    (message,) = record_warnings(
        train, model, optimizer, 45, inputs=lambda step: size if step == 22 else 1
    )
    assert "in norm.running_var by step" in message


@pytest.mark.parametrize(("size", "huge_steps"), [(1e3, 1), (1e6, 1), (1e6, 15)])
def test_statistics_that_the_first_batches_have_ruined_are_named(size, huge_steps):
    model, optimizer = regression(with_batch_norm())
    clipcore_torch.spike_guard().attach(optimizer, model)
    messages = record_warnings(
        train, model, optimizer, 75, inputs=lambda step: size if step <= huge_steps else 1
    )
    assert ["in norm.running_var by step" in message for message in messages] == [True]


@pytest.mark.parametrize("size", [1e-4, 1e4])
def test_a_variance_that_rightly_falls_is_not_ruined(size):
    """The variance falls from its initial 1 to that of tiny inputs, or along with the weights."""
    model, optimizer = regression(with_batch_norm(), lambda p: torch.optim.AdamW(p, 1e-3, eps=1))
    optimizer.param_groups[0]["weight_decay"] = 20
    clipcore_torch.spike_guard().attach(optimizer, model)
    sizes = []
    optimizer.register_step_post_hook(lambda *_: sizes.append(model.norm.running_var.max()))
    assert record_warnings(train, model, optimizer, 200, inputs=lambda _: size) == []
    assert sizes[-1] < max(sizes) / 100


@pytest.mark.parametrize("ruined", [0, 1, None])
def test_layers_of_one_name_in_two_modules_are_distinguished(ruined):
    models, clip = [with_batch_norm(), with_batch_norm()], clipcore_torch.spike_guard()

    def run():
        for step in range(12):
            for position, model in enumerate(models):
                size = 1e6 if (step, position) == (5, ruined) else 1
                nn.Sequential(*model.values())(size * torch.randn(32, 4)).square().mean().backward()
            clip(models)

    named = [
        f"in {ruined}.norm.running_var by step 11" in message for message in record_warnings(run)
    ]
    assert named == ([] if ruined is None else [True])


def test_a_healthy_run_gets_no_warning():
    """The run has large inputs, a warm-up from 0, idle layers, and a scaler's first overflows."""
    model, optimizer = regression(with_batch_norm())
    model.body.bias.requires_grad_(False)
    optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(3))]})
    clipcore_torch.monitor(clipcore.step_guard()).attach(optimizer, model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 150, 1))
    optimizer.register_step_post_hook(lambda *_: schedule.step())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    assert record_warnings(train, model, optimizer, 520, scaler=scaler, inputs=lambda _: 1e4) == []
    assert scaler.get_scale() < 2.0**127


def test_a_warning_from_an_attached_step_points_at_the_users_line():
    model, optimizer = regression()
    clipcore_torch.spike_guard().attach(optimizer, model)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)  # It wraps the step once more.
    with pytest.warns(UserWarning, match="a gradient holds") as caught:
        train(model, optimizer, 1, factor=lambda _: math.nan)
    assert [each.filename for each in caught] == [__file__]


def test_a_drop_in_that_never_gets_a_gradient_says_so(monkeypatch):
    monkeypatch.setattr("clipcore_torch._drop_ins._NOTICES", NormWarnings())
    model = nn.Linear(1, 1)
    (message,) = record_warnings(
        lambda: [clipcore_torch.clip_grad_norm_(model, 1) for _ in range(300)]
    )
    assert "calls had no gradient" in message


def test_a_schedule_free_optimizer_under_a_bound_is_named():
    model, optimizer = regression(None, schedulefree.AdamWScheduleFree)
    optimizer.train()
    clipcore_torch.step_guard().attach(optimizer)
    (message,) = record_warnings(train, model, optimizer, 3)
    assert "keeps its own copy of the weights" in message


def test_the_warning_for_a_weight_that_holds_inf_says_to_exclude_it():
    model, optimizer = regression()
    model.head.weight.data[0, 0] = -math.inf
    clipcore_torch.clip_update().attach(optimizer)
    model.head.weight.grad = torch.ones(1, 4)
    (message,) = record_warnings(optimizer.step)
    assert "holds inf on purpose, such as a mask, has the same effect: exclude" in message
