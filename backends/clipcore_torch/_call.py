"""One call's gradients, with the back end that suits them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from clipcore._backend import Backend
from clipcore._layout import Layout
from clipcore._sharded import Sharding
from clipcore_torch import _dispatch
from clipcore_torch._collectives import DistributedBackend
from clipcore_torch._parameters import Listed, gradients
from clipcore_torch._sharding import any_sharded, find_shards


class Call(NamedTuple):
    """Gradients and weights are this rank's own parts. The layout is the whole tensors'."""

    ops: Backend
    device: torch.device
    grads: list[Tensor | None]
    weights: list[Tensor]
    layout: Layout
    sharding: Sharding | None = None


def is_distributed(found: Listed, process_group: Any) -> bool:
    return process_group is not None or any_sharded(found.params)


def local_call(found: Listed, needs_layout: bool) -> Call:
    device = _dispatch.home_device(found.params)
    layout = found.layout() if needs_layout else Layout(())
    ops = _dispatch.backend_for(device)
    return Call(ops, device, gradients(found.params), found.params, layout)


@torch.no_grad()
def distributed_call(found: Listed, process_group: Any) -> Call:
    if not found.params:  # A stage with nothing to clip still joins the collectives.
        found = Listed([torch.zeros(0)], ["(none)"], [], [])
    shards, layout, sharding = find_shards(found, process_group)
    weights = [shard.weight for shard in shards]
    device = _dispatch.home_device(weights)
    ops = DistributedBackend(device, sharding, weights)
    return Call(ops, device, [shard.grad for shard in shards], weights, layout, sharding)
