"""Saving and loading, within an adapter and between them."""

import copy
import itertools
import json
import pickle
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import clipcore
import drivers
from clipcore import StateError
from drivers import NumPy, f32, only

RULES = [
    clipcore.autoclip(40, window=16),
    clipcore.ema_clip(scope="shared"),
    clipcore.zclip(scope="tensor", max_norm=None, warmup_steps=60),
]
HOLD_STATE = [NumPy, drivers.Torch, drivers.TensorFlowGraph]


def stream(steps):
    rng = np.random.default_rng(0)
    return [[f32(*rng.lognormal(size=n)) for n in (3, 2)] for _ in range(steps)]


def run(clip, steps):
    return np.array([np.concatenate(clip(grads)) for grads in steps])


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_fifty_steps_twice_equal_a_hundred(make, rule):
    steps = stream(100)
    straight = make(rule)
    run(straight, steps[:50])
    saved = json.loads(json.dumps(straight.state_dict(), allow_nan=False))
    expected = run(straight, steps[50:])
    resumed = make(rule)
    resumed.load_state_dict(saved)
    assert (run(resumed, steps[50:]) == expected).all()
    assert resumed.state_dict() == straight.state_dict()


def test_loading_into_a_running_clipper_rewinds_it(make):
    clip = make(clipcore.autoclip(50))
    clip.feed([1, 2])
    saved, metrics = clip.state_dict(), clip.metrics()
    untouched = copy.deepcopy(saved)
    clip.feed([50, 60, 70])
    clip.load_state_dict(saved)
    assert clip.metrics() == metrics
    assert clip.feed([8]) == [2]
    assert saved == untouched


def test_loading_keeps_the_settings_of_the_new_rule():
    first = NumPy(clipcore.autoclip(50, window=5, max_norm=100))
    first.feed([9, 8, 1, 2, 3])
    shorter = NumPy(clipcore.autoclip(100, window=2, include_current=False))
    longer = NumPy(clipcore.autoclip(100, window=50, include_current=False, max_norm=8.5))
    for clip, limit in ((shorter, 3), (longer, 8.5)):
        clip.load_state_dict(first.state_dict())
        assert_allclose(clip.feed([20]), limit, rtol=1e-6)


def test_float64_state_beyond_float32_loads_finite(make_each):
    wide = clipcore.Clipper(clipcore.autoclip(0))
    for norm in (1e-300, 1e300):
        wide([np.array([norm])])
    clip = make_each(clipcore.autoclip(50))
    clip.load_state_dict(wide.state_dict())
    assert clip.feed([2]) == [2]
    make_each(clipcore.autoclip(50)).load_state_dict(clip.state_dict())


PER_TENSOR = clipcore.autoclip(0, scope="tensor")


def saved_after(grads):
    clip = NumPy(PER_TENSOR)
    clip(grads)
    return clip.state_dict()


@only([driver for driver in drivers.ONE_EACH if driver.matches_names])
def test_per_tensor_state_matches_by_name_without_wrapper_prefixes(make):
    clip = make(PER_TENSOR)
    clip.load_state_dict(saved_after({"_orig_mod.module.b": f32(2), "_orig_mod.module.a": f32(1)}))
    assert clip({"a": f32(8), "b": f32(8)}) == {"a": 1, "b": 2}


def test_per_tensor_state_without_names_matches_by_position(make_each):
    clip = make_each(PER_TENSOR)
    clip.load_state_dict(saved_after({"b": f32(2), "a": f32(1)}))
    assert clip([f32(8), f32(8)]) == [2, 1]


@pytest.mark.filterwarnings("ignore:Gradients do not exist")  # Keras warns of a None.
def test_a_missing_gradient_keeps_its_tensors_history(make):
    clip = make(PER_TENSOR)
    clip([f32(1), f32(2)])
    assert clip([None, f32(8)]) == [None, 2]
    assert clip([f32(8), None]) == [1, None]


