"""The report on the saved state of a monitor or a guard, for `report()` and `clipcore report`.

It is made in three stages. `load_monitors` reads the state, `summarize_monitor` turns each monitor
into the data that `--json` prints, and `format_report` lays that data out for a terminal.
"""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from clipcore._criteria._criterion import parse_array
from clipcore._engine._diagnostics import Recording, event_size
from clipcore._engine._saved import is_monitor_state, json_number, parse_tensors
from clipcore._errors import StateError, escape_unprintable
from clipcore._guard._log import GuardLog, SavedGuard
from clipcore._guard._nan_origin import Origin
from clipcore._guard._record import Event
from clipcore._report._curve_findings import layer_name
from clipcore._report._evidence import (
    LOST_STEPS_WINDOW,
    Evidence,
    LossSeries,
    LostStepCause,
    NormSeries,
)
from clipcore._report._findings import make_verdict
from clipcore._rules._clip_update import max_share_far_over
from clipcore._rules._monitor_state import parse_recording

_NEWEST_EVENTS = 50
"""By default, a monitor keeps at least this many of its last events."""
_MAX_LAYERS_BLAMED_FOR_NAN = 5
# Each kind of row has its own maximum, so that many non-finite steps cannot hide a spike.
_MAX_NONFINITE_ROWS = 5
_MAX_SPIKE_ROWS = 15
_MAX_LAYER_ROWS = 10
_MAX_ROLLBACKS_SHOWN = 5


def report_as_text(state: Mapping[str, Any]) -> str:
    """Return the report on the `state_dict` of a guard or a monitor."""
    summaries = [summarize_monitor(monitor) for monitor in load_monitors("", state)]
    return format_report({"monitors": summaries, "notes": []})


# Reading the saved state


class SavedMonitor(NamedTuple):
    """What the report needs of one monitor's saved state.

    Attributes:
        place: The keys that lead to the state in its file.
        bounded_steps: How many steps were bounded, or None if the rule bounds no updates.
        far_over: By tensor, on which share of the last 50 or so steps it was far over its bound.
        log: The guard's log, which is empty without a guard.
    """

    place: str
    recording: Recording
    bounded_steps: int | None
    far_over: Mapping[str, float]
    log: GuardLog
    nonfinite_steps: int

    def evidence(self) -> Evidence:
        recording, steps = self.recording, self.recording.steps()
        # The shares are moving averages that start at 0, and so are too low early in a run.
        filled = max_share_far_over(max(recording.last_step, 1))
        return Evidence(
            recording.last_step,
            self.log,
            NormSeries(recording.norms, lambda index: f"step {steps[index]:,}"),
            LossSeries.from_guard(self.log),
            recording,
            *self._count_lost_steps(),
            far_over={name: min(share / filled, 1) for name, share in self.far_over.items()},
            nonfinite_steps=self.nonfinite_steps,
        )

    def _count_lost_steps(self) -> tuple[int, dict[LostStepCause, int]]:
        """Return a number of recent steps, and how many of them each cause has cost."""
        recording, curve = self.recording, self.log.curve.means()
        is_nonfinite = ~np.isfinite(recording.norms[::-1])  # The newest step comes first.
        if len(curve.step):
            later_tries = np.cumsum(curve.tries[::-1])[::-1] - curve.tries
            is_recent = later_tries < LOST_STEPS_WINDOW
            tries = int(curve.tries[is_recent].sum())
            lost = round((curve.share_lost * curve.tries)[is_recent].sum())
            # The tries that the monitor never counted were dropped by a loss scaler.
            counted = recording.last_step - int(curve.step[~is_recent].max(initial=0))
            dropped = min(max(tries - counted, 0), lost)
        else:  # Without a guard's curve, only the events show which steps were skipped.
            tries, dropped = min(recording.last_step, _NEWEST_EVENTS), 0
            events = recording.events(recording.last_step - tries)
            skipped = sum(event["action"] == "skipped" for event in events)
            lost = max(skipped, int(is_nonfinite[:tries].sum()))
        nonfinite = min(int(is_nonfinite[: tries - dropped].sum()), lost - dropped)
        spikes = lost - dropped - nonfinite
        return tries, {"loss scale": dropped, "nonfinite": nonfinite, "spike": spikes}


def load_monitors(place: str, state: Mapping[str, Any]) -> list[SavedMonitor]:
    """Read the state of a monitor or a guard, or raise `StateError`.

    A guard on a trainer with several optimizers has one monitor for each.
    """
    guard = SavedGuard.load(state)
    if is_monitor_state(guard.clipper):
        return [_load_monitor(place, guard.clipper, guard.log)]
    if not (isinstance(guard.clipper, Mapping) and guard.clipper):
        raise StateError("damaged state: 'clipper' must be the state of a monitor")
    states = guard.clipper.items()
    return [_load_monitor(f"{place}/{key}".lstrip("/"), saved, guard.log) for key, saved in states]


