"""A guard's events and metrics: those of its monitor, its journal and its rollbacks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from clipcore._engine._recording import Recording
from clipcore._recovery._guard_state import SavedGuard

Event: TypeAlias = dict[str, Any]
OnEvent: TypeAlias = Callable[[Event], object]


def guards_metrics(of_clipper: Mapping[str, Any], guard: SavedGuard) -> dict[str, Any]:
    record = guard.record
    return {**of_clipper, "rollbacks": record.rollbacks, "rate_factor": record.rate_factor}


def guards_events(of_clipper: Sequence[Event], guard: SavedGuard) -> list[Event]:
    events = [*guard.journal.with_origins(of_clipper), *map(dict, guard.record.events)]
    return sorted(events, key=lambda event: event["step"])


class News:
    """Calls `on_event` once for each event, for a guard that sees them only after their step."""

    def __init__(self, on_event: OnEvent | None) -> None:
        if on_event is not None and not callable(on_event):
            raise TypeError(f"on_event must be a function that takes an event, got {on_event!r}")
        self.is_wanted = on_event is not None
        self._on_event = on_event
        self._first_step = 0
        self._told: set[tuple[int, str]] = set()
        """Of the events from that step on."""

    def start_after(self, step: int) -> None:
        self._first_step = step + 1
        self._told = set()

    def tell(self, recording: Recording, guard: SavedGuard, last_step_in_journal: int) -> None:
        """The event of a bad step waits for its origin, which the journal gets a step later."""
        for event in guards_events(recording.events(self._first_step - 1), guard):
            key = event["step"], event["action"]
            is_ready = "origin" not in event or event["step"] <= last_step_in_journal
            if is_ready and event["step"] >= self._first_step and key not in self._told:
                self._told.add(key)
                if self._on_event is not None:
                    self._on_event(event)
        self._first_step = max(self._first_step, last_step_in_journal)
        self._told = {key for key in self._told if key[0] >= self._first_step}
