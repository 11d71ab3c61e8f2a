"""What the host makes of finished steps: a monitor's events, their log lines, and warnings.

Nothing here affects a step. Everything works on NumPy arrays and Python's numbers.
"""

import logging
import math
from collections import deque
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipcore._errors import escape_unprintable, warn

ACTIONS = ("none", "clipped", "skipped")
STEPS_PER_CHECK = 100
"""The host checks the norms once in this many steps, which is enough to be sure."""

_MAX_BLAMED = 5
_SHARE_EXPLAINED = 0.9
_LOG_BURST = 20
_STEPS_PER_TOKEN = 100
_MAX_NAMED = 3

_LOGGER = logging.getLogger("clipcore")
_Floats = NDArray[np.float64]


class Events(NamedTuple):
    """A monitor's events, with a row for each in every array, oldest first.

    Attributes:
        step: The event's step, from 1.
        number: The event's place among all events, from 1, including those that were dropped.
        action: A position in `ACTIONS`.
        norm: The global norm.
        usual: The usual level of the global norm at that step.
        limit: The rule's limit.
        priority: Among the older events, the one with the lowest is dropped for a new event.
        tensor_norms: Each tensor's norm.
        tensor_usual: Each tensor's usual norm.
    """

    step: NDArray[np.int32]
    number: NDArray[np.int32]
    action: NDArray[np.int32]
    norm: _Floats
    usual: _Floats
    limit: _Floats
    priority: _Floats
    tensor_norms: _Floats
    tensor_usual: _Floats


class Recording(NamedTuple):
    """Everything that a `monitor` has recorded.

    Attributes:
        last_step: The number of steps so far.
        norms: The global norms of the steps up to `last_step`.
        limits: The rule's limits in those steps.
        names: The tensors' names, or the positions of unnamed ones.
        event_table: The events that have not been dropped.
    """

    last_step: int
    norms: _Floats
    limits: _Floats
    names: tuple[str, ...]
    event_table: Events

    def steps(self) -> NDArray[np.int64]:
        """Return the step of each of `norms`."""
        return np.arange(self.last_step - len(self.norms), self.last_step) + 1

    def events(self, after_step: int = 0) -> list[dict[str, Any]]:
        """Return the events in their public form, which `monitor` describes."""
        return [
            self._event(row) for row in np.flatnonzero(self.event_table.step > after_step).tolist()
        ]

    def peak(self, after_step: int) -> tuple[float, int] | None:
        """Return the largest finite norm on record after a step, and the step that had it."""
        norms = np.concatenate([self.event_table.norm, self.norms])
        steps = np.concatenate([self.event_table.step, self.steps()])
        sizes = np.where((steps > after_step) & np.isfinite(norms), norms, -1)
        if sizes.max(initial=-1) < 0:
            return None
        return float(sizes.max()), int(steps[sizes.argmax()])

    def _event(self, row: int) -> dict[str, Any]:
        events = self.event_table
        norms, usual = events.tensor_norms[row], events.tensor_usual[row]
        if math.isfinite(events.norm[row]):
            blamed = _explain_rise(norms, usual)
        else:
            blamed = np.flatnonzero(~np.isfinite(norms))
        return {
            "step": int(events.step[row]),
            "action": ACTIONS[events.action[row]],
            "norm": float(events.norm[row]),
            "usual": float(events.usual[row]),
            "limit": float(events.limit[row]),
            "tensors": [
                {"name": self.names[i], "norm": float(norms[i]), "usual": float(usual[i])}
                for i in blamed
            ],
        }


def _explain_rise(norms: _Floats, usual: _Floats) -> NDArray[np.intp]:
    """Return the positions of the few tensors that explain most of the rise in the squared norm."""
    risen = np.flatnonzero(norms > usual)
    unit = norms.max(initial=0)  # Dividing by this keeps the squares from overflowing.
    rises = (norms[risen] / unit) ** 2 - (usual[risen] / unit) ** 2
    order = np.argsort(-rises, kind="stable")
    explained_before = np.cumsum(rises[order]) - rises[order]
    needed = order[explained_before < _SHARE_EXPLAINED * rises.sum()]
    blamed: NDArray[np.intp] = risen[needed[:_MAX_BLAMED]]
    return blamed


def event_size(event: Mapping[str, Any]) -> float:
    """Return the norm over its usual level: inf on a non-finite step, and 0 without a level."""
    if not math.isfinite(event["norm"]):
        return math.inf
    return float(event["norm"] / event["usual"]) if event["usual"] else 0.0


def _describe_event(event: Mapping[str, Any]) -> str:
    is_finite = math.isfinite(event["norm"])
    action = "let through" if event["action"] == "none" else event["action"]
    text = f"norm {event['norm']:.3g}" if is_finite else "NaN or inf"
    if is_finite and event["usual"]:
        text += f", {event_size(event):.3g} times the usual {event['usual']:.3g}"
    names = [tensor["name"] for tensor in event["tensors"]]
    if names:
        text += f", {'led by' if is_finite else 'in'} {', '.join(names[:_MAX_NAMED])}"
    if len(names) > _MAX_NAMED:
        text += f" and {len(names) - _MAX_NAMED} more"
        if not is_finite:  # A NaN from the backward pass begins nearest to the last tensor.
            text += f", the last {names[-1]}"
    return f"step {event['step']} {action}: {escape_unprintable(text)}"


