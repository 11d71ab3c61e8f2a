"""Applying a guard's factor to the learning rate, and measuring what the learning-rate limit needs.

The limit goes by the *predicted fall*: how far a step lowers the loss to first order. That is
measured on the *objective*, the number whose gradient the step applies. The objective equals the
observed loss only up to a factor, which accumulation, sums and loss scales all change.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from clipcore._errors import warn
from clipcore._guard._learning_rate import is_vector_of_ones
from clipcore._guard._settings import LR_THRESHOLDS
from clipcore._guard._tensor_parts import choose_sample
from clipcore_torch._attach._bounding import take_sample
from clipcore_torch._attach._internals import Undo
from clipcore_torch._compute._internals import foreach_mul_
from clipcore_torch._guard import _internals
from clipcore_torch._guard._backend import RankStats, TorchBackend
from clipcore_torch._guard._training_state import TrainingState
from clipcore_torch._guard._writes import TensorNorms, can_be_measured
from clipcore_torch._params._tensors import StepTensors
from clipcore_torch._runtime._losses import StepLosses

_STEEPEST_OUTPUTS = 3.0
"""The usual losses have a gradient at the outputs whose 1-norm is under 2 * max(loss, 1)."""


class LearningRateScaler:
    """Scales each step's learning rate. The observer calls `begin`, `scale_groups` and `end`.

    Attributes:
        factor: The factor on the learning rate in the step that is under way.
    """

    def __init__(self, backend: TorchBackend, training: TrainingState, losses: StepLosses) -> None:
        self.factor = 1.0
        self.objective = Objective()
        self._backend = backend
        self._training = training
        self._losses = losses
        self._read_fall: Callable[[], Tensor | float] | None = None
        self._averaging_ranks = 1
        """The number of ranks that are known to average gradients. Others may add them up."""

    def count_averaging_ranks(self) -> None:
        """Count the group while it has only the ranks that wrappers, shards and engines name."""
        if self._backend.has_peers() and not _internals.sums_gradients(self._training.model):
            self._averaging_ranks = self._backend.ranks.size

    def begin(self, tensors: StepTensors, stats: RankStats, *, is_probing: bool) -> None:
        """Choose the factor, start any measurement, and add to this rank's stats."""
        backend = self._backend
        self.factor = backend.lr_factor
        if not self.objective.is_wanted:
            return
        if (objective := self._losses.weighted_total()) is None:
            objective = self.objective.total(self._losses.values, self._training.loss_scale())
        # All replicas have to take the same step, also if only some of them see a loss.
        if isinstance(objective, Tensor) or backend.has_peers() or backend.ranks.is_searching():
            self._read_fall = _start_measuring_fall(tensors)
            if is_probing:
                self.factor *= LR_THRESHOLDS.probe_factor
                stats.vectors, stats.vectors_of_ones = _count_vectors(tensors)
        if (clip_factor := self._losses.clip_factor) is not None:
            objective = objective * clip_factor  # The gradients are those of this product.
        stats.objective = objective * (backend.ranks.size / self._averaging_ranks)
        stats.has_objective = stats.objective != 0

    def scale_groups(self, groups: Iterable[dict[str, Any]], undos: list[Undo]) -> None:
        """Multiply the learning rates until the step ends, so that no scheduler sees the factor."""
        for group in groups:
            if group.get("lr") is None:
                warn("this optimizer has no 'lr', so the guard cannot cut its learning rate")
            else:
                _scale_lr(group, self.factor, undos)

    def end(self, stats: RankStats) -> None:
        read_fall, self._read_fall = self._read_fall, None
        if read_fall is not None and self.factor != 0:
            stats.predicted_fall = read_fall() / self.factor


def _scale_lr(group: dict[str, Any], factor: float, undos: list[Undo]) -> None:
    lr = group["lr"]
    scaled = lr * factor

    def undo() -> None:
        if group["lr"] is scaled:  # Otherwise the optimizer has set a learning rate of its own.
            group["lr"] = lr

    undos.append(undo)
    group["lr"] = scaled


class Objective:
    """Finds the objective from the gradients that reach the losses, without waiting for a device.

    Attributes:
        is_wanted: True if the next step measures its predicted fall. Otherwise no hook is set.
    """

    def __init__(self) -> None:
        self.is_wanted = False
        self.clear()

    def clear(self) -> None:
        # A term is a loss times the gradient that reaches it in one backward pass.
        self._terms_by_given_loss: list[list[Tensor]] = []
        self._terms_of_output_losses: list[Tensor] = []
        self._norms_at_outputs: list[Tensor] = []

    def watch_loss(self, loss: object) -> None:
        """Watch the backward pass of a loss that the user has given."""
        if self.is_wanted:
            self._terms_by_given_loss.append([])
            _collect_terms(loss, self._terms_by_given_loss[-1])

    def watch_output(self, output: Any, loss: object) -> None:
        """Watch the backward pass of the model's output, and of any loss in that."""
        if not self.is_wanted:
            return
        _collect_terms(loss, self._terms_of_output_losses)
        if isinstance(output, Mapping):
            output = list(output.values())
        parts = output if isinstance(output, tuple | list) else [output]
        if tracked := [part for part in parts if _is_tracked(part)]:
            norms = self._norms_at_outputs

            def collect(grad: Tensor | None) -> None:
                if type(grad) is Tensor and grad.layout == torch.strided:
                    norms.append(torch.linalg.vector_norm(grad.detach(), 1).float())

            logits = next((part for part in tracked if part.ndim), tracked[0])
            logits.register_hook(unserializable_hook(collect))

    def total(self, losses: Sequence[Tensor], loss_scale: Any) -> Tensor | float:
        """Return this rank's objective, or 0 if that is not known.

        No gradient reaches a loss that was given as a number, or after the backward pass, and the
        model's own loss may be only one of the objective's terms. Then the losses' sum stands in,
        unless the gradient at the model's outputs is too large to have come from it.
        """
        by_loss = self._terms_by_given_loss
        if by_loss and all(by_loss):
            return _sum([term for terms in by_loss for term in terms], loss_scale)
        if not (losses and self._norms_at_outputs):
            return 0.0
        total = _sum(losses)
        if self._terms_of_output_losses:
            total = torch.maximum(total, _sum(self._terms_of_output_losses, loss_scale).to(total))
        norm = _sum(self._norms_at_outputs, loss_scale).to(total)
        return total * (norm <= _STEEPEST_OUTPUTS * total.clamp(min=len(losses)))


