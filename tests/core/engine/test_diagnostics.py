"""The log lines about a monitor's events. tests/conformance/ has the warnings about norms."""

import logging
import math

import numpy as np
import pytest

import clipcore
from clipcore import Clipper, monitor
from clipcore._engine._diagnostics import EventLog


@pytest.mark.filterwarnings("ignore:a gradient holds")
@pytest.mark.filterwarnings("ignore:the run has nearly stopped learning")
def test_logged_events_are_readable_escaped_and_limited_in_number(caplog):
    clipper, log = Clipper(monitor(clipcore.clip_norm(2))), EventLog("clip")
    with caplog.at_level(logging.WARNING, "clipcore"):
        for norm in [1, 1, 40] + [math.nan] * 300:
            clipper({"w\x1b[2J%s": np.array([norm], float)})
            log.log_new(clipper._recording())
    assert caplog.messages[:2] == [
        r"clip: step 3 clipped: norm 40, 40 times the usual 1, led by w\x1b[2J%s",
        r"clip: step 4 let through: NaN or inf, in w\x1b[2J%s",
    ]
    assert 20 < len(caplog.messages) < 30
    assert "more events: see `clipcore report`" in caplog.messages[-1]
