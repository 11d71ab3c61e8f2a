"""The tie between one clipper and what it clips: an optimizer, several, or a DeepSpeed engine.

A `StepPatch` replaces the `step` of one optimizer or engine, and makes a `Step` of each call. The
step goes through the patch's `Attachment`s, one for each clipper. A guard is the `StepObserver` of
its clipper's attachment.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from clipcore._engine._step import SCHEDULE_FREE_MESSAGE
from clipcore._errors import warn
from clipcore._guard._unchecked_updates import UpdateSelection
from clipcore_torch._attach import _internals
from clipcore_torch._attach._bounding import UpdateBound
from clipcore_torch._attach._internals import Undo, undo_all, wrap_method
from clipcore_torch._attach._optimizers import (
    NO_CHANGE,
    get_params,
    kernel_can_skip,
    unscale_temporarily,
)
from clipcore_torch._compute._copying import Scratch
from clipcore_torch._params import NamedParameters, name_parameters
from clipcore_torch._params._tensors import StepTensors
from clipcore_torch._runtime import OnEvent, get_runtime

F = TypeVar("F", bound=Callable[..., object])

never_compiled = cast(Callable[[F], F], torch.compiler.disable)
"""A decorator for code that waits for the device or patches objects, which cannot be compiled."""

PATCHES: "weakref.WeakValueDictionary[int, StepPatch]" = weakref.WeakValueDictionary()
"""Each patch by the id of its optimizer or engine, whose replaced `step` keeps the patch alive.

An attribute would not do: it would travel into the pickles and copies of some optimizers.
"""


class StepPatch:
    """The changes to one optimizer or engine, which last while any clipper is attached to it.

    Attributes:
        target: The optimizer or the engine.
        attachments: One for each clipper, in the order in which they were attached and will clip.
        undos: The functions that take the changes off again.
    """

    def __init__(self, target: Any) -> None:
        self.target = target
        self.attachments: list[Attachment] = []
        self.undos: list[Undo] = []
        PATCHES[id(target)] = self

    def find_attachment(self, clipper: object) -> "Attachment | None":
        return next((each for each in self.attachments if each.clipper is clipper), None)

    def remove(self) -> None:
        del PATCHES[id(self.target)]
        undo_all(self.undos)


class StepObserver:
    """The points of a step at which a guard acts. Several optimizers share `begin` and `end`."""

    def begin(self, tensors: StepTensors | None, closure_loss: object) -> UpdateSelection | None:
        """Start a step before clipping, and return the updates to bound, or None for all.

        `tensors` is None for a step that a GradScaler has dropped.
        """
        return None

    def before_update(self, optimizers: Sequence[Optimizer], undos: list[Undo]) -> None:
        """Prepare for the optimizers' step. What this adds to `undos` is called after that step."""

    def end(self, skip: bool | Tensor, bound: UpdateBound | None = None) -> None:
        """Finish a step whose update is bounded. This is also called when no step is under way."""

    def set_scaler(self, scaler: object) -> None:
        """Take note of the GradScaler that is about to step the optimizer."""

    def before_saving(self) -> None:
        """Prepare, on all ranks, for the model to be saved or evaluated."""


