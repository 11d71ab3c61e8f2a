"""Replacements for the clipping functions in `torch.nn.utils`."""

import math
import types
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor

from clipcore import Array
from clipcore._adapter import UNKNOWN, Gradients, filled_like
from clipcore_torch._call import (
    Call,
    as_statistic,
    call_on_whole,
    distributed_call,
    is_distributed,
    local_call,
    returned_norm,
)
from clipcore_torch._kernels import ForeachKernels
from clipcore_torch._ops import has_doubles, quietly
from clipcore_torch._parameters import Listed, Parameters, listed, warn_when_traced_too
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
    limit, p, found = _limit("max_norm", max_norm), float(norm_type), listed(parameters)
    if not found.params:
        if isinstance(parameters, types.GeneratorType):  # The words that PyTorch's tests look for.
            warn_when_traced_too(
                "`parameters` is an empty generator, no gradient clipping will occur."
            )
        return torch.zeros(())
    call = _call(found)
    gradients = Gradients(call.ops, call.grads)
    with torch.no_grad(), quietly(call.ops):
        norm = _total(call, gradients, p, error_if_nonfinite)
        _shrink(gradients, norm, limit)
        return _returned(call, norm, p)


def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all `tensors` together, such as a model's gradients, as a plain 0-d tensor.

    DTensors count whole. Plain tensors count as they are on this rank, FSDP1's shards too.
    """
    given = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if not given:
        return torch.zeros(())
    call, p = _call_on_gradients(given), float(norm_type)
    with torch.no_grad(), quietly(call.ops):
        norm = _total(call, Gradients(call.ops, call.grads), p, error_if_nonfinite)
        return _returned(call, norm, p)


def clip_grads_with_norm_(
    parameters: Parameters, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scale the gradients in place by `max_norm / total_norm`, if that is below 1.

    Unlike PyTorch's own, it adds no epsilon, and a NaN or inf leaves the gradients as they are.
    """
    limit, found = _limit("max_norm", max_norm), listed(parameters)
    given: Any = total_norm
    whole = given.full_tensor() if is_dtensor(given) else torch.as_tensor(given)
    if found.params:
        call = _elementwise_call(found)
        with torch.no_grad(), quietly(call.ops):
            _shrink(Gradients(call.ops, call.grads), as_statistic(call, whole), limit)


def clip_grad_value_(
    parameters: Parameters, clip_value: float, foreach: bool | None = None
) -> None:
    """Clip every gradient element into `[-clip_value, clip_value]` in place.

    As in PyTorch, an inf is clipped and a NaN stays. `foreach` is accepted for compatibility.
    """
    limit, found = _limit("clip_value", clip_value), listed(parameters)
    call = _elementwise_call(found)
    with torch.no_grad():
        call.ops.kernels.clamp(call.grads, limit, call.ops.xp.ones(1, dtype=call.ops.xp.bool))


def _limit(name: str, value: float) -> float:
    limit = float(value)
    if limit < 0 or math.isnan(limit):
        warn_when_traced_too(f"{name} is negative or NaN, which ruins the gradients or clips none")
    return limit


def _call(found: Listed) -> Call:
    if is_distributed(found, None):
        return distributed_call(found, None)
    return local_call(found, with_layout=False)


def _elementwise_call(found: Listed) -> Call:
    """Flat shards can be scaled or clamped as they are, without knowing their group."""
    has_dtensors = any(map(is_dtensor, found.params))
    return _call(found) if has_dtensors else local_call(found, with_layout=False)


def _call_on_gradients(tensors: list[Tensor]) -> Call:
    """They stand in for their parameters too."""
    found = Listed([_summed(t.detach() if t.requires_grad else t) for t in tensors], None, [], [])
    if any(map(is_dtensor, found.params)):
        call = distributed_call(found, None)
        return call._replace(grads=list(call.weights))
    return call_on_whole(found.params, list(found.params), UNKNOWN)


def _summed(tensor: Any) -> Tensor:
    if is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements):
        from torch.distributed.tensor import Replicate

        whole = [Replicate() if each.is_partial() else each for each in tensor.placements]
        tensor = tensor.redistribute(placements=whole)
    return cast(Tensor, tensor)


def _total(call: Call, gradients: Gradients, p: float, error_if_nonfinite: bool) -> Array:
    norm = gradients.total(None, p) if p > 0 else _norm_of_odd_order(call, p)
    if error_if_nonfinite and not call.ops.xp.isfinite(norm)[0]:
        raise RuntimeError(
            f"The total norm of order {p} for gradients from `parameters` is non-finite, so it "
            "cannot be clipped. error_if_nonfinite=False leaves the gradients as they are"
        )
    return norm


def _returned(call: Call, norm: Array, p: float) -> Tensor:
    is_foreach = isinstance(call.ops.kernels, ForeachKernels) and p in (2, math.inf)
    if is_foreach and not has_doubles(call.weights):
        # It came from float32 squares or elements, and so needs no kernels to keep it finite.
        return cast(Tensor, norm)[0].float()
    return returned_norm(call, norm)


def _shrink(gradients: Gradients, norm: Array, limit: float) -> None:
    xp = gradients.ops.xp
    ceiling = filled_like(xp, norm, limit)
    over = (norm < math.inf) & (norm > ceiling)
    gradients.shrink(None, norm, ceiling, over if limit >= 0 else over & (norm > 0))
    gradients.written()


def _norm_of_odd_order(call: Call, p: float) -> Array:
    """An order of 0 or less gives no true norm, and no rule takes one. PyTorch defines it."""
    if call.ops.ranks.has_shards:
        raise ValueError(f"norm_type must be above 0 for sharded gradients, got {p}")
    grads = [grad for grad in call.grads if grad is not None]
    return as_statistic(call, torch.nn.utils.get_total_norm(grads, p))
