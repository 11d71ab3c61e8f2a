"""The policy of recovery. It takes each step's readings, and adapters only copy and restore."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from clipcore._recovery._losses import RECENT, Band, LossHistory
from clipcore._recovery._record import CAUSES, Record
from clipcore._recovery._recovery import Recovery
from clipcore._recovery._trial import Moment, Trial

Answer = Literal["go on", "snapshot", "try", "go back", "give up"]
"""`"try"` asks that the next forward pass has a snapshot's weights, and that its step is left out.
`"give up"` asks to go back as well, so that the error finds the run in a state worth saving."""

_FIRST_INTERVAL = 20
_LONGEST_INTERVAL = 640
_INTERVALS_IN_A_RUN = 50
_SHORTEST_PROOF = RECENT + 1
"""Steps for which a run must stay well after a snapshot: as many as a rise takes to show."""
_STALEST = 12
"""After this many intervals, a snapshot is given up for a newer one that is somewhat worse."""
_STEPS_TO_SET_OUT = 50
"""A healthy run may overshoot at first, and its untrained weights are little to go back to."""
_BAD_STEPS = 3
_OVERFLOWS = 20
"""Bad gradients of a finite loss may only be those of a loss scale that is finding its level."""
_RATE_JUMP = 3
_MOSTLY = 0.5
_HARDLY = 0.05
_LEAST_FACTOR_FOR_A_PLATEAU = 0.01
"""Some optimizers choose their own step, and stay far over the bound whatever their rate."""
_ABRUPT = 1.5
"""Data that hardens bit by bit is noticed at one margin, and garbage comes all at once."""


class Reading(NamedTuple):
    """What one step showed. All ranks must be given the same."""

    loss: float | None
    """None if the run has none."""
    has_bad_gradients: bool = False
    has_bad_state: bool = False
    """A weight has leapt, finite gradients gave a NaN update, or the last snapshot was damaged."""
    copy_failed: bool = False
    """A snapshot could not be taken, or the trusted weights could not be tried."""
    rate: float = 0.0
    """The learning rate without the policy's factor, or 0 if it is not known."""
    share_far_over: float = 0.0
    """Of the tensors' last updates, how many were far over their bound. 0 without a bound."""


class _Shift(NamedTuple):
    """A rise that the old weights shared. If it was garbage, they will do better once that ends."""

    before: Moment
    band: Band
    step: int
    last_tried: int
    next_band: Band | None = None
    """That of a newer rise, which takes this one's place after a last trial."""


