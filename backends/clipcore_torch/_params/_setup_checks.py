"""Errors and warnings for set-ups that look right, but would clip nothing or clip wrongly.

Most concern libraries that hand out shards as plain tensors. Each rank would then clip its shard by
that shard's own norm, and nothing would show it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clipcore._engine._layout import Layout
from clipcore._errors import warn
from clipcore_torch._params import NamedParameters, _internals
from clipcore_torch._params._sharding import is_dtensor

_PLAIN_TYPES = (Tensor, nn.Parameter)
_ATTACH_TO_THE_ENGINE = "call clip.attach(engine) once, after deepspeed.initialize"


def refuse_plain_shards(parameters: NamedParameters, process_group: Any) -> None:
    """Raise if the parameters are shards that look like whole tensors."""
    if process_group is None and any(map(_internals.is_xla_shard, parameters.params)):
        raise ValueError(
            "these are torch_xla's FSDP shards, which do not say who holds the rest: pass "
            "Clipper(rule, process_group=) with the ranks that share the model"
        )
    for module in (inner for outer in parameters.modules for inner in outer.modules()):
        is_parallel = _internals.tensor_parallel_size(module) > 1
        if is_parallel and not any(map(is_dtensor, module.parameters())):
            raise ValueError(
                f"{type(module).__name__} holds its tensor-parallel shards as plain tensors, which "
                "cannot be told from copies: use a release of transformers that makes DTensors"
            )


def warn_of_shared_storage(
    layout: Layout, weights: Sequence[Tensor | None], bounded: Iterable[int]
) -> None:
    """Warn of tied weights that are two parameters, since their update would be bounded twice."""
    position_by_address: dict[int, int] = {}
    for position in sorted(bounded):
        weight = weights[position]
        if weight is None or type(weight) not in _PLAIN_TYPES or weight.layout != torch.strided:
            continue
        address = weight.data_ptr() if weight.numel() else 0
        if address and (first := position_by_address.setdefault(address, position)) != position:
            warn(
                f"{layout.describe(first)} and {layout.describe(position)} are two parameters on "
                "one storage, as load_state_dict(assign=True) leaves tied weights, so their bound "
                "is wrong: tie them again, as in b.weight = a.weight, before making the optimizer"
            )
            return


def refuse_unreadable_weights(
    layout: Layout, weights: Sequence[Tensor | None], error: NotImplementedError
) -> None:
    """Raise a clearer error if `error` may come from a quantised weight that has no norm."""
    for position, weight in enumerate(weights):
        if weight is not None and weight.requires_grad and type(weight) not in _PLAIN_TYPES:
            raise ValueError(
                f"{layout.describe(position)} is a {type(weight).__name__}, whose norm cannot be "
                "taken: exclude all such tensors, or use a rule that does not read the weights, "
                "such as spike_guard()"
            ) from error


# DeepSpeed


def find_engine(*candidates: object) -> Any:
    """Return the DeepSpeed engine among these or their children, where Fabric puts it, or None."""
    if not (engine_class := _internals.deepspeed_class("engine", "DeepSpeedEngine")):
        return None
    parents = [candidate for candidate in candidates if isinstance(candidate, nn.Module)]
    modules = (module for parent in parents for module in (parent, *parent.children()))
    return next((module for module in modules if isinstance(module, engine_class)), None)


def refuse_engines_parameters(parameters: NamedParameters) -> None:
    """Raise if the gradients belong to a DeepSpeed engine that hides or scales them."""
    if not _internals.deepspeed_class("engine", "DeepSpeedEngine"):
        return
    if any(map(_internals.is_zero_partitioned, parameters.params)):
        raise ValueError(
            "ZeRO keeps these parameters' gradients, so nothing would be clipped: "
            + _ATTACH_TO_THE_ENGINE
        )
    engine = find_engine(*parameters.modules)
    if engine is not None and engine.fp16_enabled():
        raise ValueError(
            f"these gradients are multiplied by DeepSpeed's loss scale: {_ATTACH_TO_THE_ENGINE}"
        )


def refuse_engines_optimizer(optimizer: object) -> None:
    """Raise for one of DeepSpeed's wrappers. Its ordinary optimizers, such as FusedAdam, pass."""
    if isinstance(optimizer, _internals.deepspeed_class("base_optimizer", "DeepSpeedOptimizer")):
        raise ValueError(
            f"{type(optimizer).__name__} is a part of a DeepSpeed engine, and does not say of "
            "which: call clip.attach(engine), with the model that deepspeed.initialize or prepare "
            "returned"
        )


def refuse_step_on_a_partition() -> None:
    """Raise if ZeRO has taken over the optimizer. This shows only inside the optimizer's step."""
    if _internals.zero_is_stepping_a_partition():
        raise ValueError(
            "ZeRO steps this optimizer on one partition at a time, and each would be clipped by "
            f"its own norm: do not attach to the optimizer, but {_ATTACH_TO_THE_ENGINE}"
        )
