"""Giving the single-process answer when each rank holds only a part of the gradients."""

import abc
import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

from clipcore._backend import Backend, Units, entry, is_void, unit_shape
from clipcore._layout import Layout
from clipcore._numerics import norm_from_peak, root
from clipcore._rule import Plan
from clipcore._types import Array, Axes, Tensor

Group = Hashable
"""Ranks that can reduce together: a process group, or the name of a mesh axis."""

Split = dict[Group, int | None]
"""The groups that share a tensor, each with the axis that it cuts: None if there is no such."""


class Sharding(NamedTuple):
    """Equal on all ranks that reduce together, so that they issue the same collectives."""

    splits: Sequence[Split]
    groups: Sequence[Group]
    """Every group in use, also those whose ranks hold copies."""
    stages: Group | None = None
    """A group whose ranks hold different tensors."""


def refuse_unknown_units(plan: Plan | None, layout: Layout, sharding: Sharding, why: str) -> None:
    """Unit-wise AGC needs to know along which axis a tensor is cut."""
    if plan is None:
        return
    for position, reduced in enumerate(plan.reduced_axes):
        is_unknown = None in sharding.splits[position].values()
        if is_unknown and len(reduced) < len(layout.shapes[position] or ()):
            raise ValueError(f"agc cannot find the units of {layout.describe(position)} {why}")
    refuse_unknown_units(plan.warmup, layout, sharding, why)


