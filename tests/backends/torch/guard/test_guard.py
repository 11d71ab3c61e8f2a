"""`Guard` in a plain PyTorch loop."""

import copy
import json
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import clipcore
import clipcore_torch
from guarded import (
    ONLY_ROLLBACKS,
    Run,
    adamw,
    loss_of,
    make_model,
    rollbacks_of,
    rows,
    set_a_weight,
    weights_of,
)
from sweeps import sampled

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds", "ignore:the optimizer made NaN")
EXACTLY = {"rtol": 0, "atol": 0}


def two_optimizers(model):
    first, last = (model[i].weight for i in (0, 3))
    rest = [param for param in model.parameters() if param.ndim < 2]
    return [torch.optim.SGD([first, last], 0.01, momentum=0.9), torch.optim.AdamW(rest, 0.01)]


def set_a_moment(run, key, value):
    run.optimizers[-1].state[run.model[0].bias][key][0] = value


HARMS = {
    "NaN weight": (lambda run: set_a_weight(run.model, math.nan), "nonfinite"),
    "high learning rate": (Run.train_too_fast, "loss"),
    "huge weight": (lambda run: set_a_weight(run.model, 1e6), "state"),
    "NaN moment": (lambda run: set_a_moment(run, "exp_avg", math.nan), "state"),
    "inf second moment": (lambda run: set_a_moment(run, "exp_avg_sq", math.inf), "state"),
    "huge second moment": (lambda run: set_a_moment(run, "exp_avg_sq", 1e30), "state"),
}
OPTIMIZERS = {"plain": adamw, "fused": lambda m: adamw(m, fused=True), "two": two_optimizers}


@pytest.mark.parametrize("optimizers", OPTIMIZERS)
@pytest.mark.parametrize("harm", HARMS)
def test_the_guard_rolls_back_to_exactly_the_state_of_a_healthy_step(harm, optimizers, caplog):
    seen = []
    options = ONLY_ROLLBACKS if harm == "high learning rate" else {}
    run = Run(OPTIMIZERS[optimizers], on_event=seen.append, **options)
    states = {run.train(20).steps: run.state() for _ in range(3)}
    do_harm, cause = HARMS[harm]
    do_harm(run.train(5))
    event = run.train_until_rollback()
    assert (event["cause"], event["step"]) == (cause, run.steps)
    assert_close(run.state(), states[event["to_step"]], **EXACTLY)
    assert seen[-1] == event
    assert f"step {run.steps} rolled back to step {event['to_step']}: " in caplog.text
    metrics = run.train(60).guard.metrics()
    assert (metrics["steps"], metrics["rollbacks"], metrics["rate_factor"]) == (run.steps, 1, 1)
    assert run.has_learned()


def test_a_healthy_run_is_the_unguarded_one_bit_for_bit_but_for_a_small_first_step(caplog):
    gentle = lambda model: adamw(model, 5e-4)  # noqa: E731
    guarded, plain = Run(gentle).train(150), Run(gentle, is_guarded=False)
    for rate, steps in [(5e-4 / 64, 1), (5e-4, 149)]:
        plain.optimizers[0].param_groups[0]["lr"] = rate
        plain.train(steps)
    assert_close(guarded.state(), plain.state(), **EXACTLY)
    assert (guarded.guard.events(), caplog.text) == ([], "")


def test_data_that_changes_for_good_is_learned():
    run = Run().train(80).train(250, lambda batch: batch * torch.tensor([1, 1, 1, 1, -1]))
    assert rollbacks_of(run.guard) == []
    assert loss_of(run.model, rows(0, 500) * torch.tensor([1, 1, 1, 1, -1])) < 0.05


def test_a_fault_in_the_first_steps_rolls_back_to_an_optimizer_without_state():
    run = Run()
    start = weights_of(run.model)
    set_a_weight(run.train(3).model, math.nan)
    assert run.train_until_rollback()["to_step"] == 0
    assert_close(list(run.model.parameters()), [start[n] for n, _ in run.model.named_parameters()])
    assert not run.optimizers[0].state


