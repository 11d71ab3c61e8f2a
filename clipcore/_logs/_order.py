"""Puts a log's entries in the order of the run, and drops those that are not steps of it.

A run that resumes from a checkpoint logs some steps again. The later entries count, and all that
the earlier attempt logged from that step on is dropped. Steps that repeat too often, or that start
over, mean that the log mixes several runs, which is an error.

Entries are compared by a *key*. That is their step or, where steps start over in each epoch, one
number for the pair of epoch and step.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clipcore._logs._column import Samples, Series
from clipcore._logs._files import LogError, quote

_Floats: TypeAlias = NDArray[np.float64]
_Indices: TypeAlias = NDArray[np.intp]

_MIN_SHIFTED_STEPS = 3  # Fewer steps between earlier ones may just have been written late.
_MAX_ROUNDED_RESUMES = 1000


class Order(NamedTuple):
    """The entries that make up the run.

    Attributes:
        indices: The indices of those entries in the series, in the order of the run.
        has_steps: True if every entry has a step that can be trusted.
        is_within_epochs: True if the steps start over in each epoch.
        spacing: The most common distance between two steps, or None if it is unknown.
        is_evenly_spaced: True if there is no other distance.
    """

    indices: _Indices
    has_steps: bool = False
    is_within_epochs: bool = False
    spacing: int | None = None
    is_evenly_spaced: bool = True


def drop_epoch_summaries(series: Series, notes: list[str]) -> Series:
    """Drop the entries that sum up an epoch among those of its steps, and add a note on them."""
    epochs, norms = series.epochs, series.norms
    has_step = np.isfinite(series.steps)
    ends_epoch = np.append((epochs[1:] != epochs[:-1]) & ~np.isnan(epochs[1:]), True)

    # Several different norms in a row within an epoch are its steps, however their lines read.
    is_summary = series.is_summary.copy()
    differs = (norms[1:] < norms[:-1]) | (norms[1:] > norms[:-1])
    is_in_a_row = is_summary[1:] & is_summary[:-1] & ~ends_epoch[:-1] & differs
    others_are_steps = has_step[~is_summary].any() or is_summary.mean() <= 0.5
    if is_in_a_row.any() or not others_are_steps:
        is_summary[:] = False

    # Norms without a step are summaries too, if each of them closes an epoch.
    lacks_step = np.isnan(series.steps) & ~is_summary
    closes_epoch = ends_epoch[lacks_step] & (np.modf(epochs[lacks_step])[0] == 0)
    if closes_epoch.all() and lacks_step.sum() <= has_step[~is_summary].sum():
        is_summary |= lacks_step

    if is_summary.any():
        first = series.locate(is_summary.argmax())
        notes.append(f"Summaries of epochs are left out: {is_summary.sum():,}, first at {first}.")
    return series.select(~is_summary)


def find_order(series: Series, notes: list[str]) -> Order:
    """Order the entries. Rounded steps are replaced in place by exact ones, with a note."""
    steps, epochs = series.steps, series.epochs
    if not _has_steps(series):
        return Order(_order_by_epoch(series))
    if series.lost_digits.any():
        if not _restore_exact_steps(series):
            notes.append(
                "The log rounds its steps, so they are approximate. Around a resume, norms of "
                "the same rounded step are all kept."
            )
            return _order_by_rounded_steps(series)
        notes.append("The log rounds its steps. They are worked out from their even spacing.")

    goes_back = steps[1:] <= steps[:-1]
    is_within_epochs = bool((goes_back & (epochs[1:] > epochs[:-1])).any())
    epochs = np.nan_to_num(epochs)
    keys = _pair_keys(epochs, steps) if is_within_epochs else steps
    indices = _order_by_keys(series, keys) if goes_back.any() else np.arange(len(steps))
    gaps = np.diff(steps[indices])
    if is_within_epochs:
        gaps = gaps[np.diff(epochs[indices]) == 0]
    sizes, counts = np.unique(gaps, return_counts=True)
    # If several distances are equally common, the one that comes first in the run is taken.
    most_common = gaps[np.isin(gaps, sizes[counts == counts.max(initial=0)])]
    spacing = int(most_common[0]) if len(gaps) else None
    return Order(indices, True, is_within_epochs, spacing, is_evenly_spaced=len(sizes) <= 1)


def describe_order(series: Series, order: Order) -> Iterator[str]:
    """Yield notes on the entries that were dropped or moved, and on steps that were ignored."""
    if dropped := len(series.norms) - len(order.indices):
        yield f"Steps repeat, as after a resume: {dropped:,} earlier norms are left out."
    elif (np.diff(order.indices) < 0).any():
        yield "The steps were out of order, and are sorted."
    lacks_step = np.isnan(series.steps)
    if lacks_step.any() and not lacks_step.all():
        first = series.locate(lacks_step.argmax())
        yield f"Steps are ignored: {lacks_step.sum():,} norms have none, first at {first}."


def align_samples(samples: Samples, series: Series, order: Order) -> Samples:
    """Place each sample at the nearest norm, and drop it if that norm is not part of the run."""
    places, values = samples
    positions = series.positions
    after = np.minimum(np.searchsorted(positions, places), len(positions) - 1)
    before = np.maximum(after - 1, 0)
    nearest = np.where(places - positions[before] < positions[after] - places, before, after)
    by_entry = np.full(len(positions), np.nan)
    by_entry[nearest] = values
    in_order = by_entry[order.indices]
    indices = np.flatnonzero(~np.isnan(in_order))
    return indices, in_order[indices]


def _has_steps(series: Series) -> bool:
    """Return True if the entries can be ordered by their steps.

    Where most norms have a step, a few may lack one, and the order of the file is used. That is an
    error only if such a norm may be a total, or if the steps are needed to sort out a resume.
    """
    steps = series.steps
    has_step = np.isfinite(steps)
    if has_step.all():
        # A number that never changes, such as `batch: 32`, counts nothing.
        return len(steps) == 1 or bool(steps.min() < steps.max())
    if has_step.mean() > 0.5:
        advice = f"correct or remove that {series.unit}"
        if np.isinf(steps).any():
            index = np.isinf(steps).argmax()
            text = quote(series.step_texts[index])
            raise LogError(f"{series.locate(index)} has a norm, but {text} is no step; {advice}")
        if len(np.unique(steps[has_step])) < has_step.sum():
            place = series.locate(has_step.argmin())
            raise LogError(f"{place} has a norm but no step, in a log that repeats steps; {advice}")
    return False


def _pair_keys(epochs: _Floats, steps: _Floats) -> _Floats:
    """Return numbers that sort as the pairs do. They are made of ranks, and so stay exact."""
    epoch_ranks = np.unique(epochs, return_inverse=True)[1]
    step_ranks = np.unique(steps, return_inverse=True)[1]
    return (epoch_ranks * len(steps) + step_ranks).astype(float)


def _order_by_epoch(series: Series) -> _Indices:
    """Order entries that have no steps. A resume still shows as an epoch that goes back."""
    epochs = series.epochs
    indices = np.arange(len(epochs))
    if np.isnan(epochs).any() or not (epochs[1:] < epochs[:-1]).any():
        return indices
    starts_epoch = np.append(True, epochs[1:] != epochs[:-1])
    places_in_epoch = indices - np.maximum.accumulate(np.where(starts_epoch, indices, 0))
    return _order_by_keys(series, _pair_keys(epochs, places_in_epoch.astype(float)))


def _order_by_keys(series: Series, keys: _Floats) -> _Indices:
    """Return the last entry of each key in order, unless a later resume has replaced it."""
    indices = np.argsort(keys, kind="stable")
    resumes = _find_resumes(series, keys, indices)
    indices = indices[~_is_replaced(keys, resumes, keys[resumes])[indices]]
    is_last_of_key = np.append(np.diff(keys[indices]) != 0, True)
    return indices.compress(is_last_of_key)


def _is_replaced(keys: _Floats, resumes: _Indices, resumed_keys: _Floats) -> NDArray[np.bool_]:
    """Mark each entry whose key is at or after one from which the run resumes later."""
    lowest = np.full(len(keys), np.inf)
    lowest[resumes - 1] = resumed_keys
    return keys >= np.minimum.accumulate(lowest[::-1])[::-1]


def _find_resumes(series: Series, keys: _Floats, sorted_indices: _Indices) -> _Indices:
    """Return the entries at which the run has gone back and begins to differ from its past.

    A key that repeats with the same norm is no resume, as when every rank prints the same line.
    """
    norms = series.norms[sorted_indices]
    is_same = (norms[1:] == norms[:-1]) | (np.isnan(norms[1:]) & np.isnan(norms[:-1]))
    is_repeat = np.diff(keys[sorted_indices]) == 0
    changes = np.sort(sorted_indices[1:][is_repeat & ~is_same])

    # A jump is an entry whose key is not above the one before. Only the first changed norm after
    # each jump marks a resume. A restart is a resume that goes back to the run's first key.
    jumps = np.flatnonzero(keys[1:] <= keys[:-1]) + 1
    last_jumps = jumps[np.searchsorted(jumps, changes, side="right") - 1]
    starts, firsts = np.unique(last_jumps, return_index=True)
    resumes = changes[firsts].tolist()
    restarts = starts[(keys[starts] == keys.min()) & (keys[starts] < keys[starts - 1])].tolist()

    # A resumed run may also log steps that lie between the earlier ones, and so repeat none.
    edges = [0, *jumps.tolist(), len(keys)] if len(jumps) <= _max_resumes(series) else []
    for (start, jump), (_, stop) in pairwise(pairwise(edges)):
        old, new = keys[start:jump], keys[jump:stop]
        new = new[new < old[-1]]
        places = np.searchsorted(old, new)
        if len(new) >= _MIN_SHIFTED_STEPS and places[0] < places[-1] and (old[places] != new).all():
            resumes.append(jump)
            if start == 0 and places[0] <= 1:
                restarts.append(jump)
    distinct = np.unique(resumes).astype(np.intp)
    _check_resumes(series, distinct, sorted(restarts))
    return distinct


def _max_resumes(series: Series) -> float:
    return max(2, len(series.norms) / 10)


def _check_resumes(series: Series, resumes: _Indices, restarts: list[int]) -> None:
    """Raise if the resumes are too many, or if the run restarts from its first step."""
    if restarts:
        raise LogError(
            f"the steps start over at {series.locate(restarts[0])}, with other norms: the log "
            "holds several runs, or counts steps within unnamed epochs. "
            "Pass one run, or only the norms"
        )
    if len(resumes) > _max_resumes(series):
        raise LogError(
            f"steps repeat with different norms {len(resumes):,} times, first at "
            f"{series.locate(resumes[0])}, which is too often for resumes: the log mixes "
            "several runs, ranks or tensors. Pass one of them"
        )


# Some logs round their steps, as in `1K` or `1.11e+04`, so that neighbours seem to be one step.


def _find_rounded_resumes(series: Series) -> _Indices:
    """Return the entries whose step is surely not after the one before, despite the rounding."""
    gaps = np.diff(series.steps)
    # LeRobot also logs a fraction of an epoch, which shows a resume that its `20K` hides.
    is_no_later = (series.lost_digits[1:] == 0) | (series.epochs[1:] < series.epochs[:-1])
    return np.flatnonzero((gaps < 0) | ((gaps == 0) & is_no_later)) + 1


def _order_by_rounded_steps(series: Series) -> Order:
    """Order the entries by steps that stay approximate, so that equal steps are no repeats."""
    steps = series.steps
    resumes = _find_rounded_resumes(series)
    _check_resumes(series, resumes, resumes[steps[resumes] == steps.min()].tolist())
    resumed_steps = steps[resumes] + (series.lost_digits[resumes] > 0)
    indices = np.flatnonzero(~_is_replaced(steps, resumes, resumed_steps))
    if len(indices) == 1:
        return Order(indices, has_steps=True)
    spacing = max(round(float(np.diff(steps[indices]).mean())), 1)
    return Order(indices, has_steps=True, spacing=spacing, is_evenly_spaced=False)


def _restore_exact_steps(series: Series) -> bool:
    """Write the exact steps and return True, if one evenly spaced series rounds to the log's."""
    steps = series.steps
    resumes = _find_rounded_resumes(series)
    if len(resumes) > _MAX_ROUNDED_RESUMES:
        return False
    runs = np.split(np.arange(len(steps)), resumes)  # Each is the run since a resume.
    is_exact = series.lost_digits == 0
    anchor = steps[is_exact.argmax()] if is_exact.any() else 0.0
    for spacing in _guess_spacings(steps, is_exact, steps[max(runs, key=len)]):
        restored = np.concatenate([_fit_steps(series, run, spacing, anchor) for run in runs])
        if len(restored) == len(steps):
            steps[:] = restored
            return True
    return False


