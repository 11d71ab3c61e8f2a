"""A step's forward passes, kept so that they can be run again. No tensor is copied for that."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clipcore_torch._attach._internals import versions
from clipcore_torch._origin._values import with_tensors

_MOST_CALLS = 256
_MOST_BYTES = 2**28
"""Of one step's inputs. A loop that has let go of its micro-batches must not run out of memory."""


class RandomState(NamedTuple):
    """PyTorch's, on the CPU and on one accelerator. Reading it does not wait for that."""

    of_cpu: Tensor
    device: torch.device
    of_device: Tensor | None

    @staticmethod
    def now(device: torch.device) -> "RandomState":
        read = _reader_of_random_state(device)
        return RandomState(torch.default_generator.get_state(), device, read and read(device))

    def restore(self) -> None:
        torch.set_rng_state(self.of_cpu)
        if self.of_device is not None:
            getattr(torch, self.device.type).set_rng_state(self.of_device, self.device)


@functools.cache
def _reader_of_random_state(device: torch.device) -> Any:
    return getattr(getattr(torch, device.type, None), "get_rng_state", None)


class Call:
    """One micro-batch."""

    def __init__(
        self, function: Callable[..., object] | None, inputs: Any, device: torch.device
    ) -> None:
        """`inputs` are the positional and the named arguments of `function`, if there is one."""
        self.function = function
        self.tensors: list[Tensor] = []
        self.inputs = with_tensors(inputs, self._keep, self._refuse)
        self._versions = versions(self.tensors)
        self._random = RandomState.now(device)
        is_cast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(
            device.type
        )
        self._cast_to = torch.get_autocast_dtype(device.type) if is_cast else None

    def is_intact(self) -> bool:
        """A loop may have filled the same tensors with its next batch."""
        return versions(self.tensors) == self._versions

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[None]:
        """It sets the random state, and does not put that back."""
        self._random.restore()
        with contextlib.ExitStack() as stack:
            if self._cast_to is not None:
                kind = self._random.device.type
                stack.enter_context(torch.autocast(kind, self._cast_to, cache_enabled=False))
            yield

    def _keep(self, tensor: Tensor) -> Tensor:
        self.tensors.append(kept := tensor.detach().requires_grad_(tensor.requires_grad))
        return kept

    def _refuse(self, _: object) -> None:
        self.function = None  # It may be a cache, which the first pass has already changed.


class Calls:
    """Those of the step that is under way. Any that there is no room for are None."""

    def __init__(self) -> None:
        self._calls: list[Call | None] = []
        self._bytes = 0

    def add(
        self, function: Callable[..., object] | None, inputs: Any, device: torch.device
    ) -> None:
        if self._bytes < _MOST_BYTES and len(self._calls) < _MOST_CALLS:
            call = Call(function, inputs, device)
            self._bytes += sum(t.nbytes for t in call.tensors if t.layout == torch.strided)
            self._calls.append(call)
        elif len(self._calls) <= _MOST_CALLS:
            self._calls.append(None)

    def take(self) -> list[Call | None]:
        calls = self._calls
        self._calls = []
        self._bytes = 0
        return calls
