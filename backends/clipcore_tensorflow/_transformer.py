"""The public gradient transformer for TensorFlow, which keeps its state in `tf.Variable`s.

It makes the variables at its first call, when it knows the model. Checkpoints hold the state as
JSON instead, so that it can be restored before that call and is checked like any saved state.
"""

import functools
import json
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from clipcore import Array, Rule, StateError
from clipcore._engine._layout import Layout, find_unique
from clipcore._engine._state import State, cast_state, state_metrics
from clipcore._errors import warn
from clipcore._stateful import StatefulClipper
from clipcore._types import Tensor
from clipcore_tensorflow._clipping import (
    call_once,
    clip_gradients,
    get_variable_name,
    has_replicas,
    report_step,
)
from clipcore_tensorflow._internals import (
    CheckpointedAsOneObject,
    add_to_checkpoints,
    find_calling_optimizer,
    without_numerics_checks,
)
from clipcore_tensorflow._kernels import make_tensorflow_ops

_NOT_AGGREGATED_MESSAGE = (
    "inside strategy.run each replica has gradients of its own, and clipping must come after their "
    "sum. Either hand the clipper to a legacy optimizer's gradient_transformers or the rule to "
    "clipcore_keras.ClippedOptimizer, or sum them with "
    "tf.distribute.get_replica_context().all_reduce('sum', grads), call "
    "clip(zip(grads, variables), aggregated=True) and pass experimental_aggregate_gradients=False "
    "to apply_gradients"
)


class _JsonState(tf.train.experimental.PythonState):  # type: ignore[misc]
    """A clipper's entry in a checkpoint, which is its `state_dict()` as a string."""

    def __init__(self, clipper: StatefulClipper) -> None:
        self._clipper = weakref.proxy(clipper)

    def serialize(self) -> str:
        return json.dumps(self._clipper.state_dict())

    def deserialize(self, string_value: str | bytes) -> None:
        try:
            saved = json.loads(string_value)
        except ValueError as error:
            raise StateError(
                f"damaged state: the checkpoint's entry is not JSON: {error}"
            ) from None
        self._clipper.load_state_dict(saved)


