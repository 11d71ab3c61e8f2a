"""What is known about the tensors before any value is: shapes, and names for patterns to match.

An adapter describes its tensors in a `Layout`, and a rule is resolved for that layout once.
`Stacks` presents a tensor whose first axis counts layers or experts as one tensor for each slice.
"""

import difflib
import fnmatch
import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from clipcore import _settings
from clipcore._errors import warn

T = TypeVar("T")
S = TypeVar("S")
Shape: TypeAlias = tuple[int, ...] | None
"""A tensor that has only ever been missing has the shape None, which fits any other."""

NO_STACKED_PART = "stacked describes the model, not a part of a rule: give it with the whole rule"

# torch.compile, FSDP, activation checkpointing and Lightning insert these at any depth of a name.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}


class Layout(NamedTuple):
    """The tensors of a model. Each is known by its position, which is that of its gradient.

    Attributes:
        shapes: Each tensor's shape, or that of this rank's shard.
        names: Each tensor's name, if the adapter knows them.
        aliases: Further names of tied tensors, each with the tensor's position.
        stable_names: True if saved state may be matched by name. TensorFlow renumbers its names
            when a model is built again.
        outputs_first: True if weights have their output axis first, as in PyTorch.
        output_axes: Each tensor's output axis or None, in a model that mixes conventions.
        elsewhere: Names that a pattern may match instead: on other pipeline stages, or of tensors
            that are not trained yet.
        unmatched: What a pattern that matches nothing leads to. Once a pattern has matched, its
            tensors may leave the run.
        identities: Keys that distinguish the tensors within one run, where names do not.
        opaque_shards: The positions of tensors that are cut across ranks along an unknown axis.
        opaque_reason: Why that axis is unknown, and what to do about it.
        whole_counts: How many elements each tensor has, where `shapes` are those of shards.
        part: The positions of the only tensors that a rule inside a `partition` works on.
        left_out: The positions that an outer rule excludes. A pattern may match those tensors,
            but they stay untouched.
    """

    shapes: tuple[Shape, ...]
    names: tuple[str, ...] | None = None
    aliases: tuple[tuple[str, int], ...] = ()
    stable_names: bool = True
    outputs_first: bool = False
    output_axes: tuple[int | None, ...] | None = None
    elsewhere: tuple[str, ...] = ()
    unmatched: Literal["raise", "warn", "ignore"] = "raise"
    identities: tuple[Hashable, ...] | None = None
    opaque_shards: tuple[int, ...] = ()
    opaque_reason: str = ""
    whole_counts: tuple[int, ...] | None = None
    part: tuple[int, ...] | None = None
    left_out: tuple[int, ...] | None = None

    def positions(self) -> Sequence[int]:
        """Return the positions of all tensors, or inside a `partition` those of the part."""
        return range(len(self.shapes)) if self.part is None else self.part

    def root_sizes(self) -> tuple[float, ...]:
        """Return the factors from each whole tensor's root mean square to its 2-norm."""
        return tuple(math.sqrt(max(count, 1)) for count in self.counts())

    def counts(self) -> Sequence[int]:
        """Return the number of elements in each whole tensor."""
        return self.whole_counts or [math.prod(shape or ()) for shape in self.shapes]

    def is_placeholder(self) -> bool:
        return self.shapes == (None,) and self.names is None

    def select(self, setting: str, pattern: str) -> set[int]:
        """Return the positions that `pattern` matches. `setting` names its source in errors."""
        if not self.shapes or self.is_placeholder():
            return set()
        full = [*((name, i) for i, name in enumerate(self.names or ())), *self.aliases]
        stripped = zip(strip_wrappers([name for name, _ in full]), full, strict=True)
        positions = set(self.positions())
        plain = [(name, i) for name, (_, i) in stripped if i in positions]
        matches = compile_pattern(pattern)
        selected = {i for name, i in (*full, *plain) if i in positions and matches(name)}
        if not selected and not any(map(matches, self.elsewhere)):
            self._report_no_match(setting, pattern, [*(n for n, _ in plain), *self.elsewhere])
        return selected

    def describe(self, position: int) -> str:
        """Return the words for a tensor in a message."""
        name = repr(self.names[position]) if self.names else f"at position {position}"
        return f"tensor {name}"

    def history_layout(self) -> "Layout":
        """Return the names and shapes of `positions()` alone: the rows of a per-tensor history."""
        positions = self.positions()
        if self.shapes and not positions:
            return PLACEHOLDER
        return Layout(
            tuple(self.shapes[i] for i in positions),
            self.names and tuple(self.names[i] for i in positions),
            stable_names=self.stable_names,
            identities=self.identities and tuple(self.identities[i] for i in positions),
        )

    def saved_names(self) -> tuple[str, ...] | None:
        """Return the names that identify the tensors in saved state, or None if names cannot."""
        if self.names is None or not self.stable_names:
            return None
        names = strip_wrappers(self.names)
        return names if len(set(names)) == len(names) else None

    def _report_no_match(self, setting: str, pattern: str, names: Sequence[str]) -> None:
        if self.names is None and not self.elsewhere:
            raise ValueError(
                f"{setting} has the pattern {pattern!r}, but the tensors have no names: pass the "
                "model or its named_parameters() in PyTorch, or a dict in NumPy"
            )
        if self.unmatched == "ignore":
            return
        containing = [name for name in names if pattern.strip("*.") in name]
        near = containing[:5] or difflib.get_close_matches(pattern, names, n=5, cutoff=0)
        message = f"{setting} pattern {pattern!r} matches no tensor"
        if self.part is not None:
            message += " in its part of the partition"
        if containing and "*" not in pattern:
            message += f" ('*.{pattern}' matches at any depth)"
        message += f". Near names: {', '.join(near)}"
        if self.unmatched == "raise":
            raise ValueError(message)
        warn(message)


