"""Set-ups that look right, but would clip nothing, or each shard by a norm of its own."""

from typing import Any

from torch import nn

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
