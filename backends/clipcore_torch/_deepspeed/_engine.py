"""Standing in front of an engine's step, backward pass and checkpoints."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from clipcore import StateError
from clipcore._adapter import Layout, Needs, warn
from clipcore_torch._attach import Clips, Handle, OnEvent, attach
from clipcore_torch._bounding import Bounding
from clipcore_torch._call import Call
from clipcore_torch._deepspeed._internals import has_loaded_a_checkpoint, unsupported_feature
from clipcore_torch._deepspeed._partitions import Partitions
from clipcore_torch._guard import Clipped
from clipcore_torch._losses import Losses
from clipcore_torch._optimizers import stepping_optimizers

_KEY = "clipcore"
"""In a checkpoint's client state, a list of the attached clippers' states."""
_GUARDS: "weakref.WeakValueDictionary[int, _EngineGuard]" = weakref.WeakValueDictionary()


class ClipsInEngines(Clips, Protocol):
    _needs: Needs
    _losses: Losses

    def metrics(self) -> dict[str, Any]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None: ...
    def _check_engine(self, layout: Layout) -> None: ...
    def _clip_in_engine(
        self, call: Call, masters: Callable[[], Call], on_event: OnEvent | None
    ) -> Clipped: ...


class EngineAttachment(Handle):
    def __init__(
        self, clipper: ClipsInEngines, guard: "_EngineGuard", on_event: OnEvent | None
    ) -> None:
        self._clipper, self._guard, self._on_event = clipper, guard, on_event
        self._on_optimizer: Handle | None = None
        """At stage 0 in float32, the engine steps an ordinary optimizer."""
        self._restores = True
        """A trainer's callback does that itself."""
        self._came_after_a_load = has_loaded_a_checkpoint(guard.engine)

    def remove(self) -> None:
        if self._on_optimizer is not None:
            self._on_optimizer.remove()
        if self in self._guard.clients:
            self._guard.clients.remove(self)
            if not self._guard.clients:
                self._guard.close()


def attach_to_engine(clipper: ClipsInEngines, engine: Any, on_event: OnEvent | None) -> Handle:
    if (feature := unsupported_feature(engine)) is not None:
        raise ValueError(f"clipcore cannot attach to this DeepSpeed engine, which has {feature}")
    guard = _GUARDS.get(id(engine)) or _EngineGuard(engine)
    if any(each._clipper is clipper for each in guard.clients):
        raise ValueError("this clipper is attached to this engine already")
    if guard.partitions is not None:
        clipper._check_engine(guard.partitions.layout)
    if engine.gradient_clipping() > 0:
        warn(
            f"DeepSpeed's gradient_clipping is {engine.gradient_clipping()} (1.0 unless it is "
            'set), and clips whatever the rule decides: put "gradient_clipping": 0 in its config'
        )
    attachment = EngineAttachment(clipper, guard, on_event)
    if guard.partitions is None:
        stepping = stepping_optimizers(engine.optimizer, may_skip=clipper._policy.may_skip)
        attachment._on_optimizer = attach(clipper, stepping, engine.module, on_event)
    if not guard.clients:
        guard.open()
    guard.clients.append(attachment)
    return attachment


