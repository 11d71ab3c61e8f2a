"""Cheap copies of tensors: of weights before an update, and of small results for the host."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clipcore_torch._compute._arrays import statistics_dtype
from clipcore_torch._compute._internals import foreach_copy_
from clipcore_torch._compute._kernels import group_by_device_and_dtype

_ALIGNMENT_BYTES = 64
_MAX_CACHED_VIEWS = 10**5


class Scratch:
    """Memory for the copies of the weights against which one update is measured.

    On the CPU the memory is reused from step to step, because fresh pages cost more than the copy.
    """

    def __init__(self) -> None:
        self.free()

    def free(self) -> None:
        self._memory: Tensor | None = None
        self._views: dict[Hashable, Tensor] = {}
        """Views of the memory by offset, dtype and shape, which are reused too."""

    def copy(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copy each tensor on its own device. The copies are valid until the next call."""
        offsets: list[int | None] = []
        size = 0
        for tensor in tensors:
            if _is_plain_cpu_tensor(tensor):
                offsets.append(size)
                size += math.ceil(tensor.nbytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
            else:
                offsets.append(None)
        if self._memory is None or size > len(self._memory) or len(self._views) > _MAX_CACHED_VIEWS:
            self.free()
            # On Linux, NumPy asks for huge pages from 4 MiB on, which fill five times as fast.
            self._memory = torch.from_numpy(np.empty(max(size, 1), np.uint8))[:size]

        copies = []
        for tensor, offset in zip(tensors, offsets, strict=True):
            key = offset, tensor.dtype, tensor.shape
            if offset is not None and key not in self._views:
                raw = self._memory[offset : offset + tensor.nbytes]
                self._views[key] = raw.view(tensor.dtype).view(tensor.shape)
            copies.append(torch.empty_like(tensor) if offset is None else self._views[key])
        for group in group_by_device_and_dtype(tensors).values():
            foreach_copy_([copies[i] for i in group], [tensors[i] for i in group])
        return copies


def _is_plain_cpu_tensor(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and tensor.is_cpu and tensor.is_contiguous()


class HostTransfer:
    """Starts one copy of several small values to the host, so that they can be read later.

    A step later the copy has finished, and the device has that step's work to go on with. So
    reading then does not stall it.

    Args:
        values: Numbers, NumPy arrays and tensors. Tensors on an accelerator are read as they are at
            this moment. The others are not copied, and must not change before `read`.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self._host_values = [None if is_on_accelerator(value) else value for value in values]
        self._vector: Tensor | None = None
        self._slices: list[slice] = []
        self._event = None
        if tensors := [value.detach() for value in values if is_on_accelerator(value)]:
            vector, self._slices = concatenate_tensors(tensors)
            device_module: Any = getattr(torch, vector.device.type, None)
            if hasattr(device_module, "current_stream"):
                self._vector = vector.to("cpu", non_blocking=True)
                self._event = device_module.current_stream(vector.device).record_event()
            else:  # Without events, only `read` can copy to the host safely.
                self._vector = vector.clone()

    def read(self) -> list[NDArray[np.float64]]:
        """Wait for the copy, and return each value as a flat array."""
        if self._event is not None:
            self._event.synchronize()
            self._event = None
        vector = np.array([] if self._vector is None else self._vector.tolist())
        slices = iter(self._slices)
        return [vector[next(slices)] if v is None else _to_flat_array(v) for v in self._host_values]


def is_on_accelerator(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def concatenate_tensors(tensors: Sequence[Tensor]) -> tuple[Tensor, list[slice]]:
    """Return the tensors as one float vector on the first one's device, and each one's slice."""
    device = tensors[0].device
    # `cat` takes a single launch only if its inputs have one dtype.
    groups = group_by_device_and_dtype(tensors).values()
    parts = [_cat([tensors[i].reshape(-1) for i in group]) for group in groups]
    vector = _cat([part.to(device, statistics_dtype(device)) for part in parts])
    slices = [slice(0)] * len(tensors)
    start = 0
    for group in groups:
        for position in group:
            slices[position] = slice(start, start + tensors[position].numel())
            start = slices[position].stop
    return vector, slices


def _cat(vectors: list[Tensor]) -> Tensor:
    return vectors[0] if len(vectors) == 1 else torch.cat(vectors)


def _to_flat_array(value: Any) -> NDArray[np.float64]:
    return np.array(value.tolist() if isinstance(value, Tensor) else value, float).reshape(-1)
