"""Set-ups that look right, but would clip nothing, or each shard by a norm of its own."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clipcore._engine._layout import Layout
from clipcore._errors import warn
from clipcore_torch._params import _internals
from clipcore_torch._params._parameters import NamedParameters
from clipcore_torch._params._sharding import is_dtensor

_ATTACH_TO_THE_ENGINE = "call clip.attach(engine) once, after deepspeed.initialize"


def refuse_plain_shards(found: NamedParameters, process_group: Any) -> None:
    """Shards that look like whole tensors would be clipped rank by rank."""
    if process_group is None and any(map(_internals.is_xla_shard, found.params)):
        raise ValueError(
            "these are torch_xla's FSDP shards, which do not say who holds the rest: pass "
            "Clipper(rule, process_group=) with the ranks that share the model"
        )
    for module in (inner for outer in found.modules for inner in outer.modules()):
        is_parallel = _internals.tensor_parallel_size(module) > 1
        if is_parallel and not any(map(is_dtensor, module.parameters())):
            raise ValueError(
                f"{type(module).__name__} holds its tensor-parallel shards as plain tensors, which "
                "cannot be told from copies: use a release of transformers that makes DTensors"
            )


def warn_of_shared_storage(
    layout: Layout, weights: Sequence[Tensor | None], bounded: Iterable[int]
) -> None:
    """Tied weights that are two parameters are stepped twice, and would be bounded twice."""
    first_at: dict[int, int] = {}
    for position in sorted(bounded):
        weight = weights[position]
        if weight is None or not _is_plain(weight) or weight.layout != torch.strided:
            continue
        address = weight.data_ptr() if weight.numel() else 0
        if address and (first := first_at.setdefault(address, position)) != position:
            warn(
                f"{layout.describe(first)} and {layout.describe(position)} are two parameters on "
                "one storage, as load_state_dict(assign=True) leaves tied weights, so their bound "
                "is wrong: tie them again, as in b.weight = a.weight, before making the optimizer"
            )
            return


def refuse_unreadable_weights(
    layout: Layout, weights: Sequence[Tensor | None], error: NotImplementedError
) -> None:
    """Explain `error`, if it came from a quantised weight's class, which may have no norm."""
    for position, weight in enumerate(weights):
        if weight is not None and weight.requires_grad and not _is_plain(weight):
            raise ValueError(
                f"{layout.describe(position)} is a {type(weight).__name__}, whose norm cannot be "
                "taken: exclude all such tensors, or use a rule that does not read the weights, "
                "such as spike_guard()"
            ) from error


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)


def find_engine(*given: object) -> Any:
    """The DeepSpeed engine that is one of these, or inside one of them, as in Fabric's module."""
    if not (engine_class := _internals.deepspeed_class("engine", "DeepSpeedEngine")):
        return None
    outer = [each for each in given if isinstance(each, nn.Module)]
    modules = (module for each in outer for module in (each, *each.children()))
    return next((module for module in modules if isinstance(module, engine_class)), None)


def refuse_engines_parameters(found: NamedParameters) -> None:
    """An engine's gradients are out of reach, or scaled, for anyone but the engine."""
    if not _internals.deepspeed_class("engine", "DeepSpeedEngine"):
        return
    if any(map(_internals.is_zero_partitioned, found.params)):
        raise ValueError(
            "ZeRO keeps these parameters' gradients, so nothing would be clipped: "
            + _ATTACH_TO_THE_ENGINE
        )
    engine = find_engine(*found.modules)
    if engine is not None and engine.fp16_enabled():
        raise ValueError(
            f"these gradients are multiplied by DeepSpeed's loss scale: {_ATTACH_TO_THE_ENGINE}"
        )


def refuse_engines_optimizer(optimizer: object) -> None:
    """One of DeepSpeed's wrappers, and not an ordinary optimizer of its own such as FusedAdam."""
    if isinstance(optimizer, _internals.deepspeed_class("base_optimizer", "DeepSpeedOptimizer")):
        raise ValueError(
            f"{type(optimizer).__name__} is a part of a DeepSpeed engine, and does not say of "
            "which: call clip.attach(engine), with the model that deepspeed.initialize or prepare "
            "returned"
        )


def refuse_step_on_a_partition() -> None:
    """Call it inside an optimizer's first step: nothing shows earlier that ZeRO has taken it."""
    if _internals.zero_is_stepping_a_partition():
        raise ValueError(
            "ZeRO steps this optimizer on one partition at a time, and each would be clipped by "
            f"its own norm: do not attach to the optimizer, but {_ATTACH_TO_THE_ENGINE}"
        )
