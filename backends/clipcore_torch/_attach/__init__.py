"""One step of an optimizer, from its start to its outcome. `_step` is the place to start reading.

This module ties clippers to optimizers, in a run and in its copies. Users' pickles name it, with
`_restored` and `_CopiedWithClippers`.
"""

import copy
import gc
from collections.abc import Sequence
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from clipcore._errors import warn
from clipcore_torch._attach import _internals
from clipcore_torch._attach._attachment import TARGETS, Attachment, are_same
from clipcore_torch._attach._interceptor import OptimizerTarget
from clipcore_torch._attach._optimizers import param_ids, unwrap_optimizers
from clipcore_torch._attach._patching import replace_attribute
from clipcore_torch._runtime._base import BaseClipper, runtime_of
from clipcore_torch._runtime._runtime import OnEvent


class Handle:
    """Returned by `Clipper.attach`. `remove()` ends it, and so does leaving a `with` block."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    def remove(self) -> None:
        self._attachment.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        tie = self._attachment
        return _restored, (tie.clipper, tie.optimizers, tie.model, tie.is_attached(), tie.on_event)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handle":
        return _copied(self._attachment, memo)


def attach_to_optimizers(
    clipper: BaseClipper, given: object, model: nn.Module | None, on_event: OnEvent | None
) -> Attachment:
    """`given` is an optimizer or a list of them, perhaps inside a trainer's wrappers."""
    unwrapped = unwrap_optimizers(given, may_skip=runtime_of(clipper).policy.may_skip)
    optimizers = [each.optimizer for each in unwrapped]
    for existing in filter(None, (_find(clipper, optimizer) for optimizer in optimizers)):
        if not (existing.came_with_a_copy and are_same(existing.optimizers, optimizers)):
            raise ValueError(
                "this clipper is attached to this optimizer already: attach once, outside the loop"
            )
        existing.came_with_a_copy = False
        existing.model = model
        existing.on_event = on_event
        return existing
    _warn_of_other_optimizers(clipper, optimizers)
    targets = [target_for(optimizer) for optimizer in optimizers]
    for each, target in zip(unwrapped, targets, strict=True):
        for wrapper in each.wrappers:
            _internals.show_accelerate_the_step(wrapper, target.step)
    return Attachment(clipper, targets, model, on_event)


def target_for(optimizer: Optimizer) -> OptimizerTarget:
    """It wraps the optimizer's `step`, unless that is done already."""
    target = TARGETS.get(id(optimizer))
    if not isinstance(target, OptimizerTarget):
        target = OptimizerTarget(optimizer)
        if not hasattr(optimizer, "__deepcopy__"):
            copier = _CopiedWithClippers(optimizer)
            target.patches.append(replace_attribute(optimizer, "__deepcopy__", copier))
    return target


def _find(clipper: BaseClipper, optimizer: Optimizer) -> Attachment | None:
    target = TARGETS.get(id(optimizer))
    return None if target is None else target.attachment_of(clipper)


def _warn_of_other_optimizers(clipper: BaseClipper, optimizers: Sequence[Optimizer]) -> None:
    """One that holds some of the same parameters is being replaced, and is no mistake."""
    own = set[int]().union(*map(param_ids, optimizers))

    def has_another() -> bool:
        others = [t for t in TARGETS.values() if isinstance(t, OptimizerTarget)]
        return any(
            t.attachment_of(clipper) and own.isdisjoint(param_ids(t.wrapped)) for t in others
        )

    if not has_another():
        return
    # An optimizer and its wrapped `step` refer to each other, so one that the program has dropped
    # lives on until a collection, and would get a false warning.
    gc.collect()
    if has_another():
        warn(
            "this clipper is attached to another optimizer too, so each is clipped by its own "
            "norm, and those norms share one history: call attach([first, second]) for one "
            "norm over both, or give each a clipper of its own"
        )


# Copies and pickles


def _restored(
    clipper: BaseClipper,
    given: Optimizer | list[Optimizer],
    model: nn.Module | None,
    is_attached: bool,
    on_event: OnEvent | None,
) -> Handle:
    optimizers = given if isinstance(given, list) else [given]
    attachment = _find(clipper, optimizers[0])
    if attachment is None:
        attachment = Attachment(clipper, [*map(target_for, optimizers)], model, on_event)
    attachment.came_with_a_copy = True
    if not is_attached:
        attachment.remove()
    return Handle(attachment)


def _copied(tie: Attachment, memo: dict[int, Any]) -> Handle:
    clipper, optimizers, model = copy.deepcopy((tie.clipper, tie.optimizers, tie.model), memo)
    return _restored(clipper, optimizers, model, tie.is_attached(), tie.on_event)


def attach_copies(memo: dict[int, Any]) -> None:
    """Tie together whichever clippers and optimizers one `deepcopy` has finished all of."""
    for target in list(TARGETS.values()):
        finished = [
            each
            for each in target.attachments
            if all(id(part) in memo for part in (each.clipper, *each.targets))
        ]
        for each in finished:
            _copied(each, memo)
        if finished:  # They clip in the originals' order, whichever was copied first.
            order = {id(memo[id(each.clipper)]): i for i, each in enumerate(finished)}
            copies = TARGETS[id(memo[id(target.wrapped)])].attachments
            copies.sort(key=lambda each: order.get(id(each.clipper), len(order)))


class _CopiedWithClippers:
    """An optimizer's `__deepcopy__`. PyTorch's own copy drops whatever is attached."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __call__(self, memo: dict[int, Any]) -> Optimizer:
        optimizer = self._optimizer
        del vars(optimizer)["__deepcopy__"]
        try:
            copied = copy.deepcopy(optimizer, memo)
        finally:
            vars(optimizer)["__deepcopy__"] = self
        if (target := TARGETS.get(id(optimizer))) is not None:
            memo[id(target)] = target  # It says that the optimizer's copy is complete.
            attach_copies(memo)
        return copied
