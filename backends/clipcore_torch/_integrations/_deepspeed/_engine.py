"""Standing in front of an engine's step, backward pass and checkpoints."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol, cast

from torch import Tensor

from clipcore import StateError
from clipcore._engine._stacks import Stacks
from clipcore._errors import warn
from clipcore._rules._rule import resolve
from clipcore_torch._attach import attach_to_optimizers
from clipcore_torch._attach._attachment import TARGETS, Attachment, Target
from clipcore_torch._attach._patching import wrap_method
from clipcore_torch._integrations._deepspeed import _internals
from clipcore_torch._integrations._deepspeed._partitions import Partitions
from clipcore_torch._integrations._deepspeed._step import EngineStep
from clipcore_torch._params._tensors import StepTensors
from clipcore_torch._runtime._base import BaseClipper, runtime_of
from clipcore_torch._runtime._runtime import OnEvent

_KEY = "clipcore"
"""In a checkpoint's client state, a list of the attached clippers' states, in their order."""


class Saveable(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None: ...


class EngineAttachment(Attachment):
    """One clipper on an engine."""

    partitions: Partitions | None
    on_optimizer: Attachment | None
    """At stage 0 in float32 there are no partitions, and the engine steps an ordinary optimizer."""
    saved_by: Saveable | None
    """What loading the engine's checkpoint loads: the clipper, its guard, or nothing."""
    came_after_a_load: bool

    def remove(self) -> None:
        if self.on_optimizer is not None:
            self.on_optimizer.remove()
        super().remove()

    def stepped(self) -> Attachment:
        return self.on_optimizer or self

    def _stepped_tensors(self) -> StepTensors:
        assert self.partitions is not None
        return self.runtime.slicer.sliced(self.partitions.masters())


def attach_to_engine(
    clipper: BaseClipper, engine: Any, on_event: OnEvent | None, saved_by: Saveable | None
) -> Attachment:
    if (feature := _internals.unsupported_feature(engine)) is not None:
        raise ValueError(
            f"clipcore cannot attach to this DeepSpeed engine, which has {feature}"
            ": turn that off in its config"
        )
    target = cast(_EngineTarget | None, TARGETS.get(id(engine)))
    if target is not None and target.attachment_of(clipper):
        raise ValueError(
            "this clipper is attached to this engine already: attach once, outside the loop"
        )
    partitions = None
    if engine.optimizer is not engine.basic_optimizer:
        if runtime_of(clipper).has_groups():
            raise ValueError(
                "DeepSpeed's shards are found without process_group and sharded: leave those out"
            )
        partitions = Partitions(engine) if target is None else target.partitions
        assert partitions is not None
        stacks = Stacks(partitions.layout, runtime_of(clipper).slicer.patterns)
        resolve(clipper.rule, stacks.layout)  # It raises if the rule does not suit them.
    if engine.gradient_clipping() > 0:
        warn(
            f"DeepSpeed's gradient_clipping is {engine.gradient_clipping()} (1.0 unless it is "
            'set), and clips whatever the rule decides: put "gradient_clipping": 0 in its config'
        )
    on_optimizer = None
    if partitions is None:
        on_optimizer = attach_to_optimizers(clipper, engine.optimizer, engine.module, on_event)
    targets = [target or _EngineTarget(engine, partitions)]
    attachment = EngineAttachment(clipper, targets, engine.module, on_event)
    attachment.partitions = partitions
    attachment.on_optimizer = on_optimizer
    attachment.saved_by = saved_by
    attachment.came_after_a_load = saved_by is not None and _internals.has_loaded_a_checkpoint(
        engine
    )
    return attachment


class _EngineTarget(Target):
    """One for each engine, however many clippers are attached to it."""

    attachments: list[EngineAttachment]  # type: ignore[assignment]

    def __init__(self, engine: Any, partitions: Partitions | None) -> None:
        super().__init__(engine)
        self.partitions = partitions
        self._loss: Tensor | None = None
        self.patches += [
            wrap_method(engine, "backward", self._backward),
            wrap_method(engine, "step", self._step_engine),
            wrap_method(engine, "save_checkpoint", self._save),
            wrap_method(engine, "load_checkpoint", self._load),
        ]
        if partitions is not None:
            self.patches.append(wrap_method(engine.optimizer, "step", self._step_optimizer))

    def _backward(self, backward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        share = backward(*args, **kwargs)  # The shares of one step add up to its loss.
        if any(each.runtime.wants_loss for each in self.attachments):
            own = share.detach().float().reshape(())
            self._loss = own.clone() if self._loss is None else self._loss + own
        return share

    def _step_engine(self, step: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        engine = self.wrapped
        # If the loop counts the micro-batches itself, every call is a step.
        if engine.is_gradient_accumulation_boundary() or not engine.managed_gradient_accumulation():
            for each in self.attachments:
                if each.runtime.wants_loss:
                    each.runtime.losses.observe_if_none(self._loss, weight=1.0)
                _warn_of_a_missed_history(each)
            self._loss = None
        return step(*args, **kwargs)

    def _step_optimizer(self, step: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        assert self.partitions is not None
        outer_step = functools.partial(step, *args, **kwargs)
        outcome = EngineStep(self.partitions, self.attachments, outer_step).run()
        if self.attachments:
            self.partitions.storage.report_norm(self.attachments[0].clipper.metrics()["norm"])
        return outcome.result

    def _save(self, save: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        given = inspect.signature(save).bind(*args, **kwargs).arguments
        for supervisor in filter(None, [each.stepped().supervisor for each in self.attachments]):
            supervisor.before_saving()
        states = [(each.saved_by or each.clipper).state_dict() for each in self.attachments]
        return save(**{**given, "client_state": {**given.get("client_state", {}), _KEY: states}})

    def _load(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
        given = inspect.signature(load).bind(*args, **kwargs).arguments
        path, client_state = load(*args, **kwargs)
        goes_on = given.get("load_optimizer_states", True) and not given.get("load_module_only")
        states = (client_state or {}).get(_KEY)
        if goes_on and states and any(each.saved_by for each in self.attachments):
            if len(states) != len(self.attachments):
                raise StateError(
                    f"the checkpoint has the states of {len(states)} clipper(s), but "
                    f"{len(self.attachments)} are attached: attach after loading it, to start "
                    "afresh"
                )
            for each, state in zip(self.attachments, states, strict=True):
                if each.saved_by is not None:
                    each.saved_by.load_state_dict(state)
        return path, client_state


def _warn_of_a_missed_history(attachment: EngineAttachment) -> None:
    if attachment.came_after_a_load:
        attachment.came_after_a_load = False
        if attachment.runtime.bound_rule.has_history and not attachment.clipper.metrics()["steps"]:
            warn(
                "the engine loaded a checkpoint before attach, so the clipper starts without a "
                "history: to resume one, attach first"
            )
