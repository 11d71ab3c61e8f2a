"""The guard for JAX and Keras, where the host can act only between two compiled calls.

A *call* is one run of the user's compiled training function. It usually holds one optimizer step,
but it may hold several (`steps_per_execution`) or only a part of one (gradient accumulation).

- `_tensors` is what an adapter supplies: the run's tensors as one flat list, and their roles.
- `_programs` holds the small pure functions that the guard runs on the device.
- `_backend` builds the controller's primitives, such as snapshots and stats, from those two.
- `CompiledGuard`, below, is what an adapter calls after each call.
"""

from collections.abc import Callable, Sequence

from clipcore._engine._diagnostics import NormWarnings, Recording
from clipcore._guard._compiled._backend import CompiledBackend, CompiledRun
from clipcore._guard._compiled._programs import LossSum
from clipcore._guard._controller import Controller
from clipcore._guard._log import GuardLog
from clipcore._guard._settings import GuardSettings
from clipcore._guard._stats import StepStats


class CompiledGuard:
    """Drives the controller for one run, from its start or from a resume.

    The tensors count as healthy when the guard is made. Each method raises `StateReplacedError`
    if it finds that they have been replaced since, as by loading a checkpoint.

    Args:
        diagnose: The function of that name in `Controller`.
        clock: How many times `after_call` has ended a step in the run so far.
        read_recording: Reads the monitor's events, which are passed on to `on_event`.
        last_announced_step: Events up to this step are old, and are not passed on.
    """

    def __init__(
        self,
        run: CompiledRun,
        settings: GuardSettings,
        log: GuardLog,
        norm_warnings: NormWarnings,
        diagnose: Callable[[], None],
        *,
        clock: int,
        read_recording: Callable[[], Recording],
        last_announced_step: int,
    ) -> None:
        self.backend = CompiledBackend(run, clock, recovers=settings.recovery is not None)
        self.controller = Controller(self.backend, settings, log, norm_warnings, diagnose)
        self.controller.before_step()
        if self.controller.is_probing:
            vectors, ones = self.backend.count_vectors()
            self.controller.update_lr_limit(StepStats(0, vectors=vectors, vectors_of_ones=ones))
        self._log = log
        self._tensors = run.tensors
        self._read_recording = read_recording
        self._last_announced_step = last_announced_step

    def observe_earlier_step(self, loss: LossSum | None) -> None:
        """Let the learning-rate limit learn from a first step that came before this guard."""
        if self.controller.is_probing:
            self.controller.update_lr_limit(self.backend.read_earlier_step(loss))
            self.controller.before_step()

    def after_call(
        self, loss: LossSum | None, *, ends_step: bool = True, can_wait: bool = False
    ) -> Sequence[StepStats]:
        """Act on the call that has just been made, and return the stats that reached the host.

        Args:
            loss: The call's loss, on the device.
            ends_step: Pass False if the next call accumulates more gradients for the same step.
            can_wait: Pass True to judge this call at once. Otherwise it is judged after the next.
        """
        read_result = self.backend.after_call(loss)
        if self._log.on_event is not None:
            recording = self._read_recording()
            announced_step = self._last_announced_step
            self._last_announced_step = recording.last_step
            if not read_result().counters.is_state_replaced:
                for event in recording.events(announced_step):
                    self._log.add_monitor_event(event)
            # The host has waited already. But maybe only this process has an `on_event`, and all
            # processes must read the stats at the same step.
            can_wait |= not self._tensors.spans_processes()
        if not ends_step:
            return []
        self.controller.after_step(can_wait=can_wait)
        return self._collect_stats()

    def catch_up(self) -> Sequence[StepStats]:
        """Wait for the last call, apply any rollback that is due, and return the new stats."""
        self.controller.catch_up()
        return self._collect_stats()

    def _collect_stats(self) -> Sequence[StepStats]:
        new_stats = self.controller.last_stats
        if any(stats.nonfinite_steps for stats in new_stats):
            self.backend.clear_accumulators()
        return new_stats
