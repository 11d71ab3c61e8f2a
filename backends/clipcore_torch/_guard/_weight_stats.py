"""Describing the weights for the core's checks of whether they move. No step waits for this."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from clipcore._engine._layout import strip_wrappers
from clipcore._guard._run_checks import SAMPLE_SIZE
from clipcore._guard._stats import WeightStats
from clipcore._guard._tensor_parts import choose_sample
from clipcore_torch._attach._bounding import take_sample
from clipcore_torch._attach._buffers import local_data
from clipcore_torch._compute._copying import HostTransfer
from clipcore_torch._compute._kernels import group_by_device_and_dtype
from clipcore_torch._guard._training_state import TrainingState
from clipcore_torch._guard._writes import TensorNorms, can_be_measured
from clipcore_torch._runtime import Runtime


class UnclearedGradient:
    """Finds out whether the loop clears the gradients, by watching one small parameter.

    A loop that sets them to None gives each step new tensors, and needs no further check. Otherwise
    a hook records, for one step, whether each backward pass finds the gradient still filled.
    """

    def __init__(self) -> None:
        self._param: Tensor | None = None
        self._last_gradient: Tensor | None = None
        self._same_since = 0
        """The step since which the gradient has been the same tensor."""
        self._is_check_due = True
        self._hook: RemovableHandle | None = None
        self._new_flags: list[Tensor | bool] = []
        """What the hook has recorded in this step."""
        self._flags: list[Tensor | bool] = []
        """What the hook recorded in the last step that it watched."""

    def before_step(self, step: int, params: Sequence[Tensor], grads: Sequence[object]) -> None:
        self.remove_hook()
        if self._is_check_due and (self._param is None or self._param.grad is None):
            plain = [p for p, grad in zip(params, grads, strict=False) if _is_plain(p, grad)]
            self._param = min(plain, key=Tensor.numel, default=None)
            self._is_check_due = self._param is not None
        param = self._param
        new_flags, self._new_flags = self._new_flags, []
        gradient = None if param is None else param.grad
        if param is None or gradient is None or gradient is not self._last_gradient:
            self._last_gradient, self._same_since = gradient, step
            self._flags = []
        elif new_flags:
            self._flags, self._is_check_due = new_flags, False
        elif self._is_check_due and param.requires_grad:

            def record(incoming: Tensor) -> None:
                self._new_flags.append(param.grad is not None and param.grad.any())

            self._hook = param.register_hook(unserializable_hook(record))

    def start_reading(self) -> Callable[[], int]:
        """Return a function that gives the step since which no one cleared the gradient, or 0."""
        self._is_check_due = True
        transfer, step = HostTransfer(self._flags), self._same_since

        def read() -> int:
            flags = transfer.read()
            return step if flags and all(flag[0] for flag in flags) else 0

        return read

    def remove_hook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None


def _is_plain(param: Tensor, grad: object) -> bool:
    return grad is param.grad and isinstance(grad, Tensor) and can_be_measured(grad)


@torch.no_grad()
def start_measuring_weights(
    runtime: Runtime,
    training: TrainingState,
    owners: Sequence[Tensor],
    uncleared: UnclearedGradient,
    *,
    wants_samples: bool,
) -> Callable[[], list[WeightStats]]:
    """Start describing each weight, and return a function that reads the result.

    Args:
        owners: The parameter behind each of the rule's tensors.
    """
    read_norms = runtime.start_reading_recent_norms()
    read_uncleared = uncleared.start_reading()
    read_samples = _start_sampling(owners if wants_samples and not training.masters() else [])
    read_unoptimized = _start_measuring_unoptimized(training.model, owners)
    groups = [group for optimizer in training.optimizers for group in optimizer.param_groups]
    pairs = zip(groups, training.lrs_on_host(), strict=False)
    lrs = {id(param): lr for group, lr in pairs for param in group["params"]}
    rows = [(p.requires_grad, p.grad is not None, lrs.get(id(p), 1.0)) for p in owners]

    def read() -> list[WeightStats]:
        norms, uncleared_since, samples = read_norms(), read_uncleared(), read_samples()
        names = strip_wrappers([name for name, _, _ in norms])
        tensors = enumerate(zip(names, norms, rows, strict=False))
        return read_unoptimized() + [
            WeightStats(name, shape, norm, has_gradient, uncleared_since, lr, sample=samples.get(i))
            for i, (name, (_, shape, norm), (is_trained, has_gradient, lr)) in tensors
            if is_trained
        ]

    return read


def _start_sampling(params: Sequence[Tensor]) -> Callable[[], dict[int, Any]]:
    """Sample the 16-bit weights, whose updates may round away. The result maps their positions."""
    parts = [local_data(p) if p.requires_grad and p.itemsize == 2 else None for p in params]
    parts = [part if part is not None and can_be_measured(part) else None for part in parts]
    groups = group_by_device_and_dtype(parts).values()
    transfer = HostTransfer([take_sample(parts, positions, SAMPLE_SIZE) for positions in groups])
    counts = [0 if part is None else choose_sample(part.numel(), SAMPLE_SIZE)[0] for part in parts]

    def read() -> dict[int, Any]:
        samples = {}
        for positions, joined in zip(groups, transfer.read(), strict=True):
            for i in positions:
                samples[i], joined = joined[: counts[i]], joined[counts[i] :]
        return samples

    return read


def _start_measuring_unoptimized(
    model: nn.Module, owners: Sequence[Tensor]
) -> Callable[[], list[WeightStats]]:
    """Measure the model's parameters that get a gradient, but that the optimizer lacks."""
    optimized = set(map(id, owners))
    named = dict(model.named_parameters())
    unoptimized = {
        name: part
        for name, param in zip(strip_wrappers(list(named)), named.values(), strict=True)
        if id(param) not in optimized and param.requires_grad and param.grad is not None
        if (part := local_data(param)) is not None and can_be_measured(part)
    }
    norms = TensorNorms(list(unoptimized.values()))
    transfer = HostTransfer(norms.vectors)
    shapes = {name: tuple(part.shape) for name, part in unoptimized.items()}

    def read() -> list[WeightStats]:
        pairs = zip(shapes.items(), norms.arrange(transfer.read()).tolist(), strict=True)
        return [WeightStats(name, shape, norm_outside=norm) for (name, shape), norm in pairs]

    return read
