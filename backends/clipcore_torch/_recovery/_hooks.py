"""What a guard learns from a model's forward pass, where no trainer tells it."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from clipcore_torch._attach._patching import Undo
from clipcore_torch._params._sharding import own_part


class _Hook:
    """A copy or a pickle of the model must not report to this run, nor need clipcore to load."""

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (logging.getLogger("clipcore").log, logging.NOTSET, "")


class OutputLosses(_Hook):
    """Sums the `loss` in the model's outputs, in place, so that `torch.compile` can trace it."""

    def __init__(self, device: torch.device) -> None:
        self._total_and_count = torch.zeros(2, device=device)
        self._has_one = False

    def __call__(self, model: nn.Module, inputs: object, output: object) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if isinstance(loss, Tensor) and loss.requires_grad:
            mean = own_part(loss.detach()).float().mean().to(self._total_and_count.device)
            self._total_and_count += torch.stack([mean, torch.ones_like(mean)])
            self._has_one = True

    def take_mean(self) -> Tensor | None:
        if not self._has_one:
            return None
        mean = self._total_and_count[0] / self._total_and_count[1]
        self._total_and_count.zero_()
        self._has_one = False
        return mean


class _BeforeTraining(_Hook):
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def __call__(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self._call()


class _Inputs(_Hook):
    def __init__(self, note: Callable[[Any], None]) -> None:
        self._note = note

    def __call__(self, model: nn.Module, args: object, kwargs: object) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self._note((args, kwargs))


def watch_calls(model: nn.Module, note: Callable[[Any], None]) -> list[Undo]:
    if isinstance(model, torch.jit.ScriptModule):  # It takes no hooks.
        return []
    return [model.register_forward_pre_hook(_Inputs(note), with_kwargs=True).remove]


def hook_into(model: nn.Module, before: Callable[[], None], after: OutputLosses) -> list[Undo]:
    if isinstance(model, torch.jit.ScriptModule):
        return []
    # First, since FSDP's own hook gathers the weights.
    first = model.register_forward_pre_hook(_BeforeTraining(before), prepend=True)
    return [first.remove, model.register_forward_hook(after).remove]
