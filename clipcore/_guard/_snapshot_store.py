"""The snapshot store, which owns the memory for a run's two snapshots and copies tensors into it.

If there is too little free memory, the store first leaves out the optimizer's state, and then gives
up. `_policy` decides when a snapshot is taken and which one is trusted.
"""

import math
import shutil
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from clipcore._engine._diagnostics import WarnsOnce
from clipcore._guard._backend import Backend, PreparedSnapshot
from clipcore._guard._snapshot_memory import Folder, SnapshotFile, SnapshotMemory, free_memory
from clipcore._guard._stats import NormSummaries

_SHARE_OF_RUN_TIME = 0.01
_BYTES_PER_SECOND_TO_MEMORY = 10e9
_BYTES_PER_SECOND_TO_DISK = 1e9
_SMALL_SNAPSHOT_BYTES = 2**26
"""Snapshots under this size are never spaced by time, so that small runs are repeatable."""


class Snapshot(NamedTuple):
    """The weights, buffers and optimizer state after one step.

    The policy fills in the last four fields, which say how the run stood at that step.

    Attributes:
        contents: Whatever the backend needs to restore the snapshot. The core never opens it.
        read_norms: Returns the summaries that were measured on the device along with the copy.
        memory: Where the bytes are.
        clock: The value of `Backend.clock`.
        loss_level: The level of the loss, or -inf if it was not known.
        loss_count: How many losses the policy had observed.
        update_count: How many steps had moved the weights.
    """

    step: int
    contents: Any
    read_norms: Callable[[], NormSummaries]
    memory: SnapshotMemory
    clock: int = 0
    loss_level: float = -math.inf
    loss_count: int = 0
    update_count: int = 0


class SnapshotStore:
    """Holds two snapshots, in memory that grows with the optimizer's state.

    All ranks make the same calls, and a failure on one rank counts as a failure on all.

    Attributes:
        has_given_up: True for good once not even the weights have fitted.
    """

    def __init__(self, backend: Backend, folder: Folder, warner: WarnsOnce) -> None:
        self.has_given_up = False
        self._backend = backend
        self._folder = folder
        self._warner = warner
        self._memories = [SnapshotFile(folder) if folder else SnapshotMemory() for _ in range(2)]
        self._capacity = self._last_size = 0
        self._has_optimizer_state = True
        self._last_timing = time.monotonic(), backend.clock()

    def take(self, trusted: Snapshot | None) -> Snapshot | None:
        """Take a snapshot without overwriting `trusted`. Return None if the store gives up."""
        memory = next(each for each in self._memories if not trusted or each is not trusted.memory)
        snapshots: list[Snapshot] = []

        def copy(prepared: PreparedSnapshot) -> None:
            snapshots.append(Snapshot(self._backend.step(), *prepared.copy_to(memory), memory))

        self.reserve(copy)
        return None if self.has_given_up else snapshots[-1]

    def reserve(self, copy: Callable[[PreparedSnapshot], None] | None = None) -> None:
        """Allocate memory for as much of the run as fits, and then call `copy` if it is given."""
        problem = self._try_to_reserve(copy)
        if problem and self._has_optimizer_state:
            self._has_optimizer_state = False
            first_problem, problem = problem, self._try_to_reserve(copy)
            if not problem:
                self._warner.warn_once(
                    "snapshots of the weights",
                    f"the guard's snapshots {first_problem}. They now hold the weights without the "
                    f"optimizer's state, so a rollback {self._backend.missing_state_effect}",
                )
        if problem:
            self.has_given_up = True
            self._memories = []
            self._warner.warn_once(
                "no snapshots",
                f"the guard's snapshots {problem}. Recovery is off, and steps are still clipped "
                "and bounded",
            )

    def measure_min_interval(self) -> float:
        """Return how many steps apart snapshots must be to cost a hundredth of the run's time."""
        now, clock = time.monotonic(), self._backend.clock()
        last_time, last_clock = self._last_timing
        self._last_timing = now, clock
        interval = 0.0
        if self._last_size >= _SMALL_SNAPSHOT_BYTES:
            speed = _BYTES_PER_SECOND_TO_DISK if self._folder else _BYTES_PER_SECOND_TO_MEMORY
            seconds_per_step = (now - last_time) / max(clock - last_clock, 1)
            interval = self._last_size / speed / (_SHARE_OF_RUN_TIME * seconds_per_step)
        return self._backend.max_over_ranks(interval)

    def _try_to_reserve(self, copy: Callable[[PreparedSnapshot], None] | None) -> str:
        """Return what went wrong, in the words of the warning, or an empty string on success."""
        prepared = self._backend.prepare_snapshot(has_optimizer_state=self._has_optimizer_state)
        self._last_size = size = prepared.size
        problem = ""
        if self._backend.max_over_ranks(size > self._capacity):
            # These are two rounds, since no rank may allocate before all have seen what is free.
            ranks = self._backend.ranks_on_host()
            problem = self._try_on_all_ranks(self._require_free_memory, size, ranks)
            problem = problem or self._try_on_all_ranks(self._grow, size)
        if problem or copy is None:
            return problem
        return self._try_on_all_ranks(copy, prepared)

    def _try_on_all_ranks(self, function: Callable[..., None], *args: object) -> str:
        """Call the function, and return what went wrong on any rank, or an empty string."""
        problem = ""
        try:
            function(*args)
        except MemoryError as error:
            problem = f"do not fit in host memory ({error}): pass recover=Recovery(folder=...)"
        except OSError as error:
            problem = f"cannot be written to the folder {self._folder!r} ({error}): free some space"
        if self._backend.max_over_ranks(bool(problem)):
            return problem or "do not fit on another rank, whose warning says why"
        return ""

    def _require_free_memory(self, size: int, ranks: int) -> None:
        """Raise if the host's snapshots would take over half of what would be free without them."""
        if size <= self._capacity:
            return
        needed, held = 2 * size * ranks, 2 * self._capacity * ranks
        free = held + (shutil.disk_usage(self._folder).free if self._folder else free_memory())
        if needed > free / 2:
            who = "1 rank needs" if ranks == 1 else f"{ranks} ranks need"
            shortage = (
                f"{who} {math.ceil(needed / 2**20):,} MiB, over half of the "
                f"{free / 2**20:,.0f} MiB that are free"
            )
            raise OSError(shortage) if self._folder else MemoryError(shortage)

    def _grow(self, size: int) -> None:
        for memory in self._memories:
            # A file needs no allocation, as it grows when it is written.
            if not self._folder and (lacking := size - sum(map(len, memory.blocks))) > 0:
                memory.blocks += self._backend.allocate(lacking)
        self._capacity = max(self._capacity, size)
