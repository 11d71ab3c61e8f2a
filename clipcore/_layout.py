"""What is known of the tensors before any value is: their names and shapes."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from clipcore import _names


class Layout(NamedTuple):
    shapes: tuple[tuple[int, ...] | None, ...]
    """None, for a tensor that has only ever been missing, fits any shape."""
    names: tuple[str, ...] | None = None
    aliases: tuple[tuple[str, int], ...] = ()
    """Further names of tied tensors, each with the tensor's position."""
    stable_names: bool = True
    """Whether saved state may be matched by name. TensorFlow renumbers its names on a rebuild."""
    outputs_first: bool = False
    elsewhere: tuple[str, ...] = ()
    """Names of the tensors on other pipeline stages, which a pattern may match instead."""

    def select(self, setting: str, pattern: str) -> set[int]:
        """The positions that `pattern` matches, of which there must be one."""
        named = [*((name, i) for i, name in enumerate(self.names or ())), *self.aliases]
        bare = _names.unwrapped([name for name, _ in named])
        named += [(name, position) for name, (_, position) in zip(bare, named, strict=True)]
        if found := _names.select(pattern, named):
            return found
        if _names.select(pattern, [(name, 0) for name in self.elsewhere]):
            return set()
        raise _names.no_match(setting, pattern, [*bare, *self.elsewhere])

    def describe(self, position: int) -> str:
        name = repr(self.names[position]) if self.names else f"at position {position}"
        return f"tensor {name}"

    def saved_names(self) -> tuple[str, ...] | None:
        """The names that identify the tensors in saved state, if they do."""
        if self.names is None or not self.stable_names:
            return None
        names = _names.unwrapped(self.names)
        return names if len(set(names)) == len(names) else None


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
