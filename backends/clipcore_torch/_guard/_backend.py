"""The primitives with which the core's controller guards a PyTorch run."""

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
from clipcore._guard._checks import WeightStats
from clipcore._guard._extents import Extents
from clipcore._guard._nan_origin import Origin, origin_of
from clipcore._guard._settings import GuardSettings
from clipcore._guard._slots import Slot
from clipcore._guard._step_stats import Findings, StepStats
from clipcore._guard._unchecked import UpdateChecks
from clipcore_torch._attach._buffers import BufferRepair
from clipcore_torch._compute._namespace import EagerNamespace
from clipcore_torch._compute._ops import statistics_dtype
from clipcore_torch._compute._transfer import OnTheirWay, in_one_vector, is_on_a_device
from clipcore_torch._guard._copies import SideStreams, pinned_blocks
from clipcore_torch._guard._peers import Peers
from clipcore_torch._guard._shares import Part, shared_parts
from clipcore_torch._guard._snapshot import RunTensors, SavedRun
from clipcore_torch._guard._trained import Trained
from clipcore_torch._guard._weight_stats import UnclearedGradient, start_measuring_weights
from clipcore_torch._guard._writes import WriteTracker
from clipcore_torch._origin._inspector import Evidence, Inspector, agreed
from clipcore_torch._runtime._runtime import Runtime

_FLAGS = [flag for flag in Findings if flag]
_TRIES_TO_FIND_REPLICAS = 2
_STEP_MODULUS = 1021
"""The ranks compare their counts of steps modulo this prime, so that float32 sums them exactly."""


@dataclass(slots=True)
class RankStats:
    """One rank's part of `StepStats`. The numbers and tensors are summed over the ranks."""

    loss_total: Any = 0.0
    loss_count: Any = 0.0
    was_dropped: Any = 0.0
    was_skipped: Any = 0.0
    was_bounded: Any = 0.0
    has_bad_gradients: Any = 0.0
    has_bad_update: Any = 0.0
    has_ruined_buffers: Any = 0.0
    norm: Any = 0.0
    clipped_norm: Any = 0.0
    update_ratio: Any = 0.0
    share_far_over: Any = 0.0
    weight_change: Any = 0.0
    rate: Any = 0.0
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
_VALUES_OF = operator.attrgetter(*_FIELDS)


