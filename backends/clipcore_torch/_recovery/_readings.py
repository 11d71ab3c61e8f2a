"""Each step's readings: the same on all ranks, and on the host one step later."""

import torch
import torch.distributed as dist
from torch import Tensor

from clipcore._adapter import Signs
from clipcore_torch._compute._namespace import EagerNamespace
from clipcore_torch._compute._ops import all_reduce, statistics_dtype
from clipcore_torch._compute._transfer import OnTheirWay, in_one_vector, is_on_a_device


class SignsOnTheirWay:
    """If `is_shared`, making one is a collective."""

    def __init__(self, signs: Signs, device: torch.device, *, is_shared: bool) -> None:
        values = [value if is_on_a_device(value) else float(value) for value in signs]
        self._signs: Signs | OnTheirWay
        if is_shared and dist.is_available() and dist.is_initialized():
            self._signs = OnTheirWay([all_reduce(_vector(values, device), dist.group.WORLD, "sum")])
        elif all(type(value) is float for value in values):
            self._signs = Signs(*values)
        else:
            self._signs = OnTheirWay(values)

    def read(self) -> Signs:
        if isinstance(self._signs, OnTheirWay):
            self._signs = Signs(*(value for part in self._signs.read() for value in part.tolist()))
        return self._signs


def _vector(values: list[Tensor | float], device: torch.device) -> Tensor:
    """In their order, since ranks may differ in which of them are tensors."""
    dtype = statistics_dtype(device)
    if device.type == "cpu":
        return torch.tensor([float(value) for value in values], dtype=dtype, device=device)
    # Filled in by a kernel, since a copy from the host would wait.
    number = EagerNamespace(device, dtype).number
    tensors = [value if isinstance(value, Tensor) else number(value, dtype) for value in values]
    vector, places = in_one_vector([number(0.0, dtype), *tensors])
    return torch.cat([vector[place] for place in places[1:]])
