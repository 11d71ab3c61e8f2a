"""Takes a step in the fused kernels where it can, and says why where it cannot."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from clipcore import Array
from clipcore._engine._gradients import Gradients
from clipcore._engine._policy import Policy
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import State
from clipcore._engine._step import Outcome
from clipcore._errors import warn
from clipcore._ops import Ops
from clipcore_torch._compute._fused import UnfusableError
from clipcore_torch._compute._fused._statistics import PRODUCTS, Statistics, Task
from clipcore_torch._compute._kernels import Grads, is_capturing
from clipcore_torch._compute._ops import uses_numpy

if TYPE_CHECKING:
    from clipcore_torch._compute._fused._passes import Passes

DEVICES_WITH_TRITON = {"cuda"}
MOST_COMPILATIONS = 8
"""Each takes seconds, so a rule that changes at every step is better off without."""


class FusedStep:
    """The fused form of `clip_step` for one clipper, with the kernels that it has built."""

    def __init__(self) -> None:
        self._passes: Passes | None = None
        self._compiled: dict[Hashable, Statistics | str] = {}
        """For each task and device, its statistics, or why they could not be built."""
        self._faults: dict[Hashable, str] = {}
        """For each check that has run, what it found. That is empty if it passed."""
        self._warned_of: set[str] = set()

    def take(
        self,
        ops: Ops,
        rule: ResolvedRule,
        policy: Policy,
        state: State,
        grads: Grads,
        weights: Sequence[Tensor],
        loss: Array | None,
        checked: tuple[bool, ...] | None,
    ) -> Outcome | None:
        """Clip and write the gradients. None leaves the step, untouched, to plain operations."""
        try:
            passes, statistics = self._prepare(ops, Task(rule, policy, len(grads)), state, grads)
        except UnfusableError as error:
            if str(error) not in self._warned_of:
                self._warned_of.add(str(error))
                warn(f"fused=True is not used, because {error}. Plain operations clip instead")
            return None
        own = {p: passes.norms(p) for p in dict.fromkeys(statistics.orders) if p != PRODUCTS}
        gradients = Gradients(ops, grads, weights, checked=checked)

        def read(p: float) -> Array:
            if p != PRODUCTS:
                return ops.ranks.agree(ops.ranks.join_shards(own[p], p))
            if gradients.are_all_unchecked:
                return ops.arrays.constant((0.0,) * len(grads), ops.arrays.dtype)
            return gradients.products_with_weights(None, ops.arrays.constant((True,), torch.bool))

        # The plain step's collectives, one for one, since another rank may have fallen back to it.
        norms = [read(p) for p in statistics.orders]
        outcome, factors = statistics.run(state, norms, loss)
        if factors is not None:
            passes.scale(torch.as_tensor(factors).expand(len(grads)).contiguous())
            torch.autograd.graph.increment_version([grad for grad in grads if grad is not None])
        return outcome

    def _prepare(
        self, ops: Ops, task: Task, state: State, grads: Grads
    ) -> "tuple[Passes, Statistics]":
        device = state.counts.device if isinstance(state.counts, Tensor) else torch.device("cpu")
        _refuse_unsuited(ops, device, grads)
        self._check_once("triton", _refuse_without_triton)
        # Only now, since Triton is slow to import.
        from clipcore_torch._compute._fused._check import check_passes
        from clipcore_torch._compute._fused._passes import Passes

        if (task, device) not in self._compiled:
            if len(self._compiled) == MOST_COMPILATIONS:
                raise UnfusableError("the rule or the number of tensors keeps changing")
            self._compiled[task, device] = _result_or_fault(_compile, task, state, device)
        if isinstance(statistics := self._compiled[task, device], str):
            raise UnfusableError(statistics)
        if self._passes is None or self._passes.device != device:
            self._passes = Passes(device)
        self._passes.aim_at(grads)
        orders = [p for p in statistics.orders if p != PRODUCTS]
        for key in [(device, dtype, p) for dtype in self._passes.chunks for p in orders]:
            self._check_once(key, check_passes, *key)
        return self._passes, statistics

    def _check_once(self, key: Hashable, check: Callable[..., None], *args: Any) -> None:
        if key not in self._faults:
            self._faults[key] = _result_or_fault(check, *args) or ""
        if self._faults[key]:
            raise UnfusableError(self._faults[key])


def _compile(task: Task, state: State, device: torch.device) -> Statistics:
    from clipcore_torch._compute._fused._check import check_statistics

    statistics = Statistics(task, state, device)
    check_statistics(statistics, task, state)
    return statistics


def _refuse_unsuited(ops: Ops, device: torch.device, grads: Grads) -> None:
    if uses_numpy(ops) or device.type not in DEVICES_WITH_TRITON:
        raise UnfusableError(f"the gradients are on {device.type}, and not on a CUDA device")
    if ops.ranks.has_stages:
        raise UnfusableError("a process_group's collectives lie in the middle of the statistics")
    if is_capturing(device):
        raise UnfusableError("a CUDA graph is being captured, which saves the launches anyway")
    if not grads:
        raise UnfusableError("there are no parameters")


def _refuse_without_triton() -> None:
    from clipcore_torch._compute._fused._triton import is_installed

    if not is_installed():
        raise UnfusableError("Triton is not installed")


def _result_or_fault(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except UnfusableError as error:
        return str(error)
    except Exception as error:  # From a user's criterion, or from a compiler or a driver.
        return f"building its kernels raised {type(error).__name__}: {str(error).strip()[-300:]}"
