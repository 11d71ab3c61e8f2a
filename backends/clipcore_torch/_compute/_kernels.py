"""Passes over the elements of PyTorch gradients, for accelerators and for `torch.compile`.

The core's `Kernels` documents each method, and has a formula for it that works everywhere. The
classes here override those that PyTorch can run in fewer kernel launches. They change gradients in
place, and never read a value on the host. `_cpu` has the kernels for eager mode on the CPU.
"""

import functools
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor

from clipcore import Array
from clipcore._numerics import filled_like
from clipcore._ops._kernels import Kernels, Storage, entry
from clipcore._types import Axes
from clipcore_torch._compute import _internals
from clipcore_torch._compute._arrays import FOREACH_ORDERS, statistics_dtype, uncached_namespace

Grads: TypeAlias = Sequence[Tensor | None]
DeviceAndDtype: TypeAlias = tuple[torch.device, torch.dtype]

DEVICES_THAT_SHARE_KERNELS = {"cuda", "meta"}
"""The devices that are known to scale many 16-bit tensors in one launch."""

_MAX_PACKED_NUMEL = 2**16
"""Up to this size, copying a tensor costs less than launching a kernel for it."""
_PACK_NUMEL = 2**20


def factor_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the factors that scale a gradient: real, and at least float32."""
    return torch.promote_types(dtype, torch.float32).to_real()


def has_no_gaps(tensor: Tensor) -> bool:
    """Return whether the elements fill one block of memory, with the axes in any order."""
    expected_stride = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != expected_stride:
            return False
        expected_stride *= length
    return True


def group_by_device_and_dtype(tensors: Iterable[Tensor | None]) -> dict[DeviceAndDtype, list[int]]:
    """Return the positions of the tensors that can share a kernel. A `None` is in no group."""
    groups: dict[DeviceAndDtype, list[int]] = {}
    for position, tensor in enumerate(tensors):
        if tensor is not None:
            groups.setdefault((tensor.device, tensor.dtype), []).append(position)
    return groups


def pack_small_tensors(tensors: dict[int, Tensor]) -> tuple[list[list[int]], list[int]]:
    """Group small contiguous tensors into packs, each of which is worth one temporary copy.

    Returns:
        The keys of the tensors in each pack, and the keys of the tensors that are in none.
    """
    packs: list[list[int]] = []
    unpacked = []
    pack_size = _PACK_NUMEL
    for position, tensor in tensors.items():
        size = tensor.numel()
        if size > _MAX_PACKED_NUMEL or tensor.layout != torch.strided or not tensor.is_contiguous():
            unpacked.append(position)
            continue
        if pack_size + size > _PACK_NUMEL:
            packs.append([])
            pack_size = 0
        packs[-1].append(position)
        pack_size += size
    return packs, unpacked


class TorchStorage(Storage):
    """Access to the elements of dense and sparse tensors, which may be on several devices.

    Args:
        device: Where the tensors' norms are brought together.
        piece_size: The largest number of elements in a temporary copy, or None for any number.
    """

    def __init__(self, device: torch.device, piece_size: int | None = None) -> None:
        super().__init__(uncached_namespace(device), statistics_dtype(device))
        self.device = device
        self._piece_size = piece_size

    def is_sparse(self, tensor: Tensor | None) -> bool:
        return tensor is not None and tensor.layout != torch.strided

    def stored(self, tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            return tensor
        if tensor.is_sparse and not tensor.is_coalesced():
            tensor.copy_(tensor.coalesce())
        return tensor.values()

    def with_stored(self, tensor: Tensor, values: Any) -> Tensor:
        self.stored(tensor).copy_(values)
        return tensor

    def dense(self, tensor: Tensor) -> Tensor:
        if tensor.layout not in (torch.strided, torch.sparse_coo):
            raise ValueError(
                f"agc takes dense and sparse COO tensors, not {tensor.layout}: exclude that tensor"
            )
        return tensor.to_dense() if tensor.is_sparse else tensor

    def at_stored(self, tensor: Tensor, factors: Array) -> Tensor:
        moved = self.to_device_of(factors, tensor)
        return moved.expand(tensor.shape)[tuple(tensor.indices())] if tensor.is_sparse else moved

    def widened(self, values: Any) -> Tensor:
        wide: Tensor = values.to(torch.promote_types(values.dtype, torch.float32))
        return wide

    def dot(self, first: Any, second: Any) -> Tensor:
        sums = [
            torch.vdot(self.widened(a).reshape(-1), self.widened(b).reshape(-1)).real
            for a, b in self.split_alike(first, second)
        ]
        return functools.reduce(torch.add, sums)

    def pieces(self, values: Any) -> list[Tensor]:
        return self.split(values, range(values.ndim), values)

    def to_device_of(self, statistic: Array, values: Any) -> Tensor:
        return torch.as_tensor(statistic, device=values.device)

    def gather_vector(self, norms: Array) -> Tensor:
        return cast(Tensor, norms).reshape(-1).to(self.device, self.dtype)

    def gather_scalar(self, norm: Array) -> Tensor:
        return cast(Tensor, super().gather_scalar(norm)).to(self.device)

    def split(self, values: Tensor, axes: Sequence[int], like: Tensor) -> list[Tensor]:
        """Split `values` along `axes` into views that fit the piece size, as far as they allow.

        The axis with the largest stride in `like` is split first.
        """
        splittable = [axis for axis in axes if values.shape[axis] > 1]
        if self._piece_size is None or values.numel() <= self._piece_size or not splittable:
            return [values]
        axis = max(splittable, key=like.stride)
        length = max(1, self._piece_size * values.shape[axis] // values.numel())
        parts = values.split(length, axis)
        return [piece for part in parts for piece in self.split(part, axes, like)]

    def split_alike(self, first: Tensor, second: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        """Split two tensors of one shape into pairs of matching pieces."""
        axes = range(first.ndim)
        return zip(self.split(first, axes, first), self.split(second, axes, first), strict=True)

    def group_values(self, grads: Grads) -> dict[DeviceAndDtype, tuple[list[int], list[Tensor]]]:
        """Return the non-empty gradients' positions and stored values, by device and dtype."""
        stored = [g if g is None or g.layout is torch.strided else self.stored(g) for g in grads]
        nonempty: list[Any] = [v if v is not None and v.numel() else None for v in stored]
        groups = group_by_device_and_dtype(nonempty).items()
        return {key: (positions, [nonempty[i] for i in positions]) for key, positions in groups}


