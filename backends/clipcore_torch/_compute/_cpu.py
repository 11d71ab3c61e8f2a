"""Eager PyTorch on the CPU. Values are free to read, so the statistics run in NumPy.

The native kernel takes the tensors that it can. PyTorch's operations take the rest, piece by piece.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import increment_version

from clipcore import Array
from clipcore._ops._kernels import Formula, Kernels, entry, unsafe_positions
from clipcore._ops._numpy import NUMPY_ARRAYS
from clipcore._ops._storage import careful_norm
from clipcore._types import Axes
from clipcore_torch._compute import _internals, _native
from clipcore_torch._compute._kernels import (
    Grads,
    TorchStorage,
    clamp_real,
    factor_dtype,
    native_unit_norms,
)

_PIECE = 2**18
"""Elements in a temporary copy."""
_LONGEST_UNIT = 2**14
"""Up to this length, PyTorch's own float32 norm is accurate enough."""
_ROW = 512


class CpuKernels(Kernels):
    """Norms, factors and flags are NumPy arrays here."""

    storage: TorchStorage

    def __init__(self) -> None:
        super().__init__(NUMPY_ARRAYS, TorchStorage(torch.device("cpu"), _PIECE))

    def norms(self, grads: Grads, p: float) -> NDArray[Any]:
        storage = self.storage
        if p == 2:
            table = _native.NATIVE.table(grads)
            norms = np.sqrt(_native.NATIVE.squares(table))
            if not table.left_out:
                return norms
            rest = [storage.stored(cast(Tensor, grads[i])) for i in table.left_out]
            norms[table.left_out] = rough = self._norms_by_pytorch(rest)
            remaining = [table.left_out[i] for i in unsafe_positions(rough)]
        else:
            norms = np.zeros(len(grads))
            remaining = list(range(len(grads)))
        for position in remaining:
            grad = grads[position]
            if grad is not None and (values := storage.stored(grad)).numel():
                if p == math.inf and not values.is_complex():
                    norms[position] = torch.maximum(values.amax(), -values.amin()).abs().item()
                else:
                    norms[position] = careful_norm(storage, storage.pieces(values), p)
        return norms

    def unit_norms(self, tensors: Sequence[Tensor], reduced: Sequence[Axes]) -> Array:
        return self._units_and_starts(tensors, reduced)[0]

    def norms_with_units(
        self, tensors: Grads, reduced: Sequence[Axes]
    ) -> tuple[Array, Array] | None:
        present = {i: t for i, t in enumerate(tensors) if t is not None and t.numel()}
        if not present:
            return None
        units, starts = self._units_and_starts([*present.values()], [reduced[i] for i in present])
        norms = np.zeros(len(tensors))
        norms[[*present]] = np.sqrt(np.add.reduceat(units * units, starts[:-1]))
        if unsafe_positions(norms):
            norms[:] = self.norms(tensors, 2.0)
        return cast(Array, norms), cast(Array, units)

    def _units_and_starts(
        self, tensors: Sequence[Tensor], reduced: Sequence[Axes]
    ) -> tuple[NDArray[Any], list[int]]:
        table, starts = _in_units(tensors, reduced)
        norms = np.sqrt(_native.NATIVE.squares(table))
        for i in table.left_out:
            norms[starts[i] : starts[i + 1]] = self._unit_norms_of(tensors[i], reduced[i])
        return norms, starts

    def _unit_norms_of(self, tensor: Tensor, reduced: Axes) -> Array:
        storage = self.storage
        values = self.storage.dense(tensor)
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
        careful = super()._unit_norms_of
        pieces = storage.pieces_along(values, kept[:1], values)
        return torch.cat([cast(Tensor, careful(piece, reduced)) for piece in pieces]).numpy()

    def vector(self, scalars: Sequence[Array]) -> Array:
        return cast(Tensor, super().vector(scalars)).numpy()

    def scale(self, grads: Grads, factors: Array) -> list[Tensor | None]:
        numbers = np.asarray(factors).tolist() * (len(grads) if factors.shape[0] == 1 else 1)
        changed = [i for i, grad in enumerate(grads) if grad is not None and numbers[i] != 1]
        tensors = cast(list[Tensor], [grads[i] for i in changed])
        table = _native.NATIVE.table(tensors)
        _native.NATIVE.scale(table, np.array([numbers[i] for i in changed]))
        _count_writes(tensors, table)
        rest = [self.storage.stored(tensors[i]) for i in table.left_out]
        # On the CPU a 0-d tensor keeps its precision, whatever the gradient's dtype. So does a
        # Python number, but not in `foreach`.
        if rest and factors.shape[0] == 1:
            by_dtype: dict[torch.dtype, list[Tensor]] = {}
            for values in rest:
                by_dtype.setdefault(values.dtype, []).append(values)
            for dtype, members in by_dtype.items():
                factor = torch.tensor(numbers[0], dtype=factor_dtype(dtype), device="cpu")
                _internals.foreach_mul_(members, factor)
        else:
            for i, values in zip(table.left_out, rest, strict=True):
                values.mul_(numbers[changed[i]])
        return list(grads)

    def scale_units(
        self, grads: Sequence[Tensor], reduced: Sequence[Axes], factors: Array
    ) -> list[Tensor]:
        table, starts = _in_units(grads, reduced)
        _native.NATIVE.scale(table, np.asarray(factors))
        _count_writes(grads, table)
        for i in table.left_out:
            super().scale_units([grads[i]], [reduced[i]], factors[starts[i] : starts[i + 1]])
        return list(grads)

    def _scale_units_of(self, grad: Tensor, factors: Array) -> Tensor:
        if not self.arrays.may_be_any(factors != 1):
            return grad
        storage = self.storage
        values = self.storage.stored(grad)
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

    def dot_products(self, grads: Grads, weights: Sequence[Tensor], wanted: Array) -> Array:
        flags = np.broadcast_to(np.asarray(wanted), len(grads)).tolist()
        positions = [i for i, grad in enumerate(grads) if flags[i] and grad is not None]
        pairs = _native.NATIVE.table_of_pairs(_at(positions, grads), _at(positions, weights))
        products: Any = np.zeros(len(grads))
        products[positions] = _native.NATIVE.products(pairs)
        if rest := [positions[i] for i in pairs.left_out]:
            every = np.ones(1, bool)
            products[rest] = super().dot_products(_at(rest, grads), _at(rest, weights), every)
        return cast(Array, products)

    def change_norms(self, new: Grads, old: Grads) -> NDArray[Any]:
        positions = [i for i, start in enumerate(old) if start is not None]
        ends = _at(positions, new)
        starts = _at(positions, old)
        pairs = _native.NATIVE.table_of_pairs(ends, starts)
        norms = np.zeros(len(new))
        norms[positions] = np.sqrt(_native.NATIVE.squared_distances(pairs))
        for i in pairs.left_out:
            end = ends[i]
            pieces = (self.storage.pieces_along(t, range(end.ndim), end) for t in (end, starts[i]))
            parts = (self.norms([a - b], 2.0)[0] for a, b in zip(*pieces, strict=True))
            norms[positions[i]] = math.hypot(*parts)
        return norms

    def shrink_changes(self, new: Grads, old: Grads, factors: Array) -> list[Tensor | None]:
        shares = np.asarray(factors, np.float64)
        positions = [i for i in np.flatnonzero(shares != 1).tolist() if old[i] is not None]
        if not positions:
            return list(new)
        ends = _at(positions, new)
        starts = _at(positions, old)
        pairs = _native.NATIVE.table_of_pairs(ends, starts)
        _native.NATIVE.move_back(pairs, shares[positions])
        _count_writes(ends, pairs)
        for i in pairs.left_out:
            if share := shares[positions[i]].item():
                torch.lerp(starts[i], ends[i], share, out=ends[i])
            else:
                ends[i].copy_(starts[i])
        return list(new)

    def _norms_by_pytorch(self, tensors: Sequence[Tensor]) -> NDArray[Any]:
        """To 1e-6, unless float32 squares overflow or vanish."""
        norms = np.zeros(len(tensors))
        storage = self.storage
        small = [
            i for i, t in enumerate(tensors) if t.numel() <= _LONGEST_UNIT and not t.is_complex()
        ]
        if small:
            found = _internals.foreach_norm([tensors[i] for i in small], 2, dtype=torch.float64)
            norms[small] = torch.stack(found).detach().numpy()
        for i in set(range(len(tensors))).difference(small):
            outermost_first = sorted(range(tensors[i].ndim), key=tensors[i].stride, reverse=True)
            values = tensors[i].detach().permute(outermost_first)
            needs_copy = values.element_size() < 4 or not values.is_contiguous()
            pieces = map(storage.widened, storage.pieces(values)) if needs_copy else [values]
            norms[i] = math.sqrt(sum(_squares_by_rows(piece.reshape(-1)) for piece in pieces))
        return norms


