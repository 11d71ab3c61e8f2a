"""Criteria that follow moving averages: `EMA` and `ZStat` of the norm, and `LogZStat` of its log.

Every history here has `seen`, the number of observations so far. docs/criteria.md gives the
formulas and the reasons for the constants.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

from clipcore import _settings
from clipcore._criteria._criterion import Criterion, HostHistory, require_non_negative
from clipcore._errors import StateError
from clipcore._numerics import filled_like, increment
from clipcore._types import Array, History, Namespace

LearnFrom: TypeAlias = Literal["raw", "clipped", "boundary", "inliers"]
Response: TypeAlias = Literal["reciprocal", "mean", "max"] | Callable[[Array, Array], Array]
"""A response says how far back a score over its threshold is pulled."""


def reciprocal_clipping(score: Array, threshold: Array) -> Array:
    """Return `threshold² / score`: the larger the spike, the further it is pulled back."""
    return threshold * threshold / score


def mean_clipping(score: Array, threshold: Array) -> Array:
    """Return 0, which pulls a spike back to the mean."""
    return threshold * 0


def max_clipping(score: Array, threshold: Array) -> Array:
    """Return `threshold`, which pulls a spike back to the limit."""
    return threshold


_RESPONSES = {"reciprocal": reciprocal_clipping, "mean": mean_clipping, "max": max_clipping}


class _MovingAverage(Criterion):
    """The settings that `EMA` and `ZStat` share, and what those settings do."""

    alpha: float
    response: Response
    warmup_steps: int
    learn_from: LearnFrom

    def _check_shared_settings(self, min_warmup: int) -> None:
        _settings.choice("learn_from", self.learn_from, ("raw", "clipped", "boundary", "inliers"))
        alpha = _settings.decay("alpha", self.alpha)
        response = self.response
        if not (callable(response) or (isinstance(response, str) and response in _RESPONSES)):
            expected = "'reciprocal', 'mean', 'max' or a function of (score, threshold)"
            raise _settings.invalid("response", response, expected)
        warmup_steps = _settings.count("warmup_steps", self.warmup_steps, min_warmup)
        _settings.store(self, alpha=alpha, warmup_steps=warmup_steps)

    def _respond(self, score: Array, threshold: Array) -> Array:
        respond = _RESPONSES[self.response] if isinstance(self.response, str) else self.response
        return respond(score, threshold)

    def _sample(self, xp: Namespace, x: Array, over: Array, limit: Array, target: Array) -> Array:
        """Return the value that the statistics move toward in this step."""
        if self.learn_from == "clipped":
            return xp.where(over, target, x)
        if self.learn_from == "boundary":
            return xp.where(over, limit, x)
        return x

    def _accept(self, xp: Namespace, over: Array, old: Array, new: Array) -> Array:
        """Return a statistic's `new` value, unless the step is an outlier and those are ignored."""
        return xp.where(over, old, new) if self.learn_from == "inliers" else new

    def _from_saved(self, saved: Mapping[str, Any], groups: int) -> HostHistory:
        return require_non_negative(super()._from_saved(saved, groups), "seen", "mean", "std")

    def _runs_on_scalars(self) -> bool:
        return type(self) in (EMA, ZStat) and isinstance(self.response, str)


