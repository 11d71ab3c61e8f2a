"""Recovery's part in each call of a model's train function."""

import dataclasses
import math
from collections.abc import Callable, Iterable

import keras

from clipcore import Recovery
from clipcore._adapter import AnotherRunError, Notices, Overseen, Overseer, Places
from clipcore_keras._guarded_optimizer import GuardedOptimizer
from clipcore_keras._internals import built_variables, variables_never_trained
from clipcore_keras._loss_meter import LossMeter
from clipcore_keras._tensors import Logs, variable_lists


class GuardedFit:
    """For one set of variables, which must all have been built."""

    def __init__(
        self,
        model: keras.Model,
        optimizer: GuardedOptimizer,
        settings: Recovery | None,
        notices: Notices,
    ) -> None:
        self.tensors = optimizer._engine.tensors_of(model)
        self.identity = identity_of(model)
        self._optimizer = optimizer
        self._notices = notices
        self._has_loss_scaler = model.optimizer is not optimizer
        variables = [variable for each in variable_lists(model) for variable in each]
        self._positions = {id(variable): i for i, variable in enumerate(variables)}
        self._places = self._places_in(model)
        means = [m for m in model.metrics if m.name == "loss" and isinstance(m, keras.metrics.Mean)]
        self._meter = LossMeter(
            self.tensors, self._of(m.total for m in means), self._of(m.count for m in means)
        )

        accumulated = optimizer._accumulation.steps if optimizer._accumulation else 1
        self._calls_in_a_round = math.ceil(accumulated / model.steps_per_execution)
        self._steps_in_a_round = max(model.steps_per_execution // accumulated, 1)
        self._settings = settings
        if settings is not None and isinstance(settings.every, int):
            every = math.ceil(settings.every / self._steps_in_a_round)
            self._settings = dataclasses.replace(settings, every=every)
        self._overseer: Overseer | None = None
        self._calls = 0
        self._loads = 0

    def last_step_in_journal(self) -> int:
        return 0 if self._overseer is None else self._overseer.last_step_in_journal

    def forget(self) -> None:
        """Free the snapshots. The next call trusts the weights that it finds."""
        self._overseer = None

    def around(self, run_steps: Callable[[], Logs]) -> Logs:
        """Weights are on trial only in here, so no callback and no evaluation ever sees them."""
        if self._overseer is None or self._loads != self._optimizer._loads:
            self._overseer = None  # First, so that its snapshots make room.
            self._overseer = self._started()
        overseer = self._overseer
        try:
            overseer.before_steps()
            logs, loss = self._meter.measure(run_steps)
            self._calls += 1
            overseer.after_steps(loss, ends_round=self._calls % self._calls_in_a_round == 0)
        except AnotherRunError:  # The clipper was reset, or was given an earlier state.
            self.forget()
        except BaseException:
            overseer.settle()
            raise
        return logs

    def _started(self) -> Overseer:
        optimizer = self._optimizer
        (clipper,) = optimizer.gradient_transformers
        run = Overseen(
            self.tensors,
            self._places,
            clipper._bound,
            clipper._policy,
            len(built_variables(optimizer)),
            self._keep_record,
            'update a keras.metrics.Mean named "loss" in your train_step',
            optimizer._engine.is_first_process(),
            self._has_loss_scaler,
        )
        rounds = run.steps_so_far() // self._steps_in_a_round
        overseer = Overseer(run, self._settings, optimizer._saved, self._notices, rounds)
        overseer.begin()
        self._calls = 0
        self._loads = optimizer._loads
        return overseer

    def _keep_record(self, overseer: Overseer) -> None:
        self._optimizer._saved = overseer.saved

    def _places_in(self, model: keras.Model) -> Places:
        optimizer = self._optimizer
        (clipper,) = optimizer.gradient_transformers
        weights = self._of(built_variables(optimizer))
        named = zip(built_variables(optimizer), clipper._layout.names or (), strict=True)
        # A lone number is more often a schedule than a statistic.
        buffers = self._of(v for v in variables_never_trained(model) if _is_float(v) and v.shape)
        inner = optimizer.inner_optimizer.variables
        moments = [v for v in inner if _is_float(v) and v.name != "learning_rate"]
        rate, rate_factor, weight_norms, leaps = self._of(optimizer._variables_of_update())
        return Places(
            weights=weights,
            names={self._positions[id(v)]: name for v, name in named if id(v) in self._positions},
            buffers=[position for position in buffers if position not in weights],
            moments=[*self._of(moments), weight_norms],
            clipper=clipper._native_state().map(lambda variable: self._positions[id(variable)]),
            rate=rate,
            rate_factor=rate_factor,
            leaps=leaps,
            others=self._of(optimizer._accumulated().values()),
        )

    def _of(self, variables: Iterable[keras.Variable]) -> list[int]:
        found = (self._positions.get(id(variable)) for variable in variables)
        return list(dict.fromkeys(position for position in found if position is not None))


def identity_of(model: keras.Model) -> object:
    """What a `GuardedFit` depends on."""
    variables = [id(variable) for each in variable_lists(model) for variable in each]
    return id(model), model.steps_per_execution, variables


def _is_float(variable: keras.Variable) -> bool:
    return bool(keras.backend.is_float_dtype(variable.dtype))
