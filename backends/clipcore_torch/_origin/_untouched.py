"""Putting back whatever a forward pass does to a model: buffers, counters, caches, random state."""

import functools
import operator
import random
import sys
import types
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clipcore_torch._attach._patching import Undo
from clipcore_torch._origin._calls import RandomState
from clipcore_torch._origin._internals import storage_of

_DEPTH = 4
"""Enough for a module's attribute that is an object with a list of tuples of tensors."""
_NOT_THE_MODELS = {"trainer", "_trainer", "_fabric", "accelerator"}
"""These lead to loaders and progress bars, which other threads write to."""


class Untouched:
    """It adds the ways back to `undos`. A tensor is copied only if it is about to be written."""

    def __init__(self, model: nn.Module, device: torch.device, undos: list[Undo]) -> None:
        self._undos = undos
        self._seen: set[int] = set()
        self._storages: set[torch.UntypedStorage | None] = set()
        undos.append(RandomState.now(device).restore)
        undos.append(functools.partial(random.setstate, random.getstate()))
        undos.append(functools.partial(np.random.set_state, np.random.get_state()))  # noqa: NPY002
        for module in model.modules():
            self._remember(vars(module), _DEPTH)

    def before_writing(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        if storage is not None and storage in self._storages:
            self._undos.append(functools.partial(_write_back, tensor.data, tensor.data.clone()))

    def _remember(self, item: Any, depth: int) -> None:
        if depth < 0 or id(item) in self._seen:
            return
        self._seen.add(id(item))
        held: list[Any] = []
        if isinstance(item, Tensor):
            if not nn.parameter.is_lazy(item):
                self._storages.add(storage_of(item))
                self._undos.append(functools.partial(_point_back, item, item.data))
        elif isinstance(item, torch.Generator):
            self._undos.append(functools.partial(_rewind, item, item.get_state()))
        elif isinstance(item, dict):
            self._undos.append(functools.partial(_refill_dict, item, dict(item)))
            held = [value for key, value in item.items() if key not in _NOT_THE_MODELS]
        elif isinstance(item, list | deque | set):
            held = list(item)
            self._undos.append(functools.partial(_refill, item, held))
        elif isinstance(item, tuple):
            held = list(item)
        elif _is_a_plain_object(item):
            self._remember(vars(item), depth)
        for each in held:
            self._remember(each, depth - 1)


def _is_a_plain_object(item: object) -> bool:
    """The standard library's are locks, queues, loggers and the like."""
    is_stock = type(item).__module__.partition(".")[0] in sys.stdlib_module_names
    is_own = isinstance(item, types.SimpleNamespace) or not (is_stock or callable(item))
    return is_own and hasattr(item, "__dict__")


def _write_back(tensor: Tensor, values: Tensor) -> None:
    tensor.copy_(values)


def _point_back(tensor: Tensor, values: Tensor) -> None:
    if storage_of(tensor) is not storage_of(values):
        tensor.data = values


def _rewind(generator: torch.Generator, state: Tensor) -> None:
    generator.set_state(state)


def _refill_dict(own: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key in own.keys() - before.keys():
        del own[key]
    for key, value in before.items():
        if key not in own or own[key] is not value:
            own[key] = value


def _refill(own: list[Any] | deque[Any] | set[Any], before: list[Any]) -> None:
    if len(own) != len(before) or any(map(operator.is_not, own, before)):
        own.clear()
        (own.update if isinstance(own, set) else own.extend)(before)
