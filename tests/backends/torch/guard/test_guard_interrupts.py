"""An interrupt at any place in a step leaves a guarded run whole."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import clipcore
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
