"""The norms in the graphs of JAX and TensorFlow are right over the whole range of floats.

On a GPU those graphs have no branch. That version's formulas are run here on the CPU.
"""

import jax
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import clipcore
import clipcore_jax
import drivers
from drivers import bfloat16, f32


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    gpu = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: [gpu])
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cuda, **others: cuda())


def check_range(make, dtype, sizes):
    """Measure and clip tensors of all these sizes side by side, some of which span two scales."""
    pattern = np.array([[3, -4], [1e-3, 0], [0.5, 12]])
    grads = [(size * pattern).astype(dtype) for size in sizes]
    grads += [None, np.zeros((0, 2), dtype), np.zeros(3, dtype), np.ones(4, bfloat16)]
    expected = [*(size * np.linalg.norm(pattern) for size in sizes), 0, 0, 0, 2]
    clip = make(clipcore.autoclip(0, window=2, scope="tensor"))
    clip(grads)
    norms = [sum(row) for row in clip.state_dict()["history"]["norms"]]
    assert_allclose(norms, expected, rtol=4 * np.finfo(dtype).eps)

    grads[1::2] = [None if grad is None else grad * grad.dtype.type(2) for grad in grads[1::2]]
    out = clip(grads)
    for size, new in zip(sizes, out, strict=False):
        assert_allclose(new, size * pattern, rtol=8 * np.finfo(dtype).eps)
    assert all(out[i].tobytes() == grads[i].tobytes() for i in range(0, len(sizes), 2))


# With the four tensors that `check_range` adds, these fill more than one batch in TensorFlow.
SIZES = [1e-33, 1e-25, 2e-19, 1e-16, 2e-13, 1, 1e11, 1e18, 1e19, 1e25, 1e36, 7, 1e-30, 1e30]


@drivers.only([drivers.JaxJit, drivers.TensorFlowGraph])
def test_tiny_ordinary_and_huge_tensors_are_clipped_side_by_side(make):
    check_range(make, np.float32, SIZES)


@pytest.mark.usefixtures("as_on_a_gpu")
@drivers.only([drivers.JaxJit, drivers.TensorFlowXla])
class TestWithoutABranch:
    def test_tiny_ordinary_and_huge_tensors_are_clipped(self, make):
        # Elements lie on both sides of 2**-40 and of 2**40, where their scale changes.
        check_range(make, np.float32, [1e-33, 2e-13, 1, 1e11, 1e36])

    def test_complex_overflowing_and_nonfinite_norms_are_right(self, make):
        clip = make(clipcore.clip_norm(1))
        for grad, norm in [
            (np.array([3e30 + 4e30j, 0, 0], np.complex64), 5e30),
            (f32(3e38, 3e38, 1), np.finfo("f").max),
            (f32(np.inf, 1, 1e-30), np.inf),
            (f32(np.nan, np.inf, 1), np.nan),
        ]:
            clip([grad.astype(np.complex64)])
            assert_allclose(clip.metrics()["norm"], norm, rtol=1e-6)

    def test_an_unclipped_gradient_comes_back_bit_for_bit(self, make):
        grad = f32(1e-42, -0.0, 0.3)
        assert make(clipcore.clip_norm(1))([grad])[0].tobytes() == grad.tobytes()


@pytest.mark.usefixtures("as_on_a_gpu")
def test_without_a_branch_float64_keeps_its_range():
    check_range(drivers.TensorFlowXla, np.float64, [1e-300, 1e-91, 4e89, 1e300])


@pytest.mark.usefixtures("as_on_a_gpu")
def test_without_a_branch_the_norm_has_a_derivative_at_any_size():
    tx = clipcore_jax.no_op()

    def norm(grad):
        return clipcore_jax.metrics(tx.update(grad, tx.init(grad))[1])["norm"]

    slopes = jax.jit(jax.vmap(jax.grad(norm)))(
        np.outer(f32(0, 1e-15, 1e-13, 1, 1e12, 1e17), f32(3, 4))
    )
    assert_allclose(slopes, [[0, 0], *[[0.6, 0.8]] * 5], rtol=1e-5)
