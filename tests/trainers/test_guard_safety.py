"""A guard must itself be safe: interrupts, a full disk and too little memory."""

import gc
import math
import resource
import signal
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import clipcore
from clipcore._guard import _snapshots
from guarded import Run, rollbacks_of, set_a_weight
from interrupts import interrupted_at
from sweeps import sampled

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")
OFTEN = clipcore.Recovery(every=8)


def tiny(recover=OFTEN):
    torch.manual_seed(0)
    return Run(model=nn.Linear(4, 1), rule=clipcore.no_op(), recover=recover)


def is_same(first, second):
    try:
        assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True


def places_in_next_step(run):
    run.backward(torch.ones(2, 5))
    return interrupted_at(-1, run.update)


def before_step(steps_after_harm):
    run = tiny().train(17)
    set_a_weight(run.model, math.nan)
    return run.train(steps_after_harm)


@pytest.mark.parametrize("stride", sampled([1, 41], [41]))
def test_an_interrupt_leaves_the_run_as_it_was_or_wholly_restored(stride):
    steps = before_step(0).train_until_rollback()["step"] - 17
    restored = before_step(steps).state()
    outcomes = set()
    for place in range(0, places_in_next_step(before_step(steps - 1)), stride):
        run = before_step(steps - 1)
        before = run.state()
        run.backward(torch.ones(2, 5))
        interrupted_at(place, run.update)
        outcome = is_same(run.state(), before), is_same(run.state(), restored)
        assert outcome == (not rollbacks_of(run.guard), bool(rollbacks_of(run.guard))), place
        outcomes.add(outcome)
        assert math.isfinite(run.train(20).loss), place
    assert len(outcomes) == 2


@pytest.mark.parametrize("stride", sampled([1, 41], [41]))
def test_an_interrupt_inside_a_snapshot_does_not_cost_the_trusted_one(stride):
    for place in range(0, places_in_next_step(tiny().train(15)), stride):
        run = tiny().train(15)
        run.backward(torch.ones(2, 5))
        interrupted_at(place, run.update)
        set_a_weight(run.model, math.nan)
        assert run.train_until_rollback()["to_step"] in (0, 8), place


@pytest.fixture
def fill_the_disk():
    """No file of this process can then grow past 100 bytes."""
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


def test_a_full_disk_costs_only_the_new_snapshots(fill_the_disk, tmp_path):
    run, plain = (Run(recover=r).train(45) for r in (clipcore.Recovery(folder=tmp_path), False))
    with pytest.warns(UserWarning, match="cannot be written to the folder") as caught:
        fill_the_disk(run, 50)
    assert len(caught) == 1
    assert_close(run.state(), plain.train(50).state(), rtol=0, atol=0)
    set_a_weight(run.model, math.nan)
    assert [event["to_step"] for event in rollbacks_of(fill_the_disk(run, 10).guard)] == [40]
    assert math.isfinite(run.loss)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("free", [100, 2000], ids=["for the weights", "for the moments"])
def test_snapshots_that_would_not_fit_are_given_up_at_the_start(free, monkeypatch, tmp_path):
    monkeypatch.setattr(_snapshots, "_free_memory", lambda: free)
    with pytest.warns(UserWarning, match=r"do not fit in host memory.*folder") as caught:
        run = Run().train(2)
    assert len(caught) == 1
    set_a_weight(run.train(60).model, 1e6)
    assert run.train(30).guard.metrics()["rollbacks"] == 0

    run = Run(recover=clipcore.Recovery(folder=tmp_path)).train(45)
    set_a_weight(run.model, 1e6)
    assert run.train_until_rollback()["to_step"] == 20


@pytest.mark.skipif(sys.platform != "linux", reason="only on Linux")
def test_a_containers_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(_snapshots, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon_thp 5\nanon 3000\nfile 6000\n")
    (tmp_path / "memory.max").write_text("max\n")
    _snapshots.require_memory(4000)
    (tmp_path / "memory.max").write_text("10000\n")
    _snapshots.require_memory(3500)
    with pytest.raises(MemoryError):
        _snapshots.require_memory(3501)


def test_a_healthy_run_holds_two_snapshots():
    def copies():
        found = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        return len({t.data_ptr() for t in found if t.shape == (1, 4) and t.layout == torch.strided})

    gc.collect()
    gc.disable()
    try:
        before = copies()
        run = tiny().train(60)
        run.model.zero_grad()
        assert copies() - before == 2 + 2 * 3  # The moments, and twice those and the weight.
    finally:
        gc.enable()
