"""One clipper at work: its state on the gradients' device, and its part in each step."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor, nn

from clipcore import Array, Rule
from clipcore._engine._float_step import FloatStep
from clipcore._engine._layout import UNKNOWN, Layout
from clipcore._engine._metrics import metrics
from clipcore._engine._policy import NONFINITE_MESSAGE, Policy
from clipcore._engine._resolved_rule import Recorded, ResolvedRule, Row
from clipcore._engine._stacks import NO_STACKED_PART, checked_stacked
from clipcore._engine._state import State, cast_state
from clipcore._engine._step import Outcome, clip_step
from clipcore._engine._update import Update
from clipcore._guard._log import GuardLog
from clipcore._guard._unchecked import Checklist
from clipcore._rules._rule import policy_of
from clipcore._stateful import StatefulClipper
from clipcore_torch._compute._fused._step import FusedStep
from clipcore_torch._compute._internals import assert_on_device
from clipcore_torch._compute._kernels import (
    AcceleratorArrays,
    TorchArrays,
    is_capturing,
    statistics_dtype,
)
from clipcore_torch._compute._ops import uses_numpy, without_numpy_warnings
from clipcore_torch._compute._transfer import OnTheirWay
from clipcore_torch._params._misuse import (
    refuse_plain_shards,
    refuse_unreadable_weights,
    warn_of_shared_storage,
)
from clipcore_torch._params._parameters import NamedParameters, gradients_of
from clipcore_torch._params._sharding import any_sharded, checked_groups, set_up_stages
from clipcore_torch._params._stacks import Slicer
from clipcore_torch._params._tensors import (
    StepTensors,
    distributed_tensors,
    local_tensors,
    returned_norm,
)
from clipcore_torch._runtime._checkups import Checkups
from clipcore_torch._runtime._late_records import LateRecords
from clipcore_torch._runtime._losses import Losses
from clipcore_torch._runtime._reports import Reports
from clipcore_torch._runtime._state import can_overwrite, overwrite, with_arrays_of

OnEvent: TypeAlias = Callable[[dict[str, Any]], object]

RUNTIMES: "weakref.WeakValueDictionary[int, Runtime]" = weakref.WeakValueDictionary()
"""Each by its id, for the two callers that cannot be handed one: DDP's `join` on a rank that has
had no input, and `torch.compile` in PyTorch 2.8, which passes only constants while it traces."""


class Runtime(StatefulClipper):
    """What a `Clipper` does, for the rest of the adapter to call. The arguments are the same."""

    _state: State
    _host_state: State

    recording = StatefulClipper._recording
    key = StatefulClipper._key

    def __init__(
        self,
        rule: Rule,
        process_group: Any,
        sharded: Mapping[str, Any] | None,
        fused: bool,
        stacked: str | Sequence[str],
    ) -> None:
        super().__init__(rule)
        if not isinstance(fused, bool):
            raise TypeError(f"fused must be True or False, got {fused!r}")
        self.process_group = process_group
        self.sharded = checked_groups(sharded)
        self.slicer = Slicer(checked_stacked(stacked))
        self.fused = FusedStep() if fused else None
        self.losses = Losses()
        self.checklist: Checklist | None = None
        """A guard's, for this step. Without one, every update is bounded."""
        self.uses: Array | None = None
        """What the bound found of the tensors on the checklist."""
        self.is_supervised = False
        """Whether a guard reads the losses too."""
        self.first_param_id = 0
        """Of the last step, or 0 before the first. It shows to which model the clipper belongs."""
        self._was_bounded: Array | float = 0.0
        self._share_far_over: Array | float | None = None
        """It is kept until the bound next looks at an update."""
        self._late_records: LateRecords | None = None
        self._float_step: tuple[ResolvedRule, State, FloatStep | None] | None = None
        self._is_in_a_graph = False
        """Whether steps may run that the host does not see, compiled or captured."""
        self._device = torch.device("cpu")
        self._names_on_all_stages: tuple[str, ...] | None = None
        self._reports = Reports()
        self._checkups = Checkups(self._reporter.diagnosis, self._reports)
        self._awaits_update = False
        """Whether the state is still the one that the last decision left."""
        self._rule_with_checked_weights: ResolvedRule | None = None
        RUNTIMES[id(self)] = self

    def __repr__(self) -> str:
        return f"Clipper({self._rule!r})"

    @property
    def bound_rule(self) -> ResolvedRule:
        return self._bound

    @property
    def policy(self) -> Policy:
        """For a clipper that is attached, and so can skip a step."""
        return self._policy

    @property
    def wants_loss(self) -> bool:
        return self.is_supervised or bool(self._needs.loss)

    def load_with_rule(self, rule: Rule, saved: Mapping[str, Any]) -> None:
        with self._lock:
            self._adopt(rule, saved)

    def reset(self) -> None:
        super().reset()
        self._checkups = Checkups(self._reporter.diagnosis, self._reports)

    def check_on_event(self, on_event: object) -> None:
        if on_event is not None:
            self._recording()  # It raises if there is no monitor.
            if not callable(on_event):
                raise TypeError(f"on_event must be a function of one event, got {on_event!r}")

    def has_groups(self) -> bool:
        """Whether the user has said how the model is spread over the ranks."""
        return self.process_group is not None or bool(self.sharded)

    def needs_names(self) -> bool:
        return bool(self._needs.layout or self.sharded or self.slicer.patterns)

    def rule_alone(self) -> Rule:
        if self.slicer.patterns:
            raise ValueError(NO_STACKED_PART)
        if self.has_groups():
            raise ValueError("a part has no process_group: give it to Clipper(whole_rule, ...)")
        return self._rule_alone()

    def metric_tensors(self, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """The metrics without a wait for the device. There are none before the first step."""
        if self._state_before_first_step is not None and not torch.compiler.is_compiling():
            return {}
        xp = TorchArrays(self._device).xp
        return metrics(xp, self._bound.metric_names, self._state, lambda a: a.to(dtype, copy=True))

    def stats_of_last_step(self) -> dict[str, Any]:
        """What a guard needs to know of the last step. The values stay on the device."""
        readings: Any = self._own_state().readings
        if isinstance(readings, np.ndarray):
            readings = readings.tolist()
        # NaN and inf have negative codes.
        is_bad = [each < 0 for each in readings] if isinstance(readings, list) else readings < 0
        at = self._bound.metric_names.readings.index
        stats = {
            "has_bad_gradients": is_bad[at("norm")],
            "norm": readings[at("norm")],
            "clipped_norm": readings[at("clipped_norm")],
            "was_bounded": self._was_bounded,
        }
        self._was_bounded = 0.0
        if self._needs.update:
            stats["update_ratio"] = readings[at("update_ratio")]
            stats["has_bad_update"] = is_bad[at("update_ratio")]
        return stats

    def share_far_over(self) -> Any:
        """The mean over all bounded tensors. It stays on the device."""
        if self._state_before_first_step is not None:
            return 0.0
        if self._share_far_over is None:
            found = [shares for _, shares in self._bound.shares_far_over(self._own_state())]
            if len(found) > 1:
                found = [torch.cat([torch.as_tensor(shares) for shares in found])]
            self._share_far_over = cast(Any, found[0]).mean() if found else 0.0
        return self._share_far_over

    def start_reading_activity(self) -> Callable[[], list[tuple[str, tuple[int, ...], float]]]:
        """The result gives the monitor's activity, and needs no wait a step later."""
        rule = self._bound
        if self._late_records is not None:
            read = self._late_records.start_reading()
            return lambda: rule.activity(rule.activity_arrays(read()))
        arriving = OnTheirWay([array + 0 for array in rule.activity_arrays(self._own_state())])
        return lambda: rule.activity(arriving.read())

    def follow_guard(self, log: GuardLog) -> Callable[[], None]:
        return self._reporter.diagnosis.follow(log)

    def take_peak(self) -> tuple[float, int] | None:
        """The largest norm since the last call, and its step. It waits for the device."""
        self._reports.read()
        return self._reporter.take_peak(self.metrics()["steps"])

    # A step

    def clip(self, found: NamedParameters) -> Tensor:
        """A whole step without an optimizer. Returns the norm before clipping."""
        policy = policy_of(self._rule, self._needs, "call clip.attach(optimizer) once instead")
        if not found.params and self.process_group is None:
            gradients_of([])  # It warns.
            return torch.zeros(())
        if self.has_groups() or self.slicer.patterns or any_sharded(found.params):
            tensors, outcome = self._clip_without_compiling(found, policy)
        else:
            tensors = self.find_tensors(found)
            norm, norms = self._step_on_floats(tensors, policy)
            if norm is not None:
                self.check_up(tensors, found.modules)
                return returned_norm(tensors, np.array([norm]))
            outcome = self._step(tensors, policy, None, norms)
        if not torch.compiler.is_compiling():
            self._reports.add(self._reporter, tensors, policy, outcome, at_once=policy.raises)
            self.check_up(tensors, found.modules)
        elif policy.raises:
            assert_on_device(torch.as_tensor(~outcome.bad[0]), NONFINITE_MESSAGE)
        return returned_norm(tensors, outcome.norm)

    def decide(
        self, tensors: StepTensors, loss: object, on_event: OnEvent | None, *, kernel_can_skip: bool
    ) -> bool | Tensor:
        """Clip before an optimizer's step, tell the user, and return whether to skip the step.

        Args:
            tensors: From `find_tensors`, or others for which `prepare` has been called.
            loss: What the step's closure returned, if it has one.
            kernel_can_skip: Whether the answer may be a flag on the device, which saves a wait.
        """
        policy = self._policy
        by_kernel = policy.may_skip and kernel_can_skip
        must_wait = policy.raises or (policy.may_skip and not by_kernel)
        if (must_wait or on_event is not None) and is_capturing(tensors.device):
            raise RuntimeError(
                "a CUDA graph cannot hold this step, because the host has to read whether to skip "
                "it: use a fused optimizer or a rule with nonfinite='zero', and no on_event"
            )
        norm, norms = self._step_on_floats(tensors, policy) if on_event is None else (None, None)
        if norm is not None:
            self._awaits_update = True
            return False
        outcome = self._step(tensors, policy, loss, norms, needs_event=on_event is not None)
        self._awaits_update = True
        # First, since the report may raise.
        if on_event is not None and outcome.is_event is not None and outcome.is_event[0]:
            recording = self._recording()
            on_event(*recording.events(after_step=recording.last_step - 1))
        self._reports.is_patient = self.is_supervised
        is_skipped = self._reports.add(self._reporter, tensors, policy, outcome, at_once=must_wait)
        return torch.as_tensor(outcome.skip)[0] if by_kernel else is_skipped

    def check_up(
        self, tensors: StepTensors, modules: Sequence[nn.Module], optimizers: Sequence[Any] = ()
    ) -> None:
        """Look for signs that the run has stopped learning. Call it once a step, after clipping."""
        state = self._state_for(tensors)
        self._checkups.after_clipping(tensors, self._bound, state, modules, optimizers)

    def count_step_dropped_by_scaler(self) -> None:
        self._reporter.diagnosis.count_steps(1, {"loss scale": 1})

    def start_update(self, tensors: StepTensors, weights: list[Tensor | None]) -> Update:
        """Set each weight's bound, after `decide` and before the optimizer steps."""
        if self._rule_with_checked_weights is not self._bound:
            self._rule_with_checked_weights = self._bound
            warn_of_shared_storage(tensors.layout, weights, self._bound.bounded)
        try:
            with torch.no_grad(), without_numpy_warnings(tensors.ops):
                state = self._state_for(tensors)
                return Update(tensors.ops, self._bound, state, weights)
        except NotImplementedError as error:
            refuse_unreadable_weights(tensors.layout, weights, error)
            raise

    def finish_update(self, tensors: StepTensors, update: Update, estimates: Array | None) -> None:
        """Count what the bound did, after the optimizer has stepped. See `Update.uses`."""
        if not self._awaits_update:  # A list's round was still open at a reset or a load.
            return
        with torch.no_grad(), without_numpy_warnings(tensors.ops):
            outcome = update.finish()
            self._was_bounded, self._share_far_over = outcome.bounded[0], None
            if self.checklist is not None:
                self.uses = update.uses(estimates)
            self._write_whole(functools.partial(overwrite, self._state_for(tensors), outcome.state))
        self._reports.add_update(self._reporter, tensors, self._policy, outcome.bad)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _clip_without_compiling(
        self, found: NamedParameters, policy: Policy
    ) -> tuple[StepTensors, Outcome]:
        tensors = self.find_tensors(found)
        return tensors, self._step(tensors, policy, None)

    def _step_on_floats(
        self, tensors: StepTensors, policy: Policy
    ) -> tuple[float | None, Array | None]:
        """Take the whole step in Python's own numbers, if the rule and the gradients allow that.

        Returns:
            The gradient's norm if it did, and each tensor's norm if it got as far as those.
        """
        if not uses_numpy(tensors.ops) or tensors.sharding or self.fused or self._is_in_a_graph:
            return None, None
        known, rule, state = self._float_step, self._bound, self._host_state
        if known is None or known[0] is not rule or known[1] is not state:
            known = rule, state, FloatStep(rule, state) if FloatStep.fits(rule) else None
            self._float_step = known
        if (step := known[2]) is None:
            return None, None
        late = self._late_records_for(tensors, needs_event=False)
        kernels, checklist = tensors.ops.kernels, self.checklist
        is_unchecked = checklist is not None and not any(checklist.checked)
        with torch.no_grad(), np.errstate(all="ignore"):
            norms: Any = kernels.norms(tensors.grads, 2.0)
            if (outcome := step.decide(norms, are_all_unchecked=is_unchecked)) is None:
                return None, norms
            if outcome.factor != 1:
                kernels.scale(tensors.grads, np.array([outcome.factor]))
        self._write_step(outcome.write, late, outcome.row)
        self._reporter.notices.is_16_bit = tensors.weights[0].dtype.itemsize < 4
        self._reporter.report(policy, outcome.row.norm)
        return outcome.row.norm, norms

    def _step(
        self,
        tensors: StepTensors,
        policy: Policy,
        closure_loss: object,
        norms: Array | None = None,
        *,
        needs_event: bool = False,
    ) -> Outcome:
        ops = tensors.ops
        is_eager = not torch.compiler.is_compiling()
        late = self._late_records_for(tensors, needs_event=needs_event) if is_eager else None
        if is_eager and isinstance(ops.arrays, AcceleratorArrays):
            ops.arrays.late_limit = None if late is None else late.limit
        state = self._state_for(tensors)
        checked = None if self.checklist is None else self.checklist.checked
        unrecorded: list[Recorded] = []
        with torch.no_grad(), without_numpy_warnings(ops):
            loss = self.losses.take_mean(tensors, closure_loss) if self._needs.loss else None
            arguments = (
                ops,
                self._bound,
                policy,
                state,
                tensors.grads,
                tensors.weights,
                loss,
                checked,
            )
            outcome = None
            if self.fused is not None and is_eager:  # torch.compile fuses the plain step itself.
                outcome = self.fused.take(*arguments)
            if outcome is None:
                try:
                    record_later = None if late is None else unrecorded.append
                    outcome = clip_step(*arguments, record_later, norms)
                except NotImplementedError as error:
                    refuse_unreadable_weights(tensors.layout, tensors.weights, error)
                    raise
                outcome.gradients.written()
            if is_eager:
                write = functools.partial(overwrite, state, outcome.state)
                self._write_step(write, late, *unrecorded)
            else:
                overwrite(state, outcome.state)
        return outcome

    def _write_step(
        self,
        write: Callable[[], None],
        late: LateRecords | None,
        step: Recorded | Row | None = None,
    ) -> None:
        """Write the state and then the record, so that no record is ahead of the count of steps."""
        with self._lock:
            self._write_whole(write)
            if late is not None and step is not None:
                late.add(step)

    def _late_records_for(self, tensors: StepTensors, *, needs_event: bool) -> LateRecords | None:
        if not self._bound.is_monitor:
            return None
        if is_capturing(tensors.device):  # The host cannot hand back what it has recorded.
            self._late_records = None
            self._is_in_a_graph = True
        if needs_event or self.fused is not None or self._is_in_a_graph:
            self._record_on_the_device()
        elif self._late_records is None:
            has_values = tensors.device.type != "meta"
            state = self._state_in_numpy() if has_values else self._host_state
            # A guard that can roll back reads each step's stats anyway, and is in no CUDA graph.
            is_read = self.checklist is not None and has_values and not uses_numpy(tensors.ops)
            self._late_records = LateRecords(self._bound, state, has_late_limit=is_read)
        return self._late_records

    def _record_on_the_device(self) -> None:
        if self._late_records is not None:
            self._store(self._state_in_numpy())

    def prepare_for_tracing(self, layout: Layout, device: torch.device) -> None:
        self._is_in_a_graph = True
        self._record_on_the_device()
        self.prepare(layout, device)

    # Getting ready for the tensors

    def find_tensors(self, found: NamedParameters) -> StepTensors:
        """This rank's parts of the parameters and their gradients, with the state prepared."""
        is_eager = not torch.compiler.is_compiling()
        if is_eager and self._state_before_first_step is not None and not self.sharded:
            refuse_plain_shards(found, self.process_group)
        if self.has_groups() or any_sharded(found.params):
            return self._find_distributed_tensors(found)
        tensors = self.slicer.sliced(local_tensors(found, with_layout=self.needs_names()))
        self.first_param_id = id(found.params[0]) if found.params else 0
        if is_eager:
            self.prepare(tensors.layout, tensors.device, found.params)
        else:
            _prepare_while_tracing(id(self), tuple(tensors.layout), tensors.device)
            # Reading these makes torch.compile guard on them, and so prepare again if they change.
            assert self._layout == tensors.layout
            assert self._device == tensors.device
        return tensors

    def distributed_tensors(self, found: NamedParameters) -> StepTensors:
        return self.slicer.sliced(distributed_tensors(found, self.process_group, self.sharded))

    def _find_distributed_tensors(self, found: NamedParameters) -> StepTensors:
        tensors = self.distributed_tensors(found)
        prepare = functools.partial(self.prepare, device=tensors.device, params=found.params)
        if not self._needs.layout or self.process_group is None:
            prepare(tensors.layout)
        elif self._names_on_all_stages is None:
            self._names_on_all_stages = set_up_stages(tensors.layout, self.process_group, prepare)
        else:  # Without a collective, because only this stage may have new tensors.
            prepare(tensors.layout._replace(elsewhere=self._names_on_all_stages))
        return tensors

    def prepare(
        self, layout: Layout, device: torch.device, params: list[Tensor] | None = None
    ) -> None:
        """Move the state to `device` and fit it to `layout`. Without names, it follows `params`."""
        self._finish_write()
        if device != self._device:
            self._reports.read()
            state = self._state_in_numpy()
            self._device = device
            if self._state_before_first_step is None:
                self._store(state)
        is_unnamed = self._bound.has_tensor_histories and layout.names is None
        follows_params = is_unnamed and params is not None and len(params) == len(layout.shapes)
        self._resolve(layout if self._needs.layout else UNKNOWN, params if follows_params else None)

    # The state

    def _state_for(self, tensors: StepTensors) -> State:
        return self._host_state if uses_numpy(tensors.ops) else self._state

    def _own_state(self) -> State:
        """In whichever form is quicker to read."""
        return self._host_state if self._device.type == "cpu" else self._state

    def _native_state(self) -> State:
        return self._state

    def _state_in_numpy(self) -> State:
        state = super()._state_in_numpy()
        return state if self._late_records is None else self._late_records.completed(state)

    def _bind_anew(self, layout: Layout, tensors: Sequence[object] | None) -> None:
        self._record_on_the_device()
        super()._bind_anew(layout, tensors)

    def _to_numpy(self, array: Tensor) -> Array:
        return array.cpu().numpy()

    def _adopt(self, rule: Rule, saved: Mapping[str, Any]) -> None:
        super()._adopt(rule, saved)
        self._names_on_all_stages = None

    def _continue_from(self, state: State) -> None:
        super()._continue_from(state)
        self._reports.forget()  # They are of steps that no longer count.

    def _store(self, state: State) -> None:
        is_double = statistics_dtype(self._device) == torch.float64
        arrays = cast_state(state, np.float64 if is_double else np.float32)
        self._awaits_update = False
        self._late_records = self._share_far_over = None
        with torch.inference_mode(False):
            tensors = arrays.map(lambda array: torch.from_numpy(array).to(self._device))
        if self._state_before_first_step is None and can_overwrite(self._state, tensors):
            self._write_whole(functools.partial(overwrite, self._state, tensors))
            tensors = with_arrays_of(self._state, arrays)
            arrays = with_arrays_of(self._host_state, arrays)
        # On the CPU the tensors share the arrays' memory, so eager and compiled calls can mix.
        self._host_state, self._state = arrays, tensors


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _prepare_while_tracing(key: int, layout: tuple[Any, ...], device: torch.device) -> None:
    """torch.compile runs this at once, so that the second step needs no new trace."""
    RUNTIMES[key].prepare_for_tracing(Layout(*layout), device)
