"""Measuring the tensors around each step, so that the core can find the user's writes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clipcore._guard._step_stats import Findings
from clipcore._guard._writes import FrozenWeights, WriteDetector
from clipcore_torch._attach._buffers import Place
from clipcore_torch._attach._internals import versions
from clipcore_torch._compute import _native
from clipcore_torch._compute._internals import foreach_norm
from clipcore_torch._compute._ops import ops_for
from clipcore_torch._compute._transfer import OnTheirWay
from clipcore_torch._guard._internals import inner_tensors
from clipcore_torch._guard._trained import Trained

_FORM = operator.attrgetter("shape", "dtype")
_TOLERANCE = 1e-9
"""The same kernel measures a tensor each time, so an unchanged one gives the same norm."""


class Norms:
    """The 2-norms of some tensors, on their devices. A tensor that cannot be read counts as 0."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        by_kind: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
        for position, tensor in enumerate(tensors):
            if tensor is not None and can_be_measured(tensor):
                by_kind.setdefault((tensor.device, tensor.dtype), {})[position] = tensor
        self._count = len(tensors)
        self._positions = [position for own in by_kind.values() for position in own]
        self.vectors = [_norms_of_one_kind(list(own.values())) for own in by_kind.values()]

    @staticmethod
    def at(places: Sequence[Place]) -> "Norms":
        return Norms([place() for place in places])

    @staticmethod
    def known(norms: NDArray[np.float64]) -> "Norms":
        """Wrap norms that are on the host already."""
        found = Norms([])
        found._count, found._positions, found.vectors = len(norms), [*range(len(norms))], [norms]
        return found

    def in_order(self, arrived: list[NDArray[np.float64]]) -> NDArray[np.float64]:
        """Take `vectors` off the front of a list that has reached the host, and join them."""
        norms = np.zeros(self._count)
        if self.vectors:
            norms[self._positions] = np.concatenate([arrived.pop(0) for _ in self.vectors])
        return norms

    def read(self) -> NDArray[np.float64]:
        """It waits for the device."""
        return self.in_order(OnTheirWay(self.vectors).read())

    def distance_to(self, other: "Norms") -> Any:
        """The distance between two measurements of the same tensors. It stays on the device."""
        if self._positions != other._positions:
            return 0.0
        with np.errstate(all="ignore"):
            distances = [
                torch.dist(own, theirs) if isinstance(own, Tensor) else np.linalg.norm(own - theirs)
                for own, theirs in zip(self.vectors, other.vectors, strict=True)
            ]
        on_devices = [each for each in distances if isinstance(each, Tensor)]
        if not on_devices:
            return float(sum(distances))
        return sum((each.to(on_devices[0]) for each in on_devices[1:]), on_devices[0])


def can_be_measured(tensor: Tensor) -> bool:
    """The CPU's kernel reads memory directly, and quantised tensors have no norm."""
    is_plain = type(tensor) is Tensor or (not tensor.is_cpu and inner_tensors(tensor) is None)
    return is_plain and tensor.layout == torch.strided and tensor.numel() > 0


def _norms_of_one_kind(tensors: list[Tensor]) -> Any:
    first = tensors[0]
    if first.is_complex():
        tensors = [tensor.abs() for tensor in tensors]
    elif not first.is_floating_point() or first.itemsize == 1:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).float()
        tensors = list(flat.split([tensor.numel() for tensor in tensors]))
    if first.is_cpu:
        with np.errstate(all="ignore"):
            return ops_for(first.device).kernels.norms(tensors, 2.0)
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    return torch.stack(foreach_norm(tensors, 2, dtype=wide))


_NO_NORMS = Norms([])


class _PlainWeights:
    """Ordinary parameters on the CPU, whose norms the native kernel takes in one call."""

    def __init__(self, params: list[Tensor], read: Callable[[], NDArray[np.float64]]) -> None:
        self.read = read
        self._params = params
        self._addresses = [*map(Tensor.data_ptr, params)]
        self._forms = [*map(_FORM, params)]

    @staticmethod
    def of(params: list[Tensor]) -> "_PlainWeights | None":
        table = _native.NATIVE.table(params)
        if table.left_out or not params:
            return None
        return _PlainWeights(params, _native.NATIVE.prepared_norms(table))

    def are_in_place(self) -> bool:
        """Whether `read` is still safe after the optimizer's step, which changes no shapes."""
        return [*map(Tensor.data_ptr, self._params)] == self._addresses

    def are_unchanged(self) -> bool:
        """Whether `read` is safe after the user's code, whose new tensor may reuse an address."""
        return self.are_in_place() and [*map(_FORM, self._params)] == self._forms


class _Measured(NamedTuple):
    """The norms around one step, on their way to the host with the step's two flags."""

    before: Norms
    after: Norms
    others: Norms
    arriving: OnTheirWay
    was_state_written: bool


