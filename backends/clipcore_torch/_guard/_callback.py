"""What the trainers' guards add to their `ClipCallback`s."""

from collections.abc import Container, Mapping
from typing import Any

from clipcore._errors import warn
from clipcore._guard._log import GuardLog
from clipcore_torch._attach._patching import Undo, undo_all
from clipcore_torch._guard._runtime import GuardRuntime
from clipcore_torch._guard._supervisor import GuardSupervisor
from clipcore_torch._integrations._callback import AttachingCallback

_LOGGED = {
    "norm": "grad_norm",
    "peak_norm": "peak_grad_norm",
    "clipped_steps": "clipped_steps",
    "bounded_steps": "bounded_steps",
    "skipped_steps": "skipped_steps",
    "rollbacks": "rollbacks",
    "rate_factor": "rate_factor",
}


class GuardingCallback(AttachingCallback):
    """A base class that goes before a `ClipCallback`, and makes a guard of it."""

    _first_label = "guard"
    _guard: GuardRuntime
    _patches: list[Undo]
    """What the callback has changed in the trainer while that trains."""

    def metrics(self) -> dict[str, Any]:
        """As `Guard.metrics`."""
        return self._guard.log.metrics(super().metrics())

    def events(self) -> list[dict[str, Any]]:
        """As `Guard.events`."""
        return self._guard.log.events(super().events())

    def report(self) -> str:
        """As `Guard.report`."""
        return self._guard.report(super().state_dict())

    def state_dict(self) -> dict[str, Any]:
        """As `Guard.state_dict`."""
        return self._guard.state_dict(super().state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """As `Guard.load_state_dict`."""
        self._guard.load_state_dict(state_dict, super().load_state_dict)

    def reset(self) -> None:
        """Forget the history, the counts and the rollbacks."""
        super().reset()
        self._guard.restart(GuardLog())

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_patches": []}
        state["_guardian"] = state.pop("_guard").as_plain_data()  # The name in users' pickles.
        return state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        super().__setstate__({**state, "_patches": []})
        saved = vars(self).pop("_guardian")
        self._guard = GuardRuntime.from_plain_data(self._clipper, self._on_event, saved)

    def _start_guarding(self) -> None:
        """Call it once the clippers are attached."""
        self._guard.stop()
        attachment = self._logged[0].attachment
        if len(self._logged) == 1 and attachment is not None:
            self._guard.start(attachment, self._add_hooks)
        elif self._guard.settings.recovery is not None:
            warn(
                "each of several optimizers may have a loss of its own, as in a GAN, and the "
                "callback follows only one: recovery is off, and steps are still clipped and "
                "bounded. To recover, use Guard in place of the callback"
            )

    def _add_hooks(self, supervisor: GuardSupervisor) -> None:
        """Add any hooks that the supervisor needs on the model."""

    def _repairs_buffers(self) -> bool:
        return len(self._logged) > 1 and self._guard.settings.recovery is not None

    def _steps_told_elsewhere(self) -> Container[int]:
        return {bad_step.step for bad_step in self._guard.log.bad_steps}

    def _for_the_log(self, metrics: Mapping[str, Any]) -> Mapping[str, Any]:
        every = self._guard.log.metrics(metrics)
        return {shown: every[name] for name, shown in _LOGGED.items() if name in every}

    def _detach(self) -> None:
        try:
            self._guard.stop()
        finally:
            super()._detach()
            undo_all(self._patches)
