"""The limit on the learning rate in PyTorch. The module too_fast works out the expected values."""

import copy
import re

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import clipcore_torch
from clipcore_torch import lightning as for_lightning
from clipcore_torch import transformers as for_hugging_face
from too_fast import AFTER_FIRST_STEP, FIRST_FACTOR, LOWEST_LOSS, RATE, START, X, Y

X, Y = torch.tensor(X), torch.tensor(Y)


def linear():
    model = nn.Linear(4, 1, bias=False)
    model.weight.data = torch.tensor(START.T)
    return model


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = linear()

    def forward(self, x, labels):
        output = self.linear(x)
        return {"loss": (output - labels).square().mean(), "logits": output}


class Run:
    def __init__(self, rate=RATE, model=None, optimizer=torch.optim.SGD, **options):
        self.model = linear() if model is None else model
        self.optimizer = optimizer(self.model.parameters(), rate)
        self.guard = clipcore_torch.Guard(self.optimizer, self.model, "no_op", **options)

    def loss(self, x=X, y=Y):
        return (self.model(x) - y).square().mean()

    def train(self, steps, step=None):
        """Return the factor after each step."""
        factors = []
        for _ in range(steps):
            self.optimizer.zero_grad()
            (step or plainly)(self)
            factors.append(self.guard.metrics()["rate_factor"])
        return factors


def plainly(run, observed=lambda loss: loss, objective=lambda loss: loss):
    loss = run.loss()
    run.guard.observe_loss(observed(loss))
    objective(loss).backward()
    run.optimizer.step()


def in_halves(run, before=1.0, after=1.0):
    for x, y in zip(X.chunk(2), Y.chunk(2), strict=True):
        loss = run.loss(x, y) * before
        run.guard.observe_loss(loss)
        loss *= after
        loss.backward()
    run.optimizer.step()


def with_a_scaler(run):
    scaler = vars(run).setdefault("scaler", torch.amp.GradScaler("cpu"))
    run.guard.observe_loss(loss := run.loss())
    scaler.scale(loss).backward()
    scaler.step(run.optimizer)
    scaler.update()


def with_a_closure(run):
    def closure():
        (loss := run.loss()).backward()
        return loss

    run.optimizer.step(closure)


def from_the_outputs(run):
    for x, y in zip(X.chunk(2), Y.chunk(2), strict=True):
        run.model(x, y)["loss"].backward()
    run.optimizer.step()


class Overwriting(torch.optim.SGD):
    def step(self):
        super().step()
        for param in self.param_groups[0]["params"]:
            param.grad.data.fill_(7)


def fused(params, rate):
    return torch.optim.SGD(params, rate, fused=True)


# The learning rate makes up for the scale of the gradient, so that all take the same steps.
LOOPS = {
    "a sum": ({"rate": RATE / 8}, lambda run: in_halves(run, before=4.0)),
    "divided first": ({}, lambda run: in_halves(run, before=0.5)),
    "divided afterwards": ({}, lambda run: in_halves(run, after=0.5)),
    "not divided": ({"rate": RATE / 2}, in_halves),
    "multiplied afterwards": ({"rate": RATE / 1000}, lambda run: in_halves(run, after=500.0)),
    "a scaler": ({}, with_a_scaler),
    "a scaler, fused": ({"optimizer": fused}, with_a_scaler),
    "a closure": ({}, with_a_closure),
    "a number": ({}, lambda run: plainly(run, torch.Tensor.item)),
    "the model's own": ({"rate": RATE / 2, "model": WithLoss()}, from_the_outputs),
    "gradients overwritten": ({"optimizer": Overwriting}, plainly),
    "no recovery": ({"recover": False}, plainly),
}


def test_a_small_first_step_sets_the_factor_and_the_run_converges():
    run = Run()
    assert run.train(1) == pytest.approx([FIRST_FACTOR], rel=1e-4)
    assert_close(run.model.weight, torch.tensor(AFTER_FIRST_STEP.T))
    run.train(150)
    assert run.loss().item() == pytest.approx(LOWEST_LOSS, rel=0.02)
    assert run.optimizer.param_groups[0]["lr"] == RATE


