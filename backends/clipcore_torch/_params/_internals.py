"""The private parts of PyTorch and of other libraries that show how a tensor is sharded."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar, cast

import torch.distributed as dist
from torch import Tensor, nn

from clipcore._ops._ranks import Split
from clipcore_torch._params import Shard

T = TypeVar("T")

# The call stack


def frames() -> Iterator[FrameType]:
    """Yield the frames of the call stack, the innermost first.

    This is the adapter's only walk of the stack. Each use of it says why no public hook would do.
    """
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def method_owners(method: str | None) -> Iterator[object]:
    """Yield the `self` of each running method of this name, or of any name, the innermost first."""
    for frame in frames():
        if frame.f_code.co_varnames[:1] == ("self",) and method in (None, frame.f_code.co_name):
            yield frame.f_locals.get("self")


def calling_object(kind: type[T] | tuple[type[T], ...], method: str | None = None) -> T | None:
    """Return the innermost instance of `kind` that is running `method`, or any of its methods."""
    return next((owner for owner in method_owners(method) if isinstance(owner, kind)), None)


# DTensor. With hundreds of tensors, its public accessors take longer than the clipping does.


def dtensor_class() -> tuple[type, ...]:
    """Return `(DTensor,)` for `isinstance`, or `()` if the program has not imported it.

    Its module is slow to load, and no DTensor can exist before it has been loaded.
    """
    module = sys.modules.get("torch.distributed.tensor")
    return () if module is None else (module.DTensor,)


def to_local(tensors: Sequence[Any]) -> list[Any]:
    """Replace each DTensor in a list by this rank's part of it."""
    dtensor = dtensor_class()
    return [cast(Any, t)._local_tensor if isinstance(t, dtensor) else t for t in tensors]


def sharding_specs(params: Sequence[Any]) -> list[object]:
    """Return values that stay equal for as long as the shapes, meshes and placements do."""
    dtensor = dtensor_class()
    return [cast(Any, p)._spec if isinstance(p, dtensor) else p.shape for p in params]


def with_misplaced_gradients(params: Sequence[Tensor]) -> list[Any]:
    """Return the DTensors whose gradients have other placements than they have themselves."""
    dtensor = dtensor_class()
    with_grad: list[Any] = [p for p in params if isinstance(p, dtensor) and p.grad is not None]
    return [p for p in with_grad if p.grad._spec.placements != p._spec.placements]


# Libraries that hold shards as plain tensors


def is_xla_shard(param: Tensor) -> bool:
    """Return whether the parameter is a shard of torch_xla's FSDP."""
    return bool(getattr(param, "_is_sharded", False))


def tensor_parallel_size(module: nn.Module) -> int:
    """Return the number of ranks over which transformers has divided this model's tensors."""
    return getattr(module, "_tp_size", None) or 1


# DeepSpeed is recognised here, so that its shards are never mistaken for whole tensors.


def deepspeed_class(module: str, name: str) -> tuple[type, ...]:
    """Return a DeepSpeed class for `isinstance`, or `()` if the program has not imported it."""
    cls = getattr(sys.modules.get(f"deepspeed.runtime.{module}"), name, None)
    return () if cls is None else (cls,)


def is_zero_partitioned(param: Tensor) -> bool:
    """Return whether ZeRO takes the gradient away from this parameter."""
    return param.requires_grad and ("_hp_mapping" in vars(param) or "ds_id" in vars(param))


def zero_is_stepping_a_partition() -> bool:
    """Return whether the caller runs inside a ZeRO optimizer that has more than one partition.

    ZeRO leaves no mark on the optimizer that it takes over, so only the call stack shows this.
    """
    zero_class = deepspeed_class("base_optimizer", "ZeROOptimizer")
    zero: Any = calling_object(zero_class) if zero_class else None
    if zero is None:
        return False
    is_stage_3 = type(zero).__name__.endswith("Stage3")
    groups = zero.fp16_groups if is_stage_3 else zero._param_slice_mappings
    return len(groups) > 1 or dist.get_world_size(zero.dp_process_group) > 1


# FSDP1 has no public way to ask which tensors its flat shards hold.


def is_fsdp1_wrapper(module: nn.Module | None) -> bool:
    return hasattr(module, "_fsdp_wrapped_module")


def is_fsdp1_parameter(param: Tensor) -> bool:
    return hasattr(param, "_fsdp_flattened")


def fsdp1_shards(model: nn.Module) -> Iterator[Shard]:
    """Yield this rank's part of each of the original tensors that FSDP1 has flattened."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    for prefix, module in model.named_modules():
        handle = module._handle if isinstance(module, FullyShardedDataParallel) else None
        if handle is None:
            continue
        flat = handle.flat_param
        split: Split = {handle.process_group: None} if handle.uses_sharded_strategy else {}
        groups = [g for g in (handle.process_group, getattr(module, "_inter_node_pg", None)) if g]
        for index, (name, shape) in enumerate(zip(flat._fqns, flat._shapes, strict=True)):
            owner: Tensor = flat
            weight: Tensor
            if handle._use_orig_params and flat._params is not None:
                weight = owner = flat._params[index]
                grad = owner.grad
            else:
                info = flat._shard_param_infos[index]
                start = info.offset_in_shard or 0
                part = slice(start, start + (info.numel_in_shard or 0))
                weight = flat[part]
                grad = None if flat.grad is None else flat.grad[part]
            if not split:
                weight = weight.view(shape)
                grad = None if grad is None else grad.view(shape)
            full_name = f"{prefix}.{name}".removeprefix(".")
            yield Shard(owner, weight, grad, full_name, tuple(shape), split, groups)
