"""`clip_update` and `step_guard`, in each adapter that has the optimizer."""

import contextlib
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import clipcore
import drivers
import updates
from drivers import bfloat16, f32, only
from updates import ByHand

SHAPES = {"bias": (4,), "kernel": (3, 4), "row": (1, 5), "small": (2, 2), "zero": (2, 3)}
SIZES = {"bias": 0.01, "kernel": 1, "row": 0.01, "small": 1e-3, "zero": 0}
every_adapter = only(updates.ALL)


def random(seed, sizes=1.0):
    rng = np.random.default_rng(seed)
    return {
        name: f32(*rng.normal(size=shape) * (sizes[name] if isinstance(sizes, dict) else sizes))
        for name, shape in SHAPES.items()
    }


def stepped(weights, grads):
    return {n: w if grads[n] is None else w - grads[n] for n, w in weights.items()}


def assert_same(actual, expected):
    for name in expected:
        assert_allclose(actual[name], expected[name], rtol=1e-4, atol=1e-7, err_msg=name)


def warns_unless_compiled(make, text):
    return (
        pytest.warns(UserWarning, match=text) if make.sees_decisions else contextlib.nullcontext()
    )


@every_adapter
@pytest.mark.parametrize("settings", [{}, {"ratio": 0.3, "exclude": ("bias", "small")}], ids=str)
def test_the_fixed_bound_equals_the_formulas(make, settings):
    weights, by_hand = random(0, SIZES), ByHand(**settings)
    run = make(clipcore.clip_update(**settings), weights)
    for step, size in enumerate([1e-5, 1e-3, 0, *[5] * 20, 1e-2, 1e-3, 1e-5], 1):
        grads = random(step, size)
        expected, weights = by_hand(weights, stepped(weights, grads)), run.step(grads)
        assert_same(weights, expected)
        assert run.metrics()["update_ratio"] == pytest.approx(by_hand.update_ratio, rel=1e-2)
    assert 20 <= run.metrics()["bounded_steps"] == by_hand.bounded_steps < step
    assert (run.metrics()["steps"], run.metrics()["clipped_steps"]) == (step, 0)


@every_adapter
def test_the_adaptive_bound_equals_the_formulas_and_resumes(make):
    weights, by_hand = random(0, SIZES), ByHand(exclude=("row",), adaptive=True)
    rule = clipcore.clip_update(adaptive=True, exclude="row")
    run, goal, most_slack = make(rule, weights), random(99, 30), 1
    for step in range(60):
        noise = random(step, 5 if step > 35 else 0.1)
        grads = {n: (weights[n] - goal[n]) * 0.1 + noise[n] for n in SHAPES}
        expected, weights = by_hand(weights, stepped(weights, grads)), run.step(grads)
        assert_same(weights, expected)
        most_slack = max(most_slack, by_hand.slack["zero"])
        if step == 20:
            saved, run = json.dumps(run.state_dict()), make(rule, weights)
            run.load_state_dict(json.loads(saved))
    assert most_slack > max(10, by_hand.slack["zero"])  # It has both grown and shrunk.


@every_adapter
def test_the_adaptive_bound_lets_a_weight_go_far_and_holds_one_that_overshoots(make):
    weights = {"far": f32(0.0), "hot": f32(1.0)}
    run = make(clipcore.clip_update(adaptive=True), weights)
    for _ in range(70):
        grads = {"far": 0.2 * (weights["far"] - 300), "hot": 50 * (weights["hot"] - 1.1)}
        weights = run.step(grads)
    assert (weights["far"][0], weights["hot"][0]) == pytest.approx((300, 1.1), rel=0.03)


