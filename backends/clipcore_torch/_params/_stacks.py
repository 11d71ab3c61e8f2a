"""Stacked tensors, such as fused experts, as views of their slices."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from clipcore._engine._stacks import Stacks
from clipcore._ops._ranks import Split
from clipcore_torch._compute._ops import all_reduce, sharded_ops
from clipcore_torch._params._sharding import is_dtensor
from clipcore_torch._params._tensors import StepTensors

_MOST_KNOWN = 2
"""An engine's gradients and its master weights may be cut differently."""


class Slicer:
    """All ranks must call it alike: the first call for a layout may be a collective."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self.patterns = patterns
        self._known: list[tuple[object, Stacks, dict[int, Any]]] = []

    def sliced(self, tensors: StepTensors) -> StepTensors:
        if not self.patterns:
            return tensors
        stacks, held = self._plan(tensors)

        def slices_of(position: int, local: Tensor) -> Sequence[Tensor]:
            if local.layout != torch.strided:
                raise ValueError(
                    f"{stacks.whole.describe(position)} or its gradient is sparse, and so cannot "
                    "be stacked: leave it out of those patterns"
                )
            shape = stacks.whole.shapes[position] or ()
            return _slices(local.detach(), shape, held.get(position))

        weights: list[Any] = stacks.spread(tensors.weights, slices_of)
        own = tensors._replace(
            grads=stacks.spread(tensors.grads, slices_of),  # type: ignore[arg-type]
            weights=weights,
            layout=stacks.layout,
            owners=stacks.spread(tensors.owners),
        )
        if tensors.sharding is None:
            return own
        splits: list[Split] = stacks.spread(
            tensors.sharding.splits, lambda i, split: [_of_a_slice(split)] * stacks.lengths[i]
        )
        sharding = tensors.sharding._replace(splits=splits)
        return own._replace(ops=sharded_ops(own.device, sharding, weights), sharding=sharding)

    def _plan(self, tensors: StepTensors) -> tuple[Stacks, dict[int, Any]]:
        key = tensors.layout, tensors.sharding
        for known_key, stacks, held in self._known:
            if known_key == key:
                return stacks, held
        layout = tensors.layout
        has_stages = tensors.sharding is not None and tensors.sharding.stages is not None
        # A pipeline stage may have none of them, and a run may lose those that it had.
        may_lack = has_stages or bool(self._known)
        stacks = Stacks(layout._replace(unmatched="ignore") if may_lack else layout, self.patterns)
        stacks.layout = stacks.layout._replace(unmatched=layout.unmatched)
        held = {i: part for i in stacks.lengths if (part := _held(tensors, i)) is not None}
        self._known = [(key, stacks, held), *self._known][:_MOST_KNOWN]
        return stacks, held


def _held(tensors: StepTensors, position: int) -> list[int] | int | None:
    """Which slices this rank has, or in a flat shard its first element. None if it has all."""
    split = {} if tensors.sharding is None else tensors.sharding.splits[position]
    owner: Any = tensors.owners[position]
    local = tensors.weights[position]
    shape = tensors.layout.shapes[position] or ()
    if is_dtensor(owner):
        return _rows_of_a_dtensor(owner) if 0 in split.values() else None
    if not split:
        return None if local.shape == shape else 0  # An engine's masters are flat.
    ((group, axis),) = split.items()
    rank = dist.get_rank(group)  # type: ignore[arg-type]
    if axis == 0:
        return list(range(rank * len(local), (rank + 1) * len(local)))
    sizes = torch.zeros(dist.get_world_size(group), dtype=torch.int64)  # type: ignore[arg-type]
    sizes[rank] = local.numel()
    return int(torch.as_tensor(all_reduce(sizes.to(tensors.device), group, "sum"))[:rank].sum())


def _rows_of_a_dtensor(param: Any) -> list[int]:
    """Row numbers that are cut as the tensor is show which it has, also for strided shards."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = [
        each if not each.is_replicate() and each.dim % param.ndim == 0 else Replicate()
        for each in param.placements
    ]
    numbers = torch.arange(len(param), device=param.device)
    cut = distribute_tensor(numbers, param.device_mesh, placements, src_data_rank=None)
    rows: list[int] = cut.to_local().tolist()
    return rows


def _slices(local: Tensor, shape: tuple[int, ...], held: list[int] | int | None) -> list[Tensor]:
    """A slice that other ranks hold is an empty shard here."""
    if held is None:
        return list(local.unbind())
    if isinstance(held, int):
        size = math.prod(shape[1:])
        edges = [max(row * size - held, 0) for row in range(1, shape[0])]
        return list(local.view(-1).tensor_split(edges))
    own = dict(zip(held, local.unbind(), strict=True))
    empty = local.new_empty((0, *local.shape[2:]))
    return [own.get(row, empty) for row in range(shape[0])]


def _of_a_slice(split: Split) -> Split:
    """A slice that one rank holds whole counts as cut along its own first axis."""
    return {group: axis and axis - 1 for group, axis in split.items()}
