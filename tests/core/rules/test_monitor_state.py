"""The checks of a monitor's saved state."""

import copy
import math

import numpy as np
import pytest

import clipcore
from clipcore import StateError


@pytest.mark.filterwarnings("ignore:a gradient holds")
def test_any_damaged_entry_is_refused_and_changes_nothing():
    clipper = clipcore.Clipper(clipcore.monitor(clipcore.zclip()))
    for norm in (1, 1, 50, math.nan):
        clipper({"w": np.array([norm], float)})
    saved = clipper.state_dict()
    paths = [("history", key) for key in saved["history"]] + [("parts",), ("shapes",)]
    paths += [("history", "events", key) for key in saved["history"]["events"]]
    for *parents, last in paths:
        for wrong in (None, "text", {}, [[[]]] * 2, [-1, -1], [1e400] * 4):
            damaged = place = copy.deepcopy(saved)
            for key in parents:
                place = place[key]
            place[last] = wrong
            with pytest.raises(StateError):
                clipper.load_state_dict(damaged)
    assert clipper.state_dict() == saved
