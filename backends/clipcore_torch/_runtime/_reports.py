"""Bringing each step's norm and skip flag to the host, without waiting at every step."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from clipcore import Array
from clipcore._engine._notices import STEPS_PER_CHECK
from clipcore._engine._policy import Policy
from clipcore._engine._step import Outcome
from clipcore._report._reporter import Reporter
from clipcore_torch._compute._kernels import is_capturing
from clipcore_torch._compute._ops import uses_numpy
from clipcore_torch._compute._transfer import OnTheirWay, in_one_vector
from clipcore_torch._params._tensors import StepTensors

_Report = Callable[..., None]
_Unread = tuple[_Report, Sequence[Tensor]]


class Reports:
    """Steps on an accelerator are read many at a time, unless the host has to know at once."""

    def __init__(self) -> None:
        self.is_patient = False
        """Whether to take them a step later than they are due, when that needs no wait."""
        self.forget()

    def forget(self) -> None:
        self._unread: list[_Unread] = []
        self._unread_steps = 0
        self._sent: tuple[list[_Unread], OnTheirWay] | None = None

    def add(
        self,
        reporter: Reporter,
        tensors: StepTensors,
        policy: Policy,
        outcome: Outcome,
        *,
        at_once: bool,
    ) -> bool:
        """Returns whether the step is known to be skipped."""
        reporter.sees_every_step = True
        reporter.notices.is_16_bit = bool(tensors.weights) and tensors.weights[0].dtype.itemsize < 4
        # With shards or stages, another rank may have the gradients.
        is_missing = not tensors.ops.ranks.has_shards and all(
            grad is None for grad in tensors.grads
        )

        def report(norm: float, skip: float) -> None:
            reporter.report(policy, norm, skipped=bool(skip), is_missing=is_missing)

        self._report_those_sent()
        self._unread_steps += 1
        is_due = self._unread_steps >= STEPS_PER_CHECK
        read = self._add(
            tensors, report, (outcome.norm, outcome.skip), at_once=at_once, is_due=is_due
        )
        return bool(read and read[-1])

    def add_update(
        self, reporter: Reporter, tensors: StepTensors, policy: Policy, bad: Array
    ) -> None:
        report = functools.partial(reporter.report_update, policy)
        self._add(tensors, report, (bad,), at_once=policy.raises, is_due=False)

    def add_values(self, tensors: StepTensors, report: _Report, values: Array) -> None:
        """Call `report` with a vector's values, when the host next reads. Nothing may write it."""
        self._add(tensors, report, (values,), at_once=False, is_due=False)

    def _add(
        self,
        tensors: StepTensors,
        report: _Report,
        arrays: Sequence[Any],
        *,
        at_once: bool,
        is_due: bool,
    ) -> list[float]:
        """Call `report` with the arrays' values, now or later. Returns those that were read."""
        if uses_numpy(tensors.ops):
            values = [value for array in arrays for value in array.tolist()]
            report(*values)
            return values
        if not at_once and _has_no_value(arrays[0]):
            return []
        self._unread.append((report, arrays))
        if at_once or arrays[0].is_cpu or (is_due and not self.is_patient):
            return self.read()
        if is_due:
            unread = self._unread
            self.forget()
            self._sent = unread, OnTheirWay([array for _, own in unread for array in own])
        return []

    def read(self) -> list[float]:
        """Report all that is unread."""
        self._report_those_sent()
        unread = self._unread
        self.forget()
        if not unread:
            return []
        vector, places = in_one_vector([array for _, own in unread for array in own])
        values = vector.tolist()
        return _reported(unread, [value for place in places for value in values[place]])

    def _report_those_sent(self) -> None:
        if self._sent is not None:
            unread, arrays = self._sent
            self._sent = None
            _reported(unread, [value for array in arrays.read() for value in array.tolist()])


def _reported(unread: Sequence[_Unread], values: list[float]) -> list[float]:
    remaining = iter(values)
    for report, own in unread:
        report(*itertools.islice(remaining, sum(map(len, own))))
    return values


def _has_no_value(tensor: Tensor) -> bool:
    """It may be part of a CUDA graph that is being captured."""
    return tensor.is_meta or is_capturing(tensor.device)
