"""A guard's part in each step: it reads the stats, logs them, asks the policy, and acts."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from clipcore._engine._notices import Notices
from clipcore._guard._log import GuardLog
from clipcore._guard._nan_origin import Origin
from clipcore._guard._policy import Action, Policy
from clipcore._guard._rate_limit import RateLimit
from clipcore._guard._settings import Recovery
from clipcore._guard._snapshots import Extents, Folder, Snapshot, require_memory
from clipcore._guard._step_stats import CORRUPT, WRITTEN, Findings, StepStats

T = TypeVar("T")

_STEPS_TO_EXPECT_A_LOSS = 16


class PendingStats(NamedTuple):
    """The stats of a step, while they are on their way to the host.

    Attributes:
        read: Returns the stats, and waits for them if it has to.
        find_nan: Traces the step's NaN. It takes the stats, and whether it may replay the step.
    """

    read: Callable[[], StepStats]
    find_nan: Callable[[StepStats, bool], Origin]


class Backend(abc.ABC):
    """What a controller needs of a framework. All ranks make the same calls in the same order."""

    way_to_pass_the_loss: str

    @abc.abstractmethod
    def clock(self) -> int:
        """How many calls of a step the run has made. Snapshots are spaced by this."""

    @abc.abstractmethod
    def step(self) -> int:
        """How many steps the run has counted."""

    @abc.abstractmethod
    def send_stats(self, own: Findings) -> PendingStats:
        """Start the last step's stats on their way, with this rank's `own` findings among them."""

    @abc.abstractmethod
    def inspect(self) -> Findings:
        """Look at this rank's tensors as they are now. It waits for the device."""

    @abc.abstractmethod
    def any_rank(self, own: Findings) -> Findings:
        """Combine the findings of all ranks. It waits for them."""

    @abc.abstractmethod
    def measure_extents(self) -> Callable[[], Extents]:
        """Start measuring this rank's tensors. The function that it returns reads the result."""

    @abc.abstractmethod
    def snapshot_bytes(self) -> int: ...

    @abc.abstractmethod
    def snapshot(self, folder: Folder) -> Any:
        """Copy this rank's tensors off the device, or raise `MemoryError` or `OSError`."""

    @abc.abstractmethod
    def restore(self, contents: Any, *, only_corrupt: bool) -> None:
        """Write back what `snapshot` returned. Doing it twice is the same as doing it once."""

    @abc.abstractmethod
    def accept(self) -> None:
        """Take the tensors as they are now for the ones that later writes are compared with."""

    @abc.abstractmethod
    def set_rate_factor(self, factor: float) -> None: ...


class _Plan(NamedTuple):
    """An action that is under way, with all that `Policy.apply` needs."""

    action: Action
    clock: int
    new: Snapshot | None


