"""PyTorch's implementation of the three interfaces through which the core works on tensors.

The core decides how much to clip, and leaves the rest to an `Ops`: its `Arrays` compute with norms
and flags, its `Kernels` read and write the gradients' elements, and its `Ranks` reduce over
processes. This module chooses the three for a device. It is the only part of the PyTorch adapter
that `clipcore_keras` imports.

- `_arrays` has the array namespace, and the `Arrays` for accelerators and `torch.compile`.
- `_kernels` has the `Kernels` for accelerators and `torch.compile`.
- `_cpu` has the `Kernels` for the CPU, which call the C code in `_native` where they can.
- `_fused` replaces the whole step by a few Triton kernels, for `Clipper(rule, fused=True)`.
- `_copying` copies weights before an update, and small results to the host.
"""

import contextlib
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
from clipcore_torch._compute._arrays import AcceleratorArrays, TorchArrays
from clipcore_torch._compute._arrays import statistics_dtype as statistics_dtype
from clipcore_torch._compute._cpu import CpuKernels
from clipcore_torch._compute._kernels import CompiledKernels, ForeachKernels, TorchStorage

_CPU_OPS = Ops(NUMPY_ARRAYS, CpuKernels(), Ranks())


def select_ops(device: torch.device) -> Ops:
    """Return the `Ops` for tensors that are not sharded, with the statistics on `device`."""
    if torch.compiler.is_compiling():
        arrays = TorchArrays(device)
        return Ops(arrays, CompiledKernels(arrays, TorchStorage(device)), Ranks())
    return _CPU_OPS if device.type == "cpu" else accelerator_ops(device)


def accelerator_ops(device: torch.device) -> Ops:
    """Return eager `Ops` that never read a value on the host."""
    arrays = AcceleratorArrays(device)
    return Ops(arrays, ForeachKernels(arrays, TorchStorage(device)), Ranks())


def sharded_ops(device: torch.device, sharding: Sharding, weights: Sequence[Tensor]) -> Ops:
    """Return `Ops` that combine this rank's norms with those of the other ranks."""
    local = select_ops(device)
    # The squared norm of a float32 tensor cannot overflow float64, which saves rescaling it. But
    # pipeline stages may differ in dtype, and all ranks must make the same choice.
    is_wider = statistics_dtype(device) == torch.float64 and not has_double_precision(weights)
    squares_fit = is_wider and sharding.stages is None
    ranks = ShardedRanks(local.arrays, sharding, all_reduce, squares_fit=squares_fit)
    return Ops(local.arrays, local.kernels, ranks)


def all_reduce(values: Array, group: Any, reduction: Reduction) -> Array:
    """Return a reduced copy of a tensor or a NumPy array, of the same type and device."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    result = tensor.to(collective_device(tensor.device, group), copy=True).contiguous()
    dist.all_reduce(result, dist.ReduceOp.SUM if reduction == "sum" else dist.ReduceOp.MAX, group)
    result = result.to(tensor.device)
    return result if tensor is values else result.numpy()


def collective_device(device: torch.device, group: Any) -> torch.device:
    """Return the device to which a tensor on `device` must go for a collective of `group`.

    Gradients that are offloaded to the CPU can belong to a group that supports only GPUs.
    """
    if device.type != "cpu":
        return device
    # The configuration looks like "cpu:gloo,cuda:nccl". `get_backend` is of no use here, since it
    # returns "undefined" after an `init_process_group()` without arguments.
    supported = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    return device if "cpu" in supported else torch.device(supported[0])


def has_double_precision(weights: Sequence[Tensor]) -> bool:
    dtypes = {weight.dtype for weight in weights}
    return torch.float64 in dtypes or torch.complex128 in dtypes


def uses_numpy(ops: Ops) -> bool:
    """Return whether the statistics are NumPy arrays, as they are in eager mode on the CPU."""
    return ops.arrays is NUMPY_ARRAYS


def without_numpy_warnings(ops: Ops) -> contextlib.AbstractContextManager[object]:
    """Silence NumPy's warnings about overflows in results that the core goes on to discard."""
    return np.errstate(all="ignore") if uses_numpy(ops) else contextlib.nullcontext()
