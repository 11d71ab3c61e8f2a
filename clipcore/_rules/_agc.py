"""Adaptive gradient clipping: each unit is held to a share of its weights' norm."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

from clipcore import _settings
from clipcore._engine._gradients import Gradients
from clipcore._engine._layout import Layout
from clipcore._engine._resolved_rule import Applied, Measured, Needs, ResolvedRule
from clipcore._engine._state import State
from clipcore._errors import warn
from clipcore._numerics import shrink_factors
from clipcore._ops import Ops
from clipcore._ops._ranks import UnitNorms
from clipcore._ops._storage import is_empty, unit_count
from clipcore._rules._rule import Patterns, Rule, common_settings, preset
from clipcore._rules._schedules import Schedule, or_schedule
from clipcore._types import Array, Axes, Nonfinite, Tensor

T = TypeVar("T")
UnitAxis: TypeAlias = Literal["auto"] | int | tuple[int, ...] | None


@preset
def agc(
    clipping: float | Schedule = 0.01,
    eps: float = 1e-3,
    *,
    unit_axis: UnitAxis | Mapping[str, UnitAxis] = "auto",
    exclude: Patterns = (),
    nonfinite: Nonfinite = "auto",
) -> Rule:
    """Hold each unit's gradient to `clipping * max(norm of its weights, eps)`.

    From Brock et al. 2021, "High-Performance Large-Scale Image Recognition Without
    Normalization", https://arxiv.org/abs/2102.06171.

    Args:
        clipping: The largest ratio of a unit's gradient norm to its weight norm.
        eps: The floor on a weight norm, which lets weights that start at 0 move.
        unit_axis: The axes along which units lie. `"auto"` is the first in PyTorch, the
            output axis in Equinox's layers, and the last elsewhere; `None` makes whole tensors
            the units; a dict sets it by name pattern. A tensor with at most one axis longer than
            1 is always one unit. These axes are kept, where optax's `axis` names those reduced.
            Embeddings, transposed convolutions and attention kernels need a dict to agree across
            frameworks, as in `{"embedding": 0, "*.query.kernel": (1, 2)}`.
        exclude: As in `clip_norm`.
        nonfinite: As in `clip_norm`.

    >>> import clipcore
    >>> clipcore.Clipper(clipcore.agc(0.1))([[[1.0, 1.0], [0.0, 0.0]]], [[[3.0, 30.0], [4.0, 0.0]]])
    [array([[0.5, 1. ],
           [0. , 0. ]])]
    """
    return AGC(
        or_schedule(_settings.positive, "clipping", clipping),
        _settings.non_negative("eps", eps),
        unit_axis=_checked_unit_axis(unit_axis),
        **common_settings(exclude, nonfinite),
    )


@dataclass(frozen=True)
class AxesByName:
    """An immutable form of `unit_axis`'s mapping. The first pattern that matches counts."""

    entries: tuple[tuple[str, UnitAxis], ...]


def _checked_unit_axis(value: UnitAxis | Mapping[str, UnitAxis]) -> UnitAxis | AxesByName:
    if not isinstance(value, Mapping):
        return _checked_axes(value)
    patterns = _settings.patterns("each key of unit_axis", list(value))
    return AxesByName(tuple((pattern, _checked_axes(value[pattern])) for pattern in patterns))


def _checked_axes(value: object) -> UnitAxis:
    if value is None:
        return None
    if isinstance(value, str):
        if value == "auto":
            return "auto"
        expected = "'auto', an axis, a tuple of axes, None, or a dict from name patterns to those"
        raise _settings.invalid("unit_axis", value, expected)
    if isinstance(value, Sequence):
        return tuple(_settings.size("unit_axis", axis, -64, 63) for axis in value)
    return _settings.size("unit_axis", value, -64, 63)


def _output_axis(layout: Layout, position: int) -> int:
    if layout.output_axes is None:
        return 0 if layout.outputs_first else -1
    if (axis := layout.output_axes[position]) is not None:
        return axis
    name = layout.names[position] if layout.names else "*"
    warn(
        f"agc does not know the output axis of {layout.describe(position)}, which is no weight of "
        f"a known layer, and takes the last. Pass unit_axis={{{name!r}: -1}} to confirm that, or "
        "-2 if it is stored as (out, in)"
    )
    return -1


def _reduced_axes(layout: Layout, position: int, unit_axis: UnitAxis) -> Axes:
    shape = layout.shapes[position] or ()
    rank = len(shape)
    if unit_axis is None or sum(length > 1 for length in shape) <= 1:
        return tuple(range(rank))
    if unit_axis == "auto":
        unit_axis = _output_axis(layout, position)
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

    def _resolve(self, layout: Layout) -> ResolvedRule:
        return _ResolvedAGC(self, layout)

    def _call(self) -> tuple[str, dict[str, Any]]:
        name, settings = super()._call()
        if isinstance(self.unit_axis, AxesByName):
            settings["unit_axis"] = dict(self.unit_axis.entries)
        return name, settings


