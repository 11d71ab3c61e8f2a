"""Eager PyTorch on the CPU. Values are free to read, so the statistics run in NumPy.

A small operation costs several times less there. Large tensors are worked on piece by piece.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clipcore import Array
from clipcore._adapter import (
    NUMPY_ARRAYS,
    Axes,
    Formula,
    Kernels,
    careful_norm,
    entry,
    unsafe_positions,
)
from clipcore_torch import _internals
from clipcore_torch._kernels import Grads, TorchStorage, clamp_real, factor_dtype, native_unit_norms

_PIECE = 2**18
"""Elements in a temporary copy."""
_LONGEST_UNIT = 2**14
"""Up to this length, PyTorch's own float32 norm is accurate enough."""
# BLAS keeps four times as many partial sums as PyTorch does.
_BLAS_ROW, _TORCH_ROW = 2048, 512
_THREADED = 2**18
"""From this size on, PyTorch's threads repay its overhead for each call."""
_PLAIN = (Tensor, torch.nn.Parameter)
_FLOAT32 = np.dtype(np.float32)
_memory_at: Callable[[int], Any] = (ctypes.c_float * _THREADED).from_address


class CpuKernels(Kernels):
    """Norms, factors and flags are NumPy arrays here."""

    storage: TorchStorage

    def __init__(self) -> None:
        super().__init__(NUMPY_ARRAYS, TorchStorage(torch.device("cpu"), _PIECE))

    def norms(self, grads: Grads, p: float) -> NDArray[Any]:
        storage = self.storage
        if p == 2:
            norms = np.sqrt(_sums_of_squares(grads, storage.stored))
            remaining = unsafe_positions(norms)
        else:
            norms, remaining = np.zeros(len(grads)), list(range(len(grads)))
        for position in remaining:
            grad = grads[position]
            if grad is not None and (values := storage.stored(grad)).numel():
                if p == math.inf and not values.is_complex():
                    norms[position] = torch.maximum(values.amax(), -values.amin()).abs().item()
                else:
                    norms[position] = careful_norm(storage, storage.pieces(values), p)
        return norms

    def _unit_norms_of(self, tensor: Tensor, reduced: Axes) -> Array:
        storage, values = self.storage, self.storage.dense(tensor)
        kept = [axis for axis in range(values.ndim) if axis not in reduced]
        if not kept:
            return self.norms([values], 2.0)
        if math.prod(values.shape[axis] for axis in reduced) <= _LONGEST_UNIT:
            if values.element_size() >= 4:
                quick = native_unit_norms(storage, values, reduced)
            else:
                wide = map(storage.widened, storage.pieces_along(values, kept[:1], values))
                quick = torch.cat([native_unit_norms(storage, piece, reduced) for piece in wide])
            if not unsafe_positions(quick.numpy()):
                return quick.numpy()
        careful, pieces = super()._unit_norms_of, storage.pieces_along(values, kept[:1], values)
        return torch.cat([cast(Tensor, careful(piece, reduced)) for piece in pieces]).numpy()

    def vector(self, scalars: Sequence[Array]) -> Array:
        return cast(Tensor, super().vector(scalars)).numpy()

    def scale(self, grads: Grads, factors: Array) -> list[Tensor | None]:
        numbers, stored = np.asarray(factors).tolist(), self.storage.stored
        if len(numbers) > 1:
            for grad, factor in zip(grads, numbers, strict=True):
                if grad is not None and factor != 1:
                    stored(grad).mul_(factor)
        elif numbers[0] != 1:
            # Not `grouped`, whose look at each device and size shows with many small tensors.
            by_dtype: dict[torch.dtype, list[Tensor]] = {}
            for grad in grads:
                if grad is not None:
                    values = grad if grad.layout is torch.strided else stored(grad)
                    by_dtype.setdefault(values.dtype, []).append(values)
            for dtype, members in by_dtype.items():
                # A 0-d factor keeps its precision on the CPU, whatever the gradient's dtype.
                factor = torch.tensor(numbers[0], dtype=factor_dtype(dtype), device="cpu")
                _internals.foreach_mul_(members, factor)
        return list(grads)

    def _scale_units_of(self, grad: Tensor, factors: Array) -> Tensor:
        if not self.arrays.may_be_any(factors != 1):
            return grad
        storage, values = self.storage, self.storage.stored(grad)
        own = storage.at_stored(grad, factors).to(factor_dtype(grad.dtype))
        if values.element_size() >= 4:
            values.mul_(own)
            return grad
        # A product of mixed dtypes goes through a float32 copy.
        spread = storage.pieces_along(own.expand(values.shape), range(values.ndim), values)
        for piece, piece_factors in zip(storage.pieces(values), spread, strict=True):
            piece.mul_(piece_factors)
        return grad

    def rewrite(self, grads: Grads, active: Array, formula: Formula) -> list[Tensor | None]:
        storage = self.storage
        for position, grad in enumerate(grads):
            if grad is not None and entry(active, position):
                for piece in storage.pieces(storage.stored(grad)):
                    piece.copy_(cast(Tensor, formula(position, storage.widened(piece))))
        return list(grads)

    def clamp(self, grads: Grads, limit: float, active: Array) -> list[Tensor | None]:
        super().clamp(clamp_real(self, grads, limit, active), limit, active)
        return list(grads)

    def rough_norms(self, tensors: Grads) -> Array:
        return self.norms(tensors, 2.0)

    def change_norms(self, new: Grads, old: Grads) -> NDArray[Any]:
        norms, buffer = np.zeros(len(new)), np.empty(_PIECE // 4, _FLOAT32)
        for position, (end, start) in enumerate(zip(new, old, strict=True)):
            if end is None or start is None:
                continue
            if (squares := _blas_squares_between(end, start, buffer)) < math.inf:
                norms[position] = math.sqrt(squares)
                continue
            pieces = (self.storage.pieces_along(t, range(end.ndim), end) for t in (end, start))
            parts = (self.norms([a - b], 2.0)[0] for a, b in zip(*pieces, strict=True))
            norms[position] = math.hypot(*parts)
        return norms

    def hold_back(self, new: Grads, old: Grads, factors: Array) -> list[Tensor | None]:
        for end, start, factor in zip(new, old, np.asarray(factors).tolist(), strict=True):
            if factor == 1 or end is None or start is None:
                continue
            if factor == 0:
                end.copy_(start)
            else:
                torch.lerp(start, end, factor, out=end)
        return list(new)


def copy_of(tensor: Tensor) -> Tensor:
    """On Linux, NumPy asks for huge pages from 4 MiB on, which fill five times as fast."""
    is_plain = tensor.is_cpu and type(tensor) in _PLAIN and tensor.is_contiguous()
    if not is_plain or tensor.nbytes < 2**22:
        return tensor.clone()
    memory = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
    return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _sums_of_squares(grads: Grads, stored: Callable[[Tensor], Tensor]) -> list[float]:
    """In one read of each gradient, and to 1e-6.

    A float32 sum is that accurate only while it is short, so rows are summed on their own and then
    combined in float64.
    """
    sums, float32, strided = [], torch.float32, torch.strided
    others: dict[int, Tensor] = {}
    with np.errstate(all="ignore"):
        for grad in grads:  # With many small tensors this loop is most of the step.
            if grad is None:
                sums.append(0.0)
                continue
            is_plain = type(grad) in _PLAIN and grad.dtype is float32 and grad.layout is strided
            if is_plain and (size := grad.numel()) < _THREADED:
                values = grad if grad.is_contiguous() else _in_memory_order(grad).contiguous()
                # Not `.numpy()`, after which a gradient's storage can never be resized or freed.
                if address := values.data_ptr():
                    flat = np.frombuffer(_memory_at(address), _FLOAT32, size)
                    sums.append(float(flat.dot(flat)) if size <= _BLAS_ROW else _blas_squares(flat))
                    continue
            others[len(sums)] = _in_memory_order(stored(grad))
            sums.append(0.0)
        narrow = sum(values.numel() for values in others.values() if values.element_size() < 4)
        # 16-bit values pass through one float32 buffer, of about 1% of their size.
        rows = min(max(narrow // 160, 2**17), 2**20) // _TORCH_ROW
        buffer = torch.empty(rows * _TORCH_ROW, dtype=float32, device="cpu") if narrow else None
        for position, values in others.items():
            if buffer is None or values.element_size() >= 4:
                sums[position] = _torch_squares(values)
                continue
            for piece in values.split(len(buffer)):
                sums[position] += _torch_squares(buffer[: len(piece)].copy_(piece))
    return sums


def _in_memory_order(values: Tensor) -> Tensor:
    """A flat view, whatever the order of the axes. Only a tensor with gaps is copied."""
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
    return values.reshape(-1)


def _blas_squares(flat: NDArray[np.float32]) -> float:
    total, whole = 0.0, len(flat) - len(flat) % _BLAS_ROW
    if whole < len(flat):
        flat, rest = flat[:whole], flat[whole:]
        total = float(rest.dot(rest))
    rows = flat.reshape(-1, _BLAS_ROW)
    return float(sum(np.vecdot(rows, rows).tolist(), total))


def _blas_squares_between(end: Tensor, start: Tensor, buffer: NDArray[np.float32]) -> float:
    """The squared distance, through a buffer that stays in the cache; or inf if that cannot be."""
    size, is_plain = end.numel(), type(end) in _PLAIN and end.dtype is torch.float32
    is_worth_threads = size >= _THREADED and torch.get_num_threads() > 4
    if is_worth_threads or not (is_plain and end.is_contiguous() and start.is_contiguous()):
        return math.inf
    total, addresses = 0.0, (end.data_ptr(), start.data_ptr())
    for done in range(0, size, len(buffer)):
        count = min(len(buffer), size - done)
        a, b = (np.frombuffer(_memory_at(at + 4 * done), _FLOAT32, count) for at in addresses)
        total += _blas_squares(np.subtract(a, b, out=buffer[:count]))
    return total


def _torch_squares(flat: Tensor) -> float:
    whole = len(flat) - len(flat) % _TORCH_ROW
    rows = torch.linalg.vector_norm(flat[:whole].view(-1, _TORCH_ROW), dim=1).numpy()
    total = float(np.einsum("i,i->", rows, rows, dtype=np.float64))
    if whole == len(flat):
        return total
    rest = float(torch.linalg.vector_norm(flat[whole:]))
    return total + rest * rest
