"""The part of the guard that runs on the host, around each call of a model's train function.

It describes the model's variables to the core's `CompiledGuard`, and measures each call's loss.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras

from clipcore._engine._diagnostics import NormWarnings
from clipcore._guard._compiled import CompiledGuard
from clipcore._guard._compiled._backend import CompiledRun, StateReplacedError
from clipcore._guard._compiled._programs import LossSum
from clipcore._guard._compiled._tensors import StatPositions, TensorRoles
from clipcore._guard._log import OnEvent
from clipcore._guard._settings import GuardSettings
from clipcore._types import Tensor
from clipcore_keras._engine import Logs, is_float, list_variables
from clipcore_keras._guarded_optimizer import GuardedOptimizer
from clipcore_keras._internals import get_buffers, get_built_variables


class GuardedFit:
    """Guards one set of variables, which must all have been built, through any number of fits.

    The controller counts *rounds*. A round is one call of the train function, or with gradient
    accumulation as many calls as make up a step.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: GuardedOptimizer,
        settings: GuardSettings,
        norm_warnings: NormWarnings,
        on_event: OnEvent | None,
    ) -> None:
        self.tensors = optimizer._engine.make_model_tensors(model)
        self._model_key = _make_model_key(model)
        self._optimizer = optimizer
        (self._clipper,) = optimizer.gradient_transformers
        self._notices = norm_warnings
        self._on_event = on_event
        self._has_loss_scaler = model.optimizer is not optimizer
        self._positions = {id(variable): i for i, variable in enumerate(list_variables(model))}
        self._roles = self._find_roles(model)
        self._metric_sums = self._make_metric_sums(model)
        self._has_loss: bool | None = None if self._metric_sums.totals else False
        """A custom `train_step` may ignore the loss metric, so this is None until a first call."""

        micro_batches = optimizer._accumulation.steps if optimizer._accumulation else 1
        self._calls_per_round = math.ceil(micro_batches / model.steps_per_execution)
        self._steps_per_round = max(model.steps_per_execution // micro_batches, 1)
        self._settings = settings
        if (recovery := settings.recovery) is not None and isinstance(recovery.every, int):
            every = math.ceil(recovery.every / self._steps_per_round)
            self._settings = settings._replace(recovery=dataclasses.replace(recovery, every=every))
        self._guard: CompiledGuard | None = None
        self._call_count = 0
        self._load_count = 0
        self._is_paused = False

    def matches(self, model: keras.Model) -> bool:
        """Return whether this is still the same model, with the same variables."""
        return self._model_key == _make_model_key(model)

    def pause(self) -> None:
        """Mark the gap between two fits, in which the user may train or write without the guard."""
        self._is_paused = True

    def guard_call(self, run_call: Callable[[], Logs], *, can_wait: bool) -> Logs:
        """Run one call of the train function. If the host `can_wait`, it is judged at once."""
        if self._guard is None or self._load_count != self._optimizer._load_count:
            self._guard = None  # This comes first, to free the memory of its snapshots.
            self._guard = self._start_guard()
        guard = self._guard
        guard.controller.before_step()
        if self._is_paused:
            self._is_paused = False
            guard.backend.reset_baseline()
        try:
            logs, loss = self._run_and_measure_loss(run_call)
            self._call_count += 1
            ends_step = self._call_count % self._calls_per_round == 0
            can_wait |= self.tensors.spans_processes()  # Processes may differ in their callbacks.
            guard.after_call(loss, ends_step=ends_step, can_wait=can_wait)
        except StateReplacedError:  # The clipper was reset, or was given an earlier state.
            self._guard = None
        except BaseException:
            guard.controller.finish_pending()
            raise
        return logs

    def catch_up(self) -> None:
        """Between two calls, wait for the last one, and apply any rollback that is due."""
        if self._guard is not None and self._load_count == self._optimizer._load_count:
            try:
                self.tensors.run_between_calls(self._guard.catch_up)
            except StateReplacedError:
                self._guard = None

    def _run_and_measure_loss(self, run_call: Callable[[], Logs]) -> tuple[Logs, LossSum | None]:
        """Return the call's logs, with the epoch's mean loss in them, and the call's own loss."""
        if self._has_loss is False:
            return run_call(), None
        tensors = self.tensors
        earlier_sums = tensors.run(self._metric_sums, None)
        try:
            logs = run_call()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # On JAX, the arrays may have been donated.
                tensors.run(self._metric_sums, earlier_sums)
            raise
        sums = tensors.all_sum(tensors.run(self._metric_sums, earlier_sums))
        total, count, epoch_total, epoch_count = sums
        if self._has_loss is None:
            self._has_loss = bool(tensors.to_host(count) > 0)
        if self._has_loss and isinstance(logs, dict) and "loss" in logs:
            logs = {**logs, "loss": epoch_total / epoch_count}
        return logs, (total, count)

    def _start_guard(self) -> CompiledGuard:
        clipper, log, roles = self._clipper, self._optimizer._log, self._roles
        tensors = self.tensors
        advice = 'update a keras.metrics.Mean named "loss" in your train_step'
        rule = clipper._resolved
        run = CompiledRun(tensors, roles, rule, clipper._policy, advice, self._has_loss_scaler)
        steps = run.read_step_count()
        log.on_event = self._on_event
        log.is_first_process = self._optimizer._engine.is_first_process()
        self._call_count = 0
        self._load_count = self._optimizer._load_count
        return CompiledGuard(
            run,
            self._settings,
            log,
            self._notices,
            clipper._reporter.diagnosis.follow(log),
            clock=steps // self._steps_per_round,
            read_recording=lambda: rule.recording(roles.clipper.map(tensors.read)),
            last_announced_step=steps,
        )

    def _find_roles(self, model: keras.Model) -> TensorRoles:
        optimizer, positions = self._optimizer, self._positions
        built = get_built_variables(optimizer)
        weights = {positions[id(v)]: i for i, v in enumerate(built) if id(v) in positions}
        named = list(zip(built, self._clipper._layout.names or (), strict=True))
        never_trained = get_buffers(model)
        # A scalar is more often a schedule than a statistic, so it does not roll back.
        buffers = self._find(v for v in never_trained if is_float(v) and v.shape)
        not_frozen = {*weights, *self._find(never_trained)}
        inner = optimizer.inner_optimizer.variables
        moments = self._find(v for v in inner if is_float(v) and v.name != "learning_rate")
        loss_scale = positions[id(model.optimizer.dynamic_scale)] if self._has_loss_scaler else None
        lr, lr_factor, norm_changes, fingerprint_changes, fall = self._find(
            optimizer._get_extra_variables()
        )
        inputs = tuple(self._find(optimizer._get_fingerprint_inputs()))
        stats = StatPositions(
            lr, lr_factor, norm_changes, fingerprint_changes, fall, inputs, loss_scale
        )
        return TensorRoles(
            weights=weights,
            names={positions[id(v)]: name for v, name in named if id(v) in positions},
            trained_names={name for variable, name in named if variable.trainable},
            buffers=[position for position in buffers if position not in weights],
            moments=moments if loss_scale is None else [*moments, loss_scale],
            clipper=self._clipper._native_state().map(lambda variable: positions[id(variable)]),
            stats=stats,
            frozen=[i for i in self._find(filter(is_float, model.weights)) if i not in not_frozen],
        )

    def _make_metric_sums(self, model: keras.Model) -> "_MetricSums":
        means = [m for m in model.metrics if m.name == "loss" and isinstance(m, keras.metrics.Mean)]
        totals = tuple(self._find(mean.total for mean in means))
        counts = tuple(self._find(mean.count for mean in means))
        others = tuple(i for i in self._find(model.metrics_variables) if i not in totals + counts)
        clipper: Any = self._roles.clipper
        names = self._clipper._resolved.metric_names.counts
        indices = names.index("steps"), names.index("skipped_steps")
        skips_nonfinite = self._clipper._policy.on_nonfinite != "keep"
        return _MetricSums(totals, counts, others, clipper.counts, indices, skips_nonfinite)

    def _find(self, variables: Iterable[keras.Variable]) -> list[int]:
        """Return the positions of those variables that belong to the model, without repeats."""
        positions = (self._positions.get(id(variable)) for variable in variables)
        return list(dict.fromkeys(position for position in positions if position is not None))


def _make_model_key(model: keras.Model) -> object:
    return id(model), model.steps_per_execution, list(map(id, list_variables(model)))


@dataclasses.dataclass(frozen=True)
class _MetricSums:
    """The program that measures the loss of one call, and keeps a skipped batch out of the logs.

    Keras keeps only the epoch's running mean, which one NaN or huge batch spoils for all later
    ones. So this program runs twice. Before the call, with None as its argument, it zeroes the sums
    of the loss and returns what they were. After the call, it is given those and adds them back,
    or restores them if the call was skipped. It then returns the call's total and count, and the
    epoch's.

    Attributes:
        totals: The positions of the totals of the metrics that are named "loss".
        counts: The positions of their counts.
        others: The positions of all other metrics' variables.
        counters: The position of the clipper's counters.
        counter_indices: Where those have the count of steps, and the count of skipped steps.
        skips_nonfinite: True if the rule skips a step whose loss is NaN or inf.
    """

    totals: tuple[int, ...]
    counts: tuple[int, ...]
    others: tuple[int, ...]
    counters: int
    counter_indices: tuple[int, int]
    skips_nonfinite: bool

    @property
    def reads(self) -> Sequence[int]:
        return (*self.totals, *self.counts, *self.others, self.counters)

    def __call__(
        self, xp: Any, values: Mapping[int, Tensor], argument: Any
    ) -> tuple[dict[int, Tensor], Any]:
        loss_sums = (*self.totals, *self.counts)
        total, count = self._sum_loss(values)
        is_nonfinite = ~xp.isfinite(total) & self.skips_nonfinite
        if argument is None:
            # If an epoch starts with non-finite batches, they stay in the sums until the next call.
            cleaned = {
                i: xp.where(is_nonfinite, xp.zeros_like(values[i]), values[i])
                for i in (*loss_sums, *self.others)
            }
            earlier = {**cleaned, self.counters: values[self.counters] * 1}  # This makes a copy.
            return {**cleaned, **{i: xp.zeros_like(values[i]) for i in loss_sums}}, earlier

        earlier = argument
        increments = values[self.counters] - earlier[self.counters]
        steps, skipped_steps = (increments[i] for i in self.counter_indices)
        is_skipped = (steps > 0) & (skipped_steps >= steps)
        is_left_out = (is_nonfinite | is_skipped) & (sum(earlier[i] for i in self.counts) > 0)
        new = {i: xp.where(is_left_out, earlier[i], earlier[i] + values[i]) for i in loss_sums}
        new |= {i: xp.where(is_left_out, earlier[i], values[i]) for i in self.others}
        return new, [total, count, *self._sum_loss(new)]

    def _sum_loss(self, values: Mapping[int, Tensor]) -> LossSum:
        return sum(values[i] for i in self.totals), sum(values[i] for i in self.counts)
