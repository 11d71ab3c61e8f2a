"""Support for `stacked=`: arrays whose first axis counts layers or experts.

To the rules, each slice of such a *stack* is a tensor of its own. But slicing would make the
compiled program grow with the number of layers. So the rules get a `StackSlice` as a placeholder
for each slice, and `StackedKernels` handles all slices of a stack in one `vmap` over its rows.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from _clipcore_xla import get_explicit_axes, reshard
from clipcore._engine._layout import PLACEHOLDER, UNKNOWN, Layout, Stacks
from clipcore._numerics import is_known_equal
from clipcore._ops import Ops
from clipcore._ops._kernels import Formula, Kernels, is_unsafe, safe_norm
from clipcore._types import Array, Axes, Tensor
from clipcore_jax._trees import make_layout


class LeafSlicer:
    """Converts between a pytree's leaves and the tensors that the rules see."""

    def __init__(self, tree: Any, stacked: Sequence[str]) -> None:
        self._tree = tree
        self._stacks = Stacks(self._make_leaf_layout() if stacked else UNKNOWN, stacked)

    def make_layout(self) -> Layout:
        return self._stacks.layout if self._stacks.lengths else self._make_leaf_layout()

    def adapt_ops(self, ops: Ops) -> Ops:
        if not self._stacks.lengths:
            return ops
        return Ops(ops.arrays, StackedKernels(ops.kernels), ops.ranks)

    def split(self, leaves: Sequence[Any]) -> list[Any]:
        """Replace each stack with its slices."""
        return self._stacks.split(leaves, lambda _, array: StackedArray(array).make_slices())

    def repeat(self, items: Sequence[Any]) -> list[Any]:
        """Turn a list with an item for each leaf into one with that item for each slice."""
        return self._stacks.split(items)

    def join(self, tensors: Sequence[Any]) -> list[Any]:
        """Undo `split`. A stack becomes None if all of its slices are None."""

        def get_values(slices: Sequence[Any]) -> Any:
            return next((tensor.stack.values for tensor in slices if tensor is not None), None)

        return self._stacks.join(tensors, get_values)

    def _make_leaf_layout(self) -> Layout:
        layout = make_layout(self._tree)
        return layout if layout.shapes else PLACEHOLDER


class StackedArray:
    """A mutable holder of a stack. Its slices share it, so each of them sees every write."""

    def __init__(self, values: Any) -> None:
        self.values = values

    def make_slices(self) -> list["StackSlice"]:
        length, *shape = self.values.shape
        return [StackSlice(self, row, tuple(shape), self.values.dtype) for row in range(length)]


class StackSlice(NamedTuple):
    """The placeholder for one row of a stack, in a list of tensors."""

    stack: StackedArray
    row: int
    shape: tuple[int, ...]
    dtype: Any


