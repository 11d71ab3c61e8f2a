"""The private parts of PyTorch that a forward replay depends on."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch, _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


def unwrap_model(model: nn.Module) -> nn.Module:
    """Remove the wrappers of DDP and `torch.compile`, which would communicate or trace."""
    if isinstance(model, DistributedDataParallel):
        return unwrap_model(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrap_model(inner)


def save_compile_stance() -> Callable[[], object]:
    """Return a function that undoes any later `torch.compiler.set_stance`."""
    from torch._dynamo import eval_frame

    return functools.partial(eval_frame._set_stance, eval_frame._stance)


def leave_dispatch_mode(kind: type[TorchDispatchMode]) -> None:
    """Leave a mode of this kind if an interrupt has kept its `with` block from doing so."""
    if isinstance(mode := _python_dispatch._get_current_dispatch_mode(), kind):
        mode.__exit__(None, None, None)


def is_loss_module(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.loss._Loss)


def running_autograd_node() -> int | None:
    """Return the sequence number of the autograd node that is running, or None outside backward.

    A node's number is the count of the nodes that its thread had made before it.
    """
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def tensor_leaves(tree: object) -> list[Tensor]:
    """Return the tensors in the arguments or the result of an operation."""
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def written_tensors(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return the arguments that an operation is going to change in place."""
    # The kernels of batch norm write the running statistics without declaring it.
    is_batch_norm = "batch_norm" in op.__name__
    written = []
    for position, argument in enumerate(op._schema.arguments):
        is_declared = argument.alias_info is not None and argument.alias_info.is_write
        if is_declared or (is_batch_norm and argument.name.startswith("running_")):
            written.append(args[position] if position < len(args) else kwargs.get(argument.name))
    return tensor_leaves(written)


def get_storage(tensor: Tensor) -> torch.UntypedStorage | None:
    """Return the storage that a tensor's views share, or None if it is sparse or a subclass."""
    is_plain = torch._C._has_storage(tensor) and type(tensor) in (Tensor, nn.Parameter)
    return tensor.untyped_storage() if is_plain else None
