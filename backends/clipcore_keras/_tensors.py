"""A model's tensors as the guard gets at them, around one call of Keras's train function."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from numpy.typing import NDArray

from clipcore._guard._tensors import Pieces, Program, Tensors
from clipcore._types import Tensor

Logs: TypeAlias = dict[str, Any]
Around: TypeAlias = Callable[[Callable[[], Logs]], Logs]
"""It is handed what runs the steps. Only meanwhile can the tensors be read and written."""


def variable_lists(model: keras.Model) -> list[list[keras.Variable]]:
    """As in the state of a train function on JAX."""
    own = [model.trainable_variables, model.non_trainable_variables]
    return [*own, model.optimizer.variables, model.metrics_variables]


def is_float(variable: keras.Variable) -> bool:
    return bool(keras.backend.is_float_dtype(variable.dtype))


class ModelTensors(Tensors):
    """A model's tensors, in the order of `variable_lists`."""

    @abc.abstractmethod
    def train(self, around: Around, train_function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns what `train_function(*arguments)` does."""

    def between_calls(self, work: Callable[[], object]) -> None:
        """Run `work`, which reads and writes the tensors, outside the train function."""
        work()

    def summed_over_processes(self, numbers: Sequence[Tensor]) -> Sequence[Tensor]:
        """For metrics' variables, where each process has its own."""
        return numbers


class StatefulTensors(ModelTensors):
    """For the back ends whose variables hold their values throughout."""

    def __init__(
        self, model: keras.Model, xp: Any, read: Callable[[keras.Variable], Tensor]
    ) -> None:
        self._variables = [variable for each in variable_lists(model) for variable in each]
        self._xp = xp
        self._read = read
        self._runners: dict[Program, Callable[[Any], Any]] = {}

    def train(self, around: Around, train_function: Callable[..., Any], *arguments: Any) -> Any:
        return around(lambda: train_function(*arguments))

    def run(self, program: Program, given: Any) -> Any:
        if program not in self._runners:
            self._runners[program] = self._compiled(functools.partial(self._run, program))
        return self._runners[program](given)

    def form_of(self, position: int) -> tuple[tuple[int, ...], int]:
        variable = self._variables[position]
        shape = tuple(variable.shape)
        return shape, int(np.prod(shape)) * np.dtype(variable.dtype).itemsize

    def dtype_of(self, position: int) -> str:
        return str(self._variables[position].dtype)

    def pieces_of(self, position: int) -> Pieces:
        return Pieces([self.to_host(self._read(self._variables[position]))])

    def restore(self, saved: Mapping[int, Pieces]) -> None:
        self.write({position: pieces.arrays[0] for position, pieces in saved.items()})

    def read(self, position: int) -> NDArray[Any]:
        return np.array(self.pieces_of(position).arrays[0])

    def write(self, values: Mapping[int, Any]) -> None:
        for position, value in values.items():
            variable = self._variables[position]
            variable.assign(np.array(value, variable.dtype))

    def to_host(self, result: Tensor) -> NDArray[Any]:
        return np.asarray(keras.ops.convert_to_numpy(result))

    @abc.abstractmethod
    def _compiled(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]: ...

    def _run(self, program: Program, given: Any) -> Any:
        values = {position: self._read(self._variables[position]) for position in program.reads}
        written, result = program(self._xp, values, given)
        for position, value in written.items():
            self._variables[position].assign(value)
        return result
