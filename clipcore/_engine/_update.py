"""The second half of a step, for rules that bound what the optimizer does to the weights."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from clipcore._engine._gradients import where_masked
from clipcore._engine._resolved_rule import Allowance, ResolvedRule
from clipcore._engine._state import State, encode_gauges, increment_where
from clipcore._numerics import shrink_factors
from clipcore._ops import Ops
from clipcore._types import Array, Tensor

NONFINITE_UPDATE_MESSAGE = (
    "the optimizer made NaN or inf of finite gradients, which was not applied"
)
SCHEDULE_FREE_MESSAGE = (
    "a schedule-free optimizer keeps its own copy of the weights, which the bound on updates does "
    "not reach. Wherever the bound acts, the weights for evaluation go wrong: use spike_guard()"
)


class UpdateOutcome(NamedTuple):
    """The result of bounding an update. The arrays have shape (1,).

    Attributes:
        state: The new state.
        ratio: The largest update ratio before bounding, or inf if a change was not finite.
        bounded: True if any tensor's change was cut.
        bad: True if a change was not finite, although the gradients were.
    """

    state: State
    ratio: Array
    bounded: Array
    bad: Array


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
        self._weight_norms = self._join_shards(ops.kernels.rough_norms(self.among(weights)))
        self._allowed = self._compute_ceilings(rule, state, weights)
        self._change_norms = ops.xp.zeros_like(self._weight_norms)

    def among(self, tensors: Sequence[Tensor]) -> list[Tensor]:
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
            norms = kernels.rough_norms(self.among(changes))
        else:
            norms = kernels.norms_of_temporaries(self.among(measured))
        factors = self._factors(self._ops.xp.where(is_skipped, 0.0, norms))
        return kernels.shares_of(self.among(changes), factors)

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
        is_nonfinite = (ratio == math.inf) & (names.reading_of(state, "norm") >= 0)
        by_name = {"nonfinite_steps": is_nonfinite, "bounded_steps": bounded}
        false = ops.arrays.flags_like(is_nonfinite, False)
        flags = xp.concat([by_name.get(name, false) for name in names.counts])
        counts = increment_where(xp, flags, state.counts)
        gauges = names.replace_gauge(xp, state, "update_ratio", encode_gauges(ops.arrays, ratio))
        state = state._replace(counts=counts, readings=gauges)
        return UpdateOutcome(state, ratio, bounded, is_nonfinite)
