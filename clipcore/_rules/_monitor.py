"""`monitor`, which does what another rule does and keeps a record of the steps.

The monitor has two parts: the wrapped rule, and one that holds the arrays with a row for each
tensor. It stores every tensor's norm for each event, so the device never sorts, and the host picks
those to blame. `_monitor_state` describes the arrays and their saved form.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from clipcore import _settings
from clipcore._engine._diagnostics import Recording
from clipcore._engine._layout import Layout
from clipcore._engine._resolved_rule import HostStep, MonitoredStep, Needs, ResolvedRule
from clipcore._engine._saved import is_monitor_state
from clipcore._engine._state import WRAPPED, MetricNames, State, encode_gauges
from clipcore._errors import StateError, warn
from clipcore._numerics import MAX_COUNT, NUMPY, increment
from clipcore._ops import Ops
from clipcore._ops._numpy import FLOATS, NUMPY_ARRAYS, NUMPY_OPS
from clipcore._rules import _monitor_state
from clipcore._rules._monitor_state import LEVEL, LEVEL_KEYS, TENSORS, StepRecords, TensorRecords
from clipcore._rules._rule import HoldsRule, Rule, extract_rule, preset, resolve_rule
from clipcore._types import Array, History, Namespace

_MAX_EVENTS = 10_000
_NEAR_ZERO = 30
"""A step whose norm is this many times below the usual teaches the tensors' levels nothing."""
_MIN_WEIGHT = 0.05
_FAR_ABOVE = 10.0
_CATCH_UP_WEIGHT = 0.1
_FIRST_NONFINITE_PRIORITY = 1000.0
"""The first non-finite step ranks like a spike of this size, and the nth like an nth of it.

A long series of them therefore cannot push out the spike that began it.
"""
_COMMON_COUNTERS = len(MetricNames().counts)


@preset
def monitor(
    rule: Rule | HoldsRule, *, threshold: float = 3, keep: int = 100, window: int = 10_000
) -> Rule:
    """Do exactly what `rule` does, and record which steps spiked, and in which tensors.

    An event is a step with NaN or inf, a skipped step, or a norm `threshold` times its usual
    level, whatever the rule did about it. Read them with the clipper's `events()`, or run
    `clipcore report` on its saved state. `monitor(no_op())` only watches.

    An event has its `step` (from 1), the `action` (`"clipped"`, `"skipped"` or `"none"`), the
    `norm`, its `usual` level, the rule's `limit`, and `tensors`: the `name`, `norm` and `usual` of
    up to five that explain 90% of the rise in the squared norm, or of all that hold NaN or inf.

    The usual level is a moving geometric mean over about 20 steps, which follows a lasting rise.
    Tensors that the rule excludes are named only for NaN or inf, and each pipeline stage records
    its own. A run can gain or lose its monitor when it resumes.

    Args:
        rule: Any rule. The monitor must be the outermost.
        threshold: How many times its usual level a norm must be.
        keep: How many events are kept: half are the newest, and the rest the worst. At most
            10,000.
        window: For how many of the last steps the norm and the limit are kept.

    >>> import clipcore
    >>> clipper = clipcore.Clipper(clipcore.monitor(clipcore.spike_guard()))
    >>> for head in (1.0, 1.0, 90.0, 1.0):
    ...     _ = clipper({"body": [1.0], "head": [head]})
    >>> [event] = clipper.events()
    >>> event["step"], event["action"], event["tensors"]
    (3, 'clipped', [{'name': 'head', 'norm': 90.0, 'usual': 1.0}])
    """
    inner = extract_rule(rule)
    if resolve_rule(inner).is_monitor:
        raise ValueError("the rule has a monitor already: leave out the outer one")
    expected = "a number above 1 (inf is allowed)"
    arguments = {
        "rule": inner,
        "threshold": _settings.number("threshold", threshold, expected, lambda value: value > 1),
        "keep": _settings.size("keep", keep, 1, _MAX_EVENTS),
        "window": _settings.size("window", window, 1),
    }
    return Rule("monitor", Monitor, arguments, inner.nonfinite)


def strip_monitor(rule: Rule) -> Rule:
    """Return the rule inside a monitor, and any other rule as it is."""
    inner: Rule = rule._arguments["rule"] if rule._resolver is Monitor else rule
    return inner


class _TensorPart(ResolvedRule):
    """The part of a monitor that has a row for each tensor. It only holds state."""

    def fit(self, state: State, like: State | None = None, *, is_loaded: bool = True) -> State:
        # The rule inside may not care which tensors it gets, and then neither may the monitor.
        try:
            return super().fit(state, like, is_loaded=False)
        except StateError as error:
            if is_loaded:
                warn(f"the monitor's earlier events lose their tensors, because {error}")
            # A state without steps fits any tensors, with empty rows.
            return super().fit(state._replace(counts=0 * state.counts), like)


