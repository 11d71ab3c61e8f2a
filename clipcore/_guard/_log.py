"""A guard's log, from which its events, metrics, log lines and saved state all come.

The controller writes to the log. It is all that the report knows of a guard, and all of a guard
that outlives a resume.
"""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from clipcore._criteria._criterion import parse_array, require_keys
from clipcore._engine._diagnostics import TokenBucket
from clipcore._engine._saved import check_format
from clipcore._errors import StateError
from clipcore._guard._nan_origin import Origin
from clipcore._guard._record import (
    ROLLBACK_CAUSES,
    CurveBins,
    Event,
    Fault,
    RunRecord,
    dump_lines,
    load_lines,
)
from clipcore._guard._settings import make_guard_rule
from clipcore._guard._stats import StepStats
from clipcore._rules._rule import Rule

OnEvent: TypeAlias = Callable[[Event], object]

_LOGGER = logging.getLogger("clipcore")
_FORMAT = 4
_STEPS_AT_EACH_END = 50
_BURST = 10
"""This many forward replays or log lines may come at once, and then one in a hundred steps."""


class NonfiniteStep(NamedTuple):
    """A step whose loss, gradients or update held NaN or inf."""

    step: int
    is_skipped: bool
    origin: Origin

    def event(self) -> Event:
        action = "skipped" if self.is_skipped else "none"
        return {"step": self.step, "action": action, "origin": self.origin.dump()}

    def describe(self) -> str:
        """Return what the step had, as in "NaN or inf, which began in the loss"."""
        place = self.origin.describe()
        return f"NaN or inf, which began {place}" if place else "NaN or inf"

    @staticmethod
    def load(saved: Any) -> "NonfiniteStep":
        require_keys("a step with NaN or inf", saved, {"step", "action", "origin"})
        step = int(parse_array("step", saved["step"], (), "i"))
        return NonfiniteStep(step, saved["action"] == "skipped", Origin.load(saved["origin"]))


