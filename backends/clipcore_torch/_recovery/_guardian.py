"""What `Guard` and the trainers' guards share: recovery's settings and record, beside a clipper."""

import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from clipcore import Recovery
from clipcore._adapter import Record, SavedGuard, checked_recovery, warn
from clipcore_torch._attach._attachment import Attachment
from clipcore_torch._recovery._recoverer import Recoverer
from clipcore_torch._recovery._trained import Trained
from clipcore_torch._runtime._base import BaseClipper, runtime_of
from clipcore_torch._runtime._runtime import OnEvent


class Guardian:
    """It adds its own part to the metrics, events and state that it is handed."""

    def __init__(
        self, clipper: BaseClipper, recover: object, on_event: OnEvent | None, *, has_own_rule: bool
    ) -> None:
        self.settings: Recovery | None = checked_recovery(recover)
        self.recoverer: Recoverer | None = None
        self._runtime = runtime_of(clipper)
        self._on_event = on_event
        self._has_own_rule = has_own_rule
        self._record = Record()
        self._run: tuple[Attachment, Trained, bool] | None = None

    @property
    def record(self) -> Record:
        return self._record if self.recoverer is None else self.recoverer.record

    def start(self, attachment: Attachment, trained: Trained, *, watches_model: bool) -> None:
        """The weights of the next step are the first to be trusted."""
        self.stop()
        if self.settings is None:
            return
        if (problem := trained.why_it_cannot_go_back()) is not None:
            warn(f"{problem}: recovery is off, and steps are still clipped and bounded")
            return
        if self.settings.folder is not None:
            _prepare(self.settings.folder)
        self._run = attachment, trained, watches_model
        recoverer = Recoverer(self._runtime, trained, self.settings, self._record, self._on_event)
        if watches_model:
            recoverer.watch_the_model()
        attachment.supervisor = self.recoverer = recoverer
        self._runtime.is_supervised = True

    def stop(self) -> None:
        if self.recoverer is not None and self._run is not None:
            self.recoverer.close()
            self._record = self.recoverer.record
            self._run[0].supervisor = None
            self.recoverer = self._run = None
            self._runtime.is_supervised = False
            self._runtime.losses.forget()

    def metrics(self, of_clipper: Mapping[str, Any]) -> dict[str, Any]:
        record = self.record
        return {**of_clipper, "rollbacks": record.rollbacks, "rate_factor": record.rate_factor}

    def events(self, of_clipper: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return sorted([*of_clipper, *map(dict, self.record.events)], key=lambda e: e["step"])

    def state_dict(self, of_clipper: object) -> dict[str, Any]:
        return SavedGuard(repr(self._runtime.rule), of_clipper, self.record).dump()

    def load_state_dict(self, state: object, load_clipper: Callable[[Any], None]) -> None:
        saved = SavedGuard.load(state)
        if not self._has_own_rule and saved.rule_text not in (None, repr(self._runtime.rule)):
            self._runtime.load_with_rule(saved.rule(), saved.first_clipper())
        load_clipper(saved.clipper)
        self.restart(saved.record)

    def as_plain_data(self) -> dict[str, Any]:
        """For a callback's pickle, which then names no private class."""
        own = {"recover": self.settings or False, "has_own_rule": self._has_own_rule}
        return {**own, "record": self.record.dump()}

    @staticmethod
    def from_plain_data(
        clipper: BaseClipper, on_event: OnEvent | None, data: Mapping[str, Any]
    ) -> "Guardian":
        guardian = Guardian(clipper, data["recover"], on_event, has_own_rule=data["has_own_rule"])
        guardian.restart(Record.load(data["record"]))
        return guardian

    def restart(self, record: Record) -> None:
        """The weights have been replaced, or soon will be, so no earlier ones may come back."""
        run = self._run
        if self.recoverer is not None:
            self.recoverer.forget_own_weights()
        self.stop()
        self._record = record
        if run is not None:
            self.start(run[0], run[1], watches_model=run[2])


def _prepare(folder: str | os.PathLike[str]) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"folder must be one that can be written to, but {error}") from None
