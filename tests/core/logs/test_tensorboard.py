"""TensorBoard's event files, and their folders."""

import re
import sys

import pytest

from clipcore._logs import LogError, read_log
from sample_logs import NORMS, STEPS, read


def write_events(path, steps, norms, *, as_tensor=False):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter
    from tensorboard.util.tensor_util import make_tensor_proto

    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as stream:
        writer = RecordWriter(stream)
        writer.write(Event(wall_time=1, file_version="brain.Event:2").SerializeToString())
        for step, norm in zip(steps, norms, strict=True):
            for tag, x in {"train/loss": 3.5, "train/grad_norm": norm}.items():
                value = {"tensor": make_tensor_proto(x)} if as_tensor else {"simple_value": x}
                event = Event(step=step, summary={"value": [{"tag": tag, **value}]})
                writer.write(event.SerializeToString())
    return path.read_bytes()


def test_a_resumed_runs_event_files_are_joined(tmp_path):
    write_events(tmp_path / "a/events.out.tfevents.1", STEPS[:3], [*NORMS[:2], 99.0])
    write_events(tmp_path / "a/events.out.tfevents.2", STEPS[2:], NORMS[2:], as_tensor=True)
    log = read_log(str(tmp_path))
    assert (log.column, log.norms.tolist(), log.steps.tolist()) == ("train/grad_norm", NORMS, STEPS)
    write_events(tmp_path / "b/events.out.tfevents.1", STEPS, NORMS)
    with pytest.raises(LogError, match="several runs"):
        read_log(str(tmp_path))


def test_fairseqs_train_inner_folder_is_preferred(tmp_path):
    write_events(tmp_path / "train/events.out.tfevents.1", [40], [3.75])
    write_events(tmp_path / "train_inner/events.out.tfevents.1", STEPS, NORMS)
    assert read_log(str(tmp_path)).norms.tolist() == NORMS


def test_a_cut_file_is_read_but_damage_or_a_missing_extra_is_refused(tmp_path, monkeypatch):
    data = write_events(tmp_path / "events", STEPS, NORMS)
    assert read(data[:-3]).norms.tolist() == NORMS[:3]
    with pytest.raises(LogError, match="damaged at byte"):
        read(data[:-5] + b"\x7f" + data[-4:])
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(LogError, match=re.escape("clipcore[tensorboard]")):
        read(data)
