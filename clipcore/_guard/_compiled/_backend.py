"""The controller's primitives for a compiled run, written once for JAX and Keras.

After each call, the backend starts the `AfterCall` program and does not wait for it. The controller
later asks for the stats, and only then are the program's two small vectors read.
"""

import copy
import functools
import itertools
import math
import socket
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._step import NonfinitePolicy
from clipcore._guard._backend import Backend, PendingStats, PreparedSnapshot
from clipcore._guard._compiled._programs import (
    STEP_COUNTERS,
    STEP_GAUGES,
    AfterCall,
    CallCounters,
    CallGauges,
    CarriedState,
    LossSum,
    find_nonfinite,
    measure_norms,
    take_samples,
    zero_nonfinite,
)
from clipcore._guard._compiled._tensors import SavedTensor, TensorList, TensorRoles
from clipcore._guard._learning_rate import is_vector_of_ones
from clipcore._guard._nan_origin import Origin, OriginEvidence, find_origin
from clipcore._guard._run_checks import SAMPLE_SIZE
from clipcore._guard._settings import LR_THRESHOLDS
from clipcore._guard._snapshot_memory import SnapshotMemory
from clipcore._guard._stats import NormSummaries, NormSummary, StepStats, TensorFlags, WeightStats
from clipcore._guard._writes import (
    MAX_REPAIRED_BUFFER_SIZE,
    FrozenWeights,
    Norms,
    Outcome,
    WriteDetector,
    is_corrupt,
)

_NORM_TOLERANCE = 2e-5
"""The step and the guard take a tensor's norm in different programs, which round differently."""
_FLOAT32_ROUNDING = 2.0**-22

_SnapshotContents: TypeAlias = tuple[Mapping[int, SavedTensor], Mapping[int, float]]
"""The saved tensors, and the norms that they had. Both are keyed by position."""


class CompiledRun(NamedTuple):
    """An adapter's description of a run.

    Attributes:
        loss_advice: The advice in the warning that the guard gets no loss.
        has_loss_scaler: If it is set, a call without a step had gradients that were not finite.
    """

    tensors: TensorList
    roles: TensorRoles
    rule: ResolvedRule
    policy: NonfinitePolicy
    loss_advice: str
    has_loss_scaler: bool = False

    def read_step_count(self) -> int:
        positions: Any = self.roles.clipper
        counters = self.tensors.read(positions.counts)
        return int(counters[self.rule.metric_names.counts.index("steps")])


class StateReplacedError(Exception):
    """The tensors are not those that the last step left, as after loading a checkpoint."""

    def __init__(self, counters: CallCounters) -> None:
        super().__init__()
        self.counters = counters


class CallResult(NamedTuple):
    """The result of `AfterCall`, on the host."""

    counters: CallCounters
    gauges: CallGauges
    norms: Norms
    norm_changes: Norms


class _WritesBetweenCalls:
    """Finds the user's writes, as the changes in norms that the optimizer's sums do not explain.

    Args:
        change_indices: For each weight, its index in the norm changes, or None if it has none.
        first: The result to compare the next one with.
    """

    def __init__(self, change_indices: Sequence[int | None], first: CallResult) -> None:
        self._detector = WriteDetector(first.norms, len(change_indices), _NORM_TOLERANCE)
        self._last = first
        self._stepped = [i for i, index in enumerate(change_indices) if index is not None]
        self._change_indices = [index for index in change_indices if index is not None]

    @np.errstate(invalid="ignore")
    def observe(self, call: CallResult, outcome: Outcome) -> tuple[TensorFlags, float]:
        """Compare a call with the last, and return the flags and `StepStats.weight_change`."""
        last = self._last
        changes = call.norm_changes - last.norm_changes
        measured = (call.norms - last.norms)[self._stepped]
        expected = changes[self._change_indices]
        rounding = _FLOAT32_ROUNDING * abs(call.norm_changes[self._change_indices])
        # A tensor that has not moved at all is a copy, such as the best weights so far.
        is_explained = (abs(measured - expected) < rounding) | (measured == 0)
        updates = np.zeros_like(call.norms)
        updates[self._stepped] = np.where(is_explained, measured, expected)
        was_written = call.counters.fingerprint != last.counters.fingerprint
        # An interrupt must leave both fields as they were, or the step would look like a write.
        detector = copy.copy(self._detector)
        flags = detector.observe(call.norms, updates, outcome, was_state_written=was_written)
        self._detector, self._last = detector, call
        return flags, float(np.linalg.norm(changes))

    def accept(self, call: CallResult) -> None:
        """Compare the next call with this one, without looking for writes in between."""
        self._last = call
        self._detector.norms = call.norms


