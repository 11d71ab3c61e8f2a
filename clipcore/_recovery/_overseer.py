"""Recovery around compiled steps: it takes the readings, asks the policy, and does as it is told.

The host acts only between two calls of a step, and one call may hold several steps or a part of
one. So the policy's clock counts rounds, each of which gives one reading, and events name steps.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from clipcore._engine._bound import BoundRule
from clipcore._engine._notices import Notices
from clipcore._engine._policy import Policy
from clipcore._engine._state import cast_state
from clipcore._engine._step import clip_step
from clipcore._ops._numpy import NUMPY_OPS
from clipcore._recovery._chronicle import Chronicle
from clipcore._recovery._compiled_witness import CompiledWitness
from clipcore._recovery._guard_state import SavedGuard
from clipcore._recovery._host_copy import HostCopy, size_of
from clipcore._recovery._lookout import Lookout, Sight, SightOnItsWay
from clipcore._recovery._origin import Origin
from clipcore._recovery._policy import RecoveryPolicy
from clipcore._recovery._record import Record, describe_rollback
from clipcore._recovery._recovery import Recovery
from clipcore._recovery._room import require_memory
from clipcore._recovery._rounds import Round, RoundReader, Seen, checked
from clipcore._recovery._shelf import Shelf
from clipcore._recovery._signs import Signs
from clipcore._recovery._tensors import Places, Tensors
from clipcore._recovery._witness import origin_of
from clipcore._types import Tensor

_LOGGER = logging.getLogger("clipcore")
_ROUNDS_PER_RECORD = 100
"""In a run without snapshots, each of which would be a time to keep the record."""


class Overseen(NamedTuple):
    """A run, as an adapter describes it."""

    tensors: Tensors
    places: Places
    rule: BoundRule
    policy: Policy
    tensor_count: int
    """How many gradients the rule gets."""
    keep_record: Callable[["Overseer"], None]
    """Called when it is time to put the overseer's `saved` where a checkpoint finds it."""
    way_to_pass_the_loss: str
    is_first_process: bool
    has_loss_scaler: bool = False
    """Whether a round in which the rule saw no step had gradients that were not finite."""

    def steps_so_far(self) -> int:
        counts = self.tensors.read(self.places.clipper.arrays()[0])
        return int(counts[self.rule.metric_names.counts.index("steps")])


