"""The binding of kernel.c, which passes over many CPU tensors in one call.

The kernel is optional: `hatch_build.py` compiles it at install time if there is a compiler. A call
describes its tensors in a `Table`. The table lists those that the kernel cannot take, and the
caller in `_cpu` handles them with PyTorch's operations.
"""

import array
import ctypes
import os
import zlib
from collections.abc import Callable, Sequence
from ctypes import c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clipcore_torch._compute import _internals
from clipcore_torch._compute._kernels import has_no_gaps

# These mirror `enum operation` and the fields of `matrix` in kernel.c.
_SQUARED_NORMS, _SQUARED_DISTANCES, _DOT_PRODUCTS, _SCALE, _SHRINK_CHANGES = range(5)
_ADDRESS, _OTHER_ADDRESS, _DTYPE, _ROWS, _LENGTH, _FIELD_COUNT = range(6)

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Table(NamedTuple):
    """Tensors as the kernel sees them: each is a `matrix` with rows of equal length.

    An operation has one result, or takes one factor, for each row. A tensor that is left out keeps
    its rows, but with a length of 0, so that the other tensors' rows stay in their places.
    """

    fields: Any
    """The fields of all matrices, as a flat list or `array.array` of integers."""
    rows: int
    """The number of rows in all matrices together."""
    left_out: list[int]
    """The positions of the tensors that the kernel cannot take."""

    def split_into_rows(self, row_counts: Sequence[int], unsuited: Sequence[int]) -> "Table":
        """Return a table with so many rows for each tensor, which also leaves out `unsuited`."""
        fields = list(self.fields)
        sizes = fields[_LENGTH::_FIELD_COUNT]
        fields[_ROWS::_FIELD_COUNT] = row_counts
        fields[_LENGTH::_FIELD_COUNT] = [n // k for n, k in zip(sizes, row_counts, strict=True)]
        for position in unsuited:
            fields[position * _FIELD_COUNT + _LENGTH] = 0
        return Table(fields, sum(row_counts), sorted({*self.left_out, *unsuited}))


class Native:
    """One build of the kernel. Without a `path` it supports no dtype, and leaves all tensors out.

    Autograd does not see what the kernel writes, so the caller must bump the tensors' versions.
    """

    def __init__(self, path: Path | None = None, variant: str = "") -> None:
        self.description = "PyTorch's operations (no native kernel was built at install)"
        self._dtype_codes: dict[torch.dtype, int] = {}
        self._function = None
        if path is None:
            return
        library = ctypes.CDLL(str(path))
        self._function = library.clipcore_run
        self._function.argtypes = [c_int, c_void_p, c_int64, c_void_p, c_int, c_void_p]
        self._dtype_codes = {torch.float32: 0, torch.bfloat16: 1}
        if c_int.in_dll(library, "clipcore_has_float16").value:
            self._dtype_codes[torch.float16] = 2
        # A forked child has none of its parent's threads, and would wait for them forever.
        self._is_forked = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_is_forked", True))
        self._openmp = _internals.find_gomp_parallel()
        threads = "PyTorch's threads" if self._openmp else "its own threads"
        self.description = f"native ({variant}, on {threads})"

    def table(self, tensors: Sequence[Tensor | None]) -> Table:
        """Return a table with one row for each tensor. A `None` gets an empty row."""
        # With many small tensors this loop is most of the step, so it calls no helper.
        fields: list[int] = []
        left_out = []
        dtype_codes = self._dtype_codes
        strided = torch.strided
        for tensor in tensors:
            if tensor is not None:
                code = dtype_codes.get(tensor.dtype) if type(tensor) in _PLAIN_TYPES else None
                if (
                    code is not None
                    and tensor.is_cpu
                    and tensor.layout is strided
                    and (tensor.is_contiguous() or has_no_gaps(tensor))
                    and (address := tensor.data_ptr())
                ):
                    fields += (address, 0, code, 1, tensor.numel())
                    continue
                left_out.append(len(fields) // _FIELD_COUNT)
            fields += (0, 0, 0, 1, 0)
        return Table(fields, len(tensors), left_out)

    def pair_table(self, firsts: Sequence[Tensor], seconds: Sequence[Tensor]) -> Table:
        """Return a table with one row for each pair, if its two tensors lie alike in memory."""
        table = self.table(firsts)
        second_table = self.table(seconds)
        fields = table.fields
        fields[_OTHER_ADDRESS::_FIELD_COUNT] = second_table.fields[_ADDRESS::_FIELD_COUNT]
        left_out = {*table.left_out, *second_table.left_out}
        for i, (a, b) in enumerate(zip(firsts, seconds, strict=True)):
            if i in left_out or (a.dtype, a.shape, a.stride()) != (b.dtype, b.shape, b.stride()):
                left_out.add(i)
                fields[i * _FIELD_COUNT + _LENGTH] = 0
        return Table(fields, table.rows, sorted(left_out))

    def squared_norms(self, table: Table) -> NDArray[np.float64]:
        return self._run(_SQUARED_NORMS, table, bytes(8 * table.rows))

    def prepare_norms(self, table: Table) -> Callable[[], NDArray[np.float64]]:
        """Return a function that measures the rows' 2-norms, valid while no tensor is moved."""
        packed = table._replace(fields=array.array("q", table.fields))
        return lambda: np.sqrt(self.squared_norms(packed))

    def squared_distances(self, pairs: Table) -> NDArray[np.float64]:
        return self._run(_SQUARED_DISTANCES, pairs, bytes(8 * pairs.rows))

    def dot_products(self, pairs: Table) -> NDArray[np.float64]:
        return self._run(_DOT_PRODUCTS, pairs, bytes(8 * pairs.rows))

    def scale(self, table: Table, factors: NDArray[Any]) -> None:
        """Multiply each row by its factor, in place."""
        assert factors.shape == (table.rows,)
        self._run(_SCALE, table, factors.astype(np.float64, copy=False).tobytes())

    def shrink_changes(self, pairs: Table, fractions: NDArray[np.float64]) -> None:
        """Move each pair's first tensor to a fraction of the way from the second, in place."""
        self._run(_SHRINK_CHANGES, pairs, fractions.tobytes())

    def _run(self, operation: int, table: Table, row_values: bytes) -> NDArray[np.float64]:
        """Call the kernel with a float64 for each row, and return those as it has left them."""
        # An `array.array` gives its address ten times as fast as a NumPy array.
        values = array.array("d", row_values)
        if self._function is not None:
            fields = array.array("q", table.fields) if type(table.fields) is list else table.fields
            matrices = fields.buffer_info()[0]
            count = len(fields) // _FIELD_COUNT
            address = values.buffer_info()[0]
            threads = 1 if self._is_forked else torch.get_num_threads()
            if self._function(operation, matrices, count, address, threads, self._openmp):
                raise MemoryError("clipcore's kernel could not allocate its list of tasks")
        return np.frombuffer(values)


def load(variants: Sequence[str]) -> Native:
    """Load the first of `variants` that has been built from the present kernel.c.

    A build's name holds the checksum of its source, since a `git pull` can leave an old build here.
    """
    folder = Path(__file__).parent
    try:
        checksum = zlib.crc32((folder / "kernel.c").read_bytes())
    except OSError:
        return Native()
    for variant in variants:
        try:
            return Native(folder / f"kernel-{checksum:08x}.{variant}.so", variant)
        except OSError:
            continue
    return Native()


_HAS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
NATIVE = load(["avx2", "portable"] if _HAS_AVX2 else ["portable"])


def describe() -> str:
    """Return the line that `clipcore info` shows for the CPU kernel."""
    return NATIVE.description
