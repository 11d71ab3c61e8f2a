"""Answering the core's questions about a bad step, by a forward replay where that is safe."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from clipcore._guard._nan_origin import BadStepEvidence, CannotReplay, Origin, first_among_ranks
from clipcore_torch._compute._ops import all_reduce, peaks_of
from clipcore_torch._origin._calls import Call
from clipcore_torch._origin._internals import storage_of, without_wrappers
from clipcore_torch._origin._replay import Replay, is_whole, modules_of
from clipcore_torch._origin._values import Badness, bad_rows, badness_of, batch_size_of, tensors_in
from clipcore_torch._params._sharding import own_part

_BYTES_OF_AN_ORIGIN = 1024


class Evidence(NamedTuple):
    """What this rank has kept of one step. The flags are as in `BadStepEvidence`."""

    calls: list[Call | None]
    losses: list[Tensor]
    has_loss_scale: bool
    keeps_bad_gradients: bool
    is_late: bool = False


class Inspector:
    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.model = without_wrappers(model)
        self._optimizers = optimizers
        self._replay = Replay(self.model)

    def tidy_up(self) -> None:
        self._replay.tidy_up()

    def examine(self, step: Evidence, device: torch.device, *, may_replay: bool) -> BadStepEvidence:
        """It reaches no collective."""
        replay = self._replay if may_replay and is_whole(self.model) else None
        return _Examination(self.model, self._optimizers, step, device, replay)


class _Examination(BadStepEvidence):
    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        step: Evidence,
        device: torch.device,
        replay: Replay | None,
    ) -> None:
        self.losses = [loss.item() for loss in step.losses]
        self.micro_batches = len(step.calls)
        self.has_loss_scale = step.has_loss_scale
        self.keeps_bad_gradients = step.keeps_bad_gradients
        self.is_late = step.is_late
        self._model = model
        self._optimizers = optimizers
        self._calls = step.calls
        self._device = device
        self._replay = replay

    def peaks_of_weights(self) -> Mapping[str | None, float]:
        def tensors_of(param: Tensor) -> list[Tensor]:
            own = _readable([getattr(param, "ds_tensor", param)])
            return own if param.requires_grad else [part for part in own if not _holds_codes(part)]

        return self._peaks(tensors_of)

    def modules_with_bad_moments(self) -> Sequence[str | None]:
        states = {id(p): own for each in self._optimizers for p, own in _state_of(each).items()}
        peaks = self._peaks(lambda param: tensors_in(states.get(id(param))))
        return [module for module, peak in peaks.items() if not math.isfinite(peak)]

    def origin_in_inputs(self, micro_batch: int) -> Origin | None:
        call = self._calls[micro_batch]
        if call is not None and call.is_intact():
            for tensor in _readable(call.tensors):
                if badness_of(tensor) > Badness.MINUS_INF:
                    return Origin("input", rows=bad_rows(tensor, batch_size_of(call.inputs)))
        return None

    def origin_in_replay(self, micro_batch: int, *, goes_backward: bool) -> Origin | None:
        call = self._calls[micro_batch]
        replay = self._replay
        if replay is None or call is None or call.function is None or not call.is_intact():
            raise CannotReplay
        return replay.origin_in(call, self._device, goes_backward=goes_backward)

    def _peaks(self, tensors_of: Callable[[Tensor], list[Tensor]]) -> dict[str | None, float]:
        """By module, with one wait for each device."""
        owned = [
            (name, part)
            for name, module in modules_of(self._model).items()
            for param in module.parameters(recurse=False)
            if not nn.parameter.is_lazy(param)
            for part in _readable(tensors_of(param))
        ]
        worst: dict[str | None, float] = {}
        for (name, _), peak in zip(owned, peaks_of([part for _, part in owned]), strict=True):
            if math.isnan(peak) or peak >= worst.get(name, 0.0):
                worst[name] = peak
        return worst


def agreed(own: Origin, device: torch.device, group: Any) -> Origin:
    """The earliest origin among the group's ranks. With a group it is a collective."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return first_among_ranks([own])
    if group is None:
        return own._replace(rank=None if own.micro_batch is None else dist.get_rank())
    # As bytes, since `all_gather_object` would pick a device by itself.
    text = json.dumps(own._replace(module=own.module and own.module[:128])).encode()
    table = torch.zeros(group.size(), _BYTES_OF_AN_ORIGIN, dtype=torch.int32)
    table[group.rank(), : len(text)] = torch.tensor(list(text))
    rows = torch.as_tensor(all_reduce(table.to(device), group, "sum")).tolist()
    first = first_among_ranks([Origin(*json.loads(bytes(row).rstrip(b"\0"))) for row in rows])
    return (
        first
        if first.rank is None
        else first._replace(rank=dist.get_global_rank(group, first.rank))
    )


def _holds_codes(frozen: Tensor) -> bool:
    """Whether it holds packed 4-bit codes in a float dtype, as QLoRA's weights do under FSDP.

    Some codes read as NaN, and their neighbours as numbers at the very end of the dtype's range.
    """
    if badness_of(frozen) != Badness.NAN:
        return False
    return bool(frozen.nan_to_num(0, 0, 0).abs().max() > torch.finfo(frozen.dtype).max / 4)


def _state_of(optimizer: Optimizer) -> dict[object, object]:
    return getattr(optimizer, "state", {})


def _readable(tensors: Iterable[Tensor]) -> list[Tensor]:
    parts = [own_part(tensor.detach()) for tensor in tensors]
    return [part for part in parts if storage_of(part) is not None]