@dataclass(frozen=True, repr=False)
class EMA(_MovingAverage):
    """Limits the norm to `r_thresh` times its exponential moving average.

    Args:
        alpha: Decay of the average, which starts as the mean of the warm-up.
        r_thresh: Norms over `r_thresh * mean` are clipped.
        response: `f(norm / mean, r_thresh)`. The target is `mean * f`, or the mean where f is 0.
        warmup_steps: Observations before there is a limit, at least 1.
        learn_from: What a step over the limit adds to the average: the `"raw"` norm, the
            `"clipped"` one, the limit (`"boundary"`), or nothing (`"inliers"`).
    """

    alpha: float = 0.98
    r_thresh: float = 1.05
    _: KW_ONLY
    response: Response = "max"
    warmup_steps: int = 20
    learn_from: LearnFrom = "raw"

    def __post_init__(self) -> None:
        self._check_shared_settings(min_warmup=1)
        _settings.store(self, r_thresh=_settings.positive("r_thresh", self.r_thresh))

    def init(self, xp: Namespace, groups: int) -> History:
        return {"seen": xp.zeros(groups, dtype=xp.int32), "mean": xp.zeros(groups)}

    def step(self, xp: Namespace, state: History, x: Array) -> tuple[Array, Array, History]:
        count, mean = state["seen"], state["mean"]
        ready = count >= self.warmup_steps
        threshold = filled_like(xp, x, self.r_thresh)
        limit = xp.where(ready, threshold * mean, math.inf)
        over = x > limit

        ratio = xp.where(over, x, threshold) / xp.where(over, mean, 1.0)
        allowed = self._respond(ratio, threshold)
        target = xp.where(allowed == 0, mean, mean * allowed)

        sample = self._sample(xp, x, over, limit, target)
        weight = xp.where(ready, 1 - self.alpha, 1 / (xp.astype(count, x.dtype) + 1))
        new_mean = self._accept(xp, over, mean, mean + weight * (sample - mean))
        return limit, target, {"seen": increment(xp, count), "mean": new_mean}


@dataclass(frozen=True, repr=False)
class ZStat(_MovingAverage):
    """Limits the norm's z-score against its moving mean and standard deviation.

    From Kumar et al. 2025, "ZClip: Adaptive Spike Mitigation for LLM Pre-Training",
    https://arxiv.org/abs/2504.02507.

    Args:
        alpha: Decay of the statistics, which start as those of the warm-up.
        z_thresh: Norms over `mean + z_thresh * (std + eps)` are clipped.
        response: `f(z, z_thresh)`. The target is `mean + std * f`.
        warmup_steps: Observations before there is a limit, at least 2.
        learn_from: See `EMA`.
        estimator: `"drytorch"` divides the warm-up's variance by n - 1, and measures later
            deviations from the old mean rather than the new one.
        eps: Added to the standard deviation in the z-score.
    """

    alpha: float = 0.97
    z_thresh: float = 2.5
    _: KW_ONLY
    response: Response = "reciprocal"
    warmup_steps: int = 25
    learn_from: LearnFrom = "clipped"
    estimator: Literal["zclip", "drytorch"] = "zclip"
    eps: float = 1e-6

    def __post_init__(self) -> None:
        self._check_shared_settings(min_warmup=2)
        _settings.store(
            self,
            z_thresh=_settings.positive("z_thresh", self.z_thresh),
            estimator=_settings.choice("estimator", self.estimator, ("zclip", "drytorch")),
            eps=_settings.non_negative("eps", self.eps),
        )

    def init(self, xp: Namespace, groups: int) -> History:
        # The deviation is kept, not the variance, which overflows float32 from a norm of 2e19.
        count = xp.zeros(groups, dtype=xp.int32)
        return {"seen": count, "mean": xp.zeros(groups), "std": xp.zeros(groups)}

    def step(self, xp: Namespace, state: History, x: Array) -> tuple[Array, Array, History]:
        count, mean, std = state["seen"], state["mean"], state["std"]
        ready = count >= self.warmup_steps
        threshold = filled_like(xp, x, self.z_thresh)
        spread = std + self.eps
        limit = xp.where(ready, mean + threshold * spread, math.inf)
        over = x > limit

        has_spread = over & (spread > 0) if self._needs_checks() else over
        z = xp.where(over, x - mean, threshold) / xp.where(has_spread, spread, 1.0)
        target = mean + std * self._respond(z, threshold)

        deviation = self._sample(xp, x, over, limit, target) - mean
        weight, decay, gain = self._weights(xp, xp.astype(count, x.dtype), ready)
        new_std = xp.hypot(xp.sqrt(decay) * std, xp.sqrt(gain) * deviation)
        history = {
            "seen": increment(xp, count),
            "mean": self._accept(xp, over, mean, mean + weight * deviation),
            "std": self._accept(xp, over, std, new_std),
        }
        return limit, target, history

    def _needs_checks(self) -> bool:
        """Return False for settings that rule out a spread of 0, NaN and inf, even in float32.

        The score is then near its threshold or above, and the statistics are weighted means.
        """
        alpha, threshold, eps = self.alpha, self.z_thresh, self.eps
        # JAX may trace a setting, which then has no value.
        is_known = type(alpha) is type(threshold) is type(eps) is float
        is_in_range = is_known and alpha > 0.01 and 1e-6 < threshold < 1e6 and 1e-30 < eps < 1e30
        return not (is_in_range and self._runs_on_scalars())

    def _weights(self, xp: Namespace, count: Array, ready: Array) -> tuple[Array, Array, Array]:
        """Return the weights in `mean += weight * d` and `var = decay * var + gain * d²`.

        Here d is the deviation. The warm-up is Welford's running mean and variance, which has the
        same form.
        """
        weight = xp.where(ready, 1 - self.alpha, 1 / (count + 1))
        if self.estimator == "zclip":
            decay = 1 - weight
            return weight, decay, weight * decay * xp.where(ready, decay, 1.0)
        decay = xp.where(ready, self.alpha, 1 - 1 / xp.maximum(count, 1.0))
        return weight, decay, weight * xp.minimum(count, 1.0)


