"""The part of the guard that runs on the host, in `guard.check`, for one run since a resume.

JAX arrays are immutable, so the guard changes a run only by returning a new tree from `check`. It
must therefore find out whether the loop trains on from that tree, from the old one, or from a
checkpoint. The *stamp* shows that: it is an integer in the state, which the guard raises whenever
it writes its notes there.
"""

import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _clipcore_xla._tensors import JaxTensorList
from clipcore import Array, Rule
from clipcore._engine._diagnostics import NormWarnings, Recording
from clipcore._engine._layout import Layout
from clipcore._engine._optax_state import GUARD_RECORD_FIELD
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import State
from clipcore._engine._step import NonfinitePolicy
from clipcore._guard._compiled import CompiledGuard
from clipcore._guard._compiled._backend import CompiledRun, StateReplacedError
from clipcore._guard._compiled._programs import LossSum
from clipcore._guard._log import GuardLog, OnEvent
from clipcore._guard._settings import GuardSettings
from clipcore._guard._stats import StepStats
from clipcore._rules._rule import evaluate_schedules
from clipcore._stateful import StatefulClipper
from clipcore._types import Tensor
from clipcore_jax._guarded import Guarding, GuardNotes
from clipcore_jax._roles import TreeIndex
from clipcore_jax._stacks import LeafSlicer

_LOGGER = logging.getLogger("clipcore")
_get_shape_and_dtype = operator.attrgetter("shape", "dtype")
_CHECKS_PER_NOTES = 100
"""The notes are written at least this often, also in a run without snapshots."""
_TREE_IGNORED_MESSAGE = (
    "the step did not get the tree that guard.check returned, so the run could never roll back: "
    "write tree = guard.check(tree, loss), and train on from that"
)


class ClipperCopy(StatefulClipper):
    """A copy of the clipper's state as of the last `check`, since the step may donate the original.

    It gives the guard's metrics and events, and the warnings that a compiled step cannot give.
    """

    def __init__(self, rule: Rule, tensors: JaxTensorList) -> None:
        # The host never runs the rule, so any value of a scheduled limit will do.
        xp: Any = np
        super().__init__(evaluate_schedules(rule, xp, lambda: xp.int32(0)))
        self._tensors = tensors
        self._copies: Mapping[int, Tensor] = {}

    def resolve(self, layout: Layout) -> tuple[ResolvedRule, NonfinitePolicy]:
        self._resolve(layout)
        return self._resolved, self._policy

    def follow(self, positions: State) -> None:
        """Start copying the state that has these positions among the tree's leaves."""
        self._positions = positions
        self._flat_positions = tuple(positions.arrays())
        self.refresh()

    def refresh(self) -> None:
        copies = self._tensors.compute(_copy_arrays, self._flat_positions)
        self._copies = dict(zip(self._flat_positions, copies, strict=True))

    def follow_guard(self, log: GuardLog) -> Callable[[], None]:
        """Return the function with which the controller has the run diagnosed."""
        return self._reporter.diagnosis.follow(log)

    def read_recording(self) -> Recording:
        return self._recording()

    def report_steps(self, new_stats: Sequence[StepStats]) -> None:
        """Warn of non-finite steps, and raise if too many in a row have been skipped."""
        for stats in new_stats:
            is_update_to_blame = stats.has_nonfinite_update and not stats.has_nonfinite_gradients
            nonfinite = 0 if is_update_to_blame else stats.nonfinite_steps
            self._reporter.report_update(self._policy, is_update_to_blame)
            self._reporter.report_counts(
                self._policy, steps=stats.steps, nonfinite=nonfinite, skipped=stats.skipped_steps
            )

    def _native_state(self) -> State:
        return self._positions.map(self._copies.__getitem__)

    def _store(self, state: State) -> None:
        # This holds the initial state until `follow`. Its arrays have no positions, so ids serve.
        self._positions = state.map(id)
        self._copies = {id(array): array for array in state.arrays()}

    def _to_numpy(self, array: Any) -> Array:
        converted: Array = self._tensors.to_host(array) if hasattr(array, "sharding") else array
        return converted


def _copy_arrays(xp: Any, arrays: Sequence[Tensor]) -> list[Tensor]:
    return [xp.copy(array) for array in arrays]


