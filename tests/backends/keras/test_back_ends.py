"""Launches the cases in this folder, in one process for each of Keras's back ends."""

from pathlib import Path

import pytest

import drivers
from launch import TESTS, keras_on, run_cases
from sweeps import sampled

BACKENDS = ["tensorflow", "jax", "torch"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_keras_with_only_this_framework(backend, tmp_path, subtests):
    """In CI the back ends share the cases out, and each also takes those that are for it alone."""
    arguments = sorted(Path(__file__).parent.glob("*_cases.py"))
    if backend != drivers.Keras.backend:  # That one has run in this process.
        every = [TESTS / "conformance"]
        some = [every[0] / f"test_{name}.py" for name in ("nonfinite_steps", "monitor", "updates")]
        arguments += [*sampled(every, some), "--drivers=keras"]
    arguments += sampled([], [f"--share={BACKENDS.index(backend)}/{len(BACKENDS)}"])
    run_cases(arguments, [keras_on(backend)], tmp_path, subtests)
