"""What a guard records: its events, its metrics and its saved state."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from clipcore._criteria._criterion import parse_array, require_keys
from clipcore._engine._event_log import Budget
from clipcore._engine._saved import checked_version
from clipcore._errors import StateError
from clipcore._guard._curve import CurveBins
from clipcore._guard._nan_origin import Origin
from clipcore._guard._record import Event, Fault, Record, as_lines, describe, records_in
from clipcore._guard._step_stats import StepStats
from clipcore._rules._clip_update import step_guard
from clipcore._rules._monitor import monitor
from clipcore._rules._rule import HoldsRule, Rule, rule_in
from clipcore._rules._text import parse_rule

OnEvent: TypeAlias = Callable[[Event], object]

_LOGGER = logging.getLogger("clipcore")
_FORMAT = 4
_KEPT_AT_EACH_END = 50
_BURST = 10
"""This many replays and log lines may come at once, and after that one in a hundred steps."""


class BadStep(NamedTuple):
    """A step whose loss, gradients or update held NaN or inf."""

    step: int
    is_skipped: bool
    origin: Origin

    def event(self) -> Event:
        action = "skipped" if self.is_skipped else "none"
        return {"step": self.step, "action": action, "origin": self.origin.dump()}

    def describe(self) -> str:
        began = self.origin.describe()
        what = f"NaN or inf, which began {began}" if began else "NaN or inf"
        return f"step {self.step} {'skipped:' if self.is_skipped else 'had'} {what}"

    @staticmethod
    def load(saved: Any) -> "BadStep":
        require_keys("a step with NaN or inf", saved, {"step", "action", "origin"})
        step = int(parse_array("step", saved["step"], (), "i"))
        return BadStep(step, saved["action"] == "skipped", Origin.load(saved["origin"]))


class GuardLog:
    """All that a guard knows of a run beside its clipper's state, and the way to the user.

    Attributes:
        bad_steps: The first 50 non-finite steps, which tell most, and the last 50.
        ruined_buffers: The last 50 steps that were taken, but whose buffers were put back.
        has_news: Whether anything but the curve has changed since a backend last cleared this.
        needs_diagnosis: Whether there may be new findings, of which the controller is yet to warn.
    """

    def __init__(self) -> None:
        self.record = Record()
        self.curve = CurveBins()
        self.bad_steps: list[BadStep] = []
        self.ruined_buffers: list[int] = []
        self.has_news = self.needs_diagnosis = False
        self.on_event: OnEvent | None = None
        self.is_first_process = True
        self._replays = Budget(_BURST, 0)
        self._lines = Budget(_BURST, 0)
        self._tries = 0
        """Unlike the count of steps, this goes on while a loss scaler drops them all."""
        self._awaiting_origin: list[Event] = []
        self._unannounced: list[Event] = []

    def add_step(
        self, stats: StepStats, find_origin: Callable[[bool], Origin], *, is_suspect: bool = False
    ) -> None:
        """Record a step.

        Args:
            find_origin: Traces a NaN. It is told whether it may take the time to replay the step.
            is_suspect: Whether the weights may have turned NaN in a step that no rule bounded.
        """
        self._tries += 1
        last = stats.step + stats.was_dropped
        count = stats.steps + stats.was_dropped
        for back in reversed(range(count)):
            self.curve.add(
                last - back,
                stats.loss,
                is_lost=back < stats.skipped_steps or stats.was_dropped,
                is_bounded=back < stats.bounded_steps,
                share_far_over=stats.share_far_over,
                update_ratio=stats.update_ratio,
            )
        if stats.has_ruined_buffers:
            self.record.count("ruined_buffers", len(self.ruined_buffers))
            self.ruined_buffers = [*self.ruined_buffers, last][-_KEPT_AT_EACH_END:]
            self.has_news = self.needs_diagnosis = True

        new = []
        has_bad_loss = count == 1 and not math.isfinite(stats.loss or 0.0)
        is_bad = stats.has_bad_gradients or stats.has_bad_update or has_bad_loss
        if is_bad or is_suspect:
            origin = find_origin(self._replays.take(1, self._tries) > 0)
            is_bad |= origin.where is not None
            if is_bad and not (stats.was_dropped and origin.is_from_loss_scale()):
                new = [BadStep(last, stats.was_dropped or stats.skipped_steps > 0, origin)]
                self._add_bad_step(*new)
        if new or self._awaiting_origin:
            ready = [event for event in self._awaiting_origin if event["step"] <= stats.step]
            del self._awaiting_origin[: len(ready)]
            self._unannounced += _with_origins(ready, new)

    def note(self, kind: str, fault: Fault | None) -> None:
        """Record what a check has found. With None, it withdraws what it found before."""
        faults = self.record.faults
        if faults.get(kind) != fault:
            others = {key: own for key, own in faults.items() if key != kind}
            self.record.faults = others if fault is None else {**others, kind: fault}
            self.has_news = self.needs_diagnosis = True

    def add_monitor_event(self, event: Event) -> None:
        """Pass on an event of the clipper. That of a non-finite step waits for its origin."""
        if math.isfinite(event["norm"]):
            self._unannounced.append(event)
            self.announce()
        else:
            self._awaiting_origin.append(event)

    def announce(self) -> None:
        """Give each new event to the log and to `on_event`, once, even if that raises."""
        while self._unannounced or self.record.unannounced:
            if self._unannounced:
                event = self._unannounced.pop(0)
            else:
                event = dict(self.record.unannounced.pop(0))
                self.has_news = True
                if self.is_first_process and (line := describe(event)) is not None:
                    _LOGGER.warning("guard: %s", line)
            if self.on_event is not None:
                self.on_event(event)

    def metrics(self, of_clipper: Mapping[str, Any]) -> dict[str, Any]:
        own = {"rollbacks": self.record.rollbacks, "rate_factor": self.record.rate_factor}
        return {**of_clipper, **own}

    def events(self, of_clipper: Iterable[Event]) -> list[Event]:
        events = [*_with_origins(of_clipper, self.bad_steps), *map(dict, self.record.events)]
        return sorted(events, key=lambda event: event["step"])

    def dump(self) -> dict[str, Any]:
        journal = {
            "curve": self.curve.dump(),
            "bad_steps": as_lines(each.event() for each in self.bad_steps),
            "ruined_buffers": list(self.ruined_buffers),
        }
        return {"recovery": self.record.dump(), "journal": journal}

    @staticmethod
    def load(recovery: Any, journal: Any) -> "GuardLog":
        log = GuardLog()
        log.record = Record.load(recovery)
        require_keys("journal", journal, {"curve", "bad_steps", "ruined_buffers"})
        if not isinstance(steps := journal["ruined_buffers"], list):
            raise StateError("damaged state: 'ruined_buffers' must be a list")
        log.curve = CurveBins.load(journal["curve"])
        log.bad_steps = [*map(BadStep.load, records_in("bad_steps", journal["bad_steps"]))]
        log.ruined_buffers = parse_array("ruined_buffers", steps, (len(steps),), "i").tolist()
        return log

    def _add_bad_step(self, new: BadStep) -> None:
        """Steps in a row that have the same origin get one line in the log."""
        goes_on = any(
            last.origin == new.origin and new.step - last.step <= 1 for last in self.bad_steps[-1:]
        )
        self.record.count("bad_steps", len(self.bad_steps))
        self.bad_steps.append(new)
        del self.bad_steps[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END]
        self.has_news = True
        is_worth_a_line = not (goes_on or new.origin.is_from_loss_scale())
        if is_worth_a_line and self._lines.take(1, self._tries) and self.is_first_process:
            _LOGGER.warning("guard: %s", new.describe())


def _with_origins(events: Iterable[Event], bad_steps: Iterable[BadStep]) -> list[Event]:
    """Merge a monitor's events with the non-finite steps, some of which show in no gradient."""
    unseen = list(bad_steps)
    merged = [dict(event) for event in events]
    for event in merged:
        if not math.isfinite(event["norm"]):
            own = next((each for each in unseen if each.step == event["step"]), None)
            event["origin"] = (Origin() if own is None else own.origin).dump()
            unseen = [each for each in unseen if each is not own]
    return merged + [each.event() for each in unseen]


