"""A clipper's state, as tensors on the gradients' device.

The tensors are always written in place, because a captured CUDA graph keeps their addresses.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from clipcore import Array, Rule
from clipcore._engine._layout import UNKNOWN, Layout
from clipcore._engine._resolved_rule import HostStep, MonitoredStep, ResolvedRule
from clipcore._engine._state import State, cast_state, state_metrics
from clipcore._stateful import StatefulClipper
from clipcore_torch._compute import uses_numpy
from clipcore_torch._compute._arrays import TorchArrays, is_capturing, statistics_dtype
from clipcore_torch._compute._copying import HostTransfer
from clipcore_torch._compute._internals import foreach_copy_
from clipcore_torch._params._tensors import StepTensors
from clipcore_torch._runtime._host_queue import HostQueue, LateRecords


class DeviceState(StatefulClipper):
    """Stores, moves and reads the state. Its subclass `Runtime` adds the steps."""

    _state: State
    _host_state: State
    """The state as NumPy arrays. On the CPU they share the memory of `_state`, so that eager and
    compiled calls can mix."""

    recording = StatefulClipper._recording
    key = StatefulClipper._key

    def __init__(self, rule: Rule) -> None:
        super().__init__(rule)
        self._device = torch.device("cpu")
        self._queue = HostQueue()
        self._late_records: LateRecords | None = None
        self._is_in_a_graph = False
        """True once compiled or captured steps may run, which the host does not see."""
        self._awaits_update = False
        """True while the state is still the one that the last decision left."""
        self._share_far_over: Array | float | None = None
        """The result of `share_far_over`, cached until the next bounded update."""

    @property
    def resolved_rule(self) -> ResolvedRule:
        return self._resolved

    def prepare(
        self, layout: Layout, device: torch.device, params: list[Tensor] | None = None
    ) -> None:
        """Move the state to `device`, and fit it to `layout`.

        If the layout has no names, per-tensor histories follow the objects in `params`.
        """
        self._finish_write()
        if device != self._device:
            self._queue.read()
            state = self._state_in_numpy()
            self._device = device
            if self._state_before_first_step is None:
                self._store(state)
        is_unnamed = self._resolved.has_tensor_histories and layout.names is None
        follows_params = is_unnamed and params is not None and len(params) == len(layout.shapes)
        self._resolve(layout if self._needs.layout else UNKNOWN, params if follows_params else None)

    def prepare_for_tracing(self, layout: Layout, device: torch.device) -> None:
        self._is_in_a_graph = True
        self._move_record_to_device()
        self.prepare(layout, device)

    def load_with_rule(self, rule: Rule, saved: Mapping[str, Any]) -> None:
        with self._lock:
            self._adopt(rule, saved)

    def metric_tensors(self, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """Return the metrics without waiting for the device. Before any step there are none."""
        if self._state_before_first_step is not None and not torch.compiler.is_compiling():
            return {}
        xp = TorchArrays(self._device).xp
        return state_metrics(
            xp, self._resolved.metric_names, self._state, lambda a: a.to(dtype, copy=True)
        )

    def take_peak(self) -> tuple[float, int] | None:
        """Wait for the device, and return the largest norm since the last call, with its step."""
        self._queue.read()
        return self._reporter.take_peak(self.metrics()["steps"])

    def current_state(self) -> State:
        """Return the state in whichever form is quicker to read. The next step overwrites it."""
        return self._host_state if self._device.type == "cpu" else self._state

    def share_far_over(self) -> Any:
        """Return `StepStats.share_far_over`, the mean over all bounded tensors, on the device."""
        if self._state_before_first_step is not None:
            return 0.0
        if self._share_far_over is None:
            shares = [each for _, each in self._resolved.shares_far_over(self.current_state())]
            if len(shares) > 1:
                shares = [torch.cat([torch.as_tensor(each) for each in shares])]
            self._share_far_over = cast(Any, shares[0]).mean() if shares else 0.0
        return self._share_far_over

    def start_reading_recent_norms(self) -> Callable[[], list[tuple[str, tuple[int, ...], float]]]:
        """Return a function that gives each tensor's name, shape and recent gradient size.

        The sizes come from the monitor. Calling the function a step later causes no wait.
        """
        rule = self._resolved
        if self._late_records is not None:
            read = self._late_records.start_reading()
            return lambda: rule.activity(rule.activity_arrays(read()))
        transfer = HostTransfer([array + 0 for array in rule.activity_arrays(self.current_state())])
        return lambda: rule.activity(transfer.read())

    def _get_state(self, tensors: StepTensors) -> State:
        return self._host_state if uses_numpy(tensors.ops) else self._state

    def _write_step(
        self,
        write: Callable[[], None],
        records: LateRecords | None,
        step: MonitoredStep | HostStep | None = None,
    ) -> None:
        """Write the state and then the record, so that no record is ahead of the count of steps."""
        with self._lock:
            self._write_atomically(write)
            if records is not None and step is not None:
                records.add(step)

    def _choose_records(
        self, tensors: StepTensors, *, needs_device: bool, is_read_each_step: bool
    ) -> LateRecords | None:
        """Return the monitor's record on the host, or None if the step itself has to record.

        Args:
            needs_device: Whether this step needs the record to be in the clipper's own state.
            is_read_each_step: Whether a guard that can roll back reads each step's stats anyway.
                Such a guard is in no CUDA graph, so the host can also compute the limit.
        """
        if not self._resolved.is_monitor:
            return None
        if is_capturing(tensors.device):  # The host cannot hand back what it has recorded.
            self._late_records = None
            self._is_in_a_graph = True
        if needs_device or self._is_in_a_graph:
            self._move_record_to_device()
        elif self._late_records is None:
            has_values = tensors.device.type != "meta"
            state = self._state_in_numpy() if has_values else self._host_state
            has_late_limit = is_read_each_step and has_values and not uses_numpy(tensors.ops)
            self._late_records = LateRecords(self._resolved, state, has_late_limit=has_late_limit)
        return self._late_records

    def _move_record_to_device(self) -> None:
        if self._late_records is not None:
            self._store(self._state_in_numpy())

    # The methods below are those that `StatefulClipper` calls.

    def _native_state(self) -> State:
        return self._state

    def _to_numpy(self, array: Tensor) -> Array:
        return array.cpu().numpy()

    def _state_in_numpy(self) -> State:
        state = super()._state_in_numpy()
        return state if self._late_records is None else self._late_records.complete(state)

    def _resolve_again(self, layout: Layout, tensors: Sequence[object] | None) -> None:
        self._move_record_to_device()
        super()._resolve_again(layout, tensors)

    def _continue_from(self, state: State) -> None:
        super()._continue_from(state)
        self._queue.clear()  # The queued values belong to steps that do not count any more.

    def _store(self, state: State) -> None:
        is_double = statistics_dtype(self._device) == torch.float64
        arrays = cast_state(state, np.float64 if is_double else np.float32)
        self._awaits_update = False
        self._late_records = self._share_far_over = None
        with torch.inference_mode(False):
            tensors = arrays.map(lambda array: torch.from_numpy(array).to(self._device))
        if self._state_before_first_step is None and _can_overwrite(self._state, tensors):
            self._write_atomically(functools.partial(overwrite, self._state, tensors))
            tensors = _reuse_arrays(self._state, arrays)
            arrays = _reuse_arrays(self._host_state, arrays)
        self._host_state, self._state = arrays, tensors


def overwrite(state: State, new: State) -> None:
    """Copy the values of `new` into the arrays of `state`. Tensors of one dtype share a kernel."""
    by_dtype: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for old, array in zip(state.arrays(), new.arrays(), strict=True):
        if old is array:
            continue
        if not isinstance(old, Tensor):
            old[...] = array
        elif torch.compiler.is_compiling():
            old.copy_(array)
        else:
            by_dtype.setdefault(old.dtype, []).append((old, array))
    for pairs in by_dtype.values():
        foreach_copy_([old for old, _ in pairs], [array for _, array in pairs])


def _can_overwrite(state: State, new: State) -> bool:
    before, after = ([(a.shape, a.device) for a in each.arrays()] for each in (state, new))
    return before == after


def _reuse_arrays(old: State, new: State) -> State:
    """Return a state with the arrays of `old` and all else, such as names, from `new`."""
    arrays = iter(old.arrays())
    return new.map(lambda _: next(arrays))
