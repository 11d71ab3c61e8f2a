"""The forward replay: runs one micro-batch again under a `Tracer`, and leaves no trace of it.

A forward pass can change buffers, counters, caches and random generators. Before the replay, a
function that restores each of them goes on a list of undos. The caller owns that list, so that it
can finish undoing a replay that was interrupted.
"""

import operator
import random
import sys
import types
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clipcore._engine._layout import strip_wrappers
from clipcore._guard._nan_origin import CannotReplay, Origin
from clipcore_torch._attach._internals import undo_all
from clipcore_torch._origin._internals import (
    get_storage,
    leave_dispatch_mode,
    save_compile_stance,
    tensor_leaves,
)
from clipcore_torch._origin._recording import ForwardPass, find_tensors, save_random_state
from clipcore_torch._origin._tracer import Severity, Tracer, severity
from clipcore_torch._params._internals import is_zero_partitioned, tensor_parallel_size
from clipcore_torch._params._sharding import any_sharded

_MAX_ATTRIBUTE_DEPTH = 4
"""This depth reaches a module's attribute that is an object with a list of tuples of tensors."""
_TRAINER_ATTRIBUTES = {"trainer", "_trainer", "_fabric", "accelerator"}
"""These lead to data loaders and progress bars, which other threads write to."""


