"""`monitor`: a rule that does what another does, and keeps a record of the steps."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, cast

import numpy as np

from clipcore import _settings
from clipcore._engine._layout import Layout
from clipcore._engine._metrics import MetricNames, encoded
from clipcore._engine._recording import Recording
from clipcore._engine._resolved_rule import Needs, Recorded, ResolvedRule, Row
from clipcore._engine._saved import is_a_monitors
from clipcore._engine._state import WRAPPED, State
from clipcore._errors import StateError, warn
from clipcore._numerics import MAX_COUNT, NUMPY, count_up
from clipcore._ops import Ops
from clipcore._ops._numpy import FLOATS, NUMPY_OPS
from clipcore._rules import _monitor_state
from clipcore._rules._monitor_state import LEVEL, TENSORS, StepRecords, TensorRecords
from clipcore._rules._rule import HoldsRule, Rule, preset, rule_in
from clipcore._types import Array, History, Namespace

_SLOWEST_RATE = 0.05
_NEAR_ZERO = 30
_FAR_ABOVE = 10.0
_CATCH_UP_RATE = 0.1
_FIRST_BAD_STEP = 1000.0
"""It is kept as a spike of this size would be. The nth counts an nth of that, and so cannot
push out the spike that began the trouble."""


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
    inner = rule_in(rule)
    if inner._unbound().is_monitor:
        raise ValueError("the rule has a monitor already: leave out the outer one")
    expected = "a number above 1 (inf is allowed)"
    return Monitor(
        inner,
        threshold=_settings.number("threshold", threshold, expected, lambda value: value > 1),
        keep=_settings.size("keep", keep, 1, _monitor_state.MOST_EVENTS),
        window=_settings.size("window", window, 1),
        nonfinite=inner.nonfinite,
    )


@dataclass(frozen=True, repr=False)
class Monitor(Rule):
    rule: Rule
    _: KW_ONLY
    threshold: float
    keep: int
    window: int

    _name: ClassVar[str] = "monitor"

    def _resolve(self, layout: Layout) -> ResolvedRule:
        return _ResolvedMonitor(self, layout)

    def _call(self) -> tuple[str, dict[str, Any]]:
        name, settings = super()._call()
        del settings["exclude"], settings["nonfinite"]
        return name, settings

    def _for_replay(self) -> Rule:
        return self.rule


class _ResolvedTensorRecords(ResolvedRule):
    """The part of a monitor that has a row for each tensor. It only holds state."""

    def fit(self, state: State, like: State | None = None, *, is_loaded: bool = True) -> State:
        # The rule inside may not care which tensors it gets, and then neither may the monitor.
        try:
            return super().fit(state, like, is_loaded=False)
        except StateError as error:
            if is_loaded:
                warn(f"the monitor's earlier events lose their tensors, because {error}")
            return super().fit(state._replace(counts=0 * state.counts), like)


class _ResolvedMonitor(ResolvedRule):
    is_monitor = True

    def __init__(self, rule: Monitor, layout: Layout) -> None:
        self.rule = rule
        self.inner = rule.rule._resolve(layout)
        records = TensorRecords(rule.keep)
        super().__init__(
            rule._name,
            layout,
            (),
            Needs(),
            memory=StepRecords(rule.keep, rule.window),
            scope="global",
            norm_type=self.inner.norm_type,
            counts=self.inner.metric_names.counts,
            readings=self.inner.metric_names.readings,
            parts={
                WRAPPED: self.inner,
                TENSORS: _ResolvedTensorRecords(rule._name, layout, (), Needs(), memory=records),
            },
        )
        self.is_only_for_updates = self.inner.is_only_for_updates

    def record(self, ops: Ops, state: State, step: Recorded) -> tuple[State, Array]:
        xp = ops.xp
        old = state.history
        counts = step.state.counts
        names = self.metric_names
        norm = step.norm
        limit = xp.full_like(norm, math.inf) if step.limit is None else step.limit
        level = {key: old[f"level_{key}"] for key in _monitor_state.LEVEL_KEYS}
        is_finite, observed, usual, size, is_event = self._judged(xp, level, norm, step.skip)
        _, _, level = ops.arrays.observe(LEVEL, level, observed, math.inf)
        new = {**old, **{f"level_{key}": array for key, array in level.items()}}
        new["recorded"] = count_up(xp, old["recorded"])
        for key, value in [("norms", norm), ("limits", limit)]:
            new[key] = xp.concat([old[key][:, 1:], encoded(ops.arrays, value)[:, None]], axis=1)

        norms = step.tensor_norms
        tensors = state.parts[TENSORS]
        if self.inner.chosen is not None:  # Excluded tensors are to blame only for a bad step.
            is_counted = ops.arrays.constant(self.inner.chosen, xp.bool) | ~xp.isfinite(norms)
            norms = xp.where(is_counted, norms, 0.0)
        is_ordinary = ~is_event & (observed > usual / _NEAR_ZERO)
        by_tensor = dict(tensors.history)
        by_tensor["usual"] = _learned(xp, by_tensor["usual"], norms, is_ordinary, old["level_seen"])

        if ops.arrays.may_be_any(is_event):
            bad_steps = xp.astype(names.count_of(step.state, "nonfinite_steps"), norm.dtype)
            largest = float(xp.finfo(norm.dtype).max)
            event = {
                "step": names.count_of(step.state, "steps"),
                "number": count_up(xp, xp.max(old["event_number"], axis=1)),
                "action": xp.where(step.skip, 2, xp.astype(step.changed, counts.dtype)),
                "norm": encoded(ops.arrays, norm),
                "usual": xp.minimum(usual, largest),
                "limit": encoded(ops.arrays, limit),
                "priority": xp.where(
                    is_finite,
                    xp.minimum(size, largest),
                    _FIRST_BAD_STEP / xp.maximum(bad_steps, 1.0),
                ),
            }
            slot = is_event & self._slot_to_reuse(xp, old, event["number"])
            for key, value in event.items():
                new[f"event_{key}"] = xp.where(slot, value[:, None], old[f"event_{key}"])
            for key, value in [
                ("norms", encoded(ops.arrays, norms)),
                ("usual", tensors.history["usual"]),
            ]:
                by_tensor[f"event_{key}"] = xp.where(
                    slot, value[:, None], by_tensor[f"event_{key}"]
                )

        # Copies, since JAX cannot donate one array twice.
        common_counts = counts[: len(MetricNames().counts)]
        tensors = State(common_counts + 0, tensors.readings, by_tensor, {}, tensors.tensors)
        parts = {WRAPPED: step.state, TENSORS: tensors}
        return State(counts + 0, step.state.readings + 0, new, parts), is_event

    def record_rows(self, state: State, rows: Sequence[Row]) -> State:
        done = 0
        with np.errstate(all="ignore"):
            while done < len(rows):
                state, count = self._record_until_an_event(state, rows[done:])
                done += count
                if done < len(rows):
                    state = self.record(NUMPY_OPS, state, _as_recorded(rows[done], state))[0]
                    done += 1
        return state

    def _record_until_an_event(self, state: State, rows: Sequence[Row]) -> tuple[State, int]:
        """Ordinary steps only teach the usual levels, and enter the window together."""
        old: Any = state.history
        tensors = state.parts[TENSORS]
        level = {key: old[f"level_{key}"].item() for key in _monitor_state.LEVEL_KEYS}
        by_tensor = tensors.history["usual"]
        chosen: Any = np.array(self.inner.chosen or True)
        count = 0
        for row in rows:
            _, observed, usual, _, is_event = self._judged(FLOATS, level, row.norm, row.skip)
            if is_event:
                break
            if observed > usual / _NEAR_ZERO:
                seen: Any = np.int32(level["seen"])
                by_tensor = _learned(NUMPY, by_tensor, row.tensor_norms, chosen, seen)
            if observed > 0:
                level = LEVEL.step(FLOATS, level, cast(Any, np.float64(observed)))[2]
            count += 1
        if not count:
            return state, 0
        new = {**old, "recorded": np.minimum(old["recorded"], MAX_COUNT - count) + count}
        for key, value in level.items():
            new[f"level_{key}"] = np.array([value], old[f"level_{key}"].dtype)
        for key, values in zip(
            ("norms", "limits"), np.transpose([r[1:3] for r in rows[:count]]), strict=True
        ):
            joined = np.append(old[key], np.asarray(encoded(NUMPY_OPS.arrays, values)))
            new[key] = joined[None, count:]
        counts = np.array(rows[count - 1].counts[: len(MetricNames().counts)], np.int32)
        tensors = tensors._replace(counts=counts, history={**tensors.history, "usual": by_tensor})
        return state._replace(history=new, parts={**state.parts, TENSORS: tensors}), count

    def _judged(self, xp: Namespace, level: History, norm: Any, skip: Any) -> tuple[Any, ...]:
        """Returns whether the norm is finite, the norm or else 0, the usual norm, the ratio of
        those two, and whether the step is an event.
        """
        is_finite = norm < math.inf
        usual = xp.where(level["seen"] > 0, xp.exp(level["log_mean"]), 0.0)
        observed = xp.where(is_finite, norm, 0.0)
        size = observed / xp.where(usual > 0, usual, math.inf)
        is_event = xp.logical_not(is_finite) | skip | (size > self.rule.threshold)
        return is_finite, observed, usual, size, is_event

    def _slot_to_reuse(self, xp: Namespace, history: History, number: Array) -> Array:
        """One flag is set: that of an empty slot, or else of the mildest event that is not new."""
        numbers = history["event_number"]
        keep = self.rule.keep
        is_new = numbers > number - _monitor_state.newest_of(keep)
        ranks = xp.where(numbers == 0, -1.0, xp.where(is_new, math.inf, history["event_priority"]))
        positions = xp.arange(keep, dtype=numbers.dtype)
        first: Array = positions == xp.min(xp.where(ranks == xp.min(ranks), positions, keep))
        return first[None]

    def recording(self, state: State) -> Recording:
        return _monitor_state.recording_of(state)

    def activity_arrays(self, state: State) -> list[Any]:
        history = state.parts[TENSORS].history
        return [history["usual"], history["event_norms"]]

    def activity(self, arrays: Sequence[Any]) -> list[tuple[str, tuple[int, ...], float]]:
        layout = self.parts[TENSORS].tensors
        assert layout is not None
        usual, at_events = arrays
        sums = usual + at_events.reshape(len(usual), -1).clip(0, 1e30).sum(axis=1)
        names = layout.names or map(str, range(len(usual)))
        chosen = self.inner.chosen or (True,) * len(usual)
        rows = zip(names, layout.shapes, sums.tolist(), chosen, strict=False)
        return [(name, shape or (), own if is_in else math.nan) for name, shape, own, is_in in rows]

    def key(self) -> tuple[object, ...]:
        return self.inner.key()  # So that a run can gain or lose its monitor when it resumes.

    def dump(self, state: State) -> dict[str, Any]:
        own = _monitor_state.dumped(self.metric_names, state)
        return {**self.header(), **own, "parts": {"rule": self.inner.dump(state.parts[WRAPPED])}}

    def load(self, given: object) -> State:
        inner = self.inner.load(given)
        start = self.init()
        history = start.history
        tensors = start.parts[TENSORS]
        if is_a_monitors(given):
            history, tensors = _monitor_state.parsed(given, self.rule.keep, self.rule.window)
        parts = {WRAPPED: inner, TENSORS: tensors}
        return State(inner.counts + 0, inner.readings + 0, history, parts)


def _as_recorded(row: Row, state: State) -> Recorded:
    norm, limit, changed, skip = (np.array([value]) for value in row[1:5])
    inner = state.parts[WRAPPED]._replace(counts=np.array(row.counts, np.int32))
    return Recorded(row.tensor_norms, norm, limit, changed, skip, inner)


def _learned(xp: Namespace, usual: Array, norms: Array, is_ordinary: Array, seen: Array) -> Array:
    """Each tensor's usual norm: a geometric mean that no single step moves far."""
    is_known = usual > 0
    is_observed = is_ordinary & (norms > 0)
    rate = xp.maximum(1 / (xp.astype(seen, usual.dtype) + 1), _SLOWEST_RATE)
    ratio = xp.where(is_observed, norms, 1.0) / xp.where(is_known, usual, 1.0)
    # A tensor that has woken up may be thousands of times its old level, and has to catch up.
    catching_up = xp.maximum(ratio / _FAR_ABOVE, 1.0) ** _CATCH_UP_RATE
    moved = xp.where(
        is_known, usual * xp.minimum(xp.maximum(ratio, 0.1), 3.0) ** rate * catching_up, norms
    )
    return xp.where(is_observed, moved, usual)
