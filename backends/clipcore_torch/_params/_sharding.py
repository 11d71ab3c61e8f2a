"""Finding this rank's part of each gradient, and which ranks hold the rest."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from clipcore._engine._layout import Layout, unwrapped
from clipcore._ops._ranks import Sharding, Split
from clipcore_torch._params import _internals
from clipcore_torch._params._internals import flat_pieces, is_flattened
from clipcore_torch._params._parameters import NamedParameters

T = TypeVar("T")
GroupsByName: TypeAlias = Sequence[tuple[str, dist.ProcessGroup]]
_Cuts: TypeAlias = tuple[Split, list[dist.ProcessGroup]]


class Shard(NamedTuple):
    """One tensor of the whole model, as this rank holds it."""

    owner: Tensor
    """The parameter that stands for it."""
    weight: Tensor
    grad: Tensor | None
    name: str | None
    shape: tuple[int, ...]
    split: Split
    groups: Sequence[dist.ProcessGroup] = ()
    aliases: Sequence[str] = ()


class Shards(NamedTuple):
    """All of a call's tensors. The lists are this rank's parts, and the rest is equal on all."""

    owners: list[Tensor]
    weights: list[Tensor]
    grads: list[Tensor | None]
    layout: Layout
    sharding: Sharding


_CACHE = WeakIdKeyDictionary()
"""The last layouts and shardings, and what decided each, by a call's first parameter.

The drop-ins have no clipper to keep them in, and a weak key lets a model's process groups go.
"""
_MOST_CACHED = 4


def _dtensor_types() -> tuple[type, ...]:
    # Whoever has a DTensor has imported its module, which is slow to load.
    module = sys.modules.get("torch.distributed.tensor")
    return () if module is None else (module.DTensor,)


def is_dtensor(tensor: Tensor | None) -> bool:
    return isinstance(tensor, _dtensor_types())


def own_part(tensor: Any) -> Tensor:
    local: Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return local


def any_sharded(params: Sequence[Tensor]) -> bool:
    if not is_distributed():
        return False
    return any(is_dtensor(param) or is_flattened(param) for param in params)


def checked_groups(sharded: Mapping[str, Any] | None) -> GroupsByName:
    pairs = list(sharded.items()) if isinstance(sharded, Mapping) else []
    is_valid = all(isinstance(k, str) and k and isinstance(g, dist.ProcessGroup) for k, g in pairs)
    if not (sharded is None or (isinstance(sharded, Mapping) and is_valid)):
        raise TypeError(f"sharded must map name patterns to a process group each, got {sharded!r}")
    return pairs


def find_shards(found: NamedParameters, stages: Any, sharded: GroupsByName) -> Shards:
    """Only the tensors are new at each step. Working out the rest takes ten times as long."""
    params = found.params
    dtensors = _dtensor_types()
    if _internals.has_misplaced_gradient(params, dtensors):
        _match_placements([param for param in params if is_dtensor(param)])
    names = found.names, found.aliases, found.other_names
    key = _internals.descriptions(params, dtensors), names, stages, list(sharded)
    known = _CACHE.get(params[0], [])
    for known_key, layout, sharding in known:
        if known_key == key:
            grads = _internals.local_parts([param.grad for param in params], dtensors)
            weights = cast(list[Tensor], _internals.local_parts(params, dtensors))
            return Shards(params, weights, grads, layout, sharding)
    if any(map(is_flattened, params)):
        reason = "in FSDP1's flat shards: use FSDP2 (fully_shard), or unit_axis=None"
        flat = _flat_shards(found.modules)
        return joined(_each_shard(found, stages, sharded, flat), found, stages, reason)
    shards = joined(_each_shard(found, stages, sharded, {}), found, stages)
    _CACHE[params[0]] = [(key, shards.layout, shards.sharding), *known][:_MOST_CACHED]
    return shards


def joined(
    shards: Sequence[Shard], found: NamedParameters, stages: Any, why_opaque: str = ""
) -> Shards:
    """`why_opaque` ends the error of a rule that needs to know along which axis they are cut."""
    groups = list(dict.fromkeys(group for shard in shards for group in shard.groups))
    if stages is not None:
        _check_disjoint(stages, groups)
    names = [shard.name for shard in shards if shard.name is not None]
    sharding = Sharding([shard.split for shard in shards], groups, stages)
    layout = Layout(
        tuple(shard.shape for shard in shards),
        tuple(names) if len(names) == len(shards) else None,
        tuple((alias, i) for i, shard in enumerate(shards) for alias in shard.aliases),
        outputs_first=True,
        elsewhere=found.other_names,
        opaque_shards=sharding.cut_along_unknown_axis(),
        opaque_reason=why_opaque,
    )
    owners = [shard.owner for shard in shards]
    weights = [shard.weight for shard in shards]
    return Shards(owners, weights, [shard.grad for shard in shards], layout, sharding)


def as_whole(found: NamedParameters, position: int) -> Shard:
    """The parameter at `position`, as one that no other rank has a part of."""
    param = found.params[position]
    name = found.names[position] if found.names else None
    aliases = [alias for alias, slot in found.aliases if slot == position]
    return Shard(param, param, param.grad, name, tuple(param.shape), {}, (), aliases)


def _each_shard(
    found: NamedParameters, stages: Any, sharded: GroupsByName, flat: Mapping[int, list[Shard]]
) -> list[Shard]:
    named_groups = _groups_by_position(found, sharded, may_be_elsewhere=stages is not None)
    shards: list[Shard] = []
    cuts = functools.cache(_cuts)  # Most tensors are laid out alike.
    for position, param in enumerate(found.params):
        own = as_whole(found, position)
        if position in named_groups:
            shards.append(_one_of_several(own, named_groups[position]))
        elif id(param) in flat:
            shards += flat[id(param)]
        elif is_flattened(param):
            raise ValueError(
                "these are FSDP's flat shards, whose process group only the wrapped module knows: "
                "pass the module itself, as in clip(model) or attach(optimizer, model=model)"
            )
        else:
            shards.append(_local(own, cuts) if is_dtensor(param) else own)
    return shards


def _groups_by_position(
    found: NamedParameters, sharded: GroupsByName, *, may_be_elsewhere: bool
) -> dict[int, dist.ProcessGroup]:
    """The first pattern that matches counts."""
    if not sharded:
        return {}
    layout = found.layout()._replace(unmatched="ignore" if may_be_elsewhere else "raise")
    return {i: group for name, group in reversed(sharded) for i in layout.select("sharded", name)}


def _one_of_several(own: Shard, group: dist.ProcessGroup) -> Shard:
    """The whole is taken to be all ranks' tensors, joined along their first axis."""
    if is_dtensor(own.weight) or is_flattened(own.weight):
        raise ValueError(
            f"sharded is for plain tensors, but {own.name!r} is a DTensor or FSDP shard, which is "
            "found without it: make the experts' ranks a dimension of its mesh"
        )
    first, *rest = own.shape or (1,)
    return own._replace(shape=(first * group.size(), *rest), split={group: 0}, groups=[group])


