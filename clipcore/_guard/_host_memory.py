"""How much memory this process can still take before the kernel kills it."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_ROOT = Path("/")


class _Hierarchy(NamedTuple):
    """Where one version of Linux's control groups keeps its numbers."""

    folder: str
    limit: str
    usage: str
    prefix_in_statistics: str


_VERSION_1 = _Hierarchy(
    "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
)
_VERSION_2 = _Hierarchy("sys/fs/cgroup", "memory.max", "memory.current", "")


def free_memory() -> float:
    """The free bytes under the tightest limit. Outside Linux none is known, and it returns inf."""
    free = _number_in(_ROOT / "proc/meminfo", "MemAvailable:", math.inf) * 1024
    for folder, files in _control_groups():
        # The usage includes pinned and shared memory. Only the cache of files can be given back.
        cache = sum(
            _number_in(folder / "memory.stat", files.prefix_in_statistics + kind, 0)
            for kind in ("active_file", "inactive_file")
        )
        used = _number_in(folder / files.usage, "", 0) - cache
        free = min(free, _number_in(folder / files.limit, "", math.inf) - used)
    return max(free, 0)


def _control_groups() -> Iterator[tuple[Path, _Hierarchy]]:
    """This process's groups and their ancestors, since Slurm and systemd limit a whole job."""
    for line in _text_of(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            files = _VERSION_1 if controllers else _VERSION_2
            own = Path(path.lstrip("/"))
            yield from ((_ROOT / files.folder / each, files) for each in (own, *own.parents))


def _number_in(file: Path, label: str, default: float) -> float:
    found = re.search(rf"^{label} *(\d+)", _text_of(file), re.MULTILINE)
    return float(found[1]) if found else default


def _text_of(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
