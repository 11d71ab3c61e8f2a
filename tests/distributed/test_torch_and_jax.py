"""Each script is launched once, and each of its cases is a test."""

import re
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp

import clipcore_torch
from cases import launch, names_in, results_of

RANKS = {
    "torch_ranks.py": 4,
    "trainer_ranks.py": 2,
    "deepspeed_ranks.py": 2,
    "jax_devices.py": None,
}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    runs = {}

    def run(script):
        if script not in runs:
            folder = tmp_path_factory.mktemp("ranks")
            runs[script] = folder, results_of(script, folder, RANKS[script])
        return runs[script]

    return run


@pytest.mark.parametrize(
    ("script", "name"),
    [
        pytest.param(script, name, marks=pytest.mark.xdist_group(script))
        for script in RANKS
        for name in names_in(script)
    ],
)
def test_case(launched, script, name):
    _, check = launched(script)
    check(name)


@pytest.mark.xdist_group("torch_ranks.py")
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_of_four_ranks_loads_in_one_process(launched):
    folder, _ = launched("torch_ranks.py")
    clip = clipcore_torch.autoclip(scope="tensor")
    dcp.load({"clip": clip}, checkpoint_id=folder / "checkpoint")
    assert clip.state_dict()["shapes"][2] == [5, 8]
    assert clip.state_dict()["history"]["seen"] == [3] * 6


def test_the_torchrun_example(tmp_path):
    script = Path(__file__).parents[2] / "examples/torchrun_fsdp.py"
    printed, code = launch(script, tmp_path / "checkpoint", ranks=2)
    assert code == 0, printed
    states = re.findall(r"rank \d: (\{.*?\})", printed)
    assert len(states) == 2
    assert states[0] == states[1]
    assert "'steps': 100," in states[0]
    assert "'clipped_steps': 0," not in states[0]
