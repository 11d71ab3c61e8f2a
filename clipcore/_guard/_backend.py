"""The primitives that a framework supplies to a guard's controller."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from clipcore._guard._checks import WeightStats
from clipcore._guard._extents import Extents
from clipcore._guard._nan_origin import Origin
from clipcore._guard._slots import Slot
from clipcore._guard._step_stats import Findings, StepStats


class PendingStats(NamedTuple):
    """The stats of a step, while they are on their way to the host.

    Attributes:
        read: Returns the stats, and waits for them if it has to.
        find_nan: Traces the step's NaN. It takes the stats, and whether it may replay the step.
    """

    read: Callable[[], StepStats]
    find_nan: Callable[[StepStats, bool], Origin]


class PreparedSnapshot(NamedTuple):
    """A snapshot that is yet to be taken.

    Attributes:
        size: How many bytes this rank has to keep.
        copy_to: Copies them, or raises `MemoryError` or `OSError`. It returns what `restore` needs,
            and a function that reads the tensors' extents.
    """

    size: int
    copy_to: Callable[[Slot], tuple[Any, Callable[[], Extents]]]


class Backend(abc.ABC):
    """What a controller needs of a framework. All ranks make the same calls in the same order."""

    way_to_pass_the_loss: str
    fate_of_unsaved_moments: str
    """The words after "a rollback", in the warning that snapshots hold only the weights."""

    @abc.abstractmethod
    def clock(self) -> int:
        """How many calls of a step the run has made. Snapshots are spaced by this."""

    @abc.abstractmethod
    def step(self) -> int:
        """How many steps the run has counted."""

    @abc.abstractmethod
    def send_stats(self, own: Findings) -> PendingStats:
        """Start the last step's stats on their way, with this rank's `own` findings among them."""

    @abc.abstractmethod
    def inspect(self) -> Findings:
        """Look at this rank's tensors as they are now. It waits for the device."""

    @abc.abstractmethod
    def any_rank(self, own: Findings) -> Findings:
        """Combine the findings of all ranks. It waits for them."""

    @abc.abstractmethod
    def measure_extents(self) -> Callable[[], Extents]:
        """Start measuring this rank's tensors. The function that it returns reads the result."""

    @abc.abstractmethod
    def largest(self, value: float) -> float:
        """The largest of the ranks' values. It waits for them."""

    @abc.abstractmethod
    def ranks_on_host(self) -> int: ...

    @abc.abstractmethod
    def measure_weights(self, *, wants_samples: bool) -> Callable[[], Sequence[WeightStats]]:
        """Start describing this rank's weights. The function that it returns reads the result."""

    @abc.abstractmethod
    def has_float16_state(self) -> bool:
        """Whether the optimizer keeps any of its state in float16."""

    def may_have_unknown_replicas(self) -> bool:
        """Whether ranks that do not share their stats yet may have to keep the same weights."""
        return False

    def allocate(self, size: int) -> Sequence[Any]:
        """Vectors with at least `size` bytes in all. They are filled, so that the host has them."""
        return [np.ones(size, np.uint8)]

    @abc.abstractmethod
    def prepare_snapshot(self, *, has_moments: bool) -> PreparedSnapshot: ...

    @abc.abstractmethod
    def restore(self, contents: Any, *, only_corrupt: bool) -> None:
        """Write a snapshot back. Doing it twice is the same as doing it once."""

    @abc.abstractmethod
    def accept(self) -> None:
        """Take the tensors as they are now for the ones that later writes are compared with."""

    @abc.abstractmethod
    def set_rate_factor(self, factor: float) -> None: ...
