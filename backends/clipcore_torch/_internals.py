"""Every use of a private part of PyTorch or a trainer. Look here first when a release breaks."""

import ctypes
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, lr_scheduler
from torch.utils.hooks import RemovableHandle

T = TypeVar("T")

# PyTorch's own clipping and optimizers use these, and they have no public form.
foreach_norm = torch._foreach_norm
foreach_mul_ = torch._foreach_mul_
foreach_copy_ = torch._foreach_copy_
foreach_unscale_ = torch._amp_foreach_non_finite_check_and_unscale_
foreach_sub = torch._foreach_sub
assert_on_device = torch._assert_async


def openmp_team_runner() -> ctypes.c_void_p | None:
    """`GOMP_parallel` of the OpenMP that PyTorch has loaded, whose threads a second would fight."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p)
    except (AttributeError, OSError):
        return None


def takes_found_inf(optimizer: Optimizer) -> bool:
    """Whether the optimizer's fused kernels skip a step on the flag that a GradScaler sets."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def takes_hooks(optimizer: Optimizer) -> bool:
    """A wrapper that does not call `Optimizer.__init__` has no place for them."""
    return "_optimizer_step_pre_hooks" in vars(optimizer) and "_optimizer_step_post_hooks" in vars(
        optimizer
    )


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


def is_unwatched(optimizer: Optimizer, ours: Sequence[RemovableHandle], own_step: object) -> bool:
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


def lightning_logs_this_batch(trainer: Any) -> bool:
    """Whether what is logged in `on_train_batch_end` is going to reach the loggers."""
    is_accumulating = trainer.fit_loop._should_accumulate()
    if is_accumulating and trainer.lightning_module.automatic_optimization:
        return False
    return bool(trainer._logger_connector.should_update_logs or trainer.fast_dev_run)


