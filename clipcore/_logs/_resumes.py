"""Finding where a run went back, and what it then replaced. Keys give the entries' order."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from clipcore._logs._records import LogError
from clipcore._logs._rounded import going_back
from clipcore._logs._series import Series

_Keys = NDArray[np.float64]
_Indices = NDArray[np.intp]

_LEAST_OVERLAP = 3
"""Fewer steps between earlier ones may just have been written late."""


def surviving(series: Series, keys: _Keys, unit: str) -> _Indices:
    """In order, the last entry of each key, unless a later fork went back before it."""
    order = np.argsort(keys, kind="stable")
    forks = _forks(series, keys, order, unit)
    order = order[~_abandoned(keys, forks, keys[forks])[order]]
    ordered = keys[order]
    return order.compress(np.append(ordered[1:] != ordered[:-1], True))


def surviving_rounded(series: Series, unit: str) -> _Indices:
    """The same for rounded steps, where equal ones are no repeats."""
    steps = series.steps
    backs = going_back(series)
    _check_forks(series, backs, backs[steps[backs] == steps.min()], unit)
    resumed_at = steps[backs] + (series.lost_digits[backs] > 0)
    return np.flatnonzero(~_abandoned(steps, backs, resumed_at))


def _abandoned(keys: _Keys, forks: _Indices, resumed_at: _Keys) -> NDArray[np.bool_]:
    lowest = np.full(len(keys), np.inf)  # For each entry, the lowest key of a later fork.
    lowest[forks - 1] = resumed_at
    np.minimum.accumulate(lowest[::-1], out=lowest[::-1])
    return keys >= lowest


def _forks(series: Series, keys: _Keys, order: _Indices, unit: str) -> _Indices:
    """The entries where the run went back to a step and took another course from there."""
    backs = np.flatnonzero(keys[1:] <= keys[:-1]) + 1
    changed = np.flatnonzero(_changes_a_norm(series.norms, keys, order))
    went_back = backs[np.searchsorted(backs, changed, side="right") - 1]
    is_first = np.diff(went_back, prepend=0) > 0
    forks = changed[is_first]
    went_back = went_back[is_first]
    over = went_back[(keys[went_back] == keys.min()) & (keys[went_back] < keys[went_back - 1])]
    if len(backs) <= _most_resumes(series):
        shifted, shifted_over = _shifted(keys, backs)
        forks = np.union1d(forks, shifted)
        over = np.union1d(over, shifted_over)
    _check_forks(series, forks, over, unit)
    return forks


def _changes_a_norm(norms: NDArray[np.float64], keys: _Keys, order: _Indices) -> NDArray[np.bool_]:
    """Whether an entry's norm differs from the last one with its key."""
    ordered = keys[order]
    repeats = ordered[1:] == ordered[:-1]
    np.take(norms, order, out=ordered, mode="clip")
    is_nan = np.isnan(ordered)
    changes = np.zeros(len(keys), bool)
    changes[order[1:]] = repeats & (ordered[1:] != ordered[:-1]) & ~(is_nan[1:] & is_nan[:-1])
    return changes


def _shifted(keys: _Keys, backs: _Indices) -> tuple[_Indices, _Indices]:
    """Resumes that log steps between the earlier ones, and those of them that start over."""
    forks = []
    over = []
    for (start, back), (_, stop) in pairwise(pairwise([0, *backs.tolist(), len(keys)])):
        old = keys[start:back]
        new = keys[back:stop]
        new = new[: np.searchsorted(new, old[-1])]
        places = np.searchsorted(old, new)
        if len(new) >= _LEAST_OVERLAP and places[0] < places[-1] and (old[places] != new).all():
            forks.append(back)
            if start == 0 and places[0] <= 1:
                over.append(back)
    return np.array(forks, np.intp), np.array(over, np.intp)


def _most_resumes(series: Series) -> float:
    return max(2, len(series.norms) / 10)


def _check_forks(series: Series, forks: _Indices, over: _Indices, unit: str) -> None:
    if len(over):
        raise LogError(
            f"the steps start over at {unit} {series.positions[over[0]]:,}, with other "
            "norms: the log holds several runs, or counts steps within unnamed epochs. "
            "Pass one run, or only the norms"
        )
    if len(forks) > _most_resumes(series):
        raise LogError(
            f"steps repeat with different norms {len(forks):,} times, first at {unit} "
            f"{series.positions[forks[0]]:,}, which is too often for resumes: the log mixes "
            "several runs, ranks or tensors. Pass one of them"
        )
