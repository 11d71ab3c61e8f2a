"""Attaching clippers to optimizers. `_optimizer_step` is the place to start following a step.

This module makes the attachments, in a run and in its copies and pickles. Users' pickles name it,
with `_restored` and `_CopiedWithClippers`, so those must keep their names.
"""

import copy
import gc
from collections.abc import Sequence
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from clipcore._errors import warn
from clipcore_torch._attach._attachment import PATCHES, Attachment, are_same
from clipcore_torch._attach._internals import replace_attribute, update_accelerate_step
from clipcore_torch._attach._optimizer_step import OptimizerPatch
from clipcore_torch._attach._optimizers import param_ids, unwrap_optimizers
from clipcore_torch._runtime import OnEvent, get_runtime


class Handle:
    """The result of `Clipper.attach`. `remove()` detaches, and so does leaving a `with` block."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    def remove(self) -> None:
        self._attachment.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        old = self._attachment
        return _restored, (
            old.clipper,
            old.optimizers[:],
            old.model,
            old.is_attached(),
            old.on_event,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handle":
        return _copy_attachment(self._attachment, memo)


def attach_to_optimizers(
    clipper: object, given: object, model: nn.Module | None, on_event: OnEvent | None
) -> Attachment:
    """Attach to an optimizer or to a list of them, which may be inside a trainer's wrappers."""
    unwrapped = unwrap_optimizers(given, may_skip=get_runtime(clipper).nonfinite_policy.may_skip)
    optimizers = [optimizer for optimizer, _ in unwrapped]
    for optimizer in optimizers:
        if (existing := _find_attachment(clipper, optimizer)) is None:
            continue
        if not (existing.is_from_copy and are_same(existing.optimizers, optimizers)):
            raise ValueError(
                "this clipper is attached to this optimizer already: attach once, outside the loop"
            )
        existing.is_from_copy = False
        existing.model = model
        existing.on_event = on_event
        return existing
    _warn_of_other_optimizers(clipper, optimizers)
    patches = [patch_optimizer(optimizer) for optimizer in optimizers]
    for patch, (_, wrappers) in zip(patches, unwrapped, strict=True):
        for wrapper in wrappers:
            patch.undos += update_accelerate_step(wrapper, patch.step)
    return Attachment(clipper, patches, model, on_event)


def patch_optimizer(optimizer: Optimizer) -> OptimizerPatch:
    """Return the optimizer's patch, and make it if there is none."""
    patch = PATCHES.get(id(optimizer))
    if not isinstance(patch, OptimizerPatch):
        patch = OptimizerPatch(optimizer)
        if not hasattr(optimizer, "__deepcopy__"):
            copier = _CopiedWithClippers(optimizer)
            patch.undos.append(replace_attribute(optimizer, "__deepcopy__", copier))
    return patch


def _find_attachment(clipper: object, optimizer: Optimizer) -> Attachment | None:
    patch = PATCHES.get(id(optimizer))
    return None if patch is None else patch.find_attachment(clipper)


def _warn_of_other_optimizers(clipper: object, optimizers: Sequence[Optimizer]) -> None:
    ids = param_ids(*optimizers)

    def has_another() -> bool:
        # An optimizer that holds some of the same parameters is being replaced, which is fine.
        patches = [each for each in PATCHES.values() if isinstance(each, OptimizerPatch)]
        attached = [patch.target for patch in patches if patch.find_attachment(clipper)]
        return any(ids.isdisjoint(param_ids(optimizer)) for optimizer in attached)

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


def _restored(
    clipper: object,
    given: Optimizer | list[Optimizer],
    model: nn.Module | None,
    is_attached: bool,
    on_event: OnEvent | None,
) -> Handle:
    """Rebuild a handle from the parts of a pickle or a copy."""
    optimizers = given if isinstance(given, list) else [given]
    attachment = _find_attachment(clipper, optimizers[0])
    if attachment is None:
        attachment = Attachment(clipper, [*map(patch_optimizer, optimizers)], model, on_event)
    attachment.is_from_copy = True
    if not is_attached:
        attachment.remove()
    return Handle(attachment)


def _copy_attachment(old: Attachment, memo: dict[int, Any]) -> Handle:
    clipper, optimizers, model = copy.deepcopy((old.clipper, old.optimizers[:], old.model), memo)
    return _restored(clipper, optimizers, model, old.is_attached(), old.on_event)


def attach_copies(memo: dict[int, Any]) -> None:
    """Copy each attachment whose clipper and optimizers a running `deepcopy` has all finished."""
    for patch in list(PATCHES.values()):
        finished = [
            each
            for each in patch.attachments
            if all(id(part) in memo for part in (each.clipper, *each.patches))
        ]
        for each in finished:
            _copy_attachment(each, memo)
        if finished:  # The copies clip in the originals' order, whichever was copied first.
            order = {id(memo[id(each.clipper)]): i for i, each in enumerate(finished)}
            copies = PATCHES[id(memo[id(patch.target)])].attachments
            copies.sort(key=lambda each: order.get(id(each.clipper), len(order)))


class _CopiedWithClippers:
    """An optimizer's `__deepcopy__`, needed because PyTorch's own copy drops what is attached."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __call__(self, memo: dict[int, Any]) -> Optimizer:
        optimizer = self._optimizer
        del vars(optimizer)["__deepcopy__"]
        try:
            copied = copy.deepcopy(optimizer, memo)
        finally:
            vars(optimizer)["__deepcopy__"] = self
        if (patch := PATCHES.get(id(optimizer))) is not None:
            memo[id(patch)] = patch  # This entry says that the optimizer's copy is complete.
            attach_copies(memo)
        return copied