class Monitor(ResolvedRule):
    """Records the steps of the rule that it wraps, and shows that rule's metrics as its own."""

    is_monitor = True

    def __init__(
        self, layout: Layout, rule: Rule, threshold: float, keep: int, window: int
    ) -> None:
        self._inner = inner = resolve_rule(rule, layout)
        tensors = _TensorPart("monitor", layout, (), Needs(), memory=TensorRecords(keep))
        super().__init__(
            "monitor",
            layout,
            (),
            Needs(),
            memory=StepRecords(keep, window),
            scope="global",
            norm_type=inner.norm_type,
            counters=inner.metric_names.counts,
            gauges=inner.metric_names.gauges,
            parts={WRAPPED: inner, TENSORS: tensors},
        )
        self.is_only_for_updates = inner.is_only_for_updates
        self._threshold = threshold
        self._keep = keep
        self._window = window

    def record(self, ops: Ops, state: State, step: MonitoredStep) -> tuple[State, Array]:
        xp, old, tensors = ops.xp, state.history, state.parts[TENSORS]
        level = {key: old[f"level_{key}"] for key in LEVEL_KEYS}
        is_finite, observed, usual, size, is_event = self._classify(xp, level, step.norm, step.skip)
        _, _, level = ops.arrays.observe(LEVEL, level, observed, math.inf)
        norm = encode_gauges(ops.arrays, step.norm)
        limit = xp.full_like(step.norm, math.inf) if step.limit is None else step.limit
        limit = encode_gauges(ops.arrays, limit)
        history = {
            **old,
            **{f"level_{key}": array for key, array in level.items()},
            "recorded": increment(xp, old["recorded"]),
            "norms": xp.concat([old["norms"][:, 1:], norm[:, None]], axis=1),
            "limits": xp.concat([old["limits"][:, 1:], limit[:, None]], axis=1),
        }

        norms, tensor_usual = step.tensor_norms, tensors.history["usual"]
        if self._inner.mask is not None:  # Excluded tensors are blamed only for NaN or inf.
            is_counted = ops.arrays.constant(self._inner.mask, xp.bool) | ~xp.isfinite(norms)
            norms = xp.where(is_counted, norms, 0.0)
        is_ordinary = ~is_event & (observed > usual / _NEAR_ZERO)
        learned = _update_usual(xp, tensor_usual, norms, is_ordinary, old["level_seen"])
        by_tensor = {**tensors.history, "usual": learned}

        counts = step.state.counts
        if ops.arrays.may_be_any(is_event):
            largest = float(xp.finfo(norm.dtype).max)
            nonfinite_steps = self.metric_names.get_counter(step.state, "nonfinite_steps")
            nth = xp.maximum(xp.astype(nonfinite_steps, norm.dtype), 1.0)
            size = xp.where(is_finite, xp.minimum(size, largest), _FIRST_NONFINITE_PRIORITY / nth)
            event = {
                "event_step": self.metric_names.get_counter(step.state, "steps"),
                "event_number": increment(xp, xp.max(old["event_number"], axis=1)),
                "event_action": xp.where(step.skip, 2, xp.astype(step.changed, counts.dtype)),
                "event_norm": norm,
                "event_usual": xp.minimum(usual, largest),
                "event_limit": limit,
                "event_priority": size,
            }
            slot = is_event & self._choose_slot(xp, old, event["event_number"])
            columns = {"event_norms": encode_gauges(ops.arrays, norms), "event_usual": tensor_usual}
            for arrays, values in [(history, event), (by_tensor, columns)]:
                for key, value in values.items():
                    arrays[key] = xp.where(slot, value[:, None], arrays[key])

        # Adding 0 makes copies, since JAX cannot donate one array twice.
        part_counts = counts[:_COMMON_COUNTERS] + 0
        tensors = State(part_counts, tensors.gauges, by_tensor, {}, tensors.tensors)
        parts = {WRAPPED: step.state, TENSORS: tensors}
        return State(counts + 0, step.state.gauges + 0, history, parts), is_event

    def record_host_steps(self, state: State, steps: Sequence[HostStep]) -> State:
        with np.errstate(all="ignore"):
            while steps:
                state, count = self._record_until_event(state, steps)
                if count < len(steps):
                    state, _ = self.record(NUMPY_OPS, state, _to_arrays(steps[count], state))
                steps = steps[count + 1 :]
        return state

    def _record_until_event(self, state: State, steps: Sequence[HostStep]) -> tuple[State, int]:
        """Record the steps before the first event, and return how many those are.

        Such steps only move the usual levels, and can enter the window together.
        """
        old: Any = state.history
        tensors = state.parts[TENSORS]
        level = {key: old[f"level_{key}"].item() for key in LEVEL_KEYS}
        by_tensor = tensors.history["usual"]
        mask: Any = np.array(self._inner.mask or True)
        count = 0
        for step in steps:
            _, observed, usual, _, is_event = self._classify(FLOATS, level, step.norm, step.skip)
            if is_event:
                break
            if observed > usual / _NEAR_ZERO:
                observations: Any = np.int32(level["seen"])
                by_tensor = _update_usual(NUMPY, by_tensor, step.tensor_norms, mask, observations)
            if observed > 0:
                _, _, level = LEVEL.step(FLOATS, level, cast(Any, np.float64(observed)))
            count += 1
        if not count:
            return state, 0
        history = {**old, "recorded": np.minimum(old["recorded"], MAX_COUNT - count) + count}
        for key, value in level.items():
            history[f"level_{key}"] = np.array([value], old[f"level_{key}"].dtype)
        for key, field in [("norms", "norm"), ("limits", "limit")]:
            values = encode_gauges(
                NUMPY_ARRAYS, np.array([getattr(s, field) for s in steps[:count]])
            )
            history[key] = np.append(old[key], np.asarray(values))[None, count:]
        counts = np.array(steps[count - 1].counts[:_COMMON_COUNTERS], np.int32)
        tensors = tensors._replace(counts=counts, history={**tensors.history, "usual": by_tensor})
        return state._replace(history=history, parts={**state.parts, TENSORS: tensors}), count

    def _classify(self, xp: Namespace, level: History, norm: Any, skip: Any) -> tuple[Any, ...]:
        """Decide whether a step is an event.

        The results are whether the norm is finite, the norm or else 0, the usual norm, the ratio of
        those two, and the decision.
        """
        is_finite = norm < math.inf
        usual = xp.where(level["seen"] > 0, xp.exp(level["log_mean"]), 0.0)
        observed = xp.where(is_finite, norm, 0.0)
        size = observed / xp.where(usual > 0, usual, math.inf)
        is_event = xp.logical_not(is_finite) | skip | (size > self._threshold)
        return is_finite, observed, usual, size, is_event

    def _choose_slot(self, xp: Namespace, history: History, number: Array) -> Array:
        """Flag one slot for event `number`: an empty one, or else the mildest older event's."""
        numbers = history["event_number"]
        is_new = numbers > number - _monitor_state.count_newest(self._keep)
        ranks = xp.where(numbers == 0, -1.0, xp.where(is_new, math.inf, history["event_priority"]))
        slots = xp.arange(self._keep, dtype=numbers.dtype)
        first: Array = slots == xp.min(xp.where(ranks == xp.min(ranks), slots, self._keep))
        return first[None]

    def recording(self, state: State) -> Recording:
        return _monitor_state.read_recording(state)

    def activity_arrays(self, state: State) -> list[Any]:
        history = state.parts[TENSORS].history
        return [history["usual"], history["event_norms"]]

    def activity(self, arrays: Sequence[Any]) -> list[tuple[str, tuple[int, ...], float]]:
        layout = self.parts[TENSORS].tensors
        assert layout is not None
        usual, at_events = arrays
        sums = usual + at_events.reshape(len(usual), -1).clip(0, 1e30).sum(axis=1)
        names = layout.names or map(str, range(len(usual)))
        mask = self._inner.mask or (True,) * len(usual)
        rows = zip(names, layout.shapes, sums.tolist(), mask, strict=False)
        return [(name, shape or (), x if is_in else math.nan) for name, shape, x, is_in in rows]

    def key(self) -> tuple[object, ...]:
        return self._inner.key()  # A run can then gain or lose its monitor when it resumes.

    def dump(self, state: State) -> dict[str, Any]:
        parts = {"rule": self._inner.dump(state.parts[WRAPPED])}
        record = _monitor_state.dump_record(self.metric_names, state)
        return {**self.header(), **record, "parts": parts}

    def load(self, data: object) -> State:
        """Load a monitor's state, or with an empty record that of the wrapped rule alone."""
        inner = self._inner.load(data)
        if is_monitor_state(data):
            history, tensors = _monitor_state.parse_record(data, self._keep, self._window)
        else:
            start = self.init()
            history, tensors = start.history, start.parts[TENSORS]
        parts = {WRAPPED: inner, TENSORS: tensors}
        return State(inner.counts + 0, inner.gauges + 0, history, parts)


