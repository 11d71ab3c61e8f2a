"""Finding, opening and decoding a log."""

import os
import sys

import pytest

from clipcore._logs import LogError, _files, read_log
from sample_logs import NORMS, STATE, WITH_STEPS, read


@pytest.mark.parametrize("count", [4, 5, 6, 7, 4000])
def test_nuls_left_by_a_crash_do_not_change_the_encoding(count):
    assert read(b"\0" * count + WITH_STEPS["csv"].encode()).norms.tolist() == NORMS


def test_a_file_or_pipe_over_the_size_limit_is_refused(tmp_path, monkeypatch):
    with (tmp_path / "log").open("wb") as sparse:
        sparse.truncate(1_000_000_001)
    with pytest.raises(LogError, match="limit of 1 GB"):
        read_log(str(tmp_path / "log"))
    monkeypatch.setattr(_files, "MAX_BYTES", 10)
    with (tmp_path / "log").open() as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        with pytest.raises(LogError, match="standard input: the log is over the limit"):
            read_log("-")


def test_a_log_with_too_many_lines_is_refused(monkeypatch):
    monkeypatch.setattr(_files, "MAX_LINES", 4)
    assert read(WITH_STEPS["json lines"]).norms.tolist() == NORMS
    assert read(STATE).norms.tolist() == NORMS  # A JSON document is not split into lines.
    with pytest.raises(LogError, match="over the limit of 4 lines"):
        read(WITH_STEPS["csv"])


def test_a_pipe_is_read_like_a_file():
    output, input_ = os.pipe()
    os.write(input_, STATE.encode())
    os.close(input_)
    assert read_log(f"/dev/fd/{output}").norms.tolist() == NORMS
    os.close(output)


def test_a_folder_gives_the_trainer_state_of_its_last_checkpoint(tmp_path):
    with pytest.raises(LogError, match="holds no trainer_state"):
        read_log(str(tmp_path))
    for name, text in {"checkpoint-9": "{}", "checkpoint-40": STATE}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "trainer_state.json").write_text(text)
    assert read_log(str(tmp_path)).norms.tolist() == NORMS
    assert read_log(str(tmp_path / "checkpoint-40")).norms.tolist() == NORMS
