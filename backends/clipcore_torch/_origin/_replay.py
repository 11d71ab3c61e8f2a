"""Running one micro-batch again, under a tracer, so that nothing is left of it afterwards."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from clipcore._engine._layout import unwrapped
from clipcore._guard._nan_origin import CannotReplay, Origin
from clipcore_torch._attach._patching import Undo, undo_all
from clipcore_torch._origin._calls import Call
from clipcore_torch._origin._internals import storage_of
from clipcore_torch._origin._tracer import Source, Tracer
from clipcore_torch._origin._untouched import Untouched
from clipcore_torch._origin._values import (
    Badness,
    badness_of,
    batch_size_of,
    loss_in,
    tensors_in,
    with_tensors,
)
from clipcore_torch._params._internals import is_zero_partitioned, tensor_parallel_size
from clipcore_torch._params._sharding import any_sharded


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """By the names that they have without any wrapper. Of a wrapper and its module, the latter."""
    names, modules = zip(*model.named_modules(), strict=True)
    # As if each had a tensor, so that the model's own name, "", is treated as the others are.
    bare = [name.removesuffix("x").removesuffix(".") for name in unwrapped(_with_tensor(names))]
    return dict(zip(bare, modules, strict=True))


def _with_tensor(names: tuple[str, ...]) -> list[str]:
    return [f"{name}.x".removeprefix(".") for name in names]


def is_whole(model: nn.Module) -> bool:
    """Whether this rank can run it without the others."""
    params = list(model.parameters())
    is_split = any(tensor_parallel_size(module) > 1 for module in model.modules())
    return not (is_split or any_sharded(params) or any(map(is_zero_partitioned, params)))


class Replay:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._undos: list[Undo] = []

    def origin_in(self, call: Call, device: torch.device, *, goes_backward: bool) -> Origin | None:
        """None if all stayed finite."""
        try:
            untouched = Untouched(self._model, device, self._undos)
            with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
                warnings.simplefilter("ignore")  # The first pass has given them.
                tracer = Tracer(batch_size_of(call.inputs), untouched.before_writing)
                with torch.enable_grad():
                    return self._traced(call, tracer, goes_backward=goes_backward)
        except Exception as error:  # A replay must never end the run that it is meant to help.
            raise CannotReplay from error
        finally:
            self.tidy_up()

    def tidy_up(self) -> None:
        """It can be called again after an interrupt."""
        undo_all(self._undos)

    def _traced(self, call: Call, tracer: Tracer, *, goes_backward: bool) -> Origin | None:
        assert call.function is not None
        modules = modules_of(self._model)
        args, kwargs = with_tensors(call.inputs, Tensor.clone, lambda _: None)
        _mark_what_is_given(tracer, modules, tensors_in([args, kwargs]))
        tracer.follow(modules, self._undos)
        with tracer, call.as_it_was():
            output = call.function(*args, **kwargs)
        tracer.look_at_output("", self._model, output)
        loss = loss_in(output)
        results = tensors_in(output) if loss is None else [loss]
        if any(storage_of(result) is None for result in results):
            raise CannotReplay  # The tracer cannot see into a tensor's subclass.
        source = tracer.source_of(results)
        # Logits may hold -inf, and the loop's own loss may still be finite.
        may_be_meant = (
            loss is None and max(map(badness_of, results), default=0) <= Badness.MINUS_INF
        )
        if source is not None and not (may_be_meant and (source.is_mask or goes_backward)):
            if source.is_in_a_loss and loss is not None:
                return Origin("loss", source.module or None, overflow=source.overflow)
            return _origin_of(source)
        if not goes_backward:
            return None

        results = [tensor for tensor in results if tensor.requires_grad]
        # If the loss is the loop's own, any gradient will do to show a derivative that is infinite.
        given = [torch.rand_like(t) if loss is None else torch.ones_like(t) for t in results]
        params = [param for param in self._model.parameters() if param.requires_grad]
        with tracer:
            gradients = torch.autograd.grad(results, params, given, allow_unused=True)
        source = tracer.source_of(tensors_in(gradients))
        if source is not None and source.where == "forward":  # Its value was dropped, but no more.
            return Origin("backward", source.module)
        return None if source is None else _origin_of(source)


def _mark_what_is_given(
    tracer: Tracer, modules: Mapping[str, nn.Module], inputs: list[Tensor]
) -> None:
    for name, module in modules.items():
        for tensor in [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            if not nn.parameter.is_lazy(tensor):
                tracer.mark(tensor, "weights", name)
    for tensor in inputs:
        tracer.mark(tensor, "input")


def _origin_of(source: Source) -> Origin:
    return Origin(source.where, source.module, rows=source.rows, overflow=source.overflow)
