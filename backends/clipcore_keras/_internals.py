"""Every use of a private part of Keras. Look here first when a release breaks."""

from collections.abc import Sequence
from typing import TypeAlias

import keras

Optimizer: TypeAlias = keras.optimizers.Optimizer


def get_built_variables(optimizer: Optimizer) -> list[keras.Variable]:
    """Return the model's variables that the optimizer was built for."""
    return list(optimizer._trainable_variables)


def get_variable_indices(optimizer: Optimizer, variables: Sequence[keras.Variable]) -> list[int]:
    """Return each variable's index among the built ones. An unknown one gets Keras's own error."""
    optimizer._check_variables_are_known(variables)
    return [optimizer._get_variable_index(variable) for variable in variables]


def get_lr_or_schedule(optimizer: Optimizer) -> object:
    """Return the learning rate as it was given. The public attribute evaluates a schedule."""
    return optimizer._learning_rate


def get_moving_averages(optimizer: Optimizer) -> list[keras.Variable | None]:
    averages: list[keras.Variable | None] = optimizer._model_variables_moving_average
    return averages


class ExposesInnerAverages:
    """A mixin that lets `SwapEMAWeights` find the averages of a wrapped optimizer.

    That callback unwraps only one optimizer, which may be the `LossScaleOptimizer` around this one.
    """

    inner_optimizer: Optimizer

    @property
    def _model_variables_moving_average(self) -> list[keras.Variable | None]:
        return get_moving_averages(self.inner_optimizer)


def get_buffers(model: keras.Model) -> list[keras.Variable]:
    """Return the variables that are never trained, such as batch norm's statistics.

    The public list of non-trainable variables mixes them with frozen weights.
    """
    return [v for layer in model._flatten_layers() for v in layer._non_trainable_variables]


def are_all_layers_built(model: keras.Model) -> bool:
    return all(layer.built for layer in model._flatten_layers())


def set_jax_state(model: keras.Model, state: Sequence[Sequence[object]]) -> None:
    """Give the model its newest arrays, as `fit` does once a step has returned.

    Without this, an error in the guard would leave the model with arrays that were donated.
    """
    kinds = ("trainable", "non_trainable", "optimizer", "metrics")
    model._jax_state = {f"{kind}_variables": part for kind, part in zip(kinds, state, strict=True)}
