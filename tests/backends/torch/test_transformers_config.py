"""The settings that the plugins take. tests/configs runs them in their trainers."""

import pytest

from clipcore_torch.transformers import guard_from_config


def test_a_rule_is_text_and_no_settings_are_the_default():
    guard = guard_from_config({"rule": "clip_norm(2)", "recover": {"every": 50}}, "the file")
    assert repr(guard) == "GuardCallback(monitor(clip_norm(2.0)))"
    assert "clip_update(adaptive=True)" in repr(guard_from_config(None, "the file"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("step_guard()", "expected a mapping"),
        ({"on_event": "print"}, "unknown key 'on_event'"),
        ({"rule": "zclipp()"}, "did you mean zclip"),
        ({"recover": "no"}, "recover must be True, False"),
        ({"recover": {"evry": 5}}, r"unknown key 'evry'; the keys are \['every'"),
        ({"recover": {"rate_cut": 2}}, "rate_cut must be"),
    ],
)
def test_a_wrong_setting_is_named_with_its_source(settings, message):
    with pytest.raises(ValueError, match=f"^in the file: .*{message}"):
        guard_from_config(settings, "the file")
