"""Replacements for the clipping functions in `torch.nn.utils`."""

import math
import types
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor

from clipcore import Array
from clipcore._engine._diagnostics import NormWarnings
from clipcore._engine._gradients import Gradients
from clipcore._engine._layout import UNKNOWN
from clipcore._numerics import filled_like
from clipcore_torch._compute import has_double_precision, without_numpy_warnings
from clipcore_torch._compute._kernels import ForeachKernels
from clipcore_torch._params import (
    NamedParameters,
    Parameters,
    collect_parameters,
    warn_even_if_compiling,
)
from clipcore_torch._params._sharding import any_sharded, is_dtensor
from clipcore_torch._params._tensors import (
    StepTensors,
    distributed_tensors,
    local_tensors,
    norm_to_tensor,
    tensor_to_statistic,
    whole_tensors,
)

_NOTICES = NormWarnings()
"""The warnings of the whole process, since a function has nowhere else to count its calls."""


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
    limit = _check_limit("max_norm", max_norm)
    p = float(norm_type)
    named = collect_parameters(parameters)
    if not named.params:
        if isinstance(parameters, types.GeneratorType):  # PyTorch's tests expect these words.
            warn_even_if_compiling(
                "`parameters` is an empty generator, no gradient clipping will occur."
            )
        return torch.zeros(())
    step = _tensors_to_clip(named)
    _count_call(step)
    gradients = Gradients(step.ops, step.grads)
    with torch.no_grad(), without_numpy_warnings(step.ops):
        norm = _compute_norm(step, gradients, p, error_if_nonfinite)
        _scale_to_limit(gradients, norm, limit)
        return _to_result(step, norm, p)


def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Return the norm of all `tensors` together, such as gradients, as a plain 0-d tensor.

    DTensors count whole. Plain tensors count as they are on this rank, FSDP1's shards too.
    """
    grads = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if not grads:
        return torch.zeros(())
    step = _tensors_to_measure(grads)
    p = float(norm_type)
    with torch.no_grad(), without_numpy_warnings(step.ops):
        norm = _compute_norm(step, Gradients(step.ops, step.grads), p, error_if_nonfinite)
        return _to_result(step, norm, p)


def clip_grads_with_norm_(
    parameters: Parameters, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scale the gradients in place by `max_norm / total_norm`, if that is below 1.

    Unlike PyTorch's own, it adds no epsilon, and a NaN or inf leaves the gradients as they are.
    """
    limit = _check_limit("max_norm", max_norm)
    named = collect_parameters(parameters)
    norm: Any = total_norm
    norm = norm.full_tensor() if is_dtensor(norm) else torch.as_tensor(norm)
    if named.params:
        step = _tensors_to_scale(named)
        _count_call(step)
        with torch.no_grad(), without_numpy_warnings(step.ops):
            _scale_to_limit(Gradients(step.ops, step.grads), tensor_to_statistic(step, norm), limit)


def clip_grad_value_(
    parameters: Parameters, clip_value: float, foreach: bool | None = None
) -> None:
    """Clip every gradient element into `[-clip_value, clip_value]` in place.

    As in PyTorch, an inf is clipped and a NaN stays. `foreach` is accepted for compatibility.
    """
    limit = _check_limit("clip_value", clip_value)
    named = collect_parameters(parameters)
    step = _tensors_to_scale(named)
    _count_call(step)
    with torch.no_grad():
        step.ops.kernels.clamp(step.grads, limit, step.ops.xp.ones(1, dtype=step.ops.xp.bool))


def _count_call(step: StepTensors) -> None:
    # With shards, another rank may have the gradients.
    if not (torch.compiler.is_compiling() or step.ops.ranks.has_shards):
        _NOTICES.observe_call(is_idle=all(grad is None for grad in step.grads))


def _check_limit(name: str, value: float) -> float:
    limit = float(value)
    if limit < 0 or math.isnan(limit):
        warn_even_if_compiling(
            f"{name} is negative or NaN, which ruins the gradients or clips none"
        )
    return limit


def _tensors_to_clip(named: NamedParameters) -> StepTensors:
    if any_sharded(named.params):
        return distributed_tensors(named, None)
    return local_tensors(named, with_layout=False)


def _tensors_to_scale(named: NamedParameters) -> StepTensors:
    # Flat shards can be scaled or clamped as they are, without knowing their process group.
    has_dtensors = any(map(is_dtensor, named.params))
    return _tensors_to_clip(named) if has_dtensors else local_tensors(named, with_layout=False)


def _tensors_to_measure(grads: list[Tensor]) -> StepTensors:
    """Treat bare tensors as gradients. Each also stands in for its parameter."""
    tensors = [_sum_partials(grad.detach() if grad.requires_grad else grad) for grad in grads]
    named = NamedParameters(tensors, None, [], [])
    if any(map(is_dtensor, named.params)):
        step = distributed_tensors(named, None)
        return step._replace(grads=list(step.weights))
    return whole_tensors(named.params, list(named.params), UNKNOWN)


def _sum_partials(tensor: Any) -> Tensor:
    if is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements):
        from torch.distributed.tensor import Replicate

        whole = [Replicate() if each.is_partial() else each for each in tensor.placements]
        tensor = tensor.redistribute(placements=whole)
    return cast(Tensor, tensor)


def _compute_norm(
    step: StepTensors, gradients: Gradients, p: float, error_if_nonfinite: bool
) -> Array:
    norm = gradients.total(None, p) if p > 0 else _compute_pseudo_norm(step, p)
    if error_if_nonfinite and not step.ops.xp.isfinite(norm)[0]:
        raise RuntimeError(
            f"The total norm of order {p} for gradients from `parameters` is non-finite, so it "
            "cannot be clipped. error_if_nonfinite=False leaves the gradients as they are"
        )
    return norm


def _to_result(step: StepTensors, norm: Array, p: float) -> Tensor:
    is_foreach = isinstance(step.ops.kernels, ForeachKernels) and p in (2, math.inf)
    if is_foreach and not has_double_precision(step.weights):
        # The norm came from float32 squares or elements, so it fits without further kernels.
        return cast(Tensor, norm)[0].float()
    return norm_to_tensor(step, norm)


def _scale_to_limit(gradients: Gradients, norm: Array, limit: float) -> None:
    xp = gradients.ops.xp
    ceiling = filled_like(xp, norm, limit)
    over = (norm < math.inf) & (norm > ceiling)
    gradients.shrink(None, norm, ceiling, over if limit >= 0 else over & (norm > 0))
    gradients.written()


def _compute_pseudo_norm(step: StepTensors, p: float) -> Array:
    """Let PyTorch compute an order of 0 or less, which is no true norm and which no rule takes."""
    if step.ops.ranks.has_shards:
        raise ValueError(f"norm_type must be above 0 for sharded gradients, got {p}")
    grads = [grad for grad in step.grads if grad is not None]
    return tensor_to_statistic(step, torch.nn.utils.get_total_norm(grads, p))
