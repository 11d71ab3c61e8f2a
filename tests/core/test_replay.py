"""`clipcore.replay` against training itself, and against NumPy's own statistics."""

import json
import math
import re
import warnings

import numpy as np
import pytest

import clipcore
from clipcore import _replay, replay


class HalfOfTheLargest(clipcore.Criterion):
    def init(self, xp, groups):
        return {"recent": xp.zeros((groups, 3))}

    def step(self, xp, state, x):
        recent = xp.concat([state["recent"][:, 1:], x[:, None]], axis=1)
        limit = xp.max(recent, axis=1) / 2
        return limit, limit, {"recent": recent}


RULES = [
    clipcore.clip_norm(1.0),
    clipcore.clip_norm(math.inf),
    clipcore.clip_norm(HalfOfTheLargest()),
    clipcore.no_op(),
    clipcore.autoclip(10),
    clipcore.autoclip(90, window=30, include_current=False, interpolation="nearest"),
    clipcore.autoclip(50, window=150, warmup_steps=120, warmup_clip=clipcore.clip_norm(0.9)),
    clipcore.autoclip(50, warmup_steps=120, warmup_clip=clipcore.no_op(), norm_type="inf"),
    clipcore.ema_clip(warmup_clip=1.1, learn_from="inliers"),
    clipcore.ema_clip(response=lambda score, threshold: threshold + 0 * score),
    clipcore.zclip(),
    clipcore.zclip(max_norm=None, estimator="drytorch", response="mean", eps=0),
    clipcore.zclip(max_norm=None, warmup_clip=clipcore.clip_norm(0.5)),
    clipcore.spike_guard(),
    clipcore.clip_norm(1.0, warmup_clip=clipcore.chain(clipcore.clip_norm(0.5))),
]


def spiky(count):
    rng = np.random.default_rng(0)
    return rng.lognormal(0, 0.3, count) * np.where(rng.random(count) < 0.03, 40, 1)


def with_holes():
    norms = spiky(341)
    norms[[0, 1, 50, 112, 113, 114, 226, 340]] = [np.nan, 0, np.inf, 0, np.nan, 0, 0, np.inf]
    return norms


def train(rule, norms):
    clipper, metrics = clipcore.Clipper(rule), []
    with warnings.catch_warnings(action="ignore"):
        for norm in norms:
            clipper([np.array([norm])])
            metrics.append(clipper.metrics())
    return clipper, {key: np.array([step[key] for step in metrics]) for key in metrics[0]}


@pytest.mark.parametrize("norms", [spiky(211), with_holes()], ids=["clean", "holes"])
@pytest.mark.parametrize("rule", RULES, ids=range(len(RULES)))
def test_replay_equals_training(rule, norms):
    clipper, metrics = train(rule, norms)
    result, is_finite = replay(rule, norms), np.isfinite(norms)
    np.testing.assert_allclose(result.limit, metrics.get("limit", math.inf), rtol=1e-12)
    np.testing.assert_allclose(
        result.clipped_norm[is_finite], metrics["clipped_norm"][is_finite], rtol=1e-12
    )
    np.testing.assert_array_equal(result.clipped.cumsum(), metrics["clipped_steps"])
    np.testing.assert_array_equal(result.skipped, ~is_finite)

    saved, expected = result.state_dict(), clipper.state_dict()
    if not is_finite.all():  # NumPy's clipper has no optimizer, so it keeps what training skips.
        expected["metrics"] |= {"skipped_steps": 4, "clipped_norm": 0.0}
    ours, theirs = ({k: float(v) for k, v in s.pop("metrics").items()} for s in (saved, expected))
    assert ours == pytest.approx(theirs, rel=1e-12)
    history = expected.pop("history")
    for key, values in saved.pop("history").items():
        np.testing.assert_allclose(values, history.pop(key), rtol=1e-12)
    assert (saved, history) == (expected, {})


