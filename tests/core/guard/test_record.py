"""How a run's record and its loss curve are saved and loaded."""

import json
import pickle

import pytest

from clipcore import StateError
from clipcore._guard._record import CurveBins, RunRecord
from simulated_run import SimulatedRun


@pytest.mark.parametrize(
    "change",
    [
        {"rollbacks": -1},
        {"rate_factor": 2},
        {"first_loss": "x"},
        {"events": [{}]},
        {"events": ["{"]},
        {"events": [{"step": 1, "action": ["repaired"]}]},
        {"events": [{"cut": 1, "limit": 0, "ceiling": None, "last_rate": None}]},
        {"more": 1},
    ],
    ids=str,
)
def test_a_damaged_record_is_refused(change):
    with pytest.raises(StateError, match="damaged state"):
        RunRecord.load({**RunRecord().dump(), **change})


def test_the_state_is_plain_data_after_a_rollback_has_set_a_ceiling():
    run = SimulatedRun().train(200).harm(5.0, lr=100.0)
    assert run.factor < 1
    assert b"numpy" not in pickle.dumps(run.log.dump())


def test_a_long_runs_curve_stays_small_and_keeps_its_means():
    curve = CurveBins()
    for step in range(1, 4097):
        stats = {"is_lost": False, "share_far_over": 0.0, "update_ratio": 0.1}
        curve.add(step, float(step), is_bounded=step % 4 == 0, **stats)
    means = CurveBins.load(json.loads(json.dumps(curve.dump()))).means()
    assert means.step.tolist() == [*range(32, 4097, 32)]
    assert means.loss.tolist() == (means.step - 15.5).tolist()
    assert set(means.share_bounded) == {0.25}
