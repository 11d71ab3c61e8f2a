"""Finds where the NaN or inf of a non-finite step began.

The core asks the questions and draws the conclusion. This package answers them for PyTorch: it
reads the weights, the optimizer's state and the inputs, and runs a forward replay where that is
safe.

- `_recording` keeps the inputs of each forward pass. Nothing else here runs on a healthy step.
- `_replay` runs one of those passes again, and then undoes its side effects.
- `_tracer` follows NaN and inf through the operations of that replay.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from clipcore._guard._nan_origin import CannotReplay, Origin, OriginEvidence, choose_earliest_origin
from clipcore_torch._attach._internals import undo_all
from clipcore_torch._compute import all_reduce, select_ops
from clipcore_torch._compute._kernels import group_by_device_and_dtype
from clipcore_torch._origin._internals import get_storage, unwrap_model
from clipcore_torch._origin._recording import ForwardPass, find_tensors
from clipcore_torch._origin._replay import bare_named_modules, can_run_alone, replay_forward_pass
from clipcore_torch._origin._tracer import Severity, has_float_values, nonfinite_rows, severity
from clipcore_torch._params._sharding import is_distributed, local_part

_MAX_ORIGIN_BYTES = 1024
_MAX_MODULE_NAME = 128
"""A longer name is cut short between ranks, so that the origin fits into those bytes."""


class RecordedStep(NamedTuple):
    """What this rank has kept of one step. The core's evidence class explains the three flags."""

    calls: list[ForwardPass | None]
    """Each micro-batch's forward pass, or None where its inputs were not recorded."""
    losses: list[Tensor]
    has_loss_scale: bool
    keeps_nonfinite_gradients: bool
    is_late: bool = False


class Inspector:
    """Gives the core its evidence about the non-finite steps of one model."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.model = unwrap_model(model)
        self.optimizers = optimizers
        self.undos: list[Callable[[], Any]] = []
        """The functions that undo the side effects of a forward replay that is under way."""

    def examine(
        self, step: RecordedStep, device: torch.device, *, may_replay: bool
    ) -> OriginEvidence:
        """Return the evidence about `step`. None of its methods joins a collective."""
        return _TorchEvidence(self, step, device, may_replay and can_run_alone(self.model))

    def undo_replay(self) -> None:
        """Finish undoing a forward replay that was interrupted. This is safe at any time."""
        undo_all(self.undos)


class _TorchEvidence(OriginEvidence):
    """Answers the core's questions about one non-finite step."""

    def __init__(
        self, inspector: Inspector, step: RecordedStep, device: torch.device, may_replay: bool
    ) -> None:
        self.losses = [loss.item() for loss in step.losses]
        self.micro_batches = len(step.calls)
        self.has_loss_scale = step.has_loss_scale
        self.keeps_nonfinite_gradients = step.keeps_nonfinite_gradients
        self.is_late = step.is_late
        self._inspector = inspector
        self._passes = step.calls
        self._device = device
        self._may_replay = may_replay

    def measure_weight_peaks(self) -> Mapping[str | None, float]:
        def get_weights(param: Tensor) -> list[Tensor]:
            # ZeRO 3 empties the parameter, and keeps this rank's part in `ds_tensor`.
            parts = _readable_parts([getattr(param, "ds_tensor", param)])
            return [part for part in parts if param.requires_grad or not _holds_4bit_codes(part)]

        return _peaks_by_module(self._inspector.model, get_weights)

    def find_nonfinite_moments(self) -> Sequence[str | None]:
        states = {
            id(param): state
            for optimizer in self._inspector.optimizers
            for param, state in getattr(optimizer, "state", {}).items()
        }
        peaks = _peaks_by_module(
            self._inspector.model, lambda p: _readable_parts(find_tensors(states.get(id(p))))
        )
        return [module for module, peak in peaks.items() if not math.isfinite(peak)]

    def find_in_inputs(self, micro_batch: int) -> Origin | None:
        forward = self._passes[micro_batch]
        if forward is not None and forward.has_same_inputs():
            for tensor in _readable_parts(forward.tensors):
                if severity(tensor) > Severity.MINUS_INF:
                    return Origin("input", rows=nonfinite_rows(tensor, forward.batch_size()))
        return None

    def find_in_replay(self, micro_batch: int, *, goes_backward: bool) -> Origin | None:
        forward = self._passes[micro_batch]
        if not self._may_replay or forward is None or not forward.can_run_again():
            raise CannotReplay
        model, undos = self._inspector.model, self._inspector.undos
        return replay_forward_pass(model, forward, self._device, undos, goes_backward)


def agree_on_origin(origin: Origin, device: torch.device, group: Any) -> Origin:
    """Return the earliest origin among the group's ranks. With a group, this is a collective."""
    if not is_distributed() or dist.get_world_size() == 1:
        return choose_earliest_origin([origin])
    if group is None:
        return origin._replace(rank=None if origin.micro_batch is None else dist.get_rank())
    # The origins travel as bytes in a tensor, since `all_gather_object` picks a device by itself.
    module = origin.module and origin.module[:_MAX_MODULE_NAME]
    encoded = json.dumps(origin._replace(module=module)).encode()
    table = torch.zeros(group.size(), _MAX_ORIGIN_BYTES, dtype=torch.int32)
    table[group.rank(), : len(encoded)] = torch.tensor(list(encoded))
    rows = torch.as_tensor(all_reduce(table.to(device), group, "sum")).tolist()
    first = choose_earliest_origin([Origin(*json.loads(bytes(row).rstrip(b"\0"))) for row in rows])
    if first.rank is None:
        return first
    return first._replace(rank=dist.get_global_rank(group, first.rank))


@torch.no_grad()
def _peaks_by_module(
    model: nn.Module, get_tensors: Callable[[Tensor], list[Tensor]]
) -> dict[str | None, float]:
    """Return each module's largest magnitude, or NaN, among the tensors for its parameters.

    The modules are in the model's order. This waits once for each device and dtype.
    """
    named_tensors = [
        (name, tensor)
        for name, module in bare_named_modules(model).items()
        for param in module.parameters(recurse=False)
        if not nn.parameter.is_lazy(param)
        for tensor in get_tensors(param)
    ]
    peaks: dict[str | None, float] = {name: 0.0 for name, _ in named_tensors}
    floats = [tensor if has_float_values(tensor) else None for _, tensor in named_tensors]
    for (device, _), positions in group_by_device_and_dtype(floats).items():
        with np.errstate(all="ignore"):
            norms = select_ops(device).kernels.norms([floats[i] for i in positions], math.inf)
        for position, peak in zip(positions, torch.as_tensor(norms).tolist(), strict=True):
            name = named_tensors[position][0]
            if math.isnan(peak) or peak > peaks[name]:
                peaks[name] = peak
    return peaks


def _holds_4bit_codes(frozen: Tensor) -> bool:
    """Return whether a float tensor really holds packed codes, as QLoRA's weights do under FSDP.

    Some codes read as NaN, and their neighbours as numbers at the very end of the dtype's range.
    """
    if severity(frozen) != Severity.NAN:
        return False
    return bool(frozen.nan_to_num(0, 0, 0).abs().max() > torch.finfo(frozen.dtype).max / 4)


def _readable_parts(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return this rank's parts of the tensors, without those that are sparse or of a subclass."""
    parts = [local_part(tensor.detach()) for tensor in tensors]
    return [part for part in parts if get_storage(part) is not None]
