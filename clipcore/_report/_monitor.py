"""All that a report draws on, from the saved state of a monitor or a guard."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from clipcore._criteria._criterion import parse_array
from clipcore._engine._recording import Recording
from clipcore._engine._saved import is_a_monitors, parse_tensors
from clipcore._errors import StateError
from clipcore._guard._log import GuardLog, SavedGuard
from clipcore._report._evidence import LOST_STEPS_WINDOW, Evidence, LostSteps
from clipcore._report._losses import LossHistory
from clipcore._report._norms import Norms
from clipcore._rules._monitor_state import recording_in
from clipcore._rules._update_bounds import filled_share

_NEWEST_EVENTS = 50
"""A monitor keeps at least this many of its last events, unless it was told otherwise."""


class Monitor(NamedTuple):
    place: str
    """The keys that lead to it in its file."""
    recording: Recording
    bounded_steps: int | None
    """None unless the rule bounds updates."""
    far_over: Mapping[str, float]
    """By name, on which share of the last 50 or so steps a tensor was far over its bound."""
    log: GuardLog
    """It is empty without a guard."""
    nonfinite_steps: int

    def evidence(self) -> Evidence:
        recording, steps = self.recording, self.recording.steps()
        filled = filled_share(max(recording.last_step, 1))
        return Evidence(
            recording.last_step,
            self.log,
            Norms(recording.norms, lambda position: f"step {steps[position]:,}"),
            LossHistory.of_guard(self.log),
            recording,
            self._lost_steps(),
            {name: min(share / filled, 1) for name, share in self.far_over.items()},
            nonfinite_steps=self.nonfinite_steps,
        )

    def _lost_steps(self) -> LostSteps:
        recording, curve = self.recording, self.log.curve.means()
        is_nonfinite = ~np.isfinite(recording.norms[::-1])
        if len(curve.step):
            is_recent = np.cumsum(curve.tries[::-1])[::-1] - curve.tries < LOST_STEPS_WINDOW
            tries = int(curve.tries[is_recent].sum())
            lost = round((curve.share_lost * curve.tries)[is_recent].sum())
            counted = recording.last_step - int(curve.step[~is_recent].max(initial=0))
            dropped = min(max(tries - counted, 0), lost)
        else:
            tries, dropped = min(recording.last_step, _NEWEST_EVENTS), 0
            events = recording.events(recording.last_step - tries)
            lost = sum(event["action"] == "skipped" for event in events)
            lost = max(lost, int(is_nonfinite[:tries].sum()))
        nonfinite = min(int(is_nonfinite[: tries - dropped].sum()), lost - dropped)
        spikes = lost - dropped - nonfinite
        return LostSteps(tries, {"loss scale": dropped, "nonfinite": nonfinite, "spike": spikes})


def monitors_in_state(place: str, state: Mapping[str, Any]) -> list[Monitor]:
    """A guard on a trainer with several optimizers has one for each. It raises `StateError`."""
    guard = SavedGuard.load(state)
    if is_a_monitors(guard.clipper):
        return [_monitor(place, guard.clipper, guard)]
    if not (isinstance(guard.clipper, Mapping) and guard.clipper):
        raise StateError("damaged state: 'clipper' must be the state of a monitor")
    return [
        _monitor(f"{place}/{key}".lstrip("/"), own, guard) for key, own in guard.clipper.items()
    ]


def _monitor(place: str, saved: Any, guard: SavedGuard) -> Monitor:
    recording = recording_in(saved)
    metrics = saved["metrics"]
    bounded = metrics.get("bounded_steps")
    far_over = dict(_far_over_in(saved, recording.names))
    bounded = bounded if type(bounded) is int else None
    nonfinite = metrics.get("nonfinite_steps")
    nonfinite = nonfinite if type(nonfinite) is int else 0
    return Monitor(place, recording, bounded, far_over, guard.log, nonfinite)


def _far_over_in(saved: object, labels: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    if not isinstance(saved, Mapping):
        return
    history = saved.get("history")
    if isinstance(history, Mapping) and "far_over" in history and saved.get("shapes"):
        tensors = parse_tensors({"names": saved.get("names"), "shapes": saved["shapes"]})
        count = len(tensors.shapes)
        names = tensors.names or (labels if len(labels) == count else map(str, range(count)))
        shares = parse_array("far_over", history["far_over"], (count,), "f").tolist()
        yield from zip(names, shares, strict=True)
    parts = saved.get("parts")
    for part in parts.values() if isinstance(parts, Mapping) else ():
        yield from _far_over_in(part, labels)
