"""The tie between one clipper and what it clips: an optimizer, several, or an engine."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from clipcore._engine._policy import SCHEDULE_FREE_MESSAGE
from clipcore._errors import warn
from clipcore_torch._attach import _internals
from clipcore_torch._attach._bounding import UpdateBound
from clipcore_torch._attach._loss_scale import unscaled
from clipcore_torch._attach._optimizers import kernel_can_skip, params_of
from clipcore_torch._attach._patching import Undo, undo_all, wrap_method
from clipcore_torch._attach._supervisor import Supervisor
from clipcore_torch._compute._scratch import Scratch
from clipcore_torch._params._parameters import NamedParameters, named_by
from clipcore_torch._params._tensors import StepTensors
from clipcore_torch._runtime._base import BaseClipper, runtime_of
from clipcore_torch._runtime._runtime import OnEvent

TARGETS: "weakref.WeakValueDictionary[int, Target]" = weakref.WeakValueDictionary()
"""By the id of the optimizer or engine, which keeps its target alive through its wrapped `step`.

An attribute would not do: it would travel into the pickles and copies of some optimizers.
"""


class Target:
    """An optimizer or an engine whose `step` is wrapped, for as long as a clipper is attached."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        self.attachments: list[Attachment] = []
        """In the order in which they came, which is the order in which they clip."""
        self.patches: list[Undo] = []
        TARGETS[id(wrapped)] = self

    def attachment_of(self, clipper: BaseClipper) -> "Attachment | None":
        return next((each for each in self.attachments if each.clipper is clipper), None)

    def close(self) -> None:
        del TARGETS[id(self.wrapped)]
        undo_all(self.patches)


