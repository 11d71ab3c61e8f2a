"""Gradient accumulation, taken over from the stock optimizer so that a rule sees the mean."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from clipcore._types import Tensor
from clipcore_keras._averages import average_weights
from clipcore_keras._engine import Engine, Variables
from clipcore_keras._internals import Optimizer, rate_or_schedule

Schedule = keras.optimizers.schedules.LearningRateSchedule


def is_overwritten(variable: keras.Variable) -> bool:
    """Float8 layers send their new scales through the gradients' channel."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


class _ByMicroBatch(Schedule):  # type: ignore[misc,valid-type]
    """A stock optimizer that accumulates gives its schedule the count of micro-batches."""

    def __init__(self, schedule: Callable[[Tensor], Tensor], steps: int) -> None:
        self.schedule = schedule
        self.steps = steps

    def __call__(self, step: Tensor) -> Tensor:
        return self.schedule((step + 1) * self.steps - 1)

    def get_config(self) -> dict[str, Any]:
        return {}  # `Accumulation.restore_settings` saves the user's own schedule instead.


class Accumulation:
    def __init__(self, optimizer: Optimizer) -> None:
        if optimizer.built:
            raise ValueError(
                "an optimizer with gradient_accumulation_steps must be wrapped before it is built, "
                "because ClippedOptimizer takes the accumulation over: pass a new one"
            )
        self._optimizer = optimizer
        self.steps = optimizer.gradient_accumulation_steps
        self.variables: list[keras.Variable] = []
        optimizer.gradient_accumulation_steps = None
        self.adapt_schedule()

    def adapt_schedule(self) -> None:
        rate = rate_or_schedule(self._optimizer)
        if isinstance(rate, Schedule) and not isinstance(rate, _ByMicroBatch):
            self._optimizer.learning_rate = _ByMicroBatch(rate, self.steps)

    def restore_settings(self, config: dict[str, Any]) -> None:
        """Make the stock optimizer's config what it was before the takeover."""
        config["gradient_accumulation_steps"] = self.steps
        if isinstance(rate := rate_or_schedule(self._optimizer), _ByMicroBatch):
            config["learning_rate"] = keras.saving.serialize_keras_object(rate.schedule)

    def build(self, owner: Optimizer, weights: Variables) -> None:
        self._weights = weights
        self._count = owner.add_variable((), dtype="int", aggregation="none", name="micro_batches")
        self._sums = [owner.add_variable_from_reference(weight, "sum") for weight in weights]
        self.variables = [self._count, *self._sums]

    def add(
        self,
        engine: Engine,
        grads: list[Tensor],
        step: Callable[[list[Tensor]], None],
        touched: Variables,
    ) -> None:
        """Take in one micro-batch, and after the last call `step` with the mean."""
        present = [i for i, grad in enumerate(grads) if grad is not None]
        for i in present:
            combine = ops.maximum if is_overwritten(self._weights[i]) else ops.add
            self._sums[i].assign(combine(self._sums[i], grads[i]))
        count = self._count + 1
        self._count.assign(count % self.steps)

        def finish() -> None:
            means = list(grads)
            for i in present:
                means[i] = self._sums[i] / (1 if is_overwritten(self._weights[i]) else self.steps)
            for total in self._sums:
                total.assign(ops.zeros(total.shape, total.dtype))
            step(means)

        if self._optimizer.use_ema:  # It acts also on micro-batches that it no longer sees.
            average = functools.partial(average_weights, self._optimizer, steps_since=0)
            engine.when(count < self.steps, average, touched)
        engine.when(count >= self.steps, finish, touched)
