"""The first and last stage of a fused step: Triton kernels that measure and scale all gradients.

One launch covers all gradients of one dtype. Each gradient is cut into chunks, and each program of
a launch takes one chunk, which it finds through these tables on the device:

- `chunks` has two numbers for each chunk: its gradient's position, and its index in that gradient.
- `addresses` and `sizes` have an entry for each gradient. A missing gradient has the address 0.
- `first_chunks` has the number of chunks before each gradient, and finally that of all chunks.
- `partials` receives two numbers for each chunk: a sum of powers, and the scale of its elements.

`TritonKernels` keeps the tables and launches the kernels, which are at the end of this file. The
module can be imported without Triton.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from clipcore_torch._compute import accelerator_ops
from clipcore_torch._compute._fused._statistics import SET_TO_ZERO, UnfusableError, require_close
from clipcore_torch._compute._kernels import Grads, has_no_gaps

try:
    import triton  # type: ignore[import-not-found,import-untyped,unused-ignore]
    import triton.language as tl  # type: ignore[import-not-found,import-untyped,unused-ignore]
except ImportError:
    tl = None

CHUNK_SIZE = 8192
DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_Spec: TypeAlias = tuple[type, torch.layout, torch.device, torch.dtype, int]
"""A gradient's class, layout, device, dtype and number of elements."""


def is_installed() -> bool:
    return tl is not None


class TritonKernels:
    """Keeps the tables of the gradients on the device, and uploads only those that have changed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.chunks: dict[torch.dtype, Tensor] = {}
        self._specs: list[_Spec | None] = []
        self._host_addresses: list[int] = []

    def set_gradients(self, grads: Grads) -> None:
        """Point the tables at this step's gradients, or raise `UnfusableError` if one is unfit."""
        # A gradient that is missing for a step keeps its chunks, so that the tables can stay.
        last_specs = self._specs if len(self._specs) == len(grads) else [None] * len(grads)
        specs = [
            last if g is None else (type(g), g.layout, g.device, g.dtype, g.numel())
            for g, last in zip(grads, last_specs, strict=True)
        ]
        if specs != self._specs:
            self._build_tables(specs)
        if not all(g is None or g.is_contiguous() or has_no_gaps(g) for g in grads):
            raise UnfusableError("a gradient has gaps or repeats in memory")
        addresses = [0 if g is None else g.data_ptr() for g in grads]
        if addresses != self._host_addresses:
            self._addresses = self._upload(addresses, torch.int64)
            self._host_addresses = addresses

    def norms(self, p: float) -> Tensor:
        """Return each gradient's p-norm in float64, from one read that cannot overflow."""
        norms = torch.empty(len(self._specs), dtype=torch.float64, device=self.device)
        self._launch_on_chunks(measure_chunks, self._first_chunks, self._partials, P=p)
        launch(join_chunks, len(norms), self._first_chunks, self._partials, norms, BLOCK=512, P=p)
        return norms

    def scale(self, factors: Tensor) -> None:
        """Multiply each gradient by its factor in place, or clear it on `SET_TO_ZERO`."""
        self._launch_on_chunks(scale_chunks, factors)

    def _launch_on_chunks(self, kernel: Any, *args: Tensor, **constants: float) -> None:
        for dtype, chunks in self.chunks.items():
            triton_dtype = getattr(tl, str(dtype).removeprefix("torch."))
            options = {"DTYPE": triton_dtype, "CHUNK": CHUNK_SIZE, "num_warps": 8, **constants}
            launch(kernel, len(chunks), chunks, self._addresses, self._sizes, *args, **options)

    def _build_tables(self, specs: list[_Spec | None]) -> None:
        for cls, layout, device, dtype, _ in set(filter(None, specs)):
            if cls not in (Tensor, torch.nn.Parameter):
                raise UnfusableError(f"a gradient is a {cls.__name__}, and not a plain tensor")
            if layout != torch.strided:
                raise UnfusableError("a gradient is sparse")
            if device != self.device:
                raise UnfusableError(f"the gradients are on {self.device} and on {device}")
            if dtype not in DTYPES:
                raise UnfusableError(f"a gradient is in {dtype}")
        sizes = np.array([spec[4] if spec else 0 for spec in specs])
        chunk_counts = (sizes + CHUNK_SIZE - 1) // CHUNK_SIZE
        first_chunks = np.append(0, np.cumsum(chunk_counts))
        positions = np.repeat(np.arange(len(specs)), chunk_counts)
        chunks = np.stack([positions, np.arange(len(positions)) - first_chunks[positions]], axis=1)

        self._specs = []  # If this is interrupted, the next step builds the tables again.
        self.chunks = {}
        for dtype in DTYPES:
            has_dtype = np.array([spec is not None and spec[3] == dtype for spec in specs])
            if len(selected := chunks[has_dtype[positions]]):
                self.chunks[dtype] = self._upload(selected, torch.int32)
        self._sizes = self._upload(sizes, torch.int64)
        self._first_chunks = self._upload(first_chunks, torch.int64)
        self._partials = torch.empty(2 * len(chunks) + 2, dtype=torch.float32, device=self.device)
        self._specs = specs

    def _upload(self, values: Any, dtype: torch.dtype) -> Tensor:
        tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
        if self.device.type == "cuda":  # The host does not wait for a copy from pinned memory.
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)


