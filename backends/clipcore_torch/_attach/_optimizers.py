"""Kinds of optimizer, and the GradScaler around them.

The first half finds the optimizer whose `step` applies the gradients, and refuses those that cannot
be clipped. The second half deals with gradients that a GradScaler has not yet unscaled.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from clipcore_torch._attach import _internals
from clipcore_torch._compute import select_ops
from clipcore_torch._params import NamedParameters, collect_parameters
from clipcore_torch._params._setup_checks import refuse_engines_optimizer
from clipcore_torch._params._sharding import local_part

DEVICES_THAT_SKIP = {"cuda"}
"""The devices whose fused kernels are known to honour `found_inf`. MPS needs PyTorch 2.13."""
NO_CHANGE = contextlib.nullcontext()

_TRAINER_WRAPPERS = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}


def unwrap_optimizers(given: Any, *, may_skip: bool) -> list[tuple[Optimizer, list[object]]]:
    """Return each optimizer that applies the final gradients, with the wrappers around it.

    Args:
        given: An optimizer or a list of them.
        may_skip: Whether the rule may skip a step, which some optimizers do not allow.
    """
    unwrapped = []
    for optimizer in given if isinstance(given, list | tuple) else [given]:
        wrappers = []
        while (inner := _find_inner_optimizer(optimizer, may_skip)) is not None:
            wrappers.append(optimizer)
            optimizer = inner
        _check_optimizer(optimizer, may_skip)
        unwrapped.append((optimizer, wrappers))
    if not unwrapped:
        raise ValueError(
            "the list of optimizers is empty, so nothing would be clipped: pass at least one"
        )
    optimizers = [optimizer for optimizer, _ in unwrapped]
    if sum(len(param_ids(each)) for each in optimizers) != len(param_ids(*optimizers)):
        raise ValueError(
            "two of these optimizers hold the same parameter, which would be stepped twice on one "
            "gradient: list each optimizer once, and give each parameter to one"
        )
    return unwrapped


def _find_inner_optimizer(optimizer: Any, may_skip: bool) -> Any:
    """Return the optimizer inside a wrapper if that is the one to attach to, and otherwise None."""
    kind = type(optimizer)
    refuse_engines_optimizer(optimizer)
    base = getattr(optimizer, "base_optimizer", None)
    if base is not None and any(hasattr(optimizer, m) for m in ("second_step", "perturb_weights")):
        # SAM puts the weights back before its base optimizer steps. Its variants also learn from
        # the first gradient, or undo it by a subtraction, which a NaN does not survive.
        if may_skip and kind.__name__ != "SAM":
            raise ValueError(
                f"{kind.__name__} uses the gradient before its base optimizer steps, so its step "
                "cannot be skipped: attach to optimizer.base_optimizer to skip that part alone, or "
                "use a rule with nonfinite='raise'"
            )
        return base
    # These wrappers prepare the gradients inside their own step. Any other, such as Lookahead,
    # moves the weights too, and has to be skipped with the rest.
    is_from_trainer = any(each.__name__ in _TRAINER_WRAPPERS for each in inspect.getmro(kind))
    if is_from_trainer or not isinstance(optimizer, Optimizer) or "scaler" in vars(optimizer):
        return getattr(optimizer, "optimizer", None)
    return None


def _check_optimizer(optimizer: Any, may_skip: bool) -> None:
    name = type(optimizer).__name__
    step = getattr(type(optimizer), "step", None)
    if not (callable(step) and hasattr(optimizer, "param_groups")):
        raise TypeError(f"expected a torch.optim.Optimizer, got {name}")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            "L-BFGS evaluates the gradient many times a step and builds its curvature from the "
            "differences, which clipping breaks: leave it unclipped, or use its line search"
        )
    if hasattr(optimizer, "fused_backward"):
        raise ValueError(
            f"{name} updates weights during backward, before any global norm exists, so nothing "
            "would be clipped: use its own clip_grad_norm setting"
        )
    if name == "CPUOffloadOptimizer":
        raise ValueError(
            "CPUOffloadOptimizer steps copies of the weights and gradients, so the model's own "
            "would not be clipped or bounded: offload with FSDP2 or DeepSpeed instead"
        )
    if hasattr(optimizer, "second_step"):
        raise ValueError(
            f"{name} applies several gradients in one step: call the clipper yourself, after each "
            "backward pass"
        )
    closure = inspect.signature(step).parameters.get("closure")
    if may_skip and closure is not None and closure.default is closure.empty:
        raise ValueError(
            f"{name} moves the weights before it calls its closure, so its step cannot be skipped: "
            "use its variant without a closure, or a rule with nonfinite='zero' or 'raise'"
        )


def get_params(*optimizers: Optimizer) -> NamedParameters:
    groups = [group for each in optimizers for group in each.param_groups]
    params = [param for group in groups for param in group["params"]]
    if len({*map(id, params)}) == len(params) and not any("param_names" in g for g in groups):
        return NamedParameters(params, None, [], [])  # The usual case takes a third of the time.
    return collect_parameters(groups)


def param_ids(*optimizers: Optimizer) -> set[int]:
    return {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}


def is_stock(optimizer: Optimizer) -> bool:
    """Return whether `step` is PyTorch's own, which ignores a parameter without a gradient."""
    return str(inspect.unwrap(type(optimizer).step).__module__).startswith("torch.optim.")


