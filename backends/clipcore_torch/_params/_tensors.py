"""The tensors of one step, with the interfaces that suit them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from clipcore import Array
from clipcore._engine._layout import UNKNOWN, Layout
from clipcore._numerics import narrowed
from clipcore._ops import Ops
from clipcore._ops._ranks import Sharding
from clipcore_torch._compute._ops import has_doubles, ops_for, sharded_ops, uses_numpy
from clipcore_torch._params._misuse import refuse_engines_parameters
from clipcore_torch._params._parameters import NamedParameters, gradients_of
from clipcore_torch._params._sharding import GroupsByName, Shards, find_shards

_CPU = torch.device("cpu")


class StepTensors(NamedTuple):
    """Gradients and weights are this rank's own parts. The layout is the whole tensors'."""

    ops: Ops
    device: torch.device
    """Where the statistics are."""
    grads: list[Tensor | None]
    weights: list[Tensor]
    layout: Layout
    owners: list[Tensor]
    """For each weight, the parameter that an optimizer has for it."""
    sharding: Sharding | None = None

    def without_gradients(self) -> "StepTensors":
        return self._replace(grads=[None] * len(self.grads))


def local_tensors(found: NamedParameters, *, with_layout: bool) -> StepTensors:
    """For parameters that this process holds whole."""
    if not torch.compiler.is_compiling():
        refuse_engines_parameters(found)
    layout = found.layout() if with_layout else UNKNOWN
    return whole_tensors(found.params, gradients_of(found.params), layout)


def whole_tensors(params: list[Tensor], grads: list[Tensor | None], layout: Layout) -> StepTensors:
    device = _statistics_device(params)
    return StepTensors(ops_for(device), device, grads, params, layout, params)


@torch.no_grad()
def distributed_tensors(
    found: NamedParameters, process_group: Any, sharded: GroupsByName = ()
) -> StepTensors:
    """For parameters of which other ranks may hold parts, or beside which they hold others."""
    if not found.params:  # A stage with nothing to clip still joins the collectives.
        found = NamedParameters([torch.zeros(0)], ["(none)"], [], [])
    return sharded_tensors(find_shards(found, process_group, sharded))


def sharded_tensors(shards: Shards) -> StepTensors:
    device = _statistics_device(shards.weights)
    ops = sharded_ops(device, shards.sharding, shards.weights)
    own = shards.grads, shards.weights, shards.layout, shards.owners, shards.sharding
    return StepTensors(ops, device, *own)


def returned_norm(tensors: StepTensors, norm: Array) -> Tensor:
    """The norm as a 0-d tensor: float32, unless a parameter is in double precision."""
    ops = tensors.ops
    is_double = has_doubles(tensors.weights)
    if not uses_numpy(ops):
        dtype = ops.arrays.dtype if is_double else torch.float32
        return cast(Tensor, narrowed(ops.xp, norm, dtype)[0])
    host_dtype = np.float64 if is_double else np.float32
    fitting = norm if norm[0] < 1e38 else narrowed(ops.xp, norm, host_dtype)
    return torch.from_numpy(np.array(fitting[0], host_dtype))


def as_statistic(tensors: StepTensors, number: Tensor) -> Array:
    """`number` with shape (1,), where this step's statistics are and in their dtype."""
    if uses_numpy(tensors.ops):
        return number.detach().reshape(1).cpu().double().numpy()
    return number.reshape(1).to(tensors.device, tensors.ops.arrays.dtype)


def _statistics_device(params: Sequence[Tensor]) -> torch.device:
    """The first accelerator in use, if there is one."""
    for param in params:
        # An offloaded layer is on the meta device between its forward passes.
        if not (param.is_cpu or (param.is_meta and param.grad is None)):
            return param.device
    return _CPU
