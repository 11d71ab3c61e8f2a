"""The progress bar, and files that must not be overwritten."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from clipcore._cli._main import main
from command_line import monitor_state, run_failing, save_json, write_log


def test_the_progress_bar_needs_a_terminal(capsys, monkeypatch):
    write_log([1.0] * 512)
    main(["replay", "log.csv", "--rule", "zclip"])
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    main(["replay", "log.csv", "--rule", "zclip"])
    assert "\r1/1 zclip:  50%|" in capsys.readouterr().err


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_log_is_not_replaced_under_another_name(log, capsys, link):
    link(Path("state.json"), log)
    assert main(["replay", "log.csv", "--rule", "1", "--save-state", "state.json"]) == 2
    assert "the input itself" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--save-state", "--plot"])
def test_a_log_on_standard_input_is_never_replaced(log, option):
    path = log.rename("log.svg")
    before, command = path.read_text(), [sys.executable, "-m", "clipcore", "replay", "-"]
    with path.open() as stdin:
        done = subprocess.run(
            [*command, "--rule", "1", option, path], stdin=stdin, capture_output=True
        )
    assert (done.returncode, path.read_text()) == (2, before)
    assert b"the input itself" in done.stderr


def test_the_picture_never_replaces_the_input():
    state = monitor_state()
    assert "itself" in run_failing("report", save_json(state, "state.svg"), "--plot", "state.svg")
    assert json.loads(Path("state.svg").read_text()) == state


def test_replay_runs_on_a_terminal_without_tqdm(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setitem(sys.modules, "tqdm", None)
    assert main(["replay", "log.csv", "--rule", "zclip"]) == 0
    assert capsys.readouterr().err == ""
