"""The policy decides when to take a snapshot, when to trust it, and when to roll back to it.

It touches no tensor. The controller calls it in this order:

1. `observe(stats)` learns from a step.
2. `decide(clock)` returns an `Action`, or None, as it does on most steps.
3. `prepare(action, clock)` gives up the snapshot that the action may overwrite.
4. `after(action, clock, snapshot)` works out the policy's state after the action, on a copy.
5. `apply(copy)` takes that state over, once the backend has done the action.

The policy holds at most two snapshots. A rollback restores the *trusted* one. The other is usually
the newer *candidate*, which becomes trusted if the run stays healthy until the next snapshot,
because damage comes before its symptom. Just after a rollback the other is instead the state that
the rollback abandoned, so that a rollback which does not help can be undone.
"""

import copy
import math
import statistics
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from clipcore._guard._learning_rate import LearningRateCut
from clipcore._guard._loss_tracker import DataJump, LossRise, LossTracker
from clipcore._guard._record import RunRecord
from clipcore._guard._settings import THRESHOLDS, Recovery
from clipcore._guard._snapshot_store import Snapshot
from clipcore._guard._stats import CORRUPT, NONFINITE, WRITTEN, StepStats, TensorFlags


class Action(NamedTuple):
    """What the policy asks the controller to do.

    Attributes:
        kind: One of these.

            - `"snapshot"` takes a new candidate.
            - `"accept"` takes a snapshot and trusts it at once, as at the start of a run or after
              the user has written to the tensors.
            - `"roll back"` restores the trusted snapshot.
            - `"undo"` restores the state that the last rollback abandoned.
            - `"repair"` restores only the corrupt tensors, so that a write by the user stays.
        source: The snapshot to restore, for the last three kinds.
        record: The run's record as it will be after the action, for the last three kinds.
        cause: The key of `ROLLBACK_CAUSES` that explains a rollback, or the one that is undone.
        can_be_undone: True if a rollback first takes a snapshot of the state that it abandons.
        is_fatal: True if the run ends in an error after the rollback.
    """

    kind: Literal["snapshot", "accept", "roll back", "undo", "repair"]
    source: Snapshot | None = None
    record: RunRecord | None = None
    cause: str = ""
    can_be_undone: bool = False
    is_fatal: bool = False


@dataclass
class _RollbackCheck:
    """Checks whether a rollback has helped, by the few steps that follow it.

    Attributes:
        abandoned: The state before the rollback, which comes back if the check fails.
        record_before: The run's record before the rollback.
        loss_to_beat: The loss halfway between the abandoned state's level and the healthy one.
    """

    abandoned: Snapshot
    record_before: RunRecord
    cause: str
    loss_to_beat: float
    has_failed: bool = False
    _steps: int = 0
    _losses: list[float] = field(default_factory=list)

    def observe(self, stats: StepStats) -> bool:
        """Learn from a step, and return True once the rollback has proved to help."""
        if self.cause == "nonfinite":
            self._steps += bool(stats.steps or stats.was_dropped)
            is_complete = self._steps >= THRESHOLDS.nonfinite_steps
            self.has_failed |= stats.has_nonfinite_gradients
        else:
            if stats.loss is not None:
                self._losses.append(stats.loss if math.isfinite(stats.loss) else math.inf)
            is_complete = len(self._losses) >= THRESHOLDS.losses_after_rollback
            self.has_failed |= is_complete and statistics.median(self._losses) > self.loss_to_beat
        return is_complete and not self.has_failed