def _at(positions: Sequence[int], tensors: Grads) -> list[Tensor]:
    return cast(list[Tensor], [tensors[i] for i in positions])


def _in_units(
    tensors: Sequence[Tensor], reduced: Sequence[Axes]
) -> tuple[_native.Table, list[int]]:
    """A table whose rows are the units, and where each tensor's begin."""
    table = _native.NATIVE.table(tensors)
    counts = []
    unfit = []
    for position, (tensor, axes) in enumerate(zip(tensors, reduced, strict=True)):
        kept = [axis for axis, n in enumerate(tensor.shape) if n > 1 and axis not in axes]
        counts.append(math.prod([tensor.shape[axis] for axis in kept]))
        # Units are rows if their axes are outermost in memory, and in order.
        length = tensor.numel()
        for axis in kept if tensor.layout is torch.strided else ():
            length //= tensor.shape[axis]
            if tensor.stride(axis) != length:
                unfit.append(position)
                break
    return _native.in_rows(table, counts, unfit), [0, *itertools.accumulate(counts)]


def _count_writes(tensors: Sequence[Tensor], table: _native.Table) -> None:
    """So that autograd notices, if it has saved one of them."""
    left_out = set(table.left_out)
    increment_version(
        [t for i, t in enumerate(tensors) if i not in left_out] if left_out else tensors
    )


def _squares_by_rows(flat: Tensor) -> float:
    """A float32 sum is accurate only while it is short, so rows are combined in float64."""
    whole = len(flat) - len(flat) % _ROW
    rows = torch.linalg.vector_norm(flat[:whole].view(-1, _ROW), dim=1).numpy()
    rest = float(torch.linalg.vector_norm(flat[whole:]))
    return float(np.einsum("i,i->", rows, rows, dtype=np.float64)) + rest * rest
