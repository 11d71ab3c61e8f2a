"""Keras on PyTorch, where gradients are clipped in place and the host takes the decision."""

from typing import Any

import torch

from clipcore._types import Array, Tensor
from clipcore_keras._engine import Action, Engine, Variables
from clipcore_keras._transformer import GradientTransformer
from clipcore_torch._backend import TorchBackend
from clipcore_torch._dispatch import backend_for, quietly
from clipcore_torch._host import HostBackend


class TorchEngine(Engine):
    def check_variables(self, variables: Variables) -> None:
        for variable in variables:
            if hasattr(variable.value, "device_mesh"):
                raise ValueError(
                    f"{variable.path!r} is sharded, and on Keras's PyTorch back end its norm would "
                    "be that of one shard: use DataParallel, or ModelParallel on the JAX back end"
                )

    def state_dtype(self, variables: Variables) -> str:
        device = variables[0].value.device if variables else torch.device("cpu")
        return str(TorchBackend(device).dtype).removeprefix("torch.")

    def to_numpy(self, variable: Any) -> Array:
        return variable.value.detach().cpu().numpy()

    def run(self, step: Action) -> None:
        with torch.no_grad():
            step()

    def writable(self, grads: list[Tensor], variables: Variables) -> list[Tensor]:
        # `.grad` is the optimizer's to change. Other tensors may be reused, or share memory.
        return [
            grad if grad is None or grad is variable.value.grad else torch.as_tensor(grad).clone()
            for grad, variable in zip(grads, variables, strict=True)
        ]

    # Skipping breaks a compiled graph anyway, and the eager back end can leave out the scaling.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def clip(
        self, clipper: GradientTransformer, grads: list[Tensor], variables: Variables
    ) -> tuple[list[Tensor], Any]:
        state = clipper._native_state().map(lambda variable: variable.value.detach())
        ops = backend_for(state.readings.device)
        on_host = isinstance(ops, HostBackend)
        if on_host:
            state = state.map(torch.Tensor.numpy)
        with quietly(ops):
            outcome = clipper._step(ops, state, grads, [variable.value for variable in variables])
        if not (on_host or clipper._may_stop):
            return outcome.grads, True
        bad, skipped = ops.xp.concat([outcome.bad, outcome.skip]).tolist()
        clipper._witness(clipper._policy, bad=bad, skipped=skipped)
        return outcome.grads, not skipped

    def when(self, flag: Any, action: Action, touched: Variables) -> None:
        if flag:
            action()
