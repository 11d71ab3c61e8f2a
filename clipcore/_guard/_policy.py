"""When to take a snapshot, to trust it and to roll back to it. The policy touches no tensor."""

import copy
import math
import statistics
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from clipcore._guard._data_jump import DataJump
from clipcore._guard._loss_history import Cause, LossHistory
from clipcore._guard._rate_cut import RateCut
from clipcore._guard._record import CAUSES, Record
from clipcore._guard._settings import THRESHOLDS as T
from clipcore._guard._settings import Recovery
from clipcore._guard._snapshots import Snapshot
from clipcore._guard._step_stats import CORRUPT, NONFINITE, WRITTEN, Findings, StepStats


class SnapshotInfo(NamedTuple):
    """A snapshot, and how the run stood when it was taken."""

    snapshot: Snapshot
    clock: int
    level: float
    losses: int
    moves: int
    """How many losses the policy had seen, and how many steps had moved the weights."""


class Action(NamedTuple):
    """What the controller is to do. It then calls `Policy.apply`.

    Attributes:
        kind: `"snapshot"` takes a candidate. `"accept"` takes a snapshot that is trusted at once.
            `"roll back"` and `"undo"` restore all of `source`, and `"repair"` only what is corrupt.
        record: The record as it will be afterwards.
        has_probation: Whether to keep a snapshot of the state that a rollback abandons.
        is_fatal: Whether the run ends in an error afterwards.
    """

    kind: Literal["snapshot", "accept", "roll back", "undo", "repair"]
    source: Snapshot | None = None
    record: Record | None = None
    cause: str = ""
    has_probation: bool = False
    is_fatal: bool = False


@dataclass
class _Rise:
    """A rise of the loss that the optimizer caused, and that may still heal."""

    cause: Cause
    height: float
    losses: int = 0
    is_due: bool = False


@dataclass
class _Probation:
    """The steps after a rollback, which show whether it helped."""

    abandoned: SnapshotInfo
    record_before: Record
    cause: str
    loss_to_beat: float
    losses: list[float] = field(default_factory=list)
    has_failed: bool = False


