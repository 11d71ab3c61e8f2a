"""What a run's rollbacks leave behind: their events, and a factor on the learning rate.

It is all of recovery that a checkpoint holds.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from clipcore._criteria._criterion import parse_array, require_keys
from clipcore._errors import StateError
from clipcore._recovery._lines import as_lines, records_in
from clipcore._recovery._recovery import Recovery

CAUSES = {
    "loss": "the loss had risen, and the earlier weights did better on the same data",
    "nonfinite": "every step held NaN or inf, and with the earlier weights none did",
    "rate": "the loss had stopped falling while the bound held back most updates, so the learning "
    "rate is too high",
    "state": "the weights or the optimizer's state held NaN, inf or huge values",
}

# These count snapshots that have earned trust since the last rollback.
_CALM_BEFORE_CLIMBING = 3
_CALM_AS_PROGRESS = 10
_CALM_TO_FORGET = 50
_CLIMBS_FOR_A_CUT = 8
"""That many undo the first cut. Each further cut slows the climb, since it went too far."""
_MOST_EVENTS = 100


@dataclass
class Record:
    rollbacks: int = 0
    rate_factor: float = 1.0
    recent_rollbacks: int = 0
    rollbacks_without_progress: int = 0
    calm_snapshots: int = 0
    first_loss: float | None = None
    events: list[dict[str, Any]] = field(default_factory=list)

    def after_rollback(
        self, settings: Recovery, step: int, to_step: int, cause: str, *, is_too_fast: bool
    ) -> "Record":
        """One accident is no reason to slow a run, unless its rate is known to be too high."""
        is_cut = self.recent_rollbacks > 0 or is_too_fast
        factor = self.rate_factor * (settings.rate_cut if is_cut else 1.0)
        event = {"step": step, "action": "rolled_back", "to_step": to_step, "cause": cause}
        return Record(
            self.rollbacks + 1,
            factor,
            self.recent_rollbacks + 1,
            self.rollbacks_without_progress + 1,
            0,
            self.first_loss,
            [*self.events, {**event, "rate_factor": factor}][-_MOST_EVENTS:],
        )

    def count_calm_snapshot(
        self, settings: Recovery, *, is_progress: bool, may_climb: bool
    ) -> None:
        self.calm_snapshots += 1
        if is_progress or self.calm_snapshots >= _CALM_AS_PROGRESS:
            self.rollbacks_without_progress = 0
        if may_climb and self.calm_snapshots >= _CALM_BEFORE_CLIMBING:
            # A run may resume with settings that never cut.
            cut = settings.rate_cut if settings.rate_cut < 1 else self.rate_factor
            climbs = _CLIMBS_FOR_A_CUT * max(self.recent_rollbacks - 1, 1)
            self.rate_factor = min(self.rate_factor / cut ** (1 / climbs), 1.0)
        if self.calm_snapshots >= _CALM_TO_FORGET:
            self.recent_rollbacks = 0

    def dump(self) -> dict[str, Any]:
        return {**asdict(self), "events": as_lines(self.events)}

    @staticmethod
    def load(saved: Any) -> "Record":
        require_keys("recovery", saved, {each.name for each in fields(Record)})
        counts = ("rollbacks", "recent_rollbacks", "rollbacks_without_progress", "calm_snapshots")
        return Record(
            **{name: _count(saved, name) for name in counts},
            rate_factor=_factor(saved),
            first_loss=None if saved["first_loss"] is None else _number(saved, "first_loss"),
            events=[_event(event) for event in records_in("events", saved["events"])],
        )


def describe_rollback(event: Mapping[str, Any]) -> str:
    factor = event["rate_factor"]
    rate = f". The learning rate is now multiplied by {factor:.3g}" if factor < 1 else ""
    why = CAUSES[event["cause"]]
    return f"step {event['step']} rolled back to step {event['to_step']}: {why}{rate}"


def _event(saved: Any) -> dict[str, Any]:
    require_keys("a rollback", saved, {"step", "action", "to_step", "cause", "rate_factor"})
    if saved["action"] != "rolled_back" or saved["cause"] not in list(CAUSES):
        raise StateError("damaged state: a rollback has an unknown 'action' or 'cause'")
    steps = {name: _count(saved, name) for name in ("step", "to_step")}
    return {**saved, **steps, "rate_factor": _factor(saved)}


def _number(saved: Mapping[str, Any], name: str) -> float:
    return float(parse_array(name, saved[name], (), "f"))


def _count(saved: Mapping[str, Any], name: str) -> int:
    if (count := int(parse_array(name, saved[name], (), "i"))) < 0:
        raise StateError(f"damaged state: {name!r} is negative")
    return count


def _factor(saved: Mapping[str, Any]) -> float:
    if not 0 <= (factor := _number(saved, "rate_factor")) <= 1:
        raise StateError("damaged state: 'rate_factor' must be from 0 to 1")
    return factor
