"""The private parts of Lightning, DDP and DeepSpeed that the integrations depend on."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from clipcore_torch._attach._internals import Undo, replace_attribute

# Lightning


def lightning_logs_this_batch(trainer: Any) -> bool:
    """Return whether what is logged in `on_train_batch_end` will reach the loggers."""
    is_accumulating = trainer.fit_loop._should_accumulate()
    if is_accumulating and trainer.lightning_module.automatic_optimization:
        return False
    return bool(trainer._logger_connector.should_update_logs or trainer.fast_dev_run)


def update_lightning_logs(trainer: Any, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Replace the values that `on_train_batch_end` has logged in this epoch, and return the rest.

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


# DDP


def wrap_end_of_join(around: Callable[[DistributedDataParallel, Callable[[], int]], None]) -> Undo:
    """Call `around` on all ranks at the end of each `join`, in place of DDP's own last act.

    `around` gets the model, and a function that copies one rank's weights to all and returns that
    rank. This patches DDP's class until the returned function is called.
    """
    ddp: Any = DistributedDataParallel
    sync = ddp._sync_final_model
    is_active = True

    @functools.wraps(sync)
    def wrapped(model: DistributedDataParallel, is_last_joiner: bool) -> None:
        def copy_weights() -> int:
            sync(model, is_last_joiner)
            return int(model._authoritative_rank)

        if is_active:
            around(model, copy_weights)
        else:
            copy_weights()

    def undo() -> None:
        nonlocal is_active
        is_active = False  # Someone else may have wrapped the wrapper, which then has to stay.
        if ddp._sync_final_model is wrapped:
            ddp._sync_final_model = sync

    ddp._sync_final_model = wrapped
    return undo


def get_store(group: dist.ProcessGroup) -> Any:
    """Return the key-value store through which the group's ranks index each other."""
    return dist.distributed_c10d._get_process_group_store(group)


# DeepSpeed, whose public getters either gather the tensors or miss some of ZeRO's stages.


class ParamSlice(NamedTuple):
    """The place of this rank's part of a parameter among the weights that the optimizer steps.

    Attributes:
        group: The number of DeepSpeed's parameter group, or at stage 3 of its sub-group.
        position: The parameter's position within that group.
        start: The part's first element in its master tensor.
        cut_by: The ranks that hold the other parts, or None if this part is the whole.
    """

    param: Tensor
    shape: tuple[int, ...]
    group: int
    position: int
    start: int
    size: int
    cut_by: dist.ProcessGroup | None


def has_loaded_a_checkpoint(engine: Any) -> bool:
    return engine.loaded_checkpoint_dp_world_size is not None


def find_unsupported_feature(engine: Any) -> str | None:
    """Return what the engine uses that clipcore cannot work with, and why, or None."""
    outer = engine.optimizer
    is_zero = engine.zero_optimization()
    if outer is None or not hasattr(outer, "step"):
        return "no optimizer, so it has no step to clip in"
    if engine.pipeline_parallelism or engine.mp_world_size > 1 or engine.autotp_size() > 1:
        return "pipeline or tensor parallelism, whose parts would be clipped apart"
    if engine.has_moe_layers:
        return "MoE layers, whose experts would be clipped apart"
    if outer is engine.basic_optimizer:
        return None
    if type(outer).__name__ not in _STORAGES:
        return f"{type(outer).__name__}, which keeps its gradients in a way of its own"
    if engine.zenflow:  # At stage 3 it has no class of its own.
        return "ZenFlow, which updates some weights outside the optimizer's step"
    if getattr(outer, "swap_optimizer", False):
        return "its optimizer on NVMe, where the gradients are out of reach"
    if is_zero and any(group.get("use_muon") for group in engine.basic_optimizer.param_groups):
        return "Muon under ZeRO, which replaces the gradients with updates before the step"
    if getattr(outer, "torch_autocast_gradscaler", None):
        return "torch_autocast in float16 under ZeRO, which unscales one partition at a time"
    return None


def get_partition(param: Tensor) -> Tensor:
    """Return the tensor that holds a weight between steps. At stage 3 it is this rank's part."""
    return getattr(param, "ds_tensor", param)


def why_weights_cannot_be_written(engine: Any) -> str | None:
    outer = engine.optimizer
    if getattr(outer, "params_in_nvme_and_cpu", False):
        return "DeepSpeed keeps the weights on NVMe, where they cannot roll back"
    if getattr(outer, "zero_hpz_partition_size", 1) > 1:
        return "ZeRO++ keeps a second partition of the weights, which cannot roll back"
    return None


