"""Room for snapshots: in host memory, or in a file that is mapped to it."""

import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Folder: TypeAlias = str | os.PathLike[str] | None

_ALIGNMENT = 64
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = [
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
]
"""For each of the two versions: a container's limit, and where to find what it cannot free."""


def prepare_folder(folder: Folder) -> None:
    if folder is None:
        return
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"folder must be one that can be written to, but {error}") from None


def on_disk(contents: Iterable[NDArray[np.uint8]], folder: Folder) -> list[NDArray[np.uint8]]:
    """Copies in a file without a name. Only one of `contents` has to be in memory at a time."""
    spans = []
    # Written first and mapped after, since a full disk under a mapping kills the process.
    with tempfile.TemporaryFile(dir=folder) as file:
        for content in contents:
            start = file.seek(-(-file.tell() // _ALIGNMENT) * _ALIGNMENT)
            file.write(content.data)
            spans.append(slice(start, start + content.size))
        file.flush()
        is_empty = all(span.start == span.stop for span in spans)
        memory = np.empty(0, np.uint8) if is_empty else np.memmap(file, np.uint8, "r+")
    return [np.asarray(memory[span]) for span in spans]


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
