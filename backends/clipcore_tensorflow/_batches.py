"""A branch over many tensors that is traced once, and not anew for each of them.

Tracing and optimizing a graph take their time for each operation, and `tf.cond` adds several for
each tensor that it reads.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import tensorflow as tf

Branch: TypeAlias = Callable[[Sequence[tf.Tensor], tf.Tensor], list[tf.Tensor]]
"""From tensors of any shape, and a vector. It is a key of a cache, so it must not be a closure."""

_BATCH = 16


def batches(count: int) -> Iterator[slice]:
    return (slice(start, start + _BATCH) for start in range(0, count, _BATCH))


def either(
    flag: tf.Tensor,
    branches: tuple[Branch, Branch],
    tensors: Sequence[tf.Tensor],
    vector: tf.Tensor,
    like: Sequence[tf.Tensor],
) -> list[tf.Tensor]:
    """The first branch's results if `flag` is set, else the second's. They are `like` these."""
    if tf.executing_eagerly():
        return branches[0 if flag else 1](tensors, vector)
    specs = (
        tf.TensorSpec(vector.shape, vector.dtype),
        *(tf.TensorSpec(None, a.dtype) for a in tensors),
    )
    if_set, if_clear = (_traced(branch, specs).get_concrete_function() for branch in branches)
    results: list[tf.Tensor] = tf.raw_ops.StatelessIf(
        cond=flag,
        input=[vector, *tensors],
        Tout=[result.dtype for result in like],
        then_branch=if_set,
        else_branch=if_clear,
        output_shapes=[result.shape for result in like],
    )
    return results


@functools.lru_cache(256)
def _traced(
    branch: Branch, specs: tuple[tf.TensorSpec, ...]
) -> tf.types.experimental.PolymorphicFunction:
    return tf.function(lambda vector, *tensors: branch(tensors, vector), specs, autograph=False)
