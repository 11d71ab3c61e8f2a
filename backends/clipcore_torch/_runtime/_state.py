"""Writing a state's arrays in place, where a captured CUDA graph expects to find them."""

import torch
from torch import Tensor

from clipcore._engine._state import State
from clipcore_torch._compute._internals import foreach_copy_


def overwrite(state: State, new: State) -> None:
    # On an accelerator, the arrays of one dtype share a kernel.
    by_dtype: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for old, array in zip(state.arrays(), new.arrays(), strict=True):
        if old is array:
            continue
        if not isinstance(old, Tensor):
            old[...] = array
        elif torch.compiler.is_compiling():
            old.copy_(array)
        else:
            by_dtype.setdefault(old.dtype, []).append((old, array))
    for pairs in by_dtype.values():
        foreach_copy_([old for old, _ in pairs], [array for _, array in pairs])


def can_overwrite(state: State, new: State) -> bool:
    mine, theirs = ([(a.shape, a.device) for a in each.arrays()] for each in (state, new))
    return mine == theirs


def with_arrays_of(old: State, new: State) -> State:
    """The description of `new`, such as its tensors' names, around the arrays of `old`."""
    arrays = iter(old.arrays())
    return new.map(lambda _: next(arrays))
