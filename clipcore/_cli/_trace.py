"""The points to draw of a replay: of a long log, only those that a picture can tell apart."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipcore._logs import Log
from clipcore._replay import Replay

_MOST_POINTS = 50_000
_COLUMNS = 2_000
_ROWS = 200
"""Finer than a panel's pixels, or than its marks."""


class Points(NamedTuple):
    x: NDArray[np.int64]
    y: NDArray[np.float64]


class Trace(NamedTuple):
    norms: Points
    limit: Points
    acted: Points
    bad: Points


def trace(log: Log, replay: Replay) -> Trace:
    def points(values: NDArray[np.float64], indices: NDArray[np.intp]) -> Points:
        x = indices + 1 if log.steps is None else log.steps[indices]
        return Points(x, drawable(values[indices]))

    bad = ~np.isfinite(log.norms)
    return Trace(
        points(log.norms, outline(log.norms)),
        points(replay.limit, outline(replay.limit)),
        points(log.norms, _marks(log.norms, (replay.clipped | replay.skipped) & ~bad)),
        points(log.norms, _marks(log.norms, bad)),
    )


def drawable(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """NaN leaves a gap. Matplotlib's ticks overflow near the ends of the float range."""
    return np.where(np.isfinite(values) & (values > 0), np.clip(values, 1e-100, 1e100), np.nan)


def _stretches(count: int) -> list[slice]:
    length = -(-count // _COLUMNS)
    return [slice(start, start + length) for start in range(0, count, length)]


def outline(values: NDArray[np.float64]) -> NDArray[np.intp]:
    """The lowest and highest of each stretch, so that no spike is lost."""
    if len(values) <= _MOST_POINTS:
        return np.arange(len(values))
    kept = [0, len(values) - 1]
    for stretch in _stretches(len(values)):
        shown = drawable(values[stretch])
        ends = [0] if np.isnan(shown).all() else [np.nanargmin(shown), np.nanargmax(shown)]
        kept += [stretch.start + int(end) for end in ends]
    return np.unique(kept)


def _marks(norms: NDArray[np.float64], marked: NDArray[np.bool_]) -> NDArray[np.intp]:
    """One of the marks that would lie on top of each other."""
    if marked.sum() <= _MOST_POINTS:
        return np.flatnonzero(marked)
    shown = drawable(norms[outline(norms)])
    span = 0.0 if np.isnan(shown).all() else np.log(np.nanmax(shown) / np.nanmin(shown))
    kept = []
    for stretch in _stretches(len(norms)):
        indices = stretch.start + np.flatnonzero(marked[stretch])
        rows = np.round(np.log(drawable(norms[indices])) * _ROWS / max(span, 1.0))
        kept.append(indices[np.unique(rows, return_index=True)[1]])
    return np.concatenate(kept)
