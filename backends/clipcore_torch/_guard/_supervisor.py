"""A guard's part in each PyTorch step: it gathers the step's values, and calls the controller."""

import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from clipcore._engine._notices import Notices
from clipcore._errors import warn
from clipcore._guard._controller import Controller
from clipcore._guard._log import GuardLog
from clipcore._guard._settings import GuardSettings
from clipcore._guard._unchecked import Checklist, may_leave_unchecked
from clipcore_torch._attach._internals import stepping_scaler, versions
from clipcore_torch._attach._patching import Undo, undo_all
from clipcore_torch._attach._supervisor import Supervisor
from clipcore_torch._compute._kernels import is_capturing
from clipcore_torch._compute._transfer import OnTheirWay
from clipcore_torch._guard import _internals
from clipcore_torch._guard._backend import RankStats, TorchBackend
from clipcore_torch._guard._hooks import OutputLosses, watch_inputs, watch_losses
from clipcore_torch._guard._peers import Peers, has_other_ranks
from clipcore_torch._guard._step_rate import StepRate
from clipcore_torch._guard._trained import Trained
from clipcore_torch._origin._calls import Calls
from clipcore_torch._origin._inspector import Evidence
from clipcore_torch._params._tensors import StepTensors
from clipcore_torch._runtime._runtime import Runtime

_PLAIN_SETTINGS = {bool, int, float, str, type(None)}
_PATIENCE = datetime.timedelta(seconds=5)
_PATIENCE_IF_CORRUPT = datetime.timedelta(seconds=60)
"""How long a rank waits for its peers at a moment when they need not all come."""


