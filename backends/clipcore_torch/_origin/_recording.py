"""Records the forward passes of a step, so that they can be run again if the step is non-finite.

This runs on every step, so it copies no tensor and never waits for the device. It keeps references
to the inputs, and their version counters show later whether the loop has written over them.
"""

import contextlib
import copy
import dataclasses
import enum
import functools
import numbers
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipcore_torch._attach._internals import versions

_MAX_PASSES = 256
_MAX_INPUT_BYTES = 2**28
"""A loop that frees its micro-batches must not run out of memory because they are recorded."""

_IMMUTABLE = (type(None), numbers.Number, str, bytes, enum.Enum)
_IMMUTABLE_IN_TORCH = (torch.dtype, torch.device, torch.Size)


class ForwardPass:
    """The forward pass of one micro-batch, with its inputs, random state and autocast dtype.

    Args:
        function: What was called, or None if it cannot be called again.
        inputs: A pair of the positional and the keyword arguments of `function`.
    """

    def __init__(
        self, function: Callable[..., object] | None, inputs: Any, device: torch.device
    ) -> None:
        self.function = function
        self.tensors: list[Tensor] = []
        self._inputs = _map_tensors(inputs, self._record_tensor, self._forbid_replay)
        self._versions = versions(self.tensors)
        self._restore_random_state = save_random_state(device)
        self._device_type = kind = device.type
        is_autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        self._autocast_dtype = torch.get_autocast_dtype(kind) if is_autocast else None

    def _record_tensor(self, tensor: Tensor) -> Tensor:
        detached = tensor.detach().requires_grad_(tensor.requires_grad)
        self.tensors.append(detached)
        return detached

    def _forbid_replay(self, unknown_input: object) -> None:
        self.function = None  # The input may be a cache, which the first pass has already changed.

    def has_same_inputs(self) -> bool:
        """Return False if the inputs have been written since, as with the loop's next batch."""
        return versions(self.tensors) == self._versions

    def can_run_again(self) -> bool:
        return self.function is not None and self.has_same_inputs()

    def batch_size(self) -> int | None:
        return next((len(tensor) for tensor in find_tensors(self._inputs) if tensor.ndim), None)

    def clone_inputs(self) -> Any:
        return _map_tensors(self._inputs, Tensor.clone, lambda _: None)

    def run(self, args: Any, kwargs: Any) -> object:
        """Call the function as it was first called. The caller must restore the random state."""
        assert self.function is not None
        self._restore_random_state()
        autocast: Any = contextlib.nullcontext()
        if self._autocast_dtype is not None:
            autocast = torch.autocast(self._device_type, self._autocast_dtype, cache_enabled=False)
        with autocast:
            return self.function(*args, **kwargs)


class ForwardRecorder:
    """Collects the forward passes of the step that is under way."""

    def __init__(self) -> None:
        self._passes: list[ForwardPass | None] = []
        self._bytes = 0

    def add(
        self, function: Callable[..., object] | None, inputs: Any, device: torch.device
    ) -> None:
        """Record a forward pass, or a None in its place if too much is recorded already."""
        if self._bytes < _MAX_INPUT_BYTES and len(self._passes) < _MAX_PASSES:
            forward = ForwardPass(function, inputs, device)
            self._bytes += sum(t.nbytes for t in forward.tensors if t.layout == torch.strided)
            self._passes.append(forward)
        elif len(self._passes) <= _MAX_PASSES:
            self._passes.append(None)

    def take(self) -> list[ForwardPass | None]:
        """Return the recorded passes, and start on the next step."""
        passes = self._passes
        self._passes = []
        self._bytes = 0
        return passes


def save_random_state(device: torch.device) -> Callable[[], None]:
    """Return a function that restores PyTorch's present random state on the CPU and on `device`."""
    cpu_state = torch.default_generator.get_state()
    get_device_state = _find_rng_state_getter(device)
    device_state = get_device_state and get_device_state(device)  # This does not wait.

    def restore() -> None:
        torch.set_rng_state(cpu_state)
        if device_state is not None:
            getattr(torch, device.type).set_rng_state(device_state, device)

    return restore


@functools.cache
def _find_rng_state_getter(device: torch.device) -> Any:
    return getattr(getattr(torch, device.type, None), "get_rng_state", None)


# `torch.utils._pytree` cannot replace the next two functions. It does not look into dataclasses or
# into mappings such as transformers' `BatchEncoding`, and it does look into registered caches,
# which must stop a replay.


def _map_tensors(
    tree: Any, function: Callable[[Tensor], Tensor], on_unknown: Callable[[object], None]
) -> Any:
    """Copy the containers in `tree`, and replace each tensor by `function(tensor)`.

    Any other object that a forward pass might change is passed to `on_unknown`, and is not copied.
    """
    if isinstance(tree, Tensor):
        return function(tree)
    # Every call's arguments are a tuple and a dict, so those two come first.
    if type(tree) in (tuple, list):
        return type(tree)([_map_tensors(item, function, on_unknown) for item in tree])
    if type(tree) is dict:
        return {key: _map_tensors(item, function, on_unknown) for key, item in tree.items()}
    if isinstance(tree, (_IMMUTABLE, _IMMUTABLE_IN_TORCH)):
        return tree
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*_map_tensors(tuple(tree), function, on_unknown))
    if isinstance(tree, dict | UserDict):
        mapping = copy.copy(tree)
        for key, item in tree.items():
            mapping[key] = _map_tensors(item, function, on_unknown)
        return mapping
    if dataclasses.is_dataclass(tree) and hasattr(tree, "__dict__") and not isinstance(tree, type):
        instance = copy.copy(tree)
        vars(instance).update(_map_tensors(vars(tree), function, on_unknown))
        return instance
    if not isinstance(tree, np.ndarray):
        on_unknown(tree)
    return tree


def find_tensors(tree: Any) -> list[Tensor]:
    """Return the tensors in nested lists, tuples, mappings and dataclasses."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    elif dataclasses.is_dataclass(tree):
        tree = [getattr(tree, field.name, None) for field in dataclasses.fields(tree)]
    children = tree if isinstance(tree, list | tuple) else ()
    return [tensor for child in children for tensor in find_tensors(child)]
