"""The kernels for eager mode on the CPU.

Reading a value costs nothing here, so the statistics are NumPy arrays, and work that would change
nothing is skipped. Most methods first hand a table of their tensors to the C kernel in `_native`.
PyTorch's operations then take the tensors that the table has left out, piece by piece where they
need a temporary copy. Without the C kernel, all tensors are left out.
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
from clipcore._ops._kernels import Formula, Kernels, entry, safe_norm, unsafe_positions
from clipcore._ops._numpy import NUMPY_ARRAYS
from clipcore._types import Axes
from clipcore_torch._compute import _internals, _native
from clipcore_torch._compute._kernels import (
    Grads,
    TorchStorage,
    clamp_real_gradients,
    factor_dtype,
    group_by_device_and_dtype,
    norms_over_axes,
)

_PIECE_SIZE = 2**18
"""The largest number of elements in a temporary copy."""
_MAX_ACCURATE_NUMEL = 2**14
"""Up to this many elements, PyTorch's own float32 norm is accurate enough."""
_ROW_LENGTH = 512
"""Larger tensors are summed in rows of this length."""


class CpuKernels(Kernels):
    """Kernels whose gradients are CPU tensors, and whose norms, factors and flags are in NumPy."""

    storage: TorchStorage

    def __init__(self) -> None:
        super().__init__(NUMPY_ARRAYS, TorchStorage(torch.device("cpu"), _PIECE_SIZE))

    def vector(self, scalars: Sequence[Array]) -> Array:
        return cast(Tensor, super().vector(scalars)).numpy()

    # Reading gradients

    def norms(self, grads: Grads, p: float) -> NDArray[Any]:
        storage = self.storage
        if p == 2:
            table = _native.NATIVE.table(grads)
            norms = np.sqrt(_native.NATIVE.squared_norms(table))
            if not table.left_out:
                return norms
            others = [storage.stored(cast(Tensor, grads[i])) for i in table.left_out]
            norms[table.left_out] = estimates = self._estimate_norms(others)
            remaining = [table.left_out[i] for i in unsafe_positions(estimates)]
        else:
            norms = np.zeros(len(grads))
            remaining = list(range(len(grads)))
        for position in remaining:
            grad = grads[position]
            if grad is not None and (values := storage.stored(grad)).numel():
                if p == math.inf and not values.is_complex():
                    norms[position] = torch.maximum(values.amax(), -values.amin()).abs().item()
                else:
                    norms[position] = safe_norm(storage, storage.pieces(values), p)
        return norms

    def _estimate_norms(self, tensors: Sequence[Tensor]) -> NDArray[Any]:
        """Return 2-norms that are good to 1e-6, unless float32 squares overflow or underflow."""
        storage = self.storage
        norms = np.zeros(len(tensors))
        small = [
            position
            for position, tensor in enumerate(tensors)
            if tensor.numel() <= _MAX_ACCURATE_NUMEL and not tensor.is_complex()
        ]
        if small:
            small_norms = _internals.foreach_norm(_select(tensors, small), 2, dtype=torch.float64)
            norms[small] = torch.stack(small_norms).detach().numpy()
        for i in set(range(len(tensors))).difference(small):
            memory_order = sorted(range(tensors[i].ndim), key=tensors[i].stride, reverse=True)
            values = tensors[i].detach().permute(memory_order)
            needs_copy = values.element_size() < 4 or not values.is_contiguous()
            pieces = map(storage.widened, storage.pieces(values)) if needs_copy else [values]
            norms[i] = math.sqrt(sum(_sum_squares_by_rows(piece.reshape(-1)) for piece in pieces))
        return norms

    def rough_norms(self, tensors: Grads) -> Array:
        return self.norms(tensors, 2.0)

    def unit_norms(self, tensors: Sequence[Tensor], reduced: Sequence[Axes]) -> Array:
        return self._measure_units(tensors, reduced)[0]

    def norms_with_units(
        self, tensors: Grads, reduced: Sequence[Axes]
    ) -> tuple[Array, Array] | None:
        present = {i: t for i, t in enumerate(tensors) if t is not None and t.numel()}
        if not present:
            return None
        units, offsets = self._measure_units([*present.values()], [reduced[i] for i in present])
        norms = np.zeros(len(tensors))
        norms[[*present]] = np.sqrt(np.add.reduceat(units * units, offsets[:-1]))
        if unsafe_positions(norms):
            norms[:] = self.norms(tensors, 2.0)
        return cast(Array, norms), cast(Array, units)

    def _measure_units(
        self, tensors: Sequence[Tensor], reduced: Sequence[Axes]
    ) -> tuple[NDArray[Any], list[int]]:
        """Return the norms of all units in one vector, and each tensor's offset in that vector."""
        table, offsets = _build_unit_table(tensors, reduced)
        norms = np.sqrt(_native.NATIVE.squared_norms(table))
        for i in table.left_out:
            norms[offsets[i] : offsets[i + 1]] = self._tensor_unit_norms(tensors[i], reduced[i])
        return norms, offsets

    def _tensor_unit_norms(self, tensor: Tensor, reduced: Axes) -> Array:
        storage = self.storage
        values = storage.dense(tensor)
        unit_axes = [axis for axis in range(values.ndim) if axis not in reduced]
        if not unit_axes:
            return self.norms([values], 2.0)
        # Splitting along the first of the unit axes keeps the units whole and in order.
        if math.prod(values.shape[axis] for axis in reduced) <= _MAX_ACCURATE_NUMEL:
            if values.element_size() >= 4:
                estimates = norms_over_axes(values, reduced)
            else:  # PyTorch's norm is slow if it has to widen the elements itself.
                wide = map(storage.widened, storage.split(values, unit_axes[:1], values))
                estimates = torch.cat([norms_over_axes(piece, reduced) for piece in wide])
            if not unsafe_positions(norms := storage.gather_vector(estimates).numpy()):
                return norms
        exact_norms = super()._tensor_unit_norms
        pieces = storage.split(values, unit_axes[:1], values)
        return torch.cat([cast(Tensor, exact_norms(piece, reduced)) for piece in pieces]).numpy()

    def dot_products(self, grads: Grads, weights: Sequence[Tensor], wanted: Array) -> Array:
        is_wanted = np.broadcast_to(np.asarray(wanted), len(grads)).tolist()
        positions = [i for i, grad in enumerate(grads) if is_wanted[i] and grad is not None]
        pairs = _native.NATIVE.pair_table(_select(grads, positions), _select(weights, positions))
        products: Any = np.zeros(len(grads))
        products[positions] = _native.NATIVE.dot_products(pairs)
        if others := [positions[i] for i in pairs.left_out]:
            products[others] = super().dot_products(
                _select(grads, others), _select(weights, others), np.ones(1, bool)
            )
        return cast(Array, products)

    # Writing gradients

    def scale(self, grads: Grads, factors: Array) -> list[Tensor | None]:
        has_one_factor = factors.shape[0] == 1
        numbers = np.asarray(factors).tolist()
        if has_one_factor:
            numbers *= len(grads)
        positions = [i for i, grad in enumerate(grads) if grad is not None and numbers[i] != 1]
        tensors = cast(list[Tensor], [grads[i] for i in positions])
        table = _native.NATIVE.table(tensors)
        _native.NATIVE.scale(table, np.array([numbers[i] for i in positions]))
        _bump_versions(tensors, table)
        others = [self.storage.stored(tensors[i]) for i in table.left_out]
        # On the CPU a 0-d factor keeps its precision, whatever the gradient's dtype. A Python
        # number does too, except in `foreach`.
        if others and has_one_factor:
            for (_, dtype), group in group_by_device_and_dtype(others).items():
                factor = torch.tensor(numbers[0], dtype=factor_dtype(dtype), device="cpu")
                _internals.foreach_mul_(_select(others, group), factor)
        else:
            for i, values in zip(table.left_out, others, strict=True):
                values.mul_(numbers[positions[i]])
        return list(grads)

    def scale_units(
        self, grads: Sequence[Tensor], reduced: Sequence[Axes], factors: Array
    ) -> list[Tensor]:
        table, offsets = _build_unit_table(grads, reduced)
        _native.NATIVE.scale(table, np.asarray(factors))
        _bump_versions(grads, table)
        for i in table.left_out:
            super().scale_units([grads[i]], [reduced[i]], factors[offsets[i] : offsets[i + 1]])
        return list(grads)

    def _scale_tensor_units(self, grad: Tensor, factors: Array) -> Tensor:
        if not self.arrays.may_be_any(factors != 1):
            return grad
        values = self.storage.stored(grad)
        aligned = self.storage.at_stored(grad, factors).to(factor_dtype(grad.dtype))
        if values.element_size() >= 4:
            values.mul_(aligned)
        else:  # PyTorch makes a float32 copy for a product of mixed dtypes, so keep that small.
            for piece, factor in self.storage.split_alike(values, aligned.expand(values.shape)):
                piece.mul_(factor)
        return grad

    def rewrite(self, grads: Grads, active: Array, formula: Formula) -> list[Tensor | None]:
        storage = self.storage
        for position, grad in enumerate(grads):
            if grad is not None and entry(active, position):
                for piece in storage.pieces(storage.stored(grad)):
                    piece.copy_(cast(Tensor, formula(position, storage.widened(piece))))
        return list(grads)

    def clamp(self, grads: Grads, limit: float, active: Array) -> list[Tensor | None]:
        complex_grads = clamp_real_gradients(self, grads, limit, active)
        super().clamp(complex_grads, limit, active)
        return list(grads)

    # Measuring and shrinking updates

    def change_norms(self, new: Grads, old: Grads) -> NDArray[Any]:
        positions = [i for i, start in enumerate(old) if start is not None]
        ends = _select(new, positions)
        starts = _select(old, positions)
        pairs = _native.NATIVE.pair_table(ends, starts)
        norms = np.zeros(len(new))
        norms[positions] = np.sqrt(_native.NATIVE.squared_distances(pairs))
        for i in pairs.left_out:
            pieces = self.storage.split_alike(ends[i], starts[i])
            norms[positions[i]] = math.hypot(*(self.norms([a - b], 2.0)[0] for a, b in pieces))
        return norms

    def shrink_changes(self, new: Grads, old: Grads, factors: Array) -> list[Tensor | None]:
        fractions = np.asarray(factors, np.float64)
        positions = [i for i in np.flatnonzero(fractions != 1).tolist() if old[i] is not None]
        if not positions:
            return list(new)
        ends = _select(new, positions)
        starts = _select(old, positions)
        pairs = _native.NATIVE.pair_table(ends, starts)
        _native.NATIVE.shrink_changes(pairs, fractions[positions])
        _bump_versions(ends, pairs)
        for i in pairs.left_out:
            if fraction := fractions[positions[i]].item():
                torch.lerp(starts[i], ends[i], fraction, out=ends[i])
            else:  # Unlike `lerp`, a copy also removes a NaN.
                ends[i].copy_(starts[i])
        return list(new)


