"""Where DeepSpeed keeps gradients and weights. Its public getters gather, or miss some stages."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from clipcore_torch._attach._patching import replace_attribute, undo_all


class Slot(NamedTuple):
    """Where this rank's part of a parameter lies among the weights that the optimizer steps."""

    param: Tensor
    shape: tuple[int, ...]
    group: int
    """The number of DeepSpeed's parameter group, or at stage 3 of its sub-group."""
    position: int
    """Within the group."""
    start: int
    size: int
    cut_by: dist.ProcessGroup | None


def has_loaded_a_checkpoint(engine: Any) -> bool:
    return engine.loaded_checkpoint_dp_world_size is not None


def unsupported_feature(engine: Any) -> str | None:
    """What the engine uses that clipcore cannot work with, and why."""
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


def partition_of(param: Tensor) -> Tensor:
    """Where the model's own weights rest between steps. At stage 3 that is this rank's part."""
    return getattr(param, "ds_tensor", param)


def why_weights_cannot_be_written(engine: Any) -> str | None:
    outer = engine.optimizer
    if getattr(outer, "params_in_nvme_and_cpu", False):
        return "DeepSpeed keeps the weights on NVMe, where they cannot roll back"
    if getattr(outer, "zero_hpz_partition_size", 1) > 1:
        return "ZeRO++ keeps a second partition of the weights, which cannot roll back"
    return None


def turn_off_own_clipping(engine: Any) -> Callable[[], None]:
    """Returns the way back."""
    holders = [(engine._config, "gradient_clipping"), (engine.optimizer, "clip_grad")]
    undos = [replace_attribute(each, name, 0.0) for each, name in holders if name in vars(each)]
    return functools.partial(undo_all, undos)


class OptimizerStorage:
    """Where one kind of DeepSpeed's optimizer keeps its tensors. Each kind has a subclass.

    As it stands, it is for whole 16-bit gradients with a float32 master for each weight.
    """

    has_whole_gradients = True

    def __init__(self, outer: Any) -> None:
        self.outer = outer
        self.slots = list(self._find_slots())

    def optimizers(self) -> list[Any]:
        """The ordinary ones inside. Stage 3 has a second for weights that it does not offload."""
        second = getattr(self.outer, "backup_optimizer", None)
        return [self.outer.optimizer] if second is None else [self.outer.optimizer, second]

    def loss_scale(self) -> float:
        return float(getattr(self.outer, "loss_scale", None) or 1)

    def set_loss_scale(self, scale: float) -> None:
        """ZeRO keeps it in a scaler, and the float16 optimizers in a config or in themselves."""
        inner = getattr(self.outer, "loss_scale_config", self.outer)
        getattr(self.outer, "loss_scaler", inner).cur_scale = scale

    def link_moments_again(self) -> None:
        """ZeRO 1 and 2 give each parameter views of the moments, which keep old ones alive."""
        if not hasattr(self.outer, "_hp_optimizer_states_linked"):
            return
        for slot in self.slots:
            if (mapping := getattr(slot.param, "_hp_mapping", None)) is not None:
                mapping.optim_fragment = None
        self.outer._hp_optimizer_states_linked = False  # Its next step links any new ones.
        if any(self.outer.optimizer.state.values()):
            self.outer._lazy_init_hp_params_optimizer_state()

    def master(self, slot: Slot) -> Tensor:
        """The tensor that the inner optimizer has, of which `slot` is a stretch."""
        found: Tensor = self.outer.fp32_groups[slot.group][slot.position]
        return found

    def gradients(self) -> list[Tensor | None]:
        """For each slot, still multiplied by the loss scale."""
        return [slot.param.grad for slot in self.slots]

    def gradients_changed(self, grads: Sequence[Tensor | None]) -> None:
        """With offload, the norms for `gradient_clipping` were taken during the backward pass."""
        norms = getattr(self.outer, "norm_for_param_grads", None)
        if norms and self.outer.clip_grad > 0:
            for slot, grad in zip(self.slots, grads, strict=True):
                key = self.outer.get_param_id(slot.param)
                if key in norms and grad is not None:
                    norms[key] = torch.linalg.vector_norm(grad.float())

    def report_norm(self, norm: float) -> None:
        """Trainers log this one, and expect it to be from before any clipping."""
        known = self.outer._global_grad_norm
        if known is not None:
            self.outer._global_grad_norm = (
                known.new_tensor(norm) if torch.is_tensor(known) else norm
            )

    def plain_step_overrides(self) -> dict[str, Callable[..., object]]:
        """Methods to replace, so that the model's weights are copied after the inner step."""
        return {}

    def _find_slots(self) -> Iterator[Slot]:
        for group, params in enumerate(self.outer.fp16_groups):
            for index, param in enumerate(params):
                yield Slot(param, tuple(param.shape), group, index, 0, param.numel(), None)

    def _in_flat_groups(
        self, groups: Sequence[Sequence[Tensor]], flats: Sequence[Tensor], ranks: Sequence[Any]
    ) -> Iterator[Slot]:
        """Each parameter is a view of its group's flat tensor, of which a rank has one stretch."""
        for group, (params, flat, cut_by) in enumerate(zip(groups, flats, ranks, strict=True)):
            length = flat.numel() // (1 if cut_by is None else cut_by.size())
            first = 0 if cut_by is None else cut_by.rank() * length
            for index, param in enumerate(params):
                offset = int(param.storage_offset() - flat.storage_offset()) - first
                start, stop = (min(max(at, 0), length) for at in (offset, offset + param.numel()))
                yield Slot(param, tuple(param.shape), group, index, start, stop - start, cut_by)


