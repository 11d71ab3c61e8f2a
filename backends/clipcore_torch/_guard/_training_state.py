"""Finding what training changes: the weights, buffers, optimizer state and loss scale.

Snapshots and the search for the user's writes both go by these lists.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from clipcore_torch._attach._attachment import Attachment
from clipcore_torch._attach._buffers import TensorGetter, find_buffers, local_data
from clipcore_torch._attach._internals import find_stepping_scaler, wrap_method
from clipcore_torch._attach._optimizers import param_ids
from clipcore_torch._guard import _internals
from clipcore_torch._integrations import _internals as deepspeed
from clipcore_torch._integrations._deepspeed import EngineAttachment


class TrainingState:
    """What training changes in a model whose optimizers step its own parameters.

    Attributes:
        weights: The parameters that have ever required a gradient under this guard.
        changing_frozen: The frozen parameters that keep changing all the same, as a teacher's do.
        state_keys_in_groups: The keys of `param_groups` under which an optimizer keeps state, such
            as a count or an estimate.
        scaler: The GradScaler that steps the optimizers, once one has.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], *, has_engine: bool = False
    ) -> None:
        self.model = model
        self.optimizers = [inner for outer in optimizers for inner in _find_nested(outer)]
        self.weights: list[TensorGetter] = []
        self.changing_frozen: list[TensorGetter] = []
        self.buffers: list[TensorGetter] = []
        self.state_keys_in_groups: set[str] = set()
        self.scaler: Any = None
        self._has_engine = has_engine
        self._params: dict[int, Tensor] = {}
        self._param_ids: tuple[int, ...] = ()
        # These three let `refresh` see quickly that nothing has changed.
        self._ids_and_flags: object = None
        self._modules: list[nn.Module] = []
        self._buffer_count = 0

    def refresh(self, *, finds_modules: bool = False) -> None:
        """Follow changes to the lists of tensors. Finding new modules is the slow part."""
        stepped = self._list_stepped_params()
        ids_and_flags = [*map(id, stepped)], [param.requires_grad for param in stepped]
        if ids_and_flags != self._ids_and_flags:
            params = {id(p): p for p in stepped if p.requires_grad or id(p) in self._params}
            if params.keys() != self._params.keys():
                self._params, self._param_ids = params, tuple(params)
                self.weights = [self.make_getter(param) for param in params.values()]
                finds_modules = True
            self._ids_and_flags = ids_and_flags
        if finds_modules:
            self._modules = list(self.model.modules())
        count = _internals.count_buffers(self._modules)
        if finds_modules or count != self._buffer_count:
            self._buffer_count = count
            self.buffers = find_buffers(self.model)

    def identity(self) -> tuple[object, ...]:
        """Return a value that changes whenever the lists of tensors do."""
        return self._param_ids, len(self.changing_frozen), len(self.buffers)

    def plain_params(self) -> list[Tensor]:
        """Return the parameters behind `weights`, or none if an engine keeps their values."""
        return [] if self._has_engine else list(self._params.values())

    def frozen_params(self) -> dict[int, Tensor]:
        frozen = (param for param in self.model.parameters() if not param.requires_grad)
        return {id(param): param for param in frozen if id(param) not in self._params}

    def make_getter(self, param: Tensor) -> TensorGetter:
        return functools.partial(local_data, param)

    def masters(self) -> list[TensorGetter]:
        """Return the further copies of the weights that an engine keeps."""
        return []

    def find_state_in_groups(self, groups: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
        """Note the keys that a step has changed. Each group comes with its copy from before."""
        for group, before in groups:
            changed = {key for key, value in group.items() if before.get(key) is not value}
            self.state_keys_in_groups |= changed - {"params", "lr"}

    def why_it_cannot_roll_back(self) -> str | None:
        if param_ids(*self.optimizers).isdisjoint(map(id, self.model.parameters())):
            return "the optimizer holds none of the model's parameters, so they cannot roll back"
        return None

    def device(self) -> torch.device:
        """Return the device to use until a step shows where the clipper's state is."""
        params = self._list_stepped_params()
        return next((param.device for param in params if not param.is_meta), torch.device("cpu"))

    def process_groups(self) -> list[Any]:
        """Return the groups over which wrappers and engines average the gradients."""
        if self._has_engine:
            return [torch.distributed.group.WORLD]
        modules = self.model.modules()
        return [each.process_group for each in modules if isinstance(each, DistributedDataParallel)]

    def after_restoring(self, *, with_all_ranks: bool) -> None:
        """Drop any stale copies. That changes later all-gathers, so all ranks do it or none."""
        if with_all_ranks:
            _internals.drop_gathered_weights(self.model)

    def has_learning_rates(self) -> bool:
        """Return False if an optimizer chooses its own, as Hugging Face's Adafactor can."""
        return all(g.get("lr") is not None for each in self.optimizers for g in each.param_groups)

    def lrs_on_host(self) -> list[float]:
        """Return every group's learning rate, or none if any cannot be read without a wait."""
        lrs: list[Any] = [g.get("lr") for each in self.optimizers for g in each.param_groups]
        are_known = all(isinstance(lr, float | int) or getattr(lr, "is_cpu", False) for lr in lrs)
        return [float(lr) for lr in lrs] if are_known else []

    def first_lr(self) -> Tensor | float:
        """Return the first group's learning rate, wherever it is, or 1 if there is none."""
        lr = self.optimizers[0].param_groups[0].get("lr")
        return lr if isinstance(lr, Tensor | float | int) else 1.0

    def has_loss_scale(self) -> bool:
        # A GradScaler sets this attribute on an optimizer that can skip a step by itself.
        return any("found_inf" in vars(optimizer) for optimizer in self.optimizers)

    def loss_scale(self) -> Any:
        scale = _internals.get_scale(self.scaler)
        return None if scale is None else scale.clone()

    def raise_loss_scale_to(self, saved: Any) -> None:
        """Give back what the non-finite steps before a rollback have taken off the loss scale."""
        scaler = self.scaler

        def restore() -> None:
            if (scale := _internals.get_scale(scaler)) is not None:
                scale.clamp_(min=saved)

        def update_and_restore(update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            undo()
            update(*args, **kwargs)
            restore()

        restore()
        if find_stepping_scaler() is scaler:  # Its `update` has yet to count this step's overflow.
            undo = wrap_method(scaler, "update", update_and_restore)

    def _list_stepped_params(self) -> list[Tensor]:
        return [p for each in self.optimizers for g in each.param_groups for p in g["params"]]


class _EngineTrainingState(TrainingState):
    """The same under DeepSpeed. It includes the masters, so that restoring needs no collective."""

    def __init__(self, engine: Any, storage: deepspeed.OptimizerStorage) -> None:
        super().__init__(engine.module, storage.optimizers(), has_engine=True)
        self._engine = engine
        self._storage = storage

    def make_getter(self, param: Tensor) -> TensorGetter:
        return lambda: local_data(deepspeed.get_partition(param))

    def masters(self) -> list[TensorGetter]:
        masters = {id(master): master for master in map(self._storage.master, self._storage.slices)}
        return [functools.partial(local_data, master) for master in masters.values()]

    def why_it_cannot_roll_back(self) -> str | None:
        return deepspeed.why_weights_cannot_be_written(self._engine)

    def device(self) -> Any:
        return self._engine.device

    def after_restoring(self, *, with_all_ranks: bool) -> None:
        self._storage.link_moments_again()
        if with_all_ranks and self._engine.zero_optimization_partition_weights():
            self._engine.empty_partition_cache()  # Small weights stay gathered between steps.

    def has_loss_scale(self) -> bool:
        return bool(self._engine.fp16_enabled())

    def loss_scale(self) -> Any:
        return self._storage.loss_scale() if self.has_loss_scale() else None

    def raise_loss_scale_to(self, saved: Any) -> None:
        self._storage.set_loss_scale(max(saved, self._storage.loss_scale()))

    def _list_stepped_params(self) -> list[Tensor]:
        return [part.param for part in self._storage.slices]


def find_training_state(attachment: Attachment) -> TrainingState:
    inner = attachment.innermost()
    if isinstance(inner, EngineAttachment) and inner.shards is not None:
        return _EngineTrainingState(inner.patches[0].target, inner.shards.storage)
    assert inner.model is not None
    has_engine = isinstance(attachment, EngineAttachment)
    return TrainingState(inner.model, inner.optimizers, has_engine=has_engine)


def _find_nested(optimizer: Optimizer) -> list[Optimizer]:
    """Return an optimizer with all that it holds, as Lookahead holds one with its own state."""
    nested = [optimizer]
    for outer in nested:  # The list grows during the loop.
        held = [value for value in vars(outer).values() if isinstance(value, Optimizer)]
        nested += [inner for inner in held if not any(inner is each for each in nested)]
    return nested
