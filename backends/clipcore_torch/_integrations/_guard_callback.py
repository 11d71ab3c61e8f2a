"""What the trainers' guards add to their `ClipCallback`s."""

from collections.abc import Container, Mapping
from typing import Any

from clipcore._adapter import Journal, Record, warn
from clipcore_torch._integrations._attaching import trained_through
from clipcore_torch._integrations._callback import AttachingCallback
from clipcore_torch._recovery._guardian import Guardian
from clipcore_torch._recovery._watch import Watch

_LOGGED = {
    "norm": "grad_norm",
    "clipped_steps": "clipped_steps",
    "bounded_steps": "bounded_steps",
    "skipped_steps": "skipped_steps",
    "rollbacks": "rollbacks",
    "rate_factor": "rate_factor",
}


class GuardingCallback(AttachingCallback):
    """It stands before a `ClipCallback` among a class's bases."""

    _first_label = "guard"
    _guardian: Guardian

    def metrics(self) -> dict[str, Any]:
        """As `Guard.metrics`."""
        return self._guardian.metrics(super().metrics())

    def events(self) -> list[dict[str, Any]]:
        """As `Guard.events`."""
        return self._guardian.events(super().events())

    def report(self) -> str:
        """As `Guard.report`."""
        return self._guardian.report(super().state_dict())

    def state_dict(self) -> dict[str, Any]:
        """As `Guard.state_dict`."""
        return self._guardian.state_dict(super().state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """As `Guard.load_state_dict`."""
        self._guardian.load_state_dict(state_dict, super().load_state_dict)

    def reset(self) -> None:
        """Forget the history, the counts and the rollbacks."""
        super().reset()
        self._guardian.restart(Record(), Journal())

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_guardian": self._guardian.as_plain_data()}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        super().__setstate__(state)
        self._guardian = Guardian.from_plain_data(self._clipper, self._on_event, state["_guardian"])

    def _start_guarding(self) -> None:
        """Once the clippers are attached."""
        self._guardian.stop()
        attachment = self._logged[0].attachment
        if len(self._logged) == 1 and attachment is not None:
            self._guardian.start(*trained_through(attachment), self._set_up)
        elif self._guardian.settings is not None:
            warn(
                "each of several optimizers may have a loss of its own, as in a GAN, where a rise "
                "is no sign of damage: recovery is off, and steps are still clipped and bounded. "
                "If they share one loss, use Guard(optimizers, model) in place of the callback"
            )

    def _set_up(self, watch: Watch) -> None:
        """Add any hooks that it needs on the model."""

    def _before_forward(self) -> None:
        if self._guardian.watch is not None:
            self._guardian.watch.before_forward()

    def _show_own_weights(self) -> None:
        """Before the trainer can save or evaluate any that are on trial."""
        self._guardian.show_own_weights()

    def _steps_told_elsewhere(self) -> Container[int]:
        return {bad_step.step for bad_step in self._guardian.journal.bad_steps}

    def _for_the_log(self, metrics: Mapping[str, Any]) -> Mapping[str, Any]:
        every = self._guardian.metrics(metrics)
        return {shown: every[name] for name, shown in _LOGGED.items() if name in every}

    def _detach(self) -> None:
        self._guardian.stop()
        super()._detach()
