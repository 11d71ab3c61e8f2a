"""From a bad step to its origin: by a second look where that is safe, or else by what is left."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from clipcore._adapter import Origin, first_among_ranks
from clipcore_torch._compute._ops import all_reduce
from clipcore_torch._origin._calls import Call
from clipcore_torch._origin._internals import storage_of, without_wrappers
from clipcore_torch._origin._second_look import CannotRepeat, SecondLook, is_whole, modules_of
from clipcore_torch._origin._values import Badness, bad_rows, badness_of, batch_size_of, tensors_in
from clipcore_torch._params._sharding import own_part

_BYTES_OF_AN_ORIGIN = 1024


class Evidence(NamedTuple):
    """What this rank has of one step."""

    calls: list[Call | None]
    losses: list[Tensor]
    has_loss_scale: bool
    has_bad_gradients: bool = False
    has_bad_update: bool = False
    is_late: bool = False
    """Whether another step has moved the weights since."""


class Inspector:
    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.model = without_wrappers(model)
        self._optimizers = optimizers
        self._second_look = SecondLook(self.model)

    def tidy_up(self) -> None:
        self._second_look.tidy_up()

    def origin_of(self, step: Evidence, device: torch.device, *, may_repeat: bool) -> Origin:
        """As this rank sees it. It waits for the device, and reaches no collective."""
        if (module := self._module_with_nan_weights()) is not None:
            return Origin("weights", module)
        is_bad = [not math.isfinite(loss.item()) for loss in step.losses]
        if not (step.has_bad_gradients or any(is_bad)):
            return self._in_optimizer() if step.has_bad_update else Origin()

        has_loss_for_each = len(is_bad) == len(step.calls) or not step.calls
        suspects = dict(enumerate(step.calls))
        if has_loss_for_each and any(is_bad):
            suspects = {i: call for i, call in suspects.items() if is_bad[i]}
        may_repeat = may_repeat and is_whole(self.model)
        were_all_repeated = bool(suspects)
        for number, call in suspects.items():
            try:
                found = self._repeated(call, device, may_repeat, goes_backward=not any(is_bad))
            except CannotRepeat:
                were_all_repeated = False
                found = _in_inputs(call)
            if found is not None:
                return found._replace(micro_batch=number)

        if any(is_bad):
            # Finite gradients prove finite outputs, and so does a second look at the same weights.
            is_proven = not step.has_bad_gradients or (were_all_repeated and not step.is_late)
            first = is_bad.index(True) if has_loss_for_each else None
            return Origin("loss" if is_proven else None, micro_batch=first)
        if not is_bad:
            return Origin()
        return Origin("backward", overflow="float16" if step.has_loss_scale else None)

    def _repeated(
        self, call: Call | None, device: torch.device, may_repeat: bool, *, goes_backward: bool
    ) -> Origin | None:
        if not may_repeat or call is None or call.function is None or not call.is_intact():
            raise CannotRepeat
        return self._second_look.origin_in(call, device, goes_backward=goes_backward)

    def _module_with_nan_weights(self) -> str | None:
        """A weight may hold inf on purpose."""
        for name, module in modules_of(self.model).items():
            params = [p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p)]
            if Badness.NAN in _badnesses([getattr(p, "ds_tensor", p) for p in params]):
                return name
        return None

    def _in_optimizer(self) -> Origin:
        states = {id(p): own for each in self._optimizers for p, own in _state_of(each).items()}
        for name, module in modules_of(self.model).items():
            own = [states.get(id(param)) for param in module.parameters(recurse=False)]
            if any(_badnesses(tensors_in(own))):
                return Origin("optimizer", name)
        return Origin("optimizer")


def agreed(own: Origin, device: torch.device, *, is_shared: bool) -> Origin:
    """If `is_shared`, it is a collective."""
    if not (dist.is_available() and dist.is_initialized()):
        return first_among_ranks([own])
    if not is_shared:
        return own._replace(rank=None if own.micro_batch is None else dist.get_rank())
    # As bytes, since `all_gather_object` would pick a device by itself.
    text = json.dumps(own._replace(module=own.module and own.module[:128])).encode()
    table = torch.zeros(dist.get_world_size(), _BYTES_OF_AN_ORIGIN, dtype=torch.int32)
    table[dist.get_rank(), : len(text)] = torch.tensor(list(text))
    rows = torch.as_tensor(all_reduce(table.to(device), dist.group.WORLD, "sum")).tolist()
    return first_among_ranks([Origin(*json.loads(bytes(row).rstrip(b"\0"))) for row in rows])


def _in_inputs(call: Call | None) -> Origin | None:
    if call is not None and call.is_intact():
        for tensor in _readable(call.tensors):
            if badness_of(tensor) > Badness.MINUS_INF:
                return Origin("input", rows=bad_rows(tensor, batch_size_of(call.inputs)))
    return None


def _state_of(optimizer: Optimizer) -> dict[object, object]:
    return getattr(optimizer, "state", {})


def _readable(tensors: Sequence[Tensor]) -> list[Tensor]:
    parts = [own_part(tensor.detach()) for tensor in tensors]
    return [part for part in parts if storage_of(part) is not None]


def _badnesses(tensors: Sequence[Tensor]) -> list[Badness]:
    return [badness_of(tensor) for tensor in _readable(tensors)]
