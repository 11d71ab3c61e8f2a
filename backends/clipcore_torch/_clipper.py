"""The stateful clipper for PyTorch."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clipcore._layout import Layout
from clipcore._rule import Rule
from clipcore._sharded import refuse_unknown_units
from clipcore._state import State, cast_state, metrics
from clipcore._stateful import StatefulClipper
from clipcore._step import NONFINITE_MESSAGE, Outcome, clip_step, resolve_policy
from clipcore._types import Array, Policy
from clipcore_torch._attach import Attachment
from clipcore_torch._backend import TorchBackend, statistics_dtype
from clipcore_torch._call import Call, distributed_call, is_distributed, local_call
from clipcore_torch._collectives import set_up_stages
from clipcore_torch._dispatch import quietly, returned_norm
from clipcore_torch._host import HostBackend
from clipcore_torch._parameters import Listed, Parameters, gradients, listed

_BY_ID: "weakref.WeakValueDictionary[int, Clipper]" = weakref.WeakValueDictionary()


class Clipper(StatefulClipper):
    """Applies a rule to parameters' gradients, in place.

    Args:
        rule: A rule from `clipcore`.
        process_group: Ranks that hold different tensors, such as pipeline stages. DDP, FSDP and
            DTensors need none.

    >>> import torch
    >>> import clipcore_torch
    >>> weight = torch.zeros(2, requires_grad=True)
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> clip = clipcore_torch.clip_norm(1.0)
    >>> clip([weight]), weight.grad
    (tensor(5.), tensor([0.6000, 0.8000]))
    """

    def __init__(self, rule: Rule, process_group: Any = None) -> None:
        super().__init__(rule)
        self._device = torch.device("cpu")
        _BY_ID[id(self)] = self
        self._process_group = process_group
        self._settled: tuple[Layout, torch.device] | None = None

    def __call__(self, parameters: Parameters) -> Tensor:
        """Clip one step's gradients, and return their global norm before clipping.

        Args:
            parameters: A tensor, a module, or an iterable of tensors, modules, named parameters
                or an optimizer's parameter groups.
        """
        policy = resolve_policy(self._rule, "call clip.attach(optimizer) once instead")
        found = listed(parameters)
        if not found.params and self._process_group is None:
            gradients([])
            return torch.zeros(())
        outcome = self._clip(found, policy)
        if torch.compiler.is_compiling():
            if policy == "raise":
                torch._assert_async(~outcome.bad[0], NONFINITE_MESSAGE)
        elif policy == "raise" or self._device.type == "cpu":
            self._report(policy, bad=bool(outcome.bad[0]))
        norm: Tensor = outcome.norm
        return norm

    def attach(
        self, optimizer: torch.optim.Optimizer, model: nn.Module | None = None
    ) -> Attachment:
        """Clip inside every `optimizer.step()`, until the returned handle's `remove()`.

        Here `nonfinite="auto"` skips a bad step. `model` gives the parameters their names, and
        is needed under FSDP1.
        """
        return Attachment(self, optimizer, model)

    def metrics(self) -> dict[str, Any]:
        """The last step's readings and the counts, as numbers; as tensors in compiled code."""
        return self._metric_tensors() if torch.compiler.is_compiling() else super().metrics()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._process_group is not None:
            raise TypeError("a process group cannot be pickled: save state_dict() instead")
        return super().__reduce__()

    def _metric_tensors(self) -> dict[str, Tensor]:
        xp = TorchBackend(self._device).xp
        return metrics(xp, self._state.counts.clone(), self._state.readings)

    def _clip(self, found: Listed, policy: Policy) -> Outcome:
        if is_distributed(found, self._process_group):
            outcome: Outcome = self._clip_distributed(found, policy)
            return outcome
        call = local_call(found, self._rule._needs_layout)
        if self._settled is not None:
            self._settled = None
        _prepare(id(self), tuple(call.layout), call.device)
        # Reading these makes torch.compile guard on them, and so prepare again if they change.
        assert self._layout == call.layout
        assert self._device == call.device
        return self._step(call, policy)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _clip_distributed(self, found: Listed, policy: Policy) -> Outcome:
        call = distributed_call(found, self._process_group)

        def set_up(layout: Layout) -> None:
            assert call.sharding is not None
            why = "in FSDP1's flat shards: use FSDP2 (fully_shard), or unit_axis=None"
            refuse_unknown_units(self._rule._plan(layout), layout, call.sharding, why)
            _prepare(id(self), tuple(layout), call.device)

        if not self._rule._needs_layout:
            _prepare(id(self), tuple(Layout(())), call.device)
        elif self._settled != (call.layout, call.device):
            if self._process_group is None:
                set_up(call.layout)
            else:
                set_up_stages(call.layout, self._process_group, set_up)
            self._settled = (call.layout, call.device)
        return self._step(call, policy)

    def _step(self, call: Call, policy: Policy) -> Outcome:
        ops, grads = call.ops, call.grads
        on_host = isinstance(ops, HostBackend)
        state = self._views if on_host else self._state
        with torch.no_grad(), quietly(ops):
            outcome = clip_step(ops, self._rule, self._plan, policy, state, grads, call.weights)
            norm = returned_norm(ops, outcome.norm, call.weights)
            _overwrite(state, outcome.state, on_host)
        return Outcome(outcome.grads, outcome.state, norm, outcome.bad, outcome.skip)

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
def _prepare(key: int, layout: tuple[Any, ...], device: torch.device) -> None:
    """Build the state. torch.compile runs this while tracing, so step two needs no new trace."""
    clipper = _BY_ID[key]  # Older releases of PyTorch pass only constants to such a function.
    if device != clipper._device:
        snapshot = clipper._snapshot()
        clipper._device = device
        if clipper._waiting is None:
            clipper._store(snapshot.state)
    clipper._bind(Layout(*layout))
