from pathlib import Path

import pytest

from keras_.launch import keras_on, run_cases


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_keras_with_only_this_framework(backend, tmp_path, subtests):
    run_cases(Path(__file__).with_name("cases.py"), [keras_on(backend)], tmp_path, subtests)
