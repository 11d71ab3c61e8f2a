"""Keeping what an optimizer does to the weights within a rule's bound.

The change is measured against a copy, so a step under the bound is the optimizer's own, bit for
bit, and a non-finite one can be undone. The tensors are bounded in batches, so an optimizer that
can step one batch at a time needs a copy of only that batch. For a tensor that a guard leaves
unchecked, a sample of its elements estimates the change without a copy.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from clipcore import Array
from clipcore._engine._step import UpdateOutcome
from clipcore._guard._tensor_parts import choose_sample
from clipcore._guard._unchecked_updates import UpdateSelection
from clipcore_torch._compute import without_numpy_warnings
from clipcore_torch._compute._copying import Scratch
from clipcore_torch._compute._internals import foreach_mul_
from clipcore_torch._compute._kernels import group_by_device_and_dtype, has_no_gaps
from clipcore_torch._params._tensors import StepTensors
from clipcore_torch._runtime import Runtime

_BATCHES = 8
"""A large model has about this many batches. Each costs a collective if the model is sharded."""
_SMALLEST_BATCH = 2**20
_SAMPLE_SIZE = 256


class UpdateBound:
    """One clipper's bound on one update, which several calls of `step` may make up.

    Call `copy_weights` before each of those calls, `apply` after each, and `finish` after the last.

    Attributes:
        batches: The positions of the weights to bound, batch by batch.
        was_bounded: After `finish`, a flag on the device that says if any weight was moved back.
        usages: After `finish`, and only with a selection, each tensor's change as a share of what
            the bound allows.
    """

    def __init__(
        self,
        runtime: Runtime,
        tensors: StepTensors,
        selection: UpdateSelection | None,
        scratch: Scratch,
    ) -> None:
        self.was_bounded: Array | float = 0.0
        self.usages: Array | None = None
        self._runtime = runtime
        self._tensors = tensors
        self._has_selection = selection is not None
        self._scratch = scratch
        self._is_finished = False
        self._copies: list[list[Tensor | None]] = []
        """One list for each batch that waits for `apply`, with a place for every weight."""

        rows = zip(tensors.weights, tensors.owners, tensors.layout.shapes, strict=True)
        measured = [weight if _can_move(param, shape) else None for weight, param, shape in rows]
        checked = measured
        sampled: list[Tensor | None] = []
        if selection is not None:
            flags = list(zip(measured, selection.checked, selection.sampled, strict=True))
            checked = [weight if is_checked else None for weight, is_checked, _ in flags]
            measured = [weight if any(either) else None for weight, *either in flags]
            bounded = runtime.resolved_rule.bounded
            sampled = [
                weight if checked[i] is None and i in bounded else None
                for i, weight in enumerate(measured)
            ]
        self._update = runtime.start_update(tensors, measured)
        self._weights = self._update.select_bounded(checked)
        self._samples = [
            (positions, take_sample(tensors.weights, positions, _SAMPLE_SIZE))
            for positions in group_by_device_and_dtype(sampled).values()
        ]
        for position, weight in enumerate(self._weights):
            if weight is not None and weight.layout != torch.strided:
                raise ValueError(
                    f"{tensors.layout.describe(position)} is itself sparse, so its update cannot "
                    "be bounded: exclude it. Dense weights with sparse gradients are fine"
                )
        self.batches = self._make_batches()

    def batch_numbers(self) -> dict[int, int]:
        """Map the id of each bounded parameter to the number of its batch."""
        owners = self._tensors.owners
        return {id(owners[i]): number for number, batch in enumerate(self.batches) for i in batch}

    @torch.no_grad()
    def copy_weights(self, params: Iterable[Tensor], *, only_with_gradients: bool = False) -> None:
        """Copy these parameters, before an optimizer moves them."""
        owners = self._tensors.owners
        stepped = set(map(id, params))
        self._copies = []
        # The batches hold however the optimizer steps, so all ranks reach the same collectives.
        batches = [[i for i in batch if id(owners[i]) in stepped] for batch in self.batches]
        positions = [i for batch in batches for i in batch]
        if only_with_gradients:
            positions = [i for i in positions if owners[i].grad is not None]
        all_copies = self._scratch.copy([self._weights[i] for i in positions])
        by_position = dict(zip(positions, all_copies, strict=True))
        for batch in filter(None, batches):
            copies: list[Tensor | None] = [None] * len(owners)
            for i in batch:
                copies[i] = by_position.get(i)
            self._copies.append(copies)

    def replace_weights(self, weights: list[Tensor]) -> None:
        """Follow an optimizer that may have given its weights new memory."""
        self._weights = list(weights)
        self._tensors = self._tensors._replace(weights=weights)

    def apply(self) -> None:
        """Move the copied weights back toward their copies, where they have gone too far."""
        while self._copies:
            with torch.no_grad(), without_numpy_warnings(self._tensors.ops):
                self._update.bound(self._weights, self._copies[0])
            del self._copies[0]

    def finish(self) -> None:
        """Count the update in the clipper's state. A second call does nothing."""
        if not self._is_finished:
            self._is_finished = True
            self._runtime.finish_update(self._tensors, self._update, self._keep_outcome)

    def _keep_outcome(self, outcome: UpdateOutcome) -> None:
        self.was_bounded = outcome.bounded[0]
        if self._has_selection:
            self.usages = self._update.uses(self._estimate_changes() if self._samples else None)

    def _estimate_changes(self) -> Array:
        """Estimate the norm of the change in this rank's part of each sampled weight."""
        weights = self._tensors.weights
        changes: list[Tensor | None] = [None] * len(weights)
        for positions, before in self._samples:
            plans = [choose_sample(weights[i].numel(), _SAMPLE_SIZE) for i in positions]
            change = take_sample(weights, positions, _SAMPLE_SIZE) - before
            parts = change.split([count for count, _ in plans])
            foreach_mul_(parts, [math.sqrt(stride) for _, stride in plans])
            for position, part in zip(positions, parts, strict=True):
                changes[position] = part
        return self._tensors.ops.kernels.rough_norms(changes)

    def _make_batches(self) -> list[list[int]]:
        """Divide the weights by the sizes of the whole tensors, so that all ranks agree."""
        by_owner: dict[int, list[int]] = {}
        for position, weight in enumerate(self._weights):
            if weight is not None:
                by_owner.setdefault(id(self._tensors.owners[position]), []).append(position)
        counts = self._tensors.layout.counts()
        sizes = [sum(counts[i] for i in positions) for positions in by_owner.values()]
        capacity = max(_SMALLEST_BATCH, sum(sizes) // _BATCHES, *sizes)
        batches: list[list[int]] = [[]]
        filled = 0
        for positions, size in zip(by_owner.values(), sizes, strict=True):
            if filled + size > capacity:
                batches.append([])
                filled = 0
            batches[-1] += positions
            filled += size
        return batches


def _can_move(param: Tensor, shape: object) -> bool:
    # Frozen, lazy and offloaded weights do not move, and the last two have no values to read.
    if param.grad is not None:
        return True
    return param.requires_grad and shape is not None and not param.is_meta


@torch.no_grad()
def take_sample(tensors: Sequence[Any], positions: Sequence[int], size: int) -> Tensor:
    """Return about `size` evenly spaced elements of each of the chosen tensors, in one vector."""
    views = []
    for tensor in (tensors[i] for i in positions):
        count, stride = choose_sample(tensor.numel(), size)
        dense = tensor if tensor.is_contiguous() or has_no_gaps(tensor) else tensor.contiguous()
        views.append(dense.as_strided((count,), (stride,)))
    return torch.cat(views)
