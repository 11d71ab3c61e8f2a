"""Following NaN and inf from operation to operation, back to the one that first made them.

Modules' outputs alone would not do. A mask's -inf runs through every block without harm, and a
NaN may be made and then dropped, as in the branch that `torch.where` does not take.
"""

import bisect
import functools
import math
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from clipcore._guard._nan_origin import Where
from clipcore_torch._attach._internals import autograd_nodes_made
from clipcore_torch._attach._patching import Undo
from clipcore_torch._origin import _internals
from clipcore_torch._origin._values import Badness, bad_rows, badness_of, tensors_in

_HAS_A_POLE = re.compile(r"div|log|reciprocal|rsqrt|atanh|pow")
"""These make inf from small numbers too, which is no overflow."""
_MIXES_FEATURES = re.compile(r"mm|conv|norm")
"""No mask is meant to go through these."""


@dataclass
class Source:
    where: Where
    module: str | None
    number: int
    """An earlier one has a lower number."""
    is_mask: bool
    """Whether it is -inf on purpose. Then the fault lies with whatever makes NaN of it."""
    overflow: str | None = None
    rows: list[int] | None = None
    is_in_a_loss: bool = False
    """Whether its module is a loss, or let nothing but a single number come to harm."""
    has_reached_a_layer: bool = False
    """Whether it has passed through another module that is no loss, and so came before the loss."""


class Tracer(_internals.TorchDispatchMode):
    """For one micro-batch. It waits for the device at every operation."""

    def __init__(self, batch_size: int | None, before_writing: Callable[[Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._batch_size = batch_size
        self._before_writing = before_writing
        self._sources: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()
        self._count = 0
        self._running = [""]
        self._first_nodes = [0]
        self._makers = [""]
        """Which module made the autograd nodes from each of `_first_nodes` on."""
        self._is_looking = False

    def follow(self, modules: Mapping[str, nn.Module], undos: list[Undo]) -> None:
        for name, module in modules.items():
            if name and not isinstance(module, torch.jit.ScriptModule):  # That takes no hooks.
                enter = functools.partial(self._enter, name)
                undos.append(module.register_forward_pre_hook(enter, prepend=True).remove)
                undos.append(module.register_forward_hook(self._leave, always_call=True).remove)

    def mark(self, tensor: Tensor, where: Where, module: str | None = None) -> None:
        """A tensor that is there before the forward pass."""
        if badness := badness_of(tensor):
            rows = bad_rows(tensor, self._batch_size) if where == "input" else None
            self._note(tensor, Source(where, module, 0, badness == Badness.MINUS_INF, rows=rows))

    def source_of(self, tensors: Sequence[Tensor]) -> Source | None:
        """Of the worst values in them. A mask counts only if there is nothing else."""
        found = [
            (source.is_mask, -badness, source.number, position, source)
            for position, tensor in enumerate(tensors)
            if (storage := _internals.storage_of(tensor)) is not None
            and (source := self._sources.get(storage)) is not None
            and (badness := badness_of(tensor))
        ]
        return min(found)[-1] if found else None

    def look_at_output(self, name: str, module: nn.Module, output: object) -> None:
        self._is_looking = True
        bad = [tensor for tensor in tensors_in(output) if badness_of(tensor)]
        source = self.source_of(bad)
        if source is not None and (source.where, source.module) == ("forward", name):
            # If all rows come out bad, a layer such as batch norm may have spread the fault.
            if bad[0].ndim and bad[0].isfinite().reshape(len(bad[0]), -1).all(1).any():
                source.rows = bad_rows(bad[0], self._batch_size)
            is_last = all(not tensor.ndim for tensor in bad) and not source.has_reached_a_layer
            source.is_in_a_loss = _internals.is_a_loss(module) or is_last
        elif source is not None:
            source.has_reached_a_layer |= any(
                tensor.ndim for tensor in bad
            ) and not _internals.is_a_loss(module)
        self._is_looking = False

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if "c10d" in op.namespace:
            raise RuntimeError("the other ranks may not come to this collective")
        for tensor in tensors_in(list(_internals.written_arguments(op, args, kwargs))):
            self._before_writing(tensor)
        result = op(*args, **kwargs)
        if not (self._is_looking or op.is_view or "empty" in op.__name__):
            for tensor in tensors_in(result):
                if badness := badness_of(tensor):
                    arguments = [*args, *kwargs.values()]
                    self._note(tensor, self._source_after(op.__name__, arguments, tensor, badness))
        return result

    def _source_after(
        self, op: str, arguments: list[Any], result: Tensor, badness: Badness
    ) -> Source:
        inputs = tensors_in(arguments)
        earlier = self.source_of(inputs)
        if earlier is not None:
            if not earlier.is_mask or badness == Badness.MINUS_INF:
                return earlier
            if _MIXES_FEATURES.search(op):
                return replace(earlier, is_mask=False)
        is_given = any(isinstance(each, float) and not math.isfinite(each) for each in arguments)
        is_given |= any(badness_of(tensor) for tensor in inputs if tensor is not result)
        is_given |= op.startswith("lift_fresh")
        is_overflow = not (is_given or _HAS_A_POLE.match(op)) and bool(result.isinf().any())
        node = _internals.running_autograd_node()
        self._count += 1
        return Source(
            "forward" if node is None else "backward",
            self._running[-1] if node is None else self._maker_of(node),
            self._count,
            is_mask=is_given and badness == Badness.MINUS_INF,
            overflow=str(result.dtype).removeprefix("torch.") if is_overflow else None,
            rows=bad_rows(result, self._batch_size) if node is None else None,
        )

    def _note(self, tensor: Tensor, source: Source) -> None:
        if (storage := _internals.storage_of(tensor)) is not None:
            self._sources[storage] = source

    def _enter(self, name: str, *_: object) -> None:
        self._running.append(name)
        self._note_maker()

    def _leave(self, module: nn.Module, inputs: object, output: object) -> None:
        self.look_at_output(self._running.pop(), module, output)
        self._note_maker()

    def _note_maker(self) -> None:
        # Checkpointing runs modules again in the backward pass, whose thread counts on its own.
        if _internals.running_autograd_node() is not None:
            return
        self._first_nodes.append(autograd_nodes_made())
        self._makers.append(self._running[-1])

    def _maker_of(self, node: int) -> str:
        return self._makers[bisect.bisect_right(self._first_nodes, node) - 1]
