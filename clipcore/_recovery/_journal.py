"""What a guard notes down for its report, beside what its monitor and its recovery keep."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from clipcore._criteria._criterion import parse_array, require_keys
from clipcore._errors import StateError
from clipcore._recovery._curve import Curve
from clipcore._recovery._lines import as_lines, records_in
from clipcore._recovery._origin import Origin

_KEPT_AT_EACH_END = 50


class BadStep(NamedTuple):
    """One whose loss, gradients or update held NaN or inf."""

    step: int
    is_skipped: bool
    origin: Origin

    def began_in_the_optimizer(self) -> bool:
        return self.origin.where == "optimizer"

    def event(self) -> dict[str, Any]:
        action = "skipped" if self.is_skipped else "none"
        return {"step": self.step, "action": action, "origin": self.origin.dump()}

    def describe(self) -> str:
        began = self.origin.describe()
        what = "NaN or inf" + (f", which began {began}" if began else "")
        return f"step {self.step} {'skipped:' if self.is_skipped else 'had'} {what}"

    @staticmethod
    def load(saved: Any) -> "BadStep":
        require_keys("a step with NaN or inf", saved, {"step", "action", "origin"})
        step = int(parse_array("step", saved["step"], (), "i"))
        return BadStep(step, saved["action"] == "skipped", Origin.load(saved["origin"]))


class Journal:
    def __init__(self) -> None:
        self.curve = Curve()
        self.bad_steps: list[BadStep] = []
        """The first 50, which tell most, and the last 50."""
        self.ruined_buffers: list[int] = []
        """The last 50 steps that were taken, but whose writes to buffers were undone."""

    def note(self, bad_step: BadStep) -> None:
        self.bad_steps.append(bad_step)
        del self.bad_steps[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END]

    def note_ruined_buffers(self, step: int) -> None:
        self.ruined_buffers = [*self.ruined_buffers, step][-_KEPT_AT_EACH_END:]

    def with_origins(self, events: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """A monitor's events, and the bad steps that it cannot see, as it has only gradients."""
        unseen = list(self.bad_steps)
        merged = [dict(event) for event in events]
        for event in merged:
            if not math.isfinite(event["norm"]):
                own = next((each for each in unseen if each.step == event["step"]), None)
                event["origin"] = (Origin() if own is None else own.origin).dump()
                unseen = [each for each in unseen if each is not own]
        return merged + [each.event() for each in unseen]

    def dump(self) -> dict[str, Any]:
        return {
            "curve": self.curve.dump(),
            "bad_steps": as_lines(each.event() for each in self.bad_steps),
            "ruined_buffers": list(self.ruined_buffers),
        }

    @staticmethod
    def load(saved: Any) -> "Journal":
        require_keys("journal", saved, {"curve", "bad_steps", "ruined_buffers"})
        steps = saved["ruined_buffers"]
        if not isinstance(steps, list):
            raise StateError("damaged state: 'ruined_buffers' must be a list")
        journal = Journal()
        journal.curve = Curve.load(saved["curve"])
        journal.bad_steps = [*map(BadStep.load, records_in("bad_steps", saved["bad_steps"]))]
        journal.ruined_buffers = parse_array("ruined_buffers", steps, (len(steps),), "i").tolist()
        return journal
