"""Which steps a monitor records as events, which it keeps, and which tensors it blames."""

import math
import pickle

import numpy as np
import pytest

import clipcore
from clipcore import Clipper, monitor, no_op

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


def run_monitor(norms, rule=None, **settings):
    clipper = Clipper(monitor(rule or no_op(), **settings))
    for norm in norms:
        clipper({"w": np.array([norm], float)})
    return clipper


def event_steps(clipper):
    return [event["step"] for event in clipper.events()]


def noisy(count, seed=0):
    return np.random.default_rng(seed).lognormal(0, 0.2, count)


def test_a_rule_that_clips_most_steps_has_events_only_for_spikes():
    norms = noisy(300)
    norms[[76, 200]] *= 20
    clipper = run_monitor(norms, clipcore.autoclip(10))
    assert clipper.metrics()["clipped_steps"] > 250
    assert event_steps(clipper) == [77, 201]


@pytest.mark.parametrize("scale", [1e-150, 1, 1e200])
def test_the_usual_level_follows_lasting_changes_at_any_scale(scale):
    norms = noisy(400) * np.repeat([1, 10, 0.5, 0.5], 100) * scale
    norms[-1] *= 5
    *rise, last = run_monitor(norms).events()
    assert all(100 < event["step"] < 140 for event in rise)
    assert (last["step"], last["usual"] / scale) == (400, pytest.approx(0.5, rel=0.15))
    assert last["tensors"][0]["usual"] / scale == pytest.approx(0.5, rel=0.15)


def test_a_small_spike_soon_after_a_burst_is_an_event():
    assert event_steps(run_monitor([1] * 100 + [1000] * 8 + [1] * 6 + [5]))[-1] == 115


def test_steps_near_zero_do_not_make_events_of_the_others():
    norms = noisy(300) * np.where(np.random.default_rng(1).random(300) < 0.6, 1e-4, 1)
    norms[[0, -1]] = 1, 9
    (event,) = run_monitor(norms).events()
    assert event["tensors"][0]["usual"] == pytest.approx(1, rel=0.15)


def test_the_worst_and_the_newest_events_are_kept_also_when_loading_into_fewer_slots():
    norms = np.ones(200)
    norms[9::20] = [5, 25, 6, 7, 20, 8, 9, 4, 4, 4]
    assert event_steps(run_monitor(norms, keep=4)) == [30, 90, 170, 190]
    smaller = run_monitor([], keep=4, window=3)
    smaller.load_state_dict(run_monitor(norms).state_dict())
    assert smaller.events() == run_monitor(norms, keep=4).events()
    assert smaller.state_dict()["history"]["norms"] == [1, 1, 1]
    assert event_steps(run_monitor(norms, keep=1)) == [190]


@pytest.mark.filterwarnings("ignore:the run has nearly stopped learning")
def test_endless_nonfinite_steps_do_not_push_out_the_spike_before_them():
    steps = event_steps(run_monitor([1] * 9 + [25] + [math.nan] * 300))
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
    clipper = run_monitor([1, 1, 50])
    clipper({"new": np.ones(1), "w": np.zeros(1)})
    assert clipper.events()[0]["tensors"] == [{"name": "w", "norm": 50, "usual": 1}]
    saved = clipper.state_dict()
    clipper({"other": np.ones(3)})  # The rule inside allows it, and so must the monitor.
    with pytest.warns(UserWarning, match="lose their tensors"):
        clipper.load_state_dict(saved)
    assert event_steps(clipper) == [3]


def test_a_run_can_gain_or_lose_its_monitor():
    rule = clipcore.autoclip(50)
    clipper = Clipper(rule)
    for norm in (1.0, 1.0, 1.0, 50.0):
        clipper([np.array([norm])])
        clipper.rule = monitor(rule)
    assert (event_steps(clipper), clipper.state_dict()["history"]["norms"]) == ([4], [1, 1, 50])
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
def test_an_invalid_monitor_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        eval(call, vars(clipcore).copy())


@pytest.mark.parametrize("earlier", [0.001, 0.05, 5.0])
def test_a_tensor_that_rose_for_good_is_not_blamed_for_the_others_spike(earlier):
    clipper = clipcore.Clipper(clipcore.monitor(clipcore.spike_guard()))
    for woken, block in [(earlier, 1.0)] * 100 + [(5.0, 1.0)] * 60 + [(5.0, 4.8)]:
        clipper({"woken": [woken], **{f"block{n}": [block] for n in range(20)}})
    event = clipper.events()[-1]
    assert event["step"] == 161
    assert "woken" not in [tensor["name"] for tensor in event["tensors"]]
