"""Keras on PyTorch, where gradients are clipped in place and the host takes the decision."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch
import torch.distributed as dist

from clipcore import Array
from clipcore._engine._state import State
from clipcore._engine._step import UpdateOutcome, clip_step
from clipcore._ops import Ops
from clipcore._types import Tensor
from clipcore_keras._engine import (
    Action,
    ClipperHandle,
    ClipResult,
    Engine,
    ModelTensors,
    StatefulTensors,
    Variables,
)
from clipcore_torch._compute import select_ops, statistics_dtype, uses_numpy, without_numpy_warnings
from clipcore_torch._params._sharding import is_distributed


class TorchEngine(Engine):
    # Skipping breaks a compiled graph anyway, and in eager mode the scaling can be left out.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def clip(self, clipper: ClipperHandle, grads: list[Tensor], variables: Variables) -> ClipResult:
        ops, state = self.read_state(clipper.variables)
        weights = [variable.value for variable in variables]
        with without_numpy_warnings(ops):
            outcome = clip_step(ops, clipper.rule, clipper.policy, state, grads, weights)
            clipped = outcome.gradients.written()
        clipper.store(outcome.state)
        is_skipped = False
        if uses_numpy(ops) or clipper.policy.may_stop:
            # One transfer brings both values to the host.
            both = ops.xp.concat([outcome.norm, ops.xp.astype(outcome.skip, ops.arrays.dtype)])
            norm, skip = torch.as_tensor(both).tolist()
            is_skipped = bool(skip)
            clipper.reporter.report(clipper.policy, norm, skipped=is_skipped)
        return ClipResult(lambda: clipped, not is_skipped, is_traced=False)

    def read_state(self, variables: State) -> tuple[Ops, State]:
        ops = select_ops(variables.arrays()[0].value.device)
        return ops, variables.map(self.to_numpy if uses_numpy(ops) else self.read)

    def finish_update(self, clipper: ClipperHandle, outcome: UpdateOutcome) -> None:
        clipper.store(outcome.state)
        if clipper.policy.raises or torch.as_tensor(outcome.is_nonfinite).is_cpu:
            clipper.reporter.report_update(clipper.policy, bool(outcome.is_nonfinite[0]))

    def run_if(self, flag: Array | bool, action: Action, touched: Variables) -> None:
        if flag:
            action()

    def make_model_tensors(self, model: keras.Model) -> ModelTensors:
        return _TorchModelTensors(model, torch, self.read, torch.no_grad())

    def is_first_process(self) -> bool:
        return not is_distributed() or dist.get_rank() == 0

    def run_step(self, step: Action) -> None:
        with torch.no_grad():
            step()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run_uncompiled(self, action: Callable[[], object]) -> None:
        with np.errstate(all="ignore"):
            action()

    def read(self, variable: keras.Variable) -> Tensor:
        return variable.value.detach()

    def write(self, variable: keras.Variable, value: Tensor) -> None:
        """Do nothing, since the kernels have changed the variable in place."""

    def copy(self, variable: keras.Variable) -> Tensor:
        return self.read(variable).clone()

    def to_numpy(self, variable: keras.Variable) -> Array:
        return np.asarray(variable.value.detach().cpu().numpy())

    def check_variables(self, variables: Variables) -> None:
        for variable in variables:
            if hasattr(variable.value, "device_mesh"):
                raise ValueError(
                    f"{variable.path!r} is sharded, and on Keras's PyTorch back end its norm would "
                    "be that of one shard: use DataParallel, or ModelParallel on the JAX back end"
                )

    def choose_state_dtype(self, variables: Variables) -> str:
        device = variables[0].value.device if variables else torch.device("cpu")
        return str(statistics_dtype(device)).removeprefix("torch.")

    def make_writable(self, grads: list[Tensor], variables: Variables) -> list[Tensor]:
        # An optimizer may change `.grad`. Other tensors may be used again, or may share memory.
        return [
            grad if grad is None or grad is variable.value.grad else torch.as_tensor(grad).clone()
            for grad, variable in zip(grads, variables, strict=True)
        ]


class _TorchModelTensors(StatefulTensors):
    """Adds the collectives for data parallelism, where each process has a copy of the model."""

    def spans_processes(self) -> bool:
        return is_distributed()

    def all_sum(self, scalars: Sequence[Tensor]) -> Sequence[Tensor]:
        if not is_distributed():
            return scalars
        sums = torch.stack(list(scalars))
        dist.all_reduce(sums)
        return sums.unbind()

    def all_max(self, result: Tensor) -> Tensor:
        if is_distributed():
            dist.all_reduce(result, dist.ReduceOp.MAX)
        return result

    def all_min(self, result: Tensor) -> Tensor:
        return -self.all_max(-result)

    def all_gather(self, value: float) -> Any:
        if not is_distributed():
            return super().all_gather(value)
        values = np.zeros(dist.get_world_size(), np.float32)
        values[dist.get_rank()] = value
        on_device = keras.ops.convert_to_tensor(values)
        dist.all_reduce(on_device)
        return self.to_host(on_device)
