"""Between a pytree's leaves and the tensors that the rules see, which differ under `stacked`."""

from collections.abc import Sequence
from typing import Any

import jax

from clipcore._engine._layout import PLACEHOLDER, UNKNOWN, Layout
from clipcore._engine._stacks import Stacks
from clipcore._ops import Ops
from clipcore._ops._xla_stacks import Stack, StackedKernels
from clipcore_jax._gradients import layout_of


class Leaves:
    def __init__(self, tree: Any, stacked: Sequence[str]) -> None:
        self._tree = tree
        self._stacks = Stacks(self._whole_layout() if stacked else UNKNOWN, stacked)

    def layout(self) -> Layout:
        return self._stacks.layout if self._stacks.lengths else self._whole_layout()

    def ops(self, plain: Ops) -> Ops:
        if not self._stacks.lengths:
            return plain
        return Ops(plain.arrays, StackedKernels(jax, plain.kernels), plain.ranks)

    def sliced(self, leaves: Sequence[Any]) -> list[Any]:
        return self._stacks.spread(leaves, lambda _, array: Stack(array).slices())

    def repeated(self, items: Sequence[Any]) -> list[Any]:
        """Each slice gets the item of its leaf."""
        return self._stacks.spread(items)

    def joined(self, tensors: Sequence[Any]) -> list[Any]:
        """A leaf is None if all of its slices are."""
        return self._stacks.gathered(tensors, _values_of)

    def _whole_layout(self) -> Layout:
        layout = layout_of(self._tree)
        return layout if layout.shapes else PLACEHOLDER


def _values_of(slices: Sequence[Any]) -> Any:
    return next((each.stack.values for each in slices if each is not None), None)
