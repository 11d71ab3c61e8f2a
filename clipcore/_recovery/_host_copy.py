"""Some of a run's `Tensors`, off the device."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clipcore._recovery._damage import Extent
from clipcore._recovery._room import Folder, on_disk, require_memory
from clipcore._recovery._tensors import Pieces, Tensors


class HostCopy:
    """It raises `OSError` if the disk is full, and `MemoryError` if the host's memory would be.

    Damage is judged for each of `groups`, as weights and moments have different sizes.
    """

    def __init__(self, tensors: Tensors, groups: Sequence[Sequence[int]], folder: Folder) -> None:
        positions = [position for group in groups for position in group]
        if folder is None:
            require_memory(size_of(tensors, positions))
            self.pieces = {i: _in_memory(tensors.pieces_of(i)) for i in positions}
        else:
            self.pieces = _in_a_file(tensors, positions, folder)
        self._extents = [_extent([self.pieces[i] for i in group]) for group in groups]

    def is_damaged_since(self, trusted: "HostCopy") -> bool:
        return any(map(Extent.is_damaged_since, self._extents, trusted._extents))


def size_of(tensors: Tensors, positions: Sequence[int]) -> int:
    return sum(tensors.form_of(position)[1] for position in positions)


def _in_memory(pieces: Pieces) -> Pieces:
    return pieces._replace(arrays=[np.array(array) for array in pieces.arrays])


def _in_a_file(tensors: Tensors, positions: Sequence[int], folder: Folder) -> dict[int, Pieces]:
    forms = {}

    def contents() -> Iterator[NDArray[np.uint8]]:
        for position in positions:
            arrays, form = tensors.pieces_of(position)
            forms[position] = [(array.dtype, array.shape) for array in arrays], form
            yield from (np.ravel(array).view(np.uint8) for array in arrays)

    mapped = iter(on_disk(contents(), folder))
    return {
        position: Pieces([next(mapped).view(dtype).reshape(shape) for dtype, shape in each], form)
        for position, (each, form) in forms.items()
    }


def _extent(saved: Sequence[Pieces]) -> Extent:
    """A peak for each tensor, however many pieces it is in."""
    floats = [pieces.arrays for pieces in saved if "float" in pieces.arrays[0].dtype.name]
    with np.errstate(all="ignore"):
        return Extent.of([float(np.max([*map(_peak, arrays)])) for arrays in floats])


def _peak(array: NDArray[Any]) -> float:
    """Without the copy that `abs` would make of it."""
    return float(np.abs([float(array.min()), float(array.max())]).max()) if array.size else 0.0
