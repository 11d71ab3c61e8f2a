"""The optional kernel in kernel.c, which `hatch_build.py` compiles at install if it can."""

import array
import ctypes
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clipcore_torch._compute import _internals
from clipcore_torch._compute._kernels import has_no_gaps

_SQUARES, _SQUARED_DISTANCES, _PRODUCTS, _SCALE, _MOVE_BACK = range(5)
_FIELDS = 5
_PLAIN = (Tensor, torch.nn.Parameter)


class Table(NamedTuple):
    """Tensors as the kernel's `matrix`. One that it cannot read keeps its rows, with no length."""

    fields: Any
    """A list of integers, or an array of them."""
    rows: int
    left_out: list[int]
    """The positions of those."""


class Native:
    """As it stands, for an install without the kernel: it leaves every tensor out."""

    description = "PyTorch's operations (no native kernel was built at install)"

    def __init__(self) -> None:
        self._kinds: dict[torch.dtype, int] = {}

    def table(self, tensors: Sequence[Tensor | None]) -> Table:
        """With a row for each tensor."""
        fields: list[int] = []
        left_out = []
        kinds = self._kinds
        strided = torch.strided
        for tensor in tensors:  # With many small tensors this loop is most of the step.
            if tensor is not None:
                kind = kinds.get(tensor.dtype) if type(tensor) in _PLAIN else None
                if (
                    kind is not None
                    and tensor.is_cpu
                    and tensor.layout is strided
                    and (tensor.is_contiguous() or has_no_gaps(tensor))
                    and (address := tensor.data_ptr())
                ):
                    fields += (address, 0, kind, 1, tensor.numel())
                    continue
                left_out.append(len(fields) // _FIELDS)
            fields += (0, 0, 0, 1, 0)
        return Table(fields, len(tensors), left_out)

    def squares(self, table: Table) -> NDArray[np.float64]:
        return self._run(_SQUARES, table, bytes(8 * table.rows))

    def prepared_norms(self, table: Table) -> Callable[[], NDArray[np.float64]]:
        """A function that gives the rows' 2-norms, for as long as the tensors stay in place."""
        packed = table._replace(fields=array.array("q", table.fields))
        return lambda: np.sqrt(self.squares(packed))

    def table_of_pairs(self, firsts: Sequence[Tensor], seconds: Sequence[Tensor]) -> Table:
        """With a row for each pair. Those whose elements do not lie alike are left out too."""
        table = self.table(firsts)
        others = self.table(seconds)
        fields = table.fields
        fields[1::_FIELDS] = others.fields[::_FIELDS]
        left_out = {*table.left_out, *others.left_out}
        for position, pair in enumerate(zip(firsts, seconds, strict=True)):
            if position in left_out or not _are_alike(*pair):
                left_out.add(position)
                fields[position * _FIELDS + 4] = 0
        return Table(fields, table.rows, sorted(left_out))

    def squared_distances(self, pairs: Table) -> NDArray[np.float64]:
        return self._run(_SQUARED_DISTANCES, pairs, bytes(8 * pairs.rows))

    def products(self, pairs: Table) -> NDArray[np.float64]:
        return self._run(_PRODUCTS, pairs, bytes(8 * pairs.rows))

    def move_back(self, pairs: Table, shares: NDArray[np.float64]) -> None:
        """Keep a share of the way from each second tensor to the first, as `scale` writes."""
        self._run(_MOVE_BACK, pairs, shares.tobytes())

    def scale(self, table: Table, factors: NDArray[Any]) -> None:
        """By a factor for each row. The caller tells autograd of the writes."""
        assert factors.shape == (table.rows,)
        self._run(_SCALE, table, factors.astype(np.float64, copy=False).tobytes())

    def _run(self, pass_: int, table: Table, doubles: bytes) -> NDArray[np.float64]:
        return np.frombuffer(doubles).copy()


class _Compiled(Native):
    """The kernel, loaded through `ctypes`."""

    def __init__(self, path: Path, variant: str) -> None:
        library = ctypes.CDLL(str(path))
        pointer = ctypes.c_void_p
        self._function = library.clipcore_run
        self._function.argtypes = [
            ctypes.c_int,
            pointer,
            ctypes.c_int64,
            pointer,
            ctypes.c_int,
            pointer,
        ]
        self._kinds = {torch.float32: 0, torch.bfloat16: 1}
        if ctypes.c_int.in_dll(library, "clipcore_has_float16").value:
            self._kinds[torch.float16] = 2
        # A forked child has none of its parent's threads, and would wait for them for ever.
        self._is_forked = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_is_forked", True))
        self._team = _internals.openmp_team_runner()
        threads = "PyTorch's threads" if self._team else "its own threads"
        self.description = f"native ({variant}, on {threads})"

    def _run(self, pass_: int, table: Table, doubles: bytes) -> NDArray[np.float64]:
        # These tell their address ten times as fast as NumPy's arrays.
        fields = array.array("q", table.fields) if type(table.fields) is list else table.fields
        values = array.array("d", doubles)
        matrices = fields.buffer_info()[0]
        count = len(fields) // _FIELDS
        threads = 1 if self._is_forked else torch.get_num_threads()
        if self._function(pass_, matrices, count, values.buffer_info()[0], threads, self._team):
            raise MemoryError("clipcore's kernel could not allocate its list of tasks")
        return np.frombuffer(values)


def in_rows(table: Table, rows: Sequence[int], unfit: Sequence[int]) -> Table:
    """`table` with each tensor cut into so many rows, and with the `unfit` ones left out too."""
    fields = list(table.fields)
    fields[3::_FIELDS] = rows
    fields[4::_FIELDS] = [size // n for size, n in zip(fields[4::_FIELDS], rows, strict=True)]
    for position in unfit:
        fields[position * _FIELDS + 4] = 0
    return Table(fields, sum(rows), sorted({*table.left_out, *unfit}))


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return a.dtype is b.dtype and a.shape == b.shape and a.stride() == b.stride()


def load(variants: Sequence[str]) -> Native:
    """The first that was built from this source. After a `git pull`, an older build may be here."""
    folder = Path(__file__).parent
    try:
        version = f"{zlib.crc32((folder / 'kernel.c').read_bytes()):08x}"
    except OSError:
        return Native()
    for variant in variants:
        try:
            return _Compiled(folder / f"kernel-{version}.{variant}.so", variant)
        except OSError:
            continue
    return Native()


_HAS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
NATIVE = load(["avx2", "portable"] if _HAS_AVX2 else ["portable"])


def describe() -> str:
    return NATIVE.description
