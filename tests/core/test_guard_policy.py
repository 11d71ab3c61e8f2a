"""The guard's controller and policy, on runs that are only numbers."""

import contextlib
import json
import math
import pickle
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipcore import Recovery, StateError
from clipcore._engine._notices import Notices
from clipcore._guard import _snapshots
from clipcore._guard._backend import Backend, PendingStats, PreparedSnapshot
from clipcore._guard._controller import Controller
from clipcore._guard._extents import Extent, Extents
from clipcore._guard._log import GuardLog
from clipcore._guard._nan_origin import Origin
from clipcore._guard._record import Record
from clipcore._guard._settings import GuardSettings
from clipcore._guard._step_stats import Findings, StepStats
from clipcore._guard._unchecked import UpdateChecks

LAGS = pytest.mark.parametrize("is_late", [False, True], ids=["at once", "one step late"])


class World(Backend):
    """A run whose weights are one number, the damage, which adds to the data's own loss."""

    way_to_pass_the_loss = fate_of_unsaved_moments = ""

    def __init__(
        self, settings=None, seed=0, noise=0.02, is_late=False, log=None, limits_rate=False
    ):
        self.log = log or GuardLog()
        self.rng = np.random.default_rng(seed)
        self.noise, self.is_late = noise, is_late
        self.steps, self.damage, self.factor = 0, 0.0, 1.0
        self.taken, self.has_room, self.written = [], True, Findings.NONE
        self.size = 0
        settings = GuardSettings(settings or Recovery(), limits_rate)
        self.controller = Controller(self, settings, self.log, Notices(), lambda: None)

    def measure_weights(self, *, wants_samples):
        return list

    def has_float16_state(self):
        return False

    def run(self, steps, data=0.0, rate=1.0, norm=1.0, change=0.01, adds=0.0, **stats):
        """The arguments may be functions of the step. Each update `adds` to the damage."""
        for _ in range(steps):
            self.controller.before_step()
            self.steps += 1
            own, now, size = (f(self.steps) if callable(f) else f for f in (data, rate, norm))
            loss = 1 + 2 * math.exp(-self.steps / 15) + self.noise * self.rng.normal()
            loss += own + self.damage
            is_bad = not math.isfinite(loss)
            self.stats = StepStats(
                self.steps,
                loss,
                skipped_steps=is_bad,
                has_bad_gradients=is_bad,
                norm=size,
                rate=now,
                weight_change=0.0 if is_bad else change,
            )._replace(**stats)
            self.damage += 0.0 if is_bad else adds
            self.controller.after_step(can_wait=not self.is_late)
        return self

    def harm(self, damage, steps=40, **options):
        """One abnormal update does the damage."""
        return self.run(1, change=1.0, adds=damage, **options).run(steps, **options)

    def write(self, damage):
        self.damage, self.written = damage, Findings.WEIGHTS_WRITTEN
        return self

    def events(self, action="rolled_back"):
        return self.log.record.events_of(action)

    def clock(self):
        return self.steps

    step = clock

    def send_stats(self, own):
        stats = self.stats._replace(findings=self.stats.findings | own | self.inspect())
        return PendingStats(lambda: stats, lambda *_: Origin())

    def inspect(self):
        written, self.written = self.written, Findings.NONE
        return written | (0 if math.isfinite(self.damage) else Findings.NONFINITE_WEIGHTS)

    def any_rank(self, own):
        return own

    def measure_extents(self):
        return lambda: Extents(Extent(0, 1.0), Extent(0, 1.0))

    def largest(self, value):
        return value

    def ranks_on_host(self):
        return 1

    def allocate(self, size):
        return [range(size)]

    def prepare_snapshot(self, *, has_moments):
        def copy_to(slot):
            if not self.has_room:
                raise MemoryError("none is left")
            self.taken.append(self.steps)
            return [self.damage], self.measure_extents()

        return PreparedSnapshot(self.size, copy_to)

    def restore(self, contents, *, only_corrupt):
        (self.damage,) = contents

    def accept(self):
        pass

    def set_rate_factor(self, factor):
        self.factor = factor


def test_snapshots_come_every_20_steps_at_first_and_rarer_later():
    taken = np.array(World().run(4200).taken)
    assert [*taken[:4]] == [0, 20, 40, 60]
    gaps = [np.median(np.diff(taken[(taken > a) & (taken < b)])) for a, b in [(0, 2e3), (2e3, 4e3)]]
    assert gaps == [20, 40]


