"""The host memory or the file that holds a snapshot's bytes, and how much memory is free."""

import math
import os
import re
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Folder: TypeAlias = str | os.PathLike[str] | None

_ROOT = Path("/")
# For each version of Linux's control groups, these are the folder, the file with the limit, the
# file with the usage, and the prefix of the keys in memory.stat.
_CGROUP_V1 = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_CGROUP_V2 = "sys/fs/cgroup", "memory.max", "memory.current", ""


class SnapshotMemory:
    """A range of bytes in host memory. It holds one snapshot, which the next one overwrites.

    Attributes:
        blocks: The vectors of bytes that make up the range. A backend may supply its own kind,
            such as pinned tensors.
    """

    def __init__(self) -> None:
        self.blocks: list[Any] = []

    def views(self, start: int, size: int) -> Iterator[tuple[slice, Any]]:
        """Yield each view that holds a part of `size` bytes, after the slice of them it holds."""
        covered = 0
        for block in self.blocks:
            if covered < size and start < len(block):
                view = block[start : start + size - covered]
                yield slice(covered, covered + len(view)), view
                covered += len(view)
            start = max(start - len(block), 0)

    def write(self, start: int, content: NDArray[np.uint8]) -> None:
        for part, view in self.views(start, len(content)):
            view[:] = content[part]

    def read(self, start: int, size: int) -> NDArray[np.uint8]:
        """Return `size` bytes, as a view if they lie in one block and otherwise as a copy."""
        views: list[NDArray[np.uint8]] = [view for _, view in self.views(start, size)]
        return views[0] if len(views) == 1 else np.concatenate([np.empty(0, np.uint8), *views])


class SnapshotFile(SnapshotMemory):
    """A range of bytes in a file without a name, which vanishes with the process."""

    def __init__(self, folder: Folder) -> None:
        super().__init__()
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def views(self, start: int, size: int) -> Iterator[tuple[slice, Any]]:
        if size and not self.blocks:
            self.blocks = [np.asarray(np.memmap(self._file, np.uint8, "r+"))]
        return super().views(start, size)

    def write(self, start: int, content: NDArray[np.uint8]) -> None:
        # Writes bypass the memory map, because a full disk under a map kills the process.
        self.blocks = []
        self._file.seek(start)
        while len(content):
            written = self._file.write(content.data)
            content = content[written:]


def prepare_folder(folder: Folder) -> None:
    """Create the folder for snapshots, and raise `ValueError` if it cannot be written to."""
    if folder is None:
        return
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"folder must be one that can be written to, but {error}") from None


def free_memory() -> float:
    """Return how many more bytes this process can take before the kernel kills it.

    The tightest limit counts, whether it is the host's or a control group's. Outside Linux no
    limit is known, and the result is inf.
    """
    free = _read_number(_ROOT / "proc/meminfo", "MemAvailable:", math.inf) * 1024
    for line in _read_text(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, limit_file, usage_file, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(path.lstrip("/"))
        # Slurm and systemd put their limit on the whole job, which is an ancestor of this group.
        for folder in (_ROOT / root / each for each in (group, *group.parents)):
            # The usage includes pinned and shared memory. Only the file cache can be given back.
            used = _read_number(folder / usage_file, "", 0)
            used -= _read_number(folder / "memory.stat", f"{prefix}active_file", 0)
            used -= _read_number(folder / "memory.stat", f"{prefix}inactive_file", 0)
            free = min(free, _read_number(folder / limit_file, "", math.inf) - used)
    return max(free, 0)


def _read_number(file: Path, label: str, default: float) -> float:
    match = re.search(rf"^{label} *(\d+)", _read_text(file), re.MULTILINE)
    return float(match[1]) if match else default


def _read_text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
