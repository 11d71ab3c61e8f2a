"""Each step's readings: the same on all ranks, and on the host one step later."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from clipcore._adapter import Signs
from clipcore_torch._compute._ops import all_reduce


class SignsOnTheirWay:
    """If `is_shared`, making one is a collective."""

    def __init__(self, signs: Signs, device: torch.device, *, is_shared: bool) -> None:
        self._arrival: Any = None
        if device.type == "cpu":
            values = torch.tensor([float(value) for value in signs], device=device)
        else:
            values = torch.stack([_on_device(value, device) for value in signs])
        if is_shared and dist.is_available() and dist.is_initialized():
            values = torch.as_tensor(all_reduce(values, dist.group.WORLD, "sum"))
        streams = None if values.is_cpu else getattr(torch, device.type, None)
        if streams is not None and hasattr(streams, "current_stream"):
            values = values.to("cpu", non_blocking=True)
            self._arrival = streams.current_stream(device).record_event()
        self._values = values

    def read(self) -> Signs:
        """A step later they have arrived, and the device has that step's work to go on with."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return Signs(*self._values.tolist())


def _on_device(value: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(value, Tensor) and not value.is_cpu:
        return value.reshape(()).to(device, torch.float32)
    # Filled in by a kernel, since a copy from the host would wait.
    return torch.full((), float(value), dtype=torch.float32, device=device)