UNKNOWN = Layout(())
"""The layout before the first step, or where a rule does not care. No pattern is checked."""

PLACEHOLDER = Layout((None,))
"""The layout where there are no tensors, because orbax and some kernels refuse arrays of size 0."""


def compile_pattern(pattern: str) -> Callable[[str], bool]:
    """Return a function that checks if `pattern` matches a name, or a module that contains it."""
    globs = re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}")
    return lambda name: bool(globs.match(name)) or f"{name}.".startswith(f"{pattern}.")


def strip_wrappers(names: Sequence[str]) -> tuple[str, ...]:
    """Return the names as they would be without any wrapper around the model."""
    bare = [".".join(part for part in name.split(".") if part not in _WRAPPERS) for name in names]
    # A model may have a child of its own called `module`, but DDP's prefix is on every name.
    while bare and all(name.startswith("module.") for name in bare):
        bare = [name.removeprefix("module.") for name in bare]
    return tuple(bare)


def find_unique(keys: Iterable[Hashable]) -> tuple[list[int], list[int]]:
    """Return where each distinct key first appears, and for every key its index among those."""
    index_of: dict[Hashable, int] = {}
    first_positions: list[int] = []
    indices = []
    for position, key in enumerate(keys):
        if key not in index_of:
            index_of[key] = len(first_positions)
            first_positions.append(position)
        indices.append(index_of[key])
    return first_positions, indices


def check_stacked(patterns: object) -> tuple[str, ...]:
    """Check an adapter's `stacked` argument."""
    return _settings.patterns("stacked", patterns)


def slice_names(name: str, length: int) -> list[str]:
    return [f"{name}[{row}]" for row in range(length)]


class Stacks:
    """Splits the tensors that `patterns` match along their first axis.

    Attributes:
        whole: The layout of the tensors as the model has them.
        layout: The layout that rules get, in which each slice is a tensor.
        lengths: The number of slices in each stack, by the stack's position in `whole`.
    """

    def __init__(self, whole: Layout, patterns: Sequence[str]) -> None:
        self.whole = whole
        self.lengths: dict[int, int] = {}
        for position in sorted({i for text in patterns for i in whole.select("stacked", text)}):
            if (shape := whole.shapes[position]) == ():
                raise ValueError(
                    f"stacked matches {whole.describe(position)}, which has no axis to count "
                    "layers: give patterns that match only the stacked tensors"
                )
            if shape is not None and shape[0]:
                self.lengths[position] = shape[0]
        self.layout = self._sliced_layout() if self.lengths else whole

    def split(
        self, items: Sequence[T], slices_of: Callable[[int, T], Sequence[S]] | None = None
    ) -> list[T | S]:
        """Turn an item for each whole tensor into one for each tensor of `layout`.

        `slices_of` takes a stack's position and its item. Without that function, or if the item is
        None, each slice gets the item itself.
        """
        spread: list[T | S] = []
        for position, item in enumerate(items):
            if position in self.lengths and slices_of is not None and item is not None:
                spread += slices_of(position, item)
            else:
                spread += [item] * self.lengths.get(position, 1)
        return spread

    def join(self, items: Sequence[T], join: Callable[[Sequence[T]], T]) -> list[T]:
        """Undo `spread`. `join` takes the items of one stack's slices."""
        if not self.lengths:
            return list(items)
        return [
            join(items[span.start : span.stop]) if position in self.lengths else items[span.start]
            for position, span in enumerate(self._spans())
        ]

    def _spans(self) -> list[range]:
        """Return each whole tensor's positions in `layout`."""
        sizes = (self.lengths.get(position, 1) for position in range(len(self.whole.shapes)))
        starts = itertools.accumulate(sizes, initial=0)
        return [range(start, stop) for start, stop in itertools.pairwise(starts)]

    def _sliced_layout(self) -> Layout:
        whole, lengths, spans = self.whole, self.lengths, self._spans()
        assert whole.names is not None
        shapes = [s[1:] if s and i in lengths else s for i, s in enumerate(whole.shapes)]
        names = self.split(whole.names, lambda i, name: slice_names(name, lengths[i]))
        # A stack's name is an alias of its slices, so that a pattern for the stack matches them.
        aliases = [*whole.aliases, *((whole.names[i], i) for i in lengths)]
        return whole._replace(
            shapes=tuple(self.split(shapes)),
            names=tuple(names),
            aliases=tuple((name, position) for name, i in aliases for position in spans[i]),
            output_axes=whole.output_axes and tuple(self.split(whole.output_axes)),
            opaque_shards=tuple(position for i in whole.opaque_shards for position in spans[i]),
        )
