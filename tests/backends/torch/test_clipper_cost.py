"""What a step costs, by counting: the benchmarks do the timing."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import clipcore
import clipcore_torch


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest_new = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and function._schema.returns[0].alias_info is None:
            self.largest_new = max(self.largest_new, result.numel())
        return result


def with_grad(grad):
    param = nn.Parameter(torch.ones_like(grad))
    param.grad = grad
    return param


@pytest.mark.parametrize(
    "rule",
    [
        clipcore.autoclip(),
        clipcore.spike_guard(scope="tensor"),
        clipcore.zclip(scope="shared", norm_type="inf"),
        clipcore.clip_norm(1, norm_type=1),
    ],
    ids=str,
)
def test_operations_on_an_accelerator_do_not_grow_with_the_tensors(rule):
    def operations(count):
        dtypes = [torch.float32, torch.bfloat16] * count
        params = [with_grad(torch.empty(3, 2, device="meta", dtype=dtype)) for dtype in dtypes]
        params[0].grad = None
        clip = clipcore_torch.Clipper(rule)
        clip(params)
        with Operations() as seen:
            clip(params)
        return seen.names

    few = operations(3)
    assert few == operations(60)
    assert "_foreach_norm.Scalar" in few
    assert not any("sort" in name for name in few)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "rule",
    [
        clipcore.clip_norm(1),
        clipcore.clip_norm(1, norm_type=3, scope="tensor"),
        clipcore.clip_norm(1, norm_type="inf"),
        clipcore.agc(),
        clipcore.clip_value(0.5),
        clipcore.standardize(),
    ],
    ids=str,
)
def test_a_large_channels_last_gradient_is_clipped_without_a_copy(rule, dtype):
    torch.manual_seed(0)
    grad = torch.randn(129, 500, 5, 5).to(dtype, memory_format=torch.channels_last)
    flipped = grad.double().numpy().T
    (expected,) = clipcore.Clipper(rule)([flipped], [np.ones_like(flipped)])
    param, clip = with_grad(grad), clipcore_torch.Clipper(rule)
    with Operations() as seen:
        clip(param)
    assert seen.largest_new <= grad.numel() / 6
    rtol = 1e-5 if dtype == torch.float32 else 8e-3
    np.testing.assert_allclose(grad.double().numpy().T, expected, rtol=rtol, atol=1e-6)


@pytest.mark.parametrize("size", [2048, 2049, 200_001, 5_000_001])
@pytest.mark.parametrize(
    ("dtype", "rtol"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-5), (torch.float16, 1e-5)]
)
def test_the_norm_is_float64s(size, dtype, rtol):
    torch.manual_seed(0)
    for grad in (torch.randn(size), *(torch.full((size,), value) for value in (0.01, 0.7, 1.1))):
        grad = grad.to(dtype)
        exact = np.linalg.norm(grad.double().numpy())
        np.testing.assert_allclose(clipcore_torch.no_op()(with_grad(grad)), exact, rtol=rtol)


@pytest.mark.parametrize("rule", [clipcore.clip_norm(1), clipcore.agc()], ids=str)
def test_a_gradients_storage_can_still_be_freed(rule):
    params = [with_grad(torch.ones(shape)) for shape in [(), (4,), (3, 2), (600, 600)]]
    clipcore_torch.Clipper(rule)(params)
    assert all(t.untyped_storage().resizable() for param in params for t in (param, param.grad))


def test_a_step_that_clips_nothing_writes_nothing_on_the_cpu():
    param = with_grad(torch.ones(5))
    clipcore_torch.zclip(max_norm=9)(param)
    assert param.grad._version == 0


def test_rules_that_only_rescale_share_one_read_and_one_write():
    by_name = {"a": clipcore.adagc(), "b": clipcore.chain(clipcore.normalize(), clipcore.zclip())}
    rule = clipcore.chain(
        clipcore.clip_norm(2), clipcore.partition(by_name), clipcore.clip_norm(0.1)
    )
    params = {name: with_grad(torch.ones(5)) for name in "abc"}
    clipcore_torch.Clipper(rule)(params)
    assert [param.grad._version for param in params.values()] == [1, 1, 1]

    with Operations() as seen:
        clipcore_torch.Clipper(rule)({n: with_grad(torch.ones(5, device="meta")) for n in "abc"})
    passes = [name.partition(".")[0] for name in seen.names if name.startswith("_foreach")]
    of_gradients = [name for name in passes if name != "_foreach_copy_"]  # That writes the state.
    assert of_gradients == ["_foreach_norm", "_foreach_mul_"]


def test_a_tensor_outside_every_part_is_never_written():
    params = {name: with_grad(torch.ones(5)) for name in "ab"}
    clipcore_torch.partition({"a": clipcore.clip_norm(1)})(params)
    assert [param.grad._version for param in params.values()] == [1, 0]
