"""A monitor's record, kept on the host. On an accelerator it would take 170 launches a step."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from clipcore._adapter import NUMPY_OPS, STEPS_PER_CHECK, BoundRule, Recorded, State, with_record_of
from clipcore_torch._compute._transfer import OnTheirWay

_FIELDS = 6


class LateRecords:
    """No decision depends on the record, so it can be written a hundred steps later.

    `state` is the monitor's, in NumPy. The one on the device has a stale record from here on.
    """

    def __init__(self, rule: BoundRule, state: State) -> None:
        self._rule = rule
        self._state = state
        self._unsent: list[Recorded] = []
        self._sent: list[OnTheirWay] = []

    def add(self, step: Recorded) -> None:
        self._unsent.append(step)
        if len(self._unsent) == STEPS_PER_CHECK:
            self._send()
            self._record(self._sent[:-1])

    def completed(self, state: State) -> State:
        """The device's `state`, which is in NumPy, with the record. It waits for the device."""
        self._send()
        self._record(self._sent[:])
        return with_record_of(self._state, state)

    def start_reading(self) -> Callable[[], State]:
        """Send what is left. The result gives the record, and needs no wait a step later."""
        self._send()
        sent = self._sent[:]

        def read() -> State:
            self._record([batch for batch in sent if batch in self._sent])
            return self._state

        return read

    def _send(self) -> None:
        arrays: list[Any] = []
        for norms, norm, limit, changed, skip, state in self._unsent:
            arrays += [norms, norm, np.inf if limit is None else limit, changed, skip, state.counts]
        if arrays and not (isinstance(arrays[0], Tensor) and arrays[0].is_meta):
            self._sent.append(OnTheirWay(arrays))
        self._unsent = []

    def _record(self, batches: list[OnTheirWay]) -> None:
        for batch in batches:
            arrays: list[Any] = batch.read()
            state = self._state
            for start in range(0, len(arrays), _FIELDS):
                norms, norm, limit, changed, skip, counts = arrays[start : start + _FIELDS]
                inner = State(counts.astype(np.int32), state.readings, {})
                step = Recorded(norms, norm, limit, changed > 0, skip > 0, inner)
                with np.errstate(all="ignore"):
                    state, _ = self._rule.record(NUMPY_OPS, state, step)
            self._state, self._sent = state, self._sent[1:]
