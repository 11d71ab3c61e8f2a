"""Keras on TensorFlow, where each replica of a strategy runs the step on gradients of its own."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from clipcore import Array
from clipcore._engine._policy import BAD_UPDATE_MESSAGE
from clipcore._engine._state import State
from clipcore._engine._update import UpdateOutcome
from clipcore._ops import Ops
from clipcore._types import Tensor
from clipcore_keras._engine import Action, Clipped, Engine, Job, Variables
from clipcore_keras._tensors import ModelTensors, StatefulTensors
from clipcore_tensorflow._step import (
    among_replicas,
    announce,
    can_merge,
    clip_gradients,
    is_free_to_read,
    once,
    opened,
)


class _AlreadySummed(tf.distribute.ReplicaContext):  # type: ignore[misc]
    """A replica's context in which the stock optimizer's own all-reduce does nothing."""

    def __init__(self, real: tf.distribute.ReplicaContext) -> None:
        super().__init__(real.strategy, real.replica_id_in_sync_group)
        self._real = real
        self.was_asked = False

    def all_reduce(self, reduce_op: object, value: object, options: object = None) -> object:
        self.was_asked = True
        return value

    def merge_call(
        self, merge_fn: Callable[..., object], args: object = (), kwargs: object = None
    ) -> object:
        with self._real:
            return self._real.merge_call(merge_fn, args, kwargs)


class _TensorFlowTensors(StatefulTensors):
    def _compiled(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        compiled: Callable[[Any], Any] = tf.function(function, autograph=False)
        return compiled


class TensorFlowEngine(Engine):
    def tensors_of(self, model: keras.Model) -> ModelTensors:
        return _TensorFlowTensors(model, keras.ops, self.read)

    def check_variables(self, variables: Variables) -> None:
        strategy = tf.distribute.get_strategy()
        experimental = tf.distribute.experimental
        if isinstance(
            strategy, (experimental.ParameterServerStrategy, experimental.CentralStorageStrategy)
        ):
            raise ValueError(
                f"under {type(strategy).__name__} the replicas would write over one history: use "
                "MirroredStrategy or MultiWorkerMirroredStrategy"
            )

    def is_first_process(self) -> bool:
        return True  # Keras's own `fit` does not run on several workers.

    def building(self) -> contextlib.AbstractContextManager[object]:
        scope: contextlib.AbstractContextManager[object] = tf.init_scope()
        return scope

    def run(self, step: Action) -> None:
        tf.autograph.experimental.do_not_convert(step)()

    def aggregated(self, grads: list[Tensor]) -> list[Tensor]:
        if not among_replicas():
            return grads
        present = [grad for grad in grads if grad is not None]
        sums = iter(tf.distribute.get_replica_context().all_reduce("SUM", present))
        return [None if grad is None else next(sums) for grad in grads]

    def opened(self, job: Job) -> tuple[Ops, State]:
        return opened(job.variables.map(lambda variable: variable.value))

    def read(self, variable: keras.Variable) -> Tensor:
        own = variable.value if isinstance(variable, keras.Variable) else variable
        return tf.convert_to_tensor(own)

    def keep_update(self, job: Job, outcome: UpdateOutcome) -> None:
        is_traced = not tf.executing_eagerly()
        policy = job.policy
        job.keep(outcome.state, is_traced=is_traced)
        if is_traced and policy.raises:
            tf.debugging.Assert(~outcome.bad[0], [BAD_UPDATE_MESSAGE])
        elif not is_traced and (policy.raises or is_free_to_read(outcome.bad)):
            once(lambda bad: job.reporter.report_update(policy, bool(bad[0])), outcome.bad)

    def clip(self, job: Job, grads: list[Tensor], variables: Variables) -> Clipped:
        state = job.variables.map(lambda variable: variable.value)
        policy = job.policy
        clipped, outcome = clip_gradients(job.rule, policy, state, grads, variables)
        is_traced = not tf.executing_eagerly()
        job.keep(outcome.state, is_traced=is_traced)
        once(
            lambda *arrays: announce(job.reporter.report, policy, *arrays),
            outcome.norm,
            outcome.skip,
        )
        # In a graph, the update would not wait for the assertion.
        stop = outcome.skip | outcome.bad if policy.raises else outcome.skip
        return Clipped(lambda: clipped, ~stop[0], is_traced)

    def when(self, flag: Array | bool, action: Action, touched: Variables) -> None:
        if not can_merge():
            tf.cond(flag, action, lambda: None)
            return

        # An update calls merge_call, which a replica may not do from inside its own cond.
        def merged(strategy: tf.distribute.Strategy, flags: object, actions: object) -> None:
            def on_each_replica() -> None:
                strategy.extended.call_for_each_replica(self.run, args=(actions,))

            tf.cond(strategy.experimental_local_results(flags)[0], on_each_replica, lambda: None)

        tf.distribute.get_replica_context().merge_call(merged, args=(flag, action))

    def update(
        self, optimizer: keras.optimizers.Optimizer, grads: list[Tensor], variables: Variables
    ) -> None:
        if not among_replicas():
            return super().update(optimizer, grads, variables)
        context = _AlreadySummed(tf.distribute.get_replica_context())
        with context:
            super().update(optimizer, grads, variables)
        if not context.was_asked:
            raise ValueError(
                f"{type(optimizer).__name__} does not aggregate gradients through the replica "
                "context's all_reduce, so it may sum them a second time after clipping"
                ": use a stock optimizer"
            )
