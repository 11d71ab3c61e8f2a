"""Writing each step into the journal, and telling the user where a bad one began."""

import logging
import math
from collections.abc import Callable

from clipcore._engine._event_log import Budget
from clipcore._recovery._journal import BadStep, Journal
from clipcore._recovery._origin import Origin
from clipcore._recovery._signs import Signs

_LOGGER = logging.getLogger("clipcore")
_LOOKS_IN_A_BURST = 10
_LINES_IN_A_BURST = 10
_TRIAL_GAP = 3
"""Two turns of the trusted weights may lie between the bad steps."""


class Chronicle:
    """One stretch of a run, from a start or a resume."""

    def __init__(self, journal: Journal, *, is_first_process: bool) -> None:
        self._journal = journal
        self._is_first_process = is_first_process
        self._looks = Budget(_LOOKS_IN_A_BURST, 0)
        self._lines = Budget(_LINES_IN_A_BURST, 0)
        self._tries = 0
        """Unlike the steps, it goes on while a loss scaler drops them all."""

    def see(self, step: int, signs: Signs, find_origin: Callable[[], Origin]) -> BadStep | None:
        """`signs` are on the host. Returns what it has noted of a step with NaN or inf."""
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
        has_bad_loss = not math.isfinite(reading.loss or 0)
        if not (signs.has_bad_gradients or signs.has_bad_update or has_bad_loss):
            return None
        origin = find_origin()
        if signs.was_dropped and origin.is_from_loss_scale():
            return None
        bad_step = BadStep(step, bool(signs.was_skipped), origin)
        is_news = self._is_news(bad_step)
        self._journal.note(bad_step)
        if is_news and self._lines.take(1, self._tries) and self._is_first_process:
            _LOGGER.warning("guard: %s", bad_step.describe())
        return bad_step

    def take_second_look(self) -> bool:
        """Whether the step may be run again, which takes several times as long as it did."""
        return self._looks.take(1, self._tries) > 0

    def _is_news(self, bad_step: BadStep) -> bool:
        """A damaged weight spoils every step until the rollback, and one line says it all."""
        goes_on = any(
            each.origin == bad_step.origin and bad_step.step - each.step <= _TRIAL_GAP
            for each in self._journal.bad_steps[-1:]
        )
        return not (goes_on or bad_step.origin.is_from_loss_scale())
