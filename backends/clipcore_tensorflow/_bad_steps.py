"""Telling the user of a bad step, as far as the way the code runs allows."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from clipcore._step import NONFINITE_MESSAGE
from clipcore._types import Array, Policy


def check_policy(policy: Policy) -> None:
    if policy == "raise" and tf.__internal__.get_enclosing_xla_context() is not None:
        raise ValueError(
            "nonfinite='raise' cannot be honoured with jit_compile=True, where assertions are "
            "dropped: choose another policy, and raise when metrics()['nonfinite_steps'] is above 0"
        )


def announce(report: Callable[..., None], policy: Policy, bad: Array, skip: Array) -> list[Any]:
    """Call `report` if the host sees the decision. Returns the assertions that a graph must run."""
    if not tf.executing_eagerly():
        return [tf.debugging.Assert(~bad[0], [NONFINITE_MESSAGE])] if policy == "raise" else []
    # Only the CPU can be read without a wait.
    if policy == "raise" or "CPU" in bad.device:
        report(policy, bad=bool(bad[0]), skipped=bool(skip[0]))
    return []
