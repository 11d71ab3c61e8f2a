"""What the trainers' callbacks share: they attach a clipper to each of the trainer's optimizers."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from clipcore import Rule
from clipcore._adapter import EventLog, rule_for_callback, warn
from clipcore_torch._attach import Handle
from clipcore_torch._clipper import Clipper
from clipcore_torch._deepspeed._engine import EngineAttachment


class Watch:
    """One clipper on one optimizer, and its logs."""

    def __init__(self, clipper: Clipper) -> None:
        self.clipper = clipper
        self.handle: Handle | None = None
        self.attached_to: object = None
        self.label = "clip"
        self._event_log: EventLog | None = None

    def attach(self, target: Any, model: nn.Module) -> None:
        self.detach()
        self.handle, self.attached_to = self.clipper.attach(target, model), target
        if isinstance(self.handle, EngineAttachment):
            self.handle._restores = False

    def detach(self) -> None:
        if self.handle is not None:
            self.handle.remove()
            self.handle = self.attached_to = None

    def begin_logs(self, label: str) -> None:
        """Once a checkpoint is loaded, since what that holds has been logged before."""
        self.clipper._take_peak()
        self.label, self._event_log = label, EventLog(label, self.clipper.metrics()["steps"])

    def peak(self) -> dict[str, float]:
        """Since the last call. It waits for the device."""
        peak = self.clipper._take_peak()
        return {} if peak is None else {"peak_norm": peak[0], "peak_step": peak[1]}

    def log_events(self, *, is_last: bool) -> None:
        if self._event_log is not None and self.clipper._needs.record:
            self._event_log.tell(self.clipper._recording())
            if is_last:
                self._event_log.tell_of_the_rest()

    def labelled(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        return {f"{self.label}/{name}": value for name, value in metrics.items()}


class AttachingCallback:
    def __init__(self, rule: Rule | Clipper | str | None = None) -> None:
        self._clipper = rule if isinstance(rule, Clipper) else Clipper(rule_for_callback(rule))
        self._watches = [Watch(self._clipper)]
        """One for each optimizer. The first always has `_clipper`."""
        self._label = "clip"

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
        for watch in self._watches:
            watch.clipper.reset()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._clipper.rule!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_watches": [watch.clipper for watch in self._watches]}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        clippers = state.get("_watches", [state["_clipper"]])  # Release 0.1 had only that.
        vars(self).update(state, _watches=[Watch(clipper) for clipper in clippers])

    def _find_label(self, callbacks: Sequence[object]) -> None:
        ours = [callback for callback in callbacks if isinstance(callback, AttachingCallback)]
        number = ours.index(self) + 1 if self in ours else 1
        self._label = "clip" if number == 1 else f"clip_{number}"

    def _detach(self) -> None:
        for watch in self._watches:
            watch.detach()

    def _log_events(self, *, is_first_rank: bool, is_last: bool = False) -> None:
        for watch in self._watches if is_first_rank else ():
            watch.log_events(is_last=is_last)


def warn_of_own_clipping(setting: str, value: float | None, off: str) -> None:
    if value is not None and value > 0:
        warn(
            f"the trainer's {setting}={value} clips first, and hides spikes from clipcore: "
            f"set {setting}={off}"
        )
