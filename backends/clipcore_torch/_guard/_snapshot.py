"""The state of a run, off the device. Restoring it twice is the same as restoring it once."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from clipcore._guard._extents import Extent, Extents
from clipcore._guard._slots import Slot
from clipcore._guard._writes import is_corrupt
from clipcore_torch._attach._buffers import Place, values_of
from clipcore_torch._compute._transfer import OnTheirWay
from clipcore_torch._guard import _internals
from clipcore_torch._guard._copies import Copies, SideStreams
from clipcore_torch._guard._peers import Peers
from clipcore_torch._guard._shares import Part
from clipcore_torch._guard._trained import Trained
from clipcore_torch._guard._writes import Norms


class _Saved(NamedTuple):
    """One tensor of the run, whose plain tensors stand at `positions` among those of a snapshot."""

    positions: range
    shapes: list[torch.Size]
    dtypes: list[torch.dtype]
    make_blank: Callable[[], Tensor] | None


class RunTensors:
    """The plain tensors that make up a run at this moment, and where each belongs.

    Attributes:
        tensors: The weights, from `buffers_start` on the buffers, and from `moments_start` on the
            optimizers' state.
        states: For each optimizer and key, the leaves of that entry, and how they are nested.
    """

    def __init__(self, trained: Trained) -> None:
        self.tensors: list[Tensor] = []
        self.places = self._add_places([*trained.weights, *trained.masters()])
        self.trained_count = len(self.tensors)
        self.places |= self._add_places(trained.teachers)
        self.buffers_start = len(self.tensors)
        self.places |= self._add_places(trained.buffers)
        self.moments_start = len(self.tensors)
        self.states = [
            {key: self._add_entry(entry) for key, entry in _state_of(optimizer).items()}
            for optimizer in trained.optimizers
        ]

    def measure(self) -> tuple[Callable[[], NDArray[np.float64]], Callable[[], Extents]]:
        """Start taking the norms. The first result reads them, and the second their extents."""
        norms = _norms_of(self.tensors)
        arriving = OnTheirWay(norms.vectors)
        groups = slice(self.trained_count), slice(self.moments_start, None)

        @functools.cache
        def read() -> NDArray[np.float64]:
            return norms.in_order(arriving.read())

        return read, lambda: Extents(*(Extent.of(read()[group].tolist()) for group in groups))

    def _add_places(self, places: Sequence[Place]) -> dict[Place, _Saved]:
        return {place: self._add(_plain_tensors_of(place()), None) for place in places}

    def _add_entry(self, entry: object) -> tuple[list[Any], Any]:
        leaves, nesting = _internals.flatten(entry)
        return [
            self._add(plain, _internals.blueprint_of(leaf))
            if (plain := _plain_tensors_of(leaf))
            else leaf
            for leaf in leaves
        ], nesting

    def _add(self, plain: list[Tensor], make_blank: Callable[[], Tensor] | None) -> _Saved:
        positions = range(len(self.tensors), len(self.tensors) + len(plain))
        self.tensors += plain
        return _Saved(positions, [t.shape for t in plain], [t.dtype for t in plain], make_blank)


class SavedRun:
    """A snapshot. It is made before the room for it is, and holds no values until `save`."""

    _norms: Callable[[], NDArray[np.float64]]
    _loss_scale: Any

    def __init__(
        self,
        trained: Trained,
        find_shared: Callable[[Sequence[Tensor]], Sequence[Part]],
        rank: int,
        *,
        has_moments: bool,
    ) -> None:
        self._trained = trained
        self._run = run = RunTensors(trained)
        self._count = len(run.tensors) if has_moments else run.moments_start
        saved = run.tensors[: self._count]
        self.copies = Copies(saved, find_shared(saved), rank)
        self._optimizers = [
            _SavedOptimizer(optimizer, state if has_moments else None)
            for optimizer, state in zip(trained.optimizers, run.states, strict=True)
        ]
        self._is_exchanging = False

    @torch.no_grad()
    def save(self, slot: Slot, streams: SideStreams) -> tuple["SavedRun", Callable[[], Extents]]:
        run = self._run
        self._norms, extents = run.measure()
        self._loss_scale = self._trained.loss_scale()
        tensors, run.tensors, run.states = run.tensors[: self._count], [], []
        for position in range(run.buffers_start, run.moments_start):
            if not tensors[position].is_cpu:  # The next forward pass does not wait for the copy.
                tensors[position] = tensors[position].clone()
        self.copies.save(tensors, slot, streams)
        return self, extents

    @torch.no_grad()
    def restore(self, peers: Peers | None, *, only_corrupt: bool) -> bool:
        """Returns False if `peers` is None, and they keep a part of what is to be restored."""
        if self._is_exchanging:
            raise RuntimeError(
                "a rollback was interrupted while the ranks exchanged their shares of the "
                "snapshot, so their weights may differ: resume from a checkpoint"
            )
        trained = self._trained
        targets: list[Tensor | None] = [None] * self._count
        norms = self._norms() if only_corrupt else None
        for place, saved in self._run.places.items():
            live = _plain_tensors_of(place())
            fits = [tensor.shape for tensor in live] == saved.shapes
            if fits and (norms is None or _any_corrupt(norms[saved.positions], live)):
                targets[saved.positions.start : saved.positions.stop] = live
        for optimizer in self._optimizers:
            if norms is None:
                optimizer.prepare_restore(targets, trained.keys_of_state_in_groups)
            else:
                optimizer.prepare_repair(targets, norms)
        self._is_exchanging = bool(peers and self.copies.shared)
        is_whole = self.copies.restore(targets, peers)
        self._is_exchanging = False
        trained.after_restoring(with_all_ranks=peers is not None)
        if self._loss_scale is not None:
            trained.raise_loss_scale_to(self._loss_scale)
        return is_whole


class _SavedOptimizer:
    """All of an optimizer's state but the values of its tensors. Without `state`, it restarts."""

    def __init__(
        self, optimizer: Optimizer, state: dict[Any, tuple[list[Any], Any]] | None
    ) -> None:
        self._optimizer = optimizer
        self._state = {
            key: ([leaf if isinstance(leaf, _Saved) else copy.deepcopy(leaf) for leaf in own], form)
            for key, (own, form) in (state or {}).items()
        }
        self._groups = [
            (group, _numbers_in(getattr(optimizer, "defaults", {}) if state is None else group))
            for group in optimizer.param_groups
        ]

    def prepare_restore(self, targets: list[Tensor | None], keys_in_groups: set[str]) -> None:
        """Restore all but the tensors' values, and enter the tensors among the `targets`."""
        for key in _state_of(self._optimizer).keys() - self._state.keys():
            _internals.restart_state(self._optimizer, key)
        for key in self._state:
            self._prepare_entry(key, targets)
        for group, numbers in self._groups:
            for name in keys_in_groups:
                if name in numbers:
                    group[name] = copy.deepcopy(numbers[name])
                elif _is_a_number(group.get(name)):
                    del group[name]

    def prepare_repair(self, targets: list[Tensor | None], norms: NDArray[np.float64]) -> None:
        """Add the corrupt entries to the `targets`, and restart those that no copy fits."""
        for key, entry in list(_state_of(self._optimizer).items()):
            live = [t for leaf in _internals.flatten(entry)[0] for t in _plain_tensors_of(leaf)]
            saved = [leaf for leaf in self._state.get(key, [()])[0] if isinstance(leaf, _Saved)]
            if _fits(saved, live):
                if _any_corrupt(norms[[i for leaf in saved for i in leaf.positions]], live):
                    self._prepare_entry(key, targets)
            elif not np.isfinite(_norms_of(live).read()).all():
                _internals.restart_state(self._optimizer, key)

    def _prepare_entry(self, key: object, targets: list[Tensor | None]) -> None:
        """Tensors that fit stay, as compiled steps and some optimizers keep their addresses."""
        state = _state_of(self._optimizer)
        leaves, nesting = self._state[key]
        live, live_nesting = _internals.flatten(state.get(key))
        live = live if live_nesting == nesting else [None] * len(leaves)
        for i, saved in enumerate(leaves):
            if not isinstance(saved, _Saved):
                live[i] = copy.deepcopy(saved)
                continue
            if saved.make_blank is not None and not _fits([saved], _plain_tensors_of(live[i])):
                live[i] = saved.make_blank()
            targets[saved.positions.start : saved.positions.stop] = _plain_tensors_of(live[i])
        state[key] = _internals.unflatten(live, nesting)


