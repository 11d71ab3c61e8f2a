"""The same losses and norms lead every framework's guard to the same decisions."""

import pytest
from numpy.testing import assert_allclose

import scripted_run

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


@pytest.mark.parametrize("run", [scripted_run.in_jax, scripted_run.in_keras])
def test_a_guard_decides_as_pytorchs_does(run):
    expected = scripted_run.in_pytorch()
    actual = run(on_event=lambda event: None)  # This makes a guard decide at once.
    assert actual.decisions == expected.decisions == scripted_run.DECISIONS
    # PyTorch takes `update_ratio` from float32 weights, and optax from the update itself.
    assert actual.metrics == pytest.approx(expected.metrics, rel=1e-5, abs=2**-23)
    assert_allclose(actual.weights, expected.weights, rtol=1e-5)


@pytest.mark.parametrize("run", [scripted_run.in_jax, scripted_run.in_keras])
@pytest.mark.sweep
def test_a_guard_that_does_not_wait_makes_the_same_rollbacks_at_most_one_step_later(run):
    actual, expected = (
        [decision for decision in decisions if decision[1] == "rolled_back"]
        for decisions in (run().decisions, scripted_run.DECISIONS)
    )
    assert [decision[1:] for decision in actual] == [decision[1:] for decision in expected]
    assert {late[0] - due[0] for late, due in zip(actual, expected, strict=True)} <= {0, 1}
