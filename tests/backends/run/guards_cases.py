"""Training loops that know nothing of clipcore. test_run.py runs this file under `clipcore run`."""

import copy
import gc
import itertools
import math
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import clipcore_torch
from _clipcore_run._guards import GUARDS
from clipcore._guard._controller import Controller
from clipcore._report import report_as_text

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


@pytest.fixture(autouse=True)
def guards():
    """Give each case the guards of a new process."""
    gc.collect()
    GUARDS.__init__(GUARDS.options)
    torch.manual_seed(0)
    yield GUARDS
    GUARDS.summaries.clear()


@pytest.fixture
def stats(monkeypatch):
    """Collect each guard's stats of each step, in a list for each guard."""
    by_guard, learn = {}, Controller.update_lr_limit

    def collect(controller, step):
        by_guard.setdefault(controller, []).append(step)
        learn(controller, step)

    monkeypatch.setattr(Controller, "update_lr_limit", collect)
    return by_guard.values()


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def loss_on_new_batch(model):
    x = torch.randn(32, 4)
    return (model(x) - x[:, :1]).square().mean()


def train(model, optimizer, steps, before_step=lambda step: None):
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_on_new_batch(model)
        loss.backward()
        before_step(step)
        optimizer.step()
        losses.append(loss.item())
    return losses


def titles(guards):
    return [summary.title for summary in guards.summaries]


def reports(guards):
    return [report_as_text(summary.read_state()) for summary in guards.summaries]


def losses_in(steps):
    return pytest.approx([step.loss for step in steps], rel=1e-5)


def test_a_healthy_run_ends_as_under_a_guard_of_its_own(guards):
    model = network()
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    train(model, torch.optim.AdamW(model.parameters(), 0.01), 120)
    assert titles(guards) == ["AdamW on Sequential (49 weights)"]
    assert reports(guards)[0].startswith("Healthy")

    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(twin.parameters(), 0.01)
    guard = clipcore_torch.Guard(optimizer, twin)
    for _ in range(120):
        optimizer.zero_grad()
        guard.observe_loss(loss := loss_on_new_batch(twin))
        loss.backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_nan_weight_is_rolled_back(guards):
    model = network()

    def damage(step):
        if step == 60:
            model[0].weight.data[0, 0] = math.nan

    losses = train(model, torch.optim.AdamW(model.parameters(), 0.01), 100, damage)
    assert losses[-1] < 0.1
    assert "rolled back" in reports(guards)[0]


@pytest.mark.parametrize("max_norm", [math.inf, 0.01])
def test_the_scripts_clipping_stays_and_does_not_hide_the_predicted_fall(max_norm, stats):
    """With a loss of w², a plain step predicts a fall of 4·lr·w², times any clipping's factor."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.002)
    weights = []
    for _ in range(3):
        weights.append(model.weight.item())
        optimizer.zero_grad()
        model.weight.square().sum().backward()
        clip_grad_norm_(model.parameters(), max_norm=max_norm)
        optimizer.step()
    w, applied = weights[-1], min(2 * weights[-1], max_norm)
    assert w - model.weight.item() == pytest.approx(0.002 * applied, rel=0.01)
    (steps,) = stats
    assert steps[-1].norm == pytest.approx(2 * w, rel=1e-3)
    assert steps[-1].predicted_fall == pytest.approx(2 * w * 0.002 * applied, rel=0.01)


@pytest.mark.parametrize(
    ("kind", "is_bounded"), [(torch.optim.SGD, False), (torch.optim.Adam, True)]
)
def test_the_scripts_clipping_replaces_the_bound_only_under_sgd(kind, is_bounded):
    """The loss is negative, so that no limit on the learning rate applies."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = kind(model.parameters(), 2.0)
    for _ in range(4):
        before = model.weight.item()
        optimizer.zero_grad()
        (-model.weight.sum()).backward()
        clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
    change = model.weight.item() - before
    assert change < 0.05 if is_bounded else change == pytest.approx(0.5, rel=1e-4)


def test_a_script_that_clips_every_step_gets_no_warning(guards):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    train(model, optimizer, 220, lambda _: clip_grad_norm_(model.parameters(), 0.01))
    assert reports(guards)[0].startswith("Healthy")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_loss_is_the_unscaled_sum_of_a_steps_backward_passes(is_scaled, fused, stats):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=is_scaled)
    expected = []
    for _ in range(6):
        optimizer.zero_grad(set_to_none=False)
        losses = [loss_on_new_batch(model) / 3 for _ in range(3)]
        for loss in losses:
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        expected.append(sum(losses).item())
    assert [expected] == [*map(losses_in, stats)]


