"""The guard for PyTorch. `_observer` is its part in each step, and the place to start reading.

The core's `Controller` makes every decision. The modules here measure for it and act for it:

- `_observer` gathers a step's values and calls the controller, which calls `_backend`.
- `_training_state` lists the tensors that training changes, and `_snapshot` saves and restores
  them, with `_copies` to move the bytes.
- `_writes` and `_weight_stats` measure the weights, and `_learning_rate` scales the learning rate.
- `_hooks` watches the model's inputs and losses, and `_rank_group` finds the other ranks.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from clipcore import Recovery, Rule
from clipcore._errors import warn
from clipcore._guard._log import GuardLog, SavedGuard
from clipcore._guard._settings import GuardSettings, is_default_rule, make_guard_rule, uses_momentum
from clipcore._guard._snapshot_memory import prepare_folder
from clipcore._report import report_as_text
from clipcore_torch._attach._attachment import Attachment
from clipcore_torch._attach._internals import Undo, replace_attribute, undo_all
from clipcore_torch._clipper import Clipper, copy_settings
from clipcore_torch._guard._observer import GuardObserver
from clipcore_torch._guard._rank_group import RankGroup, can_find_replicas, has_other_ranks
from clipcore_torch._guard._training_state import TrainingState, find_training_state
from clipcore_torch._integrations import attach
from clipcore_torch._integrations._join import stop_sharing
from clipcore_torch._runtime import OnEvent, get_runtime


class Guard:
    """Clips spikes, bounds updates, and rolls a failing run back to a healthy state.

    The guard works inside every `optimizer.step()` until `remove()`. In a distributed run, every
    rank needs one.

    Args:
        optimizer: An optimizer, a list of them, or a DeepSpeed engine.
        model: The module that gives the parameters their names, and holds the buffers.
        rule: Any rule, or its text. A rule without a `monitor` gets one. The default is
            `step_guard()`, or `step_guard(0.1)` for an optimizer without momentum, and may improve
            between releases. A `Clipper` lends its rule, its history and its settings.
        recover: A `clipcore.Recovery`, or whether to use the default one.
        limit_rate: Whether to lower a learning rate that is far too high. Pass False for range
            tests and sweeps.
        stacked: Name patterns of tensors whose first axis counts experts or layers. Each slice is
            then a tensor of its own, named as in `experts.w[3]`.
        on_event: A function that gets each event, on every rank. The host then waits for the device
            at every step.

    >>> import torch, clipcore_torch
    >>> model = torch.nn.Linear(1, 1)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> guard = clipcore_torch.Guard(optimizer, model)
    >>> loss = model(torch.ones(1)).square().sum()
    >>> guard.observe_loss(loss), loss.backward(), optimizer.step()
    (None, None, None)
    >>> guard.metrics()["steps"], guard.metrics()["rollbacks"]
    (1, 0)
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | nn.Module,
        model: nn.Module,
        rule: Rule | Clipper | str | None = None,
        *,
        recover: Recovery | bool = True,
        limit_rate: bool = True,
        stacked: str | Sequence[str] = (),
        on_event: OnEvent | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        self._clipper = clipper = make_guard_clipper(rule, stacked)
        get_runtime(clipper).check_on_event(on_event)
        settings = GuardSettings.from_arguments(recover, limit_rate)
        self._lifecycle = GuardLifecycle(clipper, settings, on_event, has_own_rule=rule is not None)
        self._attachment = attach(clipper, optimizer, model, on_event, saved_by=self)
        try:
            self._lifecycle.start(self._attachment, watches_inputs=True, watches_losses=True)
        except BaseException:
            self.remove()
            raise

    @property
    def max_skipped_steps(self) -> int | None:
        """The number of skipped steps in a row that raises `FloatingPointError`, or None.

        The default is 100.
        """
        return self._clipper.max_skipped_steps

    @max_skipped_steps.setter
    def max_skipped_steps(self, count: int | None) -> None:
        self._clipper.max_skipped_steps = count

    def observe_loss(self, loss: Tensor | float) -> None:
        """Pass on the unscaled loss of one micro-batch, before its backward pass.

        This is not needed if the model's output has a `loss`, if `step` gets a closure that returns
        one, or with DeepSpeed. It waits for the device only if more losses come than the last step
        had, as in a loop that skips the step after a NaN loss.
        """
        if (observer := self._lifecycle.observer) is not None:
            observer.observe_loss(loss)
        else:
            self._clipper.observe_loss(loss)

    def metrics(self) -> dict[str, Any]:
        """Return what `Clipper.metrics` does, the count of `rollbacks`, and the `rate_factor`."""
        return self._lifecycle.log.metrics(self._clipper.metrics())

    def events(self) -> list[dict[str, Any]]:
        """Return the spikes, non-finite steps, rises of the loss and rollbacks, oldest first."""
        return self._lifecycle.log.events(self._clipper.events())

    def report(self) -> str:
        """Return what `clipcore report` prints: what happened, what was done, what to change."""
        return report_as_text(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """Return the rule, its history and the record of rollbacks as JSON, without snapshots."""
        return self._lifecycle.state_dict(self._clipper.state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from saved state, or raise `StateError` and change nothing.

        A guard that was given no rule takes the saved one. It drops its snapshots, and trusts the
        weights that its next step finds.
        """
        self._lifecycle.load_state_dict(state_dict, self._clipper.load_state_dict)

    def remove(self) -> None:
        """Roll back any NaN or inf, stop guarding, and free the snapshots. The events stay."""
        try:
            self._lifecycle.stop()
        finally:
            self._attachment.remove()
            stop_sharing(self._attachment.runtime)

    def __repr__(self) -> str:
        return f"Guard({self._clipper.rule!r}, {self._lifecycle.settings.as_arguments()})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a guard cannot be pickled or copied: save its state_dict() instead")


def make_guard_clipper(rule: Rule | Clipper | str | None, stacked: str | Sequence[str]) -> Clipper:
    """Return a new clipper, with a monitor, for the `rule` argument of a guard."""
    if not isinstance(rule, Clipper):
        return Clipper(make_guard_rule(rule), stacked=stacked)
    clipper = copy_settings(rule, make_guard_rule(rule.rule), stacked)
    clipper.load_state_dict(rule.state_dict())
    return clipper


def _has_momentum(optimizers: Sequence[torch.optim.Optimizer]) -> bool:
    return any(
        uses_momentum(optimizer, group)
        for optimizer in optimizers
        for group in optimizer.param_groups
    )


class GuardLifecycle:
    """Starts and stops a guard's observer, for `Guard` and the trainers' callbacks alike.

    It holds the settings and the log, which outlive a resume. The observer does not: each load
    replaces it, and so drops the snapshots.

    Attributes:
        observer: The observer of the current run, or None while nothing is guarded.
        has_own_rule: True if the user gave a rule, which a loaded state must then not replace.
    """

    def __init__(
        self,
        clipper: Clipper,
        settings: GuardSettings,
        on_event: OnEvent | None,
        *,
        has_own_rule: bool,
    ) -> None:
        self.settings = settings
        self.observer: GuardObserver | None = None
        self.log = GuardLog()
        self.has_own_rule = has_own_rule
        self._runtime = get_runtime(clipper)
        self._on_event = on_event
        self._undos: list[Undo] = []
        self._arguments: tuple[Any, ...] = ()
        """The arguments of `_start` for the current run, which a resume uses again."""

    def start(
        self, attachment: Attachment, *, watches_inputs: bool, watches_losses: bool = False
    ) -> None:
        """Guard the attachment's steps. The weights of the next one are the first to be trusted.

        The flags say which hooks to put on the model. A trainer may supply the same things itself.
        """
        self.stop()
        self.choose_default_rule(attachment)
        training = find_training_state(attachment)
        ranks = RankGroup(training.device())
        self._start(attachment.innermost(), training, ranks, watches_inputs, watches_losses)

    def choose_default_rule(self, attachment: Attachment) -> None:
        """Give a run without a rule the default one for its optimizers.

        A schedule such as `OneCycleLR` may give them momentum later, and the rule then follows.
        """
        if self.has_own_rule:
            return
        runtime, innermost = attachment.runtime, attachment.innermost()
        optimizers = find_training_state(attachment).optimizers
        has_momentum = _has_momentum(optimizers)
        if is_default_rule(repr(runtime.rule)) and not runtime.metrics()["steps"]:
            runtime.rule = make_guard_rule(None, has_momentum=has_momentum)

        def follow_momentum() -> None:
            if _has_momentum(optimizers):
                if runtime.rule == make_guard_rule(None, has_momentum=False):
                    runtime.rule = make_guard_rule(None)
                innermost.before_clipping = None

        innermost.before_clipping = None if has_momentum else follow_momentum

    def stop(self, *, restores: bool = True) -> None:
        """Free the snapshots. With `restores`, first use them to remove any corruption."""
        if self.observer is None:
            return
        try:
            self.observer.close(restores=restores)
        finally:
            self.observer, self._arguments = None, ()
            undo_all(self._undos)
            self._runtime.has_guard = False
            self._runtime.losses.clear()

    def restart(self, log: GuardLog) -> None:
        """Go on with another log and no snapshots, since the weights are being replaced."""
        arguments = self._arguments
        self.stop(restores=False)
        self.log = log
        if arguments:
            self._start(*arguments)

    def before_saving(self) -> None:
        if self.observer is not None:
            self.observer.before_saving()

    def state_dict(self, clipper_state: object) -> dict[str, Any]:
        return SavedGuard(repr(self._runtime.rule), clipper_state, self.log).dump()

    def load_state_dict(self, state: object, load_clipper: Callable[[Any], None]) -> None:
        saved = SavedGuard.load(state)
        if not self.has_own_rule and saved.rule_text not in (None, repr(self._runtime.rule)):
            self._runtime.load_with_rule(saved.rule(), saved.first_clipper())
        load_clipper(saved.clipper)
        self.restart(saved.log)

    def _start(
        self,
        attachment: Attachment,
        training: TrainingState,
        ranks: RankGroup,
        watches_inputs: bool,
        watches_losses: bool,
    ) -> None:
        settings = self.settings
        if settings.recovery is not None and (problem := training.why_it_cannot_roll_back()):
            warn(f"{problem}: recovery is off, and steps are still clipped and bounded")
            settings = settings._replace(recovery=None)
        if settings.recovery is not None:
            prepare_folder(settings.recovery.folder)
        if not (training.has_learning_rates() and can_find_replicas()):
            settings = settings._replace(limits_lr=False)
        self.log.on_event = self._on_event
        self.log.is_first_process = not has_other_ranks() or dist.get_rank() == 0
        self.observer = GuardObserver(self._runtime, training, ranks, settings, self.log)
        self._arguments = attachment, training, ranks, watches_inputs, watches_losses
        self.observer.add_hooks(watches_inputs=watches_inputs, watches_losses=watches_losses)
        self._undos.append(replace_attribute(attachment, "observer", self.observer))
        if self._on_event is not None:  # The log passes the monitor's events on among its own.
            self._undos.append(
                replace_attribute(attachment, "on_event", self.log.add_monitor_event)
            )
        self._runtime.has_guard = True
