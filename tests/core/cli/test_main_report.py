"""`clipcore report` on states that NumPy's clipper saves."""

import re

import numpy as np
import pytest

import clipcore
from clipcore._cli._main import main
from command_line import ALL_NAN, monitor_state, run_json, run_text, save_json


def test_events_come_worst_first_and_a_nan_everywhere_blames_no_layer():
    (result,) = run_json("report", save_json(monitor_state()))["monitors"]
    assert [event["step"] for event in result["events"]] == [6, 9, 8, 11, 4]
    assert [event["norm"] for event in result["events"][:2]] == ["nan", "inf"]
    assert result["events"][-1] == {
        "step": 4,
        "action": "none",
        "norm": pytest.approx(403**0.5),
        "usual": pytest.approx(2),
        "limit": 50,
        "size": pytest.approx(403**0.5 / 2),
        "widespread": False,
        "tensors": [{"name": "b.weight", "norm": 20, "usual": 1}],
    }
    ranked = [(layer["name"], layer["events"], layer["worst_step"]) for layer in result["layers"]]
    assert ranked == [("b", 2, 11), ("c", 1, 9), ("a", 1, 8)]


def test_a_rise_of_the_whole_model_blames_no_layer():
    names = [f"{i}.weight" for i in range(20)]
    saved = monitor_state({3: dict.fromkeys(names, 9), 5: {"7.weight": 30}}, 5, names)
    (result,) = run_json("report", save_json(saved))["monitors"]
    assert [(e["step"], e["widespread"]) for e in result["events"]] == [(3, True), (5, False)]
    assert [layer["name"] for layer in result["layers"]] == ["7"]


def test_a_run_of_nonfinite_steps_does_not_hide_the_spike_before_it():
    changes = {3: {"a.bias": 9000}, **dict.fromkeys(range(4, 44), ALL_NAN)}
    shown = run_text("report", save_json(monitor_state(changes, 43, keep=30)))
    rows = [line.split() for line in shown.splitlines() if re.match(r" +\d+  ", line)]
    assert [int(row[0]) for row in rows] == [4, 5, 6, 7, 8, 3]
    assert rows[-1] == ["3", "clipped", "9000", "2", "4500x", "a.bias", "(9000x)"]
    assert "41, of which 30 were kept; 40 steps had NaN or inf\n" in shown
    assert "and 24 more, which --json lists" in shown


def test_a_nan_from_the_backward_pass_names_the_last_layer_that_it_reached(capsys):
    clipper = clipcore.Clipper(clipcore.monitor(clipcore.no_op()))
    with pytest.warns(UserWarning, match="a gradient holds"):
        clipper({f"layer{n}": [np.nan if n < 4 else 1.0] for n in range(8)})
    assert main(["report", save_json(clipper.state_dict())]) == 0
    assert "layer0 to layer3, 4 in all" in capsys.readouterr().out


def test_the_report_says_how_many_updates_were_bounded(capsys):
    state = monitor_state()
    assert run_json("report", save_json(state))["monitors"][0]["bounded_steps"] is None
    path = save_json({**state, "metrics": {**state["metrics"], "bounded_steps": 9}})
    assert main(["report", path]) == 0
    assert "Bounded  9 of the steps had an update that was over" in capsys.readouterr().out
