"""A guard's part in each step: it gathers the step's values, and calls the core's controller.

`begin` runs before clipping, `before_update` before the optimizer steps, and `end` after the update
is bounded. A step's rollback happens inside `end`, where `Controller.after_step` calls the backend.
"""

import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from clipcore._engine._diagnostics import NormWarnings
from clipcore._errors import warn
from clipcore._guard._controller import Controller
from clipcore._guard._log import GuardLog
from clipcore._guard._settings import GuardSettings
from clipcore._guard._unchecked_updates import UpdateSelection, may_leave_unchecked
from clipcore_torch._attach._attachment import StepObserver
from clipcore_torch._attach._bounding import UpdateBound
from clipcore_torch._attach._internals import Undo, find_stepping_scaler, undo_all, versions
from clipcore_torch._compute._arrays import is_capturing
from clipcore_torch._guard import _internals
from clipcore_torch._guard._backend import RankStats, TorchBackend
from clipcore_torch._guard._hooks import InputHook, LossHook, add_hook
from clipcore_torch._guard._learning_rate import LearningRateScaler
from clipcore_torch._guard._rank_group import RankGroup, has_other_ranks
from clipcore_torch._guard._training_state import TrainingState
from clipcore_torch._origin import RecordedStep
from clipcore_torch._origin._recording import ForwardRecorder
from clipcore_torch._params._tensors import StepTensors
from clipcore_torch._runtime import Runtime
from clipcore_torch._runtime._host_queue import HostQueue

_PLAIN_SETTINGS = {bool, int, float, str, type(None)}

# A rank waits this long for the others, at a moment when they need not all come.
_TIMEOUT = datetime.timedelta(seconds=5)
_TIMEOUT_IF_CORRUPT = datetime.timedelta(seconds=60)