@pytest.mark.parametrize(
    ("size", "seconds_per_step", "every", "interval"),
    [(8e9, 1.0, "auto", 80), (8e9, 10.0, "auto", 20), (8e9, 1.0, 30, 30), (5e7, 1e-4, "auto", 20)],
)
def test_large_snapshots_take_a_hundredth_of_the_time(
    size, seconds_per_step, every, interval, monkeypatch
):
    """The guard counts on 10 GB a second."""
    steps = SimpleNamespace(clock=lambda: 0)
    clock = SimpleNamespace(monotonic=lambda: steps.clock() * seconds_per_step)
    monkeypatch.setattr(_snapshots, "time", clock)
    monkeypatch.setattr(_snapshots, "free_memory", lambda: math.inf)
    world = World(Recovery(every=every))
    world.size, steps.clock = int(size), world.clock
    assert set(np.diff(world.run(500).taken[2:])) == {interval}


def test_snapshots_go_on_if_the_losses_stop_during_a_rise():
    world = World().run(110).harm(1.0, steps=10).run(600, loss=None)
    assert world.run(1, adds=math.nan, loss=None).run(2).events()[-1]["to_step"] > 600
    assert World(Recovery(every=50)).run(160).taken == [0, 50, 100, 150]


@LAGS
@pytest.mark.parametrize(("damage", "cause"), [(1.0, "loss"), (math.nan, "nonfinite")])
def test_damage_rolls_back_to_the_snapshot_before_the_last(damage, cause, is_late):
    world = World(is_late=is_late).run(110).harm(damage)
    (event,) = world.log.record.events
    assert (event["to_step"], event["cause"], event["rate_factor"]) == (80, cause, 1)
    # A rise shows after 4 losses, and then has 30 to heal.
    assert event["step"] == 111 + is_late + (34 if cause == "loss" else 0)
    assert world.damage == 0


def test_a_growing_gradient_norm_is_a_cause_of_a_gradual_rise():
    world = World().run(110).run(8, norm=10.0).run(45, norm=10.0, adds=0.05)
    assert [event["to_step"] for event in world.events()] == [100]


def test_a_spike_that_heals_is_left_alone():
    world = World().run(110).harm(8.0, 0)
    for _ in range(150):
        world.run(1).damage *= 0.96
    assert world.log.record.events == []


def test_a_loss_that_has_never_fallen_causes_no_rollback():
    def flat(step):
        return -2 * math.exp(-step / 15)

    world = World().run(110, flat).harm(1.0, 100, data=flat)
    assert [event["action"] for event in world.log.record.events] == ["loss_rose"]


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
    """Its gradients are larger too, but not before its loss is."""
    world = World(seed=seed).run(1000, data, norm=lambda step: 1 + 3 * np.nan_to_num(data(step)))
    assert world.events() == []
    assert world.harm(math.nan, 1).events()[0]["to_step"] > 700


def test_a_rise_without_a_cause_is_an_event_with_both_levels():
    (event,) = World(noise=0).run(200).run(50, 2.0).log.record.events
    assert (event["step"], event["action"]) == (204, "loss_rose")
    assert (event["from_loss"], event["to_loss"]) == pytest.approx((1, 3), abs=1e-3)


@pytest.mark.parametrize("share", [0.02, 0.1, 0.3, 0.5])
def test_a_loss_with_a_long_tail_causes_no_rollback(share):
    world = World()
    world.run(4000, lambda _: world.rng.exponential(3) * (world.rng.random() < share))
    assert world.events() == []


def test_a_loss_on_only_some_steps_is_enough():
    def run(world, steps, **options):
        for _ in range(steps):
            world.run(4, loss=None, **options).run(1)
        return world

    world = run(World(), 60).run(1, loss=None, change=1.0, adds=1.0)
    assert [event["cause"] for event in run(world, 40).events()] == ["loss"]
    assert world.damage == 0


@LAGS
def test_no_rollback_crosses_a_write_and_the_level_is_learned_again(is_late):
    world = World(is_late=is_late).run(110).write(1.0).run(5)
    assert [event["to_step"] for event in world.harm(math.nan, 100).events()] == [111 + is_late]
    assert (world.damage, len(world.log.record.events)) == (1, 1)


def test_corruption_right_after_a_write_is_repaired_and_not_rolled_back():
    world = World().run(110).write(math.nan).run(30)
    assert [event["action"] for event in world.log.record.events] == ["repaired"]


def learn_one_label(world, steps):
    world.run(10, 3.0).damage = 3.0
    return world.run(steps - 10, -3.98)


@pytest.mark.parametrize("steps", [25, 100, 200])
def test_degenerate_data_is_undone_when_real_data_returns(steps):
    world = learn_one_label(World(noise=0.002).run(110), steps).run(30)
    found = [(event["to_step"], event["cause"], event["rate_factor"]) for event in world.events()]
    assert (found, world.damage) == ([(80, "collapse", 1)], 0)


