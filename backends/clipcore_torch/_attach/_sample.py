"""Estimating how far weights move from a few of their elements, so that none has to be copied."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from clipcore import Array
from clipcore._adapter import Ops
from clipcore_torch._compute._internals import foreach_mul_
from clipcore_torch._compute._kernels import has_no_gaps

_SIZE = 256


class Sample:
    """Of the weights at `positions`, before the optimizer moves them."""

    def __init__(self, weights: Sequence[Tensor], positions: Sequence[int]) -> None:
        by_kind: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for i in positions:
            by_kind.setdefault((weights[i].device, weights[i].dtype), []).append(i)
        self._before = [(own, _gathered(weights, own)) for own in by_kind.values()]

    def change_norms(self, ops: Ops, weights: Sequence[Tensor]) -> Array:
        """An estimate for this rank's part of each, and 0 for the other weights."""
        changes: list[Tensor | None] = [None] * len(weights)
        for positions, before in self._before:
            sizes, strides = zip(*(_count_and_stride(weights[i]) for i in positions), strict=True)
            parts = (_gathered(weights, positions) - before).split(sizes)
            foreach_mul_(parts, [math.sqrt(stride) for stride in strides])
            for position, part in zip(positions, parts, strict=True):
                changes[position] = part
        return ops.kernels.rough_norms(changes)


def _count_and_stride(weight: Tensor) -> tuple[int, int]:
    """The stride is odd, so that it does not keep to a few columns."""
    size = weight.numel()
    stride = size // _SIZE | 1
    return size // stride, stride


@torch.no_grad()
def _gathered(weights: Sequence[Tensor], positions: Sequence[int]) -> Tensor:
    views = []
    for weight in (weights[i] for i in positions):
        count, stride = _count_and_stride(weight)
        dense = weight if weight.is_contiguous() or has_no_gaps(weight) else weight.contiguous()
        views.append(dense.as_strided((count,), (stride,)))
    return torch.cat(views)
