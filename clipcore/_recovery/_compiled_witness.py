"""What shows of a NaN's origin after a compiled step, which has no hooks."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clipcore._recovery._tensors import Places, Tensors
from clipcore._recovery._witness import Witness
from clipcore._types import Tensor


@dataclass(frozen=True)
class _FindNonfinite:
    reads: tuple[int, ...]

    def __call__(
        self, xp: Any, values: Mapping[int, Tensor], given: Any
    ) -> tuple[dict[int, Tensor], Any]:
        tests = (xp.isnan, xp.isinf)
        return {}, [xp.stack([xp.any(test(values[i])) for i in self.reads]) for test in tests]


class CompiledWitness(Witness):
    """Ask it before the weights go back. All processes must ask alike."""

    def __init__(
        self,
        tensors: Tensors,
        places: Places,
        losses: Sequence[float],
        *,
        has_loss_scale: bool,
        keeps_bad_gradients: bool,
    ) -> None:
        self.losses = losses
        self.has_loss_scale = has_loss_scale
        self.keeps_bad_gradients = keeps_bad_gradients
        self._tensors = tensors
        self._places = places

    def peaks_of_weights(self) -> Mapping[str | None, float]:
        return {self._module_at(i): peak for i, peak in self._bad_weights.items()}

    def modules_with_bad_moments(self) -> Sequence[str | None]:
        """Only a shape ties a moment to its weight, which is enough if that holds NaN too."""
        form_of = self._tensors.form_of
        shapes = {form_of(i)[0] for i in self._nonfinite(self._places.moments)}
        return [self._module_at(i) for i in self._bad_weights if form_of(i)[0] in shapes]

    @functools.cached_property
    def _bad_weights(self) -> dict[int, float]:
        return self._nonfinite(list(self._places.names))

    def _module_at(self, position: int) -> str | None:
        return self._places.names[position].rpartition(".")[0] or None

    def _nonfinite(self, positions: Sequence[int]) -> dict[int, float]:
        """Those that hold inf, and then those that hold NaN, so that the worse is kept."""
        if not positions:
            return {}
        found = self._tensors.run(_FindNonfinite(tuple(positions)), None)
        has_nan, has_inf = (self._tensors.to_host(flags).tolist() for flags in found)
        with_inf = {i: math.inf for i, flag in zip(positions, has_inf, strict=True) if flag}
        return with_inf | {i: math.nan for i, flag in zip(positions, has_nan, strict=True) if flag}
