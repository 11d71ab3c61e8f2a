"""The rule behind `clip_norm` and its presets: from norms to scale factors."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from clipcore._backend import Backend
from clipcore._criterion import Criterion
from clipcore._layout import Layout
from clipcore._numerics import filled_like, shrink_factors
from clipcore._rule import Applied, Measured, Plan, Rule, restored, without
from clipcore._types import Array, History, Scope


def observe(
    ops: Backend, criterion: Criterion, history: History, x: Array, last_limit: Array
) -> tuple[Array, Array, History]:
    """Run the criterion on the groups that have a norm. The others keep their state."""
    xp, idle = ops.xp, x == 0
    if not ops.may_be_any(idle):
        return ops.step(criterion, history, x)
    boundary, target, learned = ops.step(criterion, history, xp.where(idle, 1.0, x))
    masked = {
        key: xp.where(xp.reshape(idle, (-1,) + (1,) * (len(old.shape) - 1)), old, learned[key])
        for key, old in history.items()
    }
    return xp.where(idle, last_limit, boundary), target, masked


@dataclass(frozen=True, repr=False)
class NormRule(Rule):
    limit: float | Criterion
    _: KW_ONLY
    scope: Scope = "global"
    norm_type: float = 2.0
    max_norm: float | None = None
    warmup_clip: float | Rule | None = None

    _name: ClassVar[str] = "clip_norm"

    @property
    def _criterion(self) -> Criterion | None:
        return self.limit if isinstance(self.limit, Criterion) else None

    @property
    def _scope(self) -> Scope:
        return self.scope

    @property
    def _norm_type(self) -> Any:
        return self.norm_type

    @property
    def _needs_layout(self) -> bool:
        by_warmup = isinstance(self.warmup_clip, Rule) and self.warmup_clip._needs_layout
        return by_warmup or bool(self.exclude) or self._per_tensor

    def _plan(self, layout: Layout) -> Plan:
        plan = super()._plan(layout)
        if isinstance(self.warmup_clip, Rule):
            return plan._replace(warmup=self.warmup_clip._plan(layout))
        return plan

    def _apply(
        self, ops: Backend, plan: Plan, step: Measured, history: History, last_limit: Array
    ) -> Applied:
        xp = ops.xp
        x = step.norms if self.scope == "tensor" else step.total
        if isinstance(self.limit, Criterion):
            boundary, target, history = observe(ops, self.limit, history, x, last_limit)
        else:
            boundary = target = filled_like(xp, x, self.limit)
        ceiling, limit = self._capped(ops, x, boundary, target)

        warmed = None
        if isinstance(self.warmup_clip, Rule) and plan.warmup is not None:
            warming = step.active & (boundary == math.inf)
            if ops.may_be_any(warming):
                step, warmed = self._warm_up(ops, self.warmup_clip, plan.warmup, step, warming)

        norms = step.total if self.scope == "global" else step.norms
        over = step.active & (norms > ceiling)
        grads, total = step.grads, step.total
        if ops.may_be_any(over):
            grads = ops.scale(grads, shrink_factors(xp, norms, ceiling, over))
            after = xp.where(over, ceiling, norms)
            total = after if self.scope == "global" else ops.total(after, self.norm_type)
        changed = over if warmed is None else xp.concat([over, warmed])
        return Applied(grads, total, changed, history, limit)

    def _capped(
        self, ops: Backend, x: Array, boundary: Array, target: Array
    ) -> tuple[Array, Array]:
        """The most that a norm may be after this step, and the boundary under the caps."""
        xp = ops.xp
        ceiling, limit = xp.where(x > boundary, target, math.inf), boundary
        if self.warmup_clip is not None and not isinstance(self.warmup_clip, Rule):
            cap = xp.where(boundary == math.inf, filled_like(xp, x, self.warmup_clip), math.inf)
            ceiling, limit = xp.minimum(ceiling, cap), xp.minimum(limit, cap)
        if self.max_norm is not None:
            cap = filled_like(xp, x, self.max_norm)
            ceiling, limit = xp.minimum(ceiling, cap), xp.minimum(limit, cap)
        return ceiling, limit

    def _warm_up(
        self, ops: Backend, rule: Rule, plan: Plan, step: Measured, warming: Array
    ) -> tuple[Measured, Array]:
        """Apply a stateless rule to the groups without a limit, and measure what it leaves."""
        included = without(step.grads, plan.excluded)
        own = _measured(ops, included, step.params, warming, rule._norm_type)
        applied = rule._apply(ops, plan, own, {}, None)
        grads = restored(applied.grads, step.grads, plan.excluded)
        return _measured(ops, grads, step.params, step.active, self.norm_type), applied.changed


def _measured(ops: Backend, grads: list[Any], params: Any, active: Array, p: Any) -> Measured:
    norms = ops.xp.where(active, ops.norms(grads, p), 0.0)
    return Measured(grads, params, norms, ops.total(norms, p), active)
