"""Standing in front of `optimizer.step`, to clip once in each step and to leave one out whole.

Hooks cannot do that alone: they cannot stop a step, some optimizers run none, and none runs after
an exception. They only catch a step that is called through a reference from before `attach`.
"""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from clipcore._adapter import warn
from clipcore_torch import _internals
from clipcore_torch._bounding import Bounding
from clipcore_torch._deepspeed._misuse import refuse_client_optimizer
from clipcore_torch._loss_scale import forget_loss_scale, rescale
from clipcore_torch._optimizers import is_stock, kernel_can_skip
from clipcore_torch._parameters import Listed, listed

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_ABSENT = object()


class Clipped(NamedTuple):
    skip: bool | Tensor
    """A tensor is for the optimizer's kernel."""
    start_bounding: Callable[[], Bounding] | None = None


class Client(Protocol):
    def _clip(
        self,
        optimizer: Optimizer,
        params: Listed,
        loss: object,
        *,
        kernel_can_skip: bool,
        is_skipped: bool,
    ) -> Clipped: ...


class _Leave(BaseException):
    """Leaves the optimizer's `step`, also from inside a closure or a hook."""


class _Step:
    def __init__(self, *, can_leave: bool) -> None:
        self.can_leave = can_leave
        """Whether the guard's own `step` is on the stack, to catch `_Leave`."""
        self.depth = 0 if can_leave else 1
        """How many calls of `step` have run their pre-hooks, and not yet their post-hooks."""
        self.has_closure = self.is_clipped = self.is_compiled = False
        self.boundings: list[Bounding] = []
        self.loss: object = None
        self.param_with_grad: Tensor | None = None
        self.undo = contextlib.ExitStack()


