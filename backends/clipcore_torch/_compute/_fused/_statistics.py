"""The middle stage of a fused step, which turns norms into factors and the next state.

No rule is written twice for this. The core's own `clip_step` runs on placeholders for the
gradients, with kernels that hand it ready-made norms and only record how it would have scaled.
`torch.compile` turns that run into a few kernels.
"""

import math
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from clipcore import Array, Namespace
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import State, state_metrics
from clipcore._engine._step import NonfinitePolicy, Outcome, clip_step
from clipcore._ops import Ops
from clipcore._ops._arrays import Arrays
from clipcore._ops._kernels import Kernels, Storage
from clipcore._ops._ranks import Ranks
from clipcore._types import Tensor
from clipcore_torch._compute._arrays import AcceleratorArrays, TorchArrays

SET_TO_ZERO = -1.0
"""The factor that sets a gradient to zero. Multiplying by 0 would keep a NaN."""
DOT_PRODUCTS = 0.0
"""The order p that stands for each gradient's dot product with its weights, instead of a norm."""

WARMUP_STEPS = 26
"""The check's ordinary steps, enough for the default warm-up of every moving criterion."""
_UNUSUAL_NORMS = (50.0, math.nan, 0.0, math.inf, 1.0)


class UnfusableError(Exception):
    """The fused kernels cannot take this step. The message follows "because" in a warning."""


class FusedStatistics:
    """The core's step for one rule, policy and number of tensors, compiled and checked.

    Raises:
        UnfusableError: If the rule needs more than norms, or the compiled step gives wrong results.
    """

    def __init__(
        self,
        rule: ResolvedRule,
        policy: NonfinitePolicy,
        count: int,
        device: torch.device,
        state: State,
    ) -> None:
        self._rule = rule
        self._policy = policy
        self._count = count
        self.reads: list[float] = []
        """The order p of each of the norms that a step reads, in turn."""
        arrays = TorchArrays(device)

        def record_read(p: float) -> Array:
            self.reads.append(p)
            return arrays.xp.ones(count)

        example, _ = self._dry_run(arrays, state, record_read, arrays.xp.ones(1))
        self._placeholder_gradients = example.gradients

        def step(state: State, norms: Sequence[Array], loss: Array | None) -> Any:
            unread = list(norms)
            outcome, factors = self._dry_run(arrays, state, lambda _: unread.pop(0), loss)
            # A graph returns only tensors, so `run` puts the outcome together again.
            return outcome.state.arrays(), tuple(outcome)[2:], factors

        # `torch.compile` keeps only a few graphs for each code object, so compile a fresh copy.
        fresh = types.FunctionType(step.__code__.replace(), globals(), closure=step.__closure__)
        self._step = torch.compile(fresh, fullgraph=True, dynamic=False)
        self._check(state, device)

    def run(
        self, state: State, norms: Sequence[Array], loss: Array | None
    ) -> tuple[Outcome, Array | None]:
        """Take a step on `norms`, which holds a vector for each of `reads`.

        Returns:
            The outcome, whose `gradients` are placeholders, and each tensor's factor. The factors
            are None if the rule never scales.
        """
        state_arrays, other_fields, factors = self._step(state, norms, loss)
        remaining = iter(state_arrays)
        new_state = state.map(lambda _: next(remaining))
        return Outcome(self._placeholder_gradients, new_state, *other_fields), factors

    def _dry_run(
        self, arrays: Arrays, state: State, read: Callable[[float], Array], loss: Array | None
    ) -> tuple[Outcome, Array | None]:
        """Run the core's step without gradients. `read(p)` supplies every tensor's p-norm."""
        kernels = _DryRunKernels(arrays, read)
        tensors = [_Placeholder()] * self._count
        ops = Ops(arrays, kernels, Ranks())
        outcome = clip_step(ops, self._rule, self._policy, state, tensors, tensors, loss)
        outcome.gradients.written()
        return outcome, kernels.factors

    def _check(self, state: State, device: torch.device) -> None:
        """Compare the compiled step with the eager one, on made-up norms.

        A real first step would show little, since a rule that has no limit yet clips nothing. This
        touches neither the user's state nor their random numbers, and joins no collective.
        """
        generator = np.random.default_rng(0)
        arrays = AcceleratorArrays(device)

        def compare_step(state: State, norms: Any) -> State:
            loss = norms[:1] if self._rule.needs.loss else None
            outcome, factors = self._dry_run(arrays, state, lambda _: norms, loss)
            fused = self._name_results(arrays.xp, *self.run(state, [norms] * len(self.reads), loss))
            for name, expected in self._name_results(arrays.xp, outcome, factors).items():
                require_close(repr(name), fused[name], expected, rtol=1e-6, atol=1e-9)
            return outcome.state  # Both go on from the same state, so rounding does not add up.

        for level in (*[1.0] * WARMUP_STEPS, *_UNUSUAL_NORMS):
            norms = level * generator.uniform(0.5, 1, self._count)
            state = compare_step(state, torch.from_numpy(norms).to(device))

    def _name_results(self, xp: Namespace, outcome: Outcome, factors: Any) -> dict[str, Any]:
        """Return the arrays on which the compiled step must agree with the eager one."""
        results = {
            name: array
            for name, array in state_metrics(xp, self._rule.metric_names, outcome.state).items()
            # If one rule scales the norm to the next one's limit, rounding decides this counter.
            if not name.endswith("clipped_steps")
        }
        flags = {
            "skip": outcome.skip,
            "non-finite": outcome.is_nonfinite,
            "event": outcome.is_event,
        }
        results.update(_name_histories(outcome.state))
        results.update(flags, returned=outcome.norm, factors=factors)
        return {name: array for name, array in results.items() if array is not None}


