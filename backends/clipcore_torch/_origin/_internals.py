"""The private parts of PyTorch that a replay of a step depends on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]


def without_wrappers(model: nn.Module) -> nn.Module:
    """Those of DDP and `torch.compile`, which would communicate or trace."""
    if isinstance(model, DistributedDataParallel):
        return without_wrappers(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else without_wrappers(inner)


def is_named_tuple(item: object) -> bool:
    return isinstance(item, tuple) and hasattr(item, "_fields")


def is_a_loss(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.loss._Loss)


def running_autograd_node() -> int | None:
    """In a backward pass, what `autograd_nodes_made` returned just before the node was made."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    # Batch norm's kernels write the running statistics without declaring it.
    is_batch_norm = "batch_norm" in op.__name__
    for position, declared in enumerate(op._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(declared.name)
        is_declared = declared.alias_info is not None and declared.alias_info.is_write
        if is_declared or (is_batch_norm and declared.name.startswith("running_")):
            yield value


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """The same object for all of its views. Sparse tensors and wrappers have none of their own."""
    is_plain = torch._C._has_storage(tensor) and type(tensor) in (Tensor, nn.Parameter)
    return tensor.untyped_storage() if is_plain else None
