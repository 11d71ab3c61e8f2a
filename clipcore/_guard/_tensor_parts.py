"""Choosing the part of a tensor that a guard copies, where the whole would cost too much.

A *sample* is a few evenly spaced elements, from which a change is estimated. A `TensorPart` is the
range of bytes that one rank keeps in a snapshot, of a tensor that several ranks hold.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_LARGEST_PART = 2**26
_LEAST_SAVING = 0.1
"""Nothing is divided to save a smaller share of all bytes: equal shards are then a coincidence."""


def choose_sample(length: int, size: int) -> tuple[int, int]:
    """Return the count and the stride of about `size` elements out of `length`.

    The stride is odd, so that the sample of a matrix does not keep to a few columns.
    """
    stride = length // size | 1
    return length // stride, stride


class TensorPart(NamedTuple):
    """Some bytes of the tensor at `position`. All `holders` have them, and `keeper` saves them."""

    position: int
    start: int
    stop: int
    holders: tuple[int, ...]
    keeper: int


def divide_replicas(checksums: NDArray[np.int64], sizes: NDArray[np.int64]) -> list[TensorPart]:
    """Divide equal tensors evenly among the ranks that hold them, so that each byte is kept once.

    Args:
        checksums: A row for each rank and a column for each tensor. A tensor whose checksum is 0 is
            never divided.
        sizes: The tensors' sizes in bytes, in the same arrangement.
    """
    by_holders: dict[tuple[int, ...], list[tuple[int, int]]] = defaultdict(list)
    for position, column in enumerate(checksums.T):
        values, counts = np.unique(column[column != 0], return_counts=True)
        for value in values[counts > 1]:
            holders = tuple(np.flatnonzero(column == value).tolist())
            by_holders[holders].append((position, int(sizes[holders[0], position])))

    parts = []
    for holders, tensors in by_holders.items():
        per_rank = math.ceil(sum(size for _, size in tensors) / len(holders))
        assigned = 0
        for position, size in tensors:
            start = 0
            while start < size:
                length = min(size - start, per_rank - assigned % per_rank, _LARGEST_PART)
                keeper = holders[assigned // per_rank]
                parts.append(TensorPart(position, start, start + length, holders, keeper))
                start += length
                assigned += length
    saving = sum((part.stop - part.start) * (len(part.holders) - 1) for part in parts)
    return parts if saving >= _LEAST_SAVING * sizes.sum() else []
