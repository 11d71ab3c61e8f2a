"""What a step asks of a DeepSpeed engine that holds the gradients and the master weights."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from clipcore_torch._attach._attachment import Attachment
from clipcore_torch._attach._optimizers import params_of
from clipcore_torch._attach._patching import replace_attribute, wrap_method
from clipcore_torch._attach._step import Step
from clipcore_torch._integrations._deepspeed._partitions import Partitions
from clipcore_torch._params._tensors import StepTensors


class EngineStep(Step):
    """One step of DeepSpeed's own optimizer, which is `outer_step`.

    That always runs, because it also clears and unscales. What is skipped or bounded is the
    ordinary optimizer inside it.
    """

    _tensors: StepTensors

    def __init__(
        self,
        partitions: Partitions,
        attachments: Sequence[Attachment],
        outer_step: Callable[[], object],
    ) -> None:
        super().__init__(attachments)
        self._partitions = partitions
        self._outer_step = outer_step

    def _run_optimizer(self) -> object:
        self.decide(self.attachments)
        if self.bounds:
            self._wrap_inner_steps(self._bounded_step)
        return self._outer_step()

    def _skip_optimizer(self) -> object:
        self._wrap_inner_steps(lambda *_, **__: None)
        return self._outer_step()

    @contextlib.contextmanager
    def _unscaled_gradients(self) -> Iterator[None]:
        with torch.no_grad(), self._partitions.gradients() as self._tensors:
            yield
        del self._tensors  # The engine frees the gradients as it steps.

    def _optimizers(self) -> Sequence[Any]:
        return self._partitions.storage.optimizers()

    def _clip(self, attachment: Attachment) -> bool:
        tensors = attachment.runtime.slicer.sliced(self._tensors)
        attachment.begin_round(tensors, None)
        tensors = tensors.without_gradients() if self.is_skipped else tensors
        attachment.runtime.prepare(tensors.layout, tensors.device)
        skip = attachment.runtime.decide(tensors, None, attachment.on_event, kernel_can_skip=False)
        modules = [] if attachment.model is None else [attachment.model]
        attachment.check_up(tensors, modules, self._optimizers())
        is_skipped = self.is_skipped or bool(skip)
        attachment.note_skip(is_skipped)
        return is_skipped

    def _wrap_inner_steps(self, around: Callable[..., object]) -> None:
        """`around` takes an inner optimizer, its `step`, and the arguments of that."""
        storage = self._partitions.storage
        for name, method in storage.plain_step_overrides().items():
            self.patches.append(replace_attribute(storage.outer, name, method))
        for inner in storage.optimizers():
            self.patches.append(wrap_method(inner, "step", functools.partial(around, inner)))

    def _bounded_step(
        self, optimizer: Any, step: Callable[..., object], *args: Any, **kwargs: Any
    ) -> object:
        """ZeRO shows the optimizer one partition at a time, and then copies it into the model."""
        self.copy_weights(params_of(optimizer).params)
        try:
            return step(*args, **kwargs)
        finally:
            self.bound_update()
