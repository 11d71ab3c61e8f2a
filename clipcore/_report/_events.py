"""A monitor's events in order of weight, and the layers that they point to."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clipcore._engine._event_log import size_of
from clipcore._engine._recording import Recording

_ENDINGS = "weight|bias|kernel|scale|gamma|beta|w|b"
_PART_OF_A_LAYER = re.compile(rf"(?<=.)[./](?:{_ENDINGS})(?=(?:\[\d+])?$)")
_MOST_LAYERS_OF_A_BAD_STEP = 5

Event = dict[str, Any]


def worst_first(recording: Recording) -> list[Event]:
    """Each also says whether it is `widespread`, so that no few layers are to blame."""
    events = recording.events()
    kept = recording.kept
    most = min(_MOST_LAYERS_OF_A_BAD_STEP, len(set(map(layer_of, recording.names))) / 2)
    for event, norms, usual in zip(events, kept.tensor_norms, kept.tensor_usual, strict=True):
        if is_bad(event):  # A NaN mostly spreads through the whole model.
            event["widespread"] = len(layers_in(event)) > most
        else:
            event["widespread"] = _is_mostly_beyond(len(event["tensors"]), norms, usual)
    # Bad steps stay in order, since the first of them tells most.
    return sorted(events, key=lambda event: (is_bad(event), size_of(event)), reverse=True)


def is_bad(event: Mapping[str, Any]) -> bool:
    return not math.isfinite(float(event["norm"]))


def _is_mostly_beyond(named: int, norms: NDArray[np.float64], usual: NDArray[np.float64]) -> bool:
    """If a whole model rises, the tensors that an event names are merely its largest."""
    with np.errstate(all="ignore"):
        unit = norms.max(initial=0)
        rises = np.sort(np.maximum((norms / unit) ** 2 - (usual / unit) ** 2, 0))[::-1]
    return bool(rises[named:].sum() > rises[:named].sum())


def layer_of(name: str) -> str:
    return _PART_OF_A_LAYER.sub("", name)


def layers_in(event: Event) -> list[str]:
    return list(dict.fromkeys(layer_of(tensor["name"]) for tensor in event["tensors"]))
