"""`StepTensors`, which holds everything about its tensors that one step needs.

The functions here build it from local or distributed parameters. `Slicer` then replaces each
stacked tensor, such as one that holds all experts of a layer, by views of its slices.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from clipcore import Array
from clipcore._engine._layout import UNKNOWN, Layout, Stacks
from clipcore._numerics import saturating_cast
from clipcore._ops import Ops
from clipcore._ops._ranks import Sharding, Split
from clipcore_torch._compute import (
    all_reduce,
    has_double_precision,
    select_ops,
    sharded_ops,
    uses_numpy,
)
from clipcore_torch._params import NamedParameters, get_gradients
from clipcore_torch._params._setup_checks import refuse_engines_parameters
from clipcore_torch._params._sharding import GroupsByName, Shards, find_shards, is_dtensor

_CPU = torch.device("cpu")


class StepTensors(NamedTuple):
    """This rank's parts of the gradients and weights, with the `Ops` that suit them."""

    ops: Ops
    device: torch.device
    """The device of the statistics and of the clipper's state."""
    grads: list[Tensor | None]
    weights: list[Tensor]
    layout: Layout
    """The names and shapes of the whole tensors."""
    owners: list[Tensor]
    """The parameter that an optimizer has for each weight. A shard or a slice is not one itself."""
    sharding: Sharding | None = None

    def without_gradients(self) -> "StepTensors":
        return self._replace(grads=[None] * len(self.grads))


def local_tensors(parameters: NamedParameters, *, with_layout: bool) -> StepTensors:
    """Return the tensors for parameters that this process holds whole."""
    if not torch.compiler.is_compiling():
        refuse_engines_parameters(parameters)
    layout = parameters.layout() if with_layout else UNKNOWN
    return whole_tensors(parameters.params, get_gradients(parameters.params), layout)


def whole_tensors(params: list[Tensor], grads: list[Tensor | None], layout: Layout) -> StepTensors:
    """Return the tensors for whole parameters whose gradients the caller already has."""
    device = _statistics_device(params)
    return StepTensors(select_ops(device), device, grads, params, layout, params)


@torch.no_grad()
def distributed_tensors(
    parameters: NamedParameters, process_group: Any, sharded: GroupsByName = ()
) -> StepTensors:
    """Return the tensors for parameters that are sharded, or are one stage of a pipeline."""
    if not parameters.params:  # A stage with nothing to clip must still join the collectives.
        parameters = NamedParameters([torch.zeros(0)], ["(none)"], [], [])
    return sharded_tensors(find_shards(parameters, process_group, sharded))


def sharded_tensors(shards: Shards) -> StepTensors:
    """Return the tensors for shards that the caller has already found."""
    owners, weights, grads, layout, sharding = shards
    device = _statistics_device(weights)
    ops = sharded_ops(device, sharding, weights)
    return StepTensors(ops, device, grads, weights, layout, owners, sharding)


def _statistics_device(params: Sequence[Tensor]) -> torch.device:
    """Return the first accelerator that holds a parameter, or else the CPU."""
    for param in params:
        # An offloaded layer is on the meta device between its forward passes.
        if not (param.is_cpu or (param.is_meta and param.grad is None)):
            return param.device
    return _CPU


def norm_to_tensor(tensors: StepTensors, norm: Array) -> Tensor:
    """Return the norm as a 0-d tensor, in float32 unless a parameter is in double precision."""
    ops = tensors.ops
    is_double = has_double_precision(tensors.weights)
    if not uses_numpy(ops):
        dtype = ops.arrays.dtype if is_double else torch.float32
        return cast(Tensor, saturating_cast(ops.xp, norm, dtype)[0])
    numpy_dtype = np.float64 if is_double else np.float32
    in_range = norm if norm[0] < 1e38 else saturating_cast(ops.xp, norm, numpy_dtype)
    return torch.from_numpy(np.array(in_range[0], numpy_dtype))


def tensor_to_statistic(tensors: StepTensors, number: Tensor) -> Array:
    """Return `number` with shape (1,), in the array type, device and dtype of the statistics."""
    if uses_numpy(tensors.ops):
        return number.detach().reshape(1).cpu().double().numpy()
    return number.reshape(1).to(tensors.device, tensors.ops.arrays.dtype)


# Stacked tensors

_Location: TypeAlias = list[int] | int | None
"""Where this rank's part lies in a stacked tensor.

A list holds the indices of the rank's slices. An integer is the offset of a flat shard's first
element. None means that the rank has a part of every slice, or all of it, in the usual shape.
"""

_MAX_PLANS = 2
"""A DeepSpeed engine's gradients and its master weights may be sharded differently."""


