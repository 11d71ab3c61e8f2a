"""Undoing what a harmful forward pass wrote to buffers, such as batch norm's statistics.

Skipping a step does not undo its forward pass, so NaN would stay in the running statistics.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, nn

from clipcore._guard._writes import (
    INITIAL_JUMP_COUNT,
    INITIAL_WRITE_FREQUENCY,
    MAX_REPAIRED_BUFFER_SIZE,
    ROUTINE_WRITE_FREQUENCY,
    has_jumped,
    is_buffer_ruined,
    update_write_frequency,
)
from clipcore_torch._attach import _internals
from clipcore_torch._attach._attachment import StepObserver
from clipcore_torch._compute._arrays import is_capturing
from clipcore_torch._compute._internals import foreach_copy_, foreach_norm
from clipcore_torch._compute._kernels import group_by_device_and_dtype
from clipcore_torch._params._sharding import local_part
from clipcore_torch._params._tensors import StepTensors

TensorGetter: TypeAlias = Callable[[], Tensor | None]
"""A function that returns the current tensor, since modules and optimizers may replace theirs."""

_LARGEST_INTEGER_BUFFER = 2**16
"""Larger buffers of integers are the frozen weights of a quantised model."""
_NO_JUMPS = torch.zeros((), dtype=torch.int64, device="cpu")


def local_data(tensor: Any) -> Tensor | None:
    """Return this rank's part of a tensor as `.data`, or None if there are no values."""
    if type(tensor) in (Tensor, nn.Parameter):  # The usual case takes a third of the time.
        return None if tensor.is_meta else tensor.data
    if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    with torch.no_grad():
        return local_part(tensor).data


def find_buffers(model: nn.Module) -> list[TensorGetter]:
    """Return the buffers that a checkpoint holds. The others are caches and constants."""
    return [
        functools.partial(_get_writable_buffer, module, name)
        for module in model.modules()
        for name in _internals.saved_buffer_names(module)
    ]


def _get_writable_buffer(module: nn.Module, name: str) -> Tensor | None:
    buffer = local_data(_internals.get_buffer(module, name))
    if buffer is None or buffer.layout != torch.strided or buffer.is_inference():
        return None
    if 0 in (strides := buffer.stride()):  # An expanded tensor can be written only as its source.
        axes = zip(buffer.shape, strides, strict=True)
        buffer = buffer.as_strided([n if stride else min(n, 1) for n, stride in axes], strides)
    is_float = buffer.is_floating_point() and buffer.itemsize > 1
    return buffer if is_float or buffer.numel() <= _LARGEST_INTEGER_BUFFER else None