def _load_monitor(place: str, saved: Any, log: GuardLog) -> SavedMonitor:
    recording = parse_recording(saved)
    counters = {name: value for name, value in saved["metrics"].items() if type(value) is int}
    bounded, nonfinite = counters.get("bounded_steps"), counters.get("nonfinite_steps", 0)
    far_over = dict(_read_far_over(saved, recording.names))
    return SavedMonitor(place, recording, bounded, far_over, log, nonfinite)


def _read_far_over(saved: object, labels: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    """Yield each tensor's name and share, from every part of a saved rule that bounds updates."""
    if not isinstance(saved, Mapping):
        return
    history = saved.get("history")
    if isinstance(history, Mapping) and "far_over" in history and saved.get("shapes"):
        tensors = parse_tensors({"names": saved.get("names"), "shapes": saved["shapes"]})
        count = len(tensors.shapes)
        names = tensors.names or (labels if len(labels) == count else map(str, range(count)))
        shares = parse_array("far_over", history["far_over"], (count,), "f").tolist()
        yield from zip(names, shares, strict=True)
    if isinstance(parts := saved.get("parts"), Mapping):
        for part in parts.values():
            yield from _read_far_over(part, labels)


# Summarizing a monitor as data


def summarize_monitor(monitor: SavedMonitor) -> dict[str, Any]:
    """Return the report on one monitor as strict JSON data. docs/reference.md lists the keys."""
    recording, log = monitor.recording, monitor.log
    events = rank_events(recording)
    origins = {each.step: {"origin": each.origin.dump()} for each in reversed(log.nonfinite_steps)}
    return {
        "place": monitor.place,
        "verdict": make_verdict(monitor.evidence()),
        "steps": recording.last_step,
        "recorded_steps": len(recording.norms),
        "bounded_steps": monitor.bounded_steps,
        "nonfinite_steps": log.record.totals.get("bad_steps", monitor.nonfinite_steps),
        "tensors": len(recording.names),
        "events_not_kept": int(np.max(recording.event_table.number, initial=0)) - len(events),
        "events": [_to_strict_json(event) | origins.get(event["step"], {}) for event in events],
        "bad_steps": [each.event() for each in log.nonfinite_steps],
        "rollbacks": log.record.standing_rollbacks(),
        "layers": _rank_layers([event for event in events if not event["widespread"]]),
    }


def rank_events(recording: Recording) -> list[Event]:
    """Return a monitor's events, with the worst first.

    Each gains the key `widespread`, which is True if it hit too many layers to blame a few.
    """
    events, arrays = recording.events(), recording.event_table
    max_layers = min(_MAX_LAYERS_BLAMED_FOR_NAN, len(set(map(layer_name, recording.names))) / 2)
    for event, norms, usual in zip(events, arrays.tensor_norms, arrays.tensor_usual, strict=True):
        if is_nonfinite_event(event):  # A NaN mostly spreads through the whole model.
            event["widespread"] = len(_list_layers(event)) > max_layers
            continue
        # If the whole model rises, the tensors that an event names are merely its largest.
        with np.errstate(all="ignore"):
            unit = norms.max(initial=0)
            rises = np.sort(np.maximum((norms / unit) ** 2 - (usual / unit) ** 2, 0))[::-1]
        named = len(event["tensors"])
        event["widespread"] = bool(rises[named:].sum() > rises[:named].sum())
    # Non-finite steps stay in their order, since the first of them explains most.
    return sorted(
        events, key=lambda each: (is_nonfinite_event(each), event_size(each)), reverse=True
    )


def is_nonfinite_event(event: Mapping[str, Any]) -> bool:
    return not math.isfinite(float(event["norm"]))


def _list_layers(event: Event) -> list[str]:
    return list(dict.fromkeys(layer_name(tensor["name"]) for tensor in event["tensors"]))


def _rank_layers(events: Sequence[Event]) -> list[dict[str, Any]]:
    """Order the layers by how many events name them. Ties go to the layer of the worse event."""
    counts = Counter(layer for event in events for layer in _list_layers(event))
    leads = Counter(layer for event in events for layer in _list_layers(event)[:1])
    worst = {layer: event["step"] for event in reversed(events) for layer in _list_layers(event)}
    return [
        {"name": name, "events": counts[name], "first": leads[name], "worst_step": worst[name]}
        for name in sorted(counts, key=lambda name: (-counts[name], -leads[name]))
    ]


def _to_strict_json(event: Event) -> Event:
    """Replace NaN and inf in an event by strings, and add its `size` in times the usual norm."""
    size = event_size(event) if event["usual"] and not is_nonfinite_event(event) else None
    tensors = [{**tensor, "norm": json_number(tensor["norm"])} for tensor in event["tensors"]]
    numbers = {key: json_number(event[key]) for key in ("norm", "limit")}
    return {**event, **numbers, "tensors": tensors, "size": size and json_number(size)}


# Formatting the data as text


def format_report(report: dict[str, Any]) -> str:
    """Lay out a report, which has the keys `monitors`, `notes` and perhaps `source`."""
    summaries = report["monitors"]
    lines = []
    for summary in summaries:
        label = f"{summary['place']}: " if len(summaries) > 1 else ""
        lines += [
            *(wrap_line(escape_unprintable(label + finding)) for finding in summary["verdict"]),
            "",
        ]
    if "source" in report:
        lines.append(f"Source   {escape_unprintable(report['source'])}")
    for summary in summaries:
        if len(summaries) > 1:
            lines += ["", f"Monitor  {escape_unprintable(summary['place'])}"]
        lines += _format_counts(summary)
        if summary["events"]:
            lines += _format_events(summary)
    if report["notes"]:
        lines += ["", *(wrap_line(f"- {escape_unprintable(note)}") for note in report["notes"])]
    return "\n".join(lines)


def wrap_line(line: str) -> str:
    return textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False)