# The constants of `LogZStat` are in natural logs of the norm, so they mean the same at any scale.
_PRIOR_STD = 0.5
_PRIOR_WEIGHT = 2
_MIN_STD = 0.1
_MAX_STD = 0.45
_WIDE_STD = 1.5
"""Beyond this the norms range over decades, as with a batch size of 1. High ones teach most."""
_WIDENING = 2.0
_MAX_FALL = math.log(10)
_MAX_STDS_LEARNED = 2.0
_FAR_LOWER = math.log(100)
_LEVEL_GAP = math.log(30)

_LOWS_TO_RESTART = 40
"""This many in a row come once in five million steps, if 70% of the steps are near zero."""
_HIGHS_DECAY = 0.97
_HIGHS_TO_RESTART = 6.0
"""The count of far higher norms levels off at 10 if 30% of the steps have one, and at 1.7 if 5%."""


def _log_target(xp: Namespace, mean: Array, two_margins_up: Array, rise: Array) -> Array:
    """Return a norm's target, which is nearer to the mean the further it is over the limit."""
    return xp.exp(xp.maximum(two_margins_up - rise, mean))


@dataclass(frozen=True)
class LogZStat(Criterion):
    """The criterion of `spike_guard`: a z-score on log norms, which no single step can move far."""

    alpha: float
    z_thresh: float

    def init(self, xp: Namespace, groups: int) -> History:
        return {
            "seen": xp.zeros(groups, dtype=xp.int32),
            "log_mean": xp.zeros(groups),
            "log_std": xp.full(groups, _PRIOR_STD),
        }

    def step(self, xp: Namespace, state: History, x: Array) -> tuple[Array, Array, History]:
        old_count, std = state["seen"], state["log_std"]
        log_x = xp.log(x)
        started = old_count > 0
        mean = xp.where(started, state["log_mean"], log_x)
        deviation = log_x - mean
        allowed_rise = self.z_thresh * std
        margin = self._margin(xp, allowed_rise)
        log_limit = mean + margin
        limit = xp.where(started, xp.exp(log_limit), math.inf)
        rise = xp.maximum(deviation, -_MAX_FALL)
        target = _log_target(xp, mean, log_limit + margin, rise)

        new_count = increment(xp, old_count)
        count = xp.astype(new_count, x.dtype)
        horizon = 1 / (1 - self.alpha)
        variance = std * std
        square = xp.minimum(deviation * deviation, _MAX_STDS_LEARNED**2 * variance)
        # Only low norms may keep the deviation wide, or frequent spikes would open the limit.
        square = xp.where(xp.minimum(std, deviation) > _WIDE_STD, _WIDE_STD**2, square)
        variance = variance + (square - variance) / xp.minimum(count + _PRIOR_WEIGHT, horizon)
        history = {
            # A far lower norm cancels one observation, so the mean forgets huge opening norms.
            "seen": xp.where(deviation < -_FAR_LOWER, old_count - 1, new_count),
            "log_mean": mean + xp.minimum(rise, allowed_rise) / xp.minimum(count, horizon),
            "log_std": xp.sqrt(xp.maximum(variance, _MIN_STD**2)),
        }
        return limit, target, history

    def predict(
        self, floats: Namespace, state: History, xp: Namespace, x: Array
    ) -> tuple[Any, Array]:
        """Return `step`'s limit and target for a history in Python floats and an `x` in `xp`.

        The limit depends on the history alone, so it is a Python float too.
        """
        mean = state["log_mean"]
        margin = self._margin(floats, self.z_thresh * state["log_std"])
        limit = floats.exp(mean + margin) if state["seen"] else math.inf
        rise = xp.maximum(xp.log(x) - mean, -_MAX_FALL)
        return limit, _log_target(xp, mean, mean + margin + margin, rise)

    def _margin(self, xp: Namespace, allowed_rise: Array) -> Array:
        """Return how far the log of the limit lies above the mean."""
        widest = self.z_thresh * _MAX_STD
        widened = _WIDENING * allowed_rise + (widest - _WIDENING * self.z_thresh * _WIDE_STD)
        return xp.maximum(xp.minimum(allowed_rise, widest), widened)

    def _needs_checks(self) -> bool:
        return False

    def _runs_on_scalars(self) -> bool:
        return True

    def _runs_on_floats(self) -> bool:
        return True

    def _from_saved(self, saved: Mapping[str, Any], groups: int) -> HostHistory:
        history = super()._from_saved(saved, groups)
        mean, std = history["log_mean"], history["log_std"]
        # No float's log is beyond 745.
        if ((history["seen"] < 0) | (abs(mean) > 1e4) | (std < _MIN_STD / 2) | (std > 1e4)).any():
            raise StateError("damaged state: 'seen', 'log_mean' or 'log_std' is out of range")
        return require_non_negative(history, "lows_in_a_row", "recent_highs")