class Policy:
    """Decides from each step's stats what a guard does. Its clock counts the calls of a step.

    It holds at most two snapshots: the trusted one, and either a newer candidate or the state that
    the last rollback abandoned.
    """

    def __init__(self, settings: Recovery, record: Record) -> None:
        self.settings = settings
        self.record = record
        self.trusted: SnapshotInfo | None = None
        """It is None before the first step, and for good if there is no room for snapshots."""
        self.candidate: SnapshotInfo | None = None
        self.findings = Findings.NONE
        """Those that no action has dealt with yet."""
        self.affordable_interval = 0.0
        """With `every="auto"`, snapshots are at least about this many steps apart."""
        self._losses = LossHistory(record.first_loss)
        self._rise: _Rise | None = None
        self._jump: DataJump | None = None
        self._probation: _Probation | None = None
        self._last: StepStats = StepStats(0)
        self._last_snapshot_at = 0
        self._moves = self._steps_since_a_loss = 0
        self._nonfinite_in_a_row = 0
        self._patience = 1
        """It doubles whenever a rollback shows that the non-finite steps were the data's fault."""
        self._useless = 0
        self._has_stood_down = bool(record.events_of("stood_down"))
        self._level_before_rollback = -math.inf
        self._losses_at_rollback = self._last_survival = 0

    # What the policy is told

    def observe(self, stats: StepStats) -> None:
        self._last = stats
        self._moves += stats.has_moved_weights()
        if stats.loss is not None:
            self._steps_since_a_loss = 0
        elif self._losses.count:
            self._steps_since_a_loss += 1
        self.note(stats.findings)
        if stats.has_bad_update and not stats.has_bad_gradients:
            self.findings |= Findings.NONFINITE_STATE
        if stats.steps or stats.was_dropped:
            self._nonfinite_in_a_row = (self._nonfinite_in_a_row + 1) * stats.has_bad_gradients

        if self._probation is not None:
            self._observe_on_probation(self._probation, stats)
        elif stats.loss is not None and math.isfinite(stats.loss) and not stats.has_bad_gradients:
            self._observe_loss(stats.loss, stats)
        if stats.has_moved_weights():
            self._losses.observe_update(stats.weight_change, stats.rate * self.record.rate_factor)
            self.record.cut = self._following_schedule(self.record.cut)

    def note(self, findings: Findings) -> None:
        if findings:
            self.findings |= findings

    def forget_snapshots(self) -> None:
        """There is no room for new ones, and the old ones would soon be too old to restore."""
        self.trusted = self.candidate = self._probation = None

    def _observe_loss(self, loss: float, stats: StepStats) -> None:
        losses = self._losses
        losses.observe_loss(loss, stats.norm)
        self.record.first_loss = loss if self.record.first_loss is None else self.record.first_loss
        if self.findings:
            return
        if self._jump is not None:
            self._jump.observe(losses)
        if not losses.has_risen():
            self._rise = None
        elif self._rise is not None:
            self._follow_rise(self._rise, losses.level() - losses.best)
        elif self._jump is None or self._jump.cause is None:
            self._begin_rise(stats.step)

    def _begin_rise(self, step: int) -> None:
        losses = self._losses
        self.candidate = None  # Damage comes before its symptom.
        may_roll_back = not (self._has_stood_down or self._is_out_of_rollbacks())
        cause = losses.cause_of_rise() if may_roll_back else None
        if cause is not None:
            self._rise = _Rise(cause, losses.level() - losses.best, is_due=cause == "wild rate")
            return
        self.record.add_event(step, "loss_rose", from_loss=losses.best, to_loss=losses.level())
        first = self.record.first_loss or 0.0
        if self._jump is None and may_roll_back and 0 < losses.best < first - losses.margin:
            self._jump = DataJump(first, losses.best, losses.usual_norm)
        losses.restart()

    def _follow_rise(self, rise: _Rise, height: float) -> None:
        rise.losses += 1
        if rise.losses % T.healing_losses:
            rise.height = max(rise.height, height)
        elif height < rise.height / 2:
            rise.height = height
        else:
            rise.is_due = True

    def _observe_on_probation(self, probation: _Probation, stats: StepStats) -> None:
        if probation.cause == "nonfinite":
            if stats.steps or stats.was_dropped:
                probation.losses.append(0.0)
            probation.has_failed |= stats.has_bad_gradients
            is_over = len(probation.losses) >= T.nonfinite_steps
        else:
            if stats.loss is not None:
                probation.losses.append(stats.loss if math.isfinite(stats.loss) else math.inf)
            is_over = len(probation.losses) >= T.probation_losses
            probation.has_failed |= (
                is_over and statistics.median(probation.losses) > probation.loss_to_beat
            )
        if is_over and not probation.has_failed:
            self._probation = None

    def _following_schedule(self, cut: RateCut) -> RateCut:
        return cut.following_schedule(self._last.rate, self.record.limit.factor)

    # What it decides

    def decide(self, clock: int) -> Action | None:
        """Choose what to do now. This changes nothing, so it can be asked again."""
        if self.trusted is None:
            return None
        if self.findings:
            is_corrupt = self.findings & CORRUPT
            return self._after_corruption(self.trusted) if is_corrupt else Action("accept")
        if (
            self._have_losses_stopped(clock)
            and not self._nonfinite_in_a_row
            and self._is_snapshot_due(clock)
        ):
            return Action("snapshot")
        if self._probation is not None:
            return self._undo(self._probation) if self._probation.has_failed else None
        if self._is_stuck_on_nonfinite_steps(self.trusted):
            return self._roll_back(self.trusted, "nonfinite", has_probation=True)
        if self._jump is not None and self._jump.cause is not None:
            return self._roll_back(self.trusted, self._jump.cause, has_probation=True)
        if self._rise is not None:
            is_due = self._rise.is_due
            return self._roll_back(self.trusted, "loss", has_probation=True) if is_due else None
        return Action("snapshot") if self._wants_snapshot(clock) else None

    def abort_message(self) -> str:
        record = self.record
        last = record.events[-1]
        return (
            f"the guard gave up, because NaN or inf came back after each of "
            f"{self.settings.max_rollbacks} rollbacks, even with the learning rate multiplied by "
            f"{record.rate_factor:.3g}. The last time, {CAUSES[last['cause']]}. The run is back at "
            f"step {last['to_step']}. Look for the cause in the model, the optimizer's settings or "
            "the data; a weight that holds inf on purpose has to be excluded from the rule"
        )

    def _after_corruption(self, trusted: SnapshotInfo) -> Action:
        if not self.findings & NONFINITE and self._is_out_of_rollbacks():
            return Action("accept")  # Huge values that keep coming back are meant.
        if self.findings & Findings.WEIGHTS_WRITTEN:
            record = copy.copy(self.record)
            record.add_event(self._last.step, "repaired")
            return Action("repair", trusted.snapshot, record)
        is_only_weights = self.findings & CORRUPT == Findings.NONFINITE_WEIGHTS
        return self._roll_back(trusted, "nonfinite" if is_only_weights else "state")

    def _is_stuck_on_nonfinite_steps(self, trusted: SnapshotInfo) -> bool:
        count = self._nonfinite_in_a_row / self._patience
        if count < T.nonfinite_steps or trusted.moves == self._moves:
            return False
        has_cause = self._rise is not None or self._losses.cause_of_nonfinite_steps() is not None
        return has_cause or count >= T.unexplained_nonfinite_steps

    def _is_out_of_rollbacks(self) -> bool:
        return self.record.rollbacks_without_progress >= self.settings.max_rollbacks

    def _roll_back(self, to: SnapshotInfo, cause: str, *, has_probation: bool = False) -> Action:
        record = copy.copy(self.record)
        record.rollbacks += 1
        record.rollbacks_without_progress += 1
        record.calm_snapshots = 0
        if cause not in ("collapse", "dead"):  # The data was at fault, not the learning rate.
            self._cut_rate(record)
            record.recent_rollbacks += 1
        record.add_event(self._last.step, "rolled_back", to_step=to.snapshot.step, cause=cause)
        is_fatal = cause in ("nonfinite", "state") and self._is_out_of_rollbacks()
        return Action("roll back", to.snapshot, record, cause, has_probation, is_fatal)

    def _cut_rate(self, record: Record) -> None:
        """One accident is no reason to slow a run, unless a new learning rate came before it."""
        rate_cut, calm_rate = self.settings.rate_cut, self._losses.calm_rate
        if rate_cut == 1:
            return
        if self._last.rate * record.rate_factor > T.new_rate * calm_rate > 0:
            record.cut = replace(record.cut, ceiling=rate_cut * calm_rate)
        elif record.recent_rollbacks:
            record.cut = replace(record.cut, factor=record.cut.factor * rate_cut)
        record.cut = self._following_schedule(record.cut)

    def _undo(self, probation: _Probation) -> Action:
        before = probation.record_before
        record = replace(self.record, cut=before.cut, recent_rollbacks=before.recent_rollbacks)
        record.rollbacks_without_progress = before.rollbacks_without_progress
        record.add_event(self._last.step, "rollback_undone")
        return Action("undo", probation.abandoned.snapshot, record, probation.cause)

    def _interval(self, clock: int) -> int:
        if isinstance(self.settings.every, int):
            return max(self.settings.every, T.losses_before_trust)
        doublings = (clock // (T.intervals_in_a_run * T.first_interval) or 1).bit_length() - 1
        for_size = round(math.log2(max(self.affordable_interval / T.first_interval, 1)))
        return min(T.first_interval << max(doublings, for_size), T.longest_interval)

    def _is_snapshot_due(self, clock: int) -> bool:
        interval, last = self._interval(clock), self._last_snapshot_at
        is_new_interval = clock // interval > last // interval
        return is_new_interval and clock - last >= max(interval // 2, T.losses_before_trust)

    def _have_losses_stopped(self, clock: int) -> bool:
        """Whether the loop has stopped giving losses, so that no snapshot may wait for one."""
        return self._steps_since_a_loss > T.max_snapshot_age // 2 * self._interval(clock)

    def _wants_snapshot(self, clock: int) -> bool:
        if not self._is_snapshot_due(clock) or self._nonfinite_in_a_row:
            return False
        if self._last.loss is not None and self._losses.is_high(self._last.loss):
            return False
        # Where only some steps have a loss, a candidate needs longer to prove itself.
        has_few_losses = (
            self.candidate is not None
            and 0 < self._losses.count < self.candidate.losses + T.losses_before_trust - 1
        )
        return not has_few_losses or self._is_trusted_stale(clock)

    def _is_trusted_stale(self, clock: int) -> bool:
        assert self.trusted is not None
        return clock - self.trusted.clock > T.max_snapshot_age * self._interval(clock)

    # What follows from an action

    def make_room(self, action: Action, clock: int) -> None:
        """Let go of a snapshot before the action takes a new one, by trusting the candidate."""
        candidate = self.candidate
        self.candidate = None
        if action.kind in ("accept", "snapshot"):
            self._probation = self._rise = None
        if action.kind != "snapshot":
            return
        self._last_snapshot_at = clock
        is_stale = self._is_trusted_stale(clock)
        jump = self._jump if self._losses.has_level() else None
        if jump is not None and (is_stale or jump.is_over(self._losses.level())):
            self._jump = None
        is_proven = self._jump is None and self._losses.is_near_its_best()
        if candidate is not None and (is_proven or is_stale or self._have_losses_stopped(clock)):
            self.trusted = candidate
            self._count_calm_snapshot(candidate)

    def apply(self, action: Action, clock: int, new: Snapshot | None) -> None:
        """Take note that the action is done. `new` is the snapshot that it took, if it took one.

        After an interrupt it is called again with the same arguments.
        """
        losses = self._losses
        info = new and SnapshotInfo(new, clock, losses.level(), losses.count, self._moves)
        self._last_snapshot_at = clock
        if action.kind == "snapshot":
            self.candidate = info
            return
        if action.kind == "accept":
            assert info is not None
            self.trusted = info._replace(level=-math.inf)
            self.findings = Findings.NONE
            losses.restart()
        elif action.kind == "repair":
            self.findings &= WRITTEN
        elif action.kind == "undo":
            self._after_undo(action)
        else:
            self._after_rollback(action, info)
        self._rise = self._jump = None
        self._nonfinite_in_a_row = 0
        if action.record is not None:
            vars(self.record).update(vars(action.record))
        self._stand_down_if_useless(action)

    def _after_rollback(self, action: Action, abandoned: SnapshotInfo | None) -> None:
        assert self.trusted is not None
        assert action.record is not None
        if action.record.rollbacks == self.record.rollbacks:  # An interrupt came after this.
            return
        losses = self._losses
        self._probation = None
        level = max(losses.best, self.trusted.level)
        if self._jump is not None:
            level = max(self._jump.level, self.trusted.level)
        if abandoned is not None:
            loss_to_beat = (level + abandoned.level) / 2
            before = copy.copy(self.record)
            self._probation = _Probation(abandoned, before, action.cause, loss_to_beat)
        if action.cause == "loss":
            # A lower learning rate that does not even put off the rise is no cure for it.
            survival = losses.count - self._losses_at_rollback
            was_cut = self.record.cut.factor < 1 and self.record.cut.ceiling is None
            self._useless += was_cut and survival <= self._last_survival
            self._losses_at_rollback, self._last_survival = losses.count, survival
        self._level_before_rollback = level
        self.trusted = self.trusted._replace(moves=self._moves)
        self.findings = Findings.NONE
        losses.restart(level)

    def _after_undo(self, action: Action) -> None:
        if self._probation is None:
            return
        self.candidate = self._probation.abandoned
        assert self.trusted is not None
        self.trusted = self.trusted._replace(moves=-1)
        self._probation = None
        if action.cause == "nonfinite":
            self._patience *= 2
        else:
            self._useless += 1
            self._losses.restart()

    def _stand_down_if_useless(self, action: Action) -> None:
        is_spent = action.cause == "loss" and self._is_out_of_rollbacks()
        if (self._useless >= T.max_useless_rollbacks or is_spent) and not self._has_stood_down:
            self._has_stood_down = True
            self._jump = None
            self.record.cut = RateCut()
            self.record.add_event(self._last.step, "stood_down")

    def _count_calm_snapshot(self, trusted: SnapshotInfo) -> None:
        record = self.record
        record.calm_snapshots += 1
        has_gained = self._level_before_rollback - trusted.level > self._losses.margin / 2
        if has_gained or record.calm_snapshots >= T.calm_as_progress:
            record.rollbacks_without_progress = 0
        if record.calm_snapshots >= T.calm_as_progress:
            record.cut = replace(record.cut, ceiling=None)
        if record.calm_snapshots >= T.calm_to_forget:
            record.recent_rollbacks = 0
            self._patience = 1
        record.cut = self._following_schedule(record.cut.climbed(self.settings.rate_cut))
