"""Tensor names, and the patterns that select them."""

import difflib
import fnmatch
import re
from collections.abc import Sequence

# What torch.compile, FSDP, activation checkpointing and Lightning insert at any depth.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}


def unwrapped(names: Sequence[str]) -> tuple[str, ...]:
    """The names as they are without any wrapper around the model."""
    bare = [".".join(part for part in name.split(".") if part not in _WRAPPERS) for name in names]
    # A model may have a child of its own called `module`; DDP's prefix is on every name.
    while bare and all(name.startswith("module.") for name in bare):
        bare = [name.removeprefix("module.") for name in bare]
    return tuple(bare)


def select(pattern: str, names: Sequence[tuple[str, int]]) -> set[int]:
    """The positions with a name that `pattern` matches or lies under."""
    globs = re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}")
    return {
        position
        for name, position in names
        if globs.match(name) or f"{name}.".startswith(f"{pattern}.")
    }


def no_match(setting: str, pattern: str, names: Sequence[str]) -> ValueError:
    if not names:
        return ValueError(
            f"{setting} has the pattern {pattern!r}, but the tensors have no names: pass the "
            "model or its named_parameters() in PyTorch, or a dict in NumPy"
        )
    containing = [name for name in names if pattern.strip("*.") in name]
    near = containing[:5] or difflib.get_close_matches(pattern, names, n=5, cutoff=0)
    hint = f" ('*.{pattern}' matches at any depth)" if containing and "*" not in pattern else ""
    return ValueError(
        f"{setting} pattern {pattern!r} matches no tensor{hint}. Near names: {', '.join(near)}"
    )
