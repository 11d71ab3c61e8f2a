"""The clippers' metrics in `fit`'s logs."""

import math
from collections.abc import Container
from typing import Any

import keras

from clipcore._engine._event_log import EventLog
from clipcore._report._during_run import Diagnosis
from clipcore_keras._optimizer import ClippedOptimizer
from clipcore_keras._transformer import GradientTransformer, current_engine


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
        self._clippers()
        self._event_logs: list[EventLog] = []

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        # Not earlier, when BackupAndRestore may be yet to load the counts.
        self._last = [clipper.metrics() for clipper in self._clippers()]
        self._epoch_starts = [metrics["steps"] for metrics in self._last]
        self._event_logs = self._event_logs or [
            EventLog(self._prefix(i), start) for i, start in enumerate(self._epoch_starts)
        ]

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        if self._per_batch:
            self._log(logs, [metrics["steps"] for metrics in self._last])

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._log(logs, self._epoch_starts)
        self._check_up()

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        for event_log in self._event_logs:
            event_log.log_count_of_the_rest()

    def _log(self, logs: dict[str, Any] | None, peaks_after: list[int]) -> None:
        for i, clipper in enumerate(self._clippers()):
            before = self._last[i]
            self._last[i] = clipper.metrics()
            prefix = self._prefix(i)
            found = dict(self._last[i])
            if clipper._bound.is_monitor:
                recording = clipper._recording()
                # Always both keys, since CSVLogger takes its columns from the first epoch.
                peak = recording.peak(peaks_after[i]) or (math.nan, recording.last_step)
                found["peak_norm"], found["peak_step"] = peak
                if current_engine().is_first_process():
                    self._event_logs[i].log_new(recording, self._steps_told_elsewhere())
            if logs is not None:
                logs.update({f"{prefix}/{key}": value for key, value in found.items()})
            clipper._report_since(before, self._last[i])

    def _check_up(self) -> None:
        """Look at what no gradient shows, for signs that the run has stopped learning."""
        optimizer = self.model.optimizer
        variances = [v for v in self.model.non_trainable_weights if v.name == "moving_variance"]
        diagnosis = self._clippers()[0]._reporter.diagnosis
        diagnosis.check_running_variances(*_names_and_sizes(variances))
        # A clipper's own state is always finite, and a loss scaler's may rightly not be.
        inner = optimizer
        while hasattr(inner, "inner_optimizer"):
            inner = inner.inner_optimizer
        moments = [variable for variable in inner.variables if variable.shape]
        sizes = zip(*_names_and_sizes(moments), strict=True)
        bad = [name for name, size in sizes if not math.isfinite(size)]
        diagnosis.check_moments(bad, is_float16=any(v.dtype == "float16" for v in moments))
        self._check_loss_scale(diagnosis)

    def _check_loss_scale(self, diagnosis: Diagnosis) -> None:
        if hasattr(optimizer := self.model.optimizer, "dynamic_scale"):
            scale = float(optimizer.dynamic_scale.numpy())
            diagnosis.check_loss_scale(float(optimizer.initial_scale), scale)

    def _steps_told_elsewhere(self) -> Container[int]:
        """Those whose events need no line in the log."""
        return ()

    def _prefix(self, position: int) -> str:
        return f"clip_{position + 1}" if position else "clip"

    def _clippers(self) -> list[GradientTransformer]:
        # On JAX, it is reading `self.model` that brings the variables up to date.
        if clippers := _clippers_in(self.model.optimizer):
            return clippers
        raise ValueError(
            "ClipMetrics only reports, and nothing is being clipped: compile the model with a "
            f"ClippedOptimizer, not {type(self.model.optimizer).__name__}"
        )


def _names_and_sizes(variables: list[keras.Variable]) -> tuple[list[str], list[float]]:
    """A size is the largest element's. A sum keeps a NaN, which some back ends' `max` loses."""
    floats = [v for v in variables if keras.backend.is_float_dtype(v.dtype) and math.prod(v.shape)]
    sizes = [keras.ops.max(keras.ops.abs(v)) + keras.ops.sum(v * 0) for v in floats]
    return [v.path for v in floats], [float(keras.ops.stop_gradient(size)) for size in sizes]


def _clippers_in(optimizer: keras.optimizers.Optimizer) -> list[GradientTransformer]:
    if isinstance(optimizer, ClippedOptimizer):
        return list(optimizer.gradient_transformers)
    if hasattr(optimizer, "inner_optimizer"):
        return _clippers_in(optimizer.inner_optimizer)
    return [found for part in getattr(optimizer, "optimizers", ()) for found in _clippers_in(part)]
