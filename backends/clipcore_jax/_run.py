"""A guarded run between its steps, from its start or from a resume."""

import logging
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from clipcore._engine._notices import Notices
from clipcore._guard._compiled_backend import AnotherRunError, CompiledRun
from clipcore._guard._compiled_guard import CompiledGuard
from clipcore._guard._jax_arrays import JaxArrays
from clipcore._guard._log import OnEvent
from clipcore._guard._settings import GuardSettings
from clipcore._guard._step_stats import StepStats
from clipcore._types import Tensor
from clipcore_jax._guarded import Guarding, Notes
from clipcore_jax._last_state import LastState
from clipcore_jax._places import Tree
from clipcore_jax._stacks import Leaves

_LOGGER = logging.getLogger("clipcore")
_FORM = operator.attrgetter("shape", "dtype")
_CHECKS_PER_NOTES = 100
"""The notes are written at least this often, also in a run without snapshots."""
_NOT_USED = (
    "the step did not get the tree that guard.check returned, so the run could never roll back: "
    "write tree = guard.check(tree, loss), and train on from that"
)


class GuardedRun:
    """It works on `arrays`, which holds the leaves of the user's tree during a call of the guard.

    Whenever it writes its notes into the tree, it also raises the tree's stamp. That shows later
    whether the loop has trained on from the new tree or from the old one.
    """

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
        layout = Leaves(guarding.params, guarding.clipping.stacked).layout()
        self._rule, self._policy = self.last_state.bind(layout)
        self._clipper = tree.clipper(self._rule)
        self.last_state.follow(self._clipper)

        self._followed: list[int] = self._clipper.arrays()
        self._form = self._present_form()
        self._stamp_before_write = 0
        self._expects_loss = True
        self._unreturned: dict[int, Tensor] = {}
        """What the guard has written to a tree that the loop may not have taken over."""
        self._unreturned_for = (0, 0)
        """The stamp and the step of the tree that lacks those writes."""

    def begin(self, settings: GuardSettings, on_event: OnEvent | None, loss: Any) -> None:
        """Trust the tree as it is. A `loss` is that of a step which has been taken already."""
        log, last_state = self.saved.log, self.last_state
        log.on_event = on_event
        log.is_first_process = jax.process_index() == 0
        if self.first_notes.step_on_trial is not None and log.is_first_process:
            _LOGGER.warning(
                "guard: release 0.3 saved this checkpoint while it was trying the weights of step "
                "%d, so the run has rolled back to that step",
                self.first_notes.step_on_trial,
            )
        places = self._tree.places(self._rule, self._guarding.params)
        way_to_pass_the_loss = "call guard.check(tree, loss)"
        run = CompiledRun(self._arrays, places, self._rule, self._policy, way_to_pass_the_loss)
        steps = run.steps_so_far()
        self._guard = CompiledGuard(
            run,
            settings,
            log,
            self._notices,
            last_state.follow_guard(log),
            clock=max(steps - self.first_notes.steps_beyond_checks, 0),
            recording=last_state.recording,
            announced_step=steps - (loss is not None),
        )
        self._guard.after_unwatched_call(self._total_and_count(loss))
        self._write_notes()
        self._followed += [*places.weights, *places.buffers, *places.moments]
        self._form = self._present_form()
        if settings.recovery is not None:
            self._warn_of_nan_in(places.buffers)

    def fits(self, whole: Any, structure: Any) -> bool:
        """A structure may change with a static field, while the arrays stay what they were."""
        if structure != self._structure:
            if Tree(whole).positions != self._tree.positions:
                return False
            self._structure = structure
        return self._form == self._present_form()

    def after_step(self, loss: Any) -> bool:
        """Returns False if the tree proves to be another run's, as after loading a checkpoint."""
        guard = self._guard
        is_mended = self._apply_unreturned()
        self._unreturned = {}
        try:
            if is_mended:  # The step ran on weights that had been rolled back already.
                guard.controller.read_stats()
                guard.backend.accept()
            elif loss is None and self._expects_loss and not self._has_stepped():
                guard.backend.copy_buffers()
                as_it_was = self._stamp_before_write + 1, self._last_step()
                return self._stamp_and_step(self._arrays) == as_it_was
            else:
                self._expects_loss = loss is not None
                self.last_state.refresh()
                self._conclude(guard.after_call(self._total_and_count(loss)))
        except AnotherRunError as error:
            if error.counts.stamp == self._stamp_before_write and error.counts.steps >= 0:
                raise ValueError(_NOT_USED) from None
            return False
        return True

    def catch_up(self) -> None:
        """Wait for the last step. The tree changes only if a rollback is due."""
        given, backend = self._arrays.arrays, self._guard.backend
        self._apply_unreturned()
        unchanged, restores = self._arrays.arrays, backend.restores
        if self._stamp_and_step(self._arrays) != (self._stamp_before_write + 1, self._last_step()):
            return  # It is not the tree of the last check, so the guard knows nothing of it.
        try:
            self._report(self._guard.catch_up())
        except AnotherRunError:
            pass  # Its stats stay unread, so the next check finds that out too.
        finally:
            if backend.restores == restores:
                self._arrays.arrays = unchanged
                backend.forget_rate_factor()
            else:
                self.keep_unreturned(given)

    def keep_unreturned(self, given: Sequence[Any]) -> None:
        """Remember the guard's writes to the tree `given`, in case the loop trains on from that."""
        self._guard.controller.finish_pending()
        self._guard.backend.forget_rate_factor()
        self._guard.backend.set_rate_factor(self.saved.log.record.rate_factor)
        self._write_notes()
        pairs = enumerate(zip(given, self._arrays.arrays, strict=True))
        self._unreturned |= {i: new for i, (old, new) in pairs if new is not old}
        self._unreturned_for = self._stamp_and_step(JaxArrays(jax, given))

    def _conclude(self, stats: Sequence[StepStats]) -> None:
        guard = self._guard
        if self.saved.log.has_news or guard.backend.clock() % _CHECKS_PER_NOTES == 0:
            guard.controller.read_stats()  # It adds to `stats`, and raises for another run's tree.
            self._write_notes()
        self._report(stats)

    def _report(self, stats: Sequence[StepStats]) -> None:
        for each in stats:
            self.last_state.report(each)

    def _apply_unreturned(self) -> bool:
        """Finish the guard's last writes, unless the user has loaded a checkpoint since."""
        if not self._unreturned:
            return False
        arrays = self._arrays
        stamp, step = self._stamp_and_step(arrays)
        if stamp != self._unreturned_for[0] or step < self._unreturned_for[1]:
            return False
        arrays.arrays = [self._unreturned.get(i, old) for i, old in enumerate(arrays.arrays)]
        self.last_state.refresh()
        return True

    def _has_stepped(self) -> bool:
        """A `check` without a loss may instead follow the loading of a checkpoint, or nothing."""
        stamp, step = self._stamp_and_step(self._arrays)
        return step > self._last_step() and stamp - self._stamp_before_write in (0, 1)

    def _last_step(self) -> int:
        return self.last_state.recording().last_step

    def _stamp_and_step(self, arrays: JaxArrays) -> tuple[int, int]:
        counts = self._rule.metric_names.count_of(self._clipper.map(arrays.read), "steps")
        return int(arrays.read(self._stamp)), np.asarray(counts).item()

    def _write_notes(self) -> None:
        backend = self._guard.backend
        notes = Notes(self.saved, backend.step() - backend.clock())
        self._stamp_before_write = stamp = int(self._arrays.read(self._stamp))
        self._arrays.write({self._notes: notes.encoded(), self._stamp: stamp + 1})
        self.saved.log.has_news = False
        backend.copy_buffers()

    def _present_form(self) -> list[Any]:
        return [*map(_FORM, map(self._arrays.arrays.__getitem__, self._followed))]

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
