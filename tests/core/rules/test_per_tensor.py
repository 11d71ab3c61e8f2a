"""The per-tensor rules in NumPy. tests/conformance/ checks their values in every adapter."""

import pytest

import clipcore


def test_clip_rms_sends_a_criterion_to_clip_norm():
    with pytest.raises(ValueError, match=r"clip_norm\(criterion, scope='tensor'\)"):
        clipcore.clip_rms(clipcore.EMA())