def test_a_closure_that_returns_nothing_has_a_loss(stats):
    model, expected = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def closure():
        optimizer.zero_grad()
        (loss := loss_on_new_batch(model)).backward()
        expected.append(loss.item())

    for _ in range(4):
        optimizer.step(closure)
    assert [expected] == [*map(losses_in, stats)]


def test_a_backward_pass_whose_gradients_are_cleared_or_that_is_nested_does_not_count(stats):
    model, expected = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(4):
        x = torch.randn(1, 4, requires_grad=True)
        (100 * model(x)).sum().backward()  # An attack needs the gradient of the input.
        optimizer.zero_grad()
        loss = checkpoint(model, x, use_reentrant=True).square().mean()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert [expected] == [*map(losses_in, stats)]


def test_each_network_of_a_gan_gets_its_own_guard_and_loss(guards, stats):
    gan = nn.ModuleDict({"generator": nn.Linear(4, 4), "critic": network()})
    for_critic, for_generator = (
        torch.optim.Adam(gan[name].parameters()) for name in ("critic", "generator")
    )
    critics, generators = [], []
    for _ in range(110):
        for_critic.zero_grad()
        real = (gan.critic(torch.randn(32, 4) + 1) - 1).square().mean()
        fake = gan.critic(gan.generator(torch.randn(32, 4))).square().mean()  # It is not detached.
        real.backward(), fake.backward()
        for_critic.step()
        for_generator.zero_grad()
        fooled = (gan.critic(gan.generator(torch.randn(32, 4))) - 1).square().mean()
        fooled.backward()
        for_generator.step()
        critics.append((real + fake).item()), generators.append(fooled.item())
    assert titles(guards) == ["Adam on Sequential (49 weights)", "Adam on Linear (20 weights)"]
    assert [critics, generators] == [*map(losses_in, stats)]


def test_optimizers_that_share_a_model_and_a_loss_share_a_guard(guards, stats):
    model = network()
    optimizers = [
        kind([param for param in model.parameters() if param.ndim == ndim], 0.01)
        for kind, ndim in [(torch.optim.SGD, 2), (torch.optim.AdamW, 1)]
    ]
    expected = []
    for _ in range(60):
        model.zero_grad()
        (loss := loss_on_new_batch(model)).backward()
        for optimizer in optimizers:
            optimizer.step()
        expected.append(loss.item())
    assert titles(guards) == ["SGD and AdamW on Sequential (49 weights)"]
    assert [expected] == [*map(losses_in, stats)]


def test_parameters_from_several_modules_and_from_none_are_guarded(guards):
    encoder, decoder, scale = nn.Linear(4, 8), nn.Linear(8, 1), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters(), scale], 0.01)

    def damage(step):
        if step == 50:
            scale.data.fill_(math.nan)

    losses = train(lambda x: scale * decoder(encoder(x)), optimizer, 90, damage)
    assert titles(guards) == ["Adam on Linear and Linear (50 weights)"]
    assert losses[-1] < 0.1


def test_the_model_is_the_whole_network_when_only_its_head_is_trained(guards):
    model = network()
    model[0].requires_grad_(False)
    train(model, torch.optim.SGD(model[2].parameters(), 0.01), 2)
    assert titles(guards) == ["SGD on Sequential (9 weights)"]


def test_lbfgs_after_adam_runs_unguarded_and_the_command_says_why(guards, capfd):
    model, x = nn.Linear(4, 1), torch.randn(32, 4)
    train(model, torch.optim.Adam(model.parameters()), 30)
    optimizer = torch.optim.LBFGS(model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := (model(x) - x[:, :1]).square().mean()).backward()
        return loss

    optimizer.step(closure)
    assert closure() < 1e-6
    assert "LBFGS is not guarded, because L-BFGS evaluates" in capfd.readouterr().err


def test_a_script_that_makes_a_new_optimizer_at_each_step_learns_as_much(guards, capfd):
    model = nn.Linear(4, 1)
    for _ in range(60):
        (loss,) = train(model, torch.optim.SGD(model.parameters(), 0.1), 1)
    assert loss < 1e-6
    assert len(guards.summaries) == 4
    assert capfd.readouterr().err.count("a new optimizer every few steps") == 1


def test_a_long_run_after_several_short_ones_is_guarded_from_its_51st_step(guards, stats):
    model = network()
    for steps in (5, 5, 5, 5, 5, 80):
        losses = train(model, torch.optim.AdamW(model.parameters()), steps)
    assert [summary.steps for summary in guards.summaries] == [5, 5, 5, 5, 30]
    assert losses[50:] == losses_in([*stats][-1])


def test_a_script_that_never_calls_backward_is_not_told_to_call_a_guard():
    model = network()
    optimizer = torch.optim.SGD(params := [*model.parameters()], 0.01)
    with pytest.warns(UserWarning, match="sees no loss.*clipcore run takes"):  # noqa: PT031
        for _ in range(110):
            grads = torch.autograd.grad(loss_on_new_batch(model), params)
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            optimizer.step()


