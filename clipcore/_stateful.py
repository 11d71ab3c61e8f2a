"""What the adapters that hold their own state share: metrics, saving, and reports of bad steps."""

import abc
from collections.abc import Mapping
from typing import Any

import numpy as np

from clipcore import _saved
from clipcore._errors import warn
from clipcore._layout import Layout
from clipcore._rule import Plan, Rule
from clipcore._saved import Snapshot
from clipcore._state import State, cast_state, metrics
from clipcore._step import NONFINITE_MESSAGE
from clipcore._types import Array, Policy

MAX_SKIPPED_IN_A_ROW = 100

_FATES = {
    "keep": "the gradients were left as they came",
    "zero": "all gradients were zeroed",
    "skip": "the step was skipped",
}


def checked_rule(rule: object) -> Rule:
    if not isinstance(rule, Rule):
        raise TypeError(
            f"expected a rule such as clipcore.autoclip(10), got {rule!r}; a number or a criterion "
            "becomes one through clipcore.clip_norm"
        )
    return rule


class StatefulClipper(abc.ABC):
    """State waits in NumPy until the first step shows the tensors, and then lives natively."""

    def __init__(self, rule: Rule) -> None:
        self._rule = checked_rule(rule)
        self._waiting: Snapshot | None = _saved.fresh(rule)
        self._layout = Layout(())
        self._plan = Plan()
        self._has_warned = False
        self._skipped_in_a_row = 0

    @abc.abstractmethod
    def _native_state(self) -> State: ...

    @abc.abstractmethod
    def _store(self, state: State) -> None:
        """Make `state`, which is in NumPy, the native state."""

    def _to_numpy(self, array: Array) -> Array:
        return array

    def metrics(self) -> dict[str, Any]:
        """The last step's `norm`, `clipped_norm` and `limit`, and the counts of steps so far."""
        state = self._native_state() if self._waiting is None else self._waiting.state
        counts, readings = state.counts, state.readings
        if self._waiting is None:
            counts, readings = self._to_numpy(counts), self._to_numpy(readings)
        return {name: value.item() for name, value in metrics(np, counts, readings).items()}

    def state_dict(self) -> dict[str, Any]:
        """A copy of what was observed, as plain JSON data that every adapter can load."""
        return _saved.dump(self._rule, self._snapshot())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from saved state, or raise `StateError` and change nothing.

        Before its first step a clipper does not know its tensors, so it is that step which
        raises if per-tensor state belongs to others.
        """
        self._adopt(_saved.parse(self._rule, state_dict))

    def reset(self) -> None:
        """Forget the history and the counts."""
        self._adopt(_saved.fresh(self._rule))
        self._has_warned = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._rule!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the saved format, so that pickles outlive changes to the attributes.
        return type(self), (self._rule,), self.state_dict()

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self.load_state_dict(saved)

    def _snapshot(self) -> Snapshot:
        if self._waiting is not None:
            return self._waiting
        return Snapshot(cast_state(self._native_state().map(self._to_numpy)), self._layout)

    def _adopt(self, snapshot: Snapshot) -> None:
        if self._waiting is None:
            self._store(_saved.aligned(self._rule, snapshot, self._layout))
        else:
            self._waiting = snapshot
        self._skipped_in_a_row = 0

    def _bind(self, layout: Layout) -> None:
        """Get ready for these tensors. Nothing changes if they do not fit."""
        if self._waiting is None and layout == self._layout:
            return
        plan = self._rule._plan(layout)
        if self._waiting is not None or self._rule._per_tensor:
            self._store(_saved.aligned(self._rule, self._snapshot(), layout))
        self._waiting, self._layout, self._plan = None, layout, plan

    def _report(self, policy: Policy, *, bad: bool, skipped: bool = False) -> None:
        """Tell the user of a decision that the host has seen."""
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0
        if bad and policy == "raise":
            raise FloatingPointError(f"{NONFINITE_MESSAGE}, and the rule has nonfinite='raise'")
        if self._skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            cause = NONFINITE_MESSAGE if bad else "the norm is a spike"
            raise FloatingPointError(
                f"{self._skipped_in_a_row} steps in a row were skipped, the last because {cause}: "
                "training has stopped making progress"
            )
        if bad and not self._has_warned:
            self._has_warned = True
            warn(
                f"{NONFINITE_MESSAGE}: {_FATES[policy]}. Further such steps are only counted, in "
                "metrics()['nonfinite_steps']"
            )
