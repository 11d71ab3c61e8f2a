"""What the bound on updates says of the learning rate. docs/report.md gives the reasons."""

import math

import numpy as np

from clipcore._errors import listed
from clipcore._report._events import layer_of
from clipcore._report._monitor import Monitor
from clipcore._rules._update_bounds import PACE

_MANY_TENSORS = 0.3
_START_OF_THE_RUN = 0.25
_MUCH_OF_THE_RUN = 0.2
_FEWEST_STEPS = 10
_MOST_STEPS = 0.6
_HEALTHY_RATIO = 0.025
"""The largest of a step's changes, as a share of its tensor, in the tuned runs of the study."""


def rate_too_high(monitor: Monitor) -> str | None:
    """A guard knows of the whole run, and a monitor alone only of its last steps."""
    course = monitor.log.curve.means()
    steps = monitor.recording.last_step
    shares = _shares_far_over(monitor)
    if len(course.step):
        is_far = course.share_far_over / _filled(course.step) > _MANY_TENSORS
        # At first, tensors that have far to go are far over the bound in a healthy run too.
        later = course.tries[is_far & (course.step > _START_OF_THE_RUN * steps)].sum()
        is_high = later >= max(_MUCH_OF_THE_RUN * steps, _FEWEST_STEPS)
        ratios = course.update_ratio[is_far & np.isfinite(course.update_ratio)]
        ratio = float(np.median(ratios)) if len(ratios) else 0.0
    else:
        is_high = steps >= _FEWEST_STEPS and np.mean([*shares.values()] or [0]) > _MANY_TENSORS
        ratio = monitor.update_ratio
    is_cut_for_it = any(
        event["action"] == "rate_cut" or event.get("cause") == "rate"
        for event in monitor.log.record.events
    )
    if not (is_high or is_cut_for_it):
        return None
    excess = ratio / _HEALTHY_RATIO
    how_much = f"about {_roughly(excess):,} times " if excess > 2 else ""
    share = (monitor.bounded_steps or 0) / steps
    worst = max(shares, key=shares.__getitem__, default="")
    lately = f", lately most of all in layer {layer_of(worst)}" * (shares.get(worst, 0) > 0.5)
    return (
        f"The learning rate looks {how_much}too high: updates were bounded on {share:.0%} of "
        f"the steps{lately}. The bound keeps such a run alive, but a lower rate will learn more."
    )


def layers_held_back(monitor: Monitor) -> str | None:
    shares = _shares_far_over(monitor)
    held = sorted((name for name in shares if shares[name] > _MOST_STEPS), key=shares.__getitem__)
    if not held or monitor.recording.last_step < _FEWEST_STEPS:
        return None
    layers = list(dict.fromkeys(map(layer_of, reversed(held))))
    return (
        f"Updates to {listed(layers)} were far over their bound on {shares[held[-1]]:.0%} of the "
        "last steps, while most others were not. Look at the learning rate and the initial scale "
        "there, or exclude what is meant to move that fast."
    )


def _shares_far_over(monitor: Monitor) -> dict[str, float]:
    filled = float(_filled(np.array(max(monitor.recording.last_step, 1))))
    return {name: min(share / filled, 1) for name, share in monitor.far_over.items()}


def _filled(steps: np.ndarray) -> np.ndarray:
    """How far a moving average that began at 0 has come."""
    filled: np.ndarray = 1 - (1 - PACE) ** steps
    return filled


def _roughly(excess: float) -> int:
    """The nearest of 3, 10, 30, 100 and so on."""
    decades, half = divmod(round(2 * math.log10(excess)), 2)
    return int(10**decades * 3**half)
