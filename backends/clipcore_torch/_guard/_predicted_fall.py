"""Measuring a step's tensors for the limit on the learning rate."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from clipcore._guard._rate_limit import holds_ones
from clipcore._guard._settings import RATE_THRESHOLDS
from clipcore_torch._attach._sample import can_be_sampled_together, count_and_stride, gathered
from clipcore_torch._compute._internals import foreach_mul_
from clipcore_torch._guard._writes import Norms, can_be_measured
from clipcore_torch._params._tensors import StepTensors


@torch.no_grad()
def start_measuring_fall(tensors: StepTensors) -> Callable[[], Tensor | float]:
    """Estimate how far a step lowers the loss to first order, from a sample of each tensor.

    Call it before the optimizer steps, and the function that it returns afterwards. That gives a
    number whose mean over the ranks is the whole model's predicted fall. The sample of the
    gradients is a copy, since optimizers and engines may overwrite or free them.
    """
    weights, device = tensors.weights, tensors.device
    by_kind: dict[object, list[int]] = {}
    for i, (weight, grad) in enumerate(zip(weights, tensors.grads, strict=True)):
        if grad is not None and _can_be_sampled(weight.detach(), grad.detach()):
            by_kind.setdefault((weight.device, weight.dtype, grad.device), []).append(i)
    samples = [
        (
            own,
            gathered(weights, own, RATE_THRESHOLDS.sample_size),
            _weighted_gradients(tensors, own),
        )
        for own in by_kind.values()
    ]

    @torch.no_grad()
    def fall() -> Tensor | float:
        total: Tensor | float = 0.0
        for positions, before, grads in samples:
            change = before - gathered(weights, positions, RATE_THRESHOLDS.sample_size)
            total = total + (grads * change.to(grads)).sum().to(device)
        return total

    return fall


def count_vectors(tensors: StepTensors) -> tuple[float, float]:
    """Count this rank's part of `StepStats.vectors` and `vectors_of_ones`. It waits."""
    shapes, counts = tensors.layout.shapes, tensors.layout.counts()
    vectors = {
        i: weight.detach()
        for i, weight in enumerate(tensors.weights)
        if len(shapes[i] or ()) == 1 and tensors.grads[i] is not None and weight.numel()
    }
    total = ones = 0.0
    for (i, vector), norm in zip(vectors.items(), Norms([*vectors.values()]).read(), strict=True):
        share = vector.numel() / counts[i] * _count_parts(tensors, i)
        total += share
        ones += share if holds_ones(norm, vector.numel()) else 0.0
    return total, ones


def _can_be_sampled(weight: Tensor, grad: Tensor) -> bool:
    are_plain = weight.is_floating_point() and can_be_measured(weight) and can_be_measured(grad)
    return are_plain and can_be_sampled_together(weight, grad)


def _weighted_gradients(tensors: StepTensors, positions: Sequence[int]) -> Tensor:
    """Multiply each sampled element by how many it stands for, on this rank and on the others."""
    sample = gathered(tensors.grads, positions, RATE_THRESHOLDS.sample_size).float()
    sizes = [count_and_stride(tensors.weights[i], RATE_THRESHOLDS.sample_size) for i in positions]
    factors = [
        float(stride * _count_parts(tensors, i))
        for i, (_, stride) in zip(positions, sizes, strict=True)
    ]
    foreach_mul_(sample.split([count for count, _ in sizes]), factors)
    return sample


def _count_parts(tensors: StepTensors, position: int) -> int:
    """Over how many ranks the sum of this tensor's elements is spread."""
    if (sharding := tensors.sharding) is None:
        return 1
    groups = [*sharding.splits[position], sharding.stages]
    return math.prod(group.size() for group in groups if group is not None)  # type: ignore[attr-defined]
