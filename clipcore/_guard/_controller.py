"""The controller runs around each guarded step. It connects the backend, the log and the policy.

A framework's guard calls `before_step`, runs the clipper and the optimizer, and calls `after_step`,
which does four things:

1. It has the backend send the step's stats to the host.
2. It reads the stats, and passes them to the learning-rate limit, the checks, the policy and the
   log (`read_stats`).
3. It asks the policy for an action (`_decide`), and has the backend carry it out (`_act`). A
   rollback is one such action.
4. It logs the new events, and warns of new findings (`_announce`).

Where reading the stats at once would make the host wait for the device, they are read one step
late. So before it writes to any tensor, the controller reads all stats and inspects the tensors.

Ctrl-C can interrupt any of this. An action is therefore stored before it writes to a tensor, and
each entry point first calls `finish_pending`, so that no rollback stays half done.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from clipcore._engine._diagnostics import WarnsOnce
from clipcore._guard._backend import Backend, PendingStats
from clipcore._guard._learning_rate import LearningRateCut, LearningRateLimit
from clipcore._guard._log import GuardLog
from clipcore._guard._policy import Action, Policy
from clipcore._guard._record import ROLLBACK_CAUSES, Fault
from clipcore._guard._run_checks import RunChecks
from clipcore._guard._settings import THRESHOLDS, GuardSettings
from clipcore._guard._snapshot_store import Snapshot, SnapshotStore
from clipcore._guard._stats import CORRUPT, WRITTEN, StepStats, TensorFlags, WeightStats

_STEPS_TO_EXPECT_A_LOSS = 16
_UPDATES_BEFORE_RESERVING = 3
"""After this many updates the optimizer has its state, and the ranks of one model have met."""
_MIN_SAVED_CHANGE = 0.001
"""A smaller change of the limit's factor can wait until the log is saved for another reason."""


