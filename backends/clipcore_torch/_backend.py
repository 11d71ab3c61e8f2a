"""In-place operations on PyTorch gradients that never read a value on the host."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from clipcore._backend import Backend, entry
from clipcore._numerics import filled_like
from clipcore_torch._namespace import TorchNamespace

Grads = Sequence[Tensor | None]


def statistics_dtype(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda", "meta") else torch.float32


def factor_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32).to_real()


class TorchBackend(Backend):
    """Plain formulas, for `torch.compile` to fuse. The eager back ends refine it."""

    def __init__(self, device: torch.device) -> None:
        dtype = statistics_dtype(device)
        super().__init__(TorchNamespace(device, dtype), dtype)
        self.device = device

    def is_sparse(self, tensor: Tensor | None) -> bool:
        return tensor is not None and tensor.layout != torch.strided

    def stored(self, tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            return tensor
        if tensor.is_sparse and not tensor.is_coalesced():
            tensor.copy_(tensor.coalesce())
        return tensor.values()

    def with_stored(self, tensor: Tensor, values: Tensor) -> Tensor:
        self.stored(tensor).copy_(values)
        return tensor

    def dense(self, tensor: Tensor) -> Tensor:
        if tensor.layout not in (torch.strided, torch.sparse_coo):
            raise ValueError(f"agc takes dense and sparse COO tensors, not {tensor.layout}")
        return tensor.to_dense() if tensor.is_sparse else tensor

    def at_stored(self, tensor: Tensor, factors: Tensor) -> Tensor:
        if not tensor.is_sparse:
            return factors
        return factors.to(tensor.device).expand(tensor.shape)[tuple(tensor.indices())]

    def widened(self, values: Tensor) -> Tensor:
        return values.to(torch.promote_types(values.dtype, torch.float32))

    def norms(self, grads: Grads, p: Any) -> Any:
        narrow = (torch.float16, torch.bfloat16, torch.float32)
        fits = all(grad is None or grad.dtype in narrow for grad in grads)
        if not (p == 2 and fits and self.dtype == torch.float64):
            return super().norms(grads, p)
        # No square of these overflows float64, so one pass is enough.
        zero = self.xp.zeros(())
        sums = [zero if g is None else self.stored(g).double().square().sum() for g in grads]
        return torch.stack([total.to(self.device) for total in sums]).sqrt()

    def unit_norms(self, values: Tensor, reduced: tuple[int, ...]) -> Any:
        return super().unit_norms(values, reduced).to(self.device)

    def _scalar(self, norm: Tensor) -> Any:
        return super()._scalar(norm).to(self.device)

    def _product(self, values: Tensor, factors: Tensor) -> Tensor:
        return values * factors.to(values.device, values.dtype)

    def _replaced(self, grad: Tensor, flags: Tensor, values: Tensor) -> Any:
        return super()._replaced(grad, flags.to(grad.device), values)


class EagerBackend(TorchBackend):
    """For accelerators: `foreach` kernels, one call for each device and dtype."""

    def norms(self, grads: Grads, p: Any) -> Any:
        if p not in (1, 2, math.inf):
            return Backend.norms(self, grads, p)
        norms = [self.xp.zeros(())] * len(grads)
        for (_, dtype), (positions, values) in self.grouped(grads).items():
            wide = torch.promote_types(dtype, torch.float32)
            found = torch.stack(torch._foreach_norm(values, p, dtype=wide))
            found = found.to(self.device, self.dtype)
            if len(positions) == len(grads):
                return found
            for position, norm in zip(positions, found.unbind(), strict=True):
                norms[position] = norm
        return torch.stack(norms)

    def scale(self, grads: Grads, factors: Tensor) -> list[Any]:
        for (device, dtype), (positions, values) in self.grouped(grads).items():
            own = factors.to(device, factor_dtype(dtype))
            if len(own) == 1 and own.dtype == dtype:
                torch._foreach_mul_(values, own[0])
                continue
            # On a device a 0-d factor would be rounded to a 16-bit gradient's dtype, where 1e-8
            # is 0. One with an axis is not.
            each = own.expand(len(grads)).split(1)
            with_axis = [value if value.ndim else value[None] for value in values]
            torch._foreach_mul_(with_axis, [each[position] for position in positions])
        return list(grads)

    def unit_norms(self, values: Tensor, reduced: tuple[int, ...]) -> Any:
        if not reduced:
            return super().unit_norms(values, reduced)
        wide = torch.promote_types(values.dtype, torch.float32)
        norms = torch.linalg.vector_norm(values, dim=reduced, dtype=wide)
        return norms.reshape(-1).to(self.device, self.dtype)

    def clamp(self, grads: Grads, limit: Any, active: Tensor) -> list[Any]:
        bounds = torch.where(active, filled_like(self.xp, self.xp.zeros(1), limit), math.inf)
        for (device, dtype), (positions, values) in self.grouped(grads).items():
            highs = bounds.to(device, dtype.to_real())
            lows = -highs
            for position, value in zip(positions, values, strict=True):
                if dtype.is_complex:
                    super().clamp([value], limit, entry(active, position)[None])
                elif self.may_be_any(entry(active, position)):
                    value.clamp_(entry(lows, position), entry(highs, position))
        return list(grads)

    def zero(self, grads: Grads, flag: Tensor) -> list[Any]:
        for (device, _), (_, values) in self.grouped(grads).items():
            own = flag[0].to(device)
            for value in values:
                value.masked_fill_(own, 0)
        return list(grads)

    def _multiplied(self, grad: Tensor, factors: Tensor) -> Tensor:
        self.stored(grad).mul_(factors.to(grad.device, factor_dtype(grad.dtype)))
        return grad

    def grouped(
        self, grads: Grads
    ) -> dict[tuple[torch.device, torch.dtype], tuple[list[int], list[Tensor]]]:
        """The positions and stored values of the gradients that have elements."""
        groups: dict[tuple[torch.device, torch.dtype], tuple[list[int], list[Tensor]]] = {}
        for position, grad in enumerate(grads):
            if grad is not None and (values := self.stored(grad)).numel():
                positions, members = groups.setdefault((grad.device, grad.dtype), ([], []))
                positions.append(position)
                members.append(values)
        return groups
