"""The two features that `ClippedOptimizer` takes over from the stock optimizer.

It accumulates gradients itself, so that a rule sees their mean. And it updates the moving averages
of `use_ema` whenever the stock optimizer cannot: on micro-batches that the stock optimizer does not
see, and after an update has been bounded.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from clipcore._types import Tensor
from clipcore_keras._engine import Engine, Variables
from clipcore_keras._internals import (
    Optimizer,
    get_built_variables,
    get_lr_or_schedule,
    get_moving_averages,
)

Schedule = keras.optimizers.schedules.LearningRateSchedule


def is_overwritten(variable: keras.Variable) -> bool:
    """Return whether a variable's "gradient" is its new value, as for a float8 layer's scales."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


class _MicroBatchSchedule(Schedule):  # type: ignore[misc,valid-type]
    """Gives a schedule the count of micro-batches, as a stock optimizer that accumulates does."""

    def __init__(self, schedule: Callable[[Tensor], Tensor], steps: int) -> None:
        self.schedule = schedule
        self.steps = steps

    def __call__(self, step: Tensor) -> Tensor:
        return self.schedule((step + 1) * self.steps - 1)

    def get_config(self) -> dict[str, Any]:
        return {}  # `Accumulation.restore_config` saves the user's own schedule instead.


class Accumulation:
    """Accumulates gradients in place of a stock optimizer, whose own accumulation it turns off.

    Attributes:
        steps: The number of micro-batches in a step.
        variables: The count of micro-batches, and the sums. They exist once `build` has run.
    """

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
        lr = get_lr_or_schedule(self._optimizer)
        if isinstance(lr, Schedule) and not isinstance(lr, _MicroBatchSchedule):
            self._optimizer.learning_rate = _MicroBatchSchedule(lr, self.steps)

    def restore_config(self, config: dict[str, Any]) -> None:
        """Change the stock optimizer's config back to what the user gave it."""
        config["gradient_accumulation_steps"] = self.steps
        if isinstance(lr := get_lr_or_schedule(self._optimizer), _MicroBatchSchedule):
            config["learning_rate"] = keras.saving.serialize_keras_object(lr.schedule)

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
        """Add one micro-batch's gradients. After a step's last one, call `step` with the means.

        `touched` holds every variable that `step` reads or writes.
        """
        present = [i for i, grad in enumerate(grads) if grad is not None]
        for i in present:
            combine = ops.maximum if is_overwritten(self._weights[i]) else ops.add
            self._sums[i].assign(combine(self._sums[i], grads[i]))
        count = self._count + 1
        self._count.assign(count % self.steps)

        def finish_step() -> None:
            means = list(grads)
            for i in present:
                means[i] = self._sums[i] / (1 if is_overwritten(self._weights[i]) else self.steps)
            for total in self._sums:
                total.assign(ops.zeros(total.shape, total.dtype))
            step(means)

        if self._optimizer.use_ema:  # A stock optimizer updates the averages on every micro-batch.
            average = functools.partial(_update_averages, self._optimizer, steps_ago=0)
            engine.run_if(count < self.steps, average, touched)
        engine.run_if(count >= self.steps, finish_step, touched)


@contextlib.contextmanager
def delay_averaging(optimizer: Optimizer) -> Iterator[None]:
    """Update the moving averages only at the end of this block, once the step has been bounded."""
    parts = [part for part in getattr(optimizer, "optimizers", [optimizer]) if part.use_ema]
    for part in parts:
        part.use_ema = False
    try:
        yield
    finally:
        for part in parts:
            part.use_ema = True
    for part in parts:
        _update_averages(part, steps_ago=1)


def _update_averages(optimizer: Optimizer, *, steps_ago: int) -> None:
    """Update the averages as the optimizer would have when its count was `steps_ago` lower."""
    count = optimizer.iterations - steps_ago
    weights, averages = get_built_variables(optimizer), get_moving_averages(optimizer)
    for weight, average in zip(weights, averages, strict=True):
        if average is None:
            continue
        momentum = ops.cast(count > 0, weight.dtype) * optimizer.ema_momentum
        average.assign(momentum * average + (1 - momentum) * weight)
        if period := optimizer.ema_overwrite_frequency:
            weight.assign(ops.where((count + 1) % period == 0, average.value, weight.value))
