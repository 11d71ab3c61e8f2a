"""The public `Guard` for Keras, which is a callback.

It has two halves. `_guarded_optimizer` runs inside the compiled step, and `_fit` runs on the host
around each call of the train function.
"""

import functools
import threading
from collections.abc import Callable, Container
from typing import Any, NoReturn

import keras

from clipcore import Recovery, Rule
from clipcore._engine._diagnostics import NormWarnings
from clipcore._guard._log import OnEvent, check_on_event
from clipcore._guard._settings import GuardSettings, make_guard_rule, uses_momentum
from clipcore._guard._snapshot_memory import prepare_folder
from clipcore._report import report_as_text
from clipcore._report._run_warnings import Diagnosis
from clipcore_keras._callback import ClipMetrics
from clipcore_keras._fit import GuardedFit
from clipcore_keras._guarded_optimizer import GuardedOptimizer
from clipcore_keras._internals import Optimizer, are_all_layers_built
from clipcore_keras._optimizer import ClippedOptimizer
from clipcore_keras._transformer import GradientTransformer


class Guard(ClipMetrics):
    """Clips spikes, bounds updates, and rolls a failing run back to a healthy state.

    Compile the model with `guard.optimizer`, and list the guard among `fit`'s callbacks. It does
    all that `ClipMetrics` does, under the prefix `guard/`, and adds `rollbacks` and `rate_factor`.

    Args:
        optimizer: A stock optimizer, or the optimizer of a loaded model that had a guard.
        rule: Any rule, or its text. It gets a `monitor` if it has none. The default is
            `step_guard()`, or `step_guard(0.1)` for an optimizer without momentum, and may improve
            between releases.
        recover: A `clipcore.Recovery`, True for the default one, or False never to roll back.
        limit_rate: If True, a learning rate that is far too high is lowered. Pass False for range
            tests and sweeps.
        on_event: A function to call with each event. The host then waits for every step.

    Attributes:
        optimizer: The `ClippedOptimizer` to compile the model with.

    >>> import keras, numpy as np, clipcore_keras
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> guard = clipcore_keras.Guard(keras.optimizers.Adam())
    >>> model.compile(guard.optimizer, "mse")
    >>> _ = model.fit(np.ones((4, 1)), np.ones((4, 1)), verbose=0, callbacks=[guard])
    >>> guard.metrics()["steps"], guard.metrics()["rollbacks"]
    (1, 0)
    """

    def __init__(
        self,
        optimizer: Optimizer,
        rule: Rule | GradientTransformer | str | None = None,
        *,
        recover: Recovery | bool = True,
        limit_rate: bool = True,
        on_event: OnEvent | None = None,
    ) -> None:
        super().__init__()
        self._settings = GuardSettings.from_arguments(recover, limit_rate)
        self._on_event = check_on_event(on_event)
        if self._settings.recovery is not None:
            prepare_folder(self._settings.recovery.folder)
        self._guarded = _to_guarded_optimizer(optimizer, rule)
        self._guarded._recovers = self._settings.recovery is not None
        self._guarded._limits_lr = limit_rate
        is_loaded = _without_loss_scaler(optimizer) is self._guarded
        self.optimizer = optimizer if is_loaded else self._guarded
        (self._clipper,) = self._guarded.gradient_transformers
        self._notices = NormWarnings()
        self._fit: GuardedFit | None = None
        self._fit_model: keras.Model = None
        """A plain reference, since on JAX each use of `self.model` writes to all variables."""
        self._is_fit_prepared = False
        self._fit_thread: int | None = None
        self._keras_waits = True

    @property
    def max_skipped_steps(self) -> int | None:
        """The number of skipped steps in a row that raises `FloatingPointError`, or None.

        The default is 100.
        """
        return self._clipper.max_skipped_steps

    @max_skipped_steps.setter
    def max_skipped_steps(self, count: int | None) -> None:
        self._clipper.max_skipped_steps = count

    def metrics(self) -> dict[str, Any]:
        """Return the clipper's metrics, the count of `rollbacks`, and the `rate_factor`."""
        return self._guarded._log.metrics(self._sync_clipper().metrics())

    def events(self) -> list[dict[str, Any]]:
        """Return the spikes, rollbacks and non-finite steps, oldest first."""
        return self._guarded._log.events(self._sync_clipper().events())

    def report(self) -> str:
        """Return the text of `clipcore report`: what happened, what was done and what to change."""
        return report_as_text(self._guarded._dump_guard(self._sync_clipper().state_dict()))

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._fit_model = self.model
        if _without_loss_scaler(self._fit_model.optimizer) is not self._guarded:
            raise ValueError(
                "the model does not train with this guard's optimizer, so nothing is guarded: call "
                "model.compile(guard.optimizer, ...), or use Guard(model.optimizer) after loading"
            )
        super().on_train_begin(logs)
        self._guarded._has_callback = True
        self._is_fit_prepared = False
        self._fit_thread = threading.get_ident()
        if self._fit is not None:
            self._fit.pause()

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        # The guard must act right after a step, before any other callback, and Keras has no hook
        # for that. So this model's train function is replaced, for the next call only.
        model = self._fit_model
        train_function = model.train_function

        def train_once(*arguments: Any) -> Any:
            model.train_function = train_function
            return self._run_train_function(batch, train_function, arguments)

        model.train_function = train_once

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        # Keras calls this in another thread, unless some callback makes it wait for each step.
        self._keras_waits = threading.get_ident() == self._fit_thread

    def on_test_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._catch_up()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._catch_up()
        super().on_epoch_end(epoch, logs)
        if logs is not None:
            metrics = self._guarded._log.metrics({})
            logs.update({f"guard/{name}": value for name, value in metrics.items()})

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        self._catch_up()
        self._is_fit_prepared = False
        super().on_train_end(logs)

    def __repr__(self) -> str:
        return f"Guard({self._clipper.rule!r}, {self._settings.as_arguments()})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a guard cannot be pickled or copied: the model's file holds all of it")

    def _get_logged_steps(self) -> Container[int]:
        return {entry.step for entry in self._guarded._log.nonfinite_steps}

    def _check_loss_scale(self, diagnosis: Diagnosis) -> None:
        # The guard follows the scale step by step, and may have warned already. The check at the
        # end of an epoch is still needed if the scaler drops every step.
        if "loss scale" not in self._guarded._log.record.faults:
            super()._check_loss_scale(diagnosis)

    def _get_prefix(self, position: int) -> str:
        return "guard"

    def _run_train_function(
        self, batch: int, train_function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Any:
        if not self._is_fit_prepared:
            self._prepare_fit()
        if (fit := self._fit) is None:
            return train_function(*arguments)
        # Wherever another callback may save the model next, the step is judged at once.
        is_last = batch + self._fit_model.steps_per_execution >= (self.params.get("steps") or 0)
        can_wait = is_last or self._keras_waits
        wrapper = functools.partial(fit.guard_call, can_wait=can_wait)
        return fit.tensors.wrap_call(wrapper, train_function, *arguments)

    def _catch_up(self) -> None:
        if self._fit is not None and self._is_fit_prepared:
            self._fit.catch_up()

    def _prepare_fit(self) -> None:
        """Make the `GuardedFit`, which needs all variables.

        On TensorFlow, Keras builds the optimizer only in the first step, so it is built here. If
        that step has to build layers too, it runs unguarded.
        """
        model = self._fit_model
        if not self._guarded.built and are_all_layers_built(model):
            model.optimizer.build(model.trainable_variables)
        if not self._guarded.built:
            return
        if self._fit is None or not self._fit.matches(model):
            self._fit = GuardedFit(
                model, self._guarded, self._settings, self._notices, self._on_event
            )
        self._is_fit_prepared = True

    def _sync_clipper(self) -> GradientTransformer:
        """Return the clipper, with its variables up to date."""
        _ = self.model  # On JAX, reading this property puts the values back into the variables.
        return self._clipper


def _without_loss_scaler(optimizer: Optimizer) -> Optimizer:
    is_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaler else optimizer


def _to_guarded_optimizer(
    optimizer: Optimizer, rule: Rule | GradientTransformer | str | None
) -> GuardedOptimizer:
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(f"optimizer must be a Keras 3 optimizer such as Adam(), got {optimizer!r}")
    if isinstance(loaded := _without_loss_scaler(optimizer), GuardedOptimizer):
        if rule is not None:
            loaded.gradient_transformers[0].rule = make_guard_rule(rule)
        return loaded
    if isinstance(optimizer, ClippedOptimizer | keras.optimizers.LossScaleOptimizer):
        raise ValueError(
            f"Guard takes a stock optimizer and a rule, not a {type(optimizer).__name__}. A loss "
            "scaler goes outside, as in LossScaleOptimizer(guard.optimizer)"
        )
    has_momentum = uses_momentum(optimizer, vars(optimizer))
    guarded = GuardedOptimizer(optimizer, [make_guard_rule(rule, has_momentum=has_momentum)])
    guarded._is_rule_explicit = rule is not None
    return guarded
