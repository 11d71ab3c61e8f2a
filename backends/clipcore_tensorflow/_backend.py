"""TensorFlow's back end, with `IndexedSlices` and a way around the scaling pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from clipcore._backend import Backend
from clipcore._types import Array, Tensor
from clipcore_tensorflow._namespace import TensorFlowNamespace

T = TypeVar("T")


class Rows(NamedTuple):
    """A sparse gradient in which each index's first row holds the sum, and the rest 0.

    Dropping the repeats instead would give a shape that depends on the data, which XLA rejects.
    """

    values: Array
    indices: Array
    shape: tuple[int, ...]


class TensorFlowBackend(Backend):
    def __init__(self, dtype: Any) -> None:
        super().__init__(TensorFlowNamespace(dtype), dtype)

    def branch(self, flag: Array, if_set: Callable[[], T], if_clear: Callable[[], T]) -> T:
        result: T = tf.cond(flag, if_set, if_clear)
        return result

    def rows(self, slices: Any, shape: tuple[int, ...]) -> Rows:
        indices = slices.indices
        positions = tf.range(tf.size(indices))
        firsts = tf.gather(tf.math.unsorted_segment_min(positions, indices, shape[0]), indices)
        values = tf.math.unsorted_segment_sum(self.widened(slices.values), firsts, tf.size(indices))
        return Rows(tf.ensure_shape(values, (None, *shape[1:])), indices, shape)

    def is_sparse(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Rows)

    def stored(self, tensor: Tensor) -> Array:
        return tensor.values if isinstance(tensor, Rows) else tensor

    def with_stored(self, tensor: Tensor, values: Array) -> Tensor:
        return tensor._replace(values=values) if isinstance(tensor, Rows) else values

    def dense(self, tensor: Tensor) -> Array:
        if isinstance(tensor, Rows):
            return tf.math.unsorted_segment_sum(tensor.values, tensor.indices, tensor.shape[0])
        return tf.convert_to_tensor(tensor)

    def at_stored(self, tensor: Tensor, factors: Array) -> Array:
        by_row = isinstance(tensor, Rows) and factors.shape[0] > 1
        return tf.gather(factors, tensor.indices) if by_row else factors

    def scale(self, grads: Sequence[Tensor], factors: Array) -> list[Tensor]:
        present = [grad for grad in grads if grad is not None]

        def scaled() -> list[Array]:
            if factors.shape[0] > 1:
                return [
                    self.stored(g) for g in Backend.scale(self, grads, factors) if g is not None
                ]
            arrays = map(self.stored, present)
            return [tf.cast(self._product(self.widened(a), factors[0]), a.dtype) for a in arrays]

        if not present:
            return list(grads)
        # Most steps clip nothing, and then the gradients are not written at all.
        arrays = tf.cond(tf.reduce_any(factors != 1), scaled, lambda: [*map(self.stored, present)])
        values = iter(arrays)
        return [None if grad is None else self.with_stored(grad, next(values)) for grad in grads]

    def _sum_of_squares(self, values: Array) -> Array:
        if values.dtype.is_complex:
            return super()._sum_of_squares(values)
        return 2 * tf.nn.l2_loss(self.widened(values))
