"""Moving the bytes of tensors into a snapshot's slot and back."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from clipcore._guard._slots import FileSlot, Slot
from clipcore_torch._guard._peers import Peers
from clipcore_torch._guard._shares import Part, bytes_of

_LARGEST_PACKED = 2**20
_LARGEST_PACK = 2**24
_LARGEST_PINNED_BLOCK = 2**30
_MOST_WASTE = 1 / 64


def pinned_blocks(size: int) -> list[Tensor]:
    """Their sizes are powers of two, since PyTorch would round any other size up to one."""
    blocks, lacking = [], size
    while lacking > 0:
        length = min(1 << (lacking.bit_length() - 1), _LARGEST_PINNED_BLOCK)
        if length < lacking <= _MOST_WASTE * size:
            length *= 2
        blocks.append(torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=True))
        lacking -= length
    return blocks


class SideStreams:
    """Streams on which a snapshot leaves its devices while they run the next forward pass."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}
        self._sources: dict[torch.device, list[Tensor]] = {}
        """The tensors that are being read, whose memory must not be reused meanwhile."""

    @staticmethod
    def exist_on(device: torch.device) -> bool:
        return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "Stream")

    def reading(self, device: torch.device, sources: list[Tensor]) -> Any:
        """A context whose work starts once the device has done all that is queued."""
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


class Copies:
    """The bytes that this rank keeps of some tensors: its own whole, and a share of the others.

    Attributes:
        size: How many bytes that is.
        shared: The parts that the peers keep for one another.
    """

    _slot: Slot

    def __init__(self, tensors: Sequence[Tensor], shared: Sequence[Part], rank: int) -> None:
        self.shared = shared
        self._rank = rank
        self._forms = [(tensor.shape, tensor.dtype) for tensor in tensors]
        self._is_shared = {part.position for part in shared if rank in part.holders}
        kept = [part for part in shared if part.keeper == rank]
        kept += [
            Part(position, 0, tensor.nbytes, (rank,), rank)
            for position, tensor in enumerate(tensors)
            if tensor.numel() and position not in self._is_shared
        ]
        self._by_device: dict[torch.device, list[Part]] = {}
        for part in kept:
            self._by_device.setdefault(tensors[part.position].device, []).append(part)
        self._starts: dict[Part, int] = {}
        self.size = 0
        for part in (part for parts in self._by_device.values() for part in parts):
            self._starts[part] = self.size
            self.size += part.stop - part.start

    def save(self, tensors: Sequence[Tensor], slot: Slot, streams: SideStreams) -> None:
        """With pinned memory it returns at once, and `streams` must be asked before any write."""
        self._slot = slot
        is_pinned = all(isinstance(block, Tensor) for block in slot.blocks)
        is_pinned &= not isinstance(slot, FileSlot)
        for device, parts in self._by_device.items():
            is_queued = is_pinned and streams.exist_on(device)
            sources = [tensors[part.position] for part in parts]
            start = self._starts[parts[0]]
            with streams.reading(device, sources) if is_queued else contextlib.nullcontext():
                pieces = (
                    bytes_of(t)[p.start : p.stop] for t, p in zip(sources, parts, strict=True)
                )
                for pack in _in_packs(pieces):
                    _write(slot, start, pack, is_queued)
                    start += len(pack)

    def restore(self, targets: Sequence[Tensor | None], peers: Peers | None) -> bool:
        """Write into the targets that are not None. With `peers` it is a collective.

        Without them it leaves out the shared tensors, and returns whether none was asked for.
        """
        asked = {i: target for i, target in enumerate(targets) if target is not None}
        chosen = {i: t for i, t in asked.items() if peers or i not in self._is_shared}
        staged = {
            i: torch.empty(self._forms[i][0], dtype=self._forms[i][1], device=target.device)
            for i, target in chosen.items()
            if not (target.is_contiguous() and target.dtype == self._forms[i][1])
        }
        written = {i: bytes_of(target) for i, target in (chosen | staged).items()}
        for part in self._starts:
            if part.position in written and part.position not in self._is_shared:
                self._read(part, written[part.position])
        for part in self.shared if peers else ():
            assert peers is not None
            message = peers.empty_message(part.stop - part.start)
            if part.keeper == self._rank:
                self._read(part, message)
            peers.broadcast(message, part.keeper)
            if part.position in written and self._rank in part.holders:
                written[part.position][part.start : part.stop].copy_(message)
        for position, values in staged.items():
            chosen[position].copy_(values)
        return len(chosen) == len(asked)

    def _read(self, part: Part, target: Tensor) -> None:
        for place, view in self._slot.views(self._starts[part], len(target)):
            target[place].copy_(_as_tensor(view))


def _write(slot: Slot, start: int, content: Tensor, is_queued: bool) -> None:
    if isinstance(slot, FileSlot):
        for piece in content.split(_LARGEST_PACK):
            slot.write(start, piece.cpu().numpy())
            start += len(piece)
        return
    for place, view in slot.views(start, len(content)):
        _as_tensor(view).copy_(content[place], non_blocking=is_queued)


def _as_tensor(view: Any) -> Tensor:
    return view if isinstance(view, Tensor) else torch.from_numpy(view)


def _in_packs(pieces: Iterator[Tensor]) -> Iterator[Tensor]:
    """Join small neighbours, since each transfer costs a launch."""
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
