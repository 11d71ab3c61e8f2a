"""In-place operations on PyTorch gradients that never read a value on the host."""

import functools
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor

from clipcore import Array, Criterion, Namespace
from clipcore._engine._float_step import LateLimit
from clipcore._numerics import filled_like
from clipcore._ops._arrays import Arrays
from clipcore._ops._kernels import Kernels, entry
from clipcore._ops._storage import Storage
from clipcore._types import Axes, History
from clipcore_torch._compute import _internals
from clipcore_torch._compute._namespace import EagerNamespace, TorchNamespace

Grads: TypeAlias = Sequence[Tensor | None]
Groups: TypeAlias = dict[tuple[torch.device, torch.dtype], tuple[list[int], list[Tensor]]]

DEVICES_WITH_FLOAT64 = {"cpu", "cuda", "meta"}
DEVICES_THAT_SHARE_KERNELS = {"cuda", "meta"}
"""Those that are known to scale many 16-bit tensors in one launch."""
FOREACH_ORDERS = (1, 2, math.inf)

_LARGEST_PACKED = 2**16
"""Up to this size, a tensor costs a launch more than it costs a copy."""
_PACK = 2**20
_WITH_A_WIDE_RANGE = (torch.float32, torch.bfloat16)


def statistics_dtype(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in DEVICES_WITH_FLOAT64 else torch.float32


def factor_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32).to_real()


def has_no_gaps(tensor: Tensor) -> bool:
    """Whether its elements fill a stretch of memory, in any order."""
    expected = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


def _namespace(device: torch.device) -> Namespace:
    return cast(Namespace, TorchNamespace(device, statistics_dtype(device)))


class TorchArrays(Arrays):
    """The core's formulas as they stand, for `torch.compile` or for now and then."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(_namespace(device), statistics_dtype(device))
        self.device = device

    def constant(self, values: tuple[float, ...], dtype: torch.dtype) -> Array:
        return torch.tensor(values, dtype=dtype, device=self.device)


class AcceleratorArrays(Arrays):
    """For eager code on an accelerator, where every small operation launches a kernel."""

    def __init__(self, device: torch.device) -> None:
        dtype = statistics_dtype(device)
        xp = (TorchNamespace if is_capturing(device) else EagerNamespace)(device, dtype)
        super().__init__(cast(Namespace, xp), dtype)
        self.device = device
        self._number = xp.number
        self.late_limit: LateLimit | None = None
        """If it is set, it stands in for the rule's one criterion."""

    def observe(
        self, criterion: Criterion, history: History, x: Array, last_limit: Array | float
    ) -> tuple[Array, Array, History]:
        if self.late_limit is None:
            return super().observe(criterion, history, x, last_limit)
        return *self.late_limit.observe(self.xp, x, last_limit), history

    def constant(self, values: tuple[float, ...], dtype: torch.dtype) -> Array:
        if len(values) == 1:
            return self._number(values[0], dtype)[None]
        return _cached_constant(values, dtype, self.device)

    def flags_like(self, flags: Array, value: bool) -> Array:
        return self._number(value, torch.bool).expand(flags.shape)

    def zeros_like(self, values: Array) -> Array:
        return self._number(0.0, values.dtype).expand(values.shape)

    def total(self, norms: Array, p: float) -> Array:
        if p not in FOREACH_ORDERS or self.dtype != torch.float64:
            return super().total(norms, p)
        # Each tensor's own powers have fit, so these need no rescaling either.
        return cast(Array, torch.linalg.vector_norm(norms, p, keepdim=True))

    def with_codes(self, values: Array, *, nan: float, inf: float) -> Array:
        return torch.nan_to_num(cast(Tensor, values), nan, inf, -math.inf)


def is_capturing(device: torch.device) -> bool:
    """Whether operations are being recorded in a CUDA graph, rather than run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.lru_cache(maxsize=1024)
def _cached_constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy to a device waits for it, so each constant is copied once."""
    return torch.tensor(values, dtype=dtype).to(device)