@pytest.mark.parametrize(
    "rule",
    [*RULES, clipcore.chain(clipcore.skip_spikes(3, window=40), clipcore.autoclip(window=300))],
    ids=range(len(RULES) + 1),
)
def test_a_log_of_several_blocks_equals_one_block(rule, monkeypatch):
    norms = np.append(with_holes(), spiky(340))  # A block starts on a hole, the last has one.
    whole = replay(rule, norms)
    monkeypatch.setattr(_replay, "BLOCK", 340)
    blocks = replay(rule, norms)
    for name in ("limit", "clipped_norm", "clipped", "skipped"):
        np.testing.assert_allclose(getattr(blocks, name), getattr(whole, name), rtol=1e-12)
    assert blocks.state_dict() == whole.state_dict()


@pytest.mark.parametrize("policy", ["keep", "zero"])
def test_nonfinite_steps_follow_the_rules_policy(policy):
    rule, norms = clipcore.autoclip(50, nonfinite=policy), [1.0, math.inf, 3.0, math.nan]
    clipper, metrics = train(rule, norms)
    result = replay(rule, norms)
    np.testing.assert_array_equal(result.clipped_norm, metrics["clipped_norm"])
    assert result.state_dict() == clipper.state_dict()


@pytest.mark.parametrize("rule", [clipcore.zclip(max_norm=None), clipcore.spike_guard()])
def test_extreme_norms_equal_training(rule):
    norms = [1e-300] * 30 + [1e300, 1e-300, 1e300, 5.0]
    expected = train(rule, norms)[1]["clipped_norm"]
    np.testing.assert_allclose(replay(rule, norms).clipped_norm, expected, rtol=1e-12)


def test_nonfinite_raise_names_the_position():
    with pytest.raises(FloatingPointError, match="position 1"):
        replay(clipcore.zclip(nonfinite="raise"), [1.0, math.nan])


def test_autoclip_is_numpys_percentile():
    norms = spiky(450)
    expected = [np.percentile(norms[max(i - 59, 0) : i + 1], 75) for i in range(len(norms))]
    np.testing.assert_allclose(replay(clipcore.autoclip(75, window=60), norms).limit, expected)


def test_skip_spikes_reports_skipped_steps():
    norms = spiky(450)
    windows = [norms[max(i - 40, 0) : i] for i in range(10, len(norms))]
    limit = np.array([math.inf] * 10 + [w.mean() + 3 * w.std(ddof=1) for w in windows])
    result = replay(clipcore.skip_spikes(3, window=40, warmup_steps=10), norms)
    np.testing.assert_allclose(result.limit, limit)
    np.testing.assert_array_equal(result.skipped, norms > limit)
    np.testing.assert_array_equal(result.clipped_norm, np.where(norms > limit, 0, norms))
    saved = result.state_dict()
    assert saved["metrics"]["skipped_steps"] == (norms > limit).sum() > 0
    assert saved["metrics"]["clipped_steps"] == 0
    assert saved["history"] == {"seen": [450], "norms": [norms[-40:].tolist()]}


def test_learning_from_the_boundary_catches_a_second_huge_spike():
    norms = np.random.default_rng(0).lognormal(0, 0.1, 400)
    norms[[200, 319]] = 2199, 1000
    limit, window = np.full(400, math.inf), []
    for step, norm in enumerate(norms):
        if step >= 64:
            limit[step] = np.mean(window[-128:]) + 6 * np.std(window[-128:], ddof=1)
        window.append(min(norm, limit[step]))
    result = replay(clipcore.skip_spikes(learn_from="boundary"), norms)
    np.testing.assert_allclose(result.limit, limit)
    assert np.flatnonzero(result.skipped).tolist() == [200, 319]
    assert np.flatnonzero(replay(clipcore.skip_spikes(), norms).skipped).tolist() == [200]


