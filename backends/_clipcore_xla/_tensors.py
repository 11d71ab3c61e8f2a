"""The guard's access to a list of JAX arrays, which may be sharded over devices and processes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import NDArray

from clipcore._guard._compiled._tensors import DeviceProgram, HostShards, TensorList
from clipcore._types import Tensor


@functools.partial(jax.jit, static_argnums=0)
def guard_program(program: DeviceProgram, values: Mapping[int, Tensor], argument: Any) -> Any:
    """Run a program under `jit`. Users see this function's name in JAX's logs and profiles."""
    return program(jnp, values, argument)


class JaxTensorList(TensorList):
    """A `TensorList` of JAX arrays.

    Attributes:
        arrays: The arrays. They are immutable, so each write replaces this list with a new one.
    """

    def __init__(self, arrays: Sequence[Any] = ()) -> None:
        self.arrays = list(arrays)

    def run(self, program: DeviceProgram, argument: Any) -> Any:
        values = {position: self.arrays[position] for position in program.reads}
        written, result = guard_program(program, values, argument)
        self._replace_arrays(written)
        return result

    def shape(self, position: int) -> tuple[int, ...]:
        return tuple(self.arrays[position].shape)

    def dtype_name(self, position: int) -> str:
        return str(self.arrays[position].dtype)

    def local_bytes(self, position: int) -> int:
        return sum(shard.nbytes for shard in _get_local_shards(self._get_array(position)).values())

    def read_shards(self, position: int) -> HostShards:
        array = self._get_array(position)
        shards = _get_local_shards(array)
        # An array on an accelerator keeps its host copy for life, so a short-lived copy is read.
        readable = [
            shard if next(iter(shard.devices())).platform == "cpu" else shard.copy()
            for shard in shards.values()
        ]
        for shard in readable:
            shard.copy_to_host_async()
        placement = array.shape, array.sharding, list(shards)
        return HostShards([np.asarray(shard) for shard in readable], placement)

    def write_shards(self, shards: Mapping[int, HostShards]) -> None:
        self._replace_arrays({i: self._from_shards(i, parts) for i, parts in shards.items()})

    def read(self, position: int) -> NDArray[Any]:
        return self.to_host(self._get_array(position))

    def write(self, values: Mapping[int, Any]) -> None:
        self._replace_arrays({i: self._from_whole(i, value) for i, value in values.items()})

    def to_host(self, result: Tensor) -> NDArray[Any]:
        if result.is_fully_addressable or result.is_fully_replicated:
            return np.array(result)
        return np.asarray(multihost_utils.process_allgather(result, tiled=True))

    def prefetch(self, result: Tensor) -> None:
        if result.is_fully_replicated:
            result.copy_to_host_async()

    def spans_processes(self) -> bool:
        if jax.process_count() == 1:
            return False
        return not all(getattr(array, "is_fully_addressable", True) for array in self.arrays)

    def all_gather(self, value: Any) -> NDArray[Any]:
        if not self.spans_processes():
            return super().all_gather(value)
        return np.asarray(multihost_utils.process_allgather(np.float32(value)))

    def _get_array(self, position: int) -> Any:
        """Return a JAX array, even if a checkpoint was restored as NumPy arrays."""
        array = self.arrays[position]
        return array if isinstance(array, jax.Array) else jnp.array(array)

    # The next two methods copy the host's data, since a CPU array adopts the memory that it gets.

    def _from_shards(self, position: int, shards: HostShards) -> Any:
        shape, sharding, indices = shards.placement
        if shards.arrays[0].shape == shape:
            return self._from_whole(position, shards.arrays[0])
        by_index = dict(zip(indices, shards.arrays, strict=True))
        return jax.make_array_from_callback(shape, sharding, lambda i: np.array(by_index[repr(i)]))

    def _from_whole(self, position: int, value: Any) -> Any:
        old = self._get_array(position)
        whole = np.asarray(value, old.dtype)
        if not old.committed and len(old.sharding.device_set) == 1:
            return jnp.array(whole.copy())
        return jax.make_array_from_callback(old.shape, old.sharding, lambda i: np.array(whole[i]))

    def _replace_arrays(self, new_arrays: Mapping[int, Any]) -> None:
        """Replace all of these arrays, or none if it is interrupted.

        Each is sharded as the old one was, or the next step would be compiled again.
        """
        arrays = list(self.arrays)
        for position, new in new_arrays.items():
            old = arrays[position]
            is_misplaced = getattr(old, "committed", False) and new.sharding != old.sharding
            arrays[position] = jax.device_put(new, old.sharding) if is_misplaced else new
        self.arrays = arrays


def _get_local_shards(array: Any) -> dict[str, Any]:
    """Return this process's shards by their index, with one for devices that hold the same."""
    if len(array.sharding.device_set) == 1 and array.is_fully_addressable:
        return {"": array}  # Listing the shards takes longer than copying a small array.
    return {repr(shard.index): shard.data for shard in array.addressable_shards}
