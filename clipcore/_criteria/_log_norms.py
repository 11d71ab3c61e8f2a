"""The criterion behind `spike_guard`. docs/criteria.md gives the formulas and their reasons."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from clipcore._criteria._criterion import Criterion, HostHistory, refuse_negative
from clipcore._errors import StateError
from clipcore._numerics import count_up
from clipcore._types import Array, History, Namespace

# All of these are in natural logs of the norm, where they mean the same at any scale.
_PRIOR_STD = 0.5
_PRIOR_WEIGHT = 2
_MIN_STD = 0.1
_MAX_STD = 0.45
_WIDE_STD = 1.5
"""Beyond it the norms range over decades, as with a batch size of 1. The high ones teach most."""
_WIDENING = 2.0
_MAX_FALL = math.log(10)
_MAX_STDS_LEARNED = 2.0
_FAR_LOWER = math.log(100)
_OTHER_LEVEL = math.log(30)

# With 70% near-zero steps, 40 in a row come once in five million steps.
_LOWS_OF_A_FALL = 40
# The count of far higher norms settles at 10 if 30% of the steps have one, and at 1.7 if 5% do.
_HIGHS_DECAY = 0.97
_HIGHS_OF_A_RISE = 6.0

LimitAhead: TypeAlias = tuple[Any, Callable[[Namespace, Array], Array]]
"""A limit, and the function that gives a norm's target."""


def _target(xp: Namespace, mean: Array, two_margins_up: Array, rise: Array) -> Array:
    """The further a norm is over the limit, the nearer to the mean it is brought."""
    return xp.exp(xp.maximum(two_margins_up - rise, mean))


@dataclass(frozen=True)
class LogZStat(Criterion):
    """A z-score on log norms, which no single step can move far. Saved state has its name."""

    alpha: float
    z_thresh: float

    def init(self, xp: Namespace, groups: int) -> History:
        return {
            "seen": xp.zeros(groups, dtype=xp.int32),
            "log_mean": xp.zeros(groups),
            "log_std": xp.full(groups, _PRIOR_STD),
        }

    def step(self, xp: Namespace, state: History, x: Array) -> tuple[Array, Array, History]:
        seen = state["seen"]
        std = state["log_std"]
        log_x = xp.log(x)
        started = seen > 0
        mean = xp.where(started, state["log_mean"], log_x)
        deviation = log_x - mean
        allowed_rise = self.z_thresh * std
        margin = self._margin(xp, allowed_rise)
        log_boundary = mean + margin
        boundary = xp.where(started, xp.exp(log_boundary), math.inf)
        rise = xp.maximum(deviation, -_MAX_FALL)
        target = _target(xp, mean, log_boundary + margin, rise)

        with_this = count_up(xp, seen)
        count = xp.astype(with_this, x.dtype)
        horizon = 1 / (1 - self.alpha)
        variance = std * std
        square = xp.minimum(deviation * deviation, _MAX_STDS_LEARNED**2 * variance)
        # Only low norms may keep the deviation wide, or frequent spikes would open the limit.
        square = xp.where(xp.minimum(std, deviation) > _WIDE_STD, _WIDE_STD**2, square)
        variance = variance + (square - variance) / xp.minimum(count + _PRIOR_WEIGHT, horizon)
        learned = {
            # A far lower norm cancels one that was seen, so the mean forgets huge opening norms.
            "seen": xp.where(deviation < -_FAR_LOWER, seen - 1, with_this),
            "log_mean": mean + xp.minimum(rise, allowed_rise) / xp.minimum(count, horizon),
            "log_std": xp.sqrt(xp.maximum(variance, _MIN_STD**2)),
        }
        return boundary, target, learned

    def limit_ahead(self, floats: Namespace, state: History) -> LimitAhead:
        """Find the next step's limit from the history alone, which holds Python's numbers."""
        mean, margin = state["log_mean"], self._margin(floats, self.z_thresh * state["log_std"])

        def target(xp: Namespace, x: Array) -> Array:
            rise = xp.maximum(xp.log(x) - mean, -_MAX_FALL)
            return _target(xp, mean, mean + margin + margin, rise)

        return floats.exp(mean + margin) if state["seen"] else math.inf, target

    def _margin(self, xp: Namespace, allowed_rise: Array) -> Array:
        widest = self.z_thresh * _MAX_STD
        widened = _WIDENING * allowed_rise + (widest - _WIDENING * self.z_thresh * _WIDE_STD)
        return xp.maximum(xp.minimum(allowed_rise, widest), widened)

    def _needs_guards(self) -> bool:
        return False

    def _runs_on_scalars(self) -> bool:
        return True

    def _runs_on_floats(self) -> bool:
        return True

    def _from_saved(self, saved: Mapping[str, Any], groups: int) -> HostHistory:
        history = super()._from_saved(saved, groups)
        mean = history["log_mean"]
        std = history["log_std"]
        # No float's log is beyond 745.
        if ((history["seen"] < 0) | (abs(mean) > 1e4) | (std < _MIN_STD / 2) | (std > 1e4)).any():
            raise StateError("damaged state: 'seen', 'log_mean' or 'log_std' is out of range")
        return history


@dataclass(frozen=True)
class UpperLogZStat(LogZStat):
    """`LogZStat` on the upper of two levels, of which the lower is near zero."""

    def init(self, xp: Namespace, groups: int) -> History:
        return {
            **super().init(xp, groups),
            "lows_in_a_row": xp.zeros(groups, dtype=xp.int32),
            "recent_highs": xp.zeros(groups),
            "log_high": xp.zeros(groups),
        }

    def step(self, xp: Namespace, state: History, x: Array) -> tuple[Array, Array, History]:
        boundary, target, learned = super().step(xp, state, x)
        log_x = xp.log(x)
        started = state["seen"] > 0
        is_low = started & (log_x < state["log_mean"] - _OTHER_LEVEL)
        is_high = started & (log_x > state["log_mean"] + _OTHER_LEVEL)
        lows = xp.where(is_low, state["lows_in_a_row"] + 1, xp.zeros_like(state["seen"]))
        highs = _HIGHS_DECAY * state["recent_highs"] + xp.astype(is_high, x.dtype)
        toward_high = (log_x - state["log_high"]) / xp.maximum(highs, 1.0)
        log_high = xp.where(is_high, state["log_high"] + toward_high, state["log_high"])

        # Either says that the mean is at the wrong level, and it starts again from the other.
        has_fallen = lows >= self._lows_of_a_fall(xp, state)
        has_risen = highs >= _HIGHS_OF_A_RISE
        restart = {
            "seen": xp.ones_like(state["seen"]),
            "log_mean": xp.where(has_fallen, log_x, log_high),
            "log_std": xp.full_like(x, _PRIOR_STD),
        }
        restarts = has_fallen | has_risen
        is_other_level = is_low | is_high
        history = {
            key: xp.where(restarts, restart[key], xp.where(is_other_level, state[key], new))
            for key, new in learned.items()
        }
        history["lows_in_a_row"] = xp.where(restarts, xp.zeros_like(lows), lows)
        history["recent_highs"] = xp.where(restarts, 0.0, highs)
        return boundary, target, {**history, "log_high": log_high}

    def _lows_of_a_fall(self, xp: Namespace, state: History) -> Array | int:
        return _LOWS_OF_A_FALL

    def _from_saved(self, saved: Mapping[str, Any], groups: int) -> HostHistory:
        history = super()._from_saved(saved, groups)
        refuse_negative({key: history[key] for key in ("lows_in_a_row", "recent_highs")})
        return history