class StackedKernels(Kernels):
    """Kernels for lists with `StackSlice`s in them.

    Args:
        inner: The kernels for ordinary tensors, which are also mapped over each stack's rows.
    """

    def __init__(self, inner: Kernels) -> None:
        super().__init__(inner.arrays, inner.storage)
        self._inner = inner

    def norms(self, grads: Sequence[Tensor], p: float) -> Array:
        def measure_plain(tensors: Sequence[Tensor]) -> Array:
            return self._inner.norms(tensors, p)

        return self._measure(measure_plain, functools.partial(self._row_norms, p), grads)

    def rough_norms(self, tensors: Sequence[Tensor]) -> Array:
        norms: Array = self.measure_each(self._inner.rough_norms, tensors)
        return norms

    def norms_of_temporaries(self, tensors: Sequence[Tensor]) -> Array:
        measure_rows = _map_over_rows(self._inner.rough_norms)
        return self._measure(self._inner.norms_of_temporaries, measure_rows, tensors)

    def dot_products(
        self, grads: Sequence[Tensor], weights: Sequence[Tensor], wanted: Array
    ) -> Array:
        measure = functools.partial(self._inner.dot_products, wanted=self.arrays.any(wanted))
        return self._measure(measure, _map_over_rows(measure), grads, weights)

    def measure_each(
        self, measure: Callable[[Sequence[Tensor]], Any], grads: Sequence[Tensor]
    ) -> Any:
        def measure_as_vectors(tensors: Sequence[Tensor]) -> Any:
            to_vector = self.arrays.xp.asarray
            return jax.tree.map(to_vector, measure(tensors), is_leaf=lambda n: isinstance(n, list))

        return self._measure(measure_as_vectors, _map_over_rows(measure_as_vectors), grads)

    def batches(self, tensors: Sequence[Tensor], kinds: dict[int, Hashable]) -> list[list[int]]:
        batches: dict[Hashable, list[int]] = {}
        for i, kind in kinds.items():
            key = (tensors[i].stack, kind) if isinstance(tensors[i], StackSlice) else i
            batches.setdefault(key, []).append(i)
        return list(batches.values())

    # The next two methods get one of the `batches`: a plain tensor, or slices of one stack.

    def unit_norms(self, tensors: Sequence[Tensor], reduced: Sequence[Axes]) -> Array:
        if not isinstance(tensors[0], StackSlice):
            return self._inner.unit_norms(tensors, reduced)
        axes = tuple(axis + 1 for axis in reduced[0])
        norms: Array = _replicate(self._inner.unit_norms([_gather_rows(tensors)], [axes]))
        return norms

    def scale_units(
        self, grads: Sequence[Tensor], reduced: Sequence[Axes], factors: Array
    ) -> list[Tensor]:
        if not isinstance(grads[0], StackSlice):
            return self._inner.scale_units(grads, reduced, factors)
        stack = grads[0].stack
        axes = tuple(axis + 1 for axis in reduced[0])
        (scaled,) = self._inner.scale_units([_gather_rows(grads)], [axes], factors)
        if len(grads) == len(stack.values):
            stack.values = scaled
        else:
            stack.values = stack.values.at[np.array([grad.row for grad in grads])].set(scaled)
        return list(grads)

    def scale(self, grads: Sequence[Tensor], factors: Array) -> list[Tensor]:
        return self._scale_with(self._inner.scale, grads, factors)

    def scale_changes(self, changes: Sequence[Tensor], factors: Array) -> list[Tensor]:
        return self._scale_with(self._inner.scale_changes, changes, factors)

    def rewrite(self, grads: Sequence[Tensor], active: Array, formula: Formula) -> list[Tensor]:
        def apply_formula(position: int, values: Any) -> Any:
            new: Any = formula(position, values)
            # If any tensor is complex, so is every entry of a formula's per-tensor vectors.
            return new if values.dtype == new.dtype else new.real

        def rewrite_row(row: Any, flag: Any, position: Any) -> Tensor:
            return self._inner.rewrite([row], flag[None], lambda _, a: apply_formula(position, a))[
                0
            ]

        for stack, span, is_present in _find_stacks(grads):
            flags = self._select_rows(active, span, is_present, default=False)
            _update_rows(stack, rewrite_row, flags, np.arange(len(grads))[span])
        plain = self._inner.rewrite(_drop_slices(grads), active, apply_formula)
        return _restore_slices(plain, grads)

    def _scale_with(
        self, kernel: Callable[..., list[Tensor]], tensors: Sequence[Tensor], factors: Array
    ) -> list[Tensor]:
        def scale_row(row: Any, factor: Any) -> Tensor:
            return kernel([row], factor[None])[0]

        for stack, span, is_present in _find_stacks(tensors):
            row_factors = self._select_rows(factors, span, is_present, default=1.0)
            _update_rows(stack, scale_row, row_factors)
        return _restore_slices(kernel(_drop_slices(tensors), factors), tensors)

    def _select_rows(self, vector: Array, span: slice, is_present: Any, default: float) -> Array:
        """Return a stack's entries in a per-tensor vector, with `default` for absent slices."""
        entries = vector if vector.shape[0] == 1 else vector[span]
        return self.arrays.xp.where(is_present, entries, default)

    def _measure(
        self,
        measure_plain: Callable[..., Any],
        measure_rows: Callable[..., Any],
        *lists: Sequence[Tensor],
    ) -> Array:
        """Measure the plain tensors together and each stack as a whole, and merge the results.

        Args:
            measure_plain: Takes the plain tensors of each list, and returns a pytree of vectors.
            measure_rows: Takes one stack from each list, and returns the same kind of pytree.
            lists: Lists of tensors that correspond, such as gradients and weights.

        Returns:
            Vectors with an entry for each tensor of the first list, which is 0 for None.
        """
        tensors = lists[0]
        plain = [i for i, tensor in enumerate(_drop_slices(tensors)) if tensor is not None]
        # The None at the end gives the entry that all missing tensors share.
        results = [measure_plain(*([*(items[i] for i in plain), None] for items in lists))]
        indices = np.full(len(tensors), len(plain))
        indices[plain] = range(len(plain))
        offset = len(plain) + 1
        for _, span, is_present in _find_stacks(tensors):
            rows = np.flatnonzero(is_present)
            results.append(measure_rows(*(items[span][rows[0]].stack.values for items in lists)))
            indices[span.start + rows] = offset + rows
            offset += len(is_present)
        results = jax.tree.map(_replicate, results)
        merged: Array = jax.tree.map(lambda *parts: self.arrays.xp.concat(parts)[indices], *results)
        return merged

    def _row_norms(self, p: float, values: Any) -> Any:
        """Return each row's norm. Under `vmap`, the branch in `inner.norms` would run both ways."""
        storage = self.storage
        rough_norms = _map_over_rows(self._inner.rough_norms)

        def measure_carefully() -> Any:
            return jax.vmap(lambda row: safe_norm(storage, [row], p))(values)

        def with_branch() -> Any:
            rough = rough_norms(values)
            is_any_unsafe = storage.xp.any(is_unsafe(storage.xp, rough))
            return self.arrays.branch(is_any_unsafe, measure_carefully, lambda: rough)

        if not values.size:
            return rough_norms(values)
        if not is_known_equal(p, 2.0):
            return measure_carefully()
        branchless = functools.partial(_map_over_rows(storage.norms_in_one_read), values)
        return jax.lax.platform_dependent(cuda=branchless, rocm=branchless, default=with_branch)


