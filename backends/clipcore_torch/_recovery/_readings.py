"""Each step's readings: the same on all ranks, and on the host one step later."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from clipcore._adapter import Reading
from clipcore_torch._compute._ops import all_reduce

Value = Tensor | float


class Signs(NamedTuple):
    """What one rank saw in one step. A flag is 1 or 0, and all are summed over the ranks."""

    loss_total: Value = 0.0
    loss_count: Value = 0.0
    has_bad_gradients: Value = 0.0
    has_bad_update: Value = 0.0
    was_dropped: Value = 0.0
    was_skipped: Value = 0.0
    was_bounded: Value = 0.0
    update_ratio: Value = 0.0
    has_leapt: Value = 0.0
    has_damaged_snapshot: Value = 0.0
    has_ruined_buffers: Value = 0.0
    copy_failed: Value = 0.0
    rate: Value = 0.0
    share_far_over: Value = 0.0
    ranks: Value = 1.0

    def reading(self) -> Reading:
        """Of signs that are on the host."""
        is_optimizers_fault = self.has_bad_update and not self.has_bad_gradients
        return Reading(
            float(self.loss_total / self.loss_count) if self.loss_count else None,
            bool(self.has_bad_gradients),
            bool(self.has_leapt or self.has_damaged_snapshot or is_optimizers_fault),
            bool(self.copy_failed),
            float(self.rate / self.ranks),
            float(self.share_far_over / self.ranks),
        )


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


def _on_device(value: Value, device: torch.device) -> Tensor:
    if isinstance(value, Tensor) and not value.is_cpu:
        return value.reshape(()).to(device, torch.float32)
    # Filled in by a kernel, since a copy from the host would wait.
    return torch.full((), float(value), dtype=torch.float32, device=device)
