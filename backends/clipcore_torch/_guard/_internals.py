"""The private parts of PyTorch that a guard depends on."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree

T = TypeVar("T")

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


def count_buffers(modules: Sequence[nn.Module]) -> int:
    return sum(len(module._buffers) for module in modules)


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


def running_ddp() -> nn.Module | None:
    """The wrapper whose forward pass is under way, if one is."""
    found: nn.Module | None = DistributedDataParallel._active_ddp_module
    return found


def is_joining(module: nn.Module | None) -> bool:
    """Whether it is a DDP wrapper whose ranks may run out of inputs at different steps."""
    return isinstance(module, DistributedDataParallel) and bool(module._join_config.enable)