@dataclass(frozen=True)
class UpperLogZStat(LogZStat):
    """`LogZStat` for norms on two levels. It follows the upper one, and ignores those near zero.

    Norms far from the mean teach it nothing, and are counted instead: the low ones in
    `lows_in_a_row`, and the high ones in `recent_highs`, with their mean log in `log_high`.

    Attributes:
        drops_young_level: Restart after fewer low norms if the level rests on few observations.
            A level that a burst of spikes has set up is then given up as quickly.
    """

    drops_young_level: bool = False

    def init(self, xp: Namespace, groups: int) -> History:
        return {
            **super().init(xp, groups),
            "lows_in_a_row": xp.zeros(groups, dtype=xp.int32),
            "recent_highs": xp.zeros(groups),
            "log_high": xp.zeros(groups),
        }

    def step(self, xp: Namespace, state: History, x: Array) -> tuple[Array, Array, History]:
        limit, target, learned = super().step(xp, state, x)
        log_x = xp.log(x)
        started = state["seen"] > 0
        is_low = started & (log_x < state["log_mean"] - _LEVEL_GAP)
        is_high = started & (log_x > state["log_mean"] + _LEVEL_GAP)
        lows = xp.where(is_low, state["lows_in_a_row"] + 1, xp.zeros_like(state["seen"]))
        highs = _HIGHS_DECAY * state["recent_highs"] + xp.astype(is_high, x.dtype)
        toward_high = (log_x - state["log_high"]) / xp.maximum(highs, 1.0)
        log_high = xp.where(is_high, state["log_high"] + toward_high, state["log_high"])

        # Many lows or highs show that the mean is at the wrong level, so it restarts from theirs.
        enough_lows: Array | int = _LOWS_TO_RESTART
        if self.drops_young_level:
            enough_lows = xp.minimum(xp.minimum(state["seen"], enough_lows) + 2, enough_lows)
        has_fallen = lows >= enough_lows
        restarts = has_fallen | (highs >= _HIGHS_TO_RESTART)
        restart = {
            "seen": xp.ones_like(state["seen"]),
            "log_mean": xp.where(has_fallen, log_x, log_high),
            "log_std": xp.full_like(x, _PRIOR_STD),
        }
        is_other_level = is_low | is_high
        history = {
            key: xp.where(restarts, restart[key], xp.where(is_other_level, state[key], new))
            for key, new in learned.items()
        }
        history["lows_in_a_row"] = xp.where(restarts, xp.zeros_like(lows), lows)
        history["recent_highs"] = xp.where(restarts, 0.0, highs)
        return limit, target, {**history, "log_high": log_high}
