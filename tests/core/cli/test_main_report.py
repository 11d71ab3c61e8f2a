"""`clipcore report`, and `replay` from a monitor, on states that NumPy's clipper saves."""

import collections
import io
import json
import math
import os
import pickle
import re
import sys
import tracemalloc
import types
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import clipcore
from clipcore._cli import _report_plot
from clipcore._cli._main import main
from clipcore._cli._monitors import read_monitors
from clipcore._logs._pickles import inert_load

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")

NAMES = ["a.weight", "a.bias", "b.weight", "c.weight"]
ALL_NAN = dict.fromkeys(NAMES, math.nan)
CHANGES = {
    4: {"b.weight": 20},
    6: ALL_NAN,
    8: {"a.weight": 90},
    9: {"c.weight": math.inf},
    11: {"b.weight": 40},
}


def state_of(changes=CHANGES, steps=12, names=NAMES, **settings):
    """Every tensor's norm is 1, but for `changes`."""
    clipper = clipcore.Clipper(clipcore.monitor(clipcore.clip_norm(50.0), **settings))
    for step in range(1, steps + 1):
        clipper({name: np.array([changes.get(step, {}).get(name, 1.0)], float) for name in names})
    return clipper.state_dict()


@pytest.fixture(scope="module")
def state():
    return state_of()


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_json(data, name="state.json"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps(data, indent=2))
    return name


def as_checkpoint(data, name="last.ckpt"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(data, 2))
    return name


@pytest.fixture
def text(capsys):
    def run(*arguments):
        assert main(arguments) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def data(text):
    return lambda *arguments: json.loads(text(*arguments, "--json"), parse_constant=pytest.fail)


@pytest.fixture
def error(capsys):
    def run(*arguments):
        assert main(arguments) == 2
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        return err

    return run


def test_events_come_worst_first_and_a_nan_everywhere_blames_no_layer(state, data):
    (found,) = data("report", as_json(state))["monitors"]
    assert [event["step"] for event in found["events"]] == [6, 9, 8, 11, 4]
    assert [event["norm"] for event in found["events"][:2]] == ["nan", "inf"]
    assert found["events"][-1] == {
        "step": 4,
        "action": "none",
        "norm": pytest.approx(403**0.5),
        "usual": pytest.approx(2),
        "limit": 50,
        "size": pytest.approx(403**0.5 / 2),
        "widespread": False,
        "tensors": [{"name": "b.weight", "norm": 20, "usual": 1}],
    }
    ranked = [(layer["name"], layer["events"], layer["worst_step"]) for layer in found["layers"]]
    assert ranked == [("b", 2, 11), ("c", 1, 9), ("a", 1, 8)]


def test_a_rise_of_the_whole_model_blames_no_layer(data):
    names = [f"{i}.weight" for i in range(20)]
    saved = state_of({3: dict.fromkeys(names, 9), 5: {"7.weight": 30}}, 5, names)
    (found,) = data("report", as_json(saved))["monitors"]
    assert [(e["step"], e["widespread"]) for e in found["events"]] == [(3, True), (5, False)]
    assert [layer["name"] for layer in found["layers"]] == ["7"]


def test_a_run_of_bad_steps_does_not_hide_the_spike_before_it(text):
    changes = {3: {"a.bias": 9000}, **dict.fromkeys(range(4, 44), ALL_NAN)}
    shown = text("report", as_json(state_of(changes, 43, keep=30)))
    rows = [line.split() for line in shown.splitlines() if re.match(r" +\d+  ", line)]
    assert [int(row[0]) for row in rows] == [4, 5, 6, 7, 8, 3]
    assert rows[-1] == ["3", "clipped", "9000", "2", "4500x", "a.bias", "(9000x)"]
    assert "41, of which 30 were kept; 40 steps had NaN or inf\n" in shown
    assert "and 24 more, which --json lists" in shown


def test_each_of_several_monitors_is_reported_and_can_be_replayed(state, data, error):
    path = as_json({"clippers": [state, {"x": state_of({}, 3)}], "args": {"rule": "monitor"}})
    found = data("report", path)["monitors"]
    assert [(m["place"], m["steps"]) for m in found] == [("clippers/0", 12), ("clippers/1/x", 3)]
    assert "--column monitor_1 to monitor_2" in str(data("replay", path, "--rule", "1")["notes"])
    assert data("replay", path, "--rule", "1", "--column", "monitor_2")["count"] == 3
    assert "holds 2" in error("replay", path, "--column", "monitor_3")


@pytest.mark.parametrize("save", [as_json, as_checkpoint])
def test_standard_input(state, data, monkeypatch, save):
    content = Path(save(state)).read_bytes()
    for command, key in [("report", "monitors"), ("replay", "rules")]:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert data(command, "-")[key] == data(command, as_json(state))[key]


