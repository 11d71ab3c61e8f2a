"""The second half of a step, for rules that bound what the optimizer does to the weights."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from clipcore._engine._metrics import counted, encoded
from clipcore._engine._resolved_rule import Allowance, ResolvedRule
from clipcore._engine._state import State
from clipcore._numerics import shrink_factors
from clipcore._ops import Ops
from clipcore._types import Array, Tensor


class UpdateOutcome(NamedTuple):
    """The arrays have shape (1,)."""

    state: State
    ratio: Array
    """The largest before bounding. It is inf if a tensor's change was not finite."""
    bounded: Array
    bad: Array
    """Whether a change was not finite, although the gradients were."""


class _Allowed(NamedTuple):
    """Each tensor's largest change under a rule, and under each of its parts."""

    ceilings: Array
    own: Allowance | None
    parts: Mapping[str, "_Allowed"]


class Update:
    """Made before the optimizer steps, from the state that `clip_step` returned.

    The adapter then calls `bound` or `scale`, on all tensors or on a few at a time, and keeps the
    state of `finish`.
    """

    def __init__(
        self, ops: Ops, rule: ResolvedRule, state: State, weights: Sequence[Tensor]
    ) -> None:
        self._ops = ops
        self._rule = rule
        self._state = state
        self.weight_norms = self._whole(ops.kernels.rough_norms(self.among(weights)))
        self._allowed = self._allow(rule, state, weights)
        self._changes = ops.xp.zeros_like(self.weight_norms)

    def among(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """`tensors`, with None for those whose changes are not bounded."""
        return [tensor if i in self._rule.bounded else None for i, tensor in enumerate(tensors)]

    def bound(self, new: Sequence[Tensor], old: Sequence[Tensor]) -> list[Tensor]:
        """The weights `new`, moved back toward `old` if need be. `old` has None for any others."""
        kernels = self._ops.kernels
        return kernels.shrink_changes(new, old, self._factors(kernels.change_norms(new, old)))

    def scale(
        self, changes: Sequence[Tensor], measured: Sequence[Tensor] | None, is_skipped: Array | bool
    ) -> list[Tensor]:
        """The same for an optimizer that returns the changes. It gives None for unbounded ones.

        Args:
            measured: The same values, if a compiler can compute them apart from `changes`.
            is_skipped: Whether they are not going to be applied, and so count as none.
        """
        kernels = self._ops.kernels
        xp = self._ops.xp
        if measured is None:
            norms = kernels.rough_norms(self.among(changes))
        else:
            norms = kernels.norms_of_temporaries(self.among(measured))
        factors = self._factors(xp.where(is_skipped, 0.0, norms))
        return kernels.shares_of(self.among(changes), factors)

    def finish(self) -> UpdateOutcome:
        return self._counted(self._rule, self._allowed, self._state, self._changes)

    def uses(self, estimates: Array | None) -> Array:
        """Each change as a share of what was allowed, and at least 1 if the bound is unsettled.

        Args:
            estimates: This rank's norms of the changes that were not bounded, and 0 for the others.
        """
        xp = self._ops.xp
        changes = self._changes if estimates is None else self._changes + self._whole(estimates)
        uses = changes / self._allowed.ceilings
        for flags in self._rule.unsettled(self._ops, self._state):
            uses = xp.where(flags, xp.maximum(uses, 1.0), uses)
        return uses

    def _factors(self, change_norms: Array) -> Array:
        """For each tensor 1, or less if its change is too large, or 0 if that is not finite."""
        xp = self._ops.xp
        ceilings = self._allowed.ceilings
        norms = self._whole(change_norms)
        self._changes = self._changes + norms
        factors = shrink_factors(xp, norms, ceilings, norms > ceilings)
        return xp.where(xp.isfinite(norms), factors, 0.0)

    def _whole(self, norms: Array) -> Array:
        ranks = self._ops.ranks
        return ranks.agree(ranks.join_shards(norms, 2.0))

    def _allow(self, rule: ResolvedRule, state: State, weights: Sequence[Tensor]) -> _Allowed:
        parts = {
            name: self._allow(part, state.parts[name], weights)
            for name, part in rule.parts.items()
            if part.needs.update
        }
        if parts:
            ceilings = [part.ceilings for part in parts.values()]
            return _Allowed(functools.reduce(self._ops.xp.minimum, ceilings), None, parts)
        rule.check_weights(weights)
        own = rule.allow(self._ops, self.weight_norms, state)
        return _Allowed(self._in_reach(rule, own.ceilings, math.inf), own, {})

    def _counted(
        self, rule: ResolvedRule, allowed: _Allowed, state: State, changes: Array
    ) -> UpdateOutcome:
        ops = self._ops
        xp = self._ops.xp
        if allowed.own is not None:
            changes = self._in_reach(rule, changes, 0.0)
            is_finite = xp.isfinite(changes)
            ratios = xp.where(is_finite, changes, 0.0) / allowed.own.sizes
            ratio = ops.total(xp.where(is_finite, ratios, math.inf), math.inf)
            bounded = ops.any(is_finite & (changes > allowed.ceilings))
            state = state._replace(history=allowed.own.learn(ratios))
        else:
            parts = {}
            for name, part in allowed.parts.items():
                parts[name] = self._counted(rule.parts[name], part, state.parts[name], changes)
                changes = xp.where(changes > part.ceilings, part.ceilings, changes)
            ratio = functools.reduce(xp.maximum, [part.ratio for part in parts.values()])
            bounded = functools.reduce(xp.logical_or, [part.bounded for part in parts.values()])
            state = state._replace(parts={**state.parts, **{n: p.state for n, p in parts.items()}})

        # A step whose gradients were bad has been counted as such, and has a negative code.
        names = rule.metric_names
        bad = (ratio == math.inf) & (names.reading_of(state, "norm") >= 0)
        flags = {"nonfinite_steps": bad, "bounded_steps": bounded}
        no = ops.arrays.flags_like(bad, False)
        state = state._replace(
            counts=counted(xp, state.counts, xp.concat([flags.get(n, no) for n in names.counts])),
            readings=names.readings_with(xp, state, "update_ratio", encoded(ops.arrays, ratio)),
        )
        return UpdateOutcome(state, ratio, bounded, bad)

    def _in_reach(self, rule: ResolvedRule, values: Array, others: float) -> Array:
        if rule.chosen is None:
            return values
        arrays = self._ops.arrays
        return arrays.xp.where(arrays.constant(rule.chosen, arrays.xp.bool), values, others)
