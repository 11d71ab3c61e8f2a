"""Copies of tensors that are off the device: in host memory, or in a file that is mapped to it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from clipcore._adapter import Folder, on_disk, require_memory


def copies_of(tensors: Sequence[Tensor], folder: Folder) -> list[Tensor]:
    """It raises `OSError` if the disk is full, and `MemoryError` if the host's memory would be."""
    chosen = [i for i, tensor in enumerate(tensors) if folder and _has_plain_bytes(tensor)]
    mapped = dict(zip(chosen, _mapped([tensors[i] for i in chosen], folder), strict=True))
    require_memory(size_of([tensor for i, tensor in enumerate(tensors) if i not in mapped]))
    try:
        return [mapped[i] if i in mapped else t.to("cpu", copy=True) for i, t in enumerate(tensors)]
    except RuntimeError as error:  # PyTorch has no class for the host's allocator failing.
        if "allocate" not in str(error):
            raise
        raise MemoryError("the host could not allocate memory") from error


def size_of(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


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
