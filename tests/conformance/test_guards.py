"""The same losses and norms lead every framework's guard to the same decisions."""

import pytest
from numpy.testing import assert_allclose

import scripted_run

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


@pytest.mark.parametrize("run", [scripted_run.in_jax, scripted_run.in_keras])
def test_a_guard_decides_as_pytorchs_does(run):
    expected = scripted_run.in_pytorch()
    found = run()
    assert found.decisions == expected.decisions == scripted_run.DECISIONS
    # PyTorch takes `update_ratio` from float32 weights, and optax from the update itself.
    assert found.metrics == pytest.approx(expected.metrics, rel=1e-5, abs=2**-23)
    assert_allclose(found.weights, expected.weights, rtol=1e-5)
