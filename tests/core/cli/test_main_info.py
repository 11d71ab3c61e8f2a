"""`clipcore --version` and `clipcore info`."""

import platform
import re
import subprocess
import sys

import numpy as np
import pytest

import clipcore
from clipcore._cli._main import main


def parse_facts(text):
    return dict(re.split(r"  +", line, maxsplit=1) for line in text.splitlines())


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"clipcore {clipcore.__version__}\n"


def test_info_imports_only_torch_and_survives_a_broken_one(tmp_path):
    for module in ("jax", "tensorflow"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('imported')")
    (tmp_path / "torch.py").write_text("raise OSError('no libtorch')")
    for name in ("jax", "tensorflow_cpu", "torch"):
        (tmp_path / f"{name}-9.8.dist-info").mkdir()
        (tmp_path / f"{name}-9.8.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 9.8\n")
    command = [sys.executable, "-m", "clipcore", "info"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    facts = parse_facts(done.stdout)
    assert facts["clipcore"] == f"{clipcore.__version__} in {clipcore.__path__[0]}"
    assert facts["Python"].startswith(platform.python_version())
    assert (facts["numpy"], facts["jax"], facts["tensorflow-cpu"]) == (np.__version__, "9.8", "9.8")
    assert "tensorflow" not in facts.get("Not found", "")
    assert "no libtorch" in facts["CPU kernel"]
