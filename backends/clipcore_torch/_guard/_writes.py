"""Measuring the tensors around each step, so that the core can find the user's writes.

A write through `.data` leaves no trace but a changed norm. So the weights' norms are taken before
and after each update, and the core's `WriteDetector` compares them.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clipcore._guard._stats import TensorFlags
from clipcore._guard._writes import FrozenWeights, WriteDetector
from clipcore_torch._attach._buffers import TensorGetter
from clipcore_torch._attach._internals import versions
from clipcore_torch._compute import _native, select_ops
from clipcore_torch._compute._copying import HostTransfer
from clipcore_torch._compute._internals import foreach_norm
from clipcore_torch._compute._kernels import group_by_device_and_dtype
from clipcore_torch._guard._internals import inner_tensors
from clipcore_torch._guard._training_state import TrainingState
from clipcore_torch._runtime._host_queue import HostQueue

_get_form = operator.attrgetter("shape", "dtype")
_TOLERANCE = 1e-9
"""The same kernel measures a tensor each time, so an unchanged one gives the same norm."""


class TensorNorms:
    """The 2-norms of some tensors, on their devices. A tensor that cannot be read counts as 0.

    Attributes:
        vectors: The norms, in one vector for each device and dtype.
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        readable = [
            each if each is not None and can_be_measured(each) else None for each in tensors
        ]
        groups = group_by_device_and_dtype(readable).values()
        self._count = len(tensors)
        self._positions = [position for positions in groups for position in positions]
        self.vectors = [_compute_norms([tensors[i] for i in positions]) for positions in groups]

    @staticmethod
    def from_getters(getters: Sequence[TensorGetter]) -> "TensorNorms":
        return TensorNorms([get() for get in getters])

    @staticmethod
    def from_array(norms: NDArray[np.float64]) -> "TensorNorms":
        new = TensorNorms([])
        new._count, new._positions, new.vectors = len(norms), [*range(len(norms))], [norms]
        return new

    def arrange(self, arrays: list[NDArray[np.float64]]) -> NDArray[np.float64]:
        """Pop the host's copies of `vectors` from `arrays`, and return the norms in their order."""
        norms = np.zeros(self._count)
        if self.vectors:
            norms[self._positions] = np.concatenate([arrays.pop(0) for _ in self.vectors])
        return norms

    def read(self) -> NDArray[np.float64]:
        """Wait for the device, and return the norms."""
        return self.arrange(HostTransfer(self.vectors).read())

    def distance_to(self, other: "TensorNorms") -> Any:
        """Return the distance between two measurements of the same tensors, on the device."""
        if self._positions != other._positions:
            return 0.0
        with np.errstate(all="ignore"):
            distances = [
                torch.dist(a, b) if isinstance(a, Tensor) else np.linalg.norm(a - b)
                for a, b in zip(self.vectors, other.vectors, strict=True)
            ]
        on_devices = [each for each in distances if isinstance(each, Tensor)]
        if not on_devices:
            return float(sum(distances))
        return sum((each.to(on_devices[0]) for each in on_devices[1:]), on_devices[0])


def can_be_measured(tensor: Tensor) -> bool:
    # The CPU's kernel reads memory directly, and quantised tensors have no norm.
    is_plain = type(tensor) is Tensor or (not tensor.is_cpu and inner_tensors(tensor) is None)
    return is_plain and tensor.layout == torch.strided and tensor.numel() > 0


def _compute_norms(tensors: list[Tensor]) -> Any:
    """Return a vector with the norms of tensors that share a device and a dtype."""
    first = tensors[0]
    if first.is_complex():
        tensors = [tensor.abs() for tensor in tensors]
    elif not first.is_floating_point() or first.itemsize == 1:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).float()
        tensors = list(flat.split([tensor.numel() for tensor in tensors]))
    if first.is_cpu:
        with np.errstate(all="ignore"):
            return select_ops(first.device).kernels.norms(tensors, 2.0)
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    return torch.stack(foreach_norm(tensors, 2, dtype=wide))


_NO_NORMS = TensorNorms([])


