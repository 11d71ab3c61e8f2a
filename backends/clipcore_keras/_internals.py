"""Every use of a private part of Keras. Look here first when a release breaks."""

from collections.abc import Sequence
from typing import TypeAlias

import keras

Optimizer: TypeAlias = keras.optimizers.Optimizer


def built_variables(optimizer: Optimizer) -> list[keras.Variable]:
    """The model's variables that the optimizer was built for."""
    return list(optimizer._trainable_variables)


def positions_of(optimizer: Optimizer, variables: Sequence[keras.Variable]) -> list[int]:
    """Where each variable is among `built_variables`. An unknown one gets Keras's own error."""
    optimizer._check_variables_are_known(variables)
    return [optimizer._get_variable_index(variable) for variable in variables]


def rate_or_schedule(optimizer: Optimizer) -> object:
    """The public attribute gives only a schedule's current value."""
    return optimizer._learning_rate


def moving_averages(optimizer: Optimizer) -> list[keras.Variable | None]:
    averages: list[keras.Variable | None] = optimizer._model_variables_moving_average
    return averages


class ShowsInnerAverages:
    """`SwapEMAWeights` unwraps only one optimizer, which may be the `LossScaleOptimizer`."""

    inner_optimizer: Optimizer

    @property
    def _model_variables_moving_average(self) -> list[keras.Variable | None]:
        return moving_averages(self.inner_optimizer)


def variables_never_trained(model: keras.Model) -> list[keras.Variable]:
    """Such as batch norm's statistics. The public list mixes them with frozen weights."""
    return [v for layer in model._flatten_layers() for v in layer._non_trainable_variables]


def are_all_layers_built(model: keras.Model) -> bool:
    return all(layer.built for layer in model._flatten_layers())


def hand_over_jax_state(model: keras.Model, state: Sequence[Sequence[object]]) -> None:
    """As `fit` does once a step has returned. Without it, an error would leave donated arrays."""
    kinds = ("trainable", "non_trainable", "optimizer", "metrics")
    model._jax_state = {f"{kind}_variables": each for kind, each in zip(kinds, state, strict=True)}
