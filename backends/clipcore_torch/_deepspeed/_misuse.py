"""Uses that look right under DeepSpeed, and would clip nothing, or each partition apart."""

from clipcore_torch._deepspeed import _internals
from clipcore_torch._parameters import Listed

_REMEDY = "call clip.attach(engine) once, after deepspeed.initialize"


def refuse_engines_parameters(found: Listed) -> None:
    if not _internals.is_in_use():
        return
    if any(map(_internals.is_partitioned, found.params)):
        raise ValueError(
            f"ZeRO keeps these parameters' gradients, so nothing would be clipped: {_REMEDY}"
        )
    engine = _internals.find_engine(*found.modules)
    if engine is not None and engine.fp16_enabled():
        raise ValueError(f"these gradients are multiplied by DeepSpeed's loss scale: {_REMEDY}")


def refuse_client_optimizer() -> None:
    """From inside its first step, since nothing shows before that an engine has taken it over."""
    if _internals.is_in_use() and _internals.is_stepping_a_part():
        raise ValueError(
            "ZeRO steps this optimizer on one partition at a time, and each would be clipped by "
            f"its own norm: do not attach to the optimizer, but {_REMEDY}"
        )
