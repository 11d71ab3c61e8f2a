"""Moving the bytes of tensors into a snapshot's memory and back.

Where several ranks hold equal tensors, each keeps only a part. Replicas are recognised by their
contents, at every snapshot. That needs no knowledge of DDP, HSDP or ZeRO, and a tensor that differs
between the ranks, for whatever reason, is never mixed up.
"""

import contextlib
import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clipcore._guard._snapshot_memory import SnapshotFile, SnapshotMemory
from clipcore._guard._tensor_parts import TensorPart, divide_replicas
from clipcore_torch._guard._rank_group import RankGroup

# These sizes are in bytes.
_LARGEST_PACKED = 2**20
_LARGEST_PACK = 2**24
_LARGEST_PINNED_BLOCK = 2**30
_SMALLEST_DIVIDED = 64

_MOST_WASTE = 1 / 64
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def allocate_pinned(size: int) -> list[Tensor]:
    """Return pinned blocks whose sizes are powers of two, to which PyTorch would round them up."""
    blocks, lacking = [], size
    while lacking > 0:
        length = min(1 << (lacking.bit_length() - 1), _LARGEST_PINNED_BLOCK)
        if length < lacking <= _MOST_WASTE * size:
            length *= 2
        blocks.append(torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=True))
        lacking -= length
    return blocks


def has_streams(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "Stream")


class SideStreams:
    """The streams on which a snapshot leaves its devices while they run the next forward pass."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}
        self._sources: dict[torch.device, list[Tensor]] = {}
        """The tensors that are being read, whose memory must not be reused meanwhile."""

    def start_reading(self, device: torch.device, sources: list[Tensor]) -> Any:
        """Return a context whose work starts once the device has done all that is queued."""
        module = getattr(torch, device.type)
        if device not in self._streams:
            self._streams[device] = module.Stream(device)
        self._streams[device].wait_stream(module.current_stream(device))
        self._sources.setdefault(device, []).extend(sources)
        return module.stream(self._streams[device])

    def before_writing(self) -> None:
        """Have each device finish the copies before its next work. The host does not wait."""
        for device in list(self._sources):
            getattr(torch, device.type).current_stream(device).wait_stream(self._streams[device])
            del self._sources[device]

    def finish(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()
        self._sources = {}


class TensorCopies:
    """The bytes that this rank keeps: the whole of its own tensors, and its parts of replicas.

    Attributes:
        size: The number of those bytes.
        divided: All ranks' parts of the replicas, which they keep for one another.
    """

    _memory: SnapshotMemory

    def __init__(self, tensors: Sequence[Tensor], divided: Sequence[TensorPart], rank: int) -> None:
        self.divided = divided
        self._rank = rank
        self._shapes = [tensor.shape for tensor in tensors]
        self._dtypes = [tensor.dtype for tensor in tensors]
        self._replicas = {part.position for part in divided if rank in part.holders}
        parts = [part for part in divided if part.keeper == rank]
        parts += [
            TensorPart(position, 0, tensor.nbytes, (rank,), rank)
            for position, tensor in enumerate(tensors)
            if tensor.numel() and position not in self._replicas
        ]
        self._by_device: dict[torch.device, list[TensorPart]] = {}
        for part in parts:
            self._by_device.setdefault(tensors[part.position].device, []).append(part)
        self._offsets: dict[TensorPart, int] = {}
        self.size = 0
        for part in (part for on_device in self._by_device.values() for part in on_device):
            self._offsets[part] = self.size
            self.size += part.stop - part.start

    def save(self, tensors: Sequence[Tensor], memory: SnapshotMemory, streams: SideStreams) -> None:
        """Copy the parts into `memory`.

        If the memory is pinned this returns at once, and `streams.before_writing` must be called
        before any of the tensors is written.
        """
        self._memory = memory
        is_pinned = all(isinstance(block, Tensor) for block in memory.blocks)
        is_pinned &= not isinstance(memory, SnapshotFile)
        for device, parts in self._by_device.items():
            is_async = is_pinned and has_streams(device)
            sources = [tensors[part.position] for part in parts]
            pieces = map(_get_bytes, sources, parts)
            offset = self._offsets[parts[0]]
            with streams.start_reading(device, sources) if is_async else contextlib.nullcontext():
                for pack in _join_small_neighbours(pieces):
                    _write(memory, offset, pack, is_async)
                    offset += len(pack)

    def restore(self, targets: Sequence[Tensor | None], ranks: RankGroup | None) -> bool:
        """Write into the targets that are not None, and return whether all could be written.

        With `ranks` this is a collective. Without them it leaves out the replicas.
        """
        wanted = {i: target for i, target in enumerate(targets) if target is not None}
        chosen = {i: target for i, target in wanted.items() if ranks or i not in self._replicas}
        # A target with other strides or another dtype gets its values through a temporary tensor.
        temporary = {
            i: torch.empty(self._shapes[i], dtype=self._dtypes[i], device=target.device)
            for i, target in chosen.items()
            if not (target.is_contiguous() and target.dtype == self._dtypes[i])
        }
        written = {i: _as_bytes(target) for i, target in (chosen | temporary).items()}
        for part in self._offsets:
            if part.position in written and part.position not in self._replicas:
                self._read(part, written[part.position])
        if ranks is not None:
            for part in self.divided:
                message = ranks.empty_message(part.stop - part.start)
                if part.keeper == self._rank:
                    self._read(part, message)
                ranks.broadcast(message, part.keeper)
                if part.position in written and self._rank in part.holders:
                    written[part.position][part.start : part.stop].copy_(message)
        for position, values in temporary.items():
            chosen[position].copy_(values)
        return len(chosen) == len(wanted)

    def _read(self, part: TensorPart, target: Tensor) -> None:
        for place, view in self._memory.views(self._offsets[part], len(target)):
            target[place].copy_(_as_tensor(view))


def _write(memory: SnapshotMemory, offset: int, content: Tensor, is_async: bool) -> None:
    if isinstance(memory, SnapshotFile):
        for piece in content.split(_LARGEST_PACK):
            memory.write(offset, piece.cpu().numpy())
            offset += len(piece)
        return
    for place, view in memory.views(offset, len(content)):
        _as_tensor(view).copy_(content[place], non_blocking=is_async)


def _as_tensor(view: Any) -> Tensor:
    return view if isinstance(view, Tensor) else torch.from_numpy(view)


def _get_bytes(tensor: Tensor, part: TensorPart) -> Tensor:
    whole = _as_bytes(tensor)
    return whole if part.stop - part.start == tensor.nbytes else whole[part.start : part.stop]


def _as_bytes(tensor: Tensor) -> Tensor:
    """Return a view of a contiguous tensor's bytes, and a copy of any other's."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _join_small_neighbours(pieces: Iterator[Tensor]) -> Iterator[Tensor]:
    """Join small pieces, since each transfer costs a launch.

    The pieces stay in their order, which is that of the memory. They are also taken one at a time,
    since each may be a temporary copy.
    """
    pack: list[Tensor] = []
    filled = 0
    for piece in pieces:
        size = piece.numel()
        if pack and (size > _LARGEST_PACKED or filled + size > _LARGEST_PACK):
            yield torch.cat(pack)
            pack, filled = [], 0
        if size > _LARGEST_PACKED:
            yield piece
        else:
            pack.append(piece)
            filled += size
    if pack:
        yield torch.cat(pack)


