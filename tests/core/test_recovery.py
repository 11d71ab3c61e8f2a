"""The policy of recovery, on runs that are only numbers."""

import contextlib
import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipcore import Recovery, StateError
from clipcore._recovery._policy import Reading, RecoveryPolicy
from clipcore._recovery._record import Record
from clipcore._recovery._rest import Rest


class World:
    """Its weights are one number, the damage, which adds to the data's own loss."""

    def __init__(self, settings=None, seed=0, noise=0.02):
        self.policy = RecoveryPolicy(settings or Recovery(), Record(), 0)
        self.rng = np.random.default_rng(seed)
        self.noise = noise
        self.step = self.trial_steps = 0
        self.damage = 0.0
        self.snapshots = {0: 0.0}
        self.taken = []
        self.answer = "go on"
        self.unread = None

    def run(self, steps, data=0.0, rate=0.0, **signs):
        """`data` and `rate` may be functions of the step."""
        for _ in range(steps):
            self.step += 1
            on_trial = self.answer == "try"
            self.trial_steps += on_trial
            damage = self.snapshots[self.policy.chosen_step] if on_trial else self.damage
            own, now = (f(self.step) if callable(f) else f for f in (data, rate))
            loss = 1 + 2 * math.exp(-self.step / 15) + self.noise * self.rng.normal() + own + damage
            reading = Reading(loss, not math.isfinite(loss), rate=now, **signs)
            late, self.unread = self.unread, reading
            self.answer = self.policy.answer(self.step, late)
            if self.answer == "snapshot":
                self.snapshots[self.step] = self.damage
                self.taken.append(self.step)
            if self.answer in ("go back", "give up"):
                self.damage = self.snapshots[self.policy.trusted_step]
            if self.answer == "give up":
                raise FloatingPointError(self.policy.last_words())
            kept = self.policy.steps_to_keep()
            assert len(kept) <= 3
            self.snapshots = {step: self.snapshots[step] for step in kept}
        return self

    def harm(self, damage, steps=20, **options):
        self.damage = damage
        return self.run(steps, **options)

    @property
    def events(self):
        return self.policy.record.events


def test_snapshots_come_every_20_steps_at_first_and_rarer_later():
    taken = np.array(World().run(4200).taken)
    assert [*taken[:3]] == [20, 40, 60]
    gaps = [np.median(np.diff(taken[(taken > a) & (taken < b)])) for a, b in [(0, 2e3), (2e3, 4e3)]]
    assert gaps == [20, 40]
    assert World(Recovery(every=50)).run(160).taken == [50, 100, 150]


@pytest.mark.parametrize(("damage", "cause"), [(1.0, "loss"), (math.nan, "nonfinite")])
def test_damage_goes_back_to_the_snapshot_before_the_last(damage, cause):
    world = World().run(110).harm(damage)
    ((event),) = world.events
    assert (event["to_step"], event["cause"], event["rate_factor"]) == (80, cause, 1)
    assert (world.damage, world.trial_steps) == (0, 3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "data",
    [
        lambda step: 2.0 * (step > 100),
        lambda step: step / 300,
        lambda step: 5.0 * (step % 97 < 5),
        lambda step: 5.0 * (step % 97 < 9),
        lambda step: 3.0 * (step % 2),
        lambda step: math.nan if step % 50 < 4 else 0.0,
        lambda step: math.nan if step % 2 else 0.0,
    ],
    ids=["shift", "curriculum", "bursts", "long bursts", "two kinds", "NaN bursts", "half NaN"],
)
def test_harder_data_is_no_reason_to_go_back(data, seed):
    world = World(seed=seed).run(1000, data)
    assert world.events == []
    assert world.trial_steps <= 50
    assert world.policy.trusted_step > 700


@pytest.mark.parametrize("share", [0.02, 0.1, 0.3, 0.5])
def test_nor_is_a_loss_with_a_long_tail(share):
    world = World()
    world.run(4000, lambda _: world.rng.exponential(3) * (world.rng.random() < share))
    assert world.events == []
    assert world.trial_steps <= 12


