"""Properties that hold for any input."""

import functools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import clipcore
import drivers
from sweeps import sampled

RULES = [
    clipcore.clip_norm(0.5, norm_type=1, scope="shared"),
    clipcore.autoclip(30, window=4, scope="tensor"),
    clipcore.ema_clip(0.7, response="reciprocal", warmup_steps=1, learn_from="clipped"),
    clipcore.zclip(0.7, 1, max_norm=None, warmup_steps=2, learn_from="raw", warmup_clip=3),
]

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


def streams(elements, min_size=1):
    step = st.lists(arrays(np.float32, 3, elements=elements), min_size=2, max_size=2)
    return st.lists(step, min_size=min_size, max_size=10)


@functools.cache
def _build_and_trace(make, rule):
    clip = make(rule)
    clip([np.zeros(3, np.float32), np.zeros(3, np.float32)])
    return clip


def fresh(make, rule):
    """Return a clipper without history that is traced already, which keeps examples quick."""
    clip = _build_and_trace(make, rule)
    clip.load_state_dict(clipcore.Clipper(rule).state_dict())
    return clip


@pytest.mark.parametrize("rule", RULES, ids=str)
@settings(max_examples=sampled(40, 16))
@given(steps=streams(st.floats(width=32, allow_nan=False, allow_infinity=False)))
def test_a_norm_rule_shrinks_a_gradient_to_the_norm_it_reports_and_never_turns_it(
    make_each, rule, steps
):
    clip, p = fresh(make_each, rule), 1 if "norm_type=1" in repr(rule) else 2
    for grads in steps:
        count = clip.metrics()["clipped_steps"]
        clipped, metrics = clip(grads), clip.metrics()
        if metrics["clipped_steps"] == count:
            assert_array_equal(clipped, grads)
        # Beyond this, a float32 factor may be too small to hold.
        if 1e-15 < metrics["clipped_norm"] <= metrics["norm"] < 1e15:
            left = np.linalg.norm(np.concatenate(clipped).astype(float), p)
            assert_allclose(left, metrics["clipped_norm"], rtol=1e-5)
        for before, after in zip(grads, clipped, strict=True):
            before, after = before.astype(float), after.astype(float)
            assert (np.abs(after) <= np.abs(before)).all()
            peak = np.argmax(np.abs(before))
            if abs(after[peak]) > 1e-30:
                factor = after[peak] / before[peak]
                assert factor > 0
                assert_allclose(after, factor * before, rtol=1e-6, atol=2e-38)


@pytest.mark.parametrize("rule", RULES, ids=str)
@settings(max_examples=sampled(40, 16))
@given(steps=streams(st.floats(width=32)))
def test_state_stays_finite_and_loadable(make_each, rule, steps):
    clip = fresh(make_each, rule)
    for grads in steps:
        clip(grads)
    saved = json.loads(json.dumps(clip.state_dict(), allow_nan=False))
    assert saved["metrics"]["nonfinite_steps"] == sum(not np.isfinite(g).all() for g in steps)
    clipcore.Clipper(rule).load_state_dict(saved)


def check_percentile(clip, criterion, norms):
    for index, norm in enumerate(norms):
        clip([np.array([norm, 0, 0], np.float32), np.zeros(3, np.float32)])
        window = norms[: index + criterion.include_current][-criterion.window :]
        expected = np.inf
        if window:
            expected = np.percentile(window, criterion.percentile, method=criterion.interpolation)
        assert_allclose(clip.metrics()["limit"], expected, rtol=1e-5)


NORMS_WITH_TIES = st.lists(st.sampled_from([1, 2, 3]) | st.floats(0.125, 64, width=32), max_size=25)


@settings(max_examples=sampled(200, 80))
@given(
    criterion=st.builds(
        clipcore.Percentile,
        st.integers(0, 100) | st.floats(1, 100),
        window=st.integers(1, 12),
        include_current=st.booleans(),
        interpolation=st.sampled_from(["linear", "nearest"]),
    ),
    norms=NORMS_WITH_TIES,
)
def test_percentile_equals_numpys_for_any_settings(criterion, norms):
    check_percentile(drivers.NumPy(clipcore.clip_norm(criterion)), criterion, norms)


@pytest.mark.parametrize(
    "criterion",
    [
        clipcore.Percentile(100, window=1),
        clipcore.Percentile(37.5, window=5, include_current=False),
        clipcore.Percentile(10, window=16, interpolation="nearest"),
        clipcore.Percentile(50, window=6, interpolation="nearest"),
    ],
    ids=str,
)
@settings(max_examples=sampled(20, 8))
@given(norms=NORMS_WITH_TIES)
def test_percentile_equals_numpys_in_every_adapter(make_each, criterion, norms):
    check_percentile(fresh(make_each, clipcore.clip_norm(criterion)), criterion, norms)


@pytest.mark.parametrize("rule", RULES, ids=str)
@settings(max_examples=sampled(40, 16))
@given(
    source=st.sampled_from(drivers.installed()),
    seed=st.integers(0, 1000),
    split=st.integers(0, 12),
)
def test_saving_at_any_step_into_any_framework_changes_nothing(
    make_each, rule, source, seed, split
):
    steps = [
        list(step) for step in np.random.default_rng(seed).lognormal(size=(13, 2, 3)).astype("f")
    ]
    first = fresh(source, rule)
    for grads in steps[:split]:
        first(grads)
    saved = first.state_dict()
    expected = [first(grads) for grads in steps[split:]]
    second = fresh(make_each, rule)
    second.load_state_dict(saved)
    resumed = [second(grads) for grads in steps[split:]]
    assert_allclose(resumed, expected, rtol=0 if source is make_each else 1e-4)
    assert second.metrics()["steps"] == 13
