"""Every adapter warns about steps that are lost, and about tensors that cannot move."""

import math
import warnings

import numpy as np
import pytest

import clipcore
from drivers import WITH_OPTIMIZER, bfloat16, f32, only


def collect_warnings(clip, norms, weights=None):
    """Return the warnings of a run whose metrics are read, which compiled steps need to warn."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step, norm in enumerate(norms, 1):
            clip([f32(norm)], weights)
            if step % 50 == 0:
                clip.state_dict(), clip.metrics()
    messages = {str(w.message) for w in caught if w.category.__name__ == "ClipWarning"}
    return [message for message in messages if not message.startswith("a gradient holds")]


@only(WITH_OPTIMIZER)
@pytest.mark.parametrize(("lost", "cause"), [(math.nan, "held NaN or inf"), (30, "as spikes")])
def test_a_run_that_loses_most_steps_but_never_100_in_a_row_warns(make, lost, cause):
    norms = [1 + step / 999 if step % 4 == 0 else lost + step for step in range(200)]
    (message,) = collect_warnings(make(clipcore.skip_above(10)), norms)
    assert "over half of its steps are lost" in message
    assert cause in message


@only(WITH_OPTIMIZER)
def test_a_burst_of_nonfinite_steps_is_no_stall(make):
    norms = [math.nan if 20 < step < 110 else 1 + step / 999 for step in range(250)]
    assert collect_warnings(make(clipcore.no_op()), norms) == []


def test_a_long_healthy_past_does_not_delay_the_warning_about_lost_steps():
    clip = clipcore.Clipper(clipcore.skip_above(10))
    for step in range(5000):
        clip.decide(1 + step / 9999)
    for step in range(133):  # 99 of these are skipped.
        clip.decide(30 + step if step % 4 else 1)
    clip.decide(30)
    with pytest.warns(UserWarning, match="over half of its steps are lost"):
        clip.decide(30)


@only(WITH_OPTIMIZER)
@pytest.mark.parametrize(("ratio", "warns"), [(0.001, True), (0.02, False)])
def test_a_bound_below_the_rounding_of_16_bit_weights_warns(make, ratio, warns):
    ones = [np.ones(2, bfloat16)]
    with warnings.catch_warnings(record=True, action="always") as caught:
        make(clipcore.clip_update(ratio))(ones, ones)
    assert any("is in bfloat16, where a change" in str(w.message) for w in caught) == warns


def test_a_burst_of_spikes_does_not_make_ordinary_steps_near_zero():
    norms = np.random.default_rng(0).lognormal(0, 0.2, 1000)
    norms[430:560:2] *= 1000
    assert clipcore.replay(clipcore.spike_guard(), norms).clipped[430]
    norms[430:560:2] /= 1e6
    with pytest.warns(UserWarning, match="near_zero_steps=True"):
        clipcore.replay(clipcore.spike_guard(), norms)
