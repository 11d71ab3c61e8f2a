"""Eager PyTorch on the CPU, where reading a value is free and no large tensor is ever copied."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipcore._backend import doubtful, entry
from clipcore._types import Array, Axes
from clipcore_torch._backend import EagerBackend, Grads, TorchBackend, factor_dtype

# A float32 sum of squares stays within 1e-6 only while it is short, so rows are summed on their
# own and then combined in float64. BLAS keeps four times as many partial sums as PyTorch does.
_BLAS_ROW, _TORCH_ROW = 2048, 512
_PIECE = 2**18
"""Elements in a temporary copy. From here on PyTorch's threads also repay its overhead."""
_LONGEST_UNIT = 2**14


class CpuBackend(EagerBackend):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))

    def may_be_any(self, flags: Tensor) -> bool:
        return bool(flags.any())

    def pieces(self, values: Tensor) -> list[Tensor]:
        return _pieces(values, range(values.ndim))

    def norms(self, grads: Grads, p: Any) -> Any:
        if p == 2:
            with np.errstate(all="ignore"):
                squares = self._sums_of_squares(grads)
            norms = np.sqrt(squares)
            redo = [] if min(squares) > 1e-30 and sum(squares) < 1e38 else _doubted(norms)
        else:
            norms, redo = np.zeros(len(grads)), list(range(len(grads)))
        for position in redo:
            grad = grads[position]
            if grad is not None and (values := self.stored(grad)).numel():
                if p == math.inf and not values.is_complex():
                    norms[position] = torch.maximum(values.amax(), -values.amin()).abs().item()
                else:
                    norms[position] = self.careful_norm(self.pieces(values), p).item()
        return torch.from_numpy(norms)

    def _sums_of_squares(self, grads: Grads) -> list[float]:
        sums, float32, strided = [], torch.float32, torch.strided
        for grad in grads:  # With many small tensors this loop is most of the step.
            is_plain = type(grad) is Tensor and grad.dtype is float32 and grad.layout is strided
            if grad is None:
                sums.append(0.0)
            elif not is_plain or (size := grad.numel()) >= _PIECE:
                sums.append(self._threaded_squares(grad))
            else:
                flat = grad.numpy().ravel("K")
                sums.append(float(flat.dot(flat)) if size <= _BLAS_ROW else _blas_squares(flat))
        return sums

    def _threaded_squares(self, grad: Tensor) -> float:
        values = self.stored(grad)
        flat = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
        if flat.is_contiguous() and flat.element_size() >= 4:
            return _torch_squares(flat.view(-1))
        return sum(_torch_squares(self.widened(piece).reshape(-1)) for piece in self.pieces(flat))

    def scale(self, grads: Grads, factors: Tensor) -> list[Any]:
        # A 0-d factor keeps its precision on the CPU, whatever the gradient's dtype.
        if len(factors) == 1:
            if factors.item() != 1:
                dense = [
                    g if g.layout is torch.strided else self.stored(g)
                    for g in grads
                    if g is not None
                ]
                by_dtype: dict[torch.dtype, list[Tensor]] = {}
                for values in dense:
                    by_dtype.setdefault(values.dtype, []).append(values)
                for dtype, members in by_dtype.items():
                    torch._foreach_mul_(members, factors[0].to(factor_dtype(dtype)))
            return list(grads)
        for grad, factor in zip(grads, factors.tolist(), strict=True):
            if grad is not None and factor != 1:
                self.stored(grad).mul_(factor)
        return list(grads)

    def unit_norms(self, values: Tensor, reduced: Axes) -> Any:
        kept = [axis for axis in range(values.ndim) if axis not in reduced]
        if not kept:
            return self.norms([values], 2.0)
        pieces = _pieces(values, kept[:1])
        if math.prod(values.shape[axis] for axis in reduced) <= _LONGEST_UNIT:
            whole = values.element_size() >= 4
            parts = (values,) if whole else (self.widened(piece) for piece in pieces)
            quick = torch.cat([EagerBackend.unit_norms(self, part, reduced) for part in parts])
            if not _doubted(quick.numpy()):
                return quick
        return torch.cat([TorchBackend.unit_norms(self, piece, reduced) for piece in pieces])

    def _multiplied(self, grad: Tensor, factors: Tensor) -> Tensor:
        values = self.stored(grad)
        if not self.may_be_any(factors != 1):
            return grad
        if values.element_size() >= 4:
            return super()._multiplied(grad, factors)
        # A product of mixed dtypes goes through a float32 copy.
        spread = factors.float().expand(values.shape)
        for piece, own in zip(
            self.pieces(values), _pieces(spread, range(values.ndim), values), strict=True
        ):
            piece.mul_(own)
        return grad

    def _rewrite(
        self, grads: Grads, active: Tensor, formula: Callable[[int, Array], Array]
    ) -> list[Any]:
        for position, grad in enumerate(grads):
            if grad is not None and entry(active, position):
                for piece in self.pieces(self.stored(grad)):
                    piece.copy_(formula(position, self.widened(piece)))
        return list(grads)


def _doubted(norms: Array) -> list[int]:
    positions: list[int] = np.flatnonzero(doubtful(np, norms)).tolist()
    return positions


def _pieces(values: Tensor, axes: Sequence[int], like: Tensor | None = None) -> list[Tensor]:
    """Views of about `_PIECE` elements, cut along whichever of `axes` is outermost in `like`."""
    like = values if like is None else like
    long = [axis for axis in axes if values.shape[axis] > 1]
    if values.numel() <= _PIECE or not long:
        return [values]
    axis = max(long, key=like.stride)
    parts = values.split(max(1, _PIECE * values.shape[axis] // values.numel()), axis)
    return [piece for part in parts for piece in _pieces(part, axes, like)]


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
