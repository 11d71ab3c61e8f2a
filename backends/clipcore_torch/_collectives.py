"""The collectives that sharded gradients need, through `torch.distributed`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from clipcore import _names
from clipcore._layout import Layout
from clipcore._sharded import ShardedBackend, Sharding
from clipcore_torch._backend import EagerBackend
from clipcore_torch._cpu import CpuBackend


@functools.lru_cache(maxsize=64)
def _flags(mask: tuple[bool, ...], device: torch.device) -> Tensor:
    return torch.tensor(mask, device=device)  # Cached, as a copy to a device waits for it.


class DistributedBackend(ShardedBackend):
    def __init__(self, device: torch.device, sharding: Sharding, weights: Sequence[Tensor]) -> None:
        local = CpuBackend() if device.type == "cpu" else EagerBackend(device)
        is_single = not any(w.dtype in (torch.float64, torch.complex128) for w in weights)
        # Stages may differ in dtype, and all must choose alike.
        fit = is_single and local.dtype == torch.float64 and sharding.stages is None
        super().__init__(local, sharding, squares_fit=fit)
        self._device = device

    def flags(self, mask: tuple[bool, ...]) -> Tensor:
        return _flags(mask, self._device)

    def all_reduce(self, values: Tensor, group: Any, op: Literal["sum", "max"]) -> Tensor:
        # Gradients offloaded to the CPU can belong to a group that only serves GPUs.
        is_stranded = values.is_cpu and dist.get_backend(group) == "nccl"
        result = values.to("cuda" if is_stranded else values.device, copy=True).contiguous()
        dist.all_reduce(result, dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX, group)
        return result.to(values.device)


def _gathered(value: Any, group: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def set_up_stages(layout: Layout, stages: Any, set_up: Callable[[Layout], None]) -> None:
    """Call `set_up` with the other stages' names. If it fails on one stage, it fails on all."""
    own = [*(layout.names or ()), *(alias for alias, _ in layout.aliases)]
    names = [name for each in _gathered([*own, *_names.unwrapped(own)], stages) for name in each]
    failure = None
    try:
        set_up(layout._replace(elsewhere=tuple(names)))
    except ValueError as error:
        failure = error
    for found in _gathered(failure, stages):
        if found is not None:
            raise failure or found
