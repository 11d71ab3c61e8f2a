"""The interface between an adapter and the guard of a compiled run: tensors and their roles.

The guard knows neither pytrees nor Keras variables. It refers to each tensor by its *position* in
one flat list, and computes with tensors only by handing a `DeviceProgram` to that list.
"""

import abc
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from clipcore._engine._state import State
from clipcore._guard._snapshot_memory import SnapshotMemory
from clipcore._types import Tensor


class StatPositions(NamedTuple):
    """The positions of the small tensors through which the guard and its optimizer communicate.

    Attributes:
        lr: The last step's learning rate, without the guard's factor.
        lr_factor: The factor that the guard puts on the learning rate.
        norm_changes: For each weight, the sum of what the optimizer's steps added to its norm.
        fingerprint_changes: The sum of what those steps added to the fingerprint.
        predicted_fall: The last step's `StepStats.predicted_fall`.
        fingerprint_inputs: The part of the optimizer's state that the fingerprint is taken of.
        loss_scale: The factor by which a loss scaler multiplies the loss.
        stamp: An integer that no step changes. If it differs, the state has been replaced.
        decode_fall: Extracts the predicted fall, if its tensor holds more than that number.
    """

    lr: int
    lr_factor: int
    norm_changes: int
    fingerprint_changes: int
    predicted_fall: int
    fingerprint_inputs: tuple[int, ...]
    loss_scale: int | None
    stamp: int | None = None
    decode_fall: Callable[[Tensor], Tensor] | None = None


class TensorRoles(NamedTuple):
    """The positions of a run's tensors, by role.

    A tensor that has no role, such as a step count, never rolls back.

    Attributes:
        weights: For each weight, its index in the norm changes, or None if no optimizer steps it.
        names: The names of the weights that the optimizer steps.
        trained_names: The rule's names for the float weights that are not frozen.
        buffers: Float tensors that the forward pass may write, such as batch norm's statistics.
        moments: All that the optimizer remembers of the gradients, and any loss scale.
        clipper: The clipper's state, with a position in place of each array.
        stats: The tensors that the guard's optimizer keeps for the guard.
        integer_moments: The moments that hold integers, such as Adam's count.
        frozen: Weights that are not trained. They roll back only if they keep changing.
        accumulators: Sums of gradients, which would keep a NaN forever.
    """

    weights: Mapping[int, int | None]
    names: Mapping[int, str]
    trained_names: Container[str]
    buffers: Sequence[int]
    moments: Sequence[int]
    clipper: State
    stats: StatPositions
    integer_moments: Sequence[int] = ()
    frozen: Sequence[int] = ()
    accumulators: Sequence[int] = ()


class DeviceProgram(Protocol):
    """A pure function of some tensors. It is hashable, so equal programs are compiled only once."""

    @property
    def reads(self) -> Sequence[int]:
        """The positions of the tensors that the program needs."""

    def __call__(
        self, xp: Any, values: Mapping[int, Tensor], argument: Any
    ) -> tuple[dict[int, Tensor], Any]:
        """Return new values for some of the tensors, by position, and a result."""


@dataclass(frozen=True)
class _FunctionProgram:
    """The program behind `TensorList.compute` and `TensorList.update`."""

    function: Callable[..., Any]
    reads: tuple[int, ...]
    settings: tuple[Hashable, ...] = ()
    writes_back: bool = False

    def __call__(
        self, xp: Any, values: Mapping[int, Tensor], argument: Any
    ) -> tuple[dict[int, Tensor], Any]:
        result = self.function(xp, [values[position] for position in self.reads], *self.settings)
        if self.writes_back:
            return dict(zip(self.reads, result, strict=True)), None
        return {}, result


class HostShards(NamedTuple):
    """The parts of one tensor that this process holds, on the host.

    Attributes:
        arrays: One array for each part.
        placement: Whatever the adapter needs to put the parts back on their devices.
    """

    arrays: Sequence[NDArray[Any]]
    placement: Any = None


class SavedTensor(NamedTuple):
    """One tensor of a snapshot.

    Attributes:
        slot: The memory or the file that holds the snapshot.
        parts: Each shard's offset in the slot, its size in bytes, its dtype and its shape.
        placement: The `HostShards.placement` of the shards.
    """

    slot: SnapshotMemory
    parts: list[tuple[int, int, np.dtype[Any], tuple[int, ...]]]
    placement: Any

    def load(self) -> HostShards:
        arrays = [
            self.slot.read(offset, size).view(dtype).reshape(shape)
            for offset, size, dtype, shape in self.parts
        ]
        return HostShards(arrays, self.placement)


class TensorList(abc.ABC):
    """The tensors of a run. All of the run's processes make the same calls in the same order."""

    @abc.abstractmethod
    def run(self, program: DeviceProgram, argument: Any) -> Any:
        """Run a program, keep what it writes, and return its result without waiting for it."""

    @abc.abstractmethod
    def shape(self, position: int) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def dtype_name(self, position: int) -> str:
        """Return a name such as "float32"."""

    @abc.abstractmethod
    def local_bytes(self, position: int) -> int:
        """Return how many bytes of the tensor this process holds."""

    @abc.abstractmethod
    def read_shards(self, position: int) -> HostShards:
        """Bring this process's part of a tensor to the host. The result may share its memory."""

    @abc.abstractmethod
    def write_shards(self, shards: Mapping[int, HostShards]) -> None:
        """Write shards back, in such a way that no later step writes to the shards' memory."""

    @abc.abstractmethod
    def read(self, position: int) -> NDArray[Any]:
        """Copy the whole of a small tensor to the host."""

    @abc.abstractmethod
    def write(self, values: Mapping[int, Any]) -> None:
        """Write whole tensors from the host. Each keeps its dtype and its devices."""

    @abc.abstractmethod
    def to_host(self, result: Tensor) -> NDArray[Any]:
        """Read a program's result, and wait for it if necessary."""

    def prefetch(self, result: Tensor) -> None:
        """Start the copy that `to_host` will ask for."""
        return

    def spans_processes(self) -> bool:
        return False

    def all_gather(self, value: float) -> NDArray[Any]:
        """Wait for all of the run's processes, and return their values as float32."""
        return np.array([value], np.float32)

    def all_max(self, result: Tensor) -> Tensor:
        """Take the elementwise maximum over processes that each have a copy of the model."""
        return result

    def all_min(self, result: Tensor) -> Tensor:
        """Take the elementwise minimum over processes that each have a copy of the model."""
        return result

    def compute(
        self, function: Callable[..., Any], positions: Iterable[int], *settings: Hashable
    ) -> Any:
        """Return `function(xp, tensors, *settings)` for these tensors, computed on the device.

        The function is a key of the compiler's cache, so it must not be a closure.
        """
        return self.run(_FunctionProgram(function, tuple(positions), settings), None)

    def update(self, function: Callable[..., list[Tensor]], positions: Iterable[int]) -> None:
        """Replace these tensors with `function(xp, tensors)`, computed on the device."""
        self.run(_FunctionProgram(function, tuple(positions), writes_back=True), None)

    def save(self, slot: SnapshotMemory, positions: Sequence[int]) -> dict[int, SavedTensor]:
        """Copy tensors into a slot one at a time, so that they need no other host memory."""
        saved, offset = {}, 0
        for position in positions:
            shards = self.read_shards(position)
            parts = []
            for array in shards.arrays:
                slot.write(offset, np.ravel(array).view(np.uint8))
                parts.append((offset, array.nbytes, array.dtype, array.shape))
                offset += array.nbytes
            saved[position] = SavedTensor(slot, parts, shards.placement)
        return saved
