"""The third interface: the single-process answer, when each rank holds only a part of the model."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from clipcore._numerics import is_same, norm_from_peak, root
from clipcore._ops._arrays import Arrays
from clipcore._types import Array, Axes

Group: TypeAlias = Hashable
"""Ranks that can reduce together: a process group, or the name of a mesh axis."""

Split: TypeAlias = dict[Group, int | None]
"""The groups that share a tensor, each with the axis that it cuts: None if that is unknown."""

Reduction: TypeAlias = Literal["sum", "max"]
UnitNorms: TypeAlias = dict[int, tuple[Array, Array]]
"""By a tensor's position, the norms of its gradient's units and of its weights' units."""

_Masks: TypeAlias = dict[Group, tuple[bool, ...]]


class Sharding(NamedTuple):
    """Equal on all ranks that reduce together, so that they issue the same collectives."""

    splits: Sequence[Split]
    groups: Sequence[Group]
    """Every group in use, also those whose ranks hold copies."""
    stages: Group | None = None
    """A group whose ranks hold different tensors."""

    def cut_along_unknown_axis(self) -> tuple[int, ...]:
        return tuple(i for i, split in enumerate(self.splits) if None in split.values())


class Ranks:
    """As it stands, for one process that holds every tensor whole.

    Unless a method says otherwise, its vectors have one entry for each tensor.
    """

    has_shards = False
    has_stages = False
    can_join_units = True
    """Whether the units of all tensors may be put into one vector, to save small operations."""

    def join_shards(self, norms: Array, p: float) -> Array:
        """The norms of whole tensors from those of their shards."""
        return norms

    def reduce_shards(self, values: Array, reduction: Reduction) -> Array:
        return values

    def agree(self, values: Array) -> Array:
        """One value on all ranks, even if a copy of a gradient is missing or bad on only one."""
        return values

    def any_shard(self, flag: Array) -> Array:
        return flag

    def join_stages(self, total: Array, p: float) -> Array:
        """The model's norm from this pipeline stage's."""
        return total

    def any_stage(self, flag: Array) -> Array:
        return flag

    def cuts_units(self, position: int, reduced: Axes) -> bool:
        """Whether other ranks hold parts of the same units."""
        return False

    def join_units(self, norms: UnitNorms, reduced: Sequence[Axes]) -> UnitNorms:
        return norms

    def merge_collectives(self, results: list[Array]) -> list[Array]:
        """The same values, marked so that a compiler that inserts collectives merges them."""
        return results


class ShardedRanks(Ranks):
    """Reduces vectors of norms with the adapter's all-reduce, once for each group.

    Args:
        squares_fit: Whether no norm's square can overflow, which saves a collective.
        mark_equal: Where copies are sure to be equal but the framework has to be told so, the
            function that tells it.
    """

    has_shards = True

    def __init__(
        self,
        arrays: Arrays,
        sharding: Sharding,
        all_reduce: Callable[[Array, Group, Reduction], Array],
        *,
        squares_fit: bool = False,
        mark_equal: Callable[[Array], Array] | None = None,
    ) -> None:
        self._arrays = arrays
        self._sharding = sharding
        self._all_reduce = all_reduce
        self._squares_fit = squares_fit
        self._mark_equal = mark_equal
        self._stages = [] if sharding.stages is None else [sharding.stages]
        self._cut_by = {
            group: tuple(group in split for split in sharding.splits) for group in sharding.groups
        }
        self.has_stages = bool(self._stages)

    def join_shards(self, norms: Array, p: float) -> Array:
        return self._joined(norms, p, self._cut_by)

    def reduce_shards(self, values: Array, reduction: Reduction) -> Array:
        return self._reduced(values, reduction, self._cut_by)

    def agree(self, values: Array) -> Array:
        if self._mark_equal is not None:
            return self._mark_equal(values)
        with_copies = [group for group, is_cut in self._cut_by.items() if not all(is_cut)]
        return self._reduced(values, "max", _every_entry(with_copies))

    def any_shard(self, flag: Array) -> Array:
        return self._any_in(self._sharding.groups, flag)

    def join_stages(self, total: Array, p: float) -> Array:
        return self._joined(total, p, _every_entry(self._stages)) if self._stages else total

    def any_stage(self, flag: Array) -> Array:
        return self._any_in(self._stages, flag)

    def cuts_units(self, position: int, reduced: Axes) -> bool:
        return bool(self._groups_cutting_units(position, reduced))

    def join_units(self, norms: UnitNorms, reduced: Sequence[Axes]) -> UnitNorms:
        for group in self._sharding.groups:
            cut = [i for i in norms if group in self._groups_cutting_units(i, reduced[i])]
            join = functools.partial(self._joined, p=2.0, masks=_every_entry([group]))
            norms = self._as_one_vector(norms, cut, join)
        if self._mark_equal is not None:
            norms = self._as_one_vector(norms, list(norms), self._mark_equal)
        return norms

    def _as_one_vector(
        self, norms: UnitNorms, positions: list[int], collective: Callable[[Array], Array]
    ) -> UnitNorms:
        """Run one collective over the units of all these tensors."""
        lengths = {i: norms[i][0].shape[0] for i in positions}
        if not any(lengths.values()):
            return norms
        result = collective(self._arrays.xp.concat([part for i in positions for part in norms[i]]))
        updated = dict(norms)
        start = 0
        for i, length in lengths.items():
            middle = start + length
            stop = start + 2 * length
            updated[i] = (result[start:middle], result[middle:stop])
            start = stop
        return updated

    def _groups_cutting_units(self, position: int, reduced: Axes) -> list[Group]:
        split = self._sharding.splits[position]
        return [group for group, axis in split.items() if axis is None or axis in reduced]

    def _any_in(self, groups: Sequence[Group], flag: Array) -> Array:
        if not groups:
            return flag
        number = self._arrays.xp.astype(flag, self._arrays.dtype)
        found: Array = self._reduced(number, "max", _every_entry(groups)) > 0
        return found

    def _reduced(self, values: Array, reduction: Reduction, masks: _Masks) -> Array:
        """Reduce each entry over the groups whose mask selects it: one collective a group."""
        arrays = self._arrays
        for group, mask in masks.items():
            if any(mask):
                result = self._all_reduce(values, group, reduction)
                if not all(mask):
                    result = arrays.xp.where(arrays.constant(mask, arrays.xp.bool), result, values)
                values = result
        return values

    def _joined(self, norms: Array, p: float, masks: _Masks) -> Array:
        xp = self._arrays.xp
        norms = xp.where(xp.isnan(norms), math.inf, norms)  # gloo's max loses a NaN.
        if self._squares_fit and p in (1, 2):
            return root(xp, self._reduced(norms**p, "sum", masks), p)
        peak = self._reduced(norms, "max", masks)
        if is_same(p, math.inf):
            return peak
        return norm_from_peak(
            xp, norms, peak, p, self._arrays.dtype, lambda a: self._reduced(a, "sum", masks)
        )


def _every_entry(groups: Sequence[Group]) -> _Masks:
    return dict.fromkeys(groups, (True,))
