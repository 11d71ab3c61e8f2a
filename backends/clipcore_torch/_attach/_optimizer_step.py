"""What happens inside `optimizer.step()` once a clipper is attached.

Hooks alone would not do: they cannot stop a step, some optimizers run none, and none runs after an
exception. So `OptimizerPatch` wraps `step` on the instance, and each call becomes an
`OptimizerStep`. Hooks only catch the calls through a reference to `step` from before `attach`, and
let the user's own hooks run before the clipping and after the bound.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from clipcore._errors import warn
from clipcore_torch._attach import _internals, _optimizers
from clipcore_torch._attach._attachment import Attachment, F, Step, StepPatch, never_compiled
from clipcore_torch._attach._internals import replace_attribute, undo_all
from clipcore_torch._params import NamedParameters
from clipcore_torch._params._setup_checks import refuse_step_on_a_partition

_compiled_only_inside = cast(
    Callable[[F], F], functools.partial(torch.compiler.disable, recursive=False)
)
"""A decorator for functions on the way to the optimizer's own step, which may still be compiled."""


class _Skipped(BaseException):
    """Ends the optimizer's `step` early, also from inside a closure or a hook."""


class OptimizerPatch(StepPatch):
    """The wrapper and the hooks on one optimizer, however many clippers are attached to it.

    Attributes:
        step: The method that replaces `optimizer.step`.
        inner_step: `optimizer.step` as it was before.
        instance_step: The same if it was set on the instance, as a scheduler's is, or else None.
        clears_gradients: True if the last step that was not skipped left the gradients None.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self.inner_step: Callable[..., object] = optimizer.step
        self.instance_step = vars(optimizer).get("step")
        self.is_stock = _optimizers.is_stock(optimizer)
        self.clears_gradients = False
        self.hooks: list[RemovableHandle] = []
        self._running: OptimizerStep | None = None
        self._has_stepped = False
        self._is_scaler_waiting = False
        """True if a GradScaler has begun a step, and the optimizer has not stepped since."""

        # Schedulers and GradScaler inspect `step`, so it is a method with the old one's attributes.
        @functools.wraps(type(optimizer).step)
        def step(owner: Optimizer, /, *args: Any, **kwargs: Any) -> object:
            if owner is not optimizer:  # A copy took this attribute along.
                return type(owner).step(owner, *args, **kwargs)
            return self._run_step(args, kwargs)

        attributes = getattr(self.instance_step, "__dict__", {})
        vars(step).update(attributes, __wrapped__=type(optimizer).step)
        self.step = types.MethodType(step, optimizer)
        self.undos.append(replace_attribute(optimizer, "step", self.step))
        if not _internals.takes_found_inf(optimizer):
            probe = _optimizers.ScalerProbe(self._on_scaler_step)
            self.undos.append(replace_attribute(optimizer, _internals.TAKES_FOUND_INF, probe))
        if _internals.takes_hooks(optimizer):
            self.hooks = [
                optimizer.register_step_pre_hook(self._pre_hook),
                # It goes first, since the others may read the weights, as a moving average does.
                _internals.register_first_post_hook(optimizer, self._post_hook),
            ]
            self.undos += [hook.remove for hook in self.hooks]

    def remove(self) -> None:
        if self._running is not None and not self._running.is_wrapped:
            undo_all(self._running.undos)
        super().remove()

    def join_running_step(self, attachment: Attachment) -> None:
        """Let a clipper take part in the current step, if it was attached from inside a closure."""
        if not _internals.is_stepping(self.target):
            return
        step = self._running
        if step is None:
            step = self._running = OptimizerStep(self, [], (), {})
            step.depth = 1
        step.attachments.append(attachment)
        if step.is_decided or not step.has_closure:
            step.clip_and_start_update([attachment])

    @_compiled_only_inside
    def _run_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Clip, run or skip the optimizer's own step, and end the step whatever happens."""
        if not self.attachments or (self._running is not None and self._running.is_wrapped):
            return self.inner_step(*args, **kwargs)
        had_grad_enabled = torch.is_grad_enabled()
        try:
            step = self._new_step(args, kwargs, is_compiled=_is_traced())
            step.is_wrapped = True
            try:
                try:
                    args, kwargs = step.begin()
                    result = self.inner_step(*args, **kwargs)
                    step.check_after_stepping()
                except _Skipped:
                    result = step.skip()
                step.end()
            except BaseException:
                step.end()  # The exception may also be a Ctrl-C inside `end`.
                raise
            return result
        except BaseException:
            _optimizers.remove_scaler_attributes(self.target)
            torch.set_grad_enabled(had_grad_enabled)  # A Ctrl-C can skip the end of `no_grad`.
            raise
        finally:
            self._running = None

    @never_compiled
    def _new_step(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_compiled: bool = False
    ) -> "OptimizerStep":
        if self._running is not None:  # A step that only the hooks saw has raised.
            undo_all(self._running.undos)
        if not self._has_stepped:
            refuse_step_on_a_partition()
            self._has_stepped = True
        self._is_scaler_waiting = False
        attachments = [] if _internals.is_filling_state(self.target) else self.attachments
        self._running = OptimizerStep(self, attachments, args, kwargs, is_compiled=is_compiled)
        return self._running

    @never_compiled
    def _pre_hook(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = self._running
        if step is not None and (step.is_wrapped or _internals.is_stepping(self.target)):
            step.depth += 1
            if not (step.is_decided or step.has_closure):  # The step has waited for earlier hooks.
                step.clip_and_start_update(step.attachments)
            return None
        step = self._new_step(args[1:], kwargs)
        step.depth = 1
        rest, kwargs = step.begin()
        return (args[0], *rest), kwargs

    @never_compiled
    def _post_hook(self, *_: object) -> None:
        step = self._running
        if step is None:
            return
        step.depth -= 1
        if step.depth != 0:
            return
        if not step.is_wrapped:
            self._running = None
            step.end()
            step.check_after_stepping()
            return
        # The other hooks are to see the weights as the bound and a guard have left them.
        may_change_weights = step.bounds or any(each.observer for each in step.attachments)
        if may_change_weights and _internals.runs_hooks(self.target):
            step.end()

    def _on_scaler_step(self, scaler: object) -> None:
        for attachment in self.attachments:
            attachment.watch_scaler(scaler)
        if self._is_scaler_waiting:  # The scaler dropped the last step.
            for attachment in self.attachments:
                if attachment.patches[0] is self:  # A list's optimizers share their steps.
                    attachment.runtime.diagnosis.count_steps(1, {"loss scale": 1})
        self._is_scaler_waiting = True


class OptimizerStep(Step):
    """One call of `optimizer.step(*args, **kwargs)`.

    The gradients are final at once, or after the hooks that were there first, or, if there is a
    closure, only when the optimizer has called it. The step clips at that moment.

    Attributes:
        is_wrapped: True if the call came through the wrapper, which can leave out a skipped step.
            If only the hooks see the call, a skipped step runs without gradients.
        depth: How many calls of `step` have run their pre-hooks, and not yet their post-hooks.
    """

    _params: NamedParameters

    def __init__(
        self,
        patch: OptimizerPatch,
        attachments: Sequence[Attachment],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        is_compiled: bool = False,
    ) -> None:
        super().__init__(attachments)
        self.is_wrapped = False
        self.is_decided = False
        self.depth = 0
        self.has_closure = callable(kwargs.get("closure") or (args[0] if args else None))
        self._patch = patch
        self._optimizer: Optimizer = patch.target
        self._args = args
        self._kwargs = kwargs
        self._is_compiled = is_compiled
        self._is_skipped = False
        self._loss: object = None
        self._param_with_grad: Tensor | None = None

    @never_compiled
    def begin(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Decide now if the gradients are final, and return the arguments for the inner step."""
        args, kwargs = self._args, self._kwargs
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._wrap_closure(kwargs["closure"])}
        if self.has_closure:
            return (self._wrap_closure(args[0]), *args[1:]), kwargs
        hooks = self._patch.hooks
        if not (self.is_wrapped and _internals.has_earlier_hook(self._optimizer, hooks)):
            self.clip_and_start_update(self.attachments)
        return args, kwargs

    def clip_and_start_update(self, attachments: Sequence[Attachment]) -> None:
        """Clip, and get ready for the update. To skip a wrapped step, raise `_Skipped`."""
        optimizer = self._optimizer
        params = self._params = _optimizers.get_params(optimizer)
        self.is_decided = True
        with self._unscale_gradients():
            for attachment in attachments:
                skip = attachment.clip_or_follow_round(
                    optimizer, params, self._loss, is_skipped=self._is_skipped
                )
                if isinstance(skip, Tensor):
                    self._set_found_inf(skip)
                else:
                    self._is_skipped |= skip
        if not self._is_skipped:
            self.start_update(attachments, [optimizer])
            self._param_with_grad = next((p for p in params.params if p.grad is not None), None)
            if self.bounds and not self._step_all_batches_but_the_last():
                self.copy_weights(params.params)
            return
        if self.is_wrapped:
            raise _Skipped
        self._hide_gradients()
        if not self._patch.is_stock:
            warn(
                f"{type(optimizer).__name__}.step was called through a reference from before "
                "attach, so the step runs without gradients instead of not at all: attach first"
            )

    @never_compiled
    def skip(self) -> object:
        """Do what even a skipped step has to do, and return what `step` would have returned."""
        self._hide_gradients()
        _internals.mark_as_stepped(self._optimizer)
        return self._loss

    @never_compiled
    def check_after_stepping(self) -> None:
        if not self.is_decided:
            raise RuntimeError(
                "the optimizer never called its closure, so nothing was clipped: call backward "
                "yourself, and step without a closure"
            )
        if self._param_with_grad is not None:
            self._patch.clears_gradients = self._param_with_grad.grad is None

    def bound_update(self) -> None:
        if not self._patch.is_stock:
            for attachment in self.attachments:
                attachment.follow_replaced_weights()
        super().bound_update()

    def _unscale_gradients(self) -> contextlib.AbstractContextManager[None]:
        """Return a context inside which the gradients have no loss scale."""
        optimizer = self._optimizer
        # A GradScaler leaves the unscaling to a fused optimizer, which must not do it again.
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            # In a division, a device would round the divisor to the gradients' dtype.
            _optimizers.scale_gradients(self._params.params, scale.reciprocal())
            self.undos.append(replace_attribute(optimizer, "grad_scale", None))
        # Other optimizers take the scaler itself, and expect the gradients as they came.
        scaler = self._kwargs.get("grad_scaler")
        if scaler is None or not scaler.is_enabled():
            return _optimizers.NO_CHANGE
        _internals.record_overflows(scaler, optimizer)
        zeroes = any(
            each.runtime.nonfinite_policy.on_nonfinite == "zero" for each in self.attachments
        )
        return _optimizers.unscale_temporarily([optimizer], zeroes_nonfinite=zeroes)

    def _set_found_inf(self, skip: Tensor) -> None:
        """Set the flag on which a fused kernel skips. A scaler or a clipper may have set it too."""
        flag = skip.float()
        if (earlier := getattr(self._optimizer, "found_inf", None)) is not None:
            flag = torch.maximum(flag, earlier.to(flag.device).clamp(max=1).reshape(()))
        self.undos.append(replace_attribute(self._optimizer, "found_inf", flag))

    def _wrap_closure(self, closure: Callable[[], object]) -> Callable[[], object]:
        def run_and_decide() -> object:
            self._loss = closure()
            if self.is_decided:
                raise RuntimeError(
                    "the optimizer called its closure twice in one step, which would be two "
                    "observations: call the clipper yourself on the gradients that are applied"
                )
            self.clip_and_start_update(self.attachments)
            return self._loss

        return never_compiled(run_and_decide)

    def _step_all_batches_but_the_last(self) -> bool:
        """Step and bound one batch at a time, and return False if that is not possible.

        PyTorch's optimizers treat each tensor on its own, so only one batch needs a copy at a time.
        The call of `step` that is under way then steps the last batch alone.
        """
        optimizer, patch, bound = self._optimizer, self._patch, self.bounds[0]
        if len(self.bounds) > 1 or len(bound.batches) < 2:
            return False
        if self._is_compiled or not (self.is_wrapped and patch.is_stock):
            return False
        batch_of = bound.batch_numbers()
        numbers = sorted({batch_of[id(p)] for p in self._params.params if id(p) in batch_of})
        if len(numbers) < 2:
            return False
        if not _internals.can_step_in_batches(optimizer, patch.hooks, patch.instance_step):
            return False
        groups = [group["params"] for group in optimizer.param_groups]
        self.undos.append(functools.partial(_set_params, optimizer, groups))
        self.depth += 1  # This keeps the hooks of these calls from ending the step.
        for number in numbers:
            # Parameters without a bound go with the first batch.
            batch = [[p for p in g if batch_of.get(id(p), numbers[0]) == number] for g in groups]
            _set_params(optimizer, batch)
            self.copy_weights([p for group in batch for p in group], only_with_gradients=True)
            if number != numbers[-1]:
                type(optimizer).step(optimizer)
                self.bound_update()
        self.depth -= 1
        return True

    def _hide_gradients(self) -> None:
        """Set the gradients to None until the step ends, so that no optimizer can apply them."""
        params = self._params.params
        if not self._patch.clears_gradients:
            grads = [param.grad for param in params]
            self.undos.append(functools.partial(self._restore_gradients, grads))
        for param in params:
            param.grad = None

    def _restore_gradients(self, grads: list[Tensor | None]) -> None:
        # The loop may count on `step` or a hook to clear the gradients, and NaN would then stay.
        patch = self._patch
        may_clear = not patch.is_stock or _internals.has_other_post_hook(patch.target, patch.hooks)
        for param, grad in zip(self._params.params, grads, strict=True):
            param.grad = grad.detach().zero_() if may_clear and grad is not None else grad


def _set_params(optimizer: Optimizer, by_group: list[list[Tensor]]) -> None:
    for group, params in zip(optimizer.param_groups, by_group, strict=True):
        group["params"] = params


def _is_traced() -> bool:
    """Ask in a frame of its own, which `torch.compile` traces although it skips the caller's."""
    return torch.compiler.is_compiling()
