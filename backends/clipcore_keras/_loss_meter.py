"""The loss of one call of the train function, and logs that a skipped batch does not spoil.

Keras keeps only the epoch's running mean, which one NaN or huge batch spoils for all later ones.
So the loss's sums are set aside for each call, and added back after it unless it was skipped.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clipcore._types import Tensor
from clipcore_keras._tensors import Logs, ModelTensors


@dataclass(frozen=True)
class MetricSums:
    """A program that sets the sums aside if it is given nothing, and otherwise adds them back.

    Attributes:
        totals: The positions of the totals of the metrics that are named "loss".
        counts: The positions of their counts.
        others: The positions of all other metrics' variables.
        clipper_counts: The position of the clipper's counts.
        steps: Where those have the count of steps.
        skipped_steps: Where they have the count of skipped steps.
        skips_nonfinite: Whether the rule skips a step whose loss is NaN or inf.
    """

    totals: tuple[int, ...]
    counts: tuple[int, ...]
    others: tuple[int, ...]
    clipper_counts: int
    steps: int
    skipped_steps: int
    skips_nonfinite: bool

    @property
    def reads(self) -> Sequence[int]:
        return (*self.totals, *self.counts, *self.others, self.clipper_counts)

    def __call__(
        self, xp: Any, values: Mapping[int, Tensor], given: Any
    ) -> tuple[dict[int, Tensor], Any]:
        own = (*self.totals, *self.counts)
        total, count = (sum(values[i] for i in kind) for kind in (self.totals, self.counts))
        is_nonfinite = ~xp.isfinite(total) & self.skips_nonfinite
        if given is None:
            # An epoch's first batches stay in the sums until there is a better one to show.
            kept = {
                i: xp.where(is_nonfinite, xp.zeros_like(values[i]), values[i])
                for i in (*own, *self.others)
            }
            earlier = {**kept, self.clipper_counts: values[self.clipper_counts] * 1}
            return {**kept, **{i: xp.zeros_like(values[i]) for i in own}}, earlier

        since = values[self.clipper_counts] - given[self.clipper_counts]
        is_skipped = (since[self.steps] > 0) & (since[self.skipped_steps] >= since[self.steps])
        is_left_out = (is_nonfinite | is_skipped) & (sum(given[i] for i in self.counts) > 0)
        whole = {i: xp.where(is_left_out, given[i], given[i] + values[i]) for i in own}
        whole |= {i: xp.where(is_left_out, given[i], values[i]) for i in self.others}
        sums = [sum(whole[i] for i in kind) for kind in (self.totals, self.counts)]
        return whole, [total, count, *sums]


class LossMeter:
    def __init__(self, tensors: ModelTensors, sums: MetricSums) -> None:
        self._tensors = tensors
        self._sums = sums
        self._is_fed: bool | None = None if sums.totals else False
        """A `train_step` of the user's own may leave the metrics named "loss" alone."""

    def measure(self, run_steps: Callable[[], Logs]) -> tuple[Logs, tuple[Tensor, Tensor] | None]:
        """Returns the logs with the epoch's mean loss, and the call's own total and count."""
        if self._is_fed is False:
            return run_steps(), None
        tensors = self._tensors
        earlier = tensors.run(self._sums, None)
        try:
            logs = run_steps()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # A step that failed on JAX took the arrays.
                tensors.run(self._sums, earlier)
            raise
        sums = tensors.summed_over_processes(tensors.run(self._sums, earlier))
        total, count, epochs_total, epochs_count = sums
        if self._is_fed is None:
            self._is_fed = bool(tensors.to_host(count) > 0)
        if self._is_fed and isinstance(logs, dict) and "loss" in logs:
            logs = {**logs, "loss": epochs_total / epochs_count}
        return logs, (total, count)