def test_each_fold_has_a_report_and_its_model_is_freed(guards):
    models = []
    for _ in range(6):
        model = network()
        models.append(weakref.ref(model[0].weight))
        train(model, torch.optim.AdamW(model.parameters(), 0.01), 50)
    assert [model() is None for model in models] == [True] * 5 + [False]
    assert ["Steps    50\n" in report for report in reports(guards)] == [True] * 6


@pytest.mark.parametrize("steps_before", [0, 3])
def test_a_script_with_a_guard_of_its_own_is_left_alone(steps_before, guards, stats, capfd):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    train(model, optimizer, steps_before)
    guard = clipcore_torch.Guard(optimizer, model)
    train(model, optimizer, 5)
    assert guard.metrics()["steps"] == 5
    assert [len(steps) for steps in stats] == [steps for steps in (steps_before, 5) if steps]
    assert "has a guard of its own" in capfd.readouterr().err


def test_a_scheduler_a_copy_and_a_pickle_work_as_they_do_without_a_guard():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(3):
        train(model, optimizer, 1)
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.01 / 8
    assert b"clipcore" not in pickle.dumps((model, optimizer, copy.deepcopy((model, optimizer))))


def test_a_scripted_model_is_guarded(guards):
    model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(4), network()))

    def damage(step):
        if step == 60:
            next(model.parameters()).data.fill_(math.nan)

    assert train(model, torch.optim.AdamW(model.parameters(), 0.01), 100, damage)[-1] < 0.3
    assert "rolled back" in reports(guards)[0]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="only on later releases does it compile")
def test_clipping_still_compiles_into_one_graph():
    model = network()
    loss_on_new_batch(model).backward()
    params = [*model.parameters()]
    torch.compile(lambda: clip_grad_norm_(params, 0.01), backend="eager", fullgraph=True)()
    assert clip_grad_norm_(params, 1.0).item() == pytest.approx(0.01, rel=1e-3)


def test_optimizers_that_step_during_the_backward_pass_are_left_alone(guards, capfd):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    model.weight.sum().backward()
    assert (model.weight.item(), guards.summaries) == (0.5, [])
    assert "it steps during the backward pass" in capfd.readouterr().err


def test_accelerates_loop_with_a_loss_scale_is_guarded_once(guards, stats):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    accelerator.scaler = torch.amp.GradScaler("cpu")  # A CPU gets none from the settings.
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    losses = []
    for _ in range(8):
        with accelerator.accumulate(model):
            accelerator.backward(loss := loss_on_new_batch(model))
            optimizer.step()
            assert not optimizer.step_was_skipped
            optimizer.zero_grad()
        losses.append(loss.item())
    means = [(first + second) / 2 for first, second in itertools.pairwise(losses)][::2]
    assert [means] == [*map(losses_in, stats)]


def batches():
    return torch.cat([torch.randn(6, 4, 4), torch.ones(6, 4, 1)], dim=2)


def run_hugging_face(folder, max_norm=1.0, callbacks=()):
    from trainer_runs import hugging_face_trainer

    hugging_face_trainer(folder, batches(), max_grad_norm=max_norm, callbacks=[*callbacks]).train()


def run_lightning(folder, max_norm=1.0, callbacks=()):
    from trainer_runs import lightning_run

    lightning_run(folder, batches(), gradient_clip_val=max_norm, callbacks=[*callbacks])


@pytest.mark.parametrize("run_trainer", [run_hugging_face, run_lightning])
def test_a_trainer_gets_a_callback_and_keeps_its_clipping(run_trainer, tmp_path, guards, stats):
    run_trainer(tmp_path, max_norm=0.01)
    (steps,) = stats
    assert [step.clipped_norm for step in steps] == pytest.approx([0.01] * 6, rel=1e-3)
    assert min(step.norm for step in steps) > 0.1
    assert ["Steps    6\n" in report for report in reports(guards)] == [True]


@pytest.mark.parametrize("name", ["transformers", "lightning"])
def test_a_trainer_with_a_guard_of_its_own_is_left_alone(name, tmp_path, guards, stats):
    callback = pytest.importorskip(f"clipcore_torch.{name}").GuardCallback()
    (run_lightning if name == "lightning" else run_hugging_face)(tmp_path, 0, [callback])
    assert (callback.metrics()["steps"], len(stats), guards.summaries) == (6, 1, [])


def test_lightning_runs_unguarded_with_an_optimizer_that_a_guard_refuses(guards, capfd):
    import lightning

    class Fit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return (self.weight - 3).square()

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(model := Fit(), [0, 1])
    assert model.weight.item() == pytest.approx(3)
    assert "the Trainer is not guarded, because L-BFGS" in capfd.readouterr().err
