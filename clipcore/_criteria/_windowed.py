"""Criteria that keep the last `window` norms: `Percentile`, and the one behind `skip_spikes`."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from clipcore import _settings
from clipcore._criteria._criterion import Criterion, HostHistory, parse_array, require_keys
from clipcore._errors import StateError, warn
from clipcore._numerics import NUMPY, increment, vector_norm
from clipcore._types import Array, History, Namespace

MAX_CELLS = 100_000_000


def init_window(xp: Namespace, groups: int, window: int) -> History:
    """Return an empty window for each group.

    `recent` holds the values oldest first, after leading zeros. `filled` is how many it holds, and
    `seen` how many were ever added.
    """
    if window * groups > MAX_CELLS:
        raise ValueError(
            f"window x groups must be at most {MAX_CELLS:,}, got window={window:,} for "
            f"{groups:,} tensors: use a window of at most {MAX_CELLS // groups:,}"
        )
    counts = {key: xp.zeros(groups, dtype=xp.int32) for key in ("seen", "filled")}
    return {**counts, "recent": xp.zeros((groups, window))}


def append_to_window(xp: Namespace, state: History, x: Array, window: int) -> History:
    return {
        "seen": increment(xp, state["seen"]),
        "filled": xp.minimum(state["filled"] + 1, window),
        "recent": xp.concat([state["recent"][:, 1:], x[:, None]], axis=1),
    }


class _Windowed(Criterion):
    """A criterion with a window of norms. No observed norm is 0, so zeros mark the empty places."""

    window: int

    def init(self, xp: Namespace, groups: int) -> History:
        return init_window(xp, groups, self.window)

    def _needs_checks(self) -> bool:
        return False

    def _to_saved(self, history: HostHistory) -> dict[str, Any]:
        rows = zip(history["recent"], history["filled"], strict=True)
        norms = [row[len(row) - filled :].tolist() for row, filled in rows]
        return {"seen": history["seen"].tolist(), "norms": norms}

    def _from_saved(self, saved: Mapping[str, Any], groups: int) -> HostHistory:
        require_keys("history", saved, {"seen", "norms"})
        rows = saved["norms"]
        if not isinstance(rows, list) or [type(row) for row in rows] != [list] * groups:
            raise StateError(f"damaged state: 'norms' must be {groups} list(s) of norms")
        history = {key: np.asarray(a) for key, a in init_window(NUMPY, groups, self.window).items()}
        history["seen"] = parse_array("seen", saved["seen"], (groups,), "i")
        for group, row in enumerate(rows):
            norms = parse_array("norms", row, (len(row),), "f")
            if (norms <= 0).any():
                raise StateError("damaged state: 'norms' must be above 0")
            if not min(history["seen"][group], 1) <= len(norms) <= history["seen"][group]:
                raise StateError("damaged state: 'seen' does not fit the number of 'norms'")
            newest = norms[-self.window :]
            history["filled"][group] = len(newest)
            history["recent"][group, self.window - len(newest) :] = newest
        return history


@dataclass(frozen=True, repr=False)
class Percentile(_Windowed):
    """Limits the norm to a percentile of the recent raw norms.

    From Seetharaman et al. 2020, "AutoClip: Adaptive Gradient Clipping for Source Separation
    Networks", https://arxiv.org/abs/2007.14469.

    Args:
        percentile: From 0 to 100.
        window: How many norms are kept, at most 1,000,000.
        warmup_steps: Observations before there is a limit.
        include_current: Whether this step's norm is among those ranked.
        interpolation: `"linear"` between the two nearest ranks, or the `"nearest"` rank, with
            halves going to the even one.
    """

    percentile: float = 10
    _: KW_ONLY
    window: int = 10_000
    warmup_steps: int = 0
    include_current: bool = True
    interpolation: Literal["linear", "nearest"] = "linear"

    def __post_init__(self) -> None:
        percentile = _settings.number(
            "percentile", self.percentile, "a number from 0 to 100", lambda v: 0 <= v <= 100
        )
        _settings.choice("interpolation", self.interpolation, ("linear", "nearest"))
        _settings.store(
            self,
            percentile=percentile,
            window=_settings.size("window", self.window, 1),
            warmup_steps=_settings.count("warmup_steps", self.warmup_steps, 0),
            include_current=_settings.flag("include_current", self.include_current),
        )
        if isinstance(percentile, float) and 0 < percentile < 1:
            warn(
                f"percentile runs from 0 to 100, got {percentile:g}: if that was meant as a "
                f"fraction, pass {100 * percentile:g}"
            )

    def init(self, xp: Namespace, groups: int) -> History:
        # `ordered` is a sorted copy of the window, so that no step has to sort.
        return {**super().init(xp, groups), "ordered": xp.zeros((groups, self.window))}

    def step(self, xp: Namespace, state: History, x: Array) -> tuple[Array, Array, History]:
        history = append_to_window(xp, state, x, self.window)
        history["ordered"] = _swap_sorted(xp, state["ordered"], state["recent"][:, :1], x[:, None])
        ranked = history if self.include_current else state
        ready = (state["seen"] >= self.warmup_steps) & (ranked["filled"] > 0)
        value = self._read_percentile(xp, ranked["ordered"], ranked["filled"][:, None])
        limit = xp.where(ready, value[:, 0], math.inf)
        return limit, limit, history

    def _read_percentile(self, xp: Namespace, ordered: Array, filled: Array) -> Array:
        # Ranks are counted in hundredths, where a whole percentile's halves are exact.
        hundredths = xp.astype(filled - 1, ordered.dtype) * self.percentile
        rank = xp.round(hundredths / 100)
        offset = hundredths - 100 * rank
        ranks = xp.astype(xp.concat([rank, rank + xp.sign(offset)], axis=1), xp.int32)
        columns = xp.minimum(xp.maximum(ranks, 0) + (self.window - filled), self.window - 1)
        pair = xp.take_along_axis(ordered, columns, axis=1)
        near, far = pair[:, :1], pair[:, 1:]
        if self.interpolation == "linear":
            return near + (far - near) * (xp.abs(offset) / 100)
        return xp.where((xp.abs(offset) == 50) & (ranks[:, :1] % 2 == 1), far, near)

    def _from_saved(self, saved: Mapping[str, Any], groups: int) -> HostHistory:
        history = super()._from_saved(saved, groups)
        return {**history, "ordered": np.sort(history["recent"], axis=1)}

    def _raw_window(self) -> int | None:
        return self.window if type(self) is Percentile else None


def _swap_sorted(xp: Namespace, ordered: Array, old: Array, new: Array) -> Array:
    """Take `old` out of each sorted row and put `new` in, without sorting."""
    rest = xp.where(ordered[:, :-1] < old, ordered[:, :-1], ordered[:, 1:])
    padded = xp.concat([xp.zeros_like(new), rest, xp.full_like(new, math.inf)], axis=1)
    return xp.minimum(xp.maximum(padded[:, :-1], new), padded[:, 1:])


@dataclass(frozen=True)
class SpikeWindow(_Windowed):
    """Limits the norm to the window's mean plus `z_thresh` sample standard deviations."""

    z_thresh: float
    window: int
    warmup_steps: int
    learn_from: Literal["raw", "boundary"] = "raw"

    def step(self, xp: Namespace, state: History, x: Array) -> tuple[Array, Array, History]:
        limit, history = self.step_window(xp, state, x, state["recent"] > 0)
        return limit, limit, history

    def step_window(
        self, xp: Namespace, state: History, x: Array, is_filled: Array
    ) -> tuple[Array, History]:
        """Return the limit and the new window, whose values at `is_filled` may have any sign."""
        recent = state["recent"]
        count = xp.astype(xp.maximum(state["filled"], 2), recent.dtype)[:, None]
        # Measured from the newest entry, constant ones have a deviation of exactly 0.
        offsets = xp.where(is_filled, recent - recent[:, -1:], 0.0)
        mean = recent[:, -1:] + xp.sum(offsets / count, axis=1, keepdims=True)
        deviations = xp.where(is_filled, recent - mean, 0.0)
        std = vector_norm(xp, deviations, 2.0, recent.dtype, (1,)) / xp.sqrt(count - 1)
        ready = (state["seen"] >= self.warmup_steps) & (state["filled"] >= 2)
        limit = xp.where(ready, (mean + self.z_thresh * std)[:, 0], math.inf)
        # A spike enters the window in some form, or a lasting rise would stop training for good.
        sample = x if self.learn_from == "raw" else xp.minimum(x, limit)
        return limit, append_to_window(xp, state, sample, self.window)

    def _raw_window(self) -> int | None:
        return self.window if self.learn_from == "raw" else None
