"""`monitor` in every adapter. tests/core/rules/test_monitor.py has the cases for NumPy."""

import json
import math

import numpy as np
import pytest

import clipcore
import drivers
from drivers import f32, only

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")

# The usual norm is 13.
CALM = {"body": 3.0, "head": 4.0, "neck": 12.0}
STEPS = [*[{}] * 4, {"head": 400}, {}, {"body": math.nan, "neck": math.inf}, {"head": 20}]


def grads(**changed):
    return {name: f32(0, value) for name, value in {**CALM, **changed}.items()}


def tensor(name, norm):
    return {
        "name": name,
        "norm": pytest.approx(norm, nan_ok=True),
        "usual": pytest.approx(CALM[name]),
    }


def test_a_monitor_clips_as_its_rule_does_and_records_the_step_and_tensor_that_spiked(make):
    rule = clipcore.chain(clipcore.clip_norm(50), clipcore.clip_value(40))
    watched, plain = make(clipcore.monitor(rule, window=6)), make(rule)
    for changed in STEPS:
        np.testing.assert_equal(watched(grads(**changed)), plain(grads(**changed)))
        np.testing.assert_equal(watched.metrics(), plain.metrics())
    spike, nonfinite = watched.events()
    assert spike == {
        "step": 5,
        "action": "clipped",
        "norm": pytest.approx(math.hypot(3, 400, 12)),
        "usual": pytest.approx(13),
        "limit": 50,
        "tensors": [tensor("head", 400)],
    }
    assert (nonfinite["step"], nonfinite["action"]) == (
        7,
        "skipped" if make.has_optimizer else "none",
    )
    assert [blamed["name"] for blamed in nonfinite["tensors"]] == ["body", "neck"]
    history = json.loads(json.dumps(watched.state_dict(), allow_nan=False))["history"]
    assert history["norms"][:4] == pytest.approx([13, 13, spike["norm"], 13])
    assert history["norms"][4] in ("nan", "inf")
    assert history["limits"] == [50] * 6


@only(drivers.WITH_OPTIMIZER)
def test_a_skipped_step_is_an_event_however_small(make):
    clipper = make(clipcore.monitor(clipcore.skip_above(20)))
    for changed in ({}, {"neck": 24}, {}):
        clipper(grads(**changed))
    (event,) = clipper.events()
    assert (event["step"], event["action"], event["limit"]) == (2, "skipped", 20)


def test_a_run_resumes_with_its_events_in_another_adapter(make_each):
    rule = clipcore.monitor(clipcore.spike_guard(), keep=2)
    first, resumed, whole = make_each(rule), drivers.NumPy(rule), drivers.NumPy(rule)
    for changed in STEPS:
        first(grads(**changed)), whole(grads(**changed))
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    np.testing.assert_equal(resumed.events(), first.events())
    back = make_each(rule)
    back.load_state_dict(resumed.state_dict())
    for clipper in (back, whole):
        clipper(grads(body=300))
    for actual, expected in zip(back.events(), whole.events(), strict=True):
        assert actual["step"] == expected["step"]
        assert actual["usual"] == pytest.approx(expected["usual"])
        assert [t["name"] for t in actual["tensors"]] == [t["name"] for t in expected["tensors"]]
    assert [event["step"] for event in back.events()] == [7, 9]


def test_without_a_monitor_there_are_no_events_to_ask_for(make_each):
    clipper = make_each(clipcore.spike_guard())
    clipper(grads())
    with pytest.raises(ValueError, match=r"wrap the rule in clipcore\.monitor"):
        clipper.events()
