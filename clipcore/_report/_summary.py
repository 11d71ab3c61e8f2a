"""What a report says of one monitor, as strict JSON data."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from clipcore._engine._event_log import size_of
from clipcore._engine._saved import json_number
from clipcore._report._events import Event, is_bad, layers_in, worst_first
from clipcore._report._findings import verdict_on
from clipcore._report._monitor import Monitor


def summary_of(monitor: Monitor) -> dict[str, Any]:
    recording = monitor.recording
    events = worst_first(recording)
    bad_steps = monitor.log.bad_steps
    origins = {each.step: {"origin": each.origin.dump()} for each in reversed(bad_steps)}
    return {
        "place": monitor.place,
        "verdict": verdict_on(monitor.evidence()),
        "steps": recording.last_step,
        "recorded_steps": len(recording.norms),
        "bounded_steps": monitor.bounded_steps,
        "nonfinite_steps": monitor.log.record.totals.get("bad_steps", monitor.nonfinite_steps),
        "tensors": len(recording.names),
        "events_not_kept": int(np.max(recording.kept.number, initial=0)) - len(events),
        "events": [{**_strict(event), **origins.get(event["step"], {})} for event in events],
        "bad_steps": [each.event() for each in bad_steps],
        "rollbacks": monitor.log.record.standing_rollbacks(),
        "layers": _ranked_layers([event for event in events if not event["widespread"]]),
    }


def _ranked_layers(events: Sequence[Event]) -> list[dict[str, Any]]:
    """Ties go to the layer of the worse event, which comes earlier in `events`."""
    counts: Counter[str] = Counter()
    firsts: Counter[str] = Counter()
    worst_steps: dict[str, int] = {}
    for event in events:
        layers = layers_in(event)
        counts.update(layers)
        firsts.update(layers[:1])
        for layer in layers:
            worst_steps.setdefault(layer, event["step"])
    return [
        {
            "name": name,
            "events": counts[name],
            "first": firsts[name],
            "worst_step": worst_steps[name],
        }
        for name in sorted(counts, key=lambda name: (-counts[name], -firsts[name]))
    ]


def _strict(event: Event) -> Event:
    size = size_of(event) if event["usual"] and not is_bad(event) else None
    tensors = [{**tensor, "norm": json_number(tensor["norm"])} for tensor in event["tensors"]]
    numbers = {key: json_number(event[key]) for key in ("norm", "limit")}
    return {**event, **numbers, "tensors": tensors, "size": size and json_number(size)}