class WriteTracker:
    """Finds the writes and the corruption in this rank's tensors. No step waits for it."""

    def __init__(self, trained: Trained) -> None:
        self._trained = trained
        self._detector: WriteDetector | None = None
        self._form: object = None
        self._identity: object = None
        self._state_marks: object = None
        self._plain: _PlainWeights | None = None
        self._before: tuple[Norms | NDArray[np.float64], bool] | None = None
        self._unread: list[_Measured] = []
        self._found = Findings.NONE
        self._frozen = FrozenWeights()
        self._unread_frozen: tuple[dict[int, Tensor], Norms, OnTheirWay] | None = None

    def accept(self) -> None:
        """Compare later norms with the present ones. It waits for the device."""
        trained = self._trained
        trained.refresh(finds_modules=True)
        weights = [place() for place in trained.weights]
        norms = np.concatenate([Norms(weights).read(), self._measure_others().read()])
        form = self._form_of(weights)
        if self._detector is None or form != self._form:
            self._detector = WriteDetector(norms, len(weights) + len(trained.teachers), _TOLERANCE)
        self._detector.norms = norms
        self._form, self._identity, self._plain = form, trained.identity(), None
        self._state_marks = self._marks_of_state()
        self._unread = []
        self._found = Findings.NONE

    def before_update(self) -> None:
        self._before = None
        self._follow_frozen_weights()
        trained, plain = self._trained, self._plain
        trained.refresh()
        if plain is None or trained.identity() != self._identity or not plain.are_unchanged():
            weights = self._weights_in_any_form()
            plain = self._plain = _PlainWeights.of(trained.plain_params())
        norms = Norms(weights) if plain is None else plain.read()
        self._before = norms, self._marks_of_state() != self._state_marks

    def after_update(self, skip: bool | Tensor, has_bad_gradients: Any) -> Any:
        """Start the norms on their way. Returns `StepStats.weight_change`, on the device."""
        if self._before is None:
            return 0.0
        before, was_state_written = self._before
        plain = self._plain if isinstance(before, np.ndarray) else None
        after = plain.read() if plain is not None and plain.are_in_place() else None
        others = self._measure_others()
        change = None
        if skip is False and not was_state_written:
            change = self._after_plain_step(before, after, others, has_bad_gradients)
        if change is None:
            before = Norms.known(before) if isinstance(before, np.ndarray) else before
            moved = before if after is None else Norms.known(after)
            if after is None and skip is not True:
                moved = Norms.at(self._trained.weights)
            values = [*before.vectors, *moved.vectors, *others.vectors, skip, has_bad_gradients]
            arriving = OnTheirWay(values)
            self._unread.append(_Measured(before, moved, others, arriving, was_state_written))
            change = moved.distance_to(before)
        self._state_marks = self._marks_of_state()
        self._before = None
        if self._frozen.is_starting():
            self.measure_frozen_weights()
        return change

    def _after_plain_step(
        self, before: Any, after: Any, others: Norms, has_bad_gradients: Any
    ) -> float | None:
        """Returns `StepStats.weight_change` if the detector can take the step at little cost."""
        if after is None or self._detector is None or self._unread or has_bad_gradients:
            return None
        if self._trained.teachers or self._trained.buffers:
            norms = others.read()
            before, after = np.concatenate([before, norms]), np.concatenate([after, norms])
        return self._detector.observe_plain_step(before, after)

    def take_findings(self, leave: int = 0) -> Findings:
        """Judge all measured steps but the last `leave`. Each finding is returned once."""
        while len(self._unread) > leave and self._detector is not None:
            measured = self._unread.pop(0)
            arrived = measured.arriving.read()
            before, after, others = (norms.in_order(arrived) for norms in measured[:3])
            is_skipped, is_bad = (bool(flag[0]) for flag in arrived)
            with np.errstate(invalid="ignore"):
                updates = np.concatenate([after - before, np.zeros_like(others)])
            self._found |= self._detector.observe(
                np.concatenate([after, others]),
                updates,
                "non-finite" if is_bad else "no step" if is_skipped else "moved",
                was_state_written=measured.was_state_written,
            )
        found, self._found = self._found, Findings.NONE
        return found

    def inspect(self) -> Findings:
        """Judge the tensors as they are now. It waits for the device."""
        weights = Norms(self._weights_in_any_form())
        others = self._measure_others()
        marks, self._state_marks = self._state_marks, self._marks_of_state()
        values = OnTheirWay([*weights.vectors, *weights.vectors, *others.vectors, True, False])
        self._unread.append(_Measured(weights, weights, others, values, marks != self._state_marks))
        return self.take_findings()

    def measure_frozen_weights(self) -> None:
        if frozen := self._trained.frozen_params():
            norms = Norms.at([self._trained.place_of(param) for param in frozen.values()])
            self._unread_frozen = frozen, norms, OnTheirWay(norms.vectors)
        else:
            self._frozen.observe({})

    def _follow_frozen_weights(self) -> None:
        if self._unread_frozen is None:
            return
        (params, norms, arriving), self._unread_frozen = self._unread_frozen, None
        if self._frozen.observe(dict(zip(params, norms.in_order(arriving.read()), strict=True))):
            changing = [param for key, param in params.items() if key in self._frozen.changing]
            self._trained.teachers = [*map(self._trained.place_of, changing)]

    def _weights_in_any_form(self) -> list[Tensor | None]:
        """A new tensor, shape or dtype is a write, and starts the comparison again."""
        self._trained.refresh()
        weights = [place() for place in self._trained.weights]
        if self._form_of(weights) == self._form:
            return weights
        found = self.take_findings() | Findings.WEIGHTS_WRITTEN
        self.accept()
        self._found = found
        return weights

    def _form_of(self, weights: list[Tensor | None]) -> object:
        forms = [None if weight is None else (weight.shape, weight.dtype) for weight in weights]
        return self._trained.identity(), forms

    def _measure_others(self) -> Norms:
        places = [*self._trained.teachers, *self._trained.buffers]
        return Norms.at(places) if places else _NO_NORMS

    def _marks_of_state(self) -> object:
        """They change if a tensor of the optimizers' state is replaced, or is written in place."""
        states = [
            s for each in self._trained.optimizers for s in getattr(each, "state", {}).values()
        ]
        values = [value for state in states if isinstance(state, dict) for value in state.values()]
        if {*map(type, values)} != {Tensor}:
            values = [value for value in values if isinstance(value, Tensor)]
        return [*map(id, values)], versions(values)
