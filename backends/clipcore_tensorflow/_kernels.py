"""The interfaces in TensorFlow, with `IndexedSlices` and a way around the scaling pass."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import tensorflow as tf

from clipcore import Array, Namespace
from clipcore._ops import Ops
from clipcore._ops._arrays import Arrays
from clipcore._ops._kernels import Kernels
from clipcore._ops._ranks import Ranks
from clipcore._ops._storage import Storage, product
from clipcore._types import Tensor
from clipcore_tensorflow._batches import batches, batches_by_size, either
from clipcore_tensorflow._internals import is_under_xla, keep_branches_apart
from clipcore_tensorflow._namespace import TensorFlowNamespace

T = TypeVar("T")


def ops_for(dtype: tf.DType) -> Ops:
    kernels = _GraphKernels(dtype)
    return Ops(kernels.arrays, kernels, Ranks())


def _is_fused_on_a_gpu() -> bool:
    """There a branch makes the host wait, and XLA fuses away the passes that it would save."""
    return is_under_xla() and bool(tf.config.list_logical_devices("GPU"))


class Rows(NamedTuple):
    """A sparse gradient in which each index's first row holds the sum, and the rest 0.

    Dropping the repeats instead would give a shape that depends on the data, which XLA rejects.
    """

    values: Array
    indices: Array
    shape: tuple[int, ...]


def summed_rows(storage: Storage, slices: tf.IndexedSlices, shape: tuple[int, ...]) -> Rows:
    indices = slices.indices
    positions = tf.range(tf.size(indices))
    firsts = tf.gather(tf.math.unsorted_segment_min(positions, indices, shape[0]), indices)
    values = tf.math.unsorted_segment_sum(storage.widened(slices.values), firsts, tf.size(indices))
    return Rows(tf.ensure_shape(values, (None, *shape[1:])), indices, shape)


class _GraphArrays(Arrays):
    def branch(self, flag: Array, if_set: Callable[[], T], if_clear: Callable[[], T]) -> T:
        result: T = tf.cond(flag, if_set, if_clear)
        if not tf.executing_eagerly():
            keep_branches_apart(result)  # Inlined, they add operations for every tensor.
        return result


class _DenseOrRows(Storage):
    def is_sparse(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Rows)

    def stored(self, tensor: Tensor) -> tf.Tensor:
        return tensor.values if isinstance(tensor, Rows) else tensor

    def with_stored(self, tensor: Tensor, values: Array) -> Tensor:
        return tensor._replace(values=values) if isinstance(tensor, Rows) else values

    def dense(self, tensor: Tensor) -> tf.Tensor:
        if isinstance(tensor, Rows):
            return tf.math.unsorted_segment_sum(tensor.values, tensor.indices, tensor.shape[0])
        return tf.convert_to_tensor(tensor)

    def at_stored(self, tensor: Tensor, factors: Array) -> tf.Tensor:
        by_row = isinstance(tensor, Rows) and factors.shape[0] > 1
        return tf.gather(factors, tensor.indices) if by_row else factors

    def dot(self, first: Array, second: Array) -> tf.Tensor:
        a = self.widened(first)
        b = tf.cast(second, a.dtype)
        return tf.reduce_sum(tf.math.real(tf.math.conj(a) * b))

    def scalar(self, norm: Array) -> Array:
        return norm if norm.shape == () and norm.dtype == self.dtype else super().scalar(norm)

    def reused(self, function: Callable[[Array], T]) -> Callable[[Array], T]:
        traced: Callable[[Array], T] = tf.function(function, autograph=False)
        return traced


class _GraphKernels(Kernels):
    def __init__(self, dtype: tf.DType) -> None:
        xp = cast(Namespace, TensorFlowNamespace(dtype))
        super().__init__(_GraphArrays(xp, dtype), _DenseOrRows(xp, dtype))

    def norms(self, grads: Sequence[Tensor], p: float) -> Array:
        if p == 2 and _is_fused_on_a_gpu():
            return self.storage.norms_in_one_read([self.storage.stored(grad) for grad in grads])
        return super().norms(grads, p)

    def rough_norms(self, tensors: Sequence[Tensor]) -> Array:
        halves = self._each(tensors, lambda _, a: self._half_the_squares(a))
        xp = self.storage.xp
        is_zero = halves == 0
        return xp.where(is_zero, 0.0, xp.sqrt(xp.where(is_zero, 1.0, 2 * halves)))

    def scale(self, grads: Sequence[Tensor], factors: Array) -> list[Tensor]:
        storage = self.storage
        scaled = list(grads)
        present = [i for i, grad in enumerate(grads) if grad is not None]
        is_for_all = factors.shape[0] == 1
        is_any = tf.reduce_any(factors != 1)
        for batch, in_place in batches_by_size([storage.stored(grads[i]) for i in present]):
            positions = [present[i] for i in batch]
            old = [storage.stored(grads[i]) for i in positions]
            own = factors if is_for_all else tf.gather(factors, tf.constant(positions, tf.int64))
            if _is_fused_on_a_gpu():
                new = _scaled_unless_by_1(old, own)
            else:
                # Most steps clip nothing, and then the gradients are not written at all.
                branches = _scaled if is_for_all else _scaled_unless_by_1, _unscaled
                new = either(is_any, branches, old, own, like=old, in_place=in_place)
            for position, values in zip(positions, new, strict=True):
                scaled[position] = storage.with_stored(grads[position], values)
        return scaled

    def _sum_of_squares(self, values: Array) -> tf.Tensor:
        return 2 * self._half_the_squares(values)

    def _half_the_squares(self, values: Array) -> tf.Tensor:
        values = self.storage.widened(values)
        return tf.nn.l2_loss(tf.abs(values) if values.dtype.is_complex else values)

    def _rescaled(self, stored: Sequence[Tensor], rough: Array) -> tf.Tensor:
        nothing = tf.zeros(0)
        norms = []
        for batch in batches(len(stored)):
            tensors = [nothing if a is None else a for a in stored[batch]]
            own = rough[batch]
            is_any = tf.reduce_any(tf.logical_or(*self.storage.out_of_range(stored[batch], own)))
            norms += either(is_any, (_measured_again, _as_measured), tensors, own, like=[own])
        return tf.concat(norms, 0)


def _measured_again(tensors: Sequence[tf.Tensor], rough: tf.Tensor) -> list[tf.Tensor]:
    flat = [tf.reshape(values, [-1]) for values in tensors]
    return [Kernels._rescaled(_GraphKernels(rough.dtype), flat, rough)]


def _as_measured(_: Sequence[tf.Tensor], rough: tf.Tensor) -> list[tf.Tensor]:
    return [rough]


def _for_each(tensors: Sequence[tf.Tensor], vector: tf.Tensor) -> list[tf.Tensor]:
    entries: list[tf.Tensor] = tf.unstack(vector)
    return entries * len(tensors) if len(entries) == 1 else entries


def _scaled(tensors: Sequence[tf.Tensor], factors: tf.Tensor) -> list[tf.Tensor]:
    storage = _GraphKernels(factors.dtype).storage
    return [
        tf.cast(product(storage, storage.widened(values), factor), values.dtype)
        for values, factor in zip(tensors, _for_each(tensors, factors), strict=True)
    ]


def _scaled_unless_by_1(tensors: Sequence[tf.Tensor], factors: tf.Tensor) -> list[tf.Tensor]:
    # Multiplying by 1 is not enough to leave a gradient alone: subnormals are flushed.
    return list(map(tf.where, _for_each(tensors, factors != 1), _scaled(tensors, factors), tensors))


def _unscaled(tensors: Sequence[tf.Tensor], _: tf.Tensor) -> list[tf.Tensor]:
    return list(tensors)
