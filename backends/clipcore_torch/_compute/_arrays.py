"""The array namespace `xp` for PyTorch, and the `Arrays` that compute a step's statistics with it.

The statistics are the small arrays of a step: norms, limits, factors, flags and histories. Nothing
here turns a Python number into a tensor on the host, because copying that to a device would make
the host wait. Eager mode on the CPU does not use these classes, since NumPy is faster there.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from clipcore import Array, Criterion, Namespace
from clipcore._engine._scalar_step import HostLimit
from clipcore._ops._arrays import Arrays
from clipcore._types import History

DEVICES_WITH_FLOAT64 = {"cpu", "cuda", "meta"}
FOREACH_ORDERS = (1, 2, math.inf)
"""The orders p for which PyTorch takes the p-norms of many tensors in one kernel."""

_Shape = int | Sequence[int]


def statistics_dtype(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in DEVICES_WITH_FLOAT64 else torch.float32


def is_capturing(device: torch.device) -> bool:
    """Return whether operations are being recorded in a CUDA graph, rather than run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _with_numpy_arguments(reduction: Callable[..., Tensor]) -> Any:
    """Return a static method that calls a PyTorch reduction with `axis` and `keepdims`."""

    def reduce(x: Tensor, *, axis: Any = None, keepdims: bool = False) -> Tensor:
        if axis == ():  # PyTorch would take this to mean all axes.
            return x
        return reduction(x, dim=tuple(range(x.ndim)) if axis is None else axis, keepdim=keepdims)

    return staticmethod(reduce)


