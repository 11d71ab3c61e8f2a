"""Criteria that follow exponential moving statistics of the norm, and their responses."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

from clipcore import _settings
from clipcore._criteria._criterion import Criterion, HostHistory, refuse_negative
from clipcore._numerics import count_up, filled_like
from clipcore._types import Array, History, Namespace

LearnFrom: TypeAlias = Literal["raw", "clipped", "boundary", "inliers"]
Response: TypeAlias = Literal["reciprocal", "mean", "max"] | Callable[[Array, Array], Array]
"""How far back a score over its threshold is pulled."""


def reciprocal_clipping(score: Array, threshold: Array) -> Array:
    """`threshold² / score`: the larger the spike, the further it is pulled back."""
    return threshold * threshold / score


def mean_clipping(score: Array, threshold: Array) -> Array:
    """0: back to the mean."""
    return threshold * 0


def max_clipping(score: Array, threshold: Array) -> Array:
    """`threshold`: back to the limit."""
    return threshold


_BY_NAME = {"reciprocal": reciprocal_clipping, "mean": mean_clipping, "max": max_clipping}


def _checked_response(response: Response) -> Response:
    if callable(response) or (isinstance(response, str) and response in _BY_NAME):
        return response
    expected = "'reciprocal', 'mean', 'max' or a function of (score, threshold)"
    raise _settings.invalid("response", response, expected)


def _respond(response: Response, score: Array, threshold: Array) -> Array:
    return (_BY_NAME[response] if isinstance(response, str) else response)(score, threshold)


class _Moving(Criterion):
    alpha: float
    response: Response
    warmup_steps: int
    learn_from: LearnFrom

    def _check_shared_settings(self, min_warmup: int) -> None:
        _settings.choice("learn_from", self.learn_from, ("raw", "clipped", "boundary", "inliers"))
        _settings.store(
            self,
            alpha=_settings.decay("alpha", self.alpha),
            response=_checked_response(self.response),
            warmup_steps=_settings.count("warmup_steps", self.warmup_steps, min_warmup),
        )

    def _norm_to_learn(
        self, xp: Namespace, x: Array, over: Array, boundary: Array, target: Array
    ) -> Array:
        """The value that the statistics move toward."""
        if self.learn_from == "clipped":
            return xp.where(over, target, x)
        if self.learn_from == "boundary":
            return xp.where(over, boundary, x)
        return x

    def _unless_left_out(self, xp: Namespace, over: Array, old: Array, new: Array) -> Array:
        return xp.where(over, old, new) if self.learn_from == "inliers" else new

    def _from_saved(self, saved: Mapping[str, Any], groups: int) -> HostHistory:
        history = super()._from_saved(saved, groups)
        refuse_negative({key: history[key] for key in ("seen", "mean", "std") if key in history})
        return history

    def _runs_on_scalars(self) -> bool:
        return type(self) in (EMA, ZStat) and isinstance(self.response, str)


@dataclass(frozen=True, repr=False)
class EMA(_Moving):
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
        seen = state["seen"]
        mean = state["mean"]
        ready = seen >= self.warmup_steps
        threshold = filled_like(xp, x, self.r_thresh)
        boundary = xp.where(ready, threshold * mean, math.inf)
        over = x > boundary

        ratio = xp.where(over, x, threshold) / xp.where(over, mean, 1.0)
        allowed = _respond(self.response, ratio, threshold)
        target = xp.where(allowed == 0, mean, mean * allowed)

        sample = self._norm_to_learn(xp, x, over, boundary, target)
        rate = xp.where(ready, 1 - self.alpha, 1 / (xp.astype(seen, x.dtype) + 1))
        new_mean = self._unless_left_out(xp, over, mean, mean + rate * (sample - mean))
        return boundary, target, {"seen": count_up(xp, seen), "mean": new_mean}


@dataclass(frozen=True, repr=False)
class ZStat(_Moving):
    """Limits the norm's z-score against its moving mean and standard deviation.

    From Kumar et al. 2025, "ZClip: Adaptive Spike Mitigation for LLM Pre-Training",
    https://arxiv.org/abs/2504.02507.

    Args:
        alpha: Decay of the statistics, which start as those of the warm-up.
        z_thresh: Norms over `mean + z_thresh * (std + eps)` are clipped.
        response: `f(z, z_thresh)`. The target is `mean + std * f`.
        warmup_steps: Observations before there is a limit, at least 2.
        learn_from: As in `EMA`.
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
        seen = xp.zeros(groups, dtype=xp.int32)
        return {"seen": seen, "mean": xp.zeros(groups), "std": xp.zeros(groups)}

    def step(self, xp: Namespace, state: History, x: Array) -> tuple[Array, Array, History]:
        seen = state["seen"]
        mean = state["mean"]
        std = state["std"]
        ready = seen >= self.warmup_steps
        threshold = filled_like(xp, x, self.z_thresh)
        spread = std + self.eps
        boundary = xp.where(ready, mean + threshold * spread, math.inf)
        over = x > boundary

        has_spread = over if self._is_ordinary() else over & (spread > 0)
        z = xp.where(over, x - mean, threshold) / xp.where(has_spread, spread, 1.0)
        target = mean + std * _respond(self.response, z, threshold)

        deviation = self._norm_to_learn(xp, x, over, boundary, target) - mean
        rate, kept, gained = self._weights(xp, xp.astype(seen, x.dtype), ready)
        new_std = xp.hypot(xp.sqrt(kept) * std, xp.sqrt(gained) * deviation)
        learned = {
            "seen": count_up(xp, seen),
            "mean": self._unless_left_out(xp, over, mean, mean + rate * deviation),
            "std": self._unless_left_out(xp, over, std, new_std),
        }
        return boundary, target, learned

    def _needs_guards(self) -> bool:
        return not self._is_ordinary()

    def _is_ordinary(self) -> bool:
        """Whether the settings rule out a spread of 0, and a NaN or inf, even in float32.

        The score is then near its threshold or above, and the statistics are weighted means.
        """
        alpha = self.alpha
        threshold = self.z_thresh
        eps = self.eps
        # JAX may trace a setting, which then has no value.
        is_known = type(alpha) is type(threshold) is type(eps) is float
        is_in_range = is_known and alpha > 0.01 and 1e-6 < threshold < 1e6 and 1e-30 < eps < 1e30
        return is_in_range and self._runs_on_scalars()

    def _weights(self, xp: Namespace, seen: Array, ready: Array) -> tuple[Array, Array, Array]:
        """Weights in `mean += rate * d` and `var = kept * var + gained * d²`, for a deviation d.

        The warm-up is Welford's running mean and variance, which has the same form.
        """
        rate = xp.where(ready, 1 - self.alpha, 1 / (seen + 1))
        if self.estimator == "zclip":
            kept = 1 - rate
            return rate, kept, rate * kept * xp.where(ready, kept, 1.0)
        kept = xp.where(ready, self.alpha, 1 - 1 / xp.maximum(seen, 1.0))
        return rate, kept, rate * xp.minimum(seen, 1.0)
