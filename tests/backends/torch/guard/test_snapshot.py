"""The memory that snapshots take, what they hold if it is short, and other libraries' state."""

import math
import resource
import signal

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import clipcore
from clipcore._guard import _snapshot_store
from guarded import Run, count_allocations, make_model, rollbacks_of, set_a_weight
from sweeps import sampled

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds", "ignore:the optimizer made NaN")
WEIGHTS = 4 * (5 * 8 + 9)
"""The bytes of the model without batch norm. AdamW adds twice as many, and 4 counts."""


def without_batch_norm(*args, **options):
    return Run(*args, model=make_model(batch_norm=False), **options)


def test_the_memory_for_two_snapshots_is_allocated_once(monkeypatch):
    allocated = count_allocations(monkeypatch)
    run = without_batch_norm().train(3)
    assert sum(allocated) == 2 * (3 * WEIGHTS + 4 * 4)
    monkeypatch.setattr(_snapshot_store, "free_memory", lambda: 0)
    set_a_weight(run.train(102).model, math.nan)
    assert run.train_until_rollback()["to_step"] == 80
    assert sum(allocated) == 2 * (3 * WEIGHTS + 4 * 4)


OPTIMIZERS = ["AdamW", "Adagrad", "Adadelta", "Adafactor", "ASGD", "NAdam", "RMSprop", "Rprop"]


@pytest.mark.parametrize("name", sampled(OPTIMIZERS, ["AdamW", "Adagrad"]))
def test_with_memory_for_weights_alone_a_rollback_restarts_the_optimizer(name, monkeypatch):
    def optimizer(model):
        return getattr(torch.optim, name)(model.parameters(), 1e-3)

    free = iter([4 * WEIGHTS] * 2)
    monkeypatch.setattr(_snapshot_store, "free_memory", lambda: next(free, 0))
    if name == "Adagrad":  # Adagrad has its state from the start.
        free = iter([4 * WEIGHTS] * 3)
    with pytest.warns(UserWarning, match="now hold the weights without.*restarts") as caught:
        run = without_batch_norm(optimizer, rule="no_op").train(20)
    assert len(caught) == 1
    fresh = without_batch_norm(optimizer, is_guarded=False)
    fresh.model.load_state_dict(run.model.state_dict())
    set_a_weight(run.train(25).model, math.nan)
    assert run.train_until_rollback()["to_step"] == 20
    fresh.steps = run.steps
    assert_close(run.train(5).state(), fresh.train(5).state(), rtol=0, atol=0)


def test_without_memory_a_nan_weight_ends_the_run_and_nan_batches_do_not(monkeypatch, tmp_path):
    monkeypatch.setattr(_snapshot_store, "free_memory", lambda: 100)
    with pytest.warns(UserWarning, match=r"do not fit in host memory.*folder.*is off") as caught:
        run = Run().train(3)
    assert len(caught) == 1
    run.train(30, lambda batch: batch * math.nan).train(5)
    set_a_weight(run.model, math.nan)
    with pytest.raises(FloatingPointError, match=r"began in the weights of 3.*from a checkpoint"):
        run.train(20)

    run = Run(recover=clipcore.Recovery(folder=tmp_path)).train(45)
    set_a_weight(run.model, 1e6)
    assert run.train_until_rollback()["to_step"] == 20


@pytest.fixture
def fill_the_disk():
    """Make every write of this process past a file's 100th byte fail."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def train_on_a_full_disk(run, steps):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            return run.train(steps)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    yield train_on_a_full_disk
    signal.signal(signal.SIGXFSZ, handler)


def test_a_failing_disk_harms_no_step_and_no_old_snapshot_comes_back(fill_the_disk, tmp_path):
    run, plain = (Run(recover=r).train(45) for r in (clipcore.Recovery(folder=tmp_path), False))
    with pytest.warns(UserWarning, match="cannot be written to the folder") as caught:
        fill_the_disk(run, 50)
    assert len(caught) == 1
    assert_close(run.state(), plain.train(50).state(), rtol=0, atol=0)
    set_a_weight(run.model, math.nan)
    with pytest.raises(FloatingPointError, match="resume from a checkpoint"):
        run.train(20)
    assert (rollbacks_of(run.guard), [*tmp_path.iterdir()]) == ([], [])


def test_weights_and_moments_in_channels_last_roll_back_in_place():
    torch.manual_seed(0)
    layers = [nn.Linear(4, 18), nn.Unflatten(1, (2, 3, 3)), nn.Conv2d(2, 1, 3), nn.Flatten()]
    run = Run(model=nn.Sequential(*layers).to(memory_format=torch.channels_last))
    good = run.train(20).state()
    set_a_weight(run.train(25).model, math.nan)
    assert run.train_until_rollback()["to_step"] == 20
    assert_close(run.state(), good, rtol=0, atol=0, check_stride=True)


# Quantised state


QUANTISED = ["bnb PagedAdamW8bit", "torchao AdamW8bit", "torchao AdamW4bit", "torchao AdamWFp8"]


def quantised(name):
    def make(model):
        if name.startswith("torchao"):
            if torch.__version__ < "2.11":
                pytest.skip("only on PyTorch 2.11 or later does this release of torchao load")
            import torchao.optim as module
        else:
            import bitsandbytes.optim as module
        return getattr(module, name.split()[1])(model.parameters(), 1e-3)

    torch.manual_seed(0)
    layers = [nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)]
    return Run(make, nn.Sequential(*layers), recover=clipcore.Recovery(every=8))


def scales_of(run):
    state = run.optimizers[0].state[run.model[2].weight]
    return state["absmax1"] if "absmax1" in state else state["exp_avg"].scale


@pytest.mark.parametrize(("harmed_after", "to_step"), [(3, 0), (18, 8)])
@pytest.mark.parametrize("name", sampled(QUANTISED, QUANTISED[:2]))
@pytest.mark.filterwarnings("ignore:Paged optimizers")
def test_quantised_moments_go_on_as_they_did_from_the_snapshot(name, harmed_after, to_step):
    with torch.compiler.set_stance("force_eager"):
        run = quantised(name).train(harmed_after)
        scales = scales_of(run).fill_(math.nan)
        assert run.train_until_rollback()["to_step"] == to_step
        run.guard.remove()
        plain = quantised(name).train(to_step)
        plain.guard.remove()
        plain.steps = run.steps
        weights = [list(each.train(3).model.parameters()) for each in (run, plain)]
    assert_close(*weights, rtol=0, atol=0)
    if to_step or name.startswith("bnb"):  # bitsandbytes would never free the old state.
        assert scales_of(run).data_ptr() == scales.data_ptr()
