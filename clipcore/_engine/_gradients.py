"""One step's gradients, shared by all the rules that work on them."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from clipcore._numerics import is_same, shrink_factors
from clipcore._ops import Ops
from clipcore._types import Array, Axes, Tensor

Mask: TypeAlias = tuple[bool, ...] | None
"""Which tensors are meant. None means all, and costs nothing."""


class _Reading(NamedTuple):
    """The norms of one order that have been taken so far, of the tensors in `valid`."""

    p: float
    norms: Array
    """Of the tensors as they are stored, without the factors that are still to be applied."""
    valid: Mask


class Gradients:
    """Remembers norms and puts off scaling, so that rules share one read and one write.

    Vectors keep an entry for every tensor, and lists a place, whichever tensors are chosen.
    """

    def __init__(
        self,
        ops: Ops,
        tensors: Sequence[Tensor],
        weights: Sequence[Tensor] | None = None,
        loss: Array | None = None,
        checked: Mask = None,
    ) -> None:
        """`checked` marks the tensors whose updates are measured and bounded in this step."""
        self.are_all_unchecked = checked is not None and not any(checked)
        self._checked = checked
        self.ops = ops
        self.weights = weights
        self.loss = loss
        self._tensors = tensors
        self._readings: list[_Reading] = []
        self._factors: Array | None = None
        self._scaled: Mask = None
        """The tensors that `_factors` are for."""
        self._units: tuple[Sequence[Axes], Array] | None = None

    def norms(self, chosen: Mask, p: float) -> Array:
        """The chosen tensors' p-norms, as all scaling so far leaves them. The others have 0."""
        found = [i for i, reading in enumerate(self._readings) if is_same(reading.p, p)]
        if not found:
            norms = self._measured(chosen, p)
            self._readings.append(_Reading(p, norms, chosen))
            return self._after_scaling(norms)
        _, norms, valid = self._readings[found[0]]
        missing = () if valid is None else self._without(chosen, valid)
        if any(missing):
            norms = self._where(missing, self._measured(missing, p), norms)
            self._readings[found[0]] = _Reading(p, norms, _union(valid, missing))
        return self._where(chosen, self._after_scaling(norms), 0.0)

    def take_norms(self, norms: Array) -> None:
        """Use these 2-norms of all tensors in place of a first read."""
        self._readings = [_Reading(2.0, norms, None)]

    def read_with_units(self, chosen: Mask, reduced: Sequence[Axes]) -> None:
        """Before anything is read, let one read serve both `norms` and `known_units`."""
        if self._readings or self._factors is not None or self.ops.ranks.has_shards:
            return
        both = self.ops.kernels.norms_with_units(_only(chosen, self._tensors), reduced)
        if both is not None:
            self._readings = [_Reading(2.0, both[0], chosen)]
            self._units = (reduced, both[1])

    def known_units(self, reduced: Sequence[Axes]) -> Array | None:
        """For the caller of `read_with_units`, unless a gradient has changed since."""
        return self._units[1] if self._units is not None and self._units[0] is reduced else None

    def total(self, chosen: Mask, p: float) -> Array:
        return self.ops.total(self.norms(chosen, p), p)

    def products_with_weights(self, chosen: Mask, wanted: Array) -> Array:
        """Each gradient's dot product with its weights. Those not `wanted` may be left at 0."""
        assert self.weights is not None
        ranks = self.ops.ranks
        tensors = _only(self._checked, _only(chosen, self._tensors))
        own = self.ops.kernels.dot_products(tensors, self.weights, wanted)
        return self._after_scaling(ranks.agree(ranks.reduce_shards(own, "sum")))

    def scale(self, chosen: Mask, factors: Array) -> None:
        """Multiply the chosen tensors by one factor, or by one each. Nothing is written yet."""
        self._units = None
        if self._factors is None:
            self._factors = factors
            self._scaled = chosen
        elif chosen == self._scaled:
            self._factors = self._factors * factors
        else:
            self._factors = self._all_factors(self._factors) * self._where(chosen, factors, 1.0)
            self._scaled = _union(self._scaled, chosen)

    def shrink(self, chosen: Mask, norms: Array, ceilings: Array, over: Array) -> None:
        """Scale whatever is `over` from `norms` down to `ceilings`."""
        if self.ops.may_be_any(over):
            self.scale(chosen, shrink_factors(self.ops.xp, norms, ceilings, over))

    def elements(self, chosen: Mask) -> list[Tensor]:
        """The chosen tensors, for a rule that needs more than their norms."""
        if self._factors is not None:
            self._tensors = self.written()
            self._readings = [
                _Reading(p, self._after_scaling(norms), valid) for p, norms, valid in self._readings
            ]
            self._factors = None
        return _only(chosen, self._tensors)

    def replace(self, chosen: Mask, tensors: Sequence[Tensor]) -> None:
        """Take back what became of `elements(chosen)`. If one rank calls it, all must."""
        self._tensors = _merged(chosen, tensors, self._tensors)
        self._units = None
        self._readings = [
            _Reading(p, norms, self._without(valid, chosen))
            for p, norms, valid in self._readings
            if chosen is not None
        ]

    def written(self) -> list[Tensor]:
        """All tensors, scaled. Call it once, at the end: some frameworks write in place."""
        if self._factors is None:
            return list(self._tensors)
        scaled = self.ops.kernels.scale(_only(self._scaled, self._tensors), self._factors)
        return _merged(self._scaled, scaled, self._tensors)

    def _measured(self, chosen: Mask, p: float) -> Array:
        kernels = self.ops.kernels
        ranks = self.ops.ranks
        return ranks.agree(ranks.join_shards(kernels.norms(_only(chosen, self._tensors), p), p))

    def _after_scaling(self, norms: Array) -> Array:
        return norms if self._factors is None else norms * self._all_factors(self._factors)

    def _all_factors(self, factors: Array) -> Array:
        return self._where(self._scaled, factors, 1.0)

    def _where(self, chosen: Mask, values: Array, others: Array | float) -> Array:
        if chosen is None:
            return values
        arrays = self.ops.arrays
        return arrays.xp.where(arrays.constant(chosen, arrays.xp.bool), values, others)

    def _without(self, chosen: Mask, removed: tuple[bool, ...]) -> tuple[bool, ...]:
        kept = (True,) * len(self._tensors) if chosen is None else chosen
        return tuple([a and not b for a, b in zip(kept, removed, strict=True)])


def _union(first: Mask, second: Mask) -> Mask:
    if first is None or second is None:
        return None
    return tuple([a or b for a, b in zip(first, second, strict=True)])


def _only(chosen: Mask, tensors: Sequence[Tensor]) -> list[Tensor]:
    if chosen is None:
        return list(tensors)
    return [tensor if is_in else None for is_in, tensor in zip(chosen, tensors, strict=True)]


def _merged(chosen: Mask, new: Sequence[Tensor], old: Sequence[Tensor]) -> list[Tensor]:
    if chosen is None:
        return list(new)
    return [a if is_in else b for is_in, a, b in zip(chosen, new, old, strict=True)]
