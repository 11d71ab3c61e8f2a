"""The core's `xp` namespace, made of TensorFlow's operations.

TensorFlow promotes no dtypes, so here a Python number takes the dtype of the other operand.
"""

import builtins
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TypeAlias

import numpy as np
import tensorflow as tf

Shape = int | Sequence[int]
Value: TypeAlias = tf.Tensor
"""An operand, which may also be a Python number."""


def _to_list(shape: Shape) -> list[int]:
    return [shape] if isinstance(shape, int) else list(shape)


class TensorFlowNamespace:
    """A `Namespace` in which new float tensors have `dtype` unless another is asked for."""

    bool = tf.bool
    float32 = tf.float32
    int32 = tf.int64  # A GPU leaves int32 to the host, which then has to wait for it.
    inf = math.inf
    nan = math.nan
    e = math.e
    pi = math.pi

    abs = staticmethod(tf.abs)
    all = staticmethod(tf.reduce_all)
    any = staticmethod(tf.reduce_any)
    astype = staticmethod(tf.cast)
    broadcast_to = staticmethod(tf.broadcast_to)
    ceil = staticmethod(tf.math.ceil)
    exp = staticmethod(tf.exp)
    expm1 = staticmethod(tf.math.expm1)
    floor = staticmethod(tf.floor)
    isinf = staticmethod(tf.math.is_inf)
    isnan = staticmethod(tf.math.is_nan)
    log = staticmethod(tf.math.log)
    log1p = staticmethod(tf.math.log1p)
    logical_and = staticmethod(tf.logical_and)
    logical_not = staticmethod(tf.logical_not)
    logical_or = staticmethod(tf.logical_or)
    max = staticmethod(tf.reduce_max)
    mean = staticmethod(tf.reduce_mean)
    ones_like = staticmethod(tf.ones_like)
    reshape = staticmethod(tf.reshape)
    round = staticmethod(tf.round)
    sign = staticmethod(tf.sign)
    sqrt = staticmethod(tf.sqrt)
    square = staticmethod(tf.square)
    stack = staticmethod(tf.stack)
    sum = staticmethod(tf.reduce_sum)
    tanh = staticmethod(tf.tanh)
    zeros_like = staticmethod(tf.zeros_like)

    def __init__(self, dtype: tf.DType) -> None:
        self._dtype = dtype

    def finfo(self, dtype: tf.DType) -> SimpleNamespace:
        real = dtype.real_dtype
        tiny = np.finfo((tf.float32 if real == tf.bfloat16 else real).as_numpy_dtype).tiny
        return SimpleNamespace(bits=8 * real.size, max=float(real.max), smallest_normal=float(tiny))

    def asarray(self, x: tf.Tensor, *, dtype: tf.DType | None = None) -> tf.Tensor:
        if tf.is_tensor(x):
            return tf.cast(x, dtype or x.dtype)
        if dtype is None and np.asarray(x).dtype.kind == "f":
            dtype = self._dtype
        return tf.constant(np.asarray(x, dtype and dtype.as_numpy_dtype), dtype)

    def full(self, shape: Shape, fill_value: float, *, dtype: tf.DType | None = None) -> tf.Tensor:
        return tf.fill(
            tf.constant(_to_list(shape), tf.int32), self.asarray(fill_value, dtype=dtype)
        )

    def full_like(
        self, x: tf.Tensor, fill_value: float, *, dtype: tf.DType | None = None
    ) -> tf.Tensor:
        return tf.fill(tf.shape(x), self.asarray(fill_value, dtype=dtype or x.dtype))

    def zeros(self, shape: Shape, *, dtype: tf.DType | None = None) -> tf.Tensor:
        return tf.zeros(_to_list(shape), dtype or self._dtype)

    def ones(self, shape: Shape, *, dtype: tf.DType | None = None) -> tf.Tensor:
        return tf.ones(_to_list(shape), dtype or self._dtype)

    def arange(self, *arguments: int, dtype: tf.DType | None = None) -> tf.Tensor:
        values = tf.range(*arguments, dtype=dtype)
        return tf.cast(values, self.int32) if values.dtype == tf.int32 else values

    def min(
        self, x: tf.Tensor, axis: Shape | None = None, keepdims: builtins.bool = False
    ) -> tf.Tensor:
        if x.dtype.is_integer:  # A GPU has no kernel for the minimum of integers.
            return -tf.reduce_max(-x, axis, keepdims)
        return tf.reduce_min(x, axis, keepdims)

    def isfinite(self, x: tf.Tensor) -> tf.Tensor:
        return tf.math.is_finite(x) if x.dtype.is_floating else tf.ones_like(x, tf.bool)

    def where(self, condition: tf.Tensor, a: Value, b: Value) -> tf.Tensor:
        return tf.where(condition, *self._match_dtypes(a, b))

    def minimum(self, a: Value, b: Value) -> tf.Tensor:
        return tf.minimum(*self._match_dtypes(a, b))

    def maximum(self, a: Value, b: Value) -> tf.Tensor:
        return tf.maximum(*self._match_dtypes(a, b))

    def clip(self, x: tf.Tensor, min: Value | None = None, max: Value | None = None) -> tf.Tensor:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def hypot(self, a: Value, b: Value) -> tf.Tensor:
        large = tf.maximum(tf.abs(a), tf.abs(b))
        small = tf.minimum(tf.abs(a), tf.abs(b))
        return large * tf.sqrt(1 + tf.square(tf.math.divide_no_nan(small, large)))

    def concat(self, arrays: Sequence[tf.Tensor], *, axis: int = 0) -> tf.Tensor:
        return tf.concat(list(arrays), axis)

    def take_along_axis(self, x: tf.Tensor, indices: tf.Tensor, *, axis: int = -1) -> tf.Tensor:
        order = list(range(len(x.shape)))
        order[axis], order[-1] = order[-1], order[axis]
        taken = tf.gather(
            tf.transpose(x, order), tf.transpose(indices, order), batch_dims=len(order) - 1
        )
        return tf.transpose(taken, order)

    def _match_dtypes(self, a: Value, b: Value) -> tuple[tf.Tensor, tf.Tensor]:
        a = a if tf.is_tensor(a) else self.asarray(a, dtype=b.dtype if tf.is_tensor(b) else None)
        return a, b if tf.is_tensor(b) else self.asarray(b, dtype=a.dtype)
