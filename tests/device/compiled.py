"""Compiles the Triton kernels for an H100, which needs no card. Run it without TRITON_INTERPRET."""

import math

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from clipcore_torch._compute._fused import _triton
from clipcore_torch._compute._fused._triton import DTYPES, TritonKernels

CPU = torch.device("cpu")
POINTERS = {
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}


@pytest.fixture
def ptx(monkeypatch):
    """Make each launch compile its kernel instead, and return the list that gets the PTX code."""
    compiled = []

    def compile_only(kernel, programs, *tensors, **options):
        constants = {name: options.pop(name) for name in kernel.arg_names[len(tensors) :]}
        types = [POINTERS[tensor.dtype] for tensor in tensors] + ["constexpr"] * len(constants)
        aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(tensors))}
        signature = dict(zip(kernel.arg_names, types, strict=True))
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        stages = triton.compile(source, GPUTarget("cuda", 90, 32), options).asm
        assert stages["cubin"]
        compiled.append(stages["ptx"])

    monkeypatch.setattr(_triton, "launch", compile_only)
    return compiled


def kernels_for(dtype):
    kernels = TritonKernels(CPU)
    kernels.set_gradients([torch.zeros(3, dtype=dtype)])
    return kernels


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_kernels_move_16_bytes_at_once_and_handle_unaligned_addresses(dtype, ptx):
    kernels_for(dtype).norms(2.0)
    kernels_for(dtype).scale(torch.ones(1, dtype=torch.float64))
    measure, _, scale = ptx
    one_element = f"global.b{8 * dtype.itemsize}"
    for code, access in [(measure, "ld"), (scale, "ld"), (scale, "st")]:
        assert f"{access}.global.v4.b32" in code
        assert code.count(f"{access}.{one_element}") >= 32
    assert ".f64" not in measure  # Double precision is slow on consumer cards.


@pytest.mark.parametrize("p", [1.0, 3.0, math.inf])
def test_other_orders_of_the_norm_compile(p, ptx):
    kernels_for(torch.bfloat16).norms(p)
    assert len(ptx) == 2
