"""Clipping inside a DeepSpeed engine, which holds the gradients. Nothing here imports DeepSpeed.

`_EnginePatch` wraps the engine's backward pass, step and checkpoints. `EngineShards` presents the
engine's gradients and master weights as this rank's shards of the model's tensors. At stage 0 in
float32 the engine steps an ordinary optimizer, and the clipper is attached to that as usual.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from clipcore import StateError
from clipcore._engine._layout import Stacks
from clipcore._errors import warn
from clipcore._rules._rule import resolve_rule
from clipcore_torch._attach import attach_to_optimizers
from clipcore_torch._attach._attachment import PATCHES, Attachment, Step, StepPatch
from clipcore_torch._attach._internals import replace_attribute, wrap_method
from clipcore_torch._attach._optimizers import get_params
from clipcore_torch._integrations import _internals
from clipcore_torch._params import collect_parameters, name_parameters, whole_shard
from clipcore_torch._params._sharding import Shards, combine_shards
from clipcore_torch._params._tensors import StepTensors, sharded_tensors
from clipcore_torch._runtime import OnEvent, get_runtime

_KEY = "clipcore"
"""The key in a checkpoint's client state for the list of the attached clippers' states."""
_WHY_OPAQUE = "in ZeRO's flat partitions: pass unit_axis=None"


class EngineShards:
    """An engine's gradients and master weights, as this rank's shards.

    They are in the model's order, so that saved state fits any stage, and a run without an engine.
    """

    def __init__(self, engine: Any) -> None:
        self.storage = storage = _internals.find_storage(engine)
        params = name_parameters(
            engine.module, collect_parameters(part.param for part in storage.slices)
        )
        positions = {id(part.param): i for i, part in enumerate(storage.slices)}
        self._order = [positions[id(param)] for param in params.params]
        self._slices = [storage.slices[i] for i in self._order]
        whole, cut = [], []
        for position, part in enumerate(self._slices):
            shard = whole_shard(params, position)._replace(shape=part.shape)
            whole.append(shard)
            if part.cut_by is not None:
                shard = shard._replace(split={part.cut_by: None}, groups=[part.cut_by])
            cut.append(shard)
        self._master_shards = self._grad_shards = combine_shards(cut, params, None, _WHY_OPAQUE)
        if storage.has_whole_gradients:
            self._grad_shards = combine_shards(whole, params, None)
        self.layout = self._grad_shards.layout

    def masters(self) -> StepTensors:
        """Return the weights that the inner optimizer steps. Its flat tensors are their owners."""
        return sharded_tensors(self._find_masters()._replace(grads=[None] * len(self._slices)))

    @contextlib.contextmanager
    def unscaled_gradients(self) -> Iterator[StepTensors]:
        """Yield the gradients without the loss scale. The engine steps on what becomes of them."""
        storage = self.storage
        in_engine_order = storage.gradients()
        scale = storage.loss_scale()
        grads = scaled = [in_engine_order[i] for i in self._order]
        if scale != 1:  # In float16, unscaled gradients would vanish.
            grads = [None if grad is None else grad.float() / scale for grad in scaled]
        shards = self._grad_shards._replace(grads=grads)
        if not storage.has_whole_gradients:
            pairs = zip(self._find_masters().weights, grads, strict=True)
            weights = [weight if g is None else weight.view(g.shape) for weight, g in pairs]
            shards = shards._replace(weights=weights)
        yield sharded_tensors(shards)
        for old, new in zip(scaled, grads, strict=True):
            if scale != 1 and old is not None and new is not None:
                # An overflow stays, or the loss scale would never back off.
                old.copy_(torch.where(old.isfinite(), new.mul_(scale), old))
        storage.refresh_gradient_norms(in_engine_order)

    def _find_masters(self) -> Shards:
        owners = [self.storage.master(part) for part in self._slices]
        distinct = {id(owner): owner for owner in owners}
        flat = {key: owner.detach().view(-1) for key, owner in distinct.items()}
        pairs = zip(owners, self._slices, strict=True)
        weights = [flat[id(owner)].narrow(0, part.start, part.size) for owner, part in pairs]
        return self._master_shards._replace(owners=owners, weights=weights)


class EngineAttachment(Attachment):
    """One clipper on an engine.

    Attributes:
        shards: The engine's tensors, or None if it steps an ordinary optimizer.
        on_optimizer: The attachment to that ordinary optimizer, if there is one.
        saved_by: What loading the engine's checkpoint loads: the clipper, its guard, or None.
        missed_a_load: True until the first step, if the engine loaded a checkpoint before `attach`.
    """

    shards: EngineShards | None
    on_optimizer: Attachment | None
    saved_by: Any
    missed_a_load: bool

    def remove(self) -> None:
        if self.on_optimizer is not None:
            self.on_optimizer.remove()
        super().remove()

    def innermost(self) -> Attachment:
        return self.on_optimizer or self

    def _tensors_to_bound(self) -> StepTensors:
        assert self.shards is not None
        return self.runtime.slicer.slice_stacks(self.shards.masters())


def attach_to_engine(
    clipper: object, engine: Any, on_event: OnEvent | None, saved_by: object
) -> Attachment:
    runtime = get_runtime(clipper)
    if (feature := _internals.find_unsupported_feature(engine)) is not None:
        raise ValueError(
            f"clipcore cannot attach to this DeepSpeed engine, which has {feature}: turn that off "
            "in its config"
        )
    patch = cast(_EnginePatch | None, PATCHES.get(id(engine)))
    if patch is not None and patch.find_attachment(clipper):
        raise ValueError(
            "this clipper is attached to this engine already: attach once, outside the loop"
        )
    shards = on_optimizer = None
    if engine.optimizer is not engine.basic_optimizer:
        if runtime.has_groups:
            raise ValueError(
                "DeepSpeed's shards are found without process_group and sharded: leave those out"
            )
        shards = (patch and patch.shards) or EngineShards(engine)
        layout = Stacks(shards.layout, runtime.slicer.patterns).layout
        resolve_rule(runtime.rule, layout)  # This raises if the rule does not suit the shards.
    if engine.gradient_clipping() > 0:
        warn(
            f"DeepSpeed's gradient_clipping is {engine.gradient_clipping()} (1.0 unless it is "
            'set), and clips whatever the rule decides: put "gradient_clipping": 0 in its config'
        )
    if shards is None:
        on_optimizer = attach_to_optimizers(clipper, engine.optimizer, engine.module, on_event)
    patch = patch or _EnginePatch(engine, shards)
    attachment = EngineAttachment(clipper, [patch], engine.module, on_event)
    attachment.shards = shards
    attachment.on_optimizer = on_optimizer
    attachment.saved_by = saved_by
    attachment.missed_a_load = saved_by is not None and _internals.has_loaded_a_checkpoint(engine)
    return attachment


class _EnginePatch(StepPatch):
    """The wrappers on one engine, however many clippers are attached to it."""

    attachments: list[EngineAttachment]  # type: ignore[assignment]

    def __init__(self, engine: Any, shards: EngineShards | None) -> None:
        super().__init__(engine)
        self.shards = shards
        self._loss: Tensor | None = None
        self.undos += [
            wrap_method(engine, "backward", self._backward),
            wrap_method(engine, "step", self._step_engine),
            wrap_method(engine, "save_checkpoint", self._save),
            wrap_method(engine, "load_checkpoint", self._load),
        ]
        if shards is not None:
            step = functools.partial(self._step_optimizer, shards)
            self.undos.append(wrap_method(engine.optimizer, "step", step))

    def _backward(self, backward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        result = backward(*args, **kwargs)  # The results of one step add up to its loss.
        if any(each.runtime.wants_loss for each in self.attachments):
            term = result.detach().float().reshape(())
            self._loss = term.clone() if self._loss is None else self._loss + term
        return result

    def _step_engine(self, step: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        engine = self.target
        # If the loop counts the micro-batches itself, every call is a step.
        if engine.is_gradient_accumulation_boundary() or not engine.managed_gradient_accumulation():
            for each in self.attachments:
                if each.runtime.wants_loss:
                    each.runtime.losses.add_if_empty(self._loss, weight=1.0)
                _warn_of_missed_load(each)
            self._loss = None
        return step(*args, **kwargs)

    def _step_optimizer(
        self, shards: EngineShards, outer_step: Callable[..., object], *args: Any, **kwargs: Any
    ) -> object:
        """Clip, and run the step of DeepSpeed's own optimizer.

        That step always runs, because it also clears and unscales. What is skipped or bounded is
        the ordinary optimizer inside it.
        """
        step, storage = Step(self.attachments), shards.storage
        try:
            if self._clip(shards):
                _wrap_inner_steps(step, storage, lambda *_, **__: None)
            else:
                step.start_update(step.attachments, storage.optimizers())
                if step.bounds:
                    _wrap_inner_steps(step, storage, functools.partial(_step_with_bound, step))
            result = outer_step(*args, **kwargs)
            step.end()
        except BaseException:
            step.end()  # The exception may also be a Ctrl-C inside `end`.
            raise
        if self.attachments:
            storage.report_norm(self.attachments[0].runtime.metrics()["norm"])
        return result

    def _clip(self, shards: EngineShards) -> bool:
        """Let each clipper work on the gradients, and return whether any skips the step."""
        is_skipped = False
        modules, optimizers = [self.target.module], shards.storage.optimizers()
        with torch.no_grad(), shards.unscaled_gradients() as unsliced:
            for each in list(self.attachments):
                tensors = each.runtime.slicer.slice_stacks(unsliced)
                each.runtime.prepare(tensors.layout, tensors.device)
                is_skipped = bool(each.clip(tensors, modules, optimizers, is_skipped=is_skipped))
        return is_skipped

    def _save(self, save: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        arguments = inspect.signature(save).bind(*args, **kwargs).arguments
        for each in self.attachments:
            if (observer := each.innermost().observer) is not None:
                observer.before_saving()
        states = [(each.saved_by or each.runtime).state_dict() for each in self.attachments]
        arguments["client_state"] = {**arguments.get("client_state", {}), _KEY: states}
        return save(**arguments)

    def _load(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
        given = inspect.signature(load).bind(*args, **kwargs).arguments
        path, client_state = load(*args, **kwargs)
        is_resume = given.get("load_optimizer_states", True) and not given.get("load_module_only")
        states = (client_state or {}).get(_KEY)
        if is_resume and states and any(each.saved_by for each in self.attachments):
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


def _wrap_inner_steps(
    step: Step, storage: _internals.OptimizerStorage, around: Callable[..., object]
) -> None:
    """Until `step` ends, call `around` with each inner optimizer, its `step` and the arguments."""
    for name, method in storage.plain_step_overrides().items():
        step.undos.append(replace_attribute(storage.outer, name, method))
    for inner in storage.optimizers():
        step.undos.append(wrap_method(inner, "step", functools.partial(around, inner)))


def _step_with_bound(
    step: Step, optimizer: Any, inner_step: Callable[..., object], *args: Any, **kwargs: Any
) -> object:
    # ZeRO shows the optimizer one partition at a time, and then copies it into the model.
    step.copy_weights(get_params(optimizer).params)
    try:
        return inner_step(*args, **kwargs)
    finally:
        step.bound_update()


def _warn_of_missed_load(attachment: EngineAttachment) -> None:
    if attachment.missed_a_load:
        attachment.missed_a_load = False
        runtime = attachment.runtime
        if runtime.resolved_rule.has_history and not runtime.metrics()["steps"]:
            warn(
                "the engine loaded a checkpoint before attach, so the clipper starts without a "
                "history: to resume one, attach first"
            )