class TorchStorage(Storage):
    """Dense and sparse tensors on any devices, whose norms come together on `device`.

    Args:
        piece_size: How many elements a temporary copy may have, if there is a limit.
    """

    def __init__(self, device: torch.device, piece_size: int | None = None) -> None:
        super().__init__(_namespace(device), statistics_dtype(device))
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
        own = self.beside(factors, tensor)
        return own.expand(tensor.shape)[tuple(tensor.indices())] if tensor.is_sparse else own

    def widened(self, values: Any) -> Tensor:
        wide: Tensor = values.to(torch.promote_types(values.dtype, torch.float32))
        return wide

    def dot(self, first: Any, second: Any) -> Tensor:
        pieces = [self.pieces_along(t, range(first.ndim), first) for t in (first, second)]
        sums = [
            torch.vdot(self.widened(a).reshape(-1), self.widened(b).reshape(-1)).real
            for a, b in zip(*pieces, strict=True)
        ]
        return functools.reduce(torch.add, sums)

    def pieces(self, values: Any) -> list[Tensor]:
        return self.pieces_along(values, range(values.ndim), values)

    def pieces_along(self, values: Tensor, axes: Sequence[int], like: Tensor) -> list[Tensor]:
        """Views of a limited size, cut along whichever of `axes` is outermost in `like`."""
        long = [axis for axis in axes if values.shape[axis] > 1]
        if self._piece_size is None or values.numel() <= self._piece_size or not long:
            return [values]
        axis = max(long, key=like.stride)
        parts = values.split(max(1, self._piece_size * values.shape[axis] // values.numel()), axis)
        return [piece for part in parts for piece in self.pieces_along(part, axes, like)]

    def beside(self, statistic: Array, values: Any) -> Tensor:
        return torch.as_tensor(statistic, device=values.device)

    def collected(self, norms: Array) -> Tensor:
        return cast(Tensor, norms).reshape(-1).to(self.device, self.dtype)

    def scalar(self, norm: Array) -> Tensor:
        return cast(Tensor, super().scalar(norm)).to(self.device)

    def grouped(self, grads: Grads) -> Groups:
        """By device and dtype, the positions and stored values of the gradients with elements."""
        groups: Groups = {}
        for position, grad in enumerate(grads):
            if grad is not None and (values := self.stored(grad)).numel():
                positions, members = groups.setdefault((grad.device, grad.dtype), ([], []))
                positions.append(position)
                members.append(values)
        return groups


class CompiledKernels(Kernels):
    """Plain formulas, for `torch.compile` to fuse."""

    storage: TorchStorage

    def norms(self, grads: Grads, p: float) -> Array:
        storage = self.storage
        narrow = (torch.float16, torch.bfloat16, torch.float32)
        fits = all(grad is None or grad.dtype in narrow for grad in grads)
        if not (p == 2 and fits and storage.dtype == torch.float64):
            return super().norms(grads, p)
        # No square of these overflows float64, so one pass is enough.
        zero = torch.zeros((), dtype=torch.float64, device=storage.device)
        sums = [zero if g is None else storage.stored(g).double().square().sum() for g in grads]
        return torch.stack([total.to(storage.device) for total in sums]).sqrt()


class ForeachKernels(Kernels):
    """For eager code on an accelerator: one call for each device and dtype, where there is one."""

    storage: TorchStorage

    def norms(self, grads: Grads, p: float) -> Array:
        storage = self.storage
        if p not in FOREACH_ORDERS:
            return super().norms(grads, p)
        norms: list[Array | None] = [None] * len(grads)
        for (_, dtype), (positions, values) in storage.grouped(grads).items():
            wide = torch.promote_types(dtype, torch.float32)
            found = torch.stack(_internals.foreach_norm(values, p, dtype=wide))
            found = found.to(storage.device, storage.dtype)
            if len(positions) == len(grads):
                return found
            for position, norm in zip(positions, found.unbind(), strict=True):
                norms[position] = norm
        zero = self.arrays.constant((0.0,), storage.dtype)[0]
        return storage.xp.stack([zero if norm is None else norm for norm in norms])

    def unit_norms(self, tensors: Sequence[Tensor], reduced: Sequence[Axes]) -> Array:
        storage = self.storage
        parts = [
            _unit_norms(storage, storage.dense(tensor), axes).reshape(-1).to(storage.device)
            for tensor, axes in zip(tensors, reduced, strict=True)
        ]
        return torch.cat(parts).to(storage.dtype)

    def scale(self, grads: Grads, factors: Array) -> list[Tensor | None]:
        for (device, dtype), (positions, values) in self.storage.grouped(grads).items():
            own = cast(Tensor, factors).to(device, factor_dtype(dtype))
            if len(own) == 1 and _scale_together(values, own):
                continue
            # On a device a 0-d factor would be rounded to a 16-bit gradient's dtype, where 1e-8
            # is 0. One with an axis is not.
            each = own.expand(len(grads)).split(1)
            with_axis = [value if value.ndim else value[None] for value in values]
            _internals.foreach_mul_(with_axis, [each[position] for position in positions])
        return list(grads)

    def scale_units(
        self, grads: Sequence[Tensor], reduced: Sequence[Axes], factors: Array
    ) -> list[Tensor]:
        # Cast once, and not for each tensor.
        widest = functools.reduce(torch.promote_types, {grad.dtype for grad in grads})
        return super().scale_units(grads, reduced, cast(Tensor, factors).to(factor_dtype(widest)))

    def _scale_units_of(self, grad: Tensor, factors: Array) -> Tensor:
        own = self.storage.at_stored(grad, factors)
        self.storage.stored(grad).mul_(own.to(factor_dtype(grad.dtype)))
        return grad

    def zero(self, grads: Grads, flag: Array) -> list[Tensor | None]:
        for _, values in self.storage.grouped(grads).values():
            own = self.storage.beside(flag[0], values[0])
            for value in values:
                value.masked_fill_(own, 0)
        return list(grads)

    def clamp(self, grads: Grads, limit: float, active: Array) -> list[Tensor | None]:
        super().clamp(clamp_real(self, grads, limit, active), limit, active)
        return list(grads)

    def rough_norms(self, tensors: Grads) -> Array:
        return self.norms(tensors, 2.0)

    def change_norms(self, new: Grads, old: Grads) -> Array:
        changes: list[Tensor | None] = [None] * len(new)
        for positions, starts in self.storage.grouped(old).values():
            ends = cast(list[Tensor], [new[position] for position in positions])
            for i, change in zip(positions, _internals.foreach_sub(ends, starts), strict=True):
                changes[i] = change
        return self.norms(changes, 2.0)

    def shrink_changes(self, new: Grads, old: Grads, factors: Array) -> list[Tensor | None]:
        for (device, dtype), (positions, starts) in self.storage.grouped(old).items():
            shares = cast(Tensor, factors).to(device, dtype).unbind()
            own = dict(zip(positions, starts, strict=True))
            packs, large = in_packs({i: cast(Tensor, new[i]) for i in positions})
            for i in large:
                _move_back(cast(Tensor, new[i]), own[i], shares[i])
            for pack in packs:
                ends = [cast(Tensor, new[i]).view(-1) for i in pack]
                end = torch.cat(ends)
                each = torch.cat([shares[i].expand(own[i].numel()) for i in pack])
                _move_back(end, torch.cat([own[i].reshape(-1) for i in pack]), each)
                _internals.foreach_copy_(ends, list(end.split([len(part) for part in ends])))
        return list(new)

    def dot_products(self, grads: Grads, weights: Sequence[Tensor], wanted: Array) -> Array:
        storage = self.storage
        zero = self.arrays.constant((0.0,), storage.dtype)[0]
        products: list[Array] = [zero] * len(grads)
        for (_, dtype), (positions, _) in storage.grouped(grads).items():
            own = {i: cast(Tensor, grads[i]) for i in positions}
            # In float16 the products would vanish.
            packs, large = in_packs(own) if dtype in _WITH_A_WIDE_RANGE else ([], positions)
            for i in large:
                beside = storage.at_stored(own[i], weights[i])
                products[i] = storage.scalar(storage.dot(storage.stored(own[i]), beside))
            for pack in packs:
                terms = _internals.foreach_mul([own[i] for i in pack], [weights[i] for i in pack])
                # There is no shared kernel for a sum, but one for the sum of magnitudes.
                magnitudes = self.norms(terms, 1.0)
                _internals.foreach_clamp_min_(terms, 0.0)
                sums = cast(Tensor, 2 * self.norms(terms, 1.0) - magnitudes)
                for i, product in zip(pack, sums.unbind(), strict=True):
                    products[i] = product
        return storage.xp.stack(products)


def group_by_device_and_dtype(
    tensors: Iterable[Tensor | None],
) -> dict[tuple[torch.device, torch.dtype], list[int]]:
    """Return the positions of the tensors that can share a kernel. A `None` is in no group."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for position, tensor in enumerate(tensors):
        if tensor is not None:
            groups.setdefault((tensor.device, tensor.dtype), []).append(position)
    return groups


def in_packs(tensors: dict[int, Tensor]) -> tuple[list[list[int]], list[int]]:
    """The positions of small ones, in packs that are worth a temporary copy, and of the others."""
    packs: list[list[int]] = []
    others = []
    filled = _PACK
    for position, tensor in tensors.items():
        size = tensor.numel()
        if size > _LARGEST_PACKED or tensor.layout != torch.strided or not tensor.is_contiguous():
            others.append(position)
            continue
        if filled + size > _PACK:
            packs.append([])
            filled = 0
        packs[-1].append(position)
        filled += size
    return packs, others


def _move_back(end: Tensor, start: Tensor, share: Tensor) -> None:
    # At a share of 1, lerp gives its end exactly.
    torch.where(share != 0, torch.lerp(start, end, share), start, out=end)


def _scale_together(values: list[Tensor], factor: Tensor) -> bool:
    """Scale tensors of one dtype with shared kernels, if there are any for it. Says if it did."""
    dtype = values[0].dtype
    if dtype == factor.dtype:
        _internals.foreach_mul_(values, factor[0])
    elif factor.device.type not in DEVICES_THAT_SHARE_KERNELS or len(values) == 1:
        return False
    elif dtype == torch.bfloat16:
        # The kernel takes only a bfloat16 factor. That is the upper half of a float32, and cutting
        # off the rest rounds down, so the limit still holds.
        _internals.foreach_mul_(values, factor.view(dtype)[int(sys.byteorder == "little")])
    elif dtype == torch.float16:
        # In float16 a factor of 1e-8 would be 0. GradScaler's kernel takes a float32 one.
        _internals.foreach_unscale_(values, torch.empty_like(factor), factor)
    else:
        return False
    return True


def native_unit_norms(storage: TorchStorage, values: Tensor, reduced: Axes) -> Tensor:
    return storage.collected(_unit_norms(storage, values, reduced))


def _unit_norms(storage: TorchStorage, values: Tensor, reduced: Axes) -> Tensor:
    if not reduced:  # PyTorch reads this as "all axes".
        return storage.widened(values).abs()
    wide = torch.promote_types(values.dtype, torch.float32)
    return cast(Tensor, torch.linalg.vector_norm(values, dim=reduced, dtype=wide))


def clamp_real(kernels: Kernels, grads: Grads, limit: float, active: Array) -> Grads:
    """Clamp the real gradients with PyTorch's own kernel, and return the complex ones."""
    xp = kernels.arrays.xp
    storage = cast(TorchStorage, kernels.storage)
    bounds = xp.where(active, filled_like(xp, xp.zeros(1), limit), math.inf)
    for (_, dtype), (positions, values) in storage.grouped(grads).items():
        if dtype.is_complex:
            continue
        highs = storage.beside(bounds, values[0]).to(dtype)
        lows = -highs
        for position, value in zip(positions, values, strict=True):
            if kernels.arrays.may_be_any(entry(active, position)):
                index = position if len(highs) > 1 else 0
                value.clamp_(lows[index], highs[index])
    return [grad if grad is not None and grad.is_complex() else None for grad in grads]
