"""The loss of one call of the train function.

Keras keeps only the epoch's running mean, which one NaN or huge batch spoils for all later ones.
So its sums are set aside for each call, and added back after it.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clipcore._adapter import Tensor
from clipcore_keras._tensors import Logs, ModelTensors


@dataclass(frozen=True)
class _Exchange:
    """Given nothing, it sets the sums aside. Given those, it adds them back."""

    totals: tuple[int, ...]
    counts: tuple[int, ...]

    @property
    def reads(self) -> Sequence[int]:
        return (*self.totals, *self.counts)

    def __call__(
        self, xp: Any, values: Mapping[int, Tensor], given: Any
    ) -> tuple[dict[int, Tensor], Any]:
        if given is None:
            copies = {position: value * 1 for position, value in values.items()}
            return {position: xp.zeros_like(value) for position, value in values.items()}, copies
        whole = {position: given[position] + value for position, value in values.items()}
        kinds = (self.totals, self.counts)
        return whole, [sum(each[i] for i in kind) for each in (values, whole) for kind in kinds]


class LossMeter:
    """`totals` and `counts` are the positions of those variables of the metrics named "loss"."""

    def __init__(self, tensors: ModelTensors, totals: Sequence[int], counts: Sequence[int]) -> None:
        self._tensors = tensors
        self._exchange = _Exchange(tuple(totals), tuple(counts))
        self._is_fed: bool | None = None if totals else False
        """A `train_step` of the user's own may leave those metrics alone."""

    def measure(self, run_steps: Callable[[], Logs]) -> tuple[Logs, tuple[Tensor, Tensor] | None]:
        """Returns the logs as Keras would have had them, and the loss's total and count."""
        if self._is_fed is False:
            return run_steps(), None
        tensors = self._tensors
        earlier = tensors.run(self._exchange, None)
        try:
            logs = run_steps()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # A step that failed on JAX took the arrays.
                tensors.run(self._exchange, earlier)
            raise
        sums = tensors.summed_over_processes(tensors.run(self._exchange, earlier))
        total, count, epochs_total, epochs_count = sums
        if self._is_fed is None:
            self._is_fed = bool(tensors.to_host(count) > 0)
        if self._is_fed and isinstance(logs, dict) and "loss" in logs:
            logs = {**logs, "loss": epochs_total / epochs_count}
        return logs, (total, count)
