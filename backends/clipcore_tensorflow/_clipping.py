"""One step of a rule in TensorFlow: eager or traced, alone or as one of a strategy's replicas.

`GradientTransformer` and Keras's TensorFlow back end both build on this module. Under
`tf.distribute`, each replica runs the step's Python code on gradients of its own.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import tensorflow as tf

from clipcore import Array
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import State
from clipcore._engine._step import NONFINITE_MESSAGE, NonfinitePolicy, Outcome, clip_step
from clipcore._ops import Ops
from clipcore._types import Tensor
from clipcore_tensorflow._internals import is_under_xla, replicas_can_merge, without_numerics_checks
from clipcore_tensorflow._kernels import SparseRows, make_tensorflow_ops, sum_repeated_rows

T = TypeVar("T")


def clip_gradients(
    rule: ResolvedRule,
    policy: NonfinitePolicy,
    state_variables: State,
    grads: Sequence[Tensor],
    variables: Sequence[tf.Variable],
) -> tuple[list[Tensor], Outcome]:
    """Return the clipped gradients, dense or sparse as they came, and the step's outcome."""
    if policy.raises and is_under_xla():
        raise ValueError(
            "nonfinite='raise' cannot be honoured with jit_compile=True, where assertions are "
            "dropped: choose another policy, and raise when metrics()['nonfinite_steps'] is above 0"
        )
    ops, state = read_state(state_variables)
    inputs = [_to_core(ops, *pair) for pair in zip(grads, variables, strict=True)]
    with without_numerics_checks():
        outcome = clip_step(ops, rule, policy, state, inputs, variables)
        outputs = outcome.gradients.written()
    return list(map(_from_core, grads, inputs, outputs)), outcome


def read_state(state_variables: State) -> tuple[Ops, State]:
    """Return the interfaces for a state's dtype, and the values of its variables."""
    state = state_variables.map(lambda variable: variable.read_value())
    return make_tensorflow_ops(state.gauges.dtype), state


def report_step(
    report: Callable[..., None], policy: NonfinitePolicy, norm: Array, skip: Array
) -> list[object]:
    """Call `report` if the host sees the decision. Return the assertions that a graph must run."""
    if tf.executing_eagerly():
        if policy.raises or is_on_cpu(norm):
            report(policy, float(tf.reshape(norm, ())), skipped=bool(skip[0]))
    elif policy.raises:
        return [tf.debugging.Assert(tf.reduce_all(tf.math.is_finite(norm)), [NONFINITE_MESSAGE])]
    return []


def is_on_cpu(array: Array) -> bool:
    """Return whether the host can read an array without waiting for a device."""
    return "CPU" in tf.convert_to_tensor(array).device


def get_variable_name(variable: tf.Variable) -> str:
    # Keras 3 variables have a path, and plain eager tensors have no name at all.
    name: str = getattr(variable, "path", None) or getattr(variable, "name", "")
    return name.partition(":")[0].replace("/", ".")


def _to_core(ops: Ops, grad: Tensor, variable: tf.Variable) -> Tensor:
    """Check a gradient, and return it as a tensor of known shape or as `SparseRows`."""
    if grad is None:
        return None
    is_sparse = isinstance(grad, tf.IndexedSlices)
    grad = grad if is_sparse else tf.convert_to_tensor(grad)
    if not (grad.dtype.is_floating or grad.dtype.is_complex):
        name = get_variable_name(variable)
        raise TypeError(f"the gradient of {name!r} must be float or complex, got {grad.dtype.name}")
    shape = tuple(variable.shape)
    if is_sparse:
        return sum_repeated_rows(ops.kernels.storage, grad, shape)
    return grad if grad.shape == shape else tf.ensure_shape(grad, shape)


def _from_core(original: Tensor, unclipped: Tensor, clipped: Tensor) -> Tensor:
    if not isinstance(clipped, SparseRows):
        return clipped
    if clipped is unclipped:
        return original  # Optimizers treat repeated rows differently from their sum.
    values = tf.cast(clipped.values, original.dtype)
    return tf.IndexedSlices(values, original.indices, original.dense_shape)


def has_replicas() -> bool:
    """Return whether this code runs as one of several replicas."""
    context = tf.distribute.get_replica_context()
    return context is not None and context.num_replicas_in_sync > 1


def can_merge_call() -> bool:
    """Return whether this code runs as a replica that can meet the others in a `merge_call`."""
    return has_replicas() and replicas_can_merge()


def call_once(function: Callable[..., T], *args: object) -> T:
    """Call `function` once in this process, with its first replica's `args`."""
    if not can_merge_call():
        return function(*args)

    def merge(strategy: tf.distribute.Strategy, *values: object) -> T:
        return function(*strategy.experimental_local_results(values)[0])

    result: T = tf.distribute.get_replica_context().merge_call(merge, args=args)
    return result
