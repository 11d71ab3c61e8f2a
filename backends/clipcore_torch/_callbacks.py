"""What the callbacks for Lightning and for Hugging Face's `Trainer` share.

A callback only attaches a clipper to each of the trainer's optimizers, and logs its metrics. The
optimizer is the one place that sees accumulated, unscaled gradients once a step and can skip it.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from torch import nn

from clipcore import Recovery, Rule
from clipcore._engine._diagnostics import EventLog
from clipcore._errors import warn
from clipcore._guard._log import GuardLog
from clipcore._guard._settings import GuardSettings
from clipcore._report import report_as_text
from clipcore._rules._parser import parse_callback_rule
from clipcore_torch._attach import patch_optimizer
from clipcore_torch._attach._attachment import Attachment
from clipcore_torch._attach._buffers import BufferRepair
from clipcore_torch._attach._internals import Undo, undo_all
from clipcore_torch._clipper import Clipper
from clipcore_torch._guard import GuardLifecycle, make_guard_clipper
from clipcore_torch._integrations import attach
from clipcore_torch._integrations._deepspeed import EngineAttachment
from clipcore_torch._runtime import OnEvent, get_runtime

_GUARD_METRICS = {
    "norm": "grad_norm",
    "peak_norm": "peak_grad_norm",
    "clipped_steps": "clipped_steps",
    "bounded_steps": "bounded_steps",
    "skipped_steps": "skipped_steps",
    "rollbacks": "rollbacks",
    "rate_factor": "rate_factor",
}
"""The metrics that a guard's callback logs, and the names under which it logs them."""


