"""Small inputs with known answers: dtypes, extreme values, and kinds of gradient."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import clipcore
import drivers
from drivers import Sparse, bfloat16, f32, only

NEVER_OVERFLOW = [driver for driver in drivers.ALL if driver is not drivers.TorchAccelerator]


def test_float16_norm_does_not_overflow(make):
    clip = make(clipcore.clip_norm(1))
    (out,) = clip([np.array([5000], np.float16)])
    assert (out.dtype, out.tolist()) == (np.float16, [1])
    assert clip.metrics()["norm"] == 5000


@pytest.mark.parametrize("scope", ["global", "tensor"])
def test_a_factor_below_float16s_range_still_scales(make, scope):
    grads = [np.full(10_000, 60_000, np.float16), np.array(0, np.float16)]
    out, _ = make(clipcore.clip_norm(0.06, scope=scope))(grads)
    assert_allclose(out, 6e-4, rtol=1e-3)


@only(NEVER_OVERFLOW)
@pytest.mark.parametrize(("value", "limit"), [(1e20, 1), (1e37, 1e10), (1e-25, 1e-30)])
def test_the_norm_is_right_where_squares_overflow_or_vanish(make, value, limit):
    clip = make(clipcore.clip_norm(limit))
    (out,) = clip([np.full(100, value, np.float32)])
    assert_allclose(out, limit / 10, rtol=1e-5)
    assert_allclose(clip.metrics()["norm"], 10 * value, rtol=1e-5)


def test_the_largest_finite_gradients_are_never_let_through(make):
    (out,) = make(clipcore.clip_norm(1, norm_type=3))([np.full(100, 3e38, np.float32)])
    assert np.linalg.norm(out.astype(float), 3) <= 1.001


@only([drivers.TorchAccelerator])
@pytest.mark.filterwarnings("ignore:a gradient holds")
def test_on_an_accelerator_overflowing_squares_make_a_step_nonfinite(make):
    clip = make(clipcore.clip_norm(1, nonfinite="zero"))
    (out,) = clip([np.full(100, 1e20, np.float32)])
    assert not out.any()
    assert clip.metrics()["nonfinite_steps"] == 1


@only([drivers.NumPy, drivers.Torch, drivers.TorchCompiled, drivers.TensorFlowXla])
def test_float64_keeps_its_range_and_precision(make):
    clip = make(clipcore.clip_norm(1))
    assert_allclose(clip([np.array([3e200, 4e200])])[0], [0.6, 0.8], rtol=1e-14)
    assert_allclose(clip.metrics()["norm"], 5e200, rtol=1e-14)


@pytest.mark.parametrize(
    ("dtype", "norm", "rtol"), [(bfloat16, 10.009765625, 1e-5), (np.float32, 10, 1e-6)]
)
def test_many_equal_values_accumulate_accurately(make, dtype, norm, rtol):
    clip = make(clipcore.no_op())
    (out,) = clip([np.full(1_000_000, 0.01, dtype)])
    assert out.dtype == dtype
    # The accelerator's kernels sum pairwise; their CPU stand-ins do not.
    rtol = 2e-3 if make is drivers.TorchAccelerator else rtol
    assert_allclose(clip.metrics()["norm"], norm, rtol=rtol)


def test_mixed_dtypes_are_kept(make):
    out = make(clipcore.clip_norm(1))([np.array([3], np.float16), f32(4), np.zeros(1, bfloat16)])
    assert [g.dtype for g in out] == [np.float16, np.float32, bfloat16]
    assert out[0] == np.float16(0.6)
    assert_allclose(out[1], [0.8], rtol=1e-6)


def test_tensor_scope_clips_each_tensor_alone(make):
    assert_allclose(make(clipcore.clip_norm(1, scope="tensor"))([f32(3), f32(4)]), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("rule", "grad"),
    [
        (clipcore.clip_norm(1e-6), f32(1e-7)),
        (clipcore.clip_norm(math.inf), f32([1, 2], [3, 4])),
        (clipcore.clip_norm(1e300, scope="tensor"), f32(1e-42, -0.0, 0.3)),
        (clipcore.clip_value(1), f32(1e-42, -0.0, 0.3)),
        (clipcore.agc(1e6), f32(1e-42, -0.0, 0.3)),
    ],
    ids=str,
)
def test_an_unclipped_gradient_comes_back_bit_for_bit(make, rule, grad):
    clip = make(rule)
    assert clip([grad])[0].tobytes() == grad.tobytes()
    assert clip.metrics()["clipped_steps"] == 0


@pytest.mark.parametrize("p", [0.5, 1, 3, 50, "inf"])
@pytest.mark.filterwarnings("ignore:Gradients do not exist")  # Keras warns of a None.
def test_every_norm_type_equals_numpys(make, p):
    grads = [f32([1e-3, -2e-3], [0, 4e-3]), f32(-3e-3), None]
    norm = np.linalg.norm([1e-3, 2e-3, 4e-3, 3e-3], float(p))
    clip = make(clipcore.clip_norm(1e-3, norm_type=p))
    assert_allclose(clip(grads)[0], grads[0] * 1e-3 / norm, rtol=1e-5)
    assert_allclose(clip.metrics()["norm"], norm, rtol=1e-5)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (clipcore.clip_norm(1), [0.6 + 0.8j, 0]),
        (clipcore.clip_value(1), [0.6 + 0.8j, 0]),
        (clipcore.agc(1, eps=1), [0.6 + 0.8j, 0]),
        (clipcore.standardize(), np.array([0.6 + 0.8j, -0.6 - 0.8j]) / 2**0.5),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_complex_gradients_use_their_magnitude(make, rule, expected):
    (out,) = make(rule)([np.array([3 + 4j, 0], np.complex64)])
    assert out.dtype == np.complex64
    assert_allclose(out, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("rule", "scalar"),
    [
        (clipcore.clip_norm(1, norm_type="inf"), -1),
        (clipcore.autoclip(scope="tensor", max_norm=1), -1),
        (clipcore.agc(1, eps=1), -1),
        (clipcore.clip_value(1), -1),
        (clipcore.normalize(), -1),
        (clipcore.standardize(), -2),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Gradients do not exist")  # Keras warns of a None.
def test_missing_empty_and_scalar_gradients_keep_their_place(make, rule, scalar):
    out = make(rule)([None, np.zeros((0, 3), np.float32), np.array(-2, np.float32)])
    assert (out[0], out[1].shape, out[2].shape) == (None, (0, 3), ())
    assert_allclose(out[2], scalar, rtol=1e-6)


@only(drivers.SPARSE)
@pytest.mark.parametrize(
    ("rule", "row"),
    [
        (clipcore.clip_norm(1), [0.6, 0.8]),
        (clipcore.clip_norm(20), [6, 8]),
        (clipcore.clip_value(7), [6, 7]),
        (clipcore.clip_rms(6**-0.5), [0.6, 0.8]),
        (clipcore.normalize(), [0.6, 0.8]),
        (clipcore.agc(1, unit_axis=0), [3, 4]),
        (clipcore.agc(1, unit_axis=1), [3, 4]),
    ],
    ids=str,
)
def test_sparse_rows_are_summed_first_and_stay_sparse(make, rule, row):
    clip = make(rule)
    grad = Sparse([1, 1], f32([3, 4], [3, 4]), (3, 2))
    (out,) = clip([grad], [f32([0, 0], [3, 4], [0, 0])])
    assert isinstance(out, Sparse)
    assert_allclose(out.values, [[0, 0], row, [0, 0]], rtol=1e-6)
    assert_allclose(clip.metrics()["norm"], 10, rtol=1e-6)


@only(drivers.SPARSE)
def test_a_sparse_gradient_without_rows_counts_as_zero(make):
    empty = Sparse(np.zeros(0, np.int64), np.zeros((0, 2), np.float32), (3, 2))
    out = make(clipcore.clip_norm(1, norm_type="inf"))([empty, f32(4)])
    assert not out[0].values.any()
    assert out[1] == 1


@only(drivers.SPARSE)
def test_standardize_refuses_sparse_gradients(make):
    with pytest.raises(ValueError, match=r"sparse.*exclude"):
        make(clipcore.standardize())([Sparse([1], f32([3, 4]), (3, 2))])