class SavedGuard(NamedTuple):
    """The saved state of a guard. `rule_text` is None if that is only the state of a clipper."""

    rule_text: str | None
    clipper: Any
    log: GuardLog

    def dump(self) -> dict[str, Any]:
        header = {"format": _FORMAT, "rule": "guard"}
        return {**header, "guard": self.rule_text, **self.log.dump(), "clipper": self.clipper}

    @staticmethod
    def load(saved: Any) -> "SavedGuard":
        if not (isinstance(saved, Mapping) and "guard" in saved):
            return SavedGuard(None, saved, GuardLog())
        checked_version(saved)
        keys = {"format", "rule", "guard", "recovery", "journal", "clipper"}
        require_keys("the state", saved, keys)
        if not isinstance(saved["guard"], str):
            raise StateError("damaged state: 'guard' must be the text of a rule")
        log = GuardLog.load(saved["recovery"], saved["journal"])
        return SavedGuard(saved["guard"], saved["clipper"], log)

    def first_clipper(self) -> Any:
        """A trainer with several optimizers saves a dict of states."""
        is_nested = isinstance(self.clipper, Mapping) and "format" not in self.clipper
        return next(iter(self.clipper.values()), None) if is_nested else self.clipper

    def rule(self) -> Rule:
        """The rule that the saved guard ran, which may not be today's default."""
        try:
            return rule_for_guard(self.rule_text)
        except ValueError as error:
            raise StateError(
                f"pass the rule that the saved guard ran, because of {error}"
            ) from None


def rule_for_guard(given: Rule | HoldsRule | str | None) -> Rule:
    """Add a monitor to the given rule if it has none. Text is read as for `--rule`."""
    if given is None:
        return monitor(step_guard())
    rule = parse_rule(given, "the rule") if isinstance(given, str) else rule_in(given)
    return rule if rule._unbound().is_monitor else monitor(rule)


def checked_on_event(on_event: OnEvent | None) -> OnEvent | None:
    if on_event is not None and not callable(on_event):
        raise TypeError(f"on_event must be a function that takes an event, got {on_event!r}")
    return on_event
