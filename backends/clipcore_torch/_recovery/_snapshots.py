"""The snapshots of one run, and which weights are in the model: its own, or some on trial."""

from collections.abc import Callable
from typing import TypeVar

import torch

from clipcore._adapter import Notices
from clipcore_torch._recovery._copies import Folder, require_memory, size_of
from clipcore_torch._recovery._snapshot import SavedModel, Snapshot, moments_of
from clipcore_torch._recovery._trained import Trained

T = TypeVar("T")


class Snapshots:
    """A copy that fails changes nothing. It gives one warning, and sets `has_failed`."""

    def __init__(self, trained: Trained, folder: Folder, notices: Notices) -> None:
        self.has_failed = False
        self._trained = trained
        self._folder = folder
        self._notices = notices
        self._by_step: dict[int, Snapshot] = {}
        self._own_weights: SavedModel | None = None
        """While others are on trial."""

    def take(self, step: int) -> None:
        if snapshot := self._attempt(lambda: Snapshot(self._trained, self._folder)):
            self._by_step[step] = snapshot

    def check_that_two_fit(self, first_step: int) -> None:
        """After the first step, which is when an optimizer's state shows its size."""
        if self._folder is None and (first := self._by_step.get(first_step)):
            weights = size_of(first.model.tensors())
            whole = weights + size_of(moments_of(self._trained))
            self._attempt(lambda: require_memory(2 * whole - weights))

    def is_damaged(self, step: int, trusted_step: int) -> bool:
        new = self._by_step.get(step)
        trusted = self._by_step.get(trusted_step)
        return new is not None and trusted is not None and new.is_damaged_since(trusted)

    def keep_only(self, steps: set[int]) -> None:
        self._by_step = {step: each for step, each in self._by_step.items() if step in steps}

    def lacks_any_of(self, steps: set[int]) -> bool:
        return not steps <= self._by_step.keys()

    @torch.no_grad()
    def go_back_to(self, step: int) -> None:
        self._by_step[step].restore()

    def put_on_trial(self, step: int) -> None:
        if self._own_weights is not None or self.has_failed:
            return
        self._own_weights = self._attempt(lambda: SavedModel(self._trained, self._folder))
        if self._own_weights is not None:
            try:
                with torch.no_grad():
                    self._by_step[step].model.restore()
            except BaseException:
                self.end_trial()
                raise

    def end_trial(self) -> None:
        if self._own_weights is not None:
            with torch.no_grad():
                self._own_weights.restore()
            self._own_weights = None

    def end_trial_unless_written_over(self, step: int) -> None:
        if self._own_weights is not None and not self._by_step[step].model.is_in_place():
            self._own_weights = None
        self.end_trial()

    def _attempt(self, copy: Callable[[], T]) -> T | None:
        try:
            with torch.no_grad():
                return copy()
        except MemoryError as error:
            problem = f"do not fit in host memory ({error}): pass recover=Recovery(folder=...)"
        except OSError as error:
            problem = f"cannot be written to the folder {self._folder!r} ({error}): free some space"
        self.has_failed = True
        self._notices.warn_once(
            "snapshots",
            f"the guard's snapshots {problem}. The run goes on without new ones, and its steps are "
            "still clipped and bounded",
        )
        return None
