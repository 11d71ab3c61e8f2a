"""Arrays that record what is done to them, in the few operations that `_source` can write."""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from types import EllipsisType, NoneType
from typing import Any, TypeAlias

import numpy as np
import torch

Shape: TypeAlias = tuple[int, ...]
Value: TypeAlias = "Node | float"

_DTYPES = (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)
_COMPARISONS = ("<", "<=", "==", "!=")
_serials = itertools.count()


class UnfusableError(Exception):
    """Its text ends the sentence "fused=True is not used, because"."""


def _operator(name: str, *, is_swapped: bool = False) -> Callable[["Node", Any], "Node"]:
    return lambda a, b: binary(name, b, a) if is_swapped else binary(name, a, b)


class Node:
    """The result of one operation. Its elements are numbered in row-major order.

    | `kind` | `detail` |
    |---|---|
    | "input" | |
    | "numbers" | All its elements. |
    | "cast", "reshape" | |
    | "each" | The name of a function or an operator, for arguments of this node's shape. |
    | "view" | The offset and the strides within its argument. |
    | "concat", "gather", "sum", "max" | The axis. |
    """

    __array_ufunc__ = None  # So that a NumPy scalar on the left leaves the operator to this.
    __hash__ = object.__hash__

    def __init__(
        self,
        kind: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        args: Sequence["Node"] = (),
        detail: Any = None,
    ) -> None:
        if dtype not in _DTYPES:
            raise UnfusableError(f"the rule computes in {dtype}")
        self.kind, self.args, self.detail = kind, tuple(args), detail
        self.shape, self.size, self.dtype = tuple(shape), math.prod(shape), dtype
        self.serial = next(_serials)
        """It is larger than those of the arguments."""

    __add__, __radd__ = _operator("+"), _operator("+", is_swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", is_swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", is_swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", is_swapped=True)
    __and__ = __rand__ = _operator("&")
    __or__ = __ror__ = _operator("|")
    __lt__, __gt__ = _operator("<"), _operator("<", is_swapped=True)
    __le__, __ge__ = _operator("<="), _operator("<=", is_swapped=True)

    def __eq__(self, other: Any) -> "Node":  # type: ignore[override]
        return binary("==", self, other)

    def __ne__(self, other: Any) -> "Node":  # type: ignore[override]
        return binary("!=", self, other)

    def __neg__(self) -> "Node":
        return self * -1

    def __invert__(self) -> "Node":
        return binary("==", self, False) if self.dtype == torch.bool else -1 - self

    def __floordiv__(self, other: Value) -> "Node":
        return cast(unary("floor", self / other), common_dtype(self, other))

    def __mod__(self, other: Value) -> "Node":
        return self - self // other * other

    def __pow__(self, exponent: Value) -> "Node":
        return _power(self, exponent)

    def __rpow__(self, base: float) -> "Node":
        return _power(base, self)

    def __bool__(self) -> bool:
        raise UnfusableError("the rule branches in Python on an array's value")

    def __getitem__(self, index: Any) -> "Node":
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, (int, slice, NoneType, EllipsisType)) for part in parts):
            raise UnfusableError("the rule indexes an array by more than integers and slices")
        return _view(self, lambda like: like[index])


def as_node(value: Any, dtype: torch.dtype | None = None) -> Node:
    """Also from a number, or from nested lists of them."""
    if isinstance(value, Node):
        return cast(value, dtype or value.dtype)
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise UnfusableError(f"the rule makes an array of {type(value).__name__}")
    natural = {"b": torch.bool, "f": torch.float64}.get(array.dtype.kind, torch.int64)
    elements = tuple(array.astype(float).ravel().tolist())
    return cast(Node("numbers", array.shape, torch.float64, detail=elements), dtype or natural)


def common_dtype(*values: Value) -> torch.dtype:
    """A Python number takes its partner's dtype, if that is of its kind or above."""
    dtypes = [value.dtype for value in values if isinstance(value, Node)]
    dtype = functools.reduce(torch.promote_types, dtypes, torch.bool)
    for value in values:
        if isinstance(value, (Node, bool, np.bool_)) or dtype.is_floating_point:
            continue
        if not isinstance(value, numbers.Integral):
            dtype = torch.float64
        elif dtype == torch.bool:
            dtype = torch.int64
    return dtype


def cast(x: Node, dtype: torch.dtype) -> Node:
    return x if x.dtype == dtype else Node("cast", x.shape, dtype, [x])


