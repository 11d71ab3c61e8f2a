"""A guard's part in each step: it reads the stats, logs them, asks the policy, and acts."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from clipcore._engine._notices import Notices
from clipcore._guard._backend import Backend, PendingStats
from clipcore._guard._checks import RunChecks, WeightStats
from clipcore._guard._log import GuardLog
from clipcore._guard._policy import Action, Policy
from clipcore._guard._rate_cut import RateCut
from clipcore._guard._rate_limit import RateLimit
from clipcore._guard._record import Fault
from clipcore._guard._settings import THRESHOLDS, GuardSettings
from clipcore._guard._snapshots import Snapshot, SnapshotStore
from clipcore._guard._step_stats import CORRUPT, WRITTEN, Findings, StepStats

_STEPS_TO_EXPECT_A_LOSS = 16
_STEPS_BEFORE_RESERVING = 3
"""By then the optimizer has made its state, and ranks that train the same model have met."""
_SMALLEST_NEWS = 0.001
"""A smaller change of the rate factor can wait until the log is saved for another reason."""


class _Plan(NamedTuple):
    """An action that is under way, with all that `Policy.apply` needs."""

    action: Action
    clock: int
    new: Snapshot | None


class Controller:
    """Guards one run, from its start or from a resume.

    Args:
        diagnose: Warns of the findings that the log supports.
    """

    def __init__(
        self,
        backend: Backend,
        guard: GuardSettings,
        log: GuardLog,
        notices: Notices,
        diagnose: Callable[[], None],
    ) -> None:
        settings = guard.recovery
        self._limits_rate = guard.limits_rate
        self._is_told_the_rate = False
        self._has_seen_a_rate = False
        self._backend = backend
        self._log = log
        self._notices = notices
        self._diagnose = diagnose
        self._checks = RunChecks(log)
        self._calls = 0
        self._unread_weights: tuple[int, Callable[[], Sequence[WeightStats]]] | None = None
        self._policy = None if settings is None else Policy(settings, log.record)
        self._store = None if settings is None else SnapshotStore(backend, settings.folder, notices)
        self._unread: list[PendingStats] = []
        self._plan: _Plan | None = None
        self._unchecked: Snapshot | None = None
        """The last step's snapshot, whose extents are on their way."""
        self._own = Findings.NONE
        """What this rank has found, and has not yet told the others."""
        self._is_suspicious = False
        self._has_begun = False
        self._has_reserved = False
        self._moves = self._nonfinite_in_a_row = 0
        self._steps_without_a_loss: int | None = 0
        self._has_finite_change = True
        if settings is None:
            log.record.cut = RateCut()
        if not self._limits_rate:
            log.record.limit = RateLimit.in_mid_run(None)
        self.last_stats: list[StepStats] = []
        """The stats that the last call of `after_step` or `catch_up` has read."""

    @property
    def can_roll_back(self) -> bool:
        return self._policy is not None and self._policy.trusted is not None

    @property
    def is_probing(self) -> bool:
        """Whether the limit knows nothing yet, so that the host has to wait for the next step."""
        return self._limits_rate and self._log.record.limit.is_probing()

    @property
    def wants_the_fall(self) -> bool:
        """Whether the next step should measure its predicted fall."""
        return self._limits_rate and self._log.record.limit.wants_the_fall()

    def before_step(self, rate: float | None = None) -> None:
        """Finish what an interrupt has cut short. The first call trusts the tensors as they are.

        Args:
            rate: The step's scheduled learning rate, if the host knows it beforehand.
        """
        self.finish_pending()
        self._is_told_the_rate = rate is not None
        if rate is not None:
            self._follow_schedule(rate)
        if self._policy is not None and not self._has_begun:
            self._act(self._policy, Action("accept"))
            self._has_begun = True
        self._backend.set_rate_factor(self._log.record.rate_factor)

    def after_step(self, *, can_wait: bool) -> None:
        """Judge the step, or the one before it unless the host `can_wait` for the device."""
        self.finish_pending()
        self._check_last_snapshot()
        self._unread.append(self._backend.send_stats(self._own))
        self._own = Findings.NONE
        self.last_stats = []
        self.read_stats(leave=0 if can_wait or self.is_probing else 1)
        self._check_weights(can_wait=can_wait)
        if self._moves >= _STEPS_BEFORE_RESERVING and not self._has_reserved:
            self._reserve()
        if (policy := self._policy) is not None and self.can_roll_back:
            action = policy.decide(self._backend.clock())
            if self._is_suspicious or (action is not None and action.kind != "snapshot"):
                self._inspect(policy)
                action = policy.decide(self._backend.clock())
            self._act(policy, action)
        self._conclude()
        self._abort_if_nothing_can_be_restored()

    def catch_up(self, *, may_abort: bool = True) -> None:
        """Wait for the last step, and apply any rollback that is due. All ranks must call it."""
        self.finish_pending()
        self.last_stats = []
        self.read_stats()
        if (policy := self._policy) is not None and self.can_roll_back:
            self._inspect(policy)
            action = policy.decide(self._backend.clock())
            if action is not None and action.source is not None:
                self._act(policy, action._replace(is_fatal=action.is_fatal and may_abort))
        self._conclude()

    def find_corruption(self, *, spares_written: bool) -> Any:
        """Inspect this rank's tensors at a moment when the other ranks may be elsewhere.

        Args:
            spares_written: Whether to leave alone a model that someone else has written to.

        Returns:
            The contents of the trusted snapshot if the tensors are corrupt, and otherwise None.
        """
        self.finish_pending()
        if (policy := self._policy) is None or policy.trusted is None:
            return None
        self._own |= self._own_findings(policy)
        found = policy.findings | self._own
        is_due = found & CORRUPT and not (spares_written and found & WRITTEN)
        return policy.trusted.snapshot.contents if is_due else None

    def read_stats(self, leave: int = 0) -> None:
        """Log the steps whose stats are unread, and show them to the policy."""
        while len(self._unread) > leave:
            stats = self._unread[0].read()
            pending = self._unread.pop(0)
            self.last_stats.append(stats)
            # A weight may hold inf on purpose, so only a change that turns non-finite is news.
            has_finite_change = math.isfinite(stats.weight_change)
            is_suspect = self._has_finite_change and not has_finite_change
            self._has_finite_change = has_finite_change
            self.limit_rate(stats)
            self._checks.observe(stats)
            if self._policy is not None:
                self._is_suspicious |= is_suspect or stats.has_bad_gradients
                self._observe(self._policy, stats)
            find_nan = functools.partial(pending.find_nan, stats)
            self._log.add_step(stats, find_nan, is_suspect=is_suspect)

    def finish_pending(self) -> None:
        """Finish an action that was interrupted. It is safe to call at any time."""
        if (plan := self._plan) is None or self._policy is None:
            return
        action = plan.action
        if action.source is not None:
            self._backend.restore(action.source.contents, only_corrupt=action.kind == "repair")
        if action.source is not None or action.kind == "accept":
            self._backend.accept()
        self._policy.apply(*plan)
        self._log.has_news = True
        self._backend.set_rate_factor(self._log.record.rate_factor)
        self._plan = None

    def stop_acting(self) -> None:
        """Free the snapshots for good, and give the learning rate back. Only the log goes on."""
        self._policy = self._store = self._unchecked = None
        self._limits_rate = False
        self._log.record.cut = RateCut()
        self._log.record.limit = RateLimit.in_mid_run(None)
        self._backend.set_rate_factor(1.0)

    def _follow_schedule(self, rate: float) -> None:
        if self._limits_rate and rate > 0:
            self._log.record.limit.follow_schedule(rate, is_resumed=not self._has_seen_a_rate)
            self._has_seen_a_rate = True

    def limit_rate(self, stats: StepStats) -> None:
        """Let the limit on the learning rate learn from a step."""
        if not self._limits_rate or self._backend.may_have_unknown_replicas():
            return
        record, limit = self._log.record, self._log.record.limit
        before, was_holding_back = limit.factor, limit.is_holding_back()
        if not self._is_told_the_rate and stats.has_moved_weights():
            self._follow_schedule(stats.rate)
        if stats.predicted_fall is not None:  # The limit need not repeat what a cut has done.
            stats = stats._replace(predicted_fall=stats.predicted_fall * record.cut.factor)
        limit.observe(stats)
        if limit.is_holding_back() and not was_holding_back:
            record.add_event(stats.step, "rate_limited", scheduled_rate=limit.rate)
        self._log.has_news |= not math.isclose(limit.factor, before, rel_tol=_SMALLEST_NEWS)

    def _check_weights(self, *, can_wait: bool) -> None:
        self._calls += 1
        unread, self._unread_weights = self._unread_weights, None
        if self._checks.is_due(self._calls):
            read = self._backend.measure_weights(wants_samples=self._checks.wants_samples)
            self._unread_weights = self._backend.step(), read
            if can_wait:
                unread, self._unread_weights = self._unread_weights, None
        if unread is not None:
            self._checks.observe_weights(unread[0], unread[1]())
            self._log.needs_diagnosis = True

    def _observe(self, policy: Policy, stats: StepStats) -> None:
        policy.observe(stats)
        if stats.loss is not None:
            self._steps_without_a_loss = None
        elif self._steps_without_a_loss is not None:
            self._steps_without_a_loss += 1
        self._moves += stats.has_moved_weights()
        if stats.steps or stats.was_dropped:
            self._nonfinite_in_a_row = self._nonfinite_in_a_row + 1 if stats.nonfinite_steps else 0

    def _inspect(self, policy: Policy) -> None:
        """Learn all that there is to know, as the guard must before it writes to any tensor."""
        self.read_stats()
        policy.note(self._backend.any_rank(self._own_findings(policy)))
        self._own = Findings.NONE
        self._unchecked = None
        self._is_suspicious = False

    def _own_findings(self, policy: Policy) -> Findings:
        if policy.trusted is None:
            return Findings.NONE
        self._check_last_snapshot()
        self._own |= self._backend.inspect()
        extents = self._backend.measure_extents()()
        return self._own | extents.damage_since(policy.trusted.snapshot.extents())

    def _check_last_snapshot(self) -> None:
        snapshot, self._unchecked = self._unchecked, None
        if snapshot is not None and self._policy is not None and self._policy.trusted is not None:
            self._own |= snapshot.extents().damage_since(self._policy.trusted.snapshot.extents())

    def _act(self, policy: Policy, action: Action | None) -> None:
        if action is None:
            return
        clock = self._backend.clock()
        is_overflow = policy.findings & Findings.NONFINITE_STATE and action.cause == "state"
        if is_overflow and self._backend.has_float16_state():
            first = self._log.record.faults.get("float16 state") or Fault(self._backend.step())
            self._log.note("float16 state", first)
        policy.make_room(action, clock)
        new = None
        if action.kind in ("snapshot", "accept") or (action.has_probation and not action.is_fatal):
            assert self._store is not None
            new = self._store.take(policy.trusted and policy.trusted.snapshot)
            if new is None:
                policy.forget_snapshots()
                return
            if action.kind == "snapshot":
                self._unchecked = new
                policy.affordable_interval = self._store.affordable_interval()
        self._plan = _Plan(action, clock, new)
        self.finish_pending()
        if action.kind == "repair":
            self._act(policy, Action("accept"))
        if action.is_fatal:
            self._log.announce()
            raise FloatingPointError(policy.abort_message())

    def _reserve(self) -> None:
        self._has_reserved = True
        if self._policy is not None and self._store is not None and self.can_roll_back:
            self._store.reserve()
            if self._store.has_given_up:
                self._policy.forget_snapshots()

    def _abort_if_nothing_can_be_restored(self) -> None:
        is_stuck = self._nonfinite_in_a_row >= THRESHOLDS.unexplained_nonfinite_steps
        if not (is_stuck and self._store and self._store.has_given_up and self._log.bad_steps):
            return
        if (origin := self._log.bad_steps[-1].origin).where in ("weights", "optimizer"):
            raise FloatingPointError(
                f"the last {self._nonfinite_in_a_row} steps had NaN or inf, which began "
                f"{origin.describe()}. The guard had no room for a snapshot to roll back to: "
                "resume from a checkpoint"
            )

    def _conclude(self) -> None:
        """Tell the user what happened. It comes last, since a warning or `on_event` may raise."""
        self._backend.set_rate_factor(self._log.record.rate_factor)
        self._log.announce()
        if self._log.needs_diagnosis:
            self._log.needs_diagnosis = False
            self._diagnose()
        if (self._steps_without_a_loss or 0) >= _STEPS_TO_EXPECT_A_LOSS:
            self._notices.warn_once(
                "no loss",
                "the guard sees no loss, so it rolls back only after NaN or inf, and not when the "
                f"loss rises: {self._backend.way_to_pass_the_loss}",
            )