def bare_named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules by their names without wrappers. A wrapped module replaces its wrapper."""
    names, modules = zip(*model.named_modules(), strict=True)
    # `strip_wrappers` takes the names of tensors, so give each module a tensor called "x". The
    # model's own name, which is empty, is then treated like the others.
    tensor_names = strip_wrappers([f"{name}.x".removeprefix(".") for name in names])
    bare_names = [name.removesuffix("x").removesuffix(".") for name in tensor_names]
    return dict(zip(bare_names, modules, strict=True))


def can_run_alone(model: nn.Module) -> bool:
    """Return whether this rank can run the model without the other ranks."""
    params = list(model.parameters())
    is_parallel = any(tensor_parallel_size(module) > 1 for module in model.modules())
    return not (is_parallel or any_sharded(params) or any(map(is_zero_partitioned, params)))


def replay_forward_pass(
    model: nn.Module,
    forward: ForwardPass,
    device: torch.device,
    undos: list[Callable[[], Any]],
    goes_backward: bool,
) -> Origin | None:
    """Run a forward pass again, and return where its NaN or inf began, or None if it had none.

    Args:
        goes_backward: Also trace a backward pass, if the forward pass is finite.

    Raises:
        CannotReplay: If anything fails. A replay must never end the run that it is meant to help.
    """
    try:
        before_write = _save_state(model, device, undos)
        # An interrupt can skip the end of a `with` block, so the undos repeat what that does.
        undos.append(partial(setattr, warnings, "filters", warnings.filters))
        undos.append(save_compile_stance())
        torch.compiler.set_stance("force_eager")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The first pass has already given these warnings.
            tracer = Tracer(forward.batch_size(), before_write)
            with torch.enable_grad():
                args, kwargs = forward.clone_inputs()
                tracer.start(bare_named_modules(model), find_tensors([args, kwargs]), undos)
                with tracer:
                    output = forward.run(args, kwargs)
                return _find_origin(model, tracer, output, goes_backward)
    except Exception as error:
        raise CannotReplay from error
    finally:
        leave_dispatch_mode(Tracer)  # It would see the undos' writes, and add more without end.
        undo_all(undos)


def _find_origin(
    model: nn.Module, tracer: Tracer, output: Any, goes_backward: bool
) -> Origin | None:
    """Return the origin of the non-finite values in a traced output, or else in its gradients."""
    tracer.check_output("", model, output)
    loss = _find_loss(output)
    results = find_tensors(output) if loss is None else [loss]
    if any(get_storage(result) is None for result in results):
        raise CannotReplay  # The tracer cannot see into a subclass of Tensor.
    # Logits may hold -inf on purpose, and the loss that the loop computes may still be finite.
    may_be_intended = loss is None and max(map(severity, results), default=0) <= Severity.MINUS_INF
    cause = tracer.find_cause(results)
    if cause is not None and not (may_be_intended and (cause.is_mask or goes_backward)):
        if cause.is_in_loss and loss is not None:
            return Origin("loss", cause.module or None, overflow=cause.overflow)
        return cause.to_origin()
    if not goes_backward:
        return None

    results = [result for result in results if result.requires_grad]
    # If the loop computes the loss, any gradient of the outputs will show an infinite derivative.
    output_grads = [torch.rand_like(t) if loss is None else torch.ones_like(t) for t in results]
    params = [param for param in model.parameters() if param.requires_grad]
    with tracer:
        grads = torch.autograd.grad(results, params, output_grads, allow_unused=True)
    cause = tracer.find_cause(tensor_leaves(grads))
    if cause is None:
        return None
    # The forward pass may have discarded a NaN, as `torch.where` does, that its derivative uses.
    return Origin("backward", cause.module) if cause.where == "forward" else cause.to_origin()


def _find_loss(output: object) -> Tensor | None:
    """Return the loss in the output of a model that computes its own."""
    if isinstance(output, Tensor):
        return output if output.ndim == 0 else None
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) else None


# Undoing the side effects of a forward pass


def _save_state(
    model: nn.Module, device: torch.device, undos: list[Callable[[], Any]]
) -> Callable[[Tensor], None]:
    """Add to `undos` the functions that restore the random state and the model's attributes.

    Returns:
        A function to call before each write to a tensor. It saves the values if they are the
        model's, so that only the tensors that a pass really changes are copied.
    """
    undos.append(save_random_state(device))
    undos.append(partial(random.setstate, random.getstate()))
    undos.append(partial(np.random.set_state, np.random.get_state()))  # noqa: NPY002
    storages = set()
    visited: set[int] = set()
    for module in model.modules():
        for item in _walk(vars(module), _MAX_ATTRIBUTE_DEPTH, visited):
            if isinstance(item, Tensor) and not nn.parameter.is_lazy(item):
                storages.add(get_storage(item))
                undos.append(partial(_restore_data, item, item.data))
            elif isinstance(item, torch.Generator):
                undos.append(partial(item.set_state, item.get_state()))
            elif isinstance(item, dict):
                undos.append(partial(_restore_dict, item, dict(item)))
            elif isinstance(item, list | deque | set):
                undos.append(partial(_restore_items, item, list(item)))

    def before_write(tensor: Tensor) -> None:
        storage = get_storage(tensor)
        if storage is not None and storage in storages:
            undos.append(partial(tensor.data.copy_, tensor.data.clone()))

    return before_write


def _walk(item: Any, depth: int, visited: set[int]) -> Iterator[object]:
    """Yield `item` and what it holds, down to `depth` containers, and each object only once."""
    if depth < 0 or id(item) in visited:
        return
    visited.add(id(item))
    yield item
    children = []
    if isinstance(item, dict):
        children = [value for key, value in item.items() if key not in _TRAINER_ATTRIBUTES]
    elif isinstance(item, list | deque | set | tuple):
        children = list(item)
    elif not isinstance(item, Tensor | torch.Generator) and _is_user_object(item):
        yield from _walk(vars(item), depth, visited)
    for child in children:
        yield from _walk(child, depth - 1, visited)


def _is_user_object(item: object) -> bool:
    """Return whether `item` may hold the user's data, unlike a function, a lock or a logger."""
    is_stdlib = type(item).__module__.partition(".")[0] in sys.stdlib_module_names
    holds_data = isinstance(item, types.SimpleNamespace) or not (is_stdlib or callable(item))
    return holds_data and hasattr(item, "__dict__")


def _restore_data(tensor: Tensor, data: Tensor) -> None:
    """Undo an assignment to `tensor.data`."""
    if get_storage(tensor) is not get_storage(data):
        tensor.data = data


def _restore_dict(current: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key in current.keys() - saved.keys():
        del current[key]
    for key, value in saved.items():
        if key not in current or current[key] is not value:
            current[key] = value


def _restore_items(current: list[Any] | deque[Any] | set[Any], saved: list[Any]) -> None:
    if len(current) != len(saved) or any(map(operator.is_not, current, saved)):
        current.clear()
        refill = current.update if isinstance(current, set) else current.extend
        refill(saved)
