"""What `tf.distribute` changes: each replica runs the step's Python, on gradients of its own."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

T = TypeVar("T")


def among_replicas() -> bool:
    """Whether this code is one of several replicas."""
    context = tf.distribute.get_replica_context()
    return context is not None and context.num_replicas_in_sync > 1


def can_merge() -> bool:
    """Whether this is a replica that can meet the others. Under XLA on GPUs it cannot."""
    return among_replicas() and not tf.__internal__.distribute.strategy_supports_no_merge_call()


def once(function: Callable[..., T], *args: Any) -> T:
    """Call `function` once in this process, with its first replica's `args`."""
    if not can_merge():
        return function(*args)

    def merged(strategy: Any, *values: Any) -> T:
        return function(*strategy.experimental_local_results(values)[0])

    result: T = tf.distribute.get_replica_context().merge_call(merged, args=args)
    return result


def require_aggregated() -> None:
    """Refuse gradients that may be one replica's share. No tensor shows whether it is."""
    if among_replicas() and not _inside_legacy_optimizer():
        raise ValueError(
            "inside strategy.run each replica has gradients of its own, and clipping must come "
            "after their sum. Either hand the clipper to a legacy optimizer's "
            "gradient_transformers or the rule to clipcore_keras.ClippedOptimizer, or sum them "
            "with tf.distribute.get_replica_context().all_reduce('sum', grads), call "
            "clip(zip(grads, variables), aggregated=True) and pass "
            "experimental_aggregate_gradients=False to apply_gradients"
        )


def _inside_legacy_optimizer() -> bool:
    """It aggregates before it calls its transformers, but passes them no sign of itself."""
    frame = inspect.currentframe()
    while frame is not None:
        # AutoGraph puts a prefix on the names of the functions that it converts.
        if frame.f_code.co_name.endswith("_transform_gradients"):
            return hasattr(frame.f_locals.get("self"), "gradient_transformers")
        frame = frame.f_back
    return False
