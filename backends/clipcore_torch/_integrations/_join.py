"""DDP's `join`: ranks that run out of inputs early miss steps, and so observations."""

import functools
from collections.abc import Callable

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from clipcore_torch._integrations import _internals
from clipcore_torch._runtime._runtime import RUNTIMES


@functools.cache
def share_histories_after_joins() -> None:
    """The first clipper that a process makes calls this, and it wraps a method of DDP's class.

    DDP has no hook at the end of a join, and on a rank without input no clipper ever sees the
    model, so there is no instance to wrap instead.
    """
    if dist.is_available():
        _internals.wrap_end_of_join(_share_histories)


def _share_histories(model: DistributedDataParallel, copy_weights: Callable[[], int]) -> None:
    """Give every rank the histories of the rank whose weights it is given."""
    group = model.process_group
    # A rank that has made no clipper never comes here, and would leave the others waiting. The
    # collectives of `copy_weights` lie between all ranks' writes and their reads.
    store = _internals.store_of(group)
    flags = [f"clipcore/has_clipper/{rank}" for rank in range(group.size())]
    store.add(flags[group.rank()], 1)  # Unlike `set`, it returns only once the store has it.
    source = copy_weights()
    if not store.check(flags):
        return

    params = set(map(id, model.parameters()))
    runtimes = list(RUNTIMES.values())
    own = [runtime for runtime in runtimes if runtime.first_param_id in params]
    message = [[(runtime.key(), runtime.state_dict()) for runtime in own]]
    dist.broadcast_object_list(message, None, group, model.device, group_src=source)
    # On a rank that had no input at all, the clipper has not seen the model.
    waiting = own + [runtime for runtime in runtimes if not runtime.first_param_id]
    for key, saved in message[0]:
        if (runtime := next((each for each in waiting if each.key() == key), None)) is not None:
            waiting.remove(runtime)
            runtime.load_state_dict(saved)
