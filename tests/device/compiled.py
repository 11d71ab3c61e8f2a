"""Compiles the fused kernels for an H100, which needs no card. Run it without TRITON_INTERPRET."""

import math
import re

import pytest
import torch
import triton
from clipcore_torch._compute._fused._dry_run import Task
from triton.backends.compiler import GPUTarget

import clipcore
from clipcore._adapter import Layout, bind, policy_of
from clipcore_torch._compute._fused import _triton
from clipcore_torch._compute._fused._passes import DTYPES, Passes
from clipcore_torch._compute._fused._statistics import Statistics
from device.every_function import namespace_program

CPU = torch.device("cpu")
POINTERS = {
    torch.bool: "*i1",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}


@pytest.fixture
def ptx(monkeypatch):
    """Each launch compiles its kernel instead, whose code then is in this list."""
    compiled = []

    def compile_only(kernel, programs, *tensors, **options):
        constants = {name: options.pop(name) for name in kernel.arg_names[len(tensors) :]}
        types = [POINTERS[tensor.dtype] for tensor in tensors] + ["constexpr"] * len(constants)
        aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(tensors))}
        signature = dict(zip(kernel.arg_names, types, strict=True))
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        compiled.append(triton.compile(source, GPUTarget("cuda", 90, 32), options).asm)
        assert compiled[-1].pop("cubin")
        compiled[-1] = compiled[-1]["ptx"]

    monkeypatch.setattr(_triton, "launch", compile_only)
    return compiled


def over(dtype):
    passes = Passes(CPU)
    passes.aim_at([torch.zeros(3, dtype=dtype)])
    return passes


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_passes_move_16_bytes_at_once_and_have_a_path_for_odd_addresses(dtype, ptx):
    over(dtype).norms(2.0)
    over(dtype).scale(torch.ones(1, dtype=torch.float64))
    measure, _, scale = ptx
    one_element = f"global.b{8 * dtype.itemsize}"
    for code, access in [(measure, "ld"), (scale, "ld"), (scale, "st")]:
        assert f"{access}.global.v4.b32" in code
        assert code.count(f"{access}.{one_element}") >= 32
    assert ".f64" not in measure  # That is slow on consumer cards.


@pytest.mark.parametrize("p", [1.0, 3.0, math.inf])
def test_other_orders_of_the_norm(p, ptx):
    over(torch.bfloat16).norms(p)
    assert len(ptx) == 2


@pytest.mark.parametrize(
    ("text", "kernels"),
    [
        ("spike_guard(nonfinite='zero')", 1),
        ("zclip(scope='shared', norm_type=3)", 1),
        ("autoclip(scope='tensor')", 2),
        ("monitor(chain(skip_spikes(on='both'), partition({'1*': adagc()}, autoclip())))", 2),
    ],
)
def test_the_statistics_of_300_tensors_stay_in_float64(text, kernels, ptx):
    rule = eval(text, vars(clipcore).copy())
    bound = bind(rule, Layout(((2,),) * 300, tuple(map(str, range(300)))))
    state, norms = bound.init().map(torch.from_numpy), torch.ones(300, dtype=torch.float64)
    statistics = Statistics(Task(bound, policy_of(rule, bound.needs, None), 300), state, CPU)
    statistics.run(state, [norms] * len(statistics.orders), norms[:1] if bound.needs.loss else None)
    assert len(ptx) == kernels
    assert not re.search(r"cvt\.\w+\.f32\.f64", "".join(ptx))


def test_every_function_of_xp(ptx):
    program, _, tensors, _ = namespace_program(CPU)
    program.run(tensors)
    assert len(ptx) == 2