@pytest.mark.parametrize(
    ("saved_grads", "cause"),
    [([f32(1)], "1 tensors, not 2"), ([f32(1), f32(1, 1)], r"shape \(2,\) in it, not \(1,\)")],
)
def test_state_of_other_tensors_is_refused(make_each, saved_grads, cause):
    running = make_each(PER_TENSOR)
    running([f32(1), f32(2)])
    before = running.state_dict()
    with pytest.raises(StateError, match=cause):
        running.load_state_dict(saved_after(saved_grads))
    assert running.state_dict() == before

    new = make_each(PER_TENSOR)
    new.load_state_dict(saved_after(saved_grads))
    with pytest.raises(StateError, match=cause):
        new([f32(1), f32(2)])


@only([NumPy, drivers.JaxJit])
def test_another_number_of_tensors_is_refused_if_nothing_identifies_them(make):
    clip = make(PER_TENSOR)
    clip([f32(1), f32(2)])
    with pytest.raises(StateError, match="2 tensors, not 1"):
        clip([f32(1)])
    assert clip([f32(8), f32(8)]) == [1, 2]


@only([NumPy, drivers.Torch, drivers.TorchCompiled, drivers.TensorFlow])
def test_tensors_may_come_and_go_and_come_back(make):
    rule = clipcore.autoclip(0, scope="tensor", exclude="gone")
    clip = make(clipcore.chain(clipcore.no_op(), rule))
    clip({"a": f32(1), "b": f32(2), "gone": f32(1)})
    assert clip({"new": f32(4), "b": f32(8)}) == {"new": 4, "b": 2}
    assert clip.state_dict()["parts"]["1"]["history"]["seen"] == [1, 2]
    assert clip({"a": f32(8), "b": f32(8), "new": f32(8)}) == {"a": 1, "b": 2, "new": 4}


def test_a_tensor_that_is_pruned_to_another_shape_starts_fresh():
    clip = NumPy(PER_TENSOR)
    clip({"a": f32(1), "b": f32(0, 2)})
    assert clip({"a": f32(8), "b": f32(8)}) == {"a": 1, "b": 8}
    with pytest.raises(StateError, match=r"lacks \['x'\] and has \['a', 'b'\]"):
        clip({"x": f32(8)})


@only([driver for driver in drivers.ONE_EACH if driver.matches_names])
def test_a_checkpoint_from_before_a_layer_was_thawed_loads_with_a_warning(make):
    clip = make(PER_TENSOR)
    clip.load_state_dict(saved_after({"head": f32(2)}))
    with pytest.warns(UserWarning, match="1 are among the 2 here"):
        assert clip({"body": f32(8), "head": f32(8)}) == {"body": 8, "head": 2}


@only([NumPy, drivers.Torch, drivers.TorchAccelerator, drivers.TensorFlow, drivers.Keras])
def test_an_interrupt_at_any_line_leaves_a_whole_state(make):
    """A signal's handler may save at once, or raise and leave that to the program."""
    clip, states = make(clipcore.autoclip(50, window=3)), []
    clip.feed([1])
    before = clip.state_dict()

    def interrupted_at(wanted):
        lines = itertools.count()

        def trace(frame, event, _):
            if event == "line" and next(lines) == wanted:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_name in ("write", "overwrite") else None

        clip.load_state_dict(before)
        outer = sys.gettrace()
        sys.settrace(trace)
        try:
            clip.feed([2])
        except KeyboardInterrupt:
            states.append(clip.state_dict())
        finally:
            sys.settrace(outer)

    for line in range(12):
        interrupted_at(line)
    clip.load_state_dict(before)
    clip.feed([2])
    assert all(state in (before, clip.state_dict()) for state in states)
    assert bool(states) == (make.sees_decisions and make is not NumPy)  # The others write at once.


