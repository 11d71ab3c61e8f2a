"""Finding saved monitors, and when `replay` prefers one to a log."""

import io
import sys
import zipfile
from pathlib import Path

import pytest

import clipcore
from command_line import monitor_state, run_failing, run_json, save_checkpoint, save_json


def test_each_of_several_monitors_is_reported_and_can_be_replayed():
    state = monitor_state()
    path = save_json(
        {"clippers": [state, {"x": monitor_state({}, 3)}], "args": {"rule": "monitor"}}
    )
    result = run_json("report", path)["monitors"]
    assert [(m["place"], m["steps"]) for m in result] == [("clippers/0", 12), ("clippers/1/x", 3)]
    assert "--column monitor_1 to monitor_2" in str(
        run_json("replay", path, "--rule", "1")["notes"]
    )
    assert run_json("replay", path, "--rule", "1", "--column", "monitor_2")["count"] == 3
    assert "holds 2" in run_failing("replay", path, "--column", "monitor_3")


@pytest.mark.parametrize("save", [save_json, save_checkpoint])
def test_a_monitor_is_read_from_standard_input(monkeypatch, save):
    state = monitor_state()
    content = Path(save(state)).read_bytes()
    for command, key in [("report", "monitors"), ("replay", "rules")]:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert run_json(command, "-")[key] == run_json(command, save_json(state))[key]


def test_without_a_monitor_the_error_says_how_to_get_one():
    plain = clipcore.Clipper(clipcore.zclip()).state_dict()
    assert "clipcore.monitor(rule)" in run_failing("report", save_json(plain))
    for command in ("report", "replay"):
        assert "clipcore.monitor(rule)" in run_failing(command, save_checkpoint(plain))
    with zipfile.ZipFile("model.keras", "w") as archive:
        archive.writestr("config.json", "{}")
    assert "must hold one model.weights.h5" in run_failing("report", "model.keras")
    Path("log.csv").write_text("step,grad_norm\n1,2\n")
    assert "neither JSON nor a file from torch.save" in run_failing("report", "log.csv")
    assert "cannot read absent" in run_failing("report", "absent")
    Path("empty").mkdir()
    assert "the folder holds no" in run_failing("report", "empty")


def test_replay_prefers_the_monitor_unless_a_column_is_named():
    state = monitor_state()
    logged = [{"step": step, "grad_norm": 2.0} for step in (5, 10)]
    save_json({"log_history": logged, "stateful_callbacks": {"c": state}}, "run/trainer_state.json")
    result = run_json("replay", "run", "--rule", "30")
    assert (result["count"], result["nonfinite"], result["step_spacing"]) == (12, 2, 1)
    assert result["rules"][0]["clipped_at"]["step"] == [8, 11]
    assert "monitor's norms of every step" in result["notes"][0]
    assert "step 1" not in str(result["notes"])
    assert run_json("replay", "run", "--rule", "30", "--column", "grad_norm")["count"] == 2
    assert "leave out --column" in run_failing(
        "replay", save_checkpoint(state), "--column", "grad_norm"
    )

    result = run_json("replay", save_json(monitor_state(window=5)), "--rule", "30")
    assert (result["first_step"], result["last_step"]) == (8, 12)
    assert "does not reach back to step 1" in result["notes"][1]
    assert "no step yet" in run_failing("replay", save_json(monitor_state(steps=0)))


def test_replay_reads_a_folders_log_if_its_checkpoint_has_no_monitor():
    state = monitor_state()
    save_checkpoint({}, "run/checkpoints/last.ckpt")
    Path("run/metrics.csv").write_text("step,grad_norm\n1,2\n2,3\n")
    assert run_json("replay", "run", "--rule", "1")["count"] == 2
    save_checkpoint(state, "run/checkpoints/last.ckpt")
    assert run_json("replay", "run", "--rule", "1")["count"] == 12
    for target in ("run/metrics.csv", "run/checkpoints/last.ckpt"):
        assert "the input itself" in run_failing(
            "replay", "run", "--rule", "1", "--save-state", target
        )
