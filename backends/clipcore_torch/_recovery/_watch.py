"""A guard's part in each step: it takes the readings, and hands them to those who act on them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from clipcore._adapter import Gradients, Journal, Notices, Signs
from clipcore_torch._attach._patching import Undo, undo_all
from clipcore_torch._attach._supervisor import Supervisor
from clipcore_torch._compute._kernels import is_capturing
from clipcore_torch._compute._ops import without_numpy_warnings
from clipcore_torch._origin._calls import Calls
from clipcore_torch._origin._inspector import Evidence
from clipcore_torch._params._tensors import StepTensors
from clipcore_torch._recovery import _internals
from clipcore_torch._recovery._chronicler import Chronicler
from clipcore_torch._recovery._hooks import OutputLosses, hook_into, watch_calls
from clipcore_torch._recovery._readings import SignsOnTheirWay
from clipcore_torch._recovery._recoverer import Recoverer
from clipcore_torch._recovery._trained import Trained
from clipcore_torch._runtime._runtime import OnEvent, Runtime


class _Unread(NamedTuple):
    read: Callable[[], Signs]
    step: int
    evidence: Evidence | None
    """None once the chronicler has seen the step, or if the weights were on trial."""


class Watch(Supervisor):
    """One stretch of a run, from a start or a resume.

    Without a recoverer, each rank keeps its readings to itself.
    """

    def __init__(
        self,
        runtime: Runtime,
        trained: Trained,
        recoverer: Recoverer | None,
        journal: Journal,
        on_event: OnEvent | None,
    ) -> None:
        self.recoverer = recoverer
        self.chronicler = Chronicler(runtime, trained, journal, on_event)
        self._runtime = runtime
        self._trained = trained
        self._waits_anyway = on_event is not None
        self._step: int = runtime.metrics()["steps"]
        self._device = trained.device()
        self._output_losses: OutputLosses | None = None
        self._calls = Calls()
        self._hooks: list[Undo] = []
        self._notices = Notices()
        self._is_joining = False
        self._under_way: tuple[Signs, Evidence] | None = None
        self._unread: _Unread | None = None

    def watch_the_model(self) -> None:
        """For a loop that gives no notice of its forward passes, and perhaps no loss."""
        self._output_losses = OutputLosses(self._device)
        self._hooks += hook_into(self._trained.model, self.before_forward, self._output_losses)

    def watch_the_inputs(self) -> None:
        """Each call of the model then counts as a micro-batch."""
        self._hooks += watch_calls(self._trained.model, self._note_call_of_model)

    def note_call(self, function: Callable[..., object] | None, inputs: Any) -> None:
        if not is_capturing(self._device):
            self._calls.add(function, inputs, self._device)

    def before_forward(self) -> None:
        self._is_joining |= _internals.is_joining(_internals.running_ddp())
        if self.recoverer is not None:
            self.recoverer.before_forward()

    def close(self) -> None:
        if self.recoverer is not None:
            self.recoverer.close()
        undo_all(self._hooks)

    # A step

    def begin(self, tensors: StepTensors | None, closure_loss: object) -> bool:
        if tensors is not None:
            self._device = tensors.device
        if is_capturing(self._device):
            if self.recoverer is None:
                return False
            raise RuntimeError(
                "a CUDA graph cannot hold a step that may go back: pass recover=False"
            )
        self._stop_recovery_under_join()
        is_trial = self.recoverer is not None and self.recoverer.begin(self._step, tensors)
        signs = Signs(*self._total_and_count_of_losses(closure_loss), rate=self._trained.rate())
        if tensors is None:
            signs = signs._replace(has_bad_gradients=1.0, was_dropped=1.0)
        else:
            self._step += 1
        if tensors is not None and is_trial:
            signs = signs._replace(has_bad_gradients=_are_bad(tensors))
        self._under_way = signs, self._evidence(was_dropped=tensors is None)
        return is_trial

    def around_update(self, optimizers: Sequence[Optimizer], undos: list[Undo]) -> None:
        if self.recoverer is not None:
            self.recoverer.around_update(optimizers, undos)

    def end(self, skip: bool | Tensor, *, was_clipped: bool) -> None:
        recoverer = self.recoverer
        under_way = self._under_way
        is_trial = recoverer is not None and recoverer.is_trial_due
        self.chronicler.tidy_up()
        if recoverer is not None and (under_way is not None or not is_trial):
            recoverer.show_own_weights()
        if under_way is None:
            return
        self._under_way = None
        self._runtime.losses.forget()
        signs, evidence = under_way
        if was_clipped and not is_trial:
            signs = signs._replace(**self._runtime.signs_of_last_step())
        signs = signs._replace(share_far_over=self._runtime.share_far_over(), was_skipped=skip)
        if recoverer is not None:
            signs = recoverer.with_own_signs(signs, skip)
        late = self._exchange(signs, None if is_trial else evidence, skip)
        try:
            self.chronicler.tell_of_events()
        finally:  # The policy counts on an answer for every step, whatever `on_event` raises.
            if recoverer is not None:
                recoverer.obey(self._step, late)

    def _exchange(
        self, signs: Signs, evidence: Evidence | None, skip: bool | Tensor
    ) -> Signs | None:
        """Send this step's signs on their way, and return the last step's."""
        with torch.no_grad():
            sent = SignsOnTheirWay(signs, self._device, is_shared=self.recoverer is not None)
        # A step that the host knows to be skipped has nothing queued behind it.
        is_at_hand = self._device.type == "cpu" or skip is True or self._waits_anyway
        earlier = self._unread
        self._unread = _Unread(sent.read, self._step, None if is_at_hand else evidence)
        late = None if earlier is None else earlier.read()
        if earlier is not None and earlier.evidence is not None and late is not None:
            late = self._chronicle(earlier.step, late, earlier.evidence._replace(is_late=True))
        if is_at_hand and evidence is not None:
            seen = self._chronicle(self._step, sent.read(), evidence)
            self._unread = _Unread(lambda: seen, self._step, None)
        return late

    def _chronicle(self, step: int, signs: Signs, evidence: Evidence) -> Signs:
        is_shared = self.recoverer is not None
        return self.chronicler.see(step, signs, evidence, self._device, is_shared=is_shared)

    def _evidence(self, *, was_dropped: bool) -> Evidence:
        return Evidence(
            self._calls.take(),
            self._runtime.losses.observed(),
            has_loss_scale=was_dropped or self._trained.has_loss_scale(),
            keeps_bad_gradients=self._runtime.policy.on_bad_step == "keep",
        )

    def _note_call_of_model(self, inputs: Any) -> None:
        self.note_call(self.chronicler.inspector.model.forward, inputs)

    def _total_and_count_of_losses(self, closure_loss: object) -> tuple[Tensor | float, float]:
        losses = self._runtime.losses
        from_outputs = self._output_losses and self._output_losses.take_mean()
        losses.observe_if_none(closure_loss)
        losses.observe_if_none(from_outputs)
        return losses.total_and_count()

    def _stop_recovery_under_join(self) -> None:
        is_joining = self._is_joining or _internals.is_joining(self._trained.model)
        if is_joining and self.recoverer is not None:
            self.recoverer.close()
            self.recoverer = None
            self._notices.warn_once(
                "join",
                "under DDP's join the ranks take different numbers of steps, so they cannot go "
                "back together: recovery is off, and steps are still clipped and bounded",
            )


def _are_bad(tensors: StepTensors) -> Tensor:
    """For a step on trial, whose gradients the clipper must not learn from, and so never sees."""
    with torch.no_grad(), without_numpy_warnings(tensors.ops):
        return ~torch.as_tensor(Gradients(tensors.ops, tensors.grads).total(None, 2.0)).isfinite()
