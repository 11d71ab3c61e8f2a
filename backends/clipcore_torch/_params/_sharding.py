"""Finds this rank's part of each parameter and gradient, and the ranks that hold the rest.

A parameter can be sharded in three ways:

- A DTensor, from FSDP2 or tensor parallelism, describes its own sharding.
- FSDP1 flattens many tensors into one, and only the wrapped module knows how.
- The user can name plain tensors, such as experts, with `sharded={pattern: group}`.

Apart from these, `stages` is the user's `process_group`: ranks that hold different tensors, as the
stages of a pipeline do.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from clipcore._engine._layout import Layout, strip_wrappers
from clipcore._ops._ranks import Sharding, Split
from clipcore_torch._params import NamedParameters, Shard, _internals, whole_shard
from clipcore_torch._params._internals import is_fsdp1_parameter

T = TypeVar("T")
GroupsByName: TypeAlias = Sequence[tuple[str, dist.ProcessGroup]]

_CACHE = WeakIdKeyDictionary()
"""The latest layouts and shardings, each with its cache key, by the first parameter of a call.

The drop-in functions have no clipper to keep them in. Weak keys let a model's process groups be
freed with the model.
"""
_MAX_CACHE_ENTRIES = 4


class Shards(NamedTuple):
    """All tensors of a call. The lists hold this rank's parts. The rest is equal on all ranks."""

    owners: list[Tensor]
    weights: list[Tensor]
    grads: list[Tensor | None]
    layout: Layout
    sharding: Sharding


def is_distributed() -> bool:
    """Return whether this process has joined a process group."""
    return dist.is_available() and dist.is_initialized()


def is_dtensor(tensor: Tensor | None) -> bool:
    return isinstance(tensor, _internals.dtensor_class())


def local_part(tensor: Any) -> Tensor:
    """Return this rank's part of a DTensor. Any other tensor is returned as it is."""
    local: Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return local


def any_sharded(params: Sequence[Tensor]) -> bool:
    """Return whether any parameter is a DTensor or belongs to FSDP1."""
    return is_distributed() and any(is_dtensor(p) or is_fsdp1_parameter(p) for p in params)


def validate_sharded(sharded: Mapping[str, Any] | None) -> GroupsByName:
    """Return the user's `sharded` argument as pairs of a pattern and a process group."""
    if sharded is None:
        return []
    if not isinstance(sharded, Mapping) or not all(
        isinstance(pattern, str) and pattern and isinstance(group, dist.ProcessGroup)
        for pattern, group in sharded.items()
    ):
        raise TypeError(f"sharded must map name patterns to a process group each, got {sharded!r}")
    return list(sharded.items())


def find_shards(parameters: NamedParameters, stages: Any, sharded: GroupsByName) -> Shards:
    """Return this rank's parts of the parameters and their gradients, and how all are sharded."""
    params = parameters.params
    if misplaced := _internals.with_misplaced_gradients(params):
        _redistribute_gradients(misplaced)
    # Only the tensors are new at each step, and working out the rest takes ten times as long.
    names = parameters.names, parameters.aliases, parameters.other_names
    key = _internals.sharding_specs(params), names, stages, list(sharded)
    entries = _CACHE.get(params[0], [])
    for cached_key, layout, sharding in entries:
        if cached_key == key:
            grads = _internals.to_local([param.grad for param in params])
            return Shards(params, _internals.to_local(params), grads, layout, sharding)

    uses_fsdp1 = any(map(is_fsdp1_parameter, params))
    each = _describe_shards(parameters, stages, sharded, uses_fsdp1)
    if uses_fsdp1:  # Its shards are not the parameters themselves, so they are never cached.
        reason = "in FSDP1's flat shards: use FSDP2 (fully_shard), or unit_axis=None"
        return combine_shards(each, parameters, stages, reason)
    shards = combine_shards(each, parameters, stages)
    _CACHE[params[0]] = [(key, shards.layout, shards.sharding), *entries][:_MAX_CACHE_ENTRIES]
    return shards


def combine_shards(
    shards: Sequence[Shard], parameters: NamedParameters, stages: Any, opaque_reason: str = ""
) -> Shards:
    """Combine the descriptions of single tensors into a layout and a sharding for all of them.

    Args:
        opaque_reason: The end of the error message for a rule that must know along which axis a
            tensor is split, if that is unknown.
    """
    groups = list(dict.fromkeys(group for shard in shards for group in shard.groups))
    if stages is not None:
        _require_disjoint(stages, groups)
    names = [shard.name for shard in shards if shard.name is not None]
    sharding = Sharding([shard.split for shard in shards], groups, stages)
    layout = Layout(
        tuple(shard.shape for shard in shards),
        tuple(names) if len(names) == len(shards) else None,
        tuple((alias, i) for i, shard in enumerate(shards) for alias in shard.aliases),
        outputs_first=True,
        elsewhere=parameters.other_names,
        opaque_shards=sharding.cut_along_unknown_axis(),
        opaque_reason=opaque_reason,
    )
    owners = [shard.owner for shard in shards]
    weights = [shard.weight for shard in shards]
    return Shards(owners, weights, [shard.grad for shard in shards], layout, sharding)