def _name_histories(state: State, prefix: str = "history") -> dict[str, Any]:
    histories = {f"{prefix}/{key}": array for key, array in state.history.items()}
    for name, part in state.parts.items():
        histories.update(_name_histories(part, f"{prefix}/{name}"))
    return histories


def require_close(what: str, actual: Any, expected: Any, *, rtol: float, atol: float) -> None:
    """Raise `UnfusableError` unless a fused result agrees with that of plain operations."""
    if actual.shape != expected.shape or not torch.allclose(
        actual.double(), expected.double(), rtol, atol, equal_nan=True
    ):
        raise UnfusableError(f"its kernels disagree with plain operations on {what}")


class _Placeholder:
    """Stands in for a gradient or a weight, and stops any rule that tries to use it."""

    def __getattr__(self, name: str) -> NoReturn:
        raise UnfusableError("the rule needs the gradients' elements, and not only their norms")


class _DryRunKernels(Kernels):
    """Kernels that collect the factors by which the gradients would be scaled."""

    def __init__(self, arrays: Arrays, read: Callable[[float], Array]) -> None:
        super().__init__(arrays, Storage(arrays.xp, arrays.dtype))
        self._read = read
        self.factors: Array | None = None

    def norms(self, grads: Sequence[Tensor], p: float) -> Array:
        if self.factors is not None:
            raise UnfusableError("the rule reads the gradients again after it has written them")
        return self._fill_missing(grads, self._read(p), 0.0)

    def dot_products(
        self, grads: Sequence[Tensor], weights: Sequence[Tensor], wanted: Array
    ) -> Array:
        return self.norms(grads, DOT_PRODUCTS)

    def scale(self, grads: Sequence[Tensor], factors: Array) -> list[Tensor]:
        self.factors = self._factors_so_far(grads) * self._fill_missing(grads, factors, 1.0)
        return list(grads)

    def zero(self, grads: Sequence[Tensor], flag: Array) -> list[Tensor]:
        is_zeroed = self._fill_missing(grads, flag, False)
        self.factors = self.arrays.xp.where(is_zeroed, SET_TO_ZERO, self._factors_so_far(grads))
        return list(grads)

    def _factors_so_far(self, grads: Sequence[Tensor]) -> Array:
        return self.arrays.xp.ones(len(grads)) if self.factors is None else self.factors

    def _fill_missing(self, grads: Sequence[Tensor], values: Array, fill_value: Any) -> Array:
        """Return `values`, with `fill_value` wherever the gradient is None."""
        is_present = tuple(grad is not None for grad in grads)
        if all(is_present):
            return values
        xp = self.arrays.xp
        return xp.where(self.arrays.constant(is_present, xp.bool), values, fill_value)
