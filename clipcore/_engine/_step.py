"""One clipping step, the same for every rule and adapter, and for replay."""

from collections.abc import Sequence
from typing import NamedTuple

from clipcore._engine._bound import Applied, BoundRule, Measured, Recorded
from clipcore._engine._gradients import Gradients
from clipcore._engine._metrics import counted, encoded
from clipcore._engine._policy import Policy
from clipcore._engine._state import WRAPPED, State
from clipcore._numerics import MAX_COUNT
from clipcore._ops import Ops
from clipcore._types import Array, Tensor


class Outcome(NamedTuple):
    """The arrays have shape (1,). Replay passes a whole log as one step, and gets its length."""

    gradients: Gradients
    """The adapter finishes the step with `gradients.written()`."""
    state: State
    norm: Array
    clipped_norm: Array
    limit: Array | None
    clipped: Array
    bad: Array
    skip: Array
    is_event: Array | None = None
    """Whether a monitor has recorded the step as one."""


def clip_step(
    ops: Ops,
    rule: BoundRule,
    policy: Policy,
    state: State,
    grads: Sequence[Tensor],
    weights: Sequence[Tensor] | None,
    loss: Array | None = None,
) -> Outcome:
    """Clip `grads`. Raising and skipping, if the outcome asks for them, are left to the caller."""
    if weights is None and rule.needs.weights:
        raise ValueError(f"{rule.needs.weights} needs the weights: pass params as well")
    gradients = Gradients(ops, grads, weights, loss)
    if not rule.is_monitor:
        return _step(gradients, rule, policy, state)
    norms = gradients.norms(None, rule.norm_type)  # The rule inside then needs no read of its own.
    done = _step(gradients, rule.parts[WRAPPED], policy, state.parts[WRAPPED])
    changed = done.clipped | done.bad if policy.on_bad_step == "zero" else done.clipped
    step = Recorded(norms, done.norm, done.limit, changed, done.skip, done.state)
    state, is_event = rule.record(ops, state, step)
    # PyTorch 2.8 cannot compile `_replace`.
    readings = done.norm, done.clipped_norm, done.limit
    return Outcome(gradients, state, *readings, done.clipped, done.bad, done.skip, is_event)


def _step(gradients: Gradients, rule: BoundRule, policy: Policy, state: State) -> Outcome:
    ops = gradients.ops
    seen = rule.measure(gradients)
    bad = seen.is_bad
    spike = None
    if rule.needs.skip:
        verdict = rule.judge(seen, state)
        spike = verdict.skip
        assert spike is not None
        seen = seen._replace(active=seen.active & ~spike, verdict=verdict)
    applied = rule.apply(seen, state)
    may_be_bad = ops.may_be_any(bad)
    if may_be_bad and policy.on_bad_step == "zero":
        gradients.replace(None, ops.kernels.zero(gradients.elements(None), bad))
    return _outcome(rule, policy, state, seen, applied, bad if may_be_bad else None, spike)


def _outcome(
    rule: BoundRule,
    policy: Policy,
    state: State,
    seen: Measured,
    applied: Applied,
    step_is_bad: Array | None,
    step_is_spike: Array | None,
) -> Outcome:
    """Count what one rule and its parts did. The step's fate may be another part's doing."""
    ops = seen.ops
    xp = ops.xp
    bad = seen.is_bad
    no = ops.arrays.flags_like(bad, False)
    yes = ops.arrays.flags_like(bad, True)

    skip = bad if policy.on_bad_step == "skip" else no
    if applied.skip is not None:
        skip = skip | applied.skip
    clipped = no if applied.changed is None else ops.any(applied.changed)
    after = applied.total
    if step_is_spike is not None:
        after = xp.where(step_is_spike, 0.0, after)
    if step_is_bad is not None:
        is_dropped = policy.on_bad_step in ("zero", "skip")
        after = xp.where(step_is_bad, 0.0 if is_dropped else seen.reported, after)

    found = {
        "steps": yes,
        "clipped_steps": clipped,
        "nonfinite_steps": bad,
        "skipped_steps": skip,
        "norm": seen.reported,
        "clipped_norm": after,
        **({} if applied.limit is None else {"limit": applied.limit}),
        **applied.metrics,
    }
    # What is missing is filled in later in the step, or does not happen in it.
    names = rule.metric_names
    flags = [found.get(name, no) for name in names.counts]
    readings = [found[name] if name in found else xp.zeros_like(after) for name in names.readings]
    events = xp.concat(flags)
    if bad.shape[0] == 1:
        counts = counted(xp, state.counts, events)
    else:
        sums = xp.sum(xp.reshape(xp.astype(events, state.counts.dtype), (len(flags), -1)), axis=1)
        counts = state.counts + xp.minimum(sums, MAX_COUNT - state.counts)
        readings = [reading[-1:] for reading in readings]
    parts = {}
    for name, part in applied.parts.items():
        inner = rule.parts[name], policy, state.parts[name]
        parts[name] = _outcome(*inner, *part, step_is_bad, step_is_spike).state
    history = state.history if applied.history is None else applied.history
    new = State(counts, encoded(ops.arrays, xp.concat(readings)), history, parts, state.tensors)
    return Outcome(seen.gradients, new, seen.reported, after, applied.limit, clipped, bad, skip)
