"""`Clipper(rule, fused=True)`, which takes a step in a handful of kernels on a CUDA device.

A fused step has three stages. The kernels in `_triton` read every gradient's norm, `_statistics`
turns the norms into factors under `torch.compile`, and `_triton` scales the gradients by those.
Each stage is compared with plain operations before its first use. If anything stands in the way,
`FusedStep` warns once, and leaves the step to plain operations.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor

from clipcore import Array
from clipcore._engine._gradients import Gradients
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import State
from clipcore._engine._step import NonfinitePolicy, Outcome
from clipcore._errors import warn
from clipcore._ops import Ops
from clipcore_torch._compute import uses_numpy
from clipcore_torch._compute._arrays import is_capturing
from clipcore_torch._compute._fused._statistics import DOT_PRODUCTS, FusedStatistics, UnfusableError
from clipcore_torch._compute._kernels import Grads

if TYPE_CHECKING:
    from clipcore_torch._compute._fused._triton import TritonKernels

T = TypeVar("T")

DEVICES_WITH_TRITON = {"cuda"}
MAX_COMPILATIONS = 8
"""A compilation takes seconds, so a rule that keeps changing runs faster without fusing."""


class FusedStep:
    """The fused form of the core's `clip_step`, with the kernels that one clipper has built."""

    def __init__(self) -> None:
        self._kernels: TritonKernels | None = None
        # `_run_once` fills these two with results, or with the reasons why there are none.
        self._compiled: dict[Hashable, Any] = {}
        self._checked: dict[Hashable, Any] = {}
        self._warned_reasons: set[str] = set()

    def take(
        self,
        ops: Ops,
        rule: ResolvedRule,
        policy: NonfinitePolicy,
        state: State,
        grads: Grads,
        weights: Sequence[Tensor],
        loss: Array | None,
        checked: tuple[bool, ...] | None,
    ) -> Outcome | None:
        """Clip the gradients in place. If that cannot be fused, change nothing and return None."""
        device = state.counts.device if isinstance(state.counts, Tensor) else torch.device("cpu")
        try:
            _require_fusable(ops, device, grads)
            _run_once(self._checked, "triton", _require_triton)
            key = rule, policy, len(grads), device
            if key not in self._compiled and len(self._compiled) == MAX_COMPILATIONS:
                raise UnfusableError("the rule or the number of tensors keeps changing")
            statistics = _run_once(self._compiled, key, FusedStatistics, *key, state)
            orders = [p for p in dict.fromkeys(statistics.reads) if p != DOT_PRODUCTS]
            kernels = self._prepare_kernels(device, grads, orders)
        except UnfusableError as error:
            if str(error) not in self._warned_reasons:
                self._warned_reasons.add(str(error))
                warn(f"fused=True is not used, because {error}. Plain operations clip instead")
            return None
        local_norms = {p: kernels.norms(p) for p in orders}
        gradients = Gradients(ops, grads, weights, checked=checked)

        def read(p: float) -> Array:
            if p != DOT_PRODUCTS:
                return ops.ranks.agree(ops.ranks.join_shards(local_norms[p], p))
            if gradients.are_all_unchecked:
                return ops.arrays.constant((0.0,) * len(grads), ops.arrays.dtype)
            return gradients.products_with_weights(None, ops.arrays.constant((True,), torch.bool))

        # Another rank may have fallen back to the plain step, so run exactly its collectives.
        outcome, factors = statistics.run(state, [read(p) for p in statistics.reads], loss)
        if factors is not None:
            kernels.scale(torch.as_tensor(factors).expand(len(grads)).contiguous())
            torch.autograd.graph.increment_version([grad for grad in grads if grad is not None])
        return outcome

    def _prepare_kernels(
        self, device: torch.device, grads: Grads, orders: Sequence[float]
    ) -> "TritonKernels":
        """Point the kernels at `grads`, and check them for each new dtype and order of the norm."""
        # Triton is slow to import, so only a fused step pays for it.
        from clipcore_torch._compute._fused._triton import TritonKernels, check_kernels

        if self._kernels is None or self._kernels.device != device:
            self._kernels = TritonKernels(device)
        self._kernels.set_gradients(grads)
        for dtype in self._kernels.chunks:
            for p in orders:
                _run_once(self._checked, (device, dtype, p), check_kernels, device, dtype, p)
        return self._kernels


def _require_fusable(ops: Ops, device: torch.device, grads: Grads) -> None:
    if uses_numpy(ops) or device.type not in DEVICES_WITH_TRITON:
        raise UnfusableError(f"the gradients are on {device.type}, and not on a CUDA device")
    if ops.ranks.has_stages:
        raise UnfusableError("a process_group's collectives lie in the middle of the statistics")
    if is_capturing(device):
        raise UnfusableError("a CUDA graph is being captured, which saves the launches anyway")
    if not grads:
        raise UnfusableError("there are no parameters")


def _require_triton() -> None:
    from clipcore_torch._compute._fused import _triton

    if not _triton.is_installed():
        raise UnfusableError("Triton is not installed")


def _run_once(cache: dict[Hashable, Any], key: Hashable, build: Callable[..., T], *args: Any) -> T:
    """Cache `build(*args)`. If that fails, raise `UnfusableError` now and on each later call."""
    if key not in cache:
        try:
            cache[key] = build(*args)
        except UnfusableError as error:
            cache[key] = str(error)
        except Exception as error:  # A user's criterion, a compiler or a driver may raise anything.
            detail = str(error).strip()[-300:]
            cache[key] = f"building its kernels raised {type(error).__name__}: {detail}"
    if isinstance(result := cache[key], str):
        raise UnfusableError(result)
    return cast(T, result)
