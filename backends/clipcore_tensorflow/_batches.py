"""A branch over many tensors that is traced once, and not anew for each of them.

Tracing and optimizing a graph take their time for each operation, and `tf.cond` adds several for
each tensor that it reads.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import tensorflow as tf

from clipcore_tensorflow._internals import inline_branches

Branch: TypeAlias = Callable[[Sequence[tf.Tensor], tf.Tensor], list[tf.Tensor]]
"""From tensors of any shape, and a vector. It is a key of a cache, so it must not be a closure."""

_BATCH = 16
_LARGE = 2**14
_MOST_IN_PLACE = 128


def batches(count: int) -> Iterator[slice]:
    return (slice(start, start + _BATCH) for start in range(0, count, _BATCH))


def batches_by_size(tensors: Sequence[tf.Tensor]) -> Iterator[tuple[list[int], bool]]:
    """Positions, and whether these are among the few tensors that are worth changing in place."""
    sizes = [values.shape.num_elements() or 0 for values in tensors]
    order = sorted(range(len(tensors)), key=lambda i: -sizes[i])
    for batch in batches(len(order)):
        yield order[batch], batch.start < _MOST_IN_PLACE and sizes[order[batch.start]] >= _LARGE


def either(
    flag: tf.Tensor,
    branches: tuple[Branch, Branch],
    tensors: Sequence[tf.Tensor],
    vector: tf.Tensor,
    like: Sequence[tf.Tensor],
    in_place: bool = False,
) -> list[tf.Tensor]:
    """The first branch's results if `flag` is set, else the second's. They are `like` these.

    Results can take their inputs' memory only if `in_place`, which slows the graph's optimizer.
    """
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
    if in_place:
        inline_branches(results[0].op)
    return results


@functools.lru_cache(256)
def _traced(
    branch: Branch, specs: tuple[tf.TensorSpec, ...]
) -> tf.types.experimental.PolymorphicFunction:
    return tf.function(lambda vector, *tensors: branch(tensors, vector), specs, autograph=False)
