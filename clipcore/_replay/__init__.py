"""Running a rule over logged norms, through the same code as training."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from clipcore import _saved
from clipcore._layout import Layout
from clipcore._norm_rule import NormRule
from clipcore._numpy import NumPyBackend
from clipcore._replay._observe import Progress, observe
from clipcore._rule import Rule
from clipcore._state import State, cast_state, encoded, initial_state, metrics
from clipcore._stateful import checked_rule
from clipcore._step import NONFINITE_MESSAGE, clip_step, resolve_policy
from clipcore._tensor_rules import NoOp


@dataclass(frozen=True, eq=False)
class Replay:
    """What a rule did at each step. Every array has one entry for each norm."""

    limit: NDArray[np.float64]
    """The boundary under the caps, inf while there is none."""
    clipped_norm: NDArray[np.float64]
    """The norm that reached the optimizer: 0 on a skipped step."""
    clipped: NDArray[np.bool_]
    skipped: NDArray[np.bool_]
    """Spikes under `skip_spikes`, and non-finite steps where the rule skips those."""
    _rule: Rule = field(repr=False)
    _state: State = field(repr=False)

    def state_dict(self) -> dict[str, Any]:
        """The state after the last norm, as plain JSON data that every adapter can load."""
        return _saved.dump(self._rule, _saved.Snapshot(self._state))


def replay(rule: Rule, norms: ArrayLike) -> Replay:
    """Run `rule` over a run's global gradient norms, taken before any clipping.

    The result has the arrays `limit`, `clipped_norm`, `clipped` and `skipped`, with an entry for
    each norm, and a `state_dict()` that every adapter loads. A replay cannot show how clipping
    would have changed the later norms.

    Args:
        rule: One that needs only the global norm. Any other raises `ValueError` with the reason.
        norms: One for each step, in order. NaN or inf makes a bad step, which is skipped unless
            the rule's `nonfinite` says otherwise.

    >>> import clipcore
    >>> result = clipcore.replay(clipcore.autoclip(50), [1.0, 3.0, 100.0])
    >>> result.clipped_norm.tolist(), result.clipped.tolist()
    ([1.0, 2.0, 3.0], [False, True, True])
    """
    return replay_with_progress(rule, norms, lambda done: None)


def replay_with_progress(rule: Rule, norms: ArrayLike, progress: Progress) -> Replay:
    check_replayable(rule)
    values = _checked_norms(norms)
    policy, bad = resolve_policy(rule, None), ~np.isfinite(values)
    if policy == "raise" and bad.any():
        raise FloatingPointError(
            f"{NONFINITE_MESSAGE} at position {np.argmax(bad)}, and the rule has nonfinite='raise'"
        )
    plan, start = rule._plan(Layout(((1,),))), initial_state(rule, 1)
    seen = ~bad & (values > 0)
    limit, after = np.full(len(values), math.inf), np.zeros(len(values))
    skipped = np.zeros(len(values), bool)
    with np.errstate(all="ignore"):
        limit[seen], after[seen], skipped[seen], history = observe(
            rule, plan, values[seen], progress
        )
        # A step without an observation meets the same fate whatever the history is.
        for value in np.unique(values[~seen]):
            grads = [np.array([value])]
            state = clip_step(NumPyBackend(), rule, plan, policy, start, grads, None).state
            fate = metrics(np, state.counts, state.readings)
            alike = np.isnan(values) if math.isnan(value) else values == value
            after[alike], skipped[alike] = fate["clipped_norm"], fate["skipped_steps"]
            limit[alike] = fate.get("limit", math.inf)
    # It also repeats the last limit.
    limit = limit[np.maximum.accumulate(np.where(seen, np.arange(len(values)), 0))]
    clipped = seen & ~skipped & (after < values)

    state = start
    if len(values):
        counts = np.array([len(values), clipped.sum(), bad.sum(), skipped.sum()])
        readings = np.array([values[-1], after[-1], limit[-1]])[: len(start.readings)]
        state = State(counts, encoded(np, readings), history)
    return Replay(limit, after, clipped, skipped, rule, cast_state(state))


def check_replayable(rule: Rule) -> None:
    if reason := _further_need(checked_rule(rule)):
        raise ValueError(f"cannot replay {rule!r} from global norms alone: {reason}")


_NEEDS = {
    "agc": "the gradient and weight norms of each unit",
    "clip_value": "each element of the gradients",
    "standardize": "each element of the gradients",
}


def _further_need(rule: Rule) -> str | None:
    """Why the global norm is not enough for `rule`, if it is not."""
    if rule.exclude:
        return "exclude needs the norm of the remaining tensors; log that norm and drop exclude"
    if rule._scope != "global" and not isinstance(rule, NoOp):
        who = f"scope={rule.scope!r}" if isinstance(rule, NormRule) else rule._name
        return f"{who} needs {_NEEDS.get(rule._name, 'the norm of each tensor')}"
    if isinstance(rule, NormRule) and isinstance(warmup := rule.warmup_clip, Rule):
        if reason := _further_need(warmup):
            return f"in warmup_clip, {reason}"
        if isinstance(warmup, NormRule) and warmup.norm_type != rule.norm_type:
            return "warmup_clip has another norm_type, and so needs a second norm"
    return None


def _checked_norms(norms: ArrayLike) -> NDArray[np.float64]:
    try:
        given = np.asarray(norms)
    except ValueError as error:
        raise ValueError(f"norms must be a flat sequence of numbers: {error}") from None
    # ml_dtypes' bfloat16 is a float that NumPy does not know as one.
    if given.dtype.kind not in "fiu" and "float" not in given.dtype.name:
        found = f"{type(norms).__name__} with dtype {given.dtype}"
        raise TypeError(f"norms must be a list or array of real numbers, got {found}")
    if given.ndim != 1:
        raise ValueError(f"norms must have one entry for each step, got shape {given.shape}")
    values = given.astype(np.float64)
    if (negative := np.flatnonzero(np.isfinite(values) & (values < 0))).size:
        first = negative[0]
        raise ValueError(f"a norm cannot be negative, got {values[first]} at position {first}")
    return np.abs(values)  # As in training, -inf gives a norm of inf.