def check_kernels(device: torch.device, dtype: torch.dtype, p: float) -> None:
    """Compare the kernels with plain operations, on made-up gradients on the device in use."""
    generator = np.random.default_rng(0)  # This leaves the user's random numbers alone.

    def draw(size: int) -> Tensor:
        return torch.from_numpy(generator.normal(size=size)).to(device, dtype)

    long = draw(2 * CHUNK_SIZE + 3)
    unaligned = draw(CHUNK_SIZE + 9)[1:]
    present = [long, unaligned, draw(5), draw(9), draw(9)]
    present[3][4] = present[4][4] = math.nan
    factors = [0.3, 1e-3, 1.0, 1.0, SET_TO_ZERO]
    expected = [
        torch.zeros_like(grad) if factor == SET_TO_ZERO else (grad.float() * factor).to(dtype)
        for grad, factor in zip(present, factors, strict=True)
    ]
    # One gradient is missing, and its factor must reach no other.
    grads = [*present[:3], None, *present[3:]]
    factors.insert(3, 0.5)

    kernels = TritonKernels(device)
    kernels.set_gradients(grads)
    plain_norms = accelerator_ops(device).kernels.norms(grads, p)
    require_close(f"the norms in {dtype}", kernels.norms(p), plain_norms, rtol=1e-4, atol=0)
    kernels.scale(torch.tensor(factors, dtype=torch.float64, device=device))
    info = torch.finfo(dtype)
    scaled = torch.cat(present)
    require_close(f"scaling in {dtype}", scaled, torch.cat(expected), rtol=info.eps, atol=info.tiny)


def launch(kernel: Any, programs: int, *tensors: Tensor, **options: Any) -> None:
    # Triton launches on the current device, wherever the tensors are.
    device = tensors[0].device
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        kernel[(programs,)](*tensors, **options)


def _jit(function: Callable[..., Any]) -> Any:
    return function if tl is None else triton.jit(function)


# Measuring


