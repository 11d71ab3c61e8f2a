"""The record of one step, from which a guard takes all of its decisions."""

import enum
from typing import NamedTuple


class Findings(enum.IntFlag):
    """What a backend has found in the weights, the buffers and the optimizer's state."""

    NONE = 0
    WEIGHTS_WRITTEN = enum.auto()
    """The user has changed weights or buffers between two steps."""
    STATE_WRITTEN = enum.auto()
    """The user has changed the optimizer's state between two steps."""
    NONFINITE_WEIGHTS = enum.auto()
    NONFINITE_STATE = enum.auto()
    HUGE_VALUES = enum.auto()


WRITTEN = Findings.WEIGHTS_WRITTEN | Findings.STATE_WRITTEN
NONFINITE = Findings.NONFINITE_WEIGHTS | Findings.NONFINITE_STATE
CORRUPT = NONFINITE | Findings.HUGE_VALUES


class StepStats(NamedTuple):
    """What one step showed. It is on the host, and the same on all ranks.

    A compiled call may hold several steps, or only a part of one. The counts are then of the whole
    call, and the other values are of its last step.
    """

    step: int
    """How many steps the run has counted. One that a loss scaler dropped is not counted."""
    loss: float | None = None
    steps: int = 1
    skipped_steps: int = 0
    bounded_steps: int = 0
    nonfinite_steps: int = 0
    was_dropped: bool = False
    """Whether a loss scaler, or the user's loop, left out the step before the rule saw it."""
    has_bad_gradients: bool = False
    has_bad_update: bool = False
    has_ruined_buffers: bool = False
    """Whether the forward pass left NaN, inf or huge values in buffers, which were put back."""
    norm: float = 0.0
    clipped_norm: float = 0.0
    update_ratio: float = 0.0
    """The largest update as a share of its tensor, as it would be without the bound."""
    share_far_over: float = 0.0
    """The share of the tensors whose recent updates were far over their bound."""
    weight_change: float = 0.0
    """How far the optimizer moved the vector of the weights' norms."""
    rate: float = 0.0
    """The scheduled learning rate, or 1 if it is not known."""
    loss_scale: float = 0.0
    """The factor by which a loss scaler multiplied the loss, or 0 without one."""
    predicted_fall: float | None = None
    """How far the step would lower `loss` at that learning rate, to first order, if it is known."""
    vectors: int = 0
    vectors_of_ones: int = 0
    """How many weights have one axis, and how many of those hold ones. A first step counts them."""
    findings: Findings = Findings.NONE

    def has_moved_weights(self) -> bool:
        return self.steps > self.skipped_steps
