"""A factor on the learning rate that lasts for one step, so that no scheduler ever sees it."""

import functools
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from clipcore._adapter import warn
from clipcore_torch._attach._patching import Undo


def scale_rates(optimizers: Sequence[Optimizer], factor: float, undos: list[Undo]) -> None:
    groups = {id(group): group for each in optimizers for group in each.param_groups}
    for group in groups.values():
        if (rate := group.get("lr")) is None:
            warn("this optimizer has no 'lr', so the guard cannot cut its learning rate")
            continue
        scaled = rate * factor
        undos.append(functools.partial(_put_back, group, scaled, rate))
        group["lr"] = scaled


def _put_back(group: dict[str, Any], scaled: object, rate: object) -> None:
    if group["lr"] is scaled:  # Otherwise the optimizer sets its own.
        group["lr"] = rate