class Attachment:
    """One clipper on one or more targets.

    Several optimizers step in rounds: the first to step clips for all, and the rest follow its
    decision. A round ends when all have stepped, or when one steps again or has new gradients.
    With one optimizer, each step is a round.
    """

    def __init__(
        self,
        clipper: BaseClipper,
        targets: Sequence[Target],
        model: nn.Module | None,
        on_event: OnEvent | None,
    ) -> None:
        self.clipper = clipper
        self.runtime = runtime_of(clipper)
        self.targets = targets
        self.model = model
        self.on_event = on_event
        self.supervisor: Supervisor | None = None
        self.came_with_a_copy = False
        self._names: tuple[nn.Module, NamedParameters, NamedParameters] | None = None
        """The last step's model, and its parameters without and with their names."""
        self._waiting: dict[int, _ClippedGradients] = {}
        """By their ids, the optimizers that have yet to step in this round."""
        self._skip: bool | Tensor = False
        self._round: tuple[NamedParameters, StepTensors] | None = None
        self._bound: UpdateBound | None = None
        self._scratch = Scratch()
        self._late_check_up: tuple[StepTensors, Sequence[nn.Module], Sequence[Any]] | None = None
        self._scaler_patches: list[Undo] = []
        self._has_stepped_for_scaler = False
        self._has_bounded = False
        self._has_warned = False
        for target in targets:
            target.attachments.append(self)

    @property
    def optimizers(self) -> list[Optimizer]:
        return [target.wrapped for target in self.targets]

    def stepped(self) -> "Attachment":
        """The attachment that sees the steps. An engine may leave them to an ordinary optimizer."""
        return self

    def is_attached(self) -> bool:
        return self in self.targets[0].attachments

    def remove(self) -> None:
        for target in self.targets if self.is_attached() else ():
            target.attachments.remove(self)
            if not target.attachments:
                target.close()
        undo_all(self._scaler_patches)
        self._scratch.free()
        if self._waiting:  # Otherwise any round is that of a running step, which ends it.
            self._end_round()

    def decide(
        self, optimizer: Optimizer, own: NamedParameters, loss: object, *, is_skipped: bool
    ) -> bool | Tensor:
        """Whether `optimizer`, whose parameters are `own`, is to skip its step.

        Args:
            loss: What the step's closure returned, if it has one.
            is_skipped: Whether an earlier clipper skips it. Then this one must learn nothing.
        """
        clipped = self._waiting.pop(id(optimizer), None)
        if clipped is not None:
            if is_skipped or clipped.are_still_those_of(own.params):
                return self._skip
            self._warn_of_new_gradients()
        self._end_round()

        optimizers = self.optimizers
        others = [each for each in optimizers if each is not optimizer]
        found = self._with_names(params_of(*optimizers) if others else own)
        by_kernel = all(map(kernel_can_skip, optimizers))
        with unscaled(others, zeroes_bad_steps=self.runtime.policy.on_bad_step == "zero"):
            tensors = self.runtime.find_tensors(found)
            self.begin_round(tensors, loss)
            seen = tensors.without_gradients() if is_skipped else tensors
            skip = self.runtime.decide(seen, loss, self.on_event, kernel_can_skip=by_kernel)
        self.check_up(tensors, found.modules, optimizers)
        self._skip = is_skipped or skip
        if self.runtime.bound_rule.needs.update:
            self._round = found, tensors.without_gradients()
        for each in others:
            # After a skip none of their gradients is clipped, so one that steps begins a round.
            params = [] if is_skipped else params_of(each).params
            self._waiting[id(each)] = _ClippedGradients.of(params)
        return self._skip

    def begin_round(self, tensors: StepTensors, loss: object) -> None:
        self._has_stepped_for_scaler = True
        self._skip = True  # Until it is decided, which may raise.
        if self.supervisor is not None:
            self.supervisor.begin(tensors, loss)

    def check_up(
        self, tensors: StepTensors, modules: Sequence[nn.Module], optimizers: Sequence[Any]
    ) -> None:
        """With a supervisor it waits for the round's end, so as not to warn of what that mends."""
        if self.supervisor is None:
            self.runtime.check_up(tensors, modules, optimizers)
        else:
            self._late_check_up = tensors.without_gradients(), modules, optimizers

    def note_skip(self, skip: bool) -> None:
        self._skip = skip

    def watch_scaler(self, scaler: object) -> None:
        """It may drop this step without calling the optimizer, and then only its `update` tells."""
        if self.supervisor is not None and not self._scaler_patches:
            self.supervisor.note_scaler(scaler)
            self._has_stepped_for_scaler = False
            self._scaler_patches.append(wrap_method(scaler, "update", self._update_scaler))

    def bound(self) -> UpdateBound | None:
        """This round's, if the rule bounds updates. It starts at the first call."""
        checklist = self.runtime.checklist
        is_unchecked = checklist is not None and not (
            any(checklist.checked) or any(checklist.sampled)
        )
        if is_unchecked:
            self._scratch.free()
        elif self._bound is None and self.runtime.bound_rule.needs.update:
            if not self._has_bounded:
                self._has_bounded = True
                if any("ScheduleFree" in type(each).__name__ for each in self.optimizers):
                    warn(SCHEDULE_FREE_MESSAGE)
            self._bound = UpdateBound(self.runtime, self._stepped_tensors(), self._scratch)
        return self._bound

    def follow_replaced_weights(self) -> None:
        """An optimizer may give a parameter new memory, which a shard or a slice does not show."""
        if self._bound is not None and self._round is not None:
            found, tensors = self._round
            if tensors.ops.ranks.has_shards:
                self._bound.follow_weights(self.runtime.distributed_tensors(found).weights)
            elif self.runtime.slicer.patterns:
                self._bound.follow_weights(self.runtime.find_tensors(found).weights)

    def end_step(self) -> None:
        if not self._waiting:
            self._end_round()

    def _stepped_tensors(self) -> StepTensors:
        assert self._round is not None
        return self._round[1]

    def _end_round(self) -> None:
        bound = self._bound
        self._bound = self._round = None
        self._waiting = {}
        if bound is not None:
            bound.finish()
        if self.supervisor is not None:
            self.supervisor.end(self._skip, was_clipped=True)
        if (arguments := self._late_check_up) is not None:
            self._late_check_up = None
            self.runtime.check_up(*arguments)

    def _update_scaler(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        undo_all(self._scaler_patches)
        update(*args, **kwargs)
        self._end_round()
        if self.supervisor is not None and not self._has_stepped_for_scaler:
            self.supervisor.begin(None, None)
            try:
                self.supervisor.end(True, was_clipped=False)
            finally:  # As after a step, it finishes what an interrupt has cut short.
                self.supervisor.end(True, was_clipped=False)

    def _with_names(self, found: NamedParameters) -> NamedParameters:
        if self.model is None:
            return found
        if not self.runtime.needs_names():
            return found._replace(modules=[self.model])
        names = self._names
        if (
            names is None
            or names[0] is not self.model
            or not are_same(names[1].params, found.params)
        ):
            names = self._names = self.model, found, named_by(self.model, found)
        return names[2]

    def _warn_of_new_gradients(self) -> None:
        # In a skipped round, a GradScaler may have left out the step that was waited for.
        if not self._has_warned and not self._skip and not _internals.stepping_scaler():
            self._has_warned = True
            warn(
                "the gradients changed before all of the optimizers had stepped, which counts as "
                "a new step. If each has a backward pass of its own, as in a GAN, attach a clipper "
                "to each"
            )


class _ClippedGradients(NamedTuple):
    """One optimizer's gradients as the clipper left them, to tell later whether they are new."""

    grads: list[Tensor | None]
    versions: list[int]
    autograd_nodes: int

    @staticmethod
    def of(params: Sequence[Tensor]) -> "_ClippedGradients":
        grads = [param.grad for param in params]
        return _ClippedGradients(
            grads, _internals.versions(grads), _internals.autograd_nodes_made()
        )

    def are_still_those_of(self, params: Sequence[Tensor]) -> bool:
        now = self.of(params)
        # A write alone says nothing: unscaling writes, and DDP and FSDP keep gradients in buckets.
        is_unchanged = now.versions == self.versions or now.autograd_nodes == self.autograd_nodes
        return is_unchanged and are_same(now.grads, self.grads)


def are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    """Whether they hold the very same objects, in the same order."""
    return len(first) == len(second) and all(map(operator.is_, first, second))
