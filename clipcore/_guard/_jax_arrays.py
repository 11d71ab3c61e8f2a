"""`Tensors` for JAX, which optax and Keras share. The core is handed the module."""

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clipcore._guard._tensors import Pieces, Program, Tensors
from clipcore._types import Tensor


class JaxArrays(Tensors):
    """An array cannot change, so a write puts a new one into `arrays`."""

    def __init__(self, jax: Any, arrays: Sequence[Any] = ()) -> None:
        self.arrays = list(arrays)
        self._jax = jax

    def run(self, program: Program, given: Any) -> Any:
        values = {position: self.arrays[position] for position in program.reads}
        written, result = _compiled(self._jax)(program, values, given)
        self._put(written)
        return result

    def form_of(self, position: int) -> tuple[tuple[int, ...], int]:
        shards = self._own_shards(position).values()
        return self.arrays[position].shape, sum(shard.nbytes for shard in shards)

    def dtype_of(self, position: int) -> str:
        return str(self.arrays[position].dtype)

    def pieces_of(self, position: int) -> Pieces:
        array = self._array(position)
        shards = self._own_shards(position)
        form = array.shape, array.sharding, list(shards)
        # An array on an accelerator keeps its host copy for life, so a short-lived twin is read.
        twins = [
            own if next(iter(own.devices())).platform == "cpu" else own.copy()
            for own in shards.values()
        ]
        for twin in twins:
            twin.copy_to_host_async()
        return Pieces([*map(np.asarray, twins)], form)

    def restore(self, saved: Mapping[int, Pieces]) -> None:
        self._put({position: self._joined(position, pieces) for position, pieces in saved.items()})

    def read(self, position: int) -> NDArray[Any]:
        return self.to_host(self._array(position))

    def write(self, values: Mapping[int, Any]) -> None:
        self._put({position: self._placed(position, whole) for position, whole in values.items()})

    def to_host(self, result: Tensor) -> NDArray[Any]:
        if result.is_fully_addressable or result.is_fully_replicated:
            return np.array(result)
        return np.asarray(self._among_processes().process_allgather(result, tiled=True))

    def send_to_host(self, result: Tensor) -> None:
        if result.is_fully_replicated:
            result.copy_to_host_async()

    def spans_processes(self) -> bool:
        if self._jax.process_count() == 1:
            return False
        return not all(getattr(array, "is_fully_addressable", True) for array in self.arrays)

    def from_each_process(self, value: Any) -> NDArray[Any]:
        if not self.spans_processes():
            return super().from_each_process(value)
        return np.asarray(self._among_processes().process_allgather(np.float32(value)))

    def _among_processes(self) -> Any:
        return importlib.import_module("jax.experimental.multihost_utils")

    def _array(self, position: int) -> Any:
        """A checkpoint may have been restored as NumPy's."""
        array = self.arrays[position]
        return array if isinstance(array, self._jax.Array) else self._jax.numpy.array(array)

    def _own_shards(self, position: int) -> dict[str, Any]:
        """One of each, where several devices hold the same."""
        array = self._array(position)
        if len(array.sharding.device_set) == 1 and array.is_fully_addressable:
            return {"": array}  # Listing the shards takes longer than copying a small array.
        return {repr(shard.index): shard.data for shard in array.addressable_shards}

    # These make arrays from copies, as a CPU takes over the memory that it is given.

    def _joined(self, position: int, pieces: Pieces) -> Any:
        shape, sharding, indices = pieces.form
        if pieces.arrays[0].shape == shape:
            return self._placed(position, pieces.arrays[0])
        by_index = dict(zip(indices, pieces.arrays, strict=True))
        make = self._jax.make_array_from_callback
        return make(shape, sharding, lambda index: np.array(by_index[repr(index)]))

    def _placed(self, position: int, value: Any) -> Any:
        old = self._array(position)
        whole = np.asarray(value, old.dtype)
        if not old.committed and len(old.sharding.device_set) == 1:
            return self._jax.numpy.array(whole.copy())
        make = self._jax.make_array_from_callback
        return make(old.shape, old.sharding, lambda index: np.array(whole[index]))

    def _put(self, new: Mapping[int, Any]) -> None:
        """All or none. Each is laid out as the old one was, or the next step would compile anew."""
        arrays = list(self.arrays)
        for position, array in new.items():
            old = arrays[position]
            is_misplaced = getattr(old, "committed", False) and array.sharding != old.sharding
            arrays[position] = self._jax.device_put(array, old.sharding) if is_misplaced else array
        self.arrays = arrays


@functools.cache
def _compiled(jax: Any) -> Any:
    def guard_program(program: Program, values: Mapping[int, Tensor], given: Any) -> Any:
        return program(jax.numpy, values, given)

    return jax.jit(guard_program, static_argnums=0)
