"""What a step asks of a `torch.optim.Optimizer`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from clipcore._errors import warn
from clipcore_torch._attach import _internals
from clipcore_torch._attach._attachment import Attachment
from clipcore_torch._attach._loss_scale import NO_CHANGE, scale_gradients, unscaled
from clipcore_torch._attach._optimizers import params_of
from clipcore_torch._attach._patching import replace_attribute
from clipcore_torch._attach._step import Step, compiled_only_inside, never_compiled
from clipcore_torch._params._parameters import NamedParameters


@dataclass
class WrappedOptimizer:
    """An optimizer, and what its steps need to know of how it was wrapped."""

    optimizer: Optimizer
    inner_step: Callable[..., object]
    """`optimizer.step` as it was before."""
    instance_step: object
    """The same if it was set on the instance, as a scheduler's is, and otherwise None."""
    is_stock: bool
    our_hooks: list[RemovableHandle]
    clears_gradients: bool = False
    """Whether the last real step left the gradients None."""


class OptimizerStep(Step):
    """One call of `optimizer.step(*args, **kwargs)`.

    The gradients are final at once, or after the hooks that were there first, or, if there is a
    closure, only when the optimizer has called it.
    """

    _found: NamedParameters

    def __init__(
        self,
        wrapped: WrappedOptimizer,
        attachments: Sequence[Attachment],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        is_compiled: bool = False,
    ) -> None:
        super().__init__(attachments)
        self.depth = 0
        """How many calls of `step` have run their pre-hooks, and not yet their post-hooks."""
        self.args = args
        self.kwargs = kwargs
        self.has_closure = callable(kwargs.get("closure") or (args[0] if args else None))
        self._wrapped = wrapped
        self._optimizer = wrapped.optimizer
        self._is_compiled = is_compiled
        self._loss: object = None
        self._param_with_grad: Tensor | None = None

    @never_compiled
    def begin(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Decide now if the gradients are final. Returns the arguments for the optimizer's step."""
        args = self.args
        kwargs = self.kwargs
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._deciding_after(kwargs["closure"])}
        if self.has_closure:
            return (self._deciding_after(args[0]), *args[1:]), kwargs
        hooks = self._wrapped.our_hooks
        if not (self.can_stop and _internals.has_earlier_hook(self._optimizer, hooks)):
            self.decide(self.attachments)
        return args, kwargs

    def decide(self, attachments: Sequence[Attachment]) -> None:
        self._found = params_of(self._optimizer)
        super().decide(attachments)
        if self.is_skipped:
            self._hide_gradients()
            if not self._wrapped.is_stock:
                warn(
                    f"{type(self._optimizer).__name__}.step was called through a reference from "
                    "before attach, so the step runs without gradients instead of not at all: "
                    "attach first"
                )
            return
        self._param_with_grad = next((p for p in self._found.params if p.grad is not None), None)
        if self.bounds and not self._step_all_batches_but_the_last():
            self.copy_weights(self._found.params)

    def bound_update(self) -> None:
        if self.bounds and not self._wrapped.is_stock:
            for attachment in self.attachments:
                attachment.follow_replaced_weights()
        super().bound_update()

    @never_compiled
    def check_after_stepping(self) -> None:
        if not self.is_decided:
            raise RuntimeError(
                "the optimizer never called its closure, so nothing was clipped"
                ": call backward yourself, and step without a closure"
            )
        if self._param_with_grad is not None:
            self._wrapped.clears_gradients = self._param_with_grad.grad is None

    @compiled_only_inside
    def _run_optimizer(self) -> object:
        args, kwargs = self.begin()
        result = self._wrapped.inner_step(*args, **kwargs)
        self.check_after_stepping()
        return result

    @never_compiled
    def _skip_optimizer(self) -> object:
        self._hide_gradients()
        _internals.tell_scheduler_of_step(self._optimizer)
        return self._loss

    def _unscaled_gradients(self) -> contextlib.AbstractContextManager[None]:
        # A GradScaler leaves the unscaling to a fused optimizer, which must not do it again.
        if (scale := getattr(self._optimizer, "grad_scale", None)) is not None:
            # Not a division, whose divisor a device would round to the gradients' dtype.
            scale_gradients(self._found.params, scale.reciprocal())
            self.patches.append(replace_attribute(self._optimizer, "grad_scale", None))
        # Other optimizers take the scaler itself, and expect the gradients as they came.
        scaler = self.kwargs.get("grad_scaler")
        if scaler is None or not scaler.is_enabled():
            return NO_CHANGE
        _internals.show_scaler_the_overflows(scaler, self._optimizer)
        zeroes = any(each.runtime.policy.on_bad_step == "zero" for each in self.attachments)
        return unscaled([self._optimizer], zeroes_bad_steps=zeroes)

    def _optimizers(self) -> Sequence[Optimizer]:
        return [self._optimizer]

    def _clip(self, attachment: Attachment) -> bool:
        optimizer = self._optimizer
        skip = attachment.decide(optimizer, self._found, self._loss, is_skipped=self.is_skipped)
        if not isinstance(skip, Tensor):
            return skip
        # The fused kernel skips on this flag, which a GradScaler or another clipper may have set.
        flag = skip.float()
        if (earlier := getattr(optimizer, "found_inf", None)) is not None:
            flag = torch.maximum(flag, earlier.to(flag.device).clamp(max=1).reshape(()))
        self.patches.append(replace_attribute(optimizer, "found_inf", flag))
        return False

    def _deciding_after(self, closure: Callable[[], object]) -> Callable[[], object]:
        def deciding_closure() -> object:
            self._loss = closure()
            if self.is_decided:
                raise RuntimeError(
                    "the optimizer called its closure twice in one step, which would be two "
                    "observations: call the clipper yourself on the gradients that are applied"
                )
            self.decide(self.attachments)
            return self._loss

        return never_compiled(deciding_closure)

    def _step_all_batches_but_the_last(self) -> bool:
        """Says if it could. The call that is under way then steps the last batch alone.

        PyTorch's optimizers treat each tensor on its own, so only one batch needs a copy at a time.
        """
        optimizer = self._optimizer
        wrapped = self._wrapped
        if len(self.bounds) > 1 or self._is_compiled or not (self.can_stop and wrapped.is_stock):
            return False
        if not self.bounds[0].has_several_batches():
            return False
        number_of = self.bounds[0].batch_numbers()
        numbers = sorted({number_of[id(p)] for p in self._found.params if id(p) in number_of})
        if len(numbers) < 2 or not _internals.can_step_in_batches(
            optimizer, wrapped.our_hooks, wrapped.instance_step
        ):
            return False
        whole = [group["params"] for group in optimizer.param_groups]
        self.patches.append(functools.partial(_set_params, optimizer, whole))
        self.depth += 1  # So that the hooks of these calls do not end the step.
        for number in numbers:
            batch = [
                [p for p in own if number_of.get(id(p), numbers[0]) == number] for own in whole
            ]
            _set_params(optimizer, batch)
            self.copy_weights([p for own in batch for p in own], only_with_gradients=True)
            if number != numbers[-1]:
                type(optimizer).step(optimizer)
                self.bound_update()
        self.depth -= 1
        return True

    def _hide_gradients(self) -> None:
        """Until the step ends, so that an optimizer that cannot be stopped has nothing to apply."""
        params = self._found.params
        if not self._wrapped.clears_gradients:
            grads = [param.grad for param in params]
            self.patches.append(functools.partial(self._show_gradients, grads))
        for param in params:
            param.grad = None

    def _show_gradients(self, grads: list[Tensor | None]) -> None:
        # If the loop counts on `step` or a hook to clear them, bad gradients would otherwise stay.
        may_clear = not self._wrapped.is_stock or _internals.has_other_post_hook(
            self._optimizer, self._wrapped.our_hooks
        )
        for param, grad in zip(self._found.params, grads, strict=True):
            param.grad = grad.detach().zero_() if may_clear and grad is not None else grad


def _set_params(optimizer: Optimizer, by_group: list[list[Tensor]]) -> None:
    for group, params in zip(optimizer.param_groups, by_group, strict=True):
        group["params"] = params
