"""Adaptive gradient clipping, which holds each unit's gradient to a share of its weights' norm.

A unit is typically one output channel. The code describes a tensor's units by their `reduced` axes:
those that lie within a unit, and that its norm is taken over.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias, TypeVar

from clipcore import _settings
from clipcore._engine._gradients import Gradients
from clipcore._engine._layout import Layout
from clipcore._engine._resolved_rule import Needs, ResolvedRule, RuleInput, RuleResult, take
from clipcore._engine._state import State
from clipcore._errors import warn
from clipcore._numerics import shrink_factors
from clipcore._ops import Ops
from clipcore._ops._kernels import is_empty, unit_count
from clipcore._ops._ranks import UnitNorms
from clipcore._rules._rule import Patterns, Rule, Schedule, make_rule, or_schedule, preset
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
        exclude: See `clip_norm`.
        nonfinite: See `clip_norm`.

    >>> import clipcore
    >>> clipcore.Clipper(clipcore.agc(0.1))([[[1.0, 1.0], [0.0, 0.0]]], [[[3.0, 30.0], [4.0, 0.0]]])
    [array([[0.5, 1. ],
           [0. , 0. ]])]
    """
    return make_rule(
        "agc",
        AGC,
        clipping=or_schedule(_settings.positive, "clipping", clipping),
        eps=_settings.non_negative("eps", eps),
        unit_axis=_check_unit_axis(unit_axis),
        exclude=exclude,
        nonfinite=nonfinite,
    )


def _check_unit_axis(value: UnitAxis | Mapping[str, UnitAxis]) -> UnitAxis | dict[str, UnitAxis]:
    if not isinstance(value, Mapping):
        return _check_axes(value)
    patterns = _settings.patterns("each key of unit_axis", list(value))
    return {pattern: _check_axes(value[pattern]) for pattern in patterns}


def _check_axes(value: object) -> UnitAxis:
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
    ndim = len(shape)
    if unit_axis is None or sum(length > 1 for length in shape) <= 1:
        return tuple(range(ndim))
    if unit_axis == "auto":
        unit_axis = _output_axis(layout, position)
    named = (unit_axis,) if isinstance(unit_axis, int) else unit_axis
    unit_axes = {axis % ndim for axis in named if -ndim <= axis < ndim}
    if len(unit_axes) != len(named):
        raise ValueError(
            f"unit_axis={unit_axis!r} must name distinct axes of {layout.describe(position)}, "
            f"whose shape is {shape}; a dict sets it by name"
        )
    return tuple(axis for axis in range(ndim) if axis not in unit_axes)


