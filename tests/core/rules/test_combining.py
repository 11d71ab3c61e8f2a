"""What `chain` and `partition` mean. tests/conformance/ checks the same in each adapter."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import clipcore
import one_by_one
from clipcore import StateError, chain, clip_norm, no_op, partition, replay, skip_above
from clipcore._rules._parser import parse_rule
from drivers import NumPy, f32
from one_by_one import NEEDS_ELEMENTS, RESCALING, SKIPPING, nestings
from sweeps import sampled

ONE_NORM_TYPE = [text for text in RESCALING + SKIPPING if "norm_type" not in text]
pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


@settings(max_examples=sampled(150, 60))
@given(spec=nestings(RESCALING + NEEDS_ELEMENTS), seed=st.integers(0, 100))
def test_any_nesting_equals_its_parts_run_one_after_another(spec, seed):
    one_by_one.check(NumPy, spec, seed, rtol=1e-9, dtype=float)


@settings(max_examples=sampled(150, 60))
@given(spec=nestings(ONE_NORM_TYPE), seed=st.integers(0, 100))
def test_any_nesting_replays_as_its_parts_do(spec, seed):
    rng = np.random.default_rng(seed)
    norms = {name: one_by_one.scales(rng) * rng.lognormal(0, 0.3, 12) for name in one_by_one.SHAPES}
    result, parts = replay(one_by_one.build(spec), norms), one_by_one.OneAfterAnother(spec, norms)
    for step in range(12):
        grads = {name: column[step : step + 1] for name, column in norms.items()}
        clipped = parts(grads, grads)
        assert result.skipped[step] == (clipped is None)
        expected = 0 if clipped is None else one_by_one.norm(clipped.values())
        assert_allclose(result.clipped_norm[step], expected, rtol=1e-9)
    assert result.state_dict()["metrics"]["skipped_steps"] == result.skipped.sum()


GLOBAL = [text for text in RESCALING + SKIPPING if one_by_one.needs_only_the_global_norm(text)]


@settings(max_examples=sampled(100, 40))
@given(spec=nestings(GLOBAL, partitions=False), seed=st.integers(0, 100))
def test_a_whole_log_at_once_equals_its_steps_in_turn(spec, seed):
    rng, rule = np.random.default_rng(seed), one_by_one.build(spec)
    norms = np.concatenate([one_by_one.scales(rng) for _ in range(3)]) * rng.lognormal(0, 0.3, 36)
    whole, in_turn = replay(rule, norms), replay(rule, {"w": norms})
    for field in ("limit", "clipped_norm", "clipped", "skipped"):
        assert_allclose(getattr(whole, field), getattr(in_turn, field), rtol=1e-12, err_msg=field)
    assert whole.state_dict() == in_turn.state_dict()


@settings(max_examples=sampled(100, 40))
@given(spec=nestings(RESCALING + NEEDS_ELEMENTS + SKIPPING))
def test_any_nestings_repr_builds_it_again(spec):
    rule = one_by_one.build(spec)
    assert eval(repr(rule), vars(clipcore).copy()) == parse_rule(repr(rule)) == rule


@pytest.mark.parametrize("order", [1, -1], ids=["skip first", "skip last"])
def test_no_order_disables_a_skip_and_the_others_learn_nothing_from_it(order):
    rule = chain(*[skip_above(10), clipcore.autoclip(50, max_norm=5)][::order])
    result = replay(rule, [1, 50, 3, 8])
    assert result.skipped.tolist() == [False, True, False, False]
    assert result.clipped_norm.tolist() == [1, 0, 2, 3]
    assert result.limit.tolist() == [1, 1, 2, 3]
    skipper, clipper = [*result.state_dict()["parts"].values()][::order]
    assert clipper["history"] == {"seen": [3], "norms": [[1, 3, 8]]}
    assert [part["metrics"]["skipped_steps"] for part in (skipper, clipper)] == [1, 0]


def test_the_whole_and_each_part_have_their_metrics():
    clip = NumPy(partition({"vision": chain(clip_norm(3), clipcore.clip_value(2))}, no_op()))
    clip({"vision.w": f32(12), "text.w": f32(5)})
    counts = {"steps": 1, "nonfinite_steps": 0, "skipped_steps": 0}
    expected = {
        "": {"norm": 13, "clipped_norm": math.hypot(2, 5), "clipped_steps": 1},
        "vision/": {"norm": 12, "clipped_norm": 2, "limit": 3, "clipped_steps": 1},
        "vision/0/": {"norm": 12, "clipped_norm": 3, "limit": 3, "clipped_steps": 1},
        "vision/1/": {"norm": 3, "clipped_norm": 2, "clipped_steps": 1},
        "default/": {"norm": 5, "clipped_norm": 5, "clipped_steps": 0},
    }
    flat = {
        prefix + key: value
        for prefix, values in expected.items()
        for key, value in (values | counts).items()
    }
    assert clip.metrics() == pytest.approx(flat)


def test_the_parts_show_where_a_nan_is_and_none_learns_from_that_step():
    clip = NumPy(partition({"a": clipcore.autoclip()}, clipcore.autoclip(), nonfinite="zero"))
    assert clip({"a": f32(3), "b": f32(math.nan)}) == {"a": 0, "b": 0}
    metrics = clip.metrics()
    assert [metrics[f"{prefix}nonfinite_steps"] for prefix in ("", "a/", "default/")] == [1, 0, 1]
    assert (metrics["a/norm"], metrics["a/clipped_norm"]) == (3, 0)
    assert clip.state_dict()["parts"]["a"]["history"]["seen"] == [0]


def test_a_nan_in_an_untouched_tensor_makes_the_step_nonfinite():
    result = replay(partition({"a": clip_norm(1)}), {"a": [3.0], "b": [math.inf]})
    assert result.skipped.tolist() == [True]


def test_the_first_match_counts_and_the_rest_stay_untouched():
    rule = partition({"*.lora_*": clip_norm(1), "vision": clip_norm(2)})
    grads = {"vision.lora_a": f32(8), "vision.w": f32(8), "visionary": f32(8)}
    assert NumPy(rule)(grads) == {"vision.lora_a": 1, "vision.w": 2, "visionary": 8}


def test_a_part_keeps_histories_for_its_own_tensors_alone():
    per_tensor = clipcore.autoclip(0, scope="tensor")
    first, second = (NumPy(partition({"a": per_tensor}, per_tensor)) for _ in "12")
    first({"b": f32(3, 4), "a.x": f32(1), "a.y": f32(2)})
    saved = first.state_dict()
    assert [part["names"] for part in saved["parts"].values()] == [["a.x", "a.y"], ["b"]]
    second.load_state_dict(saved)
    clipped = second({"a.y": f32(8), "b": f32(0, 10), "a.x": f32(8)})
    assert (clipped["a.x"], clipped["a.y"], clipped["b"][1]) == (1, 2, 5)


def test_a_default_that_gets_no_tensor_is_idle():
    clip = NumPy(partition({"a": no_op()}, clipcore.adagc(warmup_clip=0.5)))
    assert clip({"a": f32(3)}) == {"a": 3}
    assert clip.state_dict()["parts"]["default"]["history"] == {"seen": [0], "mean": [0]}


def test_a_combination_can_be_the_warm_up():
    warm_up = chain(clipcore.clip_value(3), partition({"a": clip_norm(1)}))
    clip = NumPy(clipcore.ema_clip(warmup_steps=1, warmup_clip=warm_up, exclude="c"))
    assert clip({"a": f32(8), "b": f32(8), "c": f32(8)}) == {"a": 1, "b": 3, "c": 8}


def test_a_parts_state_is_that_of_the_rule_alone():
    alone, combined = NumPy(clipcore.autoclip(0)), NumPy(chain(no_op(), clipcore.autoclip(0)))
    alone.feed([2])
    saved = combined.state_dict()
    assert (saved["format"], saved["parts"]["1"]["format"]) == (2, 1)
    saved["parts"]["1"] = alone.state_dict()
    combined.load_state_dict(saved)
    assert combined.feed([8]) == [2]


def test_state_of_another_combination_is_refused_and_changes_nothing():
    ema, percentile = clipcore.ema_clip(), clipcore.autoclip()
    clip = NumPy(chain(ema, percentile))
    clip.feed([1])
    good = json.loads(json.dumps(clip.state_dict()))
    for saved, cause in [
        (NumPy(chain(percentile, ema)).state_dict(), "in part '0'.*criterion 'Percentile'"),
        (NumPy(chain(ema)).state_dict(), r"parts \['0'\], but this rule has \['0', '1'\]"),
        (NumPy(partition({"0": ema, "1": percentile})).state_dict(), "rule 'partition'"),
        (NumPy(ema).state_dict(), r"'EMA' \(format 1\).*'chain' \(format 2\)"),
        ({**good, "parts": None}, "has parts None"),
        ({**good, "parts": {**good["parts"], "1": 5}}, "in part '1', not clipcore state"),
    ]:
        with pytest.raises(StateError, match=cause):
            clip.load_state_dict(saved)
    assert clip.state_dict() == good
    with pytest.raises(StateError, match="under 'parts'"):
        NumPy(ema).load_state_dict(good)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("chain()", "at least one rule"),
        ("chain([no_op(), no_op()])", r"chain\(\*rules\)"),
        ("chain(no_op(), 1.0)", "part 1: expected a rule.*clip_norm"),
        ("chain(zclip)", "part 0: expected a rule"),
        ("chain(no_op(nonfinite='zero'))", "part 0 has nonfinite='zero'.*outermost"),
        ("chain(chain(no_op(), nonfinite='raise'), nonfinite='keep')", "nonfinite='raise'"),
        ("chain(no_op(), nonfinite='never')", "nonfinite must be one of"),
        ("partition({})", "a dict from name patterns to rules"),
        ("partition([('a', no_op())])", "a dict from name patterns to rules"),
        ("partition({3: no_op()})", "each key of partition"),
        ("partition({'a': None})", "part 'a': expected a rule"),
        ("partition({'a': no_op()}, EMA())", "default: expected a rule"),
        ("partition({'a': no_op()}, no_op(nonfinite='zero'))", "default has nonfinite"),
        ("partition({'a': no_op(), 'a.b': no_op()})", "'a.b' would get no tensor.*'a' covers it"),
        ("partition({'*': no_op(), '*.b': no_op()})", "narrower pattern first"),
        ("partition({'*': no_op()}, no_op())", "no tensor for the default"),
        ("partition({'default': no_op()}, no_op())", "share its metrics"),
        ("zclip(warmup_clip=chain(no_op(), autoclip()))", "stateless"),
        ("zclip(warmup_clip=skip_above(1))", "skips no step"),
        (
            "Clipper(partition({'a': chain(skip_above(1))}))({'a': [1.0]})",
            "skip_above needs the optimizer",
        ),
    ],
)
def test_an_invalid_combination_is_refused_when_it_is_built(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        eval(call, vars(clipcore).copy())


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (partition({"vison": no_op()}), r"'vison' matches no tensor.*Near names: vision\.w"),
        (partition({"*.w": no_op(), "text": no_op()}), "'text' gets no tensor"),
        (partition({"text": no_op(exclude="vision")}), "matches no tensor in its part"),
    ],
    ids=str,
)
def test_a_pattern_that_gets_nothing_is_refused_before_any_step(rule, cause):
    clip = NumPy(rule)
    with pytest.raises(ValueError, match=cause):
        clip({"vision.w": f32(1), "text.w": f32(1)})
    assert clip.metrics()["steps"] == 0


def test_a_clipper_with_a_history_is_refused_as_a_part():
    clipper = clipcore.Clipper(clip_norm(1))
    assert chain(clipper) == chain(clip_norm(1))
    clipper([[1.0]])
    with pytest.raises(ValueError, match=r"has a history.*pass its \.rule"):
        chain(clipper)
