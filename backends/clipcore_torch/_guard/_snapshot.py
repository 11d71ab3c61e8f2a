"""A snapshot of a run: its weights, buffers, optimizer state and loss scale, off the device.

`FlatState` lists the plain tensors that make up the run. `TorchSnapshot` copies their bytes through
`_copies`, and remembers everything else itself. Restoring twice is the same as restoring once.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from clipcore._guard._snapshot_memory import SnapshotMemory
from clipcore._guard._stats import NormSummaries, NormSummary
from clipcore._guard._tensor_parts import TensorPart
from clipcore._guard._writes import is_corrupt
from clipcore_torch._attach._buffers import TensorGetter, local_data
from clipcore_torch._compute._copying import HostTransfer
from clipcore_torch._guard import _internals
from clipcore_torch._guard._copies import SideStreams, TensorCopies
from clipcore_torch._guard._rank_group import RankGroup
from clipcore_torch._guard._training_state import TrainingState
from clipcore_torch._guard._writes import TensorNorms

_FlatEntries: TypeAlias = dict[Any, tuple[list[Any], Any]]
"""An optimizer's state, with each entry as its leaves and their nesting."""


class _SavedTensor(NamedTuple):
    """One tensor of the run. A quantised one consists of several plain tensors.

    Attributes:
        positions: The places of its plain tensors among those of the snapshot.
        forms: The shape and the dtype of each.
        make_empty: A function that makes a tensor of the same kind, for optimizer state only.
    """

    positions: slice
    forms: list[tuple[torch.Size, torch.dtype]]
    make_empty: Callable[[], Tensor] | None


class FlatState:
    """The plain tensors that make up a run at this moment, and where each belongs.

    Attributes:
        tensors: The weights, from `buffers_start` on the buffers, and from `moments_start` on the
            optimizers' state.
        of_model: The saved tensor for each getter of a weight or a buffer.
        of_optimizers: Each optimizer's state, with a `_SavedTensor` in place of each tensor.
    """

    def __init__(self, training: TrainingState) -> None:
        self.tensors: list[Tensor] = []
        self.of_model: dict[TensorGetter, _SavedTensor] = {}
        self._add_model_tensors([*training.weights, *training.masters()])
        self._trained_count = len(self.tensors)
        self._add_model_tensors(training.changing_frozen)
        self.buffers_start = len(self.tensors)
        self._add_model_tensors(training.buffers)
        self.moments_start = len(self.tensors)
        self.of_optimizers: list[_FlatEntries] = [
            {key: self._add_entry(entry) for key, entry in _get_state(optimizer).items()}
            for optimizer in training.optimizers
        ]

    def start_measuring(
        self,
    ) -> tuple[Callable[[], NDArray[np.float64]], Callable[[], NormSummaries]]:
        """Start taking the norms, and return functions that read them and their summaries."""
        norms = _measure_floats(self.tensors)
        transfer = HostTransfer(norms.vectors)
        groups = slice(self._trained_count), slice(self.moments_start, None)

        @functools.cache
        def read() -> NDArray[np.float64]:
            return norms.arrange(transfer.read())

        return read, lambda: NormSummaries(
            *(NormSummary.from_norms(read()[group].tolist()) for group in groups)
        )

    def _add_model_tensors(self, getters: Sequence[TensorGetter]) -> None:
        for get in getters:
            self.of_model[get] = self._add(_find_plain_tensors(get()), None)

    def _add_entry(self, entry: object) -> tuple[list[Any], Any]:
        leaves, nesting = _internals.flatten(entry)
        for i, leaf in enumerate(leaves):
            if plain := _find_plain_tensors(leaf):
                leaves[i] = self._add(plain, _internals.make_empty_factory(leaf))
        return leaves, nesting

    def _add(self, plain: list[Tensor], make_empty: Callable[[], Tensor] | None) -> _SavedTensor:
        start = len(self.tensors)
        self.tensors += plain
        return _SavedTensor(slice(start, len(self.tensors)), _get_forms(plain), make_empty)


class TorchSnapshot:
    """A snapshot. It is made before its memory is allocated, and holds no values until `save`.

    Args:
        find_replicas: A function that divides the ranks' equal tensors among them.
        has_optimizer_state: Without the optimizers' state, a rollback restarts them.
    """

    _read_norms: Callable[[], NDArray[np.float64]]
    _loss_scale: Any

    def __init__(
        self,
        training: TrainingState,
        find_replicas: Callable[[Sequence[Tensor]], Sequence[TensorPart]],
        rank: int,
        *,
        has_optimizer_state: bool,
    ) -> None:
        self._training = training
        self._flat = flat = FlatState(training)
        self._count = len(flat.tensors) if has_optimizer_state else flat.moments_start
        tensors = flat.tensors[: self._count]
        self.copies = TensorCopies(tensors, find_replicas(tensors), rank)
        self._optimizers = [
            _SavedOptimizer(optimizer, entries if has_optimizer_state else None)
            for optimizer, entries in zip(training.optimizers, flat.of_optimizers, strict=True)
        ]
        self._is_exchanging = False

    @torch.no_grad()
    def save(self, memory: SnapshotMemory, streams: SideStreams) -> Callable[[], NormSummaries]:
        """Copy the tensors into `memory`, and return a function that reads their summaries."""
        flat = self._flat
        self._read_norms, read_summaries = flat.start_measuring()
        self._loss_scale = self._training.loss_scale()
        tensors = flat.tensors[: self._count]
        flat.tensors, flat.of_optimizers = [], []  # A snapshot must keep no live tensor alive.
        for position in range(flat.buffers_start, flat.moments_start):
            if not tensors[position].is_cpu:  # The next forward pass does not wait for the copy.
                tensors[position] = tensors[position].clone()
        self.copies.save(tensors, memory, streams)
        return read_summaries

    @torch.no_grad()
    def restore(self, ranks: RankGroup | None, *, only_corrupt: bool) -> bool:
        """Write the snapshot back, and return False if that needed `ranks` and they are None."""
        if self._is_exchanging:
            raise RuntimeError(
                "a rollback was interrupted while the ranks exchanged their shares of the "
                "snapshot, so their weights may differ: resume from a checkpoint"
            )
        training = self._training
        targets: list[Tensor | None] = [None] * self._count
        norms = self._read_norms() if only_corrupt else None
        for get, saved in self._flat.of_model.items():
            live = _find_plain_tensors(get())
            fits = [tensor.shape for tensor in live] == [shape for shape, _ in saved.forms]
            if fits and (norms is None or _any_corrupt(norms[saved.positions], live)):
                targets[saved.positions] = live
        for optimizer in self._optimizers:
            if norms is None:
                optimizer.prepare_restore(targets, training.state_keys_in_groups)
            else:
                optimizer.prepare_repair(targets, norms)
        self._is_exchanging = bool(ranks and self.copies.divided)
        is_complete = self.copies.restore(targets, ranks)
        self._is_exchanging = False
        training.after_restoring(with_all_ranks=ranks is not None)
        if self._loss_scale is not None:
            training.raise_loss_scale_to(self._loss_scale)
        return is_complete


