"""Follows NaN and inf from operation to operation, back to the one that first made them.

Checking the outputs of modules would not be enough. The -inf of an attention mask runs through
every block without harm, and a NaN may be made and then dropped, as in the branch that
`torch.where` does not take. So each storage with non-finite values is tagged with a `Cause`, which
an operation's result inherits from its inputs.
"""

import bisect
import enum
import functools
import math
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from clipcore._guard._nan_origin import MAX_ROWS, Origin, Where
from clipcore_torch._attach._internals import count_autograd_nodes
from clipcore_torch._origin import _internals
from clipcore_torch._origin._recording import find_tensors

_OPS_WITH_A_POLE = re.compile(r"div|log|reciprocal|rsqrt|atanh|pow")
"""These operations make inf from small numbers too, which is not an overflow."""
_OPS_THAT_MIX_FEATURES = re.compile(r"mm|conv|norm")
"""No mask is meant to go through these operations."""


class Severity(enum.IntEnum):
    """The worst kind of value in a tensor. A mask holds nothing worse than -inf."""

    FINITE = 0
    MINUS_INF = 1
    INF = 2
    NAN = 3


def has_float_values(tensor: Tensor) -> bool:
    """Return whether a tensor holds real floating-point values of at least 16 bits."""
    return tensor.is_floating_point() and tensor.itemsize > 1 and not tensor.is_meta


def severity(tensor: Tensor) -> Severity:
    """Return the worst kind of value in a dense tensor. This waits for the device."""
    if not (tensor.layout == torch.strided and has_float_values(tensor) and tensor.numel()):
        return Severity.FINITE
    low, high = torch.stack(tensor.detach().aminmax()).tolist()
    if math.isnan(high):
        return Severity.NAN
    if high == math.inf:
        return Severity.INF
    return Severity.MINUS_INF if low == -math.inf else Severity.FINITE


def nonfinite_rows(tensor: Tensor, batch_size: int | None) -> list[int] | None:
    """Return the first rows with NaN or inf, or None if the first axis is not the batch's."""
    if tensor.ndim == 0 or len(tensor) != batch_size:
        return None
    return (~_is_row_finite(tensor)).nonzero()[:MAX_ROWS, 0].tolist()


def _is_row_finite(tensor: Tensor) -> Tensor:
    return tensor.detach().isfinite().reshape(len(tensor), -1).all(1)


@dataclass
class Cause:
    """The place where some non-finite values were first made. It becomes an `Origin`."""

    where: Where
    module: str | None
    order: int
    """The number of causes so far. It is 0 for the weights and inputs, which come before all."""
    is_mask: bool
    """The values are -inf on purpose, so an operation that makes NaN of them is at fault."""
    overflow: str | None = None
    rows: list[int] | None = None
    is_in_loss: bool = False
    """The module is a loss, or only a scalar of its output was non-finite."""
    has_reached_a_layer: bool = False
    """The values have passed through another layer, so they cannot have begun in the loss."""

    def to_origin(self) -> Origin:
        return Origin(self.where, self.module, rows=self.rows, overflow=self.overflow)


