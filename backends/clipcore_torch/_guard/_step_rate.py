"""Applying a guard's factor to the learning rate, and measuring what its limit needs to know."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from clipcore._errors import warn
from clipcore._guard._settings import RATE_THRESHOLDS
from clipcore_torch._attach._patching import Undo
from clipcore_torch._guard import _internals
from clipcore_torch._guard._backend import RankStats, TorchBackend
from clipcore_torch._guard._objective import Objective
from clipcore_torch._guard._predicted_fall import count_vectors, start_measuring_fall
from clipcore_torch._guard._trained import Trained
from clipcore_torch._params._tensors import StepTensors
from clipcore_torch._runtime._losses import Losses


class StepRate:
    """In each step, the supervisor calls `begin`, `apply_to` and `end`.

    Attributes:
        factor: Multiplies the learning rate in the step that is under way.
    """

    def __init__(self, backend: TorchBackend, trained: Trained, losses: Losses) -> None:
        self.factor = 1.0
        self.objective = Objective()
        self._backend = backend
        self._trained = trained
        self._losses = losses
        self._read_fall: Callable[[], Tensor | float] | None = None
        self._averaging_ranks = 1
        """Over how many ranks the gradients are known to be averaged. Others may add them up."""

    def note_known_peers(self) -> None:
        """Call it while the only peers are those that wrappers, shards and engines have named."""
        if self._backend.has_peers() and not _internals.sums_gradients(self._trained.model):
            self._averaging_ranks = self._backend.peers.size

    def begin(self, tensors: StepTensors, own: RankStats, *, is_probing: bool) -> None:
        """Choose the factor, start any measurement, and add to this rank's stats."""
        backend, losses = self._backend, self._losses
        self.factor = backend.rate_factor
        if not self.objective.is_wanted:
            return
        if (objective := losses.weighted_total()) is None:
            objective = self.objective.total(losses.observed(), self._trained.loss_scale())
        # All replicas have to take the same step, also if only some of them see a loss.
        if isinstance(objective, Tensor) or backend.has_peers() or backend.peers.is_searching():
            self._read_fall = start_measuring_fall(tensors)
            if is_probing:
                self.factor *= RATE_THRESHOLDS.probe_factor
                own.vectors, own.vectors_of_ones = count_vectors(tensors)
        own.objective = objective * (backend.peers.size / self._averaging_ranks)
        own.has_objective = own.objective != 0

    def apply_to(self, groups: Iterable[dict[str, Any]], undos: list[Undo]) -> None:
        """Multiply the learning rates until the step ends, so that no scheduler sees the factor."""
        for group in groups if self.factor < 1 else ():
            if group.get("lr") is None:
                warn("this optimizer has no 'lr', so the guard cannot cut its learning rate")
            else:
                _scale_rate(group, self.factor, undos)

    def end(self, own: RankStats) -> None:
        read_fall, self._read_fall = self._read_fall, None
        if read_fall is not None and self.factor != 0:
            own.predicted_fall = read_fall() / self.factor


def _scale_rate(group: dict[str, Any], factor: float, undos: list[Undo]) -> None:
    rate = group["lr"]
    scaled = rate * factor

    def put_back() -> None:
        if group["lr"] is scaled:  # Otherwise the optimizer sets its own.
            group["lr"] = rate

    undos.append(put_back)
    group["lr"] = scaled
