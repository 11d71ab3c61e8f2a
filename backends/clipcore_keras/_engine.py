"""The two interfaces that hide the differences between Keras's back ends.

An `Engine` runs a rule inside the optimizer's step, and leaves a step out. `ModelTensors` give the
guard access to a model's variables around each call of the train function. `_jax`, `_tensorflow`
and `_torch` each implement both.
"""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from numpy.typing import NDArray

from clipcore import Array
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import State
from clipcore._engine._step import NonfinitePolicy, Update, UpdateOutcome
from clipcore._guard._compiled._tensors import DeviceProgram, HostShards, TensorList
from clipcore._ops import Ops
from clipcore._report._run_warnings import Reporter
from clipcore._types import Tensor

Action: TypeAlias = Callable[[], None]
Variables: TypeAlias = Sequence[keras.Variable]
Logs: TypeAlias = dict[str, Any]
CallWrapper: TypeAlias = Callable[[Callable[[], Logs]], Logs]
"""A function that is given one call of the train function to run, and returns that call's logs."""


def list_variables(model: keras.Model) -> list[keras.Variable]:
    """Return all variables of a model, in the order of a train function's state on JAX."""
    weights = [*model.trainable_variables, *model.non_trainable_variables]
    return [*weights, *model.optimizer.variables, *model.metrics_variables]


def is_float(variable: keras.Variable) -> bool:
    return bool(keras.backend.is_float_dtype(variable.dtype))


class ClipperHandle(NamedTuple):
    """The parts of one clipper that an engine needs during a step.

    Attributes:
        variables: The Keras variables that hold the clipper's state.
        reporter: The engine reports to it whatever the host sees of the step.
        write_atomically: Runs a write, so that no thread or interrupt sees it half done.
    """

    rule: ResolvedRule
    policy: NonfinitePolicy
    variables: State
    reporter: Reporter
    write_atomically: Callable[[Action], None]

    def store(self, state: State, *, is_traced: bool = False) -> None:
        def write() -> None:
            for variable, array in zip(self.variables.arrays(), state.arrays(), strict=True):
                variable.assign(array)

        if is_traced:
            write()
        else:
            self.write_atomically(write)


class ClipResult(NamedTuple):
    """The result of running one clipper on a step's gradients.

    Attributes:
        get_grads: Returns the clipped gradients. It is a function so that JAX can trace the
            scaling inside the update's branch, where XLA fuses the two.
        may_step: A flag that is set unless the step is to be skipped.
        is_traced: True if the step was recorded in a graph, and not run.
    """

    get_grads: Callable[[], list[Tensor]]
    may_step: Array | bool
    is_traced: bool


class Engine(abc.ABC):
    """The parts of an optimizer's step that depend on the back end.

    A list of gradients has an entry for each variable, which is None if there is no gradient.
    """

    @abc.abstractmethod
    def clip(self, clipper: ClipperHandle, grads: list[Tensor], variables: Variables) -> ClipResult:
        """Run the clipper's rule, store its new state, and report the step if the host sees it."""

    @abc.abstractmethod
    def read_state(self, variables: State) -> tuple[Ops, State]:
        """Return the core's interfaces, and the variables' values in the form that those take."""

    @abc.abstractmethod
    def finish_update(self, clipper: ClipperHandle, outcome: UpdateOutcome) -> None:
        """Store the state after a bound on updates, and report the outcome if the host sees it."""

    @abc.abstractmethod
    def run_if(self, flag: Array | bool, action: Action, touched: Variables) -> None:
        """Run `action` if `flag` is set. `touched` holds every variable that it reads or writes."""

    @abc.abstractmethod
    def make_model_tensors(self, model: keras.Model) -> "ModelTensors": ...

    @abc.abstractmethod
    def is_first_process(self) -> bool: ...

    def run_if_likely(self, flag: Array | bool, action: Action, touched: Variables) -> None:
        """Do what `run_if` does, for a flag that is nearly always set."""
        self.run_if(flag, action, touched)

    def run_step(self, step: Action) -> None:
        """Run the whole of the optimizer's step, in the context that the back end needs."""
        step()

    def run_uncompiled(self, action: Callable[[], object]) -> None:
        """Run a part of the step that `torch.compile` must leave alone."""
        action()

    def build_scope(self) -> contextlib.AbstractContextManager[object]:
        """Return the context in which the optimizer makes its variables."""
        return contextlib.nullcontext()

    def bound(self, clipper: ClipperHandle, variables: Variables, old: list[Tensor]) -> None:
        """Bound how far the variables have moved from `old`, which has None for those to skip."""
        ops, state = self.read_state(clipper.variables)
        update = Update(ops, clipper.rule, state, old)
        bounded = update.select_bounded(old)
        self.adjust(variables, bounded, lambda new: update.bound(new, bounded))
        self.finish_update(clipper, update.finish())

    def adjust(
        self,
        variables: Variables,
        old: list[Tensor],
        function: Callable[[list[Tensor]], list[Tensor]],
    ) -> None:
        """Replace the variables' values with `function(values)`, except where `old` is None."""
        pairs = list(zip(variables, old, strict=True))
        values = function([None if start is None else self.read(v) for v, start in pairs])
        for (variable, start), value in zip(pairs, values, strict=True):
            if start is not None:
                self.write(variable, value)

    def read(self, variable: keras.Variable) -> Tensor:
        return variable.value

    def write(self, variable: keras.Variable, value: Tensor) -> None:
        variable.assign(value)

    def copy(self, variable: keras.Variable) -> Tensor:
        """Return a value that no later assignment changes."""
        return self.read(variable)

    def to_numpy(self, variable: keras.Variable) -> Array:
        converted: Array = keras.ops.convert_to_numpy(variable.value)
        return converted

    def check_policy(self, policy: NonfinitePolicy) -> None:
        """Raise if this back end cannot honour the policy."""
        return

    def check_variables(self, variables: Variables) -> None:
        """Raise if this back end cannot measure the gradients of these variables."""
        return

    def choose_state_dtype(self, variables: Variables) -> str:
        is_double = any(keras.backend.standardize_dtype(v.dtype) == "float64" for v in variables)
        return "float64" if is_double else "float32"

    def aggregate(self, grads: list[Tensor]) -> list[Tensor]:
        """Return the gradients of the whole batch, if each replica has computed a share."""
        return grads

    def make_writable(self, grads: list[Tensor], variables: Variables) -> list[Tensor]:
        """Return gradients that `clip` can change without harm to the caller's tensors."""
        return grads

    def apply(
        self, optimizer: keras.optimizers.Optimizer, grads: list[Tensor], variables: Variables
    ) -> None:
        """Step a stock optimizer on gradients that have been aggregated already."""
        optimizer.apply(grads, variables)


