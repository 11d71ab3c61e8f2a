"""The private parts of PyTorch and other libraries that show how a tensor is sharded."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeVar, cast

import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")


def calling_object(kind: type[T] | tuple[type[T], ...], method: str | None = None) -> T | None:
    """The nearest `kind` that is running a method, or this `method`, further up the stack."""
    return next((owner for owner in method_owners(method) if isinstance(owner, kind)), None)


def method_owners(method: str | None) -> Iterator[object]:
    """The `self` of each running method, or of each of this name, the nearest first."""
    for frame in frames():
        if frame.f_code.co_varnames[:1] == ("self",) and method in (None, frame.f_code.co_name):
            yield frame.f_locals.get("self")


def frames() -> Iterator[FrameType]:
    """The adapter's one stack walk. Each use of it says why nothing else would do."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


# With hundreds of DTensors, their public accessors take longer than the clipping.


def local_parts(tensors: Sequence[Any], dtensors: tuple[type, ...]) -> list[Tensor | None]:
    return [cast(Any, t)._local_tensor if isinstance(t, dtensors) else t for t in tensors]


def descriptions(params: Sequence[Any], dtensors: tuple[type, ...]) -> list[object]:
    """They are equal for as long as the shapes, meshes and placements are."""
    return [cast(Any, p)._spec if isinstance(p, dtensors) else p.shape for p in params]


def has_misplaced_gradient(params: Sequence[Tensor], dtensors: tuple[type, ...]) -> bool:
    own: list[Any] = [param for param in params if isinstance(param, dtensors)]
    return any((g := p.grad) is not None and g._spec.placements != p._spec.placements for p in own)


def is_xla_shard(param: Tensor) -> bool:
    """torch_xla's FSDP holds its shards as plain tensors."""
    return bool(getattr(param, "_is_sharded", False))


def tensor_parallel_size(module: nn.Module) -> int:
    """Of a model from transformers, some of whose releases hold the shards as plain tensors."""
    return getattr(module, "_tp_size", None) or 1


# DeepSpeed is recognised here, so that its shards are never taken for whole tensors.


def deepspeed_class(module: str, name: str) -> tuple[type, ...]:
    """For `isinstance`. It is empty unless the program has imported DeepSpeed."""
    found = getattr(sys.modules.get(f"deepspeed.runtime.{module}"), name, None)
    return () if found is None else (found,)


def is_zero_partitioned(param: Tensor) -> bool:
    """Whether ZeRO takes the gradient away from this parameter."""
    return param.requires_grad and ("_hp_mapping" in vars(param) or "ds_id" in vars(param))


def zero_is_stepping_a_partition() -> bool:
    """Whether the caller runs inside a ZeRO optimizer that has more than one partition.

    ZeRO leaves no mark on the optimizer that it takes over, so only the stack can tell.
    """
    kind = deepspeed_class("base_optimizer", "ZeROOptimizer")
    outer: Any = calling_object(kind) if kind else None
    if outer is None:
        return False
    is_stage_3 = type(outer).__name__.endswith("Stage3")
    groups = outer.fp16_groups if is_stage_3 else outer._param_slice_mappings
    return len(groups) > 1 or dist.get_world_size(outer.dp_process_group) > 1


# FSDP1 has no public way to ask which tensors its flat shards hold.


def is_fsdp1_wrapper(module: nn.Module | None) -> bool:
    return hasattr(module, "_fsdp_wrapped_module")


def is_flattened(param: Tensor) -> bool:
    return hasattr(param, "_fsdp_flattened")


class FlatPiece(NamedTuple):
    """This rank's part of one of the model's original tensors."""

    owner: Tensor
    """The parameter that FSDP1 shows in its place."""
    name: str
    shape: tuple[int, ...]
    weight: Tensor
    grad: Tensor | None
    cut_by: dist.ProcessGroup | None
    groups: list[dist.ProcessGroup]


def flat_pieces(module: nn.Module) -> Iterator[FlatPiece]:
    from torch.distributed.fsdp import FullyShardedDataParallel

    for prefix, unit in module.named_modules():
        handle = unit._handle if isinstance(unit, FullyShardedDataParallel) else None
        if handle is None:
            continue
        flat = handle.flat_param
        cut_by = handle.process_group if handle.uses_sharded_strategy else None
        groups = [g for g in (handle.process_group, getattr(unit, "_inter_node_pg", None)) if g]
        for index, (name, shape) in enumerate(zip(flat._fqns, flat._shapes, strict=True)):
            owner: Tensor = flat
            weight: Tensor
            if handle._use_orig_params and flat._params is not None:
                owner = flat._params[index]
                weight = owner
                grad = owner.grad
            else:
                info = flat._shard_param_infos[index]
                start = info.offset_in_shard or 0
                part = slice(start, start + (info.numel_in_shard or 0))
                weight = flat[part]
                grad = None if flat.grad is None else flat.grad[part]
            if cut_by is None:
                weight = weight.view(shape)
                grad = None if grad is None else grad.view(shape)
            full_name = f"{prefix}.{name}".removeprefix(".")
            yield FlatPiece(owner, full_name, tuple(shape), weight, grad, cut_by, groups)
