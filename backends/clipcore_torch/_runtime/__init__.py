"""The work behind a `Clipper`: it finds the tensors, runs the core's step, and reports the result.

`Runtime.clip` is a whole step without an optimizer. Around an optimizer's step, `_attach` calls
`find_tensors`, `clip_before_step` and `run_checks`, and for a bound `start_update` and
`finish_update`.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from clipcore import Array, Rule
from clipcore._engine._diagnostics import STEPS_PER_CHECK
from clipcore._engine._layout import Layout, check_stacked
from clipcore._engine._resolved_rule import MonitoredStep, ResolvedRule
from clipcore._engine._scalar_step import ScalarStep
from clipcore._engine._state import State
from clipcore._engine._step import (
    NONFINITE_MESSAGE,
    NonfinitePolicy,
    Outcome,
    Update,
    UpdateOutcome,
    clip_step,
)
from clipcore._guard._unchecked_updates import UpdateSelection
from clipcore._report._run_warnings import Diagnosis
from clipcore._rules._rule import choose_policy
from clipcore._stateful import StatefulClipper
from clipcore_torch._compute import uses_numpy, without_numpy_warnings
from clipcore_torch._compute._arrays import AcceleratorArrays, is_capturing
from clipcore_torch._compute._fused import FusedStep
from clipcore_torch._compute._internals import assert_on_device
from clipcore_torch._params import NamedParameters, get_gradients
from clipcore_torch._params._setup_checks import (
    refuse_plain_shards,
    refuse_unreadable_weights,
    warn_of_shared_storage,
)
from clipcore_torch._params._sharding import any_sharded, set_up_stages, validate_sharded
from clipcore_torch._params._tensors import (
    Slicer,
    StepTensors,
    distributed_tensors,
    local_tensors,
    norm_to_tensor,
)
from clipcore_torch._runtime._checks import PeriodicChecks
from clipcore_torch._runtime._losses import StepLosses
from clipcore_torch._runtime._state import DeviceState, overwrite

OnEvent: TypeAlias = Callable[[dict[str, Any]], object]

RUNTIMES: "weakref.WeakValueDictionary[int, Runtime]" = weakref.WeakValueDictionary()
"""Every runtime by its id, for two callers that cannot be handed one: DDP's `join` on a rank that
has had no input, and `torch.compile` in PyTorch 2.8, which passes only constants as it traces."""


class Runtime(DeviceState):
    """The interface of one `Clipper` for the rest of the adapter. Its arguments are the same.

    Attributes:
        has_groups: True if the user has said how the model is spread over the ranks.
        has_guard: True while a guard follows the steps. A guard needs the losses, and lets the
            reports arrive a step late.
        first_param_id: The id of the last step's first parameter, which shows to which model the
            clipper belongs. Before the first step it is 0.
    """

    rule_as_part = StatefulClipper._rule_as_part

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
        self.sharded = validate_sharded(sharded)
        self.slicer = Slicer(check_stacked(stacked))
        self.fused = FusedStep() if fused else None
        self.losses = StepLosses()
        self.has_groups = process_group is not None or bool(self.sharded)
        self.has_guard = False
        self.first_param_id = 0
        self._scalar_step: tuple[ResolvedRule, State, ScalarStep | None] | None = None
        self._names_on_all_stages: tuple[str, ...] | None = None
        self._checks = PeriodicChecks(self.diagnosis, self._queue)
        self._rule_with_checked_weights: ResolvedRule | None = None
        RUNTIMES[id(self)] = self

    def __repr__(self) -> str:
        return f"Clipper({self._rule!r})"

    @property
    def nonfinite_policy(self) -> NonfinitePolicy:
        """The policy for NaN and inf that applies while the clipper is attached, and can skip."""
        return self._policy

    @property
    def diagnosis(self) -> Diagnosis:
        return self._reporter.diagnosis

    @property
    def wants_loss(self) -> bool:
        return self.has_guard or bool(self._needs.loss)

    @property
    def needs_names(self) -> bool:
        return bool(self._needs.layout or self.sharded or self.slicer.patterns)

    def reset(self) -> None:
        super().reset()
        self._checks = PeriodicChecks(self.diagnosis, self._queue)

    def check_on_event(self, on_event: object) -> None:
        if on_event is not None:
            self._recording()  # This raises if the rule has no monitor.
            if not callable(on_event):
                raise TypeError(f"on_event must be a function of one event, got {on_event!r}")

    def clip(self, params: NamedParameters) -> Tensor:
        """Take a whole step without an optimizer, and return the norm before clipping."""
        policy = choose_policy(self._rule, self._needs, "call clip.attach(optimizer) once instead")
        if not params.params and self.process_group is None:
            get_gradients([])  # This warns that nothing was passed.
            return torch.zeros(())
        if self.has_groups or self.slicer.patterns or any_sharded(params.params):
            tensors, outcome = self._clip_without_compiling(params, policy)
        else:
            tensors = self.find_tensors(params)
            norm, norms = self._try_scalar_step(tensors, policy)
            if norm is not None:
                self.run_checks(tensors, params.modules)
                return norm_to_tensor(tensors, np.array([norm]))
            outcome = self._step(tensors, policy, norms=norms)
        if not torch.compiler.is_compiling():
            self._report_step(tensors, policy, outcome, at_once=policy.raises)
            self.run_checks(tensors, params.modules)
        elif policy.raises:
            assert_on_device(torch.as_tensor(~outcome.is_nonfinite[0]), NONFINITE_MESSAGE)
        return norm_to_tensor(tensors, outcome.norm)

    def find_tensors(self, params: NamedParameters) -> StepTensors:
        """Return this rank's parts of the weights and gradients, and prepare the state for them."""
        is_eager = not torch.compiler.is_compiling()
        if is_eager and self._state_before_first_step is not None and not self.sharded:
            refuse_plain_shards(params, self.process_group)
        if self.has_groups or any_sharded(params.params):
            tensors = self.find_shards(params)
            self._prepare_for_shards(tensors, params.params)
            return tensors
        tensors = self.slicer.slice_stacks(local_tensors(params, with_layout=self.needs_names))
        self.first_param_id = id(params.params[0]) if params.params else 0
        if is_eager:
            self.prepare(tensors.layout, tensors.device, params.params)
        else:
            _prepare_while_tracing(id(self), tuple(tensors.layout), tensors.device)
            # Reading these makes torch.compile guard on them, and so prepare again if they change.
            assert self._layout == tensors.layout
            assert self._device == tensors.device
        return tensors

    def find_shards(self, params: NamedParameters) -> StepTensors:
        """Return this rank's parts of distributed tensors, and leave the state as it is."""
        return self.slicer.slice_stacks(
            distributed_tensors(params, self.process_group, self.sharded)
        )

    def clip_before_step(
        self,
        tensors: StepTensors,
        loss: object,
        selection: UpdateSelection | None,
        on_event: OnEvent | None,
        *,
        kernel_can_skip: bool,
    ) -> bool | Tensor:
        """Clip before an optimizer's step, report it, and return whether to skip the step.

        Args:
            tensors: The result of `find_tensors`, or tensors for which `prepare` has been called.
            loss: What the step's closure returned, if it has one.
            selection: A guard's choice of the updates to bound. Without one, all are bounded.
            kernel_can_skip: Whether the answer may be a flag on the device, which saves a wait.
        """
        policy = self._policy
        skips_by_kernel = policy.may_skip and kernel_can_skip
        must_wait = policy.raises or (policy.may_skip and not skips_by_kernel)
        if (must_wait or on_event is not None) and is_capturing(tensors.device):
            raise RuntimeError(
                "a CUDA graph cannot hold this step, because the host has to read whether to skip "
                "it: use a fused optimizer or a rule with nonfinite='zero', and no on_event"
            )
        norms = None
        if on_event is None:
            norm, norms = self._try_scalar_step(tensors, policy, selection)
            if norm is not None:
                self._awaits_update = True
                return False
        outcome = self._step(tensors, policy, loss, selection, norms, on_event is not None)
        self._awaits_update = True
        # The event comes before the report, which may raise.
        if on_event is not None and outcome.is_event is not None and outcome.is_event[0]:
            recording = self._recording()
            on_event(*recording.events(after_step=recording.last_step - 1))
        is_skipped = self._report_step(tensors, policy, outcome, at_once=must_wait)
        return torch.as_tensor(outcome.skip)[0] if skips_by_kernel else is_skipped

    def run_checks(
        self, tensors: StepTensors, modules: Sequence[nn.Module], optimizers: Sequence[Any] = ()
    ) -> None:
        """Check whether the run has stopped learning. Call this once a step, after clipping."""
        state = self._get_state(tensors)
        self._checks.after_clipping(tensors, self._resolved, state, modules, optimizers)

    def start_update(self, tensors: StepTensors, weights: list[Tensor | None]) -> Update:
        """Compute each weight's bound, after `clip_before_step` and before the optimizer steps."""
        if self._rule_with_checked_weights is not self._resolved:
            self._rule_with_checked_weights = self._resolved
            warn_of_shared_storage(tensors.layout, weights, self._resolved.bounded)
        try:
            with torch.no_grad(), without_numpy_warnings(tensors.ops):
                return Update(tensors.ops, self._resolved, self._get_state(tensors), weights)
        except NotImplementedError as error:
            refuse_unreadable_weights(tensors.layout, weights, error)
            raise

    def finish_update(
        self, tensors: StepTensors, update: Update, on_outcome: Callable[[UpdateOutcome], None]
    ) -> None:
        """Count what the bound did. `on_outcome` runs first, before the state changes."""
        # A reset or a load may have come between the steps of a list of optimizers.
        if not self._awaits_update:
            return
        with torch.no_grad(), without_numpy_warnings(tensors.ops):
            outcome = update.finish()
            self._share_far_over = None
            on_outcome(outcome)
            self._write_atomically(
                functools.partial(overwrite, self._get_state(tensors), outcome.state)
            )
        reporter, policy = self._reporter, self._policy

        def report(is_nonfinite: Any) -> None:
            reporter.report_update(policy, is_nonfinite[0])

        self._queue.report(tensors.ops, report, outcome.is_nonfinite, at_once=policy.raises)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _clip_without_compiling(
        self, params: NamedParameters, policy: NonfinitePolicy
    ) -> tuple[StepTensors, Outcome]:
        tensors = self.find_tensors(params)
        return tensors, self._step(tensors, policy)

    def _try_scalar_step(
        self,
        tensors: StepTensors,
        policy: NonfinitePolicy,
        selection: UpdateSelection | None = None,
    ) -> tuple[float | None, Array | None]:
        """Take and report a healthy step in Python's own numbers, if the rule allows that.

        Returns:
            The global norm if the step was taken, and each tensor's norm if those were computed.
        """
        if not uses_numpy(tensors.ops) or tensors.sharding or self.fused or self._is_in_a_graph:
            return None, None
        cached, rule, state = self._scalar_step, self._resolved, self._host_state
        if cached is None or cached[0] is not rule or cached[1] is not state:
            cached = rule, state, ScalarStep(rule, state) if ScalarStep.fits(rule) else None
            self._scalar_step = cached
        if (step := cached[2]) is None:
            return None, None
        records = self._choose_records(tensors, needs_device=False, is_read_each_step=False)
        kernels = tensors.ops.kernels
        is_unchecked = selection is not None and not any(selection.checked)
        with torch.no_grad(), np.errstate(all="ignore"):
            norms: Any = kernels.norms(tensors.grads, 2.0)
            if (outcome := step.decide(norms, are_all_unchecked=is_unchecked)) is None:
                return None, norms
            if outcome.factor != 1:
                kernels.scale(tensors.grads, np.array([outcome.factor]))
        self._write_step(outcome.write, records, outcome.host_step)
        self._reporter.norm_warnings.is_16_bit = tensors.weights[0].dtype.itemsize < 4
        self._reporter.report(policy, outcome.host_step.norm)
        return outcome.host_step.norm, norms

    def _step(
        self,
        tensors: StepTensors,
        policy: NonfinitePolicy,
        closure_loss: object = None,
        selection: UpdateSelection | None = None,
        norms: Array | None = None,
        needs_event: bool = False,
    ) -> Outcome:
        """Run the core's `clip_step`, or its fused form, and write the new state."""
        ops, grads, weights = tensors.ops, tensors.grads, tensors.weights
        is_eager = not torch.compiler.is_compiling()
        records = None
        if is_eager:
            needs_device = needs_event or self.fused is not None
            records = self._choose_records(
                tensors, needs_device=needs_device, is_read_each_step=selection is not None
            )
            if isinstance(ops.arrays, AcceleratorArrays):
                ops.arrays.host_limit = None if records is None else records.limit
        state = self._get_state(tensors)
        checked = None if selection is None else selection.checked
        unrecorded: list[MonitoredStep] = []
        with torch.no_grad(), without_numpy_warnings(ops):
            loss = self.losses.take_mean(tensors, closure_loss) if self._needs.loss else None
            arguments = ops, self._resolved, policy, state, grads, weights, loss, checked
            outcome = None
            if self.fused is not None and is_eager:  # torch.compile fuses the plain step itself.
                outcome = self.fused.take(*arguments)
            if outcome is None:
                try:
                    record_later = None if records is None else unrecorded.append
                    outcome = clip_step(*arguments, record_later, norms)
                except NotImplementedError as error:
                    refuse_unreadable_weights(tensors.layout, weights, error)
                    raise
                outcome.gradients.written()
            if is_eager:
                write = functools.partial(overwrite, state, outcome.state)
                self._write_step(write, records, *unrecorded)
            else:
                overwrite(state, outcome.state)
        return outcome

    def _report_step(
        self, tensors: StepTensors, policy: NonfinitePolicy, outcome: Outcome, *, at_once: bool
    ) -> bool:
        """Pass a step to the reporter, and return whether the host knows that it is skipped.

        Steps on an accelerator are read many at a time, unless the host has to know `at_once`.
        """
        reporter, queue = self._reporter, self._queue
        reporter.sees_every_step = True
        reporter.norm_warnings.is_16_bit = (
            bool(tensors.weights) and tensors.weights[0].dtype.itemsize < 4
        )
        # With shards or stages, another rank may have the gradients.
        is_missing = not tensors.ops.ranks.has_shards and all(g is None for g in tensors.grads)
        is_skipped = False

        def report(norm: Any, skip: Any) -> None:
            nonlocal is_skipped
            is_skipped = bool(skip[0])
            reporter.report(policy, float(norm[0]), skipped=is_skipped, is_missing=is_missing)

        queue.deliver()
        if queue.report(tensors.ops, report, outcome.norm, outcome.skip, at_once=at_once):
            queue.unsent_steps += 1
            if queue.unsent_steps >= STEPS_PER_CHECK:
                if self.has_guard:
                    queue.send()
                else:
                    queue.read()
        return is_skipped

    def _prepare_for_shards(self, tensors: StepTensors, params: list[Tensor]) -> None:
        prepare = functools.partial(self.prepare, device=tensors.device, params=params)
        if not self._needs.layout or self.process_group is None:
            prepare(tensors.layout)
        elif self._names_on_all_stages is None:
            self._names_on_all_stages = set_up_stages(tensors.layout, self.process_group, prepare)
        else:  # No collective may run here, because only this stage may have new tensors.
            prepare(tensors.layout._replace(elsewhere=self._names_on_all_stages))

    def _adopt(self, rule: Rule, saved: Mapping[str, Any]) -> None:
        super()._adopt(rule, saved)
        self._names_on_all_stages = None


def get_runtime(clipper: Any) -> Runtime:
    """Return the runtime of a `Clipper`, which keeps it out of its public attributes."""
    runtime: Runtime = clipper._runtime
    return runtime


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _prepare_while_tracing(key: int, layout: tuple[Any, ...], device: torch.device) -> None:
    """Build the state while torch.compile traces, so that the second step needs no new graph."""
    RUNTIMES[key].prepare_for_tracing(Layout(*layout), device)