class TorchBackend(Backend):
    """The supervisor hands it each step through `end_step`.

    Attributes:
        recovers: Without recovery it touches no tensor.
        acts: Whether it recovers or limits the rate. If not, each rank keeps its stats to itself.
        rate_factor: Multiplies the learning rate in each step.
        steps: How many steps the run has counted.
        owners: The parameter behind each of the rule's tensors, as of the last step.
        has_shares: Whether any snapshot has been divided among the peers.
    """

    way_to_pass_the_loss = "call guard.observe_loss(loss) for each micro-batch"
    fate_of_unsaved_moments = "restarts the optimizer"

    def __init__(
        self, runtime: Runtime, trained: Trained, peers: Peers, settings: GuardSettings
    ) -> None:
        self.recovers = settings.recovery is not None
        self.acts = self.recovers or settings.limits_rate
        self.rate_factor = 1.0
        self.steps: int = runtime.metrics()["steps"]
        self.peers = peers
        self.streams = SideStreams()
        self.has_shares = False
        self.inspector = Inspector(trained.model, trained.optimizers)
        self.buffers = BufferRepair(trained.model) if self.recovers else None
        self.writes = WriteTracker(trained)
        self.checks = UpdateChecks()
        self.uncleared = UnclearedGradient()
        self.owners: Sequence[Tensor] = ()
        self._runtime = runtime
        self._trained = trained
        self._ended: tuple[RankStats, Evidence, bool] | None = None
        self._tries = 0
        self._peers_without_replicas = 1
        """Once this many peers have shown no equal tensors, they are not compared again."""

    @property
    def device(self) -> torch.device:
        """Where the clipper's state is."""
        return self.peers.device

    def has_peers(self) -> bool:
        return self.acts and self.peers.size > 1

    def may_have_unknown_replicas(self) -> bool:
        return self.acts and self.peers.is_searching()

    def end_step(self, own: RankStats, evidence: Evidence, *, can_wait: bool) -> None:
        """Repair the buffers and measure the weights, for the `send_stats` that follows."""
        if self.recovers and self.buffers is not None:
            own.has_ruined_buffers = self.buffers.after_step(own.was_skipped)
            own.weight_change = self.writes.after_update(own.was_skipped, own.has_bad_gradients)
        self._tries += 1
        self._ended = own, evidence, can_wait

    def clock(self) -> int:
        return self.steps

    def step(self) -> int:
        return self.steps

    def send_stats(self, own: Findings) -> PendingStats:
        assert self._ended is not None
        (values, evidence, can_wait), self._ended = self._ended, None
        if found := self.writes.take_findings(leave=0 if can_wait else 1):
            own |= found
        values.is_first_step, values.step = self._tries == 1, self.steps % _STEP_MODULUS
        arriving = self._summed([*_VALUES_OF(values), *_counts_of(own)])
        read = functools.partial(self._read, arriving, self.steps, is_first=self._tries == 1)
        return PendingStats(read, functools.partial(self._find_nan, evidence, self._tries))

    def inspect(self) -> Findings:
        if self.buffers is not None:
            self.buffers.repair_nonfinite()
        return self.writes.inspect()

    def any_rank(self, own: Findings) -> Findings:
        return _findings_in(self._summed(_counts_of(own))())

    def largest(self, value: float) -> float:
        return self.peers.largest(value)

    def ranks_on_host(self) -> int:
        return self.peers.ranks_on_host()

    def measure_extents(self) -> Callable[[], Extents]:
        return RunTensors(self._trained).measure()[1]

    def measure_weights(self, *, wants_samples: bool) -> Callable[[], Sequence[WeightStats]]:
        if not self.owners:  # A loss scaler has dropped every step so far.
            return list
        return start_measuring_weights(
            self._runtime, self._trained, self.owners, self.uncleared, wants_samples=wants_samples
        )

    def has_float16_state(self) -> bool:
        run = RunTensors(self._trained)
        return any(tensor.dtype == torch.float16 for tensor in run.tensors[run.moments_start :])

    def allocate(self, size: int) -> Sequence[Any]:
        if SideStreams.exist_on(self.device):
            with contextlib.suppress(RuntimeError):  # Windows and WSL2 limit pinned memory.
                return pinned_blocks(size)
        return super().allocate(size)

    def prepare_snapshot(self, *, has_moments: bool) -> PreparedSnapshot:
        self._trained.refresh(finds_modules=True)
        saved = SavedRun(self._trained, self._find_shared, self.peers.rank, has_moments=has_moments)

        def copy_to(slot: Slot) -> tuple[SavedRun, Callable[[], Extents]]:
            self.writes.measure_frozen_weights()
            self.streams.finish()  # The slot's last snapshot has long arrived.
            try:
                return saved.save(slot, self.streams)
            except torch.cuda.OutOfMemoryError as error:
                raise MemoryError("the device has no room to pack them") from error

        return PreparedSnapshot(saved.copies.size, copy_to)

    def restore(self, contents: SavedRun, *, only_corrupt: bool) -> None:
        self.streams.finish()
        contents.restore(self.peers, only_corrupt=only_corrupt)

    def repair_alone(self, contents: SavedRun) -> bool:
        """Restore corrupt tensors without the peers. Returns whether this rank had them all."""
        self.streams.finish()
        is_whole = contents.restore(None, only_corrupt=True)
        self.accept()
        return is_whole

    def accept(self) -> None:
        self.streams.before_writing()
        self.writes.accept()
        self.checks.check_all()
        if self.buffers is not None and self._tries:
            self.buffers.start_again()

    def set_rate_factor(self, factor: float) -> None:
        self.rate_factor = factor

    def _find_shared(self, tensors: Sequence[Tensor]) -> Sequence[Part]:
        if self.peers.size == self._peers_without_replicas:
            return []
        parts = shared_parts(tensors, self.peers)
        self.has_shares |= bool(parts)
        if not self.has_shares and self._tries > _TRIES_TO_FIND_REPLICAS:
            self._peers_without_replicas = self.peers.size
        return parts

    def _summed(self, values: list[Any]) -> Callable[[], list[float]]:
        """Start summing over the ranks, which is a collective. The result reads the sums."""
        if self.device.type == "cpu" and not self.has_peers():
            return [*map(float, values)].copy
        values = [value if is_on_a_device(value) else float(value) for value in values]
        if self.has_peers():
            values = [self.peers.sum(_vector(values, self.device))]
        elif all(type(value) is float for value in values):
            return values.copy
        arriving = OnTheirWay(values)
        return lambda: [value for part in arriving.read() for value in part.tolist()]

    def _read(self, sums: Callable[[], list[float]], step: int, *, is_first: bool) -> StepStats:
        values = sums()
        total = RankStats(*values[: len(_FIELDS)])
        if total.is_first_step % total.ranks or total.step != step % _STEP_MODULUS * total.ranks:
            raise StateError(
                "the ranks' guards are at different steps, so the replicas would drift apart: "
                "call load_state_dict on every rank, with the same state"
            )
        findings = _findings_in(values[len(_FIELDS) :])
        if is_first and total.was_skipped and self._trained.buffers:
            # The first snapshot came after that step's forward pass, and holds what it wrote.
            findings |= Findings.WEIGHTS_WRITTEN
        loss = total.loss_total / total.loss_count if total.loss_count else None
        fall = None
        if loss is not None and total.objective > 0:
            objective = total.objective / total.has_objective  # Some pipeline stages have none.
            fall = total.predicted_fall / total.ranks * loss / objective
        return StepStats(
            step,
            loss=loss,
            steps=int(not total.was_dropped),
            skipped_steps=int(bool(total.was_skipped) and not total.was_dropped),
            bounded_steps=int(bool(total.was_bounded)),
            nonfinite_steps=int(bool(total.has_bad_gradients or total.has_bad_update)),
            was_dropped=bool(total.was_dropped),
            has_bad_gradients=bool(total.has_bad_gradients),
            has_bad_update=bool(total.has_bad_update),
            has_ruined_buffers=bool(total.has_ruined_buffers),
            norm=total.norm / total.ranks,
            clipped_norm=total.clipped_norm / total.ranks,
            update_ratio=total.update_ratio / total.ranks,
            share_far_over=total.share_far_over / total.ranks,
            weight_change=total.weight_change / total.ranks,
            rate=total.rate / total.ranks,
            loss_scale=total.loss_scale / total.ranks,
            predicted_fall=fall,
            vectors=round(total.vectors / total.ranks),
            vectors_of_ones=round(total.vectors_of_ones / total.ranks),
            findings=findings,
        )

    def _find_nan(self, kept: Evidence, tries: int, stats: StepStats, may_replay: bool) -> Origin:
        """With peers it is a collective, since they all have the same stats."""
        kept = kept._replace(is_late=tries != self._tries)
        may_replay = may_replay and not self._runtime.has_groups()
        evidence = self.inspector.examine(kept, self.device, may_replay=may_replay)
        return agreed(
            origin_of(evidence, stats), self.device, self.peers.group if self.acts else None
        )


def _counts_of(findings: Findings) -> list[float]:
    return [float(flag in findings) for flag in _FLAGS] if findings else [0.0] * len(_FLAGS)


def _findings_in(counts: list[float]) -> Findings:
    if not any(counts):
        return Findings.NONE
    return Findings(sum(flag for flag, count in zip(_FLAGS, counts, strict=True) if count))


def _vector(values: list[Tensor | float], device: torch.device) -> Tensor:
    """Join the values in their order, since ranks may differ in which of them are tensors."""
    dtype = statistics_dtype(device)
    if device.type == "cpu":
        return torch.tensor([float(value) for value in values], dtype=dtype, device=device)
    # A kernel fills in each number, since a copy from the host would wait.
    number = EagerNamespace(device, dtype).number
    tensors = [value if isinstance(value, Tensor) else number(value, dtype) for value in values]
    vector, places = in_one_vector([number(0.0, dtype), *tensors])
    return torch.cat([vector[place] for place in places[1:]])
