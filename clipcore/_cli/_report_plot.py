"""Draws the report's picture, which has up to three parts for each monitor.

From the top, they are a guard's loss curve, the norm of every step, and a heat map that shows how
far each tensor's norm was over its usual one at each event.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from clipcore._cli import _replay_plot
from clipcore._cli._monitors import MonitorFile
from clipcore._cli._replay_plot import PLAIN_TEXT
from clipcore._engine._diagnostics import Recording
from clipcore._errors import escape_unprintable, pluralize
from clipcore._guard._log import GuardLog
from clipcore._guard._record import Event
from clipcore._report._monitor_report import is_nonfinite_event, rank_events

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

_HEAT_COLOURS = ["#ffffff", "#fed98e", "#fe9929", "#d7301f", "#7f0000"]
_NONFINITE_COLOUR = "#2350c8"
_UNKNOWN_COLOUR = "#d4d4d4"
_MAX_LABELLED_SPIKES = 6
_MAX_TICKS = 50
_MAX_COLUMNS = 200
# A large model's tensors share a few rows of the heat map, so that every row can have a label. The
# most blamed tensors each get a row to themselves, which can cut a shared row in two.
_SHARED_ROWS = 16
_BLAMED_ROWS = 12
_MAX_ROWS = _SHARED_ROWS + 2 * _BLAMED_ROWS


def draw(saved: MonitorFile) -> "Figure":
    from matplotlib.figure import Figure

    # Each part has a height in inches, and a function that draws it.
    parts: list[tuple[float, Callable[[SubFigure], None]]] = []
    for monitor in saved.monitors:
        recording = monitor.recording
        events = rank_events(recording)
        if len(monitor.log.curve.means().step):
            parts.append((3.0, partial(_draw_losses, monitor.log)))
        title = Path(saved.source).name
        if len(saved.monitors) > 1:
            title += f", {monitor.place[-70:]}"
        title += f": {pluralize(len(events), 'event')} kept of {recording.last_step:,} steps"
        parts.append((3.1, partial(_draw_norms, recording, events, escape_unprintable(title))))
        if events and recording.names:
            rows = _choose_rows(recording.names, events)
            height = 1.3 + 0.15 * max(len(rows), 6)
            parts.append((height, partial(_draw_heat_map, recording, events, rows)))

    heights = [height for height, _ in parts]
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    subfigures = figure.subfigures(len(parts), height_ratios=heights, squeeze=False)[:, 0]
    for subfigure, (_, draw_part) in zip(subfigures, parts, strict=True):
        draw_part(subfigure)
    return figure


def _draw_losses(log: GuardLog, figure: "SubFigure") -> None:
    """Draw a guard's loss curve with its rollbacks, and below it the share of bounded steps."""
    from matplotlib.ticker import PercentFormatter

    curve, rollbacks = log.curve.means(), log.record.standing_rollbacks()
    upper, lower = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    upper.plot(curve.step, curve.loss, color="#333333", linewidth=1.2)
    finite = curve.loss[np.isfinite(curve.loss)]
    has_wide_range = finite.size and 0 < 30 * finite.min() < finite.max()
    upper.set(ylabel="loss", yscale="log" if has_wide_range else "linear")
    for index, event in enumerate(rollbacks):
        label = "undone by a rollback" if index == 0 else None
        upper.axvspan(event["to_step"], event["step"], color="#d7301f", alpha=0.2, label=label)
    if rollbacks:
        upper.legend(loc="lower right", bbox_to_anchor=(1, 0.98), frameon=False)
    # The first bin does not start at step 0 if the guard joined the run late.
    bin_width = curve.step[1] - curve.step[0] if len(curve.step) > 1 else 1
    edges = [curve.step[0] - bin_width, *curve.step]
    lower.stairs(curve.share_bounded, edges, fill=True, color="#fe9929")
    lower.set(ylim=(0, 1), xlabel="step", ylabel="steps\nbounded")
    lower.yaxis.set_major_formatter(PercentFormatter(1))