class GuardedRun:
    """One run of a `Guard`, from its start or from a resume. Call `start` before anything else.

    Args:
        tensors: The list that holds the leaves of the user's tree during each call of the guard.

    Attributes:
        first_notes: The notes that the tree had at the start.
        saved: The rule's text and the guard's log, which are kept up to date.
        clipper: The clipper's state as of the last `check`.
    """

    def __init__(
        self, guarding: Guarding, tree: Any, tensors: JaxTensorList, norm_warnings: NormWarnings
    ) -> None:
        self._index = TreeIndex(tree)
        if guarding.params is None:
            raise ValueError("this guard's optimizer has not been used: train with guard.optimizer")
        self._params = guarding.params
        self._tensors = tensors
        self._notices = norm_warnings
        self._structure: Any = jax.tree.structure(tree)
        self._notes_position = self._index.find_field(GUARD_RECORD_FIELD)
        self._stamp_position = self._index.find_field("guard_stamp")
        self.first_notes = GuardNotes.decode(tensors.read(self._notes_position))
        self.saved = self.first_notes.saved._replace(rule_text=repr(guarding.rule))
        self.clipper = ClipperCopy(guarding.rule, tensors)
        layout = LeafSlicer(guarding.params, guarding.clipping.stacked).make_layout()
        self._rule, self._policy = self.clipper.resolve(layout)
        self._clipper_positions = self._index.find_clipper(self._rule)
        self.clipper.follow(self._clipper_positions)

        self._stamp = 0
        """The stamp that the guard has last written."""
        self._expects_loss = True
        self._lost_writes: dict[int, Tensor] = {}
        """The arrays that the guard wrote to a tree which the loop may not have taken over."""
        self._stale_tree = (0, 0)
        """The stamp and the step of the tree that lacks those writes."""

    def start(self, settings: GuardSettings, on_event: OnEvent | None, loss: Any) -> None:
        """Take the tree as healthy. A `loss` belongs to a step that has been taken already."""
        log = self.saved.log
        log.on_event = on_event
        log.is_first_process = jax.process_index() == 0
        if self.first_notes.step_on_trial is not None and log.is_first_process:
            _LOGGER.warning(
                "guard: release 0.3 saved this checkpoint while it was trying the weights of step "
                "%d, so the run has rolled back to that step",
                self.first_notes.step_on_trial,
            )
        roles = self._index.find_roles(self._rule, self._params)
        advice = "call guard.check(tree, loss)"
        run = CompiledRun(self._tensors, roles, self._rule, self._policy, advice)
        steps = run.read_step_count()
        self._guard = CompiledGuard(
            run,
            settings,
            log,
            self._notices,
            self.clipper.follow_guard(log),
            clock=max(steps - self.first_notes.steps_beyond_checks, 0),
            read_recording=self.clipper.read_recording,
            last_announced_step=steps if loss is None else steps - 1,
        )
        self._guard.observe_earlier_step(self._to_loss_sum(loss))
        self._write_notes()
        self._followed = [*roles.clipper.arrays(), *roles.weights, *roles.buffers, *roles.moments]
        self._specs = self._get_specs()
        if settings.recovery is not None:
            self._warn_of_nan_buffers(roles.buffers)

    def matches(self, tree: Any, structure: Any) -> bool:
        """Return whether a tree has this run's arrays, with the same shapes and dtypes."""
        if structure != self._structure:
            # A static field may have changed, while the arrays are still the same.
            if TreeIndex(tree).positions != self._index.positions:
                return False
            self._structure = structure
        return self._specs == self._get_specs()

    def check(self, loss: Any) -> bool:
        """Act on the last step. Return False if the tree is another run's, such as a checkpoint."""
        guard = self._guard
        had_lost_writes = self._apply_lost_writes()
        self._lost_writes = {}
        try:
            if had_lost_writes:  # The step ran on weights that had been rolled back already.
                guard.controller.read_stats()
                guard.backend.accept()
            elif loss is None and self._expects_loss and not self._has_stepped():
                guard.backend.reset_baseline()
                return self._is_last_checked_tree()
            else:
                self._check_step(loss)
        except StateReplacedError as error:
            if error.counters.stamp == self._stamp - 1 and error.counters.steps >= 0:
                raise ValueError(_TREE_IGNORED_MESSAGE) from None
            return False
        return True

    def catch_up(self) -> None:
        """Wait for the last step. The tree changes only if a rollback is due."""
        original, backend = self._tensors.arrays, self._guard.backend
        self._apply_lost_writes()
        before_rollback, restore_count = self._tensors.arrays, backend.restore_count
        if not self._is_last_checked_tree():
            return  # The guard knows nothing of this tree.
        try:
            self.clipper.report_steps(self._guard.catch_up())
        except StateReplacedError:
            pass  # The stats stay unread, so the next check finds that out too.
        finally:
            if backend.restore_count == restore_count:
                self._tensors.arrays = before_rollback
                backend.forget_lr_factor()
            else:
                self.remember_writes(original)

    def remember_writes(self, original: Sequence[Any]) -> None:
        """Keep what the guard changed in the leaves `original`, in case the loop uses those."""
        self._guard.controller.finish_pending()
        self._guard.backend.forget_lr_factor()
        self._guard.backend.set_lr_factor(self.saved.log.record.rate_factor)
        self._write_notes()
        pairs = enumerate(zip(original, self._tensors.arrays, strict=True))
        self._lost_writes |= {i: new for i, (old, new) in pairs if new is not old}
        self._stale_tree = self._read_stamp_and_step(JaxTensorList(original))

    def _check_step(self, loss: Any) -> None:
        guard = self._guard
        self._expects_loss = loss is not None
        self.clipper.refresh()
        new_stats = guard.after_call(self._to_loss_sum(loss))
        if self.saved.log.needs_saving or guard.backend.clock() % _CHECKS_PER_NOTES == 0:
            # This appends to `new_stats`, and it raises if the tree is another run's.
            guard.controller.read_stats()
            self._write_notes()
        self.clipper.report_steps(new_stats)

    def _apply_lost_writes(self) -> bool:
        """Repeat the writes that the tree lacks, if any, unless a checkpoint was loaded since."""
        if not self._lost_writes:
            return False
        tensors = self._tensors
        stamp, step = self._read_stamp_and_step(tensors)
        stale_stamp, stale_step = self._stale_tree
        if stamp != stale_stamp or step < stale_step:
            return False
        tensors.arrays = [self._lost_writes.get(i, old) for i, old in enumerate(tensors.arrays)]
        self.clipper.refresh()
        return True

    def _has_stepped(self) -> bool:
        """Return whether a step came before this `check`, and not a load or nothing at all."""
        stamp, step = self._read_stamp_and_step(self._tensors)
        last_step = self.clipper.read_recording().last_step
        return step > last_step and stamp in (self._stamp - 1, self._stamp)

    def _is_last_checked_tree(self) -> bool:
        last_step = self.clipper.read_recording().last_step
        return self._read_stamp_and_step(self._tensors) == (self._stamp, last_step)

    def _read_stamp_and_step(self, tensors: JaxTensorList) -> tuple[int, int]:
        positions: Any = self._clipper_positions
        step = tensors.read(positions.counts)[self._rule.metric_names.counts.index("steps")]
        return int(tensors.read(self._stamp_position)), int(step)

    def _write_notes(self) -> None:
        backend = self._guard.backend
        notes = GuardNotes(self.saved, backend.step() - backend.clock())
        self._stamp = int(self._tensors.read(self._stamp_position)) + 1
        self._tensors.write(
            {self._notes_position: notes.encode(), self._stamp_position: self._stamp}
        )
        self.saved.log.needs_saving = False
        backend.reset_baseline()

    def _get_specs(self) -> list[Any]:
        # This runs at every step, and `map` needs no Python call for each array.
        return list(
            map(_get_shape_and_dtype, map(self._tensors.arrays.__getitem__, self._followed))
        )

    def _to_loss_sum(self, loss: Any) -> LossSum | None:
        if loss is None:
            return None
        if self._tensors.spans_processes() and getattr(loss, "is_fully_addressable", True):
            # Each process has a loss of its own, and all have to decide alike.
            loss = self._tensors.all_gather(np.asarray(loss, np.float32))
        return (jnp.mean(loss) if jnp.ndim(loss) else loss), np.float32(1)

    def _warn_of_nan_buffers(self, buffers: Sequence[int]) -> None:
        shards = (shard for i in buffers for shard in self._tensors.read_shards(i).arrays)
        if any(np.isnan(shard).any() for shard in shards):
            self._notices.warn_once(
                "first buffers",
                "the model's buffers held NaN at the guard's first check, so it has no good ones "
                "to put back: call guard.check(tree) once before the first step",
            )