def unary(name: str, x: Value) -> Node:
    """A function of floats."""
    node = as_node(x, common_dtype(x, 0.0))
    return _each(name, node.dtype, node)


def binary(name: str, a: Value, b: Value) -> Node:
    dtype = common_dtype(a, b, 0.0) if name == "/" else common_dtype(a, b)
    if dtype == torch.bool and name in ("&", "|"):
        # Triton's interpreter cannot combine a scalar's flag with a block's in any other way.
        return where(a, b, a) if name == "&" else where(a, a, b)
    if dtype == torch.bool and name not in ("==", "!="):
        # Triton's own arithmetic on flags wraps around.
        return cast(binary(name, as_node(a, torch.int32), as_node(b, torch.int32)), dtype)
    result = torch.bool if name in _COMPARISONS else dtype
    return _each(name, result, as_node(a, dtype), as_node(b, dtype))


def where(condition: Value, a: Value, b: Value) -> Node:
    dtype = common_dtype(a, b)
    flags = as_node(condition, torch.bool)
    return _each("where", dtype, flags, as_node(a, dtype), as_node(b, dtype))


def broadcast_to(x: Node, shape: Sequence[int]) -> Node:
    return x if x.shape == tuple(shape) else _view(x, lambda like: like.expand(tuple(shape)))


def reshape(x: Node, shape: Sequence[int]) -> Node:
    return Node("reshape", _like(x).reshape(tuple(shape)).shape, x.dtype, [x])


def concat(arrays: Sequence[Node], *, axis: int = 0) -> Node:
    first, dtype = arrays[0], common_dtype(*arrays)
    axis = range(len(first.shape))[axis]
    if len({_with_length(x.shape, axis, 0) for x in arrays}) > 1:
        raise ValueError(f"cannot join the shapes {[x.shape for x in arrays]} along axis {axis}")
    shape = _with_length(first.shape, axis, sum(x.shape[axis] for x in arrays))
    return Node("concat", shape, dtype, [cast(x, dtype) for x in arrays if x.size], axis)


def take_along_axis(x: Node, indices: Node, *, axis: int = -1) -> Node:
    axis = range(len(x.shape))[axis]
    if _with_length(x.shape, axis, 0) != _with_length(indices.shape, axis, 0):
        raise UnfusableError("the rule's take_along_axis has to broadcast")
    return Node("gather", indices.shape, x.dtype, [x, cast(indices, torch.int32)], axis)


def reduced(kind: str, x: Node, axis: int | Shape | None, keepdims: bool) -> Node:
    """The "sum" or the "max" in float64, which holds every count exactly."""
    if not x.size:
        raise UnfusableError("the rule reduces an empty array")
    every = range(len(x.shape))
    named = every if axis is None else [axis] if isinstance(axis, int) else axis
    axes, result = {every[each] for each in named}, cast(x, torch.float64)
    for each in sorted(axes):
        if x.shape[each] > 1:
            result = Node(kind, _with_length(result.shape, each, 1), result.dtype, [result], each)
    return result if keepdims else reshape(result, [x.shape[i] for i in every if i not in axes])


def _each(name: str, dtype: torch.dtype, *args: Node) -> Node:
    shape = np.broadcast_shapes(*(arg.shape for arg in args))
    return Node("each", shape, dtype, [broadcast_to(arg, shape) for arg in args], name)


def _power(base: Value, exponent: Value) -> Node:
    if isinstance(base, Node) and not isinstance(exponent, Node) and exponent in (1, 2, 3):
        factor = cast(base, common_dtype(base, exponent))
        return functools.reduce(Node.__mul__, [factor] * int(exponent))
    dtype = common_dtype(base, exponent)
    x, y = as_node(base, torch.float64), as_node(exponent, torch.float64)
    size = where((y == 0) | (x == 1), 1.0, unary("exp", y * unary("log", unary("abs", x))))
    negative = where(y % 2 == 0, size, where(y % 2 == 1, -size, math.nan))
    result = where(x < 0, negative, size)
    return cast(result if dtype.is_floating_point else unary("floor", result + 0.5), dtype)


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _like(x: Node) -> torch.Tensor:
    """A tensor without memory, on which PyTorch works out shapes and strides."""
    return torch.empty(x.shape, device="meta")


def _view(x: Node, take: Callable[[torch.Tensor], torch.Tensor]) -> Node:
    view = take(_like(x))
    return Node("view", view.shape, x.dtype, [x], (view.storage_offset(), view.stride()))
