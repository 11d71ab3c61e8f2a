"""The stateful gradient transformer for TensorFlow."""

import functools
import json
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from clipcore import Array, Rule, StateError
from clipcore._engine._layout import Layout, first_listings
from clipcore._engine._metrics import metrics
from clipcore._engine._state import State, cast_state
from clipcore._errors import warn
from clipcore._stateful import StatefulClipper
from clipcore._types import Tensor
from clipcore_tensorflow._internals import (
    CheckpointedAsOneObject,
    calling_legacy_optimizer,
    save_with,
    without_numerics_checks,
)
from clipcore_tensorflow._kernels import ops_for
from clipcore_tensorflow._step import (
    announce,
    clip_gradients,
    name_of,
    once,
    require_aggregated,
)


class _Checkpointed(tf.train.experimental.PythonState):  # type: ignore[misc]
    """Puts the saved format into checkpoints, so that they are checked like any other state."""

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
        CheckpointedAsOneObject.__init__(self, _Checkpointed(self))
        StatefulClipper.__init__(self, rule)
        self._dtype = tf.float32
        self._state: State | None = None
        self._is_in_a_graph = False

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def __call__(
        self, grads_and_vars: Iterable[tuple[Tensor, tf.Variable]], *, aggregated: bool = False
    ) -> list[tuple[Tensor, tf.Variable]]:
        """Clip one step's gradients. `None` and `IndexedSlices` stay what they are.

        Args:
            grads_and_vars: Each gradient with its variable.
            aggregated: Whether the gradients have been summed over the replicas. A direct call
                inside `strategy.run` is refused without it.
        """
        pairs = [(grad, variable) for grad, variable in grads_and_vars]
        if not pairs:
            warn("no gradients were passed, so nothing was clipped: is the zip used up?")
            return []
        if (optimizer := calling_legacy_optimizer()) is not None:
            self._save_with(optimizer)  # It has aggregated the gradients.
        elif not aggregated:
            require_aggregated()
        firsts, slots = first_listings((id(grad), id(variable)) for grad, variable in pairs)
        variables = [pairs[i][1] for i in firsts]
        self._prepare(variables)
        self._is_in_a_graph |= not tf.executing_eagerly()

        grads = [pairs[i][0] for i in firsts]
        state = self._native_state()
        clipped, outcome = clip_gradients(self._bound, self._policy, state, grads, variables)
        # Every replica has reached the same outcome, which is one observation.
        finish = functools.partial(self._finish, is_missing=all(grad is None for grad in grads))
        checks = once(finish, outcome.state.arrays(), outcome.norm, outcome.skip)
        with tf.control_dependencies(checks):
            return [(clipped[slot], pair[1]) for pair, slot in zip(pairs, slots, strict=True)]

    def metrics(self) -> dict[str, Any]:
        """The last step's readings and the counts, as numbers; as tensors inside a graph."""
        if tf.executing_eagerly():
            return super().metrics()
        if self._state is None:
            raise ValueError("inside a graph, metrics() must come after the clipper's first call")
        with without_numerics_checks():
            names = self._bound.metric_names
            return metrics(ops_for(self._dtype).xp, names, self._state, _as_metric)

    def _save_with(self, optimizer: Any) -> None:
        """Join the optimizer's checkpoints, which is how `BackupAndRestore` finds the history."""
        transformers = [
            each for each in optimizer.gradient_transformers if isinstance(each, type(self))
        ]
        if self in transformers:
            # By kind, so that weights from a run with another rule still load.
            kind = zlib.crc32(repr(self._key()).encode())
            with tf.init_scope():
                save_with(optimizer, f"clipcore_{transformers.index(self)}_{kind:08x}", self)

    def _change_rule(self, rule: Rule) -> None:
        super()._change_rule(rule)
        if self._is_in_a_graph:
            self._is_in_a_graph = False
            warn(
                "a graph that was traced already keeps the old rule: make the tf.function anew, "
                "or call model.make_train_function(force=True)"
            )

    def _prepare(self, variables: list[tf.Variable]) -> None:
        layout = Layout(
            tuple(tuple(variable.shape) for variable in variables),
            tuple(map(name_of, variables)),
            stable_names=False,
        )
        if self._state is None:
            is_double = any(tf.as_dtype(v.dtype).real_dtype == tf.float64 for v in variables)
            self._dtype = tf.float64 if is_double else tf.float32
        with tf.init_scope():
            self._finish_write()
            self._resolve(layout, variables if self._bound.has_tensor_histories else None)

    def _finish(
        self, arrays: list[Array], norm: Array, skip: Array, *, is_missing: bool
    ) -> list[object]:
        """Keep the new state and report the step. Returns the operations that must run."""
        pairs = list(zip(self._native_state().arrays(), arrays, strict=True))
        updates: list[object] = []

        def write() -> None:
            updates[:] = [variable.assign(tf.cast(new, variable.dtype)) for variable, new in pairs]

        if tf.executing_eagerly():
            self._write_whole(write)
        else:
            write()
        report = functools.partial(self._reporter.report, is_missing=is_missing)
        with tf.control_dependencies(updates if self._policy.raises else []):
            return announce(report, self._policy, norm, skip)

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
        self._state = state.map(lambda array: _holding(array, next(old, None)))


def _as_metric(variable: tf.Variable) -> tf.Tensor:
    value = variable.read_value()
    return tf.cast(value, tf.int32) if value.dtype == tf.int64 else value


def _holding(array: Array, variable: tf.Variable | None) -> tf.Variable:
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
