"""Snapshots as the core sees them, and room for them in host memory or in a file."""

import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clipcore._guard._step_stats import Findings

Folder: TypeAlias = str | os.PathLike[str] | None

_HUGE_RISE = 1e12
"""A second moment rises this many times when the gradients grow a millionfold."""
_ALIGNMENT = 64
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = [
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
]
"""For each of the two versions: a container's limit, and where to find what it cannot free."""


class Extent(NamedTuple):
    """A summary of some tensors' sizes. It shows damage that no loss does.

    An inf in Adam's second moment, for example, makes every update 0.
    """

    nonfinite_tensors: int
    largest: float

    @staticmethod
    def of(norms: Sequence[float]) -> "Extent":
        finite = [norm for norm in norms if math.isfinite(norm)]
        return Extent(len(norms) - len(finite), max(finite, default=0.0))


class Extents(NamedTuple):
    weights: Extent
    state: Extent

    def damage_since(self, trusted: "Extents") -> Findings:
        """A mask may hold inf from the start, and an optimizer has no state before it steps."""
        found = Findings.NONE
        kinds = Findings.NONFINITE_WEIGHTS, Findings.NONFINITE_STATE
        for now, before, kind in zip(self, trusted, kinds, strict=True):
            if now.nonfinite_tensors > before.nonfinite_tensors:
                found |= kind
            if before.largest > 0 and now.largest > _HUGE_RISE * max(before.largest, 1.0):
                found |= Findings.HUGE_VALUES
        return found


class Snapshot(NamedTuple):
    """The state of a run after one step.

    Attributes:
        contents: Whatever the backend needs to restore it, or None if this rank had no room.
        extents: Returns what was measured on the device when the snapshot was taken.
    """

    step: int
    contents: Any
    extents: Callable[[], Extents]


def prepare_folder(folder: Folder) -> None:
    if folder is None:
        return
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"folder must be one that can be written to, but {error}") from None


def on_disk(contents: Iterable[NDArray[np.uint8]], folder: Folder) -> list[NDArray[np.uint8]]:
    """Copy arrays to a file without a name. Only one of them has to be in memory at a time."""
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
    """Raise `MemoryError` unless `size` bytes on every rank leave half of the free memory."""
    needed = size * int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("SLURM_GPUS_ON_NODE", 1)))
    if size and needed > (free := _free_memory()) / 2:
        raise MemoryError(
            f"they need {needed / 2**20:,.0f} MiB, over half of the {free / 2**20:,.0f} MiB that "
            "the host has free"
        )


def _free_memory() -> float:
    """Only Linux reports it, and only there does running out of memory kill the process."""
    free = _number_in(Path("/proc/meminfo"), "MemAvailable:") * 1024
    for limit, statistics, field in _CGROUP_FILES:
        if (most := _number_in(_CGROUP / limit, "")) < float("inf"):
            free = min(free, most - _number_in(_CGROUP / statistics, field))
    return free


def _number_in(file: Path, label: str) -> float:
    found = file.exists() and re.search(rf"^{label} *(\d+)", file.read_text(), re.MULTILINE)
    return float(found[1]) if found else float("inf")
