"""Keras on JAX, where a step is a pure function and the compiler handles sharding."""

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import keras

from _clipcore_xla import make_xla_ops
from _clipcore_xla._tensors import JaxTensorList
from clipcore import Array
from clipcore._engine._state import State
from clipcore._engine._step import NonfinitePolicy, UpdateOutcome, clip_step
from clipcore._ops import Ops
from clipcore._types import Tensor
from clipcore_keras._engine import (
    Action,
    CallWrapper,
    ClipperHandle,
    ClipResult,
    Engine,
    Logs,
    ModelTensors,
    Variables,
    list_variables,
)
from clipcore_keras._internals import set_jax_state

Values: TypeAlias = list[jax.Array]
PureAction: TypeAlias = Callable[[Values], Values]
"""An `Action` as a function from the old values of some variables to their new ones."""


class JaxEngine(Engine):
    def clip(self, clipper: ClipperHandle, grads: list[Tensor], variables: Variables) -> ClipResult:
        ops, state = self.read_state(clipper.variables)
        arrays = [None if grad is None else jnp.asarray(grad) for grad in grads]
        weights = [variable.value for variable in variables]
        outcome = clip_step(ops, clipper.rule, clipper.policy, state, arrays, weights)
        is_traced = isinstance(outcome.skip, jax.core.Tracer)
        clipper.store(outcome.state, is_traced=is_traced)
        if not is_traced:
            norm = jnp.asarray(outcome.norm).item()
            clipper.reporter.report(clipper.policy, norm, skipped=bool(outcome.skip[0]))
        return ClipResult(outcome.gradients.written, ~outcome.skip[0], is_traced)

    def read_state(self, variables: State) -> tuple[Ops, State]:
        state = variables.map(self.read)
        return make_xla_ops(state.gauges.dtype), state

    def finish_update(self, clipper: ClipperHandle, outcome: UpdateOutcome) -> None:
        is_traced = isinstance(outcome.ratio, jax.core.Tracer)
        clipper.store(outcome.state, is_traced=is_traced)
        if not is_traced:
            clipper.reporter.report_update(clipper.policy, bool(outcome.is_nonfinite[0]))

    def run_if(self, flag: Array | bool, action: Action, touched: Variables) -> None:
        _run_conditionally(_branch, flag, action, touched)

    def run_if_likely(self, flag: Array | bool, action: Action, touched: Variables) -> None:
        _run_conditionally(_branch_or_select, flag, action, touched)

    def make_model_tensors(self, model: keras.Model) -> ModelTensors:
        return _JaxModelTensors(model)

    def is_first_process(self) -> bool:
        return bool(jax.process_index() == 0)

    def to_numpy(self, variable: keras.Variable) -> Array:
        try:
            return super().to_numpy(variable)
        except TypeError as error:
            raise RuntimeError(
                "during an epoch on JAX, Keras takes the values out of its variables: in a "
                "callback, reach the clipper through self.model.optimizer, which puts them back"
            ) from error

    def check_policy(self, policy: NonfinitePolicy) -> None:
        if policy.raises:
            raise ValueError(
                "nonfinite='raise' cannot be honoured on Keras's JAX back end: use 'skip', and "
                "raise in a callback when metrics()['nonfinite_steps'] is above 0"
            )

    def choose_state_dtype(self, variables: Variables) -> str:
        return str(jax.dtypes.canonicalize_dtype(super().choose_state_dtype(variables)))


def _run_conditionally(
    choose: Callable[[jax.Array, PureAction, Values], Values],
    flag: Array | bool,
    action: Action,
    touched: Variables,
) -> None:
    """Run `action` if `flag` is set. Under `jit`, `choose` picks the old or the new values."""
    if not isinstance(flag, jax.core.Tracer):
        if flag:
            action()
        return

    def pure_action(old: Values) -> Values:
        with keras.StatelessScope(list(zip(touched, old, strict=True))) as scope:
            action()
        return [scope.get_current_value(variable) for variable in touched]

    new = choose(flag, pure_action, [variable.value for variable in touched])
    for variable, value in zip(touched, new, strict=True):
        variable.assign(value)


def _branch(flag: jax.Array, action: PureAction, old: Values) -> Values:
    new: Values = jax.lax.cond(flag, action, lambda old: old, old)
    return new


def _branch_or_select(flag: jax.Array, action: PureAction, old: Values) -> Values:
    # A branch can make the host wait for a GPU. On a CPU, selecting old or new values instead
    # makes XLA copy the optimizer's slots at every step.
    jitted = jax.jit(action)  # Both ways then share one trace.

    def select() -> Values:
        return [jnp.where(flag, a, b) for a, b in zip(jitted(old), old, strict=True)]

    new: Values = jax.lax.platform_dependent(
        cuda=select, rocm=select, default=lambda: _branch(flag, jitted, old)
    )
    return new


class _JaxModelTensors(JaxTensorList, ModelTensors):
    """During an epoch the variables are empty, and their values pass through the train function."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__()
        self._model = model

    def wrap_call(
        self, wrapper: CallWrapper, train_function: Callable[..., Any], *arguments: Any
    ) -> Any:
        state, iterator = arguments
        lengths = [len(part) for part in state]

        def get_state() -> tuple[Values, ...]:
            arrays = iter(self.arrays)
            return tuple(list(itertools.islice(arrays, length)) for length in lengths)

        def run_call() -> Logs:
            logs, new_state = train_function(get_state(), iterator)
            self.arrays = [array for part in new_state for array in part]
            return cast(Logs, logs)

        self.arrays = [array for part in state for array in part]
        try:
            return wrapper(run_call), get_state()
        finally:
            set_jax_state(self._model, get_state())
            self.arrays = []

    def run_between_calls(self, action: Callable[[], object]) -> None:
        self._model.jax_state_sync()  # The next call of the train function reads the variables.
        variables = list_variables(self._model)
        self.arrays = old_arrays = [variable.value for variable in variables]
        try:
            action()
        finally:
            for variable, old, new in zip(variables, old_arrays, self.arrays, strict=True):
                if new is not old:
                    variable.assign(new)
            self.arrays = []
