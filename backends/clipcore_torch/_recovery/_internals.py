"""The private parts of PyTorch that snapshots depend on."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree


def flatten(tree: object) -> tuple[list[Any], Any]:
    """The leaves of nested dicts, lists and tuples, and a description of the nesting."""
    if type(tree) is dict and all(type(value) is Tensor for value in tree.values()):
        return list(tree.values()), tuple(tree)  # The usual case, at a tenth of the cost.
    return _pytree.tree_flatten(tree)


def unflatten(leaves: list[Any], nesting: Any) -> Any:
    if isinstance(nesting, tuple):
        return dict(zip(nesting, leaves, strict=True))
    return _pytree.tree_unflatten(leaves, nesting)


def saved_buffer_names(module: nn.Module) -> Iterator[str]:
    """Those that a checkpoint holds. The others are caches and constants."""
    return (name for name in module._buffers if name not in module._non_persistent_buffers_set)


def running_ddp() -> nn.Module | None:
    """The wrapper whose forward pass is under way, if one is."""
    found: nn.Module | None = DistributedDataParallel._active_ddp_module
    return found


def is_joining(module: nn.Module | None) -> bool:
    """Whether it is a DDP wrapper whose ranks may run out of inputs at different steps."""
    return isinstance(module, DistributedDataParallel) and bool(module._join_config.enable)