def _find_stacks(tensors: Sequence[Tensor]) -> Iterator[tuple[StackedArray, slice, NDArray[Any]]]:
    """Yield each stack in a list, the span of its slices, and which of those are not None."""
    starts = {t.stack: i - t.row for i, t in enumerate(tensors) if isinstance(t, StackSlice)}
    for stack, start in starts.items():
        span = slice(start, start + len(stack.values))
        yield stack, span, np.array([tensor is not None for tensor in tensors[span]])


def _map_over_rows(measure: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function of lists of tensors into a function of stacks."""

    def measure_row(*rows: Tensor) -> Any:
        return jax.tree.map(lambda vector: vector[0], measure(*([row] for row in rows)))

    return jax.vmap(measure_row)


def _update_rows(stack: StackedArray, update_row: Callable[..., Tensor], *vectors: Any) -> None:
    """Replace each row with `update_row(row, *entries)`, for its entries in `vectors`."""
    first_axis = get_explicit_axes(stack.values)[:1]
    if any(first_axis):  # `vmap` needs its arguments to be sharded alike.
        vectors = reshard(vectors, like=stack.values, axes=first_axis)
    stack.values = jax.vmap(update_row)(stack.values, *vectors)


def _replicate(vector: Any) -> Any:
    return reshard(vector, like=vector) if any(get_explicit_axes(vector)) else vector


def _gather_rows(slices: Sequence[StackSlice]) -> Any:
    values = slices[0].stack.values
    if len(slices) == len(values):
        return values
    return values[np.array([tensor.row for tensor in slices])]


def _drop_slices(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [None if isinstance(tensor, StackSlice) else tensor for tensor in tensors]


def _restore_slices(plain: Sequence[Tensor], original: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(plain, original, strict=True)
    return [old if isinstance(old, StackSlice) else new for new, old in pairs]
