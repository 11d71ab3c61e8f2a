"""Undoing what a bad forward pass wrote to buffers, such as batch norm's statistics."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, nn

from clipcore._guard._writes import (
    FIRST_HABIT,
    FIRST_JUMP_COUNT,
    HABITUAL,
    LARGEST_REPAIRED_BUFFER,
    is_buffer_ruined,
    next_habit,
)
from clipcore_torch._attach import _internals
from clipcore_torch._attach._supervisor import Supervisor
from clipcore_torch._compute._internals import foreach_copy_, foreach_norm
from clipcore_torch._compute._kernels import is_capturing
from clipcore_torch._params._sharding import own_part
from clipcore_torch._params._tensors import StepTensors

Place: TypeAlias = Callable[[], Tensor | None]
"""Returns the tensor that is there now, since modules and optimizers may replace theirs."""

_LARGEST_INTEGER_BUFFER = 2**16
"""Larger buffers of integers are the frozen weights of a quantised model."""


def values_of(tensor: Any) -> Tensor | None:
    """This rank's part of a tensor. Autograd does not see writes to it."""
    if type(tensor) in (Tensor, nn.Parameter):  # The usual case, at a third of the cost.
        return None if tensor.is_meta else tensor.data
    if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    with torch.no_grad():
        return own_part(tensor).data


def buffers_of(model: nn.Module) -> list[Place]:
    """The buffers that a checkpoint holds. The others are caches and constants."""
    return [
        functools.partial(_buffer, module, name)
        for module in model.modules()
        for name in _internals.saved_buffer_names(module)
    ]


def _buffer(module: nn.Module, name: str) -> Tensor | None:
    buffer = values_of(_internals.buffer_named(module, name))
    if buffer is None or buffer.layout != torch.strided or buffer.is_inference():
        return None
    if 0 in (strides := buffer.stride()):  # An expanded tensor can be written only as its source.
        sizes = [
            n if stride else min(n, 1) for n, stride in zip(buffer.shape, strides, strict=True)
        ]
        buffer = buffer.as_strided(sizes, strides)
    is_float = buffer.is_floating_point() and buffer.itemsize > 1
    return buffer if is_float or buffer.numel() <= _LARGEST_INTEGER_BUFFER else None


class _Group:
    """A copy of the buffers that share a device and a dtype, as they were before the step."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self.shapes = [buffer.shape for buffer in buffers]
        self._sizes = [buffer.numel() for buffer in buffers]
        self._repeats = torch.tensor(self._sizes).to(buffers[0].device, non_blocking=True)
        self.good, self.good_norms = self.measured(buffers)
        self.habits = torch.full_like(self.good_norms, FIRST_HABIT)

    def measured(self, buffers: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The buffers as one vector, and the norm of each."""
        flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
        wide = flat.abs().float() if flat.is_complex() else flat.float()
        return flat, torch.stack(foreach_norm(wide.split(self._sizes), 1))

    def put_back(self, buffers: list[Tensor], flat: Tensor, norms: Tensor, flags: Tensor) -> None:
        """Restore the buffers that `flags` marks, and take the others as good."""
        if flags.is_cpu and not flags.any():
            self.good, self.good_norms = flat, norms
            return
        elements = flags.repeat_interleave(self._repeats, output_size=len(flat))
        self.good = torch.where(elements, self.good, flat)
        self.good_norms = torch.where(flags, self.good_norms, norms)
        foreach_copy_(buffers, [*map(Tensor.view_as, self.good.split(self._sizes), buffers)])


