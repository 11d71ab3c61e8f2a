"""The size of the programs that JAX builds, and the waits that they would cause on a GPU."""

import re

import jax
import numpy as np
import optax
import pytest

import clipcore
import clipcore_jax
from drivers import bfloat16, f32
from lowered import slow_on_a_gpu


@pytest.mark.parametrize(
    "rule",
    [clipcore.monitor(clipcore.step_guard()), clipcore.autoclip(scope="tensor"), clipcore.agc()],
    ids=["step_guard", "autoclip", "agc"],
)
def test_jax_gives_a_gpu_nothing_to_wait_for(rule):
    tx, grads = clipcore_jax.wrap(optax.adam(1), rule), [f32([1, 2]), np.ones(3, bfloat16)]
    assert slow_on_a_gpu(tx.update, grads, tx.init(grads), grads) == []


def test_slow_on_a_gpu_detects_a_branch_on_a_value():
    tx, grads = optax.apply_if_finite(optax.sgd(1), 1), f32(1)
    assert slow_on_a_gpu(tx.update, grads, tx.init(grads)) == ["stablehlo.case"]


def test_xla_compiles_a_kernel_for_each_shape_and_not_for_each_tensor():
    tx, grads = clipcore_jax.clip_norm(1), [np.ones(100, "f")] * 12
    program = jax.jit(tx.update).lower(grads, tx.init(grads)).as_text()
    assert len(set(re.findall(r"stablehlo.slice \S+ (\[.*?\])", program))) < len(grads) / 2