@pytest.mark.parametrize("is_adaptive", [False, True])
def test_either_bound_takes_the_others_state(is_adaptive):
    first, second = (
        updates.Torch(clipcore.step_guard(adaptive=flag), random(0, SIZES))
        for flag in (not is_adaptive, is_adaptive)
    )
    for step in range(3):
        first.step(random(step))
    second.load_state_dict(first.state_dict())
    old, new = (run.state_dict()["parts"]["1"] for run in (first, second))
    assert (new["format"], "slack" in new["history"]) == (2 + is_adaptive, is_adaptive)
    assert new["history"]["far_over"] == old["history"]["far_over"] != [0] * 5


def test_after_an_optax_optimizer_the_adaptive_bound_has_no_gradients_and_is_refused():
    import clipcore_jax

    with pytest.raises(ValueError, match=r"adaptive=True.*wrap"):
        clipcore_jax.clip_update(adaptive=True).init(f32(1))


@every_adapter
@pytest.mark.filterwarnings("ignore:the bound holds back")
def test_a_bound_that_keeps_acting_tightens_to_half_and_recovers(make):
    run, last = make(clipcore.clip_update(), {"w": f32(1)}), f32(1)

    def share_moved(grad):
        nonlocal last
        old, last = last, run.step({"w": f32(-grad * last[0])})["w"]
        return last[0] / old[0] - 1

    shares = [share_moved(0.5) for _ in range(200)]
    assert (shares[0], shares[-1]) == pytest.approx((0.02, 0.01), rel=0.02)
    shares = [share_moved(0.03) for _ in range(200)]
    assert (shares[0], shares[-1]) == pytest.approx((0.01, 0.02), rel=0.02)


@every_adapter
def test_a_change_under_the_bound_is_applied_bit_for_bit(make):
    weights, grads = random(0), {**random(1, 1e-3), "kernel": random(2)["kernel"]}
    actual = make(clipcore.step_guard(), weights).step(grads)
    is_plain = {n: actual[n].tobytes() == w.tobytes() for n, w in stepped(weights, grads).items()}
    assert is_plain == {name: name != "kernel" for name in SHAPES}


@every_adapter
def test_an_update_that_overflows_is_not_written_and_is_counted(make):
    weights = {"a": f32(1, -0.0), "b": f32(1, 1)}
    run = make(clipcore.clip_update(0.5), weights, lr=1e30)
    with warns_unless_compiled(make, "NaN or inf of finite gradients"):
        actual = run.step({"a": f32(1e15, 1e-32), "b": f32(1e-31, 0)})
    assert actual["a"].tobytes() == weights["a"].tobytes()
    assert_allclose(actual["b"], [0.9, 1], rtol=1e-6)
    assert [run.metrics()[k] for k in ("nonfinite_steps", "update_ratio")] == [1, np.inf]
    assert json.dumps(run.state_dict(), allow_nan=False)
    assert_allclose(run.step({"a": f32(1e-28, 0), "b": f32(0, 0)})["a"], [0.5, 0], rtol=1e-6)


@every_adapter
@pytest.mark.parametrize("nonfinite", ["auto", "keep"])
def test_a_nan_gradient_counts_as_one_nonfinite_step_and_never_reaches_the_weights(make, nonfinite):
    run = make(clipcore.step_guard(nonfinite=nonfinite), {"w": f32(1, 2)})
    before = run.step({"w": f32(5, 5)})
    history = run.state_dict()["parts"]["1"]["history"]
    with warns_unless_compiled(make, "a gradient holds"):
        assert run.step({"w": f32(np.nan, 5)})["w"].tobytes() == before["w"].tobytes()
    keys = ("steps", "nonfinite_steps", "skipped_steps", "bounded_steps", "update_ratio")
    wanted = [2, 1, 1, 1, 0] if nonfinite == "auto" else [2, 1, 0, 1, np.inf]
    assert [run.metrics()[key] for key in keys] == wanted
    assert run.state_dict()["parts"]["1"]["history"] == history


