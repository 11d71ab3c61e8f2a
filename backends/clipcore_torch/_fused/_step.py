"""Takes a step in the fused kernels where it can, and says why where it cannot."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch

from clipcore import Array
from clipcore._adapter import BoundRule, Gradients, Outcome, Policy, State, clip_step, warn
from clipcore_torch._call import Call
from clipcore_torch._fused._dry_run import Task
from clipcore_torch._fused._graph import UnfusableError
from clipcore_torch._kernels import is_capturing
from clipcore_torch._ops import is_on_host

if TYPE_CHECKING:
    from clipcore_torch._fused._passes import Passes
    from clipcore_torch._fused._statistics import Statistics

DEVICES_WITH_TRITON = {"cuda"}


class Stepper:
    """`clip_step` for one clipper."""

    def __init__(self, fused: bool) -> None:
        if not isinstance(fused, bool):
            raise TypeError(f"fused must be True or False, got {fused!r}")
        self.fused = fused
        self._passes: Passes | None = None
        self._traced: tuple[Hashable, Statistics | str] | None = None
        """What the last trace was for, and its result or why it failed."""
        self._faults: dict[Hashable, str] = {}
        """For each check that has run, what it found. That is empty if it passed."""
        self._warned_of: set[str] = set()

    def step(
        self, call: Call, rule: BoundRule, policy: Policy, state: State, loss: Array | None
    ) -> Outcome:
        # torch.compile fuses the plain formulas itself.
        if self.fused and not torch.compiler.is_compiling():
            try:
                ready = self._prepare(call, Task(rule, policy, len(call.grads)), state)
            except UnfusableError as error:
                self._warn_once(str(error))
            else:
                return _fused_step(*ready, call, state, loss)
        return clip_step(call.ops, rule, policy, state, call.grads, call.weights, loss)

    def _prepare(self, call: Call, task: Task, state: State) -> "tuple[Passes, Statistics]":
        """It changes no gradient and no state, so plain operations can still take the step."""
        device = call.device
        _refuse_unsuited(call)
        self._check_once("triton", _refuse_without_triton)
        # Only now, since Triton is slow to import.
        from clipcore_torch._fused._check import check_passes
        from clipcore_torch._fused._passes import Passes

        if self._traced is None or self._traced[0] != (task, device):
            self._traced = (task, device), _result_or_fault(self._trace, task, state, device)
        if isinstance(statistics := self._traced[1], str):
            raise UnfusableError(statistics)
        if self._passes is None or self._passes.device != device:
            self._passes = Passes(device)
        self._passes.aim_at(call.grads)
        for key in [(device, dtype, p) for dtype in self._passes.chunks for p in statistics.orders]:
            self._check_once(key, check_passes, *key)
        return self._passes, statistics

    def _trace(self, task: Task, state: State, device: torch.device) -> "Statistics":
        from clipcore_torch._fused._check import check_statistics
        from clipcore_torch._fused._statistics import Statistics

        statistics = Statistics(task, state, device)
        key = device, statistics.program.source.text
        self._check_once(key, check_statistics, statistics, task, state)
        return statistics

    def _check_once(self, key: Hashable, check: Callable[..., None], *args: Any) -> None:
        if key not in self._faults:
            self._faults[key] = _result_or_fault(check, *args) or ""
        if self._faults[key]:
            raise UnfusableError(self._faults[key])

    def _warn_once(self, reason: str) -> None:
        if reason not in self._warned_of:
            self._warned_of.add(reason)
            warn(f"fused=True is not used, because {reason}. Plain operations clip instead")


def _refuse_unsuited(call: Call) -> None:
    if is_on_host(call.ops) or call.device.type not in DEVICES_WITH_TRITON:
        raise UnfusableError(f"the gradients are on {call.device.type}, and not on a CUDA device")
    if call.ops.ranks.has_stages:
        raise UnfusableError("a process_group's collectives lie in the middle of the statistics")
    if is_capturing(call.device):
        raise UnfusableError("a CUDA graph is being captured, which saves the launches anyway")
    if not call.grads:
        raise UnfusableError("there are no parameters")


def _refuse_without_triton() -> None:
    from clipcore_torch._fused._triton import is_installed

    if not is_installed():
        raise UnfusableError("Triton is not installed")


def _result_or_fault(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except UnfusableError as error:
        return str(error)
    except Exception as error:  # From a user's criterion, or from Triton's compiler or driver.
        return f"building its kernels raised {type(error).__name__}: {str(error).strip()[-300:]}"


def _fused_step(
    passes: "Passes", statistics: "Statistics", call: Call, state: State, loss: Array | None
) -> Outcome:
    ranks, own = call.ops.ranks, {p: passes.norms(p) for p in dict.fromkeys(statistics.orders)}
    # The plain step's collectives, one for one, since another rank may have fallen back to it.
    norms = [ranks.agree(ranks.join_shards(own[p], p)) for p in statistics.orders]
    outcome, factors = statistics.run(state, norms, loss)
    if factors is not None:
        passes.scale(factors)
        torch.autograd.graph.increment_version([grad for grad in call.grads if grad is not None])
    return outcome._replace(gradients=Gradients(call.ops, call.grads))
