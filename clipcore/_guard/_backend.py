"""The interface through which a guard's controller reaches a framework's tensors and ranks.

PyTorch has one backend, and the compiled steps of JAX and Keras share another. A backend measures
and copies, and decides nothing.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from clipcore._guard._nan_origin import Origin
from clipcore._guard._snapshot_memory import SnapshotMemory
from clipcore._guard._stats import NormSummaries, StepStats, TensorFlags, WeightStats


class PendingStats(NamedTuple):
    """The stats of a step, while they are being copied to the host.

    Attributes:
        read: Returns the stats, and waits for the device if it has to.
        find_nan: Returns where the step's NaN began. It takes the stats, and a flag that allows a
            forward replay of the step.
    """

    read: Callable[[], StepStats]
    find_nan: Callable[[StepStats, bool], Origin]


class PreparedSnapshot(NamedTuple):
    """A snapshot whose size is known, and whose tensors are yet to be copied.

    Attributes:
        size: How many bytes this rank has to keep.
        copy_to: Copies the tensors, or raises `MemoryError` or `OSError`. It returns the contents
            that `Backend.restore` takes, and a function that reads the summaries of their norms.
    """

    size: int
    copy_to: Callable[[SnapshotMemory], tuple[Any, Callable[[], NormSummaries]]]


class Backend(abc.ABC):
    """The primitives that a framework supplies. All ranks make the same calls in the same order.

    A method that returns a function only starts its work on the device. Calling that function
    waits for the result, so the controller can put that off until the next step.
    """

    missing_state_effect: str
    """These words follow "a rollback", in the warning that snapshots hold only the weights."""

    @abc.abstractmethod
    def loss_advice(self) -> str:
        """Return the advice that ends the warning that the guard sees no loss."""

    @abc.abstractmethod
    def clock(self) -> int:
        """Return how many times the run has called its step. Snapshots are spaced by this count."""

    @abc.abstractmethod
    def step(self) -> int:
        """Return how many optimizer steps the run has counted. One call may hold several."""

    @abc.abstractmethod
    def send_stats(self, local_flags: TensorFlags, /) -> PendingStats:
        """Start combining the ranks' stats of the last step, with this rank's flags among them."""

    @abc.abstractmethod
    def inspect(self) -> TensorFlags:
        """Check this rank's tensors as they are now. This waits for the device."""

    @abc.abstractmethod
    def combine_flags(self, local_flags: TensorFlags, /) -> TensorFlags:
        """Return the flags that any rank has raised. This waits for the other ranks."""

    @abc.abstractmethod
    def max_over_ranks(self, value: float) -> float:
        """Return the largest of the ranks' values. This waits for the other ranks."""

    @abc.abstractmethod
    def ranks_on_host(self) -> int:
        """Return how many ranks share this host's memory."""

    def may_have_unknown_replicas(self) -> bool:
        """Return True while ranks that do not share their stats yet may train the same weights."""
        return False

    @abc.abstractmethod
    def summarize_norms(self) -> Callable[[], NormSummaries]:
        """Start summarizing the norms of this rank's weights and optimizer state."""

    @abc.abstractmethod
    def measure_weights(self, *, wants_samples: bool) -> Callable[[], Sequence[WeightStats]]:
        """Start measuring the stats of each of this rank's weights."""

    @abc.abstractmethod
    def has_float16_state(self) -> bool:
        """Return True if the optimizer keeps any of its state in float16."""

    def allocate(self, size: int) -> Sequence[Any]:
        """Return vectors of at least `size` bytes in all, filled so that the host commits them."""
        return [np.ones(size, np.uint8)]

    @abc.abstractmethod
    def prepare_snapshot(self, *, has_optimizer_state: bool) -> PreparedSnapshot:
        """List the tensors of a snapshot, with or without the optimizer's state."""

    @abc.abstractmethod
    def restore(self, contents: Any, *, only_corrupt: bool) -> None:
        """Write a snapshot back to the tensors. Doing so twice is the same as doing so once."""

    @abc.abstractmethod
    def accept(self) -> None:
        """Make the present tensors the baseline against which the user's writes are detected."""

    @abc.abstractmethod
    def set_lr_factor(self, factor: float) -> None:
        """Multiply the learning rate of the following steps by `factor`."""
