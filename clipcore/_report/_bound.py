"""What the limit and the bound say of the learning rate. docs/report.md gives the reasons."""

import numpy as np

from clipcore._errors import listed
from clipcore._report._events import layer_of
from clipcore._report._monitor import Monitor
from clipcore._rules._update_bounds import PACE

_DEEP_CUT = 0.1
_MANY_TENSORS = 0.3
_START_OF_THE_RUN = 0.25
_MUCH_OF_THE_RUN = 0.2
_FEWEST_STEPS = 10
_MOST_STEPS = 0.6


def rate_too_high(monitor: Monitor) -> str | None:
    """The guard's factor tells what the learning rate should be, which the bound cannot."""
    record, limit = monitor.log.record, monitor.log.record.limit
    if limit.is_holding_back():
        since = monitor.recording.last_step - limit.steps_under_half + 1
        return _lowered(max(since, 1), limit.peak, limit.factor)
    rises = [event for event in record.standing_rollbacks() if event["cause"] == "loss"]
    if rises and record.cut.last_rate and record.cut.factor < _DEEP_CUT:
        return _lowered(rises[-1]["step"], record.cut.last_rate, record.rate_factor)
    if not _is_held_by_the_bound(monitor):
        return None
    shares = _shares_far_over(monitor)
    share = (monitor.bounded_steps or 0) / monitor.recording.last_step
    worst = max(shares, key=shares.__getitem__, default="")
    lately = (
        f", lately most of all in layer {layer_of(worst)}" if shares.get(worst, 0) > 0.5 else ""
    )
    return (
        f"The learning rate looks too high: updates were bounded on {share:.0%} of the "
        f"steps{lately}. The bound keeps such a run alive, but a lower rate will learn more."
    )


def _lowered(step: int, rate: float, factor: float) -> str:
    advice = f"set it to {factor * rate:.2g} instead of {rate:.2g}"
    if rate == 1:  # That also stands for a learning rate that is not known.
        advice = f"multiply it by {factor:.2g}"
    return (
        f"The learning rate is too high, so the guard has lowered it since step {step:,}. "
        f"Next time, {advice}."
    )


def _is_held_by_the_bound(monitor: Monitor) -> bool:
    """A guard knows of the whole run, and a monitor alone only of its last steps."""
    curve, steps = monitor.log.curve.means(), monitor.recording.last_step
    if any(event.get("cause") == "rate" for event in monitor.log.record.events):
        return True
    if not len(curve.step):
        shares = [*_shares_far_over(monitor).values()] or [0]
        return steps >= _FEWEST_STEPS and bool(np.mean(shares) > _MANY_TENSORS)
    is_far = curve.share_far_over / _filled(curve.step) > _MANY_TENSORS
    # At first, tensors that have far to go are far over the bound in a healthy run too.
    later = curve.tries[is_far & (curve.step > _START_OF_THE_RUN * steps)].sum()
    return bool(later >= max(_MUCH_OF_THE_RUN * steps, _FEWEST_STEPS))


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
