"""What is known of the tensors before any value is: shapes, and names for patterns to match."""

import difflib
import fnmatch
import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from clipcore._errors import warn

Shape: TypeAlias = tuple[int, ...] | None
"""None, for a tensor that has only ever been missing, fits any shape."""

# What torch.compile, FSDP, activation checkpointing and Lightning insert at any depth.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}


class Layout(NamedTuple):
    """A tensor is known by its position here, which is that of its gradient in each step."""

    shapes: tuple[Shape, ...]
    names: tuple[str, ...] | None = None
    aliases: tuple[tuple[str, int], ...] = ()
    """Further names of tied tensors, each with the tensor's position."""
    stable_names: bool = True
    """Whether saved state may be matched by name. TensorFlow renumbers its names on a rebuild."""
    outputs_first: bool = False
    """Whether weights have their output axis first, as in PyTorch."""
    output_axes: tuple[int | None, ...] | None = None
    """Each tensor's output axis, in a model that mixes conventions. None is for an unknown one."""
    elsewhere: tuple[str, ...] = ()
    """Names that a pattern may match instead: on other pipeline stages, or not trained yet."""
    unmatched: Literal["raise", "warn", "ignore"] = "raise"
    """What a pattern that matches nothing leads to. Once it has matched, its tensors may go."""
    identities: tuple[Hashable, ...] | None = None
    """What tells the tensors apart within one run, where names do not."""
    opaque_shards: tuple[int, ...] = ()
    """The tensors that are cut across ranks along an unknown axis."""
    opaque_reason: str = ""
    """Why that axis is unknown, and what to do about it."""
    whole_counts: tuple[int, ...] | None = None
    """How many elements each tensor has, where `shapes` are those of shards."""
    part: tuple[int, ...] | None = None
    """The only tensors that a rule has to do with, if it is inside a `partition`."""
    left_out: tuple[int, ...] | None = None
    """Tensors that an outer rule excludes. A pattern may match them, but they stay untouched."""

    def positions(self) -> Sequence[int]:
        return range(len(self.shapes)) if self.part is None else self.part

    def counts(self) -> Sequence[int]:
        return self.whole_counts or [math.prod(shape or ()) for shape in self.shapes]

    def is_placeholder(self) -> bool:
        return self.shapes == (None,) and self.names is None

    def select(self, setting: str, pattern: str) -> set[int]:
        """The positions that `pattern` matches."""
        if not self.shapes or self.is_placeholder():
            return set()
        given = [*((name, i) for i, name in enumerate(self.names or ())), *self.aliases]
        bare = zip(unwrapped([name for name, _ in given]), (i for _, i in given), strict=True)
        own = set(self.positions())
        matches = matcher(pattern)
        plain = [(name, i) for name, i in bare if i in own]
        found = {i for name, i in (*given, *plain) if i in own and matches(name)}
        if found or any(map(matches, self.elsewhere)):
            return found
        if self.names is None and not self.elsewhere:
            raise ValueError(
                f"{setting} has the pattern {pattern!r}, but the tensors have no names: pass the "
                "model or its named_parameters() in PyTorch, or a dict in NumPy"
            )
        if self.unmatched != "ignore":
            message = self._no_match(setting, pattern, [*(n for n, _ in plain), *self.elsewhere])
            if self.unmatched == "raise":
                raise ValueError(message)
            warn(message)
        return set()

    def describe(self, position: int) -> str:
        name = repr(self.names[position]) if self.names else f"at position {position}"
        return f"tensor {name}"

    def own_tensors(self) -> "Layout":
        """The names and shapes of `positions()` alone, as saved state lists them."""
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
        """The names that identify the tensors in saved state, if they do."""
        if self.names is None or not self.stable_names:
            return None
        names = unwrapped(self.names)
        return names if len(set(names)) == len(names) else None

    def _no_match(self, setting: str, pattern: str, names: Sequence[str]) -> str:
        containing = [name for name in names if pattern.strip("*.") in name]
        near = containing[:5] or difflib.get_close_matches(pattern, names, n=5, cutoff=0)
        where = "" if self.part is None else " in its part of the partition"
        hint = f" ('*.{pattern}' matches at any depth)" if containing and "*" not in pattern else ""
        return (
            f"{setting} pattern {pattern!r} matches no tensor{where}{hint}. "
            f"Near names: {', '.join(near)}"
        )


UNKNOWN = Layout(())
"""Before the tensors have been seen, or where the rule does not care. No pattern is checked."""

PLACEHOLDER = Layout((None,))
"""Stands in where there are no tensors, because orbax and some kernels refuse arrays of size 0."""


def matcher(pattern: str) -> Callable[[str], bool]:
    """Tells whether `pattern` matches a name, or a name above it."""
    globs = re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}")
    return lambda name: bool(globs.match(name)) or f"{name}.".startswith(f"{pattern}.")


def unwrapped(names: Sequence[str]) -> tuple[str, ...]:
    """The names as they are without any wrapper around the model."""
    bare = [".".join(part for part in name.split(".") if part not in _WRAPPERS) for name in names]
    # A model may have a child of its own called `module`; DDP's prefix is on every name.
    while bare and all(name.startswith("module.") for name in bare):
        bare = [name.removeprefix("module.") for name in bare]
    return tuple(bare)


def first_listings(keys: Iterable[Hashable]) -> tuple[list[int], list[int]]:
    """Where each distinct key first appears, and for every key which of those it is."""
    slots: dict[Hashable, int] = {}
    firsts: list[int] = []
    assigned = []
    for position, key in enumerate(keys):
        if key not in slots:
            slots[key] = len(firsts)
            firsts.append(position)
        assigned.append(slots[key])
    return firsts, assigned
