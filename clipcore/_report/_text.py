"""The report on monitors as text for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from clipcore._errors import printable
from clipcore._guard._nan_origin import Origin
from clipcore._report._events import Event, is_bad

# Each has its own bound, so that a run of bad steps cannot hide the spike before it.
_MOST_BAD_STEPS = 5
_MOST_SPIKES = 15
_MOST_LAYERS = 10
_MOST_ROLLBACKS = 5


def render(report: dict[str, Any]) -> str:
    monitors = report["monitors"]
    lines = []
    for monitor in monitors:
        label = f"{monitor['place']}: " if len(monitors) > 1 else ""
        lines += [*(wrapped(printable(label + finding)) for finding in monitor["verdict"]), ""]
    if "source" in report:
        lines.append(f"{'Source':<9}{printable(report['source'])}")
    for monitor in monitors:
        if len(monitors) > 1:
            lines += ["", f"{'Monitor':<9}{printable(monitor['place'])}"]
        lines += _lines(monitor)
    if report["notes"]:
        lines += ["", *(wrapped(f"- {printable(note)}") for note in report["notes"])]
    return "\n".join(lines)


def wrapped(line: str) -> str:
    return textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False)


def _lines(monitor: dict[str, Any]) -> Iterator[str]:
    events = monitor["events"]
    layers = monitor["layers"]
    lost = monitor["events_not_kept"]
    steps = monitor["steps"]
    recorded = monitor["recorded_steps"]
    window = f", with the norms of the last {recorded:,}" if recorded < steps else ""
    yield f"{'Steps':<9}{steps:,}{window}"
    if (bounded := monitor["bounded_steps"]) is not None:
        yield f"{'Bounded':<9}{bounded:,} of the steps had an update that was over the bound"
    if rollbacks := monitor["rollbacks"][-_MOST_ROLLBACKS:]:
        moves = ", ".join(f"{each['step']} to {each['to_step']}" for each in rollbacks)
        yield f"{'Undone':<9}by rolling back from step {moves}"
    if not events:
        yield f"{'Events':<9}none"
        return
    bad = [*filter(is_bad, events)]
    spikes = [event for event in events if not is_bad(event)]
    if lost:
        kept = f"of which {len(events):,} were kept"
        nonfinite = f"{monitor['nonfinite_steps']:,} steps had NaN or inf"
        yield f"{'Events':<9}{len(events) + lost:,}, {kept}; {nonfinite}"
    else:
        yield f"{'Events':<9}{len(events):,}, of which {len(bad):,} had NaN or inf"

    shown = bad[:_MOST_BAD_STEPS] + spikes[:_MOST_SPIKES]
    header: tuple[str, ...] = ("Step", "Action", "Norm", "Usual", "Times usual", "Where")
    yield from _table("><>>><", [header, *(_row(event, monitor["tensors"]) for event in shown)])
    if len(shown) < len(events):
        yield f"and {len(events) - len(shown):,} more, which --json lists"

    if layers:
        rows = [
            (
                printable(layer["name"]),
                *(f"{layer[k]:,}" for k in ("events", "first", "worst_step")),
            )
            for layer in layers[:_MOST_LAYERS]
        ]
        header = ("Layer", "Events that name it", "As the main cause", "Worst step")
        yield from _table("<>>>", [header, *rows])
    if len(layers) > _MOST_LAYERS:
        yield f"and {len(layers) - _MOST_LAYERS:,} more, which --json lists"
    if widespread := sum(event["widespread"] and "origin" not in event for event in events):
        yield ""
        yield f"Events that hit too many layers to single one out: {widespread:,}."


def _row(event: Event, tensors: int) -> tuple[str, ...]:
    return (
        f"{event['step']:,}",
        "let through" if event["action"] == "none" else event["action"],
        f"{float(event['norm']):.4g}",
        f"{event['usual']:.4g}" if event["usual"] else "-",
        "-" if event["size"] is None else f"{float(event['size']):.4g}x",
        _where(event, tensors),
    )


def _where(event: Event, tensors: int) -> str:
    if "origin" in event and (began := Origin.load(event["origin"]).describe()):
        return f"began {began}"
    if not (blamed := event["tensors"]):
        return "-"
    if is_bad(event) and len(blamed) == tensors > 1:
        return f"all {tensors:,} tensors"
    if event["widespread"] and not is_bad(event):
        return "many layers"
    first = blamed[0]
    text = printable(first["name"])
    if not is_bad(event) and first["usual"]:
        text += f" ({float(first['norm']) / first['usual']:.4g}x)"
    if is_bad(event) and len(blamed) > 2:  # A NaN from the backward pass is born nearest the last.
        return f"{text} to {printable(blamed[-1]['name'])}, {len(blamed):,} in all"
    return f"{text} and {len(blamed) - 1:,} more" if len(blamed) > 1 else text


def _table(alignments: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield ""
    for row in rows:
        cells = zip(row, alignments, widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()
