"""Finding the tensors in a batch or an output, and what is wrong with them."""

import copy
import dataclasses
import enum
import math
import numbers
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipcore._guard._nan_origin import MOST_ROWS
from clipcore_torch._origin._internals import is_named_tuple

_CONSTANTS = (
    type(None),
    numbers.Number,
    str,
    bytes,
    enum.Enum,
    torch.dtype,
    torch.device,
    torch.Size,
)


class Badness(enum.IntEnum):
    NONE = 0
    MINUS_INF = 1
    """And nothing worse, as in a mask."""
    INF = 2
    NAN = 3


def badness_of(tensor: Tensor) -> Badness:
    """It waits for the device."""
    is_readable = tensor.layout == torch.strided and not tensor.is_meta and tensor.numel() > 0
    if not (is_readable and tensor.is_floating_point() and tensor.itemsize > 1):
        return Badness.NONE
    low, high = torch.stack(tensor.detach().aminmax()).tolist()
    if math.isnan(high):
        return Badness.NAN
    if high == math.inf:
        return Badness.INF
    return Badness.MINUS_INF if low == -math.inf else Badness.NONE


def bad_rows(tensor: Tensor, batch_size: int | None) -> list[int] | None:
    """None unless its first axis is that of the batch."""
    if tensor.ndim == 0 or len(tensor) != batch_size:
        return None
    is_bad = ~tensor.detach().isfinite().reshape(len(tensor), -1).all(1)
    return is_bad.nonzero()[:MOST_ROWS, 0].tolist()


def batch_size_of(batch: object) -> int | None:
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), None)


def with_tensors(
    tree: Any, change: Callable[[Tensor], Tensor], on_other: Callable[[object], None]
) -> Any:
    """A copy of its containers. `on_other` gets any object that a forward pass might change."""
    if isinstance(tree, Tensor):
        return change(tree)
    if type(tree) is tuple:  # This and the next are a call's arguments, and so come first.
        return tuple([with_tensors(item, change, on_other) for item in tree])
    if type(tree) is dict:
        return {key: with_tensors(item, change, on_other) for key, item in tree.items()}

    def changed(item: Any) -> Any:
        return with_tensors(item, change, on_other)

    if isinstance(tree, _CONSTANTS):
        return tree
    if type(tree) is list or is_named_tuple(tree):
        items = [changed(item) for item in tree]
        return type(tree)(*items) if is_named_tuple(tree) else type(tree)(items)
    if isinstance(tree, dict | UserDict):
        own = copy.copy(tree)
        for key, item in tree.items():
            own[key] = changed(item)
        return own
    if dataclasses.is_dataclass(tree) and hasattr(tree, "__dict__") and not isinstance(tree, type):
        twin = copy.copy(tree)
        vars(twin).update(changed(vars(tree)))
        return twin
    if not isinstance(tree, np.ndarray):
        on_other(tree)
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    elif dataclasses.is_dataclass(tree):
        tree = [getattr(tree, field.name, None) for field in dataclasses.fields(tree)]
    items = tree if isinstance(tree, list | tuple) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def loss_in(output: object) -> Tensor | None:
    """That of a model that computes its own."""
    if isinstance(output, Tensor):
        return output if output.ndim == 0 else None
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) else None
