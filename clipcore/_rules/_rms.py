"""`clip_rms`: a limit on each tensor's norm that grows with its size."""

import math
from dataclasses import dataclass
from typing import ClassVar

from clipcore import _settings
from clipcore._criteria._criterion import Criterion
from clipcore._engine._layout import Layout
from clipcore._engine._resolved_rule import Applied, Measured, Needs, ResolvedRule
from clipcore._engine._state import State
from clipcore._numerics import filled_like
from clipcore._rules._rule import Patterns, Rule, common_settings, preset
from clipcore._rules._schedules import Schedule, or_schedule
from clipcore._types import Nonfinite


@preset
def clip_rms(
    limit: float | Schedule, *, exclude: Patterns = (), nonfinite: Nonfinite = "auto"
) -> Rule:
    """Scale each tensor down when the root mean square of its elements is over a limit.

    This is optax's `clip_by_block_rms`. The arguments are as in `clip_norm`, but for a criterion:
    that learns each tensor's scale by itself, in `clip_norm(criterion, scope="tensor")`.

    >>> import clipcore
    >>> clipcore.Clipper(clipcore.clip_rms(2.5))({"a": [1.0, 7.0], "b": [2.0, 2.0]})
    {'a': array([0.5, 3.5]), 'b': array([2., 2.])}
    """
    if isinstance(limit, Criterion):
        raise ValueError(
            "clip_rms takes no criterion, whose limit would not depend on a tensor's size: use "
            "clip_norm(criterion, scope='tensor')"
        )
    checked = or_schedule(_settings.limit, "limit", limit)
    return ClipRms(checked, **common_settings(exclude, nonfinite))


@dataclass(frozen=True, repr=False)
class ClipRms(Rule):
    limit: float

    _name: ClassVar[str] = "clip_rms"

    def _resolve(self, layout: Layout) -> ResolvedRule:
        return _ResolvedRms(self, layout)


class _ResolvedRms(ResolvedRule):
    def __init__(self, rule: ClipRms, layout: Layout) -> None:
        needs = Needs(layout=True, elements="clip_rms needs the size of each tensor")
        super().__init__(rule._name, layout, rule.exclude, needs)
        self._limit = rule.limit
        self._root_counts = tuple(math.sqrt(max(count, 1)) for count in layout.counts())

    def apply(self, seen: Measured, state: State) -> Applied:
        ops = seen.ops
        xp = ops.xp
        root_counts = ops.arrays.constant(self._root_counts, ops.arrays.dtype)
        limits = filled_like(xp, seen.norms, self._limit)
        over = seen.norms / root_counts > limits
        # Where nothing is over, the product may be beyond the float range.
        ceilings = xp.where(over, limits, 0.0) * root_counts
        seen.gradients.shrink(self.chosen, seen.norms, ceilings, over)
        return Applied(ops.total(xp.where(over, ceilings, seen.norms), 2.0), over)