def _to_arrays(step: HostStep, state: State) -> MonitoredStep:
    values = step.norm, step.limit, step.changed, step.skip
    norm, limit, changed, skip = (np.array([value]) for value in values)
    inner = state.parts[WRAPPED]._replace(counts=np.array(step.counts, np.int32))
    return MonitoredStep(step.tensor_norms, norm, limit, changed, skip, inner)


def _update_usual(xp: Namespace, usual: Array, norms: Array, learns: Array, count: Array) -> Array:
    """Return each tensor's new usual norm, a geometric mean that no single step moves far.

    Only the tensors that `learns` flags move. `count` is the number of earlier observations.
    """
    is_known = usual > 0
    is_observed = learns & (norms > 0)
    weight = xp.maximum(1 / (xp.astype(count, usual.dtype) + 1), _MIN_WEIGHT)
    ratio = xp.where(is_observed, norms, 1.0) / xp.where(is_known, usual, 1.0)
    # A tensor that starts to train may be thousands of times its old level, and has to catch up.
    catch_up = xp.maximum(ratio / _FAR_ABOVE, 1.0) ** _CATCH_UP_WEIGHT
    moved = usual * xp.minimum(xp.maximum(ratio, 0.1), 3.0) ** weight * catch_up
    return xp.where(is_observed, xp.where(is_known, moved, norms), usual)
