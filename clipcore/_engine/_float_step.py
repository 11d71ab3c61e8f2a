"""The step of a rule with one global limit, in Python's own numbers.

On a small model, NumPy's cost for each call is most of what `clip_step` takes. This step gives the
same results from the same formulas. It leaves NaN, inf and norms of 0 to `clip_step`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from clipcore._criteria._log_norms import LogZStat
from clipcore._engine._metrics import INF_CODE
from clipcore._engine._resolved_rule import ResolvedRule, Row
from clipcore._engine._state import WRAPPED, State
from clipcore._numerics import MAX_COUNT, filled_like
from clipcore._ops._numpy import FLOATS
from clipcore._types import Array, Namespace

_Parts: TypeAlias = list[tuple[ResolvedRule, State]]

_USUAL_SQUARES = (1e-200, 1e200)


class FloatOutcome(NamedTuple):
    """A step that is decided, and whose new state is yet to be written.

    Attributes:
        factor: Multiplies the gradients.
        row: What a monitor records.
        writes: Each of the state's arrays that changes, with its new values.
    """

    factor: float
    row: Row
    writes: list[tuple[Any, Any]]

    def write(self) -> None:
        """Write the new state in place. Doing it twice is the same as doing it once."""
        for array, values in self.writes:
            array[:] = values


class FloatStep:
    """Steps one state, which is in NumPy. A monitor's record is left to the caller."""

    def __init__(self, rule: ResolvedRule, state: State) -> None:
        """Check `fits` first."""
        self._around, self._later = _split(rule, state)

    @staticmethod
    def fits(rule: ResolvedRule) -> bool:
        """Whether the rule is one limit, perhaps in a monitor, and perhaps followed by bounds."""
        inner = rule.parts[WRAPPED] if rule.is_monitor else rule
        first, *later = inner.parts.values() if inner.is_plain_chain else [inner]
        return first.is_one_limit and all(part.needs.update and not part.parts for part in later)

    def decide(self, norms: Any, *, are_all_unchecked: bool) -> FloatOutcome | None:
        """Take each tensor's norm. Returns None if the step needs `clip_step`."""
        squares = float(norms.dot(norms))
        if not _USUAL_SQUARES[0] < squares < _USUAL_SQUARES[1]:
            return None
        for part, own in self._later:
            if not part.is_idle(own, are_all_unchecked=are_all_unchecked):
                return None
        norm = math.sqrt(squares)
        limiter, own = self._around[-1]
        ceiling, limit, history = limiter.limit_on_floats(np.float64(norm), own)
        is_clipped = bool(norm > ceiling)
        after = ceiling if is_clipped else norm
        writes: list[tuple[Any, Any]] = []
        # The order is that of `MetricNames`. The bound fills in its update ratio later.
        readings = norm, after, limit if limit < math.inf else INF_CODE, 0.0
        for _, state in self._around:
            writes += _writes_to(state, is_clipped, readings)
        for _, state in self._later:
            writes += _writes_to(state, False, (after, after, 0.0))
        _, counts = writes[0]  # These are the outermost rule's counts.
        writes += [(own.history[key], value) for key, value in history.items()]
        return FloatOutcome(
            after / norm, Row(norms, norm, limit, is_clipped, False, counts), writes
        )


class LateLimit:
    """Runs `spike_guard`'s criterion on the host, for gradients that are on a device.

    A limit depends only on earlier norms. So the host learns from each norm a step late, and leaves
    the device a few operations in place of forty.
    """

    def __init__(self, criterion: LogZStat, state: State) -> None:
        self._criterion = criterion
        self._history: Any = {key: np.asarray(array).item() for key, array in state.history.items()}
        self._read_last_norm: Callable[[], float] | None = None

    @staticmethod
    def of(rule: ResolvedRule, state: State) -> "LateLimit | None":
        """`state` is in NumPy. Returns None for a rule that has another limit, or several."""
        if not FloatStep.fits(rule):
            return None
        limiter, own = _split(rule, state)[0][-1]
        return LateLimit(limiter.memory, own) if isinstance(limiter.memory, LogZStat) else None

    def expect(self, read_norm: Callable[[], float]) -> None:
        """Call it after each step, with a function that reads the step's norm."""
        self._learn()
        self._read_last_norm = read_norm

    def observe(self, xp: Namespace, x: Array, last_limit: Array | float) -> tuple[Array, Array]:
        """Returns the limit and the target, as `Arrays.observe` does."""
        self._learn()
        limit, target = self._criterion.limit_ahead(FLOATS, self._history)
        return xp.where(x == 0, last_limit, filled_like(xp, x, limit)), target(xp, x)

    def write_to(self, rule: ResolvedRule, state: State) -> None:
        """Bring a copy of the device's state up to date. It waits for the last norm."""
        self._learn()
        for key, array in _split(rule, state)[0][-1][1].history.items():
            cast(Any, array)[:] = self._history[key]

    def _learn(self) -> None:
        if self._read_last_norm is not None:
            history = self._history
            if 0 < (norm := self._read_last_norm()) < math.inf:
                history = self._criterion.step(FLOATS, history, cast(Any, np.float64(norm)))[2]
            self._history, self._read_last_norm = history, None


def _split(rule: ResolvedRule, state: State) -> tuple[_Parts, _Parts]:
    """Find the rules from the outermost down to that with the limit, and the bounds after it."""
    around = [(rule, state)]
    if rule.is_monitor:
        around.append((rule.parts[WRAPPED], state.parts[WRAPPED]))
    inner, own = around[-1]
    parts = [(part, own.parts[name]) for name, part in inner.parts.items()]
    return around + parts[:1], parts[1:]


def _writes_to(state: Any, is_clipped: bool, readings: tuple[float, ...]) -> list[tuple[Any, Any]]:
    counts = state.counts.tolist()
    counts[0] += counts[0] < MAX_COUNT
    counts[1] += is_clipped and counts[1] < MAX_COUNT
    return [(state.counts, counts), (state.readings, readings[: len(state.readings)])]