class GradientTransformer(StatefulClipper, CheckpointedAsOneObject):
    """Maps `grads_and_vars` to clipped `grads_and_vars`, eagerly or in a graph.

    >>> import tensorflow as tf
    >>> import clipcore_tensorflow
    >>> clip = clipcore_tensorflow.clip_norm(2.5)
    >>> [(grad, _)] = clip([(tf.constant([3.0, 4.0]), tf.Variable([0.0, 0.0]))])
    >>> grad.numpy().tolist(), clip.metrics()["norm"]
    ([1.5, 2.0], 5.0)
    """

    _way_to_skip = (
        "use clipcore_keras.ClippedOptimizer; or, for NaN or inf, 'keep' inside a "
        "LossScaleOptimizer"
    )

    def __init__(self, rule: Rule) -> None:
        CheckpointedAsOneObject.__init__(self, _JsonState(self))
        StatefulClipper.__init__(self, rule)
        self._dtype = tf.float32
        self._state: State | None = None
        self._is_traced = False

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def __call__(
        self, grads_and_vars: Iterable[tuple[Tensor, tf.Variable]], *, aggregated: bool = False
    ) -> list[tuple[Tensor, tf.Variable]]:
        """Clip one step's gradients. `None` stays `None`, and `IndexedSlices` stay sparse.

        Args:
            grads_and_vars: Each gradient with its variable.
            aggregated: Pass True if the gradients have been summed over the replicas. A direct call
                inside `strategy.run` is refused without it.
        """
        pairs = [(grad, variable) for grad, variable in grads_and_vars]
        if not pairs:
            warn("no gradients were passed, so nothing was clipped: is the zip used up?")
            return []
        if (optimizer := find_calling_optimizer()) is not None:
            self._join_checkpoints(optimizer)  # Such an optimizer has aggregated the gradients.
        elif not aggregated and has_replicas():
            raise ValueError(_NOT_AGGREGATED_MESSAGE)  # No tensor shows whether it has been summed.
        # A pair that is listed twice is clipped once.
        firsts, slots = find_unique((id(grad), id(variable)) for grad, variable in pairs)
        variables = [pairs[i][1] for i in firsts]
        self._prepare(variables)
        self._is_traced |= not tf.executing_eagerly()

        grads = [pairs[i][0] for i in firsts]
        state = self._native_state()
        clipped, outcome = clip_gradients(self._resolved, self._policy, state, grads, variables)
        # Every replica has reached the same outcome, which is one observation.
        is_missing = all(grad is None for grad in grads)
        commit = functools.partial(self._commit_step, is_missing=is_missing)
        assertions = call_once(commit, outcome.state.arrays(), outcome.norm, outcome.skip)
        with tf.control_dependencies(assertions):
            return [(clipped[slot], pair[1]) for pair, slot in zip(pairs, slots, strict=True)]

    def metrics(self) -> dict[str, Any]:
        """Return the last step's norms and the counts of steps. In a graph they are tensors."""
        if tf.executing_eagerly():
            return super().metrics()
        if self._state is None:
            raise ValueError("inside a graph, metrics() must come after the clipper's first call")
        with without_numerics_checks():
            names = self._resolved.metric_names
            return state_metrics(
                make_tensorflow_ops(self._dtype).xp, names, self._state, _read_metric
            )

    def _join_checkpoints(self, optimizer: Any) -> None:
        """Join the optimizer's checkpoints, which is how `BackupAndRestore` finds the history."""
        transformers = [
            other for other in optimizer.gradient_transformers if isinstance(other, type(self))
        ]
        if self in transformers:
            # The name depends on the kind of rule, so weights from a run with another still load.
            kind = zlib.crc32(repr(self._key()).encode())
            name = f"clipcore_{transformers.index(self)}_{kind:08x}"
            with tf.init_scope():
                add_to_checkpoints(optimizer, name, self)

    def _change_rule(self, rule: Rule) -> None:
        super()._change_rule(rule)
        if self._is_traced:
            self._is_traced = False
            warn(
                "a graph that was traced already keeps the old rule: make the tf.function anew, "
                "or call model.make_train_function(force=True)"
            )

    def _prepare(self, variables: list[tf.Variable]) -> None:
        """Resolve the rule for these variables, and make the state's variables if necessary."""
        layout = Layout(
            tuple(tuple(variable.shape) for variable in variables),
            tuple(map(get_variable_name, variables)),
            stable_names=False,
        )
        if self._state is None:
            is_double = any(tf.as_dtype(v.dtype).real_dtype == tf.float64 for v in variables)
            self._dtype = tf.float64 if is_double else tf.float32
        with tf.init_scope():
            self._finish_write()
            self._resolve(layout, variables if self._resolved.has_tensor_histories else None)

    def _commit_step(
        self, arrays: list[Array], norm: Array, skip: Array, *, is_missing: bool
    ) -> list[object]:
        """Store the new state, report the step, and return the assertions that a graph must run."""
        pairs = list(zip(self._native_state().arrays(), arrays, strict=True))
        assignments: list[object] = []

        def write() -> None:
            assignments[:] = [old.assign(tf.cast(new, old.dtype)) for old, new in pairs]

        if tf.executing_eagerly():
            self._write_atomically(write)
        else:
            write()
        report = functools.partial(self._reporter.report, is_missing=is_missing)
        # The step must be counted before an assertion ends the graph's run.
        with tf.control_dependencies(assignments if self._policy.raises else []):
            return report_step(report, self._policy, norm, skip)

    def _native_state(self) -> State:
        assert self._state is not None
        return self._state

    def _to_numpy(self, array: tf.Variable) -> Array:
        converted: Array = array.numpy()
        return converted

    def _store(self, state: State) -> None:
        state = cast_state(state, self._dtype.as_numpy_dtype)
        # TensorFlow cannot assign to int32 variables on a GPU.
        state = state.map(lambda a: a.astype("int64") if a.dtype.kind == "i" else a)
        old = iter(self._state.arrays() if self._state else ())
        self._state = state.map(lambda array: _assign_or_create(array, next(old, None)))


def _read_metric(variable: tf.Variable) -> tf.Tensor:
    value = variable.read_value()
    return tf.cast(value, tf.int32) if value.dtype == tf.int64 else value


def _assign_or_create(array: Array, variable: tf.Variable | None) -> tf.Variable:
    if variable is not None and variable.shape == array.shape:
        variable.assign(array)  # Traced graphs hold on to this variable.
        return variable
    return tf.Variable(
        array,
        trainable=False,
        aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
        name="clipcore",
        # It is made outside the graph. If tf.function took note, it would trace the step twice.
        experimental_enable_variable_lifting=False,
    )
