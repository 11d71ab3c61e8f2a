"""Every use of a private part of TensorFlow. Look here first when a release breaks."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import control_flow_util_v2


def is_under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def inline_branches(if_op: tf.Operation) -> None:
    """Have TensorFlow merge an `If`'s branches into the graph, as it does those of `tf.cond`."""
    control_flow_util_v2.maybe_set_lowering_attr(if_op)


def keep_branches_apart(result: tf.Tensor) -> None:
    """Keep TensorFlow from merging the branches of the `tf.cond` that gave `result`."""
    for source in result.op.inputs:  # The result is a copy of an `If`'s output.
        if source.op.type in ("If", "StatelessIf"):
            source.op._set_attr("_lower_using_switch_merge", tf.compat.v1.AttrValue(b=False))


def replicas_can_merge() -> bool:
    """Return whether replicas can meet in a `merge_call`. Under XLA on GPUs they cannot."""
    return not tf.__internal__.distribute.strategy_supports_no_merge_call()


def find_calling_optimizer() -> Any:
    """Return the legacy optimizer that is running its `gradient_transformers`, if there is one.

    Only the stack shows that, since the optimizer passes nothing but the gradients.
    """
    frame = inspect.currentframe()
    while frame is not None:
        # AutoGraph puts a prefix on the names of the functions that it converts.
        if frame.f_code.co_name.endswith("_transform_gradients"):
            owner = frame.f_locals.get("self")
            return owner if hasattr(owner, "gradient_transformers") else None
        frame = frame.f_back
    return None


def add_to_checkpoints(optimizer: Any, name: str, module: tf.Module) -> None:
    """Put `module` into the optimizer's checkpoints, and restore it from one that was read."""
    if optimizer._lookup_dependency(name) is None:
        optimizer._track_trackable(module, name)


@contextlib.contextmanager
def without_numerics_checks() -> Iterator[None]:
    """Suspend `tf.debugging.enable_check_numerics`, which would object to a limit of inf."""
    callbacks = context.context().op_callbacks
    checks = [hook for hook in callbacks if "check_numerics" in getattr(hook, "__module__", "")]
    for check in checks:
        callbacks.remove(check)
    try:
        yield
    finally:
        callbacks.extend(checks)


class CheckpointedAsOneObject(tf.Module):  # type: ignore[misc]
    """A module whose checkpoints hold `saved_as` in place of its variables."""

    # tf.Module would wrap and checkpoint every attribute.
    __setattr__ = object.__setattr__

    def __init__(self, saved_as: tf.train.experimental.PythonState) -> None:
        super().__init__()
        self._saved_as = saved_as

    def _trackable_children(self, save_type: str = "checkpoint", **_: object) -> dict[str, Any]:
        if save_type == "checkpoint":
            return {"state": self._saved_as}
        return {f"variable_{i}": variable for i, variable in enumerate(self.variables)}

    def _lookup_dependency(self, name: str, *_: object) -> Any:
        return self._saved_as if name == "state" else None