class GuardObserver(StepObserver):
    """Guards one run, from its start or from a resume."""

    def __init__(
        self,
        runtime: Runtime,
        training: TrainingState,
        ranks: RankGroup,
        settings: GuardSettings,
        log: GuardLog,
    ) -> None:
        self._runtime = runtime
        self._training = training
        self._ranks = ranks
        self._settings = settings
        self._log = log
        self._warnings = NormWarnings()
        self._backend = TorchBackend(runtime, training, ranks, settings)
        self._controller = self._new_controller()
        self._lr_scaler = LearningRateScaler(self._backend, training, runtime.losses)
        self._objective = self._lr_scaler.objective
        self._objective.is_wanted = self._controller.needs_predicted_fall
        self._hook_undos: list[Undo] = []
        self._loss_hook: LossHook | None = None
        self._micro_batches = ForwardRecorder()

        self._first_loss = log.record.first_loss
        self._ddp_groups: list[Any] = []
        self._has_seen_groups = False
        self._is_under_join = False
        self._may_be_out_of_step = self._backend.has_peers()
        """After a load in mid-run, snapshots wait until the stats show that all ranks loaded."""

        self._running: tuple[RankStats, RecordedStep, UpdateSelection | None] | None = None
        """What `begin` has gathered of the step that is under way."""
        self._bound_usages = HostQueue()
        self._settings_after_step: list[object] = []
        self._forward_passes = 0
        # A loop that has far more of these than in its last step has stopped stepping.
        self._usual_passes = self._usual_losses = 0

    # One step

    def begin(self, tensors: StepTensors | None, closure_loss: object) -> UpdateSelection | None:
        backend, training = self._backend, self._training
        if tensors is not None:
            self._ranks.device = tensors.device
        if is_capturing(self._ranks.device):
            if backend.recovers:
                raise RuntimeError(
                    "a CUDA graph cannot hold a step that may roll back: pass recover=False"
                )
            self._lr_scaler.factor = backend.lr_factor
            return None
        self._is_under_join |= _internals.is_joining(training.model)
        if self._is_under_join and backend.acts:
            self._stop_acting_under_join()
        if training.scaler is None and training.has_loss_scale():
            training.scaler = find_stepping_scaler()
        if backend.acts and not self._has_seen_groups:
            self._add_known_ranks(tensors)
        controller = self._controller  # Adding ranks replaces it.
        backend.streams.before_writing()

        lrs = training.lrs_on_host()
        lr = max(lrs) if lrs else training.first_lr()
        if self._may_be_out_of_step:
            backend.set_lr_factor(self._log.record.rate_factor)
        else:
            # Pipeline stages may have different learning rates, and all have to decide alike.
            is_shared = tensors is not None and not tensors.ops.ranks.has_stages
            controller.before_step(lr if is_shared and isinstance(lr, float) else None)
        if controller.can_roll_back:
            backend.writes.measure_before()

        losses = self._runtime.losses
        if losses.source is not None:
            losses.add_script_step(losses.source())
        losses.add_if_empty(closure_loss)
        losses.add_if_empty(self._loss_hook and self._loss_hook.take_mean())
        stats = RankStats(losses.total(), len(losses.values), lr=lr)
        selection = None
        if tensors is None:
            stats.has_nonfinite_gradients = stats.was_dropped = 1.0
        else:
            self._usual_passes = self._forward_passes
            self._usual_losses = max(stats.loss_count, 1)
            self._lr_scaler.begin(tensors, stats, is_probing=controller.is_probing)
            selection = self._choose_updates_to_check(tensors, lrs)
            backend.steps += 1
            backend.owners = tensors.owners
            backend.uncleared.before_step(backend.steps, tensors.owners, tensors.grads)
            if (loss_scale := training.loss_scale()) is not None:
                stats.loss_scale = loss_scale
        self._forward_passes = 0
        self._objective.clear()
        recorded_step = RecordedStep(
            self._micro_batches.take(),
            losses.values[:],
            has_loss_scale=tensors is None or training.has_loss_scale(),
            keeps_nonfinite_gradients=self._runtime.nonfinite_policy.on_nonfinite == "keep",
        )
        self._running = stats, recorded_step, selection
        return selection

    def before_update(self, optimizers: Sequence[Optimizer], undos: list[Undo]) -> None:
        groups = {id(group): group for each in optimizers for group in each.param_groups}
        if self._lr_scaler.factor < 1:
            self._lr_scaler.scale_groups(groups.values(), undos)
        if self._backend.recovers:
            before = [(group, dict(group)) for group in groups.values()]
            undos.append(functools.partial(self._training.find_state_in_groups, before))

    def end(self, skip: bool | Tensor, bound: UpdateBound | None = None) -> None:
        backend, controller, ranks = self._backend, self._controller, self._ranks
        backend.nan_tracer.undo_replay()
        if self._running is None:
            controller.finish_pending()
            self._log.announce()
            return
        (stats, recorded_step, selection), self._running = self._running, None
        self._runtime.losses.clear()
        if not stats.was_dropped:
            self._add_clipper_stats(stats)
        self._lr_scaler.end(stats)
        stats.share_far_over = self._runtime.share_far_over()
        stats.was_skipped = skip
        if bound is not None:
            stats.was_bounded = bound.was_bounded
        if bound is not None or self._bound_usages.sent:
            self._track_bound_usages(selection, bound)

        can_wait = self._can_wait(skip)
        self._may_be_out_of_step = False
        with torch.no_grad():
            backend.end_step(stats, recorded_step, can_wait=can_wait)
            controller.after_step(can_wait=can_wait)  # This is where a run is rolled back.

        for step_stats in controller.last_stats:
            backend.update_checks.observe_stats(step_stats)
        self._settings_after_step = self._list_group_settings()
        self._objective.is_wanted = controller.needs_predicted_fall
        if not stats.was_dropped and backend.acts and not ranks.is_search_over:
            self._add_ranks(ranks.find_replicas(stats.norm))
            if ranks.is_search_over:
                self._log.is_first_process = ranks.rank == 0

    def _add_clipper_stats(self, stats: RankStats) -> None:
        """Add the gauges of the clipper's last step. Those on a device stay there."""
        rule = self._runtime.resolved_rule
        gauges: Any = self._runtime.current_state().gauges
        # The state holds NaN and inf as negative codes.
        if isinstance(gauges, np.ndarray):
            gauges = gauges.tolist()
            is_nonfinite: Any = [value < 0 for value in gauges]
        else:
            is_nonfinite = gauges < 0
        index = rule.metric_names.gauges.index
        stats.has_nonfinite_gradients = is_nonfinite[index("norm")]
        stats.norm = gauges[index("norm")]
        if (clip_factor := self._runtime.losses.clip_factor) is not None:
            stats.norm = stats.norm / clip_factor  # The policy needs to see a norm that grows.
        stats.clipped_norm = gauges[index("clipped_norm")]
        if rule.needs.update:
            stats.update_ratio = gauges[index("update_ratio")]
            stats.has_nonfinite_update = is_nonfinite[index("update_ratio")]

    def _can_wait(self, skip: bool | Tensor) -> bool:
        """Return whether to read this step's stats at once, rather than a step later."""
        # Nothing is queued behind a step that the host knows to be skipped.
        if _is_synchronous(self._ranks.device) or skip is True:
            return True
        # `on_event` has made the host wait already. But it may be on one rank alone, and all ranks
        # have to read at the same step.
        if self._log.on_event is not None and not self._backend.has_peers():
            return True
        is_starting = self._controller.is_probing or self._may_be_out_of_step
        return is_starting or self._backend.may_have_unknown_replicas()

    # Leaving updates unchecked while they are far below their bound

    def _choose_updates_to_check(
        self, tensors: StepTensors, lrs: list[float]
    ) -> UpdateSelection | None:
        checks, ranks = self._backend.update_checks, tensors.ops.ranks
        # Only a run that can roll back can afford an update that the bound has missed.
        is_healthy = self._controller.can_roll_back and self._log.record.cut.factor == 1
        may_skip_checks = is_healthy and lrs and may_leave_unchecked(self._runtime.resolved_rule)
        # Pipeline stages share a collective in each bound, and would leave out different ones.
        if not may_skip_checks or ranks.has_stages:
            checks.check_all()
            return None
        if self._list_group_settings() != self._settings_after_step:
            checks.check_all()
        if ranks.has_shards:  # The ranks may differ in which gradients are None.
            is_stepped = [param.requires_grad for param in tensors.owners]
        else:
            is_stepped = [grad is not None for grad in tensors.grads]
        return checks.select([lr * self._lr_scaler.factor for lr in lrs], is_stepped)

    def _track_bound_usages(
        self, selection: UpdateSelection | None, bound: UpdateBound | None
    ) -> None:
        """Send how much of its bound each update used, and take in the last step's values."""
        queue = self._bound_usages
        if selection is not None and bound is not None and bound.usages is not None:
            queue.add(
                functools.partial(self._backend.update_checks.observe, selection), bound.usages
            )
            queue.send()
            queue.deliver(keep=1)
        else:
            queue.deliver()

    def _list_group_settings(self) -> list[object]:
        return [
            (key, value if type(value) in _PLAIN_SETTINGS else _make_comparable(value))
            for optimizer in self._training.optimizers
            for group in optimizer.param_groups
            for key, value in group.items()
            if key not in ("params", "param_names", "lr")
        ]

    # Between steps

    def add_hooks(self, *, watches_inputs: bool, watches_losses: bool) -> None:
        """Count each call of the model as a micro-batch, or take the loss from its outputs."""
        model = self._training.model
        if watches_losses:
            self._loss_hook = LossHook(self, self._ranks.device, self._objective)
            self._hook_undos += add_hook(model, self._loss_hook)
        if watches_inputs:
            self._hook_undos += add_hook(model, InputHook(self, GuardObserver._before_model_call))

    def before_forward(self, function: Callable[..., object] | None, inputs: Any) -> None:
        """Keep a micro-batch, so that a forward replay of `function` can trace a NaN."""
        backend, device = self._backend, self._ranks.device
        if is_capturing(device):
            self._objective.is_wanted = False
            return
        self.set_wrapper(_internals.find_running_ddp())
        self._forward_passes += 1
        if self._forward_passes == 2 * self._usual_passes + 2:
            self._check_loop_without_steps()
        if backend.recovers and backend.buffers is not None:
            backend.buffers.before_forward()
        self._micro_batches.add(function, inputs, device)

    def observe_loss(self, loss: object) -> None:
        """Take a loss from the user, and notice a loop that skips its step after a NaN loss."""
        self._runtime.losses.add(loss)
        self._objective.watch_loss(loss)
        losses = self._runtime.losses.values
        if len(losses) <= self._usual_losses or not self._usual_losses:
            return
        # Until the second step it is not known whether other ranks train the same model.
        if self._backend.has_peers() or (has_other_ranks() and not self._ranks.is_search_over):
            if len(losses) == 2 * self._usual_losses + 2:
                self._check_loop_without_steps()
        elif not any(each.isfinite() for each in losses[-2:]):
            self.begin(None, None)
            self.end(True)

    def set_wrapper(self, wrapper: object) -> None:
        """Take note of a module around the model, through which the loop calls it."""
        if isinstance(wrapper, DistributedDataParallel):
            self._is_under_join |= _internals.is_joining(wrapper)
            self._ddp_groups = [wrapper.process_group]

    def set_scaler(self, scaler: object) -> None:
        self._training.scaler = scaler

    def before_saving(self) -> None:
        if self._running is None and not self._is_under_join:
            self._controller.catch_up()

    def close(self, *, restores: bool) -> None:
        """Take the hooks off. With `restores`, leave no known corruption in the model."""
        try:
            self._controller.finish_pending()
            if restores:
                self._restore_if_corrupt(is_closing=True)
        finally:
            self._backend.streams.finish()
            self._backend.uncleared.remove_hook()
            undo_all(self._hook_undos)

    def _before_model_call(self, inputs: Any) -> None:
        self.before_forward(self._backend.nan_tracer.model.forward, inputs)

    def _check_loop_without_steps(self) -> None:
        """Repair corruption that keeps a loop from stepping, unless others write to the model.

        A model that changes although this guard sees no step has passed to another optimizer.
        """
        if self._running is None:
            with torch.no_grad():
                self._restore_if_corrupt(is_closing=False)

    def _restore_if_corrupt(self, *, is_closing: bool) -> None:
        """Roll back outside a step. A rank that cannot meet the others repairs what it can."""
        backend, controller = self._backend, self._controller
        if not backend.has_peers():
            controller.read_stats()
        snapshot = controller.find_corruption(spares_written=not is_closing)
        if not backend.has_peers():
            can_roll_back = snapshot is not None
        else:
            needs_others = backend.has_divided_snapshots and (snapshot is not None or is_closing)
            timeout = _TIMEOUT if snapshot is None else _TIMEOUT_IF_CORRUPT
            can_roll_back = needs_others and self._ranks.try_barrier(timeout)
        if can_roll_back:
            controller.catch_up(may_abort=False)
        elif snapshot is not None and not backend.repair_alone(snapshot):
            warn(
                "this rank's weights or optimizer state hold NaN, inf or huge values. The other "
                "ranks keep a part of the snapshot, and did not come to restore them: call "
                "guard.remove() on every rank, before destroy_process_group()"
            )
        self._log.announce()

    # Other ranks

    def _add_known_ranks(self, tensors: StepTensors | None) -> None:
        """Add the ranks that wrappers, shards and engines name."""
        groups = [*self._training.process_groups(), *self._ddp_groups]
        if tensors is not None and tensors.sharding is not None:
            groups += [*tensors.sharding.groups, tensors.sharding.stages]
        # A step that a GradScaler has dropped does not show how the tensors are sharded.
        self._has_seen_groups = tensors is not None
        if has_other_ranks() and not self._may_be_out_of_step:
            self._add_ranks(groups)
        self._lr_scaler.count_averaging_ranks()

    def _add_ranks(self, groups: Sequence[Any]) -> None:
        if not groups:
            return
        self._controller.read_stats()
        if self._ranks.extend(groups):
            # The policy starts anew, since each rank has so far seen only its own losses.
            self._log.record.first_loss = self._first_loss
            self._backend.streams.finish()
            self._controller = self._new_controller()

    def _new_controller(self) -> Controller:
        diagnose = self._runtime.diagnosis.follow(self._log)
        return Controller(self._backend, self._settings, self._log, self._warnings, diagnose)

    def _stop_acting_under_join(self) -> None:
        backend = self._backend
        was_recovering = backend.recovers
        backend.recovers = backend.acts = self._objective.is_wanted = False
        self._controller.stop_acting()
        if was_recovering:
            self._warnings.warn_once(
                "join",
                "under DDP's join the ranks take different numbers of steps, so they cannot roll "
                "back together: recovery is off, and steps are still clipped and bounded",
            )


def _is_synchronous(device: torch.device) -> bool:
    """Return whether a step's results can be read without waiting for the device."""
    return device.type == "cpu"


def _make_comparable(setting: object) -> object:
    """Return a value that changes when the setting does, without reading any tensor."""
    if isinstance(setting, int | float | str | None):
        return setting
    if isinstance(setting, list | tuple):
        return [*map(_make_comparable, setting)]
    return id(setting), versions([setting]) if isinstance(setting, Tensor) else None