DAMAGE = [
    ({"format": 5}, "newer"),
    ({"format": 2}, "format 2"),
    ({"format": "1"}, "format"),
    ({"criterion": "EMA"}, "criterion 'EMA'.*'Percentile'"),
    ({"scope": "shared"}, "scope 'shared'.*'global'"),
    ({"norm_type": "inf"}, "norm_type 'inf'"),
    ({"extra": 1}, "unknown keys"),
    ({"history": None}, "history must be a dict"),
    ({"history": {"seen": [2]}}, "lacks.*norms"),
    ({"history": {"seen": [2], "norms": [[1, float("nan")]]}}, "finite"),
    ({"history": {"seen": [2], "norms": [[1, "2"]]}}, "finite"),
    ({"history": {"seen": [2], "norms": [[1, 10**400]]}}, "finite"),
    ({"history": {"seen": [2], "norms": [[1, [2]]]}}, "finite"),
    ({"history": {"seen": [2], "norms": [[1, -2]]}}, "above 0"),
    ({"history": {"seen": [2], "norms": [1, 2]}}, "list"),
    ({"history": {"seen": [1], "norms": [[1, 2]]}}, "does not fit"),
    ({"history": {"seen": [2.5], "norms": [[1, 2]]}}, "integers"),
    ({"history": {"seen": [2**40], "norms": [[1, 2]]}}, "integers"),
    ({"history": {"seen": [2, 2], "norms": [[1, 2]]}}, "shape"),
    ({"metrics": {}}, "metrics lacks"),
]


def test_damaged_or_foreign_state_is_refused_and_changes_nothing(make_each):
    clip = make_each(clipcore.autoclip(50))
    clip.feed([1, 2])
    good = clip.state_dict()
    negative = {"metrics": {**good["metrics"], "clipped_steps": -1}}
    for damage, cause in [*DAMAGE, (negative, "negative")]:
        with pytest.raises(StateError, match=cause):
            clip.load_state_dict({**good, **damage})
    for other in (None, [], {"weight": 1}):
        with pytest.raises(StateError, match="not clipcore state"):
            clip.load_state_dict(other)
    assert clip.state_dict() == good


def test_counters_saturate(make):
    rule, top = clipcore.ema_clip(warmup_steps=1), 2**31 - 1
    seed = NumPy(rule)
    seed.feed([1])
    saved = seed.state_dict()
    saved["metrics"].update(steps=top - 1, clipped_steps=2**24)
    saved["history"]["seen"] = [top - 1]
    clip = make(rule)
    clip.load_state_dict(saved)
    clip.feed([9, 9, 9])
    assert (clip.metrics()["steps"], clip.metrics()["clipped_steps"]) == (top, 2**24 + 3)
    assert clip.state_dict()["history"]["seen"] == [top]


@only([*HOLD_STATE, drivers.TorchCompiled, drivers.TensorFlowXla])
def test_reset_forgets_the_history_and_the_counts(make):
    clip = make(PER_TENSOR)
    clip.feed([1])
    clip.clipper.reset()
    assert clip.metrics()["steps"] == 0
    assert clip.feed([4, 8]) == [4, 4]


@only([NumPy, drivers.Torch, drivers.TorchCompiled, drivers.TensorFlow])
def test_after_a_reset_other_tensors_are_accepted(make):
    clip = make(PER_TENSOR)
    clip.feed([1])
    clip.clipper.reset()
    assert clip([f32(5), f32(6)]) == [5, 6]


@only(HOLD_STATE)
def test_a_clipper_pickles_copies_and_shows_its_rule(make):
    clip = make(PER_TENSOR)
    assert pickle.loads(pickle.dumps(clip.clipper)).metrics()["steps"] == 0
    clip.feed([1])
    for clone in (pickle.loads(pickle.dumps(clip.clipper)), copy.deepcopy(clip.clipper)):
        other = make(PER_TENSOR)
        other.clipper = clone
        assert other.feed([8]) == [1]
    assert clip.metrics()["steps"] == 1
    assert "Percentile(percentile=0.0, window=10000" in repr(clip.clipper)


def test_a_window_too_large_for_the_number_of_tensors_is_refused():
    clip = NumPy(clipcore.autoclip(window=1_000_000, scope="tensor"))
    with pytest.raises(ValueError, match=r"at most 100,000,000.*101 tensors"):
        clip([f32(1) for _ in range(101)])