class CompiledKernels(Kernels):
    """The core's formulas, which `torch.compile` fuses by itself, with a cheaper 2-norm."""

    storage: TorchStorage

    def norms(self, grads: Grads, p: float) -> Array:
        storage = self.storage
        narrow_dtypes = (torch.float16, torch.bfloat16, torch.float32)
        are_narrow = all(grad is None or grad.dtype in narrow_dtypes for grad in grads)
        if not (p == 2 and are_narrow and storage.dtype == torch.float64):
            return super().norms(grads, p)
        # No square of a float32 overflows float64, so one pass is enough.
        zero = torch.zeros((), dtype=torch.float64, device=storage.device)
        sums = [zero if g is None else storage.stored(g).double().square().sum() for g in grads]
        return torch.stack([total.to(storage.device) for total in sums]).sqrt()


class ForeachKernels(Kernels):
    """Kernels for eager mode on an accelerator, mostly one `foreach` call per device and dtype."""

    storage: TorchStorage

    def norms(self, grads: Grads, p: float) -> Array:
        if p not in FOREACH_ORDERS:
            return super().norms(grads, p)
        storage = self.storage
        norms: dict[int, Tensor] = {}
        for (_, dtype), (positions, values) in storage.group_values(grads).items():
            wide_dtype = torch.promote_types(dtype, torch.float32)
            group_norms = torch.stack(_internals.foreach_norm(values, p, dtype=wide_dtype))
            group_norms = group_norms.to(storage.device, storage.dtype)
            if len(positions) == len(grads):
                return group_norms
            norms.update(zip(positions, group_norms.unbind(), strict=True))
        zero = self.arrays.constant((0.0,), storage.dtype)[0]
        return storage.xp.stack([norms.get(position, zero) for position in range(len(grads))])

    def rough_norms(self, tensors: Grads) -> Array:
        return self.norms(tensors, 2.0)

    def unit_norms(self, tensors: Sequence[Tensor], reduced: Sequence[Axes]) -> Array:
        storage = self.storage
        norms = [
            norms_over_axes(storage.dense(tensor), axes).to(storage.device)
            for tensor, axes in zip(tensors, reduced, strict=True)
        ]
        return torch.cat(norms).to(storage.dtype)

    def scale(self, grads: Grads, factors: Array) -> list[Tensor | None]:
        for (device, dtype), (positions, values) in self.storage.group_values(grads).items():
            moved = cast(Tensor, factors).to(device, factor_dtype(dtype))
            if len(moved) == 1 and _try_scaling_together(values, moved):
                continue
            # On a device, a 0-d factor would be rounded to the dtype of a 16-bit gradient, where
            # 1e-8 is 0. A factor of shape (1,) keeps its precision.
            per_tensor = moved.expand(len(grads)).split(1)
            at_least_1d = [value if value.ndim else value[None] for value in values]
            _internals.foreach_mul_(at_least_1d, [per_tensor[i] for i in positions])
        return list(grads)

    def scale_units(
        self, grads: Sequence[Tensor], reduced: Sequence[Axes], factors: Array
    ) -> list[Tensor]:
        # Casting all factors here saves a cast for each tensor.
        widest = functools.reduce(torch.promote_types, {grad.dtype for grad in grads})
        return super().scale_units(grads, reduced, cast(Tensor, factors).to(factor_dtype(widest)))

    def _scale_tensor_units(self, grad: Tensor, factors: Array) -> Tensor:
        aligned = self.storage.at_stored(grad, factors)
        self.storage.stored(grad).mul_(aligned.to(factor_dtype(grad.dtype)))
        return grad

    def zero(self, grads: Grads, flag: Array) -> list[Tensor | None]:
        for _, values in self.storage.group_values(grads).values():
            mask = self.storage.to_device_of(flag[0], values[0])
            for value in values:
                value.masked_fill_(mask, 0)
        return list(grads)

    def clamp(self, grads: Grads, limit: float, active: Array) -> list[Tensor | None]:
        complex_grads = clamp_real_gradients(self, grads, limit, active)
        super().clamp(complex_grads, limit, active)
        return list(grads)

    def dot_products(self, grads: Grads, weights: Sequence[Tensor], wanted: Array) -> Array:
        storage = self.storage
        products = [self.arrays.constant((0.0,), storage.dtype)[0]] * len(grads)
        for (_, dtype), (positions, _) in storage.group_values(grads).items():
            group = {i: cast(Tensor, grads[i]) for i in positions}
            # A pack is multiplied in its own dtype, and in float16 the products would underflow.
            has_range = dtype in (torch.float32, torch.bfloat16)
            packs, unpacked = pack_small_tensors(group) if has_range else ([], positions)
            for i in unpacked:
                aligned = storage.at_stored(group[i], weights[i])
                products[i] = storage.gather_scalar(storage.dot(storage.stored(group[i]), aligned))
            for pack in packs:
                terms = _internals.foreach_mul([group[i] for i in pack], [weights[i] for i in pack])
                # `foreach` has a 1-norm but no sum, so use sum(x) = 2 sum(max(x, 0)) - sum(|x|).
                magnitudes = self.norms(terms, 1.0)
                _internals.foreach_clamp_min_(terms, 0.0)
                sums = cast(Tensor, 2 * self.norms(terms, 1.0) - magnitudes)
                for i, product in zip(pack, sums.unbind(), strict=True):
                    products[i] = product
        return storage.xp.stack(products)

    def change_norms(self, new: Grads, old: Grads) -> Array:
        changes: dict[int, Tensor] = {}
        for positions, starts in self.storage.group_values(old).values():
            ends = cast(list[Tensor], [new[i] for i in positions])
            changes.update(zip(positions, _internals.foreach_sub(ends, starts), strict=True))
        return self.norms([*map(changes.get, range(len(new)))], 2.0)

    def shrink_changes(self, new: Grads, old: Grads, factors: Array) -> list[Tensor | None]:
        for (device, dtype), (positions, values) in self.storage.group_values(old).items():
            fractions = cast(Tensor, factors).to(device, dtype).unbind()
            starts = dict(zip(positions, values, strict=True))
            ends = {i: cast(Tensor, new[i]) for i in positions}
            packs, unpacked = pack_small_tensors(ends)
            for i in unpacked:
                _shrink_change(ends[i], starts[i], fractions[i])
            for pack in packs:
                flat_ends = [ends[i].view(-1) for i in pack]
                packed = torch.cat(flat_ends)
                per_element = torch.cat([fractions[i].expand(starts[i].numel()) for i in pack])
                packed_starts = torch.cat([starts[i].reshape(-1) for i in pack])
                _shrink_change(packed, packed_starts, per_element)
                _internals.foreach_copy_(flat_ends, list(packed.split([*map(len, flat_ends)])))
        return list(new)