def _select(tensors: Grads, positions: Sequence[int]) -> list[Tensor]:
    return cast(list[Tensor], [tensors[i] for i in positions])


def _build_unit_table(
    tensors: Sequence[Tensor], reduced: Sequence[Axes]
) -> tuple[_native.Table, list[int]]:
    """Return a table with a row for each unit, and the offset of each tensor's first row.

    A tensor's units are rows only if the axes that count them are outermost in memory, and in
    order. Other tensors are left out.
    """
    unit_counts = []
    unsuited = []
    for position, (tensor, axes) in enumerate(zip(tensors, reduced, strict=True)):
        unit_axes = [axis for axis, n in enumerate(tensor.shape) if n > 1 and axis not in axes]
        unit_counts.append(math.prod([tensor.shape[axis] for axis in unit_axes]))
        if tensor.layout is not torch.strided:
            continue  # A sparse tensor has no strides, and every table leaves it out.
        expected_stride = tensor.numel()
        for axis in unit_axes:
            expected_stride //= tensor.shape[axis]
            if tensor.stride(axis) != expected_stride:
                unsuited.append(position)
                break
    table = _native.NATIVE.table(tensors).split_into_rows(unit_counts, unsuited)
    return table, [0, *itertools.accumulate(unit_counts)]


def _bump_versions(tensors: Sequence[Tensor], table: _native.Table) -> None:
    """Report the C kernel's writes to autograd, which may have saved one of these tensors."""
    if left_out := set(table.left_out):
        tensors = [tensor for i, tensor in enumerate(tensors) if i not in left_out]
    increment_version(tensors)


def _sum_squares_by_rows(flat: Tensor) -> float:
    """Sum short rows in float32, which is accurate only for those, and combine them in float64."""
    tail_start = len(flat) - len(flat) % _ROW_LENGTH
    row_norms = torch.linalg.vector_norm(flat[:tail_start].view(-1, _ROW_LENGTH), dim=1).numpy()
    tail_norm = float(torch.linalg.vector_norm(flat[tail_start:]))
    return float(np.einsum("i,i->", row_norms, row_norms, dtype=np.float64)) + tail_norm * tail_norm
