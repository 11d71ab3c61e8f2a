"""`Ranks`: how to get the single-process result when each rank holds only a part of the model.

A rank may hold shards of tensors, copies of them, or one pipeline stage's tensors.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from clipcore._numerics import is_known_equal, norm_from_peak, safe_root
from clipcore._ops._arrays import Arrays
from clipcore._types import Array, Axes

Group: TypeAlias = Hashable
"""Ranks that can reduce together: a process group, or the name of a mesh axis."""

Split: TypeAlias = dict[Group, int | None]
"""The groups that share a tensor, each with the axis that it cuts, or None if that is unknown."""

Reduction: TypeAlias = Literal["sum", "max"]
UnitNorms: TypeAlias = dict[int, tuple[Array, Array]]
"""Maps a tensor's position to the norms of its gradient's units and of its weights' units."""

_Masks: TypeAlias = dict[Group, tuple[bool, ...]]
"""Maps a group to the entries of a vector that are reduced over it. One flag stands for all."""


class Sharding(NamedTuple):
    """How the tensors are divided. Ranks that reduce together have equal ones, to stay in step.

    Attributes:
        splits: Each tensor's `Split`.
        groups: Every group in use, also those whose ranks hold copies.
        stages: The group whose ranks hold different tensors, in a pipeline.
    """

    splits: Sequence[Split]
    groups: Sequence[Group]
    stages: Group | None = None

    def cut_along_unknown_axis(self) -> tuple[int, ...]:
        return tuple(i for i, split in enumerate(self.splits) if None in split.values())


class Ranks:
    """The reductions over ranks. This class is for one process that holds every tensor whole.

    Unless a method says otherwise, its vectors have one entry for each tensor.
    """

    has_shards = False
    has_stages = False
    can_join_units = True
    """True if the units of all tensors may be put into one vector, to save small operations."""

    def join_shards(self, norms: Array, p: float) -> Array:
        """Return the norms of whole tensors, given those of this rank's shards."""
        return norms

    def reduce_shards(self, values: Array, reduction: Reduction) -> Array:
        """Reduce each tensor's value over the ranks that hold its shards."""
        return values

    def agree(self, values: Array) -> Array:
        """Make the values equal on all ranks, even if one's gradient is missing or non-finite."""
        return values

    def any_shard(self, flag: Array) -> Array:
        """Return whether one flag is set on any rank that holds shards or copies."""
        return flag

    def join_stages(self, total: Array, p: float) -> Array:
        """Return the model's norm, given this pipeline stage's."""
        return total

    def any_stage(self, flag: Array) -> Array:
        """Return whether one flag is set on any pipeline stage."""
        return flag

    def cuts_units(self, position: int, reduced: Axes) -> bool:
        """Return whether other ranks hold parts of the same units of a tensor."""
        return False

    def join_units(self, norms: UnitNorms, reduced: Sequence[Axes]) -> UnitNorms:
        """Return the norms of whole units, given those of this rank's parts."""
        return norms

    def merge_collectives(self, results: list[Array]) -> list[Array]:
        """Mark values so that a compiler which inserts collectives for them merges those."""
        return results


class ShardedRanks(Ranks):
    """Reduces vectors of norms with the adapter's all-reduce, once for each group.

    Args:
        squares_fit: True if no norm's square can overflow, which saves a collective.
        mark_equal: The function that marks copies as equal, where they are sure to be but the
            framework does not know it.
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
        return self._join(norms, p, self._cut_by)

    def reduce_shards(self, values: Array, reduction: Reduction) -> Array:
        return self._reduce(values, reduction, self._cut_by)

    def agree(self, values: Array) -> Array:
        if self._mark_equal is not None:
            return self._mark_equal(values)
        with_copies = [group for group, is_cut in self._cut_by.items() if not all(is_cut)]
        return self._reduce(values, "max", _full_masks(with_copies))

    def any_shard(self, flag: Array) -> Array:
        return self._any_in(self._sharding.groups, flag)

    def join_stages(self, total: Array, p: float) -> Array:
        return self._join(total, p, _full_masks(self._stages)) if self._stages else total

    def any_stage(self, flag: Array) -> Array:
        return self._any_in(self._stages, flag)

    def cuts_units(self, position: int, reduced: Axes) -> bool:
        return bool(self._groups_cutting_units(position, reduced))

    def join_units(self, norms: UnitNorms, reduced: Sequence[Axes]) -> UnitNorms:
        for group in self._sharding.groups:
            cut = [i for i in norms if group in self._groups_cutting_units(i, reduced[i])]
            join = functools.partial(self._join, p=2.0, masks=_full_masks([group]))
            norms = self._run_on_units(norms, cut, join)
        if self._mark_equal is not None:
            norms = self._run_on_units(norms, list(norms), self._mark_equal)
        return norms

    def _run_on_units(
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
            middle, stop = start + length, start + 2 * length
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
        is_set: Array = self._reduce(number, "max", _full_masks(groups)) > 0
        return is_set

    def _reduce(self, values: Array, reduction: Reduction, masks: _Masks) -> Array:
        """Reduce each entry over the groups whose mask selects it, in one collective per group."""
        arrays = self._arrays
        for group, mask in masks.items():
            if any(mask):
                result = self._all_reduce(values, group, reduction)
                if not all(mask):
                    result = arrays.xp.where(arrays.constant(mask, arrays.xp.bool), result, values)
                values = result
        return values

    def _join(self, norms: Array, p: float, masks: _Masks) -> Array:
        """Combine the p-norms of the parts that the ranks of these groups hold."""
        xp = self._arrays.xp
        norms = xp.where(xp.isnan(norms), math.inf, norms)  # gloo's max loses a NaN.
        if self._squares_fit and p in (1, 2):
            return safe_root(xp, self._reduce(norms**p, "sum", masks), p)
        peak = self._reduce(norms, "max", masks)
        if is_known_equal(p, math.inf):
            return peak
        add_up = functools.partial(self._reduce, reduction="sum", masks=masks)
        return norm_from_peak(xp, norms, peak, p, self._arrays.dtype, add_up)


def _full_masks(groups: Sequence[Group]) -> _Masks:
    return dict.fromkeys(groups, (True,))