class Controller:
    """Guards one run, from its start or from a resume. Without `settings` it only keeps the log."""

    def __init__(
        self, backend: Backend, settings: Recovery | None, log: GuardLog, notices: Notices
    ) -> None:
        self._backend = backend
        self._log = log
        self._notices = notices
        self._policy = None if settings is None else Policy(settings, log.record)
        self._unread: list[PendingStats] = []
        self._plan: _Plan | None = None
        self._unchecked: Snapshot | None = None
        """The last step's snapshot, whose extents are on their way."""
        self._own = Findings.NONE
        """What this rank has found, and has not yet told the others."""
        self._is_suspicious = False
        self._has_begun = False
        self._has_checked_memory = False
        self._steps_without_a_loss: int | None = 0
        self._has_finite_change = True
        if settings is None:
            log.record.rate = RateLimit()
        self.last_stats: list[StepStats] = []
        """The stats that the last call of `after_step` or `catch_up` has read."""

    @property
    def can_roll_back(self) -> bool:
        return self._policy is not None and self._policy.trusted is not None

    def before_step(self) -> None:
        """Finish what an interrupt has cut short. The first call trusts the tensors as they are."""
        self.finish_pending()
        if self._policy is not None and not self._has_begun:
            self._act(self._policy, Action("accept"))
            self._has_begun = True
        self._backend.set_rate_factor(self._log.record.rate.factor)

    def after_step(self, *, can_wait: bool) -> None:
        """Judge the step, or the one before it unless the host `can_wait` for the device."""
        self.finish_pending()
        self._check_last_snapshot()
        self._unread.append(self._backend.send_stats(self._own))
        self._own = Findings.NONE
        self.last_stats = []
        self.read_stats(leave=0 if can_wait else 1)
        if (policy := self._policy) is not None and self.can_roll_back:
            action = policy.decide(self._backend.clock())
            if self._is_suspicious or (action is not None and action.kind != "snapshot"):
                self._inspect(policy)
                action = policy.decide(self._backend.clock())
            self._act(policy, action)
        self._conclude()

    def catch_up(self) -> None:
        """Wait for the last step, and apply any rollback that is due. All ranks must call it."""
        self.finish_pending()
        self.last_stats = []
        self.read_stats()
        if (policy := self._policy) is not None and self.can_roll_back:
            self._inspect(policy)
            action = policy.decide(self._backend.clock())
            if action is not None and action.source is not None:
                self._act(policy, action)
        self._conclude()

    def restore_if_corrupt(self, *, is_alone: bool, spares_written: bool = False) -> None:
        """Remove corruption at a moment when the other ranks may be elsewhere.

        Args:
            is_alone: Whether there are no other ranks. Otherwise this one repairs only its own
                corrupt tensors, and all roll back together at the next step.
            spares_written: Whether to leave alone a model that someone else has written to.
        """
        self.finish_pending()
        policy = self._policy
        if is_alone:
            self.read_stats()
        if policy is not None and policy.trusted is not None:
            self._own |= self._own_findings(policy)
            if is_alone:
                policy.note(self._own)
                self._own = Findings.NONE
            found = policy.findings | self._own
            if found & CORRUPT and not (spares_written and found & WRITTEN):
                if is_alone:
                    action = policy.decide(self._backend.clock())
                    self._act(policy, action and action._replace(is_fatal=False))
                else:
                    self._backend.restore(policy.trusted.snapshot.contents, only_corrupt=True)
                    self._backend.accept()
        self._log.announce()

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
        if action.source is not None or (action.kind == "accept" and plan.new is not None):
            self._backend.accept()
        self._policy.apply(*plan)
        self._log.has_news = True
        self._backend.set_rate_factor(self._log.record.rate.factor)
        self._plan = None

    def stop_recovery(self) -> None:
        """Free the snapshots for good, and give the learning rate back."""
        self._policy = self._unchecked = None
        self._log.record.rate = RateLimit()
        self._backend.set_rate_factor(1.0)

    def _observe(self, policy: Policy, stats: StepStats) -> None:
        policy.observe(stats)
        if stats.loss is not None:
            self._steps_without_a_loss = None
        elif self._steps_without_a_loss is not None:
            self._steps_without_a_loss += 1
        if stats.has_moved_weights() and self.can_roll_back and not self._has_checked_memory:
            self._has_checked_memory = True
            self._check_that_two_snapshots_fit(policy)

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
            if snapshot.contents is None:
                self._own |= Findings.SNAPSHOT_FAILED

    def _act(self, policy: Policy, action: Action | None) -> None:
        if action is None:
            return
        clock = self._backend.clock()
        policy.make_room(action, clock)
        new = None
        if action.kind == "snapshot":
            # The other ranks learn of a failure with the next stats, so that no rank waits now.
            new = self._unchecked = self._take_snapshot(policy)
        elif action.kind == "accept" or (action.has_probation and not action.is_fatal):
            new = self._take_snapshot(policy)
            new = None if self._has_failed_anywhere(new.contents is None) else new
        self._plan = _Plan(action, clock, new)
        self.finish_pending()
        if action.kind == "repair":
            self._act(policy, Action("accept"))
        if action.is_fatal:
            self._log.announce()
            raise FloatingPointError(policy.abort_message())

    def _take_snapshot(self, policy: Policy) -> Snapshot:
        backend = self._backend
        contents = self._attempt(policy, lambda: backend.snapshot(policy.settings.folder))
        return Snapshot(backend.step(), contents, backend.measure_extents())

    def _check_that_two_snapshots_fit(self, policy: Policy) -> None:
        """An optimizer's state shows its size only after the first step."""

        def fits() -> bool:
            require_memory(2 * self._backend.snapshot_bytes())
            return True

        if policy.settings.folder is not None:
            return
        if self._has_failed_anywhere(self._attempt(policy, fits) is None):
            policy.trusted = policy.candidate = None

    def _has_failed_anywhere(self, has_failed: bool) -> bool:
        own = Findings.SNAPSHOT_FAILED if has_failed else Findings.NONE
        return bool(self._backend.any_rank(own))

    def _attempt(self, policy: Policy, copy: Callable[[], T]) -> T | None:
        try:
            return copy()
        except MemoryError as error:
            problem = f"do not fit in host memory ({error}): pass recover=Recovery(folder=...)"
        except OSError as error:
            folder = policy.settings.folder
            problem = f"cannot be written to the folder {folder!r} ({error}): free some space"
        self._notices.warn_once(
            "snapshots",
            f"the guard's snapshots {problem}. The run goes on without new ones, and its steps are "
            "still clipped and bounded",
        )
        return None

    def _conclude(self) -> None:
        """Tell the user what happened. It comes last, since a warning or `on_event` may raise."""
        self._backend.set_rate_factor(self._log.record.rate.factor)
        self._log.announce()
        if any(stats.has_ruined_buffers for stats in self.last_stats):
            self._notices.warn_once(
                "buffers",
                "a batch left NaN, inf or huge values in the model's buffers, such as batch norm's "
                "statistics, so the guard put them back: look for bad data",
            )
        if (self._steps_without_a_loss or 0) >= _STEPS_TO_EXPECT_A_LOSS:
            self._notices.warn_once(
                "no loss",
                "the guard sees no loss, so it rolls back only after NaN or inf, and not when the "
                f"loss rises: {self._backend.way_to_pass_the_loss}",
            )
