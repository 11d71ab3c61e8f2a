"""The private parts of PyTorch and of bitsandbytes that a guard depends on."""

import functools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree

T = TypeVar("T")

_BUFFERS = operator.attrgetter("_buffers")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def flatten(tree: object) -> tuple[list[Any], Any]:
    """The leaves of nested dicts, lists and tuples, and a description of the nesting."""
    if type(tree) is dict and all(type(value) is Tensor for value in tree.values()):
        return list(tree.values()), tuple(tree)  # The usual case, at a tenth of the cost.
    return _pytree.tree_flatten(tree)


def unflatten(leaves: list[Any], nesting: Any) -> Any:
    if isinstance(nesting, tuple):
        return dict(zip(nesting, leaves, strict=True))
    return _pytree.tree_unflatten(leaves, nesting)


def inner_tensors(tensor: Any) -> list[Any] | None:
    """What a subclass such as torchao's quantised state wraps. None for any other tensor."""
    if type(tensor) is Tensor or not hasattr(tensor, "__tensor_flatten__"):
        return None
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def blueprint_of(tensor: Any) -> Callable[[], Any]:
    """A function that makes an empty tensor of the same kind, and holds no reference to this."""
    if not isinstance(tensor, Tensor):  # A DTensor lists its mesh among its inner tensors.
        return lambda: tensor
    kind: Any = type(tensor)
    layout = tensor.shape, tensor.stride()
    if inner_tensors(tensor) is None:
        return functools.partial(
            torch.empty_strided, *layout, dtype=tensor.dtype, device=tensor.device
        )
    names, context = kind.__tensor_flatten__(tensor)
    return functools.partial(
        _wrapped,
        kind,
        {name: blueprint_of(getattr(tensor, name)) for name in names},
        context,
        layout,
    )


def _wrapped(kind: Any, inner: dict[str, Callable[[], Any]], context: Any, layout: Any) -> Any:
    return kind.__tensor_unflatten__(
        {name: make() for name, make in inner.items()}, context, *layout
    )


def restart_state(optimizer: Any, key: object) -> None:
    """Make the optimizer treat a parameter as one that it has never stepped."""
    if not hasattr(optimizer, "page_mng"):
        del optimizer.state[key]
        return
    # bitsandbytes never frees paged state. All of it starts at 0, but for its tables of codes.
    entry = optimizer.state[key]
    for name, value in entry.items():
        if not isinstance(value, Tensor):
            entry[name] = 0
        elif not name.startswith("qmap"):
            value.zero_()


def drop_gathered_weights(model: Any) -> None:
    """FSDP does not gather again what it has gathered, and would so miss a write to the shards."""
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    for module in () if fsdp is None else list(model.modules()):
        if hasattr(module, "_get_fsdp_state"):
            if module._get_fsdp_state()._training_state.name == "IDLE":
                module.reshard()
        elif isinstance(module, fsdp.FullyShardedDataParallel):
            handle, is_idle = module._handle, module.training_state.name == "IDLE"
            if handle and is_idle and handle.uses_sharded_strategy and not handle.needs_unshard():
                handle.reshard(True)
                handle.post_reshard()


def sums_gradients(model: nn.Module) -> bool:
    """Whether FSDP2 has been told to divide by something else than the number of ranks."""
    modules: Any = model.modules()
    states = [each._get_fsdp_state() for each in modules if hasattr(each, "_get_fsdp_state")]
    groups = [
        group
        for state in states
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    ]
    return any(getattr(group, "gradient_divide_factor", None) for group in groups)


def count_buffers(modules: Sequence[nn.Module]) -> int:
    return sum(map(len, map(_BUFFERS, modules)))


def scale_of(scaler: Any) -> Tensor | None:
    """A GradScaler's scale, on its device. The public `get_scale` waits for that."""
    return getattr(scaler, "_scale", None)


def hooks_of(module: nn.Module, kind: type[T]) -> list[T]:
    hooks = [hook for name in _HOOKS for hook in vars(module)[name].values()]
    return [hook for hook in hooks if isinstance(hook, kind)]


def without_hooks(attributes: dict[str, Any], kind: type) -> dict[str, Any]:
    """A module's attributes, with new dicts of forward hooks that lack those of one class."""
    hooks = {**attributes[_HOOKS[0]], **attributes[_HOOKS[1]]}
    ours = {key for key, hook in hooks.items() if isinstance(hook, kind)}
    cleaned = {
        name: OrderedDict(
            (key, value) for key, value in attributes[name].items() if key not in ours
        )
        for name in (*_HOOKS, "_forward_pre_hooks_with_kwargs")
    }
    return attributes | cleaned


def is_transforming() -> bool:
    """Whether the model is running under `torch.func`, `torch.jit.trace` or `torch.export`."""
    is_traced = torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    return bool(is_traced or torch._C._are_functorch_transforms_active())


def default_store() -> Any:
    """The key-value store through which the ranks found one another. MPI's back end has none."""
    has_store = distributed_c10d.get_backend() not in ("mpi", "fake")
    return distributed_c10d._get_default_store() if has_store else None


def process_groups() -> list[Any]:
    """The groups that this rank belongs to, in the order in which they were made."""
    return list(distributed_c10d._world.pg_map)


def count_collectives(group: Any) -> int | None:
    """How many collectives the group has started, or None if its back end does not count them."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return None


def running_ddp() -> nn.Module | None:
    """The wrapper whose forward pass is under way, if one is."""
    found: nn.Module | None = DistributedDataParallel._active_ddp_module
    return found


def is_joining(module: nn.Module | None) -> bool:
    """Whether it is a DDP wrapper whose ranks may run out of inputs at different steps."""
    return isinstance(module, DistributedDataParallel) and bool(module._join_config.enable)