class AGC(ResolvedRule):
    """Finds the units of each tensor once, and clips every unit on its own."""

    def __init__(
        self,
        layout: Layout,
        clipping: float,
        eps: float,
        unit_axis: UnitAxis | dict[str, UnitAxis],
        exclude: tuple[str, ...],
    ) -> None:
        reason = "agc needs the gradient and weight norms of each unit"
        needs = Needs(layout=True, weights="agc", elements=reason)
        super().__init__("agc", layout, exclude, needs, saved_format=1)
        self._clipping = clipping
        self._eps = eps

        by_position: dict[int, UnitAxis] = {}
        if isinstance(unit_axis, dict):
            for pattern, axes in unit_axis.items():
                for position in layout.select("unit_axis", pattern):
                    by_position.setdefault(position, axes)  # The first match counts.
            unit_axis = "auto"
        reduced = {
            i: _reduced_axes(layout, i, by_position.get(i, unit_axis)) for i in self.positions
        }
        self._reduced = tuple(reduced.get(i, ()) for i in range(len(layout.shapes)))
        for i in layout.opaque_shards:
            if i in reduced and len(reduced[i]) < len(layout.shapes[i] or ()):
                raise ValueError(
                    f"agc cannot find the units of {layout.describe(i)} {layout.opaque_reason}"
                )

    def measure(
        self, gradients: Gradients, active: Array | None = None, verdict: RuleResult | None = None
    ) -> RuleInput:
        gradients.cache_unit_norms(self.mask, self._reduced)
        return super().measure(gradients, active, verdict)

    def apply(self, inputs: RuleInput, state: State) -> RuleResult:
        ops, xp, ranks, gradients = inputs.ops, inputs.ops.xp, inputs.ops.ranks, inputs.gradients
        grads, weights = gradients.elements(self.mask), gradients.weights
        assert weights is not None
        # The units of a batch of tensors share one vector, which saves small operations.
        present = [i for i in self.positions if not is_empty(grads[i])]
        batches = [present]
        if not (ranks.can_join_units and present):
            batches = ops.kernels.batches(grads, {i: self._reduced[i] for i in present})

        # `norms` holds a vector for each batch: first of the gradients, then of the weights.
        axes: Sequence[Axes] = self._reduced
        if ranks.has_shards:
            axes = [_local_axes(*pair) for pair in zip(weights, self._reduced, strict=True)]
            whole = self._whole_unit_norms(ops, grads, weights, axes)
            norms = [[xp.concat([whole[i][side] for i in b]) for b in batches] for side in (0, 1)]
        else:

            def measure(tensors: Sequence[Tensor]) -> list[Array]:
                return [ops.kernels.unit_norms(_at(b, tensors), _at(b, axes)) for b in batches]

            cached = gradients.cached_unit_norms(self._reduced)
            norms = [measure(grads) if cached is None else [cached], measure(weights)]

        totals = []
        changed = [inputs.total < 0]  # This is False, and makes the list non-empty.
        merged = map(ranks.merge_collectives, norms)
        for batch, grad_norms, weight_norms in zip(batches, *merged, strict=True):
            active = inputs.active
            if active.shape[0] > 1:
                counts = {i: unit_count(grads[i].shape, axes[i]) for i in batch}
                active = _repeat_for_units(ops, active, counts)
            ceilings = self._clipping * xp.maximum(weight_norms, self._eps)
            over = active & (grad_norms > ceilings)
            if ops.arrays.may_be_any(over):
                factors = shrink_factors(xp, grad_norms, ceilings, over)
                scaled = ops.kernels.scale_units(_at(batch, grads), _at(batch, axes), factors)
                for i, grad in zip(batch, scaled, strict=True):
                    grads[i] = grad
            if not ranks.has_shards:
                totals.append(ops.arrays.total(xp.where(over, ceilings, grad_norms), 2.0))
            changed.append(ops.arrays.any(over))
        gradients.replace(self.mask, grads)

        any_changed = ranks.any_shard(ops.arrays.any(xp.concat(changed)))
        if ranks.has_shards:
            # Some units are on one rank and some on several, so measuring again is the simple way.
            return RuleResult(gradients.total(self.mask, 2.0), any_changed)
        if len(totals) != 1:
            totals = [ops.total(xp.concat([xp.zeros_like(inputs.total), *totals]), 2.0)]
        return RuleResult(totals[0], any_changed)

    def _whole_unit_norms(
        self, ops: Ops, grads: Sequence[Tensor], weights: Sequence[Tensor], axes: Sequence[Axes]
    ) -> UnitNorms:
        """Return the norms of whole units, although other ranks may hold parts of them."""
        # A rank without a gradient or a shard still joins in the sums of the others.
        counts = {
            i: unit_count(weights[i].shape, axes[i])
            for i in self.positions
            if not is_empty(grads[i])
            or (weights[i] is not None and ops.ranks.cuts_units(i, self._reduced[i]))
        }
        grad_norms = _local_unit_norms(ops, grads, axes, counts)
        weight_norms = _local_unit_norms(ops, weights, axes, counts)
        local = {i: (grad_norms[i], weight_norms[i]) for i in counts}
        return ops.ranks.join_units(local, self._reduced)


def _repeat_for_units(ops: Ops, flags: Array, counts: dict[int, int]) -> Array:
    """Repeat each tensor's flag for its units. `counts` maps positions to numbers of units."""
    xp = ops.xp
    count, *other_counts = set(counts.values())
    if other_counts or len(counts) == 1:
        return xp.concat([xp.broadcast_to(flags[i], (n,)) for i, n in counts.items()])
    # The slices of a stack have equal counts, and take a few operations however many they are.
    column = take(ops, flags, tuple(counts))[:, None]
    return xp.reshape(xp.broadcast_to(column, (len(counts), count)), (-1,))


def _local_unit_norms(
    ops: Ops, tensors: Sequence[Tensor], axes: Sequence[Axes], counts: dict[int, int]
) -> dict[int, Array]:
    """Return the norms of this rank's parts of the units, for each position in `counts`."""
    dtype = ops.arrays.dtype
    norms = {i: ops.xp.zeros(n, dtype=dtype) for i, n in counts.items() if is_empty(tensors[i])}
    if present := [i for i in counts if i not in norms]:
        joined = ops.kernels.unit_norms(_at(present, tensors), _at(present, axes))
        start = 0
        for i in present:
            norms[i] = joined[start : start + counts[i]]
            start += counts[i]
    return norms


def _local_axes(weight: Tensor, reduced: Axes) -> Axes:
    """Return a shard's reduced axes. A tensor that is one unit may have been flattened."""
    ndim = 0 if weight is None else len(weight.shape)
    return tuple(range(ndim)) if len(reduced) >= ndim else reduced


def _at(positions: Sequence[int], items: Sequence[T]) -> list[T]:
    return [items[i] for i in positions]
