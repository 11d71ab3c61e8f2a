"""Taking out of a column what only looked like a step's norm, or like its step."""

import numpy as np
from numpy.typing import NDArray

from clipcore._logs._series import STEP_ABOVE, SUMMARY, Series


def drop_stray_steps(series: Series) -> None:
    """A step on a line above counts only where that is how the log gives its steps."""
    above = (series.flags & STEP_ABOVE).astype(bool)
    # Where steps stand below their norms, the first norm has got a setting, such as their total.
    are_below = len(above) > 1 and above[0] and series.steps[0] > series.steps[1]
    if are_below or np.isfinite(series.steps[above]).sum() <= len(above) / 2:
        series.steps[above] = np.nan
        series.lost_digits[above] = 0
    series.steps[above & np.isinf(series.steps)] = np.nan


def epoch_summaries(series: Series) -> NDArray[np.bool_]:
    """The entries that sum up an epoch among those of its steps."""
    epochs = series.epochs
    norms = series.norms
    ends_epoch = np.append((epochs[1:] != epochs[:-1]) & ~np.isnan(epochs[1:]), True)

    found = (series.flags & SUMMARY).astype(bool)
    # Several in a row within an epoch are its steps, however their lines read.
    differs = (norms[1:] < norms[:-1]) | (norms[1:] > norms[:-1])
    in_a_row = found[1:] & found[:-1] & ~ends_epoch[:-1] & differs
    rest_are_steps = np.isfinite(series.steps[~found]).any() or found.mean() <= 0.5
    if in_a_row.any() or not rest_are_steps:
        found[:] = False

    # Whatever it says, so is the one norm without a step that closes each epoch.
    stepless = np.isnan(series.steps) & ~found
    closes = ends_epoch[stepless] & (np.modf(epochs[stepless])[0] == 0)
    if closes.all() and stepless.sum() <= np.isfinite(series.steps[~found]).sum():
        found |= stepless
    return found