class ModelTensors(TensorList):
    """The variables of `list_variables`. They can be used only inside the two methods below."""

    @abc.abstractmethod
    def wrap_call(
        self, wrapper: CallWrapper, train_function: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Run `train_function(*arguments)` through `wrapper`, and return what it would return."""

    def run_between_calls(self, action: Callable[[], object]) -> None:
        action()

    def all_sum(self, scalars: Sequence[Tensor]) -> Sequence[Tensor]:
        """Sum the values of metrics over processes, if each process has its own."""
        return scalars


class StatefulTensors(ModelTensors):
    """`ModelTensors` for TensorFlow and PyTorch, whose variables hold their values at all times.

    Args:
        xp: The namespace that programs get.
        read_variable: Returns a variable's value.
        decorate: A decorator such as `tf.function`, which is applied once to each program.
    """

    def __init__(
        self,
        model: keras.Model,
        xp: Any,
        read_variable: Callable[[keras.Variable], Tensor],
        decorate: Callable[[Any], Callable[[Any], Any]],
    ) -> None:
        self._variables = list_variables(model)
        self._xp = xp
        self._read_variable = read_variable
        self._decorate = decorate
        self._functions: dict[DeviceProgram, Callable[[Any], Any]] = {}

    def wrap_call(
        self, wrapper: CallWrapper, train_function: Callable[..., Any], *arguments: Any
    ) -> Any:
        return wrapper(lambda: train_function(*arguments))

    def run(self, program: DeviceProgram, argument: Any) -> Any:
        if program not in self._functions:
            self._functions[program] = self._decorate(functools.partial(self._run, program))
        return self._functions[program](argument)

    def shape(self, position: int) -> tuple[int, ...]:
        return tuple(self._variables[position].shape)

    def dtype_name(self, position: int) -> str:
        return str(self._variables[position].dtype)

    def local_bytes(self, position: int) -> int:
        return math.prod(self.shape(position)) * np.dtype(self.dtype_name(position)).itemsize

    def read_shards(self, position: int) -> HostShards:
        return HostShards([self.to_host(self._read_variable(self._variables[position]))])

    def write_shards(self, shards: Mapping[int, HostShards]) -> None:
        self.write({position: parts.arrays[0] for position, parts in shards.items()})

    def read(self, position: int) -> NDArray[Any]:
        return np.array(self.read_shards(position).arrays[0])

    def write(self, values: Mapping[int, Any]) -> None:
        for position, value in values.items():
            variable = self._variables[position]
            variable.assign(np.array(value, variable.dtype))

    def to_host(self, result: Tensor) -> NDArray[Any]:
        return np.asarray(keras.ops.convert_to_numpy(result))

    def _run(self, program: DeviceProgram, argument: Any) -> Any:
        values = {i: self._read_variable(self._variables[i]) for i in program.reads}
        written, result = program(self._xp, values, argument)
        for position, value in written.items():
            self._variables[position].assign(value)
        return result
