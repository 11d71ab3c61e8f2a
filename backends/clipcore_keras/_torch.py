"""Keras on PyTorch, where gradients are clipped in place and the host takes the decision."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch

from clipcore import Array
from clipcore._engine._state import State
from clipcore._engine._step import clip_step
from clipcore._engine._update import UpdateOutcome
from clipcore._ops import Ops
from clipcore._types import Tensor
from clipcore_keras._engine import Action, Clipped, Engine, Job, Variables
from clipcore_keras._tensors import ModelTensors, StatefulTensors
from clipcore_torch._compute._ops import (
    ops_for,
    statistics_dtype,
    uses_numpy,
    without_numpy_warnings,
)


def _has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class _TorchTensors(StatefulTensors):
    def summed_over_processes(self, numbers: Sequence[Tensor]) -> Sequence[Tensor]:
        if not _has_ranks():
            return numbers
        sums = torch.stack([*numbers])
        torch.distributed.all_reduce(sums)
        return sums.unbind()

    def most(self, result: Tensor) -> Tensor:
        if _has_ranks():
            torch.distributed.all_reduce(result, torch.distributed.ReduceOp.MAX)
        return result

    def least(self, result: Tensor) -> Tensor:
        return -self.most(-result)

    def spans_processes(self) -> bool:
        return _has_ranks()

    def from_each_process(self, value: float) -> Any:
        if not _has_ranks():
            return super().from_each_process(value)
        values = np.zeros(torch.distributed.get_world_size(), np.float32)
        values[torch.distributed.get_rank()] = value
        torch.distributed.all_reduce(table := keras.ops.convert_to_tensor(values))
        return self.to_host(table)

    def _compiled(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return torch.no_grad()(function)


class TorchEngine(Engine):
    def check_variables(self, variables: Variables) -> None:
        for variable in variables:
            if hasattr(variable.value, "device_mesh"):
                raise ValueError(
                    f"{variable.path!r} is sharded, and on Keras's PyTorch back end its norm would "
                    "be that of one shard: use DataParallel, or ModelParallel on the JAX back end"
                )

    def is_first_process(self) -> bool:
        return not _has_ranks() or torch.distributed.get_rank() == 0

    def state_dtype(self, variables: Variables) -> str:
        device = variables[0].value.device if variables else torch.device("cpu")
        return str(statistics_dtype(device)).removeprefix("torch.")

    def to_numpy(self, variable: keras.Variable) -> Array:
        return np.asarray(variable.value.detach().cpu().numpy())

    def run(self, step: Action) -> None:
        with torch.no_grad():
            step()

    def writable(self, grads: list[Tensor], variables: Variables) -> list[Tensor]:
        # `.grad` is the optimizer's to change. Other tensors may be reused, or share memory.
        return [
            grad if grad is None or grad is variable.value.grad else torch.as_tensor(grad).clone()
            for grad, variable in zip(grads, variables, strict=True)
        ]

    def opened(self, job: Job) -> tuple[Ops, State]:
        ops = ops_for(job.variables.arrays()[0].value.device)
        return ops, job.variables.map(self.to_numpy if uses_numpy(ops) else self.read)

    def read(self, variable: keras.Variable) -> Tensor:
        return variable.value.detach()

    def write(self, variable: keras.Variable, value: Tensor) -> None:
        """The kernels have worked in place."""

    def snapshot(self, variable: keras.Variable) -> Tensor:
        return self.read(variable).clone()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def outside_graphs_of_torch(self, action: Callable[[], object]) -> None:
        with np.errstate(all="ignore"):
            action()

    def tensors_of(self, model: keras.Model) -> ModelTensors:
        return _TorchTensors(model, torch, self.read)

    def keep_update(self, job: Job, outcome: UpdateOutcome) -> None:
        job.keep(outcome.state)
        if job.policy.raises or torch.as_tensor(outcome.bad).is_cpu:
            job.reporter.report_update(job.policy, bool(outcome.bad[0]))

    # Skipping breaks a compiled graph anyway, and the eager back end can leave out the scaling.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def clip(self, job: Job, grads: list[Tensor], variables: Variables) -> Clipped:
        ops, state = self.opened(job)
        with without_numpy_warnings(ops):
            outcome = clip_step(
                ops, job.rule, job.policy, state, grads, [v.value for v in variables]
            )
            clipped = outcome.gradients.written()
        job.keep(outcome.state)
        skipped = False
        if uses_numpy(ops) or job.policy.may_stop:
            readings = ops.xp.concat([outcome.norm, ops.xp.astype(outcome.skip, ops.arrays.dtype)])
            norm, flag = torch.as_tensor(readings).tolist()
            job.reporter.report(job.policy, norm, skipped=(skipped := bool(flag)))
        return Clipped(lambda: clipped, not skipped, is_traced=False)

    def when(self, flag: Array | bool, action: Action, touched: Variables) -> None:
        if flag:
            action()
