"""The backend that JAX and Keras share, where the host acts only between two compiled calls."""

import copy
import functools
import itertools
import math
import socket
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from clipcore._engine._policy import Policy
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._guard._backend import Backend, PendingStats, PreparedSnapshot
from clipcore._guard._checks import SAMPLE_SIZE, WeightStats
from clipcore._guard._extents import Extent, Extents
from clipcore._guard._nan_origin import BadStepEvidence, Origin, origin_of
from clipcore._guard._programs import (
    COUNTED,
    AfterCall,
    ClearNonfinite,
    Counts,
    FindNonfinite,
    MeasureNorms,
    Memory,
    Readings,
    TakeSamples,
)
from clipcore._guard._rate_limit import holds_ones
from clipcore._guard._settings import RATE_THRESHOLDS
from clipcore._guard._slots import Slot
from clipcore._guard._step_stats import Findings, StepStats
from clipcore._guard._tensors import Places, SavedTensors, Tensors
from clipcore._guard._writes import (
    LARGEST_REPAIRED_BUFFER,
    FrozenWeights,
    Norms,
    Outcome,
    WriteDetector,
    is_corrupt,
)
from clipcore._types import Tensor

_TOLERANCE = 2e-5
"""The step and the guard take a tensor's norm in different programs, which round differently."""
_FLOAT32_ROUNDING = 2.0**-22


class CompiledRun(NamedTuple):
    """A run, as an adapter describes it.

    Attributes:
        has_loss_scaler: Whether a step that the rule never saw had gradients that were not finite.
    """

    tensors: Tensors
    places: Places
    rule: ResolvedRule
    policy: Policy
    way_to_pass_the_loss: str
    has_loss_scaler: bool = False

    def steps_so_far(self) -> int:
        counts = self.tensors.read(self.places.clipper.arrays()[0])
        return int(counts[self.rule.metric_names.counts.index("steps")])


class AnotherRunError(Exception):
    """The tensors are not those that the last step left, as after loading a checkpoint."""

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts


class _Call(NamedTuple):
    """What `AfterCall` returned, on the host."""

    counts: Counts
    readings: Readings
    norms: Norms
    norm_changes: Norms


class _Saved(NamedTuple):
    tensors: SavedTensors
    norms: Mapping[int, float]


class _Writes:
    """Finds the user's writes in one list of tensors, as what the optimizer's sums leave over."""

    def __init__(self, entries: Sequence[int | None], start: _Call) -> None:
        self.detector = WriteDetector(start.norms, len(entries), _TOLERANCE)
        self.last = start
        self._stepped = [i for i, entry in enumerate(entries) if entry is not None]
        self._entries = [entry for entry in entries if entry is not None]

    @np.errstate(invalid="ignore")
    def observe(self, call: _Call, outcome: Outcome) -> tuple[Findings, float]:
        """Returns the findings, and `StepStats.weight_change`."""
        last = self.last
        changes = call.norm_changes - last.norm_changes
        moves = (call.norms - last.norms)[self._stepped]
        own = changes[self._entries]
        is_rounding = abs(moves - own) < _FLOAT32_ROUNDING * abs(call.norm_changes[self._entries])
        updates = np.zeros_like(call.norms)
        # A tensor that has not moved at all is a copy, such as the best weights so far.
        updates[self._stepped] = np.where(is_rounding | (moves == 0), moves, own)
        was_state_written = call.counts.fingerprint != last.counts.fingerprint
        # An interrupt must leave both as they were, or the step would look like a user's write.
        detector = copy.copy(self.detector)
        found = detector.observe(call.norms, updates, outcome, was_state_written=was_state_written)
        self.detector, self.last = detector, call
        return found, float(np.linalg.norm(changes))


