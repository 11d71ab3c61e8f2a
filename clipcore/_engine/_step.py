"""One step, which is the same for every rule and adapter, and for replay.

Before the optimizer steps, `clip_step` measures the gradients, lets the rule judge and change them,
and updates the metrics. If the rule bounds updates, an `Update` then cuts the optimizer's changes.
A `NonfinitePolicy` says what becomes of a step with NaN or inf.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from clipcore._engine._gradients import Gradients, Mask, where_masked
from clipcore._engine._resolved_rule import (
    Allowance,
    MonitoredStep,
    ResolvedRule,
    RuleInput,
    RuleResult,
)
from clipcore._engine._state import WRAPPED, MetricNames, State, encode_gauges, increment_where
from clipcore._numerics import MAX_COUNT, shrink_factors
from clipcore._ops import Ops
from clipcore._types import Array, Nonfinite, Tensor

MAX_SKIPPED_IN_A_ROW = 100
NONFINITE_MESSAGE = "a gradient holds NaN or inf"
NONFINITE_UPDATE_MESSAGE = (
    "the optimizer made NaN or inf of finite gradients, which was not applied"
)
SCHEDULE_FREE_MESSAGE = (
    "a schedule-free optimizer keeps its own copy of the weights, which the bound on updates does "
    "not reach. Wherever the bound acts, the weights for evaluation go wrong: use spike_guard()"
)

_RuleMetrics: TypeAlias = tuple[MetricNames, State, dict[str, Array]]
"""One rule's metric names, its state before the step, and the step's value for each name."""


class NonfinitePolicy(NamedTuple):
    """What a rule's `nonfinite` setting means in one adapter.

    Attributes:
        on_nonfinite: What becomes of a non-finite step. It is never "auto".
        may_skip: True if the adapter has to read each step's `skip` flag.
        near_zero_advice: The advice to give if many norms are near zero, from the rule's `Needs`.
        raises: True if a non-finite step raises an error.
        may_stop: True if anything can keep the optimizer from stepping.
    """

    on_nonfinite: Nonfinite
    may_skip: bool
    near_zero_advice: str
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
        is_nonfinite: True if a gradient holds NaN or inf.
        skip: True if the optimizer's step is to be skipped.
        is_event: True if a monitor has recorded the step as an event.
    """

    gradients: Gradients
    state: State
    norm: Array
    clipped_norm: Array
    limit: Array | None
    clipped: Array
    is_nonfinite: Array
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
    changed = inner.clipped | inner.is_nonfinite if policy.on_nonfinite == "zero" else inner.clipped
    step = MonitoredStep(norms, inner.norm, inner.limit, changed, inner.skip, inner.state)
    is_event = None
    if record_later is None:
        state, is_event = rule.record(ops, state, step)
    else:
        record_later(step)
        parts = {**state.parts, WRAPPED: inner.state}
        state = State(inner.state.counts, inner.state.gauges, state.history, parts)
    # PyTorch 2.8 cannot compile `_replace`.
    gauges = inner.norm, inner.clipped_norm, inner.limit
    return Outcome(
        gradients, state, *gauges, inner.clipped, inner.is_nonfinite, inner.skip, is_event
    )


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
        inputs = inputs.replace(active=inputs.active & ~is_spike, verdict=verdict)
    result = rule.apply(inputs, state)
    is_nonfinite = inputs.is_nonfinite if ops.may_be_any(inputs.is_nonfinite) else None
    if is_nonfinite is not None and policy.on_nonfinite == "zero":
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
    skip = inputs.is_nonfinite if policy.on_nonfinite == "skip" else false
    clipped_norm = result.total
    if is_spike is not None:
        clipped_norm = xp.where(is_spike, 0.0, clipped_norm)
    if is_nonfinite is not None:
        is_dropped = policy.on_nonfinite in ("zero", "skip")
        clipped_norm = xp.where(is_nonfinite, 0.0 if is_dropped else inputs.reported, clipped_norm)
    # A metric that gets no value here is filled in by `Update`, or does not apply to this step.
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
    for name in names.gauges:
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
    gauges = [values[name] for names, _, values in metrics for name in names.gauges]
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
    stop = start[0] + len(rule.metric_names.counts), start[1] + len(rule.metric_names.gauges)
    metrics = counts, gauges
    if result.parts or start[0]:  # A single rule has the whole vectors, and needs no slices.
        metrics = counts[start[0] : stop[0]], gauges[start[1] : stop[1]]
    parts = {}
    for name, (_, part_result) in result.parts.items():
        part, part_state = rule.parts[name], old.parts[name]
        parts[name], stop = _build_state(part, part_state, part_result, counts, gauges, stop)
    history = old.history if result.history is None else result.history
    return State(*metrics, history, parts, old.tensors), stop


class UpdateOutcome(NamedTuple):
    """The result of bounding an update. The arrays have shape (1,).

    Attributes:
        state: The new state.
        ratio: The largest update ratio before bounding, or inf if a change was not finite.
        bounded: True if any tensor's change was cut.
        is_nonfinite: True if a change was not finite, although the gradients were.
    """

    state: State
    ratio: Array
    bounded: Array
    is_nonfinite: Array


class _Ceilings(NamedTuple):
    """Each tensor's largest change under a rule, which has either an allowance or parts."""

    ceilings: Array
    allowance: Allowance | None
    parts: Mapping[str, "_Ceilings"]