class Attachment:
    """One clipper on one or more optimizers.

    Several optimizers step in *rounds*: the first to step clips for all, and the rest follow its
    decision. A round ends when all have stepped, or when one steps again or has new gradients.
    With one optimizer, each step is a round.

    Attributes:
        is_from_copy: True if a pickle or a copy made the attachment, so that the program's own call
            of `attach` may still follow.
        before_clipping: A function to call at the start of each round. It may change the rule.
    """

    def __init__(
        self,
        clipper: object,
        patches: Sequence[StepPatch],
        model: nn.Module | None,
        on_event: OnEvent | None,
    ) -> None:
        self.clipper = clipper
        self.runtime = get_runtime(clipper)
        self.patches = patches
        self.optimizers: list[Optimizer] = [patch.target for patch in patches]
        self.model = model
        self.on_event = on_event
        self.observer: StepObserver | None = None
        self.before_clipping: Callable[[], None] | None = None
        self.is_from_copy = False
        self._scratch = Scratch()
        self._cached_names: tuple[nn.Module, NamedParameters, NamedParameters] | None = None
        """The last step's model, and its parameters without and with their names."""
        self._scaler_undos: list[Undo] = []
        self._has_stepped_for_scaler = False
        self._has_bounded = False
        self._has_warned = False

        # The attributes below describe the round that is under way.
        self._skip: bool | Tensor = False
        self._waiting: dict[int, Callable[[Sequence[Tensor]], bool]] = {}
        """The ids of the optimizers that have yet to step, each with its `_remember_gradients`."""
        self._selection: UpdateSelection | None = None
        self._to_bound: tuple[NamedParameters, StepTensors] | None = None
        self._bound: UpdateBound | None = None
        self._postponed_checks: Callable[[], None] | None = None
        for patch in patches:
            patch.attachments.append(self)

    def innermost(self) -> "Attachment":
        """Return the attachment that sees the steps. An engine may leave those to an optimizer."""
        return self

    def is_attached(self) -> bool:
        return self in self.patches[0].attachments

    def remove(self) -> None:
        for patch in self.patches if self.is_attached() else ():
            patch.attachments.remove(self)
            if not patch.attachments:
                patch.remove()
        undo_all(self._scaler_undos)
        self._scratch.free()
        if self._waiting:  # Otherwise any round is that of a running step, which ends it.
            self._end_round()

    def clip_or_follow_round(
        self, optimizer: Optimizer, params: NamedParameters, loss: object, *, is_skipped: bool
    ) -> bool | Tensor:
        """Return whether `optimizer` is to skip its step, and clip if this begins a round.

        Args:
            params: The parameters of `optimizer`.
            loss: What the step's closure returned, if it has one.
            is_skipped: Whether an earlier clipper skips the step. This one must then learn nothing.
        """
        if (are_unchanged := self._waiting.pop(id(optimizer), None)) is not None:
            if is_skipped or are_unchanged(params.params):
                return self._skip
            self._warn_of_new_gradients()
        self._end_round()

        optimizers = self.optimizers
        others = [each for each in optimizers if each is not optimizer]
        unscaled: Any = NO_CHANGE
        if others:
            params = get_params(*optimizers)
            zeroes_nonfinite = self.runtime.nonfinite_policy.on_nonfinite == "zero"
            unscaled = unscale_temporarily(others, zeroes_nonfinite=zeroes_nonfinite)
        params = self._add_names(params)
        by_kernel = all(map(kernel_can_skip, optimizers))
        with unscaled:
            tensors = self.runtime.find_tensors(params)
            modules = params.modules
            self.clip(
                tensors, modules, optimizers, loss, is_skipped=is_skipped, by_kernel=by_kernel
            )
        if self.runtime.resolved_rule.needs.update:
            self._to_bound = params, tensors.without_gradients()
        for each in others:
            # After a skip none of their gradients is clipped, so one that steps begins a round.
            clipped = [] if is_skipped else get_params(each).params
            self._waiting[id(each)] = _remember_gradients(clipped)
        return self._skip

    def clip(
        self,
        tensors: StepTensors,
        modules: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        loss: object = None,
        *,
        is_skipped: bool,
        by_kernel: bool = False,
    ) -> bool | Tensor:
        """Begin a round with these unscaled gradients, and return whether to skip its steps.

        The answer is a flag on the device only if `by_kernel` allows it.
        """
        if self.before_clipping is not None:
            self.before_clipping()
        runtime, observer = self.runtime, self.observer
        self._has_stepped_for_scaler = True
        self._skip = True  # This stays if deciding raises.
        self._bound = None
        self._selection = None if observer is None else observer.begin(tensors, loss)
        bare = tensors.without_gradients() if is_skipped or observer is not None else tensors
        skip = runtime.clip_before_step(
            bare if is_skipped else tensors,
            loss,
            self._selection,
            self.on_event,
            kernel_can_skip=by_kernel,
        )
        if observer is None:
            runtime.run_checks(tensors, modules, optimizers)
        else:  # The checks must not warn of a fault that the observer is about to repair.
            run_checks = functools.partial(runtime.run_checks, bare, modules, optimizers)
            self._postponed_checks = run_checks
        self._skip = is_skipped or skip
        return self._skip

    def start_bound(self) -> UpdateBound | None:
        """Return this round's bound, which the first call makes, or None if nothing is bounded."""
        selection = self._selection
        if selection is not None and not (any(selection.checked) or any(selection.sampled)):
            self._scratch.free()
        elif self._bound is None and self.runtime.resolved_rule.needs.update:
            if not self._has_bounded:
                self._has_bounded = True
                if any("ScheduleFree" in type(each).__name__ for each in self.optimizers):
                    warn(SCHEDULE_FREE_MESSAGE)
            tensors = self._tensors_to_bound()
            self._bound = UpdateBound(self.runtime, tensors, selection, self._scratch)
        return self._bound

    def follow_replaced_weights(self) -> None:
        """Find shards and slices again, since they miss new memory that a parameter was given."""
        if self._bound is not None and self._to_bound is not None:
            params, tensors = self._to_bound
            if tensors.ops.ranks.has_shards:
                self._bound.replace_weights(self.runtime.find_shards(params).weights)
            elif self.runtime.slicer.patterns:
                self._bound.replace_weights(self.runtime.find_tensors(params).weights)

    def end_step(self) -> None:
        if not self._waiting:
            self._end_round()

    def watch_scaler(self, scaler: object) -> None:
        """Wrap the next `scaler.update`, the only call that follows a step that it has dropped."""
        if self.observer is not None and not self._scaler_undos:
            self.observer.set_scaler(scaler)
            self._has_stepped_for_scaler = False
            self._scaler_undos.append(wrap_method(scaler, "update", self._update_scaler))

    def _tensors_to_bound(self) -> StepTensors:
        assert self._to_bound is not None
        return self._to_bound[1]

    def _end_round(self) -> None:
        """Count the update, and let the observer act. After an exception it can be called again."""
        bound = self._bound
        self._to_bound = self._selection = None
        self._waiting = {}
        if bound is not None:
            bound.finish()
        self._bound = None
        if self.observer is not None:
            self.observer.end(self._skip, bound)
        if (run_checks := self._postponed_checks) is not None:
            self._postponed_checks = None
            run_checks()

    def _update_scaler(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        undo_all(self._scaler_undos)
        update(*args, **kwargs)
        self._end_round()
        if self.observer is not None and not self._has_stepped_for_scaler:
            self.observer.begin(None, None)
            try:
                self.observer.end(True)
            finally:  # As after a step, a second call finishes what an interrupt has cut short.
                self.observer.end(True)

    def _add_names(self, params: NamedParameters) -> NamedParameters:
        model, cached = self.model, self._cached_names
        if model is None:
            return params
        if not self.runtime.needs_names:
            return params._replace(modules=[model])
        if not (cached and cached[0] is model and are_same(cached[1].params, params.params)):
            cached = self._cached_names = model, params, name_parameters(model, params)
        return cached[2]

    def _warn_of_new_gradients(self) -> None:
        # In a skipped round, a GradScaler may have left out the step that was waited for.
        if not self._has_warned and not self._skip and not _internals.find_stepping_scaler():
            self._has_warned = True
            warn(
                "the gradients changed before all of the optimizers had stepped, which counts as "
                "a new step. If each has a backward pass of its own, as in a GAN, attach a clipper "
                "to each"
            )


class Step:
    """The update of one call of `step`, for an optimizer or an engine alike.

    After clipping, the caller runs `start_update` unless the step is skipped, `copy_weights` and
    `bound_update` around each change of the weights, and in any case `end`.

    Attributes:
        undos: The functions that undo this step's changes to the optimizer and the parameters.
    """

    def __init__(self, attachments: Sequence[Attachment]) -> None:
        self.attachments = list(attachments)
        self.bounds: list[UpdateBound] = []
        self.undos: list[Undo] = []

    def start_update(
        self, attachments: Sequence[Attachment], optimizers: Sequence[Optimizer]
    ) -> None:
        for attachment in attachments:
            if attachment.observer is not None:
                attachment.observer.before_update(optimizers, self.undos)
        self.bounds += filter(None, [attachment.start_bound() for attachment in attachments])

    def copy_weights(self, params: list[Tensor], *, only_with_gradients: bool = False) -> None:
        for bound in self.bounds:
            bound.copy_weights(params, only_with_gradients=only_with_gradients)

    def bound_update(self) -> None:
        """Bound what the optimizer has done since `copy_weights`."""
        for bound in self.bounds:
            bound.apply()

    @never_compiled
    def end(self) -> None:
        """Bound what is left, and end each attachment's round unless other optimizers are to come.

        This must run after an exception too, since the optimizer may have moved some weights. If it
        is interrupted, a second call goes on where the first was stopped.
        """
        undo_all(self.undos)
        if self.bounds:
            self.bound_update()
            self.bounds = []
        for attachment in self.attachments:
            attachment.end_step()


def _remember_gradients(params: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """Return a function that says whether its parameters still have these very gradients."""
    grads = [param.grad for param in params]
    versions, nodes = _internals.versions(grads), _internals.count_autograd_nodes()

    def are_unchanged(later: Sequence[Tensor]) -> bool:
        # A write alone says nothing: unscaling writes, and DDP and FSDP keep gradients in buckets.
        # New gradients need a forward pass too.
        return are_same([param.grad for param in later], grads) and (
            _internals.versions(grads) == versions or _internals.count_autograd_nodes() == nodes
        )

    return are_unchanged


def are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    """Return whether two sequences hold the very same objects, in the same order."""
    return len(first) == len(second) and all(map(operator.is_, first, second))
