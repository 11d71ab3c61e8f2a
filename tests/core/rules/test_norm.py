"""`clip_norm`'s presets in NumPy. tests/conformance/ checks their values in every adapter."""

import clipcore


def test_spike_guard_caps_the_first_step_alone_with_warmup_clip():
    rule = clipcore.spike_guard(warmup_clip=2)
    assert repr(rule) == "spike_guard(warmup_clip=2.0)"
    assert clipcore.replay(rule, [5, 5, 5]).clipped_norm.tolist() == [2, 5, 5]
