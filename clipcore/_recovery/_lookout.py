"""What runs on the device after a compiled step: it mends the buffers, and takes the readings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from clipcore._engine._bound import BoundRule
from clipcore._recovery._damage import LARGEST_WATCHED_BUFFER, is_buffer_ruined
from clipcore._recovery._tensors import Places, Tensors
from clipcore._types import Tensor

_COUNTED = ("steps", "nonfinite_steps", "skipped_steps", "bounded_steps")
_SIZE_UNKNOWN = 10**6
"""As a count of jumps in a row, it has the next jump believed."""


class Sight(NamedTuple):
    """What happened between two looks, which is usually one step."""

    last_step: int
    steps: int
    bad_steps: int
    skipped_steps: int
    bounded_steps: int
    leaps: int
    stamp: int
    is_another_run: int
    has_ruined_buffers: int
    loss_total: float
    loss_count: float
    rate: float
    share_far_over: float
    norm: float
    """Of the last step, as is `update_ratio`. Both are negative for NaN and inf."""
    update_ratio: float


class _Memory(NamedTuple):
    """What one look leaves to the next."""

    buffers: list[Tensor]
    counts: Tensor
    times_ruined: Tensor


@dataclass(frozen=True)
class _Look:
    """Without a memory it only makes one. It uses what jax.numpy, torch and keras.ops share."""

    buffers: tuple[int, ...]
    counts: int
    counted: tuple[int | None, ...]
    """Where `counts` has those of `_COUNTED`. A rule without a bound lacks the last."""
    readings: int
    norm_and_ratio: tuple[int | None, ...]
    shares: tuple[int, ...]
    rate: int
    leaps: int
    stamp: int | None

    @property
    def reads(self) -> Sequence[int]:
        own = [self.counts, self.readings, self.rate, self.leaps]
        return [*self.buffers, *self.shares, *own, *([] if self.stamp is None else [self.stamp])]

    def __call__(
        self, xp: Any, values: Mapping[int, Tensor], given: Any
    ) -> tuple[dict[int, Tensor], Any]:
        def vector(*numbers: Tensor) -> Tensor:
            return xp.concatenate([xp.reshape(number, (1,)) for number in numbers])

        def picked(position: int, entries: Sequence[int | None]) -> list[Tensor]:
            whole = values[position]
            return [xp.zeros_like(whole[0]) if i is None else whole[i] for i in entries]

        memory, loss = given
        zero = xp.zeros_like(values[self.leaps])
        stamp = zero if self.stamp is None else values[self.stamp]
        counts = vector(*picked(self.counts, self.counted), values[self.leaps], stamp)
        buffers = [values[position] for position in self.buffers]
        if memory is None:
            # A product, so that the memory gets arrays of its own.
            return {}, _Memory([buffer * 1 for buffer in buffers], counts, zero + _SIZE_UNKNOWN)

        since = counts - memory.counts
        is_another_run = (since[0] < 0) | xp.not_equal(since[-1], 0)
        is_skipped = (since[0] > 0) & (since[2] >= since[0]) & ~is_another_run
        nothing = xp.zeros_like(values[self.rate])
        is_ruined = zero > 0
        if buffers:
            one = vector(nothing + 1)  # It widens 16 bits, whose sums would overflow.
            before, now = (
                vector(*(xp.sum(xp.multiply(xp.abs(buffer), one)) for buffer in each))
                for each in (memory.buffers, buffers)
            )
            # TensorFlow's optimizer turns `not a < b` into `a >= b`, which a NaN would pass.
            now = xp.where(xp.isnan(now), one * math.inf, now)
            is_ruined = xp.any(is_buffer_ruined(before, now, memory.times_ruined)) & ~is_another_run
        pairs = zip(memory.buffers, buffers, strict=True)
        good = [xp.where(is_ruined | is_skipped, old, new) for old, new in pairs]
        times = xp.where(is_ruined, memory.times_ruined + 1, zero)
        times = xp.where(is_skipped, memory.times_ruined, times)

        flags = [xp.where(f, zero + 1, zero) for f in (is_another_run, is_ruined & ~is_skipped)]
        shares = [values[position] for position in self.shares]
        share = xp.mean(xp.concatenate(shares)) if shares else nothing
        readings = picked(self.readings, self.norm_and_ratio)
        integers = xp.concatenate([counts[:1], since[:-1], vector(stamp, *flags)])
        floats = vector(*(loss or (nothing, nothing)), values[self.rate], share, *readings)
        written = dict(zip(self.buffers, good, strict=True))
        return written, ((integers, floats), _Memory(good, counts, times))


class SightOnItsWay:
    def __init__(self, tensors: Tensors, vectors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._vectors = vectors
        for vector in vectors:
            tensors.send_to_host(vector)

    def read(self) -> Sight:
        numbers = [n for vector in self._vectors for n in self._tensors.to_host(vector).tolist()]
        return Sight._make(numbers)


class Lookout:
    """It keeps a copy of the small buffers, as the last good step left them."""

    def __init__(self, tensors: Tensors, places: Places, rule: BoundRule) -> None:
        def position(array: Any) -> int:
            return int(array)

        def entries(names: Sequence[str], *wanted: str) -> tuple[int | None, ...]:
            return tuple(names.index(name) if name in names else None for name in wanted)

        sizes = {buffer: math.prod(tensors.form_of(buffer)[0]) for buffer in places.buffers}
        self._tensors = tensors
        self._look = _Look(
            tuple(buffer for buffer, size in sizes.items() if size <= LARGEST_WATCHED_BUFFER),
            position(places.clipper.counts),
            entries(rule.metric_names.counts, *_COUNTED),
            position(places.clipper.readings),
            entries(rule.metric_names.readings, "norm", "update_ratio"),
            tuple(position(shares) for _, shares in rule.shares_far_over(places.clipper)),
            places.rate,
            places.leaps,
            places.stamp,
        )
        self._memory: _Memory = tensors.run(self._look, (None, None))

    def look(self, loss: tuple[Tensor, Tensor] | None) -> SightOnItsWay:
        """`loss` is a total and a count."""
        vectors, self._memory = self._tensors.run(self._look, (self._memory, loss))
        # Trouble shows as a higher count, or as a negative reading.
        return SightOnItsWay(self._tensors, self._tensors.agreed(*vectors))

    def accept(self, *, are_sizes_known: bool) -> None:
        """The guard has written to the tensors, and the next look is to start from there."""
        fresh = self._tensors.run(self._look, (None, None))
        times = self._memory.times_ruined if are_sizes_known else fresh.times_ruined
        self._memory = fresh._replace(times_ruined=times)