def _plain_tensors_of(value: object) -> list[Tensor]:
    """The dense tensors that hold this rank's part of a tensor, such as its codes and scales."""
    if (own := values_of(value)) is None or own.layout != torch.strided:
        return []
    inner = _internals.inner_tensors(own)
    return [own] if inner is None else [t for each in inner for t in _plain_tensors_of(each)]


def _fits(saved: Sequence[_Saved], live: Sequence[Tensor]) -> bool:
    forms = [form for each in saved for form in zip(each.shapes, each.dtypes, strict=True)]
    return forms == [(tensor.shape, tensor.dtype) for tensor in live]


def _norms_of(tensors: Sequence[Tensor]) -> Norms:
    """Integers and quantised codes count as 0, since damage shows in the scales beside them."""
    return Norms(
        [
            t if t.itemsize > 1 and (t.is_floating_point() or t.is_complex()) else None
            for t in tensors
        ]
    )


def _any_corrupt(norms_before: NDArray[np.float64], live: Sequence[Tensor]) -> bool:
    return bool(is_corrupt(norms_before, _norms_of(live).read()).any())


def _state_of(optimizer: Optimizer) -> dict[Any, Any]:
    return getattr(optimizer, "state", {})


def _numbers_in(settings: dict[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({name: value for name, value in settings.items() if _is_a_number(value)})


def _is_a_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) in ((), (1,))
