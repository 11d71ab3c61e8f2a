"""Keeping the ranks' histories equal under DDP's `join`.

A rank that runs out of inputs early misses steps, and so observations. At the end of a join DDP
copies one rank's weights to all, and this module copies that rank's histories with them.

DDP has no hook at the end of a join, and on a rank without input no clipper ever sees the model, so
there is no instance to patch. A method of DDP's class is therefore wrapped while any clipper needs
it, and restored when the last has been garbage-collected or its guard removed.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from clipcore_torch._attach._internals import Undo, undo_all
from clipcore_torch._compute import all_reduce
from clipcore_torch._integrations import _internals
from clipcore_torch._runtime import RUNTIMES, Runtime

_KEY = "clipcore/ranks_with_a_clipper"
_USERS: set[int] = set()
"""The ids of the runtimes that need the patch."""
_UNDOS: list[Undo] = []


def share_history_after_joins(runtime: Runtime) -> None:
    """Keep DDP's class patched until `runtime` is collected, or is passed to `stop_sharing`."""
    _USERS.add(id(runtime))
    weakref.finalize(runtime, _remove_user, id(runtime))
    if not _UNDOS and dist.is_available():
        _UNDOS.append(_internals.wrap_end_of_join(_share_histories))


def stop_sharing(runtime: Runtime) -> None:
    _remove_user(id(runtime))


def _remove_user(key: int) -> None:
    _USERS.discard(key)
    if not _USERS:
        undo_all(_UNDOS)


def _share_histories(model: DistributedDataParallel, copy_weights: Callable[[], int]) -> None:
    """Give every rank the histories of the rank whose weights it is given."""
    # A rank without a clipper never comes here, and would leave the others waiting in a collective.
    # So the ranks count themselves in the store. The collectives of `copy_weights` lie between all
    # ranks' additions and their reads.
    group = model.process_group
    store = _internals.get_store(group)
    store.add(_KEY, 1)
    try:
        source = copy_weights()
        if store.add(_KEY, 0) == group.size():
            _broadcast_histories(model, source)
            # This is a barrier, so that no rank lowers the count before all have read it.
            all_reduce(torch.zeros(1, device="cpu"), group, "sum")
    finally:
        with contextlib.suppress(RuntimeError):  # The rank that held the store may have ended.
            store.add(_KEY, -1)


def _broadcast_histories(model: DistributedDataParallel, source: int) -> None:
    params = set(map(id, model.parameters()))
    runtimes = list(RUNTIMES.values())
    of_model = [runtime for runtime in runtimes if runtime.first_param_id in params]
    message: list[Any] = [[(runtime.key(), runtime.state_dict()) for runtime in of_model]]
    dist.broadcast_object_list(message, None, model.process_group, model.device, group_src=source)
    # On a rank that had no input at all, the clipper has not seen the model.
    waiting = of_model + [runtime for runtime in runtimes if not runtime.first_param_id]
    for key, saved in message[0]:
        if (runtime := next((each for each in waiting if each.key() == key), None)) is not None:
            waiting.remove(runtime)
            runtime.load_state_dict(saved)
