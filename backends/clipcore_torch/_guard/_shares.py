"""Dividing the tensors that several ranks hold among them, so that each byte is kept once.

Replicas are recognised by their contents, at every snapshot. That needs no knowledge of DDP, HSDP
or ZeRO, and a tensor that differs between the ranks, for whatever reason, is never mixed up.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clipcore_torch._guard._peers import Peers

_SMALLEST_SHARED = 64
_LARGEST_PART = 2**26
_LARGEST_STACK = 2**24
_LEAST_SAVING = 0.1
"""Under this share of all bytes nothing is divided, since equal shards are then a coincidence."""
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Part(NamedTuple):
    """Some bytes of the tensor at `position`, which the `holders` have and the `keeper` saves."""

    position: int
    start: int
    stop: int
    holders: tuple[int, ...]
    keeper: int


def bytes_of(tensor: Tensor) -> Tensor:
    """A view of a contiguous tensor, and a copy of any other."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def shared_parts(tensors: Sequence[Tensor], peers: Peers) -> list[Part]:
    """A collective, whose result is the same on all peers. It waits for the device."""
    padding = [0] * (int(peers.largest(len(tensors))) - len(tensors))
    row = [*_checksums(tensors), *padding, *(tensor.nbytes for tensor in tensors), *padding]
    return divide(*np.split(peers.table(row), 2, axis=1))


def divide(checksums: NDArray[np.int64], sizes: NDArray[np.int64]) -> list[Part]:
    """Give ranks equal shares of their equal tensors. Rows are ranks, and columns are tensors."""
    by_holders: dict[tuple[int, ...], list[tuple[int, int]]] = defaultdict(list)
    for position, column in enumerate(checksums.T):
        values, counts = np.unique(column[column != 0], return_counts=True)
        for value in values[counts > 1]:
            holders = tuple(np.flatnonzero(column == value).tolist())
            by_holders[holders].append((position, int(sizes[holders[0], position])))

    parts = []
    for holders, tensors in by_holders.items():
        share, done = math.ceil(sum(size for _, size in tensors) / len(holders)), 0
        for position, size in tensors:
            start = 0
            while start < size:
                length = min(size - start, share - done % share, _LARGEST_PART)
                parts.append(Part(position, start, start + length, holders, holders[done // share]))
                start += length
                done += length
    saving = sum((part.stop - part.start) * (len(part.holders) - 1) for part in parts)
    return parts if saving >= _LEAST_SAVING * sizes.sum() else []


def _checksums(tensors: Sequence[Tensor]) -> list[int]:
    """A hash of each tensor's bits, or 0 for one that is too small to share."""
    by_form: dict[tuple[torch.device, torch.dtype, int], list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        if tensor.nbytes >= _SMALLEST_SHARED:
            by_form[tensor.device, tensor.dtype, tensor.nbytes].append(position)
    checksums = [0] * len(tensors)
    for (_, dtype, size), positions in by_form.items():
        count = max(_LARGEST_STACK // size, 1)
        for first in range(0, len(positions), count):
            chosen = positions[first : first + count]
            rows = [bytes_of(tensors[position]) for position in chosen]
            stack = rows[0][None] if len(rows) == 1 else torch.stack(rows)
            sums = _sums_of_bits(stack.view(_INTEGERS[min(dtype.itemsize, 4)]))
            for position, own in zip(chosen, sums, strict=True):
                digest = hashlib.blake2b(f"{dtype} {size}".encode() + own.tobytes(), digest_size=7)
                checksums[position] = int.from_bytes(digest.digest()) + 1
    return checksums


def _sums_of_bits(stack: Tensor) -> NDArray[np.int32]:
    """Lay each row out as a square, and take the sums along both of its axes, which wrap around."""
    width = math.isqrt(stack.shape[1]) | 1  # It is odd, so that flipping every sign changes a sum.
    whole = stack.shape[1] // width * width
    squares = stack[:, :whole].unflatten(1, (-1, width))
    sums = [squares.sum(axis, dtype=stack.dtype) for axis in (1, 2)]
    return torch.cat([*sums, stack[:, whole:]], 1).cpu().numpy()
