"""Stateless rules that treat each tensor on its own."""

import math
from dataclasses import dataclass
from typing import ClassVar

from clipcore._backend import Backend
from clipcore._numerics import filled_like
from clipcore._rule import Applied, Measured, Plan, Rule
from clipcore._types import Array, History

_EPS = 1e-8


@dataclass(frozen=True, repr=False)
class ClipValue(Rule):
    limit: float

    _name: ClassVar[str] = "clip_value"

    def _apply(
        self, ops: Backend, plan: Plan, step: Measured, history: History, last_limit: Array
    ) -> Applied:
        peaks = ops.norms(step.grads, math.inf)
        over = step.active & (peaks > filled_like(ops.xp, peaks, self.limit))
        if not ops.may_be_any(over):
            return Applied(step.grads, step.total, over)
        grads = ops.clamp(step.grads, self.limit, over)
        return Applied(grads, ops.total(ops.norms(grads, 2.0), 2.0), over)


@dataclass(frozen=True, repr=False)
class Normalize(Rule):
    _name: ClassVar[str] = "normalize"

    def _apply(
        self, ops: Backend, plan: Plan, step: Measured, history: History, last_limit: Array
    ) -> Applied:
        moved = step.active & (step.norms > 0)
        factors = ops.xp.where(moved, 1 / (step.norms + _EPS), 1.0)
        total = ops.total(step.norms * factors, 2.0)
        return Applied(ops.scale(step.grads, factors), total, moved)


@dataclass(frozen=True, repr=False)
class Standardize(Rule):
    _name: ClassVar[str] = "standardize"

    def _apply(
        self, ops: Backend, plan: Plan, step: Measured, history: History, last_limit: Array
    ) -> Applied:
        xp = ops.xp
        sparse = [i for i, grad in enumerate(step.grads) if ops.is_sparse(grad)]
        if sparse:
            raise ValueError(
                f"standardize would make the sparse gradient at position {sparse[0]} dense: "
                "name its tensor in exclude, or use a dense gradient"
            )
        means, deviations, sizes = ops.moments(step.grads)
        moved = step.active & (step.norms > 0) & (sizes > 1)
        factors = 1 / (deviations / xp.sqrt(xp.maximum(sizes - 1, 1.0)) + _EPS)
        grads = ops.center_and_scale(step.grads, means, factors, moved)
        total = ops.total(xp.where(moved, deviations * factors, step.norms), 2.0)
        return Applied(grads, total, moved)


@dataclass(frozen=True, repr=False)
class NoOp(Rule):
    _name: ClassVar[str] = "no_op"

    def _apply(
        self, ops: Backend, plan: Plan, step: Measured, history: History, last_limit: Array
    ) -> Applied:
        return Applied(step.grads, step.total, ops.xp.zeros(1, dtype=ops.xp.bool))