def kernel_can_skip(optimizer: Optimizer) -> bool:
    """Return whether a flag on the device can skip this step, so that the host need not wait."""
    groups = optimizer.param_groups
    if not (_internals.takes_found_inf(optimizer) and all(group.get("fused") for group in groups)):
        return False
    params = (param for group in groups for param in group["params"])
    if not (all(p.device.type in DEVICES_THAT_SKIP for p in params) and is_stock(optimizer)):
        return False
    # Fused SGD would keep the uninitialised momentum of a first step that it skipped.
    with_momentum = (p for group in groups if group.get("momentum") for p in group["params"])
    return all(p.grad is None or optimizer.state.get(p) for p in with_momentum)


@torch.no_grad()
def scale_gradients(params: Iterable[Tensor], factor: Tensor) -> None:
    by_device: dict[torch.device, list[Tensor]] = {}
    for param in params:
        if (grad := param.grad) is not None:
            by_device.setdefault(grad.device, []).append(local_part(grad))
    for device, grads in by_device.items():
        select_ops(device).kernels.scale(grads, factor.to(device).reshape(1))


@contextlib.contextmanager
def unscale_temporarily(
    optimizers: Sequence[Optimizer], *, zeroes_nonfinite: bool
) -> Iterator[None]:
    """Unscale, inside this context, the gradients that a running GradScaler has yet to unscale."""
    scaler = _internals.find_stepping_scaler()
    scaled = []
    if scaler is not None and scaler.is_enabled():
        scaled = [each for each in optimizers if not _internals.is_unscaled(scaler, each)]
    if scaled and zeroes_nonfinite:
        raise ValueError(
            "nonfinite='zero' would hide the other optimizers' overflows from the GradScaler: "
            "call scaler.unscale_ on each optimizer before the first step"
        )
    if not (params := get_params(*scaled).params):
        yield
        return
    scale = scaler.scale(torch.ones((), device=params[0].device))
    scale_gradients(params, scale.reciprocal())
    try:
        yield
    finally:
        scale_gradients(params, scale)


def remove_scaler_attributes(optimizer: Optimizer) -> None:
    """Clean up after a step that raised. A GradScaler does not, and would reuse a stale scale."""
    if {"grad_scale", "found_inf"} <= vars(optimizer).keys():
        del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]


class ScalerProbe:
    """Detects each `GradScaler.step`, even one that drops the step without calling the optimizer.

    The only trace of such a step is that the scaler asks whether the optimizer unscales by itself.
    This object stands in for the answer, which is no, and calls `on_step` with the scaler.
    """

    def __init__(self, on_step: Callable[[Any], None]) -> None:
        self._on_step = on_step

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __bool__(self) -> bool:
        if (scaler := _internals.find_stepping_scaler()) is not None:  # Lightning asks too.
            self._on_step(scaler)
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()