class GuardLog:
    """All that a guard knows of a run, apart from its clipper's state.

    Attributes:
        record: The guard's actions, the factors on the learning rate, and the faults.
        curve: The loss curve.
        nonfinite_steps: The first 50 non-finite steps, which explain most, and the last 50.
        ruined_buffers: The last 50 steps that were taken, but whose buffers were put back.
        needs_saving: True if anything but the curve has changed since a backend last cleared this.
        has_new_evidence: True if there may be new findings, of which the controller is yet to warn.
        is_first_process: Only the first of a job's processes writes log lines.
    """

    def __init__(self) -> None:
        self.record = RunRecord()
        self.curve = CurveBins()
        self.nonfinite_steps: list[NonfiniteStep] = []
        self.ruined_buffers: list[int] = []
        self.needs_saving = self.has_new_evidence = False
        self.on_event: OnEvent | None = None
        self.is_first_process = True
        self._replay_budget = TokenBucket(_BURST, 0)
        self._line_budget = TokenBucket(_BURST, 0)
        self._tries = 0
        """Unlike the count of steps, this count goes on while a loss scaler drops them all."""
        self._awaiting_origin: list[Event] = []
        self._unannounced: list[Event] = []
        """`on_event` has yet to get these events of the clipper and of non-finite steps."""

    def add_step(
        self, stats: StepStats, find_origin: Callable[[bool], Origin], may_have_nan_weights: bool
    ) -> None:
        """Record a step.

        Args:
            find_origin: Traces a NaN. Its argument allows it to take the time for a forward replay.
            may_have_nan_weights: True if the weights may have turned NaN in an unbounded update.
        """
        self._tries += 1
        # A dropped step has no number of its own, and takes that of the next step.
        last_step = stats.step + stats.was_dropped
        count = stats.steps + stats.was_dropped
        for back in reversed(range(count)):
            self.curve.add(
                last_step - back,
                stats.loss,
                is_lost=back < stats.skipped_steps or stats.was_dropped,
                is_bounded=back < stats.bounded_steps,
                share_far_over=stats.share_far_over,
                update_ratio=stats.update_ratio,
            )
        if stats.has_ruined_buffers:
            self.record.increment_total("ruined_buffers", default=len(self.ruined_buffers))
            self.ruined_buffers = [*self.ruined_buffers, last_step][-_STEPS_AT_EACH_END:]
            self.needs_saving = self.has_new_evidence = True

        new_steps = []
        has_nonfinite_loss = count == 1 and not math.isfinite(stats.loss or 0.0)
        is_nonfinite = (
            stats.has_nonfinite_gradients or stats.has_nonfinite_update or has_nonfinite_loss
        )
        if is_nonfinite or may_have_nan_weights:
            origin = find_origin(self._replay_budget.take(1, self._tries) > 0)
            is_scaler_overflow = stats.was_dropped and origin.is_from_loss_scale()
            if (is_nonfinite or origin.where is not None) and not is_scaler_overflow:
                is_skipped = stats.was_dropped or stats.skipped_steps > 0
                new_steps.append(NonfiniteStep(last_step, is_skipped, origin))
                self._add_nonfinite_step(new_steps[0])
        if new_steps or self._awaiting_origin:
            ready = [event for event in self._awaiting_origin if event["step"] <= stats.step]
            del self._awaiting_origin[: len(ready)]
            self._unannounced += _merge_origins(ready, new_steps)

    def set_fault(self, kind: str, fault: Fault | None) -> None:
        """Record what a check has found. None withdraws what the check found before."""
        faults = self.record.faults
        if faults.get(kind) != fault:
            others = {key: value for key, value in faults.items() if key != kind}
            self.record.faults = others if fault is None else {**others, kind: fault}
            self.needs_saving = self.has_new_evidence = True

    def add_monitor_event(self, event: Event) -> None:
        """Pass on an event of the clipper. The event of a non-finite step waits for its origin."""
        if math.isfinite(event["norm"]):
            self._unannounced.append(event)
            self.announce()
        else:
            self._awaiting_origin.append(event)

    def announce(self) -> None:
        """Give each new event to the logger and to `on_event`, only once, even if that raises."""
        while self._unannounced or self.record.unannounced:
            if self._unannounced:
                event = self._unannounced.pop(0)
            else:
                event = dict(self.record.unannounced.pop(0))
                self.needs_saving = True
                if self.is_first_process and (line := _describe_event(event)):
                    _LOGGER.warning("guard: %s", line)
            if self.on_event is not None:
                self.on_event(event)

    def metrics(self, clipper_metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Return the clipper's metrics together with the guard's."""
        record = self.record
        return {**clipper_metrics, "rollbacks": record.rollbacks, "rate_factor": record.rate_factor}

    def events(self, clipper_events: Iterable[Event]) -> list[Event]:
        """Return the clipper's events together with the guard's, in the order of their steps."""
        events = [
            *_merge_origins(clipper_events, self.nonfinite_steps),
            *map(dict, self.record.events),
        ]
        return sorted(events, key=lambda event: event["step"])

    def dump(self) -> dict[str, Any]:
        journal = {
            "curve": self.curve.dump(),
            "bad_steps": dump_lines(each.event() for each in self.nonfinite_steps),
            "ruined_buffers": list(self.ruined_buffers),
        }
        return {"recovery": self.record.dump(), "journal": journal}

    @staticmethod
    def load(recovery: Any, journal: Any) -> "GuardLog":
        log = GuardLog()
        log.record = RunRecord.load(recovery)
        require_keys("journal", journal, {"curve", "bad_steps", "ruined_buffers"})
        if not isinstance(steps := journal["ruined_buffers"], list):
            raise StateError("damaged state: 'ruined_buffers' must be a list")
        log.curve = CurveBins.load(journal["curve"])
        log.nonfinite_steps = [
            *map(NonfiniteStep.load, load_lines("bad_steps", journal["bad_steps"]))
        ]
        log.ruined_buffers = parse_array("ruined_buffers", steps, (len(steps),), "i").tolist()
        return log

    def _add_nonfinite_step(self, new: NonfiniteStep) -> None:
        # Steps in a row that have the same origin share one log line.
        last = self.nonfinite_steps[-1] if self.nonfinite_steps else None
        is_repeat = last is not None and last.origin == new.origin and new.step - last.step <= 1
        self.record.increment_total("bad_steps", default=len(self.nonfinite_steps))
        self.nonfinite_steps.append(new)
        del self.nonfinite_steps[_STEPS_AT_EACH_END:-_STEPS_AT_EACH_END]
        self.needs_saving = True
        needs_line = not (is_repeat or new.origin.is_from_loss_scale())
        if needs_line and self._line_budget.take(1, self._tries) and self.is_first_process:
            verb = "skipped:" if new.is_skipped else "had"
            _LOGGER.warning("guard: %s", f"step {new.step} {verb} {new.describe()}")


def _merge_origins(events: Iterable[Event], steps: Iterable[NonfiniteStep]) -> list[Event]:
    """Add the origins to a monitor's events, and the non-finite steps that no gradient showed."""
    unmatched = list(steps)
    merged = [dict(event) for event in events]
    for event in merged:
        if not math.isfinite(event["norm"]):
            match = next((each for each in unmatched if each.step == event["step"]), None)
            event["origin"] = (Origin() if match is None else match.origin).dump()
            unmatched = [each for each in unmatched if each is not match]
    return merged + [each.event() for each in unmatched]


def _describe_event(event: Event) -> str | None:
    """Return the log line for an event of the guard. A rise of the loss gets none."""
    step, factor = event["step"], event.get("rate_factor", 1)
    match event["action"]:
        case "rolled_back":
            cause = ROLLBACK_CAUSES[event["cause"]]
            text = f"step {step} rolled back to step {event['to_step']}: {cause}"
        case "rollback_undone":
            text = f"step {step} undid the last rollback, as the earlier weights did no better"
        case "repaired":
            text = (
                f"step {step} put earlier values into the tensors that held NaN, inf or huge "
                "values. The other tensors stay, as your code changed them since the last snapshot"
            )
        case "stood_down":
            text = (
                f"from step {step} on the guard leaves a rising loss alone, as its rollbacks have "
                "not helped. It still recovers from NaN and inf"
            )
        case "rate_limited":
            lr = event["scheduled_rate"]
            lowered = f"{lr * factor:.2g} instead of {lr:.2g}"
            if lr == 1:  # Exactly 1 stands for a learning rate that is not known.
                lowered = f"{factor:.2g} times the scheduled one"
            return (
                f"the learning rate looks too high, so at step {step} the guard holds it at "
                f"{lowered}. For a range test or a sweep, pass limit_rate=False"
            )
        case _:
            return None
    return f"{text}. The learning rate is now multiplied by {factor:.3g}" if factor < 1 else text


def check_on_event(on_event: OnEvent | None) -> OnEvent | None:
    """Return a public `Guard`'s argument `on_event`, or raise `TypeError`."""
    if on_event is not None and not callable(on_event):
        raise TypeError(f"on_event must be a function that takes an event, got {on_event!r}")
    return on_event


class SavedGuard(NamedTuple):
    """The contents of a guard's `state_dict`.

    Attributes:
        rule_text: The `repr` of the guard's rule, or None if only a clipper's state was saved.
        clipper: The clipper's saved state. A trainer with several optimizers saves a dict of them.
    """

    rule_text: str | None
    clipper: Any
    log: GuardLog

    def dump(self) -> dict[str, Any]:
        header = {"format": _FORMAT, "rule": "guard", "guard": self.rule_text}
        return {**header, **self.log.dump(), "clipper": self.clipper}

    @staticmethod
    def load(saved: Any) -> "SavedGuard":
        if not (isinstance(saved, Mapping) and "guard" in saved):
            return SavedGuard(None, saved, GuardLog())
        check_format(saved)
        keys = {"format", "rule", "guard", "recovery", "journal", "clipper"}
        require_keys("the state", saved, keys)
        if not isinstance(saved["guard"], str):
            raise StateError("damaged state: 'guard' must be the text of a rule")
        log = GuardLog.load(saved["recovery"], saved["journal"])
        return SavedGuard(saved["guard"], saved["clipper"], log)

    def first_clipper(self) -> Any:
        """Return the state of the only clipper, or of the first optimizer's."""
        is_nested = isinstance(self.clipper, Mapping) and "format" not in self.clipper
        return next(iter(self.clipper.values()), None) if is_nested else self.clipper

    def rule(self) -> Rule:
        """Return the rule that the saved guard ran, which may not be this release's default."""
        try:
            return make_guard_rule(self.rule_text)
        except ValueError as error:
            message = f"pass the rule that the saved guard ran, because of {error}"
            raise StateError(message) from None