@_jit
def _power(magnitudes: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if P == 1 or float("inf") == P:
        return magnitudes
    elif P == 2:
        return magnitudes * magnitudes
    else:
        return tl.exp(tl.log(magnitudes) * P)


@_jit
def _root(sums: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if P == 1 or float("inf") == P:
        return sums
    elif P == 2:
        return tl.sqrt(sums)
    else:
        return tl.exp(tl.log(sums) / P)


@_jit
def _max_or_nan(magnitudes: tl.tensor) -> tl.tensor:
    """Return the maximum, or NaN if there is one, which `tl.max` alone would ignore."""
    return tl.max(magnitudes, 0) + tl.sum(tl.where(magnitudes != magnitudes, magnitudes, 0.0), 0)


@_jit
def _store_partial(partial: tl.tensor, values: tl.tensor, P: tl.constexpr) -> None:
    """Store a chunk's sum of powers, and the scale that has kept those within float32."""
    magnitudes = tl.abs(values.to(tl.float32))
    if float("inf") == P:
        tl.store(partial, _max_or_nan(magnitudes))
        tl.store(partial + 1, 1.0)
    else:
        peak = tl.max(magnitudes, 0)
        if P == 1 or P == 2:  # Scaling by a power of two adds no rounding error.
            scale = tl.where(peak < 2.0**-40, 2.0**85, tl.where(peak > 2.0**40, 2.0**-85, 1.0))
        else:
            scale = 1 / tl.minimum(tl.maximum(peak, 2.0**-126), 2.0**126)
        tl.store(partial, tl.sum(_power(magnitudes * scale, P), 0))
        tl.store(partial + 1, scale)


@_jit
def measure_chunks(
    chunks: tl.tensor,
    addresses: tl.tensor,
    sizes: tl.tensor,
    first_chunks: tl.tensor,
    partials: tl.tensor,
    DTYPE: tl.constexpr,
    CHUNK: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """Read one chunk in each program, and write its entry of `partials`."""
    position = tl.load(chunks + 2 * tl.program_id(0))
    index = tl.load(chunks + 2 * tl.program_id(0) + 1).to(tl.int64)
    address = tl.load(addresses + position)
    remaining = tl.where(address == 0, 0, tl.load(sizes + position) - index * CHUNK)
    partial = partials + 2 * (tl.load(first_chunks + position) + index)
    start = address.to(tl.pointer_type(DTYPE)) + index * CHUNK
    offsets = tl.arange(0, CHUNK)
    # A thread can load 16 bytes at once only from a full chunk at an aligned address.
    if (remaining >= CHUNK) & (address % 16 == 0):
        aligned = tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16) + index * CHUNK
        _store_partial(partial, tl.load(aligned + offsets), P)
    else:
        _store_partial(partial, tl.load(start + offsets, mask=offsets < remaining, other=0.0), P)


@_jit
def _load_chunk_norms(
    partials: tl.tensor, start: tl.tensor, stop: tl.tensor, BLOCK: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    indices = start + tl.arange(0, BLOCK)
    sums = tl.load(partials + 2 * indices, mask=indices < stop, other=0.0)
    scales = tl.load(partials + 2 * indices + 1, mask=indices < stop, other=1.0)
    return _root(sums.to(tl.float64), P) / scales.to(tl.float64)


@_jit
def join_chunks(
    first_chunks: tl.tensor,
    partials: tl.tensor,
    norms: tl.tensor,
    BLOCK: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """Combine one gradient's chunks in each program, in a fixed order so that results repeat."""
    first = tl.load(first_chunks + tl.program_id(0))
    stop = tl.load(first_chunks + tl.program_id(0) + 1)
    scale = tl.full([], 1, tl.float64)
    # Squares of float32 numbers fit float64. For other powers, divide by the largest norm first.
    if P != 1 and P != 2:
        peaks = tl.zeros([BLOCK], tl.float64)
        start = first
        while start < stop:
            block = _load_chunk_norms(partials, start, stop, BLOCK, P)
            peaks = tl.where((block > peaks) | (block != block), block, peaks)
            start += BLOCK
        scale = _max_or_nan(peaks)
    norm = scale
    if float("inf") != P:
        sums = tl.zeros([BLOCK], tl.float64)
        start = first
        while start < stop:
            sums += _power(_load_chunk_norms(partials, start, stop, BLOCK, P) / scale, P)
            start += BLOCK
        is_ordinary = (scale > 0) & (scale < float("inf"))
        norm = tl.where(is_ordinary, scale * _root(tl.sum(sums, 0), P), scale)
    tl.store(norms + tl.program_id(0), norm)


# Scaling


@_jit
def _multiply(values: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Multiply in float32, or return zeros for the negative factor `SET_TO_ZERO`."""
    return tl.where(factor < 0, 0.0, values.to(tl.float32) * factor).to(values.dtype)


@_jit
def scale_chunks(
    chunks: tl.tensor,
    addresses: tl.tensor,
    sizes: tl.tensor,
    factors: tl.tensor,
    DTYPE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Scale one chunk in each program. With a factor of 1, it is neither read nor written."""
    position = tl.load(chunks + 2 * tl.program_id(0))
    factor = tl.load(factors + position).to(tl.float32)
    if factor != 1:
        start = tl.load(chunks + 2 * tl.program_id(0) + 1).to(tl.int64) * CHUNK
        address = tl.load(addresses + position)
        offsets = tl.arange(0, CHUNK)
        remaining = tl.where(address == 0, 0, tl.load(sizes + position) - start)
        if (remaining >= CHUNK) & (address % 16 == 0):
            aligned = tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16) + start + offsets
            tl.store(aligned, _multiply(tl.load(aligned), factor))
        else:
            pointers = address.to(tl.pointer_type(DTYPE)) + start + offsets
            mask = offsets < remaining
            tl.store(pointers, _multiply(tl.load(pointers, mask=mask), factor), mask=mask)
