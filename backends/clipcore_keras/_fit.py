"""Recovery's part in each call of a model's train function."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import keras

from clipcore._engine._notices import Notices
from clipcore._guard._compiled_backend import AnotherRunError, CompiledRun
from clipcore._guard._compiled_guard import CompiledGuard
from clipcore._guard._log import OnEvent
from clipcore._guard._settings import GuardSettings
from clipcore._guard._tensors import Places
from clipcore_keras._guarded_optimizer import GuardedOptimizer
from clipcore_keras._internals import built_variables, variables_never_trained
from clipcore_keras._loss_meter import LossMeter, MetricSums
from clipcore_keras._tensors import Logs, is_float, variable_lists


class GuardedFit:
    """Guards one set of variables, which must all have been built, through any number of fits."""

    def __init__(
        self,
        model: keras.Model,
        optimizer: GuardedOptimizer,
        settings: GuardSettings,
        notices: Notices,
        on_event: OnEvent | None,
    ) -> None:
        self.tensors = optimizer._engine.tensors_of(model)
        self.identity = identity_of(model)
        self._optimizer = optimizer
        self._notices = notices
        self._on_event = on_event
        self._has_loss_scaler = model.optimizer is not optimizer
        variables = [variable for each in variable_lists(model) for variable in each]
        self._positions = {id(variable): i for i, variable in enumerate(variables)}
        self._places = self._places_in(model)
        self._meter = LossMeter(self.tensors, self._sums_in(model))

        accumulated = optimizer._accumulation.steps if optimizer._accumulation else 1
        self._calls_in_a_round = math.ceil(accumulated / model.steps_per_execution)
        self._steps_in_a_round = max(model.steps_per_execution // accumulated, 1)
        self._settings = settings
        if (recovery := settings.recovery) is not None and isinstance(recovery.every, int):
            every = math.ceil(recovery.every / self._steps_in_a_round)
            self._settings = settings._replace(recovery=dataclasses.replace(recovery, every=every))
        self._guard: CompiledGuard | None = None
        self._calls = 0
        self._loads = 0
        self._has_paused = False

    def pause(self) -> None:
        """Call it between two fits, where the user may train or write without the guard."""
        self._has_paused = True

    def around(self, run_steps: Callable[[], Logs], *, can_wait: bool) -> Logs:
        """Run one call of the train function. If the host `can_wait`, it is judged at once."""
        if self._guard is None or self._loads != self._optimizer._loads:
            self._guard = None  # First, so that its snapshots make room.
            self._guard = self._started()
        guard = self._guard
        guard.controller.before_step()
        if self._has_paused:
            self._has_paused = False
            guard.backend.copy_buffers()
        try:
            logs, loss = self._meter.measure(run_steps)
            self._calls += 1
            ends_step = self._calls % self._calls_in_a_round == 0
            can_wait |= self.tensors.spans_processes()  # They may differ in their callbacks.
            guard.after_call(loss, ends_step=ends_step, can_wait=can_wait)
        except AnotherRunError:  # The clipper was reset, or was given an earlier state.
            self._guard = None
        except BaseException:
            guard.controller.finish_pending()
            raise
        return logs

    def catch_up(self) -> None:
        """Between two calls, wait for the last one, and apply any rollback that is due."""
        if self._guard is not None and self._loads == self._optimizer._loads:
            try:
                self.tensors.between_calls(self._guard.catch_up)
            except AnotherRunError:
                self._guard = None

    def _started(self) -> CompiledGuard:
        optimizer = self._optimizer
        (clipper,) = optimizer.gradient_transformers
        run = CompiledRun(
            self.tensors,
            self._places,
            clipper._bound,
            clipper._policy,
            'update a keras.metrics.Mean named "loss" in your train_step',
            self._has_loss_scaler,
        )
        tensors, positions, steps = self.tensors, self._places.clipper, run.steps_so_far()
        optimizer._log.on_event = self._on_event
        optimizer._log.is_first_process = optimizer._engine.is_first_process()
        self._calls = 0
        self._loads = optimizer._loads
        return CompiledGuard(
            run,
            self._settings,
            optimizer._log,
            self._notices,
            clipper._reporter.diagnosis.follow(optimizer._log),
            clock=steps // self._steps_in_a_round,
            recording=lambda: run.rule.recording(positions.map(tensors.read)),
            announced_step=steps,
        )

    def _places_in(self, model: keras.Model) -> Places:
        optimizer = self._optimizer
        (clipper,) = optimizer.gradient_transformers
        built = built_variables(optimizer)
        entries = {self._positions.get(id(variable)): i for i, variable in enumerate(built)}
        weights: dict[int, int | None] = {p: i for p, i in entries.items() if p is not None}
        named = list(zip(built, clipper._layout.names or (), strict=True))
        # A lone number is more often a schedule than a statistic.
        buffers = self._of(v for v in variables_never_trained(model) if is_float(v) and v.shape)
        never_trained = {*weights, *self._of(variables_never_trained(model))}
        frozen = self._of(v for v in model.weights if is_float(v))
        inner = optimizer.inner_optimizer.variables
        moments = [v for v in inner if is_float(v) and v.name != "learning_rate"]
        scales = [model.optimizer.dynamic_scale] if self._has_loss_scaler else []
        rate, rate_factor, norm_changes, marks, fall = self._of(optimizer._variables_of_update())
        return Places(
            weights=weights,
            names={self._positions[id(v)]: name for v, name in named if id(v) in self._positions},
            trained={name for variable, name in named if variable.trainable},
            buffers=[position for position in buffers if position not in weights],
            moments=self._of([*moments, *scales]),
            fingerprinted=self._of(optimizer._fingerprinted()),
            clipper=clipper._native_state().map(lambda variable: self._positions[id(variable)]),
            rate=rate,
            rate_factor=rate_factor,
            norm_changes=norm_changes,
            fingerprint_changes=marks,
            fall=fall,
            loss_scale=self._positions[id(scales[0])] if scales else None,
            frozen=[position for position in frozen if position not in never_trained],
        )

    def _sums_in(self, model: keras.Model) -> MetricSums:
        (clipper,) = self._optimizer.gradient_transformers
        means = [m for m in model.metrics if m.name == "loss" and isinstance(m, keras.metrics.Mean)]
        totals, counts = self._of(m.total for m in means), self._of(m.count for m in means)
        others = [i for i in self._of(model.metrics_variables) if i not in totals + counts]
        positions: Any = self._places.clipper
        names = clipper._bound.metric_names.counts
        return MetricSums(
            tuple(totals),
            tuple(counts),
            tuple(others),
            positions.counts,
            names.index("steps"),
            names.index("skipped_steps"),
            skips_nonfinite=clipper._policy.on_bad_step != "keep",
        )

    def _of(self, variables: Iterable[keras.Variable]) -> list[int]:
        found = (self._positions.get(id(variable)) for variable in variables)
        return list(dict.fromkeys(position for position in found if position is not None))


def identity_of(model: keras.Model) -> object:
    """What a `GuardedFit` depends on."""
    variables = [id(variable) for each in variable_lists(model) for variable in each]
    return id(model), model.steps_per_execution, variables
