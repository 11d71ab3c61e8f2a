"""The stateful clipper for PyTorch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipcore._layout import Layout
from clipcore._rule import Rule
from clipcore._state import State, cast_state, metrics
from clipcore._stateful import StatefulClipper
from clipcore._step import NONFINITE_MESSAGE, Outcome, clip_step, resolve_policy
from clipcore._types import Array, Policy
from clipcore_torch._backend import TorchBackend, statistics_dtype
from clipcore_torch._cpu import HostBackend
from clipcore_torch._dispatch import backend_for, home_device, quietly, returned_norm
from clipcore_torch._parameters import Listed, Parameters, gradients, listed


class Clipper(StatefulClipper):
    """Applies a rule to parameters' gradients, in place.

    >>> import torch
    >>> import clipcore_torch
    >>> weight = torch.zeros(2, requires_grad=True)
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> clip = clipcore_torch.clip_norm(1.0)
    >>> clip([weight]), weight.grad
    (tensor(5.), tensor([0.6000, 0.8000]))
    """

    def __init__(self, rule: Rule) -> None:
        super().__init__(rule)
        self._device = torch.device("cpu")

    def __call__(self, parameters: Parameters) -> Tensor:
        """Clip one step's gradients, and return their global norm before clipping.

        Args:
            parameters: A tensor, a module, or an iterable of tensors, modules, named parameters
                or an optimizer's parameter groups.
        """
        policy = resolve_policy(self._rule, "call clip.attach(optimizer) once instead")
        found = listed(parameters)
        grads = gradients(found.params)
        if not grads:
            return torch.zeros(())
        outcome = self._clip(found, grads, policy)
        if torch.compiler.is_compiling():
            if policy == "raise":
                torch._assert_async(~outcome.bad[0], NONFINITE_MESSAGE)
        elif policy == "raise" or self._device.type == "cpu":
            self._report(policy, bad=bool(outcome.bad[0]))
        norm: Tensor = outcome.norm
        return norm

    def metrics(self) -> dict[str, Any]:
        """The last step's readings and the counts, as numbers; as tensors in compiled code."""
        if not torch.compiler.is_compiling():
            return super().metrics()
        xp = TorchBackend(self._device).xp
        return metrics(xp, self._state.counts.clone(), self._state.readings)

    def _clip(self, found: Listed, grads: list[Tensor | None], policy: Policy) -> Outcome:
        layout = found.layout() if self._rule._needs_layout else Layout(())
        device = home_device(found.params)
        _prepare(self, tuple(layout), device)
        # Reading these makes torch.compile guard on them, and so prepare again if they change.
        assert self._layout == layout
        assert self._device == device

        ops = backend_for(device)
        on_host = isinstance(ops, HostBackend)
        state = self._views if on_host else self._state
        with torch.no_grad(), quietly(ops):
            outcome = clip_step(ops, self._rule, self._plan, policy, state, grads, found.params)
            norm = returned_norm(ops, outcome.norm, grads)
            _overwrite(state, outcome.state, on_host)
        return outcome._replace(norm=norm)

    def _native_state(self) -> State:
        return self._state

    def _to_numpy(self, array: Tensor) -> Array:
        return array.cpu().numpy()

    def _store(self, state: State) -> None:
        is_double = statistics_dtype(self._device) == torch.float64
        # On the CPU the tensors share the arrays' memory, so eager and compiled calls can mix.
        self._views = cast_state(state, np.float64 if is_double else np.float32)
        with torch.inference_mode(False):
            self._state = self._views.map(lambda a: torch.from_numpy(a).to(self._device))


def _overwrite(state: State, new: State, on_host: bool) -> None:
    for old, array in zip(state.arrays(), new.arrays(), strict=True):
        if on_host:
            old[...] = array
        else:
            old.copy_(array)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _prepare(clipper: Clipper, layout: tuple[Any, ...], device: torch.device) -> None:
    """Build the state. torch.compile runs this while tracing, so step two needs no new trace."""
    if device != clipper._device:
        snapshot = clipper._snapshot()
        clipper._device = device
        if clipper._waiting is None:
            clipper._store(snapshot.state)
    clipper._bind(Layout(*layout))
