"""Describing the weights for the core's checks of whether they move. No step waits for it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from clipcore._engine._layout import unwrapped
from clipcore._guard._checks import SAMPLE_SIZE, WeightStats
from clipcore_torch._attach._buffers import values_of
from clipcore_torch._attach._sample import count_and_stride, gathered
from clipcore_torch._compute._transfer import OnTheirWay
from clipcore_torch._guard._trained import Trained
from clipcore_torch._guard._writes import Norms, can_be_measured
from clipcore_torch._runtime._runtime import Runtime


class UnclearedGradient:
    """Finds out whether the loop clears the gradients, from one small parameter.

    A loop that sets them to None gives each step new tensors, and needs no further look. Otherwise
    a hook notes, for one step, whether any backward pass finds the gradient cleared.
    """

    def __init__(self) -> None:
        self._param: Tensor | None = None
        self._last_gradient: Tensor | None = None
        self._same_since = 0
        self._hook: RemovableHandle | None = None
        self._held_values: list[Tensor | bool] = []
        self._found: list[Tensor | bool] = []
        self._is_due = True

    def before_step(self, step: int, params: Sequence[Tensor], grads: Sequence[object]) -> None:
        self.remove_hook()
        if self._is_due and (self._param is None or self._param.grad is None):
            plain = [p for p, g in zip(params, grads, strict=False) if _is_plain(p, g)]
            self._param = min(plain, key=Tensor.numel, default=None)
            self._is_due = self._param is not None
        param = self._param
        gradient = None if param is None else param.grad
        if param is None or gradient is None or gradient is not self._last_gradient:
            self._last_gradient, self._same_since = gradient, step
            self._found = []
        elif self._held_values:
            self._found, self._is_due = self._held_values, False
        elif self._is_due and param.requires_grad:

            def note(incoming: Tensor) -> None:
                self._held_values.append(param.grad is not None and param.grad.any())

            self._held_values = []
            self._hook = param.register_hook(unserializable_hook(note))
            return
        self._held_values = []

    def start_reading(self) -> Callable[[], int]:
        """The result gives the step since which the gradient has been kept, or 0."""
        self._is_due = True
        arriving, step = OnTheirWay(self._found), self._same_since
        return lambda: step if (flags := arriving.read()) and all(f[0] for f in flags) else 0

    def remove_hook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None


def _is_plain(param: Tensor, grad: object) -> bool:
    return grad is param.grad and isinstance(grad, Tensor) and can_be_measured(grad)


@torch.no_grad()
def start_measuring_weights(
    runtime: Runtime,
    trained: Trained,
    owners: Sequence[Tensor],
    uncleared: UnclearedGradient,
    *,
    wants_samples: bool,
) -> Callable[[], list[WeightStats]]:
    """`owners` has the parameter behind each of the rule's tensors."""
    read_activity = runtime.start_reading_activity()
    read_uncleared = uncleared.start_reading()
    read_samples = _start_sampling(owners if wants_samples and not trained.masters() else [])
    read_unoptimized = _start_measuring_unoptimized(trained.model, owners)
    groups = [group for optimizer in trained.optimizers for group in optimizer.param_groups]
    group_rates = zip(groups, trained.rates_on_the_host(), strict=False)
    rates = {id(param): rate for group, rate in group_rates for param in group["params"]}
    rows = [(p.requires_grad, p.grad is not None, rates.get(id(p), 1.0)) for p in owners]

    def read() -> list[WeightStats]:
        activity, kept_since, samples = read_activity(), read_uncleared(), read_samples()
        names = unwrapped([name for name, _, _ in activity])
        every = enumerate(zip(names, activity, rows, strict=False))
        return read_unoptimized() + [
            WeightStats(name, shape, own, has_gradient, kept_since, rate, sample=samples.get(i))
            for i, (name, (_, shape, own), (is_trained, has_gradient, rate)) in every
            if is_trained
        ]

    return read


def _start_sampling(params: Sequence[Tensor]) -> Callable[[], dict[int, Any]]:
    by_kind: dict[object, list[int]] = {}
    parts = [values_of(p) if p.requires_grad and p.itemsize == 2 else None for p in params]
    for i, part in enumerate(parts):
        if part is not None and can_be_measured(part):
            by_kind.setdefault((part.device, part.dtype), []).append(i)
    arriving = OnTheirWay([gathered(parts, own, SAMPLE_SIZE) for own in by_kind.values()])
    sizes = {i: count_and_stride(p, SAMPLE_SIZE)[0] for i, p in enumerate(parts) if p is not None}

    def read() -> dict[int, Any]:
        samples = {}
        for own, joined in zip(by_kind.values(), arriving.read(), strict=True):
            for i in own:
                samples[i], joined = joined[: sizes[i]], joined[sizes[i] :]
        return samples

    return read


def _start_measuring_unoptimized(
    model: nn.Module, owners: Sequence[Tensor]
) -> Callable[[], list[WeightStats]]:
    """Find the model's parameters that get a gradient, but that the optimizer lacks."""
    known = set(map(id, owners))
    named = dict(model.named_parameters())
    unoptimized = {
        name: part
        for name, param in zip(unwrapped(list(named)), named.values(), strict=True)
        if id(param) not in known and param.requires_grad and param.grad is not None
        if (part := values_of(param)) is not None and can_be_measured(part)
    }
    norms = Norms(list(unoptimized.values()))
    arriving = OnTheirWay(norms.vectors)
    shapes = {name: tuple(part.shape) for name, part in unoptimized.items()}

    def read() -> list[WeightStats]:
        pairs = zip(shapes.items(), norms.in_order(arriving.read()).tolist(), strict=True)
        return [WeightStats(name, shape, norm_outside=norm) for (name, shape), norm in pairs]

    return read
