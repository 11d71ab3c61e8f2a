"""Putting a log's entries in the order of the run, without those that a resume replaced."""

import math
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from clipcore._logs._column import Entry
from clipcore._logs._numbers import number
from clipcore._logs._records import LogError, quoted


class Order(NamedTuple):
    kept: Sequence[int]
    """Indices of entries."""
    steps: list[int] | None
    """The step of each, if the log counts steps through the whole run."""
    gaps: list[int]
    """The distances between neighbouring steps, where they are known."""


def _step(value: object) -> int | None:
    found = number(value)
    if found is not None and (not found.is_integer() or str(value)[-4:] in (",000", ".000")):
        found = number(value, grouped=True)
    return int(found) if found is not None and found.is_integer() and abs(found) < 2**53 else None


def run_order(entries: Sequence[Entry], norms: Sequence[float], unit: str) -> Order:
    parsed = [_step(entry.step) for entry in entries]
    if all(str(entry.step).endswith(".000") for entry in entries):  # Not thousands after all.
        parsed = [_step(number(entry.step)) for entry in entries]
    steps = [step for step in parsed if step is not None]
    if len(entries) / 2 < len(steps) < len(entries):
        _check_gaps(entries, parsed, len(set(steps)) < len(steps), unit)
    # A number that never changes, such as `batch: 32`, counts nothing.
    if len(steps) < len(entries) or (len(set(steps)) == 1 < len(steps)):
        return Order(_by_epoch_alone(entries, norms, unit), None, [])
    if all(a < b for a, b in pairwise(steps)):
        return Order(range(len(steps)), steps, [b - a for a, b in pairwise(steps)])

    epochs = [number(entry.epoch) or 0.0 for entry in entries]
    keys = list(zip(epochs, steps, strict=True))
    by_epoch = any(e < f and s >= t for (e, s), (f, t) in pairwise(keys))
    if not by_epoch:
        keys = [(0.0, step) for step in steps]
    kept = _surviving(keys, _forks(entries, keys, norms, unit))
    gaps = [keys[j][1] - keys[i][1] for i, j in pairwise(kept) if keys[i][0] == keys[j][0]]
    return Order(kept, None if by_epoch else [steps[i] for i in kept], gaps)


def _by_epoch_alone(entries: Sequence[Entry], norms: Sequence[float], unit: str) -> Sequence[int]:
    """Without steps, a resume still shows as an epoch that goes back."""
    epochs = [epoch for entry in entries if (epoch := number(entry.epoch)) is not None]
    if len(epochs) < len(entries) or not any(a > b for a, b in pairwise(epochs)):
        return range(len(entries))
    keys = [(epoch, i) for epoch, same in groupby(epochs) for i, _ in enumerate(same)]
    return _surviving(keys, _forks(entries, keys, norms, unit))


def _check_gaps(
    entries: Sequence[Entry], steps: Sequence[int | None], repeats: bool, unit: str
) -> None:
    """A norm may lack its step, unless it is a total or the steps are needed for the order."""
    for entry, step in zip(entries, steps, strict=True):
        if step is None and entry.step is not None:
            raise LogError(
                f"{unit} {entry.position:,} has a norm, but {quoted(entry.step)} is no step; "
                f"correct or remove that {unit}"
            )
        if step is None and repeats:
            raise LogError(
                f"{unit} {entry.position:,} has a norm but no step, in a log that repeats steps; "
                f"correct or remove that {unit}"
            )


def _forks(
    entries: Sequence[Entry], keys: Sequence[tuple[float, int]], norms: Sequence[float], unit: str
) -> set[int]:
    """The entries where the run went back to a step and took another course from there."""
    latest: dict[tuple[float, int], float] = {}
    forks, first, went_back = [], min(keys), None
    for i, (key, norm) in enumerate(zip(keys, norms, strict=True)):
        if i and key <= keys[i - 1]:
            went_back = i
        old = latest.get(key, norm)
        latest[key] = norm
        if went_back is not None and old != norm and not (math.isnan(old) and math.isnan(norm)):
            if keys[went_back] == first < keys[went_back - 1]:
                raise LogError(
                    f"the steps start over at {unit} {entries[went_back].position:,}, with other "
                    "norms: the log holds several runs, or counts steps within unnamed epochs. "
                    "Pass one run, or only the norms"
                )
            forks.append(i)
            went_back = None
    if len(forks) > max(2, len(keys) / 10):
        raise LogError(
            f"steps repeat with different norms {len(forks):,} times, first at {unit} "
            f"{entries[forks[0]].position:,}, which is too often for resumes: the log mixes "
            "several runs, ranks or tensors. Pass one of them"
        )
    return set(forks)


def _surviving(keys: Sequence[tuple[float, int]], forks: set[int]) -> list[int]:
    """The last entry of each step, unless a later fork went back before it."""
    kept: dict[tuple[float, int], int] = {}
    abandoned_from = (math.inf, 0)
    for i in reversed(range(len(keys))):
        if keys[i] < abandoned_from:
            kept.setdefault(keys[i], i)
        if i in forks:
            abandoned_from = min(abandoned_from, keys[i])
    return [kept[key] for key in sorted(kept)]
