"""The guard's forward hooks, which leave no trace in a model's copies, pickles and scripts.

A hook holds its owner weakly, so that a guard that the program has dropped is freed.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from clipcore_torch._attach._internals import Undo
from clipcore_torch._guard import _internals
from clipcore_torch._guard._learning_rate import Objective
from clipcore_torch._params._sharding import local_part

T = TypeVar("T")


class LossHook:
    """Sums the `loss` in the model's outputs, in place, so that `torch.compile` can trace it."""

    handle: RemovableHandle

    def __init__(self, owner: object, device: torch.device, objective: Objective) -> None:
        self.owner = weakref.ref(owner)
        self._objective = objective
        self._total_and_count = torch.zeros(2, device=device)
        self._has_loss = False

    def __call__(self, model: nn.Module, inputs: object, output: object) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if not (torch.compiler.is_compiling() or _internals.is_transforming()):
            self._objective.watch_output(output, loss)
        if isinstance(loss, Tensor) and loss.requires_grad and not _internals.is_transforming():
            mean = local_part(loss.detach()).float().mean().to(self._total_and_count.device)
            self._total_and_count += torch.stack([mean, torch.ones_like(mean)])
            self._has_loss = True

    def take_mean(self) -> Tensor | None:
        """Return the mean of the losses since the last call, or None if there were none."""
        if not self._has_loss:
            return None
        mean = self._total_and_count[0] / self._total_and_count[1]
        self._total_and_count.zero_()
        self._has_loss = False
        return mean


class InputHook:
    """Calls `method(owner, inputs)` before each training pass, for as long as `owner` lives."""

    handle: RemovableHandle

    def __init__(self, owner: T, method: Callable[[T, Any], None]) -> None:
        self.owner: Callable[[], Any] = weakref.ref(owner)
        self._method: Callable[..., None] = method

    # PyTorch gives no `kwargs` to a hook that was removed earlier in the same call.
    def __call__(self, model: nn.Module, args: object, kwargs: object = None) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if (owner := self.owner()) is None:
            _remove_hooks(model)
        elif not _internals.is_transforming():
            self._method(owner, (args, kwargs))


_OUR_HOOKS = LossHook, InputHook


class _WithoutHooks:
    """A method on the model's instance, which runs while the model seems to have no guard."""

    def __init__(self, model: nn.Module, method: Callable[..., object]) -> None:
        self._model = weakref.ref(model)
        self._method = method

    def __call__(self, *args: Any) -> object:
        model = self._model()
        assert model is not None
        attributes = model.__dict__
        others = {k: value for k, value in attributes.items() if type(value) is not _WithoutHooks}
        try:
            model.__dict__ = _internals.remove_forward_hooks(others, _OUR_HOOKS)
            return self._method(model, *args)
        finally:
            model.__dict__ = attributes


def _prepare_for_scripting(model: nn.Module) -> object:
    """Give TorchScript a twin that shares the model's tensors and modules."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model))
    prepare = getattr(twin, "__prepare_scriptable__", None)
    return twin if prepare is None else prepare()


_METHODS_THAT_COPY: dict[str, Callable[..., object]] = {
    "__reduce_ex__": lambda model, protocol: model.__reduce_ex__(protocol),
    "__deepcopy__": copy.deepcopy,
    "__prepare_scriptable__": _prepare_for_scripting,
}


def add_hook(model: nn.Module, hook: LossHook | InputHook) -> list[Undo]:
    """Register the hook, and hide it from whatever copies the model."""
    if isinstance(model, torch.jit.ScriptModule):  # A scripted module takes no hooks.
        return []
    _remove_hooks(model)
    for name, method in _METHODS_THAT_COPY.items():
        vars(model).setdefault(name, _WithoutHooks(model, method))
    if isinstance(hook, InputHook):
        hook.handle = nn.Module.register_forward_pre_hook(model, hook, with_kwargs=True)
    else:
        hook.handle = nn.Module.register_forward_hook(model, hook)
    return [functools.partial(_remove_hooks, model, hook)]


def _remove_hooks(model: nn.Module, chosen: object = None) -> None:
    """Remove one hook and those of dropped guards. After the last, the model is as it was."""
    for hook in _internals.find_forward_hooks(model, _OUR_HOOKS):
        if hook is chosen or hook.owner() is None:
            hook.handle.remove()
    if not _internals.find_forward_hooks(model, _OUR_HOOKS):
        for name in _METHODS_THAT_COPY:
            if isinstance(vars(model).get(name), _WithoutHooks):
                del vars(model)[name]
