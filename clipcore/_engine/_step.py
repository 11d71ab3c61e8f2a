"""One clipping step, which is the same for every rule and adapter, and for replay.

`clip_step` measures the gradients, lets the rule judge and change them, and updates the metrics.
A `NonfinitePolicy` says what becomes of a step with NaN or inf.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from clipcore._engine._gradients import Gradients, Mask
from clipcore._engine._resolved_rule import MonitoredStep, ResolvedRule, RuleInput, RuleResult
from clipcore._engine._state import WRAPPED, MetricNames, State, encode_gauges, increment_where
from clipcore._numerics import MAX_COUNT
from clipcore._ops import Ops
from clipcore._types import Array, Nonfinite, Tensor

MAX_SKIPPED_IN_A_ROW = 100
NONFINITE_MESSAGE = "a gradient holds NaN or inf"

_RuleMetrics: TypeAlias = tuple[MetricNames, State, dict[str, Array]]
"""One rule's metric names, its state before the step, and the step's value for each name."""


class NonfinitePolicy(NamedTuple):
    """What a rule's `nonfinite` setting means in one adapter.

    Attributes:
        on_bad_step: What becomes of a non-finite step. It is never "auto".
        may_skip: True if the adapter has to read each step's `skip` flag.
        steady_norms: The advice to give if many norms are near zero, from the rule's `Needs`.
        raises: True if a non-finite step raises an error.
        may_stop: True if anything can keep the optimizer from stepping.
    """

    on_bad_step: Nonfinite
    may_skip: bool
    steady_norms: str
    raises: bool
    may_stop: bool


class Outcome(NamedTuple):
    """The result of `clip_step`. Arrays have shape (1,), or in a replay an entry for each step.

    Attributes:
        gradients: The adapter finishes the step with `gradients.written()`.
        state: The new state.
        norm: The global norm before clipping.
        clipped_norm: The norm that reaches the optimizer.
        limit: The rule's limit, if it has one.
        clipped: True if the rule changed a gradient.
        bad: True if a gradient holds NaN or inf.
        skip: True if the optimizer's step is to be skipped.
        is_event: True if a monitor has recorded the step as an event.
    """

    gradients: Gradients
    state: State
    norm: Array
    clipped_norm: Array
    limit: Array | None
    clipped: Array
    bad: Array
    skip: Array
    is_event: Array | None = None


def clip_step(
    ops: Ops,
    rule: ResolvedRule,
    policy: NonfinitePolicy,
    state: State,
    grads: Sequence[Tensor],
    weights: Sequence[Tensor] | None,
    loss: Array | None = None,
    checked: Mask = None,
    record_later: Callable[[MonitoredStep], None] | None = None,
    norms: Array | None = None,
) -> Outcome:
    """Clip `grads`. Raising and skipping, if the outcome asks for them, are left to the caller.

    Args:
        checked: The tensors whose updates are measured and bounded in this step.
        record_later: Receives what a monitor would record, for an adapter that records elsewhere.
        norms: Each gradient's 2-norm, if the caller has taken those already.
    """
    if weights is None and rule.needs.weights:
        raise ValueError(f"{rule.needs.weights} needs the weights: pass params as well")
    gradients = Gradients(ops, grads, weights, loss, checked)
    if norms is not None:
        gradients.cache_norms(norms)
    if not rule.is_monitor:
        return _run_rule(gradients, rule, policy, state)

    norms = gradients.norms(None, rule.norm_type)  # The rule inside then needs no read of its own.
    inner = _run_rule(gradients, rule.parts[WRAPPED], policy, state.parts[WRAPPED])
    changed = inner.clipped | inner.bad if policy.on_bad_step == "zero" else inner.clipped
    step = MonitoredStep(norms, inner.norm, inner.limit, changed, inner.skip, inner.state)
    is_event = None
    if record_later is None:
        state, is_event = rule.record(ops, state, step)
    else:
        record_later(step)
        parts = {**state.parts, WRAPPED: inner.state}
        state = State(inner.state.counts, inner.state.readings, state.history, parts)
    # PyTorch 2.8 cannot compile `_replace`.
    gauges = inner.norm, inner.clipped_norm, inner.limit
    return Outcome(gradients, state, *gauges, inner.clipped, inner.bad, inner.skip, is_event)


def _run_rule(
    gradients: Gradients, rule: ResolvedRule, policy: NonfinitePolicy, state: State
) -> Outcome:
    ops = gradients.ops
    inputs = rule.measure(gradients)
    is_spike = None
    if rule.needs.skip:
        verdict = rule.judge(inputs, state)
        is_spike = verdict.skip
        assert is_spike is not None
        inputs = inputs._replace(active=inputs.active & ~is_spike, verdict=verdict)
    result = rule.apply(inputs, state)
    is_nonfinite = inputs.is_nonfinite if ops.may_be_any(inputs.is_nonfinite) else None
    if is_nonfinite is not None and policy.on_bad_step == "zero":
        gradients.replace(None, ops.kernels.zero(gradients.elements(None), is_nonfinite))

    metrics = _collect_metrics(rule, policy, state, inputs, result, is_nonfinite, is_spike)
    new_state, _ = _build_state(rule, state, result, *_accumulate_metrics(ops, metrics))
    values = metrics[0][2]
    gauges = inputs.reported, values["clipped_norm"], result.limit
    flags = values["clipped_steps"], inputs.is_nonfinite, values["skipped_steps"]
    return Outcome(gradients, new_state, *gauges, *flags)


def _collect_metrics(
    rule: ResolvedRule,
    policy: NonfinitePolicy,
    state: State,
    inputs: RuleInput,
    result: RuleResult,
    is_nonfinite: Array | None,
    is_spike: Array | None,
) -> list[_RuleMetrics]:
    """List this step's metrics for `rule`, and then for each of its parts, depth first.

    The last two flags are for the whole step, so another part may have set them. Each is None if
    it is known to be clear.
    """
    ops, xp, names = inputs.ops, inputs.ops.xp, rule.metric_names
    false = ops.arrays.flags_like(inputs.is_nonfinite, False)
    skip = inputs.is_nonfinite if policy.on_bad_step == "skip" else false
    clipped_norm = result.total
    if is_spike is not None:
        clipped_norm = xp.where(is_spike, 0.0, clipped_norm)
    if is_nonfinite is not None:
        is_dropped = policy.on_bad_step in ("zero", "skip")
        clipped_norm = xp.where(is_nonfinite, 0.0 if is_dropped else inputs.reported, clipped_norm)
    # A metric that gets no value here is filled in after the update, or stays at 0 in this step.
    values = {
        **dict.fromkeys(names.counts, false),
        "steps": ops.arrays.flags_like(inputs.is_nonfinite, True),
        "clipped_steps": false if result.changed is None else ops.any(result.changed),
        "nonfinite_steps": inputs.is_nonfinite,
        "skipped_steps": skip if result.skip is None else skip | result.skip,
        "norm": inputs.reported,
        "clipped_norm": clipped_norm,
        **({} if result.limit is None else {"limit": result.limit}),
        **result.metrics,
    }
    for name in names.readings:
        if name not in values:
            values[name] = ops.arrays.zeros_like(clipped_norm)

    metrics = [(names, state, values)]
    for name, part_step in result.parts.items():
        part, part_state = rule.parts[name], state.parts[name]
        metrics += _collect_metrics(part, policy, part_state, *part_step, is_nonfinite, is_spike)
    return metrics


def _accumulate_metrics(ops: Ops, metrics: list[_RuleMetrics]) -> tuple[Array, Array]:
    """Return the new counters and gauges of all rules, in one vector each, to save operations."""
    xp = ops.xp
    flags = [values[name] for names, _, values in metrics for name in names.counts]
    gauges = [values[name] for names, _, values in metrics for name in names.readings]
    counts = metrics[0][1].counts
    if len(metrics) > 1:
        counts = xp.concat([state.counts for _, state, _ in metrics])
    if flags[0].shape[0] == 1:
        counts = increment_where(xp, xp.concat(flags), counts)
    else:  # A replay passes many steps at once.
        by_counter = xp.reshape(xp.astype(xp.concat(flags), counts.dtype), (len(flags), -1))
        counts = counts + xp.minimum(xp.sum(by_counter, axis=1), MAX_COUNT - counts)
        gauges = [gauge[-1:] for gauge in gauges]
    return counts, encode_gauges(ops.arrays, xp.concat(gauges))


def _build_state(
    rule: ResolvedRule,
    old: State,
    result: RuleResult,
    counts: Array,
    gauges: Array,
    start: tuple[int, int] = (0, 0),
) -> tuple[State, tuple[int, int]]:
    """Build the new state from the entries of the two vectors that begin at `start`.

    The second result is where the entries of the rule and of all its parts end.
    """
    stop = start[0] + len(rule.metric_names.counts), start[1] + len(rule.metric_names.readings)
    metrics = counts, gauges
    if result.parts or start[0]:  # A single rule has the whole vectors, and needs no slices.
        metrics = counts[start[0] : stop[0]], gauges[start[1] : stop[1]]
    parts = {}
    for name, (_, part_result) in result.parts.items():
        part, part_state = rule.parts[name], old.parts[name]
        parts[name], stop = _build_state(part, part_state, part_result, counts, gauges, stop)
    history = old.history if result.history is None else result.history
    return State(*metrics, history, parts, old.tensors), stop