class BufferRepair(Supervisor):
    """Puts the buffers back after a step that was skipped, or whose batch ruined them.

    What the user wrote between two steps stays. To tell that apart, it copies the buffers just
    before the forward pass. Where it sees no forward pass, it repairs only the buffers that change
    on every step. No call waits for the device.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._places: list[Place] = []
        self._groups: dict[tuple[torch.device, torch.dtype], _Group] = {}
        self._jumps_in_a_row: Tensor | None = None
        self._has_seen_forward = False
        self._is_under_way = False
        self.start_again()

    def start_again(self) -> None:
        """Look for the buffers anew, and take them as good."""
        self._places = buffers_of(self.model)
        self._jumps_in_a_row = None
        self._copy()

    def before_forward(self) -> None:
        """Only a step's first call counts."""
        if not self._has_seen_forward:
            self._has_seen_forward = True
            self._copy()

    def begin(self, tensors: StepTensors | None, closure_loss: object) -> None:
        self._is_under_way = tensors is None or not is_capturing(tensors.device)

    def end(self, skip: bool | Tensor, *, was_clipped: bool) -> None:
        if self._is_under_way:
            self._is_under_way = False
            self.after_step(skip, repairs_jumps=False)

    def after_step(self, skip: bool | Tensor, *, repairs_jumps: bool = True) -> Tensor | bool:
        """Repair the buffers. Returns whether a step that was not skipped had ruined them."""
        has_seen_forward, self._has_seen_forward = self._has_seen_forward, False
        found = [(group, own, *group.measured(own)) for group, own in self._present()]
        if not found:
            return False
        device = found[0][2].device
        jumps = self._jumps_in_a_row
        # Before the first step the copy may be older than a checkpoint that was loaded since.
        is_copy_fresh = has_seen_forward or jumps is not None
        if jumps is None or not repairs_jumps:
            jumps = torch.full((), FIRST_JUMP_COUNT, device=device)
        is_ruined = torch.zeros((), dtype=torch.bool, device=device)
        written_by_forward = []
        for group, _, _, norms in found:
            is_habit, is_lost = group.habits > HABITUAL, ~norms.isfinite()
            ruined = cast(Tensor, is_buffer_ruined(group.good_norms, norms, jumps.to(norms.device)))
            is_ruined |= (ruined & (is_habit | (is_lost & has_seen_forward))).any().to(device)
            written_by_forward.append(is_habit | has_seen_forward if is_copy_fresh else is_lost)

        is_skipped = (
            skip.to(device) if isinstance(skip, Tensor) else torch.full_like(is_ruined, skip)
        )
        for (group, buffers, flat, norms), flags in zip(found, written_by_forward, strict=True):
            group.habits = next_habit(group.habits, norms != group.good_norms)
            group.put_back(buffers, flat, norms, flags & (is_ruined | is_skipped).to(flags.device))
        self._jumps_in_a_row = torch.where(is_skipped, jumps, is_ruined * (jumps + 1))
        return is_ruined & ~is_skipped

    @torch.no_grad()
    def repair_nonfinite(self) -> None:
        """Undo a NaN micro-batch whose step is yet to come. It waits for the device."""
        for group, buffers in self._present():
            flat, norms = group.measured(buffers)
            is_lost = ~norms.isfinite() & group.good_norms.isfinite()
            is_lost &= (group.habits > HABITUAL) | self._has_seen_forward
            if is_lost.any():
                group.put_back(buffers, flat, norms, is_lost)

    def _copy(self) -> None:
        for group, buffers in self._present():
            group.good, group.good_norms = group.measured(buffers)

    def _present(self) -> list[tuple[_Group, list[Tensor]]]:
        """The buffers by group. A group whose shapes have changed starts anew."""
        if not self._places:
            return []
        by_kind: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for place in self._places:
            if (buffer := place()) is not None and 0 < buffer.numel() <= LARGEST_REPAIRED_BUFFER:
                by_kind.setdefault((buffer.device, buffer.dtype), []).append(buffer)
        for kind, buffers in by_kind.items():
            group = self._groups.get(kind)
            if group is None or group.shapes != [buffer.shape for buffer in buffers]:
                self._groups[kind] = _Group(buffers)
        return [(self._groups[kind], buffers) for kind, buffers in by_kind.items()]
