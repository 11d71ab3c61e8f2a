"""The rules reproduce the outputs of the original implementations, which each case names."""

import json
from pathlib import Path

import numpy as np
import pytest

import clipcore
import drivers

VECTORS = json.loads((Path(__file__).parents[1] / "data/reference_vectors.json").read_text())


def build(text):
    return eval(text, vars(clipcore).copy())


def arrays(nested):
    return [np.array(tensor, np.float32) for tensor in nested]


def case_id(case):
    return f"{case['source']}: {case['rule']}"


def parametrize_streams(cases):
    """Run the first case of each source in every mode, and the others in NumPy alone."""
    one_each = {case["source"]: case for case in reversed(cases)}.values()
    return pytest.mark.parametrize(
        ("make", "case"),
        [
            pytest.param(make, case, id=f"{make.name}-{case_id(case)}")
            for case in cases
            for make in (drivers.ALL if case in one_each else [drivers.NumPy])
        ],
    )


@parametrize_streams(VECTORS["streams"])
def test_a_stream_of_steps_equals_the_original_implementation(make, case):
    clip = make(build(case["rule"]))
    norms = [[np.linalg.norm(g) for g in clip(arrays(step))] for step in VECTORS["gradients"]]
    np.testing.assert_allclose(norms, case["tensor_norms_after"], rtol=1e-4)


@pytest.mark.parametrize("case", VECTORS["single_steps"], ids=case_id)
def test_a_single_step_equals_the_original_implementation(make, case):
    rule = case["rule"]
    if case["layout"] == ("outputs last" if make.outputs_first else "outputs first"):
        rule = f"{rule[:-1]}, unit_axis={-1 if make.outputs_first else 0})"
    clipped = make(build(rule))(arrays(case["grads"]), arrays(case["params"]))
    for actual, expected in zip(clipped, case["grads_after"], strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4)