FORMAT_1 = json.loads((Path(__file__).parents[1] / "data/format_1/state.json").read_text())


@pytest.mark.parametrize("case", FORMAT_1, ids=lambda case: case["rule"])
def test_format_1_still_loads(make_each, case):
    """Each state has seen norms of 1 and 3 in "w". `after` is what a norm of 27 then becomes."""
    clip = make_each(eval(case["rule"], vars(clipcore).copy()))
    clip.load_state_dict(case["state"])
    assert_allclose(clip({"w": f32(27)})["w"], case["after"], rtol=1e-5)
    assert clip.metrics()["steps"] == 3


HAVE_A_RULE = [d for d in [*drivers.ALL, drivers.TorchAttached] if not issubclass(d, drivers.Jax)]


def set_rule(clip, rule):
    """Set the rule, and trace again if a graph holds the old one, as the warning advises."""
    is_traced = isinstance(clip, drivers.TensorFlowGraph) or hasattr(clip, "traced")
    with pytest.warns(UserWarning, match="keeps the old rule") if is_traced else nullcontext():
        clip.clipper.rule = rule
    if is_traced:
        clip.trace_anew()


@only(HAVE_A_RULE)
def test_setting_the_rule_changes_the_settings_and_keeps_the_history(make):
    clip = make(clipcore.chain(clipcore.autoclip(0, window=4), clipcore.clip_norm(9)))
    for norm in (1, 3, 2):
        clip({"a": f32(norm), "b": f32(0)})
    percentile = clipcore.autoclip(100, window=4, include_current=False, exclude="b")
    set_rule(clip, new := clipcore.chain(percentile, clipcore.clip_norm(2.5)))
    assert clip.clipper.rule == new
    clipped = clip({"a": f32(30), "b": f32(4)})
    assert_allclose([clipped["a"], clipped["b"]], [[1.5], [2]], rtol=1e-6)
    assert clip.metrics()["steps"] == 4


@only([driver for driver in HAVE_A_RULE if driver in drivers.ONE_EACH])
def test_a_rule_that_does_not_fit_is_refused_and_changes_nothing(make):
    clip = make(PER_TENSOR)
    clip({"w": f32(2)})
    for rule, error, cause in [
        (clipcore.zclip(scope="tensor"), StateError, "criterion 'Percentile'"),
        (clipcore.autoclip(), StateError, "scope 'tensor'"),
        (clipcore.autoclip(scope="tensor", exclude="v"), ValueError, "matches no tensor"),
        (1.0, TypeError, "expected a rule"),
    ]:
        with pytest.raises(error, match=cause):
            clip.clipper.rule = rule
    assert clip.clipper.rule == PER_TENSOR
    assert clip({"w": f32(8)}) == {"w": 2}


@only([NumPy, drivers.TorchCompiled, drivers.TensorFlowGraph])
def test_setting_a_shorter_window_keeps_the_newest_norms(make):
    clip = make(clipcore.autoclip(100, include_current=False))
    clip.feed([9, 1, 2])
    set_rule(clip, clipcore.autoclip(100, include_current=False, window=2))
    assert clip.feed([8]) == [2]


@only([drivers.Keras])
def test_a_built_keras_optimizer_keeps_its_window(make):
    clip = make(clipcore.autoclip(0))
    clip.clipper.rule = clipcore.autoclip(0, window=5)
    clip.feed([2])
    with pytest.raises(ValueError, match="a window cannot change"):
        clip.clipper.rule = clipcore.autoclip(100, window=6)
    assert clip.feed([8]) == [2]


@only([drivers.TorchAttached, drivers.Keras])
@pytest.mark.filterwarnings("ignore:a gradient holds")
def test_setting_the_rule_changes_what_becomes_of_a_nonfinite_step(make):
    clip = make(clipcore.no_op(nonfinite="zero"))
    assert (clip.feed([np.nan]), clip.skipped) == ([0], False)
    set_rule(clip, clipcore.no_op())
    clip.feed([np.nan])
    assert clip.skipped
