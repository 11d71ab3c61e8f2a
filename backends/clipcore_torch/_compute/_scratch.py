"""Copies of weights for the length of one update."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from clipcore_torch._compute._internals import foreach_copy_

_ALIGNMENT = 64


def empty_on_the_host(size: int) -> Tensor:
    """Bytes. On Linux, NumPy asks for huge pages from 4 MiB on, which fill five times as fast."""
    return torch.from_numpy(np.empty(max(size, 1), np.uint8))[:size]


def is_plain_on_the_host(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and tensor.is_cpu and tensor.is_contiguous()


class Scratch:
    """On a CPU it keeps its memory from step to step, as fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self.free()

    def free(self) -> None:
        self._memory: Tensor | None = None
        self._views: dict[Hashable, Tensor] = {}

    def copies_of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Each on its own device. They last until the next call."""
        places: list[tuple[int, torch.dtype, torch.Size] | None] = []
        size = 0
        for tensor in tensors:
            is_kept = is_plain_on_the_host(tensor)
            places.append((size, tensor.dtype, tensor.shape) if is_kept else None)
            size += is_kept * math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
        if self._memory is None or size > len(self._memory) or len(self._views) > 10**5:
            self.free()
            self._memory = empty_on_the_host(size)

        copies = []
        by_kind: dict[Hashable, tuple[list[Tensor], list[Tensor]]] = {}
        for tensor, place in zip(tensors, places, strict=True):
            if place is None:
                copy = torch.empty_like(tensor)
            elif (known := self._views.get(place)) is not None:
                copy = known
            else:
                content = self._memory[place[0] : place[0] + tensor.nbytes]
                copy = self._views[place] = content.view(tensor.dtype).view(tensor.shape)
            copies.append(copy)
            # On an accelerator, those of one dtype share their launches.
            targets, sources = by_kind.setdefault(place is None and _kind(tensor), ([], []))
            targets.append(copy)
            sources.append(tensor)
        for targets, sources in by_kind.values():
            foreach_copy_(targets, sources)
        return copies


def _kind(tensor: Tensor) -> Hashable:
    return tensor.device, tensor.dtype
