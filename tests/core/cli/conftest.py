import pytest

from command_line import LOG_NORMS, write_log


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    """Run each test in a new folder that holds only `log.csv`, and return that file's path."""
    monkeypatch.chdir(tmp_path)
    return write_log(LOG_NORMS)
