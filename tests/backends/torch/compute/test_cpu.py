"""Tests the CPU kernels with each build of the C kernel, and without it."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import clipcore
import clipcore_torch
from clipcore_torch._compute import _native

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# These lie on both sides of each length at which the kernel takes another path.
SIZES = [0, 1, 31, 32, 33, 1023, 1024, 1057, 2**15, 2**15 + 1, 3 * 2**15 + 40, 2**21 + 7]
INSTALLED = _native.NATIVE


def without_openmp():
    kernel = copy.copy(INSTALLED)
    kernel._openmp = None
    return kernel


KERNELS = {
    "installed": lambda: INSTALLED,
    "portable": lambda: _native.load(["portable"]),
    "own threads": without_openmp,
    "none": _native.Native,
}


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    monkeypatch.setattr(_native, "NATIVE", KERNELS[request.param]())
    assert _native.describe().startswith("native") == (request.param != "none")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def with_grads(grads):
    params = [nn.Parameter(torch.randn(grad.shape).to(grad.dtype)) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params


def measured_norm(*grads):
    clip = clipcore_torch.no_op()
    clip(with_grads(grads))
    return clip.metrics()["norm"]


def float64_norm(*grads):
    return math.sqrt(sum(np.square(grad.double().numpy()).sum() for grad in grads))


def unusual_layouts(dtype):
    """Return tensors in every memory layout. The one with gaps has NaN in those gaps."""
    with_gaps = torch.full((40, 66), math.nan, dtype=dtype)
    with_gaps[:, ::2] = torch.randn(40, 33)
    return [
        torch.randn(()).to(dtype),
        torch.randn(1001).to(dtype)[1:],
        torch.randn(33, 70).to(dtype).T,
        torch.randn(9, 6, 3, 3).to(dtype, memory_format=torch.channels_last),
        torch.randn(1, 5, 1, 40).to(dtype),
        torch.randn(3, 2**15 + 3).to(dtype),
        torch.randn(2000, 70).to(dtype),
        with_gaps[:, ::2],
        torch.randn(4, 5).double(),
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_norms_match_float64(kernel, dtype):
    for size in SIZES:
        for grad in (torch.randn(size), *(torch.full((size,), x) for x in (0.01, 0.7, 1.1))):
            assert measured_norm(grad.to(dtype)) == pytest.approx(
                float64_norm(grad.to(dtype)), rel=1e-6
            )
    grads = unusual_layouts(dtype)
    assert measured_norm(*grads) == pytest.approx(float64_norm(*grads), rel=1e-6)


@pytest.mark.filterwarnings("ignore:a gradient holds")
@pytest.mark.parametrize("dtype", DTYPES)
def test_norms_are_accurate_at_the_ends_of_the_range(kernel, dtype):
    info = torch.finfo(dtype)
    for size in (7, 1024, 40_001):
        for value in (info.max, info.tiny, info.tiny * info.eps, math.sqrt(info.tiny), 0):
            grad = torch.full((size,), -value, dtype=dtype)
            grad[: size // 3] = 0
            assert measured_norm(grad) == pytest.approx(float64_norm(grad), rel=1e-6, abs=0)
        for nonfinite in (math.nan, math.inf):
            for position in (0, -1):
                grad = torch.zeros(size, dtype=dtype)
                grad[position] = nonfinite
                assert not math.isfinite(measured_norm(torch.ones(3, dtype=dtype), grad))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("limit", [0.3, 1e-3])
def test_scaling_rounds_as_pytorch_does(kernel, dtype, limit):
    grads = [torch.randn(size).to(dtype) for size in SIZES] + unusual_layouts(dtype)
    before = [grad.clone() for grad in grads]
    norm = torch.tensor(1.0, dtype=torch.float64)
    clipcore_torch.clip_grads_with_norm_(with_grads(grads), limit, norm)
    wide = [grad.to(torch.promote_types(grad.dtype, torch.float32)) for grad in before]
    expected = [(w * limit).to(grad.dtype) for w, grad in zip(wide, before, strict=True)]
    assert_close(grads, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_16_bit_value_is_scaled_correctly(kernel, dtype):
    grad = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    expected = (grad.float() * 0.75).to(dtype)
    clipcore_torch.clip_grads_with_norm_(with_grads([grad]), 0.75, torch.tensor(1.0))
    assert_close(grad, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "rule",
    [
        clipcore.clip_norm(30, scope="tensor"),
        clipcore.agc(1.0, unit_axis=0),
        clipcore.agc(1.0, unit_axis=1),
        clipcore.agc(1.0, unit_axis=(0, 1)),
        clipcore.agc(1.0, unit_axis=None),
    ],
    ids=str,
)
def test_factors_reach_the_right_rows(kernel, rule, dtype):
    params = with_grads(unusual_layouts(dtype))
    grads = [param.grad.double().numpy().copy() for param in params]
    expected = clipcore.Clipper(rule)(grads, [p.detach().double().numpy() for p in params])
    assert any((a != b).any() for a, b in zip(grads, expected, strict=True))
    clipcore_torch.Clipper(rule)(params)
    for param, expected_grad in zip(params, expected, strict=True):
        rtol = max(torch.finfo(dtype).eps, 2e-6)
        np.testing.assert_allclose(param.grad.double(), expected_grad, rtol=rtol, atol=1e-7)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_update_ratio_is_measured_in_every_layout(kernel, dtype):
    for grad in unusual_layouts(dtype)[1:]:
        param, clip = nn.Parameter(torch.randn_like(grad)), clipcore_torch.clip_update(1e3)
        before, param.grad = param.detach().double().clone(), grad
        clip.attach(optimizer := torch.optim.SGD([param], 0.1))
        optimizer.step()
        ratio = (param.detach().double() - before).norm() / before.norm()
        assert clip.metrics()["update_ratio"] == pytest.approx(ratio.item(), rel=1e-3)


def test_agc_reads_each_gradient_once(monkeypatch):
    kernel, rows = copy.copy(INSTALLED), []
    kernel.squared_norms = lambda table: rows.append(table.rows) or INSTALLED.squared_norms(table)
    monkeypatch.setattr(_native, "NATIVE", kernel)
    grads = [torch.ones(3, 12), torch.ones(0), torch.full((7,), 2.0)]
    assert clipcore_torch.agc()(with_grads(grads)) == 8
    assert rows == [4, 4]  # One call reads the gradients' units, and one the weights'.


def test_autograd_detects_that_a_gradient_was_scaled(kernel):
    (param,) = with_grads([torch.ones(40)])
    product = (param * param.grad).sum()
    clipcore_torch.clip_norm(1)(param)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_norms_are_identical_for_every_build_and_thread_count(monkeypatch):
    torch.manual_seed(0)
    grads, norms = [torch.randn(n).to(d) for n in SIZES for d in DTYPES[:2]], set()
    threads = torch.get_num_threads()
    for name in ("installed", "portable", "own threads"):
        monkeypatch.setattr(_native, "NATIVE", KERNELS[name]())
        for count in (1, 3, threads):
            torch.set_num_threads(count)
            norms.add(measured_norm(*grads))
    assert len(norms) == 1


def test_the_kernel_uses_as_many_threads_as_pytorch(monkeypatch):
    kernel, requested, threads = copy.copy(INSTALLED), [], torch.get_num_threads()
    kernel._function = lambda *args: requested.append(args[4]) or INSTALLED._function(*args)
    monkeypatch.setattr(_native, "NATIVE", kernel)
    for count in (3, threads):
        torch.set_num_threads(count)
        assert measured_norm(torch.ones(2**18)) == 2**9
    assert requested == [3, threads]
