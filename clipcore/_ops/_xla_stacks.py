"""Kernels for the slices of stacked arrays, which take all slices of one in a few operations."""

import functools
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from clipcore._numerics import is_same
from clipcore._ops._kernels import Formula, Kernels, is_unsafe
from clipcore._ops._storage import careful_norm
from clipcore._types import Array, Axes, Tensor


class Stack:
    """Its slices share it, so a write to some of them is, as in PyTorch, seen through all."""

    def __init__(self, values: Any) -> None:
        self.values = values

    def slices(self) -> list["Slice"]:
        shape = self.values.shape
        return [Slice(self, row, shape[1:], self.values.dtype) for row in range(shape[0])]


class Slice(NamedTuple):
    """Stands for one in a list of tensors."""

    stack: Stack
    row: int
    shape: tuple[int, ...]
    dtype: Any


class _Group(NamedTuple):
    """The slices of one stack that a list has."""

    stack: Stack
    start: int
    """The position of the stack's first slice."""
    is_given: tuple[bool, ...]

    def positions(self) -> slice:
        return slice(self.start, self.start + len(self.is_given))


class StackedKernels(Kernels):
    """`inner` takes the other tensors, and is mapped over the first axis of each stack."""

    def __init__(self, jax: ModuleType, inner: Kernels) -> None:
        super().__init__(inner.arrays, inner.storage)
        self._jax = jax
        self._inner = inner

    def norms(self, grads: Sequence[Tensor], p: float) -> Array:
        def of_others(tensors: Sequence[Tensor]) -> Array:
            return self._inner.norms(tensors, p)

        norms: Array = self._measured(of_others, functools.partial(self._norms_of_rows, p), grads)
        return norms

    def rough_norms(self, tensors: Sequence[Tensor]) -> Array:
        norms: Array = self.measure_each(self._inner.rough_norms, tensors)
        return norms

    def norms_of_temporaries(self, tensors: Sequence[Tensor]) -> Array:
        of_rows = self._mapped(self._inner.rough_norms)
        norms: Array = self._measured(self._inner.norms_of_temporaries, of_rows, tensors)
        return norms

    def dot_products(
        self, grads: Sequence[Tensor], weights: Sequence[Tensor], wanted: Array
    ) -> Array:
        measure = functools.partial(self._inner.dot_products, wanted=self.arrays.any(wanted))
        products: Array = self._measured(measure, self._mapped(measure), grads, weights)
        return products

    def measure_each(
        self, measure: Callable[[Sequence[Tensor]], Any], grads: Sequence[Tensor]
    ) -> Any:
        def as_vectors(own: Sequence[Tensor]) -> Any:
            return self._jax.tree.map(self.arrays.xp.asarray, measure(own), is_leaf=_is_list)

        return self._measured(as_vectors, self._mapped(as_vectors), grads)

    def batches(self, tensors: Sequence[Tensor], kinds: dict[int, Hashable]) -> list[list[int]]:
        batches: dict[Hashable, list[int]] = {}
        for i, kind in kinds.items():
            key = (tensors[i].stack, kind) if isinstance(tensors[i], Slice) else i
            batches.setdefault(key, []).append(i)
        return list(batches.values())

    def unit_norms(self, tensors: Sequence[Tensor], reduced: Sequence[Axes]) -> Array:
        """Of one of `batches`."""
        if not isinstance(tensors[0], Slice):
            return self._inner.unit_norms(tensors, reduced)
        axes = _past_the_first(reduced[0])
        norms: Array = self._whole(self._inner.unit_norms([_rows_of(tensors)], [axes]))
        return norms

    def scale_units(
        self, grads: Sequence[Tensor], reduced: Sequence[Axes], factors: Array
    ) -> list[Tensor]:
        """Of one of `batches`."""
        if not isinstance(grads[0], Slice):
            return self._inner.scale_units(grads, reduced, factors)
        stack = grads[0].stack
        (new,) = self._inner.scale_units([_rows_of(grads)], [_past_the_first(reduced[0])], factors)
        is_whole = len(grads) == len(stack.values)
        stack.values = new if is_whole else stack.values.at[_row_numbers(grads)].set(new)
        return list(grads)

    def scale(self, grads: Sequence[Tensor], factors: Array) -> list[Tensor]:
        return self._scaled(self._inner.scale, grads, factors)

    def shares_of(self, changes: Sequence[Tensor], factors: Array) -> list[Tensor]:
        return self._scaled(self._inner.shares_of, changes, factors)

    def rewrite(self, grads: Sequence[Tensor], active: Array, formula: Formula) -> list[Tensor]:
        def at(position: int, _: int, values: Any) -> Array:
            new: Any = formula(position, values)
            # One complex tensor makes a vector that has an entry for each complex.
            rewritten: Array = new if values.dtype == new.dtype else new.real
            return rewritten

        def of_row(values: Any, flag: Any, position: Any) -> Tensor:
            return self._inner.rewrite([values], flag[None], functools.partial(at, position))[0]

        for group in _groups_in(grads):
            flags = self._entries(group, active, others=False)
            positions = np.arange(len(grads))[group.positions()]
            group.stack.values = self._rewritten(of_row, group.stack.values, flags, positions)
        plain = self._inner.rewrite(_without_slices(grads), active, lambda i, a: at(i, i, a))
        return _with_slices(plain, grads)

    def _scaled(
        self, kernel: Callable[..., list[Tensor]], tensors: Sequence[Tensor], factors: Array
    ) -> list[Tensor]:
        def of_row(values: Any, factor: Any) -> Tensor:
            return kernel([values], factor[None])[0]

        for group in _groups_in(tensors):
            own = self._entries(group, factors, others=1.0)
            group.stack.values = self._rewritten(of_row, group.stack.values, own)
        return _with_slices(kernel(_without_slices(tensors), factors), tensors)

    def _rewritten(self, of_row: Callable[..., Tensor], values: Any, *vectors: Any) -> Any:
        first_axis = _explicit_axes(self._jax, values)[:1]
        if any(first_axis):  # `vmap` wants its arguments sharded alike.
            vectors = self._resharded(vectors, like=values, axes=first_axis)
        return self._jax.vmap(of_row)(values, *vectors)

    def _whole(self, vector: Any) -> Any:
        is_sharded = any(_explicit_axes(self._jax, vector))
        return self._resharded(vector, like=vector, axes=()) if is_sharded else vector

    def _resharded(self, arrays: Any, like: Any, axes: tuple[Any, ...]) -> Any:
        sharding = self._jax.sharding
        mesh = self._jax.typeof(like).sharding.mesh
        return sharding.reshard(arrays, sharding.NamedSharding(mesh, sharding.PartitionSpec(*axes)))

    def _entries(self, group: _Group, vector: Array, others: float) -> Array:
        """For each row of the stack its entry, or `others` if its slice was not given."""
        own = vector if vector.shape[0] == 1 else vector[group.positions()]
        return self.arrays.xp.where(np.array(group.is_given), own, others)

    def _measured(
        self,
        of_others: Callable[..., Any],
        of_rows: Callable[..., Any],
        tensors: Sequence[Tensor],
        *beside: Sequence[Tensor],
    ) -> Any:
        """Vectors with an entry for each tensor, which is 0 for None."""
        plain = [i for i, t in enumerate(tensors) if t is not None and not isinstance(t, Slice)]
        # The None at the end gives the entry for all that are missing.
        parts = [of_others(*([*(each[i] for i in plain), None] for each in (tensors, *beside)))]
        places = np.full(len(tensors), len(plain))
        places[plain] = range(len(plain))
        filled = len(plain) + 1
        for group in _groups_in(tensors):
            first = group.start + group.is_given.index(True)
            parts.append(of_rows(*(each[first].stack.values for each in (tensors, *beside))))
            rows = np.flatnonzero(group.is_given)
            places[group.start + rows] = filled + rows
            filled += len(group.is_given)
        parts = self._jax.tree.map(self._whole, parts)
        return self._jax.tree.map(lambda *own: self.arrays.xp.concat(own)[places], *parts)

    def _mapped(self, measure: Callable[..., Any]) -> Callable[..., Any]:
        """From a function of lists of tensors, to one of stacks."""

        def of_row(*rows: Tensor) -> Any:
            return self._jax.tree.map(lambda vector: vector[0], measure(*([row] for row in rows)))

        mapped: Callable[..., Any] = self._jax.vmap(of_row)
        return mapped

    def _norms_of_rows(self, p: float, values: Any) -> Any:
        """As `inner.norms`, whose branch would run both ways if it were mapped."""
        storage = self.storage

        def careful() -> Any:
            return self._jax.vmap(lambda row: careful_norm(storage, [row], p))(values)

        def with_a_branch() -> Any:
            rough = self._mapped(self._inner.rough_norms)(values)
            flag = storage.xp.any(is_unsafe(storage.xp, rough))
            return self.arrays.branch(flag, careful, lambda: rough)

        if not is_same(p, 2.0) or not values.size:
            return careful() if values.size else self._mapped(self._inner.rough_norms)(values)
        without = functools.partial(self._mapped(storage.norms_in_one_read), values)
        return self._jax.lax.platform_dependent(cuda=without, rocm=without, default=with_a_branch)


