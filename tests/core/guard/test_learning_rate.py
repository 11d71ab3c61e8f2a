"""The limit on the learning rate, on simulated runs."""

import json
import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from clipcore import StateError
from clipcore._guard._learning_rate import LearningRateLimit
from clipcore._guard._record import RunRecord
from clipcore._guard._stats import StepStats, TensorFlags
from simulated_run import value_at


def factors(limit, steps, lr=1.0, fall_per_lr=0.0, loss=2.0, **stats):
    """Return the factor that each step runs with. The arguments may be functions of the step."""
    used = []
    for step in range(steps):
        step_lr, step_loss = value_at(lr, step), value_at(loss, step)
        limit.follow_schedule(step_lr)
        used.append(limit.factor)
        fall = value_at(fall_per_lr, step) * step_lr if limit.is_measurement_due() else None
        limit.observe(StepStats(step, step_loss, lr=step_lr, predicted_fall=fall, **stats))
    return used


def make_active_limit():
    """Return a limit under which the scheduled learning rate of 1 predicts three times the loss."""
    factors(limit := LearningRateLimit(), 50, fall_per_lr=6.0)
    return limit


@pytest.mark.parametrize(("share", "factor"), [(0.05, 1), (0.29, 1), (0.5, 0.2), (10, 0.01)])
def test_a_fall_of_over_three_tenths_of_the_loss_is_held_at_one_tenth(share, factor):
    assert factors(LearningRateLimit(), 200, fall_per_lr=2 * share)[1:] == pytest.approx(
        [factor] * 199
    )


def test_a_warm_up_stops_at_the_limit_and_the_decay_keeps_its_shape():
    def lr(step):
        return min((step + 1) / 100, 2 - step / 100)

    used = factors(LearningRateLimit(), 199, lr, lambda step: 6.0 if step < 140 else 0.1)
    lrs = [factor * lr(step) for step, factor in enumerate(used)]
    assert max(lrs) <= 0.1 + 1e-9
    assert 1 / 30 <= lrs[20] <= 1 / 22
    assert lrs[20:100] + used[100:] == pytest.approx([lrs[20]] * 179)


@pytest.mark.parametrize(("lr", "factor"), [(100.0, 0.02), (1e9, 1e-4)])
def test_a_jump_is_caught_before_it_is_applied_although_few_steps_are_measured(lr, factor):
    factors(limit := LearningRateLimit(), 500, fall_per_lr=0.1)
    assert factors(limit, 1, lr, fall_per_lr=0.1) == pytest.approx([factor])


def test_a_lasting_rise_of_the_fall_is_caught_soon_and_at_once_after_a_write():
    for flags, steps in [(TensorFlags.NONE, 17 + 2), (TensorFlags.WEIGHTS_WRITTEN, 2)]:
        factors(limit := LearningRateLimit(), 104, fall_per_lr=0.1)
        factors(limit, 1, fall_per_lr=6.0, flags=flags)
        assert factors(limit, steps, fall_per_lr=6.0)[-1] < 0.3


def test_one_bad_batch_limits_nothing():
    falls = dict.fromkeys((5, 34, 170), 1000.0)
    assert (
        min(factors(LearningRateLimit(), 300, fall_per_lr=lambda step: falls.get(step, 0.1))) == 1
    )


def test_the_limit_ends_if_only_the_first_steps_predict_a_large_fall():
    used = factors(LearningRateLimit(), 40, fall_per_lr=lambda step: 6.0 if step < 3 else 0.1)
    assert (used[1], used[-1]) == pytest.approx((1 / 30, 1))


@pytest.mark.parametrize(("share", "factor"), [(0.19, 1), (0.25, 0.64), (0.5, 0.2)])
def test_the_limit_ends_once_the_schedule_predicts_a_fifth_of_the_loss(share, factor):
    assert factors(make_active_limit(), 400, fall_per_lr=2 * share)[-1] == pytest.approx(
        factor, 0.01
    )


def test_the_limit_holds_when_the_data_has_been_learned_by_heart():
    def loss(step):
        return 2 * 0.9**step

    used = factors(make_active_limit(), 1000, fall_per_lr=lambda step: 3 * loss(step), loss=loss)
    assert used[-1] < 4 / 30


def test_the_limit_ends_when_a_tiny_first_loss_is_followed_by_harder_data():
    limit = LearningRateLimit()
    assert factors(limit, 300, fall_per_lr=0.003, loss=0.001)[-1] == pytest.approx(1 / 30)
    assert factors(limit, 40, fall_per_lr=0.1)[-1] == 1


@pytest.mark.parametrize(
    "loss",
    [lambda step: step / 100, lambda step: 1 - step / 10, 1e-9, None],
    ids=["from zero", "below zero", "next to zero", "none"],
)
def test_a_loss_without_a_scale_limits_nothing(loss):
    assert set(factors(LearningRateLimit(), 100, fall_per_lr=6.0, loss=loss)[12:]) == {1}


@pytest.mark.parametrize(("lr", "factor"), [(0.1, 1 / 30), (0.05, 2 / 3), (0.02, 1)])
def test_a_drop_to_the_limit_gives_the_factor_back_and_a_smaller_one_keeps_its_size(lr, factor):
    (limit := make_active_limit()).follow_schedule(lr)
    assert limit.factor == pytest.approx(factor)


def test_the_limit_outlasts_a_cosine_that_falls_to_zero_and_restarts():
    def lr(step):
        return 0.5 + 0.5 * math.cos(math.pi * (step % 50 + 0.99) / 50)

    assert max(factors(make_active_limit(), 120, lr, fall_per_lr=6.0)) < 0.04


def test_any_abrupt_drop_at_a_resume_gives_the_factor_back():
    (limit := make_active_limit()).follow_schedule(0.1, is_resumed=True)
    assert limit.factor == pytest.approx(1 / 3)


def test_the_factor_sinks_until_few_tensors_are_far_over_their_bound_and_then_climbs_slowly():
    limit = LearningRateLimit()
    phases = [(0.6, 500, 1), (0.7, 50, 0.97**50), (0.3, 50, 0.97**50)]
    phases += [(0.2, 500, 1), (0.0, 500, 1.0002**500)]
    for share, steps, change in phases:
        before = limit.factor
        factors(limit, steps, loss=None, share_far_over=share)
        assert limit.factor == pytest.approx(before * change)


NUMBERS = st.sampled_from([0.0, -1.0, 1e-300, 1e-3, 1.0, 50.0, 1e300, math.inf, math.nan])


@given(st.lists(st.tuples(NUMBERS, NUMBERS, NUMBERS, st.sampled_from([0.0, 0.9])), max_size=30))
@example([(1e-300, 1e-300, -1.0, 0.0)])
def test_whatever_the_stats_the_limit_can_be_saved_and_loaded(steps):
    record = RunRecord()
    for loss, lr, fall, share in steps:
        record.limit.follow_schedule(lr)
        record.limit.observe(StepStats(1, loss, lr=lr, predicted_fall=fall, share_far_over=share))
    assert RunRecord.load(json.loads(json.dumps(record.dump(), allow_nan=False))) == record


@pytest.mark.parametrize("change", [{"factor": 0}, {"steps": -1}, {"uses_fall": 1}, {"peak": "1"}])
def test_a_damaged_limit_is_refused(change):
    saved = RunRecord().dump()
    parts = json.loads(saved["events"][0])
    parts["limit"] |= change
    with pytest.raises(StateError, match=next(iter(change))):
        RunRecord.load({**saved, "events": [json.dumps(parts)]})