class Controller:
    """Guards one run, from its start or from a resume.

    Args:
        warn_of_findings: Issues the report's warnings, after the log has gained new evidence.

    Attributes:
        last_stats: The stats that the last call of `after_step` or `catch_up` has read.
    """

    def __init__(
        self,
        backend: Backend,
        settings: GuardSettings,
        log: GuardLog,
        warner: WarnsOnce,
        warn_of_findings: Callable[[], None],
    ) -> None:
        self.last_stats: list[StepStats] = []
        self._backend = backend
        self._log = log
        self._warner = warner
        self._warn_of_findings = warn_of_findings
        self._checks = RunChecks(log)
        self._unread_stats: list[PendingStats] = []
        self._unread_weights: tuple[int, Callable[[], Sequence[WeightStats]]] | None = None
        self._step_calls = 0
        self._was_change_finite = True

        # The learning-rate limit
        self._limits_lr = settings.limits_lr
        self._knows_lr_in_advance = self._has_seen_lr = False
        if not self._limits_lr:
            log.record.limit = LearningRateLimit.start_mid_run()

        # Recovery. The policy and the store are None if it is off.
        self._policy: Policy | None = None
        self._store: SnapshotStore | None = None
        if settings.recovery is None:
            log.record.cut = LearningRateCut()
        else:
            self._policy = Policy(settings.recovery, log.record)
            self._store = SnapshotStore(backend, settings.recovery.folder, warner)
        self._pending: tuple[Action, Policy] | None = None
        """An unfinished action is stored here, with the policy as it will be afterwards."""
        self._new_snapshot: Snapshot | None = None
        """A snapshot waits here for one step, until it is checked for corruption."""
        self._local_flags = TensorFlags.NONE
        """This rank has raised these flags, and has not yet shared them with the others."""
        self._needs_inspection = False
        """A non-finite step sets this, as it may have left the tensors corrupt."""
        self._has_begun = self._has_reserved = self._has_seen_loss = False
        self._steps_before_loss = 0
        self._nonfinite_in_a_row = 0
        """This count includes non-finite updates, and unlike the policy's no action resets it."""

    @property
    def can_roll_back(self) -> bool:
        return self._policy is not None and self._policy.trusted is not None

    @property
    def is_probing(self) -> bool:
        """Return True while the limit knows nothing, so the host has to wait for the next step."""
        return self._limits_lr and self._log.record.limit.is_probing()

    @property
    def needs_predicted_fall(self) -> bool:
        """Return True if the next step should measure its predicted fall."""
        return self._limits_lr and self._log.record.limit.is_measurement_due()

    # Each step

    def before_step(self, lr: float | None = None) -> None:
        """Set the factor on the learning rate. The first call also takes the first snapshot.

        Args:
            lr: The step's scheduled learning rate, if the host knows it in advance.
        """
        self.finish_pending()
        self._knows_lr_in_advance = lr is not None
        if lr is not None:
            self._follow_schedule(lr)
        if self._policy is not None and not self._has_begun:
            self._act(self._policy, Action("accept"))
            self._has_begun = True
        self._backend.set_lr_factor(self._log.record.rate_factor)

    def after_step(self, *, can_wait: bool) -> None:
        """Learn from a step, and take a snapshot or roll back if the policy says so.

        Args:
            can_wait: True if the host may wait for the device. Otherwise the controller learns
                from the step before this one.
        """
        self.finish_pending()
        self._check_new_snapshot()
        self._unread_stats.append(self._backend.send_stats(self._local_flags))
        self._local_flags = TensorFlags.NONE
        self.last_stats = []
        self.read_stats(leave=0 if can_wait or self.is_probing else 1)
        self._measure_weights_for_report(can_wait)
        if (policy := self._policy) is not None:
            if not self._has_reserved and policy.update_count >= _UPDATES_BEFORE_RESERVING:
                self._reserve_memory(policy)
            if policy.trusted is not None and (action := self._decide(policy)) is not None:
                self._act(policy, action)
        self._announce()
        if self._nonfinite_in_a_row >= THRESHOLDS.unexplained_nonfinite_steps:
            self._abort_if_corrupt_without_snapshot()

    def read_stats(self, leave: int = 0) -> None:
        """Read and learn from the stats of all steps so far, except the last `leave` of them."""
        while len(self._unread_stats) > leave:
            # The stats leave the queue only once they are read, as Ctrl-C may interrupt the wait.
            stats = self._unread_stats[0].read()
            pending = self._unread_stats.pop(0)
            self.last_stats.append(stats)
            # A weight may hold inf on purpose, so only a change that turns non-finite matters.
            is_change_finite = math.isfinite(stats.weight_change)
            may_have_nan_weights = self._was_change_finite and not is_change_finite
            self._was_change_finite = is_change_finite

            self.update_lr_limit(stats)
            self._checks.observe(stats)
            if self._policy is not None:
                self._needs_inspection |= may_have_nan_weights or stats.has_nonfinite_gradients
                self._policy.observe(stats)
                self._has_seen_loss |= stats.loss is not None
                self._steps_before_loss += not self._has_seen_loss
                if stats.steps or stats.was_dropped:
                    in_a_row = self._nonfinite_in_a_row + 1
                    self._nonfinite_in_a_row = in_a_row if stats.nonfinite_steps else 0
            find_origin = functools.partial(pending.find_nan, stats)
            self._log.add_step(stats, find_origin, may_have_nan_weights)

    def _decide(self, policy: Policy) -> Action | None:
        """Ask the policy for an action.

        If it wants more than a regular snapshot, or a step was non-finite, the stats alone are not
        enough. The controller then inspects the tensors on all ranks, and asks again.
        """
        action = policy.decide(self._backend.clock())
        is_routine = action is None or action.kind == "snapshot"
        if is_routine and not self._needs_inspection:
            return action
        self._inspect_all_ranks(policy)
        return policy.decide(self._backend.clock())

    def _act(self, policy: Policy, action: Action) -> None:
        """Take the snapshot that the action needs, and then carry it out."""
        assert self._store is not None
        clock = self._backend.clock()
        is_overflow = action.cause == "state" and policy.flags & TensorFlags.NONFINITE_STATE
        policy.prepare(action, clock)
        snapshot = None
        if action.kind in ("snapshot", "accept") or (action.can_be_undone and not action.is_fatal):
            snapshot = self._store.take(policy.trusted)
            # Without memory for the abandoned state, a rollback only cannot be undone.
            if snapshot is None and action.kind != "roll back":
                policy.forget_snapshots()
                return
        if action.kind == "snapshot":
            self._new_snapshot = snapshot
            policy.min_interval = self._store.measure_min_interval()

        self._pending = action, policy.after(action, clock, snapshot)
        self.finish_pending()  # A rollback or a repair writes to the tensors here.

        if self._store.has_given_up:
            policy.forget_snapshots()
        # The report has advice of its own for an optimizer's state that overflows in float16.
        if is_overflow and self._backend.has_float16_state():
            fault = self._log.record.faults.get("float16 state") or Fault(self._backend.step())
            self._log.set_fault("float16 state", fault)
        if action.kind == "repair":  # The user's write has stayed, and no rollback may cross it.
            self._act(policy, Action("accept"))
        if action.is_fatal:
            self._abort_after_last_rollback(policy)

    def finish_pending(self) -> None:
        """Carry out the pending action, if there is one. This is where a rollback happens.

        Every line can be repeated, so a call after an interrupt finishes the work. The exception is
        an interrupt while ranks exchange the parts of a snapshot, after which `restore` raises.
        """
        if self._pending is None or self._policy is None:
            return
        action, updated_policy = self._pending
        if action.source is not None:
            self._backend.restore(action.source.contents, only_corrupt=action.kind == "repair")
        if action.kind != "snapshot":
            self._backend.accept()  # The guard's own write must not be taken for the user's.
        self._policy.apply(updated_policy)
        self._log.needs_saving = True
        self._backend.set_lr_factor(self._log.record.rate_factor)
        self._pending = None

    def _announce(self) -> None:
        """Log and warn of what has happened. This comes last, as a warning or hook may raise."""
        self._backend.set_lr_factor(self._log.record.rate_factor)
        self._log.announce()
        if self._log.has_new_evidence:
            self._log.has_new_evidence = False
            self._warn_of_findings()
        if not self._has_seen_loss and self._steps_before_loss >= _STEPS_TO_EXPECT_A_LOSS:
            self._warner.warn_once(
                "no loss",
                "the guard sees no loss, so it rolls back only after NaN or inf, and not when the "
                f"loss rises: {self._backend.loss_advice()}",
            )

    # Between steps

    def catch_up(self, *, may_abort: bool = True) -> None:
        """Wait for the last step, and apply any rollback that is due. All ranks must call this."""
        self.finish_pending()
        self.last_stats = []
        self.read_stats()
        if (policy := self._policy) is not None and policy.trusted is not None:
            self._inspect_all_ranks(policy)
            action = policy.decide(self._backend.clock())
            if action is not None and action.source is not None:
                self._act(policy, action._replace(is_fatal=action.is_fatal and may_abort))
        self._announce()

    def find_corruption(self, *, spares_written: bool) -> Any:
        """Inspect this rank's tensors, at a moment when the other ranks may be elsewhere.

        Args:
            spares_written: True to leave alone a model that someone else has written to.

        Returns:
            The contents of the trusted snapshot if the tensors are corrupt, and otherwise None.
        """
        self.finish_pending()
        if (policy := self._policy) is None or policy.trusted is None:
            return None
        self._inspect_this_rank(policy.trusted)
        flags = policy.flags | self._local_flags
        needs_repair = flags & CORRUPT and not (spares_written and flags & WRITTEN)
        return policy.trusted.contents if needs_repair else None

    def stop_acting(self) -> None:
        """Free the snapshots for good, and restore the full learning rate. Only the log goes on."""
        self._policy = self._store = self._new_snapshot = None
        self._limits_lr = False
        self._log.record.cut = LearningRateCut()
        self._log.record.limit = LearningRateLimit.start_mid_run()
        self._backend.set_lr_factor(1.0)

    # The learning-rate limit

    def update_lr_limit(self, stats: StepStats) -> None:
        """Let the learning-rate limit learn from a step."""
        if not self._limits_lr or self._backend.may_have_unknown_replicas():
            return
        record, limit = self._log.record, self._log.record.limit
        old_factor, was_reported = limit.factor, limit.is_worth_reporting()
        if not self._knows_lr_in_advance and stats.has_moved_weights():
            self._follow_schedule(stats.lr)
        if stats.predicted_fall is not None:  # The limit need not repeat what a cut has done.
            stats = stats._replace(predicted_fall=stats.predicted_fall * record.cut.factor)
        limit.observe(stats)
        if limit.is_worth_reporting() and not was_reported:
            record.add_event(stats.step, "rate_limited", scheduled_rate=limit.rate)
        self._log.needs_saving |= not math.isclose(
            limit.factor, old_factor, rel_tol=_MIN_SAVED_CHANGE
        )

    def _follow_schedule(self, lr: float) -> None:
        if self._limits_lr and lr > 0:
            self._log.record.limit.follow_schedule(lr, is_resumed=not self._has_seen_lr)
            self._has_seen_lr = True

    # Checking the tensors and the memory

    def _inspect_all_ranks(self, policy: Policy) -> None:
        """Bring the policy up to date with all stats, and with the tensors as they are now."""
        assert policy.trusted is not None
        self.read_stats()
        self._inspect_this_rank(policy.trusted)
        policy.flags |= self._backend.combine_flags(self._local_flags)
        self._local_flags = TensorFlags.NONE
        self._needs_inspection = False

    def _inspect_this_rank(self, trusted: Snapshot) -> None:
        self._check_new_snapshot()
        self._local_flags |= self._backend.inspect()
        read_norms = self._backend.summarize_norms()
        self._local_flags |= read_norms().find_corruption(trusted.read_norms())

    def _check_new_snapshot(self) -> None:
        """Check the last step's snapshot for corruption, now that its norms are on the host."""
        snapshot, self._new_snapshot = self._new_snapshot, None
        if snapshot is not None and self._policy is not None and (trusted := self._policy.trusted):
            self._local_flags |= snapshot.read_norms().find_corruption(trusted.read_norms())

    def _measure_weights_for_report(self, can_wait: bool) -> None:
        """Measure the weights now and then, and pass the result to the checks once it is read."""
        self._step_calls += 1
        ready, self._unread_weights = self._unread_weights, None
        if self._checks.is_due(self._step_calls):
            read = self._backend.measure_weights(wants_samples=self._checks.wants_samples)
            if can_wait:
                ready = self._backend.step(), read
            else:
                self._unread_weights = self._backend.step(), read
        if ready is not None:
            step, read = ready
            self._checks.observe_weights(step, read())
            self._log.has_new_evidence = True

    def _reserve_memory(self, policy: Policy) -> None:
        """Allocate the snapshots at their full size, so that a lack of memory shows early."""
        self._has_reserved = True
        if self._store is not None and policy.trusted is not None:
            self._store.reserve()
            if self._store.has_given_up:
                policy.forget_snapshots()

    # Ending a run that cannot be saved

    def _abort_after_last_rollback(self, policy: Policy) -> None:
        self._log.announce()
        record = self._log.record
        rollback = record.events[-1]
        raise FloatingPointError(
            "the guard gave up, because NaN or inf came back after each of "
            f"{policy.settings.max_rollbacks} rollbacks, even with the learning rate multiplied by "
            f"{record.rate_factor:.3g}. The last time, {ROLLBACK_CAUSES[rollback['cause']]}. The "
            f"run is back at step {rollback['to_step']}. Look for the cause in the model, the "
            "optimizer's settings or the data; a weight that holds inf on purpose has to be "
            "excluded from the rule"
        )

    def _abort_if_corrupt_without_snapshot(self) -> None:
        """Raise if NaN in the weights or the optimizer spoils each step, with no way back."""
        if not (self._store and self._store.has_given_up and self._log.nonfinite_steps):
            return
        if (origin := self._log.nonfinite_steps[-1].origin).where in ("weights", "optimizer"):
            raise FloatingPointError(
                f"the last {self._nonfinite_in_a_row} steps had NaN or inf, which began "
                f"{origin.describe()}. The guard had too little memory for a snapshot to roll back "
                "to: resume from a checkpoint"
            )