class _FlatMasters(OptimizerStorage):
    """Float16 without ZeRO: whole gradients, and one flat master for each group."""

    def master(self, slot: Slot) -> Tensor:
        found: Tensor = self.outer.fp32_groups_flat[slot.group]
        return found

    def _find_slots(self) -> Iterator[Slot]:
        groups = self.outer.fp16_groups
        return self._in_flat_groups(groups, self.outer.fp16_groups_flat, [None] * len(groups))


class _Bfloat16(OptimizerStorage):
    """Stage 1 with float32 accumulation: whole gradients, and partitioned weights."""

    def master(self, slot: Slot) -> Tensor:
        found: Tensor = self.outer.fp32_groups_flat_partition[slot.group]
        return found

    def gradients(self) -> list[Tensor | None]:
        grads = self.outer.fp32_groups_gradients
        return [grads[slot.group][slot.position].view(slot.shape) for slot in self.slots]

    def _find_slots(self) -> Iterator[Slot]:
        outer = self.outer
        ranks = _whole_groups(outer.real_dp_process_group)
        return self._in_flat_groups(outer.bf16_groups, outer.bf16_groups_flat, ranks)


class _Stages1And2(OptimizerStorage):
    """Each rank has one stretch of each group's flat gradients and masters."""

    has_whole_gradients = False

    def master(self, slot: Slot) -> Tensor:
        found: Tensor = self.outer.single_partition_of_fp32_groups[slot.group]
        return found

    def gradients(self) -> list[Tensor | None]:
        outer = self.outer
        if outer.cpu_offload:
            outer._wait_for_offload_copies()
            return [_stretch([self.master(slot).grad], [0], slot) for slot in self.slots]
        return _stretches(outer.averaged_gradients, self.slots)

    def _find_slots(self) -> Iterator[Slot]:
        outer = self.outer
        ranks = _whole_groups(outer.real_dp_process_group)
        return self._in_flat_groups(outer.bit16_groups, outer.bit16_groups_flat, ranks)


class _Stage3(OptimizerStorage):
    """Each rank has one stretch of each parameter."""

    has_whole_gradients = False

    def master(self, slot: Slot) -> Tensor:
        found: Tensor = self.outer.fp32_partitioned_groups_flat[slot.group]
        return found

    def gradients(self) -> list[Tensor | None]:
        outer = self.outer
        # Its step begins with these two, which do nothing a second time.
        outer._fill_missing_grad_partitions()
        outer._apply_all_deferred_grad_scales()
        if outer.offload_optimizer:
            return [_stretch([self.master(slot).grad], [0], slot) for slot in self.slots]
        return _stretches(outer.averaged_gradients, self.slots)

    def plain_step_overrides(self) -> dict[str, Callable[..., object]]:
        return {"_can_copy_back_from_cpu_adam": lambda _: False}

    def _find_slots(self) -> Iterator[Slot]:
        outer = self.outer
        for group, params in enumerate(outer.fp16_groups):
            (cut_by,) = _whole_groups([outer._get_sub_group_process_group(group)])
            for index, param in enumerate(params):
                _, start, length = outer.grad_position[outer.get_param_id(param)]
                # The last ranks' parts end in padding.
                size = min(max(param.ds_numel - cut_by.rank() * length, 0), length)
                yield Slot(param, tuple(param.ds_shape), group, index, start, size, cut_by)


_STORAGES: dict[str, type[OptimizerStorage]] = {
    "FP16_UnfusedOptimizer": OptimizerStorage,
    "FP16_Optimizer": _FlatMasters,
    "BF16_Optimizer": _Bfloat16,
    "DeepSpeedZeroOptimizer": _Stages1And2,
    "DeepSpeedZeroOptimizer_Stage3": _Stage3,
}


def storage_of(engine: Any) -> OptimizerStorage:
    return _STORAGES[type(engine.optimizer).__name__](engine.optimizer)


def _whole_groups(groups: Sequence[Any]) -> list[Any]:
    return [dist.group.WORLD if group is None else group for group in groups]


def _stretches(by_group: Any, slots: Sequence[Slot]) -> list[Tensor | None]:
    """`by_group` has lists of tensors which, put end to end, are the partitions' gradients."""

    @functools.cache
    def listed(group: int) -> tuple[Sequence[Tensor], list[int]]:
        if (tensors := by_group.get(group)) is None:
            raise RuntimeError("DeepSpeed has no gradients yet: call engine.backward before step")
        return tensors, [0, *itertools.accumulate(tensor.numel() for tensor in tensors)]

    return [_stretch(*listed(slot.group), slot) for slot in slots]


def _stretch(tensors: Sequence[Any], starts: Sequence[int], slot: Slot) -> Tensor | None:
    if not slot.size:
        return None
    found = bisect.bisect_right(starts, slot.start) - 1
    tensor: Tensor = tensors[found]
    if tensor.numel() == slot.size:  # A whole gradient, which need not be contiguous.
        return tensor
    return tensor.view(-1).narrow(0, slot.start - starts[found], slot.size)