def _format_counts(summary: dict[str, Any]) -> Iterator[str]:
    steps, recorded, events = summary["steps"], summary["recorded_steps"], summary["events"]
    window = f", with the norms of the last {recorded:,}" if recorded < steps else ""
    yield f"Steps    {steps:,}{window}"
    if (bounded := summary["bounded_steps"]) is not None:
        yield f"Bounded  {bounded:,} of the steps had an update that was over the bound"
    if rollbacks := summary["rollbacks"][-_MAX_ROLLBACKS_SHOWN:]:
        moves = ", ".join(f"{each['step']} to {each['to_step']}" for each in rollbacks)
        yield f"Undone   by rolling back from step {moves}"
    if not events:
        yield "Events   none"
    elif dropped := summary["events_not_kept"]:
        nonfinite = f"{summary['nonfinite_steps']:,} steps had NaN or inf"
        yield f"Events   {len(events) + dropped:,}, of which {len(events):,} were kept; {nonfinite}"
    else:
        nonfinite_count = sum(map(is_nonfinite_event, events))
        yield f"Events   {len(events):,}, of which {nonfinite_count:,} had NaN or inf"


def _format_events(summary: dict[str, Any]) -> Iterator[str]:
    """Yield the table of the worst events, and that of the layers behind them."""
    events, layers = summary["events"], summary["layers"]
    nonfinite = [event for event in events if is_nonfinite_event(event)]
    spikes = [event for event in events if not is_nonfinite_event(event)]
    rows = [["Step", "Action", "Norm", "Usual", "Times usual", "Where"]]
    for event in nonfinite[:_MAX_NONFINITE_ROWS] + spikes[:_MAX_SPIKE_ROWS]:
        step, norm = f"{event['step']:,}", f"{float(event['norm']):.4g}"
        action = "let through" if event["action"] == "none" else event["action"]
        usual = f"{event['usual']:.4g}" if event["usual"] else "-"
        size = "-" if event["size"] is None else f"{float(event['size']):.4g}x"
        rows.append([step, action, norm, usual, size, _describe_place(event, summary["tensors"])])
    yield from format_table("><>>><", rows, len(events))

    if layers:
        rows = [["Layer", "Events that name it", "As the main cause", "Worst step"]]
        for layer in layers[:_MAX_LAYER_ROWS]:
            counts = [f"{layer[key]:,}" for key in ("events", "first", "worst_step")]
            rows.append([escape_unprintable(layer["name"]), *counts])
        yield from format_table("<>>>", rows, len(layers))
    if widespread := sum(event["widespread"] and "origin" not in event for event in events):
        yield f"\nEvents that hit too many layers to single one out: {widespread:,}."


def _describe_place(event: Event, tensor_count: int) -> str:
    if "origin" in event and (place := Origin.load(event["origin"]).describe()):
        return f"began {place}"
    if not (blamed := event["tensors"]):
        return "-"
    text = escape_unprintable(blamed[0]["name"])
    if is_nonfinite_event(event):
        if len(blamed) == tensor_count > 1:
            return f"all {tensor_count:,} tensors"
        if len(blamed) > 2:  # A NaN from the backward pass begins nearest the last tensor.
            return f"{text} to {escape_unprintable(blamed[-1]['name'])}, {len(blamed):,} in all"
    elif event["widespread"]:
        return "many layers"
    elif blamed[0]["usual"]:
        text += f" ({float(blamed[0]['norm']) / blamed[0]['usual']:.4g}x)"
    return f"{text} and {len(blamed) - 1:,} more" if len(blamed) > 1 else text


def format_table(alignments: str, rows: Sequence[Sequence[str]], total: int = 0) -> Iterator[str]:
    """Yield an empty line, and then the lines of a table whose first row is its header.

    Args:
        alignments: A "<" or a ">" for each column.
        total: How many items there are, if the rows show only some of them.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield ""
    for row in rows:
        cells = zip(row, alignments, widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()
    if (hidden := total - len(rows[1:])) > 0:
        yield f"and {hidden:,} more, which --json lists"
