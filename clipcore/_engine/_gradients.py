"""One step's gradients, which all the rules of the step share."""

from collections.abc import Sequence
from typing import TypeAlias

from clipcore._numerics import is_known_equal, shrink_factors
from clipcore._ops import Ops
from clipcore._types import Array, Axes, Tensor

Mask: TypeAlias = tuple[bool, ...] | None
"""A mask selects tensors, with a flag for each. None selects all of them, and costs nothing."""


def where_masked(ops: Ops, mask: Mask, values: Array, others: Array | float) -> Array:
    """Return `values` for the tensors that `mask` selects, and `others` for the rest."""
    if mask is None:
        return values
    return ops.xp.where(ops.arrays.constant(mask, ops.xp.bool), values, others)


class Gradients:
    """Caches norms and defers scaling, so that several rules share one read and one write.

    Vectors have an entry for every tensor, and lists a place, whichever tensors a mask selects.

    Args:
        checked: The tensors whose updates are measured and bounded in this step.
    """

    def __init__(
        self,
        ops: Ops,
        tensors: Sequence[Tensor],
        weights: Sequence[Tensor] | None = None,
        loss: Array | None = None,
        checked: Mask = None,
    ) -> None:
        self.ops = ops
        self.weights = weights
        self.loss = loss
        self.are_all_unchecked = checked is not None and not any(checked)
        self._checked = checked
        self._tensors = tensors
        self._cache: list[tuple[float, Array, Mask]] = []
        """Each entry has a p, the p-norms before pending factors, and which were measured."""
        self._factors: Array | None = None
        """The factors that are pending for the tensors in `_scaled`."""
        self._scaled: Mask = None
        self._unit_cache: tuple[Sequence[Axes], Array] | None = None

    def norms(self, mask: Mask, p: float) -> Array:
        """Return the selected tensors' p-norms after all scaling so far, and 0 for the others."""
        hits = [i for i, cached in enumerate(self._cache) if is_known_equal(cached[0], p)]
        if not hits:
            norms = self._measure(mask, p)
            self._cache.append((p, norms, mask))
            return self._after_scaling(norms)
        _, norms, measured = self._cache[hits[0]]
        missing = () if measured is None else self._difference(mask, measured)
        if any(missing):
            norms = where_masked(self.ops, missing, self._measure(missing, p), norms)
            self._cache[hits[0]] = (p, norms, _union(measured, missing))
        return where_masked(self.ops, mask, self._after_scaling(norms), 0.0)

    def total(self, mask: Mask, p: float) -> Array:
        """Return the p-norm of all selected tensors together."""
        return self.ops.total(self.norms(mask, p), p)

    def cache_norms(self, norms: Array) -> None:
        """Use these 2-norms of all tensors in place of a first read."""
        self._cache = [(2.0, norms, None)]

    def cache_unit_norms(self, mask: Mask, reduced: Sequence[Axes]) -> None:
        """Take the tensors' and the units' norms in one read, if nothing has been read yet."""
        if self._cache or self._factors is not None or self.ops.ranks.has_shards:
            return
        both = self.ops.kernels.norms_with_units(_select(mask, self._tensors), reduced)
        if both is not None:
            self._cache = [(2.0, both[0], mask)]
            self._unit_cache = (reduced, both[1])

    def cached_unit_norms(self, reduced: Sequence[Axes]) -> Array | None:
        """Return what `cache_unit_norms` took for `reduced`, unless a gradient has changed."""
        cached = self._unit_cache
        return cached[1] if cached is not None and cached[0] is reduced else None

    def products_with_weights(self, mask: Mask, wanted: Array) -> Array:
        """Return each gradient's dot product with its weights, or maybe 0 if it is not `wanted`."""
        assert self.weights is not None
        ranks = self.ops.ranks
        tensors = _select(self._checked, _select(mask, self._tensors))
        local = self.ops.kernels.dot_products(tensors, self.weights, wanted)
        return self._after_scaling(ranks.agree(ranks.reduce_shards(local, "sum")))

    def scale(self, mask: Mask, factors: Array) -> None:
        """Multiply the selected tensors by one factor, or by one each. Nothing is written yet."""
        self._unit_cache = None
        if self._factors is None:
            self._factors, self._scaled = factors, mask
        elif mask == self._scaled:
            self._factors = self._factors * factors
        else:
            self._factors = self._after_scaling(where_masked(self.ops, mask, factors, 1.0))
            self._scaled = _union(self._scaled, mask)

    def shrink(self, mask: Mask, norms: Array, ceilings: Array, over: Array) -> None:
        """Scale whatever is `over` from `norms` down to `ceilings`."""
        if self.ops.may_be_any(over):
            self.scale(mask, shrink_factors(self.ops.xp, norms, ceilings, over))

    def elements(self, mask: Mask) -> list[Tensor]:
        """Apply any pending factors and return the selected tensors, with None for the others."""
        if self._factors is not None:
            self._tensors = self.written()
            self._cache = [(p, self._after_scaling(norms), at) for p, norms, at in self._cache]
            self._factors = None
        return _select(mask, self._tensors)

    def replace(self, mask: Mask, tensors: Sequence[Tensor]) -> None:
        """Take back the changed result of `elements(mask)`. If one rank calls this, all must."""
        self._tensors = _merge(mask, tensors, self._tensors)
        self._unit_cache = None
        if mask is None:
            self._cache = []
        else:
            self._cache = [(p, norms, self._difference(at, mask)) for p, norms, at in self._cache]

    def written(self) -> list[Tensor]:
        """Return all tensors, scaled. Call this once, at the end, since it may write in place."""
        if self._factors is None:
            return list(self._tensors)
        scaled = self.ops.kernels.scale(_select(self._scaled, self._tensors), self._factors)
        return _merge(self._scaled, scaled, self._tensors)

    def _measure(self, mask: Mask, p: float) -> Array:
        local = self.ops.kernels.norms(_select(mask, self._tensors), p)
        return self.ops.ranks.agree(self.ops.ranks.join_shards(local, p))

    def _after_scaling(self, values: Array) -> Array:
        if self._factors is None:
            return values
        return values * where_masked(self.ops, self._scaled, self._factors, 1.0)

    def _difference(self, mask: Mask, removed: tuple[bool, ...]) -> tuple[bool, ...]:
        flags = (True,) * len(self._tensors) if mask is None else mask
        return tuple([a and not b for a, b in zip(flags, removed, strict=True)])


def _union(first: Mask, second: Mask) -> Mask:
    if first is None or second is None:
        return None
    return tuple([a or b for a, b in zip(first, second, strict=True)])


def _select(mask: Mask, tensors: Sequence[Tensor]) -> list[Tensor]:
    if mask is None:
        return list(tensors)
    return [tensor if selected else None for selected, tensor in zip(mask, tensors, strict=True)]


def _merge(mask: Mask, new: Sequence[Tensor], old: Sequence[Tensor]) -> list[Tensor]:
    if mask is None:
        return list(new)
    return [a if selected else b for selected, a, b in zip(mask, new, old, strict=True)]
