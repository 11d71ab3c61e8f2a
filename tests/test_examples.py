import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("train_*.py")), ids=lambda path: path.stem)
def test_clipping_rescues_the_demo(script, tmp_path):
    command = [sys.executable, script, "--steps", "300", "--plot", tmp_path / "plot.png"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    plain, clipped = map(float, re.findall(r"test accuracy ([\d.]+)%", done.stdout))
    assert clipped > max(90, plain + 5)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
