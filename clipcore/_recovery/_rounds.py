"""From what the device saw in a round of compiled steps, to the signs that the policy takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from clipcore._recovery._lookout import Sight, SightOnItsWay
from clipcore._recovery._signs import Signs


class AnotherRunError(Exception):
    """The tensors are not those that the last step left, so the overseer is of no more use."""

    def __init__(self, sight: Sight) -> None:
        super().__init__()
        self.sight = sight


def checked(coming: SightOnItsWay) -> Sight:
    if (sight := coming.read()).is_another_run:
        raise AnotherRunError(sight)
    return sight


class Round(NamedTuple):
    """One call of a step, or as many as an accumulated step takes."""

    number: int
    sights: Sequence[SightOnItsWay]
    was_trial: bool
    rate_factor: float
    copy_failed: bool
    has_damaged_snapshot: bool


class Seen(NamedTuple):
    """A round, on the host."""

    round: Round
    sights: Sequence[Sight]
    signs: Signs

    def each_step(self) -> list[tuple[int, Signs]]:
        """For the chronicle. Of several steps only the last is known, beside their counts."""
        signs = self.signs
        steps = sum(sight.steps for sight in self.sights)
        skipped = sum(sight.skipped_steps for sight in self.sights)
        bounded = sum(sight.bounded_steps for sight in self.sights)
        is_own = not self.round.was_trial
        plain = Signs(update_ratio=max(signs.update_ratio, 0), share_far_over=signs.share_far_over)
        if math.isfinite(signs.loss_total):
            plain = plain._replace(loss_total=signs.loss_total, loss_count=signs.loss_count)
        last = signs if is_own else plain._replace(was_dropped=signs.was_dropped)
        if steps > 1 and not (signs.has_bad_gradients or signs.has_bad_update):
            last = last._replace(loss_total=plain.loss_total, loss_count=plain.loss_count)
        return [
            (
                self.sights[-1].last_step - back,
                (plain if back else last)._replace(
                    was_skipped=back < skipped or signs.was_dropped or not is_own,
                    was_bounded=back < bounded and is_own,
                ),
            )
            for back in reversed(range(steps + bool(signs.was_dropped)))
        ]


class RoundReader:
    """With a loss scaler, a round in which the rule saw no step had gradients that were bad."""

    def __init__(self, *, has_loss_scaler: bool) -> None:
        self.last_finite_loss: float | None = None
        self._has_loss_scaler = has_loss_scaler
        self._may_accumulate = False

    def read(self, ended: Round) -> Seen:
        sights = [checked(each) for each in ended.sights]
        stepped = [sight for sight in sights if sight.steps]
        is_own = not ended.was_trial
        # The parts of an accumulated step are each undone after their trial, and so make no step.
        is_dropped = self._has_loss_scaler and not stepped and (is_own or len(sights) == 1)
        is_bad = stepped[-1].norm < 0 if stepped else is_dropped
        ratio = stepped[-1].update_ratio if stepped and is_own else 0.0
        loss = self._loss(sights, is_last_step_bad=is_bad)
        signs = Signs(
            loss_total=loss or 0.0,
            loss_count=loss is not None,
            has_bad_gradients=is_bad,
            has_bad_update=ratio < 0,
            was_dropped=is_dropped,
            update_ratio=ratio / (ended.rate_factor or 1.0),
            has_leapt=is_own and any(sight.leaps for sight in sights),
            has_damaged_snapshot=ended.has_damaged_snapshot,
            has_ruined_buffers=is_own and any(sight.has_ruined_buffers for sight in sights),
            copy_failed=ended.copy_failed,
            rate=sights[-1].rate,
            share_far_over=sights[-1].share_far_over,
        )
        self._may_accumulate |= len(sights) > 1 or not (stepped or is_dropped)
        return Seen(ended, sights, signs)

    def losses_of(self, signs: Signs) -> list[float]:
        """For a witness. A finite one proves nothing if it may be only the last micro-batch's."""
        loss = signs.reading().loss
        return [] if loss is None or (self._may_accumulate and math.isfinite(loss)) else [loss]

    def _loss(self, sights: Sequence[Sight], *, is_last_step_bad: bool) -> float | None:
        if not (count := sum(sight.loss_count for sight in sights)):
            return None
        loss = sum(sight.loss_total for sight in sights) / count
        if math.isfinite(loss):
            self.last_finite_loss = loss
        elif any(0 < sight.bad_steps < sight.steps for sight in sights) and not is_last_step_bad:
            return self.last_finite_loss  # One bad batch among good ones has hidden their mean.
        return loss
