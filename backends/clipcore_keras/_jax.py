"""Keras on JAX, where a step is a pure function and the compiler handles sharding."""

from collections.abc import Callable
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import keras

from clipcore import Array
from clipcore._engine._policy import Policy
from clipcore._engine._state import State
from clipcore._engine._step import clip_step
from clipcore._engine._update import UpdateOutcome
from clipcore._guard._jax_arrays import JaxArrays
from clipcore._ops import Ops
from clipcore._ops._xla import xla_ops
from clipcore._types import Tensor
from clipcore_keras._engine import Action, Clipped, Engine, Job, Variables
from clipcore_keras._internals import hand_over_jax_state
from clipcore_keras._tensors import Around, Logs, ModelTensors, variable_lists

Values: TypeAlias = list[jax.Array]
Change: TypeAlias = Callable[[Values], Values]


class _JaxTensors(JaxArrays, ModelTensors):
    """During an epoch the variables are empty, and the values pass through the train function."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(jax)
        self._model = model

    def train(self, around: Around, train_function: Callable[..., Any], *arguments: Any) -> Any:
        state, iterator = arguments
        lengths = [len(each) for each in state]

        def present_state() -> tuple[Values, ...]:
            arrays = iter(self.arrays)
            return tuple([next(arrays) for _ in range(length)] for length in lengths)

        def run_steps() -> Logs:
            logs, new = train_function(present_state(), iterator)
            self.arrays = [array for each in new for array in each]
            return cast(Logs, logs)

        self.arrays = [array for each in state for array in each]
        try:
            return around(run_steps), present_state()
        finally:
            hand_over_jax_state(self._model, present_state())
            self.arrays = []

    def between_calls(self, work: Callable[[], object]) -> None:
        self._model.jax_state_sync()  # The next call of the train function reads the variables.
        variables = [variable for each in variable_lists(self._model) for variable in each]
        self.arrays = before = [variable.value for variable in variables]
        try:
            work()
        finally:
            for variable, old, new in zip(variables, before, self.arrays, strict=True):
                if new is not old:
                    variable.assign(new)
            self.arrays = []


class JaxEngine(Engine):
    def tensors_of(self, model: keras.Model) -> ModelTensors:
        return _JaxTensors(model)

    def check_policy(self, policy: Policy) -> None:
        if policy.raises:
            raise ValueError(
                "nonfinite='raise' cannot be honoured on Keras's JAX back end: use 'skip', and "
                "raise in a callback when metrics()['nonfinite_steps'] is above 0"
            )

    def is_first_process(self) -> bool:
        return bool(jax.process_index() == 0)

    def state_dtype(self, variables: Variables) -> str:
        return str(jax.dtypes.canonicalize_dtype(super().state_dtype(variables)))

    def to_numpy(self, variable: keras.Variable) -> Array:
        try:
            return super().to_numpy(variable)
        except TypeError as error:
            raise RuntimeError(
                "during an epoch on JAX, Keras takes the values out of its variables: in a "
                "callback, reach the clipper through self.model.optimizer, which puts them back"
            ) from error

    def opened(self, job: Job) -> tuple[Ops, State]:
        state = job.variables.map(lambda variable: variable.value)
        return xla_ops(jax, state.readings.dtype), state

    def read(self, variable: keras.Variable) -> Tensor:
        return variable.value

    def keep_update(self, job: Job, outcome: UpdateOutcome) -> None:
        is_traced = isinstance(outcome.ratio, jax.core.Tracer)
        job.keep(outcome.state, is_traced=is_traced)
        if not is_traced:
            job.reporter.report_update(job.policy, bool(outcome.bad[0]))

    def clip(self, job: Job, grads: list[Tensor], variables: Variables) -> Clipped:
        ops, state = self.opened(job)
        arrays = [None if grad is None else jnp.asarray(grad) for grad in grads]
        weights = [variable.value for variable in variables]
        outcome = clip_step(ops, job.rule, job.policy, state, arrays, weights)
        is_traced = isinstance(outcome.skip, jax.core.Tracer)
        job.keep(outcome.state, is_traced=is_traced)
        if not is_traced:
            norm = jnp.asarray(outcome.norm).item()
            job.reporter.report(job.policy, norm, skipped=bool(outcome.skip[0]))
        return Clipped(outcome.gradients.written, ~outcome.skip[0], is_traced)

    def when(self, flag: Array | bool, action: Action, touched: Variables) -> None:
        _conditionally(_by_branch, flag, action, touched)

    def usually(self, flag: Array | bool, action: Action, touched: Variables) -> None:
        _conditionally(_without_a_wait, flag, action, touched)


def _conditionally(
    choose: Callable[[jax.Array, Change, Values], Values],
    flag: Array | bool,
    action: Action,
    touched: Variables,
) -> None:
    if not isinstance(flag, jax.core.Tracer):
        if flag:
            action()
        return

    def change(old: Values) -> Values:
        with keras.StatelessScope(list(zip(touched, old, strict=True))) as scope:
            action()
        return [scope.get_current_value(variable) for variable in touched]

    new = choose(flag, change, [variable.value for variable in touched])
    for variable, value in zip(touched, new, strict=True):
        variable.assign(value)


def _by_branch(flag: jax.Array, change: Change, old: Values) -> Values:
    new: Values = jax.lax.cond(flag, change, lambda old: old, old)
    return new


def _without_a_wait(flag: jax.Array, change: Change, old: Values) -> Values:
    # A branch can make the host wait for a GPU. On a CPU, selecting old or new values instead
    # makes XLA copy the optimizer's slots at every step.
    traced_once = jax.jit(change)

    def by_selection() -> Values:
        return [jnp.where(flag, a, b) for a, b in zip(traced_once(old), old, strict=True)]

    new: Values = jax.lax.platform_dependent(
        cuda=by_selection, rocm=by_selection, default=lambda: _by_branch(flag, traced_once, old)
    )
    return new