class Overseer:
    """One stretch of a run, from a start or a resume. Without `settings` it only takes notes."""

    def __init__(
        self,
        run: Overseen,
        settings: Recovery | None,
        saved: SavedGuard,
        notices: Notices,
        rounds: int,
    ) -> None:
        self.rounds = rounds
        self.last_step = 0
        """As of the last time that the host waited."""
        self.last_step_in_journal = 0
        self.step_on_trial: int | None = None
        self._run = run
        self._notices = notices
        self._saved = saved
        self._recovers = settings is not None
        self._policy = RecoveryPolicy(
            settings or Recovery(), saved.record, rounds, self._step_of_round
        )
        self._shelf: Shelf[HostCopy] = Shelf(self._policy.settings.folder, notices)
        places = run.places if self._recovers else run.places._replace(buffers=())
        self._lookout = Lookout(run.tensors, places, run.rule)
        self._reader = RoundReader(has_loss_scaler=run.has_loss_scaler)
        self._chronicle = Chronicle(saved.journal, is_first_process=run.is_first_process)
        self._groups = [*run.places.weights, *run.places.buffers], run.places.moments
        self._steps_of_snapshots: dict[int, int] = {}

        self._sights: list[SightOnItsWay] = []
        """Of the round that is under way."""
        self._ended: Round | None = None
        self._last_seen: Seen | None = None
        self._has_news = False
        self._has_damaged_snapshot = False
        self._is_trial_due = False
        self._has_been_tried = False
        self._own: HostCopy | None = None
        """While a snapshot is on trial."""
        self._trial_sight: SightOnItsWay | None = None
        self._rollbacks_done = self._rollbacks_told = saved.record.rollbacks

    @property
    def record(self) -> Record:
        return self._policy.record

    @property
    def saved(self) -> SavedGuard:
        """All of the guard but its clipper."""
        return self._saved._replace(record=self.record)

    def begin(self) -> None:
        """Trust the tensors as they are."""
        self.last_step = self.last_step_in_journal = self._run.steps_so_far()
        if self._recovers:
            self._take_snapshot(are_two_to_fit=True)
        else:
            self.record.rate_factor = 1.0
        self._policy.is_off = not self._shelf.by_step
        self._keep_record()

    def before_steps(self) -> None:
        """It may put a snapshot on trial, until `after_steps` or `settle`."""
        if not self._is_trial_due or self._own is not None or self._shelf.has_failed:
            return
        places = self._run.places
        self._trial_sight = None
        self._own = self._copy([*self._groups, [*places.others, places.leaps, *self._history()]])
        if self._own is not None:
            chosen = self._policy.chosen_step
            self.step_on_trial = self._steps_of_snapshots[chosen]
            self._run.tensors.restore(self._shelf.by_step[chosen].pieces)
            self._keep_record()

    def after_steps(
        self, loss: tuple[Tensor, Tensor] | None, *, ends_round: bool
    ) -> Sequence[Sight]:
        """Returns the sights that have reached the host, but for those of a trial.

        Args:
            loss: A total and a count, on the device.
        """
        self._sights.append(self._lookout.look(loss))
        if self._own is not None:
            self._trial_sight = self._sights[-1]
            self._has_been_tried = True
            self.settle()
        if not ends_round:
            return []

        earlier = self._end_round()
        late = None if earlier is None else self._see(earlier)
        self._obey(self._policy.answer(self.rounds, late and late.signs.reading()))
        if late is None or late.round.was_trial:
            return []
        if self._recovers:
            late.signs.tell(self._notices, self._run.way_to_pass_the_loss)
        return late.sights

    def settle(self) -> None:
        """Bring back the run's own weights, and finish whatever an interrupt has left half done."""
        if self._own is not None:
            self._end_trial(self._own)
        if self._rollbacks_done < self.record.rollbacks:
            self._go_back()
        if self._rollbacks_told < self.record.rollbacks:
            if self._run.is_first_process:
                _LOGGER.warning("guard: %s", describe_rollback(self.record.events[-1]))
            self._rollbacks_told = self.record.rollbacks

    def show_own_state(self, elsewhere: Tensors) -> None:
        """Write what a trial has put aside to other tensors like the run's. The trial goes on."""
        if self._own is not None:
            elsewhere.restore(self._own.pieces)

    def disregard_steps(self) -> None:
        """In place of `after_steps`, if they did not get the weights that were meant for them."""
        self._own = self.step_on_trial = None
        self._lookout.accept(are_sizes_known=True)

    # Readings

    def _end_round(self) -> Round | None:
        """Returns the one before."""
        failed = self._shelf.has_failed or self._shelf.lacks_any_of(self._policy.steps_to_keep())
        failed |= self._is_trial_due and not self._has_been_tried
        earlier = self._ended
        self.rounds += 1
        self._ended = Round(
            self.rounds,
            self._sights,
            self._is_trial_due,
            self.record.rate_factor,
            failed,
            self._has_damaged_snapshot,
        )
        self._sights = []
        self._shelf.has_failed = self._has_damaged_snapshot = self._has_been_tried = False
        return earlier

    def _see(self, ended: Round) -> Seen:
        """It goes into the journal once."""
        if self._last_seen is None or self._last_seen.round.number != ended.number:
            self._last_seen = seen = self._reader.read(ended)
            self.last_step_in_journal = seen.sights[-1].last_step
            for step, signs in seen.each_step():
                bad_step = self._chronicle.see(step, signs, functools.partial(self._origin, signs))
                self._has_news |= bool(bad_step or signs.has_ruined_buffers)
                if bad_step is not None and bad_step.began_in_the_optimizer():
                    self._last_seen = seen._replace(signs=seen.signs._replace(has_bad_moments=1))
        return self._last_seen

    def _origin(self, signs: Signs) -> Origin:
        run = self._run
        witness = CompiledWitness(
            run.tensors,
            run.places,
            self._reader.losses_of(signs),
            has_loss_scale=bool(signs.was_dropped),
            keeps_bad_gradients=run.policy.on_bad_step == "keep",
        )
        return origin_of(witness, signs)

    def _step_of_round(self, number: int) -> int:
        """Of a snapshot's, or of the present one."""
        if number in self._steps_of_snapshots:
            return self._steps_of_snapshots[number]
        self._catch_up()
        return self.last_step

    def _catch_up(self) -> None:
        """Wait for the last step, as the guard must before it copies or writes anything."""
        if self._ended is not None:
            self.last_step = self._see(self._ended).sights[-1].last_step

    # Deeds

    def _obey(self, answer: str) -> None:
        policy = self._policy
        if answer != "go on":
            self._catch_up()
        self._is_trial_due = answer == "try"
        self._shelf.keep_only(policy.steps_to_keep())
        self.settle()
        if answer == "give up":
            raise FloatingPointError(policy.last_words())
        if answer == "snapshot":
            self._take_snapshot(are_two_to_fit=False)
            is_damaged = self._shelf.is_damaged(self.rounds, policy.trusted_step)
            self._has_damaged_snapshot = self._run.tensors.in_any_process(is_damaged)
            self._keep_record()
        elif self._has_news or (policy.is_off and self.rounds % _ROUNDS_PER_RECORD == 0):
            self._catch_up()
            self._keep_record()

    def _copy(self, groups: Sequence[Sequence[int]], spare_bytes: int = 0) -> HostCopy | None:
        """In all processes or in none."""
        shelf = self._shelf

        def copy() -> HostCopy:
            require_memory(spare_bytes)
            return HostCopy(self._run.tensors, groups, shelf.folder)

        made = shelf.attempt(copy)
        shelf.has_failed = self._run.tensors.in_any_process(made is None)
        return None if shelf.has_failed else made

    def _take_snapshot(self, *, are_two_to_fit: bool) -> None:
        needed = 0
        if are_two_to_fit and self._shelf.folder is None:
            needed = 2 * sum(size_of(self._run.tensors, group) for group in self._groups)
        if (snapshot := self._copy(self._groups, needed)) is not None:
            kept = {each: self._steps_of_snapshots[each] for each in self._shelf.by_step}
            self._steps_of_snapshots = {**kept, self.rounds: self.last_step}
            self._shelf.by_step[self.rounds] = snapshot

    def _go_back(self) -> None:
        self._is_trial_due = False
        self._catch_up()
        trusted = self._policy.trusted_step
        self._run.tensors.restore(self._shelf.by_step[trusted].pieces)
        self._keep_record(are_sizes_known=False)
        self._rollbacks_done = self.record.rollbacks

    def _end_trial(self, own: HostCopy) -> None:
        sight = None if self._trial_sight is None else checked(self._trial_sight)
        self._run.tensors.restore(own.pieces)
        if sight is not None:
            self.last_step = sight.last_step
            self._count_idle_steps(sight.steps)
        self.step_on_trial = None
        self._keep_record()
        self._own = None

    def _count_idle_steps(self, steps: int) -> None:
        """The rule learns nothing from steps on trial, and counts them as without gradients."""
        run = self._run
        state = cast_state(run.places.clipper.map(run.tensors.read))
        missing = [None] * run.tensor_count
        loss: Any = np.array([self._reader.last_finite_loss or 0.0])
        with np.errstate(all="ignore"):
            for _ in range(steps):
                outcome = clip_step(NUMPY_OPS, run.rule, run.policy, state, missing, missing, loss)
                state = outcome.state
        dtype = run.tensors.read(run.places.clipper.arrays()[1]).dtype
        arrays = cast_state(state, dtype).arrays()
        run.tensors.write(dict(zip(self._history(), arrays, strict=True)))

    def _history(self) -> list[int]:
        return self._run.places.clipper.arrays()

    def _keep_record(self, *, are_sizes_known: bool = True) -> None:
        run = self._run
        run.tensors.write({run.places.rate_factor: self.record.rate_factor})
        run.keep_record(self)
        self._has_news = False
        self._lookout.accept(are_sizes_known=are_sizes_known)
