"""Writing each step into the journal, and telling the user where a bad one began."""

import logging
import math
from typing import Any

import torch
import torch.distributed as dist

from clipcore._adapter import BadStep, Budget, Journal, Signs
from clipcore_torch._origin._inspector import Evidence, Inspector, agreed
from clipcore_torch._recovery._trained import Trained
from clipcore_torch._runtime._runtime import OnEvent, Runtime

_LOGGER = logging.getLogger("clipcore")
_LOOKS_IN_A_BURST = 10
_LINES_IN_A_BURST = 10
_TRIAL_GAP = 3
"""Two turns of the trusted weights may lie between the bad steps."""


class Chronicler:
    def __init__(
        self, runtime: Runtime, trained: Trained, journal: Journal, on_event: OnEvent | None
    ) -> None:
        self.inspector = Inspector(trained.model, trained.optimizers)
        self._runtime = runtime
        self._journal = journal
        self._on_event = on_event
        first_step = runtime.metrics()["steps"]
        self._looks = Budget(_LOOKS_IN_A_BURST, first_step)
        self._lines = Budget(_LINES_IN_A_BURST, first_step)
        self._tries = first_step
        """Unlike the steps, it goes on while a loss scaler drops them all."""
        self._held: dict[str, Any] = {}
        self._untold: list[dict[str, Any]] = []

    def on_monitors_event(self, event: dict[str, Any]) -> None:
        """That of a bad step waits for the end of the step, and for its origin."""
        if math.isfinite(event["norm"]):
            self._untold.append(event)
            self.tell_of_events()
        else:
            self._held = event

    def tell_of_events(self) -> None:
        while self._untold:
            event = self._untold.pop(0)
            if self._on_event is not None:
                self._on_event(event)

    def tidy_up(self) -> None:
        self.inspector.tidy_up()

    def see(
        self, step: int, signs: Signs, evidence: Evidence, device: torch.device, *, is_shared: bool
    ) -> None:
        """If `is_shared`, all ranks have the same `signs`, and a bad step takes a collective."""
        step += bool(signs.was_dropped)
        self._tries += 1
        reading = signs.reading()
        self._journal.curve.add(
            step,
            reading.loss,
            is_lost=bool(signs.was_skipped),
            is_bounded=bool(signs.was_bounded),
            share_far_over=reading.share_far_over,
            update_ratio=float(signs.update_ratio / signs.ranks),
        )
        if signs.has_ruined_buffers:
            self._journal.note_ruined_buffers(step)
        if signs.has_bad_gradients or signs.has_bad_update or not math.isfinite(reading.loss or 0):
            evidence = evidence._replace(
                has_bad_gradients=bool(signs.has_bad_gradients),
                has_bad_update=bool(signs.has_bad_update),
            )
            may_repeat = not self._runtime.has_groups() and self._looks.take(1, self._tries) > 0
            own = self.inspector.origin_of(evidence, device, may_repeat=may_repeat)
            origin = agreed(own, device, is_shared=is_shared)
            if not (signs.was_dropped and origin.is_from_loss_scale()):
                self._note(BadStep(step, bool(signs.was_skipped), origin))

    def _note(self, bad_step: BadStep) -> None:
        earlier = self._journal.bad_steps[-1:]
        self._journal.note(bad_step)
        self._untold.append({**(self._held or bad_step.event()), "origin": bad_step.origin.dump()})
        self._held = {}
        # A damaged weight spoils every step until the rollback, and one line says it all.
        goes_on = any(
            each.origin == bad_step.origin and bad_step.step - each.step <= _TRIAL_GAP
            for each in earlier
        )
        is_news = not (goes_on or bad_step.origin.is_from_loss_scale())
        if is_news and self._lines.take(1, self._tries) and is_first_rank():
            _LOGGER.warning("guard: %s", bad_step.describe())


def is_first_rank() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
