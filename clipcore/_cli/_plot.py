"""Replay's picture: a panel for each rule, with the norms, its limit and the steps it acted on."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from clipcore._cli._text import acted
from clipcore._cli._trace import Trace
from clipcore._errors import printable
from clipcore._logs import Log

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
GREY = "#a6a6a6"
BLUE = "#0059a8"
ORANGE = "#e8590c"
# A user's matplotlibrc could otherwise hand a log's names to TeX.
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"--plot {path}: the name must end in one of {', '.join(_FORMATS)}")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError:
        raise ValueError("--plot needs the extra clipcore[plot]: pip install matplotlib") from None


def picture(figure: "Figure", path: Path) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=path.suffix.lower()[1:], dpi=110)
    return buffer.getvalue()


def draw(log: Log, traces: Sequence[Trace], summary: dict[str, Any]) -> "Figure":
    # A bare Figure needs no display, unlike pyplot.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.2 + max(1.9 * len(traces), 3.2)), layout="constrained")
    panels = figure.subplots(len(traces), sharex=True, sharey=True, squeeze=False)[:, 0]
    low, high = span(traces)
    panels[0].set(yscale="log", ylim=(low, high))
    for axes, trace, rule in zip(panels, traces, summary["rules"], strict=True):
        panel(axes, trace, len(log.norms))
        share = acted(rule, summary["count"])
        title = f"{rule['rule']}: {share if share.startswith('skipped') else 'clipped ' + share}"
        axes.set_title(printable(title), loc="left", fontsize=10, **AS_TEXT)
    last = panels[-1]
    set_ticks(last, high / low)
    last.set_xlabel("position in the log" if log.steps is None else "step")

    spacing = log.steps_per_norm() or 1
    sparse = f", one step in {spacing:,}" if spacing > 1 else ""
    column = log.column if len(log.column) <= 80 else "..." + log.column[-77:]
    title = f"{Path(log.source).name}: {column}, {len(log.norms):,} norms{sparse}"
    figure.suptitle(printable(title), **AS_TEXT)
    keys = legend_keys("logged norm", "clipped or skipped step", has_bad=summary["nonfinite"] > 0)
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def legend_keys(norm: str, mark: str, *, has_bad: bool) -> list["Line2D"]:
    from matplotlib.lines import Line2D

    keys = [
        Line2D([], [], color=GREY, label=norm),
        Line2D([], [], color=BLUE, label="limit"),
        Line2D([], [], color=ORANGE, marker="o", ms=4, ls="", label=mark),
    ]
    if has_bad:
        keys.append(Line2D([], [], color="black", marker="x", ls="", label="non-finite norm"))
    return keys


def set_ticks(axes: "Axes", high_over_low: float) -> None:
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

    if high_over_low < 1000:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high_over_low < 40 else (1, 3)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")


def span(traces: Sequence[Trace]) -> tuple[float, float]:
    """All the norms, and the limits as far as they do not squash those."""
    shown = np.concatenate([traces[0].norms.y, traces[0].acted.y])
    low, high = (0.1, 10.0) if np.isnan(shown).all() else (np.nanmin(shown), np.nanmax(shown))
    limits = np.concatenate([trace.limit.y for trace in traces])
    near = limits[(limits > low / 30) & (limits < high * 30)]
    low = near.min(initial=low)
    high = near.max(initial=high)
    margin = max((high / low) ** 0.05, 1.1, (5 * low / high) ** 0.5)
    return low / margin, high * margin


def panel(axes: "Axes", trace: Trace, count: int) -> None:
    norms, limit, hit, bad = trace
    many = count > 5_000  # A vector file would hold every point.
    axes.plot(*norms, color=GREY, lw=0.6, marker="." if count < 200 else "", rasterized=many)
    # A few marks must stand out, and thousands must not hide the rest.
    size = float(np.clip(45 / np.sqrt(max(len(hit.x), 1)), 1.3, 4.5))
    axes.plot(*hit, "o", color=ORANGE, ms=size, mew=0, rasterized=many)
    axes.plot(*limit, color=BLUE, lw=0.9, rasterized=many)
    if len(bad.x):
        top = np.full(len(bad.x), 0.95)
        axes.plot(bad.x, top, "kx", ms=5, transform=axes.get_xaxis_transform(), rasterized=many)
    axes.set_ylabel("gradient norm")
    axes.margins(x=0.01)
    axes.grid(color="#ececec")
    axes.spines[["top", "right"]].set_visible(False)
