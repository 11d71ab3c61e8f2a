"""Adaptive gradient clipping: each unit is held to a share of its weights' norm."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, TypeAlias

from clipcore import _settings
from clipcore._backend import Backend
from clipcore._layout import Layout
from clipcore._numerics import shrink_factors
from clipcore._rule import Applied, Measured, Plan, Rule
from clipcore._types import Array, Axes, History

UnitAxis: TypeAlias = Literal["auto"] | int | tuple[int, ...] | None


@dataclass(frozen=True, repr=False)
class AxesByName:
    """An immutable form of `unit_axis`'s mapping. The first pattern that matches counts."""

    entries: tuple[tuple[str, UnitAxis], ...]

    def __repr__(self) -> str:
        return repr(dict(self.entries))


def checked_unit_axis(value: UnitAxis | Mapping[str, UnitAxis]) -> UnitAxis | AxesByName:
    if not isinstance(value, Mapping):
        return _checked_axes(value)
    patterns = _settings.patterns("each key of unit_axis", list(value))
    return AxesByName(tuple((pattern, _checked_axes(value[pattern])) for pattern in patterns))


def _checked_axes(value: Any) -> UnitAxis:
    if value is None:
        return None
    if isinstance(value, str):
        if value == "auto":
            return "auto"
        expected = "'auto', an axis, a tuple of axes, None, or a dict from name patterns to those"
        raise _settings.invalid("unit_axis", value, expected)
    if isinstance(value, (tuple, list)):
        return tuple(_settings.size("unit_axis", axis, -64, 63) for axis in value)
    return _settings.size("unit_axis", value, -64, 63)


def _reduced_axes(layout: Layout, position: int, unit_axis: UnitAxis) -> Axes:
    shape = layout.shapes[position] or ()
    rank = len(shape)
    if unit_axis is None or sum(length > 1 for length in shape) <= 1:
        return tuple(range(rank))
    if unit_axis == "auto":
        unit_axis = 0 if layout.outputs_first else -1
    named = (unit_axis,) if isinstance(unit_axis, int) else unit_axis
    kept = {axis % rank for axis in named if -rank <= axis < rank}
    if len(kept) != len(named):
        raise ValueError(
            f"unit_axis={unit_axis!r} must name distinct axes of {layout.describe(position)}, "
            f"whose shape is {shape}; a dict sets it by name"
        )
    return tuple(axis for axis in range(rank) if axis not in kept)


@dataclass(frozen=True, repr=False)
class AGC(Rule):
    clipping: float
    eps: float
    _: KW_ONLY
    unit_axis: UnitAxis | AxesByName = "auto"

    _name: ClassVar[str] = "agc"

    @property
    def _needs_layout(self) -> bool:
        return True

    def _plan(self, layout: Layout) -> Plan:
        plan = super()._plan(layout)
        chosen: dict[int, UnitAxis] = dict.fromkeys(plan.excluded)
        default: UnitAxis = "auto"
        if isinstance(self.unit_axis, AxesByName):
            for pattern, axes in self.unit_axis.entries:
                for position in layout.select("unit_axis", pattern):
                    chosen.setdefault(position, axes)
        else:
            default = self.unit_axis
        positions = range(len(layout.shapes))
        reduced = tuple(_reduced_axes(layout, i, chosen.get(i, default)) for i in positions)
        return plan._replace(reduced_axes=reduced)

    def _apply(
        self, ops: Backend, plan: Plan, step: Measured, history: History, last_limit: Array
    ) -> Applied:
        if step.params is None:
            raise ValueError("agc compares gradients with their weights: pass params as well")
        xp, count = ops.xp, len(step.grads)
        grads, params, reduced = list(step.grads), step.params, plan.reduced_axes
        batches = [slice(None)] if ops.joins_units else [slice(i, i + 1) for i in range(count)]
        is_shared = step.active.shape[0] == 1
        found = [
            ops.units(grads[b], params[b], reduced[b], step.active if is_shared else step.active[b])
            for b in batches
        ]
        weights = ops.together([units.weight_norms for units in found])
        norms = ops.together([units.grad_norms for units in found])
        totals, changed = [], []
        for batch, units, weight_norms, grad_norms in zip(
            batches, found, weights, norms, strict=True
        ):
            ceilings = self.clipping * xp.maximum(weight_norms, self.eps)
            over = units.active & (grad_norms > ceilings)
            if ops.may_be_any(over):
                factors = shrink_factors(xp, grad_norms, ceilings, over)
                grads[batch] = ops.scale_units(grads[batch], reduced[batch], factors)
            total, flag = ops.after_units(grads[batch], xp.where(over, ceilings, grad_norms), over)
            totals.append(total)
            changed.append(flag)
        total = totals[0] if len(totals) == 1 else ops.total(xp.concat(totals), 2.0)
        return Applied(grads, total, xp.concat(changed))
