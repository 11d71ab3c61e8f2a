"""A run whose steps are compiled, as its guard sees it: a list of tensors, and what each is."""

import abc
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from clipcore._engine._state import State
from clipcore._guard._slots import Slot
from clipcore._types import Tensor


class Places(NamedTuple):
    """Positions in that list. A tensor that has none, such as a step count, never rolls back.

    Attributes:
        weights: For each weight, its entry in `norm_changes`, or None if no optimizer steps it.
        names: The names of the weights that the optimizer steps.
        trained: The rule's names for the float weights that are not frozen.
        moments: All that the optimizer remembers of the gradients, and any loss scale.
        fingerprinted: The part of the optimizer's state that `fingerprint` is taken of.
        clipper: The clipper's state, with a position in place of each array.
        rate: The last step's learning rate, without the factor.
        fall: The last step's `StepStats.predicted_fall`.
        read_fall: Takes that number out of its tensor, if the tensor holds more.
        norm_changes: For each weight, the sum of what the optimizer's steps added to its norm.
        fingerprint_changes: The same sum for the fingerprint.
        integers: Those of `moments` that hold no floats.
        frozen: Weights that are not trained. They roll back only if they keep changing.
        accumulators: Sums of gradients that would keep a NaN for good.
        stamp: An integer that no step changes. If it differs, the state is another run's.
        loss_scale: The factor by which a loss scaler multiplies the loss.
    """

    weights: Mapping[int, int | None]
    names: Mapping[int, str]
    trained: Container[str]
    buffers: Sequence[int]
    moments: Sequence[int]
    fingerprinted: Sequence[int]
    clipper: State
    rate: int
    rate_factor: int
    norm_changes: int
    fingerprint_changes: int
    fall: int
    read_fall: Callable[[Tensor], Tensor] | None = None
    integers: Sequence[int] = ()
    frozen: Sequence[int] = ()
    accumulators: Sequence[int] = ()
    stamp: int | None = None
    loss_scale: int | None = None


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
    """The tensors of a run. All of its processes make the same calls in the same order."""

    @abc.abstractmethod
    def run(self, program: Program, given: Any) -> Any:
        """Run a program, keep what it writes, and return its result. It does not wait."""

    @abc.abstractmethod
    def form_of(self, position: int) -> tuple[tuple[int, ...], int]:
        """The tensor's shape, and how many bytes of it this process holds."""

    @abc.abstractmethod
    def dtype_of(self, position: int) -> str:
        """The name of the tensor's dtype, such as "float32"."""

    @abc.abstractmethod
    def pieces_of(self, position: int) -> Pieces:
        """Bring a tensor to the host. The pieces may share its memory."""

    @abc.abstractmethod
    def restore(self, saved: Mapping[int, Pieces]) -> None:
        """Write saved pieces back, in such a way that no later step writes to their memory."""

    @abc.abstractmethod
    def read(self, position: int) -> NDArray[Any]:
        """The whole of a small tensor."""

    @abc.abstractmethod
    def write(self, values: Mapping[int, Any]) -> None:
        """Write whole tensors from the host. Each keeps its dtype and its place."""

    @abc.abstractmethod
    def to_host(self, result: Tensor) -> NDArray[Any]:
        """Read a program's result, and wait for it if need be."""

    def spans_processes(self) -> bool:
        return False

    def from_each_process(self, value: float) -> NDArray[Any]:
        """The values that the run's processes give, as float32. It waits for them."""
        return np.array([value], np.float32)

    def most(self, result: Tensor) -> Tensor:
        """The largest values among processes that each have a copy of the model."""
        return result

    def least(self, result: Tensor) -> Tensor:
        return result

    def send_to_host(self, result: Tensor) -> None:
        """Start the copy that `to_host` will ask for."""
        return

    def size_of(self, positions: Sequence[int]) -> int:
        return sum(self.form_of(position)[1] for position in positions)

    def copy_to(self, slot: Slot, positions: Sequence[int]) -> "SavedTensors":
        """Bring the tensors to the host one at a time, so that they take no room but the slot."""
        layouts, start = {}, 0
        for position in positions:
            arrays, form = self.pieces_of(position)
            layout = []
            for array in arrays:
                slot.write(start, np.ravel(array).view(np.uint8))
                layout.append(_Stored(start, array.nbytes, array.dtype, array.shape))
                start += array.nbytes
            layouts[position] = layout, form
        return SavedTensors(slot, layouts)


class _Stored(NamedTuple):
    start: int
    size: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class SavedTensors(NamedTuple):
    """For each position, where its pieces lie in a slot, and their `Pieces.form`."""

    slot: Slot
    layouts: Mapping[int, tuple[list[_Stored], Any]]

    def pieces_of(self, position: int) -> Pieces:
        layout, form = self.layouts[position]
        read = self.slot.read
        return Pieces([read(s.start, s.size).view(s.dtype).reshape(s.shape) for s in layout], form)