def test_a_folder_gives_its_last_checkpoint_with_a_monitor(state, data, error):
    for step, saved in [(100, {}), (12, state), (9, state_of({}, 9))]:
        as_checkpoint(saved, f"run/version_0/checkpoints/epoch=0-step={step}.ckpt")
    found = data("report", "run")
    assert found["source"].endswith("step=12.ckpt")
    assert found["notes"] == ["Later checkpoints in the folder hold no monitor: 1."]
    os.utime(as_checkpoint(state, "run/version_0/checkpoints/last.ckpt"), (2**32, 2**32))
    assert data("report", "run")["source"].endswith("last.ckpt")
    as_checkpoint(state, "run/version_1/checkpoints/last.ckpt")
    assert "several folders hold checkpoints" in error("report", "run")


def test_a_checkpoint_saved_without_checksums(state, data):
    with zipfile.ZipFile("last.ckpt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(state, 2))
        archive.getinfo("archive/data.pkl").CRC = 0
    assert data("report", "last.ckpt")["monitors"][0]["steps"] == 12


class CreatesAFile:
    def __reduce__(self):
        return open, (os.path.abspath("created"), "w")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_no_code_in_a_pickle_is_run(state, data, protocol):
    loop = [CreatesAFile(), {1, 2}, frozenset("a"), b"bytes", np.arange(3), collections.deque([1])]
    loop.append(loop)
    holder = types.SimpleNamespace(clip=collections.OrderedDict(state))
    content = pickle.dumps({(1, 2): loop, CreatesAFile: holder}, protocol)
    Path("plain.pkl").write_bytes(content)
    with zipfile.ZipFile("last.ckpt", "w") as archive:
        archive.writestr("last/data.pkl", content)
    for path in ("plain.pkl", "last.ckpt"):
        assert len(data("report", path)["monitors"][0]["events"]) == 5
    assert not Path("created").exists()
    pickle.loads(pickle.dumps(loop[0], protocol)).close()
    assert Path("created").exists()


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickles_plain_data_is_as_python_reads_it(protocol):
    shared = ["é", -(2**70), 70_000]
    plain = {"a": [None, True, False, 0.1, shared], 3: {"b": shared, "c": {}}, "d": [*range(1200)]}
    assert inert_load(io.BytesIO(pickle.dumps(plain, protocol))) == plain


def test_a_damaged_pickle_is_read_or_refused(state):
    content, random = pickle.dumps({"clip": state}, 2), np.random.default_rng(0)
    statuses = set()
    for _ in range(100):
        damaged = bytearray(content)
        damaged[random.integers(2, len(content))] = random.integers(256)
        Path("state.pkl").write_bytes(damaged)
        statuses.add(main(["report", "state.pkl", "--json"]))
    assert statuses == {0, 2}


@pytest.mark.parametrize("command", ["report", "replay"])
def test_damage_is_one_line_of_error(state, error, command):
    for path in (Path(as_json(state)), Path(as_checkpoint(state))):
        whole = path.read_bytes()
        for end in (60, len(whole) // 2, len(whole) - 1):
            path.write_bytes(whole[:end])
            assert "cut short or damaged" in error(command, str(path))
    path.write_bytes(whole.replace(b"a.bias", b"a.boas"))
    assert "Bad CRC" in error(command, str(path))
    assert "upgrade clipcore" in error(command, as_json({**state, "format": 99}))
    assert "x: damaged state" in error(command, as_json({"x": {**state, "history": {}}}))
    doubled = [1.0]
    for _ in range(40):
        doubled = [doubled, doubled]
    assert "repeats its own parts" in error(command, as_checkpoint({**state, "shapes": doubled}))


def test_without_a_monitor_the_error_says_how_to_get_one(error):
    plain = clipcore.Clipper(clipcore.zclip()).state_dict()
    assert "clipcore.monitor(rule)" in error("report", as_json(plain))
    for command in ("report", "replay"):
        assert "clipcore.monitor(rule)" in error(command, as_checkpoint(plain))
    with zipfile.ZipFile("model.keras", "w") as archive:
        archive.writestr("config.json", "{}")
    assert "must hold one model.weights.h5" in error("report", "model.keras")
    Path("log.csv").write_text("step,grad_norm\n1,2\n")
    assert "neither JSON nor a file from torch.save" in error("report", "log.csv")
    assert "cannot read absent" in error("report", "absent")
    Path("empty").mkdir()
    assert "the folder holds no" in error("report", "empty")


def test_replay_prefers_the_monitor_unless_a_column_is_named(state, data, error):
    logged = [{"step": step, "grad_norm": 2.0} for step in (5, 10)]
    as_json({"log_history": logged, "stateful_callbacks": {"c": state}}, "run/trainer_state.json")
    found = data("replay", "run", "--rule", "30")
    assert (found["count"], found["nonfinite"], found["step_spacing"]) == (12, 2, 1)
    assert found["rules"][0]["clipped_at"]["step"] == [8, 11]
    assert "monitor's norms of every step" in found["notes"][0]
    assert "step 1" not in str(found["notes"])
    assert data("replay", "run", "--rule", "30", "--column", "grad_norm")["count"] == 2
    assert "leave out --column" in error("replay", as_checkpoint(state), "--column", "grad_norm")

    found = data("replay", as_json(state_of(window=5)), "--rule", "30")
    assert (found["first_step"], found["last_step"]) == (8, 12)
    assert "does not reach back to step 1" in found["notes"][1]
    assert "no step yet" in error("replay", as_json(state_of(steps=0)))


def test_replay_reads_a_folders_log_if_its_checkpoint_has_no_monitor(state, data, error):
    as_checkpoint({}, "run/checkpoints/last.ckpt")
    Path("run/metrics.csv").write_text("step,grad_norm\n1,2\n2,3\n")
    assert data("replay", "run", "--rule", "1")["count"] == 2
    as_checkpoint(state, "run/checkpoints/last.ckpt")
    assert data("replay", "run", "--rule", "1")["count"] == 12
    for target in ("run/metrics.csv", "run/checkpoints/last.ckpt"):
        assert "the log itself" in error("replay", "run", "--rule", "1", "--save-state", target)


def test_json_lines_are_not_held_to_find_that_they_are_no_document(data):
    line = json.dumps({"grad_norm": 1.0, "note": "x" * 4000})
    Path("log.jsonl").write_text(f"{line}\n" * 4000)
    tracemalloc.start()
    try:
        assert data("replay", "log.jsonl", "--rule", "1")["count"] == 4000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < os.path.getsize("log.jsonl") / 2


class Outer:
    class Holder:
        """Protocol 2, which `torch.save` uses, finds a nested class by calling `getattr`."""


def test_a_monitor_is_found_in_an_object_whose_class_comes_from_a_call(state, data):
    holder = Outer.Holder()
    holder.clip = state
    content = pickle.dumps(holder, 2)
    assert b"getattr" in content
    Path("nested.pkl").write_bytes(content)
    assert len(data("report", "nested.pkl")["monitors"][0]["events"]) == 5


def test_the_picture_marks_the_events_and_sets_nonfinite_cells_apart():
    figure = _report_plot.draw(read_monitors(as_json(state_of(window=8))))
    earlier, window, heat, _ = figure.axes
    norms, spikes, limit, bad = window.lines
    assert list(norms.get_xdata()) == [*range(5, 13)]
    assert (list(spikes.get_xdata()), list(bad.get_xdata())) == ([8, 11], [6, 9])
    assert list(earlier.lines[1].get_xdata()) == [4]
    assert set(limit.get_ydata()) == {50}
    assert [label.get_text() for label in heat.get_yticklabels()] == NAMES
    assert [label.get_text() for label in heat.get_xticklabels()] == ["4", "6", "8", "9", "11"]
    (mesh,) = heat.collections
    cells = mesh.get_array()
    assert (cells[2, 0], cells[0, 2], cells[0, 0]) == (20, 90, 1)
    is_apart = (mesh.to_rgba(cells) == mesh.cmap.get_over()).all(axis=-1)
    assert np.argwhere(is_apart).tolist() == [[0, 1], [1, 1], [2, 1], [3, 1], [3, 3]]


def test_the_picture_of_a_thousand_tensors_has_few_rows_and_every_spike():
    names = [f"layers.{i}.weight" for i in range(1000)]
    changes = {step: {names[step * 59]: math.inf if step < 16 else 400} for step in range(2, 17)}
    heat = _report_plot.draw(read_monitors(as_json(state_of(changes, 16, names)))).axes[1]
    labels = [label.get_text() for label in heat.get_yticklabels()]
    cells = heat.collections[0].get_array()
    assert len(labels) == len(cells) <= 40
    assert labels[cells[:, 0].argmax()] == "layers.118.weight"
    assert labels[cells[:, -1].argmax()] == "layers.937.weight +62"
    assert (cells > 100).sum(axis=0).tolist() == [1] * 15


def test_names_stay_text_with_one_event_or_none(text):
    import matplotlib

    name = "$\\nothing{$\x1b[8m"
    saved = {name: state_of({3: {name: 50}}, 3, [name]), "new": state_of(steps=0)}
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        shown = text("report", as_json(saved), "--plot", "p.svg")
    assert "$\\nothing{$\\x1b[8m (50x)" in shown
    assert shown.replace("\n", "").isprintable()
    assert "$\\nothing{$\\x1b[8m" in ElementTree.parse("p.svg").getroot().itertext()


def test_the_picture_never_replaces_the_input(state, error):
    assert "itself" in error("report", as_json(state, "state.svg"), "--plot", "state.svg")
    assert json.loads(Path("state.svg").read_text()) == state


def test_a_nan_from_the_backward_pass_names_the_last_layer_that_it_reached(capsys):
    clipper = clipcore.Clipper(clipcore.monitor(clipcore.no_op()))
    with pytest.warns(UserWarning, match="a gradient holds"):
        clipper({f"layer{n}": [np.nan if n < 4 else 1.0] for n in range(8)})
    assert main(["report", as_json(clipper.state_dict())]) == 0
    assert "layer0 to layer3, 4 in all" in capsys.readouterr().out


def test_it_says_how_often_the_bound_acted(state, data, capsys):
    assert data("report", as_json(state))["monitors"][0]["bounded_steps"] is None
    path = as_json({**state, "metrics": {**state["metrics"], "bounded_steps": 9}})
    assert main(["report", path]) == 0
    assert "Bounded  9 of the steps had an update that was over" in capsys.readouterr().out