def test_damage_from_garbage_is_undone_once_the_garbage_has_ended():
    world = World().run(110).run(20, 5.0)
    # On the garbage, the weights that have learned it do better.
    world.harm(1.0, 80, data=lambda _: 5.0 if world.answer == "try" else 3.0)
    assert (world.events, world.snapshots[world.policy.trusted_step]) == ([], 1)
    assert [event["to_step"] for event in world.run(40).events] == [80]


def learn_garbage(world, steps, loss=3.0, level=0.0):
    """The weights that have not learned it do worse on it."""
    world.run(20, level + 5.0)
    world.harm(1.0, steps - 20, data=lambda _: level + (5.0 if world.answer == "try" else loss))


@pytest.mark.parametrize("loss", [3.0, -1.0], ids=["its end is a fall", "its end is a rise"])
@pytest.mark.parametrize("steps", [300, 700])
def test_in_a_long_run_the_garbage_may_last_longer(steps, loss):
    world = World().run(1510)
    learn_garbage(world, steps, loss)
    assert [event["to_step"] for event in world.run(90).events] == [1480]


def test_a_lasting_change_of_data_does_not_hide_later_garbage():
    world = World().run(1510).run(300, 2.0)
    learn_garbage(world, 100, level=2.0)
    (event,) = world.run(60, 2.0).events
    assert 1770 <= event["to_step"] <= 1810


def test_a_lasting_change_of_data_costs_few_steps_and_a_third_snapshot_for_a_while():
    world = World().run(10_000).run(5600, 2.0)
    assert (world.events, len(world.snapshots)) == ([], 2)
    assert world.trial_steps <= 30


def test_a_rate_that_is_back_up_may_bring_back_its_loss():
    def cycles(world, is_rate_known):
        for _ in range(3):
            for rate, damage in [(1.0, 0.6), (0.3, 0.3), (0.05, 0.0)]:
                world.harm(damage, 60, rate=rate * is_rate_known)
        return world.events

    assert cycles(World(), True) == []
    assert cycles(World(), False) != []


def test_trouble_that_returns_cuts_the_rate_and_calm_restores_it():
    world = World().run(100).harm(1.0).run(100).harm(1.0)
    assert [event["rate_factor"] for event in world.events] == [1, 0.3]
    factors = [world.run(20).policy.record.rate_factor for _ in range(15)]
    assert factors == sorted(factors)
    assert (factors[0], factors[-1]) == (0.3, 1)
    assert world.run(1200).harm(1.0).events[-1]["rate_factor"] == 1


def test_a_rate_that_has_jumped_is_cut_at_once():
    world = World(Recovery(rate_cut=0.1)).run(100, rate=1.0).harm(1.0, rate=100.0)
    assert [event["rate_factor"] for event in world.events] == [0.1]


@pytest.mark.parametrize("share_far_over", [0.3, 0.9])
def test_a_plateau_cuts_the_rate_if_the_bound_holds_most_updates(share_far_over):
    world = World(noise=0.2).run(3000, share_far_over=share_far_over)
    found = [(event["cause"], event["rate_factor"]) for event in world.events]
    cuts = [("rate", pytest.approx(0.3**count)) for count in (1, 2, 3, 4)]
    assert found == (cuts if share_far_over > 0.5 else [])


def test_a_busy_bound_is_left_alone_while_the_loss_falls_or_if_cuts_are_off():
    assert World().run(1000, lambda step: -step / 1000, share_far_over=0.9).events == []
    assert World(Recovery(rate_cut=1)).run(1000, share_far_over=0.9).events == []


def test_the_rate_stays_cut_until_the_bound_is_idle():
    world = World().run(100, share_far_over=0.9).harm(1.0, share_far_over=0.9)
    assert world.run(400, share_far_over=0.3).policy.record.rate_factor == 0.3
    assert world.run(400).policy.record.rate_factor == 1


def test_an_overshoot_in_the_first_steps_is_given_time_to_pass():
    assert World().run(20).harm(9.0, 15).harm(0.0, 100).events == []
    assert [event["to_step"] for event in World().run(20).harm(9.0, 60).events] == [0]