class Update:
    """Bounds one update of the optimizer.

    The adapter builds this before the optimizer steps, from the state that `clip_step` returned.
    It then calls `bound` or `scale`, on all tensors or on a few at a time, and keeps the state
    that `finish` returns.
    """

    def __init__(
        self, ops: Ops, rule: ResolvedRule, state: State, weights: Sequence[Tensor]
    ) -> None:
        self._ops = ops
        self._rule = rule
        self._state = state
        self._weight_norms = self._join_shards(
            ops.kernels.rough_norms(self.select_bounded(weights))
        )
        self._allowed = self._compute_ceilings(rule, state, weights)
        self._change_norms = ops.xp.zeros_like(self._weight_norms)

    def select_bounded(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return `tensors` with None in place of those whose changes are not bounded."""
        return [tensor if i in self._rule.bounded else None for i, tensor in enumerate(tensors)]

    def bound(self, new: Sequence[Tensor], old: Sequence[Tensor]) -> list[Tensor]:
        """Move the weights `new` back toward `old` as needed, except where `old` has None."""
        kernels = self._ops.kernels
        return kernels.shrink_changes(new, old, self._factors(kernels.change_norms(new, old)))

    def scale(
        self, changes: Sequence[Tensor], measured: Sequence[Tensor] | None, is_skipped: Array | bool
    ) -> list[Tensor]:
        """Bound the changes that an optimizer returns. The result has None for unbounded tensors.

        Args:
            measured: The same values, if a compiler can compute them apart from `changes`.
            is_skipped: True if the changes are not going to be applied, and so count as 0.
        """
        kernels = self._ops.kernels
        if measured is None:
            norms = kernels.rough_norms(self.select_bounded(changes))
        else:
            norms = kernels.norms_of_temporaries(self.select_bounded(measured))
        factors = self._factors(self._ops.xp.where(is_skipped, 0.0, norms))
        return kernels.scale_changes(self.select_bounded(changes), factors)

    def finish(self) -> UpdateOutcome:
        """Let the bounds learn from the changes, and update the metrics."""
        return self._finish_rule(self._rule, self._allowed, self._state, self._change_norms)

    def uses(self, estimates: Array | None) -> Array:
        """Return each change as a share of its ceiling, and at least 1 if it was recently bounded.

        Args:
            estimates: This rank's norms of the changes that were not bounded, and 0 for the others.
        """
        xp, norms = self._ops.xp, self._change_norms
        if estimates is not None:
            norms = norms + self._join_shards(estimates)
        shares = norms / self._allowed.ceilings
        for flags in self._rule.recently_bounded(self._ops, self._state):
            shares = xp.where(flags, xp.maximum(shares, 1.0), shares)
        return shares

    def _factors(self, local_norms: Array) -> Array:
        """Note the norms of some changes, and return a factor for each. It is 0 for NaN or inf."""
        xp, ceilings = self._ops.xp, self._allowed.ceilings
        norms = self._join_shards(local_norms)
        self._change_norms = self._change_norms + norms
        factors = shrink_factors(xp, norms, ceilings, norms > ceilings)
        return xp.where(xp.isfinite(norms), factors, 0.0)

    def _join_shards(self, norms: Array) -> Array:
        ranks = self._ops.ranks
        return ranks.agree(ranks.join_shards(norms, 2.0))

    def _compute_ceilings(
        self, rule: ResolvedRule, state: State, weights: Sequence[Tensor]
    ) -> _Ceilings:
        ops = self._ops
        parts = {
            name: self._compute_ceilings(part, state.parts[name], weights)
            for name, part in rule.parts.items()
            if part.needs.update
        }
        if parts:
            ceilings = [part.ceilings for part in parts.values()]
            return _Ceilings(functools.reduce(ops.xp.minimum, ceilings), None, parts)
        rule.check_weights(weights)
        allowance = rule.allow(ops, self._weight_norms, state)
        return _Ceilings(where_masked(ops, rule.mask, allowance.ceilings, math.inf), allowance, {})

    def _finish_rule(
        self, rule: ResolvedRule, allowed: _Ceilings, state: State, changes: Array
    ) -> UpdateOutcome:
        ops, xp, names = self._ops, self._ops.xp, rule.metric_names
        if allowed.allowance is not None:
            changes = where_masked(ops, rule.mask, changes, 0.0)
            is_finite = xp.isfinite(changes)
            ratios = xp.where(is_finite, changes, 0.0) / allowed.allowance.sizes
            ratio = ops.total(xp.where(is_finite, ratios, math.inf), math.inf)
            bounded = ops.any(is_finite & (changes > allowed.ceilings))
            state = state._replace(history=allowed.allowance.learn(ratios))
        else:
            parts = {}
            for name, part in allowed.parts.items():
                parts[name] = self._finish_rule(rule.parts[name], part, state.parts[name], changes)
                # The next part sees the changes as this one has left them.
                changes = xp.where(changes > part.ceilings, part.ceilings, changes)
            ratio = functools.reduce(xp.maximum, [part.ratio for part in parts.values()])
            bounded = functools.reduce(xp.logical_or, [part.bounded for part in parts.values()])
            state = state._replace(parts={**state.parts, **{n: p.state for n, p in parts.items()}})

        # A step with non-finite gradients is counted already, and its norm has a negative code.
        is_nonfinite = (ratio == math.inf) & (names.get_gauge(state, "norm") >= 0)
        by_name = {"nonfinite_steps": is_nonfinite, "bounded_steps": bounded}
        false = ops.arrays.flags_like(is_nonfinite, False)
        flags = xp.concat([by_name.get(name, false) for name in names.counts])
        counts = increment_where(xp, flags, state.counts)
        gauges = names.replace_gauge(xp, state, "update_ratio", encode_gauges(ops.arrays, ratio))
        state = state._replace(counts=counts, gauges=gauges)
        return UpdateOutcome(state, ratio, bounded, is_nonfinite)
