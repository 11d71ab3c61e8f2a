"""Standing in front of `optimizer.step`, to make a `Step` of each call.

Hooks cannot do that alone: they cannot stop a step, some optimizers run none, and none runs after
an exception. So `step` is wrapped, and hooks catch only the calls through a reference from before.
"""

import functools
import types
from typing import Any

import torch
from torch.optim import Optimizer

from clipcore_torch._attach import _internals
from clipcore_torch._attach._attachment import Attachment, Target
from clipcore_torch._attach._loss_scale import ScalerProbe, forget_loss_scale
from clipcore_torch._attach._optimizer_step import OptimizerStep, WrappedOptimizer
from clipcore_torch._attach._optimizers import is_stock
from clipcore_torch._attach._patching import replace_attribute, undo_all
from clipcore_torch._attach._step import compiled_only_inside, never_compiled
from clipcore_torch._params._misuse import refuse_step_on_a_partition


class OptimizerTarget(Target):
    """One for each optimizer, however many clippers are attached to it."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        instance_step = vars(optimizer).get("step")
        self._known = WrappedOptimizer(
            optimizer, optimizer.step, instance_step, is_stock(optimizer), []
        )
        self._running: OptimizerStep | None = None
        self._has_stepped = False

        # A method with the attributes of the old one, since schedulers and GradScaler look at it.
        @functools.wraps(type(optimizer).step)
        def step(owner: Optimizer, /, *args: Any, **kwargs: Any) -> object:
            if owner is not optimizer:  # A copy took this attribute along.
                return type(owner).step(owner, *args, **kwargs)
            return self._run_step(args, kwargs)

        vars(step).update(getattr(instance_step, "__dict__", {}), __wrapped__=type(optimizer).step)
        self.step = types.MethodType(step, optimizer)
        self.patches.append(replace_attribute(optimizer, "step", self.step))
        self._scaler_probe = ScalerProbe(self._count_dropped_step, self._show_scaler)
        if not _internals.takes_found_inf(optimizer):
            probe = replace_attribute(optimizer, _internals.TAKES_FOUND_INF, self._scaler_probe)
            self.patches.append(probe)
        if _internals.takes_hooks(optimizer):
            self._known.our_hooks = [
                optimizer.register_step_pre_hook(self._before_step),
                # First, since the others may read the weights, as a moving average does.
                _internals.register_first_post_hook(optimizer, self._after_step),
            ]
            self.patches += [hook.remove for hook in self._known.our_hooks]

    def close(self) -> None:
        if self._running is not None and not self._running.can_stop:
            undo_all(self._running.patches)
        super().close()

    def join_running_step(self, attachment: Attachment) -> None:
        """For a clipper that was attached from inside the closure of a step, if this is one."""
        if not _internals.is_stepping(self.wrapped):
            return
        step = self._running
        if step is None:
            step = self._running = OptimizerStep(self._known, [], (), {})
            step.depth = 1
        step.attachments.append(attachment)
        if step.is_decided or not step.has_closure:
            step.decide([attachment])

    def _show_scaler(self, scaler: object) -> None:
        for attachment in self.attachments:
            attachment.watch_scaler(scaler)

    def _count_dropped_step(self) -> None:
        for attachment in self.attachments:
            if attachment.targets[0] is self:  # A list's optimizers share their steps.
                attachment.runtime.count_step_dropped_by_scaler()

    @compiled_only_inside
    def _run_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if not self.attachments or (self._running is not None and self._running.can_stop):
            return self._known.inner_step(*args, **kwargs)
        had_grad_enabled = torch.is_grad_enabled()
        try:
            return self._begin(args, kwargs, is_compiled=_is_traced()).run().result
        except BaseException:
            forget_loss_scale(self.wrapped)
            torch.set_grad_enabled(had_grad_enabled)  # A Ctrl-C can skip the end of `no_grad`.
            raise
        finally:
            self._running = None

    @never_compiled
    def _begin(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_compiled: bool = False
    ) -> OptimizerStep:
        if self._running is not None:  # A step that only hooks saw has raised.
            undo_all(self._running.patches)
        if not self._has_stepped:
            refuse_step_on_a_partition()
            self._has_stepped = True
        self._scaler_probe.is_waiting = False
        attachments = [] if _internals.is_filling_state(self.wrapped) else self.attachments
        self._running = OptimizerStep(
            self._known, attachments, args, kwargs, is_compiled=is_compiled
        )
        return self._running

    @never_compiled
    def _before_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = self._running
        if step is not None and (step.can_stop or _internals.is_stepping(self.wrapped)):
            step.depth += 1
            if not (step.is_decided or step.has_closure):  # It has waited for earlier hooks.
                step.decide(step.attachments)
            return None
        step = self._begin(args[1:], kwargs)
        step.depth = 1
        rest, kwargs = step.begin()
        return (args[0], *rest), kwargs

    @never_compiled
    def _after_step(self, *_: object) -> None:
        step = self._running
        if step is None:
            return
        step.depth -= 1
        if step.depth == 0 and not step.can_stop:
            self._running = None
            step.end()
            step.check_after_stepping()
        elif step.depth == 0 and _internals.runs_hooks(self.wrapped):
            # The other hooks are to see the weights as the bound and a guard have left them.
            is_supervised = any(each.supervisor for each in step.attachments)
            if step.bounds or is_supervised:
                step.end()


def _is_traced() -> bool:
    """A frame of its own, which `torch.compile` traces although it skips the caller's."""
    return torch.compiler.is_compiling()
