"""Models how many kernels CUDA would launch for the operations that a call dispatches.

The rules for lists are those of ATen's ForeachUtils.h and MultiTensorApply.cuh before CUDA 13,
for tensors of one chunk each. A copy or a fill counts as a launch. on_card.py compares this
model with the profiler.
"""

import math
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

WITHOUT_A_LAUNCH = {"empty", "empty_like", "empty_strided", "_unsafe_view", "promote_types"}
TENSORS_IN_A_LAUNCH = {1: 110, 2: 64}
"""How many tensors share a launch, by the number of lists that the kernel takes."""
TENSORS_IN_A_CAT = 128


def is_dense(tensor):
    in_memory_order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(in_memory_order).is_contiguous()


def memory_layout(tensor):
    strides = zip(tensor.stride(), tensor.shape, strict=True)
    return tensor.shape, [stride for stride, length in strides if length > 1]


def shares_kernels(lists, scalars):
    tensors = [tensor for each in lists for tensor in each]
    is_one_kind = len({(tensor.dtype, tensor.device) for tensor in [*tensors, *scalars]}) == 1
    are_alike = all(
        memory_layout(row[0]) == memory_layout(row[-1]) for row in zip(*lists, strict=True)
    )
    return is_one_kind and are_alike and all(map(is_dense, tensors))


def count_launches(operation, args):
    name = operation.overloadpacket.__name__
    if operation.is_view or operation.namespace == "prim" or name in WITHOUT_A_LAUNCH:
        return 0
    if name in ("cat", "stack"):
        is_one_dtype = len({tensor.dtype for tensor in args[0]}) == 1
        return math.ceil(len(args[0]) / TENSORS_IN_A_CAT) if is_one_dtype else len(args[0])
    if "_foreach_" not in name:
        return 1
    lists = [arg for arg in args if isinstance(arg, (list, tuple)) and torch.is_tensor(arg[0])]
    # GradScaler's kernel takes float32 scalars beside any dtype.
    scalars = [] if name.startswith("_amp") else [arg for arg in args if torch.is_tensor(arg)]
    if not shares_kernels(lists, scalars):
        return len(args[0])
    launches = math.ceil(len(args[0]) / TENSORS_IN_A_LAUNCH[len(lists)])
    # A norm also clears a buffer first, and joins the chunks afterwards.
    return launches + 2 if name == "_foreach_norm" else launches


class Launches(TorchDispatchMode):
    """Counts the modelled launches of each operation that runs in this mode."""

    def __init__(self):
        super().__init__()
        self.by_name = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.by_name[operation.__name__] += count_launches(operation, args)
        return operation(*args, **(kwargs or {}))


def parameters(shapes, dtypes, device):
    """Return parameters with small random gradients, which take turns with the dtypes."""
    params = []
    for position, shape in enumerate(shapes):
        like = torch.ones(shape, dtype=dtypes[position % len(dtypes)], device=device)
        params.append(torch.nn.Parameter(like))
        params[-1].grad = torch.randn_like(like) / 100
    return params
