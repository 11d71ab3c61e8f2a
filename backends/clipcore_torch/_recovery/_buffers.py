"""Undoing what a bad forward pass wrote to buffers, such as batch norm's statistics."""

from typing import cast

import torch
from torch import Tensor

from clipcore._adapter import LARGEST_WATCHED_BUFFER, is_buffer_ruined
from clipcore_torch._compute._internals import foreach_copy_, foreach_norm
from clipcore_torch._recovery._trained import Trained

_Kind = tuple[torch.device, torch.dtype]


class Buffers:
    """A copy of the buffers as the last good step left them. No call waits for the device."""

    def __init__(self, trained: Trained) -> None:
        found = {place: place() for place in trained.buffers()}
        sizes = {place: buffer.numel() for place, buffer in found.items() if buffer is not None}
        self._places = [place for place, size in sizes.items() if size <= LARGEST_WATCHED_BUFFER]
        self._shapes: list[tuple[_Kind, list[torch.Size]]] = []
        self._good: dict[_Kind, Tensor] = {}
        self._good_norms: dict[_Kind, Tensor] = {}
        self._times_ruined: Tensor | None = None
        """In a row. It is None until a step has shown what size the buffers rightly have."""
        self._take_as_good(self._by_kind())

    def after_step(self, skip: bool | Tensor) -> Tensor | None:
        """Put them back if the step was skipped, or ruined them. Returns a flag for the latter."""
        by_kind = self._by_kind()
        if not by_kind:
            return None
        if _shapes(by_kind) != self._shapes:
            self._take_as_good(by_kind)
        device = next(iter(by_kind))[0]
        norms = {kind: _norms(by_kind[kind]) for kind in self._good_norms}
        is_ruined = torch.zeros((), dtype=torch.bool, device=device)
        for kind, now in norms.items():
            times = None if self._times_ruined is None else self._times_ruined.to(now.device)
            flags = cast(Tensor, is_buffer_ruined(self._good_norms[kind], now, times))
            is_ruined |= flags.any().to(device)
        goes_back = is_ruined | (skip if isinstance(skip, bool) else skip.to(device))
        times = is_ruined * (1 if self._times_ruined is None else self._times_ruined + 1)
        if not (skip is True and self._times_ruined is None):
            self._times_ruined = times

        for kind, buffers in by_kind.items():
            flag = goes_back.to(kind[0])
            self._good[kind] = good = torch.where(flag, self._good[kind], _flat(buffers))
            if kind in norms:
                self._good_norms[kind] = torch.where(flag, self._good_norms[kind], norms[kind])
            if not flag.is_cpu or flag:
                parts = good.split([buffer.numel() for buffer in buffers])
                foreach_copy_(buffers, list(map(Tensor.view_as, parts, buffers)))
        return is_ruined & ~skip if isinstance(skip, Tensor) else is_ruined & (not skip)

    def _by_kind(self) -> dict[_Kind, list[Tensor]]:
        by_kind: dict[_Kind, list[Tensor]] = {}
        for place in self._places:
            if (buffer := place()) is not None and buffer.numel():
                by_kind.setdefault((buffer.device, buffer.dtype), []).append(buffer)
        return by_kind

    def _take_as_good(self, by_kind: dict[_Kind, list[Tensor]]) -> None:
        self._good = {kind: _flat(buffers) for kind, buffers in by_kind.items()}
        floats = [kind for kind in by_kind if kind[1].is_floating_point and kind[1].itemsize > 1]
        self._good_norms = {kind: _norms(by_kind[kind]) for kind in floats}
        self._times_ruined = None
        self._shapes = _shapes(by_kind)


def _shapes(by_kind: dict[_Kind, list[Tensor]]) -> list[tuple[_Kind, list[torch.Size]]]:
    return [(kind, [buffer.shape for buffer in buffers]) for kind, buffers in by_kind.items()]


def _flat(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.reshape(-1) for buffer in buffers])


def _norms(buffers: list[Tensor]) -> Tensor:
    wide = torch.promote_types(buffers[0].dtype, torch.float32)
    return torch.stack(foreach_norm(buffers, 1, dtype=wide))
