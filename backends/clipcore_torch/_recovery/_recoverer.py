"""Recovery's part in each step: it asks the policy, and does as it is told."""

import functools
import logging
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from clipcore import Array, Recovery
from clipcore._adapter import (
    Notices,
    Record,
    RecoveryPolicy,
    Signs,
    describe_rollback,
    have_weights_leapt,
)
from clipcore_torch._attach._patching import Undo
from clipcore_torch._params._tensors import StepTensors
from clipcore_torch._recovery._buffers import Buffers
from clipcore_torch._recovery._chronicler import is_first_rank
from clipcore_torch._recovery._rate import scale_rates
from clipcore_torch._recovery._resting import Resting
from clipcore_torch._recovery._snapshots import Snapshots
from clipcore_torch._recovery._trained import Trained
from clipcore_torch._runtime._runtime import OnEvent, Runtime

_LOGGER = logging.getLogger("clipcore")


class Recoverer:
    """One stretch of a run, from a start or a resume."""

    def __init__(
        self,
        runtime: Runtime,
        trained: Trained,
        settings: Recovery,
        record: Record,
        on_event: OnEvent | None,
    ) -> None:
        self._runtime = runtime
        self._trained = trained
        self._on_event = on_event
        self._notices = Notices()
        self._first_step = runtime.metrics()["steps"]
        self._policy = RecoveryPolicy(settings, record, self._first_step)
        self._snapshots = Snapshots(trained, settings.folder, self._notices)
        self._resting = Resting(runtime, trained)
        self._buffers: Buffers | None = None
        self._weight_norms: Array | None = None
        runtime.weight_norms = None
        self._has_begun = False
        self._has_checked_memory = False
        self._unchecked_step: int | None = None
        """Of the snapshot that the last step took."""
        self._sees_forward_passes = False
        self.is_trial_due = False
        self._rollbacks_done = self._rollbacks_told = record.rollbacks

    @property
    def record(self) -> Record:
        return self._policy.record

    def before_forward(self) -> None:
        """If it is called, weights are on trial only from here to the end of the step."""
        self._sees_forward_passes = True
        if self._buffers is None:
            self._buffers = Buffers(self._trained)
        if self.is_trial_due:
            self._snapshots.put_on_trial(self._policy.chosen_step)

    def show_own_weights(self) -> None:
        """Until the next forward pass, and whatever an interrupt has left half done."""
        self._snapshots.end_trial()
        if self._rollbacks_done < self.record.rollbacks:
            self.is_trial_due = False
            self._snapshots.go_back_to(self._policy.trusted_step)
            self._buffers = Buffers(self._trained)
            self._weight_norms = self._runtime.weight_norms = None
            self._resting.wake()
            self._rollbacks_done = self.record.rollbacks
        if self._rollbacks_told < self.record.rollbacks:
            event = self.record.events[-1]
            if is_first_rank():
                _LOGGER.warning("guard: %s", describe_rollback(event))
            self._rollbacks_told = self.record.rollbacks
            if self._on_event is not None:
                self._on_event(dict(event))

    def forget_own_weights(self) -> None:
        """They may have been loaded while others were on trial, and must not be overwritten."""
        self._snapshots.end_trial_unless_written_over(self._policy.chosen_step)

    def close(self) -> None:
        self.show_own_weights()
        self.is_trial_due = False
        self._runtime.rate_factor = 1.0
        self._resting.wake()
        self._snapshots.keep_only(set())

    # A step

    def begin(self, steps_so_far: int, tensors: StepTensors | None) -> bool:
        """Returns whether the step's weights are on trial."""
        if not self._has_begun:
            self._snapshots.take(steps_so_far)
            self._has_begun = True
        if tensors is not None:
            # Only a run that can go back can afford a step that the bound has missed.
            can_go_back = not self._policy.is_off
            is_all_well = can_go_back and self.record.rate_factor == 1 and not self.is_trial_due
            self._resting.begin(tensors, is_all_well=is_all_well)
        return self.is_trial_due

    def around_update(self, optimizers: Sequence[Optimizer], undos: list[Undo]) -> None:
        self._runtime.rate_factor = self.record.rate_factor
        if self.record.rate_factor < 1:
            scale_rates(optimizers, self.record.rate_factor, undos)
        groups = [(group, dict(group)) for each in optimizers for group in each.param_groups]
        undos.append(functools.partial(self._note_state_in_groups, groups))

    @torch.no_grad()
    def with_own_signs(self, signs: Signs, skip: bool | Tensor) -> Signs:
        """After the update. It also puts back buffers that the step must leave no trace in."""
        snapshots = self._snapshots
        if skip is not True and not self._has_checked_memory:
            self._has_checked_memory = True
            snapshots.check_that_two_fit(self._first_step)
        self._buffers = self._buffers or Buffers(self._trained)
        is_ruined = self._buffers.after_step(skip)
        new = self._unchecked_step
        is_damaged = new is not None and snapshots.is_damaged(new, self._policy.trusted_step)
        signs = signs._replace(
            has_leapt=self._have_weights_leapt(),
            has_ruined_buffers=0.0 if is_ruined is None else is_ruined,
            has_damaged_snapshot=is_damaged,
            copy_failed=snapshots.has_failed
            or snapshots.lacks_any_of(self._policy.steps_to_keep()),
        )
        self._unchecked_step = None
        snapshots.has_failed = False
        return signs

    def obey(self, step: int, late: Signs | None) -> None:
        """`late` are the signs of the step before."""
        self._resting.end(late)
        policy = self._policy
        answer = policy.answer(step, late and late.reading())
        self.is_trial_due = answer == "try"
        self._snapshots.keep_only(policy.steps_to_keep())
        self.show_own_weights()
        if answer == "give up":
            raise FloatingPointError(policy.last_words())
        if answer == "snapshot":
            self._snapshots.take(step)
            self._unchecked_step = step
        if self.is_trial_due and not self._sees_forward_passes:
            self._snapshots.put_on_trial(policy.chosen_step)
        self._sees_forward_passes = False
        if late is not None:
            late.tell(self._notices, "call guard.observe_loss(loss) for each micro-batch")

    def _have_weights_leapt(self) -> Any:
        before = self._weight_norms
        now: Any = self._runtime.weight_norms
        self._runtime.weight_norms = None
        if now is None:
            return 0.0
        if before is None or now.shape != before.shape:
            self._weight_norms = now
            return 0.0
        self._weight_norms = now + before * (now == 0)  # That of a resting tensor was not taken.
        return cast(Any, have_weights_leapt(before, now)).any()

    def _note_state_in_groups(self, groups: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
        for group, before in groups:
            changed = {key for key, value in group.items() if before.get(key) is not value}
            self._trained.keys_of_state_in_groups |= changed - {"params", "lr"}
