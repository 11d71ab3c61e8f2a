"""One clipping step, the same for every rule and adapter, and for replay."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from clipcore._engine._gradients import Gradients, Mask
from clipcore._engine._metrics import counted, encoded
from clipcore._engine._policy import Policy
from clipcore._engine._resolved_rule import Applied, Measured, Recorded, ResolvedRule
from clipcore._engine._state import WRAPPED, State
from clipcore._numerics import MAX_COUNT
from clipcore._ops import Ops
from clipcore._types import Array, History, Tensor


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
    rule: ResolvedRule,
    policy: Policy,
    state: State,
    grads: Sequence[Tensor],
    weights: Sequence[Tensor] | None,
    loss: Array | None = None,
    checked: Mask = None,
    record_later: Callable[[Recorded], None] | None = None,
    norms: Array | None = None,
) -> Outcome:
    """Clip `grads`. Raising and skipping, if the outcome asks for them, are left to the caller.

    Args:
        checked: As in `Gradients`.
        record_later: It takes what a monitor would record, for an adapter that does so elsewhere.
        norms: Each gradient's 2-norm, if the caller has taken those already.
    """
    if weights is None and rule.needs.weights:
        raise ValueError(f"{rule.needs.weights} needs the weights: pass params as well")
    gradients = Gradients(ops, grads, weights, loss, checked)
    if norms is not None:
        gradients.take_norms(norms)
    if not rule.is_monitor:
        return _step(gradients, rule, policy, state)
    norms = gradients.norms(None, rule.norm_type)  # The rule inside then needs no read of its own.
    done = _step(gradients, rule.parts[WRAPPED], policy, state.parts[WRAPPED])
    changed = done.clipped | done.bad if policy.on_bad_step == "zero" else done.clipped
    step = Recorded(norms, done.norm, done.limit, changed, done.skip, done.state)
    is_event = None
    if record_later is None:
        state, is_event = rule.record(ops, state, step)
    else:
        record_later(step)
        parts = {**state.parts, WRAPPED: done.state}
        state = State(done.state.counts, done.state.readings, state.history, parts)
    # PyTorch 2.8 cannot compile `_replace`.
    readings = done.norm, done.clipped_norm, done.limit
    return Outcome(gradients, state, *readings, done.clipped, done.bad, done.skip, is_event)


def _step(gradients: Gradients, rule: ResolvedRule, policy: Policy, state: State) -> Outcome:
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
    tally = _tally(rule, policy, seen, applied, bad if may_be_bad else None, spike)
    new = _after(ops, state, tally)
    readings = seen.reported, tally.clipped_norm, applied.limit
    return Outcome(gradients, new, *readings, tally.clipped, bad, tally.skip)


class _Tally(NamedTuple):
    """What one rule did in a step. The lists are in the order of its `MetricNames`."""

    flags: list[Array]
    readings: list[Array]
    history: History | None
    parts: dict[str, "_Tally"]
    clipped_norm: Array
    clipped: Array
    skip: Array


def _tally(
    rule: ResolvedRule,
    policy: Policy,
    seen: Measured,
    applied: Applied,
    step_is_bad: Array | None,
    step_is_spike: Array | None,
) -> _Tally:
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
    readings = [found[n] if n in found else ops.arrays.zeros_like(after) for n in names.readings]
    parts = {
        name: _tally(rule.parts[name], policy, *part, step_is_bad, step_is_spike)
        for name, part in applied.parts.items()
    }
    return _Tally(flags, readings, applied.history, parts, after, clipped, skip)


def _after(ops: Ops, state: State, tally: _Tally) -> State:
    """The counts and readings of all parts are worked on together, as each call has its cost."""
    xp = ops.xp
    pairs = _with_parts(state, tally)
    flags = [flag for _, own in pairs for flag in own.flags]
    readings = [reading for _, own in pairs for reading in own.readings]
    before = xp.concat([old.counts for old, _ in pairs]) if tally.parts else state.counts
    events = xp.concat(flags)
    if flags[0].shape[0] == 1:
        counts = counted(xp, before, events)
    else:
        sums = xp.sum(xp.reshape(xp.astype(events, before.dtype), (len(flags), -1)), axis=1)
        counts = before + xp.minimum(sums, MAX_COUNT - before)
        readings = [reading[-1:] for reading in readings]
    return _shared_out(state, tally, counts, encoded(ops.arrays, xp.concat(readings)))[0]


def _with_parts(state: State, tally: _Tally) -> list[tuple[State, _Tally]]:
    pairs = [(state, tally)]
    for name, part in tally.parts.items():
        pairs += _with_parts(state.parts[name], part)
    return pairs


def _shared_out(
    old: State, tally: _Tally, counts: Array, readings: Array, start: tuple[int, int] = (0, 0)
) -> tuple[State, tuple[int, int]]:
    """Takes a rule's entries from `start` on, and then its parts'. Returns where those end."""
    own = counts, readings
    stop = start[0] + len(tally.flags), start[1] + len(tally.readings)
    if tally.parts or start[0]:
        own = counts[start[0] : stop[0]], readings[start[1] : stop[1]]
    parts = {}
    for name, part in tally.parts.items():
        parts[name], stop = _shared_out(old.parts[name], part, counts, readings, stop)
    history = old.history if tally.history is None else tally.history
    return State(*own, history, parts, old.tensors), stop
