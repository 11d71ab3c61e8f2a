import re
import runpy
import sys
from pathlib import Path

import pytest

from sweeps import sampled

EXAMPLES = Path(__file__).parents[1] / "examples"

SCRIPTS = sampled(
    sorted(EXAMPLES.glob("train_*.py")), [EXAMPLES / "train_jax.py", EXAMPLES / "train_torch.py"]
)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
@pytest.mark.filterwarnings("ignore:the bound holds back")  # One run has far too high a rate.
def test_clipping_rescues_the_demo(script, tmp_path, monkeypatch, capsys):
    # In this process, which has loaded the frameworks already.
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [script.name, "--steps", "300", "--plot", "plot.png"])
    runpy.run_path(str(script), run_name="__main__")
    found = map(float, re.findall(r"test accuracy ([\d.]+)%", capsys.readouterr().out))
    pairs = list(zip(found, found, strict=True))
    assert len(pairs) == (1 if script.stem == "train_tensorflow" else 2)
    assert all(guarded > max(90, plain + 5) for plain, guarded in pairs)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
