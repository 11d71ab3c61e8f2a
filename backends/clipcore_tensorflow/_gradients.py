"""TensorFlow's gradients and variables as the back end takes them, and back again."""

from typing import Any

import tensorflow as tf

from clipcore._types import Array, Tensor
from clipcore_tensorflow._backend import Rows, TensorFlowBackend


def name_of(variable: Any) -> str:
    # Keras 3 variables have a path; plain eager tensors have no name at all.
    name: str = getattr(variable, "path", None) or getattr(variable, "name", "")
    return name.partition(":")[0].replace("/", ".")


def read_state(variable: Any) -> Array:
    value = variable.read_value()
    return tf.cast(value, tf.int32) if value.dtype == tf.int64 else value


def checked(ops: TensorFlowBackend, grad: Any, variable: Any) -> Tensor:
    if grad is None:
        return None
    is_sparse = isinstance(grad, tf.IndexedSlices)
    grad = grad if is_sparse else tf.convert_to_tensor(grad)
    if not (grad.dtype.is_floating or grad.dtype.is_complex):
        raise TypeError(
            f"the gradient of {name_of(variable)!r} must be float or complex, got {grad.dtype.name}"
        )
    shape = tuple(variable.shape)
    return ops.rows(grad, shape) if is_sparse else tf.ensure_shape(grad, shape)


def returned(original: Any, clipped: Tensor) -> Any:
    if not isinstance(clipped, Rows):
        return clipped
    values = tf.cast(clipped.values, original.dtype)
    return tf.IndexedSlices(values, original.indices, original.dense_shape)