class ShardedBackend(Backend, abc.ABC):
    """Measures and scales with a local back end, and reduces vectors of norms across ranks."""

    def __init__(self, local: Backend, sharding: Sharding, *, squares_fit: bool) -> None:
        super().__init__(local.xp, local.dtype)
        self._local, self._sharding, self._squares_fit = local, sharding, squares_fit
        self._masks = {
            group: tuple(group in split for split in sharding.splits) for group in sharding.groups
        }

    @abc.abstractmethod
    def all_reduce(self, values: Array, group: Group, op: Literal["sum", "max"]) -> Array: ...

    @abc.abstractmethod
    def flags(self, mask: tuple[bool, ...]) -> Array: ...

    def may_be_any(self, flags: Array) -> bool:
        # Stages see different flags, and must not take different paths to a collective.
        return self._sharding.stages is not None or self._local.may_be_any(flags)

    def is_sparse(self, tensor: Tensor) -> bool:
        return self._local.is_sparse(tensor)

    def scale(self, grads: Sequence[Tensor], factors: Array) -> list[Tensor]:
        return self._local.scale(grads, factors)

    def zero(self, grads: Sequence[Tensor], flag: Array) -> list[Tensor]:
        return self._local.zero(grads, flag)

    def clamp(self, grads: Sequence[Tensor], limit: Any, active: Array) -> list[Tensor]:
        return self._local.clamp(grads, limit, active)

    def center_and_scale(
        self, grads: Sequence[Tensor], means: Sequence[Array], factors: Array, active: Array
    ) -> list[Tensor]:
        return self._local.center_and_scale(grads, means, factors, active)

    def scale_units(
        self, grads: Sequence[Tensor], reduced: Sequence[Axes], factors: Array
    ) -> list[Tensor]:
        return self._local.scale_units(grads, reduced, factors)

    def any(self, flags: Array) -> Array:
        stages = self._sharding.stages
        return self._any_in([] if stages is None else [stages], flags)

    def total(self, norms: Array, p: Any) -> Array:
        total, stages = super().total(norms, p), self._sharding.stages
        return total if stages is None else self._joined(total, p, {stages: (True,)})

    def norms(self, grads: Sequence[Tensor], p: Any) -> Array:
        return self._agreed(self._joined(self._local.norms(grads, p), p, self._masks))

    def moments(self, grads: Sequence[Tensor]) -> tuple[list[Array], Array, Array]:
        xp, masks = self.xp, self._masks
        listed, deviations, sizes = self._local.moments(grads)
        if any(xp.abs(mean).dtype != mean.dtype for mean in listed):
            raise ValueError("standardize does not take complex gradients in a sharded run")
        own = xp.stack([xp.astype(mean, self.dtype) for mean in listed])
        size = self._reduced(sizes, "sum", masks)
        # As in the local mean, an origin among the values keeps a constant tensor exact.
        origin = self._reduced(xp.where(sizes > 0, own, -math.inf), "max", masks)
        origin = xp.where(size > 0, origin, 0.0)
        mean = origin + self._reduced(
            (own - origin) * (sizes / xp.maximum(size, 1.0)), "sum", masks
        )
        deviations = self._joined(xp.hypot(deviations, xp.sqrt(sizes) * (own - mean)), 2.0, masks)
        mean, size = self._agreed(xp.where(size > 0, mean, -math.inf)), self._agreed(size)
        mean = xp.where(size > 0, mean, 0.0)
        return [mean[i] for i in range(len(grads))], self._agreed(deviations), size

    def units(
        self,
        grads: Sequence[Tensor],
        params: Sequence[Tensor],
        reduced: Sequence[Axes],
        active: Array,
    ) -> Units:
        xp = self.xp
        cutting = [
            _cutting_units(*each) for each in zip(self._sharding.splits, reduced, strict=True)
        ]
        # A rank without a gradient or a shard still joins in the sums of the others.
        pairs = {
            i: xp.stack([self._unit_norms(t, params[i], reduced[i]) for t in (grads[i], params[i])])
            for i in range(len(grads))
            if cutting[i] or not is_void(grads[i])
        }
        for group in self._sharding.groups:
            members = [i for i in pairs if group in cutting[i] and pairs[i].shape[1]]
            if members:
                together = xp.concat([pairs[i] for i in members], axis=1)
                whole, start = self._joined(together, 2.0, {group: (True,)}), 0
                for i in members:
                    stop = start + pairs[i].shape[1]
                    pairs[i], start = whole[:, start:stop], stop
        present = [i for i in pairs if not is_void(grads[i])]
        if not present:
            return self._local.units(grads, params, reduced, active)
        norms = xp.concat([pairs[i] for i in present], axis=1)
        flags = [xp.broadcast_to(entry(active, i), pairs[i].shape[1:]) for i in present]
        return Units(norms[0], norms[1], xp.concat(flags))

    def after_units(
        self, grads: Sequence[Tensor], norms: Array, over: Array
    ) -> tuple[Array, Array]:
        # Some units are on one rank and some on several, so measuring again is the simple way.
        return self.total(self.norms(grads, 2.0), 2.0), self._any_in(self._sharding.groups, over)

    def _unit_norms(self, tensor: Tensor, like: Tensor, reduced: Axes) -> Array:
        if len(reduced) >= len(like.shape):
            return self._local.norms([tensor], 2.0)
        if is_void(tensor):
            return self.xp.zeros(math.prod(unit_shape(like.shape, reduced)), dtype=self.dtype)
        return self._local.unit_norms(self._local.dense(tensor), reduced)

    def _any_in(self, groups: Sequence[Group], flags: Array) -> Array:
        found = self.xp.astype(super().any(flags), self.dtype)
        return self._reduced(found, "max", dict.fromkeys(groups, (True,))) > 0

    def _reduced(
        self, values: Array, op: Literal["sum", "max"], masks: dict[Group, tuple[bool, ...]]
    ) -> Array:
        """Reduce each entry over the groups whose mask selects it: one collective a group."""
        for group, mask in masks.items():
            if any(mask):
                result = self.all_reduce(values, group, op)
                values = result if all(mask) else self.xp.where(self.flags(mask), result, values)
        return values

    def _joined(self, norms: Array, p: Any, masks: dict[Group, tuple[bool, ...]]) -> Array:
        """The norms of whole tensors from those of their shards."""
        xp = self.xp
        norms = xp.where(xp.isnan(norms), math.inf, norms)  # gloo's max loses a NaN.
        if self._squares_fit and p in (1, 2):
            return root(xp, self._reduced(norms**p, "sum", masks), p)
        peak = self._reduced(norms, "max", masks)
        if isinstance(p, float) and p == math.inf:
            return peak
        return norm_from_peak(
            xp, norms, peak, p, self.dtype, lambda a: self._reduced(a, "sum", masks)
        )

    def _agreed(self, values: Array) -> Array:
        """One value on all ranks, even if a copy of a gradient is missing or bad on only one."""
        with_copies = [group for group, mask in self._masks.items() if not all(mask)]
        return self._reduced(values, "max", dict.fromkeys(with_copies, (True,)))


def _cutting_units(split: Split, reduced: Axes) -> list[Group]:
    """The groups across which a tensor's units are cut."""
    return [group for group, axis in split.items() if axis is None or axis in reduced]
