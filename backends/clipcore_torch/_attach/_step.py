"""The life of one step: begin, decide, run or skip the optimizer, bound its update, end."""

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from clipcore_torch._attach._attachment import Attachment
from clipcore_torch._attach._bounding import UpdateBound
from clipcore_torch._attach._patching import Undo, undo_all

F = TypeVar("F", bound=Callable[..., object])

never_compiled = cast(Callable[[F], F], torch.compiler.disable)
"""A step waits for the device and patches objects, so `torch.compile` has to leave it alone."""
compiled_only_inside = cast(
    Callable[[F], F], functools.partial(torch.compiler.disable, recursive=False)
)
"""For the functions on the way to the optimizer's own step, which should still be compiled."""


class StepOutcome(NamedTuple):
    """How a step ended. There is no third way, apart from an exception."""

    is_skipped: bool
    result: object
    """What the caller of `step` gets."""


class _Skipped(BaseException):
    """Ends the optimizer's `step` early, also from inside a closure or a hook."""


class Step(abc.ABC):
    """One step of an optimizer or an engine. A subclass supplies the few calls to that.

    Making one begins it, and `run` does the rest. Where only hooks see the optimizer's step, they
    call `decide` and `end` themselves.
    """

    def __init__(self, attachments: Sequence[Attachment]) -> None:
        self.attachments = list(attachments)
        self.is_decided = False
        self.is_skipped = False
        self.can_stop = False
        """Whether `run` is on the stack, so that a skip can leave out the optimizer's step."""
        self.bounds: list[UpdateBound] = []
        self.patches: list[Undo] = []
        """Changes to the optimizer and the parameters that last until the step ends."""

    @abc.abstractmethod
    def _run_optimizer(self) -> object:
        """Step. Call `decide` once the gradients are final, and `copy_weights` before they move."""

    @abc.abstractmethod
    def _skip_optimizer(self) -> object:
        """Do what has to be done even in a step that moves nothing."""

    @abc.abstractmethod
    def _unscaled_gradients(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, the gradients have no loss scale."""

    @abc.abstractmethod
    def _optimizers(self) -> Sequence[Optimizer]:
        """The ordinary ones that this step runs."""

    @abc.abstractmethod
    def _clip(self, attachment: Attachment) -> bool:
        """Let one clipper work on the gradients. Returns whether it skips the step."""

    @compiled_only_inside
    def run(self) -> StepOutcome:
        self.can_stop = True
        try:
            try:
                result = self._run_optimizer()
            except _Skipped:
                result = self._skip_optimizer()
            self.end()
        except BaseException:
            # Also if the exception is a Ctrl-C inside `end`, which goes on where it was stopped.
            self.end()
            raise
        return StepOutcome(self.is_skipped, result)

    def decide(self, attachments: Sequence[Attachment]) -> None:
        """Clip, and settle whether the optimizer steps. Under `run`, a skip does not return."""
        self.is_decided = True
        with self._unscaled_gradients():
            for attachment in attachments:
                self.is_skipped |= self._clip(attachment)
        if not self.is_skipped:
            for supervisor in filter(None, [attachment.supervisor for attachment in attachments]):
                supervisor.around_update(self._optimizers(), self.patches)
            self.bounds += filter(None, [attachment.bound() for attachment in attachments])
        elif self.can_stop:
            raise _Skipped

    def copy_weights(self, params: list[Tensor], *, only_with_gradients: bool = False) -> None:
        for bound in self.bounds:
            bound.copy_weights(params, only_with_gradients=only_with_gradients)

    def bound_update(self) -> None:
        """Bound what the optimizer has done since `copy_weights`."""
        for bound in self.bounds:
            bound.apply()

    @never_compiled
    def end(self) -> None:
        """Bound what is left, and let each clipper count the update if its round is over.

        It runs after an exception too, since the optimizer may have moved some weights.
        """
        undo_all(self.patches)
        self.bound_update()
        self.bounds = []
        for attachment in self.attachments:
            attachment.end_step()
