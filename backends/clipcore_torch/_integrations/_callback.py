"""What the trainers' callbacks share: they attach a clipper to each of the trainer's optimizers."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from torch import nn

from clipcore._engine._event_log import EventLog
from clipcore._errors import warn
from clipcore_torch._attach import target_for
from clipcore_torch._attach._attachment import Attachment
from clipcore_torch._attach._buffers import BufferRepair
from clipcore_torch._integrations._attaching import attach
from clipcore_torch._integrations._deepspeed._engine import EngineAttachment
from clipcore_torch._runtime._base import BaseClipper, runtime_of
from clipcore_torch._runtime._runtime import OnEvent


class LoggedClipper:
    """One of a callback's clippers: which optimizer it is on, and what it writes to the logs."""

    def __init__(self, clipper: BaseClipper) -> None:
        self.clipper = clipper
        self.runtime = runtime_of(clipper)
        self.attached_to: object = None
        self.attachment: Attachment | None = None
        self._buffers: BufferRepair | None = None
        self._label = "clip"
        self._event_log: EventLog | None = None

    def attach(self, optimizer: Any, model: nn.Module, on_event: OnEvent | None) -> None:
        self.detach()
        self.attachment = attach(self.clipper, optimizer, model, on_event, saved_by=None)
        self.attached_to = optimizer

    def repair_buffers_of(self, model: nn.Module) -> None:
        """From now on, let a step that is skipped leave no trace in the model's buffers."""
        if self.attachment is not None and self.runtime.policy.on_bad_step != "keep":
            self._buffers = self.attachment.stepped().supervisor = BufferRepair(model)

    def before_forward(self) -> None:
        if self._buffers is not None:
            self._buffers.before_forward()

    def join_running_step(self) -> None:
        """For an optimizer that was attached to when its step may have begun."""
        if self.attachment is not None and not isinstance(self.attachment, EngineAttachment):
            target_for(*self.attachment.optimizers).join_running_step(self.attachment)

    def detach(self) -> None:
        if self.attachment is not None:
            self.attachment.remove()
            self.attachment = self.attached_to = self._buffers = None

    def begin_logs(self, label: str) -> None:
        """Once a checkpoint is loaded, since what that holds has been logged before."""
        self.runtime.take_peak()
        self._label = label
        self._event_log = EventLog(label, self.clipper.metrics()["steps"])

    def peak(self) -> dict[str, float]:
        """Since the last call. It waits for the device."""
        peak = self.runtime.take_peak()
        return {} if peak is None else {"peak_norm": peak[0], "peak_step": peak[1]}

    def log_events(self, told_elsewhere: Container[int], *, is_last: bool) -> None:
        if self._event_log is not None and self.runtime.bound_rule.is_monitor:
            self._event_log.log_new(self.runtime.recording(), told_elsewhere)
            if is_last:
                self._event_log.log_count_of_the_rest()

    def labelled(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        return {f"{self._label}/{name}": value for name, value in metrics.items()}


class AttachingCallback:
    """The base of both callbacks. Users' pickles hold its attributes, and its subclasses'."""

    _on_event: OnEvent | None = None
    _first_label = "clip"

    def __init__(self, clipper: BaseClipper, on_event: OnEvent | None) -> None:
        runtime_of(clipper).check_on_event(on_event)
        self._clipper = clipper
        self._on_event = on_event
        self._logged = [LoggedClipper(clipper)]
        """One for each optimizer. The first always has `_clipper`."""
        self._label = self._first_label

    @property
    def max_skipped_steps(self) -> int | None:
        """How many skipped steps in a row raise `FloatingPointError`: 100, or None for no limit."""
        return self._clipper.max_skipped_steps

    @max_skipped_steps.setter
    def max_skipped_steps(self, count: int | None) -> None:
        for each in self._logged:
            each.clipper.max_skipped_steps = count

    def metrics(self) -> dict[str, Any]:
        """As `Clipper.metrics`."""
        return self._clipper.metrics()

    def events(self) -> list[dict[str, Any]]:
        """As `Clipper.events`."""
        return self._clipper.events()

    def state_dict(self) -> dict[str, Any]:
        """As `Clipper.state_dict`."""
        return self._clipper.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """As `Clipper.load_state_dict`."""
        self._clipper.load_state_dict(state_dict)

    def reset(self) -> None:
        """Forget the history and the counts."""
        for each in self._logged:
            each.clipper.reset()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._clipper.rule!r})"

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        state["_watches"] = [each.clipper for each in state.pop("_logged")]  # The saved name.
        return state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        clippers = vars(self).pop("_watches", [self._clipper])  # Release 0.1 had only that one.
        self._logged = [LoggedClipper(clipper) for clipper in clippers]

    def _find_label(self, callbacks: Sequence[object]) -> None:
        label = self._first_label
        ours = [each for each in callbacks if getattr(each, "_first_label", None) == label]
        number = ours.index(self) + 1 if self in ours else 1
        self._label = label if number == 1 else f"{label}_{number}"

    def _for_the_log(self, metrics: Mapping[str, Any]) -> Mapping[str, Any]:
        """From all of one clipper's metrics, to those that the trainer's loggers get."""
        return metrics

    def _repairs_buffers(self) -> bool:
        """Whether the callback has to do that itself, because no guard does."""
        return True

    def _steps_told_elsewhere(self) -> Container[int]:
        """Those whose events need no line in the log."""
        return ()

    def _detach(self) -> None:
        for each in self._logged:
            each.detach()

    def _log_events(self, *, is_first_rank: bool, is_last: bool = False) -> None:
        for each in self._logged if is_first_rank else ():
            each.log_events(self._steps_told_elsewhere(), is_last=is_last)


def warn_of_own_clipping(setting: str, value: float | None, off: str) -> None:
    if value is not None and value > 0:
        warn(
            f"the trainer's {setting}={value} clips first, and hides spikes from clipcore: "
            f"set {setting}={off}"
        )
