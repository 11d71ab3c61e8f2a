"""Steps that a log rounds, as in `1K` or `1.11e+04`, so that neighbours seem to be one step."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from clipcore._logs._series import Series

_MOST_RESUMES = 1000


def going_back(series: Series) -> NDArray[np.intp]:
    """The entries whose step is not after the one before, whatever was rounded away."""
    steps = series.steps
    epochs = series.epochs
    # LeRobot's share of an epoch shows a resume that its `20K` hides.
    is_no_later = (series.lost_digits[1:] == 0) | (epochs[1:] < epochs[:-1])
    return np.flatnonzero((steps[1:] < steps[:-1]) | ((steps[1:] == steps[:-1]) & is_no_later)) + 1


def restore_steps(series: Series) -> bool:
    """Put in the exact steps, if just one evenly spaced series rounds to those in the log."""
    steps = series.steps
    starts = going_back(series)
    if len(starts) > _MOST_RESUMES:
        return False
    stretches = [slice(a, b) for a, b in pairwise([0, *starts.tolist(), len(steps)])]
    longest = max(stretches, key=lambda stretch: stretch.stop - stretch.start)
    is_exact = series.lost_digits == 0
    anchor = steps[is_exact.argmax()] if is_exact.any() else 0.0
    for spacing in _spacings(steps, is_exact, steps[longest]):
        firsts = [_first_step(series, stretch, spacing, anchor) for stretch in stretches]
        if None not in firsts:
            for stretch, first in zip(stretches, firsts, strict=True):
                steps[stretch] = np.arange(stretch.stop - stretch.start) * spacing + (first or 0)
            return True
    return False


def _spacings(
    steps: NDArray[np.float64], is_exact: NDArray[np.bool_], stretch: NDArray[np.float64]
) -> list[float]:
    """That of the exact steps or, without those, round numbers near the mean spacing."""
    gaps = np.diff(steps)[is_exact[1:] & is_exact[:-1]]
    if (gaps > 0).any():
        return [float(np.median(gaps[gaps > 0]))]
    mean = (stretch[-1] - stretch[0]) / max(len(stretch) - 1, 1)
    # Halves and quarters of round numbers, such as 250, are round too.
    rounded = [float(f"{mean * by:.{digits}g}") / by for digits in (1, 2, 3) for by in (1, 2, 4)]
    return [spacing for spacing in rounded if spacing >= 1 and spacing.is_integer()]


def _first_step(series: Series, stretch: slice, spacing: float, anchor: float) -> float | None:
    """Each logged step confines the first to a range. None unless one step is in them all."""
    centres = series.steps[stretch] - np.arange(stretch.stop - stretch.start) * spacing
    slack = 10.0 ** series.lost_digits[stretch].astype(float) // 2
    low = np.ceil(((centres - slack).max() - anchor) / spacing)
    high = np.floor(((centres + slack).min() - anchor) / spacing)
    return float(anchor + low * spacing) if low == high else None
