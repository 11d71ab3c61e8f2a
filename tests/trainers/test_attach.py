import copy
import math

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import clipcore
import clipcore_torch
from torch_training import RULE, batches, by_hand, loss_of, make_model

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


class Subclassed(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


def groups(model):
    return [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[2].parameters()}]


OPTIMIZERS = {
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), 0.05),
    "groups": lambda model: torch.optim.SGD(groups(model), 0.05, momentum=0.9),
    "subclass": lambda model: Subclassed(model.parameters(), 0.05),
    "fused-adamw": lambda model: torch.optim.AdamW(model.parameters(), 0.05, fused=True),
    "fused-sgd": lambda model: torch.optim.SGD(model.parameters(), 0.05, 0.9, 0.5, fused=True),
}
each_optimizer = pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
torch.optim.AdamW([torch.zeros(1)])  # From now on the parent class's step fires hooks too.


def train(build, rule, data, closure=None, scaler=None):
    model = make_model()
    optimizer, clip = build(model), clipcore_torch.Clipper(rule)
    clip.attach(optimizer, model)
    for batch in data:

        def backward(batch=batch):
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            (scaler.scale(loss) if scaler else loss).backward()
            return loss

        if closure == "keyword":
            assert optimizer.step(closure=backward) is not None
        elif closure == "positional":
            optimizer.step(backward)
        elif scaler:
            backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            backward()
            optimizer.step()
    return model, optimizer, clip


@each_optimizer
@pytest.mark.parametrize("closure", [None, "keyword", "positional"])
def test_it_equals_a_hand_written_loop_and_survives_nans(build, closure):
    data = batches(nan_at=(0, 5))
    model, _, clip = train(build, RULE, data, closure)
    weights, norms = by_hand(data, build)
    assert_close(list(model.parameters()), weights)
    assert not torch.allclose(weights[0], by_hand(data, build, clip=False)[0][0], atol=1e-3)
    assert_close(clip.state_dict()["history"]["norms"], [norms], rtol=1e-5, atol=0)
    assert (clip.metrics()["steps"], clip.metrics()["skipped_steps"]) == (len(data), 2)
    assert all(param.grad is not None for param in model.parameters())


@each_optimizer
def test_no_op_equals_the_stock_optimizer(build):
    model, _, _ = train(build, clipcore.no_op(), batches())
    assert_close(list(model.parameters()), by_hand(batches(), build, clip=False)[0], rtol=0, atol=0)


@each_optimizer
@pytest.mark.parametrize("factor", [math.nan, 1e4])
def test_a_skipped_step_changes_no_bit(build, factor):
    model, optimizer, clip = train(build, clipcore.skip_spikes(warmup_steps=8), batches())
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    skipped = clip.metrics()["skipped_steps"]
    for param in model.parameters():
        param.grad *= factor
    optimizer.step()
    assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    assert clip.metrics()["skipped_steps"] == skipped + 1
    assert not hasattr(optimizer, "found_inf")


@each_optimizer
def test_a_grad_scaler_is_undone_and_still_backs_off(build):
    data, scaler = batches(nan_at=(0, 5)), torch.amp.GradScaler("cpu", init_scale=1024)
    model, _, clip = train(build, RULE, data, scaler=scaler)
    weights, norms = by_hand(data, build)
    assert_close(list(model.parameters()), weights)
    assert_close(clip.state_dict()["history"]["norms"], [norms], rtol=1e-5, atol=0)
    assert scaler.get_scale() == 256


def lone(rule, optimizer=torch.optim.SGD, **options):
    weight = nn.Parameter(torch.zeros(1, device=options.pop("device", "cpu")))
    optimizer, clip = optimizer([weight], lr=1, **options), clipcore_torch.Clipper(rule)
    handle = clip.attach(optimizer)

    def step(grad):
        weight.grad = torch.full_like(weight, grad)
        optimizer.step()
        return weight

    return step, optimizer, clip, handle


def test_skip_spikes_matches_its_formula_and_follows_a_lasting_rise():
    norms = [1, 2, 3, 2, 30, 30, 30, 2]
    step, _, clip, _ = lone(clipcore.skip_spikes(2, window=3, warmup_steps=3))
    moves = []
    for index, norm in enumerate(norms):
        before = step(0).item()
        moves.append(before - step(norm).item())
        if index >= 3:
            window = torch.tensor(norms[index - 3 : index], dtype=torch.float64)
            assert_close(clip.metrics()["limit"], (window.mean() + 2 * window.std()).item())
    assert moves == [1, 2, 3, 2, 0, 30, 30, 2]


@pytest.mark.filterwarnings("error:Detected call of", "error:Seems like")
def test_schedulers_and_the_handle():
    step, optimizer, clip, handle = lone(clipcore.clip_norm(1))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step(math.nan)
    schedule.step()
    assert step(8) == -0.5
    with pytest.raises(ValueError, match="already"):
        clip.attach(optimizer)
    handle.remove()
    assert step(8) == -4.5
    with clip.attach(optimizer):
        assert step(8) == -5
    assert step(8) == -9


def test_a_hundred_skips_in_a_row_raise_and_clipping_goes_on_afterwards():
    step, _, _, _ = lone(clipcore.clip_norm(1))
    for _ in range(99):
        step(math.nan)
    with pytest.raises(FloatingPointError, match="100 steps in a row"):
        step(math.nan)
    assert step(8) == -1


def test_a_compiled_optimizer_step_is_clipped():
    step, optimizer, clip, _ = lone(clipcore.clip_norm(1))
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    assert [step(grad).item() for grad in (8, math.nan, 8)] == [-1, -1, -2]
    assert clip.metrics()["steps"] == 3


def test_optimizers_that_cannot_be_clipped_are_refused():
    with pytest.raises(ValueError, match="L-BFGS"):
        lone(clipcore.no_op(), torch.optim.LBFGS)
    with pytest.raises(TypeError, match="Optimizer"):
        clipcore_torch.no_op().attach(make_model())


@pytest.mark.parametrize(("fused", "reads"), [(False, 1), (True, 0)])
def test_off_the_cpu_it_reads_one_flag_or_none(fused, reads):
    class Idle(torch.optim.Optimizer):
        """Fused kernels do not exist for the meta device, so this one only looks at the flag."""

        _step_supports_amp_scaling = True

        def __init__(self, params, lr):
            super().__init__(params, {"fused": fused})

        def step(self):
            assert hasattr(self, "found_inf") == fused

    class CountReads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.tolist:  # Any other read raises on the meta device.
                self.count += 1
                return [False] * len(args[0])
            return function(*args, **(kwargs or {}))

    step, _, _, _ = lone(clipcore.spike_guard(), Idle, device="meta")
    with CountReads() as counter:
        step(1)
    assert counter.count == reads
