"""The core's three interfaces in TensorFlow, for dense gradients and `IndexedSlices`.

Tracing and optimizing a graph take time for each operation, and `tf.cond` adds several for each
tensor that it reads. So the two branches over all tensors, which scale them and which measure them
again, go through `_branch`. That traces a branch once, and reuses it for each batch of tensors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import tensorflow as tf

from clipcore import Array, Namespace
from clipcore._ops import Ops
from clipcore._ops._arrays import Arrays
from clipcore._ops._kernels import Kernels, Storage, multiply
from clipcore._ops._ranks import Ranks
from clipcore._types import Tensor
from clipcore_tensorflow._internals import inline_branches, is_under_xla, keep_branches_apart
from clipcore_tensorflow._namespace import TensorFlowNamespace

T = TypeVar("T")
_Branch: TypeAlias = Callable[[Sequence[tf.Tensor], tf.Tensor], list[tf.Tensor]]
"""A function of tensors of any shape and a vector. It keys a cache, so it must not be a closure."""

_BATCH_SIZE = 16
# Scaling in place slows the graph's optimizer, so only a limited number of large tensors get it.
_MIN_IN_PLACE_SIZE = 2**14
_MAX_IN_PLACE_TENSORS = 128


def make_tensorflow_ops(dtype: tf.DType) -> Ops:
    """Return the interfaces for statistics in `dtype`."""
    kernels = _GraphKernels(dtype)
    return Ops(kernels.arrays, kernels, Ranks())


class SparseRows(NamedTuple):
    """A sparse gradient in which the first row of each index holds the sum, and its repeats 0.

    Dropping the repeats instead would give a shape that depends on the data, which XLA rejects.
    """

    values: Array
    indices: Array
    shape: tuple[int, ...]


def sum_repeated_rows(
    storage: Storage, slices: tf.IndexedSlices, shape: tuple[int, ...]
) -> SparseRows:
    indices = slices.indices
    positions = tf.range(tf.size(indices))
    firsts = tf.gather(tf.math.unsorted_segment_min(positions, indices, shape[0]), indices)
    values = tf.math.unsorted_segment_sum(storage.widened(slices.values), firsts, tf.size(indices))
    return SparseRows(tf.ensure_shape(values, (None, *shape[1:])), indices, shape)


class _GraphArrays(Arrays):
    def branch(self, flag: Array, if_set: Callable[[], T], if_clear: Callable[[], T]) -> T:
        result: T = tf.cond(flag, if_set, if_clear)
        if not tf.executing_eagerly():
            keep_branches_apart(result)  # Merging them would add operations for every tensor.
        return result


class _GraphStorage(Storage):
    def is_sparse(self, tensor: Tensor) -> bool:
        return isinstance(tensor, SparseRows)

    def stored(self, tensor: Tensor) -> tf.Tensor:
        return tensor.values if isinstance(tensor, SparseRows) else tensor

    def with_stored(self, tensor: Tensor, values: Array) -> Tensor:
        return tensor._replace(values=values) if isinstance(tensor, SparseRows) else values

    def dense(self, tensor: Tensor) -> tf.Tensor:
        if isinstance(tensor, SparseRows):
            return tf.math.unsorted_segment_sum(tensor.values, tensor.indices, tensor.shape[0])
        return tf.convert_to_tensor(tensor)

    def at_stored(self, tensor: Tensor, factors: Array) -> tf.Tensor:
        is_per_row = isinstance(tensor, SparseRows) and factors.shape[0] > 1
        return tf.gather(factors, tensor.indices) if is_per_row else factors

    def dot(self, first: Array, second: Array) -> tf.Tensor:
        wide = self.widened(first)
        return tf.reduce_sum(tf.math.real(tf.math.conj(wide) * tf.cast(second, wide.dtype)))

    def gather_scalar(self, norm: Array) -> Array:
        return (
            norm if norm.shape == () and norm.dtype == self.dtype else super().gather_scalar(norm)
        )

    def trace_once(self, function: Callable[[Array], T]) -> Callable[[Array], T]:
        traced: Callable[[Array], T] = tf.function(function, autograph=False)
        return traced


class _GraphKernels(Kernels):
    def __init__(self, dtype: tf.DType) -> None:
        xp = cast(Namespace, TensorFlowNamespace(dtype))
        super().__init__(_GraphArrays(xp, dtype), _GraphStorage(xp, dtype))

    def norms(self, grads: Sequence[Tensor], p: float) -> Array:
        if p == 2 and _is_xla_on_gpu():
            return self.storage.norms_in_one_read([self.storage.stored(grad) for grad in grads])
        return super().norms(grads, p)

    def rough_norms(self, tensors: Sequence[Tensor]) -> Array:
        halves = self._map_to_vector(tensors, lambda _, values: self._half_sum_of_squares(values))
        xp = self.storage.xp
        is_zero = halves == 0  # The derivative of a square root is not finite at 0.
        return xp.where(is_zero, 0.0, xp.sqrt(xp.where(is_zero, 1.0, 2 * halves)))

    def scale(self, grads: Sequence[Tensor], factors: Array) -> list[Tensor]:
        storage = self.storage
        stored: dict[int, Any] = {
            i: storage.stored(g) for i, g in enumerate(grads) if g is not None
        }
        sizes = {i: values.shape.num_elements() or 0 for i, values in stored.items()}
        largest_first = sorted(stored, key=lambda i: -sizes[i])
        is_shared = factors.shape[0] == 1
        is_any_scaled = tf.reduce_any(factors != 1)
        scaled = list(grads)
        for start in range(0, len(largest_first), _BATCH_SIZE):
            batch = largest_first[start : start + _BATCH_SIZE]
            old = [stored[i] for i in batch]
            vector = factors if is_shared else tf.gather(factors, tf.constant(batch, tf.int64))
            if _is_xla_on_gpu():
                new = _scale_unless_one(old, vector)
            else:
                # Most steps clip nothing, and then the gradients are not written at all.
                branches = (_scale_all if is_shared else _scale_unless_one), _keep_tensors
                in_place = start < _MAX_IN_PLACE_TENSORS and sizes[batch[0]] >= _MIN_IN_PLACE_SIZE
                new = _branch(is_any_scaled, branches, old, vector, like=old, in_place=in_place)
            for position, values in zip(batch, new, strict=True):
                scaled[position] = storage.with_stored(grads[position], values)
        return scaled

    def _sum_of_squares(self, values: Array) -> tf.Tensor:
        return 2 * self._half_sum_of_squares(values)

    def _half_sum_of_squares(self, values: Array) -> tf.Tensor:
        values = self.storage.widened(values)
        return tf.nn.l2_loss(tf.abs(values) if values.dtype.is_complex else values)

    def _rescaled_norms(self, stored: Sequence[Tensor], rough: Array) -> tf.Tensor:
        empty = tf.zeros(0)
        norms = []
        for start in range(0, len(stored), _BATCH_SIZE):
            batch = slice(start, start + _BATCH_SIZE)
            tensors = [empty if values is None else values for values in stored[batch]]
            vector = rough[batch]
            is_unsafe = tf.logical_or(*self.storage.out_of_range(stored[batch], vector))
            branches = _measure_again, _keep_norms
            norms += _branch(tf.reduce_any(is_unsafe), branches, tensors, vector, like=[vector])
        return tf.concat(norms, 0)


def _is_xla_on_gpu() -> bool:
    """Return True where a branch makes the host wait, and XLA fuses away the work it would save."""
    return is_under_xla() and bool(tf.config.list_logical_devices("GPU"))


def _branch(
    flag: tf.Tensor,
    branches: tuple[_Branch, _Branch],
    tensors: Sequence[tf.Tensor],
    vector: tf.Tensor,
    like: Sequence[tf.Tensor],
    in_place: bool = False,
) -> list[tf.Tensor]:
    """Run the first branch on `tensors` and `vector` if `flag` is set, and otherwise the second.

    Args:
        like: Tensors with the shapes and dtypes of the results.
        in_place: Pass True to let the results take over the memory of the inputs.
    """
    if tf.executing_eagerly():
        return branches[0 if flag else 1](tensors, vector)
    specs = (
        tf.TensorSpec(vector.shape, vector.dtype),
        *(tf.TensorSpec(None, tensor.dtype) for tensor in tensors),
    )
    if_set, if_clear = (_trace(branch, specs).get_concrete_function() for branch in branches)
    results: list[tf.Tensor] = tf.raw_ops.StatelessIf(
        cond=flag,
        input=[vector, *tensors],
        Tout=[result.dtype for result in like],
        then_branch=if_set,
        else_branch=if_clear,
        output_shapes=[result.shape for result in like],
    )
    if in_place:
        inline_branches(results[0].op)
    return results


@functools.lru_cache(256)
def _trace(branch: _Branch, specs: tuple[tf.TensorSpec, ...]) -> Any:
    return tf.function(lambda vector, *tensors: branch(tensors, vector), specs, autograph=False)


def _measure_again(tensors: Sequence[tf.Tensor], rough: tf.Tensor) -> list[tf.Tensor]:
    flat = [tf.reshape(values, [-1]) for values in tensors]
    return [Kernels._rescaled_norms(_GraphKernels(rough.dtype), flat, rough)]


def _keep_norms(_: Sequence[tf.Tensor], rough: tf.Tensor) -> list[tf.Tensor]:
    return [rough]


def _keep_tensors(tensors: Sequence[tf.Tensor], _: tf.Tensor) -> list[tf.Tensor]:
    return list(tensors)


def _scale_all(tensors: Sequence[tf.Tensor], factors: tf.Tensor) -> list[tf.Tensor]:
    storage = _GraphKernels(factors.dtype).storage
    return [
        tf.cast(multiply(storage, storage.widened(values), factor), values.dtype)
        for values, factor in zip(tensors, _unstack(factors, len(tensors)), strict=True)
    ]


def _scale_unless_one(tensors: Sequence[tf.Tensor], factors: tf.Tensor) -> list[tf.Tensor]:
    # Multiplying by 1 is not enough to leave a gradient alone, since subnormals are flushed.
    flags = _unstack(factors != 1, len(tensors))
    return list(map(tf.where, flags, _scale_all(tensors, factors), tensors))


def _unstack(vector: tf.Tensor, count: int) -> list[tf.Tensor]:
    """Return `count` scalars, from a vector that has an entry for each or one entry for all."""
    entries: list[tf.Tensor] = tf.unstack(vector)
    return entries * count if len(entries) == 1 else entries