class _EngineGuard:
    """One for each engine. It runs its clients in the order in which they came."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.clients: list[EngineAttachment] = []
        is_ordinary = engine.optimizer is engine.basic_optimizer
        self.partitions = None if is_ordinary else Partitions(engine)
        self._loss: Tensor | None = None
        self._undo = contextlib.ExitStack()

    def open(self) -> None:
        engine, enter = self.engine, self._undo.enter_context
        _GUARDS[id(engine)] = self
        enter(_wrapped(engine, "backward", self._backward))
        enter(_wrapped(engine, "step", self._step))
        enter(_wrapped(engine, "save_checkpoint", self._save))
        enter(_wrapped(engine, "load_checkpoint", self._load))
        if self.partitions is not None:
            enter(_wrapped(engine.optimizer, "step", self._step_partitions))

    def close(self) -> None:
        del _GUARDS[id(self.engine)]
        self._undo.close()

    def _backward(self, backward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        share = backward(*args, **kwargs)  # The shares of one step add up to its loss.
        if any(each._clipper._needs.loss for each in self.clients):
            own = share.detach().float().reshape(())
            self._loss = own.clone() if self._loss is None else self._loss + own
        return share

    def _step(self, step: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        engine = self.engine
        # If the loop counts the micro-batches itself, every call is a step.
        if engine.is_gradient_accumulation_boundary() or not engine.managed_gradient_accumulation():
            loss, self._loss = self._loss, None
            for each in self.clients:
                if each._clipper._needs.loss:
                    each._clipper._losses.observe_if_none(loss)
                _warn_of_a_missed_history(each)
        return step(*args, **kwargs)

    def _step_partitions(self, step: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        """The engine's own step always runs, because it also clears and unscales."""
        assert self.partitions is not None
        holder, verdicts = self.partitions.holder, self._clip(self.partitions)
        is_skipped = any(verdict.skip for verdict in verdicts)
        starts = [] if is_skipped else [verdict.start_bounding for verdict in verdicts]
        boundings = [start() for start in starts if start is not None]
        with contextlib.ExitStack() as stack:
            if is_skipped or boundings:
                for name, method in holder.plain_step_overrides().items():
                    stack.enter_context(_replaced(holder.outer, name, method))
                for inner in holder.optimizers():
                    bounded = functools.partial(_bounded_step, inner, boundings)
                    stack.enter_context(
                        _wrapped(inner, "step", _leave_out if is_skipped else bounded)
                    )
            result = step(*args, **kwargs)
        for bounding in boundings:
            bounding.finish()
        if self.clients:
            holder.report_norm(self.clients[0]._clipper.metrics()["norm"])
        return result

    @torch.no_grad()
    def _clip(self, partitions: Partitions) -> list[Clipped]:
        verdicts: list[Clipped] = []
        with partitions.gradients() as call:
            for each in self.clients:
                if any(verdict.skip for verdict in verdicts):  # It must learn nothing from it.
                    call = call._replace(grads=[None] * len(call.grads))
                clip = each._clipper._clip_in_engine
                verdicts.append(clip(call, partitions.masters, each._on_event))
        return verdicts

    def _save(self, save: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        given = inspect.signature(save).bind(*args, **kwargs).arguments
        states = [each._clipper.state_dict() for each in self.clients]
        return save(**{**given, "client_state": {**given.get("client_state", {}), _KEY: states}})

    def _load(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
        given = inspect.signature(load).bind(*args, **kwargs).arguments
        path, client_state = load(*args, **kwargs)
        goes_on = given.get("load_optimizer_states", True) and not given.get("load_module_only")
        states = (client_state or {}).get(_KEY)
        if goes_on and states and any(each._restores for each in self.clients):
            if len(states) != len(self.clients):
                raise StateError(
                    f"the checkpoint has the states of {len(states)} clipper(s), but "
                    f"{len(self.clients)} are attached: attach after loading it, to start afresh"
                )
            for each, state in zip(self.clients, states, strict=True):
                if each._restores:
                    each._clipper.load_state_dict(state)
        return path, client_state


def _warn_of_a_missed_history(attachment: EngineAttachment) -> None:
    if attachment._came_after_a_load and attachment._restores:
        attachment._came_after_a_load = False
        if attachment._clipper._needs.history and not attachment._clipper.metrics()["steps"]:
            warn(
                "the engine loaded a checkpoint before attach, so the clipper starts without a "
                "history: to resume one, attach first"
            )


def _leave_out(*_: object, **__: object) -> None:
    pass


def _bounded_step(
    optimizer: Any,
    boundings: list[Bounding],
    step: Callable[..., object],
    *args: Any,
    **kwargs: Any,
) -> object:
    """ZeRO shows the optimizer one partition at a time, and then copies it into the model."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    parts = [bounding.part(params, lambda: None) for bounding in boundings]
    for part in parts:
        part.copy_weights()
    try:
        return step(*args, **kwargs)
    finally:
        for part in parts:
            part.bound_all(is_in_place=True)


def _wrapped(
    owner: object, name: str, around: Callable[..., object]
) -> contextlib.AbstractContextManager[None]:
    """`around` takes the method, and then its arguments."""
    method = getattr(owner, name)
    return _replaced(owner, name, functools.wraps(method)(functools.partial(around, method)))


@contextlib.contextmanager
def _replaced(owner: object, name: str, method: Callable[..., object]) -> Iterator[None]:
    """If something has wrapped the method since, it stays in place and passes calls on."""
    attributes = vars(owner)
    own, attributes[name] = attributes.get(name), method
    try:
        yield
    finally:
        if attributes.get(name) is method:
            del attributes[name]
            attributes.update({} if own is None else {name: own})
