"""What training changes in an engine, which has masters beside the model's own weights."""

import functools
from typing import Any

from torch import Tensor

from clipcore_torch._integrations._deepspeed import _internals
from clipcore_torch._recovery._trained import Place, Trained, values_of


class TrainedByEngine(Trained):
    """Both are saved, so that going back needs no collective to refresh one from the other."""

    def __init__(self, engine: Any, storage: _internals.OptimizerStorage) -> None:
        super().__init__(engine.module, storage.optimizers())
        self._engine = engine
        self._storage = storage

    def weights(self) -> list[Place]:
        storage = self._storage
        masters = {id(master): master for master in map(storage.master, storage.slots)}
        own = [functools.partial(_resting_weights, slot.param) for slot in storage.slots]
        return [*own, *(functools.partial(values_of, master) for master in masters.values())]

    def why_it_cannot_go_back(self) -> str | None:
        return _internals.why_weights_cannot_be_written(self._engine)

    def has_loss_scale(self) -> bool:
        return bool(self._engine.fp16_enabled())

    def after_writing_weights(self) -> None:
        if self._engine.zero_optimization_partition_weights():
            self._engine.empty_partition_cache()  # Small weights stay gathered between steps.

    def device(self) -> Any:
        return self._engine.device


def _resting_weights(param: Tensor) -> Tensor | None:
    return values_of(_internals.partition_of(param))