class OptimizerGuard:
    """One for each optimizer. It runs its clients in the order in which they came."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.clients: list[Client] = []
        self._step: _Step | None = None
        self._step_clears_grads = self._has_bounded = self._has_clipped = False
        self._own_step, self._inner_step = vars(optimizer).get("step"), optimizer.step

        # A method with the attributes of the old one, since schedulers and GradScaler look at it.
        @functools.wraps(type(optimizer).step)
        def step(owner: Optimizer, /, *args: Any, **kwargs: Any) -> object:
            if owner is not optimizer:  # A copy took this attribute along.
                return type(owner).step(owner, *args, **kwargs)
            return self._guarded_step(args, kwargs)

        vars(step).update(getattr(self._own_step, "__dict__", {}), __wrapped__=type(optimizer).step)
        self.step = vars(optimizer)["step"] = types.MethodType(step, optimizer)
        self._hooks = []
        if _internals.takes_hooks(optimizer):
            self._hooks = [
                optimizer.register_step_pre_hook(self._before_step),
                optimizer.register_step_post_hook(self._after_step),
            ]

    def close(self) -> None:
        """If something has wrapped `step` since, it stays in place and passes calls on."""
        self._finish()
        for hook in self._hooks:
            hook.remove()
        if vars(self.optimizer).get("step") is self.step:
            _set(self.optimizer, "step", self._own_step or _ABSENT)

    def clip_inside_step(self, client: Client) -> None:
        """For a client that came when the optimizer's step had begun."""
        self._step = self._step or _Step(can_leave=False)
        self._step.is_clipped = False
        self._clip([client])

    @functools.partial(torch.compiler.disable, recursive=False)
    def _guarded_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if not self.clients or (self._step is not None and self._step.can_leave):
            return self._inner_step(*args, **kwargs)
        step = _Step(can_leave=True)
        step.is_compiled = _is_traced()
        try:
            args, kwargs = self._begin(step, args, kwargs)
            result = self._inner_step(*args, **kwargs)
            self._after_real_step(step)
        except _Leave:
            _internals.tell_scheduler_of_step(self.optimizer)
            return step.loss
        except BaseException:
            step.undo.close()
            forget_loss_scale(self.optimizer)
            raise
        finally:
            self._finish()
            if step.boundings:
                self._bound_update(step)
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, step: _Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        self._finish()
        self._step = step
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._clipping(step, kwargs["closure"])}
        if args and callable(args[0]):
            return (self._clipping(step, args[0]), *args[1:]), kwargs
        # A hook that was there first may still be working on the gradients.
        if not (step.can_leave and _internals.has_earlier_hook(self.optimizer, self._hooks)):
            self._clip()
        return args, kwargs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _finish(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.undo.close()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = self._step
        if step is not None and step.can_leave:
            step.depth += 1
            if not (step.is_clipped or step.has_closure):
                self._clip()
            return None
        if step is not None and _internals.is_stepping(self.optimizer):
            step.depth += 1
            return None
        rest, kwargs = self._begin(_Step(can_leave=False), args[1:], kwargs)
        return (args[0], *rest), kwargs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_step(self, *_: object) -> None:
        step = self._step
        if step is not None:
            step.depth -= 1
            if step.depth == 0 and not step.can_leave:
                self._finish()
                self._bound_update(step)
                self._after_real_step(step)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_other_post_hooks(self, *_: object) -> None:
        """They may read the weights, as a moving average does."""
        step = self._step
        if step is not None and step.depth == 1 and _internals.runs_hooks(self.optimizer):
            self._bound_update(step)

    def _start_bounding(self, step: _Step, boundings: list[Bounding]) -> None:
        optimizer = self.optimizer
        if not self._has_bounded and self._hooks:
            first = _internals.register_first_post_hook(optimizer, self._before_other_post_hooks)
            self._hooks.append(first)
        self._has_bounded = True
        has_batches = len(boundings) == 1 and len(boundings[0].batches) > 1
        if (
            has_batches
            and step.can_leave
            and not step.is_compiled
            and is_stock(optimizer)
            and _internals.is_unwatched(optimizer, self._hooks, self._own_step)
        ):
            boundings[0].step_in_batches(optimizer)
            raise _Leave
        for bounding in boundings:
            bounding.copy_weights()
        step.boundings = boundings

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _bound_update(self, step: _Step) -> None:
        boundings, step.boundings = step.boundings, []
        for bounding in boundings:
            bounding.bound_all(is_in_place=is_stock(self.optimizer))

    def _after_real_step(self, step: _Step) -> None:
        if not step.is_clipped:
            raise RuntimeError("the optimizer never called its closure, so nothing was clipped")
        if step.param_with_grad is not None:
            self._step_clears_grads = step.param_with_grad.grad is None

    def _after_skipped_step(self, params: list[Tensor], grads: list[Tensor | None]) -> None:
        """If the loop counts on `step` to clear them, bad gradients would otherwise stay."""
        if self._step_clears_grads:
            return
        if not is_stock(self.optimizer) or _internals.has_other_post_hook(
            self.optimizer, self._hooks
        ):
            grads = [None if grad is None else grad.detach().zero_() for grad in grads]
        _set_grads(params, grads)

    def _clipping(self, step: _Step, closure: Callable[[], object]) -> Callable[[], object]:
        def clipping_closure() -> object:
            step.loss = closure()
            self._clip()
            return step.loss

        step.has_closure = True
        wrapped: Callable[[], object] = torch.compiler.disable(clipping_closure)
        return wrapped

    def _clip(self, clients: list[Client] | None = None) -> None:
        step, optimizer = self._step, self.optimizer
        assert step is not None
        if step.is_clipped:
            raise RuntimeError(
                "the optimizer called its closure twice in one step, which would be two "
                "observations: call the clipper yourself on the gradients that are applied"
            )
        if not self._has_clipped:
            refuse_client_optimizer()
            self._has_clipped = True
        step.is_clipped, found, is_skipped = True, listed(optimizer.param_groups), False
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            # Not a division, whose divisor a device would round to the gradients' dtype.
            rescale(found.params, scale.reciprocal())
            self._set_for_this_step(step, "grad_scale", None)
        by_kernel = kernel_can_skip(optimizer, found.params)
        starts = []
        for client in clients or self.clients:
            skip, start_bounding = client._clip(
                optimizer, found, step.loss, kernel_can_skip=by_kernel, is_skipped=is_skipped
            )
            if start_bounding is not None:
                starts.append(start_bounding)
            if isinstance(skip, Tensor):
                self._set_for_this_step(step, "found_inf", _either(skip, optimizer))
            elif skip and not is_skipped:
                # Later clippers must learn nothing from it, and neither must a step that runs.
                is_skipped = True
                grads = [param.grad for param in found.params]
                step.undo.callback(self._after_skipped_step, found.params, grads)
                _set_grads(found.params, [None] * len(grads))
        step.param_with_grad = next((p for p in found.params if p.grad is not None), None)
        if is_skipped and step.can_leave:
            raise _Leave
        if starts and not is_skipped:
            self._start_bounding(step, [*step.boundings, *(start() for start in starts)])
        if is_skipped and not is_stock(optimizer):
            warn(
                f"{type(optimizer).__name__}.step was called through a reference from before "
                "attach, so the step runs without gradients instead of not at all: attach first"
            )

    def _set_for_this_step(self, step: _Step, name: str, value: object) -> None:
        step.undo.callback(_set, self.optimizer, name, vars(self.optimizer).get(name, _ABSENT))
        _set(self.optimizer, name, value)


def _is_traced() -> bool:
    """A frame of its own, which `torch.compile` traces although it skips the caller's."""
    return torch.compiler.is_compiling()


def _set(optimizer: Optimizer, name: str, value: object) -> None:
    if value is _ABSENT:
        vars(optimizer).pop(name, None)
    else:
        vars(optimizer)[name] = value


def _set_grads(params: list[Tensor], grads: list[Tensor | None]) -> None:
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad


def _either(skip: Tensor, optimizer: Optimizer) -> Tensor:
    """The flag for a fused kernel, which a GradScaler or another clipper may have set too."""
    flag, earlier = skip.float(), getattr(optimizer, "found_inf", None)
    if earlier is None:
        return flag
    return torch.maximum(flag, earlier.to(flag.device).clamp(max=1).reshape(()))
