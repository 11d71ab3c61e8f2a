"""The numbers that a backend measures on the device and hands to the core.

The core never sees a tensor. It takes every decision from the records in this module.
"""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_HUGE_GROWTH = 1e12
"""A second moment grows this many times when the gradients grow a millionfold."""


class TensorFlags(enum.IntFlag):
    """What has happened to the weights, the buffers and the optimizer's state.

    `WEIGHTS_WRITTEN` means that the user changed weights or buffers between two steps, and
    `STATE_WRITTEN` that the user changed the optimizer's state. The other flags mean corruption.
    """

    NONE = 0
    WEIGHTS_WRITTEN = enum.auto()
    STATE_WRITTEN = enum.auto()
    NONFINITE_WEIGHTS = enum.auto()
    NONFINITE_STATE = enum.auto()
    HUGE_VALUES = enum.auto()


WRITTEN = TensorFlags.WEIGHTS_WRITTEN | TensorFlags.STATE_WRITTEN
NONFINITE = TensorFlags.NONFINITE_WEIGHTS | TensorFlags.NONFINITE_STATE
CORRUPT = NONFINITE | TensorFlags.HUGE_VALUES


class StepStats(NamedTuple):
    """The stats of one step. They are on the host, and the same on all ranks.

    A compiled call may hold several steps, or only a part of one. The counts then cover the whole
    call, and the other values describe its last step.

    Attributes:
        step: How many steps the run has counted. A step that was dropped is not counted.
        loss: The step's loss, or None if the guard was given none.
        steps: How many steps these stats cover.
        was_dropped: True if a loss scaler or the user's loop left out the step before the rule
            saw it.
        has_nonfinite_gradients: True if the gradients held NaN or inf.
        has_nonfinite_update: True if the optimizer's update held NaN or inf.
        has_ruined_buffers: True if the forward pass left NaN, inf or huge values in buffers, which
            the backend has put back.
        norm: The gradient norm before clipping.
        update_ratio: The largest update as a share of its tensor, before it was bounded.
        share_far_over: The share of the tensors whose recent updates were far over their bound.
        weight_change: How far the optimizer moved the vector of the weights' norms.
        lr: The scheduled learning rate, or 1 if it is not known.
        loss_scale: The factor by which a loss scaler multiplied the loss, or 0 without a scaler.
        predicted_fall: How far the step would lower `loss` at the scheduled learning rate, to first
            order. It is None if it was not measured.
        vectors: How many weights have one axis. Only a run's first step counts them.
        vectors_of_ones: How many of those weights hold only ones.
        flags: The flags that any rank has raised.
    """

    step: int
    loss: float | None = None
    steps: int = 1
    skipped_steps: int = 0
    bounded_steps: int = 0
    nonfinite_steps: int = 0
    was_dropped: bool = False
    has_nonfinite_gradients: bool = False
    has_nonfinite_update: bool = False
    has_ruined_buffers: bool = False
    norm: float = 0.0
    clipped_norm: float = 0.0
    update_ratio: float = 0.0
    share_far_over: float = 0.0
    weight_change: float = 0.0
    lr: float = 0.0
    loss_scale: float = 0.0
    predicted_fall: float | None = None
    vectors: int = 0
    vectors_of_ones: int = 0
    flags: TensorFlags = TensorFlags.NONE

    def has_moved_weights(self) -> bool:
        return self.steps > self.skipped_steps


class WeightStats(NamedTuple):
    """The stats of one weight that is not frozen, from which `_run_checks` learns if it moves.

    Attributes:
        activity: A number that is 0 until the weight has had a gradient other than zeros, and that
            changes with each further one. It is NaN for a weight that the rule excludes.
        has_gradient: False if the gradient is None, as opposed to zeros.
        uncleared_since: The step from which the gradient was never cleared, or 0.
        lr: The learning rate of the weight's group.
        norm_outside: The weight's norm, if it has a gradient but is not in the optimizer.
        sample: Some of the elements, if the weight has 16 bits and the checks want samples.
    """

    name: str
    shape: tuple[int, ...]
    activity: float = math.nan
    has_gradient: bool = True
    uncleared_since: int = 0
    lr: float = 1.0
    norm_outside: float | None = None
    sample: NDArray[np.float64] | None = None


class NormSummary(NamedTuple):
    """How many of some tensors have a non-finite norm, and the largest of the finite norms."""

    nonfinite_tensors: int
    largest: float

    @staticmethod
    def from_norms(norms: Sequence[float]) -> "NormSummary":
        finite = [norm for norm in norms if math.isfinite(norm)]
        return NormSummary(len(norms) - len(finite), max(finite, default=0.0))


class NormSummaries(NamedTuple):
    """A summary of the weights, and one of the optimizer's state.

    They reveal corruption that no loss shows. An inf in Adam's second moment, for example, only
    makes every update 0.
    """

    weights: NormSummary
    state: NormSummary

    def find_corruption(self, trusted: "NormSummaries") -> TensorFlags:
        """Return the corruption that has appeared since the trusted snapshot.

        Only a change counts, because a mask may hold inf from the start. Growth from 0 does not
        count, because an optimizer has no state before its first step.
        """
        flags = TensorFlags.NONE
        nonfinite_flags = TensorFlags.NONFINITE_WEIGHTS, TensorFlags.NONFINITE_STATE
        for now, before, nonfinite_flag in zip(self, trusted, nonfinite_flags, strict=True):
            if now.nonfinite_tensors > before.nonfinite_tensors:
                flags |= nonfinite_flag
            if before.largest > 0 and now.largest > _HUGE_GROWTH * max(before.largest, 1.0):
                flags |= TensorFlags.HUGE_VALUES
        return flags
