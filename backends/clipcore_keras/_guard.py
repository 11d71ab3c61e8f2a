"""The guard for Keras."""

import functools
import threading
from collections.abc import Callable, Container
from typing import Any, NoReturn

import keras

from clipcore import Recovery, Rule
from clipcore._engine._notices import Notices
from clipcore._guard._log import OnEvent, checked_on_event, rule_for_guard
from clipcore._guard._settings import GuardSettings
from clipcore._guard._slots import prepare_folder
from clipcore._report import report_as_text
from clipcore._report._during_run import Diagnosis
from clipcore_keras._callback import ClipMetrics
from clipcore_keras._fit import GuardedFit, identity_of
from clipcore_keras._guarded_optimizer import GuardedOptimizer
from clipcore_keras._internals import Optimizer, are_all_layers_built
from clipcore_keras._optimizer import ClippedOptimizer
from clipcore_keras._transformer import GradientTransformer


class Guard(ClipMetrics):
    """Clips spikes, bounds updates, and rolls a failing run back to a healthy state.

    Compile the model with `guard.optimizer`, and list the guard among `fit`'s callbacks. It does
    all that `ClipMetrics` does, under the prefix `guard/`, and adds `rollbacks` and `rate_factor`.

    Args:
        optimizer: A stock optimizer. Or that of a loaded model which had a guard, to go on with it.
        rule: Any rule, or its text. It gets a `monitor` if it has none. The default is
            `step_guard()`, and may improve between releases.
        recover: A `clipcore.Recovery`, or whether to use the default one.
        limit_rate: Whether to lower a learning rate that is far too high. Pass False for range
            tests and sweeps.
        on_event: It is called with each event. The host then waits for every step.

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
        self._settings = GuardSettings.checked(recover, limit_rate)
        self._on_event = checked_on_event(on_event)
        if self._settings.recovery is not None:
            prepare_folder(self._settings.recovery.folder)
        self._guarded = _guarded(optimizer, rule)
        self._guarded._needs_its_guard = self._settings.recovery is not None
        self._guarded._limits_rate = limit_rate
        self.optimizer = optimizer if _unscaled(optimizer) is self._guarded else self._guarded
        (self._clipper,) = self._guarded.gradient_transformers
        self._notices = Notices()
        self._fit: GuardedFit | None = None
        self._fitted: keras.Model = None
        """The model. On JAX, each use of `self.model` would write to all of its variables."""
        self._is_fit_checked = False
        self._thread: int | None = None
        self._does_keras_wait = True

    @property
    def max_skipped_steps(self) -> int | None:
        """How many skipped steps in a row raise `FloatingPointError`: 100, or None for no limit."""
        return self._clipper.max_skipped_steps

    @max_skipped_steps.setter
    def max_skipped_steps(self, count: int | None) -> None:
        self._clipper.max_skipped_steps = count

    def metrics(self) -> dict[str, Any]:
        """Those of the clipper, the count of `rollbacks`, and the `rate_factor`."""
        return self._guarded._log.metrics(self._current_clipper().metrics())

    def events(self) -> list[dict[str, Any]]:
        """Spikes, rollbacks, and steps with NaN or inf. Oldest first."""
        return self._guarded._log.events(self._current_clipper().events())

    def report(self) -> str:
        """What `clipcore report` prints: what happened, what was done, and what to change."""
        return report_as_text(self._guarded._dump(self._current_clipper().state_dict()))

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._fitted = self.model
        if _unscaled(self._fitted.optimizer) is not self._guarded:
            raise ValueError(
                "the model does not train with this guard's optimizer, so nothing is guarded: call "
                "model.compile(guard.optimizer, ...), or use Guard(model.optimizer) after loading"
            )
        super().on_train_begin(logs)
        self._guarded._is_watched = True
        self._is_fit_checked = False
        self._thread = threading.get_ident()
        if self._fit is not None:
            self._fit.pause()

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        """No callback runs right after a step, before all others. So it wraps the next one."""
        model = self._fitted
        train_function = model.train_function

        def train_once(*arguments: Any) -> Any:
            model.train_function = train_function
            return self._train(batch, train_function, arguments)

        model.train_function = train_once

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        # Keras calls this in another thread, unless some callback makes it wait for each step.
        self._does_keras_wait = threading.get_ident() == self._thread

    def on_test_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._catch_up()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._catch_up()
        super().on_epoch_end(epoch, logs)
        if logs is not None:
            own = self._guarded._log.metrics({})
            logs.update({f"guard/{name}": value for name, value in own.items()})

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        self._catch_up()
        self._is_fit_checked = False
        super().on_train_end(logs)

    def __repr__(self) -> str:
        return f"Guard({self._clipper.rule!r}, {self._settings.as_arguments()})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a guard cannot be pickled or copied: the model's file holds all of it")

    def _steps_told_elsewhere(self) -> Container[int]:
        return {bad_step.step for bad_step in self._guarded._log.bad_steps}

    def _check_loss_scale(self, diagnosis: Diagnosis) -> None:
        """The guard follows the scale step by step, unless the scaler drops every one."""
        if "loss scale" not in self._guarded._log.record.faults:
            super()._check_loss_scale(diagnosis)

    def _prefix(self, position: int) -> str:
        return "guard"

    def _train(
        self, batch: int, train_function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Any:
        if not self._is_fit_checked:
            self._prepare_fit()
        if (fit := self._fit) is None:
            return train_function(*arguments)
        # Wherever another callback may save the model next, the step is judged at once.
        is_last = batch + self._fitted.steps_per_execution >= (self.params.get("steps") or 0)
        can_wait = is_last or self._does_keras_wait
        around = functools.partial(fit.around, can_wait=can_wait)
        return fit.tensors.train(around, train_function, *arguments)

    def _catch_up(self) -> None:
        if self._fit is not None and self._is_fit_checked:
            self._fit.catch_up()

    def _prepare_fit(self) -> None:
        """TensorFlow builds in the first step. If it builds layers too, it is not watched."""
        model = self._fitted
        if not self._guarded.built and are_all_layers_built(model):
            model.optimizer.build(model.trainable_variables)
        if not self._guarded.built:
            return
        if self._fit is None or self._fit.identity != identity_of(model):
            self._fit = GuardedFit(
                model, self._guarded, self._settings, self._notices, self._on_event
            )
        self._is_fit_checked = True

    def _current_clipper(self) -> GradientTransformer:
        _ = self.model  # On JAX, this brings the variables up to date.
        return self._clipper


def _unscaled(optimizer: Optimizer) -> Optimizer:
    is_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaler else optimizer


def _guarded(
    optimizer: Optimizer, rule: Rule | GradientTransformer | str | None
) -> GuardedOptimizer:
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(f"optimizer must be a Keras 3 optimizer such as Adam(), got {optimizer!r}")
    if isinstance(loaded := _unscaled(optimizer), GuardedOptimizer):
        if rule is not None:
            loaded.gradient_transformers[0].rule = rule_for_guard(rule)
        return loaded
    if isinstance(optimizer, ClippedOptimizer | keras.optimizers.LossScaleOptimizer):
        raise ValueError(
            f"Guard takes a stock optimizer and a rule, not a {type(optimizer).__name__}. A loss "
            "scaler goes outside, as in LossScaleOptimizer(guard.optimizer)"
        )
    guarded = GuardedOptimizer(optimizer, [rule_for_guard(rule)])
    guarded._has_own_rule = rule is not None
    return guarded
