"""Copies of tensors that are off the device: in host memory, or in a file that is mapped to it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from clipcore._adapter import Folder, on_disk, require_memory
from clipcore_torch._compute._internals import foreach_copy_
from clipcore_torch._compute._kernels import in_packs
from clipcore_torch._compute._scratch import empty_on_the_host, is_plain_on_the_host
from clipcore_torch._compute._transfer import Arrival


def copies_of(tensors: Sequence[Tensor], folder: Folder) -> list[Tensor]:
    """Copy tensors, or raise `OSError` on a full disk and `MemoryError` on too little memory.

    The copies may still be under way. The device itself can read them at once, and the host only
    after it has waited for that.
    """
    chosen = [i for i, tensor in enumerate(tensors) if folder and _has_plain_bytes(tensor)]
    mapped = dict(zip(chosen, _mapped([tensors[i] for i in chosen], folder), strict=True))
    size = size_of([tensor for i, tensor in enumerate(tensors) if i not in mapped])
    require_memory(size)
    # PyTorch rounds pinned memory up to a power of two.
    is_pinned = not all(tensor.is_cpu for tensor in tensors) and _fits(2 * size)
    try:
        copies = mapped | _packed(
            {i: t for i, t in enumerate(tensors) if i not in mapped}, is_pinned
        )
        return [
            copies[i] if i in copies else _on_the_host(t, is_pinned) for i, t in enumerate(tensors)
        ]
    except RuntimeError as error:  # PyTorch has no class for the host's allocator failing.
        if "allocate" not in str(error):
            raise
        raise MemoryError("the host could not allocate memory") from error


def size_of(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _fits(size: int) -> bool:
    try:
        require_memory(size)
    except MemoryError:
        return False
    return True


def _packed(tensors: dict[int, Tensor], is_pinned: bool) -> dict[int, Tensor]:
    """Copy the tensors that can share one allocation on a CPU, or one transfer from elsewhere."""
    by_kind: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
    for position, tensor in tensors.items():
        is_packed = is_plain_on_the_host(tensor) or not tensor.is_cpu
        if is_packed and tensor.is_floating_point() and tensor.itemsize > 1:
            by_kind.setdefault((tensor.device, tensor.dtype), {})[position] = tensor
    copies: dict[int, Tensor] = {}
    for (device, dtype), own in by_kind.items():
        for pack in [list(own)] if device.type == "cpu" else in_packs(own)[0]:
            flat = [own[i].view(-1) for i in pack]
            if device.type == "cpu":
                parts = (
                    empty_on_the_host(size_of(flat)).view(dtype).split([*map(Tensor.numel, flat)])
                )
                foreach_copy_(parts, flat)
            else:
                parts = _on_the_host(torch.cat(flat), is_pinned).split([*map(Tensor.numel, flat)])
            copies |= {i: part.view_as(own[i]) for i, part in zip(pack, parts, strict=True)}
    return copies


def _on_the_host(tensor: Tensor, is_pinned: bool) -> Tensor:
    is_queued = is_pinned and Arrival.can_be_awaited(tensor.device)
    return tensor.to("cpu", copy=True, non_blocking=is_queued)


def _has_plain_bytes(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and tensor.numel() > 0


def _mapped(tensors: Sequence[Tensor], folder: Folder) -> list[Tensor]:
    if not tensors:
        return []
    contents = (t.cpu().contiguous().view(-1).view(torch.uint8).numpy() for t in tensors)
    return [
        torch.from_numpy(content).view(tensor.dtype).view(tensor.shape)
        for tensor, content in zip(tensors, on_disk(contents, folder), strict=True)
    ]
