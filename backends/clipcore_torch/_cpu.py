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
from clipcore_torch._cpu_squares import sums_of_squares

_PIECE = 2**18
"""Elements in a temporary copy."""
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
            squares = sums_of_squares(grads, self.stored)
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
        if math.prod(values.shape[axis] for axis in reduced) <= _LONGEST_UNIT:
            if values.element_size() >= 4:
                quick = super().unit_norms(values, reduced)
            else:
                wide = map(self.widened, _pieces(values, kept[:1]))
                quick = torch.cat([EagerBackend.unit_norms(self, part, reduced) for part in wide])
            if not _doubted(quick.numpy()):
                return quick
        pieces = _pieces(values, kept[:1])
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
