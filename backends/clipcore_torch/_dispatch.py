"""Choosing the back end for a call."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipcore._backend import Backend
from clipcore._numerics import narrowed
from clipcore_torch._backend import EagerBackend, TorchBackend
from clipcore_torch._cpu import CpuBackend
from clipcore_torch._host import HostBackend

_HOST = HostBackend(CpuBackend())


def home_device(params: Sequence[Tensor]) -> torch.device:
    """Where the statistics run: the first accelerator in use, if there is one."""
    for param in params:
        if not param.is_cpu:
            return param.device
    return torch.device("cpu")


def backend_for(device: torch.device) -> Backend:
    if torch.compiler.is_compiling():
        return TorchBackend(device)
    return _HOST if device.type == "cpu" else EagerBackend(device)


def quietly(ops: Backend) -> contextlib.AbstractContextManager[Any]:
    """NumPy warns of overflows in results that the core goes on to discard."""
    return np.errstate(all="ignore") if isinstance(ops, HostBackend) else contextlib.nullcontext()


def returned_norm(ops: Backend, norm: Any, weights: Sequence[Tensor]) -> Tensor:
    """The norm as a 0-d tensor: float32, unless a parameter is in double precision."""
    dtypes = {weight.dtype for weight in weights}
    is_double = torch.float64 in dtypes or torch.complex128 in dtypes
    if isinstance(ops, HostBackend):
        dtype = np.float64 if is_double else np.float32
        fitting = norm.astype(dtype) if norm[0] < 1e38 else narrowed(np, norm, dtype)
        return torch.from_numpy(fitting.reshape(()))
    found: Tensor = narrowed(ops.xp, norm, ops.dtype if is_double else torch.float32)
    return found[0]
