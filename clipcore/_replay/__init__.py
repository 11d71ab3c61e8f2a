"""Running a rule over logged norms, through the same step as training."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from clipcore._engine._layout import UNKNOWN, Layout
from clipcore._engine._notices import STEPS_PER_CHECK, Notices
from clipcore._engine._policy import NONFINITE_MESSAGE, Policy, choose_policy
from clipcore._engine._resolved_rule import Needs, ResolvedRule
from clipcore._engine._state import State, cast_state
from clipcore._engine._step import Outcome, clip_step
from clipcore._ops._numpy import NUMPY_OPS
from clipcore._replay._whole_log import Progress, whole_log_ops
from clipcore._rules._rule import Rule, checked_rule
from clipcore._rules._schedules import refuse_schedules

BLOCK = 1 << 17
"""The norms that pass through `clip_step` at once, which takes many times their memory."""


@dataclass(frozen=True, eq=False)
class Replay:
    """What a rule did at each step. Every array has one entry for each step."""

    limit: NDArray[np.float64]
    """The limit under the caps, inf while there is none."""
    clipped_norm: NDArray[np.float64]
    """The norm that reached the optimizer: 0 on a skipped step."""
    clipped: NDArray[np.bool_]
    skipped: NDArray[np.bool_]
    """Spikes under a rule that skips them, and non-finite steps where the rule skips those."""
    _rule: Rule = field(repr=False)
    _state: State = field(repr=False)

    def state_dict(self) -> dict[str, Any]:
        """The state after the last norm, as plain JSON data that every adapter can load."""
        return self._rule._resolve(UNKNOWN).dump(self._state)


def replay(rule: Rule, norms: ArrayLike | Mapping[str, ArrayLike]) -> Replay:
    """Run `rule` over a run's gradient norms, taken before any clipping.

    The result has the arrays `limit`, `clipped_norm`, `clipped` and `skipped`, with an entry for
    each step, and a `state_dict()` that every adapter loads. A replay cannot show how clipping
    would have changed the later norms.

    Args:
        rule: One that needs only these norms. Any other raises `ValueError` with the reason.
        norms: The global norm of each step, in order. For `partition`, `exclude` and rules that
            work tensor by tensor, a dict of such sequences, by the name of each tensor or part.
            NaN or inf makes a step non-finite, which is skipped unless `nonfinite` says otherwise.

    >>> import clipcore
    >>> result = clipcore.replay(clipcore.autoclip(50), [1.0, 3.0, 100.0])
    >>> result.clipped_norm.tolist(), result.clipped.tolist()
    ([1.0, 2.0, 3.0], [False, True, True])
    """
    if isinstance(norms, Mapping):
        return _replay_by_name(checked_rule(rule)._for_replay(), norms)
    return replay_with_progress(rule, norms, lambda done: None)


def replay_with_progress(rule: Rule, norms: ArrayLike, progress: Progress) -> Replay:
    check_replayable(rule)
    rule = rule._for_replay()
    values = _checked_norms("norms", norms)
    bound = rule._resolve(UNKNOWN)
    policy = _policy(rule, bound, values[:, None])
    state = bound.init()
    _check_steadiness(values, bound.needs.steady_norms)
    logged = _blank(len(values))
    for start in range(0, len(values), BLOCK):
        block = values[start : start + BLOCK]
        ops = whole_log_ops(partial(_tell, progress, start, len(block), len(values)))
        with np.errstate(all="ignore"):
            outcome = clip_step(ops, bound, policy, state, [block], None)
        state = outcome.state
        _record(logged, slice(start, start + BLOCK), outcome)
    return _result(rule, state, logged)


def _tell(progress: Progress, start: int, length: int, total: int, share: float) -> None:
    progress((start + share * length) / total)


def check_replayable(rule: Rule) -> None:
    needs = checked_rule(rule)._unbound().needs
    refuse_schedules(rule)
    hint = "" if needs.elements else "; clipcore.replay also takes a dict of norms by name"
    check_norms_suffice(rule, needs, "replay", hint=hint)


def check_norms_suffice(
    rule: Rule,
    needs: Needs,
    verb: str,
    *,
    by_name: bool = False,
    has_loss: bool = False,
    hint: str = "",
) -> None:
    """Refuse a rule that needs more than the global norm, or than norms `by_name`."""
    if needs.loss and not has_loss:
        raise ValueError(
            f"cannot {verb} {rule!r} from norms alone: it needs the loss, which "
            "clipcore.Clipper(rule).decide(norm, loss) takes step by step"
        )
    if reason := needs.elements or ("" if by_name else needs.tensor_norms):
        given = "norms" if by_name else "the global norm"
        raise ValueError(f"cannot {verb} {rule!r} from {given} alone: {reason}{hint}")


def _replay_by_name(rule: Rule, norms: Mapping[str, ArrayLike]) -> Replay:
    """Each logged norm stands in for a gradient of one element."""
    refuse_schedules(rule)
    check_norms_suffice(rule, rule._unbound().needs, "replay", by_name=True)
    columns = {str(name): _checked_norms(f"norms[{name!r}]", norms[name]) for name in norms}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"norms must have sequences of one length, got the lengths {lengths}")
    steps = np.stack(list(columns.values()), axis=1)
    bound = rule._resolve(Layout((None,) * len(columns), tuple(columns)))
    policy = _policy(rule, bound, steps)
    state = bound.init()
    logged = _blank(len(steps))
    with np.errstate(all="ignore"):
        for i, step in enumerate(steps):
            outcome = clip_step(NUMPY_OPS, bound, policy, state, list(step[:, None]), None)
            state = outcome.state
            _record(logged, slice(i, i + 1), outcome)
    return _result(rule, state, logged)


def _check_steadiness(values: NDArray[np.float64], advice: str) -> None:
    norms = values[np.isfinite(values) & (values > 0)]
    # A hundred stretches from all over the log are enough to tell.
    starts = range(0, len(norms) - STEPS_PER_CHECK + 1, max(STEPS_PER_CHECK, len(norms) // 100))
    notices = Notices()
    for start in starts if advice else ():
        notices.check_steadiness(norms[start : start + STEPS_PER_CHECK], advice)


def _policy(rule: Rule, bound: ResolvedRule, steps: NDArray[np.float64]) -> Policy:
    is_finite = np.isfinite(steps).all(axis=1)
    policy = choose_policy(rule.nonfinite, bound.needs, None)
    if policy.raises and not is_finite.all():
        raise FloatingPointError(
            f"{NONFINITE_MESSAGE} at position {np.argmin(is_finite)}, and the rule has "
            "nonfinite='raise'"
        )
    return policy


def _blank(count: int) -> list[NDArray[Any]]:
    return [np.empty(count, dtype) for dtype in (float, float, bool, bool)]


def _record(logged: Sequence[NDArray[Any]], steps: slice, outcome: Outcome) -> None:
    limit = math.inf if outcome.limit is None else outcome.limit
    found = limit, outcome.clipped_norm, outcome.clipped, outcome.skip
    for array, values in zip(logged, found, strict=True):
        array[steps] = values


def _result(rule: Rule, state: State, logged: Sequence[NDArray[Any]]) -> Replay:
    limit, after, clipped, skipped = logged
    return Replay(limit, after, clipped, skipped, rule, cast_state(state))


def _checked_norms(name: str, norms: ArrayLike) -> NDArray[np.float64]:
    try:
        given = np.asarray(norms)
    except ValueError as error:
        raise ValueError(f"{name} must be a flat sequence of numbers: {error}") from None
    # ml_dtypes' bfloat16 is a float that NumPy does not know as one.
    if given.dtype.kind not in "fiu" and "float" not in given.dtype.name:
        found = f"{type(norms).__name__} with dtype {given.dtype}"
        raise TypeError(f"{name} must be a list or array of real numbers, got {found}")
    if given.ndim != 1:
        raise ValueError(f"{name} must have one entry for each step, got shape {given.shape}")
    values = given.astype(np.float64, copy=False)
    if (negative := np.flatnonzero(np.isfinite(values) & (values < 0))).size:
        first = negative[0]
        raise ValueError(f"a norm cannot be negative, got {values[first]} at position {first}")
    return np.abs(values)  # As in training, -inf gives a norm of inf.