def _is_tracked(value: object) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None and value.is_floating_point()


def _collect_terms(loss: Any, terms: list[Tensor]) -> None:
    """Have each backward pass append the loss times the gradient that reaches it."""
    if not _is_tracked(loss) or hasattr(loss, "full_tensor"):
        return
    value = loss.detach().to(torch.float32, copy=True)  # The caller may divide it in place.

    def collect(grad: Tensor | None) -> None:
        if grad is not None:
            terms.append((value * grad.detach()).sum().float())

    loss.register_hook(unserializable_hook(collect))


def _sum(terms: Sequence[Tensor], loss_scale: Any = None) -> Tensor:
    total = sum((term.to(terms[0]) for term in terms[1:]), terms[0])
    return total if loss_scale is None else total / loss_scale


@torch.no_grad()
def _start_measuring_fall(tensors: StepTensors) -> Callable[[], Tensor | float]:
    """Start estimating the predicted fall from a sample of each tensor.

    Call this before the optimizer steps, and the function that it returns afterwards. That gives a
    number whose mean over the ranks is the whole model's predicted fall. The sample of the
    gradients is a copy, since optimizers and engines may overwrite or free them.
    """
    weights, device, size = tensors.weights, tensors.device, LR_THRESHOLDS.sample_size
    # With offload, weights on one device may have their gradients on different devices.
    groups: dict[object, list[int]] = {}
    for i, (weight, grad) in enumerate(zip(weights, tensors.grads, strict=True)):
        if grad is not None and _can_be_sampled(weight.detach(), grad.detach()):
            groups.setdefault((weight.device, weight.dtype, grad.device), []).append(i)
    samples = [
        (positions, take_sample(weights, positions, size), _sample_gradients(tensors, positions))
        for positions in groups.values()
    ]

    @torch.no_grad()
    def read_fall() -> Tensor | float:
        total: Tensor | float = 0.0
        for positions, before, grads in samples:
            change = before - take_sample(weights, positions, size)
            total = total + (grads * change.to(grads)).sum().to(device)
        return total

    return read_fall


def _can_be_sampled(weight: Tensor, grad: Tensor) -> bool:
    """Return whether both are plain tensors, of which a sample takes the same elements."""
    if not (weight.is_floating_point() and can_be_measured(weight) and can_be_measured(grad)):
        return False
    if weight.is_contiguous() and grad.is_contiguous():
        return weight.numel() == grad.numel()
    return weight.stride() == grad.stride()


def _sample_gradients(tensors: StepTensors, positions: Sequence[int]) -> Tensor:
    """Return a sample, with each element multiplied by how many it stands for on all ranks."""
    size = LR_THRESHOLDS.sample_size
    sample = take_sample(tensors.grads, positions, size).float()
    counts, factors = [], []
    for position in positions:
        count, stride = choose_sample(tensors.weights[position].numel(), size)
        counts.append(count)
        factors.append(float(stride * _count_holders(tensors, position)))
    foreach_mul_(sample.split(counts), factors)
    return sample


def _count_vectors(tensors: StepTensors) -> tuple[float, float]:
    """Wait for the device, and count this rank's `StepStats.vectors` and `vectors_of_ones`."""
    shapes, counts = tensors.layout.shapes, tensors.layout.counts()
    vectors = {
        i: weight.detach()
        for i, weight in enumerate(tensors.weights)
        if len(shapes[i] or ()) == 1 and tensors.grads[i] is not None and weight.numel()
    }
    norms = TensorNorms([*vectors.values()]).read()
    total = ones = 0.0
    for (i, vector), norm in zip(vectors.items(), norms, strict=True):
        share = vector.numel() / counts[i] * _count_holders(tensors, i)
        total += share
        ones += share if is_vector_of_ones(norm, vector.numel()) else 0.0
    return total, ones


def _count_holders(tensors: StepTensors, position: int) -> int:
    """Return the number of ranks over which a sum of this tensor's elements is spread."""
    if (sharding := tensors.sharding) is None:
        return 1
    groups: list[Any] = [*sharding.splits[position], sharding.stages]
    return math.prod(int(group.size()) for group in groups if group is not None)