class RecoveryPolicy:
    """Begins by trusting a snapshot of `step`, which the adapter takes before the next update.

    Readings come one step late, so that the host never waits for the step that it has just queued.
    """

    def __init__(
        self, settings: Recovery, record: Record, step: int, runs_step: Callable[[int], int] = int
    ) -> None:
        """If a reading may stand for several steps, `runs_step` gives the numbers for events."""
        self._runs_step = runs_step
        self.settings = settings
        self.record = record
        self.is_off = False
        """Whether even the first snapshots failed, so that the run goes on without any."""
        self._losses = LossHistory(record.first_loss)
        self._trusted = Moment(step, math.inf, 0.0)
        self._candidate: Moment | None = None
        self._shift: _Shift | None = None
        self._last_taken = step
        self._has_trusted_one = False
        self._trial: Trial | None = None
        self._answers: tuple[Answer, Answer] = ("go on", "go on")
        """The last two. The earlier one led to the step whose reading comes next."""
        self._stale_readings = 0
        self._rate = 0.0
        self._share_far_over = 0.0
        self._bad_in_a_row = 0
        self._patience = 1
        """It doubles whenever bad steps prove to be the data's fault, as each trial costs steps."""
        self._has_seen_bad_step = False
        self._level_before_trouble = -math.inf

    @property
    def trusted_step(self) -> int:
        return self._trusted.step

    @property
    def chosen_step(self) -> int:
        """Of the snapshot that the last answer says to try, or to go back to."""
        return (self._trusted if self._trial is None else self._trial.old).step

    def steps_to_keep(self) -> set[int]:
        """Of the snapshots that may yet be needed: two, and a third for a while after a shift."""
        on_trial = None if self._trial is None else self._trial.old
        kept = [self._trusted, self._candidate, self._shift and self._shift.before, on_trial]
        return set() if self.is_off else {moment.step for moment in kept if moment}

    def answer(self, step: int, late: Reading | None) -> Answer:
        """Call it after each step, also one that was skipped or dropped.

        Args:
            step: How many steps the run has counted by now.
            late: The reading of the step before this one, or None at first.
        """
        answer: Answer = "go on"
        if late is not None and not self.is_off:
            answer = self._decide(step, late, was_trial=self._answers[0] == "try")
        self._answers = self._answers[1], answer
        return answer

    def last_words(self) -> str:
        """For the error after `"give up"`."""
        record = self.record
        step = record.events[-1]["to_step"]
        return (
            f"the guard gave up, because the trouble came back after each of "
            f"{self.settings.max_rollbacks} rollbacks, even with the learning rate multiplied by "
            f"{record.rate_factor:.3g}. The last time, {CAUSES[record.events[-1]['cause']]}. The "
            f"run is back at step {step}. Look for the cause in the model, the "
            "optimizer's settings or the data; a weight that holds inf on purpose has to be "
            "excluded from the rule"
        )

    def _decide(self, step: int, late: Reading, *, was_trial: bool) -> Answer:
        if self._stale_readings:
            self._stale_readings -= 1
            return self._turn()
        self._rate = late.rate
        self._share_far_over = late.share_far_over
        is_bad = late.has_bad_gradients or not math.isfinite(late.loss or 0.0)
        if late.has_bad_state:
            return self._go_back(step, "state", self._trusted)
        if self._trial is not None:
            return self._try(step, self._trial, late, is_bad=is_bad, was_trial=was_trial)
        if late.copy_failed:
            self.is_off = self._candidate is None and not self._has_trusted_one
            self._candidate = None

        self._observe(late, is_bad=is_bad)
        band = self._losses.band()
        has_finite_loss = late.loss is not None and math.isfinite(late.loss)
        if self._bad_in_a_row >= self._patience * (_OVERFLOWS if has_finite_loss else _BAD_STEPS):
            return self._suspect(Trial("nonfinite", self._trusted, band, math.inf))
        is_setting_out = self._trusted.step == 0 and step < _STEPS_TO_SET_OUT
        if self._losses.has_risen() and not is_setting_out:
            return self._suspect(Trial("loss", self._trusted, band, self._losses.level()))
        if self._is_stuck_at_the_bound():
            return self._go_back(step, "rate", self._trusted)
        if is_bad:
            return "go on"
        if late.loss is not None and band.is_exceeded_by(late.loss):
            # These are the readings of the very weights that the candidate holds, or held before.
            if self._candidate is not None and step <= self._candidate.step + 2:
                self._candidate = None
                self._last_taken = self._trusted.step
            return "go on"
        answer = self._snapshot_if_due(step)
        return self._look_back_at_shift(step) if answer == "go on" else answer

    def _observe(self, late: Reading, *, is_bad: bool) -> None:
        self._bad_in_a_row = self._bad_in_a_row + 1 if is_bad else 0
        self._has_seen_bad_step |= is_bad
        if late.loss is not None and not is_bad:
            self._losses.observe(late.loss, late.rate * self.record.rate_factor)
            self.record.first_loss = self._losses.first

    def _is_held_back(self) -> bool:
        """Whether only the bound keeps the updates in check, as at a rate that is far too high."""
        return self._share_far_over > _MOSTLY

    def _is_stuck_at_the_bound(self) -> bool:
        """Such a run inflates its weights, too slowly for a trial to show the harm."""
        can_cut = self.settings.rate_cut < 1
        is_cut_enough = self.record.rate_factor < _LEAST_FACTOR_FOR_A_PLATEAU
        is_stuck = self._is_held_back() and self._losses.has_stopped_falling()
        return is_stuck and can_cut and not is_cut_enough

    # Snapshots

    def _interval(self, step: int) -> int:
        if isinstance(self.settings.every, int):
            return max(self.settings.every, _SHORTEST_PROOF)
        doublings = (step // (_INTERVALS_IN_A_RUN * _FIRST_INTERVAL) or 1).bit_length() - 1
        return min(_FIRST_INTERVAL << doublings, _LONGEST_INTERVAL)

    def _snapshot_if_due(self, step: int) -> Answer:
        interval = self._interval(step)
        age = step - self._last_taken
        if self.is_off or step // interval == self._last_taken // interval:
            return "go on"
        if age < max(interval // 2, _SHORTEST_PROOF):
            return "go on"
        is_stale = step - self._trusted.step > _STALEST * interval
        if self._candidate is not None and (self._losses.is_near_its_best() or is_stale):
            self._trust(self._candidate)
        self._candidate = Moment(step, self._losses.level(), self._rate)
        self._last_taken = step
        return "snapshot"

    def _trust(self, candidate: Moment) -> None:
        self._trusted = candidate
        self._has_trusted_one = True
        gain = self._level_before_trouble - candidate.level
        is_progress = gain > self._losses.band().margin / 2
        self.record.count_calm_snapshot(
            self.settings, is_progress=is_progress, may_climb=self._share_far_over < _HARDLY
        )
        if not self._has_seen_bad_step:
            self._patience = 1
        self._has_seen_bad_step = False

    # Trouble

    def _suspect(self, trial: Trial) -> Answer:
        self._candidate = None  # The damage comes before the symptom.
        return self._begin(trial)

    def _look_back_at_shift(self, step: int) -> Answer:
        """Garbage may last half as long as the run before it, and is looked at ever more rarely."""
        if (shift := self._shift) is None:
            return "go on"
        interval, age = self._interval(step), step - shift.step
        if shift.next_band is not None:
            self._shift = _Shift(self._trusted, shift.next_band, step, step)
        elif step - shift.last_tried < max(interval, age // _STALEST):
            return "go on"
        elif age > max(_STALEST * interval, shift.step // 2):
            self._shift = None
            return "go on"
        elif shift.band.is_exceeded_by(self._losses.level()):
            self._shift = shift._replace(last_tried=step)
        else:
            return "go on"
        return self._begin(Trial("earlier shift", shift.before, shift.band, self._losses.level()))

    def _note_shift(self, step: int, trial: Trial) -> None:
        if self._shift is None:
            self._shift = _Shift(trial.old, trial.band, step, step)
        elif step - self._shift.step > _STALEST * self._interval(step):
            self._shift = self._shift._replace(next_band=trial.band)  # Or it is the garbage's end.

    def _begin(self, trial: Trial) -> Answer:
        if not self.is_off:
            self._trial = trial
            self._stale_readings = 1
        return self._turn()

    def _turn(self) -> Answer:
        is_old = self._trial is not None and self._trial.next_turn_is_the_old_weights()
        return "try" if is_old else "go on"

    def _try(
        self, step: int, trial: Trial, late: Reading, *, is_bad: bool, was_trial: bool
    ) -> Answer:
        trial.observe(math.inf if is_bad else late.loss or 0.0, of_old_weights=was_trial)
        if late.copy_failed and trial.symptom == "nonfinite":
            return self._go_back(step, "state", trial.old)  # Untried, as there is nothing to lose.
        if not (trial.is_over() or late.copy_failed):
            return self._turn()
        if trial.old_weights_win() and not late.copy_failed:
            return self._go_back(
                step, "nonfinite" if trial.symptom == "nonfinite" else "loss", trial.old
            )

        self._trial = None
        self._stale_readings = int(self._answers[1] == "try")
        if trial.symptom == "nonfinite":
            self._patience *= 2
            self._bad_in_a_row = 0
        elif trial.symptom == "loss" and trial.is_still_high() and trial.present_level() < math.inf:
            self._losses.accept_harder_data(trial.band._replace(level=trial.present_level()))
            if trial.band.is_exceeded_by(trial.present_level(), _ABRUPT):
                self._note_shift(step, trial)
        elif trial.symptom == "loss":
            self._losses.note_false_alarm()
        return "go on"

    def _go_back(self, step: int, cause: str, old: Moment) -> Answer:
        if self.is_off:
            return "go on"
        is_last = self.record.rollbacks_without_progress >= self.settings.max_rollbacks
        is_too_fast = self._is_held_back() or self._rate > _RATE_JUMP * old.rate > 0
        steps = self._runs_step(step), self._runs_step(old.step)
        record = self.record.after_rollback(self.settings, *steps, cause, is_too_fast=is_too_fast)
        trial = self._trial
        band = self._losses.band() if trial is None else trial.band
        self._level_before_trouble = band.level
        # The old weights have a loss of their own, which may be above the run's best.
        known = [old.level] if trial is None else trial.old_losses
        level = max(band.level, min(filter(math.isfinite, known), default=band.level))
        self._losses.start_again(band._replace(level=level))
        if self._shift is not None and self._shift.before.step >= old.step:
            self._shift = None
        self._trusted = old
        self._trial = self._candidate = None
        self._bad_in_a_row = 0
        self._stale_readings = 1
        self._last_taken = step
        self.record = record
        return "give up" if is_last else "go back"
