"""A sample of the learning rates or the losses that a log has beside its norms."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipcore._logs._numbers import number

_MOST_KEPT = 4096
_MOST_COLUMNS = 8


class Sampled(NamedTuple):
    """Values of another quantity, each with the index of the norm that it stands beside."""

    indices: NDArray[np.intp] = np.empty(0, np.intp)
    values: NDArray[np.float64] = np.empty(0)


class _Column:
    """Evenly spaced values of one column, with their positions in the log."""

    def __init__(self) -> None:
        self.seen = 0
        self.stride = 1
        self.kept: list[tuple[int, float]] = []


class Samples:
    """Samples the columns that hold one quantity. The one with the most values stands for all."""

    def __init__(self) -> None:
        self._columns: dict[str, _Column] = {}

    def add(self, key: str, position: int, value: object) -> None:
        if key not in self._columns and len(self._columns) < _MOST_COLUMNS:
            self._columns[key] = _Column()
        if (column := self._columns.get(key)) is None or value in ("", None):
            return
        column.seen += 1
        found = number(value) if column.seen % column.stride == 0 else None
        if found is not None and math.isfinite(found):
            column.kept.append((position, found))
            if len(column.kept) == _MOST_KEPT:
                del column.kept[::2]
                column.stride *= 2

    def by_norm(self, positions: NDArray[np.uint32], order: NDArray[np.intp]) -> Sampled:
        """Give each value to the nearest norm, and drop those whose norms were left out.

        Args:
            positions: Where each of the log's norms stands, from first to last.
            order: The norms that are kept, in the order of their steps.
        """
        columns = [column for column in self._columns.values() if column.kept]
        if not (columns and len(order)):
            return Sampled()
        places, values = np.transpose(max(columns, key=lambda column: column.seen).kept)
        after = np.minimum(np.searchsorted(positions, places), len(positions) - 1)
        before = np.maximum(after - 1, 0)
        nearest = np.where(places - positions[before] < positions[after] - places, before, after)
        indices = np.flatnonzero(np.isin(order, nearest))
        by_norm = dict(zip(nearest.tolist(), values.tolist(), strict=True))
        return Sampled(indices, np.array([by_norm[norm] for norm in order[indices].tolist()]))