class _BufferCopy:
    """A copy of the buffers that share a device and a dtype, as they were before the step.

    Attributes:
        flat: The copied values, in one vector.
        norms: The norm of each copied buffer.
        change_frequency: A moving average of how often each buffer changes in a step.
    """

    def __init__(self, buffers: list[Tensor]) -> None:
        self.shapes = [buffer.shape for buffer in buffers]
        self._sizes = [buffer.numel() for buffer in buffers]
        self._repeats = torch.tensor(self._sizes).to(buffers[0].device, non_blocking=True)
        self.flat, self.norms = self.measure(buffers)
        self.change_frequency = torch.full_like(self.norms, INITIAL_WRITE_FREQUENCY)

    def measure(self, buffers: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the buffers as one vector, and the norm of each."""
        flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
        wide = flat.abs().float() if flat.is_complex() else flat.float()
        return flat, torch.stack(foreach_norm(wide.split(self._sizes), 1))

    def is_healthy_on_cpu(self, norms: Tensor) -> bool:
        """Return True if the host can see at once that no buffer is ruined, as it usually can."""
        if not norms.is_cpu:
            return False
        pairs: Any = zip(self.norms.tolist(), norms.tolist(), strict=True)
        return all(now < math.inf and not has_jumped(before, now) for before, now in pairs)

    def accept_on_cpu(self, flat: Tensor, norms: Tensor) -> None:
        """Take a healthy step's measurement as the copy, with NumPy's cheaper operations."""
        frequency = self.change_frequency.numpy()
        frequency[:] = update_write_frequency(frequency, norms.numpy() != self.norms.numpy())
        self.flat, self.norms = flat, norms

    def restore(self, buffers: list[Tensor], flat: Tensor, norms: Tensor, flags: Tensor) -> None:
        """Restore the buffers that `flags` marks, and copy the others from their measurement."""
        if flags.is_cpu and not flags.any():
            self.flat, self.norms = flat, norms
            return
        elements = flags.repeat_interleave(self._repeats, output_size=len(flat))
        self.flat = torch.where(elements, self.flat, flat)
        self.norms = torch.where(flags, self.norms, norms)
        foreach_copy_(buffers, [*map(Tensor.view_as, self.flat.split(self._sizes), buffers)])


class BufferRepair(StepObserver):
    """Restores the buffers after a step that was skipped, or whose batch ruined them.

    What the user wrote between two steps stays. To recognise such a write, the buffers are copied
    just before the forward pass. Where no forward pass is seen, only the buffers that change on
    every step are repaired. Only `repair_nonfinite` waits for the device.

    A `ClipCallback` makes this the observer of its attachment. A guard calls `after_step` itself.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._copies: dict[tuple[torch.device, torch.dtype], _BufferCopy] = {}
        self._has_seen_forward = False
        self._is_step_running = False
        self.reset()

    def reset(self) -> None:
        """Find the buffers anew, and accept their values."""
        self._getters = find_buffers(self._model)
        self._jumps_in_a_row: Tensor | None = None
        self._copy_buffers()

    def before_forward(self) -> None:
        """Copy the buffers, if this is the step's first forward pass."""
        if not self._has_seen_forward:
            self._has_seen_forward = True
            self._copy_buffers()

    def begin(self, tensors: StepTensors | None, closure_loss: object) -> None:
        self._is_step_running = tensors is None or not is_capturing(tensors.device)

    def end(self, skip: bool | Tensor, bound: object = None) -> None:
        if self._is_step_running:
            self._is_step_running = False
            self.after_step(skip, repairs_jumps=False)

    def after_step(self, skip: bool | Tensor, *, repairs_jumps: bool = True) -> Tensor | bool:
        """Repair the buffers, and return whether a step that was not skipped had ruined them."""
        has_seen_forward, self._has_seen_forward = self._has_seen_forward, False
        groups = [(copy, buffers, *copy.measure(buffers)) for copy, buffers in self._group()]
        if not groups:
            return False
        device = groups[0][2].device
        if skip is False and all(copy.is_healthy_on_cpu(norms) for copy, _, _, norms in groups):
            for copy, _, flat, norms in groups:
                copy.accept_on_cpu(flat, norms)
            self._jumps_in_a_row = _NO_JUMPS
            return False
        jumps = self._jumps_in_a_row
        # Before the first step the copy may be older than a checkpoint that was loaded since.
        is_copy_fresh = has_seen_forward or jumps is not None
        if jumps is None or not repairs_jumps:
            jumps = torch.full((), INITIAL_JUMP_COUNT, device=device)
        is_ruined = torch.zeros((), dtype=torch.bool, device=device)
        written_by_forward = []
        for copy, _, _, norms in groups:
            is_regular, is_nonfinite = (
                copy.change_frequency > ROUTINE_WRITE_FREQUENCY,
                ~norms.isfinite(),
            )
            ruined = cast(Tensor, is_buffer_ruined(copy.norms, norms, jumps.to(norms.device)))
            ruined = ruined & (is_regular | (is_nonfinite & has_seen_forward))
            is_ruined |= ruined.any().to(device)
            written_by_forward.append(
                is_regular | has_seen_forward if is_copy_fresh else is_nonfinite
            )

        is_skipped = (
            skip.to(device) if isinstance(skip, Tensor) else torch.full_like(is_ruined, skip)
        )
        for (copy, buffers, flat, norms), flags in zip(groups, written_by_forward, strict=True):
            copy.change_frequency = update_write_frequency(
                copy.change_frequency, norms != copy.norms
            )
            copy.restore(buffers, flat, norms, flags & (is_ruined | is_skipped).to(flags.device))
        self._jumps_in_a_row = torch.where(is_skipped, jumps, is_ruined * (jumps + 1))
        return is_ruined & ~is_skipped

    @torch.no_grad()
    def repair_nonfinite(self) -> None:
        """Undo a micro-batch with NaN whose step is yet to come. This waits for the device."""
        for copy, buffers in self._group():
            flat, norms = copy.measure(buffers)
            is_lost = ~norms.isfinite() & copy.norms.isfinite()
            is_lost &= (copy.change_frequency > ROUTINE_WRITE_FREQUENCY) | self._has_seen_forward
            if is_lost.any():
                copy.restore(buffers, flat, norms, is_lost)

    def _copy_buffers(self) -> None:
        for copy, buffers in self._group():
            copy.flat, copy.norms = copy.measure(buffers)

    def _group(self) -> list[tuple[_BufferCopy, list[Tensor]]]:
        """Return each copy with its current buffers. One whose shapes have changed is made anew."""
        if not self._getters:
            return []
        current = [
            buffer
            for get in self._getters
            if (buffer := get()) is not None and 0 < buffer.numel() <= MAX_REPAIRED_BUFFER_SIZE
        ]
        groups = []
        for key, positions in group_by_device_and_dtype(current).items():
            buffers = [current[i] for i in positions]
            copy = self._copies.get(key)
            if copy is None or copy.shapes != [buffer.shape for buffer in buffers]:
                copy = self._copies[key] = _BufferCopy(buffers)
            groups.append((copy, buffers))
        return groups
