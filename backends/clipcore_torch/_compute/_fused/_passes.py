"""Reads and scales any number of gradients with one kernel for each dtype."""

from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from clipcore_torch._compute._fused import UnfusableError, _triton
from clipcore_torch._compute._kernels import Grads, has_no_gaps

CHUNK = 8192
DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_Kind: TypeAlias = tuple[type, torch.layout, torch.device, torch.dtype, int]


def uploaded(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """From pinned memory, the host does not wait for the copy."""
    on_host = torch.as_tensor(values, dtype=dtype, device="cpu")
    return (on_host.pin_memory() if device.type == "cuda" else on_host).to(
        device, non_blocking=True
    )


class Passes:
    """Keeps on the device a table of where the gradients are, and sends only what has changed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.chunks: dict[torch.dtype, Tensor] = {}
        self._kinds: list[_Kind | None] = []
        self._known_addresses: list[int] = []

    def aim_at(self, grads: Grads) -> None:
        """Call it first in every step. It raises `UnfusableError` if a gradient is unsuited."""
        # A gradient that is missing for a step keeps its chunks, and the table can stay.
        earlier = self._kinds if len(self._kinds) == len(grads) else [None] * len(grads)
        kinds = [
            kind if g is None else (type(g), g.layout, g.device, g.dtype, g.numel())
            for g, kind in zip(grads, earlier, strict=True)
        ]
        if kinds != self._kinds:
            self._lay_out(kinds)
        if not all(g is None or g.is_contiguous() or has_no_gaps(g) for g in grads):
            raise UnfusableError("a gradient has gaps or repeats in memory")
        addresses = [0 if g is None else g.data_ptr() for g in grads]
        if addresses != self._known_addresses:
            self._addresses = uploaded(addresses, torch.int64, self.device)
            self._known_addresses = addresses

    def norms(self, p: float) -> Tensor:
        """Each gradient's p-norm in float64, from one read, over the whole range of its dtype."""
        norms = torch.empty(len(self._kinds), dtype=torch.float64, device=self.device)
        self._over_chunks(_triton.measure_chunks, self._firsts, self._partials, P=p)
        joined = self._firsts, self._partials, norms
        _triton.launch(_triton.join_chunks, len(norms), *joined, BLOCK=512, P=p)
        return norms

    def scale(self, factors: Tensor) -> None:
        self._over_chunks(_triton.scale_chunks, factors)

    def _over_chunks(self, kernel: Any, *others: Tensor, **constants: float) -> None:
        for dtype, chunks in self.chunks.items():
            tables = chunks, self._addresses, self._sizes
            options = {"DTYPE": _triton.element_type(dtype), "CHUNK": CHUNK, "num_warps": 8}
            _triton.launch(kernel, len(chunks), *tables, *others, **options, **constants)

    def _lay_out(self, kinds: list[_Kind | None]) -> None:
        for kind in set(filter(None, kinds)):
            self._refuse_unsuited(kind)
        sizes = np.array([kind[4] if kind else 0 for kind in kinds])
        counts = -(-sizes // CHUNK)
        chunks = {}
        firsts = np.append(0, np.cumsum(counts))
        owners = np.repeat(np.arange(len(kinds)), counts)
        every = np.stack([owners, np.arange(len(owners)) - firsts[owners]], axis=1)
        for dtype in DTYPES:
            is_own = np.array([kind is not None and kind[3] == dtype for kind in kinds])
            if len(own := every[is_own[owners]]):
                chunks[dtype] = uploaded(own, torch.int32, self.device)
        self._kinds = []  # Until the tables are whole again.
        self._sizes, self._firsts = (uploaded(a, torch.int64, self.device) for a in (sizes, firsts))
        self._partials = torch.empty(2 * len(owners) + 2, dtype=torch.float32, device=self.device)
        self.chunks, self._kinds = chunks, kinds

    def _refuse_unsuited(self, kind: _Kind) -> None:
        cls, layout, device, dtype, _ = kind
        if cls not in (Tensor, torch.nn.Parameter):
            raise UnfusableError(f"a gradient is a {cls.__name__}, and no plain tensor")
        if layout != torch.strided:
            raise UnfusableError("a gradient is sparse")
        if device != self.device:
            raise UnfusableError(f"the gradients are on {self.device} and on {device}")
        if dtype not in DTYPES:
            raise UnfusableError(f"a gradient is in {dtype}")