def test_a_cut_in_the_learning_rate_reaches_the_update_and_no_scheduler():
    run = Run(lambda model: torch.optim.SGD(model.parameters(), 0.05), rule=clipcore.no_op())
    schedule = torch.optim.lr_scheduler.ExponentialLR(run.optimizers[0], 0.9)
    for _ in range(2):
        set_a_weight(run.train(45).model, math.nan)
        run.train_until_rollback()
    assert run.guard.metrics()["rate_factor"] == 0.3
    bias = run.model[3].bias
    for step in range(3):
        before = bias.item()
        run.train(1)
        assert before - bias.item() == pytest.approx(
            0.3 * 0.05 * 0.9**step * bias.grad.item(), 1e-3
        )
        schedule.step()
    assert run.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.05 * 0.9**3)


def test_the_cut_multiplies_the_learning_rate_inside_the_step():
    run = Run(lambda model: torch.optim.SGD(model.parameters(), 0.01), **ONLY_ROLLBACKS)
    for _ in range(2):
        set_a_weight(run.train(45).model, math.nan)
        event = run.train_until_rollback()
    before = run.model[0].weight.detach().clone()
    weight = run.train(1).model[0].weight
    assert event["rate_factor"] == 0.3
    assert_close(weight.detach(), before - 0.3 * 0.01 * weight.grad)


def test_an_optimizer_that_always_fails_ends_in_an_error_with_the_run_restored():
    run = Run(lambda model: adamw(model, eps=0), recover=clipcore.Recovery(max_rollbacks=2))
    with pytest.raises(FloatingPointError, match="after each of 2 rollbacks"):
        run.train(50, lambda batch: batch * torch.tensor([1, 1, 1, 0, 1]))  # 0 / 0 in Adam.
    assert_close(list(run.model.parameters()), list(make_model().parameters()))


# Buffers


@pytest.mark.parametrize("first_steps", [0, 5])
def test_a_skipped_step_leaves_no_trace_in_the_buffers(first_steps):
    run = Run().train(first_steps)
    before = run.state()
    assert_close(run.train(1, lambda batch: batch * math.nan).state(), before, **EXACTLY)


def test_a_huge_batch_does_not_stay_in_batch_norm():
    run = Run().train(5)
    before = run.model[1].running_var.clone()
    with pytest.warns(UserWarning, match="put them back"):
        run.train(1, lambda batch: batch * torch.tensor([1e6] * 4 + [1]))
    assert_close(run.model[1].running_var, before, **EXACTLY)


@pytest.mark.parametrize("first_steps", [0, 5])
def test_inputs_that_are_rightly_large_reach_batch_norm(first_steps, recwarn):
    run = Run().train(first_steps).train(60, lambda batch: batch * torch.tensor([1e3] * 4 + [1]))
    assert run.model[1].running_var.min() > 1e4
    assert bool(recwarn.list) == (first_steps > 0)


# Where the loss comes from


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = make_model()

    def forward(self, batch):
        return {"loss": loss_of(self.net, batch)}


class FromOutputs(Run):
    call = None

    def backward(self, batch):
        for half in batch.chunk(2):
            (self.model if self.call is None else self.call)(half)["loss"].backward()
        with torch.no_grad():
            self.model.eval()(batch * 1e3)  # An evaluation, whose loss must not count.
        self.model.train()


class Compiled(FromOutputs):
    def __init__(self, **options):
        super().__init__(**options)
        self.call = torch.compile(self.model, backend="aot_eager", fullgraph=True)
        self.update = torch.compile(self.optimizers[0].step, backend="eager")


class WithClosure(Run):
    def backward(self, batch):
        self.batch = batch

    def update(self):
        def closure():
            (loss := loss_of(self.model.net, self.batch)).backward()
            return loss

        self.optimizers[0].step(closure)


@pytest.mark.parametrize("kind", [FromOutputs, Compiled, WithClosure])
def test_the_loss_need_not_be_passed(kind):
    run = kind(model=WithLoss(), **ONLY_ROLLBACKS).train(65).train_too_fast()
    assert run.train_until_rollback()["cause"] == "loss"


