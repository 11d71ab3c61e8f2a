"""Reaching into other libraries' objects: reversible patches, and the private parts of a step."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.utils.hooks import RemovableHandle

from clipcore_torch._params._internals import calling_object, frames, method_owners

Undo: TypeAlias = Callable[[], None]

TAKES_FOUND_INF = "_step_supports_amp_scaling"
"""The attribute of an optimizer that a GradScaler reads at each of its steps."""
_VERSION = operator.attrgetter("_version")


def replace_attribute(owner: object, name: str, value: object) -> Undo:
    """Set an attribute on an instance, and return a function that undoes this.

    If someone else has replaced `value` by then, their value stays, since it may call ours.
    """
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    return functools.partial(_restore_attribute, owner, name, value, before)


def _restore_attribute(owner: object, name: str, value: object, before: dict[str, object]) -> None:
    if vars(owner).get(name) is value:
        vars(owner).pop(name, None)
        vars(owner).update(before)


def wrap_method(owner: object, name: str, around: Callable[..., object]) -> Undo:
    """Replace a method on an instance. `around` gets the old method, and then its arguments."""
    method = getattr(owner, name)
    wrapped = functools.wraps(method)(functools.partial(around, method))
    return replace_attribute(owner, name, wrapped)


def undo_all(undos: list[Undo]) -> None:
    """Call the functions, last first, and empty the list. One that is interrupted stays in it."""
    while undos:
        undos[-1]()
        undos.pop()


def takes_found_inf(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's fused kernels skip a step on the flag of a GradScaler."""
    return getattr(optimizer, TAKES_FOUND_INF, False) is True


def takes_hooks(optimizer: Optimizer) -> bool:
    """Return False for a wrapper that does not call `Optimizer.__init__`, and so has no hooks."""
    return {"_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"} <= vars(optimizer).keys()


def runs_hooks(optimizer: Optimizer) -> bool:
    """Return whether hooks run around the whole of `step`, and not just a parent class's."""
    return bool(getattr(type(optimizer).step, "hooked", False))


def has_earlier_hook(optimizer: Optimizer, our_hooks: Sequence[RemovableHandle]) -> bool:
    """Return whether `step` will run another pre-hook before the first of `our_hooks`."""
    if not our_hooks or not runs_hooks(optimizer):
        return False
    return our_hooks[0].id in list(optimizer._optimizer_step_pre_hooks)[1:]


def has_other_post_hook(optimizer: Optimizer, our_hooks: Sequence[RemovableHandle]) -> bool:
    return bool(optimizer._optimizer_step_post_hooks.keys() - {hook.id for hook in our_hooks})


def register_first_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> RemovableHandle:
    handle = optimizer.register_step_post_hook(hook)
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks.move_to_end(handle.id, last=False)
    return handle


def can_step_in_batches(
    optimizer: Optimizer, our_hooks: Sequence[RemovableHandle], instance_step: object
) -> bool:
    """Return whether `step` can be called several times without a hook or a wrapper noticing.

    Args:
        instance_step: The `step` that someone had set on the instance, or None. A scheduler's does
            no harm, since it only sets a flag.
    """
    module = sys.modules[Optimizer.__module__]
    hooks = {
        *optimizer._optimizer_step_pre_hooks,
        *optimizer._optimizer_step_post_hooks,
        *module._global_optimizer_pre_hooks,
        *module._global_optimizer_post_hooks,
    }
    code = getattr(instance_step, "__code__", None)
    is_from_scheduler = code is not None and code.co_filename == lr_scheduler.__file__
    return hooks == {hook.id for hook in our_hooks} and (instance_step is None or is_from_scheduler)


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Keep a scheduler from warning that it is stepped before the optimizer."""
    vars(optimizer)["_opt_called"] = True


def update_accelerate_step(wrapper: Any, step: Callable[..., object]) -> list[Undo]:
    """Give `step` to accelerate, which under a GradScaler keeps restoring the one it first saw."""
    if "_optimizer_original_step_method" not in vars(wrapper):
        return []
    from accelerate.optimizer import patch_optimizer_step

    patched = patch_optimizer_step(wrapper, step)
    return [
        replace_attribute(wrapper, "_optimizer_original_step_method", step),
        replace_attribute(wrapper, "_optimizer_patched_step_method", patched),
    ]


def is_unscaled(scaler: Any, optimizer: Optimizer) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def record_overflows(scaler: Any, optimizer: Optimizer) -> None:
    """Run the check that `scaler.update` expects from an optimizer that takes the scaler."""
    scaler._check_inf_per_device(optimizer)


def count_autograd_nodes() -> int:
    """Return a number that grows with each forward pass that a backward pass can follow."""
    return int(torch._C._autograd._get_sequence_nr())


def versions(tensors: Sequence[Tensor | None]) -> list[int]:
    """Return each tensor's version, which grows with each write to any view of its memory."""
    try:
        return [*map(_VERSION, tensors)]
    except (AttributeError, RuntimeError):  # None and an inference tensor have no version.
        return [0 if each is None or each.is_inference() else each._version for each in tensors]


def saved_buffer_names(module: nn.Module) -> Iterator[str]:
    names = module._buffers.keys()  # A scripted module's mapping cannot be iterated itself.
    return (name for name in names if name not in module._non_persistent_buffers_set)


def get_buffer(module: nn.Module, name: str) -> Tensor | None:
    """Return a buffer faster than `getattr` does, and without running a parametrization."""
    return module._buffers[name] if name in module._buffers else None  # noqa: SIM401


# PyTorch offers no hook or attribute for the three facts below, so they come from the stack.


def is_filling_state(optimizer: Optimizer) -> bool:
    """Return whether torch.distributed.checkpoint steps only to create the optimizer's state.

    Such a step has a learning rate of 0, but so has the first step of a warm-up. Its gradients are
    0 too, but the ranks could not agree on that without a collective.
    """
    if getattr(optimizer, "state", True):
        return False
    lrs = [group.get("lr", 0) for group in optimizer.param_groups]
    is_lr_zero = all(getattr(lr, "is_cpu", True) and lr == 0 for lr in lrs)
    return is_lr_zero and any("init_optim_state" in frame.f_code.co_name for frame in frames())


def is_stepping(optimizer: Optimizer) -> bool:
    """Return whether the caller is inside `optimizer.step`.

    Hooks cannot count this: they fire again when a subclass calls `super().step()`, and none fires
    when a step raises. A step through the wrapper that `attach` installs never asks.
    """
    return any(owner is optimizer for owner in method_owners("step"))


def find_stepping_scaler() -> Any:
    """Return the GradScaler whose `step` is running, or None.

    A scaler passes nothing to an unfused optimizer, so nothing else shows that the other optimizers
    of a list still have scaled gradients.
    """
    return calling_object(torch.amp.GradScaler, "step")
