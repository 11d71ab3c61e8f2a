"""The private parts of Lightning and DDP that the callbacks and `join` depend on."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


def lightning_logs_this_batch(trainer: Any) -> bool:
    """Whether what is logged in `on_train_batch_end` is going to reach the loggers."""
    is_accumulating = trainer.fit_loop._should_accumulate()
    if is_accumulating and trainer.lightning_module.automatic_optimization:
        return False
    return bool(trainer._logger_connector.should_update_logs or trainer.fast_dev_run)


def log_again_in_lightning(trainer: Any, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Replace what `on_train_batch_end` has logged in this epoch. Returns the rest.

    `log` takes 0.3 ms for each value, nearly all of it to check what was checked the last time.
    """
    results = trainer._results
    rest = {}
    for name, value in values.items():
        entry = results.get(f"on_train_batch_end.{name}")
        if entry is None or entry.has_reset or "_forward_cache" not in vars(entry):
            rest[name] = value
        else:
            vars(entry)["_forward_cache"] = value
    return rest


def wrap_end_of_join(around: Callable[[DistributedDataParallel, Callable[[], int]], None]) -> None:
    """At the end of each `join`, call `around` on all ranks in place of DDP's own last act.

    It gets the model, and a function that copies one rank's weights to all and returns that rank.
    """
    ddp: Any = DistributedDataParallel
    sync = ddp._sync_final_model

    @functools.wraps(sync)
    def wrapped(model: DistributedDataParallel, is_last_joiner: bool) -> None:
        def copy_weights() -> int:
            sync(model, is_last_joiner)
            return int(model._authoritative_rank)

        around(model, copy_weights)

    ddp._sync_final_model = wrapped


def store_of(group: dist.ProcessGroup) -> Any:
    """The key-value store through which the group's ranks found each other."""
    return dist.distributed_c10d._get_process_group_store(group)
