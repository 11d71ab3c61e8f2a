"""The private parts of optimizers, schedulers, scalers and modules that a step depends on."""

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.utils.hooks import RemovableHandle

from clipcore_torch._params._internals import calling_object, frames, method_owners

_VERSION = operator.attrgetter("_version")
TAKES_FOUND_INF = "_step_supports_amp_scaling"
"""An optimizer's attribute, which a GradScaler reads at each of its steps."""


def takes_found_inf(optimizer: Optimizer) -> bool:
    """Whether the optimizer's fused kernels skip a step on the flag that a GradScaler sets."""
    return getattr(optimizer, TAKES_FOUND_INF, False) is True


def takes_hooks(optimizer: Optimizer) -> bool:
    """A wrapper that does not call `Optimizer.__init__` has no place for them."""
    return {"_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"} <= vars(optimizer).keys()


def runs_hooks(optimizer: Optimizer) -> bool:
    """Whether hooks run around the whole of `step`, and not just around a parent class's."""
    return bool(getattr(type(optimizer).step, "hooked", False))


def has_earlier_hook(optimizer: Optimizer, ours: Sequence[RemovableHandle]) -> bool:
    """Whether `step` is going to run another pre-hook, and then the first of `ours`."""
    if not ours or not runs_hooks(optimizer):
        return False
    registered = list(optimizer._optimizer_step_pre_hooks)
    return ours[0].id in registered[1:]


def has_other_post_hook(optimizer: Optimizer, ours: Sequence[RemovableHandle]) -> bool:
    return bool(optimizer._optimizer_step_post_hooks.keys() - {hook.id for hook in ours})


def register_first_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> RemovableHandle:
    handle = optimizer.register_step_post_hook(hook)
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks.move_to_end(handle.id, last=False)
    return handle


def can_step_in_batches(
    optimizer: Optimizer, ours: Sequence[RemovableHandle], own_step: object
) -> bool:
    """Whether no hook or wrapper would notice that `step` is called several times.

    `own_step` is the optimizer's attribute of that name. A scheduler's only sets a flag.
    """
    module = sys.modules[Optimizer.__module__]
    hooks = {
        *optimizer._optimizer_step_pre_hooks,
        *optimizer._optimizer_step_post_hooks,
        *module._global_optimizer_pre_hooks,
        *module._global_optimizer_post_hooks,
    }
    code = getattr(own_step, "__code__", None)
    is_a_schedulers = code is not None and code.co_filename == lr_scheduler.__file__
    return hooks == {hook.id for hook in ours} and (own_step is None or is_a_schedulers)


def tell_scheduler_of_step(optimizer: Optimizer) -> None:
    """Otherwise it would warn that it is stepped before the optimizer."""
    vars(optimizer)["_opt_called"] = True


def show_accelerate_the_step(wrapper: Any, step: Callable[..., object]) -> None:
    """With a GradScaler, accelerate keeps the `step` that it first saw, and puts that back."""
    if "_optimizer_original_step_method" in vars(wrapper):
        from accelerate.optimizer import patch_optimizer_step

        wrapper._optimizer_original_step_method = step
        wrapper._optimizer_patched_step_method = patch_optimizer_step(wrapper, step)


def unscaled_already(scaler: Any, optimizer: Optimizer) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def show_scaler_the_overflows(scaler: Any, optimizer: Optimizer) -> None:
    """An optimizer that takes the scaler does this in its step, and `update` counts on it."""
    scaler._check_inf_per_device(optimizer)


def is_filling_state(optimizer: Optimizer) -> bool:
    """Whether this step only serves torch.distributed.checkpoint to create the optimizer's state.

    It has a rate of 0, as the first of a warm-up has, and ranks cannot agree on whether all
    gradients are 0 without a collective. So only the stack can tell.
    """
    if getattr(optimizer, "state", True):
        return False
    rates = [group.get("lr", 0) for group in optimizer.param_groups]
    is_still = all(getattr(rate, "is_cpu", True) and rate == 0 for rate in rates)
    return is_still and any("init_optim_state" in frame.f_code.co_name for frame in frames())


def autograd_nodes_made() -> int:
    """It grows with each forward pass that a backward pass can follow."""
    return int(torch._C._autograd._get_sequence_nr())


def versions(tensors: Sequence[Tensor | None]) -> list[int]:
    """One grows with each write to the tensor, or to another view of the same buffer."""
    try:
        return [*map(_VERSION, tensors)]
    except (AttributeError, RuntimeError):  # None and an inference tensor have no version.
        return [0 if each is None or each.is_inference() else each._version for each in tensors]


def saved_buffer_names(module: nn.Module) -> Iterator[str]:
    names = module._buffers.keys()
    return (name for name in names if name not in module._non_persistent_buffers_set)


def buffer_named(module: nn.Module, name: str) -> Tensor | None:
    """It is quicker than `getattr`, and a parametrization computes nothing for it."""
    return module._buffers[name] if name in module._buffers else None  # noqa: SIM401


def is_stepping(optimizer: Optimizer) -> bool:
    """Whether the caller is inside `optimizer.step`.

    Hooks fire again when a subclass calls `super().step()`, and none fires when a step raises, so
    only the stack can tell. A step through the wrapper that `attach` installs never asks.
    """
    return any(owner is optimizer for owner in method_owners("step"))


def stepping_scaler() -> Any:
    """The GradScaler whose `step` is running, if one is.

    It tells an unfused optimizer nothing, so only the stack shows that the other optimizers of a
    list still have scaled gradients.
    """
    return calling_object(torch.amp.GradScaler, "step")
