"""Forward hooks that leave no trace in a model's copies, pickles, scripts and transforms."""

import copy
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from clipcore_torch._attach._patching import Undo
from clipcore_torch._guard import _internals
from clipcore_torch._guard._objective import Objective
from clipcore_torch._params._sharding import own_part

T = TypeVar("T")


class _Hook:
    """The base of the guard's hooks. It holds its owner weakly, so a dropped guard is freed."""

    owner: Callable[[], Any]
    handle: RemovableHandle


class OutputLosses(_Hook):
    """Sums the `loss` in the model's outputs, in place, so that `torch.compile` can trace it."""

    def __init__(self, device: torch.device, objective: Objective) -> None:
        self._objective = objective
        self._total_and_count = torch.zeros(2, device=device)
        self._has_one = False

    def __call__(self, model: nn.Module, inputs: object, output: object) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if not (torch.compiler.is_compiling() or _internals.is_transforming()):
            self._objective.watch_output(output, loss)
        if isinstance(loss, Tensor) and loss.requires_grad and not _internals.is_transforming():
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


class _Inputs(_Hook):
    """Shows the inputs of each training pass to the owner."""

    def __init__(self, note: Callable[[Any, Any], None]) -> None:
        self._note = note

    # PyTorch gives no `kwargs` to a hook that was removed earlier in the same call.
    def __call__(self, model: nn.Module, args: object, kwargs: object = None) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if (owner := self.owner()) is None:
            _remove_hooks(model)
        elif not _internals.is_transforming():
            self._note(owner, (args, kwargs))


def watch_inputs(model: nn.Module, owner: T, note: Callable[[T, Any], None]) -> list[Undo]:
    """Call `note(owner, inputs)` before each training pass, for as long as `owner` lives."""
    register = functools.partial(nn.Module.register_forward_pre_hook, with_kwargs=True)
    return _add_hook(model, owner, _Inputs(note), register)


def watch_losses(model: nn.Module, owner: object, losses: OutputLosses) -> list[Undo]:
    return _add_hook(model, owner, losses, nn.Module.register_forward_hook)


class _WithoutHooks:
    """A method on the model's instance, which runs while the model seems to have no guard."""

    def __init__(self, model: nn.Module, method: Callable[..., object]) -> None:
        self._model = weakref.ref(model)
        self._method = method

    def __call__(self, *args: Any) -> object:
        model = self._model()
        assert model is not None
        own = model.__dict__
        kept = {name: value for name, value in own.items() if not isinstance(value, _WithoutHooks)}
        try:
            model.__dict__ = _internals.without_hooks(kept, _Hook)
            return self._method(model, *args)
        finally:
            model.__dict__ = own


def _for_scripting(model: nn.Module) -> object:
    """TorchScript gets a twin that shares the model's tensors and modules."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model))
    prepare = getattr(twin, "__prepare_scriptable__", None)
    return twin if prepare is None else prepare()


_METHODS: dict[str, Callable[..., object]] = {
    "__reduce_ex__": lambda model, protocol: model.__reduce_ex__(protocol),
    "__deepcopy__": copy.deepcopy,
    "__prepare_scriptable__": _for_scripting,
}


def _add_hook(
    model: nn.Module, owner: object, hook: _Hook, register: Callable[..., RemovableHandle]
) -> list[Undo]:
    if isinstance(model, torch.jit.ScriptModule):  # It takes no hooks.
        return []
    _remove_hooks(model)
    for name, method in _METHODS.items():
        vars(model).setdefault(name, _WithoutHooks(model, method))
    hook.owner = weakref.ref(owner)
    hook.handle = register(model, hook)
    return [functools.partial(_remove_hooks, model, hook)]


def _remove_hooks(model: nn.Module, chosen: _Hook | None = None) -> None:
    """Remove one hook and those of dropped guards. After the last, the model is as it was."""
    for hook in _internals.hooks_of(model, _Hook):
        if hook is chosen or hook.owner() is None:
            hook.handle.remove()
    if not _internals.hooks_of(model, _Hook):
        for name in _METHODS:
            if isinstance(vars(model).get(name), _WithoutHooks):
                del vars(model)[name]
