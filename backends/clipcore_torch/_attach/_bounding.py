"""Holding what an optimizer does to the weights within a rule's bound.

The change is measured against a copy, so a step under the bound is the optimizer's own, bit for
bit, and a bad one can be undone. The tensors are bounded in batches, so an optimizer that can step
one batch at a time needs a copy of only that batch.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from clipcore_torch._attach._sample import Sample
from clipcore_torch._compute._ops import without_numpy_warnings
from clipcore_torch._compute._scratch import Scratch
from clipcore_torch._params._tensors import StepTensors
from clipcore_torch._runtime._runtime import Runtime

_BATCHES = 8
"""About how many a large model has. Each costs a collective if the model is sharded."""
_SMALLEST_BATCH = 2**20


class UpdateBound:
    """One clipper's bound on one update, which several calls of `step` may make up.

    Call `copy_weights` before each of those, `apply` after it, and `finish` after the last.
    """

    def __init__(self, runtime: Runtime, tensors: StepTensors, scratch: Scratch) -> None:
        self._scratch = scratch
        self._runtime = runtime
        self._tensors = tensors
        # Frozen, lazy and offloaded weights do not move, and the last two have no values to read.
        trained = [
            w
            if p.grad is not None or (p.requires_grad and shape is not None and not p.is_meta)
            else None
            for w, p, shape in zip(
                tensors.weights, tensors.owners, tensors.layout.shapes, strict=True
            )
        ]
        checked = trained
        sampled = []
        if (checklist := runtime.checklist) is not None:
            pairs = list(zip(trained, checklist.checked, checklist.sampled, strict=True))
            checked = [weight if is_checked else None for weight, is_checked, _ in pairs]
            trained = [weight if any(flags) else None for weight, *flags in pairs]
            sampled = [i for i, w in enumerate(trained) if w is not None and checked[i] is None]
        self._update = runtime.start_update(tensors, trained)
        self._weights = self._update.among(checked)
        sampled = [i for i in sampled if i in runtime.bound_rule.bounded]
        self._sample = Sample(tensors.weights, sampled) if sampled else None
        for position, weight in enumerate(self._weights):
            if weight is not None and weight.layout != torch.strided:
                raise ValueError(
                    f"{tensors.layout.describe(position)} is itself sparse, so its update cannot "
                    "be bounded: exclude it. Dense weights with sparse gradients are fine"
                )
        self._batches = self._batched()
        self._copies: list[list[Tensor | None]] = []
        """For each batch that waits for `apply`, a list with a place for every weight."""

    def has_several_batches(self) -> bool:
        return len(self._batches) > 1

    def batch_numbers(self) -> dict[int, int]:
        """By the id of each parameter that is bounded, the number of its batch."""
        owners = self._tensors.owners
        return {id(owners[i]): number for number, batch in enumerate(self._batches) for i in batch}

    @torch.no_grad()
    def copy_weights(self, params: Iterable[Tensor], *, only_with_gradients: bool = False) -> None:
        """Remember where these parameters are, before an optimizer moves them."""
        owners = self._tensors.owners
        stepped = set(map(id, params))
        self._copies = []
        # Batch by batch, however the optimizer steps, so that all ranks reach the same collectives.
        batches = [[i for i in batch if id(owners[i]) in stepped] for batch in self._batches]
        positions = [i for batch in batches for i in batch]
        if only_with_gradients:
            positions = [i for i in positions if owners[i].grad is not None]
        made = self._scratch.copies_of([self._weights[i] for i in positions])
        by_position = dict(zip(positions, made, strict=True))
        for batch in filter(None, batches):
            copies: list[Tensor | None] = [None] * len(owners)
            for i in batch:
                copies[i] = by_position.get(i)
            self._copies.append(copies)

    def follow_weights(self, weights: list[Tensor]) -> None:
        """For an optimizer that may have replaced its weights, and not just written to them."""
        self._weights = list(weights)
        self._tensors = self._tensors._replace(weights=weights)

    def apply(self) -> None:
        """Move the copied weights back toward their copies, where they have gone too far."""
        while self._copies:
            with torch.no_grad(), without_numpy_warnings(self._tensors.ops):
                self._update.bound(self._weights, self._copies[0])
            del self._copies[0]

    def finish(self) -> None:
        ops = self._tensors.ops
        estimates = None
        if self._sample is not None:
            with torch.no_grad(), without_numpy_warnings(ops):
                estimates = self._sample.change_norms(ops, self._tensors.weights)
        self._runtime.finish_update(self._tensors, self._update, estimates)

    def _batched(self) -> list[list[int]]:
        """The weights' positions, by the sizes of whole tensors, so that all ranks agree."""
        by_owner: dict[int, list[int]] = {}
        for position, weight in enumerate(self._weights):
            if weight is not None:
                by_owner.setdefault(id(self._tensors.owners[position]), []).append(position)
        counts = self._tensors.layout.counts()
        sizes = [sum(counts[i] for i in own) for own in by_owner.values()]
        room = max(_SMALLEST_BATCH, sum(sizes) // _BATCHES, *sizes)
        batches: list[list[int]] = [[]]
        filled = 0
        for own, size in zip(by_owner.values(), sizes, strict=True):
            if filled + size > room:
                batches.append([])
                filled = 0
            batches[-1] += own
            filled += size
        return batches
