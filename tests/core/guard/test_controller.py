"""How the controller combines the policy with the learning-rate limit, and how it ends a run."""

import json

import pytest

from clipcore import Recovery
from clipcore._guard._log import GuardLog
from simulated_run import SimulatedRun


def test_a_resumed_run_whose_learning_rate_was_corrected_gets_its_factor_back():
    run = SimulatedRun(limits_lr=True).train(100, share_far_over=0.9)
    assert run.factor == pytest.approx(0.97**100)
    for lr, factor in [(1.0, 0.97**100), (0.2, 5 * 0.97**100)]:
        log = GuardLog.load(**json.loads(json.dumps(run.log.dump())))
        assert SimulatedRun(log=log, limits_lr=True).train(1, lr=lr).factor == pytest.approx(
            factor, 0.01
        )


def test_the_limit_neither_repeats_nor_ends_the_cut_after_a_rollback():
    run = SimulatedRun(limits_lr=True).train(200).harm(5.0, lr=100.0)
    assert run.factor == pytest.approx(0.003)
    assert run.train(100, lr=100.0, predicted_fall=10.0).factor == pytest.approx(0.003)
    assert run.train(40, lr=100.0, predicted_fall=1e4).factor < 0.0003


def test_a_guard_that_gives_up_says_what_it_tried():
    run = SimulatedRun(Recovery(max_rollbacks=3)).train(100)
    with pytest.raises(FloatingPointError, match=r"each of 3 rollbacks.*0\.027.*back at step 80"):
        run.train(100, has_nonfinite_update=True)
