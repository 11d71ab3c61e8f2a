"""The tie between a clipper and its optimizers, which a copy of them all has too."""

import abc
import copy
import gc
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeAlias

from torch import nn
from torch.optim import Optimizer

from clipcore._adapter import Policy, warn
from clipcore_torch import _internals
from clipcore_torch._guard import Clipped, OptimizerGuard
from clipcore_torch._optimizers import Stepping, param_ids
from clipcore_torch._parameters import Listed, named_by
from clipcore_torch._rounds import Rounds

OnEvent: TypeAlias = Callable[[dict[str, Any]], object]

# An optimizer keeps its guard alive, and that its attachments.
_GUARDS: "weakref.WeakValueDictionary[int, OptimizerGuard]" = weakref.WeakValueDictionary()


class Clips(Protocol):
    _policy: Policy

    def _needs_names(self) -> bool: ...
    def _clip_before_step(
        self, found: Listed, loss: object, on_event: OnEvent | None, *, kernel_can_skip: bool
    ) -> Clipped: ...


class Handle(abc.ABC):
    """Returned by `Clipper.attach`. `remove()` ends it, and so does leaving a `with` block."""

    @abc.abstractmethod
    def remove(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


class Attachment(Handle):
    def __init__(
        self,
        clipper: Clips,
        guards: Sequence[OptimizerGuard],
        model: nn.Module | None,
        on_event: OnEvent | None,
    ) -> None:
        self._clipper, self._guards, self._model, self._on_event = clipper, guards, model, on_event
        self._optimizers = [guard.optimizer for guard in guards]
        self._rounds = Rounds(self._optimizers, lambda: clipper._policy) if guards[1:] else None
        self._came_with_a_copy = False
        self._named: tuple[Listed, Listed] | None = None
        """The last step's parameters, as the optimizers list them and as the model names them."""

    def remove(self) -> None:
        for guard in self._guards:
            if self in guard.clients:
                guard.clients.remove(self)
                if not guard.clients:
                    guard.close()
                    del _GUARDS[id(guard.optimizer)]
                    if isinstance(vars(guard.optimizer).get("__deepcopy__"), _CopiedWithClippers):
                        del vars(guard.optimizer)["__deepcopy__"]
        if self._rounds is not None:
            self._rounds.close()

    def __reduce__(self) -> tuple[Any, ...]:
        is_attached = self in self._guards[0].clients
        return _restored, (
            self._clipper,
            self._optimizers,
            self._model,
            is_attached,
            self._on_event,
        )

    def _join_running_step(self) -> None:
        for guard in self._guards:
            if _internals.is_stepping(guard.optimizer):
                guard.clip_inside_step(self)

    def _clip(
        self,
        optimizer: Optimizer,
        params: Listed,
        loss: object,
        *,
        kernel_can_skip: bool,
        is_skipped: bool,
    ) -> Clipped:
        if self._rounds is None:
            return self._clip_all(params, loss, kernel_can_skip=kernel_can_skip)
        if is_skipped:
            return self._rounds.sit_out(optimizer, loss, self._clip_all)
        return self._rounds.step(optimizer, params, loss, self._clip_all)

    def _clip_all(self, params: Listed, loss: object, *, kernel_can_skip: bool) -> Clipped:
        return self._clipper._clip_before_step(
            self._in_model(params), loss, self._on_event, kernel_can_skip=kernel_can_skip
        )

    def _in_model(self, found: Listed) -> Listed:
        if self._model is None:
            return found
        if not self._clipper._needs_names():
            return found._replace(modules=[self._model])
        if self._named is None or not _are_same(self._named[0].params, found.params):
            self._named = found, named_by(self._model, found)
        return self._named[1]


def attach(
    clipper: Clips, given: Sequence[Stepping], model: nn.Module | None, on_event: OnEvent | None
) -> Attachment:
    optimizers = [each.optimizer for each in given]
    for existing in filter(None, (_find(clipper, optimizer) for optimizer in optimizers)):
        if not (existing._came_with_a_copy and _are_same(existing._optimizers, optimizers)):
            raise ValueError("this clipper is attached to this optimizer already")
        existing._came_with_a_copy, existing._model, existing._on_event = False, model, on_event
        existing._named = None
        return existing
    _warn_of_other_optimizers(clipper, optimizers)
    attachment = _tied(clipper, optimizers, model, on_event)
    for each, guard in zip(given, attachment._guards, strict=True):
        for wrapper in each.wrappers:
            _internals.show_accelerate_the_step(wrapper, guard.step)
    return attachment


def _tied(
    clipper: Clips,
    optimizers: Sequence[Optimizer],
    model: nn.Module | None,
    on_event: OnEvent | None,
) -> Attachment:
    attachment = Attachment(clipper, [_guard_of(each) for each in optimizers], model, on_event)
    for guard in attachment._guards:
        guard.clients.append(attachment)
    return attachment


def _guard_of(optimizer: Optimizer) -> OptimizerGuard:
    if (guard := _GUARDS.get(id(optimizer))) is None:
        guard = _GUARDS[id(optimizer)] = OptimizerGuard(optimizer)
        if not hasattr(optimizer, "__deepcopy__"):
            vars(optimizer)["__deepcopy__"] = _CopiedWithClippers(optimizer)
    return guard


def _warn_of_other_optimizers(clipper: Clips, optimizers: Sequence[Optimizer]) -> None:
    """One that holds some of the same parameters is being replaced, and is no mistake."""

    def has_another() -> bool:
        guarded = [guard.optimizer for guard in _GUARDS.values()]
        held = (param_ids(other) for other in guarded if _find(clipper, other))
        return any(all(ids.isdisjoint(param_ids(own)) for own in optimizers) for ids in held)

    if has_another():
        gc.collect()  # An optimizer that was dropped lives on until then, through its guard.
        if has_another():
            warn(
                "this clipper is attached to another optimizer too, so each is clipped by its own "
                "norm, and those norms share one history: call attach([first, second]) for one "
                "norm over both, or give each a clipper of its own"
            )


def _are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _attachments(optimizer: Optimizer) -> list[Attachment]:
    guard = _GUARDS.get(id(optimizer))
    return [each for each in (guard.clients if guard else ()) if isinstance(each, Attachment)]


def _find(clipper: Clips, optimizer: Optimizer) -> Attachment | None:
    return next((each for each in _attachments(optimizer) if each._clipper is clipper), None)


def _restored(
    clipper: Clips,
    given: Optimizer | list[Optimizer],
    model: nn.Module | None,
    is_attached: bool,
    on_event: OnEvent | None,
) -> Attachment:
    """Pickles of a handle name this function."""
    optimizers = given if isinstance(given, list) else [given]
    attachment = _find(clipper, optimizers[0]) or _tied(clipper, optimizers, model, on_event)
    attachment._came_with_a_copy = True
    if not is_attached:
        attachment.remove()
    return attachment


def attach_copies(memo: dict[int, Any]) -> None:
    """Tie together whichever clippers and optimizers one `deepcopy` has finished all of."""
    for guard in list(_GUARDS.values()):
        copied = [
            each
            for each in _attachments(guard.optimizer)
            if all(id(part) in memo for part in (each._clipper, *each._guards))
        ]
        if not copied:
            continue
        for each in copied:
            optimizers = [memo[id(optimizer)] for optimizer in each._optimizers]
            clipper, model = memo[id(each._clipper)], copy.deepcopy(each._model, memo)
            memo[id(each)] = _restored(clipper, optimizers, model, True, each._on_event)
        order = [memo[id(each)] for each in copied]  # They run in the originals' order.
        _GUARDS[id(memo[id(guard.optimizer)])].clients.sort(
            key=lambda each: order.index(each) if each in order else len(order)
        )


class _CopiedWithClippers:
    """An optimizer's `__deepcopy__`. PyTorch's own copy drops whatever is attached."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __call__(self, memo: dict[int, Any]) -> Optimizer:
        optimizer = self._optimizer
        del vars(optimizer)["__deepcopy__"]
        try:
            copied = copy.deepcopy(optimizer, memo)
        finally:
            vars(optimizer)["__deepcopy__"] = self
        if (guard := _GUARDS.get(id(optimizer))) is not None:
            memo[id(guard)] = guard  # It says that the optimizer's copy is complete.
            attach_copies(memo)
        return copied
