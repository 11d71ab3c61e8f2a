"""Each rule's settings, against values worked out by hand."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import clipcore
from drivers import NumPy, f32


def test_percentile_window_forgets(make):
    clip = make(clipcore.autoclip(50, window=3))
    assert_allclose(clip.feed([1, 2, 3, 4, 5]), [1, 1.5, 2, 3, 4], rtol=1e-6)
    assert clip.metrics() == {
        "norm": 5,
        "clipped_norm": 4,
        "limit": 4,
        "steps": 5,
        "clipped_steps": 4,
        "nonfinite_steps": 0,
        "skipped_steps": 0,
    }


def test_limit_is_inf_in_warm_up_and_under_the_caps(make_each):
    def limits(**caps):
        clip = make_each(clipcore.ema_clip(0.5, 2, warmup_steps=1, **caps))
        return [clip.feed([4]) and clip.metrics()["limit"] for _ in range(2)]

    assert limits() == [math.inf, 8]
    assert limits(max_norm=5) == [5, 5]
    assert limits(warmup_clip=1) == [1, 8]


def test_limit_is_reported_only_where_there_is_one(make_each):
    for rule in (clipcore.autoclip(scope="tensor"), clipcore.agc()):
        clip = make_each(rule)
        clip.feed([1])
        assert "limit" not in clip.metrics()


@pytest.mark.parametrize(
    ("learn_from", "mean"), [("raw", 9), ("clipped", 1.5), ("boundary", 3), ("inliers", 2)]
)
def test_learn_from_sets_what_a_spike_adds_to_the_mean(make_each, learn_from, mean):
    # The mean is 2 and the limit 4. A norm of 16 scores 8, and is clipped to 2 * 2² / 8 = 1.
    rule = clipcore.ema_clip(0.5, 2, warmup_steps=2, response="reciprocal", learn_from=learn_from)
    clip = make_each(rule)
    assert clip.feed([1, 3, 16]) == [1, 3, 1]
    clip.feed([1])
    assert clip.metrics()["limit"] == 2 * mean


def halfway(score, threshold):
    return (score + threshold) / 2


@pytest.mark.parametrize(
    ("response", "target"), [("mean", 2), (clipcore.max_clipping, 4), (halfway, 10)]
)
def test_the_response_sets_the_target_of_a_spike(make, response, target):
    clip = make(clipcore.ema_clip(0.5, 2, warmup_steps=1, response=response))
    assert clip.feed([2, 16]) == [2, target]


def test_constant_warm_up_leaves_no_variance(make):
    clip = make(clipcore.zclip(warmup_steps=5, max_norm=None, estimator="drytorch", eps=0))
    assert_allclose(clip.feed([0.1] * 10 + [0.2]), 0.1, rtol=1e-6)
    assert clip.metrics()["clipped_steps"] == 1


def test_shared_scope_holds_each_tensor_to_the_global_target(make):
    clip = make(clipcore.clip_norm(3.5, scope="shared"))
    assert_allclose(clip([f32(3), f32(4)]), [[3], [3.5]], rtol=1e-6)
    assert_allclose(clip.metrics()["clipped_norm"], math.hypot(3, 3.5), rtol=1e-6)


@pytest.mark.parametrize(
    ("warmup_clip", "first"),
    [
        (2, [1.2, 1.6]),
        (clipcore.clip_value(1), [1, 1]),
        (clipcore.clip_norm(1, norm_type=1), [3 / 7, 4 / 7]),
        (clipcore.agc(1, eps=2.5), [1.5, 2]),
        (clipcore.standardize(), [-(0.5**0.5), 0.5**0.5]),
    ],
    ids=str,
)
def test_warmup_clip_acts_on_tensors_without_a_limit(make, warmup_clip, first):
    clip = make(clipcore.ema_clip(0.5, 2, warmup_steps=1, scope="tensor", warmup_clip=warmup_clip))
    assert_allclose(clip([f32(3, 4), f32(0, 0)]), [first, [0, 0]], rtol=1e-5)
    # The first tensor's criterion saw 5, not what the warm-up left; the second saw nothing.
    assert_allclose(clip([f32(30, 40), f32(3, 4)]), [[6, 8], first], rtol=1e-5)
    assert clip.metrics()["clipped_steps"] == 2


def test_max_norm_caps_what_a_warm_up_rule_leaves(make):
    rule = clipcore.zclip(max_norm=0.5, warmup_clip=clipcore.normalize(exclude="b"))
    out = make(rule)({"a": f32(0.01), "b": f32(0.75)})
    assert_allclose([out["a"], out["b"]], [[0.4], [0.3]], rtol=1e-5)


@pytest.mark.parametrize(("grad", "expected"), [(0.001, 0.001), (1, 0.01)])
def test_agc_clips_a_single_weight(make, grad, expected):
    assert_allclose(make(clipcore.agc(0.01))([f32(grad)], [f32(1)]), [[expected]], rtol=1e-6)


def test_agc_finds_the_four_units_of_a_3d_convolution(make):
    scales = f32(0.001, 0.1, 1, 10)
    grad, weight = np.ones((2, 2, 2, 3, 4), np.float32) * scales, np.ones((2, 2, 2, 3, 4), "f")
    flip = np.transpose if make.outputs_first else np.asarray
    clip = make(clipcore.agc(0.01))
    (out,) = clip([flip(grad).copy()], [flip(weight).copy()])
    assert_allclose(flip(out), weight * f32(0.001, 0.01, 0.01, 0.01), rtol=1e-5)
    assert_allclose(clip.metrics()["clipped_norm"], np.linalg.norm(out), rtol=1e-5)


def test_agc_takes_unit_axes_by_name(make):
    axes = {"rows": 0, "columns": -1, "each": (0, 1), "*": None}
    names = ["rows", "columns", "each", "whole"]
    out = make(clipcore.agc(1, eps=1, unit_axis=axes))({n: f32([3, 4], [0, 0]) for n in names})
    assert_allclose([out[n][0] for n in names], [[0.6, 0.8], [1, 1], [1, 1], [0.6, 0.8]], rtol=1e-6)


def test_agc_names_a_tensor_that_lacks_the_axis():
    with pytest.raises(ValueError, match=r"unit_axis=2.*'w'.*\(2, 2\)"):
        NumPy(clipcore.agc(unit_axis=2))({"w": f32([1, 2], [3, 4])})


def test_standardize_gives_zeros_for_a_constant_gradient(make):
    assert not make(clipcore.standardize())([np.full(7, 0.1, np.float32)])[0].any()


def test_exclude_leaves_tensors_out_of_norm_and_scaling(make):
    clip = make(clipcore.clip_norm(1, exclude=["fc", "*.bias"]))
    out = clip({"fc.weight": f32(100), "fc2.weight": f32(3, 4), "fc2.bias": f32(7)})
    assert (out["fc.weight"], out["fc2.bias"]) == (100, 7)
    assert_allclose(out["fc2.weight"], [0.6, 0.8], rtol=1e-6)
    assert clip.metrics()["norm"] == 5


@pytest.mark.parametrize(
    "rule", [clipcore.no_op(exclude="haed"), clipcore.agc(unit_axis={"haed": 0})], ids=str
)
def test_a_pattern_that_matches_nothing_lists_near_names(make_each, rule):
    with pytest.raises(ValueError, match=r"'haed' matches no tensor.*Near names: head\.w"):
        make_each(rule)({"body.kernel": f32(1), "head.w": f32(1)})


def test_excluding_everything_warns(make_each):
    with pytest.warns(UserWarning, match="nothing is clipped"):
        assert make_each(clipcore.clip_norm(1, exclude="*"))({"w": f32(5)})["w"] == 5


def test_clip_rms_counts_every_element_of_each_tensor(make):
    clip = make(clipcore.clip_rms(2.5, exclude="c"))
    clipped = clip({"a": f32(1, 7), "b": f32(2, 2, 2, 2), "c": f32(9)})
    assert_allclose(clipped["a"], [0.5, 3.5], rtol=1e-6)
    assert (clipped["b"].tolist(), clipped["c"].tolist()) == ([2] * 4, [9])
    assert_allclose(clip.metrics()["clipped_norm"], math.sqrt(12.5 + 16), rtol=1e-6)
