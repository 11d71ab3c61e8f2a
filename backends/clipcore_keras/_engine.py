"""What differs between Keras's back ends: how a rule runs, and how a step is left out."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import keras

from clipcore import Array
from clipcore._engine._policy import Policy
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import State
from clipcore._engine._update import Update, UpdateOutcome
from clipcore._ops import Ops
from clipcore._report._reporter import Reporter
from clipcore._types import Tensor
from clipcore_keras._tensors import ModelTensors

Action: TypeAlias = Callable[[], None]
Variables: TypeAlias = Sequence[keras.Variable]


class Job(NamedTuple):
    """One clipper's part in a step."""

    rule: ResolvedRule
    policy: Policy
    variables: State
    """The Keras variables that hold the state."""
    reporter: Reporter
    """To be told of what the host sees."""
    write_whole: Callable[[Action], None]

    def keep(self, state: State, *, is_traced: bool = False) -> None:
        def write() -> None:
            for variable, array in zip(self.variables.arrays(), state.arrays(), strict=True):
                variable.assign(array)

        if is_traced:
            write()
        else:
            self.write_whole(write)


class Clipped(NamedTuple):
    """What one clipper made of a step."""

    grads: Callable[[], list[Tensor]]
    """A function, so that JAX can trace the scaling in the update's branch, where it fuses."""
    may_step: Array | bool
    is_traced: bool


class Engine(abc.ABC):
    """Lists of gradients have a place for each variable, with None where there is none."""

    @abc.abstractmethod
    def clip(self, job: Job, grads: list[Tensor], variables: Variables) -> Clipped: ...

    @abc.abstractmethod
    def opened(self, job: Job) -> tuple[Ops, State]:
        """The interfaces, and the state's values as they take them."""

    @abc.abstractmethod
    def keep_update(self, job: Job, outcome: UpdateOutcome) -> None:
        """Keep the state, and report the outcome if the host sees it."""

    @abc.abstractmethod
    def when(self, flag: Array | bool, action: Action, touched: Variables) -> None:
        """Run `action` if `flag` is set. `touched` holds every variable that it reads or writes."""

    def usually(self, flag: Array | bool, action: Action, touched: Variables) -> None:
        """Like `when`, for a flag that is nearly always set."""
        self.when(flag, action, touched)

    def bound(self, job: Job, variables: Variables, before: list[Tensor]) -> None:
        """Bound the moves that `variables` have made since their `snapshot`s, which may be None."""
        ops, state = self.opened(job)
        update = Update(ops, job.rule, state, before)
        bounded = update.among(before)
        self.move_back(variables, bounded, lambda new: update.bound(new, bounded))
        self.keep_update(job, update.finish())

    def move_back(
        self,
        variables: Variables,
        before: list[Tensor],
        move: Callable[[list[Tensor]], list[Tensor]],
    ) -> None:
        """Give each variable that has a snapshot the value that `move` makes of its present one."""
        pairs = list(zip(variables, before, strict=True))
        held = move([None if old is None else self.read(v) for v, old in pairs])
        for (variable, old), value in zip(pairs, held, strict=True):
            if old is not None:
                self.write(variable, value)

    def outside_graphs_of_torch(self, action: Callable[[], object]) -> None:
        """Run what `torch.compile` must leave alone."""
        action()

    @abc.abstractmethod
    def tensors_of(self, model: keras.Model) -> ModelTensors: ...

    def read(self, variable: keras.Variable) -> Tensor:
        return keras.ops.convert_to_tensor(variable)

    def write(self, variable: keras.Variable, value: Tensor) -> None:
        variable.assign(value)

    def snapshot(self, variable: keras.Variable) -> Tensor:
        """A value that no later assignment changes."""
        return self.read(variable)

    @abc.abstractmethod
    def is_first_process(self) -> bool: ...

    def check_policy(self, policy: Policy) -> None:
        """Refuse a policy that can never be honoured here."""
        return

    def check_variables(self, variables: Variables) -> None:
        """Refuse variables whose gradients cannot be measured here."""
        return

    def state_dtype(self, variables: Variables) -> str:
        is_double = any(keras.backend.standardize_dtype(v.dtype) == "float64" for v in variables)
        return "float64" if is_double else "float32"

    def to_numpy(self, variable: keras.Variable) -> Array:
        converted: Array = keras.ops.convert_to_numpy(variable.value)
        return converted

    def building(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def run(self, step: Action) -> None:
        """Run the whole of a step."""
        step()

    def aggregated(self, grads: list[Tensor]) -> list[Tensor]:
        """The gradients of the whole batch, where each replica has computed a share."""
        return grads

    def writable(self, grads: list[Tensor], variables: Variables) -> list[Tensor]:
        """The gradients, such that `clip` changes nothing that belongs to the caller."""
        return grads

    def update(
        self, optimizer: keras.optimizers.Optimizer, grads: list[Tensor], variables: Variables
    ) -> None:
        """Step a stock optimizer on gradients that are aggregated already."""
        optimizer.apply(grads, variables)