class CompiledBackend(Backend):
    """The `Backend` for a `CompiledRun`. Its `after_call` must follow each call.

    Args:
        clock: The clock's first value. It then counts the calls of `send_stats`.
        recovers: Pass False if the run never rolls back, so that no weights are measured.

    Attributes:
        restore_count: How many times a snapshot has been written back.
    """

    missing_state_effect = "keeps the present moments, and sets any NaN or inf in them to 0"
    _carried: CarriedState

    def __init__(self, run: CompiledRun, clock: int, *, recovers: bool) -> None:
        self.restore_count = 0
        self._run = run
        self._tensors = run.tensors
        self._roles = run.roles
        self._clock = clock
        self._recovers = recovers
        self._weights = dict(run.roles.weights)  # Frozen weights that keep changing join these.
        self._frozen = FrozenWeights()
        self._is_frozen_check_due = False
        self._unsent_calls: list[Callable[[], CallResult]] = []
        self._unsent_findings = TensorFlags.NONE
        self._written_lr_factor: float | None = None
        self._may_accumulate = False
        self._build_program()

    # The adapters and `CompiledGuard` call these methods.

    def after_call(self, loss: LossSum | None) -> Callable[[], CallResult]:
        """Start `AfterCall`, and return a function that waits for its result."""
        read_result, self._carried = self._start_program(self._carried, loss)
        self._unsent_calls.append(read_result)
        return read_result

    def read_earlier_step(self, loss: LossSum | None) -> StepStats:
        """Wait for the step that came before this backend, and return what its tensors show."""
        read_result, _ = self._start_program(None, loss)
        counters, gauges, _, _ = read_result()
        mean = gauges.loss_total / gauges.loss_count if gauges.loss_count else None
        fall = gauges.predicted_fall
        return StepStats(counters.last_step, mean, lr=gauges.lr, predicted_fall=fall)

    def count_vectors(self) -> tuple[int, int]:
        """Return `StepStats.vectors` and `vectors_of_ones`. This waits for the device."""
        shapes = {i: self._tensors.shape(i) for i in self._roles.weights}
        sizes = {i: shape[0] for i, shape in shapes.items() if len(shape) == 1 and shape[0]}
        if len(sizes) < LR_THRESHOLDS.untrained_layers:  # This saves compiling a program.
            return len(sizes), 0
        norms = self._read_norms(list(sizes))
        return len(sizes), sum(map(is_vector_of_ones, norms.values(), sizes.values()))

    def reset_baseline(self) -> Callable[[], CallResult]:
        """Take the present buffers and counters as those that the next call starts from."""
        read_result, fresh = self._start_program(None, None)
        self._carried = self._carried._replace(counters=fresh.counters, buffers=fresh.buffers)
        return read_result

    def forget_lr_factor(self) -> None:
        """Have the factor on the learning rate written again, since the last write was dropped."""
        self._written_lr_factor = None

    def clear_accumulators(self) -> None:
        if self._roles.accumulators:
            self._tensors.update(zero_nonfinite, self._roles.accumulators)

    # The controller calls these methods, which `Backend` describes.

    def loss_advice(self) -> str:
        return self._run.loss_advice

    def clock(self) -> int:
        return self._clock

    def step(self) -> int:
        return self._run.read_step_count()

    def send_stats(self, flags: TensorFlags) -> PendingStats:
        self._clock += 1
        calls, self._unsent_calls = self._unsent_calls, []
        flags, self._unsent_findings = flags | self._unsent_findings, TensorFlags.NONE
        read_stats = functools.partial(self._read_stats, calls, self._writes, flags)
        if self._roles.frozen and (self._frozen.is_starting() or self._is_frozen_check_due):
            self._check_frozen_weights()
        return PendingStats(read_stats, self._find_nan)

    def inspect(self) -> TensorFlags:
        unsent, self._unsent_findings = self._unsent_findings, TensorFlags.NONE
        read_result, _ = self._start_program(None, None)
        flags, _ = self._writes.observe(read_result(), "no step")
        return unsent | flags

    def combine_flags(self, flags: TensorFlags) -> TensorFlags:
        return flags  # `AfterCall` has given all processes the same flags.

    def max_over_ranks(self, value: float) -> float:
        return float(self._tensors.all_gather(value).max())

    def ranks_on_host(self) -> int:
        host = zlib.crc32(socket.gethostname().encode()) % 2**24  # A float32 holds that exactly.
        return int((self._tensors.all_gather(host) == host).sum())

    def summarize_norms(self) -> Callable[[], NormSummaries]:
        norms = self._read_norms(self._snapshot_positions(has_optimizer_state=True))
        return functools.partial(self._to_extents, norms)

    def measure_weights(self, *, wants_samples: bool) -> Callable[[], Sequence[WeightStats]]:
        """Describe the weights at once. This waits for the device, as a snapshot does."""
        tensors, rule = self._tensors, self._run.rule
        positions: Any = self._roles.clipper
        activity = rule.activity([tensors.read(i) for i in rule.activity_arrays(positions)])
        samples = self._read_samples() if wants_samples and not tensors.spans_processes() else {}
        trained = [row for row in activity if row[0] in self._roles.trained_names]
        weights = [WeightStats(*row, sample=samples.get(row[0])) for row in trained]
        return lambda: weights

    def has_float16_state(self) -> bool:
        return any(self._tensors.dtype_name(i) == "float16" for i in self._roles.moments)

    def prepare_snapshot(self, *, has_optimizer_state: bool) -> PreparedSnapshot:
        positions = self._snapshot_positions(has_optimizer_state=has_optimizer_state)

        def copy_to(slot: SnapshotMemory) -> tuple[_SnapshotContents, Callable[[], NormSummaries]]:
            self._is_frozen_check_due = True
            # All processes must take the norms, so that comes before the copy, which may fail.
            norms = self._read_norms(self._snapshot_positions(has_optimizer_state=True))
            extents = self._to_extents(norms)
            return (self._tensors.save(slot, positions), norms), lambda: extents

        return PreparedSnapshot(sum(map(self._tensors.local_bytes, positions)), copy_to)

    def restore(self, contents: _SnapshotContents, *, only_corrupt: bool) -> None:
        saved, saved_norms = contents
        positions = list(saved)
        unsaved_moments = set(self._roles.moments).difference(saved, self._roles.integer_moments)
        if only_corrupt:
            old_norms = np.array([saved_norms[position] for position in positions])
            norms = np.array([*self._read_norms(positions).values()])
            positions = list(itertools.compress(positions, is_corrupt(old_norms, norms)))
        self.restore_count += 1
        self._tensors.write_shards({position: saved[position].load() for position in positions})
        if unsaved_moments:
            self._tensors.update(zero_nonfinite, sorted(unsaved_moments))
        self.clear_accumulators()

    def accept(self) -> None:
        read_result = self.reset_baseline()
        self._writes.accept(read_result())

    def set_lr_factor(self, factor: float) -> None:
        if factor != self._written_lr_factor:
            self._tensors.write({self._roles.stats.lr_factor: factor})
            self._written_lr_factor = factor

    def _snapshot_positions(self, *, has_optimizer_state: bool) -> list[int]:
        moments = self._roles.moments if has_optimizer_state else ()
        return [*self._weights, *self._roles.buffers, *moments]

    def _read_norms(self, positions: Sequence[int]) -> dict[int, float]:
        """Wait for each tensor's norm, the largest over all processes. Integers count as 0."""
        tensors, roles = self._tensors, self._roles
        floats = [position for position in positions if position not in roles.integer_moments]
        vector = tensors.compute(measure_norms, [roles.stats.lr, *floats])
        norms = tensors.to_host(tensors.all_max(vector)).tolist()
        return dict.fromkeys(positions, 0.0) | dict(zip(floats, norms, strict=True))

    def _to_extents(self, norms: Mapping[int, float]) -> NormSummaries:
        groups = self._weights, self._roles.moments
        return NormSummaries(
            *(NormSummary.from_norms([norms.get(i, 0.0) for i in group]) for group in groups)
        )

    def _read_samples(self) -> dict[str, Norms]:
        """Return a sample of each 16-bit weight, by name."""
        tensors, roles = self._tensors, self._roles
        names = {i: name for i, name in roles.names.items() if "float16" in tensors.dtype_name(i)}
        if not names:
            return {}
        strides = tuple(math.prod(tensors.shape(i)) // SAMPLE_SIZE | 1 for i in names)
        samples = tensors.compute(take_samples, [roles.stats.lr, *names], strides)
        return dict(zip(names.values(), map(tensors.to_host, samples), strict=True))

    def _build_program(self) -> None:
        """Make the `AfterCall` program for the present set of weights, and run it once."""
        rule = self._run.rule
        clipper: Any = self._roles.clipper
        shares: Any = rule.shares_far_over(clipper)
        weights = self._weights if self._recovers else {}
        buffers = self._roles.buffers if self._recovers else ()
        sizes = {position: math.prod(self._tensors.shape(position)) for position in buffers}
        self._program = AfterCall(
            repaired=tuple(i for i, size in sizes.items() if size <= MAX_REPAIRED_BUFFER_SIZE),
            measured=(*weights, *buffers),
            counters=clipper.counts,
            counter_indices=_find_indices(rule.metric_names.counts, STEP_COUNTERS),
            gauges=clipper.gauges,
            gauge_indices=_find_indices(rule.metric_names.gauges, STEP_GAUGES),
            shares_far_over=tuple(position for _, position in shares),
            stats=self._roles.stats,
        )
        read_result, self._carried = self._start_program(None, None)
        self._writes = _WritesBetweenCalls(list(weights.values()), read_result())

    def _start_program(
        self, carried: CarriedState | None, loss: LossSum | None
    ) -> tuple[Callable[[], CallResult], CarriedState]:
        """Start `AfterCall`. Return a function that waits for it, and the next carried state."""
        tensors, norm_count = self._tensors, len(self._program.measured)
        integers, floats, next_carried = tensors.run(self._program, (carried, loss))
        integers, floats = tensors.all_max(integers), tensors.all_min(floats)
        tensors.prefetch(integers)
        tensors.prefetch(floats)

        @functools.cache
        def read_result() -> CallResult:
            gauge_count = len(CallGauges._fields)
            gauges, negated_norms, changes = np.split(
                tensors.to_host(floats).astype(float), [gauge_count, gauge_count + norm_count]
            )
            counters = CallCounters._make(tensors.to_host(integers).tolist())
            return CallResult(counters, CallGauges._make(gauges.tolist()), -negated_norms, changes)

        return read_result, next_carried

    def _read_stats(
        self,
        readers: list[Callable[[], CallResult]],
        writes: _WritesBetweenCalls,
        flags: TensorFlags,
    ) -> StepStats:
        """Merge the results of the calls that make up one step, or of one call with many steps."""
        calls = [read_result() for read_result in readers]
        for call in calls:
            if call.counters.is_state_replaced:
                raise StateReplacedError(call.counters)
        total = CallCounters._make(map(sum, zip(*(call.counters for call in calls), strict=True)))
        last = calls[-1].gauges
        was_dropped = self._run.has_loss_scaler and not total.steps
        is_nonfinite = last.norm < 0 if total.steps else was_dropped
        has_moved = total.steps > total.skipped_steps
        self._may_accumulate |= len(calls) > 1 or not (total.steps or was_dropped)
        weight_change = 0.0
        if self._recovers:
            outcome: Outcome = "moved" if has_moved else "no step"
            if is_nonfinite:
                outcome = "non-finite"
            new_findings, weight_change = writes.observe(calls[-1], outcome)
            flags |= new_findings
        loss_count = sum(call.gauges.loss_count for call in calls)
        loss_total = sum(call.gauges.loss_total for call in calls)
        return StepStats(
            calls[-1].counters.last_step,
            loss=loss_total / loss_count if loss_count else None,
            steps=total.steps,
            skipped_steps=total.skipped_steps,
            bounded_steps=total.bounded_steps,
            nonfinite_steps=total.nonfinite_steps,
            was_dropped=was_dropped,
            has_nonfinite_gradients=is_nonfinite,
            has_nonfinite_update=total.steps > 0 and last.update_ratio < 0,
            has_ruined_buffers=bool(total.has_ruined_buffers),
            norm=last.norm,
            update_ratio=max(last.update_ratio, 0.0) if has_moved else 0.0,
            share_far_over=last.share_far_over,
            weight_change=weight_change,
            lr=last.lr,
            loss_scale=last.loss_scale,
            predicted_fall=last.predicted_fall,
            flags=flags,
        )

    def _check_frozen_weights(self) -> None:
        """Start to save and measure the frozen weights that keep changing."""
        self._is_frozen_check_due = False
        if self._recovers and self._frozen.observe(self._read_norms(self._roles.frozen)):
            self._weights |= dict.fromkeys(sorted(self._frozen.changing))
            self._build_program()
            self._unsent_findings |= TensorFlags.WEIGHTS_WRITTEN  # No snapshot so far holds them.

    def _find_nan(self, stats: StepStats, may_replay: bool) -> Origin:
        losses = []
        # A finite loss proves nothing if it may be only that of the last micro-batch.
        if stats.loss is not None and not (self._may_accumulate and math.isfinite(stats.loss)):
            losses.append(stats.loss)
        evidence = _CompiledEvidence(self._run, losses)
        evidence.has_loss_scale = stats.was_dropped
        return find_origin(evidence, stats)


def _find_indices(names: Sequence[str], wanted: Sequence[str]) -> tuple[int | None, ...]:
    return tuple(names.index(name) if name in names else None for name in wanted)


class _CompiledEvidence(OriginEvidence):
    """The traces of a non-finite step in the tensors. A compiled call has no hooks for more."""

    def __init__(self, run: CompiledRun, losses: Sequence[float]) -> None:
        self.losses = losses
        self.keeps_nonfinite_gradients = run.policy.on_nonfinite == "keep"
        self._tensors = run.tensors
        self._roles = run.roles
        self._nonfinite_weights = self._find_nonfinite(list(run.roles.names))

    def measure_weight_peaks(self) -> Mapping[str | None, float]:
        return {self._module_name(i): peak for i, peak in self._nonfinite_weights.items()}

    def find_nonfinite_moments(self) -> Sequence[str | None]:
        # Only its shape ties a moment to a weight. That is enough if the weight holds NaN too.
        get_shape = self._tensors.shape
        shapes = {get_shape(i) for i in self._find_nonfinite(self._roles.moments)}
        return [self._module_name(i) for i in self._nonfinite_weights if get_shape(i) in shapes]

    def _module_name(self, position: int) -> str | None:
        return self._roles.names[position].rpartition(".")[0] or None

    def _find_nonfinite(self, positions: Sequence[int]) -> dict[int, float]:
        """Map each tensor that is not finite to NaN if it holds one, and otherwise to inf."""
        if not positions:
            return {}
        flags = self._tensors.compute(find_nonfinite, positions)
        has_nan, has_inf = map(self._tensors.to_host, flags)
        with_inf = dict.fromkeys(itertools.compress(positions, has_inf), math.inf)
        return with_inf | dict.fromkeys(itertools.compress(positions, has_nan), math.nan)