def _explicit_axes(jax: ModuleType, array: Any) -> tuple[Any, ...]:
    """For each of its axes, that of a mesh with explicit sharding which cuts it, or None."""
    sharding = getattr(jax.typeof(array), "sharding", None) if hasattr(jax, "typeof") else None
    return () if sharding is None else tuple(sharding.spec)


def _groups_in(tensors: Sequence[Tensor]) -> list[_Group]:
    starts = {t.stack: i - t.row for i, t in enumerate(tensors) if isinstance(t, Slice)}
    return [
        _Group(stack, start, tuple(t is not None for t in tensors[start:][: len(stack.values)]))
        for stack, start in starts.items()
    ]


def _without_slices(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [None if isinstance(tensor, Slice) else tensor for tensor in tensors]


def _with_slices(plain: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    return [old if isinstance(old, Slice) else new for new, old in zip(plain, tensors, strict=True)]


def _rows_of(slices: Sequence[Slice]) -> Any:
    values = slices[0].stack.values
    return values if len(slices) == len(values) else values[_row_numbers(slices)]


def _row_numbers(slices: Sequence[Slice]) -> Any:
    return np.array([each.row for each in slices])


def _past_the_first(axes: Axes) -> Axes:
    return tuple(axis + 1 for axis in axes)


def _is_list(node: object) -> bool:
    return isinstance(node, list)
