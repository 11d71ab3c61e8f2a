"""Fast paths for a rule with one global limit, which work in Python's floats.

On a small model, NumPy's cost for each call is most of what `clip_step` takes. `ScalarStep` gives
the same results from the same formulas, and leaves NaN, inf and norms of 0 to `clip_step`. For
gradients on an accelerator, `HostLimit` moves most of `spike_guard`'s operations to the host.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from clipcore._criteria._moving import LogZStat
from clipcore._engine._resolved_rule import HostStep, ResolvedRule
from clipcore._engine._state import INF_CODE, WRAPPED, MetricNames, State
from clipcore._numerics import MAX_COUNT, filled_like
from clipcore._ops._numpy import FLOATS
from clipcore._types import Array, Namespace

_Rules: TypeAlias = list[tuple[ResolvedRule, State]]

# Every rule's counters start with the same names, so these positions hold for all.
_STEPS = MetricNames().counts.index("steps")
_CLIPPED_STEPS = MetricNames().counts.index("clipped_steps")


class ScalarOutcome(NamedTuple):
    """A step that is decided, and whose new state is yet to be written.

    Attributes:
        factor: What to multiply the gradients by.
        host_step: What a monitor records of the step.
        writes: Each of the state's arrays that changes, with its new values.
    """

    factor: float
    host_step: HostStep
    writes: list[tuple[Any, Any]]

    def write(self) -> None:
        """Write the new state in place. Calling this twice is safe."""
        for array, values in self.writes:
            array[:] = values


class ScalarStep:
    """Steps one NumPy state of a rule that `fits`. A monitor's record is left to the caller."""

    def __init__(self, rule: ResolvedRule, state: State) -> None:
        clipping, self._bounds = _split_rule(rule, state)
        self._limiter, self._limiter_state = clipping[-1]
        self._metrics: list[tuple[Any, Any, bool]] = [
            (part_state, operator.itemgetter(*part.metric_names.gauges), i < len(clipping))
            for i, (part, part_state) in enumerate(clipping + self._bounds)
        ]
        """Each rule's state, a function that puts its gauges in order, and whether it clips."""

    @staticmethod
    def fits(rule: ResolvedRule) -> bool:
        """Return whether the rule is one limit, perhaps in a monitor or followed by bounds."""
        inner = rule.parts[WRAPPED] if rule.is_monitor else rule
        first, *later = inner.parts.values() if inner.is_plain_chain else [inner]
        return first.has_single_limit and all(p.needs.update and not p.parts for p in later)

    def decide(self, norms: Any, *, are_all_unchecked: bool) -> ScalarOutcome | None:
        """Decide a step from each tensor's norm, or return None if it needs `clip_step`."""
        squares = float(norms.dot(norms))
        if not 1e-200 < squares < 1e200:
            return None
        for bound, bound_state in self._bounds:
            if not bound.is_idle(bound_state, are_all_unchecked=are_all_unchecked):
                return None
        norm = math.sqrt(squares)
        state = self._limiter_state
        ceiling, limit, history = self._limiter.step_on_floats(np.float64(norm), state)
        is_clipped = bool(norm > ceiling)
        clipped_norm = ceiling if is_clipped else norm

        # `Update` fills in the update ratio later.
        gauges = {"norm": norm, "clipped_norm": clipped_norm, "update_ratio": 0.0}
        gauges["limit"] = limit if limit < math.inf else INF_CODE
        writes: list[tuple[Any, Any]] = []
        for part_state, order_gauges, clips in self._metrics:
            counts = part_state.counts.tolist()
            if counts[_STEPS] < MAX_COUNT:
                counts[_STEPS] += 1
            if not clips:  # The bounds come last, and see the norm that the limit has left.
                gauges["norm"] = clipped_norm
            elif is_clipped and counts[_CLIPPED_STEPS] < MAX_COUNT:
                counts[_CLIPPED_STEPS] += 1
            writes += [(part_state.counts, counts), (part_state.gauges, order_gauges(gauges))]
        _, outermost_counts = writes[0]
        writes += [(state.history[key], value) for key, value in history.items()]
        step = HostStep(norms, norm, limit, is_clipped, False, outermost_counts)
        return ScalarOutcome(clipped_norm / norm, step, writes)


class HostLimit:
    """Runs `spike_guard`'s criterion on the host, for gradients that are on a device.

    A limit depends only on earlier norms. So the host learns from each norm a step late, and leaves
    the device a few operations in place of forty.
    """

    def __init__(self, criterion: LogZStat, state: State) -> None:
        self._criterion = criterion
        self._history: Any = {key: np.asarray(array).item() for key, array in state.history.items()}
        self._read_last_norm: Callable[[], float] | None = None

    @staticmethod
    def for_rule(rule: ResolvedRule, state: State) -> "HostLimit | None":
        """Build one from a NumPy state, or return None if the rule has other limits."""
        if not ScalarStep.fits(rule):
            return None
        clipping, _ = _split_rule(rule, state)
        limiter, state = clipping[-1]
        return HostLimit(limiter.memory, state) if isinstance(limiter.memory, LogZStat) else None

    def expect(self, read_norm: Callable[[], float]) -> None:
        """Take a function that reads the last step's norm. Call this after each step."""
        self._learn()
        self._read_last_norm = read_norm

    def observe(self, xp: Namespace, x: Array, last_limit: Array | float) -> tuple[Array, Array]:
        """Return the limit and the target, as `Arrays.observe` does."""
        self._learn()
        limit, target = self._criterion.predict(FLOATS, self._history, xp, x)
        return xp.where(x == 0, last_limit, filled_like(xp, x, limit)), target

    def write_to(self, rule: ResolvedRule, state: State) -> None:
        """Bring a NumPy copy of the device's state up to date. This waits for the last norm."""
        self._learn()
        clipping, _ = _split_rule(rule, state)
        _, limiter_state = clipping[-1]
        for key, array in limiter_state.history.items():
            cast(Any, array)[:] = self._history[key]

    def _learn(self) -> None:
        if self._read_last_norm is not None:
            history = self._history
            if 0 < (norm := self._read_last_norm()) < math.inf:
                _, _, history = self._criterion.step(FLOATS, history, cast(Any, np.float64(norm)))
            # These change together, so that an interrupt cannot make the norm count twice.
            self._history, self._read_last_norm = history, None


def _split_rule(rule: ResolvedRule, state: State) -> tuple[_Rules, _Rules]:
    """Return the rules from the outermost down to that with the limit, and the bounds after it."""
    outer = [(rule, state)]
    if rule.is_monitor:
        outer.append((rule.parts[WRAPPED], state.parts[WRAPPED]))
    inner, inner_state = outer[-1]
    parts = [(part, inner_state.parts[name]) for name, part in inner.parts.items()]
    return outer + parts[:1], parts[1:]