def test_skip_above_takes_its_limit_from_a_criterion_that_sees_skipped_steps_too():
    largest_before = clipcore.Percentile(100, include_current=False)
    result = replay(clipcore.skip_above(largest_before), [2, 1, 5, 0, 4, 6])
    assert result.limit.tolist() == [math.inf, 2, 2, 2, 5, 5]
    assert result.clipped_norm.tolist() == [2, 1, 0, 0, 4, 0]
    assert not result.clipped.any()


def test_norms_by_name_give_per_tensor_state_that_training_loads():
    rule = clipcore.autoclip(0, scope="tensor", exclude="c")
    clipper = clipcore.Clipper(rule)
    clipper.load_state_dict(replay(rule, {"b": [2, 3], "a": [5, 1], "c": [9, 9]}).state_dict())
    clipped = clipper({"a": np.full((2, 2), 4.0), "b": [8.0], "c": [8.0]})
    assert (np.linalg.norm(clipped["a"]), clipped["b"], clipped["c"]) == (1, 2, 8)


@pytest.mark.parametrize(
    ("rule", "norms", "cause"),
    [
        (clipcore.adagc(), {"a": [1, 2], "b": [1]}, "one length"),
        (clipcore.adagc(), {}, "one length"),
        (clipcore.adagc(), {"a": ["1"]}, "norms['a'] must be a list or array of real numbers"),
        (clipcore.agc(), {"a": [1]}, "each unit"),
    ],
)
def test_invalid_norms_by_name_are_refused(rule, norms, cause):
    with pytest.raises((TypeError, ValueError), match=re.escape(cause)):
        replay(rule, norms)


def test_every_adapter_resumes_with_no_warm_up(make_each):
    rule = clipcore.ema_clip(r_thresh=1.5)
    clipper = make_each(rule)
    clipper.load_state_dict(json.loads(json.dumps(replay(rule, [2.0] * 20).state_dict())))
    assert clipper.feed([100.0]) == pytest.approx([3.0])


def test_no_norms_give_a_fresh_state():
    result = replay(clipcore.zclip(), [])
    assert result.limit.shape == result.clipped.shape == (0,)
    assert result.state_dict() == clipcore.Clipper(clipcore.zclip()).state_dict()


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (clipcore.zclip(scope="tensor"), "scope='tensor' needs the norm of each tensor"),
        (clipcore.autoclip(scope="shared"), "scope='shared' needs the norm of each tensor"),
        (clipcore.skip_spikes(exclude="head"), "exclude needs"),
        (
            clipcore.adagc(),
            "adagc needs the norm of each tensor; clipcore.replay also takes a dict",
        ),
        (clipcore.partition({"a": clipcore.no_op()}), "partition needs the norm of each part"),
        (clipcore.chain(clipcore.no_op(), clipcore.clip_value(1)), "clip_value needs each element"),
        (clipcore.chain(clipcore.zclip(), clipcore.zclip(norm_type=1)), "a second norm"),
        (clipcore.agc(), "weight norms of each unit"),
        (clipcore.clip_value(1), "each element"),
        (clipcore.standardize(), "each element"),
        (clipcore.normalize(), "normalize needs the norm of each tensor"),
        (clipcore.zclip(warmup_clip=clipcore.agc()), "in warmup_clip, agc needs"),
        (clipcore.zclip(warmup_clip=clipcore.clip_norm(1, norm_type=1)), "a second norm"),
    ],
)
def test_a_rule_that_needs_more_than_the_global_norm_is_refused(rule, reason):
    with pytest.raises(ValueError, match=re.escape(reason)):
        replay(rule, [1.0])


@pytest.mark.parametrize(
    ("norms", "cause"),
    [
        ([1.0, -2.0], "-2.0 at position 1"),
        ([[1.0, 2.0]], "shape (1, 2)"),
        ([1.0, [2.0]], "flat sequence"),
        ([1.0, None], "real numbers"),
        ("train.log", "got str"),
        ([1j], "complex"),
    ],
)
def test_invalid_norms_are_refused(norms, cause):
    with pytest.raises((TypeError, ValueError), match=re.escape(cause)):
        replay(clipcore.zclip(), norms)
