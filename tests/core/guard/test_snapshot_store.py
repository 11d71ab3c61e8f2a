"""How the snapshot store copes with large snapshots and with too little memory."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from clipcore import Recovery
from clipcore._guard import _snapshot_store
from simulated_run import SimulatedRun


@pytest.mark.parametrize(
    ("size", "seconds_per_step", "every", "interval"),
    [(8e9, 1.0, "auto", 80), (8e9, 10.0, "auto", 20), (8e9, 1.0, 30, 30), (5e7, 1e-4, "auto", 20)],
)
def test_large_snapshots_take_a_hundredth_of_the_time(
    size, seconds_per_step, every, interval, monkeypatch
):
    """The guard assumes that it can copy 10 GB a second."""
    counter = SimpleNamespace(clock=lambda: 0)
    time = SimpleNamespace(monotonic=lambda: counter.clock() * seconds_per_step)
    monkeypatch.setattr(_snapshot_store, "time", time)
    monkeypatch.setattr(_snapshot_store, "free_memory", lambda: math.inf)
    run = SimulatedRun(Recovery(every=every))
    run.size, counter.clock = int(size), run.clock
    assert set(np.diff(run.train(500).snapshot_steps[2:])) == {interval}


def test_the_run_goes_on_without_memory_for_the_first_snapshot():
    run = SimulatedRun()
    run.has_free_memory = False
    with pytest.warns(UserWarning, match="do not fit in host memory"):
        run.train(50).harm(math.nan)
    assert (run.snapshot_steps, run.events()) == ([], [])


def test_a_rollback_happens_although_there_is_no_memory_to_undo_it():
    run = SimulatedRun().train(110).harm(1.0, 10)
    run.has_free_memory = False
    with pytest.warns(UserWarning, match="do not fit in host memory"):
        run.train(40)
    assert (run.damage, [event["cause"] for event in run.events()]) == (0, ["loss"])
