"""Finding saved state in checkpoints, without running their code."""

import collections
import io
import os
import pickle
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest

from clipcore._cli._main import main
from clipcore._logs._checkpoints import unpickle_safely
from command_line import monitor_state, run_failing, run_json, save_checkpoint, save_json


def test_a_folder_gives_its_last_checkpoint_with_a_monitor():
    state = monitor_state()
    for step, saved in [(100, {}), (12, state), (9, monitor_state({}, 9))]:
        save_checkpoint(saved, f"run/version_0/checkpoints/epoch=0-step={step}.ckpt")
    result = run_json("report", "run")
    assert result["source"].endswith("step=12.ckpt")
    assert result["notes"] == ["Later checkpoints in the folder hold no monitor: 1."]
    os.utime(save_checkpoint(state, "run/version_0/checkpoints/last.ckpt"), (2**32, 2**32))
    assert run_json("report", "run")["source"].endswith("last.ckpt")
    save_checkpoint(state, "run/version_1/checkpoints/last.ckpt")
    assert "several folders hold checkpoints" in run_failing("report", "run")


def test_a_checkpoint_saved_without_checksums_is_read():
    state = monitor_state()
    with zipfile.ZipFile("last.ckpt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(state, 2))
        archive.getinfo("archive/data.pkl").CRC = 0
    assert run_json("report", "last.ckpt")["monitors"][0]["steps"] == 12


class CreatesAFile:
    def __reduce__(self):
        return open, (os.path.abspath("created"), "w")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_no_code_in_a_pickle_is_run(protocol):
    state = monitor_state()
    loop = [CreatesAFile(), {1, 2}, frozenset("a"), b"bytes", np.arange(3), collections.deque([1])]
    loop.append(loop)
    holder = types.SimpleNamespace(clip=collections.OrderedDict(state))
    content = pickle.dumps({(1, 2): loop, CreatesAFile: holder}, protocol)
    Path("plain.pkl").write_bytes(content)
    with zipfile.ZipFile("last.ckpt", "w") as archive:
        archive.writestr("last/data.pkl", content)
    for path in ("plain.pkl", "last.ckpt"):
        assert len(run_json("report", path)["monitors"][0]["events"]) == 5
    assert not Path("created").exists()
    pickle.loads(pickle.dumps(loop[0], protocol)).close()
    assert Path("created").exists()


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickles_plain_data_is_as_python_reads_it(protocol):
    shared = ["é", -(2**70), 70_000]
    plain = {"a": [None, True, False, 0.1, shared], 3: {"b": shared, "c": {}}, "d": [*range(1200)]}
    assert unpickle_safely(io.BytesIO(pickle.dumps(plain, protocol))) == plain


def test_a_damaged_pickle_is_read_or_refused():
    state = monitor_state()
    content, random = pickle.dumps({"clip": state}, 2), np.random.default_rng(0)
    statuses = set()
    for _ in range(100):
        damaged = bytearray(content)
        damaged[random.integers(2, len(content))] = random.integers(256)
        Path("state.pkl").write_bytes(damaged)
        statuses.add(main(["report", "state.pkl", "--json"]))
    assert statuses == {0, 2}


@pytest.mark.parametrize("command", ["report", "replay"])
def test_damage_is_one_line_of_error(command):
    state = monitor_state()
    for path in (Path(save_json(state)), Path(save_checkpoint(state))):
        whole = path.read_bytes()
        for end in (60, len(whole) // 2, len(whole) - 1):
            path.write_bytes(whole[:end])
            assert "cut short or damaged" in run_failing(command, str(path))
    path.write_bytes(whole.replace(b"a.bias", b"a.boas"))
    assert "Bad CRC" in run_failing(command, str(path))
    assert "upgrade clipcore" in run_failing(command, save_json({**state, "format": 99}))
    assert "x: damaged state" in run_failing(command, save_json({"x": {**state, "history": {}}}))
    doubled = [1.0]
    for _ in range(40):
        doubled = [doubled, doubled]
    assert "repeats its own parts" in run_failing(
        command, save_checkpoint({**state, "shapes": doubled})
    )


class Outer:
    class Holder:
        """Protocol 2, which `torch.save` uses, finds a nested class by calling `getattr`."""


def test_a_monitor_is_found_in_an_object_whose_class_comes_from_a_call():
    state = monitor_state()
    holder = Outer.Holder()
    holder.clip = state
    content = pickle.dumps(holder, 2)
    assert b"getattr" in content
    Path("nested.pkl").write_bytes(content)
    assert len(run_json("report", "nested.pkl")["monitors"][0]["events"]) == 5
