"""One clipping step, the same for every rule and adapter, and for replay."""

from collections.abc import Sequence
from typing import NamedTuple

from clipcore._engine._bound import Applied, BoundRule, Measured, Recorded
from clipcore._engine._gradients import Gradients
from clipcore._engine._policy import Policy
from clipcore._engine._state import WRAPPED, State, counted, encoded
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
    if not rule.needs.record:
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
    ops, seen = gradients.ops, rule.measure(gradients)
    bad, spike = seen.is_bad, None
    if rule.needs.skip:
        verdict = rule.judge(seen, state)
        spike = verdict.skip
        assert spike is not None
        seen = seen._replace(active=seen.active & ~spike, verdict=verdict)
    applied = rule.apply(seen, state)
    may_be_bad = ops.may_be_any(bad)
    if may_be_bad and policy.on_bad_step == "zero":
        gradients.replace(None, ops.kernels.zero(gradients.elements(None), bad))
    return _outcome(policy, state, seen, applied, bad if may_be_bad else None, spike)


def _outcome(
    policy: Policy,
    state: State,
    seen: Measured,
    applied: Applied,
    step_is_bad: Array | None,
    step_is_spike: Array | None,
) -> Outcome:
    """Count what one rule and its parts did. The step's fate may be another part's doing."""
    ops = seen.ops
    xp, bad = ops.xp, seen.is_bad
    no, yes = ops.arrays.flags_like(bad, False), ops.arrays.flags_like(bad, True)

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

    flags = [yes, clipped, bad, skip]
    readings = [seen.reported, after, *([] if applied.limit is None else [applied.limit])]
    if state.has_update():  # `Update` fills these in, unless the optimizer's step is left out.
        flags.append(no)
        readings.append(xp.zeros_like(after))
    events = xp.concat(flags)
    if bad.shape[0] == 1:
        counts = counted(xp, state.counts, events)
    else:
        sums = xp.sum(xp.reshape(xp.astype(events, state.counts.dtype), (len(flags), -1)), axis=1)
        counts = state.counts + xp.minimum(sums, MAX_COUNT - state.counts)
        readings = [reading[-1:] for reading in readings]
    new = State(
        counts,
        encoded(ops.arrays, xp.concat(readings)),
        state.history if applied.history is None else applied.history,
        {
            name: _outcome(policy, state.parts[name], *part, step_is_bad, step_is_spike).state
            for name, part in applied.parts.items()
        },
        state.tensors,
    )
    return Outcome(seen.gradients, new, seen.reported, after, applied.limit, clipped, bad, skip)
