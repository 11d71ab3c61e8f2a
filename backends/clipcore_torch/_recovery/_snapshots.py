"""The snapshots of one run, and which weights are in the model: its own, or some on trial."""

import torch

from clipcore._adapter import Folder, Notices, Shelf, require_memory
from clipcore_torch._recovery._copies import size_of
from clipcore_torch._recovery._snapshot import SavedModel, Snapshot, moments_of
from clipcore_torch._recovery._trained import Trained


class Snapshots(Shelf[Snapshot]):
    def __init__(self, trained: Trained, folder: Folder, notices: Notices) -> None:
        super().__init__(folder, notices)
        self._trained = trained
        self._own_weights: SavedModel | None = None
        """While others are on trial."""

    @torch.no_grad()
    def take(self, step: int) -> None:
        if snapshot := self.attempt(lambda: Snapshot(self._trained, self.folder)):
            self.by_step[step] = snapshot

    def check_that_two_fit(self, first_step: int) -> None:
        """After the first step, which is when an optimizer's state shows its size."""
        if self.folder is None and (first := self.by_step.get(first_step)):
            weights = size_of(first.model.tensors())
            whole = weights + size_of(moments_of(self._trained))
            self.attempt(lambda: require_memory(2 * whole - weights))

    @torch.no_grad()
    def go_back_to(self, step: int) -> None:
        self.by_step[step].restore()

    @torch.no_grad()
    def put_on_trial(self, step: int) -> None:
        if self._own_weights is not None or self.has_failed:
            return
        self._own_weights = self.attempt(lambda: SavedModel(self._trained, self.folder))
        if self._own_weights is not None:
            try:
                self.by_step[step].model.restore()
            except BaseException:
                self.end_trial()
                raise

    def end_trial(self) -> None:
        if self._own_weights is not None:
            with torch.no_grad():
                self._own_weights.restore()
            self._own_weights = None

    def end_trial_unless_written_over(self, step: int) -> None:
        if self._own_weights is not None and not self.by_step[step].model.is_in_place():
            self._own_weights = None
        self.end_trial()
