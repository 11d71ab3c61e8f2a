from pathlib import Path

import pytest
from torch.utils import backend_registration

from launch import run_cases


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="the oldest supported PyTorch cannot add a device from Python",
)
def test_on_a_simulated_device(tmp_path, subtests):
    run_cases([Path(__file__).with_name("cases.py")], [{}], tmp_path, subtests)