def turn_off_own_clipping(engine: Any) -> list[Undo]:
    holders = [(engine._config, "gradient_clipping"), (engine.optimizer, "clip_grad")]
    return [replace_attribute(each, name, 0.0) for each, name in holders if name in vars(each)]


class OptimizerStorage:
    """Finds the tensors of one kind of DeepSpeed's optimizers, which wrap an ordinary optimizer.

    The base class is for whole 16-bit gradients, with a float32 master for each weight. Each other
    kind has a subclass.

    Attributes:
        outer: DeepSpeed's optimizer.
        slices: The place of each parameter, in DeepSpeed's order.
    """

    has_whole_gradients = True
    _flat_masters: str | None = None
    """The attribute of `outer` that lists a flat master for each group, if there is one."""

    def __init__(self, outer: Any) -> None:
        self.outer = outer
        self.slices = list(self._find_slices())

    def optimizers(self) -> list[Any]:
        """Return the inner optimizers. Stage 3 has a second for weights it does not offload."""
        second = getattr(self.outer, "backup_optimizer", None)
        return [self.outer.optimizer] if second is None else [self.outer.optimizer, second]

    def loss_scale(self) -> float:
        return float(getattr(self.outer, "loss_scale", None) or 1)

    def set_loss_scale(self, scale: float) -> None:
        # ZeRO keeps the scale in a scaler, and the float16 optimizers in a config or in themselves.
        inner = getattr(self.outer, "loss_scale_config", self.outer)
        getattr(self.outer, "loss_scaler", inner).cur_scale = scale

    def link_moments_again(self) -> None:
        """Renew the views of the moments that ZeRO 1 and 2 keep, which hold old moments alive."""
        if not hasattr(self.outer, "_hp_optimizer_states_linked"):
            return
        for part in self.slices:
            if (mapping := getattr(part.param, "_hp_mapping", None)) is not None:
                mapping.optim_fragment = None
        self.outer._hp_optimizer_states_linked = False  # Its next step links any new ones.
        if any(self.outer.optimizer.state.values()):
            self.outer._lazy_init_hp_params_optimizer_state()

    def master(self, part: ParamSlice) -> Tensor:
        """Return the inner optimizer's tensor of which `part` is a range."""
        if self._flat_masters is None:
            return cast(Tensor, self.outer.fp32_groups[part.group][part.position])
        return cast(Tensor, getattr(self.outer, self._flat_masters)[part.group])

    def gradients(self) -> list[Tensor | None]:
        """Return the gradient of each slice, still multiplied by the loss scale."""
        return [part.param.grad for part in self.slices]

    def refresh_gradient_norms(self, grads: Sequence[Tensor | None]) -> None:
        """Recompute the norms for `gradient_clipping` that offload took in the backward pass."""
        norms = getattr(self.outer, "norm_for_param_grads", None)
        if norms and self.outer.clip_grad > 0:
            for part, grad in zip(self.slices, grads, strict=True):
                key = self.outer.get_param_id(part.param)
                if key in norms and grad is not None:
                    norms[key] = torch.linalg.vector_norm(grad.float())

    def report_norm(self, norm: float) -> None:
        """Set the norm that trainers log, which they expect to be from before any clipping."""
        if (old := self.outer._global_grad_norm) is not None:
            self.outer._global_grad_norm = old.new_tensor(norm) if torch.is_tensor(old) else norm

    def plain_step_overrides(self) -> dict[str, Callable[..., object]]:
        """Return methods to replace, so that the weights are copied only after the inner step."""
        return {}

    def _find_slices(self) -> Iterator[ParamSlice]:
        for group, params in enumerate(self.outer.fp16_groups):
            for index, param in enumerate(params):
                yield ParamSlice(param, tuple(param.shape), group, index, 0, param.numel(), None)

    def _locate_in_flat_groups(
        self, groups: Sequence[Sequence[Tensor]], flats: Sequence[Tensor], ranks: Sequence[Any]
    ) -> Iterator[ParamSlice]:
        """Locate parameters that are views of a flat tensor, of which a rank has one range."""
        for group, (params, flat, cut_by) in enumerate(zip(groups, flats, ranks, strict=True)):
            length = flat.numel() // (1 if cut_by is None else cut_by.size())
            first = 0 if cut_by is None else cut_by.rank() * length
            for index, param in enumerate(params):
                offset = int(param.storage_offset() - flat.storage_offset()) - first
                start, stop = (min(max(at, 0), length) for at in (offset, offset + param.numel()))
                yield ParamSlice(
                    param, tuple(param.shape), group, index, start, stop - start, cut_by
                )


