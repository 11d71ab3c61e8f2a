"""What training changes: weights, buffers, and whatever the optimizers remember."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from clipcore_torch._attach._optimizers import param_ids, params_of
from clipcore_torch._params._sharding import own_part
from clipcore_torch._recovery import _internals

Place: TypeAlias = Callable[[], Tensor | None]
"""Returns the tensor that is there now. Modules and optimizers may replace theirs."""

_SMALL_BUFFER = 2**16


class Trained:
    """As it stands, for a model whose optimizers step its own parameters."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.model = model
        self.optimizers = [inner for outer in optimizers for inner in _with_inner_ones(outer)]
        self.keys_of_state_in_groups: set[str] = set()
        """Some optimizers keep a count or an estimate among their groups' settings."""

    def weights(self) -> list[Place]:
        params = params_of(*self.optimizers).params
        return [functools.partial(values_of, param) for param in params if param.requires_grad]

    def buffers(self) -> list[Place]:
        """Without large ones of integers, which are the frozen weights of a quantised model."""
        places: list[Place] = [
            functools.partial(_buffer, module, name)
            for module in self.model.modules()
            for name in _internals.saved_buffer_names(module)
        ]
        return [place for place in places if _may_be_trained(place())]

    def why_it_cannot_go_back(self) -> str | None:
        stepped = set[int]().union(*map(param_ids, self.optimizers))
        if stepped.isdisjoint(map(id, self.model.parameters())):
            return "the optimizer holds none of the model's parameters, so they cannot go back"
        return None

    def device(self) -> torch.device:
        """Until a step shows where the clipper's state is."""
        params = params_of(*self.optimizers).params
        return next((param.device for param in params if not param.is_meta), torch.device("cpu"))

    def has_loss_scale(self) -> bool:
        """A GradScaler sets this attribute on an optimizer that can skip a step by itself."""
        return any("found_inf" in vars(optimizer) for optimizer in self.optimizers)

    def after_writing_weights(self) -> None:
        """For an engine that keeps further copies of them."""

    def rate(self) -> Tensor | float:
        """One group stands for all. Tensors stay on their device."""
        rate = self.optimizers[0].param_groups[0].get("lr")
        return rate if isinstance(rate, Tensor | float | int) else 0.0

    def rates_on_the_host(self) -> list[float]:
        """Of every group, or none if any has no rate that can be read without a wait."""
        rates = [group.get("lr") for each in self.optimizers for group in each.param_groups]
        known = [r for r in rates if isinstance(r, float | int) or getattr(r, "is_cpu", False)]
        return (
            [float(rate) for rate in known if rate is not None] if len(known) == len(rates) else []
        )


def values_of(tensor: Any) -> Tensor | None:
    """This rank's part. Autograd does not count writes to it, as a graph may still be alive."""
    if type(tensor) in (Tensor, nn.Parameter):  # The usual case, at a third of the cost.
        return None if tensor.is_meta else tensor.data
    if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    with torch.no_grad():
        return own_part(tensor).data


def _buffer(module: nn.Module, name: str) -> Tensor | None:
    return values_of(getattr(module, name, None))


def _may_be_trained(buffer: Tensor | None) -> bool:
    if buffer is None or buffer.layout != torch.strided or buffer.is_inference():
        return False
    return buffer.numel() <= _SMALL_BUFFER or (buffer.is_floating_point() and buffer.itemsize > 1)


def _with_inner_ones(optimizer: Optimizer) -> list[Optimizer]:
    """Wrappers such as Lookahead hold another, which has a state of its own."""
    found = [optimizer]
    for outer in found:
        held = [value for value in vars(outer).values() if isinstance(value, Optimizer)]
        found += [inner for inner in held if not any(inner is known for known in found)]
    return found
