"""Finding this rank's part of each gradient, and which ranks hold the rest."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from clipcore._layout import Layout
from clipcore._sharded import Group, Sharding, Split
from clipcore_torch._parameters import Listed


class Shard(NamedTuple):
    """One tensor of the whole model, as this rank holds it."""

    weight: Tensor
    grad: Tensor | None
    name: str | None
    shape: tuple[int, ...]
    split: Split
    groups: Sequence[Group] = ()
    aliases: Sequence[str] = ()


def is_dtensor(tensor: Tensor | None) -> bool:
    # Whoever has a DTensor has imported its module, which is slow to load.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_flat(param: Tensor) -> bool:
    return hasattr(param, "_fsdp_flattened")


def any_sharded(params: Sequence[Tensor]) -> bool:
    if not (dist.is_available() and dist.is_initialized()):
        return False
    return any(is_dtensor(param) or is_flat(param) for param in params)


def find_shards(found: Listed, process_group: Any) -> tuple[list[Shard], Layout, Sharding]:
    _match_placements([param for param in found.params if is_dtensor(param)])
    flat = _flat_shards(found.modules) if any(map(is_flat, found.params)) else {}
    stages, shards = process_group, []
    for position, param in enumerate(found.params):
        name = found.names[position] if found.names else None
        aliases = [alias for alias, slot in found.aliases if slot == position]
        own = Shard(param, param.grad, name, tuple(param.shape), {}, (), aliases)
        if id(param) in flat:
            shards += flat[id(param)]
        elif is_flat(param):
            raise ValueError(
                "these are FSDP's flat shards, whose process group only the wrapped module knows: "
                "pass the module itself, as in clip(model) or attach(optimizer, model=model)"
            )
        else:
            shards.append(_local(own) if is_dtensor(param) else own)

    groups = list(dict.fromkeys(group for shard in shards for group in shard.groups))
    if stages is not None:
        _check_disjoint(stages, groups)
    names = [shard.name for shard in shards if shard.name is not None]
    layout = Layout(
        tuple(shard.shape for shard in shards),
        tuple(names) if len(names) == len(shards) else None,
        tuple((alias, i) for i, shard in enumerate(shards) for alias in shard.aliases),
        outputs_first=True,
    )
    return shards, layout, Sharding([shard.split for shard in shards], groups, stages)


def _check_disjoint(stages: Any, groups: Sequence[Any]) -> None:
    across = set(dist.get_process_group_ranks(stages))
    if any(len(across & set(dist.get_process_group_ranks(group))) > 1 for group in groups):
        raise ValueError(
            "process_group is for ranks that hold different tensors, such as pipeline stages, but "
            "some of its ranks share DTensors or FSDP shards, which would be counted twice. Those "
            "are found without it"
        )


def _local(whole: Shard) -> Shard:
    param: Any = whole.weight
    grad: Any = whole.grad
    mesh = param.device_mesh
    is_member = mesh.get_coordinate() is not None
    dims = [dim for dim in range(mesh.ndim) if is_member and mesh.size(dim) > 1]
    # Not is_shard(), which is False for the strided shards of FSDP2 with tensor parallelism.
    cut = [dim for dim in dims if not param.placements[dim].is_replicate()]
    return whole._replace(
        weight=param.to_local(),
        grad=None if grad is None else grad.to_local(),
        split={mesh.get_group(dim): param.placements[dim].dim % param.ndim for dim in cut},
        groups=[mesh.get_group(dim) for dim in dims],
    )


def _match_placements(params: Sequence[Any]) -> None:
    """Lay each gradient out like its parameter, as the optimizer would have to."""
    from_params = [p for p in params if p.grad is not None and p.grad.placements != p.placements]
    if not from_params:
        return
    from torch.distributed.tensor import DTensor, Partial, Replicate

    # Partial sums share one collective for each group and dtype.
    sums = (Partial("sum"), Partial("avg"))
    buckets: dict[tuple[Any, ...], list[Tensor]] = {}
    for param in from_params:
        grad, mesh = param.grad, param.device_mesh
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
        joined = torch.cat([member.reshape(-1) for member in members])
        dist.all_reduce(joined, group=group)
        for member, part in zip(members, joined.split([m.numel() for m in members]), strict=True):
            member.copy_(part.view_as(member))
    for param in from_params:
        param.grad = param.grad.redistribute(placements=param.placements)


def _flat_shards(modules: Sequence[nn.Module]) -> dict[int, list[Shard]]:
    """For the id of each parameter that FSDP1 shows, the original tensors behind it.

    FSDP1 has no public way to ask this, so its private attributes are read here and only here.
    """
    from torch.distributed.fsdp import FullyShardedDataParallel

    found: dict[int, list[Shard]] = {}
    for prefix, unit in (pair for module in modules for pair in module.named_modules()):
        handle: Any = unit._handle if isinstance(unit, FullyShardedDataParallel) else None
        if handle is None:
            continue
        flat, is_cut = handle.flat_param, handle.uses_sharded_strategy
        groups = [g for g in (handle.process_group, getattr(unit, "_inter_node_pg", None)) if g]
        split: Split = {handle.process_group: None} if is_cut else {}
        for index, (name, shape) in enumerate(zip(flat._fqns, flat._shapes, strict=True)):
            if handle._use_orig_params:
                owner = flat._params[index]
                weight, grad = owner, owner.grad
            else:
                owner, info = flat, flat._shard_param_infos[index]
                start = info.offset_in_shard or 0
                part = slice(start, start + (info.numel_in_shard or 0))
                weight, grad = flat[part], None if flat.grad is None else flat.grad[part]
            if not is_cut:
                weight, grad = weight.view(shape), None if grad is None else grad.view(shape)
            full_name = f"{prefix}.{name}".removeprefix(".")
            shard = Shard(weight, grad, full_name, tuple(shape), split, groups)
            found.setdefault(id(owner), []).append(shard)
    return found
