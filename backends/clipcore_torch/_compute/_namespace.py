"""`xp` for PyTorch. Python scalars never become host tensors, which a device would wait for."""

import builtins
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Shape = int | Sequence[int]
Axis = int | tuple[int, ...] | None


def _shape(shape: Shape) -> Sequence[int]:
    return (shape,) if isinstance(shape, int) else shape


def _reduce(reduction: Any, x: Tensor, axis: Axis, keepdims: bool) -> Any:
    if axis == ():  # PyTorch reads this as "all axes".
        return x
    return reduction(x, dim=tuple(range(x.ndim)) if axis is None else axis, keepdim=keepdims)


class TorchNamespace:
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

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype

    def full(self, shape: Shape, fill_value: Any, *, dtype: torch.dtype | None = None) -> Tensor:
        if dtype is None and isinstance(fill_value, float):
            dtype = self._dtype
        return torch.full(_shape(shape), fill_value, dtype=dtype, device=self._device)

    def number(self, value: float, dtype: torch.dtype) -> Tensor:
        """A 0-d tensor that is only going to be read."""
        return self.full((), value, dtype=dtype)

    def zeros(self, shape: Shape, *, dtype: torch.dtype | None = None) -> Tensor:
        return self.full(shape, 0, dtype=dtype or self._dtype)

    def ones(self, shape: Shape, *, dtype: torch.dtype | None = None) -> Tensor:
        return self.full(shape, 1, dtype=dtype or self._dtype)

    def arange(self, *bounds: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.arange(*bounds, dtype=dtype, device=self._device)

    def asarray(self, x: Any, *, dtype: torch.dtype | None = None) -> Tensor:
        if isinstance(x, Tensor):
            return x.to(dtype or x.dtype)
        if isinstance(x, (int, float)):
            return self.full((), x, dtype=dtype)
        return torch.stack([self.asarray(item, dtype=dtype) for item in x])

    def astype(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype)

    def isfinite(self, x: Tensor) -> Tensor:
        # PyTorch's own is four operations.
        return x.abs() < math.inf if x.is_floating_point() else torch.isfinite(x)

    def where(self, condition: Any, a: Any, b: Any) -> Tensor:
        return torch.where(condition, a, b)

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

    def sum(self, x: Tensor, *, axis: Axis = None, keepdims: builtins.bool = False) -> Any:
        return _reduce(torch.sum, x, axis, keepdims)

    def mean(self, x: Tensor, *, axis: Axis = None, keepdims: builtins.bool = False) -> Any:
        return _reduce(torch.mean, x, axis, keepdims)

    def max(self, x: Tensor, *, axis: Axis = None, keepdims: builtins.bool = False) -> Any:
        return _reduce(torch.amax, x, axis, keepdims)

    def min(self, x: Tensor, *, axis: Axis = None, keepdims: builtins.bool = False) -> Any:
        return _reduce(torch.amin, x, axis, keepdims)

    def any(self, x: Tensor, *, axis: Axis = None, keepdims: builtins.bool = False) -> Any:
        return _reduce(torch.any, x, axis, keepdims)

    def all(self, x: Tensor, *, axis: Axis = None, keepdims: builtins.bool = False) -> Any:
        return _reduce(torch.all, x, axis, keepdims)


class EagerNamespace(TorchNamespace):
    """Keeps on the device the numbers that `torch.where` would launch a kernel to put there.

    It is not for a CUDA graph, which would go on reading a number that has left the cache.
    """

    def number(self, value: float, dtype: torch.dtype) -> Tensor:
        return _number(repr(value), value, dtype, self._device)

    def where(self, condition: Any, a: Any, b: Any) -> Tensor:
        if isinstance(a, Tensor) and isinstance(b, (int, float)):
            b = self.number(b, torch.result_type(a, b))
        elif isinstance(b, Tensor) and isinstance(a, (int, float)):
            a = self.number(a, torch.result_type(b, a))
        return torch.where(condition, a, b)


@functools.lru_cache(maxsize=1024)
def _number(text: str, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`text` tells 0.0 from -0.0."""
    return torch.full((), value, dtype=dtype, device=device)