class Slicer:
    """Lets the rules see each slice of a stacked tensor as a tensor of its own.

    All ranks must call it alike, because the first call for a layout may be a collective.

    Args:
        patterns: The user's `stacked` argument, which matches the names of the stacked tensors.
    """

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self.patterns = patterns
        self._plans: list[tuple[object, Stacks, dict[int, _Location]]] = []

    def slice_stacks(self, tensors: StepTensors) -> StepTensors:
        """Return `tensors` with views of the slices in place of each stacked tensor."""
        if not self.patterns:
            return tensors
        stacks, locations = self._plan(tensors)

        def slice_tensor(position: int, local: Any) -> Sequence[Tensor]:
            if local.layout != torch.strided:
                raise ValueError(
                    f"{stacks.whole.describe(position)} or its gradient is sparse, and so cannot "
                    "be stacked: leave it out of those patterns"
                )
            shape = stacks.whole.shapes[position] or ()
            return _unstack(local.detach(), shape, locations[position])

        def slice_split(position: int, split: Split) -> list[Split]:
            # A slice has one axis fewer. If each rank holds whole slices, the axis stays 0: one
            # rank has all of a slice's rows, and the others have none.
            shifted = {group: axis - 1 if axis else axis for group, axis in split.items()}
            return [shifted] * stacks.lengths[position]

        grads = stacks.split(tensors.grads, slice_tensor)
        weights = stacks.split(tensors.weights, slice_tensor)
        owners: list[Tensor] = stacks.split(tensors.owners)
        ops, sharding = tensors.ops, tensors.sharding
        if sharding is not None:
            sharding = sharding._replace(splits=stacks.split(sharding.splits, slice_split))
            ops = sharded_ops(tensors.device, sharding, weights)
        return StepTensors(ops, tensors.device, grads, weights, stacks.layout, owners, sharding)

    def _plan(self, tensors: StepTensors) -> tuple[Stacks, dict[int, _Location]]:
        """Return the stacked tensors and this rank's location in each, from a cache if possible."""
        key = tensors.layout, tensors.sharding
        for cached_key, stacks, locations in self._plans:
            if cached_key == key:
                return stacks, locations
        layout = tensors.layout
        has_stages = tensors.sharding is not None and tensors.sharding.stages is not None
        # A pipeline stage may have no stacked tensor, and a run may lose those that it had.
        if has_stages or self._plans:
            layout = layout._replace(unmatched="ignore")
        stacks = Stacks(layout, self.patterns)
        stacks.layout = stacks.layout._replace(unmatched=tensors.layout.unmatched)
        locations = {position: _locate(tensors, position) for position in stacks.lengths}
        self._plans = [(key, stacks, locations), *self._plans][:_MAX_PLANS]
        return stacks, locations


def _locate(tensors: StepTensors, position: int) -> _Location:
    """Find this rank's part of a stacked tensor. For a flat shard, that takes a collective."""
    split: dict[Any, int | None] = tensors.sharding.splits[position] if tensors.sharding else {}
    local = tensors.weights[position]
    if is_dtensor(owner := tensors.owners[position]):
        return _local_dtensor_rows(owner) if 0 in split.values() else None
    if not split:  # A DeepSpeed engine's master weights are flat even if they are whole.
        return None if local.shape == (tensors.layout.shapes[position] or ()) else 0
    ((group, axis),) = split.items()
    rank = dist.get_rank(group)
    if axis == 0:
        return list(range(rank * len(local), (rank + 1) * len(local)))
    sizes = torch.zeros(dist.get_world_size(group), dtype=torch.int64)
    sizes[rank] = local.numel()
    all_sizes = torch.as_tensor(all_reduce(sizes.to(tensors.device), group, "sum"))
    return int(all_sizes[:rank].sum())


def _local_dtensor_rows(param: Any) -> list[int]:
    """Return the indices of this rank's rows, by sharding all indices as the tensor is sharded.

    Unlike a formula for the offset, this also holds for strided shards.
    """
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = [
        p if not p.is_replicate() and p.dim % param.ndim == 0 else Replicate()
        for p in param.placements
    ]
    indices = torch.arange(len(param), device=param.device)
    sharded = distribute_tensor(indices, param.device_mesh, placements, src_data_rank=None)
    return cast(list[int], sharded.to_local().tolist())


def _unstack(local: Tensor, shape: tuple[int, ...], location: _Location) -> list[Tensor]:
    """Return this rank's part of each slice, which is empty if other ranks hold that slice."""
    if location is None:
        return list(local.unbind())
    if isinstance(location, int):
        slice_size = math.prod(shape[1:])
        edges = [max(row * slice_size - location, 0) for row in range(1, shape[0])]
        return list(local.view(-1).tensor_split(edges))
    local_slices = dict(zip(location, local.unbind(), strict=True))
    empty = local.new_empty((0, *local.shape[2:]))
    return [local_slices.get(row, empty) for row in range(shape[0])]