class TorchNamespace:
    """The functions of `clipcore.Namespace`, for tensors on one device.

    Args:
        device: Where new tensors are created.
        dtype: The default dtype of new floating-point tensors.
        cache_scalars: Keep Python numbers on the device, where `torch.where` would otherwise launch
            a kernel for each. Turn this off under `torch.compile`, and while a CUDA graph is being
            captured, since the graph would go on reading a number after it has left the cache.
    """

    def __init__(
        self, device: torch.device, dtype: torch.dtype, cache_scalars: bool = True
    ) -> None:
        self._device = device
        self._dtype = dtype
        self._cache_scalars = cache_scalars

    bool = torch.bool
    int32 = torch.int32
    float32 = torch.float32
    inf = math.inf
    nan = math.nan
    e = math.e
    pi = math.pi

    abs = staticmethod(torch.abs)
    broadcast_to = staticmethod(torch.broadcast_to)
    ceil = staticmethod(torch.ceil)
    exp = staticmethod(torch.exp)
    expm1 = staticmethod(torch.expm1)
    finfo = staticmethod(torch.finfo)
    floor = staticmethod(torch.floor)
    full_like = staticmethod(torch.full_like)
    hypot = staticmethod(torch.hypot)
    isinf = staticmethod(torch.isinf)
    isnan = staticmethod(torch.isnan)
    log = staticmethod(torch.log)
    log1p = staticmethod(torch.log1p)
    logical_and = staticmethod(torch.logical_and)
    logical_not = staticmethod(torch.logical_not)
    logical_or = staticmethod(torch.logical_or)
    ones_like = staticmethod(torch.ones_like)
    reshape = staticmethod(torch.reshape)
    round = staticmethod(torch.round)
    sign = staticmethod(torch.sign)
    sqrt = staticmethod(torch.sqrt)
    square = staticmethod(torch.square)
    tanh = staticmethod(torch.tanh)
    zeros_like = staticmethod(torch.zeros_like)

    all = _with_numpy_arguments(torch.all)
    any = _with_numpy_arguments(torch.any)
    max = _with_numpy_arguments(torch.amax)
    mean = _with_numpy_arguments(torch.mean)
    min = _with_numpy_arguments(torch.amin)
    sum = _with_numpy_arguments(torch.sum)

    def full(self, shape: _Shape, fill_value: Any, *, dtype: torch.dtype | None = None) -> Tensor:
        if dtype is None and isinstance(fill_value, float):
            dtype = self._dtype
        sizes = (shape,) if isinstance(shape, int) else shape
        return torch.full(sizes, fill_value, dtype=dtype, device=self._device)

    def number(self, value: float, dtype: torch.dtype) -> Tensor:
        """Return a 0-d tensor, which may be shared and so must not be written."""
        if self._cache_scalars:
            return _cached_scalar(repr(value), value, dtype, self._device)
        return self.full((), value, dtype=dtype)

    def zeros(self, shape: _Shape, *, dtype: torch.dtype | None = None) -> Tensor:
        return self.full(shape, 0, dtype=dtype or self._dtype)

    def ones(self, shape: _Shape, *, dtype: torch.dtype | None = None) -> Tensor:
        return self.full(shape, 1, dtype=dtype or self._dtype)

    def arange(self, *start_stop_step: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.arange(*start_stop_step, dtype=dtype, device=self._device)

    def asarray(self, x: Any, *, dtype: torch.dtype | None = None) -> Tensor:
        if isinstance(x, Tensor):
            return x.to(dtype or x.dtype)
        if isinstance(x, (int, float)):
            return self.full((), x, dtype=dtype)
        return torch.stack([self.asarray(item, dtype=dtype) for item in x])

    def astype(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype)

    def isfinite(self, x: Tensor) -> Tensor:
        # This takes two operations, where `torch.isfinite` takes four.
        return x.abs() < math.inf if x.is_floating_point() else torch.isfinite(x)

    def where(self, condition: Any, a: Any, b: Any) -> Tensor:
        if self._cache_scalars:
            if isinstance(a, Tensor) and isinstance(b, (int, float)):
                b = self.number(b, torch.result_type(a, b))
            elif isinstance(b, Tensor) and isinstance(a, (int, float)):
                a = self.number(a, torch.result_type(b, a))
        return torch.where(condition, a, b)

    # Unlike `torch.minimum` and `torch.maximum`, `torch.clamp` accepts a Python number.

    def minimum(self, a: Any, b: Any) -> Tensor:
        return torch.clamp(a, max=b) if isinstance(a, Tensor) else torch.clamp(b, max=a)

    def maximum(self, a: Any, b: Any) -> Tensor:
        return torch.clamp(a, min=b) if isinstance(a, Tensor) else torch.clamp(b, min=a)

    def clip(self, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def concat(self, arrays: Sequence[Tensor], *, axis: int = 0) -> Tensor:
        return torch.cat(list(arrays), dim=axis)

    def stack(self, arrays: Sequence[Tensor], *, axis: int = 0) -> Tensor:
        return torch.stack(list(arrays), dim=axis)

    def take_along_axis(self, x: Tensor, indices: Tensor, *, axis: int = -1) -> Tensor:
        return torch.gather(x, axis, indices.long())


def uncached_namespace(device: torch.device) -> Namespace:
    """Return a namespace that is safe in every mode, since it keeps no tensor between calls."""
    return cast(Namespace, TorchNamespace(device, statistics_dtype(device), cache_scalars=False))


class TorchArrays(Arrays):
    """The core's formulas without shortcuts, for `torch.compile` and for code that seldom runs."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(uncached_namespace(device), statistics_dtype(device))
        self.device = device

    def constant(self, values: tuple[float, ...], dtype: torch.dtype) -> Array:
        return torch.tensor(values, dtype=dtype, device=self.device)


class AcceleratorArrays(Arrays):
    """Shortcuts for eager mode on an accelerator, where every small operation launches a kernel."""

    def __init__(self, device: torch.device) -> None:
        dtype = statistics_dtype(device)
        xp = TorchNamespace(device, dtype, cache_scalars=not is_capturing(device))
        super().__init__(cast(Namespace, xp), dtype)
        self.device = device
        self._number = xp.number
        self.host_limit: HostLimit | None = None
        """A limit that the host computes from earlier norms, in place of the rule's criterion."""

    def observe(
        self, criterion: Criterion, history: History, x: Array, last_limit: Array | float
    ) -> tuple[Array, Array, History]:
        if self.host_limit is None:
            return super().observe(criterion, history, x, last_limit)
        return *self.host_limit.observe(self.xp, x, last_limit), history

    def constant(self, values: tuple[float, ...], dtype: torch.dtype) -> Array:
        if len(values) == 1:
            return self._number(values[0], dtype)[None]
        return _cached_vector(values, dtype, self.device)

    def flags_like(self, flags: Array, value: bool) -> Array:
        return self._number(value, torch.bool).expand(flags.shape)

    def zeros_like(self, values: Array) -> Array:
        return self._number(0.0, values.dtype).expand(values.shape)

    def total(self, norms: Array, p: float) -> Array:
        if p not in FOREACH_ORDERS or self.dtype != torch.float64:
            return super().total(norms, p)
        # The powers within each tensor did not overflow, so these need no rescaling either.
        return cast(Array, torch.linalg.vector_norm(norms, p, keepdim=True))

    def with_codes(self, values: Array, *, nan: float, inf: float) -> Array:
        return torch.nan_to_num(cast(Tensor, values), nan, inf, -math.inf)


@functools.lru_cache(maxsize=1024)
def _cached_scalar(text: str, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Create a 0-d tensor once. `text` is the value's `repr`, which keeps 0.0 and -0.0 apart."""
    return torch.full((), value, dtype=dtype, device=device)


@functools.lru_cache(maxsize=1024)
def _cached_vector(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy a vector to the device only once, since each copy makes the host wait."""
    return torch.tensor(values, dtype=dtype).to(device)