def test_it_gives_up_and_says_what_it_tried():
    world = World(Recovery(max_rollbacks=3)).run(100)
    with pytest.raises(FloatingPointError, match=r"each of 3 rollbacks.*0\.027.*back at step 80"):
        world.run(100, has_bad_state=True)


def test_accidents_far_apart_never_add_up():
    world = World(Recovery(max_rollbacks=1)).run(100)
    for _ in range(4):
        world.harm(math.nan).run(300)
    assert len(world.events) == 4


def test_without_room_for_the_first_snapshots_the_run_goes_on():
    world = World().run(1, copy_failed=True).run(50).harm(math.nan)
    assert (world.taken, world.events, world.trial_steps, world.snapshots) == ([], [], 0, {})


@given(
    st.integers(30, 200),
    st.sampled_from([0.5, 3.0, 1e6, math.inf, math.nan]),
    st.sampled_from(["auto", 1, 8, 13, 50]),
    st.integers(0, 1000),
)
def test_no_snapshot_of_visible_damage_is_ever_trusted(start, damage, every, seed):
    world = World(Recovery(every=every), seed).run(100 + start)
    world.damage = damage
    for _ in range(80):
        assert world.run(1).snapshots[world.policy.trusted_step] == 0
    assert (world.damage, len(world.events)) == (0, 1)


@given(st.integers(0, 10_000), st.integers(1, 4))
def test_whatever_the_readings_every_trial_ends_and_the_run_goes_on_or_gives_up(seed, most):
    world = World(Recovery(max_rollbacks=most), seed)
    rng = np.random.default_rng(seed)
    values = [0, 0, 0, 1, -5, 1e30, math.nan, math.inf]
    answers = []
    with contextlib.suppress(FloatingPointError):
        for _ in range(30):
            world.damage = rng.choice(values)
            signs = {name: rng.random() < 0.03 for name in ("has_bad_state", "copy_failed")}
            data = rng.choice(values)
            answers += [world.run(1, data, **signs).answer for _ in range(rng.integers(1, 30))]
    assert "try " * 3 not in " ".join(answers)
    assert answers.count("try") <= len(answers) / 3 + 3
    assert world.policy.record.rollbacks_without_progress <= most + 1
    saved = json.dumps(world.policy.record.dump(), allow_nan=False)
    assert Record.load(json.loads(saved)) == world.policy.record


@given(st.sampled_from([1.0, math.nan]), st.integers(0, 30), st.integers(1, 4))
def test_damage_that_always_returns_ends_in_the_error(damage, calm, most):
    world = World(Recovery(max_rollbacks=most)).run(150)
    with pytest.raises(FloatingPointError, match="gave up"):  # noqa: PT012
        for _ in range(most + 1):
            world.harm(damage).run(calm)


@pytest.mark.parametrize(
    "setting",
    [
        *({"every": value} for value in (0, 2.5, "often", True, None)),
        *({"rate_cut": value} for value in (0, 1.5, math.nan, "0.3")),
        *({"max_rollbacks": value} for value in (0, -1, 1.5, None)),
        *({"folder": value} for value in (3, "", True)),
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be"):
        Recovery(**setting)


def test_settings_pickle_by_their_public_name():
    settings = Recovery(every=7, folder=Path("a"), rate_cut=1)
    assert pickle.loads(pickled := pickle.dumps(settings)) == settings
    assert b"_recovery" not in pickled


@pytest.mark.parametrize(
    "change",
    [
        {"rollbacks": -1},
        {"rate_factor": 2},
        {"first_loss": "x"},
        {"events": [{}]},
        {"events": ["{"]},
        {"more": 1},
    ],
    ids=str,
)
def test_a_damaged_record_is_refused(change):
    with pytest.raises(StateError, match="damaged state"):
        Record.load({**Record().dump(), **change})


def test_a_tensor_that_sits_out_a_sample_gets_it_at_its_next_step():
    rest, sampled_at = Rest(), []
    for step in range(1, 101):
        watched = rest.watchlist([1e-3], [step % 2 == 1])
        rest.observe(watched, np.zeros(1))
        sampled_at += [step] * watched.sampled[0]
    assert sampled_at == [33, 65, 97]