class TokenBucket:
    """Allows something `burst` times at once, and after that once in a hundred steps."""

    def __init__(self, burst: int, last_step: int) -> None:
        self._burst = burst
        self._tokens = float(burst)
        self._last_step = last_step

    def take(self, wanted: int, step: int) -> int:
        """Take up to `wanted` tokens at this step, and return how many were granted."""
        earned = max(step - self._last_step, 0) / _STEPS_PER_TOKEN
        self._tokens = min(self._tokens + earned, self._burst)
        self._last_step = step
        granted = min(wanted, int(self._tokens))
        self._tokens -= granted
        return granted


class EventLog:
    """Logs a line for each event. After 20 lines it logs only the worst, one per hundred steps."""

    def __init__(self, label: str, last_step: int = 0) -> None:
        self._label = label
        self._last_step = last_step
        self._lines = TokenBucket(_LOG_BURST, last_step)
        self._unlogged = 0

    def log_new(self, recording: Recording, ignored_steps: Container[int] = ()) -> None:
        """Log the events since the last call, except at steps that something else reports."""
        new = [e for e in recording.events(self._last_step) if e["step"] not in ignored_steps]
        self._last_step = recording.last_step
        count = self._lines.take(len(new), recording.last_step)
        worst = sorted(new, key=event_size, reverse=True)[:count]
        self._unlogged += len(new) - len(worst)
        for event in sorted(worst, key=lambda event: event["step"]):
            _LOGGER.warning("%s: %s", self._label, _describe_event(event))
        if worst:
            self.log_omitted_count()

    def log_omitted_count(self) -> None:
        """Log how many events have been left out since the last such line, if any."""
        if count := self._unlogged:
            _LOGGER.warning("%s: and %d more events: see `clipcore report`", self._label, count)
            self._unlogged = 0


class WarnsOnce:
    """Gives each kind of warning only once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            warn(message)


class NormWarnings(WarnsOnce):
    """Warns if one clipper's norms show that clipping is not doing what was meant.

    Attributes:
        is_16_bit: True if the gradients are so coarse that another clipper's limit would show
            in their norms only to two digits.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_16_bit = False
        self._recent: list[float] = []
        self._earlier_levels: deque[float] = deque(maxlen=9)
        self._idle_in_a_row = 0
        self._had_gradient = False

    def observe(self, norm: float, *, is_missing: bool, near_zero_advice: str) -> None:
        """Take note of one step's norm. `is_missing` says that every gradient was None."""
        # Zeros later on are healthy: a hinge loss or a batch without advantage gives them.
        self._had_gradient |= norm != 0
        self.observe_call(is_idle=is_missing or not self._had_gradient)
        if 0 < norm < math.inf:
            self._recent.append(norm)
        if len(self._recent) < STEPS_PER_CHECK:
            return
        norms = np.array(self._recent)
        self._recent = []
        if (limit := _find_outside_limit(norms, self.is_16_bit)) is not None:
            self.warn_once(
                "pinned",
                f"gradient norms arrive pinned at {limit:g}, so something clips first and hides "
                "spikes from clipcore. Turn that off: max_grad_norm (stable-baselines3 and Hugging "
                "Face clip by default), gradient_clip_val, clipnorm, or a call of clip_grad_norm_. "
                "If it is another of clipcore's rules, combine the two with chain",
            )
        if near_zero_advice:
            self.check_near_zero(norms, near_zero_advice)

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

    def check_near_zero(self, norms: _Floats, advice: str) -> None:
        """Warn if many of these positive norms are far below the usual ones, and lie among them."""
        current_level = float(np.percentile(norms, 85))
        # Beside a burst of spikes the ordinary norms seem small, but not beside earlier ones.
        level = min(current_level, float(np.median(self._earlier_levels or [current_level])))
        self._earlier_levels.append(current_level)
        is_low = norms < level / 30
        # With a small batch the norms range over decades, and leave no gap above the low ones.
        has_gap = np.count_nonzero(~is_low & (norms < level / 6)) < is_low.sum() / 5
        if is_low.mean() >= 0.2 and has_gap and np.count_nonzero(np.diff(is_low)) >= len(norms) / 5:
            self.warn_once(
                "near zero",
                "many steps have a norm near zero, as batches without advantage do. They distort "
                f"the limit, so that ordinary steps are clipped or spikes pass: {advice}",
            )


def _find_outside_limit(norms: _Floats, is_16_bit: bool) -> float | None:
    """Return the round number that many norms sit on and none exceeds, like a limit set by hand."""
    # A round number has two digits. With 16 bits, the second must be 0 or 5.
    tolerance, spacing, share = (1e-2, 0.5, 0.5) if is_16_bit else (1e-3, 0.1, 0.2)
    peak = float(norms.max())
    leading, exponent = f"{peak:e}".split("e")
    limit = float(f"{round(float(leading) / spacing) * spacing:.1f}e{exponent}")
    at_peak = np.flatnonzero(norms >= peak * (1 - tolerance))
    if abs(limit - peak) > 2 * tolerance * peak or len(at_peak) < share * len(norms):
        return None
    # Rounding makes clipped norms jitter. Constant or smoothly changing ones are not clipped.
    changes = np.sign(np.diff(norms[at_peak[0] : at_peak[-1] + 1]))
    turns = np.count_nonzero(np.diff(changes[changes != 0]))
    return limit if turns >= len(norms) / 10 else None
