"""Replacements for the two functions in `torch.nn.utils`."""

import math
from typing import Any

import torch
from torch import Tensor

from clipcore import _settings
from clipcore._norm_rule import NormRule
from clipcore._rule import Plan
from clipcore._step import measure
from clipcore_torch._call import Call, distributed_call, is_distributed, local_call
from clipcore_torch._dispatch import quietly, returned_norm
from clipcore_torch._parameters import Parameters, listed
from clipcore_torch._sharding import is_dtensor


def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Clip the global norm to `max_norm` in place, and return the norm before clipping.

    Unlike PyTorch's own, it adds no epsilon, and a NaN or inf does not spread to the other
    gradients. `foreach` is accepted for compatibility: the kernels are chosen by device.
    """
    limit = _settings.limit("max_norm", max_norm)
    rule = NormRule(limit, norm_type=_settings.norm_type(norm_type))
    ops, _, grads, weights, _, _ = _call(parameters)
    if not grads:
        return torch.zeros(())
    with torch.no_grad(), quietly(ops):
        step, norm = measure(ops, rule, Plan(), grads, None)
        if error_if_nonfinite and not step.active[0]:
            raise RuntimeError(
                f"the gradients' total norm of order {norm_type} is non-finite, so they cannot be "
                "clipped; error_if_nonfinite=False leaves them as they are"
            )
        rule._apply(ops, Plan(), step, {}, math.inf)
        return returned_norm(ops, norm, weights)


def clip_grad_value_(
    parameters: Parameters, clip_value: float, foreach: bool | None = None
) -> None:
    """Clip every gradient element into `[-clip_value, clip_value]` in place.

    As in PyTorch, an inf is clipped and a NaN stays. `foreach` is accepted for compatibility.
    """
    limit: Any = _settings.limit("clip_value", clip_value)
    found = listed(parameters)
    # Flat shards can be clamped as they are, without knowing their group.
    call = _call(found.params) if any(map(is_dtensor, found.params)) else local_call(found, False)
    with torch.no_grad():
        call.ops.clamp(call.grads, limit, call.ops.xp.ones(1, dtype=call.ops.xp.bool))


def _call(parameters: Parameters) -> Call:
    found = listed(parameters)
    return (
        distributed_call(found, None) if is_distributed(found, None) else local_call(found, False)
    )
