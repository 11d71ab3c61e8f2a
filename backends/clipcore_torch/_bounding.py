"""Holding what an optimizer does to the weights within a rule's bound.

The change is measured against a copy, so a step under the bound is the optimizer's own, bit for
bit, and a bad one can be undone. PyTorch's optimizers treat each tensor on its own, so they step a
batch of tensors at a time, and only that batch is copied.
"""

import copy
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from clipcore._adapter import Update, UpdateOutcome
from clipcore_torch._call import Call
from clipcore_torch._cpu import copy_of
from clipcore_torch._ops import quietly

_BATCHES = 8
"""About how many a large model has. Each costs a collective if the model is sharded."""
_SMALLEST_BATCH = 2**20


class Bounding:
    """One clipper's part in one step of the optimizer.

    Args:
        start: Makes the core's `Update` from the weights.
        keep: Takes the outcome.
        find_weights: Finds `call.weights` again, which an optimizer may have replaced.
    """

    def __init__(
        self,
        call: Call,
        start: Callable[[list[Tensor | None]], Update],
        keep: Callable[[UpdateOutcome], None],
        find_weights: Callable[[], list[Tensor]],
    ) -> None:
        self._call, self._keep, self._find_weights = call, keep, find_weights
        pairs = zip(call.weights, call.owners, strict=True)
        trained = [w if p.requires_grad or p.grad is not None else None for w, p in pairs]
        with torch.no_grad(), quietly(call.ops):
            self._update = start(trained)
        self._weights = self._update.among(trained)
        for position, weight in enumerate(self._weights):
            if weight is not None and weight.layout != torch.strided:
                raise ValueError(
                    f"{call.layout.describe(position)} is itself sparse, so its update cannot be "
                    "bounded: exclude it. Dense weights with sparse gradients are fine"
                )
        self.batches = self._batched()
        self._copies: list[Tensor | None] = []
        self._when_bounded = self.finish

    def part(self, params: Iterable[Tensor], when_bounded: Callable[[], None]) -> "Bounding":
        """For one of several steps that make up the update. Call `finish` after the last."""
        own, part = set(map(id, params)), copy.copy(self)
        pairs = zip(self._weights, self._call.owners, strict=True)
        part._weights = [weight if id(owner) in own else None for weight, owner in pairs]
        part.batches, part._when_bounded = part._batched(), when_bounded
        return part

    def finish(self) -> None:
        with torch.no_grad(), quietly(self._call.ops):
            self._keep(self._update.finish())

    def copy_weights(self) -> None:
        """For an optimizer that steps all at once. `bound_all` follows its step."""
        self._copies = self._copied(range(len(self._weights)))

    def bound_all(self, *, is_in_place: bool) -> None:
        if not is_in_place:
            self._weights = list(self._find_weights())
        # In the same batches, so that all ranks reach the same collectives either way.
        for batch in self.batches:
            self._bound([old if i in batch else None for i, old in enumerate(self._copies)])
        self._copies = []
        self._when_bounded()

    def step_in_batches(self, optimizer: Optimizer) -> None:
        """Run the whole of a stock optimizer's step."""
        call, groups = self._call, optimizer.param_groups
        listed = [group["params"] for group in groups]
        number_of = {id(call.owners[i]): n for n, batch in enumerate(self.batches) for i in batch}
        members: list[list[list[Tensor]]] = [[[] for _ in groups] for _ in self.batches]
        for index, params in enumerate(listed):
            for param in params:
                members[number_of.get(id(param), 0)][index].append(param)
        try:
            for batch, by_group in zip(self.batches, members, strict=True):
                for group, params in zip(groups, by_group, strict=True):
                    group["params"] = params
                copies = self._copied(i for i in batch if call.owners[i].grad is not None)
                try:
                    type(optimizer).step(optimizer)
                finally:
                    self._bound(copies)
                del copies
        finally:
            for group, params in zip(groups, listed, strict=True):
                group["params"] = params
        self._when_bounded()

    def _batched(self) -> list[set[int]]:
        """By the sizes of whole tensors, so that all ranks agree."""
        call = self._call
        by_owner: dict[int, list[int]] = {}
        for position, weight in enumerate(self._weights):
            if weight is not None:
                by_owner.setdefault(id(call.owners[position]), []).append(position)
        counts = call.layout.counts()
        sizes = [sum(counts[i] for i in own) for own in by_owner.values()]
        room = max(_SMALLEST_BATCH, sum(sizes) // _BATCHES, *sizes)
        batches: list[set[int]] = [set()]
        filled = 0
        for own, size in zip(by_owner.values(), sizes, strict=True):
            if filled + size > room:
                batches.append(set())
                filled = 0
            batches[-1].update(own)
            filled += size
        return batches

    @torch.no_grad()
    def _copied(self, positions: Iterable[int]) -> list[Tensor | None]:
        copies: list[Tensor | None] = [None] * len(self._weights)
        for position in positions:
            if (weight := self._weights[position]) is not None:
                copies[position] = copy_of(weight)
        return copies

    def _bound(self, copies: list[Tensor | None]) -> None:
        with torch.no_grad(), quietly(self._call.ops):
            self._update.bound(self._weights, copies)