class GuardSupervisor(Supervisor):
    """Guards one run, from its start or from a resume."""

    def __init__(
        self,
        runtime: Runtime,
        trained: Trained,
        peers: Peers,
        settings: GuardSettings,
        log: GuardLog,
    ) -> None:
        self._runtime = runtime
        self._trained = trained
        self._log = log
        self._notices = Notices()
        self._backend = TorchBackend(runtime, trained, peers, settings)
        self._settings = settings
        self._controller = self._new_controller()
        self._first_loss = log.record.first_loss
        self._wrappers_groups: list[Any] = []
        self._has_seen_groups = False
        self._may_be_out_of_step = self._backend.has_peers()
        """After a load in mid-run, snapshots wait until the stats show that all ranks loaded."""
        self._hooks: list[Undo] = []
        self._output_losses: OutputLosses | None = None
        self._rate = StepRate(self._backend, trained, runtime.losses)
        self._rate.objective.is_wanted = self._controller.wants_the_fall
        self._calls = Calls()
        self._is_joining = False
        self._under_way: tuple[RankStats, Evidence] | None = None
        self._unread_uses: tuple[Checklist, OnTheirWay] | None = None
        self._settings_after_step: list[object] = []
        self._forward_passes = 0
        self._usual_passes = self._usual_losses = 0
        """How many forward passes and losses the last step had."""

    def watch_the_losses(self) -> None:
        """Take the loss from the model's outputs, for a loop that may give none."""
        self._output_losses = OutputLosses(self._backend.device, self._rate.objective)
        self._hooks += watch_losses(self._trained.model, self, self._output_losses)

    def watch_the_inputs(self) -> None:
        """Count each call of the model as a micro-batch."""
        self._hooks += watch_inputs(self._trained.model, self, GuardSupervisor._note_call_of_model)

    def note_call(self, function: Callable[..., object] | None, inputs: Any) -> None:
        """Keep a micro-batch, so that a NaN can be traced. Call it before the forward pass."""
        backend = self._backend
        if is_capturing(backend.device):
            self._rate.objective.is_wanted = False
            return
        self.note_wrapper(_internals.running_ddp())
        self._forward_passes += 1
        if self._forward_passes == 2 * self._usual_passes + 2:
            self._check_a_loop_that_does_not_step()
        if backend.recovers and backend.buffers is not None:
            backend.buffers.before_forward()
        self._calls.add(function, inputs, backend.device)

    def note_wrapper(self, wrapper: object) -> None:
        """Take note of a module around the model, through which the loop calls it."""
        if isinstance(wrapper, DistributedDataParallel):
            self._is_joining |= _internals.is_joining(wrapper)
            self._wrappers_groups = [wrapper.process_group]

    def note_loss(self, loss: object) -> None:
        """Call it after the user has given a loss. A loop may skip the step if that is NaN."""
        self._rate.objective.watch_loss(loss)
        losses = self._runtime.losses.observed()
        if len(losses) <= self._usual_losses or not self._usual_losses:
            return
        # Until the second step it is not known whether other ranks train the same model.
        if self._backend.has_peers() or (
            has_other_ranks() and not self._backend.peers.is_search_over
        ):
            if len(losses) == 2 * self._usual_losses + 2:
                self._check_a_loop_that_does_not_step()
        elif not any(loss.isfinite() for loss in losses[-2:]):
            self.begin(None, None)
            self.end(True, was_clipped=False)

    def note_scaler(self, scaler: object) -> None:
        self._trained.scaler = scaler

    def before_saving(self) -> None:
        if self._under_way is None and not self._is_joining:
            self._controller.catch_up()

    def close(self, *, restores: bool) -> None:
        """Take the hooks off. If it `restores`, no known corruption is left in the model."""
        try:
            self._controller.finish_pending()
            if restores:
                self._restore_if_corrupt(is_closing=True)
        finally:
            self._backend.streams.finish()
            self._backend.uncleared.remove_hook()
            self._runtime.checklist = None
            undo_all(self._hooks)

    # A step

    def begin(self, tensors: StepTensors | None, closure_loss: object) -> None:
        backend, trained = self._backend, self._trained
        if tensors is not None:
            backend.peers.device = tensors.device
        if is_capturing(backend.device):
            if not backend.recovers:
                self._rate.factor = backend.rate_factor
                return
            raise RuntimeError(
                "a CUDA graph cannot hold a step that may roll back: pass recover=False"
            )
        self._stop_acting_under_join()
        if trained.scaler is None and trained.has_loss_scale():
            trained.scaler = stepping_scaler()
        if backend.acts and not self._has_seen_groups:
            self._join_known_groups(tensors)
        backend.streams.before_writing()
        rate = trained.rate()
        if self._may_be_out_of_step:
            backend.set_rate_factor(self._log.record.rate_factor)
        else:
            # Pipeline stages may have different learning rates, and all have to decide alike.
            is_shared = tensors is not None and not tensors.ops.ranks.has_stages
            self._controller.before_step(rate if is_shared and isinstance(rate, float) else None)
        if self._controller.can_roll_back:
            backend.writes.before_update()

        losses = self._runtime.losses
        losses.observe_if_none(closure_loss)
        losses.observe_if_none(self._output_losses and self._output_losses.take_mean())
        own = RankStats(*losses.total_and_count(), rate=rate)
        if tensors is None:
            own.has_bad_gradients = own.was_dropped = 1.0
        else:
            self._usual_passes = self._forward_passes
            self._usual_losses = max(own.loss_count, 1)
            self._rate.begin(tensors, own, is_probing=self._controller.is_probing)
            self._choose_updates_to_check(tensors)
            backend.steps += 1
            backend.owners = tensors.owners
            backend.uncleared.before_step(backend.steps, tensors.owners, tensors.grads)
            if (loss_scale := trained.loss_scale()) is not None:
                own.loss_scale = loss_scale
        self._forward_passes = 0
        self._rate.objective.forget()
        evidence = Evidence(
            self._calls.take(),
            losses.observed(),
            has_loss_scale=tensors is None or trained.has_loss_scale(),
            keeps_bad_gradients=self._runtime.policy.on_bad_step == "keep",
        )
        self._under_way = own, evidence

    def around_update(self, optimizers: Sequence[Optimizer], undos: list[Undo]) -> None:
        groups = {id(group): group for each in optimizers for group in each.param_groups}
        self._rate.apply_to(groups.values(), undos)
        if self._backend.recovers:
            before = [(group, dict(group)) for group in groups.values()]
            undos.append(functools.partial(self._note_state_in_groups, before))

    def end(self, skip: bool | Tensor, *, was_clipped: bool) -> None:
        backend, runtime = self._backend, self._runtime
        backend.inspector.tidy_up()
        if self._under_way is None:
            self._controller.finish_pending()
            self._log.announce()
            return
        (own, evidence), self._under_way = self._under_way, None
        runtime.losses.forget()
        if was_clipped:
            for name, value in runtime.stats_of_last_step().items():
                setattr(own, name, value)
        self._rate.end(own)
        own.share_far_over, own.was_skipped = runtime.share_far_over(), skip
        # Nothing is queued behind a step that the host knows to be skipped. `on_event` has waited
        # already, but may be on one rank alone, and all ranks have to read at the same step.
        has_waited = self._log.on_event is not None and not backend.has_peers()
        can_wait = _runs_in_step_with_the_host(backend.device) or skip is True or has_waited
        can_wait |= self._controller.is_probing
        can_wait |= self._may_be_out_of_step or backend.may_have_unknown_replicas()
        self._may_be_out_of_step = False
        self._read_uses()
        with torch.no_grad():
            backend.end_step(own, evidence, can_wait=can_wait)
            self._controller.after_step(can_wait=can_wait)
        for stats in self._controller.last_stats:
            backend.checks.observe_stats(stats)
        self._settings_after_step = self._settings_of_groups()
        self._rate.objective.is_wanted = self._controller.wants_the_fall
        if was_clipped and backend.acts and not backend.peers.is_search_over:
            self._join(backend.peers.groups_of_replicas(own.norm))
            if backend.peers.is_search_over:
                self._log.is_first_process = backend.peers.rank == 0

    def _join_known_groups(self, tensors: StepTensors | None) -> None:
        """A step that a GradScaler has dropped does not show how the tensors are sharded."""
        groups = [*self._trained.process_groups(), *self._wrappers_groups]
        if tensors is not None and tensors.sharding is not None:
            groups += [*tensors.sharding.groups, tensors.sharding.stages]
        self._has_seen_groups = tensors is not None
        if has_other_ranks() and not self._may_be_out_of_step:
            self._join(groups)
        self._rate.note_known_peers()

    def _join(self, groups: Sequence[Any]) -> None:
        """With new peers the policy starts anew, since each has so far seen only its own losses."""
        if not groups:
            return
        self._controller.read_stats()
        if self._backend.peers.join(groups):
            self._log.record.first_loss = self._first_loss
            self._backend.streams.finish()
            self._controller = self._new_controller()

    def _new_controller(self) -> Controller:
        diagnose = self._runtime.follow_guard(self._log)
        return Controller(self._backend, self._settings, self._log, self._notices, diagnose)

    def _choose_updates_to_check(self, tensors: StepTensors) -> None:
        runtime, checks, ranks = self._runtime, self._backend.checks, tensors.ops.ranks
        runtime.checklist = runtime.uses = None
        rates = [rate * self._rate.factor for rate in self._trained.rates_on_the_host()]
        # Only a run that can roll back can afford an update that the bound has missed.
        is_all_well = self._controller.can_roll_back and self._log.record.cut.factor == 1
        # Pipeline stages share a collective in each bound, and would leave out different ones.
        if (
            not (is_all_well and rates and may_leave_unchecked(runtime.bound_rule))
            or ranks.has_stages
        ):
            checks.check_all()
            return
        if self._settings_of_groups() != self._settings_after_step:
            checks.check_all()
        if ranks.has_shards:  # Which gradients are None may differ between the ranks.
            is_stepped = [param.requires_grad for param in tensors.owners]
        else:
            is_stepped = [grad is not None for grad in tensors.grads]
        runtime.checklist = checks.checklist(rates, is_stepped)

    def _read_uses(self) -> None:
        """Send this step's uses of the bound on their way, and take note of the last step's."""
        runtime = self._runtime
        earlier, self._unread_uses = self._unread_uses, None
        if runtime.checklist is not None and runtime.uses is not None:
            self._unread_uses = runtime.checklist, OnTheirWay([runtime.uses])
        runtime.checklist = runtime.uses = None
        if earlier is not None:
            self._backend.checks.observe(earlier[0], *earlier[1].read())

    def _settings_of_groups(self) -> list[object]:
        return [
            (key, value if type(value) in _PLAIN_SETTINGS else _comparable(value))
            for optimizer in self._trained.optimizers
            for group in optimizer.param_groups
            for key, value in group.items()
            if key not in ("params", "param_names", "lr")
        ]

    def _note_state_in_groups(self, groups: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
        for group, before in groups:
            changed = {key for key, value in group.items() if before.get(key) is not value}
            self._trained.keys_of_state_in_groups |= changed - {"params", "lr"}

    def _note_call_of_model(self, inputs: Any) -> None:
        self.note_call(self._backend.inspector.model.forward, inputs)

    def _check_a_loop_that_does_not_step(self) -> None:
        """If the model is changing all the same, it has passed to another optimizer and guard."""
        if self._under_way is None:
            with torch.no_grad():
                self._restore_if_corrupt(is_closing=False)

    def _restore_if_corrupt(self, *, is_closing: bool) -> None:
        """The peers may be elsewhere, so a rank that cannot meet them repairs what it can alone."""
        backend, controller = self._backend, self._controller
        if not backend.has_peers():
            controller.read_stats()
        snapshot = controller.find_corruption(spares_written=not is_closing)
        if not backend.has_peers():
            can_roll_back = snapshot is not None
        else:
            is_needed = backend.has_shares and (snapshot is not None or is_closing)
            patience = _PATIENCE if snapshot is None else _PATIENCE_IF_CORRUPT
            can_roll_back = is_needed and backend.peers.meet(patience)
        if can_roll_back:
            controller.catch_up(may_abort=False)
        elif snapshot is not None and not backend.repair_alone(snapshot):
            warn(
                "this rank's weights or optimizer state hold NaN, inf or huge values. The other "
                "ranks keep a part of the snapshot, and did not come to restore them: call "
                "guard.remove() on every rank, before destroy_process_group()"
            )
        self._log.announce()

    def _stop_acting_under_join(self) -> None:
        backend = self._backend
        self._is_joining |= _internals.is_joining(self._trained.model)
        if not (self._is_joining and backend.acts):
            return
        has_recovered = backend.recovers
        backend.recovers = backend.acts = self._rate.objective.is_wanted = False
        self._controller.stop_acting()
        if has_recovered:
            self._notices.warn_once(
                "join",
                "under DDP's join the ranks take different numbers of steps, so they cannot roll "
                "back together: recovery is off, and steps are still clipped and bounded",
            )


def _runs_in_step_with_the_host(device: torch.device) -> bool:
    """Whether a step's results can be read without waiting for the device."""
    return device.type == "cpu"


def _comparable(setting: object) -> object:
    """Something that equals its earlier self if the setting has not changed. It reads no tensor."""
    if isinstance(setting, int | float | str | None):
        return setting
    if isinstance(setting, list | tuple):
        return [*map(_comparable, setting)]
    return id(setting), versions([setting]) if isinstance(setting, Tensor) else None
