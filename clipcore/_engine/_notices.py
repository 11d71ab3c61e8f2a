"""Signs, in the norms that the host gets to see, that clipping is not doing what was meant."""

import math
from collections import deque

import numpy as np
from numpy.typing import NDArray

from clipcore._errors import warn

STEPS_PER_CHECK = 100
"""The host looks at the norms once in this many steps, which is enough to be sure."""


class WarnsOnce:
    """Each kind of warning is given once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            warn(message)


class Notices(WarnsOnce):
    """The signs of one clipper."""

    def __init__(self) -> None:
        super().__init__()
        self.is_16_bit = False
        """Whether another clipper's work would show only to two digits."""
        self._recent: list[float] = []
        self._earlier_levels: deque[float] = deque(maxlen=9)
        self._idle_in_a_row = 0
        self._has_seen_gradient = False

    def observe(self, norm: float, *, is_missing: bool, advice_on_near_zero: str) -> None:
        """Take note of one step's norm. `is_missing` says that every gradient was None."""
        # Zeros later on are healthy: a hinge loss or a batch without advantage gives them.
        self._has_seen_gradient |= norm != 0
        self.observe_call(is_idle=is_missing or not self._has_seen_gradient)
        if 0 < norm < math.inf:
            self._recent.append(norm)
        if len(self._recent) < STEPS_PER_CHECK:
            return
        norms = np.array(self._recent)
        self._recent = []
        if (ceiling := _ceiling(norms, self.is_16_bit)) is not None:
            self.warn_once(
                "pinned",
                f"gradient norms arrive pinned at {ceiling:g}, so something clips first and hides "
                "spikes from clipcore. Turn that off: max_grad_norm (stable-baselines3 and Hugging "
                "Face clip by default), gradient_clip_val, clipnorm, or a call of clip_grad_norm_. "
                "If it is another of clipcore's rules, combine the two with chain",
            )
        if advice_on_near_zero:
            self.check_steadiness(norms, advice_on_near_zero)

    def observe_call(self, *, is_idle: bool) -> None:
        """Take note of whether a call had any gradient to clip."""
        self._idle_in_a_row = self._idle_in_a_row + 1 if is_idle else 0
        if self._idle_in_a_row == STEPS_PER_CHECK:
            self.warn_once(
                "idle",
                f"the last {STEPS_PER_CHECK} calls had no gradient, so nothing was clipped. Clip "
                "after backward and before zero_grad. An optimizer that steps during backward, or "
                "an engine that keeps the gradients to itself, leaves none to clip",
            )

    def check_steadiness(self, norms: NDArray[np.float64], advice: str) -> None:
        """Warn if many of these positive norms are far below the usual ones, and lie among them."""
        own_level = float(np.percentile(norms, 85))
        # Beside a burst of spikes the ordinary norms look small, but not beside earlier ones.
        level = min(own_level, float(np.median(self._earlier_levels or [own_level])))
        self._earlier_levels.append(own_level)
        is_low = norms < level / 30
        # With a small batch the norms range over decades, and leave no gap above the low ones.
        has_gap = np.count_nonzero(~is_low & (norms < level / 6)) < is_low.sum() / 5
        if is_low.mean() >= 0.2 and has_gap and np.count_nonzero(np.diff(is_low)) >= len(norms) / 5:
            self.warn_once(
                "near zero",
                "many steps have a norm near zero, as batches without advantage do. They distort "
                f"the limit, so that ordinary steps are clipped or spikes pass: {advice}",
            )


def _ceiling(norms: NDArray[np.float64], is_16_bit: bool) -> float | None:
    """The round number that many norms sit on and none exceeds, as a limit set by hand is."""
    # Round is any number of two digits, or with 16 bits one whose second digit is 0 or 5.
    tolerance, spacing, share = (1e-2, 0.5, 0.5) if is_16_bit else (1e-3, 0.1, 0.2)
    peak = float(norms.max())
    leading, exponent = f"{peak:e}".split("e")
    ceiling = float(f"{round(float(leading) / spacing) * spacing:.1f}e{exponent}")
    at_peak = np.flatnonzero(norms >= peak * (1 - tolerance))
    if abs(ceiling - peak) > 2 * tolerance * peak or len(at_peak) < share * len(norms):
        return None
    # Rounding makes clipped norms jitter. Constant or smoothly changing ones are not clipped.
    changes = np.sign(np.diff(norms[at_peak[0] : at_peak[-1] + 1]))
    turns = np.count_nonzero(np.diff(changes[changes != 0]))
    return ceiling if turns >= len(norms) / 10 else None
