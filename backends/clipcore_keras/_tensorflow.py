"""Keras on TensorFlow, where each replica of a strategy runs the step on gradients of its own."""

import contextlib
import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from clipcore import Array
from clipcore._engine._state import State
from clipcore._engine._step import NONFINITE_UPDATE_MESSAGE, UpdateOutcome
from clipcore._ops import Ops
from clipcore._types import Tensor
from clipcore_keras._engine import (
    Action,
    ClipperHandle,
    ClipResult,
    Engine,
    ModelTensors,
    StatefulTensors,
    Variables,
)
from clipcore_tensorflow import _clipping


class TensorFlowEngine(Engine):
    def clip(self, clipper: ClipperHandle, grads: list[Tensor], variables: Variables) -> ClipResult:
        state = clipper.variables.map(lambda variable: variable.value)
        policy = clipper.policy
        clipped, outcome = _clipping.clip_gradients(clipper.rule, policy, state, grads, variables)
        is_traced = not tf.executing_eagerly()
        clipper.store(outcome.state, is_traced=is_traced)
        report = functools.partial(_clipping.report_step, clipper.reporter.report, policy)
        _clipping.call_once(report, outcome.norm, outcome.skip)
        # In a graph, the update would not wait for the assertion, so it is skipped as well.
        stop = outcome.skip | outcome.is_nonfinite if policy.raises else outcome.skip
        return ClipResult(lambda: clipped, ~stop[0], is_traced)

    def read_state(self, variables: State) -> tuple[Ops, State]:
        return _clipping.read_state(variables.map(lambda variable: variable.value))

    def finish_update(self, clipper: ClipperHandle, outcome: UpdateOutcome) -> None:
        is_traced = not tf.executing_eagerly()
        policy, report = clipper.policy, clipper.reporter.report_update
        clipper.store(outcome.state, is_traced=is_traced)
        if is_traced and policy.raises:
            tf.debugging.Assert(~outcome.is_nonfinite[0], [NONFINITE_UPDATE_MESSAGE])
        elif not is_traced and (policy.raises or _clipping.is_on_cpu(outcome.is_nonfinite)):
            _clipping.call_once(lambda flags: report(policy, bool(flags[0])), outcome.is_nonfinite)

    def run_if(self, flag: Array | bool, action: Action, touched: Variables) -> None:
        if not _clipping.can_merge_call():
            tf.cond(flag, action, lambda: None)
            return

        # An update calls merge_call, which a replica may not do from inside its own cond.
        def merge(strategy: tf.distribute.Strategy, flags: object, actions: object) -> None:
            def run_on_replicas() -> None:
                strategy.extended.call_for_each_replica(self.run_step, args=(actions,))

            tf.cond(strategy.experimental_local_results(flags)[0], run_on_replicas, lambda: None)

        tf.distribute.get_replica_context().merge_call(merge, args=(flag, action))

    def make_model_tensors(self, model: keras.Model) -> ModelTensors:
        trace = functools.partial(tf.function, autograph=False)
        return StatefulTensors(model, keras.ops, self.read, trace)

    def is_first_process(self) -> bool:
        return True  # Keras's own `fit` does not run on several workers.

    def run_step(self, step: Action) -> None:
        tf.autograph.experimental.do_not_convert(step)()

    def build_scope(self) -> contextlib.AbstractContextManager[object]:
        scope: contextlib.AbstractContextManager[object] = tf.init_scope()
        return scope

    def read(self, variable: keras.Variable) -> Tensor:
        value = variable.value if isinstance(variable, keras.Variable) else variable
        return tf.convert_to_tensor(value)

    def check_variables(self, variables: Variables) -> None:
        strategy = tf.distribute.get_strategy()
        experimental = tf.distribute.experimental
        unsupported = (experimental.ParameterServerStrategy, experimental.CentralStorageStrategy)
        if isinstance(strategy, unsupported):
            raise ValueError(
                f"under {type(strategy).__name__} the replicas would write over one history: use "
                "MirroredStrategy or MultiWorkerMirroredStrategy"
            )

    def aggregate(self, grads: list[Tensor]) -> list[Tensor]:
        if not _clipping.has_replicas():
            return grads
        present = [grad for grad in grads if grad is not None]
        sums = iter(tf.distribute.get_replica_context().all_reduce("SUM", present))
        return [None if grad is None else next(sums) for grad in grads]

    def apply(
        self, optimizer: keras.optimizers.Optimizer, grads: list[Tensor], variables: Variables
    ) -> None:
        if not _clipping.has_replicas():
            optimizer.apply(grads, variables)
            return
        context = _ContextWithoutAllReduce(tf.distribute.get_replica_context())
        with context:
            optimizer.apply(grads, variables)
        if not context.was_all_reduce_called:
            raise ValueError(
                f"{type(optimizer).__name__} does not aggregate gradients through the replica "
                "context's all_reduce, so it may sum them a second time after clipping"
                ": use a stock optimizer"
            )


class _ContextWithoutAllReduce(tf.distribute.ReplicaContext):  # type: ignore[misc]
    """A replica's context in which the stock optimizer does not sum the gradients a second time."""

    def __init__(self, real: tf.distribute.ReplicaContext) -> None:
        super().__init__(real.strategy, real.replica_id_in_sync_group)
        self._real = real
        self.was_all_reduce_called = False

    def all_reduce(self, reduce_op: object, value: object, options: object = None) -> object:
        self.was_all_reduce_called = True
        return value

    def merge_call(
        self, merge_fn: Callable[..., object], args: object = (), kwargs: object = None
    ) -> object:
        with self._real:
            return self._real.merge_call(merge_fn, args, kwargs)