def _draw_norms(
    recording: Recording, events: Sequence[Event], title: str, figure: "SubFigure"
) -> None:
    """Draw the norms and limits in the monitor's window, and mark its events."""
    steps, norms, limits = recording.steps(), recording.norms, recording.limits
    event_steps, event_norms = recording.event_table.step, recording.event_table.norm
    is_finite = np.isfinite(event_norms)
    window_start = recording.last_step - len(steps)
    # Events from long before the window would squash it, and so get a separate panel on the left.
    is_earlier = event_steps <= window_start
    widths = [1, 3] if is_earlier.any() else [1]
    panels = figure.subplots(ncols=len(widths), sharey=True, squeeze=False, width_ratios=widths)[0]
    low, high = _replay_plot.choose_norm_range(np.append(norms, event_norms), limits)
    high *= (high / low) ** 0.06  # This leaves space for labels and for the non-finite steps.
    panels[0].set(yscale="log", ylim=(low, high))

    window = panels[-1]
    marks = event_steps[~is_earlier & is_finite], event_norms[~is_earlier & is_finite]
    # The norms also show the non-finite steps whose events the monitor has dropped.
    _replay_plot.draw_panel(window, steps, norms, limits, marks, steps[~np.isfinite(norms)])
    _replay_plot.set_ticks(window, high / low)
    window.set_xlabel("step")
    _label_spikes(window, [event for event in events if event["step"] > window_start], 25)
    window.label_outer()

    if is_earlier.any():
        earlier, empty = panels[0], np.empty(0)
        marks = event_steps[is_earlier & is_finite], event_norms[is_earlier & is_finite]
        nonfinite_steps = event_steps[is_earlier & ~is_finite]
        _replay_plot.draw_panel(earlier, empty, empty, empty, marks, nonfinite_steps)
        _replay_plot.set_ticks(earlier, high / low)
        earlier.set(xlabel="step, of earlier events", xlim=(0, 1.03 * window_start + 1))
        earlier.locator_params("x", nbins=3)
        _label_spikes(earlier, [event for event in events if event["step"] <= window_start], 6)

    figure.suptitle(title, **PLAIN_TEXT)
    keys = _replay_plot.make_legend("norm", "event", has_nonfinite=not is_finite.all())
    window.legend(
        handles=keys, loc="lower right", bbox_to_anchor=(1, 0.98), ncols=len(keys), frameon=False
    )


def _label_spikes(axes: "Axes", events: Sequence[Event], labels_across: int) -> None:
    """Write the steps beside the worst spikes. `labels_across` labels would fit side by side."""
    norms = {event["step"]: event["norm"] for event in events if not is_nonfinite_event(event)}
    left, right = axes.get_xlim()
    for step in _drop_crowded(norms, (right - left) / labels_across)[:_MAX_LABELLED_SPIKES]:
        point = step, float(_replay_plot.drawable(np.array(norms[step])))
        axes.annotate(f"{step:,}", point, (4, 1), textcoords="offset points", fontsize=8)


def _drop_crowded(positions: Iterable[int], gap: float) -> list[int]:
    """Drop each position that is within `gap` of one that was chosen before it."""
    chosen: list[int] = []
    for position in positions:
        if all(abs(position - other) >= gap for other in chosen):
            chosen.append(position)
    return chosen


