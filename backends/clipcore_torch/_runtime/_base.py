"""The part of `Clipper` that shows its state to the user."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from clipcore import Rule
from clipcore_torch._runtime._runtime import Runtime


class BaseClipper:
    """Keeps the `Runtime` out of users' sight. The folders above take a `Clipper` as this."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def rule(self) -> Rule:
        """The rule in use. Setting it changes the settings and keeps the history.

        The new rule must be one that could load this clipper's `state_dict()`. Otherwise it raises
        `StateError`, and nothing changes.
        """
        return self._runtime.rule

    @rule.setter
    def rule(self, rule: Rule) -> None:
        self._runtime.rule = rule

    @property
    def max_skipped_steps(self) -> int | None:
        """How many skipped steps in a row raise `FloatingPointError`: 100, or None for no limit."""
        return self._runtime.max_skipped_steps

    @max_skipped_steps.setter
    def max_skipped_steps(self, count: int | None) -> None:
        self._runtime.max_skipped_steps = count

    def observe_loss(self, loss: Tensor | float) -> None:
        """Call it once for each micro-batch, with the unscaled loss. It waits for no device.

        A rule that needs the loss sees the mean over the step's calls and over all ranks. Without
        any, it sees what the closure of `step` returns. Other rules ignore it.
        """
        if self._runtime.wants_loss:
            self._runtime.losses.observe(loss)

    def metrics(self) -> dict[str, Any]:
        """The last step's readings and the counts, as numbers; as tensors in compiled code."""
        if torch.compiler.is_compiling():
            return self._runtime.metric_tensors()
        return self._runtime.metrics()

    def events(self) -> list[dict[str, Any]]:
        """What the rule's `monitor` has kept, oldest first. It raises if there is no monitor."""
        return self._runtime.events()

    def state_dict(self) -> dict[str, Any]:
        """A copy of what was observed, as plain JSON data that every adapter can load."""
        return self._runtime.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from saved state, or raise `StateError` and change nothing.

        Before its first step a clipper does not know its tensors, so it is that step which
        raises if per-tensor state belongs to others.
        """
        self._runtime.load_state_dict(state_dict)

    def reset(self) -> None:
        """Forget the history and the counts."""
        self._runtime.reset()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.rule!r})"

    def _rule_alone(self) -> Rule:
        return self._runtime.rule_alone()


def runtime_of(clipper: BaseClipper) -> Runtime:
    return clipper._runtime
