"""What the course of the loss says of a run. Only a guard records it."""

import numpy as np

from clipcore._report._monitor import Monitor

_PARTS = 10
_RISE = 0.5
_STEPS_TO_FALL = 100
_LEAST_FALL = 0.02


class Losses:
    def __init__(self, monitor: Monitor) -> None:
        losses = monitor.log.curve.means().loss
        losses = losses[np.isfinite(losses)]
        parts = np.array_split(losses, _PARTS) if len(losses) >= 2 * _PARTS else []
        self._steps = monitor.recording.last_step
        self._levels = [float(np.median(part)) for part in parts]
        self._first = float(np.median(losses[:5])) if parts else 0.0
        self._noise = float(np.median(np.abs(np.diff(losses)))) if parts else 0.0

    def is_at_its_best(self) -> bool:
        return bool(self._levels) and self._levels[-1] == min(self._levels)

    def rise(self) -> str | None:
        least = max(_RISE * abs(self._first), 3 * self._noise)
        if not self._levels or self._levels[-1] - self._first <= least:
            return None
        return (
            f"The loss rose {self._from_and_to()}, though no step stood out. Unless the data gets "
            "harder on purpose, lower the learning rate."
        )

    def course(self) -> str:
        if not self._levels:
            return ""
        fall = max(self._first, self._levels[0]) - self._levels[-1]
        if self._steps < _STEPS_TO_FALL or fall > max(_LEAST_FALL * abs(self._first), self._noise):
            return f"The loss went {self._from_and_to()}."
        return f"But the loss has not fallen: it went {self._from_and_to()}."

    def _from_and_to(self) -> str:
        return f"from {self._first:.3g} to {self._levels[-1]:.3g}"
