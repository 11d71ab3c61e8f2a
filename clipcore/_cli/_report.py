"""What `clipcore report` says of a monitor, as data for `json_pieces`."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clipcore._cli._monitors import Monitor, Saved
from clipcore._engine._event_log import size_of
from clipcore._engine._recording import Recording
from clipcore._engine._saved import json_number

_PART_OF_A_LAYER = re.compile(r"(?<=.)[./](?:weight|bias|kernel|scale|gamma|beta|w|b)$")
_MOST_LAYERS_OF_A_BAD_STEP = 5

Event = dict[str, Any]


def report_on(saved: Saved) -> dict[str, Any]:
    monitors = [_summary(monitor) for monitor in saved.monitors]
    return {"source": saved.source, "monitors": monitors, "notes": saved.notes}


def worst_first(recording: Recording) -> list[Event]:
    """Each also says whether it is `widespread`, so that no few layers are to blame."""
    events = recording.events()
    kept = recording.kept
    most = min(_MOST_LAYERS_OF_A_BAD_STEP, len(set(map(_layer_of, recording.names))) / 2)
    for event, norms, usual in zip(events, kept.tensor_norms, kept.tensor_usual, strict=True):
        if is_bad(event):  # A NaN mostly spreads through the whole model.
            event["widespread"] = len(_layers_in(event)) > most
        else:
            event["widespread"] = _is_mostly_beyond(len(event["tensors"]), norms, usual)
    # Bad steps stay in order, since the first of them tells most.
    return sorted(events, key=lambda event: (is_bad(event), size_of(event)), reverse=True)


def is_bad(event: Mapping[str, Any]) -> bool:
    return not math.isfinite(float(event["norm"]))


def _is_mostly_beyond(named: int, norms: NDArray[np.float64], usual: NDArray[np.float64]) -> bool:
    """If a whole model rises, the tensors that an event names are merely its largest."""
    with np.errstate(all="ignore"):
        unit = norms.max(initial=0)
        rises = np.sort(np.maximum((norms / unit) ** 2 - (usual / unit) ** 2, 0))[::-1]
    return bool(rises[named:].sum() > rises[:named].sum())


def _layer_of(name: str) -> str:
    return _PART_OF_A_LAYER.sub("", name)


def _layers_in(event: Event) -> list[str]:
    return list(dict.fromkeys(_layer_of(tensor["name"]) for tensor in event["tensors"]))


def _summary(monitor: Monitor) -> dict[str, Any]:
    recording = monitor.recording
    events = worst_first(monitor.recording)
    return {
        "place": monitor.place,
        "steps": recording.last_step,
        "recorded_steps": len(recording.norms),
        "bounded_steps": monitor.bounded_steps,
        "tensors": len(recording.names),
        "events_not_kept": int(np.max(recording.kept.number, initial=0)) - len(events),
        "events": [*map(_strict, events)],
        "layers": _ranked_layers([event for event in events if not event["widespread"]]),
    }


def _ranked_layers(events: Sequence[Event]) -> list[dict[str, Any]]:
    """Ties go to the layer of the worse event, which comes earlier in `events`."""
    counts: Counter[str] = Counter()
    firsts: Counter[str] = Counter()
    worst_steps: dict[str, int] = {}
    for event in events:
        layers = _layers_in(event)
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
