"""The findings about the loss. None rests on a loss that may not measure progress."""

import numpy as np

from clipcore._report._evidence import Evidence
from clipcore._report._losses import collapse_in

_FEWEST_POINTS_AFTER = 10
_CONVERGED = 0.02
_STEEPER = 1.5
_STEPS_TO_FALL = 100
_SMALL_PROGRESS = 0.05
_SMALL_MOVEMENT = 0.03


def collapse(run: Evidence) -> str | None:
    losses = run.losses
    if not losses.has_scale:
        return None
    found = collapse_in(losses.values, _FEWEST_POINTS_AFTER)
    jumps = losses.jumps()
    if jumps and losses.has_collapsed_after(jump := jumps[-1]):
        return (
            f"The loss jumped from {jump.before:.3g} to {jump.peak:.3g} near "
            f"{losses.name_of(jump.position)}, and then collapsed to {losses.values[-1]:.3g}. Look "
            "at the data from there on, for one label on every row or for empty samples."
        )
    if found and found[1] > _CONVERGED * losses.first:
        position, before, after = found
        return (
            f"The loss collapsed from {before:.3g} to {after:.3g} near {losses.name_of(position)}, "
            "so the run has had next to no gradient since. Look at the data from there on, for "
            "labels that are all masked or that leak into the inputs."
        )
    return None


def lasting_jump(run: Evidence) -> str | None:
    losses = run.losses
    if (jump := next(filter(losses.has_stayed_up, losses.jumps()), None)) is None:
        return None
    return (
        f"The loss jumped from {jump.before:.3g} to {jump.peak:.3g} near "
        f"{losses.name_of(jump.position)}, and stayed up: it ends at {losses.last:.3g}. Unless the "
        "task was meant to change there, look at the data and the learning rate at that step."
    )


def rise(run: Evidence) -> str | None:
    """A loss that climbs under calm gradients may do so by design, as in a GAN."""
    losses, levels = run.losses, run.norms.levels
    is_steeper = bool(levels) and levels[-1] > _STEEPER * min(levels[len(levels) // 5 :])
    if not (losses.has_worsened() and is_steeper) or losses.jumps():
        return None
    return (
        f"The loss rose from {losses.best:.3g} near {losses.name_of(int(losses.values.argmin()))} "
        f"to {losses.last:.3g}, and the gradient norm with it. Unless the data gets harder on "
        "purpose, look at the sign of the loss, and at the learning rate."
    )


def low_rate(run: Evidence) -> str | None:
    """No tensor can have moved further than the sum of the largest updates."""
    losses, curve = run.losses, run.log.curve.means()
    is_measured = np.isfinite(curve.update_ratio)
    if not (losses.has_scale and run.steps >= _STEPS_TO_FALL and is_measured.any()):
        return None
    ratios = np.interp(curve.step, curve.step[is_measured], curve.update_ratio[is_measured])
    movement = float((ratios * curve.tries).sum())
    if movement > _SMALL_MOVEMENT or losses.first - losses.best > _SMALL_PROGRESS * losses.first:
        return None
    return (
        f"The learning rate may be too low: from {losses.name_of(0)} on, the loss went only from "
        f"{losses.first:.3g} to {losses.last:.3g}, and no tensor moved by more than about "
        f"{100 * movement:.2g}% of its size. Unless the model starts out trained, try a higher one."
    )
