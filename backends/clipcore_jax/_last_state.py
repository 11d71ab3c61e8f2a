"""The clipper's state as of the last `check`. The tree's own arrays may be donated by then."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from clipcore import Array, Rule
from clipcore._engine._layout import Layout
from clipcore._engine._policy import Policy
from clipcore._engine._recording import Recording
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import State
from clipcore._guard._jax_arrays import JaxArrays
from clipcore._guard._log import GuardLog
from clipcore._guard._step_stats import StepStats
from clipcore._rules._schedules import at_step
from clipcore._stateful import StatefulClipper
from clipcore._types import Tensor


@dataclass(frozen=True)
class _Copy:
    reads: tuple[int, ...]

    def __call__(
        self, xp: Any, values: Mapping[int, Tensor], given: Any
    ) -> tuple[dict[int, Tensor], Any]:
        return {}, {position: xp.copy(values[position]) for position in self.reads}


class LastState(StatefulClipper):
    """It gives the metrics and the events, and the warnings that no compiled step can give."""

    def __init__(self, rule: Rule, arrays: JaxArrays) -> None:
        # The host never runs the rule, so any value of a scheduled limit will do.
        xp: Any = np
        super().__init__(at_step(rule, xp, lambda: xp.int32(0)))
        self._arrays = arrays
        self._copies: Mapping[int, Tensor] = {}

    def bind(self, layout: Layout) -> tuple[ResolvedRule, Policy]:
        self._resolve(layout)
        return self._bound, self._policy

    def follow(self, positions: State) -> None:
        self._positions = positions
        self._copy = _Copy(tuple(positions.arrays()))
        self.refresh()

    def refresh(self) -> None:
        self._copies = self._arrays.run(self._copy, None)

    def follow_guard(self, log: GuardLog) -> Callable[[], None]:
        return self._reporter.diagnosis.follow(log)

    def recording(self) -> Recording:
        return self._recording()

    def report(self, stats: StepStats) -> None:
        policy = self._policy
        has_bad_update = stats.has_bad_update and not stats.has_bad_gradients
        bad = 0 if has_bad_update else stats.nonfinite_steps
        self._reporter.report_update(policy, has_bad_update)
        self._reporter.report_counts(
            policy, steps=stats.steps, bad=bad, skipped=stats.skipped_steps
        )

    def _native_state(self) -> State:
        return self._positions.map(self._copies.__getitem__)

    def _store(self, state: State) -> None:
        self._positions = state.map(lambda array: id(array))
        self._copies = {id(array): array for array in state.arrays()}

    def _to_numpy(self, array: Any) -> Array:
        converted: Array = self._arrays.to_host(array) if hasattr(array, "sharding") else array
        return converted