def _guess_spacings(steps: _Floats, is_exact: NDArray[np.bool_], longest: _Floats) -> list[float]:
    """Return the spacing of the exact steps, or else round numbers near the mean in `longest`."""
    gaps = np.diff(steps)[is_exact[1:] & is_exact[:-1]]
    if (gaps > 0).any():
        return [float(np.median(gaps[gaps > 0]))]
    mean = (longest[-1] - longest[0]) / max(len(longest) - 1, 1)
    # Halves and quarters of round numbers, such as 250, are round too.
    guesses = [float(f"{mean * by:.{digits}g}") / by for digits in (1, 2, 3) for by in (1, 2, 4)]
    return [spacing for spacing in guesses if spacing >= 1 and spacing.is_integer()]


def _fit_steps(series: Series, run: _Indices, spacing: float, anchor: float) -> _Floats:
    """Return the steps of `run` at this spacing, or an empty array unless exactly one series fits.

    Each logged step confines the first step to a range. That step must also differ from `anchor`
    by a multiple of the spacing.
    """
    offsets = np.arange(len(run)) * spacing
    centres = series.steps[run] - offsets
    slack = 10.0 ** series.lost_digits[run] // 2
    low = np.ceil(((centres - slack).max() - anchor) / spacing)
    high = np.floor(((centres + slack).min() - anchor) / spacing)
    return offsets + float(anchor + low * spacing) if low == high else np.empty(0)
