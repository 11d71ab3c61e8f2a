"""The learning rate beside the norms. Only its trend matters, so a sample of it is enough."""

import math

import numpy as np
from numpy.typing import NDArray

from clipcore._logs._numbers import number

_MOST_KEPT = 4096
_POINTS = 200


class RateSamples:
    """Of a log's first column with a rate. A run with several groups has one trend for all."""

    def __init__(self) -> None:
        self._key: str | None = None
        self._seen = 0
        self._stride = 1
        self._kept: list[tuple[int, float]] = []

    def add(self, key: str, position: int, value: object) -> None:
        if self._key not in (None, key):
            return
        self._seen += 1
        rate = number(value) if self._seen % self._stride == 0 else None
        if rate is not None and 0 <= rate < math.inf:
            self._key = key
            self._kept.append((position, rate))
            if len(self._kept) == _MOST_KEPT:
                del self._kept[::2]
                self._stride *= 2

    def along(self, positions: NDArray[np.uint32], order: NDArray[np.intp]) -> NDArray[np.float64]:
        """At evenly spaced norms, from the first to the last. It is empty if the log has none."""
        if not (self._kept and len(order)):
            return np.empty(0)
        chosen = order[np.linspace(0, len(order) - 1, _POINTS).round().astype(int)]
        known, rates = np.transpose(self._kept)
        return np.asarray(np.interp(positions[chosen], known, rates))