class LoggedClipper:
    """One of a callback's clippers, with the optimizer that it is on and its place in the logs."""

    def __init__(self, clipper: Clipper) -> None:
        self.clipper = clipper
        self.runtime = get_runtime(clipper)
        self.attached_to: object = None
        self.attachment: Attachment | None = None
        self._buffers: BufferRepair | None = None
        self._label = "clip"
        self._event_log: EventLog | None = None

    def attach(self, optimizer: Any, model: nn.Module, on_event: OnEvent | None) -> None:
        self.detach()
        self.attachment = attach(self.clipper, optimizer, model, on_event, saved_by=None)
        self.attached_to = optimizer

    def detach(self) -> None:
        if self.attachment is not None:
            self.attachment.remove()
            self.attachment = self.attached_to = self._buffers = None

    def repair_buffers_of(self, model: nn.Module) -> None:
        """Let each skipped step from now on leave no trace in the model's buffers."""
        if self.attachment is not None and self.runtime.nonfinite_policy.on_nonfinite != "keep":
            self._buffers = self.attachment.innermost().observer = BufferRepair(model)

    def before_forward(self) -> None:
        if self._buffers is not None:
            self._buffers.before_forward()

    def join_running_step(self) -> None:
        """Take part in the optimizer's step, if that had begun when the clipper was attached."""
        if self.attachment is not None and not isinstance(self.attachment, EngineAttachment):
            patch_optimizer(*self.attachment.optimizers).join_running_step(self.attachment)

    def begin_logs(self, label: str) -> None:
        """Log from the current step on. Load any checkpoint first, as its steps were logged."""
        self.runtime.take_peak()
        self._label = label
        self._event_log = EventLog(label, self.clipper.metrics()["steps"])

    def take_peak(self) -> dict[str, float]:
        """Wait for the device, and return the largest norm since the last call as metrics."""
        peak = self.runtime.take_peak()
        return {} if peak is None else {"peak_norm": peak[0], "peak_step": peak[1]}

    def log_events(self, logged_elsewhere: Container[int], *, is_last: bool) -> None:
        if self._event_log is not None and self.runtime.resolved_rule.is_monitor:
            self._event_log.log_new(self.runtime.recording(), logged_elsewhere)
            if is_last:
                self._event_log.log_omitted_count()

    def add_label(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        return {f"{self._label}/{name}": value for name, value in metrics.items()}


class ClipCallbackBase:
    """The base of both trainers' `ClipCallback`.

    Users' pickles hold the attributes of this class and of its subclasses, so those keep their
    names. An attribute that earlier pickles lack has a default in its class.
    """

    _on_event: OnEvent | None = None
    _first_label = "clip"
    """The prefix of the metrics. A second callback of the same kind adds a number to it."""

    def __init__(self, rule: Rule | Clipper | str | None, on_event: OnEvent | None) -> None:
        clipper = rule if isinstance(rule, Clipper) else Clipper(parse_callback_rule(rule))
        get_runtime(clipper).check_on_event(on_event)
        self._clipper = clipper
        self._on_event = on_event
        self._label = self._first_label
        self._logged = [LoggedClipper(clipper)]
        """A clipper for each optimizer. The first is always `_clipper`."""
        self._patches: list[Undo] = []
        """The functions that undo what the callback changes in the trainer while that trains."""

    @property
    def max_skipped_steps(self) -> int | None:
        """The number of skipped steps in a row that raises `FloatingPointError`, or None.

        The default is 100.
        """
        return self._clipper.max_skipped_steps

    @max_skipped_steps.setter
    def max_skipped_steps(self, count: int | None) -> None:
        for each in self._logged:
            each.clipper.max_skipped_steps = count

    def metrics(self) -> dict[str, Any]:
        """Return the metrics, as `Clipper.metrics` does."""
        return self._clipper.metrics()

    def events(self) -> list[dict[str, Any]]:
        """Return the monitor's events, as `Clipper.events` does."""
        return self._clipper.events()

    def state_dict(self) -> dict[str, Any]:
        """Return the history and the counts, as `Clipper.state_dict` does."""
        return self._clipper.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from saved state, as `Clipper.load_state_dict` does."""
        self._clipper.load_state_dict(state_dict)

    def reset(self) -> None:
        """Forget the history and the counts."""
        for each in self._logged:
            each.clipper.reset()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._clipper.rule!r})"

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_patches": []}
        # Pickles hold the bare clippers, under this name.
        state["_watches"] = [each.clipper for each in state.pop("_logged")]
        return state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, _patches=[])
        clippers = vars(self).pop("_watches", [self._clipper])  # Release 0.1 had only that one.
        self._logged = [LoggedClipper(clipper) for clipper in clippers]

    def _choose_label(self, callbacks: Sequence[object]) -> None:
        label = self._first_label
        alike = [each for each in callbacks if getattr(each, "_first_label", None) == label]
        number = alike.index(self) + 1 if self in alike else 1
        self._label = label if number == 1 else f"{label}_{number}"

    def _select_metrics(self, metrics: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return those of one clipper's metrics that the trainer's loggers get."""
        return metrics

    def _repairs_buffers(self) -> bool:
        """Return whether the callback has to repair the buffers itself, because no guard does."""
        return True

    def _steps_logged_elsewhere(self) -> Container[int]:
        """Return the steps whose events need no line in the log."""
        return ()

    def _detach(self) -> None:
        for each in self._logged:
            each.detach()
        undo_all(self._patches)

    def _log_events(self, *, is_first_rank: bool, is_last: bool = False) -> None:
        if is_first_rank:
            for each in self._logged:
                each.log_events(self._steps_logged_elsewhere(), is_last=is_last)


class GuardCallbackBase(ClipCallbackBase):
    """The base of both trainers' `GuardCallback`. It goes before the trainer's `ClipCallback`."""

    _first_label = "guard"

    def __init__(
        self,
        rule: Rule | Clipper | str | None = None,
        *,
        recover: Recovery | bool = True,
        limit_rate: bool = True,
        stacked: str | Sequence[str] = (),
        on_event: OnEvent | None = None,
    ) -> None:
        clipper = make_guard_clipper(rule, stacked)
        super().__init__(clipper, on_event=on_event)
        settings = GuardSettings.from_arguments(recover, limit_rate)
        self._guard = GuardLifecycle(clipper, settings, on_event, has_own_rule=rule is not None)

    def metrics(self) -> dict[str, Any]:
        """Return the metrics, as `Guard.metrics` does."""
        return self._guard.log.metrics(super().metrics())

    def events(self) -> list[dict[str, Any]]:
        """Return the events, as `Guard.events` does."""
        return self._guard.log.events(super().events())

    def report(self) -> str:
        """Return the report, as `Guard.report` does."""
        return report_as_text(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """Return the rule, its history and the record of rollbacks, as `Guard.state_dict` does."""
        return self._guard.state_dict(super().state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from saved state, as `Guard.load_state_dict` does."""
        self._guard.load_state_dict(state_dict, super().load_state_dict)

    def reset(self) -> None:
        """Forget the history, the counts and the rollbacks."""
        super().reset()
        self._guard.restart(GuardLog())

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        guard = state.pop("_guard")
        log = guard.log.dump()
        # Pickles hold plain data under this name, and so name no private class.
        state["_guardian"] = {
            "recover": guard.settings.recovery or False,
            "limit_rate": guard.settings.limits_lr,
            "has_own_rule": guard.has_own_rule,
            "record": log["recovery"],
            "journal": log["journal"],
        }
        return state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        super().__setstate__(state)
        saved = vars(self).pop("_guardian")
        settings = GuardSettings.from_arguments(saved["recover"], saved.get("limit_rate", True))
        self._guard = GuardLifecycle(
            self._clipper, settings, self._on_event, has_own_rule=saved["has_own_rule"]
        )
        self._guard.log = GuardLog.load(saved["record"], saved["journal"])

    def _start_guarding(self, *, watches_inputs: bool) -> None:
        """Start the guard, once the clippers are attached."""
        self._guard.stop()
        attachment = self._logged[0].attachment
        if len(self._logged) == 1 and attachment is not None:
            self._guard.start(attachment, watches_inputs=watches_inputs)
            return
        for logged in self._logged:
            if logged.attachment is not None:
                self._guard.choose_default_rule(logged.attachment)
        if self._guard.settings.recovery is not None:
            warn(
                "each of several optimizers may have a loss of its own, as in a GAN, and the "
                "callback follows only one: recovery is off, and steps are still clipped and "
                "bounded. To recover, use Guard in place of the callback"
            )

    def _select_metrics(self, metrics: Mapping[str, Any]) -> Mapping[str, Any]:
        metrics = self._guard.log.metrics(metrics)
        return {new: metrics[name] for name, new in _GUARD_METRICS.items() if name in metrics}

    def _repairs_buffers(self) -> bool:
        return len(self._logged) > 1 and self._guard.settings.recovery is not None

    def _steps_logged_elsewhere(self) -> Container[int]:
        return {each.step for each in self._guard.log.nonfinite_steps}

    def _detach(self) -> None:
        try:
            self._guard.stop()
        finally:
            super()._detach()


def warn_of_trainer_clipping(setting: str, value: float | None, off: str) -> None:
    if value is not None and value > 0:
        warn(
            f"the trainer's {setting}={value} clips first, and hides spikes from clipcore: "
            f"set {setting}={off}"
        )