class _FlatMasters(OptimizerStorage):
    """Float16 without ZeRO has whole gradients, and one flat master for each group."""

    _flat_masters = "fp32_groups_flat"

    def _find_slices(self) -> Iterator[ParamSlice]:
        groups = self.outer.fp16_groups
        return self._locate_in_flat_groups(
            groups, self.outer.fp16_groups_flat, [None] * len(groups)
        )


class _Bfloat16(OptimizerStorage):
    """Stage 1 with float32 accumulation has whole gradients, and partitioned weights."""

    _flat_masters = "fp32_groups_flat_partition"

    def gradients(self) -> list[Tensor | None]:
        grads = self.outer.fp32_groups_gradients
        return [grads[part.group][part.position].view(part.shape) for part in self.slices]

    def _find_slices(self) -> Iterator[ParamSlice]:
        outer = self.outer
        ranks = _default_to_world(outer.real_dp_process_group)
        return self._locate_in_flat_groups(outer.bf16_groups, outer.bf16_groups_flat, ranks)


class _Stages1And2(OptimizerStorage):
    """At stages 1 and 2, each rank has one range of each group's flat gradients and masters."""

    has_whole_gradients = False
    _flat_masters = "single_partition_of_fp32_groups"

    def gradients(self) -> list[Tensor | None]:
        outer = self.outer
        if outer.cpu_offload:
            outer._wait_for_offload_copies()
            return [_cut_gradient([self.master(part).grad], [0], part) for part in self.slices]
        return _cut_gradients(outer.averaged_gradients, self.slices)

    def _find_slices(self) -> Iterator[ParamSlice]:
        outer = self.outer
        ranks = _default_to_world(outer.real_dp_process_group)
        return self._locate_in_flat_groups(outer.bit16_groups, outer.bit16_groups_flat, ranks)


class _Stage3(OptimizerStorage):
    """At stage 3, each rank has one range of each parameter."""

    has_whole_gradients = False
    _flat_masters = "fp32_partitioned_groups_flat"

    def gradients(self) -> list[Tensor | None]:
        outer = self.outer
        # Its step begins with these two calls, which do nothing a second time.
        outer._fill_missing_grad_partitions()
        outer._apply_all_deferred_grad_scales()
        if outer.offload_optimizer:
            return [_cut_gradient([self.master(part).grad], [0], part) for part in self.slices]
        return _cut_gradients(outer.averaged_gradients, self.slices)

    def plain_step_overrides(self) -> dict[str, Callable[..., object]]:
        return {"_can_copy_back_from_cpu_adam": lambda _: False}

    def _find_slices(self) -> Iterator[ParamSlice]:
        outer = self.outer
        for group, params in enumerate(outer.fp16_groups):
            (cut_by,) = _default_to_world([outer._get_sub_group_process_group(group)])
            for index, param in enumerate(params):
                _, start, length = outer.grad_position[outer.get_param_id(param)]
                # The last ranks' parts end in padding.
                size = min(max(param.ds_numel - cut_by.rank() * length, 0), length)
                yield ParamSlice(param, tuple(param.ds_shape), group, index, start, size, cut_by)


_STORAGES: dict[str, type[OptimizerStorage]] = {
    "FP16_UnfusedOptimizer": OptimizerStorage,
    "FP16_Optimizer": _FlatMasters,
    "BF16_Optimizer": _Bfloat16,
    "DeepSpeedZeroOptimizer": _Stages1And2,
    "DeepSpeedZeroOptimizer_Stage3": _Stage3,
}


def find_storage(engine: Any) -> OptimizerStorage:
    return _STORAGES[type(engine.optimizer).__name__](engine.optimizer)


def _default_to_world(groups: Sequence[Any]) -> list[Any]:
    return [dist.group.WORLD if group is None else group for group in groups]


def _cut_gradients(by_group: Any, slices: Sequence[ParamSlice]) -> list[Tensor | None]:
    """Return each slice's gradient. A group's tensors, put end to end, are this rank's range."""

    @functools.cache
    def with_offsets(group: int) -> tuple[Sequence[Tensor], list[int]]:
        if (tensors := by_group.get(group)) is None:
            raise RuntimeError("DeepSpeed has no gradients yet: call engine.backward before step")
        return tensors, [0, *itertools.accumulate(tensor.numel() for tensor in tensors)]

    return [_cut_gradient(*with_offsets(part.group), part) for part in slices]


def _cut_gradient(tensors: Sequence[Any], starts: Sequence[int], part: ParamSlice) -> Tensor | None:
    if not part.size:
        return None
    index = bisect.bisect_right(starts, part.start) - 1
    tensor: Tensor = tensors[index]
    if tensor.numel() == part.size:  # A whole gradient need not be contiguous.
        return tensor
    return tensor.view(-1).narrow(0, part.start - starts[index], part.size)
