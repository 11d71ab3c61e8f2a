"""What `Guard` and the trainers' guards share: the settings and the log, which outlive a resume."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist

from clipcore._errors import warn
from clipcore._guard._log import GuardLog, SavedGuard
from clipcore._guard._settings import GuardSettings
from clipcore._guard._slots import prepare_folder
from clipcore._report import report_as_text
from clipcore_torch._attach._attachment import Attachment
from clipcore_torch._guard._peers import Peers, can_find_replicas, has_other_ranks
from clipcore_torch._guard._supervisor import GuardSupervisor
from clipcore_torch._guard._trained import Trained, trained_through
from clipcore_torch._runtime._base import BaseClipper, runtime_of
from clipcore_torch._runtime._runtime import OnEvent

AddHooks = Callable[[GuardSupervisor], None]


class _Run(NamedTuple):
    attachment: Attachment
    trained: Trained
    peers: Peers
    add_hooks: AddHooks
    on_event: OnEvent | None
    """What the attachment had before the guard's log took its place."""


class GuardRuntime:
    """Starts and stops a supervisor, and adds the guard's part to the state of a clipper."""

    def __init__(
        self,
        clipper: BaseClipper,
        settings: GuardSettings,
        on_event: OnEvent | None,
        *,
        has_own_rule: bool,
    ) -> None:
        self.settings = settings
        self.supervisor: GuardSupervisor | None = None
        self.log = GuardLog()
        self._runtime = runtime_of(clipper)
        self._on_event = on_event
        self._has_own_rule = has_own_rule
        self._run: _Run | None = None

    def start(self, attachment: Attachment, add_hooks: AddHooks) -> None:
        """Guard the attachment's steps. The weights of the next one are the first to be trusted."""
        self.stop()
        stepped, trained = trained_through(attachment)
        self._start(_Run(stepped, trained, Peers(trained.device()), add_hooks, stepped.on_event))

    def stop(self, *, restores: bool = True) -> None:
        """Free the snapshots. If it `restores`, it first uses them to remove any corruption."""
        supervisor, run = self.supervisor, self._run
        if supervisor is None or run is None:
            return
        try:
            supervisor.close(restores=restores)
        finally:
            run.attachment.supervisor = None
            run.attachment.on_event = run.on_event
            self.supervisor = self._run = None
            self._runtime.is_supervised = False
            self._runtime.losses.forget()

    def restart(self, log: GuardLog) -> None:
        """The weights have been replaced, or soon will be, so no earlier ones may come back."""
        run = self._run
        self.stop(restores=False)
        self.log = log
        if run is not None:
            self._start(run)

    def before_saving(self) -> None:
        if self.supervisor is not None:
            self.supervisor.before_saving()

    def report(self, of_clipper: object) -> str:
        return report_as_text(self.state_dict(of_clipper))

    def state_dict(self, of_clipper: object) -> dict[str, Any]:
        return SavedGuard(repr(self._runtime.rule), of_clipper, self.log).dump()

    def load_state_dict(self, state: object, load_clipper: Callable[[Any], None]) -> None:
        saved = SavedGuard.load(state)
        if not self._has_own_rule and saved.rule_text not in (None, repr(self._runtime.rule)):
            self._runtime.load_with_rule(saved.rule(), saved.first_clipper())
        load_clipper(saved.clipper)
        self.restart(saved.log)

    def as_plain_data(self) -> dict[str, Any]:
        """The form for a callback's pickle, which then names no private class."""
        saved = self.log.dump()
        return {
            "recover": self.settings.recovery or False,
            "limit_rate": self.settings.limits_rate,
            "has_own_rule": self._has_own_rule,
            "record": saved["recovery"],
            "journal": saved["journal"],
        }

    @staticmethod
    def from_plain_data(
        clipper: BaseClipper, on_event: OnEvent | None, data: Mapping[str, Any]
    ) -> "GuardRuntime":
        settings = GuardSettings.checked(data["recover"], data.get("limit_rate", True))
        guard = GuardRuntime(clipper, settings, on_event, has_own_rule=data["has_own_rule"])
        guard.log = GuardLog.load(data["record"], data["journal"])
        return guard

    def _start(self, run: _Run) -> None:
        settings = self.settings
        if settings.recovery is not None and (problem := run.trained.why_it_cannot_roll_back()):
            warn(f"{problem}: recovery is off, and steps are still clipped and bounded")
            settings = settings._replace(recovery=None)
        if settings.recovery is not None:
            prepare_folder(settings.recovery.folder)
        if not (run.trained.has_learning_rates() and can_find_replicas()):
            settings = settings._replace(limits_rate=False)
        self.log.on_event = self._on_event
        self.log.is_first_process = not has_other_ranks() or dist.get_rank() == 0
        self.supervisor = GuardSupervisor(self._runtime, run.trained, run.peers, settings, self.log)
        self._run = run
        run.add_hooks(self.supervisor)
        run.attachment.supervisor = self.supervisor
        if self._on_event is not None:
            run.attachment.on_event = self.log.add_monitor_event
        self._runtime.is_supervised = True