class _SavedOptimizer:
    """All of an optimizer's state but the values of its tensors.

    Without `entries`, restoring restarts the optimizer.
    """

    def __init__(self, optimizer: Optimizer, entries: _FlatEntries | None) -> None:
        self._optimizer = optimizer
        self._entries: _FlatEntries = {}
        for key, (leaves, nesting) in (entries or {}).items():
            copies = [v if isinstance(v, _SavedTensor) else copy.deepcopy(v) for v in leaves]
            self._entries[key] = copies, nesting
        self._groups = [
            (group, _copy_numbers(getattr(optimizer, "defaults", {}) if entries is None else group))
            for group in optimizer.param_groups
        ]

    def prepare_restore(self, targets: list[Tensor | None], keys_in_groups: set[str]) -> None:
        """Restore all but the tensors' values, and enter the tensors among the `targets`."""
        for key in _get_state(self._optimizer).keys() - self._entries.keys():
            _internals.restart_state(self._optimizer, key)
        for key in self._entries:
            self._prepare_entry(key, targets)
        for group, numbers in self._groups:
            for name in keys_in_groups:
                if name in numbers:
                    group[name] = copy.deepcopy(numbers[name])
                elif _is_number(group.get(name)):
                    del group[name]

    def prepare_repair(self, targets: list[Tensor | None], norms: NDArray[np.float64]) -> None:
        """Add the corrupt entries to the `targets`, and restart those that no copy fits."""
        for key, entry in list(_get_state(self._optimizer).items()):
            live = [t for leaf in _internals.flatten(entry)[0] for t in _find_plain_tensors(leaf)]
            leaves, _ = self._entries.get(key, ([], None))
            saved = [leaf for leaf in leaves if isinstance(leaf, _SavedTensor)]
            if [form for each in saved for form in each.forms] == _get_forms(live):
                before = np.array([norm for each in saved for norm in norms[each.positions]])
                if _any_corrupt(before, live):
                    self._prepare_entry(key, targets)
            elif not np.isfinite(_measure_floats(live).read()).all():
                _internals.restart_state(self._optimizer, key)

    def _prepare_entry(self, key: object, targets: list[Tensor | None]) -> None:
        # Tensors that fit stay, since compiled steps and some optimizers keep their addresses.
        state = _get_state(self._optimizer)
        leaves, nesting = self._entries[key]
        live, live_nesting = _internals.flatten(state.get(key))
        if live_nesting != nesting:
            live = [None] * len(leaves)
        for i, saved in enumerate(leaves):
            if not isinstance(saved, _SavedTensor):
                live[i] = copy.deepcopy(saved)
                continue
            if saved.make_empty and saved.forms != _get_forms(_find_plain_tensors(live[i])):
                live[i] = saved.make_empty()
            targets[saved.positions] = _find_plain_tensors(live[i])
        state[key] = _internals.unflatten(live, nesting)


def _find_plain_tensors(value: object) -> list[Tensor]:
    """Return the dense tensors that hold this rank's part of a tensor, such as codes and scales."""
    if (local := local_data(value)) is None or local.layout != torch.strided:
        return []
    if (inner := _internals.inner_tensors(local)) is None:
        return [local]
    return [tensor for each in inner for tensor in _find_plain_tensors(each)]


def _get_forms(tensors: Sequence[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _measure_floats(tensors: Sequence[Tensor]) -> TensorNorms:
    """Take the norms. Integers and quantised codes count as 0, as damage shows in their scales."""

    def is_float(tensor: Tensor) -> bool:
        return tensor.itemsize > 1 and (tensor.is_floating_point() or tensor.is_complex())

    return TensorNorms([tensor if is_float(tensor) else None for tensor in tensors])


def _any_corrupt(norms_before: NDArray[np.float64], live: Sequence[Tensor]) -> bool:
    return bool(is_corrupt(norms_before, _measure_floats(live).read()).any())


def _get_state(optimizer: Optimizer) -> dict[Any, Any]:
    return getattr(optimizer, "state", {})


def _copy_numbers(settings: dict[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({name: value for name, value in settings.items() if _is_number(value)})


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) in ((), (1,))
