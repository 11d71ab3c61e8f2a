"""The public `ClipMetrics` callback, which adds the clippers' metrics to the logs of `fit`.

A compiled step cannot warn, so this callback also checks the run at the end of each epoch.
"""

import math
from collections.abc import Container
from typing import Any

import keras

from clipcore._engine._diagnostics import EventLog
from clipcore._report._run_warnings import Diagnosis
from clipcore_keras._engine import is_float
from clipcore_keras._optimizer import ClippedOptimizer
from clipcore_keras._transformer import GradientTransformer


class ClipMetrics(keras.callbacks.Callback):  # type: ignore[misc]
    """Adds the metrics to each epoch's logs, as `clip/norm` and so on.

    List it before the callbacks that write the logs. Clippers after the first have the prefixes
    `clip_2/`, `clip_3/` and so on. With a `monitor` it adds `clip/peak_norm` and `clip/peak_step`,
    and writes a line about each event through `logging`.

    Args:
        per_batch: Add them to each batch's logs too, for which the host waits for every step.
    """

    def __init__(self, *, per_batch: bool = False) -> None:
        super().__init__()
        self._per_batch = per_batch
        self.async_safe = not per_batch

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._get_clippers()  # This raises if nothing is clipped.
        self._event_logs: list[EventLog] = []

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        # In `on_train_begin`, `BackupAndRestore` may not have loaded the counts yet.
        self._last_metrics = [clipper.metrics() for clipper in self._get_clippers()]
        self._epoch_starts = [metrics["steps"] for metrics in self._last_metrics]
        self._event_logs = self._event_logs or [
            EventLog(self._get_prefix(i), start) for i, start in enumerate(self._epoch_starts)
        ]

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        if self._per_batch:
            self._add_to_logs(logs, [metrics["steps"] for metrics in self._last_metrics])

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._add_to_logs(logs, self._epoch_starts)
        self._check_variables()

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        for event_log in self._event_logs:
            event_log.log_omitted_count()

    def _add_to_logs(self, logs: dict[str, Any] | None, start_steps: list[int]) -> None:
        """Log each clipper's metrics, with its highest norm after its entry in `start_steps`."""
        for i, clipper in enumerate(self._get_clippers()):
            previous = self._last_metrics[i]
            self._last_metrics[i] = clipper.metrics()
            metrics = dict(self._last_metrics[i])
            if clipper._resolved.is_monitor:
                recording = clipper._recording()
                # Both keys are always set, since CSVLogger takes its columns from the first epoch.
                peak = recording.peak(start_steps[i]) or (math.nan, recording.last_step)
                metrics["peak_norm"], metrics["peak_step"] = peak
                if clipper._engine.is_first_process():
                    self._event_logs[i].log_new(recording, self._get_logged_steps())
            if logs is not None:
                prefix = self._get_prefix(i)
                logs.update({f"{prefix}/{key}": value for key, value in metrics.items()})
            clipper._report_since(previous, self._last_metrics[i])

    def _check_variables(self) -> None:
        """Warn of faults that no gradient shows, such as a moment that has overflowed."""
        diagnosis = self._get_clippers()[0]._reporter.diagnosis
        variances = [v for v in self.model.non_trainable_weights if v.name == "moving_variance"]
        diagnosis.check_running_variances(*_measure_peaks(variances))
        # A clipper's own state is always finite, and a loss scaler's may rightly not be.
        inner = self.model.optimizer
        while hasattr(inner, "inner_optimizer"):
            inner = inner.inner_optimizer
        moments = [variable for variable in inner.variables if variable.shape]
        peaks = zip(*_measure_peaks(moments), strict=True)
        nonfinite = [path for path, peak in peaks if not math.isfinite(peak)]
        diagnosis.check_moments(nonfinite, is_float16=any(v.dtype == "float16" for v in moments))
        self._check_loss_scale(diagnosis)

    def _check_loss_scale(self, diagnosis: Diagnosis) -> None:
        if hasattr(optimizer := self.model.optimizer, "dynamic_scale"):
            scale = float(optimizer.dynamic_scale.numpy())
            diagnosis.check_loss_scale(float(optimizer.initial_scale), scale)

    def _get_logged_steps(self) -> Container[int]:
        """Return the steps that have been logged elsewhere, so that their events need no line."""
        return ()

    def _get_prefix(self, position: int) -> str:
        return f"clip_{position + 1}" if position else "clip"

    def _get_clippers(self) -> list[GradientTransformer]:
        # On JAX, it is reading `self.model` that brings the variables up to date.
        if clippers := _find_clippers(self.model.optimizer):
            return clippers
        raise ValueError(
            "ClipMetrics only reports, and nothing is being clipped: compile the model with a "
            f"ClippedOptimizer, not {type(self.model.optimizer).__name__}"
        )


def _measure_peaks(variables: list[keras.Variable]) -> tuple[list[str], list[float]]:
    """Return the paths of the float variables, and the largest magnitude in each."""
    floats = [
        variable for variable in variables if is_float(variable) and math.prod(variable.shape)
    ]
    # The sum keeps a NaN, which some back ends' `max` loses.
    peaks = [keras.ops.max(keras.ops.abs(v)) + keras.ops.sum(v * 0) for v in floats]
    return [v.path for v in floats], [float(keras.ops.stop_gradient(peak)) for peak in peaks]


def _find_clippers(optimizer: keras.optimizers.Optimizer) -> list[GradientTransformer]:
    if isinstance(optimizer, ClippedOptimizer):
        return list(optimizer.gradient_transformers)
    if hasattr(optimizer, "inner_optimizer"):
        return _find_clippers(optimizer.inner_optimizer)
    parts = getattr(optimizer, "optimizers", ())
    return [clipper for part in parts for clipper in _find_clippers(part)]