class _ResolvedAGC(ResolvedRule):
    saved_format = 1

    def __init__(self, rule: AGC, layout: Layout) -> None:
        elements = "agc needs the gradient and weight norms of each unit"
        needs = Needs(layout=True, weights=rule._name, elements=elements)
        super().__init__(rule._name, layout, rule.exclude, needs)
        self.rule = rule

        unit_axes: dict[int, UnitAxis] = {}
        default: UnitAxis = "auto"
        if isinstance(rule.unit_axis, AxesByName):
            for pattern, axes in rule.unit_axis.entries:
                for position in layout.select("unit_axis", pattern):
                    unit_axes.setdefault(position, axes)
        else:
            default = rule.unit_axis
        own = {i: _reduced_axes(layout, i, unit_axes.get(i, default)) for i in self.positions}
        self.reduced = tuple(own.get(i, ()) for i in range(len(layout.shapes)))
        """For each tensor, the axes that lie within a unit."""
        for i in layout.opaque_shards:
            if i in own and len(own[i]) < len(layout.shapes[i] or ()):
                raise ValueError(
                    f"agc cannot find the units of {layout.describe(i)} {layout.opaque_reason}"
                )

    def measure(
        self, gradients: Gradients, active: Array | None = None, verdict: Applied | None = None
    ) -> Measured:
        gradients.read_with_units(self.chosen, self.reduced)
        return super().measure(gradients, active, verdict)

    def apply(self, seen: Measured, state: State) -> Applied:
        ops = seen.ops
        gradients = seen.gradients
        weights = seen.gradients.weights
        xp = ops.xp
        ranks = ops.ranks
        grads = gradients.elements(self.chosen)
        assert weights is not None
        present = [i for i in self.positions if not is_empty(grads[i])]
        batches = [present]
        if not (ranks.can_join_units and present):
            batches = ops.kernels.batches(grads, {i: self.reduced[i] for i in present})
        axes: Sequence[Axes] = self.reduced
        if ranks.has_shards:
            axes = [_local_axes(*pair) for pair in zip(weights, self.reduced, strict=True)]
            whole = self._whole_unit_norms(ops, grads, weights, axes)
            norms = [[xp.concat([whole[i][side] for i in b]) for b in batches] for side in (0, 1)]
        else:

            def measured(tensors: Sequence[Tensor]) -> list[Array]:
                return [ops.kernels.unit_norms(_at(b, tensors), _at(b, axes)) for b in batches]

            known = gradients.known_units(self.reduced)
            norms = [measured(grads) if known is None else [known], measured(weights)]

        totals = []
        changed = [seen.total < 0]
        for batch, sizes, bases in zip(batches, *map(ranks.merge_collectives, norms), strict=True):
            active = seen.active
            if active.shape[0] > 1:
                counts = {i: unit_count(grads[i].shape, axes[i]) for i in batch}
                active = _for_each_unit(ops, active, counts)
            ceilings = self.rule.clipping * xp.maximum(bases, self.rule.eps)
            over = active & (sizes > ceilings)
            if ops.arrays.may_be_any(over):
                factors = shrink_factors(xp, sizes, ceilings, over)
                scaled = ops.kernels.scale_units(_at(batch, grads), _at(batch, axes), factors)
                for i, grad in zip(batch, scaled, strict=True):
                    grads[i] = grad
            if not ranks.has_shards:
                totals.append(ops.arrays.total(xp.where(over, ceilings, sizes), 2.0))
            changed.append(ops.arrays.any(over))
        gradients.replace(self.chosen, grads)

        any_changed = ranks.any_shard(ops.arrays.any(xp.concat(changed)))
        if ranks.has_shards:
            # Some units are on one rank and some on several, so measuring again is the simple way.
            return Applied(gradients.total(self.chosen, 2.0), any_changed)
        if len(totals) == 1:
            return Applied(totals[0], any_changed)
        return Applied(ops.total(xp.concat([xp.zeros_like(seen.total), *totals]), 2.0), any_changed)

    def _whole_unit_norms(
        self, ops: Ops, grads: Sequence[Tensor], weights: Sequence[Tensor], axes: Sequence[Axes]
    ) -> UnitNorms:
        # A rank without a gradient or a shard still joins in the sums of the others.
        counts = {
            i: unit_count(weights[i].shape, axes[i])
            for i in self.positions
            if not is_empty(grads[i])
            or (weights[i] is not None and ops.ranks.cuts_units(i, self.reduced[i]))
        }
        of_grads, of_weights = (_local_norms(ops, each, axes, counts) for each in (grads, weights))
        return ops.ranks.join_units({i: (of_grads[i], of_weights[i]) for i in counts}, self.reduced)


def _for_each_unit(ops: Ops, flags: Array, counts: dict[int, int]) -> Array:
    """From a flag for each tensor. `counts` says how many units those at its positions have."""
    xp = ops.xp
    count, *others = set(counts.values())
    if others or len(counts) == 1:
        return xp.concat([xp.broadcast_to(flags[i], (n,)) for i, n in counts.items()])
    own = xp.take_along_axis(flags, ops.arrays.constant(tuple(counts), xp.int32), axis=0)
    return xp.reshape(xp.broadcast_to(own[:, None], (len(counts), count)), (-1,))


def _local_norms(
    ops: Ops, tensors: Sequence[Tensor], axes: Sequence[Axes], counts: dict[int, int]
) -> dict[int, Array]:
    """By position, the norms of this rank's parts of the units, of which there are `counts`."""
    dtype = ops.arrays.dtype
    start = 0
    norms = {i: ops.xp.zeros(n, dtype=dtype) for i, n in counts.items() if is_empty(tensors[i])}
    if held := [i for i in counts if i not in norms]:
        joined = ops.kernels.unit_norms(_at(held, tensors), _at(held, axes))
        for i in held:
            norms[i] = joined[start : start + counts[i]]
            start = start + counts[i]
    return norms


def _local_axes(weight: Tensor, reduced: Axes) -> Axes:
    """A tensor that is one unit may have been flattened for sharding, and have fewer axes."""
    rank = 0 if weight is None else len(weight.shape)
    return tuple(range(rank)) if len(reduced) >= rank else reduced


def _at(positions: Sequence[int], items: Sequence[T]) -> list[T]:
    return [items[i] for i in positions]
