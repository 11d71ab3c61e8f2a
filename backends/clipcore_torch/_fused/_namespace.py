"""`xp` for a graph. What Triton's interpreter lacks is made of what it has, and so is tested."""

import builtins
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from clipcore_torch._fused import _graph
from clipcore_torch._fused._graph import Node, Value, as_node, cast, reduced, unary, where
from clipcore_torch._namespace import Axis, Shape


class GraphNamespace:
    bool, int32, float32 = torch.bool, torch.int32, torch.float32
    inf, nan, e, pi = math.inf, math.nan, math.e, math.pi

    astype = staticmethod(cast)
    broadcast_to = staticmethod(_graph.broadcast_to)
    concat = staticmethod(_graph.concat)
    exp = staticmethod(functools.partial(unary, "exp"))
    finfo = staticmethod(torch.finfo)
    log = staticmethod(functools.partial(unary, "log"))
    reshape = staticmethod(_graph.reshape)
    sqrt = staticmethod(functools.partial(unary, "sqrt"))
    take_along_axis = staticmethod(_graph.take_along_axis)
    where = staticmethod(where)

    def asarray(self, x: Any, *, dtype: torch.dtype | None = None) -> Node:
        if isinstance(x, (list, tuple)) and any(isinstance(item, Node) for item in x):
            return self.stack([self.asarray(item, dtype=dtype) for item in x])
        return as_node(x, dtype)

    def full(self, shape: Shape, fill_value: Value, *, dtype: torch.dtype | None = None) -> Node:
        lengths = (shape,) if isinstance(shape, int) else shape
        return _graph.broadcast_to(as_node(fill_value, dtype), lengths)

    def zeros(self, shape: Shape, *, dtype: torch.dtype | None = None) -> Node:
        return self.full(shape, 0.0, dtype=dtype)

    def ones(self, shape: Shape, *, dtype: torch.dtype | None = None) -> Node:
        return self.full(shape, 1.0, dtype=dtype)

    def full_like(self, x: Node, fill_value: Value, *, dtype: torch.dtype | None = None) -> Node:
        return self.full(x.shape, fill_value, dtype=dtype or x.dtype)

    def zeros_like(self, x: Node, *, dtype: torch.dtype | None = None) -> Node:
        return self.full_like(x, 0, dtype=dtype)

    def ones_like(self, x: Node, *, dtype: torch.dtype | None = None) -> Node:
        return self.full_like(x, 1, dtype=dtype)

    def arange(self, *bounds: int, dtype: torch.dtype | None = None) -> Node:
        return as_node(range(*bounds), dtype)

    def stack(self, arrays: Sequence[Node], *, axis: int = 0) -> Node:
        axis = range(len(arrays[0].shape) + 1)[axis]
        return _graph.concat([x[(slice(None),) * axis + (None,)] for x in arrays], axis=axis)

    def abs(self, x: Node) -> Node:
        return cast(unary("abs", x), x.dtype)

    def floor(self, x: Node) -> Node:
        return cast(unary("floor", x), x.dtype)

    def ceil(self, x: Node) -> Node:
        return -self.floor(-x)

    def round(self, x: Node) -> Node:
        """Halves go to the even number."""
        low = self.floor(x)
        return where((x - low > 0.5) | ((x - low == 0.5) & (low % 2 == 1)), low + 1, low)

    def sign(self, x: Node) -> Node:
        return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)

    def square(self, x: Node) -> Node:
        return x * x

    def hypot(self, a: Node, b: Node) -> Node:
        a, b = self.abs(a), self.abs(b)
        large, small = self.maximum(a, b), self.minimum(a, b)
        ratio = where(large == small, 1.0, small / large)
        return large * unary("sqrt", 1 + ratio * ratio)

    # Near 0, these two divide by the same rounding error that they made, which cancels it.

    def log1p(self, x: Node) -> Node:
        sum_ = 1 + x
        return where((sum_ == 1) | (x == math.inf), x, unary("log", sum_) * (x / (sum_ - 1)))

    def expm1(self, x: Node) -> Node:
        power = unary("exp", x)
        near = where(power == 1, x, (power - 1) * (x / unary("log", power)))
        return where(self.abs(x) < 1, near, power - 1)

    def tanh(self, x: Node) -> Node:
        fall = self.expm1(-2 * self.abs(x))
        return self.sign(x) * -fall / (fall + 2)

    def isnan(self, x: Node) -> Node:
        return x != x

    def isinf(self, x: Node) -> Node:
        return self.abs(x) == math.inf

    def isfinite(self, x: Node) -> Node:
        return self.abs(x) < math.inf

    def logical_and(self, a: Value, b: Value) -> Node:
        return as_node(a, torch.bool) & as_node(b, torch.bool)

    def logical_or(self, a: Value, b: Value) -> Node:
        return as_node(a, torch.bool) | as_node(b, torch.bool)

    def logical_not(self, x: Node) -> Node:
        return ~cast(x, torch.bool)

    def minimum(self, a: Value, b: Value) -> Node:
        return where((a < b) | (a != a), a, b)

    def maximum(self, a: Value, b: Value) -> Node:
        return where((a > b) | (a != a), a, b)

    def clip(self, x: Node, min: Any = None, max: Any = None) -> Node:
        above = x if min is None else self.maximum(x, min)
        return above if max is None else self.minimum(above, max)

    def sum(self, x: Node, *, axis: Axis = None, keepdims: builtins.bool = False) -> Node:
        dtype = x.dtype if x.dtype.is_floating_point else torch.int64
        return cast(reduced("sum", x, axis, keepdims), dtype)

    def mean(self, x: Node, *, axis: Axis = None, keepdims: builtins.bool = False) -> Node:
        total = self.sum(x, axis=axis, keepdims=keepdims)
        return total / (x.size // total.size)

    def max(self, x: Node, *, axis: Axis = None, keepdims: builtins.bool = False) -> Node:
        return cast(reduced("max", x, axis, keepdims), x.dtype)

    def min(self, x: Node, *, axis: Axis = None, keepdims: builtins.bool = False) -> Node:
        return cast(-reduced("max", -cast(x, torch.float64), axis, keepdims), x.dtype)

    def any(self, x: Node, *, axis: Axis = None, keepdims: builtins.bool = False) -> Node:
        return self.max(cast(x, torch.bool), axis=axis, keepdims=keepdims)

    def all(self, x: Node, *, axis: Axis = None, keepdims: builtins.bool = False) -> Node:
        return self.min(cast(x, torch.bool), axis=axis, keepdims=keepdims)
