"""Bringing values from a device to the host later, so that a step does not wait for them.

`HostQueue` carries every value that ends in a callback: the norms behind the warnings, the results
of periodic checks, and the guard's measurements. `LateRecords` writes a monitor's record.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from clipcore._engine._diagnostics import STEPS_PER_CHECK
from clipcore._engine._resolved_rule import HostStep, MonitoredStep, ResolvedRule
from clipcore._engine._scalar_step import HostLimit
from clipcore._engine._state import State, with_record_of
from clipcore._ops import Ops
from clipcore_torch._compute import uses_numpy
from clipcore_torch._compute._arrays import is_capturing
from clipcore_torch._compute._copying import HostTransfer, concatenate_tensors

_Entry: TypeAlias = tuple[Callable[..., object], Sequence[Any]]
"""A callback, and the values that it is waiting for."""

_Block: TypeAlias = tuple[list[MonitoredStep | HostStep], HostTransfer]
"""Consecutive steps of a monitor, and the copy of those among them that are on a device."""


class HostQueue:
    """Calls functions with values from a device, once the values have reached the host.

    An entry is added, then sent, then delivered. All entries that are sent together form one batch
    and share one copy. A batch that is delivered a step after it was sent causes no wait. A
    callback gets a flat NumPy array for each value, and nothing may write to the values meanwhile.

    Attributes:
        sent: The batches that are on their way, oldest first.
        unsent_steps: How many steps the unsent entries cover. The owner counts them.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.sent: list[tuple[list[_Entry], HostTransfer]] = []
        self._unsent: list[_Entry] = []
        self.unsent_steps = 0

    def add(self, callback: Callable[..., object], *values: Any) -> None:
        self._unsent.append((callback, values))

    def send(self) -> None:
        """Start copying the values of all unsent entries."""
        entries, self._unsent, self.unsent_steps = self._unsent, [], 0
        self.sent.append((entries, HostTransfer([v for _, values in entries for v in values])))

    def deliver(self, keep: int = 0) -> None:
        """Run the callbacks of all sent batches but the last `keep`."""
        while len(self.sent) > keep:
            entries, transfer = self.sent.pop(0)
            _run_callbacks(entries, transfer.read())

    def read(self) -> None:
        """Wait for the device, and run all callbacks. The unsent values must be tensors."""
        self.deliver()
        entries = self._unsent
        self.clear()
        if entries:
            vector, slices = concatenate_tensors([v for _, values in entries for v in values])
            on_host = np.array(vector.tolist())
            _run_callbacks(entries, [on_host[each] for each in slices])

    def report(
        self, ops: Ops, callback: Callable[..., object], *arrays: Any, at_once: bool = False
    ) -> bool:
        """Pass statistics to `callback` now if that needs no wait, and otherwise queue them.

        Returns:
            Whether they were queued. With `at_once` they never are, and the host waits.
        """
        if uses_numpy(ops):
            callback(*arrays)
            return False
        # A meta tensor has no values, and neither has one in a CUDA graph that is being captured.
        if not at_once and (arrays[0].is_meta or is_capturing(arrays[0].device)):
            return False
        self.add(callback, *arrays)
        if at_once or arrays[0].is_cpu:
            self.read()
            return False
        return True


def _run_callbacks(entries: Sequence[_Entry], arrays: Sequence[Any]) -> None:
    remaining = iter(arrays)
    for callback, values in entries:
        callback(*itertools.islice(remaining, len(values)))


class LateRecords:
    """Writes a monitor's record on the host, in blocks of steps.

    Writing it at each step would take 170 launches on an accelerator, and on a CPU as long as the
    clipping. No decision depends on the record, so it can be written a hundred steps later. The
    blocks do not go through a `HostQueue`, which drops a batch whose callback is interrupted: the
    record is saved state, and has to hold every step exactly once.

    Args:
        state: The monitor's state, in NumPy. From here on the record in the clipper's own state is
            stale.
        has_late_limit: Whether the host also computes the limit, and so reads each step's norm
            during the next step. The history in the clipper's own state is then stale too.
    """

    def __init__(self, rule: ResolvedRule, state: State, *, has_late_limit: bool) -> None:
        self.limit = HostLimit.for_rule(rule, state) if has_late_limit else None
        self._rule = rule
        self._state = state
        self._unsent: list[MonitoredStep | HostStep] = []
        self._sent: list[_Block] = []

    def add(self, step: MonitoredStep | HostStep) -> None:
        if self.limit is not None:
            transfer = HostTransfer([step.norm])
            self.limit.expect(lambda: transfer.read()[0].item())
        self._unsent.append(step)
        if len(self._unsent) == STEPS_PER_CHECK:
            self._send()
            self._record(self._sent[:-1])

    def complete(self, state: State) -> State:
        """Return the clipper's NumPy `state` with the current record. This waits for the device."""
        if self.limit is not None:
            self.limit.write_to(self._rule, state)
        return with_record_of(self.start_reading()(), state)

    def start_reading(self) -> Callable[[], State]:
        """Return a function that gives the record so far, and needs no wait a step later."""
        self._send()
        blocks = self._sent[:]

        def read() -> State:
            self._record([block for block in blocks if any(block is b for b in self._sent)])
            return self._state

        return read

    def _send(self) -> None:
        steps = self._unsent
        arrays: list[Any] = []
        for norms, norm, limit, changed, skip, state in (
            s for s in steps if type(s) is MonitoredStep
        ):
            arrays += [norms, norm, np.inf if limit is None else limit, changed, skip, state.counts]
        if not steps or (arrays and isinstance(arrays[0], Tensor) and arrays[0].is_meta):
            self._unsent = []
        else:
            self._sent, self._unsent = [*self._sent, (steps, HostTransfer(arrays))], []

    def _record(self, blocks: list[_Block]) -> None:
        for steps, transfer in blocks:
            arrays = iter(transfer.read())
            rows = [step if isinstance(step, HostStep) else _next_row(arrays) for step in steps]
            # One statement makes both changes, so that an interrupt cannot separate them.
            self._state, self._sent = (
                self._rule.record_host_steps(self._state, rows),
                self._sent[1:],
            )


def _next_row(arrays: Any) -> HostStep:
    norms, norm, limit, changed, skip, counts = itertools.islice(arrays, len(HostStep._fields))
    return HostStep(
        norms, norm.item(), limit.item(), bool(changed[0]), bool(skip[0]), counts.tolist()
    )
