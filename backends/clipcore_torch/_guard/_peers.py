"""The ranks that train the same model, and so take a guard's decisions together."""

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

from clipcore_torch._compute._ops import all_reduce, served_device
from clipcore_torch._guard import _internals

_SECONDS_BETWEEN_POLLS = 0.01


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def can_find_replicas() -> bool:
    """Whether ranks that keep equal weights with an all-reduce of their own would be found."""
    return not has_other_ranks() or _can_use_the_store()


class Peers:
    """A rank is alone until it joins others. Its methods are collectives unless they say otherwise.

    Attributes:
        group: The peers' process group, or None while this rank is alone.
        device: The device of the tensors that the peers exchange.
        is_search_over: Whether `groups_of_replicas` has found all that it will.
    """

    def __init__(self, device: torch.device) -> None:
        self.group: Any = None
        self.size = 1
        self.rank = 0
        self.device = device
        self._name = ""
        self._collectives = 0
        self.is_search_over = False
        self._offers: dict[Any, tuple[str, int | None]] | None = None
        """For each group, the key of this rank's offer, and the group's count of collectives."""
        self.ranks_on_host()  # So that the other ranks count this one from now on.

    def ranks_on_host(self) -> int:
        """How many ranks on this host have made a guard so far. It is no collective."""
        if not _can_use_the_store():
            return 1
        store, key = _internals.default_store(), f"clipcore/hosts/{socket.gethostname()}"
        is_new = store.add(f"{key}/{dist.get_rank()}", 1) == 1
        return int(store.add(key, int(is_new)))

    def join(self, groups: Sequence[Any]) -> bool:
        """Add all ranks that these groups connect with the peers. Returns whether any are new."""
        known = [group for group in dict.fromkeys([self.group, *groups]) if group is not None]
        known = [group for group in known if group.size() > 1]
        if known in ([], [self.group]):
            return False
        ranks = _connected_ranks(known, self.device)
        if len(ranks) == self.size:
            return False
        world: Any = dist.group.WORLD
        exact = [group for group in (world, *known) if group.size() == len(ranks)]
        self.group = exact[0] if exact else dist.new_group(ranks, use_local_synchronization=True)
        self.size, self.rank = self.group.size(), self.group.rank()
        self._name = f"clipcore/meetings/{self.table([secrets.randbits(62)])[0, 0]}"
        return True

    def is_searching(self) -> bool:
        """Whether `groups_of_replicas` may yet find some. It is no collective."""
        if self.is_search_over or not _can_use_the_store():
            return False
        return self.size < dist.get_world_size()

    def groups_of_replicas(self, norm: Tensor | float) -> list[Any]:
        """Look for replicas that the user keeps equal with an all-reduce of their own.

        Call it after each step. Replicas have the same gradient norm, bit for bit, and a process
        group that is in use between their steps. Other ranks may have no guard at all, so each
        leaves its norm in the store, and looks for the others' one step later. Only those two
        steps wait for the device.
        """
        self.is_search_over = not self.is_searching()
        if self.is_search_over:
            return []
        norm = float(norm)
        if self._offers is None:
            if 0 < norm < math.inf:
                groups = [each for each in _internals.process_groups() if each.size() > 1]
                self._offers = {group: _offer(group, norm) for group in groups}
            return []
        self.is_search_over = True
        store, found = _internals.default_store(), []
        for group, (key, count) in self._offers.items():
            is_in_use = count is None or count != _internals.count_collectives(group)
            if _first_answer(key, is_in_use and store.add(key, 0) == group.size()):
                found.append(group)
        return [self.group, *found] if self.largest(len(found)) else []

    def meet(self, patience: datetime.timedelta) -> bool:
        """Whether all peers make this call in time. It is safe to call on any of them alone."""
        if not _can_use_the_store():
            return False
        key, end = f"{self._name}/{self._collectives}", time.monotonic() + patience.total_seconds()
        try:
            store = _internals.default_store()
            count = store.add(key, int(store.add(f"{key}/{self.rank}", 1) == 1))
            while count < self.size and time.monotonic() < end and not store.check([f"{key}/?"]):
                time.sleep(_SECONDS_BETWEEN_POLLS)
                count = store.add(key, 0)
            return _first_answer(key, count == self.size)
        except RuntimeError:  # The rank that held the store has ended.
            return False

    def sum(self, values: Tensor) -> Tensor:
        self._collectives += 1
        return torch.as_tensor(all_reduce(values, self.group, "sum"))

    def largest(self, value: float) -> float:
        return value if self.group is None else float(self.table([math.ceil(value)]).max())

    def table(self, row: Sequence[int]) -> NDArray[np.int64]:
        """Each peer's integers. All rows must have the same length."""
        table = torch.zeros(self.size, len(row), dtype=torch.int64, device="cpu")
        table[self.rank] = torch.tensor(row, dtype=torch.int64, device="cpu")
        return self.sum(table.to(self.device)).cpu().numpy()

    def empty_message(self, size: int) -> Tensor:
        """Bytes on a device that the group's back end can send."""
        return torch.empty(size, dtype=torch.uint8, device=served_device(self.device, self.group))

    def broadcast(self, message: Tensor, sender: int) -> None:
        dist.broadcast(message, dist.get_global_rank(self.group, sender), self.group)


def _can_use_the_store() -> bool:
    return has_other_ranks() and _internals.default_store() is not None


def _connected_ranks(groups: Sequence[Any], device: torch.device) -> list[int]:
    """The ranks that can be reached through these groups and through their members' own."""
    world = dist.get_world_size()
    if any(group.size() == world for group in groups):
        return list(range(world))
    is_reached: Any = (torch.arange(world, device="cpu") == dist.get_rank()).int().to(device)
    for group in [*groups, *groups]:  # Twice, for groups that are not the dimensions of one mesh.
        is_reached = all_reduce(is_reached, group, "max")
    return [rank for rank, flag in enumerate(is_reached.tolist()) if flag]


def _offer(group: Any, norm: float) -> tuple[str, int | None]:
    store, ranks = _internals.default_store(), dist.get_process_group_ranks(group)
    key = f"clipcore/replicas/{group.group_name}/{hash(tuple(ranks))}/{norm.hex()}"
    key += f"/{store.add(f'{key}/rank {dist.get_rank()}', 1)}"  # A run may be repeated.
    store.add(key, 1)
    return key, _internals.count_collectives(group)


def _first_answer(key: str, own: bool) -> bool:
    """The first rank to answer a question answers it for all, so that no two can disagree."""
    return bool(_internals.default_store().compare_set(f"{key}/?", "", str(own)) == b"True")
