"""Kinds of optimizer: whose `step` applies the gradients, and which cannot be guarded."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from clipcore_torch._attach import _internals
from clipcore_torch._params._misuse import refuse_engines_optimizer
from clipcore_torch._params._parameters import NamedParameters, collect_parameters

DEVICES_THAT_SKIP = {"cuda"}
"""Where fused kernels are known to honour `found_inf`. Those of MPS did not before PyTorch 2.13."""

_TRAINERS_WRAPPERS = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}


class UnwrappedOptimizer(NamedTuple):
    """The optimizer whose `step` applies the final gradients once, and those around it."""

    optimizer: Optimizer
    wrappers: Sequence[object] = ()


def unwrap_optimizers(given: object, *, may_skip: bool) -> list[UnwrappedOptimizer]:
    """Of one optimizer, or of a list of them."""
    optimizers = given if isinstance(given, (list, tuple)) else [given]
    found = [_unwrap(optimizer, may_skip) for optimizer in optimizers]
    if not found:
        raise ValueError(
            "the list of optimizers is empty, so nothing would be clipped: pass at least one"
        )
    held = [param_ids(each.optimizer) for each in found]
    if sum(map(len, held)) != len(set[int]().union(*held)):
        raise ValueError(
            "two of these optimizers hold the same parameter, which would be stepped twice on one "
            "gradient: list each optimizer once, and give each parameter to one"
        )
    return found


def params_of(*optimizers: Optimizer) -> NamedParameters:
    groups = [group for each in optimizers for group in each.param_groups]
    params = [param for group in groups for param in group["params"]]
    if len({*map(id, params)}) == len(params) and not any("param_names" in g for g in groups):
        return NamedParameters(params, None, [], [])  # The usual case, at a third of the cost.
    return collect_parameters(groups)


def param_ids(optimizer: Optimizer) -> set[int]:
    return {id(param) for group in optimizer.param_groups for param in group["params"]}


def _unwrap(given: object, may_skip: bool) -> UnwrappedOptimizer:
    optimizer: Any = given
    wrappers = []
    while (inner := _inner(optimizer, may_skip)) is not None:
        wrappers.append(optimizer)
        optimizer = inner
    name = type(optimizer).__name__
    if not (
        callable(getattr(type(optimizer), "step", None)) and hasattr(optimizer, "param_groups")
    ):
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
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if may_skip and closure is not None and closure.default is closure.empty:
        raise ValueError(
            f"{name} moves the weights before it calls its closure, so its step cannot be skipped: "
            "use its variant without a closure, or a rule with nonfinite='zero' or 'raise'"
        )
    return UnwrappedOptimizer(optimizer, wrappers)


def _inner(optimizer: Any, may_skip: bool) -> object | None:
    """The optimizer inside a wrapper, if that is the one to attach to."""
    kind = type(optimizer)
    refuse_engines_optimizer(optimizer)
    if (base := getattr(optimizer, "base_optimizer", None)) is not None and any(
        hasattr(optimizer, method) for method in ("second_step", "perturb_weights")
    ):
        # SAM puts the weights back before its base optimizer steps. Its variants also learn from
        # the first gradient, or undo it by a subtraction, which a NaN does not survive.
        if may_skip and kind.__name__ != "SAM":
            raise ValueError(
                f"{kind.__name__} uses the gradient before its base optimizer steps, so its step "
                "cannot be skipped: attach to optimizer.base_optimizer to skip that part alone, or "
                "use a rule with nonfinite='raise'"
            )
        found: object = base
        return found
    # These prepare the gradients inside their own step. Any other wrapper, such as Lookahead, moves
    # the weights too, and has to be skipped with the rest.
    is_a_trainers = any(base.__name__ in _TRAINERS_WRAPPERS for base in inspect.getmro(kind))
    passes_on = is_a_trainers or not isinstance(optimizer, Optimizer) or "scaler" in vars(optimizer)
    return getattr(optimizer, "optimizer", None) if passes_on else None


def is_stock(optimizer: Optimizer) -> bool:
    """Whether `step` is PyTorch's own, which does nothing for a parameter without a gradient."""
    return str(inspect.unwrap(type(optimizer).step).__module__).startswith("torch.optim.")


def kernel_can_skip(optimizer: Optimizer) -> bool:
    """Whether a flag on the device makes this step do nothing, so that the host need not wait."""
    groups = optimizer.param_groups
    if not (_internals.takes_found_inf(optimizer) and all(group.get("fused") for group in groups)):
        return False
    params = (param for group in groups for param in group["params"])
    if not (all(p.device.type in DEVICES_THAT_SKIP for p in params) and is_stock(optimizer)):
        return False
    # Fused SGD would keep the uninitialised momentum of a first step that it skipped.
    with_momentum = (p for group in groups if group.get("momentum") for p in group["params"])
    return all(p.grad is None or optimizer.state.get(p) for p in with_momentum)