def test_without_a_loss_the_guard_warns_once_and_still_recovers_from_nan():
    class Silent(Run):
        def backward(self, batch):
            loss_of(self.model, batch).backward()

    with pytest.warns(UserWarning, match="sees no loss") as caught:
        run = Silent().train(45)
    assert len(caught) == 1
    set_a_weight(run.model, math.nan)
    assert run.train_until_rollback()["to_step"] == 20


def test_a_rule_that_needs_the_loss_gets_it_too():
    run = Run(rule=clipcore.skip_spikes(on="loss", warmup_steps=10)).train(30)
    run.train(1, lambda batch: batch + torch.tensor([0, 0, 0, 0, 50]))
    assert run.guard.events()[-1]["step"] == 31
    assert run.guard.events()[-1]["action"] == "skipped"


# Mixed precision, and what is trained


class Scaled(Run):
    def __init__(self, *args):
        super().__init__(*args)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)

    def backward(self, batch):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(self.model, batch)
        self.guard.observe_loss(loss)
        self.scaler.scale(loss).backward()
        self.loss = loss.item()

    def update(self):
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()


@pytest.mark.parametrize("optimizers", OPTIMIZERS)
def test_a_scalers_first_overflows_are_healthy_but_a_nan_weight_is_not(optimizers):
    run = Scaled(OPTIMIZERS[optimizers]).train(70)
    assert run.scaler.get_scale() < 2.0**20
    assert rollbacks_of(run.guard) == []
    set_a_weight(run.model, math.nan)
    assert run.train_until_rollback()["cause"] == "nonfinite"
    assert run.train(60).has_learned()
    assert "update" not in vars(run.scaler)


def test_the_loss_scale_rolls_back_with_the_weights():
    run = Scaled().train(70)
    scale = run.scaler.get_scale()
    for _ in range(3):
        set_a_weight(run.model, math.nan)
        run.train_until_rollback()
    assert run.scaler.get_scale() == scale


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_bfloat16_weights_roll_back(is_on_disk, tmp_path):
    recovery = clipcore.Recovery(folder=tmp_path / "new" if is_on_disk else None)
    run = Run(model=make_model().bfloat16(), recover=recovery)
    good = run.train(20, torch.Tensor.bfloat16).state()
    set_a_weight(run.train(25, torch.Tensor.bfloat16).model, math.nan)
    while not rollbacks_of(run.guard) and run.steps < 80:
        run.train(1, torch.Tensor.bfloat16)
    assert_close(run.state(), good, **EXACTLY)
    assert [path.name for path in tmp_path.rglob("*")] == ["new"] * is_on_disk


def test_frozen_weights_that_do_not_keep_changing_are_in_no_snapshot():
    model = make_model()
    model[0].requires_grad_(False)
    run = Run(model=model).train(45)
    model[0].bias.fill_(0.25)
    set_a_weight(model, math.nan)
    run.train_until_rollback()
    assert model[0].bias.tolist() == [0.25] * 8


@pytest.mark.parametrize(
    "name",
    sampled(["Prodigy", "SOAP", "Lookahead", "Ranger21", "Shampoo"], ["Prodigy", "Lookahead"]),
)
def test_after_a_rollback_other_optimizers_go_on_as_they_did_from_the_snapshot(name):
    import pytorch_optimizer

    def make(model):
        if name == "Lookahead":
            return pytorch_optimizer.Lookahead(adamw(model), k=3)
        more = {"num_iterations": 200} if name == "Ranger21" else {}
        return getattr(pytorch_optimizer, name)(model.parameters(), **more)

    harmed, calm = (Run(make, rule=clipcore.no_op(), limit_rate=False).train(20) for _ in range(2))
    set_a_weight(harmed.train(25).model, math.nan)
    assert harmed.train_until_rollback()["to_step"] == 20
    harmed.steps = 20
    assert_close(weights_of(harmed.train(5).model), weights_of(calm.train(5).model))


# State


