"""Each file of cases is launched once, and each of its cases is a subtest."""

import os
import re
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp

import clipcore_torch
from launch import free_ports, run_cases, run_python, torch_ranks

HERE = Path(__file__).parent


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_pytorch_on_four_ranks(tmp_path, subtests):
    run_cases([HERE / "torch_ranks.py"], torch_ranks(4), tmp_path, subtests)
    # One of the cases has saved this, and it has to load in one process too.
    clip = clipcore_torch.autoclip(scope="tensor")
    dcp.load({"clip": clip}, checkpoint_id=tmp_path / "checkpoint")
    assert clip.state_dict()["shapes"][2] == [5, 8]
    assert clip.state_dict()["history"]["seen"] == [3] * 6


def test_trainers_and_deepspeed_on_two_ranks(tmp_path, subtests):
    """These share one launch, since importing the trainers takes longer than their cases."""
    cases = [HERE / f"{name}_ranks.py" for name in ("trainer", "guard", "peer", "deepspeed")]
    run_cases(cases, torch_ranks(2), tmp_path, subtests)


@pytest.mark.sweep
def test_the_guards_peers_on_four_ranks(tmp_path, subtests):
    run_cases([HERE / "peer_ranks.py"], torch_ranks(4), tmp_path, subtests)


def test_jax_on_four_devices(tmp_path, subtests):
    flags = f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count=4"
    cases = [HERE / "jax_devices.py", HERE / "jax_guard_cases.py"]
    run_cases(cases, [{"XLA_FLAGS": flags}], tmp_path, subtests)


@pytest.mark.sweep
def test_the_jax_guard_on_two_hosts(tmp_path, subtests):
    flags = f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count=2"
    environment = {"XLA_FLAGS": flags, "COORDINATOR": f"127.0.0.1:{free_ports(1)[0]}"}
    run_cases([HERE / "jax_guard_cases.py"], [environment] * 2, tmp_path, subtests)


def test_the_torchrun_example(tmp_path):
    script = HERE.parents[1] / "examples/torchrun_fsdp.py"
    codes, printed = run_python([script, tmp_path / "checkpoint"], torch_ranks(2), tmp_path)
    assert codes == [0, 0], printed
    first, second = re.findall(r"rank \d: (\{.*?\})", printed)
    assert first == second
    assert "'steps': 100," in first
    assert "'clipped_steps': 0," not in first
