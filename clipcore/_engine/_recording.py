"""What a `monitor` has kept, as the host reads it."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ACTIONS = ("none", "clipped", "skipped")

_MOST_BLAMED = 5
_SHARE_EXPLAINED = 0.9

_Floats = NDArray[np.float64]


class Events(NamedTuple):
    """Each array has a row for each event, oldest first."""

    step: NDArray[np.int32]
    number: NDArray[np.int32]
    """Counts all events from 1, also those that are no longer kept."""
    action: NDArray[np.int32]
    """A position in `ACTIONS`."""
    norm: _Floats
    usual: _Floats
    limit: _Floats
    priority: _Floats
    """Of the older events, that with the lowest makes room for a new one."""
    tensor_norms: _Floats
    tensor_usual: _Floats


class Recording(NamedTuple):
    """The last steps' norms, and the events that were kept."""

    last_step: int
    norms: _Floats
    """Of the steps up to `last_step`, as are the `limits`."""
    limits: _Floats
    names: tuple[str, ...]
    """Of the columns of `tensor_norms`. Unnamed tensors have their positions."""
    kept: Events

    def steps(self) -> NDArray[np.int64]:
        return np.arange(self.last_step - len(self.norms), self.last_step) + 1

    def events(self, after_step: int = 0) -> list[dict[str, Any]]:
        return [self._event(row) for row in np.flatnonzero(self.kept.step > after_step).tolist()]

    def peak(self, after_step: int) -> tuple[float, int] | None:
        """The largest finite norm that is known of the later steps, and its step."""
        norms = np.concatenate([self.kept.norm, self.norms])
        steps = np.concatenate([self.kept.step, self.steps()])
        sizes = np.where((steps > after_step) & np.isfinite(norms), norms, -1)
        if sizes.max(initial=-1) < 0:
            return None
        return float(sizes.max()), int(steps[sizes.argmax()])

    def _event(self, row: int) -> dict[str, Any]:
        kept = self.kept
        norms = kept.tensor_norms[row]
        usual = kept.tensor_usual[row]
        return {
            "step": int(kept.step[row]),
            "action": ACTIONS[kept.action[row]],
            "norm": float(kept.norm[row]),
            "usual": float(kept.usual[row]),
            "limit": float(kept.limit[row]),
            "tensors": [
                {"name": self.names[i], "norm": float(norms[i]), "usual": float(usual[i])}
                for i in _to_blame(norms, usual, is_bad=not math.isfinite(kept.norm[row]))
            ],
        }


def _to_blame(norms: _Floats, usual: _Floats, *, is_bad: bool) -> list[int]:
    """The non-finite tensors, or the few that explain most of the rise in the squared norm."""
    if is_bad:
        return np.flatnonzero(~np.isfinite(norms)).tolist()
    risen = np.flatnonzero(norms > usual)
    unit = norms.max(initial=0)  # So that no square overflows.
    rises = (norms[risen] / unit) ** 2 - (usual[risen] / unit) ** 2
    order = np.argsort(-rises, kind="stable")
    explained_before = np.cumsum(rises[order]) - rises[order]
    needed = order[explained_before < _SHARE_EXPLAINED * rises.sum()]
    blamed: list[int] = risen[needed[:_MOST_BLAMED]].tolist()
    return blamed
