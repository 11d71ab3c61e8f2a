"""What a clipper tells its user of each step that the host gets to see."""

import math

from clipcore._engine._notices import Notices
from clipcore._engine._policy import (
    BAD_UPDATE_MESSAGE,
    MAX_SKIPPED_IN_A_ROW,
    NONFINITE_MESSAGE,
    Policy,
)
from clipcore._errors import warn
from clipcore._report._during_run import Diagnosis
from clipcore._report._evidence import Cause

_FATES = {
    "keep": "the gradients were left as they came",
    "zero": "all gradients were zeroed",
    "skip": "the step was skipped",
}


class Reporter:
    """Warns of the first bad step and of odd norms, and raises where training cannot go on."""

    def __init__(self, max_skipped: int | None = MAX_SKIPPED_IN_A_ROW) -> None:
        self.max_skipped = max_skipped
        self.skipped_in_a_row = 0
        self.sees_every_step = False
        self.notices = Notices()
        self.diagnosis = Diagnosis()
        self._has_warned = False
        self._peak: float | None = None
        self._steps_since_peak = 0

    def report(
        self, policy: Policy, norm: float, *, skipped: bool = False, is_missing: bool = False
    ) -> None:
        """Take note of one step, whose norm and flag the host has read."""
        self.sees_every_step = True
        self._steps_since_peak += 1
        if math.isfinite(norm) and (self._peak is None or norm > self._peak):
            self._peak = norm
            self._steps_since_peak = 0
        self.notices.observe(norm, is_missing=is_missing, advice_on_near_zero=policy.steady_norms)
        is_bad = not math.isfinite(norm)
        self._note(policy, is_bad, self.skipped_in_a_row + 1 if skipped else 0)
        cause: Cause = "nonfinite" if is_bad else "spike"
        self.diagnosis.count_steps(1, {cause: 1} if is_bad or skipped else {})

    def take_peak(self, last_step: int) -> tuple[float, int] | None:
        """The largest finite norm that was reported since the last call, and its step."""
        peak = self._peak
        self._peak = None
        return None if peak is None else (peak, last_step - self._steps_since_peak)

    def report_update(self, policy: Policy, is_bad: float) -> None:
        """Take note of `UpdateOutcome.bad`."""
        if not is_bad:
            return
        if policy.raises:
            raise FloatingPointError(f"{BAD_UPDATE_MESSAGE}, and the rule has nonfinite='raise'")
        self.notices.warn_once(
            "update",
            f"{BAD_UPDATE_MESSAGE}. If the optimizer's own state holds them, those tensors no "
            "longer train: check its eps and learning rate, above all with 16-bit weights. A "
            "weight that holds inf on purpose, such as a mask, has the same effect: exclude that "
            "tensor. Further such steps are only counted, in metrics()['nonfinite_steps']",
        )

    def report_counts(self, policy: Policy, *, steps: int, bad: int, skipped: int) -> None:
        """Take note of a stretch of steps that ran in compiled code, where only counts are kept."""
        if steps > 0 and not self.sees_every_step:
            # The counts show a run of skipped steps only if it covers the whole stretch.
            self._note(policy, bad > 0, self.skipped_in_a_row + steps if skipped == steps else 0)

    def _note(self, policy: Policy, is_bad: bool, skipped_in_a_row: int) -> None:
        self.skipped_in_a_row = skipped_in_a_row
        if is_bad and policy.raises:
            raise FloatingPointError(f"{NONFINITE_MESSAGE}, and the rule has nonfinite='raise'")
        if is_bad and not self._has_warned:
            self._has_warned = True
            warn(
                f"{NONFINITE_MESSAGE}: {_FATES[policy.on_bad_step]}. Further such steps are only "
                "counted, in metrics()['nonfinite_steps']"
            )
        if self.max_skipped is not None and skipped_in_a_row >= self.max_skipped:
            cause = NONFINITE_MESSAGE if is_bad else "it is a spike"
            raise FloatingPointError(
                f"{self.max_skipped} steps in a row were skipped, the last because {cause}: "
                "training has stopped making progress. The attribute max_skipped_steps of the "
                "guard or the clipper sets this limit"
            )
