"""`clipcore.Clipper`: its calls on NumPy arrays, and `decide`."""

import math
import tracemalloc

import numpy as np
import pytest

import clipcore


def test_inputs_are_neither_changed_nor_shared():
    grads = [np.array([3.0, 4.0]), np.array([0.5])]
    out = clipcore.Clipper(clipcore.clip_norm(1, scope="tensor"))(grads)
    assert grads[0].tolist() == [3, 4]
    assert not np.shares_memory(out[1], grads[1])


def test_clippers_of_one_rule_share_no_history():
    rule = clipcore.autoclip(0)
    clipcore.Clipper(rule)([np.ones(1)])
    assert clipcore.Clipper(rule)([np.full(1, 5.0)])[0] == 5


def test_a_parameter_listed_twice_counts_once():
    grad, weight = np.array([3.0]), np.ones(1)
    clipper = clipcore.Clipper(clipcore.clip_norm(1.5))
    assert clipper([grad, grad], [weight, weight]) == [1.5, 1.5]
    assert clipper.metrics()["norm"] == 3


@pytest.mark.parametrize(
    ("grads", "params", "error", "message"),
    [
        (np.ones(2), None, TypeError, "list or dict"),
        ({"w": np.array([1, 2])}, None, TypeError, "'w' must be a float"),
        ([np.ones(2)], None, ValueError, "pass params"),
        ([np.ones(2)], [], ValueError, "same length"),
        ([np.ones(2)], [np.ones(3)], ValueError, r"shape \(2,\), its weight \(3,\)"),
    ],
)
def test_invalid_gradients_are_named_and_not_counted(grads, params, error, message):
    clipper = clipcore.Clipper(clipcore.agc())
    with pytest.raises(error, match=message):
        clipper(grads, params)
    assert clipper.metrics()["steps"] == 0


def test_a_call_without_gradients_warns():
    with pytest.warns(UserWarning, match="nothing was clipped"):
        assert clipcore.Clipper(clipcore.no_op())([]) == []


def test_nothing_accumulates_from_step_to_step():
    clipper = clipcore.Clipper(clipcore.autoclip(window=10))

    def held_after(steps):
        for step in range(steps):
            clipper([np.array([1.0 + step])])
        in_clipcore = tracemalloc.Filter(True, f"{clipcore.__path__[0]}/*")
        return len(tracemalloc.take_snapshot().filter_traces([in_clipcore]).traces)

    tracemalloc.start()
    try:
        # Python's free lists fill up first.
        assert -held_after(2500) + held_after(500) < 100
    finally:
        tracemalloc.stop()
    assert len(clipper.state_dict()["history"]["norms"][0]) == 10


@pytest.mark.parametrize("norm", [8, np.float16(8), np.array(8.0), np.full((1, 1), 8.0), [8.0]])
def test_decide_takes_one_number_in_any_form(norm):
    decision = clipcore.Clipper(clipcore.clip_norm(2)).decide(norm)
    assert decision == (0.25, False)
    assert [*map(type, decision)] == [float, bool]


@pytest.mark.parametrize("norm", [math.nan, math.inf, -math.inf])
def test_decide_skips_every_nonfinite_norm_as_replay_does(norm):
    clipper = clipcore.Clipper(clipcore.autoclip())
    with pytest.warns(UserWarning, match="the step was skipped"):
        assert [clipper.decide(1), clipper.decide(norm)] == [(1, False), (0, True)]
    assert clipper.state_dict() == clipcore.replay(clipper.rule, [1, norm]).state_dict()


@pytest.mark.parametrize(
    ("norm", "loss", "error", "message"),
    [
        (None, 1, TypeError, "norm is None"),
        ("1.0", 1, TypeError, "norm must be a real number"),
        (True, 1, TypeError, "norm must be a real number"),
        (1, 1j, TypeError, "loss must be a real number"),
        (np.ones(2), 1, ValueError, r"norm must be one number, got shape \(2,\)"),
        (1, [], ValueError, r"loss must be one number, got shape \(0,\)"),
        (1, None, ValueError, "needs the loss"),
        (-1, 1, ValueError, "cannot be negative"),
    ],
)
def test_decide_names_invalid_input_and_does_not_count_it(norm, loss, error, message):
    clipper = clipcore.Clipper(clipcore.skip_spikes(on="both"))
    with pytest.raises(error, match=message):
        clipper.decide(norm, loss)
    assert clipper.metrics()["steps"] == 0
