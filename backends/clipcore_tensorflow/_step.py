"""One step in TensorFlow, eager or traced, alone or as one of a strategy's replicas.

`clipcore_keras` imports this module, and no other.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import tensorflow as tf

from clipcore import Array
from clipcore._engine._policy import NONFINITE_MESSAGE, Policy
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import State
from clipcore._engine._step import Outcome, clip_step
from clipcore._ops import Ops
from clipcore._types import Tensor
from clipcore_tensorflow import _internals
from clipcore_tensorflow._kernels import Rows, ops_for, summed_rows

T = TypeVar("T")


def clip_gradients(
    bound: ResolvedRule,
    policy: Policy,
    variables_of_state: State,
    grads: Sequence[Tensor],
    variables: Sequence[tf.Variable],
) -> tuple[list[Tensor], Outcome]:
    """Returns the gradients, of the kinds that they came as, and the outcome."""
    if policy.raises and _internals.is_under_xla():
        raise ValueError(
            "nonfinite='raise' cannot be honoured with jit_compile=True, where assertions are "
            "dropped: choose another policy, and raise when metrics()['nonfinite_steps'] is above 0"
        )
    ops, state = opened(variables_of_state)
    before = [_checked(ops, *pair) for pair in zip(grads, variables, strict=True)]
    with _internals.without_numerics_checks():
        outcome = clip_step(ops, bound, policy, state, before, variables)
        written = outcome.gradients.written()
    # Optimizers tell repeated rows from their sum, so a gradient that no rule touched keeps them.
    clipped = [
        given if new is old and isinstance(new, Rows) else _returned(given, new)
        for given, old, new in zip(grads, before, written, strict=True)
    ]
    return clipped, outcome


def opened(variables_of_state: State) -> tuple[Ops, State]:
    state = variables_of_state.map(lambda variable: variable.read_value())
    return ops_for(state.readings.dtype), state


def is_free_to_read(array: Array) -> bool:
    """Only the CPU can be read without a wait."""
    return "CPU" in tf.convert_to_tensor(array).device


def announce(report: Callable[..., None], policy: Policy, norm: Array, skip: Array) -> list[object]:
    """Call `report` if the host sees the decision. Returns the assertions that a graph must run."""
    if not tf.executing_eagerly():
        if not policy.raises:
            return []
        return [tf.debugging.Assert(tf.reduce_all(tf.math.is_finite(norm)), [NONFINITE_MESSAGE])]
    if policy.raises or is_free_to_read(norm):
        report(policy, float(tf.reshape(norm, ())), skipped=bool(skip[0]))
    return []


def name_of(variable: tf.Variable) -> str:
    # Keras 3 variables have a path; plain eager tensors have no name at all.
    name: str = getattr(variable, "path", None) or getattr(variable, "name", "")
    return name.partition(":")[0].replace("/", ".")


def _checked(ops: Ops, grad: Tensor, variable: tf.Variable) -> Tensor:
    if grad is None:
        return None
    is_sparse = isinstance(grad, tf.IndexedSlices)
    grad = grad if is_sparse else tf.convert_to_tensor(grad)
    if not (grad.dtype.is_floating or grad.dtype.is_complex):
        raise TypeError(
            f"the gradient of {name_of(variable)!r} must be float or complex, got {grad.dtype.name}"
        )
    shape = tuple(variable.shape)
    if is_sparse:
        return summed_rows(ops.kernels.storage, grad, shape)
    return grad if grad.shape == shape else tf.ensure_shape(grad, shape)


def _returned(given: Tensor, clipped: Tensor) -> Tensor:
    if not isinstance(clipped, Rows):
        return clipped
    return tf.IndexedSlices(tf.cast(clipped.values, given.dtype), given.indices, given.dense_shape)


# Under `tf.distribute`, each replica runs the step's Python, on gradients of its own.


def among_replicas() -> bool:
    """Whether this code is one of several replicas."""
    context = tf.distribute.get_replica_context()
    return context is not None and context.num_replicas_in_sync > 1


def can_merge() -> bool:
    """Whether this is a replica that can meet the others."""
    return among_replicas() and _internals.replicas_can_merge()


def once(function: Callable[..., T], *args: object) -> T:
    """Call `function` once in this process, with its first replica's `args`."""
    if not can_merge():
        return function(*args)

    def merged(strategy: tf.distribute.Strategy, *values: object) -> T:
        return function(*strategy.experimental_local_results(values)[0])

    result: T = tf.distribute.get_replica_context().merge_call(merged, args=args)
    return result


def require_aggregated() -> None:
    """Refuse gradients that may be one replica's share. No tensor shows whether it is."""
    if among_replicas():
        raise ValueError(
            "inside strategy.run each replica has gradients of its own, and clipping must come "
            "after their sum. Either hand the clipper to a legacy optimizer's "
            "gradient_transformers or the rule to clipcore_keras.ClippedOptimizer, or sum them "
            "with tf.distribute.get_replica_context().all_reduce('sum', grads), call "
            "clip(zip(grads, variables), aggregated=True) and pass "
            "experimental_aggregate_gradients=False to apply_gradients"
        )
