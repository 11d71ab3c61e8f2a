"""What `Guard` and the trainers' guards share: recovery's settings and record, beside a clipper."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from clipcore import Recovery
from clipcore._adapter import (
    Journal,
    Record,
    SavedGuard,
    checked_recovery,
    guards_events,
    guards_metrics,
    prepare_folder,
    report_as_text,
    warn,
)
from clipcore_torch._attach._attachment import Attachment
from clipcore_torch._recovery._recoverer import Recoverer
from clipcore_torch._recovery._trained import Trained
from clipcore_torch._recovery._watch import Watch
from clipcore_torch._runtime._base import BaseClipper, runtime_of
from clipcore_torch._runtime._runtime import OnEvent


class _Run(NamedTuple):
    attachment: Attachment
    trained: Trained
    set_up: Callable[[Watch], None]
    on_event: OnEvent | None
    """As the attachment had it."""


class Guardian:
    """It adds its own part to the metrics, events and state that it is handed."""

    def __init__(
        self, clipper: BaseClipper, recover: object, on_event: OnEvent | None, *, has_own_rule: bool
    ) -> None:
        self.settings: Recovery | None = checked_recovery(recover)
        self.watch: Watch | None = None
        self.journal = Journal()
        self._recoverer: Recoverer | None = None
        self._runtime = runtime_of(clipper)
        self._on_event = on_event
        self._has_own_rule = has_own_rule
        self._record = Record()
        self._run: _Run | None = None

    @property
    def record(self) -> Record:
        return self._record if self._recoverer is None else self._recoverer.record

    def start(
        self, attachment: Attachment, trained: Trained, set_up: Callable[[Watch], None]
    ) -> None:
        """The weights of the next step are the first to be trusted. `set_up` adds hooks."""
        self.stop()
        self._recoverer = self._recoverer_of(trained)
        self._run = _Run(attachment, trained, set_up, attachment.on_event)
        self.watch = Watch(self._runtime, trained, self._recoverer, self.journal, self._on_event)
        set_up(self.watch)
        attachment.supervisor = self.watch
        if self._on_event is not None:
            attachment.on_event = self.watch.chronicler.on_monitors_event
        self._runtime.is_supervised = True

    def stop(self) -> None:
        if self.watch is not None and self._run is not None:
            self.watch.close()
            self._record = self.record
            self._run.attachment.supervisor = None
            self._run.attachment.on_event = self._run.on_event
            self.watch = self._recoverer = self._run = None
            self._runtime.is_supervised = False
            self._runtime.losses.forget()

    def show_own_weights(self) -> None:
        if self._recoverer is not None:
            self._recoverer.show_own_weights()

    def metrics(self, of_clipper: Mapping[str, Any]) -> dict[str, Any]:
        return guards_metrics(of_clipper, self._without_clipper())

    def events(self, of_clipper: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return guards_events(of_clipper, self._without_clipper())

    def report(self, of_clipper: object) -> str:
        return report_as_text(self.state_dict(of_clipper))

    def state_dict(self, of_clipper: object) -> dict[str, Any]:
        return SavedGuard(repr(self._runtime.rule), of_clipper, self.record, self.journal).dump()

    def load_state_dict(self, state: object, load_clipper: Callable[[Any], None]) -> None:
        saved = SavedGuard.load(state)
        if not self._has_own_rule and saved.rule_text not in (None, repr(self._runtime.rule)):
            self._runtime.load_with_rule(saved.rule(), saved.first_clipper())
        load_clipper(saved.clipper)
        self.restart(saved.record, saved.journal)

    def as_plain_data(self) -> dict[str, Any]:
        """For a callback's pickle, which then names no private class."""
        own = {"recover": self.settings or False, "has_own_rule": self._has_own_rule}
        return {**own, "record": self.record.dump(), "journal": self.journal.dump()}

    @staticmethod
    def from_plain_data(
        clipper: BaseClipper, on_event: OnEvent | None, data: Mapping[str, Any]
    ) -> "Guardian":
        guardian = Guardian(clipper, data["recover"], on_event, has_own_rule=data["has_own_rule"])
        guardian.restart(Record.load(data["record"]), Journal.load(data["journal"]))
        return guardian

    def restart(self, record: Record, journal: Journal) -> None:
        """The weights have been replaced, or soon will be, so no earlier ones may come back."""
        run = self._run
        if self._recoverer is not None:
            self._recoverer.forget_own_weights()
        self.stop()
        self._record = record
        self.journal = journal
        if run is not None:
            self.start(run.attachment, run.trained, run.set_up)

    def _without_clipper(self) -> SavedGuard:
        return SavedGuard(None, None, self.record, self.journal)

    def _recoverer_of(self, trained: Trained) -> Recoverer | None:
        if self.settings is None:
            return None
        if (problem := trained.why_it_cannot_go_back()) is not None:
            warn(f"{problem}: recovery is off, and steps are still clipped and bounded")
            return None
        prepare_folder(self.settings.folder)
        return Recoverer(self._runtime, trained, self.settings, self._record, self._on_event)
