"""The same losses and norms lead every framework's guard to the same decisions."""

import pytest
from numpy.testing import assert_allclose

import scripted_run

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


@pytest.mark.parametrize("run", [scripted_run.in_jax, scripted_run.in_keras])
def test_a_guard_decides_as_pytorchs_does(run):
    expected = scripted_run.in_pytorch()
    found = run(on_event=lambda event: None)  # With it, a guard judges each step at once.
    assert found.decisions == expected.decisions == scripted_run.DECISIONS
    # PyTorch takes `update_ratio` from float32 weights, and optax from the update itself.
    assert found.metrics == pytest.approx(expected.metrics, rel=1e-5, abs=2**-23)
    assert_allclose(found.weights, expected.weights, rtol=1e-5)


@pytest.mark.parametrize("run", [scripted_run.in_jax, scripted_run.in_keras])
@pytest.mark.sweep
def test_a_guard_that_does_not_wait_makes_the_same_rollbacks_at_most_one_step_later(run):
    found, expected = (
        [decision for decision in decisions if decision[1] == "rolled_back"]
        for decisions in (run().decisions, scripted_run.DECISIONS)
    )
    assert [decision[1:] for decision in found] == [decision[1:] for decision in expected]
    assert {late[0] - due[0] for late, due in zip(found, expected, strict=True)} <= {0, 1}
