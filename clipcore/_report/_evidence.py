"""All that a diagnosis can draw on. A guard, a monitor, a log and a live run each supply a part."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clipcore._engine._recording import Recording
from clipcore._guard._log import GuardLog
from clipcore._report._losses import LossHistory
from clipcore._report._norms import Norms

LOST_STEPS_WINDOW = 200

Cause: TypeAlias = Literal["nonfinite", "spike", "loss scale"]


class LostSteps(NamedTuple):
    """How many of the last `tries` steps each cause has cost."""

    tries: int = 0
    by_cause: Mapping[Cause, int] = {}


@dataclass
class Evidence:
    """What is not known stays empty, and no finding rests on it.

    Attributes:
        steps: The number of the last step.
        log: A guard's log. Without a guard it holds only the faults that checks have found.
        recording: A monitor's record, which has the events and the tensors that led them.
        far_over: By tensor, on which share of the recent steps it was far over its bound.
        rates: The learning rate at evenly spaced points of a log.
        nonfinite_steps: How many steps a monitor has counted that had NaN or inf in the gradients.
    """

    steps: int = 0
    log: GuardLog = field(default_factory=GuardLog)
    norms: Norms = field(default_factory=Norms.empty)
    losses: LossHistory = field(default_factory=LossHistory.empty)
    recording: Recording | None = None
    lost: LostSteps = field(default_factory=LostSteps)
    far_over: Mapping[str, float] = field(default_factory=dict)
    rates: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    nonfinite_steps: int = 0
