import copy
import logging
import math
import pickle

import numpy as np
import pytest

import clipcore
from clipcore import Clipper, StateError, monitor, no_op
from clipcore._engine._event_log import EventLog

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


def fed(norms, rule=None, **settings):
    clipper = Clipper(monitor(rule or no_op(), **settings))
    for norm in norms:
        clipper({"w": np.array([norm], float)})
    return clipper


def steps_of(clipper):
    return [event["step"] for event in clipper.events()]


def noisy(count, seed=0):
    return np.random.default_rng(seed).lognormal(0, 0.2, count)


def test_a_rule_that_clips_most_steps_does_not_flood_it():
    norms = noisy(300)
    norms[[76, 200]] *= 20
    clipper = fed(norms, clipcore.autoclip(10))
    assert clipper.metrics()["clipped_steps"] > 250
    assert steps_of(clipper) == [77, 201]


@pytest.mark.parametrize("scale", [1e-150, 1, 1e200])
def test_the_usual_level_follows_lasting_changes_at_any_scale(scale):
    norms = noisy(400) * np.repeat([1, 10, 0.5, 0.5], 100) * scale
    norms[-1] *= 5
    *rise, last = fed(norms).events()
    assert all(100 < event["step"] < 140 for event in rise)
    assert (last["step"], last["usual"] / scale) == (400, pytest.approx(0.5, rel=0.15))
    assert last["tensors"][0]["usual"] / scale == pytest.approx(0.5, rel=0.15)


def test_a_burst_does_not_make_it_deaf():
    assert steps_of(fed([1] * 100 + [1000] * 8 + [1] * 6 + [5]))[-1] == 115


def test_steps_near_zero_do_not_make_events_of_the_others():
    norms = noisy(300) * np.where(np.random.default_rng(1).random(300) < 0.6, 1e-4, 1)
    norms[[0, -1]] = 1, 9
    (event,) = fed(norms).events()
    assert event["tensors"][0]["usual"] == pytest.approx(1, rel=0.15)


def test_it_keeps_the_worst_and_the_newest_and_so_does_a_smaller_one_that_loads_them():
    norms = np.ones(200)
    norms[9::20] = [5, 25, 6, 7, 20, 8, 9, 4, 4, 4]
    assert steps_of(fed(norms, keep=4)) == [30, 90, 170, 190]
    smaller = fed([], keep=4, window=3)
    smaller.load_state_dict(fed(norms).state_dict())
    assert smaller.events() == fed(norms, keep=4).events()
    assert smaller.state_dict()["history"]["norms"] == [1, 1, 1]
    assert steps_of(fed(norms, keep=1)) == [190]


@pytest.mark.filterwarnings("ignore:the run has nearly stopped learning")
def test_endless_bad_steps_do_not_push_out_the_spike_before_them():
    steps = steps_of(fed([1] * 9 + [25] + [math.nan] * 300))
    assert len(steps) == 100
    assert steps[:2] + steps[-1:] == [10, 11, 310]


def test_the_few_tensors_that_explain_the_rise_are_blamed_largest_first():
    def blamed(rule, **changed):
        clipper, calm = Clipper(monitor(rule)), {**dict.fromkeys("abcdefgh", 1.0), "large": 10.0}
        for sizes in (calm, calm, calm | changed):
            clipper({name: np.array([size], float) for name, size in sizes.items()})
        return [tensor["name"] for tensor in clipper.events()[0]["tensors"]]

    assert blamed(no_op(), c=30, e=40, f=5) == ["e", "c"]
    assert len(blamed(no_op(), **dict.fromkeys("abcdefgh", 50))) == 5
    assert blamed(no_op(exclude="e"), c=40, e=400) == ["c"]
    assert blamed(no_op(exclude="e"), c=40, e=math.nan) == ["e"]


def test_events_keep_their_tensors_when_others_come_and_go():
    clipper = fed([1, 1, 50])
    clipper({"new": np.ones(1), "w": np.zeros(1)})
    assert clipper.events()[0]["tensors"] == [{"name": "w", "norm": 50, "usual": 1}]
    saved = clipper.state_dict()
    clipper({"other": np.ones(3)})  # The rule inside allows it, and so must the monitor.
    with pytest.warns(UserWarning, match="lose their tensors"):
        clipper.load_state_dict(saved)
    assert steps_of(clipper) == [3]


def test_a_run_can_gain_or_lose_its_monitor():
    rule = clipcore.autoclip(50)
    clipper = Clipper(rule)
    for norm in (1.0, 1.0, 1.0, 50.0):
        clipper([np.array([norm])])
        clipper.rule = monitor(rule)
    assert (steps_of(clipper), clipper.state_dict()["history"]["norms"]) == ([4], [1, 1, 50])
    assert pickle.loads(pickle.dumps(clipper)).events() == clipper.events()
    clipper.rule = rule
    assert clipper.state_dict()["history"]["norms"] == [[1, 1, 1, 50]]
    replayed = clipcore.replay(monitor(rule), [1, 1, 1, 50])
    assert replayed.state_dict() == clipper.state_dict()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("monitor(no_op(), threshold=1)", "above 1"),
        ("monitor(no_op(), keep=0)", "keep must be"),
        ("monitor(monitor(no_op()))", "already"),
        ("chain(no_op(), monitor(no_op()))", "around the whole"),
        ("monitor(3)", "expected a rule"),
    ],
)
def test_mistakes_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        eval(call, vars(clipcore).copy())


def test_any_damaged_entry_is_refused_and_changes_nothing():
    clipper = fed([1, 1, 50, math.nan], clipcore.zclip())
    saved = clipper.state_dict()
    paths = [("history", key) for key in saved["history"]] + [("parts",), ("shapes",)]
    paths += [("history", "events", key) for key in saved["history"]["events"]]
    for *parents, last in paths:
        for wrong in (None, "text", {}, [[[]]] * 2, [-1, -1], [1e400] * 4):
            damaged = place = copy.deepcopy(saved)
            for key in parents:
                place = place[key]
            place[last] = wrong
            with pytest.raises(StateError):
                clipper.load_state_dict(damaged)
    assert clipper.state_dict() == saved


@pytest.mark.filterwarnings("ignore:the run has nearly stopped learning")
def test_lines_are_readable_harmless_and_come_at_a_bounded_rate(caplog):
    clipper, log = Clipper(monitor(clipcore.clip_norm(2))), EventLog("clip")
    with caplog.at_level(logging.WARNING, "clipcore"):
        for norm in [1, 1, 40] + [math.nan] * 300:
            clipper({"w\x1b[2J%s": np.array([norm], float)})
            log.log_new(clipper._recording())
    assert caplog.messages[:2] == [
        r"clip: step 3 clipped: norm 40, 40 times the usual 1, led by w\x1b[2J%s",
        r"clip: step 4 let through: NaN or inf, in w\x1b[2J%s",
    ]
    assert 20 < len(caplog.messages) < 30
    assert "more events: see `clipcore report`" in caplog.messages[-1]


@pytest.mark.parametrize("earlier", [0.001, 0.05, 5.0])
def test_a_tensor_that_rose_for_good_is_not_blamed_for_the_others_spike(earlier):
    clipper = clipcore.Clipper(clipcore.monitor(clipcore.spike_guard()))
    for woken, block in [(earlier, 1.0)] * 100 + [(5.0, 1.0)] * 60 + [(5.0, 4.8)]:
        clipper({"woken": [woken], **{f"block{n}": [block] for n in range(20)}})
    event = clipper.events()[-1]
    assert event["step"] == 161
    assert "woken" not in [tensor["name"] for tensor in event["tensors"]]