def test_a_resumed_run_keeps_its_record_and_trusts_its_checkpoint():
    run = Run()
    for _ in range(2):
        set_a_weight(run.train(45).model, math.nan)
        run.train_until_rollback()
    resumed = Run()
    resumed.guard.load_state_dict(json.loads(json.dumps(run.guard.state_dict(), allow_nan=False)))
    resumed.model.load_state_dict(run.model.state_dict())
    resumed.optimizers[0].load_state_dict(copy.deepcopy(run.optimizers[0].state_dict()))
    resumed.steps = saved_at = run.steps
    assert resumed.guard.metrics() == pytest.approx(run.guard.metrics(), nan_ok=True)
    assert rollbacks_of(resumed.guard) == rollbacks_of(run.guard)
    assert_close(resumed.train(5).state(), run.train(5).state(), **EXACTLY)
    set_a_weight(resumed.model, math.nan)
    assert resumed.train_until_rollback()["to_step"] == saved_at


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_brings_back_its_rollbacks_and_origins(tmp_path):
    run, resumed = Run().train(50), Run()
    set_a_weight(run.model, math.nan)
    rollback = run.train_until_rollback()
    dcp.save({"guard": run.guard}, checkpoint_id=tmp_path)
    dcp.load({"guard": resumed.guard}, checkpoint_id=tmp_path)
    assert rollbacks_of(resumed.guard) == [rollback]
    assert resumed.guard.state_dict() == run.guard.state_dict()


def test_the_guard_resumes_with_the_saved_rule_unless_it_was_given_one():
    saved = Run(rule="zclip(z_thresh=3)").train(3).guard.state_dict()
    default, other = Run(), Run(rule=clipcore.zclip(z_thresh=4))
    for run in (default.train(1), other):
        run.guard.load_state_dict(saved)
        assert run.train(1).guard.metrics()["steps"] == 4
    assert "z_thresh=3" in repr(default.guard)
    assert "z_thresh=4" in repr(other.guard)


def test_the_guard_takes_over_from_the_rule_that_was_recommended_before():
    run = Run(is_guarded=False)
    clip = clipcore_torch.monitor(clipcore.step_guard())
    with clip.attach(run.optimizers, run.model):
        run.train(5)
    run.guard = clipcore_torch.Guard(run.optimizers, run.model)
    run.guard.load_state_dict(clip.state_dict())
    assert run.train(1).guard.metrics()["steps"] == 6
    with pytest.raises(clipcore.StateError, match="under 'clipper'"):
        clip.load_state_dict(run.guard.state_dict())


@pytest.mark.parametrize(
    "change",
    [{"format": 9}, {"recovery": {}}, {"clipper": {}}, {"guard": "mine()"}, {"guard": "agc()"}],
    ids=str,
)
def test_damaged_state_changes_nothing(change):
    run = Run().train(3)
    before = run.guard.state_dict()
    with pytest.raises(clipcore.StateError):
        run.guard.load_state_dict({**Run().train(1).guard.state_dict(), **change})
    assert run.guard.state_dict() == before


def test_remove_leaves_nothing_behind():
    run = Run().train(3)
    run.guard.remove()
    assert "step" not in vars(run.optimizers[0])
    assert vars(run.model).keys() == vars(make_model()).keys()
    assert run.model._forward_hooks == run.model._forward_pre_hooks == {}
    assert run.train(2).guard.metrics()["steps"] == 3


def test_without_recovery_the_guard_only_clips_and_bounds():
    run = Run(recover=False).train(45)
    set_a_weight(run.model, 1e6)
    assert run.train(30).guard.metrics()["rollbacks"] == 0
    assert run.guard.metrics()["bounded_steps"] > 0


def test_wrong_arguments_are_named_and_attach_nothing(tmp_path):
    model = make_model()
    optimizer = adamw(model)
    (tmp_path / "file").touch()
    for arguments, options, error in [
        ((model, optimizer), {}, "model must be"),
        ((optimizer, model, 1.0), {}, "expected a rule"),
        ((optimizer, model), {"recover": 20}, "recover must be"),
        ((optimizer, model), {"on_event": 1}, "on_event must be"),
        (
            (optimizer, model),
            {"recover": clipcore.Recovery(folder=tmp_path / "file")},
            "folder must",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=error):
            clipcore_torch.Guard(*arguments, **options)
        assert "step" not in vars(optimizer)
    with pytest.warns(UserWarning, match="none of the model's parameters.*recovery is off"):
        clipcore_torch.Guard(optimizer, make_model())
