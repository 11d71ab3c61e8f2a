"""Naming a log's steps, and holding sets of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clipcore._logs import Log


def step_name(log: Log, index: int) -> str:
    if log.steps is not None:
        return f"step {log.steps[index]:,}"
    if log.in_epochs is not None:
        epochs, steps = log.in_epochs
        return f"epoch {epochs[index]:g} step {steps[index]:,}"
    return f"norm no. {index + 1:,}"


class Steps:
    """Some of a log's steps, in one bit each: a rule may clip millions."""

    def __init__(
        self, log: Log, chosen: NDArray[np.bool_], sizes: NDArray[np.float64], named: int
    ) -> None:
        self._log = log
        self._bits = np.packbits(chosen)
        indices = np.flatnonzero(chosen)
        self.count = len(indices)
        if self.count > named:
            indices = indices[np.argpartition(sizes[chosen], -named)[-named:]]
        self.largest = [step_name(log, index) for index in sorted(indices.tolist())]
        """The names of the `named` ones with the largest `sizes`, in the order of the log."""

    def columns(self) -> Iterator[tuple[str, NDArray[Any] | None]]:
        log = self._log
        indices = np.flatnonzero(np.unpackbits(self._bits))
        epochs, steps = log.in_epochs or (None, log.steps)
        yield "index", indices
        yield "step", None if steps is None else steps[indices]
        yield "epoch", None if epochs is None else epochs[indices]