def _shrink_change(end: Tensor, start: Tensor, fraction: Tensor) -> None:
    """Move `end` to a fraction of the way from `start`. A fraction of 0 also removes a NaN."""
    # At a fraction of 1, `lerp` returns `end` exactly.
    torch.where(fraction != 0, torch.lerp(start, end, fraction), start, out=end)


def _try_scaling_together(values: list[Tensor], factor: Tensor) -> bool:
    """Scale tensors of one dtype with a shared kernel, or return False if there is none."""
    dtype = values[0].dtype
    if dtype == factor.dtype:
        _internals.foreach_mul_(values, factor[0])
    elif factor.device.type not in DEVICES_THAT_SHARE_KERNELS or len(values) == 1:
        return False
    elif dtype == torch.bfloat16:
        # The kernel takes only a bfloat16 factor, which is the upper half of a float32. Dropping
        # the lower half rounds down, so the clipped norm stays within the limit.
        _internals.foreach_mul_(values, factor.view(dtype)[int(sys.byteorder == "little")])
    elif dtype == torch.float16:
        # In float16 a factor of 1e-8 would be 0. GradScaler's kernel takes a float32 factor.
        _internals.foreach_unscale_(values, torch.empty_like(factor), factor)
    else:
        return False
    return True


def norms_over_axes(values: Tensor, axes: Axes) -> Tensor:
    """Return PyTorch's own 2-norms over `axes` in one flat vector, in float32 or better."""
    wide_dtype = torch.promote_types(values.dtype, torch.float32)
    if not axes:  # PyTorch would take this to mean all axes.
        return values.to(wide_dtype).abs().reshape(-1)
    return cast(Tensor, torch.linalg.vector_norm(values, dim=axes, dtype=wide_dtype)).reshape(-1)


def clamp_real_gradients(kernels: Kernels, grads: Grads, limit: float, active: Array) -> Grads:
    """Clamp the real gradients in place, and return the complex ones, which `clamp_` rejects."""
    xp = kernels.arrays.xp
    storage = cast(TorchStorage, kernels.storage)
    limits = xp.where(active, filled_like(xp, xp.zeros(1), limit), math.inf)
    for (_, dtype), (positions, values) in storage.group_values(grads).items():
        if dtype.is_complex:
            continue
        highs = storage.to_device_of(limits, values[0]).to(dtype)
        lows = -highs
        for position, value in zip(positions, values, strict=True):
            if kernels.arrays.may_be_any(entry(active, position)):
                index = position if len(highs) > 1 else 0
                value.clamp_(lows[index], highs[index])
    return [grad if grad is not None and grad.is_complex() else None for grad in grads]