def find_replicated_parts(tensors: Sequence[Tensor], ranks: RankGroup) -> list[TensorPart]:
    """Divide the ranks' equal tensors among them, in a collective that waits for the device."""
    padding = [0] * (int(ranks.max_over_ranks(len(tensors))) - len(tensors))
    row = [*_compute_checksums(tensors), *padding, *(each.nbytes for each in tensors), *padding]
    return divide_replicas(*np.split(ranks.gather(row), 2, axis=1))


def _compute_checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Return a hash of each tensor's bits, or 0 for a tensor that is too small to divide."""
    stackable: dict[tuple[torch.device, torch.dtype, int], list[int]] = {}
    for position, tensor in enumerate(tensors):
        if tensor.nbytes >= _SMALLEST_DIVIDED:
            stackable.setdefault((tensor.device, tensor.dtype, tensor.nbytes), []).append(position)
    checksums = [0] * len(tensors)
    for (_, dtype, size), positions in stackable.items():
        count = max(_LARGEST_PACK // size, 1)
        for first in range(0, len(positions), count):
            chosen = positions[first : first + count]
            rows = [_as_bytes(tensors[position]) for position in chosen]
            stack = rows[0][None] if len(rows) == 1 else torch.stack(rows)
            all_sums = _sum_bits(stack.view(_INTEGERS[min(dtype.itemsize, 4)]))
            for position, sums in zip(chosen, all_sums, strict=True):
                digest = hashlib.blake2b(f"{dtype} {size}".encode() + sums.tobytes(), digest_size=7)
                checksums[position] = int.from_bytes(digest.digest()) + 1
    return checksums


def _sum_bits(stack: Tensor) -> NDArray[np.int32]:
    """Lay each row out as a square, and take the sums along both of its axes, which wrap around."""
    width = math.isqrt(stack.shape[1]) | 1  # It is odd, so that flipping every sign changes a sum.
    whole = stack.shape[1] // width * width
    squares = stack[:, :whole].unflatten(1, (-1, width))
    sums = [squares.sum(axis, dtype=stack.dtype) for axis in (1, 2)]
    return torch.cat([*sums, stack[:, whole:]], 1).cpu().numpy()
