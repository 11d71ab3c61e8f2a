"""A monitor's record, written on the host in blocks of steps.

Step by step it would take 170 launches on an accelerator, and on a CPU as long as the clipping.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from clipcore._engine._float_step import LateLimit
from clipcore._engine._notices import STEPS_PER_CHECK
from clipcore._engine._resolved_rule import Recorded, ResolvedRule, Row
from clipcore._engine._state import State, with_record_of
from clipcore_torch._compute._transfer import OnTheirWay

_FIELDS = len(Row._fields)


class LateRecords:
    """No decision depends on the record, so it can be written a hundred steps later.

    Args:
        state: The monitor's, in NumPy. The clipper's own has a stale record from here on.
        has_late_limit: Whether the host also learns the limit, and so waits for each step's norm
            during the next step. The history in the clipper's own state is then stale too.
    """

    def __init__(self, rule: ResolvedRule, state: State, *, has_late_limit: bool) -> None:
        self.limit = LateLimit.of(rule, state) if has_late_limit else None
        self._rule = rule
        self._state = state
        self._unsent: list[Recorded | Row] = []
        self._sent: list[Callable[[], list[Row]]] = []

    def add(self, step: Recorded | Row) -> None:
        if self.limit is not None:
            arriving = OnTheirWay([step.norm])
            self.limit.expect(lambda: arriving.read()[0].item())
        self._unsent.append(step)
        if len(self._unsent) == STEPS_PER_CHECK:
            self._send()
            self._record(self._sent[:-1])

    def completed(self, state: State) -> State:
        """The clipper's `state`, which is in NumPy, with the record. It waits for the device."""
        if self.limit is not None:
            self.limit.write_to(self._rule, state)
        return with_record_of(self.start_reading()(), state)

    def start_reading(self) -> Callable[[], State]:
        """Send what is left. The result gives the record, and needs no wait a step later."""
        self._send()
        sent = self._sent[:]

        def read() -> State:
            self._record([block for block in sent if block in self._sent])
            return self._state

        return read

    def _send(self) -> None:
        steps = self._unsent
        arrays: list[Any] = []
        for norms, norm, limit, changed, skip, state in (s for s in steps if type(s) is Recorded):
            arrays += [norms, norm, np.inf if limit is None else limit, changed, skip, state.counts]
        if not steps or (arrays and isinstance(arrays[0], Tensor) and arrays[0].is_meta):
            self._unsent = []
            return
        arriving = OnTheirWay(arrays)
        rows = [step if isinstance(step, Row) else None for step in steps]

        def read() -> list[Row]:
            arrived = arriving.read()
            others = (_row(*arrived[i : i + _FIELDS]) for i in range(0, len(arrived), _FIELDS))
            return [row or next(others) for row in rows]

        self._sent, self._unsent = [*self._sent, read], []

    def _record(self, blocks: list[Callable[[], list[Row]]]) -> None:
        for read in blocks:
            self._state, self._sent = self._rule.record_rows(self._state, read()), self._sent[1:]


def _row(norms: Any, norm: Any, limit: Any, changed: Any, skip: Any, counts: Any) -> Row:
    return Row(norms, norm.item(), limit.item(), bool(changed[0]), bool(skip[0]), counts.tolist())
