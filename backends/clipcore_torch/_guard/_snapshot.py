"""The state of a run, off the device. Restoring it twice is the same as restoring it once."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from clipcore._adapter import Folder, is_corrupt
from clipcore_torch._attach._buffers import values_of
from clipcore_torch._guard import _internals
from clipcore_torch._guard._copies import copies_of
from clipcore_torch._guard._trained import Trained
from clipcore_torch._guard._writes import Norms
from clipcore_torch._params._sharding import is_dtensor


class SavedRun:
    """Copies of all that `Trained` lists. Making one raises as `copies_of` does."""

    @torch.no_grad()
    def __init__(self, trained: Trained, folder: Folder) -> None:
        self._trained = trained
        places = [*trained.weights, *trained.masters(), *trained.teachers, *trained.buffers]
        present = {place: tensor for place in places if (tensor := place()) is not None}
        self._copies = dict(zip(present, copies_of([*present.values()], folder), strict=True))
        moments = iter(copies_of(moments_of(trained), folder))
        self._optimizers = [_SavedOptimizer(each, moments) for each in trained.optimizers]
        self._loss_scale = trained.loss_scale()

    @torch.no_grad()
    def restore(self, *, only_corrupt: bool) -> None:
        trained = self._trained
        for place, saved in self._copies.items():
            fits = (live := place()) is not None and live.shape == saved.shape
            if live is not None and fits and (not only_corrupt or _any_corrupt([saved], [live])):
                live.copy_(saved)
        trained.after_writing_weights()
        for optimizer in self._optimizers:
            if only_corrupt:
                optimizer.repair()
            else:
                optimizer.restore(trained.keys_of_state_in_groups)
        if self._loss_scale is not None:
            trained.raise_loss_scale_to(self._loss_scale)


class _SavedTensor(NamedTuple):
    """A copy of a tensor, with what it takes to make the tensor anew."""

    values: Tensor
    device: torch.device
    sharding: tuple[Any, dict[str, Any]] | None
    """A DTensor's class, and the arguments for its `from_local`."""

    def written_over(self, live: object) -> Tensor:
        """Restore in place if that fits, as compiled steps and some optimizers keep addresses."""
        own = values_of(live)
        values = self.values
        fits = own is not None and (own.shape, own.dtype) == (values.shape, values.dtype)
        if fits and isinstance(live, Tensor) and own is not None and own.layout == torch.strided:
            own.copy_(values)
            return live
        local = values.to(self.device, copy=True)
        if self.sharding is None:
            return local
        kind, arguments = self.sharding
        rebuilt: Tensor = kind.from_local(local, **arguments)
        return rebuilt


class _SavedOptimizer:
    def __init__(self, optimizer: Optimizer, copies: Iterator[Tensor]) -> None:
        self._optimizer = optimizer
        self._state = {key: _saved(value, copies) for key, value in _state_of(optimizer).items()}
        self._groups = [
            (group, copy.deepcopy({k: v for k, v in group.items() if _is_a_number(v)}))
            for group in optimizer.param_groups
        ]

    def restore(self, keys_in_groups: set[str]) -> None:
        state = _state_of(self._optimizer)
        for key in state.keys() - self._state.keys():
            del state[key]
        for key in self._state:
            self._restore_entry(key)
        for group, numbers in self._groups:
            for name in keys_in_groups:
                if name in numbers:
                    group[name] = copy.deepcopy(numbers[name])
                elif _is_a_number(group.get(name)):
                    del group[name]

    def repair(self) -> None:
        """Restore the state of each parameter that is corrupt, or drop it if no copy fits."""
        state = _state_of(self._optimizer)
        for key, entry in list(state.items()):
            live = _tensors_in(entry)
            leaves = self._state.get(key, ([], None))[0]
            saved = [leaf.values for leaf in leaves if isinstance(leaf, _SavedTensor)]
            if [(t.shape, t.dtype) for t in saved] == [(t.shape, t.dtype) for t in live]:
                if _any_corrupt(saved, live):
                    self._restore_entry(key)
            elif not np.isfinite(Norms(live).read()).all():
                del state[key]

    def _restore_entry(self, key: object) -> None:
        state = _state_of(self._optimizer)
        leaves, nesting = self._state[key]
        live, live_nesting = _internals.flatten(state.get(key))
        pairs = zip(leaves, live if live_nesting == nesting else [None] * len(leaves), strict=True)
        state[key] = _internals.unflatten([_restored(*pair) for pair in pairs], nesting)


def moments_of(trained: Trained) -> list[Tensor]:
    """Every tensor in the optimizers' state, in the order in which `_saved` takes their copies."""
    states = [value for each in trained.optimizers for value in _state_of(each).values()]
    return [tensor for state in states for tensor in _tensors_in(state)]


def _tensors_in(entry: object) -> list[Tensor]:
    found = map(values_of, _internals.flatten(entry)[0])
    return [tensor for tensor in found if tensor is not None]


def _any_corrupt(saved: Sequence[Tensor], live: Sequence[Tensor]) -> bool:
    now = Norms(live).read()  # It waits for the device, and so for the copies to arrive.
    return bool(is_corrupt(Norms(saved).read(), now).any())


def _state_of(optimizer: Optimizer) -> dict[Any, Any]:
    return getattr(optimizer, "state", {})


def _saved(entry: object, copies: Iterator[Tensor]) -> tuple[list[Any], Any]:
    leaves, nesting = _internals.flatten(entry)
    for i, leaf in enumerate(leaves):
        if (own := values_of(leaf)) is None:
            leaves[i] = copy.deepcopy(leaf)
        else:
            leaves[i] = _SavedTensor(next(copies), own.device, _sharding_of(leaf))
    return leaves, nesting


def _sharding_of(tensor: Any) -> tuple[Any, dict[str, Any]] | None:
    if not is_dtensor(tensor):
        return None
    where = {"device_mesh": tensor.device_mesh, "placements": tensor.placements}
    return type(tensor), {**where, "shape": tensor.shape, "stride": tensor.stride()}


def _restored(saved: object, live: object) -> object:
    return saved.written_over(live) if isinstance(saved, _SavedTensor) else copy.deepcopy(saved)


def _is_a_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) in ((), (1,))
