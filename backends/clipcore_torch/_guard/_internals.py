"""The private parts of PyTorch and of bitsandbytes that a guard depends on."""

import functools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree

_BUFFERS = operator.attrgetter("_buffers")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def flatten(tree: object) -> tuple[list[Any], Any]:
    """Return the leaves of nested dicts, lists and tuples, and a description of the nesting."""
    if type(tree) is dict and all(type(value) is Tensor for value in tree.values()):
        return list(tree.values()), tuple(tree)  # The usual case takes a tenth of the time.
    return _pytree.tree_flatten(tree)


def unflatten(leaves: list[Any], nesting: Any) -> Any:
    if isinstance(nesting, tuple):
        return dict(zip(nesting, leaves, strict=True))
    return _pytree.tree_unflatten(leaves, nesting)


def inner_tensors(tensor: Any) -> list[Any] | None:
    """Return the tensors inside a subclass such as torchao's quantised state, or else None."""
    if type(tensor) is Tensor or not hasattr(tensor, "__tensor_flatten__"):
        return None
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def make_empty_factory(tensor: Any) -> Callable[[], Any]:
    """Return a function that makes an empty tensor of the same kind, and does not hold this one."""
    if not isinstance(tensor, Tensor):  # A DTensor lists its mesh among its inner tensors.
        return lambda: tensor
    kind: Any = type(tensor)
    layout, dtype, device = (tensor.shape, tensor.stride()), tensor.dtype, tensor.device
    if inner_tensors(tensor) is None:
        return _get_plain_factory(layout, dtype, device)
    names, context = kind.__tensor_flatten__(tensor)
    factories = {name: make_empty_factory(getattr(tensor, name)) for name in names}
    return functools.partial(_make_empty_subclass, kind, factories, context, layout)


@functools.lru_cache(maxsize=4096)
def _get_plain_factory(layout: Any, dtype: torch.dtype, device: torch.device) -> Callable[[], Any]:
    """Share a function among tensors of one form, which spares Python's garbage collector."""
    return functools.partial(torch.empty_strided, *layout, dtype=dtype, device=device)


def _make_empty_subclass(kind: Any, factories: dict[str, Any], context: Any, layout: Any) -> Any:
    inner = {name: make() for name, make in factories.items()}
    return kind.__tensor_unflatten__(inner, context, *layout)


def restart_state(optimizer: Any, key: object) -> None:
    """Make the optimizer treat a parameter as one that it has never stepped."""
    entry = optimizer.state[key]
    if isinstance(optimizer, torch.optim.Adagrad) and entry:
        # In PyTorch 2.8, only Adagrad's constructor creates its state.
        entry["step"].zero_()
        entry["sum"].fill_(optimizer.defaults["initial_accumulator_value"])
    elif hasattr(optimizer, "page_mng"):
        # bitsandbytes never frees paged state. All of it starts at 0, but for its tables of codes.
        for name, value in entry.items():
            if not isinstance(value, Tensor):
                entry[name] = 0
            elif not name.startswith("qmap"):
                value.zero_()
    else:
        del optimizer.state[key]


def drop_gathered_weights(model: Any) -> None:
    """Make FSDP gather its weights again. Otherwise it would miss a write to the shards."""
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
    """Return whether FSDP2 is set to divide by something other than the number of ranks."""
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


def get_scale(scaler: Any) -> Tensor | None:
    """Return a GradScaler's scale on its device. Its own `get_scale` waits for the device."""
    return getattr(scaler, "_scale", None)


def find_forward_hooks(module: nn.Module, kinds: tuple[type, ...]) -> list[Any]:
    hooks = [hook for name in _HOOKS for hook in vars(module)[name].values()]
    return [hook for hook in hooks if isinstance(hook, kinds)]


def remove_forward_hooks(attributes: dict[str, Any], kinds: tuple[type, ...]) -> dict[str, Any]:
    """Return a module's attributes, with new dicts of forward hooks that lack these classes."""
    hooks = {**attributes[_HOOKS[0]], **attributes[_HOOKS[1]]}
    removed = {key for key, hook in hooks.items() if isinstance(hook, kinds)}
    cleaned = {
        name: OrderedDict(item for item in attributes[name].items() if item[0] not in removed)
        for name in (*_HOOKS, "_forward_pre_hooks_with_kwargs")
    }
    return attributes | cleaned


def is_transforming() -> bool:
    """Return whether the model runs under `torch.func`, `torch.jit.trace` or `torch.export`."""
    # In PyTorch 2.8, `is_exporting()` is also True under `torch.compile`, unlike its flag.
    is_traced = torch.compiler._is_exporting_flag or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    return bool(is_traced or torch._C._are_functorch_transforms_active())


def default_store() -> Any:
    """Return the key-value store through which the ranks found one another. MPI has none."""
    has_store = distributed_c10d.get_backend() not in ("mpi", "fake")
    return distributed_c10d._get_default_store() if has_store else None


def process_groups() -> list[Any]:
    """Return the groups that this rank belongs to, in the order in which they were made."""
    return list(distributed_c10d._world.pg_map)


def count_collectives(group: Any) -> int | None:
    """Return how many collectives the group has started, or None if it does not count them."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return None


def find_running_ddp() -> nn.Module | None:
    """Return the wrapper whose forward pass is under way, or None."""
    wrapper: nn.Module | None = DistributedDataParallel._active_ddp_module
    return wrapper


def is_joining(module: nn.Module | None) -> bool:
    """Return whether this is a DDP wrapper whose ranks may run out of inputs at different steps."""
    return isinstance(module, DistributedDataParallel) and bool(module._join_config.enable)
