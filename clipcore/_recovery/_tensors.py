"""A run whose steps are compiled, as its guard sees it: a list of tensors, and what each is."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from clipcore._engine._state import State
from clipcore._types import Tensor


class Places(NamedTuple):
    """Positions in that list. What has none, such as a step count, never goes back."""

    weights: Sequence[int]
    names: Mapping[int, str]
    """Of those weights that the optimizer steps."""
    buffers: Sequence[int]
    moments: Sequence[int]
    """All that the optimizer remembers of the gradients."""
    clipper: State
    """It has a position in place of each array."""
    rate: int
    """The last step's learning rate, without the factor."""
    rate_factor: int
    leaps: int
    """A count of the steps before which `have_weights_leapt` held."""
    others: Sequence[int] = ()
    """A step on trial must leave them as they were, and a rollback does not touch them."""
    stamp: int | None = None
    """An integer that no step changes. If it differs, the state is another run's."""


class Pieces(NamedTuple):
    """The parts of one tensor that this process holds."""

    arrays: Sequence[NDArray[Any]]
    form: Any = None
    """What the adapter needs to put them together."""


class Program(Protocol):
    """A pure function, which can be compiled once for all programs that are equal."""

    @property
    def reads(self) -> Sequence[int]: ...

    def __call__(
        self, xp: Any, values: Mapping[int, Tensor], given: Any
    ) -> tuple[dict[int, Tensor], Any]:
        """Returns new values for some of what it reads, and a result."""


class Tensors(abc.ABC):
    """All processes of a run make the same calls in the same order."""

    @abc.abstractmethod
    def run(self, program: Program, given: Any) -> Any:
        """Keep what it writes, and return its result. It does not wait for the device."""

    @abc.abstractmethod
    def form_of(self, position: int) -> tuple[tuple[int, ...], int]:
        """The tensor's shape, and how many bytes of it this process holds."""

    @abc.abstractmethod
    def pieces_of(self, position: int) -> Pieces:
        """They may share the tensor's memory."""

    @abc.abstractmethod
    def restore(self, saved: Mapping[int, Pieces]) -> None:
        """No later step may write to the memory of `saved`."""

    @abc.abstractmethod
    def read(self, position: int) -> NDArray[Any]:
        """The whole of a small tensor."""

    @abc.abstractmethod
    def write(self, values: Mapping[int, Any]) -> None:
        """Whole tensors, from the host. Each keeps its dtype and its place."""

    @abc.abstractmethod
    def to_host(self, result: Tensor) -> NDArray[Any]:
        """It waits for the program that made `result`."""

    @abc.abstractmethod
    def in_any_process(self, flag: bool) -> bool: ...

    def agreed(self, most: Tensor, least: Tensor) -> tuple[Tensor, Tensor]:
        """The largest and the smallest among processes that each have a copy of the model."""
        return most, least

    def send_to_host(self, result: Tensor) -> None:
        """Start the copy that `to_host` will ask for."""
        return
