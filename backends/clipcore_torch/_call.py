"""One call's gradients, with the interfaces that suit them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from clipcore import Array
from clipcore._adapter import UNKNOWN, Layout, Ops, narrowed
from clipcore_torch._deepspeed._misuse import refuse_engines_parameters
from clipcore_torch._ops import has_doubles, is_on_host, ops_for, sharded_ops
from clipcore_torch._parameters import Listed, gradients
from clipcore_torch._sharding import GroupsByName, Shards, any_sharded, find_shards

_CPU = torch.device("cpu")


class Call(NamedTuple):
    """Gradients and weights are this rank's own parts. The layout is the whole tensors'."""

    ops: Ops
    device: torch.device
    grads: list[Tensor | None]
    weights: list[Tensor]
    layout: Layout
    owners: list[Tensor]
    """For each weight, the parameter that an optimizer has for it."""


def is_distributed(found: Listed, process_group: Any) -> bool:
    return process_group is not None or any_sharded(found.params)


def local_call(found: Listed, *, with_layout: bool) -> Call:
    if not torch.compiler.is_compiling():
        refuse_engines_parameters(found)
    layout = found.layout() if with_layout else UNKNOWN
    return call_on_whole(found.params, gradients(found.params), layout)


def call_on_whole(params: list[Tensor], grads: list[Tensor | None], layout: Layout) -> Call:
    device = _statistics_device(params)
    return Call(ops_for(device), device, grads, params, layout, params)


@torch.no_grad()
def distributed_call(found: Listed, process_group: Any, sharded: GroupsByName = ()) -> Call:
    if not found.params:  # A stage with nothing to clip still joins the collectives.
        found = Listed([torch.zeros(0)], ["(none)"], [], [])
    return call_on(find_shards(found, process_group, sharded))


def call_on(shards: Shards) -> Call:
    device = _statistics_device(shards.weights)
    ops = sharded_ops(device, shards.sharding, shards.weights)
    return Call(ops, device, shards.grads, shards.weights, shards.layout, shards.owners)


def returned_norm(call: Call, norm: Array) -> Tensor:
    """The norm as a 0-d tensor: float32, unless a parameter is in double precision."""
    ops, is_double = call.ops, has_doubles(call.weights)
    if not is_on_host(ops):
        dtype = ops.arrays.dtype if is_double else torch.float32
        return cast(Tensor, narrowed(ops.xp, norm, dtype)[0])
    host_dtype = np.float64 if is_double else np.float32
    fitting = norm if norm[0] < 1e38 else narrowed(ops.xp, norm, host_dtype)
    return torch.from_numpy(np.array(fitting[0], host_dtype))


def as_statistic(call: Call, number: Tensor) -> Array:
    if is_on_host(call.ops):
        return number.detach().reshape(1).cpu().double().numpy()
    return number.reshape(1).to(call.device, call.ops.arrays.dtype)


def _statistics_device(params: Sequence[Tensor]) -> torch.device:
    """The first accelerator in use, if there is one."""
    for param in params:
        if not param.is_cpu:
            return param.device
    return _CPU
