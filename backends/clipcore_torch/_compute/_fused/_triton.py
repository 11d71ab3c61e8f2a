"""The kernels that pass over all gradients of one dtype, and every other use of Triton.

A program takes one chunk of one gradient. `chunks` has two numbers for each: the gradient's
position, and which of its chunks it is. `addresses`, `sizes` and `firsts` go by position. A missing
gradient has the address 0, and `firsts` says where a gradient's partial results start.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

try:
    import triton  # type: ignore[import-not-found,import-untyped,unused-ignore]
    import triton.language as tl  # type: ignore[import-not-found,import-untyped,unused-ignore]
except ImportError:
    tl = None


def jit(function: Callable[..., Any]) -> Any:
    return function if tl is None else triton.jit(function)


def is_installed() -> bool:
    return tl is not None


def element_type(dtype: torch.dtype) -> Any:
    return getattr(tl, str(dtype).removeprefix("torch."))


def launch(kernel: Any, programs: int, *tensors: torch.Tensor, **options: Any) -> None:
    # Triton launches on the current device, wherever the tensors are.
    device = tensors[0].device
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        kernel[(programs,)](*tensors, **options)


@jit
def _raised(sizes: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if P == 1 or float("inf") == P:
        return sizes
    elif P == 2:
        return sizes * sizes
    else:
        return tl.exp(tl.log(sizes) * P)


@jit
def _root(sums: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if P == 1 or float("inf") == P:
        return sums
    elif P == 2:
        return tl.sqrt(sums)
    else:
        return tl.exp(tl.log(sums) / P)


@jit
def _largest(sizes: tl.tensor) -> tl.tensor:
    """tl.max alone would lose a NaN."""
    return tl.max(sizes, 0) + tl.sum(tl.where(sizes != sizes, sizes, 0.0), 0)


@jit
def _store_partial(partial: tl.tensor, values: tl.tensor, P: tl.constexpr) -> None:
    """Store a sum of powers, and the scale that kept them within float32."""
    sizes = tl.abs(values.to(tl.float32))
    if float("inf") == P:
        tl.store(partial, _largest(sizes))
        tl.store(partial + 1, 1.0)
    else:
        peak = tl.max(sizes, 0)
        if P == 1 or P == 2:  # A power of two rounds nothing.
            scale = tl.where(peak < 2.0**-40, 2.0**85, tl.where(peak > 2.0**40, 2.0**-85, 1.0))
        else:
            scale = 1 / tl.minimum(tl.maximum(peak, 2.0**-126), 2.0**126)
        tl.store(partial, tl.sum(_raised(sizes * scale, P), 0))
        tl.store(partial + 1, scale)


@jit
def measure_chunks(
    chunks: tl.tensor,
    addresses: tl.tensor,
    sizes: tl.tensor,
    firsts: tl.tensor,
    partials: tl.tensor,
    DTYPE: tl.constexpr,
    CHUNK: tl.constexpr,
    P: tl.constexpr,
) -> None:
    position = tl.load(chunks + 2 * tl.program_id(0))
    number = tl.load(chunks + 2 * tl.program_id(0) + 1).to(tl.int64)
    address = tl.load(addresses + position)
    left = tl.where(address == 0, 0, tl.load(sizes + position) - number * CHUNK)
    partial = partials + 2 * (tl.load(firsts + position) + number)
    start = address.to(tl.pointer_type(DTYPE)) + number * CHUNK
    places = tl.arange(0, CHUNK)
    if (left >= CHUNK) & (address % 16 == 0):  # Only then can a thread load 16 bytes at once.
        aligned = tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16) + number * CHUNK
        _store_partial(partial, tl.load(aligned + places), P)
    else:
        _store_partial(partial, tl.load(start + places, mask=places < left, other=0.0), P)


@jit
def _chunk_norms(
    partials: tl.tensor, start: tl.tensor, stop: tl.tensor, BLOCK: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    places = start + tl.arange(0, BLOCK)
    sums = tl.load(partials + 2 * places, mask=places < stop, other=0.0)
    scales = tl.load(partials + 2 * places + 1, mask=places < stop, other=1.0)
    return _root(sums.to(tl.float64), P) / scales.to(tl.float64)


@jit
def join_chunks(
    firsts: tl.tensor, partials: tl.tensor, norms: tl.tensor, BLOCK: tl.constexpr, P: tl.constexpr
) -> None:
    """A program takes one gradient. The order of its sums is fixed, and so is the result."""
    first = tl.load(firsts + tl.program_id(0))
    stop = tl.load(firsts + tl.program_id(0) + 1)
    unit = tl.full([], 1, tl.float64)
    if P != 1 and P != 2:  # Those powers of float32 numbers fit float64.
        peaks = tl.zeros([BLOCK], tl.float64)
        start = first
        while start < stop:
            found = _chunk_norms(partials, start, stop, BLOCK, P)
            peaks = tl.where((found > peaks) | (found != found), found, peaks)
            start += BLOCK
        unit = _largest(peaks)
    norm = unit
    if float("inf") != P:
        sums = tl.zeros([BLOCK], tl.float64)
        start = first
        while start < stop:
            sums += _raised(_chunk_norms(partials, start, stop, BLOCK, P) / unit, P)
            start += BLOCK
        is_ordinary = (unit > 0) & (unit < float("inf"))
        norm = tl.where(is_ordinary, unit * _root(tl.sum(sums, 0), P), unit)
    tl.store(norms + tl.program_id(0), norm)


@jit
def _scaled(values: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """A negative factor clears them."""
    return tl.where(factor < 0, 0.0, values.to(tl.float32) * factor).to(values.dtype)


@jit
def scale_chunks(
    chunks: tl.tensor,
    addresses: tl.tensor,
    sizes: tl.tensor,
    factors: tl.tensor,
    DTYPE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    position = tl.load(chunks + 2 * tl.program_id(0))
    factor = tl.load(factors + position).to(tl.float32)
    if factor != 1:  # Otherwise the gradient is neither read nor written.
        done = tl.load(chunks + 2 * tl.program_id(0) + 1).to(tl.int64) * CHUNK
        address = tl.load(addresses + position)
        places = tl.arange(0, CHUNK)
        left = tl.where(address == 0, 0, tl.load(sizes + position) - done)
        if (left >= CHUNK) & (address % 16 == 0):
            aligned = tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16) + done + places
            tl.store(aligned, _scaled(tl.load(aligned), factor))
        else:
            some = address.to(tl.pointer_type(DTYPE)) + done + places
            is_inside = places < left
            tl.store(some, _scaled(tl.load(some, mask=is_inside), factor), mask=is_inside)