def _choose_rows(names: Sequence[str], events: Sequence[Event]) -> dict[int, bool]:
    """Map the first tensor of each row of the heat map to True if it is among the most blamed.

    Those are the main tensors of the worst events, and then the ones that events name most often.
    """
    causes = [event["tensors"] for event in events if event["tensors"] and not event["widespread"]]
    main_names = [tensors[0]["name"] for tensors in causes[: _BLAMED_ROWS // 2]]
    counts = Counter(tensor["name"] for tensors in causes for tensor in tensors)
    ranked = list(dict.fromkeys([*main_names, *(name for name, _ in counts.most_common())]))
    blamed = [names.index(name) for name in ranked[:_BLAMED_ROWS]]

    shared = _split_evenly(len(names), _SHARED_ROWS if len(names) > _MAX_ROWS else len(names))
    starts = {*shared.tolist(), *blamed, *(index + 1 for index in blamed)} - {len(names)}
    return {start: start in blamed for start in sorted(starts)}


def _split_evenly(count: int, max_groups: int) -> NDArray[np.intp]:
    """Return the first index of each group, for `count` items in groups of nearly equal size."""
    return np.unique(np.arange(max_groups) * count // max_groups)


def _draw_heat_map(
    recording: Recording, events: Sequence[Event], rows: dict[int, bool], figure: "SubFigure"
) -> None:
    from matplotlib.colors import LinearSegmentedColormap, LogNorm
    from matplotlib.patches import Patch
    from matplotlib.ticker import LogLocator

    # A ratio is inf if the tensor's norm is not finite, and NaN if it has no usual norm.
    norms, usual = recording.event_table.tensor_norms, recording.event_table.tensor_usual
    with np.errstate(over="ignore"):
        ratios = norms / np.where(usual > 0, usual, np.nan)
    ratios = np.where(np.isfinite(norms), np.minimum(ratios, 1e100), np.inf)
    # A cell shows its largest ratio, since a mean would hide one tensor among sixty.
    columns = _split_evenly(len(ratios), _MAX_COLUMNS)
    cells = np.fmax.reduceat(np.fmax.reduceat(ratios, columns), list(rows), axis=1).T

    # The colour scale has a cap, so that one huge spike does not bleach the others.
    top = float(np.clip(cells[np.isfinite(cells)].max(initial=0), 10, 300))
    colours = LinearSegmentedColormap.from_list("heat", _HEAT_COLOURS)
    axes = figure.subplots()
    mesh = axes.pcolormesh(
        np.where(np.isinf(cells), 2 * top, np.clip(cells, 1, top)),
        cmap=colours.with_extremes(over=_NONFINITE_COLOUR, bad=_UNKNOWN_COLOUR),
        norm=LogNorm(1, top * 1.001),
        edgecolors="#f0f0f0",
        linewidth=0.3 if len(columns) <= _MAX_TICKS else 0,
    )
    bar = figure.colorbar(mesh, pad=0.015, aspect=max(len(rows), 10), format="{x:g}x")
    bar.locator = LogLocator(subs=(1, 3))
    bar.minorticks_off()
    bar.set_label("norm / usual", fontsize=9)
    _label_rows(axes, recording.names, rows)
    _label_columns(axes, recording, events, columns)

    keys = []
    if np.isinf(cells).any():
        keys.append(Patch(color=_NONFINITE_COLOUR, label="NaN or inf"))
    if np.isnan(cells).any():
        keys.append(Patch(color=_UNKNOWN_COLOUR, label="no usual norm"))
    if len(rows) < len(recording.names):
        keys.append(Patch(color="none", label="+n: the largest of this tensor and the next n"))
    if keys:
        axes.legend(
            handles=keys,
            loc="lower right",
            bbox_to_anchor=(1, 1),
            ncols=3,
            frameon=False,
            fontsize=9,
        )


def _label_rows(axes: "Axes", names: Sequence[str], rows: dict[int, bool]) -> None:
    labels = []
    for start, size in zip(rows, np.diff([*rows, len(names)]), strict=True):
        name = escape_unprintable(names[start])
        if len(name) > 55:
            name = f"{name[:26]}...{name[-26:]}"
        labels.append(name if size == 1 else f"{name} +{size - 1:,}")
    axes.set_ylim(len(rows), 0)
    axes.set_yticks(np.arange(len(rows)) + 0.5, labels, fontsize=8, **PLAIN_TEXT)
    for label, is_blamed in zip(axes.get_yticklabels(), rows.values(), strict=True):
        label.set(color="black" if is_blamed else "#666666", weight="bold" if is_blamed else None)


def _label_columns(
    axes: "Axes", recording: Recording, events: Sequence[Event], columns: NDArray[np.intp]
) -> None:
    """Label the columns with their steps. Where not all fit, those of the worse events win."""
    worst_steps: dict[int, int] = {}
    for event in events:
        index = np.searchsorted(recording.event_table.step, event["step"])
        worst_steps.setdefault(int(np.searchsorted(columns, index, "right")), event["step"])
    ticks = sorted(_drop_crowded(worst_steps, len(columns) / _MAX_TICKS))
    labels = [f"{worst_steps[tick]:,}" for tick in ticks]
    rotation = 90 if len(columns) > 12 else 0
    axes.set_xticks(np.array(ticks) - 0.5, labels, fontsize=8, rotation=rotation)
    axes.tick_params(length=2)
    axes.set_xlabel("events, by step")
