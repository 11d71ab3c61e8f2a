"""Driving the controller between the compiled calls of JAX and Keras."""

from collections.abc import Callable, Sequence

from clipcore._engine._notices import Notices
from clipcore._engine._recording import Recording
from clipcore._guard._compiled_backend import CompiledBackend, CompiledRun
from clipcore._guard._controller import Controller
from clipcore._guard._log import GuardLog
from clipcore._guard._settings import GuardSettings
from clipcore._guard._step_stats import StepStats
from clipcore._types import Tensor


class CompiledGuard:
    """Guards one run, from its start or from a resume. Making one trusts the tensors as they are.

    Each of its methods raises `AnotherRunError` if the tensors prove to have been replaced.

    Args:
        diagnose: As in `Controller`.
        clock: How many times `after_call` has ended a step in the run so far.
        recording: Reads the clipper's events, for `on_event`.
        announced_step: The clipper's events up to this step are old.
    """

    def __init__(
        self,
        run: CompiledRun,
        settings: GuardSettings,
        log: GuardLog,
        notices: Notices,
        diagnose: Callable[[], None],
        *,
        clock: int,
        recording: Callable[[], Recording],
        announced_step: int,
    ) -> None:
        self.backend = CompiledBackend(run, clock, recovers=settings.recovery is not None)
        self.controller = Controller(self.backend, settings, log, notices, diagnose)
        self.controller.before_step()
        if self.controller.is_probing:
            vectors, ones = self.backend.count_vectors()
            self.controller.limit_rate(StepStats(0, vectors=vectors, vectors_of_ones=ones))
        self._log = log
        self._tensors = run.tensors
        self._recording = recording
        self._announced_step = announced_step

    def after_unwatched_call(self, loss: tuple[Tensor, Tensor] | None) -> None:
        """If a run's first step came before its guard, let the limit learn from it all the same."""
        if self.controller.is_probing:
            self.controller.limit_rate(self.backend.stats_of_unwatched_step(loss))
            self.controller.before_step()

    def after_call(
        self, loss: tuple[Tensor, Tensor] | None, *, ends_step: bool = True, can_wait: bool = False
    ) -> Sequence[StepStats]:
        """Act on a call of the step. Returns the stats that have reached the host.

        Args:
            loss: A total and a count, on the device.
            ends_step: False if the next call accumulates further gradients for the same step.
            can_wait: Whether to judge this call at once, and not after the next.
        """
        read = self.backend.after_call(loss)
        if self._log.on_event is not None:
            recording = self._recording()
            announced, self._announced_step = self._announced_step, recording.last_step
            for event in () if read().counts.is_another_run else recording.events(announced):
                self._log.add_monitor_event(event)
            # One process may have `on_event` alone, and all have to read at the same step.
            can_wait |= not self._tensors.spans_processes()
        if not ends_step:
            return []
        self.controller.after_step(can_wait=can_wait)
        return self._after_reading()

    def catch_up(self) -> Sequence[StepStats]:
        """Wait for the last call, and apply any rollback that is due."""
        self.controller.catch_up()
        return self._after_reading()

    def _after_reading(self) -> Sequence[StepStats]:
        stats = self.controller.last_stats
        if any(each.nonfinite_steps for each in stats):
            self.backend.clear_accumulators()
        return stats
