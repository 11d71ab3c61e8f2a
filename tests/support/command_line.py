"""Runs the `clipcore` command in this process, and writes its input to the current folder."""

import io
import json
import math
import pickle
import warnings
import zipfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pytest

import clipcore
from clipcore._cli._main import main

LOG_NORMS = [0.5] * 6 + [8.0, 3.0, math.nan, 2.0]
NAMES = ["a.weight", "a.bias", "b.weight", "c.weight"]
ALL_NAN = dict.fromkeys(NAMES, math.nan)
CHANGES = {
    4: {"b.weight": 20},
    6: ALL_NAN,
    8: {"a.weight": 90},
    9: {"c.weight": math.inf},
    11: {"b.weight": 40},
}


def write_log(norms):
    rows = "".join(f"{20 * i},{norm}\n" for i, norm in enumerate(norms))
    Path("log.csv").write_text("step,grad_norm\n" + rows)
    return Path("log.csv")


def monitor_state(changes=CHANGES, steps=12, names=NAMES, **settings):
    """Return a monitor's state. Every tensor's norm is 1, unless `changes` has one for its step."""
    clipper = clipcore.Clipper(clipcore.monitor(clipcore.clip_norm(50.0), **settings))
    for step in range(1, steps + 1):
        norms = {name: changes.get(step, {}).get(name, 1.0) for name in names}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "a gradient holds")
            clipper({name: np.array([norm], float) for name, norm in norms.items()})
    return clipper.state_dict()


def save_json(data, name="state.json"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps(data, indent=2))
    return name


def save_checkpoint(data, name="last.ckpt"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(data, 2))
    return name


def run_text(*arguments):
    with redirect_stdout(io.StringIO()) as out:
        assert main(arguments) == 0
    return out.getvalue()


def run_json(*arguments):
    return json.loads(run_text(*arguments, "--json"), parse_constant=pytest.fail)


def replay_json(*arguments):
    return run_json("replay", "log.csv", *arguments)


def run_failing(*arguments):
    """Return the error of a command, which must be its one line of output."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        assert main(arguments) == 2
    assert (out.getvalue(), err.getvalue().count("\n")) == ("", 1)
    return err.getvalue()
