"""Choosing the three interfaces for a call. `clipcore_keras` imports this module, and no other."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from clipcore import Array
from clipcore._ops import Ops
from clipcore._ops._numpy import NUMPY_ARRAYS
from clipcore._ops._ranks import Ranks, Reduction, ShardedRanks, Sharding
from clipcore_torch._compute._cpu import CpuKernels
from clipcore_torch._compute._kernels import (
    AcceleratorArrays,
    CompiledKernels,
    ForeachKernels,
    TorchArrays,
    TorchStorage,
    statistics_dtype,
)

__all__ = ["ops_for", "statistics_dtype", "uses_numpy", "without_numpy_warnings"]

_CPU_OPS = Ops(NUMPY_ARRAYS, CpuKernels(), Ranks())


def ops_for(device: torch.device) -> Ops:
    """For whole tensors, with the statistics on `device`."""
    if torch.compiler.is_compiling():
        arrays = TorchArrays(device)
        return Ops(arrays, CompiledKernels(arrays, TorchStorage(device)), Ranks())
    return _CPU_OPS if device.type == "cpu" else accelerator_ops(device)


def accelerator_ops(device: torch.device) -> Ops:
    arrays = AcceleratorArrays(device)
    return Ops(arrays, ForeachKernels(arrays, TorchStorage(device)), Ranks())


def sharded_ops(device: torch.device, sharding: Sharding, weights: Sequence[Tensor]) -> Ops:
    local = ops_for(device)
    is_wider = statistics_dtype(device) == torch.float64 and not has_doubles(weights)
    # Stages may differ in dtype, and all must choose alike.
    squares_fit = is_wider and sharding.stages is None
    ranks = ShardedRanks(local.arrays, sharding, all_reduce, squares_fit=squares_fit)
    return Ops(local.arrays, local.kernels, ranks)


def all_reduce(values: Array, group: Any, reduction: Reduction) -> Array:
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    result = tensor.to(served_device(tensor.device, group), copy=True).contiguous()
    dist.all_reduce(result, dist.ReduceOp.SUM if reduction == "sum" else dist.ReduceOp.MAX, group)
    result = result.to(tensor.device)
    return result if tensor is values else result.numpy()


def served_device(device: torch.device, group: Any) -> torch.device:
    """Gradients that are offloaded to the CPU can belong to a group that only serves GPUs."""
    if device.type != "cpu":
        return device
    # Such as "cuda:nccl". `get_backend` says only "undefined" after a bare init_process_group().
    served = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    return device if "cpu" in served else torch.device(served[0])


@torch.no_grad()
def norms_by_device(tensors: Sequence[Tensor], p: float) -> dict[tuple[int, ...], Array]:
    """Of those that hold ordinary floats: for each device, by their positions, a vector."""
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for position, tensor in enumerate(tensors):
        if tensor.is_floating_point() and tensor.itemsize > 1 and not tensor.is_meta:
            by_device.setdefault(tensor.device, {})[position] = tensor
    with np.errstate(all="ignore"):
        return {
            tuple(own): ops_for(device).kernels.norms(list(own.values()), p)
            for device, own in by_device.items()
        }


def peaks_of(tensors: Sequence[Tensor]) -> list[float]:
    """Each one's largest magnitude, or 0 if it holds no ordinary floats. It waits for them."""
    peaks: dict[int, float] = {}
    for positions, found in norms_by_device(tensors, math.inf).items():
        peaks.update(zip(positions, torch.as_tensor(found).tolist(), strict=True))
    return [peaks.get(position, 0.0) for position in range(len(tensors))]


def has_doubles(weights: Sequence[Tensor]) -> bool:
    dtypes = {weight.dtype for weight in weights}
    return torch.float64 in dtypes or torch.complex128 in dtypes


def uses_numpy(ops: Ops) -> bool:
    """Whether the statistics are NumPy arrays."""
    return ops.arrays is NUMPY_ARRAYS


def without_numpy_warnings(ops: Ops) -> contextlib.AbstractContextManager[object]:
    """NumPy warns of overflows in results that the core goes on to discard."""
    return np.errstate(all="ignore") if uses_numpy(ops) else contextlib.nullcontext()