class Tracer(_internals.TorchDispatchMode):
    """A dispatch mode that traces one micro-batch. It waits for the device at every operation.

    Args:
        batch_size: The length of the first axis by which a tensor is recognised as a batch.
        before_write: Called with each tensor that an operation is about to change in place.
    """

    def __init__(self, batch_size: int | None, before_write: Callable[[Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._batch_size = batch_size
        self._before_write = before_write
        self._causes: weakref.WeakKeyDictionary[Any, Cause] = weakref.WeakKeyDictionary()
        """The cause of the non-finite values in each storage."""
        self._cause_count = 0
        self._module_stack = [""]
        # The module `_node_modules[i]` made the autograd nodes from number `_first_nodes[i]` on.
        self._first_nodes = [0]
        self._node_modules = [""]
        self._is_paused = False

    def start(
        self, modules: Mapping[str, nn.Module], inputs: list[Tensor], undos: list[Callable[[], Any]]
    ) -> None:
        """Tag the weights and inputs, and add hooks to the modules, whose removal joins `undos`."""
        for name, module in modules.items():
            for tensor in [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
                if not nn.parameter.is_lazy(tensor) and (level := severity(tensor)):
                    self._tag(tensor, Cause("weights", name, 0, level == Severity.MINUS_INF))
            if name and not isinstance(module, torch.jit.ScriptModule):  # That accepts no hooks.
                enter = functools.partial(self._enter, name)
                undos.append(module.register_forward_pre_hook(enter, prepend=True).remove)
                undos.append(module.register_forward_hook(self._exit, always_call=True).remove)
        for tensor in inputs:
            if level := severity(tensor):
                rows = nonfinite_rows(tensor, self._batch_size)
                self._tag(tensor, Cause("input", None, 0, level == Severity.MINUS_INF, rows=rows))

    def find_cause(self, tensors: Sequence[Tensor]) -> Cause | None:
        """Return the earliest cause of the worst values in `tensors`. A mask comes last."""
        candidates = [
            ((cause.is_mask, -level, cause.order), cause)
            for tensor in tensors
            if (storage := _internals.get_storage(tensor)) is not None
            and (cause := self._causes.get(storage)) is not None
            and (level := severity(tensor))
        ]
        return min(candidates, key=lambda pair: pair[0])[1] if candidates else None

    def check_output(self, name: str, module: nn.Module, output: object) -> None:
        """Add to a cause what can be learned from the output of a module."""
        self._is_paused = True  # The operations below are not the model's.
        nonfinite = [tensor for tensor in find_tensors(output) if severity(tensor)]
        only_scalars = not any(tensor.ndim for tensor in nonfinite)
        is_loss = _internals.is_loss_module(module)
        cause = self.find_cause(nonfinite)
        if cause is not None and (cause.where, cause.module) == ("forward", name):
            # If no row is finite, a layer such as batch norm may have spread the values.
            if nonfinite[0].ndim and _is_row_finite(nonfinite[0]).any():
                cause.rows = nonfinite_rows(nonfinite[0], self._batch_size)
            cause.is_in_loss = is_loss or (only_scalars and not cause.has_reached_a_layer)
        elif cause is not None and not (only_scalars or is_loss):
            cause.has_reached_a_layer = True
        self._is_paused = False

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if "c10d" in op.namespace:
            raise RuntimeError("the other ranks may not come to this collective")
        for tensor in _internals.written_tensors(op, args, kwargs):
            self._before_write(tensor)
        result = op(*args, **kwargs)
        # A view shares its storage's tag, and an empty tensor holds arbitrary bits.
        if not (self._is_paused or op.is_view or "empty" in op.__name__):
            for tensor in _internals.tensor_leaves(result):
                if level := severity(tensor):
                    arguments = [*args, *kwargs.values()]
                    self._tag(tensor, self._explain(op.__name__, arguments, tensor, level))
        return result

    def _explain(self, op: str, arguments: list[Any], result: Tensor, level: Severity) -> Cause:
        """Return the cause of an operation's non-finite result: an input's, or else a new one."""
        inputs = _internals.tensor_leaves(arguments)
        if (inherited := self.find_cause(inputs)) is not None:
            if not inherited.is_mask or level == Severity.MINUS_INF:
                return inherited
            if _OPS_THAT_MIX_FEATURES.search(op):
                return replace(inherited, is_mask=False)
        # An operation that is given a non-finite number, tensor or literal has not computed it.
        was_given = (
            any(isinstance(arg, float) and not math.isfinite(arg) for arg in arguments)
            or any(severity(tensor) for tensor in inputs if tensor is not result)
            or op.startswith("lift_fresh")
        )
        is_overflow = not (was_given or _OPS_WITH_A_POLE.match(op)) and bool(result.isinf().any())
        overflow = str(result.dtype).removeprefix("torch.") if is_overflow else None
        is_mask = was_given and level == Severity.MINUS_INF
        self._cause_count += 1
        if (node := _internals.running_autograd_node()) is not None:
            module = self._node_modules[bisect.bisect_right(self._first_nodes, node) - 1]
            return Cause("backward", module, self._cause_count, is_mask, overflow)
        rows = nonfinite_rows(result, self._batch_size)
        return Cause("forward", self._module_stack[-1], self._cause_count, is_mask, overflow, rows)

    def _tag(self, tensor: Tensor, cause: Cause) -> None:
        if (storage := _internals.get_storage(tensor)) is not None:
            self._causes[storage] = cause

    def _enter(self, name: str, *_: object) -> None:
        self._module_stack.append(name)
        self._record_running_module()

    def _exit(self, module: nn.Module, inputs: object, output: object) -> None:
        self.check_output(self._module_stack.pop(), module, output)
        self._record_running_module()

    def _record_running_module(self) -> None:
        """Note that the next autograd nodes belong to the module that is running now."""
        # Activation checkpointing runs modules again in the backward pass. That may have a thread
        # of its own, which counts its nodes separately.
        if _internals.running_autograd_node() is None:
            self._first_nodes.append(count_autograd_nodes())
            self._node_modules.append(self._module_stack[-1])
