"""The stateful gradient transformer for TensorFlow."""

import json
import weakref
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from clipcore._errors import StateError, warn
from clipcore._layout import Layout, first_listings
from clipcore._rule import Rule
from clipcore._state import State, cast_state, metrics
from clipcore._stateful import StatefulClipper
from clipcore._step import clip_step, resolve_policy
from clipcore._types import Array
from clipcore_tensorflow._backend import TensorFlowBackend
from clipcore_tensorflow._bad_steps import announce, check_policy
from clipcore_tensorflow._gradients import checked, name_of, read_state, returned
from clipcore_tensorflow._replicas import once, require_aggregated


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


class GradientTransformer(StatefulClipper, tf.Module):  # type: ignore[misc]
    """Maps `grads_and_vars` to clipped `grads_and_vars`, eagerly or in a graph.

    >>> import tensorflow as tf
    >>> import clipcore_tensorflow
    >>> clip = clipcore_tensorflow.clip_norm(2.5)
    >>> [(grad, _)] = clip([(tf.constant([3.0, 4.0]), tf.Variable([0.0, 0.0]))])
    >>> grad.numpy().tolist(), clip.metrics()["norm"]
    ([1.5, 2.0], 5.0)
    """

    # tf.Module would wrap and checkpoint every attribute; `_trackable_children` says what to save.
    __setattr__ = object.__setattr__

    def __init__(self, rule: Rule) -> None:
        tf.Module.__init__(self)
        StatefulClipper.__init__(self, rule)
        self._policy = resolve_policy(
            rule, "use clipcore_keras.ClippedOptimizer, or 'keep' inside a LossScaleOptimizer"
        )
        self._dtype = tf.float32
        self._state: State | None = None
        self._checkpointed = _Checkpointed(self)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def __call__(
        self, grads_and_vars: Iterable[tuple[Any, Any]], *, aggregated: bool = False
    ) -> list[tuple[Any, Any]]:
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
        check_policy(self._policy)
        if not aggregated:
            require_aggregated()
        firsts, slots = first_listings((id(grad), id(variable)) for grad, variable in pairs)
        variables = [pairs[i][1] for i in firsts]
        self._prepare(variables)

        ops = TensorFlowBackend(self._dtype)
        grads = [checked(ops, *pairs[i]) for i in firsts]
        before = self._native_state().map(read_state)
        outcome = clip_step(ops, self._rule, self._plan, self._policy, before, grads, variables)
        # Every replica has reached the same outcome, which is one observation.
        with tf.control_dependencies(once(self._finish, outcome.state, outcome.bad, outcome.skip)):
            return [
                (returned(g, outcome.grads[s]), v) for (g, v), s in zip(pairs, slots, strict=True)
            ]

    def metrics(self) -> dict[str, Any]:
        """The last step's readings and the counts, as numbers; as tensors inside a graph."""
        if tf.executing_eagerly():
            return super().metrics()
        if self._state is None:
            raise ValueError("inside a graph, metrics() must come after the clipper's first call")
        xp = TensorFlowBackend(self._dtype).xp
        return metrics(xp, read_state(self._state.counts), read_state(self._state.readings))

    def _prepare(self, variables: list[Any]) -> None:
        layout = Layout(
            tuple(tuple(variable.shape) for variable in variables),
            tuple(map(name_of, variables)),
            stable_names=False,
        )
        if self._state is None:
            is_double = any(tf.as_dtype(v.dtype).real_dtype == tf.float64 for v in variables)
            self._dtype = tf.float64 if is_double else tf.float32
        with tf.init_scope():
            self._bind(layout)

    def _finish(self, state: State, bad: Array, skip: Array) -> list[Any]:
        """Keep the new state and report a bad step. Returns the operations that must run."""
        pairs = zip(self._native_state().arrays(), state.arrays(), strict=True)
        updates = [variable.assign(tf.cast(new, variable.dtype)) for variable, new in pairs]
        with tf.control_dependencies(updates if self._policy == "raise" else []):
            return announce(self._report, self._policy, bad, skip)

    def _native_state(self) -> State:
        assert self._state is not None
        return self._state

    def _to_numpy(self, array: Array) -> Array:
        return array.numpy()

    def _store(self, state: State) -> None:
        state = cast_state(state, self._dtype.as_numpy_dtype)
        # TensorFlow cannot assign to int32 variables on a GPU.
        state = state.map(lambda a: a.astype("int64") if a.dtype.kind == "i" else a)
        pairs = list(zip(self._state.arrays(), state.arrays(), strict=True)) if self._state else []
        if pairs and all(variable.shape == array.shape for variable, array in pairs):
            for variable, array in pairs:  # Traced graphs hold on to these variables.
                variable.assign(array)
        else:
            self._state = state.map(_variable)

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        if save_type == "checkpoint":
            return {"state": self._checkpointed}
        return {f"variable_{i}": variable for i, variable in enumerate(self.variables)}

    def _lookup_dependency(self, name: str, *args: Any) -> Any:
        return self._checkpointed if name == "state" else None


def _variable(array: Array) -> Any:
    aggregation = tf.VariableAggregation.ONLY_FIRST_REPLICA
    return tf.Variable(array, trainable=False, aggregation=aggregation, name="clipcore")
