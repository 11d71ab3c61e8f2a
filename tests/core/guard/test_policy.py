"""When the guard takes snapshots and rolls back, on simulated runs."""

import contextlib
import copy
import json
import math
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipcore import Recovery
from clipcore._guard._log import GuardLog
from clipcore._guard._record import RunRecord
from clipcore._guard._stats import TensorFlags
from interrupts import interrupted_at
from simulated_run import SimulatedRun

LAGS = pytest.mark.parametrize("is_late", [False, True], ids=["at once", "one step late"])


def test_snapshots_come_every_20_steps_at_first_and_rarer_later():
    steps = np.array(SimulatedRun().train(4200).snapshot_steps)
    assert [*steps[:4]] == [0, 20, 40, 60]
    gaps = [np.median(np.diff(steps[(steps > a) & (steps < b)])) for a, b in [(0, 2e3), (2e3, 4e3)]]
    assert gaps == [20, 40]


def test_snapshots_go_on_if_the_losses_stop_during_a_rise():
    run = SimulatedRun().train(110).harm(1.0, steps=10).train(600, loss=None)
    assert run.train(1, adds=math.nan, loss=None).train(2).events()[-1]["to_step"] > 600
    assert SimulatedRun(Recovery(every=50)).train(160).snapshot_steps == [0, 50, 100, 150]


@LAGS
@pytest.mark.parametrize(("damage", "cause"), [(1.0, "loss"), (math.nan, "nonfinite")])
def test_damage_rolls_back_to_the_snapshot_before_the_last(damage, cause, is_late):
    run = SimulatedRun(is_late=is_late).train(110).harm(damage)
    (event,) = run.log.record.events
    assert (event["to_step"], event["cause"], event["rate_factor"]) == (80, cause, 1)
    # A rise shows after 4 losses, and then has 30 to heal.
    assert event["step"] == 111 + is_late + (34 if cause == "loss" else 0)
    assert run.damage == 0


def test_a_growing_gradient_norm_is_a_cause_of_a_gradual_rise():
    run = SimulatedRun().train(110).train(8, norm=10.0).train(45, norm=10.0, adds=0.05)
    assert [event["to_step"] for event in run.events()] == [100]


def test_a_spike_that_heals_is_left_alone():
    run = SimulatedRun().train(110).harm(8.0, 0)
    for _ in range(150):
        run.train(1).damage *= 0.96
    assert run.log.record.events == []