def _check_disjoint(stages: Any, groups: Sequence[Any]) -> None:
    across = set(dist.get_process_group_ranks(stages))
    if any(len(across & set(dist.get_process_group_ranks(group))) > 1 for group in groups):
        raise ValueError(
            "process_group is for ranks that hold different tensors, such as pipeline stages, but "
            "some of its ranks share DTensors or FSDP shards, which would be counted twice. Those "
            "are found without it"
        )


def _local(whole: Shard, cuts: Callable[[Any, Any, int], _Cuts]) -> Shard:
    param: Any = whole.weight
    weight, grad = _internals.local_parts([param, whole.grad], _dtensor_types())
    split, groups = cuts(param.device_mesh, param.placements, len(whole.shape))
    return whole._replace(weight=cast(Tensor, weight), grad=grad, split=split, groups=groups)


def _cuts(mesh: Any, placements: Any, ndim: int) -> _Cuts:
    is_member = mesh.get_coordinate() is not None
    dims = [dim for dim in range(mesh.ndim) if is_member and mesh.size(dim) > 1]
    # Not is_shard(), which is False for the strided shards of FSDP2 with tensor parallelism.
    cut = [dim for dim in dims if not placements[dim].is_replicate()]
    split: Split = {mesh.get_group(dim): placements[dim].dim % ndim for dim in cut}
    return split, [mesh.get_group(dim) for dim in dims]


def _match_placements(params: Sequence[Any]) -> None:
    """Lay each gradient out like its parameter, as the optimizer would have to."""
    from_params = [p for p in params if p.grad is not None and p.grad.placements != p.placements]
    from torch.distributed.tensor import DTensor, Partial, Replicate

    # Partial sums share one collective for each group and dtype.
    sums = (Partial("sum"), Partial("avg"))
    buckets: dict[tuple[Any, ...], list[Tensor]] = {}
    for param in from_params:
        grad = param.grad
        mesh = param.device_mesh
        local = grad.to_local().clone() if set(sums) & set(grad.placements) else grad.to_local()
        for dim, placement in enumerate(grad.placements):
            if placement in sums:
                if placement == sums[1]:
                    local.div_(mesh.size(dim))
                buckets.setdefault((mesh.get_group(dim), local.dtype), []).append(local)
        placements = [Replicate() if each in sums else each for each in grad.placements]
        param.grad = DTensor.from_local(
            local, mesh, placements, run_check=False, shape=grad.shape, stride=grad.stride()
        )
    for (group, _), members in buckets.items():
        bucket = torch.cat([member.reshape(-1) for member in members])
        dist.all_reduce(bucket, group=group)
        for member, part in zip(members, bucket.split([m.numel() for m in members]), strict=True):
            member.copy_(part.view_as(member))
    for param in from_params:
        param.grad = param.grad.redistribute(placements=param.placements)


def _flat_shards(modules: Sequence[nn.Module]) -> dict[int, list[Shard]]:
    """For the id of each parameter that FSDP1 shows, the original tensors behind it."""
    found: dict[int, list[Shard]] = {}
    for piece in (piece for module in modules for piece in flat_pieces(module)):
        split: Split = {} if piece.cut_by is None else {piece.cut_by: None}
        found.setdefault(id(piece.owner), []).append(
            Shard(
                piece.owner, piece.weight, piece.grad, piece.name, piece.shape, split, piece.groups
            )
        )
    return found


def set_up_stages(layout: Layout, stages: Any, set_up: Callable[[Layout], None]) -> tuple[str, ...]:
    """Call `set_up` with all stages' names, and return those. A failure on one is one on all."""
    own = [*(layout.names or ()), *(alias for alias, _ in layout.aliases)]
    own += [*unwrapped(own), *layout.elsewhere]
    names = tuple(name for each in _gathered(own, stages) for name in each)
    failure = None
    try:
        set_up(layout._replace(elsewhere=names))
    except ValueError as error:
        failure = error
    for found in _gathered(failure, stages):
        if found is not None:
            raise failure or found
    return names


def _gathered(value: T, group: Any) -> list[T]:
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def is_distributed() -> bool:
    """Return whether this process has joined a process group."""
    return dist.is_available() and dist.is_initialized()
