"""Writing compiled steps into the journal, with what shows of a NaN's origin without hooks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clipcore._engine._event_log import Budget
from clipcore._recovery._journal import BadStep, Journal
from clipcore._recovery._origin import Origin
from clipcore._recovery._rounds import Seen
from clipcore._recovery._tensors import Tensors
from clipcore._types import Tensor

_LOOKS_IN_A_BURST = 10


@dataclass(frozen=True)
class _FindNonfinite:
    positions: tuple[int, ...]

    def reads(self) -> Sequence[int]:
        return self.positions

    def __call__(
        self, xp: Any, values: Mapping[int, Tensor], given: Any
    ) -> tuple[dict[int, Tensor], Any]:
        tests = (xp.isnan, xp.isinf)
        return {}, [xp.stack([xp.any(test(values[i])) for i in self.positions]) for test in tests]


class Chronicle:
    """`names` are those of the weights, by position.

    `are_weights_kept` says that no bad step writes NaN to them, so that they show its cause later.
    """

    def __init__(
        self,
        journal: Journal,
        tensors: Tensors,
        names: Mapping[int, str],
        *,
        are_weights_kept: bool,
    ) -> None:
        self.journal = journal
        self.last_step = 0
        self._tensors = tensors
        self._names = names
        self._are_weights_kept = are_weights_kept and bool(names)
        self._looks = Budget(_LOOKS_IN_A_BURST, 0)
        self._rounds = 0
        self._may_accumulate = False

    def see(self, seen: Seen) -> BadStep | None:
        """Call it before the weights go back. It may wait, and all processes must call it alike."""
        signs = seen.signs
        last = seen.sights[-1]
        steps = sum(sight.steps for sight in seen.sights)
        skipped = sum(sight.skipped_steps for sight in seen.sights)
        bounded = sum(sight.bounded_steps for sight in seen.sights)
        self._rounds += 1
        self._may_accumulate |= len(seen.sights) > 1 or not (steps or signs.was_dropped)
        self.last_step = last.last_step
        step = last.last_step + bool(signs.was_dropped)
        loss = signs.reading().loss
        for back in reversed(range(steps + bool(signs.was_dropped))):
            self.journal.curve.add(
                step - back,
                loss,
                is_lost=back < skipped or bool(signs.was_dropped) or seen.round.was_trial,
                is_bounded=back < bounded and not seen.round.was_trial,
                share_far_over=signs.share_far_over,
                update_ratio=signs.update_ratio,
            )

        has_bad_loss = not math.isfinite(loss or 0.0)
        if signs.was_dropped:  # With a finite loss, the scale is only finding its level.
            is_bad = has_bad_loss
        else:  # Of several steps, only the last is known.
            is_bad = (
                signs.has_bad_gradients or signs.has_bad_update or (has_bad_loss and steps == 1)
            )
        if not is_bad or seen.round.was_trial:
            return None
        is_skipped = bool(signs.was_dropped or (signs.has_bad_gradients and skipped))
        bad_step = BadStep(step, is_skipped, self._origin(seen, loss))
        self.journal.note(bad_step)
        return bad_step

    def _origin(self, seen: Seen, loss: float | None) -> Origin:
        if not (self._are_weights_kept and self._looks.take(1, self._rounds)):
            return Origin()
        found = self._tensors.run(_FindNonfinite(tuple(self._names)), None)
        has_nan, has_inf = (self._tensors.to_host(flags).tolist() for flags in found)
        for name, is_nan in zip(self._names.values(), has_nan, strict=True):
            if is_nan:
                return Origin("weights", name.rpartition(".")[0] or None)
        if any(has_inf):  # A weight may hold it on purpose, or may be the cause.
            return Origin()
        if not seen.signs.has_bad_gradients:
            # Finite gradients prove finite outputs.
            return Origin("loss" if not math.isfinite(loss or 0.0) else "optimizer")
        has_good_loss = loss is not None and math.isfinite(loss) and not self._may_accumulate
        return Origin("backward" if has_good_loss else None)
