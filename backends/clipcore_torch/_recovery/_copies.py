"""Copies of tensors that are off the device: in host memory, or in a file that is mapped to it."""

import itertools
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

Folder: TypeAlias = str | os.PathLike[str] | None

_ALIGNMENT = 64
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = [
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
]
"""For each of the two versions: a container's limit, and where to find what it cannot free."""


def copies_of(tensors: Sequence[Tensor], folder: Folder) -> list[Tensor]:
    """It raises `OSError` if the disk is full, and `MemoryError` if the host's memory would be."""
    on_disk = [i for i, tensor in enumerate(tensors) if folder and _has_plain_bytes(tensor)]
    mapped = dict(zip(on_disk, _mapped([tensors[i] for i in on_disk], folder), strict=True))
    require_memory(size_of([tensor for i, tensor in enumerate(tensors) if i not in mapped]))
    try:
        return [mapped[i] if i in mapped else t.to("cpu", copy=True) for i, t in enumerate(tensors)]
    except RuntimeError as error:  # PyTorch has no class for the host's allocator failing.
        if "allocate" not in str(error):
            raise
        raise MemoryError("the host could not allocate memory") from error


def size_of(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def require_memory(size: int) -> None:
    """All ranks of a machine copy at once, and data loaders and checkpoints need room too."""
    needed = size * int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("SLURM_GPUS_ON_NODE", 1)))
    if size and needed > (free := _free_memory()) / 2:
        raise MemoryError(
            f"they need {needed / 2**20:,.0f} MiB, over half of the {free / 2**20:,.0f} MiB that "
            "the host has free"
        )


def _free_memory() -> float:
    """Only Linux says, and only there does running out kill the process rather than swap."""
    free = _number_in(Path("/proc/meminfo"), "MemAvailable:") * 1024
    for limit, statistics, field in _CGROUP_FILES:
        if (most := _number_in(_CGROUP / limit, "")) < float("inf"):
            free = min(free, most - _number_in(_CGROUP / statistics, field))
    return free


def _number_in(file: Path, label: str) -> float:
    found = file.exists() and re.search(rf"^{label} *(\d+)", file.read_text(), re.MULTILINE)
    return float(found[1]) if found else float("inf")


def _has_plain_bytes(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and tensor.numel() > 0


def _mapped(tensors: Sequence[Tensor], folder: Folder) -> list[Tensor]:
    if not tensors:
        return []
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    starts = [0, *itertools.accumulate(sizes[:-1])]
    # Written first and mapped after, since a full disk under a mapping kills the process.
    with tempfile.TemporaryFile(dir=folder) as file:
        for tensor, start in zip(tensors, starts, strict=True):
            file.seek(start)
            file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        memory = torch.from_numpy(np.memmap(file, np.uint8, "r+"))
    return [
        memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for tensor, start in zip(tensors, starts, strict=True)
    ]
