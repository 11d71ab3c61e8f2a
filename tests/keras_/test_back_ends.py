from pathlib import Path

import pytest

import drivers
from launch import TESTS, keras_on, run_cases
from sweeps import sampled

# Compiling is slow, and optax and clipcore_tensorflow run the same kernels in the rest.
COMPILED = ["bad_steps", "combining", "monitor", "updates"]


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_keras_with_only_this_framework(backend, tmp_path, subtests):
    arguments = [Path(__file__).with_name("cases.py")]
    if backend != drivers.Keras.backend:  # That one has run in this process.
        every = [TESTS / "conformance"]
        some = [every[0] / f"test_{name}.py" for name in COMPILED] if backend != "torch" else every
        arguments += [*sampled(every, some), "--drivers=keras"]
    run_cases(arguments, [keras_on(backend)], tmp_path, subtests)
