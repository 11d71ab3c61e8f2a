"""The cells of the heat map: tensors by events, few enough that every row has a label."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipcore._engine._recording import Recording
from clipcore._errors import printable
from clipcore._report._events import Event

_OWN_ROWS = 12
_STRETCHES = 16
_MOST_ROWS = 2 * _OWN_ROWS + _STRETCHES
"""A tensor with its own row cuts a stretch in two."""
_MOST_COLUMNS = 200
_LONGEST_NAME = 52


class HeatMap(NamedTuple):
    ratios: NDArray[np.float64]
    """The largest in each cell: inf if a norm is not finite, and NaN if none has a usual one."""
    labels: list[str]
    is_blamed: list[bool]
    first_events: NDArray[np.intp]
    """Of each column, as positions among the kept events."""


def heat_map(recording: Recording, worst_first: Sequence[Event]) -> HeatMap:
    """It needs an event and a tensor."""
    kept = recording.kept
    names = recording.names
    with np.errstate(over="ignore"):
        ratios = kept.tensor_norms / np.where(kept.tensor_usual > 0, kept.tensor_usual, np.nan)
    ratios = np.where(np.isfinite(kept.tensor_norms), np.minimum(ratios, 1e100), np.inf)

    blamed = _most_blamed([event for event in worst_first if not event["widespread"]], names)
    parts = _STRETCHES if len(names) > _MOST_ROWS else len(names)
    edges = sorted({*_starts(len(names), parts).tolist(), *blamed, *(i + 1 for i in blamed)})
    starts = [edge for edge in edges if edge < len(names)]
    columns = _starts(len(ratios), _MOST_COLUMNS)
    # By the largest, since a mean would hide one tensor among sixty.
    cells = np.fmax.reduceat(np.fmax.reduceat(ratios, columns), starts, axis=1).T
    sizes = np.diff(starts, append=len(names)).tolist()
    labels = [_label(names[start], size) for start, size in zip(starts, sizes, strict=True)]
    return HeatMap(cells, labels, [start in blamed for start in starts], columns)


def _starts(count: int, parts: int) -> NDArray[np.intp]:
    return np.unique(np.arange(parts) * count // parts)


def _most_blamed(events: Sequence[Event], names: Sequence[str]) -> list[int]:
    """The first tensors of the worst events, and then those that are blamed most often."""
    blamed = [[tensor["name"] for tensor in event["tensors"]] for event in events]
    firsts = [each[0] for each in blamed if each]
    counts = Counter(name for each in blamed for name in each)
    ranked = dict.fromkeys([*firsts[: _OWN_ROWS // 2], *dict(counts.most_common())])
    return [names.index(name) for name in list(ranked)[:_OWN_ROWS]]


def _label(name: str, tensors: int) -> str:
    name = printable(name)
    half = _LONGEST_NAME // 2
    if len(name) > _LONGEST_NAME + 3:
        name = f"{name[:half]}...{name[-half:]}"
    return name if tensors == 1 else f"{name} +{tensors - 1:,}"