class Policy:
    """Decides from the stats of each step what a guard does.

    Attributes:
        record: The part of the policy's state that checkpoints hold. `GuardLog` shares it.
        trusted: The snapshot that a rollback restores. It is None before the first step, and for
            good once the snapshot store has given up.
        flags: The writes and the corruption that no action has dealt with yet.
        update_count: How many steps have moved the weights.
        min_interval: With `every="auto"`, snapshots are at least about this many steps apart.
    """

    def __init__(self, settings: Recovery, record: RunRecord) -> None:
        self.settings = settings
        self.record = record
        self.trusted: Snapshot | None = None
        self.flags = TensorFlags.NONE
        self.update_count = 0
        self.min_interval = 0.0
        self._candidate: Snapshot | None = None
        self._last_snapshot_clock = 0
        self._last_stats = StepStats(0)

        self._losses = LossTracker(record.first_loss)
        self._steps_since_loss = 0
        self._rise: LossRise | None = None
        self._jump: DataJump | None = None

        self._nonfinite_in_a_row = 0
        self._patience = 1
        """This multiplies how many non-finite steps a rollback needs. A wasted one doubles it."""

        self._rollback_check: _RollbackCheck | None = None
        self._level_before_rollback = -math.inf
        """A loss well under the healthy level before the last rollback counts as progress."""
        self._loss_count_at_rollback = self._losses_between_rollbacks = 0
        self._useless_rollbacks = 0
        self._has_stood_down = bool(record.find_events("stood_down"))
        """A policy that has stood down ignores the loss, and still recovers from NaN and inf."""

    # 1. Observing a step

    def observe(self, stats: StepStats) -> None:
        self._last_stats = stats
        has_moved = stats.has_moved_weights()
        self.update_count += has_moved
        if stats.loss is not None:
            self._steps_since_loss = 0
        elif self._losses.count:
            self._steps_since_loss += 1
        if stats.flags:
            self.flags |= stats.flags
        # Finite gradients give a non-finite update only if the optimizer's state is corrupt.
        if stats.has_nonfinite_update and not stats.has_nonfinite_gradients:
            self.flags |= TensorFlags.NONFINITE_STATE
        if stats.steps or stats.was_dropped:
            in_a_row = self._nonfinite_in_a_row + 1
            self._nonfinite_in_a_row = in_a_row if stats.has_nonfinite_gradients else 0

        if self._rollback_check is not None:
            if self._rollback_check.observe(stats):
                self._rollback_check = None
        elif (
            stats.loss is not None
            and math.isfinite(stats.loss)
            and not stats.has_nonfinite_gradients
        ):
            self._observe_loss(stats.loss, stats)
        if has_moved:
            record = self.record
            self._losses.observe_update(stats.weight_change, stats.lr * record.rate_factor)
            record.cut = record.cut.follow_schedule(stats.lr, record.limit.factor)

    def _observe_loss(self, loss: float, stats: StepStats) -> None:
        losses = self._losses
        losses.observe_loss(loss, stats.norm)
        if self.record.first_loss is None:
            self.record.first_loss = loss
        if self.flags:  # A write or corruption explains whatever the loss does now.
            return
        if self._jump is not None:
            self._jump.observe(losses)
        if not losses.has_risen():
            self._rise = None
        elif self._rise is not None:
            self._rise.observe(losses.level() - losses.best)
        elif self._jump is None or self._jump.rollback_cause is None:
            self._begin_rise(stats.step)

    def _begin_rise(self, step: int) -> None:
        """Blame a new rise of the loss on the optimizer, or else on the data."""
        losses = self._losses
        self._candidate = None  # The candidate may already hold the damage.
        may_roll_back = not (self._has_stood_down or self._is_out_of_rollbacks())
        if may_roll_back and (blame := losses.explain_rise()):
            height = losses.level() - losses.best
            self._rise = LossRise(height, needs_rollback=blame == "extreme lr")
            return
        self.record.add_event(step, "loss_rose", from_loss=losses.best, to_loss=losses.level())
        first_loss = self.record.first_loss or 0.0
        if self._jump is None and may_roll_back and 0 < losses.best < first_loss - losses.margin:
            usual_norm = 0.0 if losses.usual is None else losses.usual.norm
            self._jump = DataJump(first_loss, losses.best, usual_norm)
        losses.restart()

    # 2. Deciding

    def decide(self, clock: int) -> Action | None:
        """Choose what to do now. This changes nothing, so it can be called again."""
        if (trusted := self.trusted) is None:
            return None
        if self.flags:
            return self._plan_for_flags(trusted)
        # If the loop has stopped giving losses, no snapshot may wait for one.
        if self._have_losses_stopped(clock) and self._is_snapshot_due(clock):
            return Action("snapshot")
        if (check := self._rollback_check) is not None:
            return self._plan_undo(check) if check.has_failed else None
        if self._is_stuck_on_nonfinite_steps(trusted):
            return self._plan_rollback(trusted, "nonfinite")
        if self._jump is not None and self._jump.rollback_cause is not None:
            return self._plan_rollback(trusted, self._jump.rollback_cause)
        if self._rise is not None:
            return self._plan_rollback(trusted, "loss") if self._rise.needs_rollback else None
        if self._is_snapshot_due(clock) and not self._should_delay_snapshot(clock):
            return Action("snapshot")
        return None

    def _plan_for_flags(self, trusted: Snapshot) -> Action:
        """Keep what the user has written, and remove any corruption.

        Corruption is rolled back, unless that would undo a write to the weights. A write to the
        optimizer's state alone does not prevent the rollback.
        """
        if not self.flags & CORRUPT:
            return Action("accept")
        if not self.flags & NONFINITE and self._is_out_of_rollbacks():
            return Action("accept")  # Huge values that keep coming back are intended.
        if self.flags & TensorFlags.WEIGHTS_WRITTEN:
            record = copy.copy(self.record)
            record.add_event(self._last_stats.step, "repaired")
            return Action("repair", trusted, record)
        has_only_nan_weights = (self.flags & CORRUPT) == TensorFlags.NONFINITE_WEIGHTS
        cause = "nonfinite" if has_only_nan_weights else "state"
        return self._plan_rollback(trusted, cause, can_be_undone=False)

    def _plan_rollback(self, trusted: Snapshot, cause: str, can_be_undone: bool = True) -> Action:
        record = copy.copy(self.record)
        record.rollbacks += 1
        record.rollbacks_without_progress += 1
        record.calm_snapshots = 0
        # After a collapse or a dead model the data was at fault, and not the learning rate.
        if cause not in ("collapse", "dead"):
            record.cut = self._compute_cut()
            record.recent_rollbacks += 1
        record.add_event(self._last_stats.step, "rolled_back", to_step=trusted.step, cause=cause)
        is_fatal = cause in ("nonfinite", "state") and self._is_out_of_rollbacks()
        return Action("roll back", trusted, record, cause, can_be_undone, is_fatal)

    def _compute_cut(self) -> LearningRateCut:
        """Return the cut of the learning rate that goes with a rollback.

        One accident is no reason to slow a run, unless a higher learning rate came before it.
        """
        record, rate_cut, lr = self.record, self.settings.rate_cut, self._last_stats.lr
        cut = record.cut
        if rate_cut == 1:
            return cut
        healthy_lr = 0.0 if self._losses.highest is None else self._losses.highest.lr
        if lr * record.rate_factor > THRESHOLDS.high_lr * healthy_lr > 0:
            cut = replace(cut, ceiling=rate_cut * healthy_lr)
        elif record.recent_rollbacks:
            cut = replace(cut, factor=cut.factor * rate_cut)
        return cut.follow_schedule(lr, record.limit.factor)

    def _plan_undo(self, check: _RollbackCheck) -> Action:
        before = check.record_before
        cut = self.record.cut if self._has_stood_down else before.cut
        record = replace(self.record, cut=cut, recent_rollbacks=before.recent_rollbacks)
        record.rollbacks_without_progress = before.rollbacks_without_progress
        record.add_event(self._last_stats.step, "rollback_undone")
        return Action("undo", check.abandoned, record, check.cause)

    def _is_stuck_on_nonfinite_steps(self, trusted: Snapshot) -> bool:
        count = self._nonfinite_in_a_row / self._patience
        # If no update has come since the snapshot, a rollback would change nothing.
        if count < THRESHOLDS.nonfinite_steps or trusted.update_count == self.update_count:
            return False
        has_cause = self._rise is not None or self._losses.explain_nonfinite_steps() is not None
        return has_cause or count >= THRESHOLDS.unexplained_nonfinite_steps

    def _is_out_of_rollbacks(self) -> bool:
        return self.record.rollbacks_without_progress >= self.settings.max_rollbacks

    def _snapshot_interval(self, clock: int) -> int:
        if isinstance(self.settings.every, int):
            return max(self.settings.every, THRESHOLDS.losses_before_trust)
        # The interval doubles with the length of the run, or with the cost of a snapshot.
        first = THRESHOLDS.first_interval
        for_length = (clock // (THRESHOLDS.intervals_per_run * first)).bit_length() - 1
        for_cost = round(math.log2(max(self.min_interval / first, 1)))
        return min(first << max(for_length, for_cost), THRESHOLDS.max_interval)

    def _is_snapshot_due(self, clock: int) -> bool:
        interval, last = self._snapshot_interval(clock), self._last_snapshot_clock
        is_new_interval = clock // interval > last // interval
        is_far_enough = clock - last >= max(interval // 2, THRESHOLDS.losses_before_trust)
        return is_new_interval and is_far_enough and not self._nonfinite_in_a_row

    def _should_delay_snapshot(self, clock: int) -> bool:
        if self._last_stats.loss is not None and self._losses.is_high(self._last_stats.loss):
            return True
        if self._candidate is None or self._is_trusted_too_old(clock):
            return False
        # Where only some steps have a loss, the candidate needs longer to prove itself.
        needed = self._candidate.loss_count + THRESHOLDS.losses_before_trust - 1
        return 0 < self._losses.count < needed

    def _have_losses_stopped(self, clock: int) -> bool:
        max_steps = THRESHOLDS.max_snapshot_age // 2 * self._snapshot_interval(clock)
        return self._steps_since_loss > max_steps

    def _is_trusted_too_old(self, clock: int) -> bool:
        assert self.trusted is not None
        max_steps = THRESHOLDS.max_snapshot_age * self._snapshot_interval(clock)
        return clock - self.trusted.clock > max_steps

    # 3. Preparing for an action

    def prepare(self, action: Action, clock: int) -> None:
        """Keep only one snapshot, so that the action can overwrite the other.

        Before a regular snapshot, the one that stays is the candidate if it has proved healthy.
        """
        candidate, self._candidate = self._candidate, None
        if action.kind in ("accept", "snapshot"):
            self._rollback_check = self._rise = None
        if action.kind != "snapshot":
            return
        self._last_snapshot_clock = clock
        losses, is_too_old = self._losses, self._is_trusted_too_old(clock)
        if self._jump and losses.has_level() and (is_too_old or self._jump.is_over(losses.level())):
            self._jump = None
        is_healthy = self._jump is None and losses.is_near_best()
        if candidate and (is_healthy or is_too_old or self._have_losses_stopped(clock)):
            self._trust(candidate)

    def _trust(self, candidate: Snapshot) -> None:
        """Trust the candidate, and relax what earlier rollbacks have tightened."""
        self.trusted = candidate
        record = self.record
        record.calm_snapshots += 1
        if self._level_before_rollback - candidate.loss_level > self._losses.margin / 2:
            record.rollbacks_without_progress = 0
        if record.calm_snapshots >= THRESHOLDS.snapshots_for_progress:
            record.rollbacks_without_progress = 0
            record.cut = replace(record.cut, ceiling=None)
        if record.calm_snapshots >= THRESHOLDS.snapshots_to_forget:
            record.recent_rollbacks = 0
            self._patience = 1
        cut = record.cut.climb(self.settings.rate_cut)
        record.cut = cut.follow_schedule(self._last_stats.lr, record.limit.factor)

    def forget_snapshots(self) -> None:
        """Stop rolling back, as the store has given up and the old snapshots would grow too old."""
        self.trusted = self._candidate = self._rollback_check = None

    # 4 and 5. Updating the policy for an action

    def after(self, action: Action, clock: int, snapshot: Snapshot | None) -> "Policy":
        """Return a copy of the policy as it will be after an action, which took `snapshot`."""
        updated = copy.copy(self)
        updated.record, updated._losses = copy.copy(self.record), copy.copy(self._losses)
        updated._update(action, clock, snapshot)
        return updated

    def apply(self, updated: "Policy") -> None:
        """Take over the result of `after`. This is safe to repeat, as happens after a Ctrl-C."""
        vars(self.record).update(vars(updated.record))  # The log shares the record.
        vars(self).update(vars(updated), record=self.record)

    def _update(self, action: Action, clock: int, snapshot: Snapshot | None) -> None:
        losses = self._losses
        self._last_snapshot_clock = clock
        if snapshot is not None:
            snapshot = snapshot._replace(
                clock=clock,
                loss_level=-math.inf if action.kind == "accept" else losses.level(),
                loss_count=losses.count,
                update_count=self.update_count,
            )
        match action.kind:
            case "snapshot":
                self._candidate = snapshot
                return
            case "accept":
                self.trusted = snapshot
                self.flags = TensorFlags.NONE
                losses.restart()
            case "repair":
                self.flags &= WRITTEN
            case "roll back":
                self._update_for_rollback(action, abandoned=snapshot)
            case "undo":
                self._update_for_undo(action)
        self._rise = self._jump = None
        self._nonfinite_in_a_row = 0
        if action.record is not None:
            self.record = action.record

        is_useless = self._useless_rollbacks >= THRESHOLDS.max_useless_rollbacks
        is_exhausted = action.cause == "loss" and self._is_out_of_rollbacks()
        if (is_useless or is_exhausted) and not self._has_stood_down:
            self._has_stood_down = True
            self.record.cut = LearningRateCut()
            self.record.add_event(self._last_stats.step, "stood_down")

    def _update_for_rollback(self, action: Action, abandoned: Snapshot | None) -> None:
        assert self.trusted is not None
        losses = self._losses
        level = max(
            losses.best if self._jump is None else self._jump.level, self.trusted.loss_level
        )
        self._rollback_check = None
        if abandoned is not None:
            loss_to_beat = (level + abandoned.loss_level) / 2
            before = copy.copy(self.record)
            self._rollback_check = _RollbackCheck(abandoned, before, action.cause, loss_to_beat)
        if action.cause == "loss":
            # A lower learning rate that does not even delay the next rise is no cure for it.
            between = losses.count - self._loss_count_at_rollback
            was_cut = self.record.cut.factor < 1 and self.record.cut.ceiling is None
            if was_cut and between <= self._losses_between_rollbacks:
                self._useless_rollbacks += 1
            self._loss_count_at_rollback, self._losses_between_rollbacks = losses.count, between
        self._level_before_rollback = level
        self.trusted = self.trusted._replace(update_count=self.update_count)
        self.flags = TensorFlags.NONE
        losses.restart(level)

    def _update_for_undo(self, action: Action) -> None:
        assert self.trusted is not None
        assert self._rollback_check is not None
        self._candidate = self._rollback_check.abandoned
        # The weights differ from the trusted ones again, whatever the count of updates says.
        self.trusted = self.trusted._replace(update_count=-1)
        self._rollback_check = None
        if action.cause == "nonfinite":
            self._patience *= 2
        else:
            self._useless_rollbacks += 1
            self._losses.restart()
