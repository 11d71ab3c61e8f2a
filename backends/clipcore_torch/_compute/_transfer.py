"""Bringing small arrays to the host, in a few launches and without a wait."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clipcore_torch._compute._kernels import statistics_dtype


def is_on_a_device(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def in_one_vector(tensors: Sequence[Tensor]) -> tuple[Tensor, list[slice]]:
    """On the first one's device, and where each is in it."""
    device = tensors[0].device
    by_kind: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for position, tensor in enumerate(tensors):
        by_kind.setdefault((tensor.device, tensor.dtype), []).append(position)
    # `cat` takes one launch only for tensors of one dtype.
    parts = [_joined([tensors[i].reshape(-1) for i in own]) for own in by_kind.values()]
    vector = _joined([part.to(device, statistics_dtype(device)) for part in parts])
    order = [position for own in by_kind.values() for position in own]
    edges = itertools.pairwise([0, *itertools.accumulate(tensors[i].numel() for i in order)])
    places = {position: slice(*own) for position, own in zip(order, edges, strict=True)}
    return vector, [places[position] for position in range(len(tensors))]


def _joined(vectors: list[Tensor]) -> Tensor:
    return vectors[0] if len(vectors) == 1 else torch.cat(vectors)


class Arrival:
    """Of the copies to the host that have been queued on a device so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = getattr(torch, device.type).current_stream(device).record_event()

    @staticmethod
    def can_be_awaited(device: torch.device) -> bool:
        return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "current_stream")

    def wait(self) -> None:
        """A step later they have arrived, and the device has that step's work to go on with."""
        if self._event is not None:
            self._event.synchronize()
            self._event = None


class OnTheirWay:
    """Numbers, arrays and tensors, as they are now. Those on the host must not change."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = [None if is_on_a_device(value) else value for value in values]
        self._arrival: Arrival | None = None
        self._vector: Tensor | None = None
        self._places: list[slice] = []
        if tensors := [value.detach() for value in values if is_on_a_device(value)]:
            self._vector, self._places = in_one_vector(tensors)
            if Arrival.can_be_awaited(device := self._vector.device):
                self._vector = self._vector.to("cpu", non_blocking=True)
                self._arrival = Arrival(device)
            else:
                self._vector = self._vector.clone()

    def read(self) -> list[NDArray[np.float64]]:
        """A flat array for each."""
        if self._arrival is not None:
            self._arrival.wait()
        vector = np.array([] if self._vector is None else self._vector.tolist())
        places = iter(self._places)
        return [vector[next(places)] if own is None else _flat(own) for own in self._values]


def _flat(value: Any) -> NDArray[np.float64]:
    return np.array(value.tolist() if isinstance(value, Tensor) else value, float).reshape(-1)