def test_a_loss_that_has_never_fallen_causes_no_rollback():
    def flat(step):
        return -2 * math.exp(-step / 15)

    run = SimulatedRun().train(110, flat).harm(1.0, 100, data=flat)
    assert [event["action"] for event in run.log.record.events] == ["loss_rose"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "data",
    [
        lambda step: 2.0 * (step > 100),
        lambda step: step / 300,
        lambda step: 5.0 * (step % 97 < 5),
        lambda step: 5.0 * (step % 97 < 9),
        lambda step: 5.0 * (step // 40 % 2),
        lambda step: 3.0 * (step % 2),
        lambda step: math.nan if step % 50 < 12 else 0.0,
        lambda step: math.nan if step % 2 else 0.0,
    ],
    ids=["shift", "curriculum", "bursts", "long bursts", "tasks", "two kinds", "NaN", "half NaN"],
)
def test_harder_data_causes_no_rollback(data, seed):
    """Harder data has larger gradients too, but they do not come before its loss rises."""
    run = SimulatedRun(seed=seed).train(
        1000, data, norm=lambda step: 1 + 3 * np.nan_to_num(data(step))
    )
    assert run.events() == []
    assert run.harm(math.nan, 1).events()[0]["to_step"] > 700


def test_a_rise_without_a_cause_is_an_event_with_both_levels():
    (event,) = SimulatedRun(noise=0).train(200).train(50, 2.0).log.record.events
    assert (event["step"], event["action"]) == (204, "loss_rose")
    assert (event["from_loss"], event["to_loss"]) == pytest.approx((1, 3), abs=1e-3)


@pytest.mark.parametrize("share", [0.02, 0.1, 0.3, 0.5])
def test_a_loss_with_a_long_tail_causes_no_rollback(share):
    run = SimulatedRun()
    run.train(4000, lambda _: run.rng.exponential(3) * (run.rng.random() < share))
    assert run.events() == []


def test_a_loss_on_only_some_steps_is_enough_to_roll_back():
    def train_with_rare_losses(run, steps, **options):
        for _ in range(steps):
            run.train(4, loss=None, **options).train(1)
        return run

    run = train_with_rare_losses(SimulatedRun(), 60).train(1, loss=None, change=1.0, adds=1.0)
    train_with_rare_losses(run, 40)
    assert [event["cause"] for event in run.events()] == ["loss"]
    assert run.damage == 0


@LAGS
def test_no_rollback_crosses_a_write_and_the_level_is_learned_again(is_late):
    run = SimulatedRun(is_late=is_late).train(110).write(1.0).train(5)
    assert [event["to_step"] for event in run.harm(math.nan, 100).events()] == [111 + is_late]
    assert (run.damage, len(run.log.record.events)) == (1, 1)


def test_corruption_right_after_a_write_is_repaired_and_not_rolled_back():
    run = SimulatedRun().train(110).write(math.nan).train(30)
    assert [event["action"] for event in run.log.record.events] == ["repaired"]


def learn_one_label(run, steps):
    run.train(10, 3.0).damage = 3.0
    return run.train(steps - 10, -3.98)


@pytest.mark.parametrize("steps", [25, 100, 200])
def test_degenerate_data_is_rolled_back_when_real_data_returns(steps):
    run = learn_one_label(SimulatedRun(noise=0.002).train(110), steps).train(30)
    rollbacks = [(event["to_step"], event["cause"], event["rate_factor"]) for event in run.events()]
    assert (rollbacks, run.damage) == ([(80, "collapse", 1)], 0)


def test_a_collapse_of_only_three_losses_is_rolled_back():
    run = SimulatedRun(noise=0.002).train(110).train(5, 3.0)
    run.damage = 3.0
    assert [event["cause"] for event in run.train(3, -3.98).train(30).events()] == ["collapse"]


def test_data_that_is_learned_to_no_less_than_a_tenth_stays_learned():
    run = SimulatedRun().train(110).train(10, 3.0)
    run.damage = 3.0
    assert run.train(90, -3.8).train(100).events() == []


@pytest.mark.parametrize(("norm", "causes"), [(0.1, ["dead"]), (0.35, ["dead"]), (1.0, [])])
def test_a_model_that_data_has_killed_rolls_back_if_its_gradients_are_gone(norm, causes):
    run = SimulatedRun().train(110).train(10, 100.0)
    run.damage = run.log.record.first_loss - 1
    assert [event["cause"] for event in run.train(100, norm=norm).events()] == causes


@LAGS
def test_a_rollback_that_does_not_help_is_undone_and_two_make_the_guard_stand_down(is_late):
    run = SimulatedRun(is_late=is_late).train(110)
    for level in (0.5, 1.0, 1.5):  # The data gets harder just after an abnormal step.
        run.train(1, level - 0.5, change=100 * level**4, adds=1e-3).train(120, level)
    actions = [event["action"] for event in run.log.record.events]
    assert actions == [*["rolled_back", "rollback_undone"] * 2, "stood_down", "loss_rose"]
    assert (run.damage, run.factor) == (pytest.approx(3e-3), 1)
    assert run.harm(math.nan, 2).events()[-1]["cause"] == "nonfinite"


def test_a_guard_that_has_stood_down_stays_so_after_a_resume():
    log = GuardLog()
    log.record.add_event(5, "stood_down")
    assert SimulatedRun(log=GuardLog.load(**log.dump())).train(110).harm(1.0).events() == []


def test_nonfinite_steps_with_finite_weights_roll_back_soon_only_after_a_cause():
    for change, steps in [(1.0, 3), (0.01, 20)]:
        run = SimulatedRun().train(110).train(1, change=change)
        run.train(steps, math.nan).train(10)
        assert [(e["step"], e["action"]) for e in run.log.record.events] == [
            (111 + steps, "rolled_back")
        ]


def test_a_rollback_over_nonfinite_data_is_undone():
    run = SimulatedRun().train(110, adds=1e-4).train(50, math.nan).train(10)
    actions = [event["action"] for event in run.log.record.events]
    assert (actions, run.damage) == (["rolled_back", "rollback_undone"], pytest.approx(0.011))


def test_a_learning_rate_that_is_back_up_may_bring_back_its_loss():
    run = SimulatedRun()
    for _ in range(3):
        for lr, damage in [(1.0, 0.6), (0.3, 0.3), (0.05, 0.0)]:
            run.train(60, damage, lr=lr, change=0.01 * lr, norm=lr)
    assert run.events() == []


def test_a_fault_that_returns_cuts_the_learning_rate_and_healthy_steps_restore_it():
    run = SimulatedRun().train(100).harm(math.nan, 100).harm(math.nan, 1)
    assert [event["rate_factor"] for event in run.events()] == [1, 0.3]
    factors = [run.train(20).factor for _ in range(15)]
    assert factors == sorted(factors)
    assert (factors[0], factors[-1]) == (0.3, 1)
    assert run.train(1200).harm(math.nan).events()[-1]["rate_factor"] == 1


def test_a_learning_rate_that_has_jumped_is_held_under_the_healthy_one_until_it_drops():
    run = SimulatedRun(Recovery(rate_cut=0.1)).train(100)
    run.train(1, lr=100.0, adds=1.0).train(4, lr=100.0)
    assert [event["rate_factor"] for event in run.events()] == [pytest.approx(0.001)]
    assert run.train(1, lr=200.0).factor == pytest.approx(0.0005)
    assert run.train(10, lr=lambda step: 200 - step % 100).factor == pytest.approx(0.0005)
    assert run.train(1, lr=0.05).factor == 1


def test_accidents_far_apart_do_not_use_up_the_rollbacks():
    run = SimulatedRun(Recovery(max_rollbacks=1)).train(100)
    for _ in range(4):
        run.harm(math.nan, 300)
    assert len(run.events()) == 4


@given(
    st.integers(30, 200),
    st.sampled_from([0.5, 3.0, 1e6, math.inf, math.nan]),
    st.sampled_from(["auto", 1, 8, 13, 50]),
    st.integers(0, 1000),
    st.booleans(),
)
def test_no_snapshot_of_visible_damage_is_ever_trusted(start, damage, every, seed, is_late):
    run = (
        SimulatedRun(Recovery(every=every), seed, is_late=is_late)
        .train(100 + start)
        .harm(damage, 80)
    )
    assert (run.damage, len(run.log.record.events)) == (0, 1)


@given(st.integers(0, 10_000), st.integers(1, 4), st.booleans())
def test_whatever_the_stats_the_run_goes_on_or_ends_over_nan(seed, max_rollbacks, is_late):
    run = SimulatedRun(Recovery(max_rollbacks=max_rollbacks), seed, is_late=is_late)
    rng = np.random.default_rng(seed)
    values = [0, 0, 0, 1, -5, 1e30, math.nan, math.inf]
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(FloatingPointError):
        for _ in range(30):
            run.has_free_memory = rng.random() > 0.03
            if rng.random() < 0.1:
                run.write(rng.choice(values))
            options = {key: rng.choice([1, 1, 1, 100, 0.0]) for key in ("lr", "norm", "change")}
            run.train(1, adds=rng.choice(values), **options)
            run.train(rng.integers(1, 50), rng.choice(values), **options)
            assert 0 < run.factor <= 1
    record = run.log.record
    assert record.rollbacks_without_progress <= max_rollbacks + 1
    assert RunRecord.load(json.loads(json.dumps(record.dump(), allow_nan=False))) == record


@given(st.integers(0, 30), st.integers(1, 4))
def test_nan_that_always_returns_ends_the_run(healthy_steps, max_rollbacks):
    run = SimulatedRun(Recovery(max_rollbacks=max_rollbacks)).train(150)
    with pytest.raises(FloatingPointError, match="gave up"):  # noqa: PT012
        for _ in range(max_rollbacks + 1):
            run.harm(math.nan, healthy_steps)


@given(st.integers(40, 70), st.integers(1, 4))
def test_a_rise_that_always_returns_ends_no_run(healthy_steps, max_rollbacks):
    run = SimulatedRun(Recovery(max_rollbacks=max_rollbacks)).train(150)
    for _ in range(8):
        run.harm(1.0, healthy_steps)
    assert len(run.events()) <= max_rollbacks
    assert (len(run.events("stood_down")), run.factor) == (1, 1)


def test_a_ctrl_c_anywhere_in_a_rollback_neither_undoes_it_nor_loses_the_standing_down():
    before = SimulatedRun(Recovery(max_rollbacks=1)).train(110).harm(1.0, 33)

    def actions_after_ctrl_c(place):
        run = copy.deepcopy(before)
        places = interrupted_at(place, lambda: run.train(1))
        return places, [event["action"] for event in run.train(15).log.record.events]

    for place in range(actions_after_ctrl_c(-1)[0]):
        assert actions_after_ctrl_c(place)[1] == ["rolled_back", "stood_down"], place


def test_undoing_the_last_allowed_rollback_brings_no_cut_back():
    run = SimulatedRun(Recovery(max_rollbacks=3)).train(150).harm(1.0, 60).harm(1.0, 70)
    assert run.factor < 1
    run.train(1, change=100.0, adds=1e-3).train(60, data=2.0)
    actions = [event["action"] for event in run.log.record.events]
    assert actions[:5] == [*["rolled_back"] * 3, "stood_down", "rollback_undone"]
    assert run.factor == 1


def test_a_rollback_over_float16_state_is_noted_for_the_report():
    run = SimulatedRun().train(50)
    run.has_float16_state = lambda: True
    run.train(1, flags=TensorFlags.NONFINITE_STATE)
    assert [*run.log.record.faults] == ["float16 state"]
