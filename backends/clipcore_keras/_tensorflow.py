"""Keras on TensorFlow, where each replica of a strategy runs the step on gradients of its own."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from clipcore._types import Tensor
from clipcore_keras._engine import Action, Engine, Variables
from clipcore_keras._transformer import GradientTransformer
from clipcore_tensorflow._backend import TensorFlowBackend
from clipcore_tensorflow._bad_steps import announce, check_policy
from clipcore_tensorflow._gradients import checked, read_state, returned
from clipcore_tensorflow._replicas import among_replicas, can_merge, once


class _AlreadySummed(tf.distribute.ReplicaContext):  # type: ignore[misc]
    """A replica's context in which the stock optimizer's own all-reduce does nothing."""

    def __init__(self, real: Any) -> None:
        super().__init__(real.strategy, real.replica_id_in_sync_group)
        self._real = real
        self.was_asked = False

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        self.was_asked = True
        return value

    def merge_call(self, merge_fn: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Any:
        with self._real:
            return self._real.merge_call(merge_fn, args, kwargs)


class TensorFlowEngine(Engine):
    def check_variables(self, variables: Variables) -> None:
        strategy, experimental = tf.distribute.get_strategy(), tf.distribute.experimental
        if isinstance(
            strategy, (experimental.ParameterServerStrategy, experimental.CentralStorageStrategy)
        ):
            raise ValueError(
                f"under {type(strategy).__name__} the replicas would write over one history: use "
                "MirroredStrategy or MultiWorkerMirroredStrategy"
            )

    def building(self) -> contextlib.AbstractContextManager[Any]:
        scope: contextlib.AbstractContextManager[Any] = tf.init_scope()
        return scope

    def run(self, step: Action) -> None:
        tf.autograph.experimental.do_not_convert(step)()

    def aggregated(self, grads: list[Tensor]) -> list[Tensor]:
        if not among_replicas():
            return grads
        present = [grad for grad in grads if grad is not None]
        sums = iter(tf.distribute.get_replica_context().all_reduce("SUM", present))
        return [None if grad is None else next(sums) for grad in grads]

    def clip(
        self, clipper: GradientTransformer, grads: list[Tensor], variables: Variables
    ) -> tuple[list[Tensor], Any]:
        policy = clipper._policy
        check_policy(policy)
        state = clipper._native_state().map(lambda variable: read_state(variable.value))
        ops = TensorFlowBackend(state.readings.dtype)
        before = [checked(ops, *pair) for pair in zip(grads, variables, strict=True)]
        outcome = clipper._step(ops, state, before, variables)
        once(lambda *flags: announce(clipper._witness, policy, *flags), outcome.bad, outcome.skip)
        # Keras's optimizers tell repeated rows from their sum, so an untouched gradient keeps them.
        clipped = [
            grad if new is old else returned(grad, new)
            for grad, old, new in zip(grads, before, outcome.grads, strict=True)
        ]
        # In a graph, the update would not wait for the assertion.
        stop = outcome.skip | outcome.bad if policy == "raise" else outcome.skip
        return clipped, ~stop[0]

    def when(self, flag: Any, action: Action, touched: Variables) -> None:
        if not can_merge():
            tf.cond(flag, action, lambda: None)
            return

        # An update calls merge_call, which a replica may not do from inside its own cond.
        def merged(strategy: Any, flags: Any, actions: Any) -> None:
            def on_each_replica() -> None:
                strategy.extended.call_for_each_replica(self.run, args=(actions,))

            tf.cond(strategy.experimental_local_results(flags)[0], on_each_replica, lambda: None)

        tf.distribute.get_replica_context().merge_call(merged, args=(flag, action))

    def update(self, optimizer: Any, grads: list[Tensor], variables: Variables) -> None:
        if not among_replicas():
            return super().update(optimizer, grads, variables)
        context = _AlreadySummed(tf.distribute.get_replica_context())
        with context:
            super().update(optimizer, grads, variables)
        if not context.was_asked:
            raise ValueError(
                f"{type(optimizer).__name__} does not aggregate gradients through the replica "
                "context's all_reduce, so it may sum them a second time after clipping"
            )
