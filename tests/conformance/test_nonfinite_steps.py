"""No rule learns from a step with zeros, missing gradients, NaN or inf."""

import json
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clipcore
import drivers
from drivers import all_but, f32, only

ADAPTIVE = [
    clipcore.autoclip(90, include_current=False),
    clipcore.ema_clip(warmup_steps=5),
    clipcore.zclip(warmup_steps=5, max_norm=None),
]
CALM = [1.0, 1.1, 0.9, 1.05, 0.95, 1.0]
ignore_nonfinite_warning = pytest.mark.filterwarnings("ignore:a gradient holds")


@all_but(drivers.Keras)  # Like a stock optimizer, Keras refuses a step without any gradient.
def test_zero_and_missing_gradients_enter_no_history(make):
    clip = make(clipcore.autoclip(50))
    assert not clip([f32(0, 0), f32(0)])[0].any()
    assert clip([None, None]) == [None, None]
    assert (clip.metrics()["norm"], clip.metrics()["steps"]) == (0, 2)
    assert clip.state_dict()["history"] == {"seen": [0], "norms": [[]]}


@pytest.mark.parametrize("rule", ADAPTIVE, ids=str)
def test_a_start_with_zero_gradients_changes_no_later_step(make_each, rule):
    after_zeros = make_each(rule).feed([0] * 30 + CALM)[30:]
    assert min(after_zeros) > 0.8
    assert_allclose(after_zeros, drivers.NumPy(rule).feed(CALM), rtol=1e-5)


@ignore_nonfinite_warning
@pytest.mark.parametrize("rule", ADAPTIVE, ids=str)
def test_a_spike_after_nonfinite_steps_is_clipped(make, rule):
    clip = make(rule)
    clip.feed(CALM)
    history, limit = clip.state_dict()["history"], clip.metrics()["limit"]
    assert_array_equal(clip.feed([math.nan, math.inf]), [math.nan, math.inf])
    assert clip.state_dict()["history"] == history
    assert (clip.metrics()["norm"], clip.metrics()["limit"]) == (math.inf, limit)
    assert clip.feed([100])[0] < 1.3
    assert clip.metrics()["nonfinite_steps"] == 2


@ignore_nonfinite_warning
@pytest.mark.parametrize(
    "build",
    [
        lambda **kw: clipcore.clip_norm(1, norm_type="inf", **kw),
        lambda **kw: clipcore.zclip(scope="tensor", warmup_clip=clipcore.normalize(), **kw),
        lambda **kw: clipcore.clip_value(1, **kw),
        clipcore.agc,
        clipcore.standardize,
    ],
    ids=["clip_norm", "zclip", "clip_value", "agc", "standardize"],
)
def test_keep_leaves_every_gradient_as_it_came(make, build):
    clip = make(build(nonfinite="keep"))
    for value in (math.nan, -math.inf):
        grads = [f32(30, 40), f32(5, value)]
        assert_array_equal(clip(grads), grads)
        assert not math.isfinite(clip.metrics()["clipped_norm"])
    assert (clip.metrics()["nonfinite_steps"], clip.metrics()["clipped_steps"]) == (2, 0)


@ignore_nonfinite_warning
def test_zero_covers_excluded_gradients_and_is_set_off_by_them(make):
    clip = make(clipcore.clip_norm(1, nonfinite="zero", exclude="b"))
    assert clip({"a": f32(3), "b": f32(math.nan)}) == {"a": 0, "b": 0}
    assert math.isnan(clip.metrics()["norm"])
    assert clip.metrics()["clipped_norm"] == 0
    assert clip({"a": f32(2), "b": f32(4)}) == {"a": 1, "b": 4}


CANNOT_RAISE = [drivers.Jax, drivers.JaxJit, drivers.TensorFlowXla]
CANNOT_RAISE += [drivers.Keras] if drivers.Keras.backend == "jax" else []


@all_but(*CANNOT_RAISE)
def test_raise_stops_at_a_nonfinite_step_and_keeps_the_history(make):
    clip = make(clipcore.autoclip(50, nonfinite="raise"))
    clip.feed([1])
    with pytest.raises(Exception, match="a gradient holds NaN or inf"):
        clip.feed([math.nan])
    assert clip.feed([3]) == [2]


@only(CANNOT_RAISE)
def test_raise_is_refused_where_it_would_be_dropped(make):
    with pytest.raises(ValueError, match=r"cannot be honoured.*nonfinite_steps"):
        make(clipcore.no_op(nonfinite="raise")).feed([1])


@only([driver for driver in drivers.ONE_EACH if not driver.has_optimizer])
def test_skip_is_refused_without_an_optimizer(make):
    with pytest.raises(ValueError, match="needs the optimizer"):
        make(clipcore.no_op(nonfinite="skip")).feed([1])


@only([driver for driver in drivers.ALL if driver.sees_decisions])
def test_only_the_first_nonfinite_step_warns(make):
    outcome = "was skipped" if make.has_optimizer else "left as they came"
    with pytest.warns(RuntimeWarning, match=outcome) as caught:
        make(clipcore.clip_norm(1)).feed([1, math.nan, math.inf])
    assert sum("a gradient holds" in str(w.message) for w in caught) == 1


@ignore_nonfinite_warning
@pytest.mark.parametrize("position", [1, 6])
def test_state_stays_finite_after_a_huge_norm(make, position):
    clip = make(clipcore.zclip(warmup_steps=5, learn_from="raw", max_norm=None))
    out = clip.feed([*CALM[:position], 1e25, *CALM])
    assert np.isfinite(out).all()
    json.dumps(clip.state_dict(), allow_nan=False)
    if make is not drivers.TorchAccelerator:
        assert 1e23 < clip.state_dict()["history"]["std"][0] < 1e25
