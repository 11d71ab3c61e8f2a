"""Sums of squares on the CPU, in one read of each gradient and to 1e-6.

A float32 sum is that accurate only while it is short, so rows are summed on their own and then
combined in float64.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from clipcore._types import Array
from clipcore_torch._backend import Grads

# BLAS keeps four times as many partial sums as PyTorch does.
_BLAS_ROW, _TORCH_ROW = 2048, 512
_THREADED = 2**18
"""From this size on, PyTorch's threads repay its overhead for each call."""


def sums_of_squares(grads: Grads, stored: Callable[[Tensor], Tensor]) -> list[float]:
    sums, float32, strided = [], torch.float32, torch.strided
    others: dict[int, Tensor] = {}
    with np.errstate(all="ignore"):
        for grad in grads:  # With many small tensors this loop is most of the step.
            is_plain = type(grad) is Tensor and grad.dtype is float32 and grad.layout is strided
            if grad is not None and is_plain and (size := grad.numel()) < _THREADED:
                flat = grad.numpy().ravel("K")
                sums.append(float(flat.dot(flat)) if size <= _BLAS_ROW else _blas_squares(flat))
                continue
            if grad is not None:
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


def _blas_squares(flat: Array) -> float:
    total, whole = 0.0, len(flat) - len(flat) % _BLAS_ROW
    if whole < len(flat):
        flat, rest = flat[:whole], flat[whole:]
        total = float(rest.dot(rest))
    rows = flat.reshape(-1, _BLAS_ROW)
    return float(sum(np.vecdot(rows, rows).tolist(), total))


def _torch_squares(flat: Tensor) -> float:
    whole = len(flat) - len(flat) % _TORCH_ROW
    rows = torch.linalg.vector_norm(flat[:whole].view(-1, _TORCH_ROW), dim=1).numpy()
    total = float(np.einsum("i,i->", rows, rows, dtype=np.float64))
    if whole == len(flat):
        return total
    rest = float(torch.linalg.vector_norm(flat[whole:]))
    return total + rest * rest