class CompiledBackend(Backend):
    """Call `after_call` after each call of the step. Its clock counts the calls of `send_stats`."""

    fate_of_unsaved_moments = "keeps the present moments, and sets any NaN or inf in them to 0"
    _memory: Memory

    def __init__(self, run: CompiledRun, clock: int, *, recovers: bool) -> None:
        self.way_to_pass_the_loss = run.way_to_pass_the_loss
        self.restores = 0
        self._run = run
        self._tensors = run.tensors
        self._clock = clock
        self._recovers = recovers
        self._weights = dict(run.places.weights)
        self._frozen = FrozenWeights()
        self._are_frozen_due = False
        self._calls: list[Callable[[], _Call]] = []
        self._found = Findings.NONE
        self._factor: float | None = None
        self._may_accumulate = False
        self._start_measuring()

    def after_call(self, loss: tuple[Tensor, Tensor] | None) -> Callable[[], _Call]:
        """`loss` is a total and a count. The function that it returns waits for the call."""
        read, self._memory = self._run_program(self._memory, loss)
        self._calls.append(read)
        return read

    def stats_of_unwatched_step(self, loss: tuple[Tensor, Tensor] | None) -> StepStats:
        """What the tensors show of the step that came before this backend. It waits for that."""
        call = self._run_program(None, loss)[0]()
        last = call.readings
        mean = last.loss_total / last.loss_count if last.loss_count else None
        return StepStats(
            call.counts.last_step, mean, rate=last.rate, predicted_fall=last.predicted_fall
        )

    def count_vectors(self) -> tuple[int, int]:
        """Returns `StepStats.vectors` and `vectors_of_ones`. It waits for the device."""
        shapes = {i: self._tensors.form_of(i)[0] for i in self._run.places.weights}
        sizes = {i: shape[0] for i, shape in shapes.items() if len(shape) == 1 and shape[0]}
        if len(sizes) < RATE_THRESHOLDS.untrained_layers:  # That saves compiling a program.
            return len(sizes), 0
        norms = self._norms_of(list(sizes)).tolist()
        return len(sizes), sum(map(holds_ones, norms, sizes.values()))

    def copy_buffers(self) -> Callable[[], _Call]:
        """Take the buffers and the counts as they are now for the start of the next call."""
        read, fresh = self._run_program(None, None)
        self._memory = self._memory._replace(counts=fresh.counts, buffers=fresh.buffers)
        return read

    def forget_rate_factor(self) -> None:
        """Have the next `set_rate_factor` write it, since the last write was dropped."""
        self._factor = None

    def clock(self) -> int:
        return self._clock

    def step(self) -> int:
        return self._run.steps_so_far()

    def send_stats(self, own: Findings) -> PendingStats:
        self._clock += 1
        calls, self._calls = self._calls, []
        own, self._found = own | self._found, Findings.NONE
        read = functools.partial(self._read, calls, self._writes, own)
        if self._run.places.frozen and (self._frozen.is_starting() or self._are_frozen_due):
            self._follow_frozen_weights()
        return PendingStats(read, self._find_nan)

    def inspect(self) -> Findings:
        found, self._found = self._found, Findings.NONE
        return found | self._writes.observe(self._run_program(None, None)[0](), "no step")[0]

    def any_rank(self, own: Findings) -> Findings:
        """The programs have given all processes the same findings."""
        return own

    def largest(self, value: float) -> float:
        return float(self._tensors.from_each_process(value).max())

    def ranks_on_host(self) -> int:
        own = zlib.crc32(socket.gethostname().encode()) % 2**24  # A float32 holds that exactly.
        return int((self._tensors.from_each_process(own) == own).sum())

    def measure_extents(self) -> Callable[[], Extents]:
        return functools.partial(self._extents_of, self._saved_norms())

    def measure_weights(self, *, wants_samples: bool) -> Callable[[], Sequence[WeightStats]]:
        """It waits for the device, as a snapshot does."""
        tensors, places, rule = self._tensors, self._run.places, self._run.rule
        positions: Any = places.clipper
        activity = rule.activity([*map(tensors.read, rule.activity_arrays(positions))])
        samples = self._samples() if wants_samples and not tensors.spans_processes() else {}
        trained = [row for row in activity if row[0] in places.trained]
        weights = [WeightStats(*row, sample=samples.get(row[0])) for row in trained]
        return lambda: weights

    def has_float16_state(self) -> bool:
        return any(self._tensors.dtype_of(i) == "float16" for i in self._run.places.moments)

    def prepare_snapshot(self, *, has_moments: bool) -> PreparedSnapshot:
        positions = self._saved() if has_moments else [*self._weights, *self._run.places.buffers]

        def copy_to(slot: Slot) -> tuple[_Saved, Callable[[], Extents]]:
            self._are_frozen_due = True
            norms = self._saved_norms()  # First, since all processes must come here.
            extents = self._extents_of(norms)
            return _Saved(self._tensors.copy_to(slot, positions), norms), lambda: extents

        return PreparedSnapshot(self._tensors.size_of(positions), copy_to)

    def restore(self, contents: _Saved, *, only_corrupt: bool) -> None:
        places, positions = self._run.places, list(contents.tensors.layouts)
        unsaved = set(places.moments).difference(positions, places.integers)
        if only_corrupt:
            before = np.array([contents.norms[position] for position in positions])
            flags = is_corrupt(before, self._norms_of(positions))
            positions = list(itertools.compress(positions, flags))
        self.restores += 1
        self._tensors.restore({i: contents.tensors.pieces_of(i) for i in positions})
        if unsaved:
            self._tensors.run(ClearNonfinite(tuple(sorted(unsaved))), None)
        self.clear_accumulators()

    def clear_accumulators(self) -> None:
        if accumulators := self._run.places.accumulators:
            self._tensors.run(ClearNonfinite(tuple(accumulators)), None)

    def accept(self) -> None:
        self._writes.last = self.copy_buffers()()
        self._writes.detector.norms = self._writes.last.norms

    def set_rate_factor(self, factor: float) -> None:
        if factor != self._factor:
            self._tensors.write({self._run.places.rate_factor: factor})
            self._factor = factor

    def _samples(self) -> dict[str, Norms]:
        tensors, places = self._tensors, self._run.places
        names = {i: name for i, name in places.names.items() if "float16" in tensors.dtype_of(i)}
        if not names:
            return {}
        strides = tuple(math.prod(tensors.form_of(i)[0]) // SAMPLE_SIZE | 1 for i in names)
        samples = tensors.run(TakeSamples(tuple(names), strides, places.rate), None)
        return dict(zip(names.values(), map(tensors.to_host, samples), strict=True))

    def _saved(self) -> list[int]:
        places = self._run.places
        return [*self._weights, *places.buffers, *places.moments]

    def _saved_norms(self) -> dict[int, float]:
        return dict(zip(self._saved(), self._norms_of(self._saved()).tolist(), strict=True))

    def _extents_of(self, norms: Mapping[int, float]) -> Extents:
        groups = self._weights, self._run.places.moments
        return Extents(*(Extent.of([norms.get(i, 0.0) for i in group]) for group in groups))

    def _norms_of(self, positions: Sequence[int]) -> Norms:
        """It waits for the device. A tensor of integers counts as 0."""
        tensors, places = self._tensors, self._run.places
        floats = [i for i in positions if i not in places.integers]
        negated = tensors.run(MeasureNorms(tuple(floats), places.rate), None)
        found = dict(zip(floats, -tensors.to_host(tensors.least(negated)), strict=True))
        return np.array([found.get(position, 0.0) for position in positions], float)

    def _start_measuring(self) -> None:
        places, names = self._run.places, self._run.rule.metric_names

        def entries(present: Sequence[str], *wanted: str) -> tuple[int | None, ...]:
            return tuple(present.index(name) if name in present else None for name in wanted)

        state: Any = places.clipper
        shares: Any = self._run.rule.shares_far_over(state)
        buffers = places.buffers if self._recovers else ()
        sizes = {buffer: math.prod(self._tensors.form_of(buffer)[0]) for buffer in buffers}
        self._program = AfterCall(
            repaired=tuple(i for i, size in sizes.items() if size <= LARGEST_REPAIRED_BUFFER),
            measured=(*self._weights, *buffers) if self._recovers else (),
            fingerprinted=tuple(places.fingerprinted),
            counts=state.counts,
            counted=entries(names.counts, *COUNTED),
            readings=state.readings,
            norm_and_ratio=entries(names.readings, "norm", "update_ratio"),
            shares_far_over=tuple(position for _, position in shares),
            rate=places.rate,
            norm_changes=places.norm_changes,
            fingerprint_changes=places.fingerprint_changes,
            stamp=places.stamp,
            loss_scale=places.loss_scale,
            fall=places.fall,
            read_fall=places.read_fall,
        )
        read, self._memory = self._run_program(None, None)
        self._writes = _Writes([*self._weights.values()] if self._recovers else [], read())

    def _run_program(
        self, memory: Memory | None, loss: tuple[Tensor, Tensor] | None
    ) -> tuple[Callable[[], _Call], Memory]:
        tensors, count = self._tensors, len(self._program.measured)
        integers, floats, memory = tensors.run(self._program, (memory, loss))
        # A fault shows as a higher count, or as a lower reading.
        integers, floats = tensors.most(integers), tensors.least(floats)
        tensors.send_to_host(integers)
        tensors.send_to_host(floats)

        @functools.cache
        def read() -> _Call:
            start = len(Readings._fields)
            readings, norms, changes = np.split(
                tensors.to_host(floats).astype(float), [start, start + count]
            )
            counts = Counts._make(tensors.to_host(integers).tolist())
            return _Call(counts, Readings._make(readings.tolist()), -norms, changes)

        assert memory is not None
        return read, memory

    def _read(
        self, unread: list[Callable[[], _Call]], writes: _Writes, found: Findings
    ) -> StepStats:
        """Merge the calls that make up one step. One call may also hold several steps."""
        calls = [read() for read in unread]
        for call in calls:
            if call.counts.is_another_run:
                raise AnotherRunError(call.counts)
        total = Counts._make(map(sum, zip(*(call.counts for call in calls), strict=True)))
        last = calls[-1].readings
        was_dropped = self._run.has_loss_scaler and not total.steps
        has_bad_gradients = last.norm < 0 if total.steps else was_dropped
        has_moved = total.steps > total.skipped_steps
        self._may_accumulate |= len(calls) > 1 or not (total.steps or was_dropped)
        change = 0.0
        if self._recovers:
            outcome: Outcome = "moved" if has_moved else "no step"
            own, change = writes.observe(calls[-1], "non-finite" if has_bad_gradients else outcome)
            found |= own
        loss_count = sum(call.readings.loss_count for call in calls)
        loss_total = sum(call.readings.loss_total for call in calls)
        return StepStats(
            calls[-1].counts.last_step,
            loss=loss_total / loss_count if loss_count else None,
            steps=total.steps,
            skipped_steps=total.skipped_steps,
            bounded_steps=total.bounded_steps,
            nonfinite_steps=total.nonfinite_steps,
            was_dropped=was_dropped,
            has_bad_gradients=has_bad_gradients,
            has_bad_update=total.steps > 0 and last.update_ratio < 0,
            has_ruined_buffers=bool(total.has_ruined_buffers),
            norm=last.norm,
            update_ratio=max(last.update_ratio, 0.0) if has_moved else 0.0,
            share_far_over=last.share_far_over,
            weight_change=change,
            rate=last.rate,
            loss_scale=last.loss_scale,
            predicted_fall=last.predicted_fall,
            findings=found,
        )

    def _follow_frozen_weights(self) -> None:
        self._are_frozen_due = False
        frozen = self._run.places.frozen
        if not self._recovers:
            return
        if self._frozen.observe(dict(zip(frozen, self._norms_of(frozen).tolist(), strict=True))):
            self._weights |= dict.fromkeys(sorted(self._frozen.changing))
            self._start_measuring()
            self._found |= Findings.WEIGHTS_WRITTEN  # No snapshot so far holds them.

    def _find_nan(self, stats: StepStats, may_replay: bool) -> Origin:
        # A finite loss proves nothing if it may be only that of the last micro-batch.
        loss = stats.loss
        is_known = loss is not None and not (self._may_accumulate and math.isfinite(loss))
        evidence = _Evidence(self._run, [loss] if is_known and loss is not None else [])
        evidence.has_loss_scale = stats.was_dropped
        return origin_of(evidence, stats)


class _Evidence(BadStepEvidence):
    """What is left of a non-finite step after a compiled call, which has no hooks."""

    def __init__(self, run: CompiledRun, losses: Sequence[float]) -> None:
        self.losses = losses
        self.keeps_bad_gradients = run.policy.on_bad_step == "keep"
        self._tensors = run.tensors
        self._places = run.places
        self._bad_weights = self._nonfinite(list(run.places.names))

    def peaks_of_weights(self) -> Mapping[str | None, float]:
        return {self._module_at(i): peak for i, peak in self._bad_weights.items()}

    def modules_with_bad_moments(self) -> Sequence[str | None]:
        """Only its shape ties a moment to a weight, which is enough if that holds NaN too."""
        form_of = self._tensors.form_of
        shapes = {form_of(i)[0] for i in self._nonfinite(self._places.moments)}
        return [self._module_at(i) for i in self._bad_weights if form_of(i)[0] in shapes]

    def _module_at(self, position: int) -> str | None:
        return self._places.names[position].rpartition(".")[0] or None

    def _nonfinite(self, positions: Sequence[int]) -> dict[int, float]:
        """For each tensor that is not finite, NaN if it holds one, and otherwise inf."""
        if not positions:
            return {}
        found = self._tensors.run(FindNonfinite(tuple(positions)), None)
        has_nan, has_inf = (self._tensors.to_host(flags).tolist() for flags in found)
        with_inf = {i: math.inf for i, flag in zip(positions, has_inf, strict=True) if flag}
        return with_inf | {i: math.nan for i, flag in zip(positions, has_nan, strict=True) if flag}
