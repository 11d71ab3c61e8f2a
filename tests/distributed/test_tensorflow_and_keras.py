"""Each engine gives the answer of one process on the whole batch."""

import json
import os
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

from launch import free_ports, keras_on, run_cases, torch_ranks

HERE = Path(__file__).parent


@pytest.mark.sweep
def test_mirrored_strategy(tmp_path, subtests):
    environment = {"KERAS_BACKEND": "tensorflow", "NOT_INSTALLED": "jax torch"}
    run_cases([HERE / "tensorflow_strategy_cases.py"], [environment], tmp_path, subtests)


@pytest.mark.sweep  # It repeats the cases of the mirrored strategy.
def test_two_workers(tmp_path, subtests):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in free_ports(2)]}
    environments = [
        {
            "KERAS_BACKEND": "tensorflow",
            "NOT_INSTALLED": "jax torch",
            "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}),
        }
        for i in range(2)
    ]
    run_cases([HERE / "tensorflow_strategy_cases.py"], environments, tmp_path, subtests)


@pytest.mark.parametrize("backend", ["jax", "torch"])
@pytest.mark.sweep
def test_keras_distributions(backend, tmp_path, subtests):
    if backend == "jax":
        flags = os.environ["XLA_FLAGS"]
        settings = [{"XLA_FLAGS": f"{flags} --xla_force_host_platform_device_count=4"}]
    elif Version(version("keras")) < Version("3.16"):
        pytest.skip("the oldest supported Keras has no distribution on PyTorch")
    else:
        settings = torch_ranks(2)
    environments = [{**keras_on(backend), **extra} for extra in settings]
    run_cases([HERE / f"keras_{backend}_cases.py"], environments, tmp_path, subtests)
