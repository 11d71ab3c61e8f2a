"""Modelled kernel launches of plain operations, and what they do to 16-bit gradients."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import clipcore
import clipcore_torch
from clipcore_torch._compute import _kernels, accelerator_ops
from device.launches import Launches, parameters

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SHAPES = [(64, 32), (64,)] * 150


def drop_in(params):
    return clipcore_torch.clip_grad_norm_(params, 1.0)


def launches(clip, params):
    clip(params)
    with Launches() as seen:
        clip(params)
    return seen.by_name.total()


def on_meta(shapes, dtype):
    params = [torch.empty(s, dtype=dtype, device="meta", requires_grad=True) for s in shapes]
    for param in params:
        param.grad = torch.empty(param.shape, dtype=dtype, device="meta")
    return params


def test_the_model_counts_a_kernel_for_each_tensor_where_foreach_has_no_shared_one():
    halves = [torch.empty(4, 2, dtype=torch.bfloat16, device="meta") for _ in range(300)]
    factor = torch.empty((), device="meta")
    narrow = factor.bfloat16()
    for tensors, other, expected in [
        (halves, narrow, 3),
        (halves, halves, 5),
        (halves, factor, 300),
        (halves, [narrow[None]] * 300, 300),
        ([halves[0][:, 0], *halves[1:]], narrow, 300),
    ]:
        with Launches() as seen:
            torch._foreach_mul_(tensors, other)
        assert seen.by_name.total() == expected


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["spike_guard", "autoclip", "zclip"])
def test_a_norm_rule_launches_at_most_90_kernels(name, dtype):
    assert launches(getattr(clipcore_torch, name)(), on_meta(SHAPES, dtype)) <= 90


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_drop_in_launches_at_most_24_kernels(dtype):
    assert launches(drop_in, on_meta(SHAPES, dtype)) <= 24


def test_the_callbacks_default_launches_at_most_110_kernels():
    clip = clipcore_torch.monitor(clipcore.spike_guard())
    assert launches(clip, on_meta(SHAPES, torch.bfloat16)) <= 110


@pytest.mark.parametrize("is_adaptive", [False, True])
def test_a_bound_launches_less_than_a_kernel_for_every_four_small_tensors(is_adaptive):
    def count(shapes):
        optimizer = torch.optim.SGD(on_meta(shapes, torch.float32), foreach=True)
        clipcore_torch.step_guard(adaptive=is_adaptive, nonfinite="keep").attach(optimizer)
        return launches(lambda _: optimizer.step(), None)

    assert count(SHAPES * 2) - count(SHAPES) < len(SHAPES) / 4


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_agc_launches_at_most_1000_kernels(dtype):
    assert launches(clipcore_torch.agc(), on_meta([(8, 4, 3, 3), *SHAPES[1:]], dtype)) <= 1000


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(_kernels, "DEVICES_THAT_SHARE_KERNELS", {"cpu"})
    with mock.patch("clipcore_torch._params._tensors.select_ops", accelerator_ops):
        yield


def clipped_powers_of_two(size, limit, dtype):
    """Clip gradients whose products are exact, and so show the factor. The norm is 2 * size."""
    params = parameters([(2,), (2,)], [dtype], "cpu")
    for param in params:
        param.grad.fill_(size)
    clipcore_torch.clip_grad_norm_(params, limit)
    return params[1].grad[0].item()


@pytest.mark.parametrize("limit", [1.9999, 1.0, 0.7, 0.01, 3e-30])
def test_a_bfloat16_factor_is_rounded_down_by_less_than_a_unit(limit, as_on_an_accelerator):
    found = clipped_powers_of_two(1.0, limit, torch.bfloat16)
    assert limit / 2 * (1 - 2**-7) < found <= limit / 2


def test_a_float16_factor_is_not_rounded(as_on_an_accelerator):
    # In float16 the factor, 2 ** -26, would be 0.
    assert clipped_powers_of_two(2.0**15, 2.0**-10, torch.float16) == 2.0**-11


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda clip: pickle.loads(pickle.dumps(clip))])
def test_fused_survives_a_copy_and_says_once_that_a_cpu_does_not_use_it(copied):
    clip = copied(clipcore_torch.Clipper(clipcore.clip_norm(1), fused=True))
    (param,) = parameters([(1,)], [torch.float32], "cpu")
    param.grad.fill_(4)
    with pytest.warns(
        UserWarning, match="fused=True is not used, because the gradients are on cpu"
    ):
        assert clip(param) == 4
    assert clip(param) == 1


def test_fused_without_triton_falls_back(as_on_an_accelerator, monkeypatch):
    monkeypatch.setattr("clipcore_torch._compute._fused.DEVICES_WITH_TRITON", {"cpu"})
    monkeypatch.setattr("clipcore_torch._compute._fused._triton.tl", None)
    (param,) = parameters([(1,)], [torch.float32], "cpu")
    param.grad.fill_(4)
    with pytest.warns(UserWarning, match="because Triton is not installed"):
        clipcore_torch.Clipper(clipcore.clip_norm(1), fused=True)(param)
    assert param.grad == 1


def test_fused_takes_only_a_flag():
    with pytest.raises(TypeError, match="fused must be True or False, got 'yes'"):
        clipcore_torch.Clipper(clipcore.clip_norm(1), fused="yes")
