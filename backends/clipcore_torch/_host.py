"""Running the statistics in NumPy while the gradients stay in PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from clipcore._backend import Backend, Units
from clipcore._numpy import NumPyBackend
from clipcore._types import Array, Axes
from clipcore_torch._backend import Grads


class HostBackend(NumPyBackend):
    """For the CPU, where a small operation costs several times less in NumPy."""

    def __init__(self, tensors: Backend) -> None:
        super().__init__()
        self._tensors = tensors

    def is_sparse(self, tensor: Tensor | None) -> bool:
        return self._tensors.is_sparse(tensor)

    def norms(self, grads: Grads, p: Any) -> Array:
        return self._tensors.norms(grads, p).numpy()

    def scale(self, grads: Grads, factors: Array) -> list[Any]:
        return self._tensors.scale(grads, torch.from_numpy(factors))

    def zero(self, grads: Grads, flag: Array) -> list[Any]:
        return self._tensors.zero(grads, torch.from_numpy(flag))

    def clamp(self, grads: Grads, limit: Any, active: Array) -> list[Any]:
        return self._tensors.clamp(grads, limit, torch.from_numpy(active))

    def moments(self, grads: Grads) -> tuple[list[Array], Array, Array]:
        means, deviations, sizes = self._tensors.moments(grads)
        return means, deviations.numpy(), sizes.numpy()

    def center_and_scale(
        self, grads: Grads, means: Sequence[Array], factors: Array, active: Array
    ) -> list[Any]:
        vectors = torch.from_numpy(factors), torch.from_numpy(active)
        return self._tensors.center_and_scale(grads, means, *vectors)

    def units(
        self, grads: Grads, params: Sequence[Tensor], reduced: Sequence[Axes], active: Array
    ) -> Units:
        units = self._tensors.units(grads, params, reduced, torch.from_numpy(active))
        return Units(*(vector.numpy() for vector in units))

    def scale_units(self, grads: Grads, reduced: Sequence[Axes], factors: Array) -> list[Any]:
        return self._tensors.scale_units(grads, reduced, torch.from_numpy(factors))
