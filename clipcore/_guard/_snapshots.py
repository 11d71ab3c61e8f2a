"""The store of a run's two snapshots, which keeps less in each if there is too little room."""

import math
import shutil
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from clipcore._engine._notices import Notices
from clipcore._guard._backend import Backend, PreparedSnapshot
from clipcore._guard._extents import Extents
from clipcore._guard._host_memory import free_memory
from clipcore._guard._slots import FileSlot, Folder, Slot

_SHARE_OF_THE_RUN = 0.01
_BYTES_PER_SECOND = 10e9
_BYTES_PER_SECOND_ON_DISK = 1e9
_SMALL_SNAPSHOT = 2**26
"""Snapshots under this many bytes are never spaced by time, so that small runs are repeatable."""


class Snapshot(NamedTuple):
    """The state of a run after one step.

    Attributes:
        contents: Whatever the backend needs to restore it.
        extents: Returns what was measured on the device when the snapshot was taken.
    """

    step: int
    contents: Any
    extents: Callable[[], Extents]
    slot: Slot


class SnapshotStore:
    """Owns two slots, which grow with the optimizer's state. All ranks make the same calls."""

    def __init__(self, backend: Backend, folder: Folder, notices: Notices) -> None:
        self.has_given_up = False
        self._backend = backend
        self._folder = folder
        self._notices = notices
        self._slots = [Slot() if folder is None else FileSlot(folder) for _ in range(2)]
        self._capacity = 0
        self._last_size = 0
        self._has_moments = True
        self._problem = ""
        """Why the last attempt failed, in the words of the warning."""
        self._timed_since = time.monotonic(), backend.clock()

    def take(self, kept: Snapshot | None) -> Snapshot | None:
        """Take a snapshot into the slot that `kept` does not use. Returns None on giving up."""
        slot = next(each for each in self._slots if kept is None or each is not kept.slot)
        taken: list[Snapshot] = []

        def copy(prepared: PreparedSnapshot) -> None:
            taken.append(Snapshot(self._backend.step(), *prepared.copy_to(slot), slot))

        self._as_much_as_fits(copy)
        return None if self.has_given_up else taken[-1]

    def reserve(self) -> None:
        """Make room for snapshots of the run as it is now, so that a lack of it shows early."""
        self._as_much_as_fits(None)

    def affordable_interval(self) -> float:
        """How many steps it takes for a snapshot to cost a hundredth of their time."""
        now = time.monotonic(), self._backend.clock()
        (seconds, steps), self._timed_since = self._timed_since, now
        seconds_per_step = (now[0] - seconds) / max(now[1] - steps, 1)
        speed = _BYTES_PER_SECOND if self._folder is None else _BYTES_PER_SECOND_ON_DISK
        cost = 0.0 if self._last_size < _SMALL_SNAPSHOT else self._last_size / speed
        return self._backend.largest(cost and cost / (_SHARE_OF_THE_RUN * seconds_per_step))

    def _as_much_as_fits(self, copy: Callable[[PreparedSnapshot], None] | None) -> None:
        if self._attempt(copy):
            return
        if self._has_moments:
            self._has_moments = False
            problem = self._problem
            if self._attempt(copy):
                self._notices.warn_once(
                    "snapshots of the weights",
                    f"the guard's snapshots {problem}. They now hold the weights without the "
                    f"optimizer's state, so a rollback {self._backend.fate_of_unsaved_moments}",
                )
                return
        self.has_given_up = True
        self._slots = []
        self._notices.warn_once(
            "no snapshots",
            f"the guard's snapshots {self._problem}. Recovery is off, and steps are still clipped "
            "and bounded",
        )

    def _attempt(self, copy: Callable[[PreparedSnapshot], None] | None) -> bool:
        prepared = self._backend.prepare_snapshot(has_moments=self._has_moments)
        self._last_size = size = prepared.size
        if self._backend.largest(size > self._capacity):
            ranks = self._backend.ranks_on_host()
            # No rank may allocate before all have seen how much is free.
            if not self._works_on_all_ranks(lambda: self._require_room(size, ranks)):
                return False
            if not self._works_on_all_ranks(lambda: self._grow(size)):
                return False
        return copy is None or self._works_on_all_ranks(lambda: copy(prepared))

    def _works_on_all_ranks(self, work: Callable[[], None]) -> bool:
        problem = ""
        try:
            work()
        except MemoryError as error:
            problem = f"do not fit in host memory ({error}): pass recover=Recovery(folder=...)"
        except OSError as error:
            problem = f"cannot be written to the folder {self._folder!r} ({error}): free some space"
        self._problem = problem or "do not fit on another rank, whose warning says why"
        return not self._backend.largest(bool(problem))

    def _require_room(self, size: int, ranks: int) -> None:
        """The snapshots of a host's ranks may take half of what would be free without them."""
        if size <= self._capacity:
            return
        needed, held = 2 * size * ranks, 2 * self._capacity * ranks
        free = held + (shutil.disk_usage(self._folder).free if self._folder else free_memory())
        if needed > free / 2:
            shortage = (
                f"{ranks} {'rank needs' if ranks == 1 else 'ranks need'} "
                f"{math.ceil(needed / 2**20):,} MiB, over half of the {free / 2**20:,.0f} MiB "
                "that are free"
            )
            raise MemoryError(shortage) if self._folder is None else OSError(shortage)

    def _grow(self, size: int) -> None:
        for slot in self._slots:
            if self._folder is None and (lacking := size - sum(map(len, slot.blocks))) > 0:
                slot.blocks += self._backend.allocate(lacking)
        self._capacity = max(self._capacity, size)