@pytest.mark.parametrize("loop", LOOPS)
def test_the_factors_do_not_depend_on_how_the_loss_is_scaled(loop):
    options, step = LOOPS[loop]
    factors = Run(**copy.deepcopy(options)).train(12, step)
    assert factors == pytest.approx(Run().train(12), rel=1e-3)


def test_a_number_that_is_not_the_objective_limits_nothing():
    def step(run):
        plainly(run, observed=torch.Tensor.item, objective=lambda loss: 1000 * loss)

    assert set(Run(0.02 / 1000).train(30, step)) == {1}


def test_a_large_tensor_is_measured_from_a_sample():
    torch.manual_seed(0)
    model = nn.Conv2d(64, 96, 3, bias=False).to(memory_format=torch.channels_last)
    run = Run(50.0, model)
    run.guard.observe_loss(loss := model(torch.randn(2, 64, 5, 5)).square().mean())
    loss.backward()
    expected = 0.1 * loss / (50 * model.weight.grad.square().sum())
    run.optimizer.step()
    assert run.guard.metrics()["rate_factor"] == pytest.approx(expected.item(), rel=0.1)


@pytest.mark.parametrize(("gain", "is_limited"), [(1.0, False), (0.9, True)])
def test_a_deep_normalised_network_is_limited_only_if_it_has_been_trained(gain, is_limited):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(8)]
    for block in blocks:
        block[1].weight.data.fill_(gain)
    assert (Run(model=nn.Sequential(*blocks, linear())).train(1) != [1]) == is_limited


def test_one_log_line_and_the_report_name_both_learning_rates(caplog):
    run = Run()
    factors = run.train(60)
    (line,) = caplog.messages
    assert f"at step 21 the guard holds it at {RATE * factors[20]:.2g} instead of 5." in line
    assert "limit_rate=False" in line
    advice = re.search(r"set it to ([\d.]+) instead of 5", " ".join(run.guard.report().split()))
    # Gradient descent diverges at 2 over the largest curvature.
    assert 0.1 < float(advice[1]) * torch.linalg.eigvalsh(2 * X.T @ X / len(X)).max() < 2


def test_without_the_limit_the_steps_are_the_optimizers_own(caplog):
    run = Run(limit_rate=False)
    assert run.train(1) == [1]
    assert_close(run.model.weight, torch.tensor((START + 64 * (AFTER_FIRST_STEP - START)).T))
    assert repr(run.guard).endswith("limit_rate=False)")
    with pytest.raises(TypeError, match="limit_rate must be True or False"):
        Run(limit_rate="no")


def test_a_resumed_run_continues_with_its_factor_unless_the_limit_is_off():
    run, resumed, unlimited = Run(), Run(), Run(limit_rate=False)
    run.train(5)
    for each in (resumed, unlimited):
        each.model.load_state_dict(run.model.state_dict())
        each.guard.load_state_dict(run.guard.state_dict())
    assert resumed.train(10) == run.train(10)
    assert unlimited.train(1) == [1]


def test_an_optimizer_without_a_learning_rate_is_left_alone():
    run = Run(None, optimizer=transformers.Adafactor)
    assert run.train(3) == [1] * 3


def test_hugging_faces_trainer_with_accumulation_takes_the_same_decisions(tmp_path):
    model, guard = WithLoss(), for_hugging_face.GuardCallback("no_op")
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=12,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    data = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
    optimizers = torch.optim.SGD(model.parameters(), RATE), None
    transformers.Trainer(
        model, arguments, train_dataset=data, optimizers=optimizers, callbacks=[guard]
    ).train()
    assert guard.metrics()["rate_factor"] == pytest.approx(Run().train(12)[-1], rel=1e-3)


def test_lightning_with_accumulation_takes_the_same_decisions(tmp_path):
    class Module(WithLoss, lightning.LightningModule):
        def training_step(self, batch, index):
            return self(*batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    guard = for_lightning.GuardCallback("no_op")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=12, accumulate_grad_batches=2, callbacks=[guard], **quiet
    )
    data = torch.utils.data.TensorDataset(X, Y)
    trainer.fit(Module(), torch.utils.data.DataLoader(data, 4))
    assert guard.metrics()["rate_factor"] == pytest.approx(Run().train(12)[-1], rel=1e-3)
