"""Telling runs apart by their counts, since an optax state does not say which run it is of."""

import threading
from collections import deque
from collections.abc import Mapping

from clipcore._report._during_run import STEPS_PER_MOMENT_CHECK, Diagnosis, steps_between

_MOST_RUNS = 64
_FEW_LOST_STEPS = 10


class Run(Diagnosis):
    """The diagnosis of a run that is known only by readings of its counts."""

    def __init__(self, counts: Mapping[str, int], *, is_new: bool) -> None:
        super().__init__()
        self.counts = counts
        self.is_new = is_new
        """Whether it is known to have begun afresh, and so is not another run's past."""
        self.is_losing = False
        self.told_later: set[str] = set()
        """The warnings that runs have had of which this may be an older state."""
        self._last_look_at_moments: int | None = None

    @property
    def told(self) -> set[str]:
        return self._given

    def advance_to(self, counts: Mapping[str, int]) -> None:
        steps, lost = steps_between(self.counts, counts)
        self.counts = counts
        if steps:
            is_mostly_lost = lost.total() > steps / 2
            is_sudden = is_mostly_lost and not self.is_losing and lost.total() > _FEW_LOST_STEPS
            self.is_losing = is_mostly_lost and (self.is_losing or is_sudden)
            # One leap in the counts may be another run's first reading. A second one is not.
            if not is_sudden:
                self.count_steps(steps, lost)
        self.step = counts["steps"]
        self._warn_if_mostly_lost(*steps_between({}, counts))

    def take_look_at_moments(self) -> bool:
        """Whether one is due. If so, the next is counted from here."""
        last = self._last_look_at_moments
        if last is not None and self.counts["steps"] < last + STEPS_PER_MOMENT_CHECK:
            return False
        self._last_look_at_moments = self.counts["steps"]
        return True

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self.told_later:
            super().warn_once(kind, message)


class Runs:
    """Gives a window to states that are plain values, and so do not say which run they are of.

    A reading continues the nearest earlier one whose counts could have grown into its own.
    """

    def __init__(self) -> None:
        self._runs: deque[Run] = deque(maxlen=_MOST_RUNS)
        self._expects_new_run = False
        self._lock = threading.Lock()

    def expect_new_run(self) -> None:
        """A state was made afresh. Its run must be told, even if it fails just as another did."""
        self._expects_new_run = True

    def read(self, counts: Mapping[str, int]) -> Run:
        """Take note of a reading, and return the run that it seems to be of."""
        with self._lock:
            run = self._continued_by(counts)
            if run is None:
                run = Run(counts, is_new=self._expects_new_run)
                self._expects_new_run = False
            else:
                self._runs.remove(run)
            if not run.is_new:
                later = (each for each in self._runs if _may_grow_into(counts, each.counts))
                run.told_later = {kind for each in later for kind in each.told}
            self._runs.append(run)
        run.advance_to(counts)
        return run

    def _continued_by(self, counts: Mapping[str, int]) -> Run | None:
        earlier = [run for run in self._runs if _may_grow_into(run.counts, counts)]
        nearest = max(earlier, key=lambda run: tuple(run.counts.values()), default=None)
        if nearest is None or not nearest.told:
            return nearest
        if self._expects_new_run:
            return None
        catching_up = (run for run in earlier if run.is_new and run.is_losing and not run.told)
        return next(catching_up, nearest)


def _may_grow_into(before: Mapping[str, int], now: Mapping[str, int]) -> bool:
    steps = now["steps"] - before["steps"]
    return steps >= 0 and all(0 <= now[name] - count <= steps for name, count in before.items())
