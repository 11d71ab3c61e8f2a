"""Estimating how far weights move from a few of their elements, so that none has to be copied."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from clipcore import Array
from clipcore._ops import Ops
from clipcore_torch._compute._internals import foreach_mul_
from clipcore_torch._compute._kernels import has_no_gaps

_SIZE = 256


class Sample:
    """Of the weights at `positions`, before the optimizer moves them."""

    def __init__(self, weights: Sequence[Tensor], positions: Sequence[int]) -> None:
        by_kind: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for i in positions:
            by_kind.setdefault((weights[i].device, weights[i].dtype), []).append(i)
        self._before = [(own, gathered(weights, own)) for own in by_kind.values()]

    def change_norms(self, ops: Ops, weights: Sequence[Tensor]) -> Array:
        """An estimate for this rank's part of each, and 0 for the other weights."""
        changes: list[Tensor | None] = [None] * len(weights)
        for positions, before in self._before:
            sizes, strides = zip(*(count_and_stride(weights[i]) for i in positions), strict=True)
            parts = (gathered(weights, positions) - before).split(sizes)
            foreach_mul_(parts, [math.sqrt(stride) for stride in strides])
            for position, part in zip(positions, parts, strict=True):
                changes[position] = part
        return ops.kernels.rough_norms(changes)


def count_and_stride(tensor: Tensor, size: int = _SIZE) -> tuple[int, int]:
    """The stride is odd, so that it does not keep to a few columns."""
    stride = tensor.numel() // size | 1
    return tensor.numel() // stride, stride


def can_be_sampled_together(first: Tensor, second: Tensor) -> bool:
    """Whether `gathered` takes the same elements of both."""
    if first.is_contiguous() and second.is_contiguous():
        return first.numel() == second.numel()
    return first.stride() == second.stride()


@torch.no_grad()
def gathered(tensors: Sequence[Any], positions: Sequence[int], size: int = _SIZE) -> Tensor:
    """Join about `size` evenly spaced elements of each of the chosen tensors."""
    views = []
    for tensor in (tensors[i] for i in positions):
        count, stride = count_and_stride(tensor, size)
        dense = tensor if tensor.is_contiguous() or has_no_gaps(tensor) else tensor.contiguous()
        views.append(dense.as_strided((count,), (stride,)))
    return torch.cat(views)
