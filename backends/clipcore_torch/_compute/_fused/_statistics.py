"""From norms to factors and the next state: the core's own step, run without the gradients."""

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from clipcore import Array
from clipcore._engine._policy import Policy
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import State
from clipcore._engine._step import Outcome, clip_step
from clipcore._ops import Ops
from clipcore._ops._arrays import Arrays
from clipcore._ops._kernels import Kernels
from clipcore._ops._ranks import Ranks
from clipcore._ops._storage import Storage
from clipcore._types import Tensor
from clipcore_torch._compute._fused import UnfusableError
from clipcore_torch._compute._kernels import TorchArrays

CLEAR = -1.0
"""The factor that stands for setting to zero. Multiplying by 0 would keep a NaN."""


PRODUCTS = 0.0
"""In the place of a norm's p, it stands for each gradient's dot product with its weights."""


class Task(NamedTuple):
    """All that a step depends on, but for the values of the state, the norms and the loss."""

    rule: ResolvedRule
    policy: Policy
    tensors: int


def dry_run(
    task: Task, arrays: Arrays, state: State, measure: Callable[[float], Array], loss: Array | None
) -> tuple[Outcome, Array | None]:
    """Returns the outcome, and each tensor's factor unless the rule never scales.

    Args:
        measure: From p to every tensor's p-norm. Each of the step's reads calls it.
    """
    kernels = _DryKernels(arrays, measure)
    absent = [_Absent()] * task.tensors
    ops = Ops(arrays, kernels, Ranks())
    outcome = clip_step(ops, task.rule, task.policy, state, absent, absent, loss)
    outcome.gradients.written()
    return outcome, kernels.factors


class Statistics:
    """`dry_run` for one task, compiled. It raises `UnfusableError` if the rule needs elements."""

    def __init__(self, task: Task, state: State, device: torch.device) -> None:
        self.orders: list[float] = []
        """The p of each of the step's reads."""
        arrays = TorchArrays(device)

        def note_order(p: float) -> Array:
            self.orders.append(p)
            return arrays.xp.ones(task.tensors)

        self._example, _ = dry_run(task, arrays, state, note_order, arrays.xp.ones(1))

        def step(state: State, norms: Sequence[Array], loss: Array | None) -> Any:
            unread = list(norms)
            outcome, factors = dry_run(task, arrays, state, lambda _: unread.pop(0), loss)
            return outcome.state.arrays(), tuple(outcome)[2:], factors

        # torch.compile keeps only a few graphs for one code object, so each task gets its own.
        own = types.FunctionType(step.__code__.replace(), globals(), closure=step.__closure__)
        self._step = torch.compile(own, fullgraph=True, dynamic=False)

    def run(
        self, state: State, norms: Sequence[Array], loss: Array | None
    ) -> tuple[Outcome, Array | None]:
        """`norms` has an entry for each of `orders`. The outcome's `gradients` mean nothing."""
        arrays, readings, factors = self._step(state, norms, loss)
        remaining = iter(arrays)
        new = state.map(lambda _: next(remaining))
        return Outcome(self._example.gradients, new, *readings), factors


class _Absent:
    """Stands in for a gradient or a weight."""

    def __getattr__(self, name: str) -> NoReturn:
        raise UnfusableError("the rule needs the gradients' elements, and not only their norms")


class _DryKernels(Kernels):
    """Collects the factors by which the gradients would be scaled, in place of scaling them."""

    def __init__(self, arrays: Arrays, measure: Callable[[float], Array]) -> None:
        super().__init__(arrays, Storage(arrays.xp, arrays.dtype))
        self._measure = measure
        self.factors: Array | None = None

    def norms(self, grads: Sequence[Tensor], p: float) -> Array:
        if self.factors is not None:
            raise UnfusableError("the rule reads the gradients again after it has written them")
        return self._where_given(grads, self._measure(p), 0.0)

    def dot_products(
        self, grads: Sequence[Tensor], weights: Sequence[Tensor], wanted: Array
    ) -> Array:
        return self.norms(grads, PRODUCTS)

    def scale(self, grads: Sequence[Tensor], factors: Array) -> list[Tensor]:
        self.factors = self._so_far(grads) * self._where_given(grads, factors, 1.0)
        return list(grads)

    def zero(self, grads: Sequence[Tensor], flag: Array) -> list[Tensor]:
        is_cleared = self._where_given(grads, flag, False)
        self.factors = self.arrays.xp.where(is_cleared, CLEAR, self._so_far(grads))
        return list(grads)

    def _so_far(self, grads: Sequence[Tensor]) -> Array:
        return self.arrays.xp.ones(len(grads)) if self.factors is None else self.factors

    def _where_given(self, grads: Sequence[Tensor], values: Array, others: Any) -> Array:
        xp = self.arrays.xp
        given = tuple(grad is not None for grad in grads)
        if all(given):
            return values
        return xp.where(self.arrays.constant(given, xp.bool), values, others)
