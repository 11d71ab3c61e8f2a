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
@pytest.mark.filterwarnings("ignore:the learning rate looks too high")
def test_the_demo_shows_trouble_and_its_cure(script, tmp_path, monkeypatch, capsys):
    # In this process, which has loaded the frameworks already.
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [script.name, "--plot", "plot.png"])
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    plain, protected = map(float, re.findall(r"test accuracy ([\d.]+)%", printed))
    assert protected > max(90, plain + 5)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    if script.stem != "train_tensorflow":  # It has no guard.
        assert "The learning rate is too high" in printed
        assert "Next time, set it to" in " ".join(printed.split())
    if script.stem == "train_torch":
        readme = (EXAMPLES.parent / "README.md").read_text()
        (shown,) = re.findall(r"^```text\n(.*?)^```", readme, re.M | re.S)
        assert without_numbers(shown) in without_numbers(printed)


def without_numbers(text):
    """They depend on the CPU's rounding."""
    return " ".join(re.sub(r"\d+", "#", text).split())