class _NativeWeights:
    """Ordinary parameters on the CPU, whose norms the native kernel takes in one call, `read`."""

    def __init__(self, params: list[Tensor], read: Callable[[], NDArray[np.float64]]) -> None:
        self.read = read
        self._params = params
        self._addresses = [*map(Tensor.data_ptr, params)]
        self._forms = [*map(_get_form, params)]

    @staticmethod
    def create(params: list[Tensor]) -> "_NativeWeights | None":
        """Return None unless the kernel can take all of the parameters."""
        table = _native.NATIVE.table(params)
        if table.left_out or not params:
            return None
        return _NativeWeights(params, _native.NATIVE.prepare_norms(table))

    def are_in_place(self) -> bool:
        """Return whether `read` is safe after the optimizer's step, which changes no shapes."""
        return [*map(Tensor.data_ptr, self._params)] == self._addresses

    def are_unchanged(self) -> bool:
        """Return whether `read` is safe after the user's code, which may reuse an address."""
        return self.are_in_place() and [*map(_get_form, self._params)] == self._forms


class WriteMeter:
    """Finds the writes and the corruption in this rank's tensors. No step waits for it.

    It follows the trained weights, and as *others* the buffers and the frozen weights that change.
    """

    def __init__(self, training: TrainingState) -> None:
        self._training = training
        self._detector: WriteDetector | None = None
        self._flags = TensorFlags.NONE
        self._queue = HostQueue()
        self._frozen = FrozenWeights()
        self._frozen_queue = HostQueue()
        self._native: _NativeWeights | None = None
        self._before: tuple[TensorNorms | NDArray[np.float64], bool] | None = None
        """The norms before this step's update, and whether the optimizer's state was written."""
        # These three describe the tensors as they were last seen.
        self._identity: object = None
        self._forms: object = None
        self._state_versions: object = None

    def accept(self) -> None:
        """Compare later norms with the present ones. This waits for the device."""
        training = self._training
        training.refresh(finds_modules=True)
        weights = [get() for get in training.weights]
        norms = np.concatenate([TensorNorms(weights).read(), self._measure_others().read()])
        forms = self._describe(weights)
        if self._detector is None or forms != self._forms:
            count = len(weights) + len(training.changing_frozen)
            self._detector = WriteDetector(norms, count, _TOLERANCE)
        self._detector.norms = norms
        self._forms, self._identity, self._native = forms, training.identity(), None
        self._state_versions = self._list_state_versions()
        self._queue.clear()
        self._flags = TensorFlags.NONE

    def measure_before(self) -> None:
        self._before = None
        self._frozen_queue.deliver()
        training, native = self._training, self._native
        training.refresh()
        if native is None or training.identity() != self._identity or not native.are_unchanged():
            weights = self._get_weights()
            native = self._native = _NativeWeights.create(training.plain_params())
        norms = TensorNorms(weights) if native is None else native.read()
        self._before = norms, self._list_state_versions() != self._state_versions

    def measure_after(self, skip: bool | Tensor, has_nonfinite_gradients: Any) -> Any:
        """Measure the tensors again, and return `StepStats.weight_change`, on the device."""
        if self._before is None:
            return 0.0
        before, was_state_written = self._before
        native = self._native if isinstance(before, np.ndarray) else None
        after = native.read() if native is not None and native.are_in_place() else None
        others = self._measure_others()
        change = None
        if (
            after is not None
            and skip is False
            and not (was_state_written or has_nonfinite_gradients)
        ):
            change = self._observe_healthy_step(before, after, others)
        if change is None:
            old = TensorNorms.from_array(before) if isinstance(before, np.ndarray) else before
            if after is not None:
                new = TensorNorms.from_array(after)
            else:
                new = old if skip is True else TensorNorms.from_getters(self._training.weights)
            self._send(old, new, others, skip, has_nonfinite_gradients, was_state_written)
            change = new.distance_to(old)
        self._state_versions = self._list_state_versions()
        self._before = None
        if self._frozen.is_starting():
            self.measure_frozen_weights()
        return change

    def take_flags(self, keep: int = 0) -> TensorFlags:
        """Judge all measured steps but the last `keep`. Each flag is returned once."""
        if self._queue.sent and self._detector is not None:
            self._queue.deliver(keep)
        flags, self._flags = self._flags, TensorFlags.NONE
        return flags

    def inspect(self) -> TensorFlags:
        """Judge the tensors as they are now. This waits for the device."""
        weights = TensorNorms(self._get_weights())
        others = self._measure_others()
        earlier, self._state_versions = self._state_versions, self._list_state_versions()
        self._send(weights, weights, others, True, False, earlier != self._state_versions)
        return self.take_flags()

    def measure_frozen_weights(self) -> None:
        """Start finding the frozen weights that change all the same, such as a teacher's."""
        training = self._training
        if not (frozen := training.frozen_params()):
            self._frozen.observe({})
            return
        norms = TensorNorms.from_getters([*map(training.make_getter, frozen.values())])

        def observe(*arrays: Any) -> None:
            if self._frozen.observe(dict(zip(frozen, norms.arrange([*arrays]), strict=True))):
                changing = [param for key, param in frozen.items() if key in self._frozen.changing]
                training.changing_frozen = [*map(training.make_getter, changing)]

        self._frozen_queue.clear()  # Only the latest measurement counts.
        self._frozen_queue.add(observe, *norms.vectors)
        self._frozen_queue.send()

    def _observe_healthy_step(self, before: Any, after: Any, others: TensorNorms) -> float | None:
        """Take a short path on the CPU, and return the weights' change, or None if it cannot."""
        if self._detector is None or self._queue.sent:
            return None
        if others is not _NO_NORMS:
            norms = others.read()
            before, after = np.concatenate([before, norms]), np.concatenate([after, norms])
        return self._detector.observe_plain_step(before, after)

    def _send(
        self,
        before: TensorNorms,
        after: TensorNorms,
        others: TensorNorms,
        skip: bool | Tensor,
        is_nonfinite: Any,
        was_state_written: bool,
    ) -> None:
        """Queue one step's norms and flags for the detector."""

        def observe(*values: Any) -> None:
            assert self._detector is not None
            *arrays, skip_flag, nonfinite_flag = values
            old, new, rest = (norms.arrange(arrays) for norms in (before, after, others))
            with np.errstate(invalid="ignore"):
                updates = np.concatenate([new - old, np.zeros_like(rest)])
            self._flags |= self._detector.observe(
                np.concatenate([new, rest]),
                updates,
                "non-finite" if nonfinite_flag[0] else "no step" if skip_flag[0] else "moved",
                was_state_written=was_state_written,
            )

        vectors = [*before.vectors, *after.vectors, *others.vectors]
        self._queue.add(observe, *vectors, skip, is_nonfinite)
        self._queue.send()

    def _get_weights(self) -> list[Tensor | None]:
        """Return the weights. A new tensor, shape or dtype is a write, and restarts tracking."""
        self._training.refresh()
        weights = [get() for get in self._training.weights]
        if self._describe(weights) != self._forms:
            flags = self.take_flags() | TensorFlags.WEIGHTS_WRITTEN
            self.accept()
            self._flags = flags
        return weights

    def _describe(self, weights: list[Tensor | None]) -> object:
        forms = [None if weight is None else _get_form(weight) for weight in weights]
        return self._training.identity(), forms

    def _measure_others(self) -> TensorNorms:
        getters = [*self._training.changing_frozen, *self._training.buffers]
        return TensorNorms.from_getters(getters) if getters else _NO_NORMS

    def _list_state_versions(self) -> object:
        """Return a value that changes when any optimizer state is replaced or written."""
        optimizers = self._training.optimizers
        states = [state for each in optimizers for state in getattr(each, "state", {}).values()]
        values = [value for state in states if isinstance(state, dict) for value in state.values()]
        if {*map(type, values)} != {Tensor}:
            values = [value for value in values if isinstance(value, Tensor)]
        return [*map(id, values)], versions(values)