def _describe_shards(
    parameters: NamedParameters, stages: Any, sharded: GroupsByName, uses_fsdp1: bool
) -> list[Shard]:
    """Return a shard for each parameter, or for each of the tensors that FSDP1 has put into it."""
    fsdp1_shards: dict[int, list[Shard]] = {}
    if uses_fsdp1:
        for module in parameters.modules:
            for shard in _internals.fsdp1_shards(module):
                fsdp1_shards.setdefault(id(shard.owner), []).append(shard)

    named_groups: dict[int, dist.ProcessGroup] = {}
    if sharded:
        # With stages, a pattern may match only the tensors of other ranks.
        layout = parameters.layout()._replace(unmatched="raise" if stages is None else "ignore")
        for pattern, group in sharded:
            for position in layout.select("sharded", pattern):
                named_groups.setdefault(position, group)  # The first matching pattern counts.

    shards: list[Shard] = []
    find_split = functools.cache(_find_dtensor_split)  # Most tensors are placed alike.
    for position, param in enumerate(parameters.params):
        whole = whole_shard(parameters, position)
        if position in named_groups:
            shards.append(_split_over_group(whole, named_groups[position]))
        elif id(param) in fsdp1_shards:
            shards += fsdp1_shards[id(param)]
        elif is_fsdp1_parameter(param):
            raise ValueError(
                "these are FSDP's flat shards, whose process group only the wrapped module knows: "
                "pass the module itself, as in clip(model) or attach(optimizer, model=model)"
            )
        elif is_dtensor(param):
            dtensor: Any = param
            weight, grad = _internals.to_local([param, whole.grad])
            split, groups = find_split(dtensor.device_mesh, dtensor.placements, len(whole.shape))
            shards.append(whole._replace(weight=weight, grad=grad, split=split, groups=groups))
        else:
            shards.append(whole)
    return shards


def _split_over_group(local: Shard, group: dist.ProcessGroup) -> Shard:
    """Treat a plain tensor as a part of all ranks' tensors, concatenated along their first axis."""
    if is_dtensor(local.weight) or is_fsdp1_parameter(local.weight):
        raise ValueError(
            f"sharded is for plain tensors, but {local.name!r} is a DTensor or FSDP shard, which "
            "is found without it: make the experts' ranks a dimension of its mesh"
        )
    first, *rest = local.shape or (1,)
    return local._replace(shape=(first * group.size(), *rest), split={group: 0}, groups=[group])


def _find_dtensor_split(mesh: Any, placements: Any, ndim: int) -> tuple[Split, list[Any]]:
    """Return the `split` and the `groups` of a DTensor's shard."""
    is_member = mesh.get_coordinate() is not None
    mesh_dims = [dim for dim in range(mesh.ndim) if is_member and mesh.size(dim) > 1]
    # `is_shard()` would be False for the strided shards of FSDP2 with tensor parallelism.
    sharded_dims = [dim for dim in mesh_dims if not placements[dim].is_replicate()]
    split: Split = {mesh.get_group(dim): placements[dim].dim % ndim for dim in sharded_dims}
    return split, [mesh.get_group(dim) for dim in mesh_dims]


def _redistribute_gradients(params: Sequence[Any]) -> None:
    """Give each DTensor's gradient the placements of its parameter, as the optimizer would have to.

    `redistribute` alone would take a collective for each gradient that is a partial sum. So those
    are reduced first, in one collective for each process group and dtype.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate

    partials = {Partial("sum"), Partial("avg")}
    buckets: dict[tuple[Any, torch.dtype], list[Tensor]] = {}
    for param in params:
        grad = param.grad
        mesh = param.device_mesh
        local = grad.to_local().clone() if partials & set(grad.placements) else grad.to_local()
        for dim, placement in enumerate(grad.placements):
            if placement == Partial("avg"):
                local.div_(mesh.size(dim))
            if placement in partials:
                buckets.setdefault((mesh.get_group(dim), local.dtype), []).append(local)
        placements = [Replicate() if p in partials else p for p in grad.placements]
        param.grad = DTensor.from_local(
            local, mesh, placements, run_check=False, shape=grad.shape, stride=grad.stride()
        )
    for (group, _), tensors in buckets.items():
        bucket = torch.cat([tensor.reshape(-1) for tensor in tensors])
        dist.all_reduce(bucket, group=group)
        for tensor, total in zip(tensors, bucket.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))
    for param in params:
        param.grad = param.grad.redistribute(placements=param.placements)


# Pipeline stages


def _require_disjoint(stages: Any, groups: Sequence[Any]) -> None:
    """Raise if two ranks of `stages` also share a tensor through one of `groups`."""
    stage_ranks = set(dist.get_process_group_ranks(stages))
    if any(len(stage_ranks & set(dist.get_process_group_ranks(group))) > 1 for group in groups):
        raise ValueError(
            "process_group is for ranks that hold different tensors, such as pipeline stages, but "
            "some of its ranks share DTensors or FSDP shards, which would be counted twice. Those "
            "are found without it"
        )


def set_up_stages(layout: Layout, stages: Any, set_up: Callable[[Layout], None]) -> tuple[str, ...]:
    """Call `set_up` with a layout that also knows the other stages' names, and return all names.

    This is a collective. If `set_up` raises a `ValueError` on one rank, all ranks raise.
    """
    local_names = [*(layout.names or ()), *(alias for alias, _ in layout.aliases)]
    local_names += [*strip_wrappers(local_names), *layout.elsewhere]
    all_names = tuple(name for names in _all_gather(local_names, stages) for name in names)
    local_error = None
    try:
        set_up(layout._replace(elsewhere=all_names))
    except ValueError as error:
        local_error = error
    for remote_error in _all_gather(local_error, stages):
        if remote_error is not None:
            raise local_error or remote_error
    return all_names


def _all_gather(value: T, group: Any) -> list[T]:
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values
