"""Several optimizers under one clipper. The first to step clips for all, and the rest follow."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from clipcore._adapter import Policy, warn
from clipcore_torch import _internals
from clipcore_torch._bounding import Bounding
from clipcore_torch._guard import Clipped
from clipcore_torch._loss_scale import rescale
from clipcore_torch._optimizers import kernel_can_skip
from clipcore_torch._parameters import Listed, listed


class ClipAll(Protocol):
    def __call__(self, params: Listed, loss: object, *, kernel_can_skip: bool) -> Clipped: ...


class _Stamp(NamedTuple):
    """One optimizer's gradients as the clipper left them."""

    grads: list[Tensor | None]
    versions: list[int]
    nodes: int

    @staticmethod
    def of(params: Sequence[Tensor]) -> "_Stamp":
        grads = [param.grad for param in params]
        return _Stamp(grads, _internals.versions(grads), _internals.autograd_nodes_made())

    def is_like(self, now: "_Stamp") -> bool:
        if len(now.grads) != len(self.grads) or any(map(operator.is_not, now.grads, self.grads)):
            return False
        # A write alone says nothing: unscaling writes, and DDP and FSDP keep gradients in buckets.
        return now.versions == self.versions or now.nodes == self.nodes


class Rounds:
    """A round ends when all have stepped, or when one steps again or has new gradients."""

    def __init__(self, optimizers: Sequence[Optimizer], policy: Callable[[], Policy]) -> None:
        self._optimizers, self._policy = optimizers, policy
        self._waiting: dict[int, _Stamp] = {}
        self._verdict = Clipped(skip=False)
        self._bounding: Bounding | None = None
        self._has_warned = False

    def step(self, optimizer: Optimizer, own: Listed, loss: object, clip: ClipAll) -> Clipped:
        stamp = self._waiting.pop(id(optimizer), None)
        if stamp is None or not stamp.is_like(_Stamp.of(own.params)):
            if stamp is not None:
                self._warn_of_new_gradients()
            self._begin(optimizer, loss, clip)
        if self._verdict.start_bounding is None:
            return self._verdict
        return Clipped(self._verdict.skip, functools.partial(self._bounding_of, own.params))

    def sit_out(self, optimizer: Optimizer, loss: object, clip: ClipAll) -> Clipped:
        """An earlier clipper skips this step, so this one must see no optimizer's gradients."""
        if self._waiting.pop(id(optimizer), None) is None:
            with _without_gradients(self._optimizers):
                self._begin(optimizer, loss, clip)
            self._verdict = Clipped(skip=True)
        self._finish_if_over()
        return Clipped(skip=True)

    def close(self) -> None:
        self._waiting = {}
        self._finish_if_over()

    def _begin(self, first: Optimizer, loss: object, clip: ClipAll) -> None:
        self.close()
        params = {id(each): listed(each.param_groups).params for each in self._optimizers}
        by_kernel = all(kernel_can_skip(each, params[id(each)]) for each in self._optimizers)
        found = listed([group for each in self._optimizers for group in each.param_groups])
        others = [each for each in self._optimizers if each is not first]
        with self._unscaled(others):
            self._verdict = clip(found, loss, kernel_can_skip=by_kernel)
        self._waiting = {id(each): _Stamp.of(params[id(each)]) for each in others}

    @contextlib.contextmanager
    def _unscaled(self, others: Sequence[Optimizer]) -> Iterator[None]:
        """A GradScaler divides each optimizer's gradients only when it is that one's turn."""
        scaler = _internals.stepping_scaler()
        if scaler is None or not scaler.is_enabled():
            yield
            return
        scaled = [each for each in others if not _internals.unscaled_already(scaler, each)]
        if scaled and self._policy().on_bad_step == "zero":
            raise ValueError(
                "nonfinite='zero' would hide the other optimizers' overflows from the GradScaler: "
                "call scaler.unscale_ on each optimizer before the first step"
            )
        params = listed([group for each in scaled for group in each.param_groups]).params
        if not params:
            yield
            return
        scale = scaler.scale(torch.ones((), device=params[0].device))
        rescale(params, scale.reciprocal())
        try:
            yield
        finally:
            rescale(params, scale)

    def _bounding_of(self, params: Sequence[Tensor]) -> Bounding:
        start: Callable[[], Bounding] | None = self._verdict.start_bounding
        assert start is not None
        self._bounding = self._bounding or start()
        return self._bounding.part(params, self._finish_if_over)

    def _finish_if_over(self) -> None:
        if not self._waiting and self._bounding is not None:
            bounding, self._bounding = self._bounding, None
            bounding.finish()

    def _warn_of_new_gradients(self) -> None:
        # In a skipped round, a GradScaler may have left out the step that was waited for.
        if not self._has_warned and not self._verdict.skip and not _internals.stepping_scaler():
            self._has_warned = True
            warn(
                "the gradients changed before all of the optimizers had stepped, which counts as "
                "a new step. If each has a backward pass of its own, as in a GAN, attach a clipper "
                "to each"
            )


@contextlib.contextmanager
def _without_gradients(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    params = [param for each in optimizers for param in listed(each.param_groups).params]
    with contextlib.ExitStack() as undo:
        for param in params:
            undo.callback(setattr, param, "grad", param.grad)
            param.grad = None
        yield
