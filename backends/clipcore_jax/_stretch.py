"""One stretch of a guarded run, from a start or a resume: its tree, between the steps."""

import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from clipcore import Recovery
from clipcore._adapter import (
    AnotherRunError,
    JaxArrays,
    Notices,
    Overseen,
    Overseer,
    Sight,
    Tensor,
)
from clipcore_jax._guarded import Guarding, Notes
from clipcore_jax._last_state import LastState
from clipcore_jax._places import Tree
from clipcore_jax._stacks import Leaves

_LOGGER = logging.getLogger("clipcore")
_NOT_USED = (
    "the step did not get the tree that guard.check returned, so the run could never go back: "
    "write tree = guard.check(tree, loss), and train on from that"
)


class Stretch:
    """It works on `arrays`, which has the leaves of the tree while `check` runs."""

    def __init__(self, guarding: Guarding, whole: Any, arrays: JaxArrays, notices: Notices) -> None:
        self._tree = tree = Tree(whole)
        if guarding.params is None:
            raise ValueError("this guard's optimizer has not been used: train with guard.optimizer")
        self._guarding = guarding
        self._arrays = arrays
        self._notices = notices
        self._structure: Any = jax.tree.structure(whole)
        self._notes = tree.own("guard_notes")
        self._stamp = tree.own("guard_stamp")
        self.first_notes = Notes.decoded(arrays.read(self._notes))
        self.saved = self.first_notes.saved._replace(rule_text=repr(guarding.rule))
        self.last_state = LastState(guarding.rule, arrays)
        self._layout = Leaves(guarding.params, guarding.clipping.stacked).layout()
        self._rule, self._policy = self.last_state.bind(self._layout)
        self._clipper = tree.clipper(self._rule)
        self.last_state.follow(self._clipper)

        self._followed: list[int] = self._clipper.arrays()
        self._form = self._present_form()
        self._stamp_before_write = 0
        self._expects_loss = True
        self._has_missed_a_turn = False
        self._unreturned: dict[int, Tensor] = {}
        """What a `check` had written before it raised."""
        self._unreturned_for = (0, 0)
        """The stamp and the step of the tree that that `check` was given."""

    def begin(self, settings: Recovery | None) -> None:
        """Trust the tree as it is."""
        is_first_process = jax.process_index() == 0
        if self.first_notes.step_on_trial is not None and is_first_process:
            _LOGGER.warning(
                "guard: this checkpoint was saved while step %d was on trial, so the run has "
                "rolled back to that step. To avoid that, save guard.for_saving(tree)",
                self.first_notes.step_on_trial,
            )
        places = self._tree.places(self._rule, self._guarding.params)
        run = Overseen(
            self._arrays,
            places,
            self._rule,
            self._policy,
            len(self._layout.shapes),
            self._write_notes,
            "call guard.check(tree, loss)",
            is_first_process,
        )
        checks = max(run.steps_so_far() - self.first_notes.steps_beyond_checks, 0)
        self._overseer = Overseer(run, settings, self.saved, self._notices, checks)
        self._overseer.begin()
        self._followed += [*places.weights, *places.buffers, *places.moments]
        self._form = self._present_form()
        if settings is not None:
            self._warn_of_nan_in(places.buffers)

    def close(self) -> None:
        """Free the snapshots now. The overseer refers back to this, so they would linger."""
        del self._overseer

    def last_step_in_journal(self) -> int:
        return self._overseer.last_step_in_journal

    def fits(self, whole: Any, structure: Any) -> bool:
        """A structure may change with a static field, while the arrays stay what they were."""
        if structure != self._structure:
            if Tree(whole).positions != self._tree.positions:
                return False
            self._structure = structure
        return self._form == self._present_form()

    def after_step(self, loss: Any) -> bool:
        """Returns False if the tree proves to be another run's, as after loading a checkpoint."""
        overseer = self._overseer
        is_mended = self._finish_last_check(self._arrays)
        self._unreturned = {}
        sights: Sequence[Sight] = ()
        if is_mended or self._has_missed_its_turn(overseer):
            overseer.disregard_steps()
        elif loss is None and self._expects_loss and not self._has_stepped():
            as_it_was = self._stamp_before_write + 1, self._step()
            return self._stamp_and_step(self._arrays) == as_it_was
        else:
            self._expects_loss = loss is not None
            try:
                sights = overseer.after_steps(self._total_and_count(loss), ends_round=True)
            except AnotherRunError as error:
                if error.sight.stamp == self._stamp_before_write and error.sight.steps >= 0:
                    raise ValueError(_NOT_USED) from None
                return False
        self.last_state.refresh()
        for sight in sights:
            self.last_state.report(sight)
        overseer.before_steps()
        return True

    def keep_unreturned(self, given: Sequence[Any]) -> None:
        """A `check` that raises returns nothing, but the overseer has moved on."""
        try:
            self._overseer.settle()
        except AnotherRunError:
            return
        self.last_state.refresh()
        pairs = enumerate(zip(given, self._arrays.arrays, strict=True))
        self._unreturned |= {i: new for i, (old, new) in pairs if new is not old}
        self._unreturned_for = self._stamp_and_step(JaxArrays(jax, given))

    def show_own_state(self, arrays: JaxArrays, structure: Any) -> None:
        overseer = self._overseer
        if overseer.step_on_trial is None and not self._unreturned:
            return
        if structure != self._structure:
            raise ValueError("for_saving takes the whole tree that guard.check gets")
        self._finish_last_check(arrays)
        if overseer.step_on_trial is not None:
            overseer.show_own_state(arrays)
            arrays.write({self._stamp: self._stamp_before_write})

    def _finish_last_check(self, arrays: JaxArrays) -> bool:
        """Unless the user has loaded a checkpoint since. Returns whether it wrote anything."""
        if not self._unreturned:
            return False
        stamp, step = self._stamp_and_step(arrays)
        if stamp != self._unreturned_for[0] or step < self._unreturned_for[1]:
            return False
        arrays.arrays = [self._unreturned.get(i, old) for i, old in enumerate(arrays.arrays)]
        return True

    def _has_stepped(self) -> bool:
        """A `check` without a loss may instead follow the loading of a checkpoint, or nothing."""
        stamp, step = self._stamp_and_step(self._arrays)
        return step > self._step() and stamp - self._stamp_before_write in (0, 1)

    def _step(self) -> int:
        return self.last_state.recording().last_step

    def _stamp_and_step(self, arrays: JaxArrays) -> tuple[int, int]:
        counts = self._rule.metric_names.count_of(self._clipper.map(arrays.read), "steps")
        return int(arrays.read(self._stamp)), np.asarray(counts).item()

    def _has_missed_its_turn(self, overseer: Overseer) -> bool:
        """Whether the step got the tree of `for_saving`, in place of the one on trial."""
        is_on_trial = overseer.step_on_trial is not None
        has_missed = is_on_trial and int(self._arrays.read(self._stamp)) == self._stamp_before_write
        if has_missed and self._has_missed_a_turn:
            raise ValueError(_NOT_USED)
        self._has_missed_a_turn = has_missed
        return has_missed

    def _write_notes(self, overseer: Overseer) -> None:
        self.saved = overseer.saved
        notes = Notes(self.saved, overseer.last_step - overseer.rounds, overseer.step_on_trial)
        self._stamp_before_write = stamp = int(self._arrays.read(self._stamp))
        self._arrays.write({self._notes: notes.encoded(), self._stamp: stamp + 1})

    def _present_form(self) -> list[Any]:
        arrays = [self._arrays.arrays[position] for position in self._followed]
        return [(array.shape, array.dtype) for array in arrays]

    def _total_and_count(self, loss: Any) -> tuple[Tensor, Tensor] | None:
        if loss is None:
            return None
        if self._arrays.spans_processes() and getattr(loss, "is_fully_addressable", True):
            # Each process has a loss of its own, and all have to decide alike.
            loss = self._arrays.from_each_process(np.asarray(loss, np.float32))
        return (jnp.mean(loss) if jnp.ndim(loss) else loss), np.float32(1)

    def _warn_of_nan_in(self, buffers: Sequence[int]) -> None:
        pieces = (piece for each in buffers for piece in self._arrays.pieces_of(each).arrays)
        if any(np.isnan(piece).any() for piece in pieces):
            self._notices.warn_once(
                "first buffers",
                "the model's buffers held NaN at the guard's first check, so it has no good ones "
                "to put back: call guard.check(tree) once before the first step",
            )
