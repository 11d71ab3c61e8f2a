"""The guard for PyTorch. `_supervisor` is its part in a step, and `_backend` serves the core."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from clipcore import Recovery, Rule
from clipcore._guard._log import rule_for_guard
from clipcore._guard._settings import GuardSettings
from clipcore_torch._clipper import Clipper, with_settings_of
from clipcore_torch._guard._runtime import GuardRuntime
from clipcore_torch._guard._supervisor import GuardSupervisor
from clipcore_torch._integrations._attaching import attach
from clipcore_torch._runtime._base import runtime_of
from clipcore_torch._runtime._runtime import OnEvent


class Guard:
    """Clips spikes, bounds updates, and rolls a failing run back to a healthy state.

    It works inside every `optimizer.step()` until `remove()`. In a distributed run, every rank
    needs one.

    Args:
        optimizer: An optimizer, a list of them, or a DeepSpeed engine.
        model: It gives the parameters their names, and holds the buffers.
        rule: Any rule, or its text. It gets a `monitor` if it has none. The default is
            `step_guard()`, and may improve between releases. A `Clipper` lends its
            rule, its history and its settings.
        recover: A `clipcore.Recovery`, or whether to use the default one.
        limit_rate: Whether to lower a learning rate that is far too high. Pass False for range
            tests and sweeps.
        stacked: Name patterns of tensors whose first axis counts experts or layers. Each slice is
            then a tensor of its own, named as in `experts.w[3]`.
        on_event: It is called with each event, on every rank. The host then waits for the device
            at every step.

    >>> import torch, clipcore_torch
    >>> model = torch.nn.Linear(1, 1)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> guard = clipcore_torch.Guard(optimizer, model)
    >>> loss = model(torch.ones(1)).square().sum()
    >>> guard.observe_loss(loss), loss.backward(), optimizer.step()
    (None, None, None)
    >>> guard.metrics()["steps"], guard.metrics()["rollbacks"]
    (1, 0)
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | nn.Module,
        model: nn.Module,
        rule: Rule | Clipper | str | None = None,
        *,
        recover: Recovery | bool = True,
        limit_rate: bool = True,
        stacked: str | Sequence[str] = (),
        on_event: OnEvent | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        self._clipper = clipper = clipper_for_guard(rule, stacked)
        runtime_of(clipper).check_on_event(on_event)
        settings = GuardSettings.checked(recover, limit_rate)
        self._guard = GuardRuntime(clipper, settings, on_event, has_own_rule=rule is not None)
        self._attachment = attach(clipper, optimizer, model, on_event, saved_by=self)
        try:
            self._guard.start(self._attachment, _hook_into_the_model)
        except BaseException:
            self._attachment.remove()
            raise

    @property
    def max_skipped_steps(self) -> int | None:
        """How many skipped steps in a row raise `FloatingPointError`: 100, or None for no limit."""
        return self._clipper.max_skipped_steps

    @max_skipped_steps.setter
    def max_skipped_steps(self, count: int | None) -> None:
        self._clipper.max_skipped_steps = count

    def observe_loss(self, loss: Tensor | float) -> None:
        """Call it once for each micro-batch, with the unscaled loss, before the backward pass.

        It is not needed if the model's output has a `loss`, if `step` gets a closure that returns
        one, or with DeepSpeed. It waits for the device only if more losses come than the last step
        had, as in a loop that skips the step after a NaN loss.
        """
        self._clipper.observe_loss(loss)
        if (supervisor := self._guard.supervisor) is not None:
            supervisor.note_loss(loss)

    def metrics(self) -> dict[str, Any]:
        """Those of `Clipper.metrics`, the count of `rollbacks`, and the `rate_factor`."""
        return self._guard.log.metrics(self._clipper.metrics())

    def events(self) -> list[dict[str, Any]]:
        """Spikes, steps with NaN or inf, rises of the loss and rollbacks, the oldest first."""
        return self._guard.log.events(self._clipper.events())

    def report(self) -> str:
        """What `clipcore report` prints: what happened, what was done, and what to change."""
        return self._guard.report(self._clipper.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """The rule, its history and the record of rollbacks, as plain JSON data. No snapshots."""
        return self._guard.state_dict(self._clipper.state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from saved state, or raise `StateError` and change nothing.

        A guard that was given no rule takes the saved one. It drops its snapshots, and trusts the
        weights that its next step finds.
        """
        self._guard.load_state_dict(state_dict, self._clipper.load_state_dict)

    def remove(self) -> None:
        """Roll back any NaN or inf, stop guarding, and free the snapshots. The events stay."""
        try:
            self._guard.stop()
        finally:
            self._attachment.remove()

    def __repr__(self) -> str:
        return f"Guard({self._clipper.rule!r}, {self._guard.settings.as_arguments()})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a guard cannot be pickled or copied: save its state_dict() instead")


def _hook_into_the_model(supervisor: GuardSupervisor) -> None:
    supervisor.watch_the_losses()
    supervisor.watch_the_inputs()


def clipper_for_guard(given: Rule | Clipper | str | None, stacked: str | Sequence[str]) -> Clipper:
    if not isinstance(given, Clipper):
        return Clipper(rule_for_guard(given), stacked=stacked)
    clipper = with_settings_of(given, rule_for_guard(given.rule), stacked)
    clipper.load_state_dict(given.state_dict())
    return clipper
