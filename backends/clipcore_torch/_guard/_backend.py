"""The primitives with which the core's controller guards a PyTorch run: stats and snapshots."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from clipcore import StateError
from clipcore._guard._backend import Backend, PendingStats, PreparedSnapshot
from clipcore._guard._nan_origin import Origin, find_origin
from clipcore._guard._settings import GuardSettings
from clipcore._guard._snapshot_memory import SnapshotMemory
from clipcore._guard._stats import NormSummaries, StepStats, TensorFlags, WeightStats
from clipcore._guard._tensor_parts import TensorPart
from clipcore._guard._unchecked_updates import UpdateSelector
from clipcore_torch._attach._buffers import BufferRepair
from clipcore_torch._compute._arrays import TorchNamespace, statistics_dtype
from clipcore_torch._compute._copying import HostTransfer, concatenate_tensors, is_on_accelerator
from clipcore_torch._guard._copies import (
    SideStreams,
    allocate_pinned,
    find_replicated_parts,
    has_streams,
)
from clipcore_torch._guard._rank_group import RankGroup
from clipcore_torch._guard._snapshot import FlatState, TorchSnapshot
from clipcore_torch._guard._training_state import TrainingState
from clipcore_torch._guard._weight_stats import UnclearedGradient, start_measuring_weights
from clipcore_torch._guard._writes import WriteMeter
from clipcore_torch._origin import Inspector, RecordedStep, agree_on_origin
from clipcore_torch._runtime import Runtime

_FLAGS = [flag for flag in TensorFlags if flag]
_STEPS_TO_FIND_REPLICAS = 2
_STEP_MODULUS = 1021
"""The ranks compare their counts of steps modulo this prime, so that float32 sums them exactly."""


@dataclass(slots=True)
class RankStats:
    """One rank's part of the core's `StepStats`, which explains most of the fields.

    Each field is a number, or a tensor on the device. All are summed over the ranks in one
    collective, so `ranks` becomes their count. `is_first_step` and `step` show whether the ranks
    are at the same step. `objective` is the number whose gradient the step applies.
    """

    loss_total: Any = 0.0
    loss_count: Any = 0.0
    was_dropped: Any = 0.0
    was_skipped: Any = 0.0
    was_bounded: Any = 0.0
    has_nonfinite_gradients: Any = 0.0
    has_nonfinite_update: Any = 0.0
    has_ruined_buffers: Any = 0.0
    norm: Any = 0.0
    clipped_norm: Any = 0.0
    update_ratio: Any = 0.0
    share_far_over: Any = 0.0
    weight_change: Any = 0.0
    lr: Any = 0.0
    loss_scale: Any = 0.0
    predicted_fall: Any = 0.0
    objective: Any = 0.0
    has_objective: Any = 0.0
    vectors: Any = 0.0
    vectors_of_ones: Any = 0.0
    ranks: Any = 1.0
    is_first_step: Any = 0.0
    step: Any = 0.0


_FIELDS = [each.name for each in fields(RankStats)]
_get_values = operator.attrgetter(*_FIELDS)


class TorchBackend(Backend):
    """Measures, saves and restores a run for the controller. `end_step` hands it each step.

    Attributes:
        recovers: True if the guard may roll back. Otherwise it writes to no tensor.
        acts: True if the guard recovers or limits the learning rate. Otherwise each rank keeps its
            stats to itself.
        lr_factor: The factor on the learning rate that the controller has asked for.
        steps: The number of steps that the run has counted.
        owners: The parameter behind each of the rule's tensors, as of the last step.
        has_divided_snapshots: True once any snapshot has been divided among the ranks.
    """

    missing_state_effect = "restarts the optimizer"

    def __init__(
        self, runtime: Runtime, training: TrainingState, ranks: RankGroup, settings: GuardSettings
    ) -> None:
        self.recovers = settings.recovery is not None
        self.acts = self.recovers or settings.limits_lr
        self.lr_factor = 1.0
        self.steps: int = runtime.metrics()["steps"]
        self.owners: Sequence[Tensor] = ()
        self.has_divided_snapshots = False
        self.ranks = ranks
        self.streams = SideStreams()
        self.nan_tracer = Inspector(training.model, training.optimizers)
        self.buffers = BufferRepair(training.model) if self.recovers else None
        self.writes = WriteMeter(training)
        self.update_checks = UpdateSelector()
        self.uncleared = UnclearedGradient()
        self._runtime = runtime
        self._training = training
        self._unsent: tuple[RankStats, RecordedStep, bool] | None = None
        self._calls = 0
        """The number of steps that have ended under this backend, dropped steps included."""
        self._ranks_without_replicas = 1
        """A group of this size has shown no equal tensors, and is not compared again."""

    def has_peers(self) -> bool:
        """Return whether other ranks take the guard's decisions together with this one."""
        return self.acts and self.ranks.size > 1

    def may_have_unknown_replicas(self) -> bool:
        return self.acts and self.ranks.is_searching()

    def loss_advice(self) -> str:
        if self._runtime.losses.source is not None:
            return "clipcore run takes the loss only from a call of backward() on one number"
        return "call guard.observe_loss(loss) for each micro-batch"

    def clock(self) -> int:
        return self.steps

    def step(self) -> int:
        return self.steps

    def max_over_ranks(self, value: float) -> float:
        return self.ranks.max_over_ranks(value)

    def ranks_on_host(self) -> int:
        return self.ranks.count_on_host()

    def set_lr_factor(self, factor: float) -> None:
        self.lr_factor = factor

    # Stats

    def end_step(self, stats: RankStats, evidence: RecordedStep, *, can_wait: bool) -> None:
        """Repair the buffers and measure the weights, for the `send_stats` that follows."""
        if self.recovers and self.buffers is not None:
            skip = stats.was_skipped
            stats.has_ruined_buffers = self.buffers.after_step(skip)
            stats.weight_change = self.writes.measure_after(skip, stats.has_nonfinite_gradients)
        self._calls += 1
        self._unsent = stats, evidence, can_wait

    def send_stats(self, flags: TensorFlags) -> PendingStats:
        assert self._unsent is not None
        (stats, evidence, can_wait), self._unsent = self._unsent, None
        if writes := self.writes.take_flags(keep=0 if can_wait else 1):
            flags |= writes
        stats.is_first_step, stats.step = self._calls == 1, self.steps % _STEP_MODULUS
        read_sums = self._start_summing([*_get_values(stats), *_to_counts(flags)])
        read = functools.partial(self._read_stats, read_sums, self.steps, self._calls == 1)
        return PendingStats(read, functools.partial(self._find_nan, evidence, self._calls))

    def inspect(self) -> TensorFlags:
        if self.buffers is not None:
            self.buffers.repair_nonfinite()
        return self.writes.inspect()

    def combine_flags(self, flags: TensorFlags) -> TensorFlags:
        return _from_counts(self._start_summing(_to_counts(flags))())

    def summarize_norms(self) -> Callable[[], NormSummaries]:
        return FlatState(self._training).start_measuring()[1]

    def measure_weights(self, *, wants_samples: bool) -> Callable[[], Sequence[WeightStats]]:
        if not self.owners:  # A loss scaler has dropped every step so far.
            return list
        return start_measuring_weights(
            self._runtime, self._training, self.owners, self.uncleared, wants_samples=wants_samples
        )

    def has_float16_state(self) -> bool:
        flat = FlatState(self._training)
        return any(tensor.dtype == torch.float16 for tensor in flat.tensors[flat.moments_start :])

    def _start_summing(self, values: list[Any]) -> Callable[[], list[float]]:
        """Start a collective that sums over the ranks, and return a function that reads it."""
        device, has_peers = self.ranks.device, self.has_peers()
        if device.type == "cpu" and not has_peers:
            return [*map(float, values)].copy
        values = [value if is_on_accelerator(value) else float(value) for value in values]
        if has_peers:
            values = [self.ranks.sum(_to_vector(values, device))]
        elif all(type(value) is float for value in values):
            return values.copy
        transfer = HostTransfer(values)
        return lambda: [value for array in transfer.read() for value in array.tolist()]

    def _read_stats(
        self, read_sums: Callable[[], list[float]], step: int, is_first: bool
    ) -> StepStats:
        sums = read_sums()
        total = RankStats(*sums[: len(_FIELDS)])
        ranks = total.ranks
        if total.is_first_step % ranks or total.step != step % _STEP_MODULUS * ranks:
            raise StateError(
                "the ranks' guards are at different steps, so the replicas would drift apart: "
                "call load_state_dict on every rank, with the same state"
            )
        flags = _from_counts(sums[len(_FIELDS) :])
        if is_first and total.was_skipped and self._training.buffers:
            # The first snapshot came after that step's forward pass, and holds what it wrote.
            # Reporting a write makes the policy replace that snapshot.
            flags |= TensorFlags.WEIGHTS_WRITTEN
        loss = total.loss_total / total.loss_count if total.loss_count else None
        fall = None
        if loss is not None and total.objective > 0:
            objective = total.objective / total.has_objective  # Some pipeline stages have none.
            fall = total.predicted_fall / ranks * loss / objective
        return StepStats(
            step,
            loss=loss,
            steps=int(not total.was_dropped),
            skipped_steps=int(bool(total.was_skipped) and not total.was_dropped),
            bounded_steps=int(bool(total.was_bounded)),
            nonfinite_steps=int(bool(total.has_nonfinite_gradients or total.has_nonfinite_update)),
            was_dropped=bool(total.was_dropped),
            has_nonfinite_gradients=bool(total.has_nonfinite_gradients),
            has_nonfinite_update=bool(total.has_nonfinite_update),
            has_ruined_buffers=bool(total.has_ruined_buffers),
            norm=total.norm / ranks,
            clipped_norm=total.clipped_norm / ranks,
            update_ratio=total.update_ratio / ranks,
            share_far_over=total.share_far_over / ranks,
            weight_change=total.weight_change / ranks,
            lr=total.lr / ranks,
            loss_scale=total.loss_scale / ranks,
            predicted_fall=fall,
            vectors=round(total.vectors / ranks),
            vectors_of_ones=round(total.vectors_of_ones / ranks),
            flags=flags,
        )

    def _find_nan(
        self, step: RecordedStep, call: int, stats: StepStats, may_replay: bool
    ) -> Origin:
        """Trace a step's NaN. All ranks have the same stats, so this can be a collective."""
        device = self.ranks.device
        step = step._replace(is_late=call != self._calls)
        may_replay = may_replay and not self._runtime.has_groups
        evidence = self.nan_tracer.examine(step, device, may_replay=may_replay)
        return agree_on_origin(
            find_origin(evidence, stats), device, self.ranks.group if self.acts else None
        )

    # Snapshots

    def allocate(self, size: int) -> Sequence[Any]:
        if has_streams(self.ranks.device):
            with contextlib.suppress(RuntimeError):  # Windows and WSL2 limit pinned memory.
                return allocate_pinned(size)
        return super().allocate(size)

    def prepare_snapshot(self, *, has_optimizer_state: bool) -> PreparedSnapshot:
        self._training.refresh(finds_modules=True)
        snapshot = TorchSnapshot(
            self._training,
            self._find_replicated_parts,
            self.ranks.rank,
            has_optimizer_state=has_optimizer_state,
        )

        def copy_to(memory: SnapshotMemory) -> tuple[TorchSnapshot, Callable[[], NormSummaries]]:
            self.writes.measure_frozen_weights()
            self.streams.finish()  # This does not wait, since the memory's last copy is long done.
            try:
                return snapshot, snapshot.save(memory, self.streams)
            except torch.cuda.OutOfMemoryError as error:
                raise MemoryError("the device has no free memory to pack them") from error

        return PreparedSnapshot(snapshot.copies.size, copy_to)

    def restore(self, contents: TorchSnapshot, *, only_corrupt: bool) -> None:
        self.streams.finish()
        contents.restore(self.ranks, only_corrupt=only_corrupt)

    def repair_alone(self, contents: TorchSnapshot) -> bool:
        """Restore corrupt tensors without the other ranks, and return whether all were at hand."""
        self.streams.finish()
        is_complete = contents.restore(None, only_corrupt=True)
        self.accept()
        return is_complete

    def accept(self) -> None:
        self.streams.before_writing()
        self.writes.accept()
        self.update_checks.check_all()
        if self.buffers is not None and self._calls:
            self.buffers.reset()

    def _find_replicated_parts(self, tensors: Sequence[Tensor]) -> Sequence[TensorPart]:
        if self.ranks.size == self._ranks_without_replicas:
            return []
        parts = find_replicated_parts(tensors, self.ranks)
        self.has_divided_snapshots |= bool(parts)
        if not self.has_divided_snapshots and self._calls > _STEPS_TO_FIND_REPLICAS:
            self._ranks_without_replicas = self.ranks.size
        return parts


def _to_counts(flags: TensorFlags) -> list[float]:
    """Return a 0 or a 1 for each flag, in a form that can be summed over the ranks."""
    return [float(flag in flags) for flag in _FLAGS] if flags else [0.0] * len(_FLAGS)


def _from_counts(counts: list[float]) -> TensorFlags:
    if not any(counts):
        return TensorFlags.NONE
    return TensorFlags(sum(flag for flag, count in zip(_FLAGS, counts, strict=True) if count))


def _to_vector(values: list[Tensor | float], device: torch.device) -> Tensor:
    """Join the values in their order, since ranks may differ in which of them are tensors."""
    dtype = statistics_dtype(device)
    if device.type == "cpu":
        return torch.tensor([float(value) for value in values], dtype=dtype, device=device)
    # A kernel fills in each number, since a copy from the host would wait.
    number = TorchNamespace(device, dtype).number
    tensors = [value if isinstance(value, Tensor) else number(value, dtype) for value in values]
    vector, slices = concatenate_tensors([number(0.0, dtype), *tensors])
    return torch.cat([vector[each] for each in slices[1:]])