def test_a_collapse_of_only_three_losses_is_undone_too():
    world = World(noise=0.002).run(110).run(5, 3.0)
    world.damage = 3.0
    assert [event["cause"] for event in world.run(3, -3.98).run(30).events()] == ["collapse"]


def test_data_that_is_learned_to_no_less_than_a_tenth_stays_learned():
    world = World().run(110).run(10, 3.0)
    world.damage = 3.0
    assert world.run(90, -3.8).run(100).events() == []


@pytest.mark.parametrize(("norm", "causes"), [(0.1, ["dead"]), (0.35, ["dead"]), (1.0, [])])
def test_a_model_that_data_has_killed_rolls_back_if_its_gradients_are_gone(norm, causes):
    world = World().run(110).run(10, 100.0)
    world.damage = world.log.record.first_loss - 1
    assert [event["cause"] for event in world.run(100, norm=norm).events()] == causes


@LAGS
def test_a_rollback_that_does_not_help_is_undone_and_two_make_the_guard_stand_down(is_late):
    world = World(is_late=is_late).run(110)
    for level in (0.5, 1.0, 1.5):  # The data gets harder just after an abnormal step.
        world.run(1, level - 0.5, change=100 * level**4, adds=1e-3).run(120, level)
    actions = [event["action"] for event in world.log.record.events]
    assert actions == [*["rolled_back", "rollback_undone"] * 2, "stood_down", "loss_rose"]
    assert (world.damage, world.factor) == (pytest.approx(3e-3), 1)
    assert world.harm(math.nan, 2).events()[-1]["cause"] == "nonfinite"


def test_a_guard_that_has_stood_down_stays_so_after_a_resume():
    log = GuardLog()
    log.record.add_event(5, "stood_down")
    assert World(log=GuardLog.load(**log.dump())).run(110).harm(1.0).events() == []


def test_nonfinite_steps_with_sound_weights_roll_back_soon_only_after_a_cause():
    for change, steps in [(1.0, 3), (0.01, 20)]:
        world = World().run(110).run(1, change=change)
        world.run(steps, math.nan).run(10)
        assert [(e["step"], e["action"]) for e in world.log.record.events] == [
            (111 + steps, "rolled_back")
        ]


def test_a_rollback_over_nonfinite_data_is_undone():
    world = World().run(110, adds=1e-4).run(50, math.nan).run(10)
    actions = [event["action"] for event in world.log.record.events]
    assert (actions, world.damage) == (["rolled_back", "rollback_undone"], pytest.approx(0.011))


def test_a_learning_rate_that_is_back_up_may_bring_back_its_loss():
    world = World()
    for _ in range(3):
        for rate, damage in [(1.0, 0.6), (0.3, 0.3), (0.05, 0.0)]:
            world.run(60, damage, rate=rate, change=0.01 * rate, norm=rate)
    assert world.events() == []


def test_a_fault_that_returns_cuts_the_learning_rate_and_calm_restores_it():
    world = World().run(100).harm(math.nan, 100).harm(math.nan, 1)
    assert [event["rate_factor"] for event in world.events()] == [1, 0.3]
    factors = [world.run(20).factor for _ in range(15)]
    assert factors == sorted(factors)
    assert (factors[0], factors[-1]) == (0.3, 1)
    assert world.run(1200).harm(math.nan).events()[-1]["rate_factor"] == 1


def test_a_learning_rate_that_has_jumped_is_held_under_the_calm_one_until_it_drops():
    world = World(Recovery(rate_cut=0.1)).run(100).run(1, rate=100.0, adds=1.0).run(4, rate=100.0)
    assert [event["rate_factor"] for event in world.events()] == [pytest.approx(0.001)]
    assert world.run(1, rate=200.0).factor == pytest.approx(0.0005)
    assert world.run(10, rate=lambda step: 200 - step % 100).factor == pytest.approx(0.0005)
    assert world.run(1, rate=0.05).factor == 1


def test_a_resumed_run_whose_learning_rate_was_corrected_gets_its_factor_back():
    world = World(limits_rate=True).run(100, share_far_over=0.9)
    assert world.factor == pytest.approx(0.97**100)
    for rate, factor in [(1.0, 0.97**100), (0.2, 5 * 0.97**100)]:
        log = GuardLog.load(**json.loads(json.dumps(world.log.dump())))
        assert World(log=log, limits_rate=True).run(1, rate=rate).factor == pytest.approx(
            factor, 0.01
        )


