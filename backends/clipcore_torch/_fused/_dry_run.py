"""The core's step on norms alone, which says what it would have done to the gradients."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from clipcore import Array
from clipcore._adapter import (
    Arrays,
    BoundRule,
    Kernels,
    Ops,
    Outcome,
    Policy,
    Ranks,
    State,
    Storage,
    Tensor,
    clip_step,
)
from clipcore_torch._fused._graph import UnfusableError

CLEAR = -1.0
"""The factor that stands for setting to zero. Multiplying by 0 would keep a NaN."""


class Task(NamedTuple):
    """All that a step depends on, but for the values of the state, the norms and the loss."""

    rule: BoundRule
    policy: Policy
    tensors: int

    def dry_run(
        self, arrays: Arrays, state: State, measure: Callable[[float], Array], loss: Array | None
    ) -> tuple[Outcome, Array | None]:
        """Returns the outcome, and each tensor's factor unless the rule never scales.

        Args:
            measure: From p to every tensor's p-norm. Each of the step's reads calls it.
        """
        kernels, tensors = _DryKernels(arrays, measure), [_Absent()] * self.tensors
        ops = Ops(arrays, kernels, Ranks())
        outcome = clip_step(ops, self.rule, self.policy, state, tensors, tensors, loss)
        outcome.gradients.written()
        return outcome, kernels.factors


class _Absent:
    """Stands in for a gradient or a weight."""

    def __getattr__(self, name: str) -> NoReturn:
        raise UnfusableError("the rule needs the gradients' elements, and not only their norms")


class _DryKernels(Kernels):
    def __init__(self, arrays: Arrays, measure: Callable[[float], Array]) -> None:
        super().__init__(arrays, Storage(arrays.xp, arrays.dtype))
        self._measure = measure
        self.factors: Array | None = None

    def norms(self, grads: Sequence[Tensor], p: float) -> Array:
        if self.factors is not None:
            raise UnfusableError("the rule reads the gradients again after it has written them")
        return self._where_given(grads, self._measure(p), 0.0)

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
        xp, given = self.arrays.xp, tuple(grad is not None for grad in grads)
        if all(given):
            return values
        return xp.where(self.arrays.constant(given, xp.bool), values, others)
