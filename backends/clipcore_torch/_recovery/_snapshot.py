"""One moment of a run, off the device. Restoring it twice is the same as restoring it once."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from clipcore._adapter import Extent, Folder
from clipcore_torch._compute._ops import norms_by_device
from clipcore_torch._compute._transfer import OnTheirWay
from clipcore_torch._params._sharding import is_dtensor
from clipcore_torch._recovery import _internals
from clipcore_torch._recovery._copies import copies_of
from clipcore_torch._recovery._trained import Trained, values_of


class SavedModel:
    """The trained weights and the buffers, which are all that a forward pass depends on."""

    def __init__(self, trained: Trained, folder: Folder) -> None:
        self._trained = trained
        found = {place: place() for place in [*trained.weights(), *trained.buffers()]}
        present = {place: tensor for place, tensor in found.items() if tensor is not None}
        self.sizes = _Sizes([*present.values()])
        self._copies = dict(zip(present, copies_of([*present.values()], folder), strict=True))

    def tensors(self) -> list[Tensor]:
        return list(self._copies.values())

    def is_in_place(self) -> bool:
        pairs = ((place(), saved) for place, saved in self._copies.items())
        return all(live is not None and torch.equal(live.cpu(), saved) for live, saved in pairs)

    def restore(self) -> None:
        for place, saved in self._copies.items():
            if (live := place()) is not None and live.shape == saved.shape:
                live.copy_(saved)
        self._trained.after_writing_weights()


class _SavedTensor(NamedTuple):
    """With what it takes to make the tensor anew."""

    values: Tensor
    device: torch.device
    sharding: tuple[Any, dict[str, Any]] | None
    """A DTensor's class, and the arguments for its `from_local`."""

    def written_over(self, live: object) -> Tensor:
        """In place if that fits, since compiled steps and some optimizers keep addresses."""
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
        for key, (leaves, nesting) in self._state.items():
            live, live_nesting = _internals.flatten(state.get(key))
            pairs = zip(
                leaves, live if live_nesting == nesting else [None] * len(leaves), strict=True
            )
            state[key] = _internals.unflatten([_restored(*pair) for pair in pairs], nesting)
        for group, numbers in self._groups:
            for name in keys_in_groups:
                if name in numbers:
                    group[name] = copy.deepcopy(numbers[name])
                elif _is_a_number(group.get(name)):
                    del group[name]


class Snapshot:
    """It raises as `copies_of` does."""

    def __init__(self, trained: Trained, folder: Folder) -> None:
        self._trained = trained
        self.model = SavedModel(trained, folder)
        moments = moments_of(trained)
        copies = iter(copies_of(moments, folder))
        self._optimizers = [_SavedOptimizer(each, copies) for each in trained.optimizers]
        self._sizes = self.model.sizes, _Sizes(moments)

    def is_damaged_since(self, trusted: "Snapshot") -> bool:
        pairs = zip(self._sizes, trusted._sizes, strict=True)
        return any(own.extent().is_damaged_since(earlier.extent()) for own, earlier in pairs)

    def restore(self) -> None:
        self.model.restore()
        for optimizer in self._optimizers:
            optimizer.restore(self._trained.keys_of_state_in_groups)


def moments_of(trained: Trained) -> list[Tensor]:
    """Every tensor in the optimizers' state, in the order in which `_saved` takes their copies."""
    states = [value for each in trained.optimizers for value in _state_of(each).values()]
    found = (values_of(leaf) for state in states for leaf in _internals.flatten(state)[0])
    return [tensor for tensor in found if tensor is not None]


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


class _Sizes:
    """Taken on the tensors' devices, and read once they have arrived."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        plain = [tensor for tensor in tensors if type(tensor) is Tensor]
        self._norms = OnTheirWay(list(norms_by_device(plain, 2.0).values()))

    def extent(self) -> Extent:
        return Extent.of([norm for part in self._norms.read() for norm in part.tolist()])
