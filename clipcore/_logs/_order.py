"""Putting a log's entries in the order of the run, without those that a resume replaced."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipcore._logs._records import LogError, quoted
from clipcore._logs._resumes import surviving, surviving_rounded
from clipcore._logs._rounded import restore_steps
from clipcore._logs._series import Entry, Series


class Order(NamedTuple):
    """Which entries make up the run, in the order of its steps."""

    kept: NDArray[np.intp]
    """Indices of entries."""
    has_steps: bool = False
    by_epoch: bool = False
    """Whether the steps start over in each epoch."""
    is_rounded: bool = False
    note: str = ""


def run_order(series: Series, no_step: Entry | None, unit: str) -> Order:
    steps = series.steps
    epochs = series.epochs
    count = len(steps)
    known = int(np.isfinite(steps).sum())
    if count / 2 < known < count:
        _check_gaps(series, no_step, unit)
    # A number that never changes, such as `batch: 32`, counts nothing.
    if known < count or (count > 1 and steps.min() == steps.max()):
        return Order(_by_epoch_alone(series, unit))
    note = ""
    if series.lost_digits.any():
        if not restore_steps(series):
            note = (
                "The log rounds its steps, so they are approximate. Around a resume, norms of "
                "the same rounded step are all kept."
            )
            return Order(surviving_rounded(series, unit), True, is_rounded=True, note=note)
        note = "The log rounds its steps. They are worked out from their even spacing."
    goes_back = steps[1:] <= steps[:-1]
    if not goes_back.any():
        return Order(np.arange(count), True, note=note)
    by_epoch = bool((goes_back & (epochs[1:] > epochs[:-1])).any())
    keys = _keys(np.nan_to_num(epochs, copy=False), steps) if by_epoch else steps
    return Order(surviving(series, keys, unit), True, by_epoch, note=note)


def spacing_of(series: Series, order: Order) -> tuple[int | None, bool]:
    """The most common distance between steps, and whether it is the only one."""
    if not order.has_steps:
        return None, True
    gaps = np.diff(series.steps[order.kept])
    if order.by_epoch:
        gaps = gaps[np.diff(series.epochs[order.kept]) == 0]
    if not len(gaps):
        return None, True
    if order.is_rounded:
        return max(round(float(gaps.mean())), 1), False
    sizes, counts = np.unique(gaps, return_counts=True)
    return int(gaps[np.isin(gaps, sizes[counts == counts.max()]).argmax()]), len(sizes) == 1


def _keys(epochs: NDArray[np.float64], steps: NDArray[np.float64]) -> NDArray[np.float64]:
    """One number that sorts as the pair does. Ranks keep it small enough to be exact."""
    keys = np.searchsorted(np.unique(epochs), epochs).astype(np.float64)
    keys *= len(steps)
    keys += np.searchsorted(np.unique(steps), steps)
    return keys


def _by_epoch_alone(series: Series, unit: str) -> NDArray[np.intp]:
    """Without steps, a resume still shows as an epoch that goes back."""
    epochs = series.epochs
    if np.isnan(epochs).any() or not (epochs[1:] < epochs[:-1]).any():
        return np.arange(len(epochs))
    return surviving(series, _keys(epochs, _places_in_epoch(epochs)), unit)


def _places_in_epoch(epochs: NDArray[np.float64]) -> NDArray[np.float64]:
    places = np.arange(len(epochs), dtype=float)
    places -= np.maximum.accumulate(places * np.append(True, epochs[1:] != epochs[:-1]))
    return places


def _check_gaps(series: Series, no_step: Entry | None, unit: str) -> None:
    """A norm may lack its step, unless it is a total or the steps are needed for the order."""
    if no_step and np.isinf(series.steps).any():
        raise LogError(
            f"{unit} {no_step.position:,} has a norm, but {quoted(no_step.step)} is no step; "
            f"correct or remove that {unit}"
        )
    known = np.isfinite(series.steps)
    if len(np.unique(series.steps[known])) < known.sum():
        raise LogError(
            f"{unit} {series.positions[known.argmin()]:,} has a norm but no step, in a log that "
            f"repeats steps; correct or remove that {unit}"
        )
