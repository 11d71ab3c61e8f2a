"""The report's picture: for each monitor, the norms of every step over a heat map of its events."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from clipcore._cli import _plot
from clipcore._cli._course_plot import draw_course
from clipcore._cli._heat_map import HeatMap, heat_map
from clipcore._cli._monitors import Saved
from clipcore._cli._plot import AS_TEXT
from clipcore._cli._trace import Points, Trace, drawable, outline
from clipcore._engine._recording import Recording
from clipcore._errors import printable
from clipcore._report._events import Event, is_bad, worst_first

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

_COURSE_INCHES = 3.0
_NORMS_INCHES = 3.1
_ROW_INCHES = 0.15
_AROUND_ROWS_INCHES = 1.3
_HEAT = ["#ffffff", "#fed98e", "#fe9929", "#d7301f", "#7f0000"]
_NONFINITE = "#2350c8"
_UNKNOWN = "#d4d4d4"
_MOST_NAMED_STEPS = 6
_MOST_TICKS = 50


def draw(saved: Saved) -> "Figure":
    from matplotlib.figure import Figure

    contents = []
    heights = []
    for monitor in saved.monitors:
        recording = monitor.recording
        events = worst_first(recording)
        heat = heat_map(recording, events) if events and recording.names else None
        course = monitor.log.curve.means()
        contents.append((monitor, course, events, heat))
        if len(course.step):
            heights.append(_COURSE_INCHES)
        heights.append(_NORMS_INCHES)
        if heat:
            heights.append(_AROUND_ROWS_INCHES + _ROW_INCHES * max(len(heat.labels), 6))
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    parts = iter(figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0])
    for monitor, course, events, heat in contents:
        place, recording, *_ = monitor
        if len(course.step):
            draw_course(next(parts), course, monitor.log.record.standing_rollbacks())
        name = Path(saved.source).name + (f", {place[-70:]}" if len(contents) > 1 else "")
        count = f"{len(events):,} event{'s' * (len(events) != 1)}"
        title = f"{name}: {count} kept of {recording.last_step:,} steps"
        _norms(next(parts), recording, events, printable(title))
        if heat:
            _tensors(next(parts), heat, recording, events)
    return figure


def _norms(part: "SubFigure", recording: Recording, events: Sequence[Event], title: str) -> None:
    steps = recording.steps()
    kept = recording.kept
    is_earlier = kept.step <= recording.last_step - len(steps)
    # Events from long before the window would squash it, and so get a panel of their own.
    is_split = bool(is_earlier.any())
    panels = part.subplots(
        ncols=1 + is_split, sharey=True, squeeze=False, width_ratios=[1, 3][: 1 + is_split]
    )[0]
    low, high = _plot.span([_trace(recording, np.ones_like(is_earlier), has_lines=True)])
    high *= (high / low) ** 0.06  # Room for the marks of bad steps, and for labels.
    panels[0].set(yscale="log", ylim=(low, high))
    for axes, is_window in zip(panels[::-1], (True, False), strict=False):
        chosen = ~is_earlier if is_window else is_earlier
        _plot.panel(axes, _trace(recording, chosen, has_lines=is_window), len(steps))
        _plot.set_ticks(axes, high / low)
        axes.set_xlabel("step" if is_window else "step, of earlier events")
        if not is_window:
            axes.set_xlim(0, 1.03 * (recording.last_step - len(steps)) + 1)
            axes.locator_params("x", nbins=3)
        here = set(kept.step[chosen].tolist())
        _name_steps(axes, [e for e in events if e["step"] in here], 25 if is_window else 6)
        axes.label_outer()
    part.suptitle(title, **AS_TEXT)
    keys = _plot.legend_keys("norm", "event", has_bad=any(map(is_bad, events)))
    panels[-1].legend(
        handles=keys, loc="lower right", bbox_to_anchor=(1, 0.98), ncols=len(keys), frameon=False
    )


def _trace(recording: Recording, chosen: NDArray[np.bool_], *, has_lines: bool) -> Trace:
    steps = recording.steps()
    kept = recording.kept
    lines = []
    for values in (recording.norms, recording.limits):
        shown = outline(values if has_lines else values[:0])
        lines.append(Points(steps[shown], drawable(values[shown])))
    is_finite = np.isfinite(kept.norm)
    spikes = chosen & is_finite
    # The window also shows the bad steps whose events were not kept.
    bad = steps[~np.isfinite(recording.norms)] if has_lines else kept.step[chosen & ~is_finite]
    return Trace(
        lines[0],
        lines[1],
        Points(kept.step[spikes].astype(np.int64), drawable(kept.norm[spikes])),
        Points(bad.astype(np.int64), np.full(len(bad), np.nan)),
    )


def _name_steps(axes: "Axes", events: Sequence[Event], room: int) -> None:
    """Of the worst spikes. `room` is how many labels would fit side by side."""
    norms = {event["step"]: event["norm"] for event in events if not is_bad(event)}
    left, right = axes.get_xlim()
    for step in _spaced(norms, (right - left) / room)[:_MOST_NAMED_STEPS]:
        point = step, float(drawable(np.array(norms[step])))
        axes.annotate(f"{step:,}", point, (4, 1), textcoords="offset points", fontsize=8)


def _spaced(positions: Iterable[int], gap: float) -> list[int]:
    """Each one that is not within `gap` of one before it."""
    chosen: list[int] = []
    for position in positions:
        if all(abs(position - other) >= gap for other in chosen):
            chosen.append(position)
    return chosen


def _tensors(
    part: "SubFigure", heat: HeatMap, recording: Recording, events: Sequence[Event]
) -> None:
    from matplotlib.colors import LinearSegmentedColormap, LogNorm
    from matplotlib.patches import Patch
    from matplotlib.ticker import LogLocator

    axes = part.subplots()
    (rows, columns) = heat.ratios.shape
    is_nonfinite = np.isinf(heat.ratios)
    is_unknown = np.isnan(heat.ratios)
    # One huge spike must not bleach the others.
    top = float(np.clip(heat.ratios[np.isfinite(heat.ratios)].max(initial=0), 10, 300))
    colours = LinearSegmentedColormap.from_list("heat", _HEAT)
    mesh = axes.pcolormesh(
        np.where(is_nonfinite, 2 * top, np.clip(heat.ratios, 1, top)),
        cmap=colours.with_extremes(over=_NONFINITE, bad=_UNKNOWN),
        norm=LogNorm(1, top * 1.001),
        edgecolors="#f0f0f0",
        linewidth=0.3 if columns <= _MOST_TICKS else 0,
    )
    bar = part.colorbar(mesh, pad=0.015, aspect=max(rows, 10), format="{x:g}x")
    bar.locator = LogLocator(subs=(1, 3))
    bar.minorticks_off()
    bar.set_label("norm / usual", fontsize=9)

    axes.set_ylim(rows, 0)
    axes.set_yticks(np.arange(rows) + 0.5, heat.labels, fontsize=8, **AS_TEXT)
    for label, is_blamed in zip(axes.get_yticklabels(), heat.is_blamed, strict=True):
        label.set(color="black" if is_blamed else "#666666", weight="bold" if is_blamed else None)
    # Where there is no room for every step, the worst event of a stretch names it.
    worst: dict[int, int] = {}
    for event in events:
        position = np.searchsorted(recording.kept.step, event["step"])
        worst.setdefault(int(np.searchsorted(heat.first_events, position, "right")), event["step"])
    ticks = sorted(_spaced(worst, columns / _MOST_TICKS))
    steps = [f"{worst[tick]:,}" for tick in ticks]
    axes.set_xticks(np.array(ticks) - 0.5, steps, fontsize=8, rotation=90 if columns > 12 else 0)
    axes.tick_params(length=2)
    axes.set_xlabel("events, by step")

    keys = [Patch(color=_NONFINITE, label="NaN or inf")] * bool(is_nonfinite.any())
    keys += [Patch(color=_UNKNOWN, label="no usual norm")] * bool(is_unknown.any())
    if rows < len(recording.names):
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
