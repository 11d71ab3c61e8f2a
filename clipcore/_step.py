"""One clipping step, the same for every adapter."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from clipcore._backend import Backend
from clipcore._numerics import MAX_COUNT
from clipcore._rule import Measured, Plan, Rule, restored, without
from clipcore._state import State, decoded, encoded
from clipcore._types import Array, Policy, Tensor

NONFINITE_MESSAGE = "a gradient holds NaN or inf"


class Outcome(NamedTuple):
    """The arrays have shape (1,)."""

    grads: list[Tensor]
    state: State
    norm: Array
    bad: Array
    skip: Array


def resolve_policy(rule: Rule, way_to_skip: str | None) -> Policy:
    """What a bad step means here. `way_to_skip` is None where the optimizer is at hand."""
    if way_to_skip is None:
        return "skip" if rule.nonfinite == "auto" else rule.nonfinite
    if rule._skips_spikes or rule.nonfinite == "skip":
        wish = "skip_spikes" if rule._skips_spikes else "nonfinite='skip'"
        raise ValueError(f"{wish} needs the optimizer, to skip its step: {way_to_skip}")
    return "keep" if rule.nonfinite == "auto" else rule.nonfinite


def measure(
    ops: Backend, rule: Rule, plan: Plan, grads: Sequence[Tensor], params: Sequence[Tensor] | None
) -> tuple[Measured, Array]:
    """The norms that the rule sees, and the global norm to report: non-finite on a bad step."""
    xp, p = ops.xp, rule._norm_type
    included = without(grads, plan.excluded)
    norms = ops.norms(included, p)
    reported = total = ops.total(norms, p)
    if rule.exclude:
        others = restored([None] * len(grads), grads, plan.excluded)
        rest = ops.total(ops.norms(others, 2.0), 2.0)
        reported = xp.where(xp.isfinite(rest), total, rest)
    good = xp.isfinite(reported)
    if ops.may_be_any(~good):
        norms, total = xp.where(good, norms, 0.0), xp.where(good, total, 0.0)
    return Measured(included, params, norms, total, good), reported


def clip_step(
    ops: Backend,
    rule: Rule,
    plan: Plan,
    policy: Policy,
    state: State,
    grads: Sequence[Tensor],
    params: Sequence[Tensor] | None,
) -> Outcome:
    """Clip `grads`. Raising and skipping, if `policy` asks for them, are left to the caller."""
    xp = ops.xp
    step, norm = measure(ops, rule, plan, grads, params)
    bad = ~step.active
    last_limit = math.inf
    if rule._has_limit and ops.may_be_any(step.total == 0):  # Only an idle step repeats it.
        last_limit = decoded(xp, state.readings[2:])
    applied = rule._apply(ops, plan, step, state.history, last_limit)
    clipped = restored(applied.grads, grads, plan.excluded)

    never = bad & step.active
    skip = bad if policy == "skip" else never
    if applied.spike is not None:
        skip = skip | applied.spike
    after = applied.total
    if ops.may_be_any(bad):
        after = xp.where(bad, 0.0 if policy in ("zero", "skip") else norm, after)
        if policy == "zero":
            clipped = ops.zero(clipped, bad)

    events = xp.concat([~never, ops.any(applied.changed), bad, skip])
    counts = state.counts + xp.astype(events & (state.counts < MAX_COUNT), state.counts.dtype)
    readings = xp.concat([norm, after, applied.limit] if rule._has_limit else [norm, after])
    history = state.history if applied.history is None else applied.history
    return Outcome(clipped, State(counts, encoded(xp, readings), history), norm, bad, skip)
