"""Telling the user of a monitor's events, a line each, through `logging`."""

import logging
import math
from collections.abc import Container, Mapping
from typing import Any

from clipcore._engine._recording import Recording
from clipcore._errors import printable

_LOGGER = logging.getLogger("clipcore")
_BURST = 20
_STEPS_TO_EARN_ONE = 100
_MOST_NAMED = 3


class Budget:
    """For what may be done in a burst, and after that once in a hundred steps."""

    def __init__(self, burst: int, last_step: int) -> None:
        self._burst = burst
        self._left = float(burst)
        self._last_step = last_step

    def take(self, wanted: int, step: int) -> int:
        """Returns how many are granted."""
        earned = max(step - self._last_step, 0) / _STEPS_TO_EARN_ONE
        self._left = min(self._left + earned, self._burst)
        self._last_step = step
        granted = min(wanted, int(self._left))
        self._left -= granted
        return granted


class EventLog:
    """After a burst of 20 lines, it writes one for each hundred steps, about the worst events."""

    def __init__(self, label: str, last_step: int = 0) -> None:
        self._label = label
        self._last_step = last_step
        self._budget = Budget(_BURST, last_step)
        self._untold = 0

    def log_new(self, recording: Recording, told_elsewhere: Container[int] = ()) -> None:
        """Of the events since the last call, but for those at the steps `told_elsewhere`."""
        new = [e for e in recording.events(self._last_step) if e["step"] not in told_elsewhere]
        self._last_step = recording.last_step
        count = self._budget.take(len(new), recording.last_step)
        told = sorted(new, key=size_of, reverse=True)[:count]
        self._untold += len(new) - len(told)
        for event in sorted(told, key=lambda event: event["step"]):
            _LOGGER.warning("%s: %s", self._label, describe(event))
        if told:
            self.log_count_of_the_rest()

    def log_count_of_the_rest(self) -> None:
        if self._untold:
            _LOGGER.warning(
                "%s: and %d more events: see `clipcore report`", self._label, self._untold
            )
            self._untold = 0


def size_of(event: Mapping[str, Any]) -> float:
    """How many times its usual level the norm was: inf on a bad step, and 0 if there was none."""
    if not math.isfinite(event["norm"]):
        return math.inf
    return float(event["norm"] / event["usual"]) if event["usual"] else 0.0


def describe(event: Mapping[str, Any]) -> str:
    action = "let through" if event["action"] == "none" else event["action"]
    tensors = event["tensors"]
    is_bad = not math.isfinite(event["norm"])
    names = [printable(tensor["name"]) for tensor in tensors[:_MOST_NAMED]]
    more = f" and {len(tensors) - len(names)} more" if len(tensors) > len(names) else ""
    if is_bad and more:  # A NaN from the backward pass is born nearest to the last.
        more += f", the last {printable(tensors[-1]['name'])}"
    where = f", {'in' if is_bad else 'led by'} {', '.join(names)}{more}" if names else ""
    what = "NaN or inf" if is_bad else f"norm {event['norm']:.3g}"
    if not is_bad and event["usual"]:
        what += f", {size_of(event):.3g} times the usual {event['usual']:.3g}"
    return f"step {event['step']} {action}: {what}{where}"