@every_adapter
def test_step_guard_cuts_a_spike_and_then_bounds_the_update(make):
    weights, by_hand, spikes = random(0, SIZES), ByHand(), clipcore.Clipper(clipcore.spike_guard())
    run = make(clipcore.step_guard(adaptive=False), weights)
    for step, size in enumerate([1e-3, 1e-3, 1, 1e-3]):
        grads = random(step, size)
        expected, weights = by_hand(weights, stepped(weights, spikes(grads))), run.step(grads)
        assert_same(weights, expected)
    actual = run.metrics()
    assert (actual["clipped_steps"], actual["bounded_steps"], actual["1/bounded_steps"]) == (
        1,
        4,
        4,
    )
    assert actual["limit"] == pytest.approx(spikes.metrics()["limit"], rel=1e-5)
    assert actual["update_ratio"] == actual["1/update_ratio"] > 0.02


@every_adapter
def test_parts_bound_their_own_tensors_after_the_optimizer_wherever_they_stand(make):
    parts = {"a": clipcore.clip_update(0.1), "b": clipcore.clip_norm(4)}
    rule = clipcore.chain(clipcore.partition(parts), clipcore.clip_update(0.5, exclude="c"))
    run = make(clipcore.chain(rule, clipcore.clip_value(6)), dict.fromkeys("abc", f32(2)))
    assert_same(run.step(dict.fromkeys("abc", f32(8))), {"a": [1.8], "b": [1], "c": [-4]})
    ratios = [run.metrics()[f"{part}update_ratio"] for part in ("", "0/0/a/", "0/1/")]
    assert ratios == pytest.approx([3, 3, 2])
    assert "0/0/b/update_ratio" not in run.metrics()


@every_adapter
@pytest.mark.parametrize("dtype", [bfloat16, np.float16], ids=["bfloat16", "float16"])
def test_16_bit_weights_move_by_the_bound_up_to_rounding(make, dtype):
    weights = {"w": random(0)["kernel"].astype(dtype)}
    grads = {"w": random(1, 1000)["kernel"].astype(dtype)}
    actual = make(clipcore.clip_update(0.25), weights).step(grads)["w"]
    assert actual.dtype == dtype
    expected = ByHand(0.25)(weights, stepped(weights, grads))["w"]
    assert_allclose(actual.astype(float), expected, rtol=1e-2, atol=4e-3)


@every_adapter
@pytest.mark.filterwarnings("ignore:Gradients do not exist")  # Keras warns of a None.
def test_a_tensor_without_a_gradient_is_not_taken_for_one_at_zero(make):
    weights = {"a": f32(1), "late": np.full((2, 2), 0.02, "f")}
    run = make(clipcore.clip_update(0.5), weights)
    run.step({"a": f32(1), "late": None})
    assert_allclose(run.step({"a": f32(1), "late": np.ones((2, 2), "f")})["late"], 0.01, rtol=1e-5)


@every_adapter
def test_step_guard_resumes_with_its_floors_and_its_tightened_ratios(make):
    whole = make(clipcore.step_guard(), random(0, SIZES))
    for step in range(12):
        weights = whole.step(random(step))
    resumed, fresh = (make(clipcore.step_guard(), weights) for _ in "12")
    resumed.load_state_dict(json.loads(json.dumps(whole.state_dict())))
    expected, actual, other = (run.step(random(20)) for run in (whole, resumed, fresh))
    assert all(actual[name].tobytes() == expected[name].tobytes() for name in SHAPES)
    assert resumed.state_dict() == whole.state_dict()
    assert not any(np.allclose(other[name], expected[name], 1e-4, 0) for name in ("zero", "kernel"))


@only([drivers.NumPy, drivers.Torch, drivers.JaxJit, drivers.TensorFlow])
def test_step_guard_without_an_optimizer_is_refused_with_advice(make):
    ways = "adapter|attach|wrap|ClippedOptimizer"
    with pytest.raises(ValueError, match=f"needs the optimizer, to bound its update: .*({ways})"):
        make(clipcore.step_guard())([f32(1)])
