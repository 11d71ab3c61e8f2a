"""The weights, buffers, optimizer state and loss scale that a snapshot holds."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from clipcore_torch._attach._attachment import Attachment
from clipcore_torch._attach._buffers import Place, buffers_of, values_of
from clipcore_torch._attach._internals import stepping_scaler
from clipcore_torch._attach._optimizers import param_ids
from clipcore_torch._attach._patching import wrap_method
from clipcore_torch._guard import _internals
from clipcore_torch._integrations._deepspeed import _internals as deepspeed
from clipcore_torch._integrations._deepspeed._engine import EngineAttachment


class Trained:
    """What training changes in a model whose optimizers step its own parameters.

    Attributes:
        weights: The parameters that have ever required a gradient under this guard.
        teachers: The frozen parameters that keep changing all the same.
        keys_of_state_in_groups: Some optimizers keep a count or an estimate among their settings.
        scaler: The GradScaler that steps the optimizers, once one has.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], *, has_engine: bool = False
    ) -> None:
        self._has_engine = has_engine
        self.model = model
        self.optimizers = [inner for outer in optimizers for inner in _with_inner_ones(outer)]
        self.weights: list[Place] = []
        self.teachers: list[Place] = []
        self.buffers: list[Place] = []
        self.keys_of_state_in_groups: set[str] = set()
        self.scaler: Any = None
        self._params: dict[int, Tensor] = {}
        self._ids: tuple[int, ...] = ()
        self._listing: object = None
        self._modules: list[nn.Module] = []
        self._buffer_count = 0

    def refresh(self, *, finds_modules: bool = False) -> None:
        """Follow changes to the lists of tensors. Looking for new modules is the slow part."""
        stepped = self._stepped_params()
        listing = [*map(id, stepped)], [param.requires_grad for param in stepped]
        if listing != self._listing:
            params = {id(p): p for p in stepped if p.requires_grad or id(p) in self._params}
            if params.keys() != self._params.keys():
                self._params, self._ids = params, tuple(params)
                self.weights = [self.place_of(param) for param in params.values()]
                finds_modules = True
            self._listing = listing
        if finds_modules:
            self._modules = list(self.model.modules())
        count = _internals.count_buffers(self._modules)
        if finds_modules or count != self._buffer_count:
            self._buffer_count = count
            self.buffers = buffers_of(self.model)

    def identity(self) -> tuple[object, ...]:
        """It changes whenever the lists of tensors do."""
        return self._ids, len(self.teachers), len(self.buffers)

    def plain_params(self) -> list[Tensor]:
        """The parameters behind `weights`, or none if an engine keeps their values elsewhere."""
        return [] if self._has_engine else list(self._params.values())

    def frozen_params(self) -> dict[int, Tensor]:
        frozen = (param for param in self.model.parameters() if not param.requires_grad)
        return {id(param): param for param in frozen if id(param) not in self._params}

    def place_of(self, param: Tensor) -> Place:
        return functools.partial(values_of, param)

    def masters(self) -> list[Place]:
        """Further copies of the weights that an engine keeps."""
        return []

    def why_it_cannot_roll_back(self) -> str | None:
        stepped = set[int]().union(*map(param_ids, self.optimizers))
        if stepped.isdisjoint(map(id, self.model.parameters())):
            return "the optimizer holds none of the model's parameters, so they cannot roll back"
        return None

    def device(self) -> torch.device:
        """The device to use until a step shows where the clipper's state is."""
        params = self._stepped_params()
        return next((param.device for param in params if not param.is_meta), torch.device("cpu"))

    def process_groups(self) -> list[Any]:
        """The groups over which wrappers and engines average the gradients."""
        if self._has_engine:
            return [torch.distributed.group.WORLD]
        wrappers = [
            each for each in self.model.modules() if isinstance(each, DistributedDataParallel)
        ]
        return [wrapper.process_group for wrapper in wrappers]

    def after_restoring(self, *, with_all_ranks: bool) -> None:
        """Drop any stale copies. That changes later all-gathers, so all ranks do it or none."""
        if with_all_ranks:
            _internals.drop_gathered_weights(self.model)

    def rate(self) -> Tensor | float:
        """The highest learning rate among the groups. One that is on a device stays there.

        A learning rate that is not known counts as 1.
        """
        if rates := self.rates_on_the_host():
            return max(rates)
        rate = self.optimizers[0].param_groups[0].get("lr")
        return rate if isinstance(rate, Tensor | float | int) else 1.0

    def has_learning_rates(self) -> bool:
        """Some optimizers choose their own, as Hugging Face's Adafactor can."""
        return all(g.get("lr") is not None for each in self.optimizers for g in each.param_groups)

    def rates_on_the_host(self) -> list[float]:
        """Every group's learning rate, or none if any of them cannot be read without a wait."""
        rates: list[Any] = [g.get("lr") for each in self.optimizers for g in each.param_groups]
        are_known = all(isinstance(r, float | int) or getattr(r, "is_cpu", False) for r in rates)
        return [float(rate) for rate in rates] if are_known else []

    def has_loss_scale(self) -> bool:
        """A GradScaler sets this attribute on an optimizer that can skip a step by itself."""
        return any("found_inf" in vars(optimizer) for optimizer in self.optimizers)

    def loss_scale(self) -> Any:
        scale = _internals.scale_of(self.scaler)
        return None if scale is None else scale.clone()

    def raise_loss_scale_to(self, saved: Any) -> None:
        """Give back what the non-finite steps before a rollback have taken off the loss scale."""
        scaler = self.scaler

        def restore() -> None:
            if (scale := _internals.scale_of(scaler)) is not None:
                scale.clamp_(min=saved)

        def update_and_restore(update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            undo()
            update(*args, **kwargs)
            restore()

        restore()
        if stepping_scaler() is scaler:  # Its `update` has yet to count this step's overflow.
            undo = wrap_method(scaler, "update", update_and_restore)

    def _stepped_params(self) -> list[Tensor]:
        return [p for each in self.optimizers for g in each.param_groups for p in g["params"]]


class _TrainedByEngine(Trained):
    """A snapshot holds the weights and DeepSpeed's masters, so restoring needs no collective."""

    def __init__(self, engine: Any, storage: deepspeed.OptimizerStorage) -> None:
        super().__init__(engine.module, storage.optimizers(), has_engine=True)
        self._engine = engine
        self._storage = storage

    def place_of(self, param: Tensor) -> Place:
        return lambda: values_of(deepspeed.partition_of(param))

    def masters(self) -> list[Place]:
        masters = {id(master): master for master in map(self._storage.master, self._storage.slots)}
        return [functools.partial(values_of, master) for master in masters.values()]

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

    def _stepped_params(self) -> list[Tensor]:
        return [slot.param for slot in self._storage.slots]


def trained_through(attachment: Attachment) -> tuple[Attachment, Trained]:
    """Find the attachment that sees the steps, and what those steps change."""
    stepped = attachment.stepped()
    if isinstance(stepped, EngineAttachment) and stepped.partitions is not None:
        return stepped, _TrainedByEngine(stepped.targets[0].wrapped, stepped.partitions.storage)
    assert stepped.model is not None
    has_engine = isinstance(attachment, EngineAttachment)
    return stepped, Trained(stepped.model, stepped.optimizers, has_engine=has_engine)


def _with_inner_ones(optimizer: Optimizer) -> list[Optimizer]:
    """A wrapper such as Lookahead holds another optimizer, which has a state of its own."""
    found = [optimizer]
    for outer in found:
        held = [value for value in vars(outer).values() if isinstance(value, Optimizer)]
        found += [inner for inner in held if not any(inner is known for known in found)]
    return found
