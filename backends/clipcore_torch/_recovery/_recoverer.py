"""Recovery's part in each step: it takes the readings, asks the policy, and does as it is told."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from clipcore import Array, Recovery
from clipcore._adapter import (
    Gradients,
    Notices,
    Record,
    RecoveryPolicy,
    describe_rollback,
    have_weights_leapt,
)
from clipcore_torch._attach._patching import Undo, undo_all
from clipcore_torch._attach._supervisor import Supervisor
from clipcore_torch._compute._kernels import is_capturing
from clipcore_torch._compute._ops import without_numpy_warnings
from clipcore_torch._params._tensors import StepTensors
from clipcore_torch._recovery import _internals
from clipcore_torch._recovery._buffers import Buffers
from clipcore_torch._recovery._hooks import OutputLosses, hook_into
from clipcore_torch._recovery._rate import scale_rates
from clipcore_torch._recovery._readings import Signs, SignsOnTheirWay
from clipcore_torch._recovery._snapshots import Snapshots
from clipcore_torch._recovery._trained import Trained
from clipcore_torch._runtime._runtime import OnEvent, Runtime

_LOGGER = logging.getLogger("clipcore")


class Recoverer(Supervisor):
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
        self._step = self._first_step = runtime.metrics()["steps"]
        self._policy = RecoveryPolicy(settings, record, self._step)
        self._snapshots = Snapshots(trained, settings.folder, self._notices)
        self._buffers: Buffers | None = None
        self._device = trained.device()
        self._output_losses: OutputLosses | None = None
        self._hooks: list[Undo] = []

        self._signs: Signs | None = None
        """Of the step that is under way."""
        self._unread: SignsOnTheirWay | None = None
        self._weight_norms: Array | None = None
        runtime.weight_norms = None
        self._has_begun = False
        self._has_checked_memory = False
        self._has_damaged_snapshot = False
        self._sees_forward_passes = False
        self._is_joining = False
        self._is_trial_due = False
        self._rollbacks_done = self._rollbacks_told = record.rollbacks

    @property
    def record(self) -> Record:
        return self._policy.record

    def watch_the_model(self) -> None:
        """For a loop that gives no notice of its forward passes, and perhaps no loss."""
        self._output_losses = OutputLosses(self._device)
        self._hooks = hook_into(self._trained.model, self.before_forward, self._output_losses)

    def before_forward(self) -> None:
        """If it is called, weights are on trial only from here to the end of the step."""
        self._sees_forward_passes = True
        self._is_joining |= _internals.is_joining(_internals.running_ddp())
        if self._buffers is None:
            self._buffers = Buffers(self._trained)
        if self._is_trial_due:
            self._snapshots.put_on_trial(self._policy.chosen_step)

    def show_own_weights(self) -> None:
        """Until the next forward pass, and whatever an interrupt has left half done."""
        self._snapshots.end_trial()
        if self._rollbacks_done < self.record.rollbacks:
            self._is_trial_due = False
            self._snapshots.go_back_to(self._policy.trusted_step)
            self._buffers = Buffers(self._trained)
            self._weight_norms = self._runtime.weight_norms = None
            self._rollbacks_done = self.record.rollbacks
        if self._rollbacks_told < self.record.rollbacks:
            event = self.record.events[-1]
            if _is_first_rank():
                _LOGGER.warning("guard: %s", describe_rollback(event))
            self._rollbacks_told = self.record.rollbacks
            if self._on_event is not None:
                self._on_event(dict(event))

    def forget_own_weights(self) -> None:
        """They may have been loaded while others were on trial, and must not be overwritten."""
        self._snapshots.end_trial_unless_written_over(self._policy.chosen_step)

    def close(self) -> None:
        self.show_own_weights()
        self._is_trial_due = False
        self._runtime.rate_factor = 1.0
        self._snapshots.keep_only(set())
        undo_all(self._hooks)

    # A step

    def begin(self, tensors: StepTensors | None, closure_loss: object) -> bool:
        if tensors is not None:
            self._device = tensors.device
        if is_capturing(self._device):
            raise RuntimeError("a CUDA graph cannot hold a step that may go back: recover=False")
        if self._is_joining or _internals.is_joining(self._trained.model):
            self._is_joining = True
            self.close()
            self._notices.warn_once(
                "join",
                "under DDP's join the ranks take different numbers of steps, so they cannot go "
                "back together: recovery is off, and steps are still clipped and bounded",
            )
            return False
        if not self._has_begun:
            self._snapshots.take(self._step)
            self._has_begun = True

        signs = Signs(*self._losses(closure_loss), rate=self._trained.rate())
        if tensors is None:
            signs = signs._replace(has_bad_gradients=1.0)
        else:
            self._step += 1
        if tensors is not None and self._is_trial_due:
            signs = signs._replace(has_bad_gradients=_are_bad(tensors))
        self._signs = signs
        return self._is_trial_due

    def around_update(self, optimizers: Sequence[Optimizer], undos: list[Undo]) -> None:
        self._runtime.rate_factor = self.record.rate_factor
        if self.record.rate_factor < 1:
            scale_rates(optimizers, self.record.rate_factor, undos)
        groups = [(group, dict(group)) for each in optimizers for group in each.param_groups]
        undos.append(functools.partial(self._note_state_in_groups, groups))

    def end(self, skip: bool | Tensor, *, was_clipped: bool) -> None:
        signs = self._signs
        if signs is not None or not self._is_trial_due:
            self.show_own_weights()
        if signs is None:
            return
        self._signs = None
        self._runtime.losses.forget()
        if was_clipped and not self._is_trial_due:
            bad_gradients, bad_update = self._runtime.flags_of_nonfinite()
            signs = signs._replace(has_bad_gradients=bad_gradients, has_bad_update=bad_update)
            signs = signs._replace(has_leapt=self._have_weights_leapt())
        if skip is not True and not self._has_checked_memory:
            self._has_checked_memory = True
            self._snapshots.check_that_two_fit(self._first_step)
        late = self._exchange(signs, skip)
        self._obey(self._policy.answer(self._step, late and late.reading()))
        if late is not None:
            self._tell_of(late)

    def _losses(self, closure_loss: object) -> tuple[Tensor | float, float]:
        losses = self._runtime.losses
        from_outputs = self._output_losses and self._output_losses.take_mean()
        losses.observe_if_none(closure_loss)
        losses.observe_if_none(from_outputs)
        return losses.total_and_count()

    def _have_weights_leapt(self) -> Tensor | float:
        before = self._weight_norms
        now = self._weight_norms = self._runtime.weight_norms
        if before is None or now is None or now is before or now.shape != before.shape:
            return 0.0
        return torch.as_tensor(have_weights_leapt(before, now)).any()

    def _exchange(self, signs: Signs, skip: bool | Tensor) -> Signs | None:
        """Send this step's signs on their way, and return the last step's."""
        snapshots = self._snapshots
        with torch.no_grad():
            self._buffers = self._buffers or Buffers(self._trained)
            is_ruined = self._buffers.after_step(skip)
            signs = signs._replace(
                has_ruined_buffers=0.0 if is_ruined is None else is_ruined,
                share_far_over=self._runtime.share_far_over(),
                has_damaged_snapshot=self._has_damaged_snapshot,
                copy_failed=snapshots.has_failed
                or snapshots.lacks_any_of(self._policy.steps_to_keep()),
            )
            self._has_damaged_snapshot = snapshots.has_failed = False
            earlier = self._unread
            self._unread = SignsOnTheirWay(signs, self._device)
        return None if earlier is None else earlier.read()

    def _obey(self, answer: str) -> None:
        policy = self._policy
        self._is_trial_due = answer == "try"
        self._snapshots.keep_only(policy.steps_to_keep())
        self.show_own_weights()
        if answer == "give up":
            raise FloatingPointError(policy.last_words())
        if answer == "snapshot":
            self._snapshots.take(self._step)
            self._has_damaged_snapshot = self._snapshots.is_damaged(self._step, policy.trusted_step)
        if self._is_trial_due and not self._sees_forward_passes:
            self._snapshots.put_on_trial(policy.chosen_step)
        self._sees_forward_passes = False

    def _tell_of(self, late: Signs) -> None:
        if late.has_ruined_buffers:
            self._notices.warn_once(
                "buffers",
                "a batch left NaN, inf or huge values in the model's buffers, such as batch norm's "
                "statistics, so the guard put them back: look for bad data",
            )
        if not late.loss_count:
            self._notices.warn_once(
                "no loss",
                "the guard sees no loss, so it goes back only after NaN or inf, and not when the "
                "loss rises: call guard.observe_loss(loss) for each micro-batch",
            )

    def _note_state_in_groups(self, groups: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
        for group, before in groups:
            changed = {key for key, value in group.items() if before.get(key) is not value}
            self._trained.keys_of_state_in_groups |= changed - {"params", "lr"}


def _are_bad(tensors: StepTensors) -> Tensor:
    """For a step on trial, whose gradients the clipper must not learn from, and so never sees."""
    with torch.no_grad(), without_numpy_warnings(tensors.ops):
        return ~torch.as_tensor(Gradients(tensors.ops, tensors.grads).total(None, 2.0)).isfinite()


def _is_first_rank() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
