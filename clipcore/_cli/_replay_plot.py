"""Draws replay's picture: a panel for each rule, with the norms, its limit and where it acted.

The report's picture uses the same panel. Matplotlib is an extra, so functions import it themselves.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from clipcore._cli._replay_summary import format_counts
from clipcore._errors import escape_unprintable
from clipcore._logs import Log
from clipcore._replay import Replay

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Options for any text from a file, which a user's matplotlibrc could otherwise hand to TeX."""

_NORM_COLOUR = "#a6a6a6"
_LIMIT_COLOUR = "#0059a8"
_MARK_COLOUR = "#e8590c"


def draw(log: Log, replays: Sequence[Replay], summary: dict[str, Any]) -> "Figure":
    from matplotlib.figure import Figure  # Unlike pyplot, a bare Figure needs no display.

    figure = Figure(figsize=(11, 1.2 + max(1.9 * len(replays), 3.2)), layout="constrained")
    panels = figure.subplots(len(replays), sharex=True, sharey=True, squeeze=False)[:, 0]
    low, high = choose_norm_range(log.norms, np.concatenate([replay.limit for replay in replays]))
    panels[0].set(yscale="log", ylim=(low, high))
    steps = np.arange(1, len(log.norms) + 1) if log.steps is None else log.steps
    is_finite = np.isfinite(log.norms)
    for axes, replay, rule in zip(panels, replays, summary["rules"], strict=True):
        is_marked = (replay.clipped | replay.skipped) & is_finite
        marks = steps[is_marked], log.norms[is_marked]
        draw_panel(axes, steps, log.norms, replay.limit, marks, steps[~is_finite])
        counts = format_counts(rule, len(steps))
        title = f"{rule['rule']}: {counts if counts.startswith('skipped') else 'clipped ' + counts}"
        axes.set_title(escape_unprintable(title), loc="left", fontsize=10, **PLAIN_TEXT)
    set_ticks(panels[-1], high / low)
    panels[-1].set_xlabel("position in the log" if log.steps is None else "step")

    column = log.column if len(log.column) <= 80 else "..." + log.column[-77:]
    title = f"{Path(log.source).name}: {column}, {len(steps):,} norms"
    if (spacing := log.steps_per_norm() or 1) > 1:
        title += f", one step in {spacing:,}"
    figure.suptitle(escape_unprintable(title), **PLAIN_TEXT)
    keys = make_legend("logged norm", "clipped or skipped step", has_nonfinite=not is_finite.all())
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def draw_panel(
    axes: "Axes",
    steps: NDArray[Any],
    norms: NDArray[np.float64],
    limits: NDArray[np.float64],
    marks: tuple[NDArray[Any], NDArray[np.float64]],
    nonfinite_steps: NDArray[Any],
) -> None:
    """Draw the norms and limits as lines, `marks` as dots, and non-finite steps as crosses."""
    marked_steps, marked_norms = marks
    is_long = len(steps) > 5_000  # A vector file would hold every point, so these are rasterized.
    marker = "." if len(steps) < 200 else ""
    axes.plot(steps, drawable(norms), color=_NORM_COLOUR, lw=0.6, marker=marker, rasterized=is_long)
    # A few marks must stand out, and thousands must not hide the rest.
    size = float(np.clip(45 / np.sqrt(max(len(marked_steps), 1)), 1.3, 4.5))
    heights = drawable(marked_norms)
    axes.plot(marked_steps, heights, "o", color=_MARK_COLOUR, ms=size, mew=0, rasterized=is_long)
    axes.plot(steps, drawable(limits), color=_LIMIT_COLOUR, lw=0.9, rasterized=is_long)
    if len(nonfinite_steps):
        heights = np.full(len(nonfinite_steps), 0.95)
        transform = axes.get_xaxis_transform()  # The heights are shares of the panel.
        axes.plot(nonfinite_steps, heights, "kx", ms=5, transform=transform, rasterized=is_long)
    axes.set_ylabel("gradient norm")
    axes.margins(x=0.01)
    axes.grid(color="#ececec")
    axes.spines[["top", "right"]].set_visible(False)


def drawable(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Prepare values for a log axis. Those that it cannot show become NaN, which leaves a gap."""
    # Matplotlib's ticks overflow near the ends of the float range.
    return np.where(np.isfinite(values) & (values > 0), np.clip(values, 1e-100, 1e100), np.nan)


def choose_norm_range(
    norms: NDArray[np.float64], limits: NDArray[np.float64]
) -> tuple[float, float]:
    """Return a range for the y axis with all norms, and with the limits that do not squash them."""
    norms, limits = drawable(norms), drawable(limits)
    low, high = (0.1, 10.0) if np.isnan(norms).all() else (np.nanmin(norms), np.nanmax(norms))
    near = limits[(limits > low / 30) & (limits < high * 30)]
    low, high = near.min(initial=low), near.max(initial=high)
    margin = max((high / low) ** 0.05, 1.1, (5 * low / high) ** 0.5)
    return low / margin, high * margin


def set_ticks(axes: "Axes", high_over_low: float) -> None:
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

    if high_over_low < 1000:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high_over_low < 40 else (1, 3)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")


def make_legend(norm_label: str, mark_label: str, *, has_nonfinite: bool) -> list["Line2D"]:
    """Return the legend's keys for what `draw_panel` draws."""
    from matplotlib.lines import Line2D

    keys = [
        Line2D([], [], color=_NORM_COLOUR, label=norm_label),
        Line2D([], [], color=_LIMIT_COLOUR, label="limit"),
        Line2D([], [], color=_MARK_COLOUR, marker="o", ms=4, ls="", label=mark_label),
    ]
    if has_nonfinite:
        keys.append(Line2D([], [], color="black", marker="x", ls="", label="non-finite norm"))
    return keys
