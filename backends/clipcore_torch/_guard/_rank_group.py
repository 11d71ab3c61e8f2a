"""The ranks that train the same model, and so take a guard's decisions together.

Wrappers, shards and engines name most of them. Replicas that the user keeps equal by hand are found
in the first steps. Wherever some ranks may not take part, the others communicate through the
process group's key-value store, since a collective would hang.
"""

import datetime
import math
import secrets
import socket
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from clipcore_torch._compute import all_reduce, collective_device
from clipcore_torch._guard import _internals
from clipcore_torch._params._sharding import is_distributed

_SECONDS_BETWEEN_POLLS = 0.01


def has_other_ranks() -> bool:
    return is_distributed() and dist.get_world_size() > 1


def can_find_replicas() -> bool:
    """Return whether ranks that keep equal weights with their own all-reduce would be found."""
    return not has_other_ranks() or _can_use_the_store()


class RankGroup:
    """This rank and its *peers*, which train the same model. At first it has none.

    The methods are collectives, unless they say otherwise.

    Attributes:
        group: The process group of them all, or None while this rank is alone.
        device: The device of the clipper's state, and of the tensors that the ranks exchange.
        is_search_over: True once `find_replicas` has found all that it will.
    """

    def __init__(self, device: torch.device) -> None:
        self.group: Any = None
        self.size = 1
        self.rank = 0
        self.device = device
        self.is_search_over = False
        # These two make up the key under which the ranks meet in `try_barrier`.
        self._name = ""
        self._collectives = 0
        self._published: dict[Any, tuple[str, int | None]] | None = None
        """Each group's key for this rank's norm in the store, and its count of collectives."""
        self.count_on_host()  # This makes the other ranks count this one from now on.

    def count_on_host(self) -> int:
        """Count the ranks on this host that have made a guard so far. This is no collective."""
        if not _can_use_the_store():
            return 1
        store, key = _internals.default_store(), f"clipcore/hosts/{socket.gethostname()}"
        is_new = store.add(f"{key}/{dist.get_rank()}", 1) == 1
        return int(store.add(key, int(is_new)))

    def extend(self, groups: Sequence[Any]) -> bool:
        """Add all ranks that these groups connect with this one, and return whether any is new."""
        candidates = [group for group in dict.fromkeys([self.group, *groups]) if group is not None]
        candidates = [group for group in candidates if group.size() > 1]
        if candidates in ([], [self.group]):
            return False
        ranks = _find_connected_ranks(candidates, self.device)
        if len(ranks) == self.size:
            return False
        world: Any = dist.group.WORLD
        exact = [group for group in (world, *candidates) if group.size() == len(ranks)]
        self.group = exact[0] if exact else dist.new_group(ranks, use_local_synchronization=True)
        self.size, self.rank = self.group.size(), self.group.rank()
        self._name = f"clipcore/meetings/{self.gather([secrets.randbits(62)])[0, 0]}"
        return True

    def is_searching(self) -> bool:
        """Return whether `find_replicas` may yet find some. This is no collective."""
        if self.is_search_over or not _can_use_the_store():
            return False
        return self.size < dist.get_world_size()

    def find_replicas(self, norm: Tensor | float) -> list[Any]:
        """Return the groups of any replicas that the user keeps equal with their own all-reduce.

        Call this after each step. Replicas have the same gradient norm, bit for bit, and a process
        group that is in use between their steps. Other ranks may have no guard at all, so each
        leaves its norm in the store, and reads the others' one step later. Only those two
        steps wait for the device.
        """
        self.is_search_over = not self.is_searching()
        if self.is_search_over:
            return []
        norm = float(norm)
        if self._published is None:
            if 0 < norm < math.inf:
                groups = [each for each in _internals.process_groups() if each.size() > 1]
                self._published = {group: _publish_norm(group, norm) for group in groups}
            return []
        self.is_search_over = True
        store, replicas = _internals.default_store(), []
        for group, (key, count) in self._published.items():
            is_in_use = count is None or count != _internals.count_collectives(group)
            if _agree(key, is_in_use and store.add(key, 0) == group.size()):
                replicas.append(group)
        return [self.group, *replicas] if self.max_over_ranks(len(replicas)) else []

    def try_barrier(self, timeout: datetime.timedelta) -> bool:
        """Return whether all peers make this call in time. Any of them may make it alone."""
        if not _can_use_the_store():
            return False
        key, end = f"{self._name}/{self._collectives}", time.monotonic() + timeout.total_seconds()
        try:
            store = _internals.default_store()
            count = store.add(key, int(store.add(f"{key}/{self.rank}", 1) == 1))
            while count < self.size and time.monotonic() < end and not store.check([f"{key}/?"]):
                time.sleep(_SECONDS_BETWEEN_POLLS)
                count = store.add(key, 0)
            return _agree(key, count == self.size)
        except RuntimeError:  # The rank that held the store has ended.
            return False

    def sum(self, values: Tensor) -> Tensor:
        self._collectives += 1
        return torch.as_tensor(all_reduce(values, self.group, "sum"))

    def max_over_ranks(self, value: float) -> float:
        return value if self.group is None else float(self.gather([math.ceil(value)]).max())

    def gather(self, row: Sequence[int]) -> NDArray[np.int64]:
        """Return a table with each rank's integers. All rows must have the same length."""
        table = torch.zeros(self.size, len(row), dtype=torch.int64, device="cpu")
        table[self.rank] = torch.tensor(row, dtype=torch.int64, device="cpu")
        return self.sum(table.to(self.device)).cpu().numpy()

    def empty_message(self, size: int) -> Tensor:
        """Return bytes on a device that the group's back end serves. This is no collective."""
        return torch.empty(
            size, dtype=torch.uint8, device=collective_device(self.device, self.group)
        )

    def broadcast(self, message: Tensor, sender: int) -> None:
        dist.broadcast(message, dist.get_global_rank(self.group, sender), self.group)


def _can_use_the_store() -> bool:
    return has_other_ranks() and _internals.default_store() is not None


def _find_connected_ranks(groups: Sequence[Any], device: torch.device) -> list[int]:
    """Return the ranks that can be reached through these groups and their members' groups."""
    world = dist.get_world_size()
    if any(group.size() == world for group in groups):
        return list(range(world))
    is_reached: Any = (torch.arange(world, device="cpu") == dist.get_rank()).int().to(device)
    # The second round is for groups that are not the dimensions of one mesh.
    for group in [*groups, *groups]:
        is_reached = all_reduce(is_reached, group, "max")
    return [rank for rank, flag in enumerate(is_reached.tolist()) if flag]


def _publish_norm(group: Any, norm: float) -> tuple[str, int | None]:
    """Count this rank in the store under its norm. Return the key and the count of collectives."""
    store, ranks = _internals.default_store(), dist.get_process_group_ranks(group)
    key = f"clipcore/replicas/{group.group_name}/{hash(tuple(ranks))}/{norm.hex()}"
    key += f"/{store.add(f'{key}/rank {dist.get_rank()}', 1)}"  # A run may be repeated.
    store.add(key, 1)
    return key, _internals.count_collectives(group)


def _agree(key: str, answer: bool) -> bool:
    """Return the answer of the first rank to give one under `key`, so that no two can disagree."""
    return bool(_internals.default_store().compare_set(f"{key}/?", "", str(answer)) == b"True")
