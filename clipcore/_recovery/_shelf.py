"""The snapshots of one run, whatever they are made of."""

from collections.abc import Callable
from typing import Generic, Protocol, Self, TypeVar

from clipcore._engine._notices import Notices
from clipcore._recovery._room import Folder


class _Snapshot(Protocol):
    def is_damaged_since(self, trusted: Self) -> bool: ...


S = TypeVar("S", bound=_Snapshot)
T = TypeVar("T")


class Shelf(Generic[S]):
    """A copy that fails changes nothing. It gives one warning, and sets `has_failed`."""

    def __init__(self, folder: Folder, notices: Notices) -> None:
        self.folder = folder
        self.has_failed = False
        self.by_step: dict[int, S] = {}
        self._notices = notices

    def is_damaged(self, step: int, trusted_step: int) -> bool:
        new = self.by_step.get(step)
        trusted = self.by_step.get(trusted_step)
        return new is not None and trusted is not None and new.is_damaged_since(trusted)

    def keep_only(self, steps: set[int]) -> None:
        self.by_step = {step: each for step, each in self.by_step.items() if step in steps}

    def lacks_any_of(self, steps: set[int]) -> bool:
        return not steps <= self.by_step.keys()

    def attempt(self, copy: Callable[[], T]) -> T | None:
        try:
            return copy()
        except MemoryError as error:
            problem = f"do not fit in host memory ({error}): pass recover=Recovery(folder=...)"
        except OSError as error:
            problem = f"cannot be written to the folder {self.folder!r} ({error}): free some space"
        self.has_failed = True
        self._notices.warn_once(
            "snapshots",
            f"the guard's snapshots {problem}. The run goes on without new ones, and its steps are "
            "still clipped and bounded",
        )
        return None