def log_again_in_lightning(trainer: Any, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Replace what `on_train_batch_end` has logged in this epoch. Returns the rest.

    `log` takes 0.3 ms for each value, nearly all of it to check what was checked the last time.
    """
    results, rest = trainer._results, {}
    for name, value in values.items():
        entry = results.get(f"on_train_batch_end.{name}")
        if entry is None or entry.has_reset or "_forward_cache" not in vars(entry):
            rest[name] = value
        else:
            vars(entry)["_forward_cache"] = value
    return rest


def unscaled_already(scaler: Any, optimizer: Optimizer) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def autograd_nodes_made() -> int:
    """It grows with each forward pass that a backward pass can follow."""
    return int(torch._C._autograd._get_sequence_nr())


def versions(tensors: Sequence[Tensor | None]) -> list[int]:
    """One grows with each write to the tensor, or to another view of the same buffer."""
    return [0 if tensor is None or tensor.is_inference() else tensor._version for tensor in tensors]


def after_each_join(callback: Callable[[DistributedDataParallel, int], None]) -> None:
    """Call back on all ranks when `join` has copied one rank's weights, with that rank.

    DDP offers no hook there, and a clipper that is given parameters cannot find their DDP.
    """
    ddp: Any = DistributedDataParallel
    copy_weights = ddp._sync_final_model

    @functools.wraps(copy_weights)
    def copy_everything(model: DistributedDataParallel, is_last_joiner: bool) -> None:
        copy_weights(model, is_last_joiner)
        callback(model, model._authoritative_rank)

    ddp._sync_final_model = copy_everything


# With hundreds of DTensors, their public accessors take longer than the clipping.


def local_parts(tensors: Sequence[Any], dtensors: tuple[type, ...]) -> list[Tensor | None]:
    return [cast(Any, t)._local_tensor if isinstance(t, dtensors) else t for t in tensors]


def descriptions(params: Sequence[Any], dtensors: tuple[type, ...]) -> list[object]:
    """They are equal for as long as the shapes, meshes and placements are."""
    return [cast(Any, p)._spec if isinstance(p, dtensors) else p.shape for p in params]


def has_misplaced_gradient(params: Sequence[Tensor], dtensors: tuple[type, ...]) -> bool:
    own: list[Any] = [param for param in params if isinstance(param, dtensors)]
    return any((g := p.grad) is not None and g._spec.placements != p._spec.placements for p in own)


def is_xla_shard(param: Tensor) -> bool:
    """torch_xla's FSDP holds its shards as plain tensors."""
    return bool(getattr(param, "_is_sharded", False))


def tensor_parallel_size(module: nn.Module) -> int:
    """Of a model from transformers, some of whose releases hold the shards as plain tensors."""
    return getattr(module, "_tp_size", None) or 1


def is_stepping(optimizer: Optimizer) -> bool:
    """Whether the caller is inside `optimizer.step`.

    Hooks fire again when a subclass calls `super().step()`, and none fires when a step raises, so
    counting them cannot tell.
    """
    callers = (frame for frame in _frames() if frame.f_code.co_name == "step")
    return any(frame.f_locals.get("self") is optimizer for frame in callers)


def calling_object(kind: type[T] | tuple[type[T], ...]) -> T | None:
    """The nearest caller that is a method of a `kind`.

    Hugging Face's Trainer gives a callback neither itself nor its list of callbacks.
    """
    methods = (frame for frame in _frames() if frame.f_code.co_varnames[:1] == ("self",))
    owners = (frame.f_locals.get("self") for frame in methods)
    return next((owner for owner in owners if isinstance(owner, kind)), None)


def watch_trainers_losses(trainer: Any, observe: Callable[[Tensor], None]) -> Callable[[], None]:
    """Pass on each micro-batch's loss, which the Trainer shows no callback. Returns the undoing."""
    if trainer is None:
        raise ValueError("the rule needs the loss, but ClipCallback cannot find its Trainer")
    training_step, is_watching = trainer.training_step, True

    @functools.wraps(training_step)
    def watched(*args: Any, **kwargs: Any) -> Any:
        share = training_step(*args, **kwargs)  # The shares of one step add up to its loss.
        if is_watching:
            usual = trainer.args.gradient_accumulation_steps
            observe(share * getattr(trainer, "current_gradient_accumulation_steps", usual))
        return share

    def stop() -> None:
        nonlocal is_watching
        is_watching = False
        if trainer.training_step is watched:
            trainer.training_step = training_step

    trainer.training_step = watched
    return stop


def stepping_scaler() -> Any:
    """The GradScaler whose `step` is running, if one is."""
    steps = (frame for frame in _frames() if frame.f_code.co_name == "step")
    owners = (frame.f_locals.get("self") for frame in steps)
    return next((owner for owner in owners if isinstance(owner, torch.amp.GradScaler)), None)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


# FSDP1 has no public way to ask which tensors its flat shards hold.


def is_fsdp1_wrapper(module: nn.Module | None) -> bool:
    return hasattr(module, "_fsdp_wrapped_module")


def is_flattened(param: Tensor) -> bool:
    return hasattr(param, "_fsdp_flattened")


class FlatPiece(NamedTuple):
    """This rank's part of one of the model's original tensors."""

    owner: Tensor
    """The parameter that FSDP1 shows in its place."""
    name: str
    shape: tuple[int, ...]
    weight: Tensor
    grad: Tensor | None
    cut_by: dist.ProcessGroup | None
    groups: list[dist.ProcessGroup]


def flat_pieces(module: nn.Module) -> Iterator[FlatPiece]:
    from torch.distributed.fsdp import FullyShardedDataParallel

    for prefix, unit in module.named_modules():
        handle = unit._handle if isinstance(unit, FullyShardedDataParallel) else None
        if handle is None:
            continue
        flat = handle.flat_param
        cut_by = handle.process_group if handle.uses_sharded_strategy else None
        groups = [g for g in (handle.process_group, getattr(unit, "_inter_node_pg", None)) if g]
        for index, (name, shape) in enumerate(zip(flat._fqns, flat._shapes, strict=True)):
            owner: Tensor = flat
            weight: Tensor
            if handle._use_orig_params and flat._params is not None:
                owner = flat._params[index]
                weight, grad = owner, owner.grad
            else:
                info = flat._shard_param_infos[index]
                start = info.offset_in_shard or 0
                part = slice(start, start + (info.numel_in_shard or 0))
                weight, grad = flat[part], None if flat.grad is None else flat.grad[part]
            if cut_by is None:
                weight, grad = weight.view(shape), None if grad is None else grad.view(shape)
            full_name = f"{prefix}.{name}".removeprefix(".")
            yield FlatPiece(owner, full_name, tuple(shape), weight, grad, cut_by, groups)
