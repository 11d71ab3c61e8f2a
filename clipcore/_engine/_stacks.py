"""Tensors whose first axis counts layers or experts. To the rules, each slice is a tensor."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from clipcore import _settings
from clipcore._engine._layout import Layout

T = TypeVar("T")
S = TypeVar("S")

NO_STACKED_PART = "stacked describes the model, not a part of a rule: give it with the whole rule"


def checked_stacked(given: object) -> tuple[str, ...]:
    return _settings.patterns("stacked", given)


class Stacks:
    """Which of the tensors in `whole` the patterns match, and the layout that the rules get."""

    def __init__(self, whole: Layout, patterns: Sequence[str]) -> None:
        self.whole = whole
        matched = {i for pattern in patterns for i in whole.select("stacked", pattern)}
        self.lengths: dict[int, int] = {}
        """By the position of each stack, how many slices it has."""
        for position in sorted(matched):
            if (shape := whole.shapes[position]) == ():
                raise ValueError(
                    f"stacked matches {whole.describe(position)}, which has no axis to count "
                    "layers: give patterns that match only the stacked tensors"
                )
            if shape is not None and shape[0]:
                self.lengths[position] = shape[0]
        self.layout = self._sliced_layout() if self.lengths else whole

    def spread(
        self, items: Sequence[T], slices_of: Callable[[int, T], Sequence[S]] | None = None
    ) -> list[T | S]:
        """From an item for each whole tensor, to one for each that the rules see.

        `slices_of` takes a stack's position and its item. Without it, or for None, each slice gets
        the item itself.
        """
        spread: list[T | S] = []
        for position, item in enumerate(items):
            if position in self.lengths and slices_of is not None and item is not None:
                spread += slices_of(position, item)
            else:
                spread += [item] * self.lengths.get(position, 1)
        return spread

    def gathered(self, items: Sequence[T], join: Callable[[Sequence[T]], T]) -> list[T]:
        """The reverse. `join` takes the items of one stack's slices."""
        if not self.lengths:
            return list(items)
        return [
            join(items[span.start : span.stop]) if position in self.lengths else items[span.start]
            for position, span in enumerate(self._spans())
        ]

    def _spans(self) -> list[range]:
        spans = [range(0)]
        for position in range(len(self.whole.shapes)):
            spans.append(range(spans[-1].stop, spans[-1].stop + self.lengths.get(position, 1)))
        return spans[1:]

    def _sliced_layout(self) -> Layout:
        whole = self.whole
        assert whole.names is not None
        spans = self._spans()
        lengths = self.lengths
        shapes = [shape and shape[i in lengths :] for i, shape in enumerate(whole.shapes)]
        names = self.spread(whole.names, lambda i, name: slice_names(name, lengths[i]))
        # So that a pattern for the stack also matches its slices.
        aliases = [*whole.aliases, *((whole.names[i], i) for i in lengths)]
        return whole._replace(
            shapes=tuple(self.spread(shapes)),
            names=tuple(names),
            aliases=tuple((name, own) for name, i in aliases for own in spans[i]),
            output_axes=whole.output_axes and tuple(self.spread(whole.output_axes)),
            opaque_shards=tuple(own for i in whole.opaque_shards for own in spans[i]),
        )


def slice_names(name: str, length: int) -> list[str]:
    return [f"{name}[{row}]" for row in range(length)]
