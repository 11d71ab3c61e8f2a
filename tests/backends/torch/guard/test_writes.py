"""A guard undoes only what the optimizer did. What the user wrote stays, unless it is corrupt."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import swa_utils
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

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")
EXACTLY = {"rtol": 0, "atol": 0}


def with_a_buffer():
    model = make_model()
    model.register_buffer("weight_of_a_penalty", torch.tensor(0.0))
    model.register_buffer("phase", torch.tensor(0))
    model[1].bias.requires_grad_(False)
    return model


def grow_the_head(run):
    bias = run.model[3].bias
    bias.data = bias.data.expand(1, 1).clone()
    del run.optimizers[0].state[bias]
    bias.grad = None
    run.model[3].forward = lambda x: x @ run.model[3].weight.T + bias


def add_a_layer(run):
    run.model.append(nn.PReLU(init=1.0))
    run.optimizers[0].add_param_group({"params": run.model[4].parameters()})


def clear_the_moments(run):
    for state in run.optimizers[0].state.values():
        state["exp_avg"].zero_()


WRITES = {
    "a load": lambda run: run.model.load_state_dict(with_a_buffer().state_dict()),
    "a reset layer": lambda run: run.model[3].reset_parameters(),
    "one large weight": lambda run: set_a_weight(run.model, 20),
    "a small change": lambda run: run.model[0].weight.data.mul_(1.001),
    "pruning": lambda run: prune.l1_unstructured(run.model[0], "weight", 0.5),
    "a float buffer": lambda run: run.model.weight_of_a_penalty.fill_(500),
    "an integer buffer": lambda run: run.model.phase.fill_(1),
    "a new shape": grow_the_head,
    "a new layer": add_a_layer,
    "an unfrozen layer": lambda run: run.model[1].bias.requires_grad_(True),
    "a reset optimizer": lambda run: run.optimizers[0].state.clear(),
    "cleared moments": clear_the_moments,
}


@pytest.mark.parametrize("write", WRITES)
def test_no_rollback_crosses_a_write(write):
    run = Run(model=with_a_buffer()).train(65)
    WRITES[write](run)
    written = run.train(1).state()
    set_a_weight(run.train(8).model, math.nan)
    assert run.train_until_rollback()["to_step"] == 66
    assert_close(run.state(), written, **EXACTLY)
    assert math.isfinite(run.train(3).loss)


def test_no_rollback_crosses_a_change_of_dtype():
    run = Run().train(65)
    run.model.double()
    run.optimizers[0].load_state_dict(run.optimizers[0].state_dict())
    set_a_weight(run.train(4, torch.Tensor.double).model, math.nan)
    assert [e["to_step"] for e in rollbacks_of(run.train(5, torch.Tensor.double).guard)] == [66]
    assert math.isfinite(run.loss)


@pytest.mark.parametrize("write", ["a load", "one large weight", "pruning"])
def test_the_loss_that_a_write_brings_is_no_rise(write):
    run = Run(model=with_a_buffer()).train(105)
    WRITES[write](run)
    assert {event["action"] for event in run.train(80).guard.events()} <= {"clipped"}


def test_nan_that_comes_with_a_write_is_repaired_and_the_write_stays(caplog):
    run = Run()
    head = run.train(20).model[3].weight.detach().clone()
    run.train(25).model[0].weight.data.fill_(0.25)
    set_a_weight(run.model, math.nan)
    assert run.train(1).guard.events()[-1] == {"step": 46, "action": "repaired"}
    assert_close((run.model[0].weight.unique().item(), run.model[3].weight.data), (0.25, head))
    assert "step 46 put earlier values into the tensors" in caplog.text
    assert "At step 46 the guard put earlier values" in run.guard.report()


def shrink(model):
    for param in model.parameters():
        param.data.mul_(0.999)


def clamp(model):
    for param in model.parameters():
        param.data.clamp_(-1.2, 1.2)


@pytest.mark.parametrize("is_in_a_hook", [False, True], ids=["in the loop", "in a hook"])
@pytest.mark.parametrize("write", [shrink, clamp])
def test_a_small_write_on_every_step_leaves_recovery_on(write, is_in_a_hook):
    class Writing(Run):
        def update(self):
            super().update()
            if not is_in_a_hook:
                write(self.model)

    run = Writing(**ONLY_ROLLBACKS)
    if is_in_a_hook:
        run.optimizers[0].register_step_post_hook(lambda *_: write(run.model))
    event = run.train(105).train_too_fast().train_until_rollback()
    assert (event["cause"], event["to_step"]) == ("loss", 80)


def test_a_load_is_recognised_among_small_writes_on_every_step():
    run = Run()
    for step in range(1, 76):
        shrink(run.train(1).model)
        if step == 65:
            run.model.load_state_dict(make_model().state_dict())
    set_a_weight(run.model, math.nan)
    assert run.train_until_rollback()["to_step"] == 66


def test_a_frozen_teacher_rolls_back_with_its_student():
    student = make_model(batch_norm=False)
    teacher = copy.deepcopy(student).requires_grad_(False)
    run = Run(model=student, is_guarded=False)
    run.guard = clipcore_torch.Guard(run.optimizers, nn.ModuleList([student, teacher]))
    at_each_step = {}
    for step in range(1, 67):
        if step == 66:
            set_a_weight(student, math.nan)
            set_a_weight(teacher, math.nan)
        at_each_step[step] = weights_of(run.train(1).model), weights_of(teacher)
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.05)
    assert [event["to_step"] for event in rollbacks_of(run.guard)] == [40]
    assert_close(at_each_step[66], at_each_step[40], **EXACTLY)


def test_an_average_of_the_weights_never_sees_nan():
    run = Run()
    average = swa_utils.AveragedModel(run.model)
    for step in range(1, 50):
        if step == 45:
            set_a_weight(run.model, math.nan)
        average.update_parameters(run.train(1).model)
    assert all(param.isfinite().all() for param in average.parameters())


def test_remove_rolls_back_a_nan_that_no_step_has_seen():
    run = Run()
    good = run.train(20).state()
    set_a_weight(run.train(25).model, math.nan)
    run.guard.remove()
    assert_close(run.state(), good, **EXACTLY)


def test_an_old_guard_leaves_later_training_alone():
    first = Run().train(45)
    second = Run(model=first.model).train(45)
    trained = second.state()
    second.guard.remove()
    first.guard.remove()
    assert_close(second.state(), trained, **EXACTLY)
    assert first.guard.events() == []


@pytest.mark.parametrize("gives_the_loss_first", [True, False])
def test_a_loop_that_skips_nan_losses_itself_is_recovered(gives_the_loss_first):
    run = Run().train(45)
    set_a_weight(run.model, math.nan)
    for step in range(46, 140):
        loss = loss_of(run.model, rows(step))
        if gives_the_loss_first or loss.isfinite():
            run.guard.observe_loss(loss)
        if loss.isfinite():
            run.model.zero_grad()
            loss.backward()
            run.update()
    assert [event["to_step"] for event in rollbacks_of(run.guard)] == [20]
    assert run.has_learned()


def test_a_loss_on_only_some_steps_needs_no_warning_and_shows_a_rise():
    class Sparse(Run):
        def backward(self, batch):
            (loss := loss_of(self.model, batch)).backward()
            if self.steps % 3 == 0:
                self.guard.observe_loss(loss)

    run = Sparse(**ONLY_ROLLBACKS).train(200).train_too_fast()
    assert run.train_until_rollback()["cause"] == "loss"


# Buffers


class ThroughForward(Run):
    """A run whose forward passes no hook sees, as if the model were compiled."""

    def backward(self, batch):
        self.guard.observe_loss(loss := loss_of(self.model.forward, batch))
        loss.backward()


@pytest.mark.parametrize("kind", [Run, ThroughForward])
def test_a_skipped_step_puts_back_only_what_its_forward_pass_wrote(kind):
    run = kind(model=with_a_buffer()).train(10)
    run.model.weight_of_a_penalty.fill_(500)
    run.model.phase.fill_(2)
    written = run.state()
    assert_close(run.train(1, lambda batch: batch * math.nan).state(), written, **EXACTLY)


@pytest.mark.parametrize("kind", [Run, ThroughForward])
def test_a_nan_in_the_very_first_batch_reaches_no_snapshot(kind):
    run = kind().train(1, lambda batch: batch * math.nan).train(10)
    set_a_weight(run.model, math.nan)
    run.train_until_rollback()
    assert math.isfinite(run.held_out_loss())


def test_an_expanded_buffer_is_repaired_and_restored():
    model = make_model()
    model.register_buffer("positions", torch.arange(5).expand(4, 5))
    run = Run(model=model).train(5).train(1, lambda batch: batch * math.nan)
    set_a_weight(model, math.nan)
    run.train_until_rollback()
    assert model.positions.tolist() == [[0, 1, 2, 3, 4]] * 4


def test_without_recovery_a_saved_rate_factor_is_neither_applied_nor_reported():
    run = Run(rule=clipcore.no_op())
    for _ in range(2):
        set_a_weight(run.train(45).model, math.nan)
        run.train_until_rollback()
    resumed = Run(lambda model: adamw(model, 1e-3), rule=clipcore.no_op(), recover=False)
    resumed.guard.load_state_dict(run.guard.state_dict())
    plain = Run(lambda model: adamw(model, 1e-3), is_guarded=False)
    assert_close(resumed.train(3).state(), plain.train(3).state(), **EXACTLY)
    assert (run.guard.metrics()["rate_factor"], resumed.guard.metrics()["rate_factor"]) == (0.3, 1)