def test_the_limit_neither_repeats_nor_ends_the_cut_after_a_rollback():
    world = World(limits_rate=True).run(200).harm(5.0, rate=100.0)
    assert world.factor == pytest.approx(0.003)
    assert world.run(100, rate=100.0, predicted_fall=10.0).factor == pytest.approx(0.003)
    assert world.run(40, rate=100.0, predicted_fall=1e4).factor < 0.0003


def test_the_state_is_plain_data_after_a_rollback_has_set_a_ceiling():
    world = World().run(200).harm(5.0, rate=100.0)
    assert world.factor < 1
    assert b"numpy" not in pickle.dumps(world.log.dump())


def test_it_gives_up_and_says_what_it_tried():
    world = World(Recovery(max_rollbacks=3)).run(100)
    with pytest.raises(FloatingPointError, match=r"each of 3 rollbacks.*0\.027.*back at step 80"):
        world.run(100, has_bad_update=True)


def test_accidents_far_apart_never_add_up():
    world = World(Recovery(max_rollbacks=1)).run(100)
    for _ in range(4):
        world.harm(math.nan, 300)
    assert len(world.events()) == 4


def test_without_room_for_the_first_snapshot_the_run_goes_on():
    world = World()
    world.has_room = False
    with pytest.warns(UserWarning, match="do not fit in host memory"):
        world.run(50).harm(math.nan)
    assert (world.taken, world.events()) == ([], [])


@given(
    st.integers(30, 200),
    st.sampled_from([0.5, 3.0, 1e6, math.inf, math.nan]),
    st.sampled_from(["auto", 1, 8, 13, 50]),
    st.integers(0, 1000),
    st.booleans(),
)
def test_no_snapshot_of_visible_damage_is_ever_trusted(start, damage, every, seed, is_late):
    world = World(Recovery(every=every), seed, is_late=is_late).run(100 + start).harm(damage, 80)
    assert (world.damage, len(world.log.record.events)) == (0, 1)


@given(st.integers(0, 10_000), st.integers(1, 4), st.booleans())
def test_whatever_the_stats_the_run_goes_on_or_ends_over_nan(seed, most, is_late):
    world = World(Recovery(max_rollbacks=most), seed, is_late=is_late)
    rng = np.random.default_rng(seed)
    values = [0, 0, 0, 1, -5, 1e30, math.nan, math.inf]
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(FloatingPointError):
        for _ in range(30):
            world.has_room = rng.random() > 0.03
            if rng.random() < 0.1:
                world.write(rng.choice(values))
            options = {key: rng.choice([1, 1, 1, 100, 0.0]) for key in ("rate", "norm", "change")}
            world.run(1, adds=rng.choice(values), **options)
            world.run(rng.integers(1, 50), rng.choice(values), **options)
            assert 0 < world.factor <= 1
    record = world.log.record
    assert record.rollbacks_without_progress <= most + 1
    assert Record.load(json.loads(json.dumps(record.dump(), allow_nan=False))) == record


@given(st.integers(0, 30), st.integers(1, 4))
def test_nan_that_always_returns_ends_in_the_error(calm, most):
    world = World(Recovery(max_rollbacks=most)).run(150)
    with pytest.raises(FloatingPointError, match="gave up"):  # noqa: PT012
        for _ in range(most + 1):
            world.harm(math.nan, calm)


@given(st.integers(40, 70), st.integers(1, 4))
def test_a_rise_that_always_returns_ends_no_run(calm, most):
    world = World(Recovery(max_rollbacks=most)).run(150)
    for _ in range(8):
        world.harm(1.0, calm)
    assert len(world.events()) <= most
    assert (len(world.events("stood_down")), world.factor) == (1, 1)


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
    assert b"_guard" not in pickled


@pytest.mark.parametrize(
    "change",
    [
        {"rollbacks": -1},
        {"rate_factor": 2},
        {"first_loss": "x"},
        {"events": [{}]},
        {"events": ["{"]},
        {"events": [{"step": 1, "action": ["repaired"]}]},
        {"events": [{"cut": 1, "limit": 0, "ceiling": None, "last_rate": None}]},
        {"more": 1},
    ],
    ids=str,
)
def test_a_damaged_record_is_refused(change):
    with pytest.raises(StateError, match="damaged state"):
        Record.load({**Record().dump(), **change})


def test_a_tensor_that_sits_out_a_sample_gets_it_at_its_next_step():
    checks, sampled_at = UpdateChecks(), []
    for step in range(1, 101):
        listed = checks.checklist([1e-3], [step % 2 == 1])
        checks.observe(listed, np.zeros(1))
        sampled_at += [step] * listed.sampled[0]
    assert sampled_at == [33, 65, 97]
