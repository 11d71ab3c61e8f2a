"""`chain`, `partition`, `adagc` and skipping in every adapter. See also tests/core/rules/."""

import importlib

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import clipcore
import drivers
import one_by_one
from drivers import Sparse, f32, only
from formulas import adagc
from one_by_one import NEEDS_ELEMENTS, RESCALING, SKIPPING, nestings
from sweeps import sampled

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")

PER_TENSOR = "autoclip(60, window=3, scope='tensor', include_current=False)"
BY_NAME = {"a.x": ("chain", ["agc(0.8, unit_axis=0)", PER_TENSOR]), "b": "adagc(warmup_steps=3)"}
DEEP = ("chain", ["clip_norm(6)", ("partition", BY_NAME, None), "spike_guard()"])
# Each example is compiled anew, so there are few, and a failure is not shrunk.
few_examples = settings(max_examples=4, phases=[Phase.generate])


def test_a_nesting_equals_its_parts_run_one_after_another(make):
    one_by_one.check(make, DEEP, seed=0)


@few_examples
@given(spec=nestings(RESCALING + NEEDS_ELEMENTS, depth=2), seed=st.integers(0, 100))
def test_random_nestings_equal_their_parts(make_each, spec, seed):
    one_by_one.check(make_each, spec, seed)


@only(drivers.WITH_OPTIMIZER)
@few_examples
@given(
    spec=nestings(RESCALING + NEEDS_ELEMENTS + SKIPPING * 4, depth=2),
    skipper=st.sampled_from(SKIPPING),
    seed=st.integers(0, 100),
)
def test_random_nestings_that_skip_equal_their_parts(make, spec, skipper, seed):
    one_by_one.check(make, ("chain", [spec, ("partition", {"b": skipper}, None)]), seed)


@only([drivers.TorchAttached])
@settings(max_examples=sampled(100, 40))
@given(spec=nestings(RESCALING + NEEDS_ELEMENTS + SKIPPING * 2), seed=st.integers(0, 100))
def test_many_random_nestings_equal_their_parts_in_eager_pytorch(make, spec, seed):
    one_by_one.check(make, spec, seed)


@only(drivers.WITH_OPTIMIZER)
@pytest.mark.parametrize("order", [1, -1], ids=["skip first", "skip last"])
def test_a_skip_fires_in_either_order(make, order):
    clip = make(clipcore.chain(*[clipcore.skip_above(10), clipcore.clip_norm(2)][::order]))
    steps = []
    for norm in (1, 50, 8):
        steps.append((clip.feed([norm])[0], clip.skipped))
    assert [None if skipped else norm for norm, skipped in steps] == [1, None, 2]
    assert (clip.metrics()["skipped_steps"], clip.metrics()["clipped_steps"]) == (1, 1)


def test_adagc_equals_its_authors_algorithm(make):
    """The third tensor starts with zeros, as in LoRA, and the last after the warm-up."""
    rng = np.random.default_rng(0)
    clip, by_formula = make(clipcore.adagc(0.9, warmup_steps=4)), adagc(0.9, 1.04, 4, 1.0)
    for step, scale in enumerate([3, 0.1, 0, 2, 0.2, 0.1, 0.02, 50, 0.1, 0.3]):
        grads = [scale * rng.normal(size=3).astype("f") for _ in range(4)]
        grads[2:] = grads[2] * (step > 0), grads[3] * (step > 5)
        assert_allclose(clip(grads), by_formula(grads, None), rtol=1e-5)


@only(drivers.SPARSE)
def test_a_combination_clips_a_sparse_gradient(make):
    rule = clipcore.partition({"table": clipcore.clip_value(7)}, clipcore.standardize())
    grads = {"table": Sparse([1, 1], f32([6, 8], [6, 8]), (3, 2)), "w": f32(0, 0)}
    out = make(clipcore.chain(clipcore.clip_norm(10), rule))(grads)
    assert_allclose(out["table"].values, [[0, 0], [6, 7], [0, 0]], rtol=1e-6)


@only([drivers.Torch, drivers.JaxJit, drivers.TensorFlowGraph, drivers.Keras])
def test_an_adapters_own_objects_can_be_parts(make):
    name = {"jax-jit": "jax", "tf-function": "tensorflow"}.get(make.name, make.name)
    adapter = importlib.import_module(f"clipcore_{name}")
    rule = clipcore.partition({"a": adapter.chain(adapter.clip_norm(1))}, adapter.clip_value(2))
    assert make(rule)({"a": f32(8), "b": f32(8)}) == {"a": 1, "b": 2}
